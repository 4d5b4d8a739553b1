"""Several methods in one frame, and PDF output."""

import re
import zlib

import numpy as np
import pytest
from typer.testing import CliRunner

from laa3d_devkit import LAA3DError, write_table
from laa3d_devkit.cli.app import app
from laa3d_devkit.media import read_image
from laa3d_devkit.render import Picture
from tests.scenes import make_box_row, make_dataset

LEFT, RIGHT = [make_box_row(-10, z=20, score=0.9)], [make_box_row(10, z=20, score=0.4)]
PINK, YELLOW = (255, 125, 230), (255, 245, 90)


@pytest.fixture(scope="module")
def ds(tmp_path_factory):
    return make_dataset(tmp_path_factory.mktemp("ds"), [make_box_row(z=20)])


def find_columns(image, color):
    """Return the x of the pixels of `color` at the height of the boxes."""
    return np.nonzero((np.abs(image[290:350].astype(int) - color) < 30).all(axis=2))[1]


def test_render_frame_draws_each_method_in_its_color(ds, tmp_path):
    options = {"width_px": 960, "labels": False, "insets": 0}
    image = ds.render_frame(0, {"left": LEFT, "right": ds.read_results(RIGHT).in_frame(0)}, **options).array
    assert [find_columns(image, color).mean() for color in (PINK, YELLOW)] == pytest.approx([230, 730], abs=15)
    filtered = ds.render_frame(0, {"left": LEFT, "right": RIGHT, "none": []}, min_score=0.5, **options).array
    assert len(find_columns(filtered, PINK)) and not len(find_columns(filtered, YELLOW))
    write_table(tmp_path / "left.csv", LEFT)
    write_table(tmp_path / "r.csv", RIGHT)
    arguments = [
        "render",
        ds.root,
        "--frame",
        "s/0",
        "--results",
        tmp_path / "left.csv",
        "--results",
        f"right={tmp_path}/r.csv",
    ]
    arguments += ["--width", 960, "--no-labels", "--insets", 0, "--out", tmp_path / "frame.png"]
    CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    np.testing.assert_array_equal(read_image(tmp_path / "frame.png"), image)
    with pytest.raises(LAA3DError, match="only with --frame and without --plot"):
        CliRunner().invoke(app, [*map(str, arguments), "--plot"], catch_exceptions=False)


def test_render_frame_reads_column_and_token_dicts_as_one_result(ds):
    expected = ds.render_frame(0, LEFT, width_px=480).array
    for results in ({name: [value] for name, value in LEFT[0].items()}, {"s/0": ds.read_results(LEFT).in_frame(0)}):
        np.testing.assert_array_equal(ds.render_frame(0, results, width_px=480).array, expected)


def test_render_frame_rejects_color_by_and_too_many_methods(ds):
    with pytest.raises(LAA3DError, match="Omit color_by"):
        ds.render_frame(0, {"a": LEFT, "b": RIGHT}, color_by="match")
    with pytest.raises(LAA3DError, match="at most 4 methods"):
        ds.render_frame(0, dict.fromkeys("abcde", LEFT))


def test_picture_saves_lossless_pdf(tmp_path):
    image = np.random.default_rng(0).integers(0, 256, (30, 50, 3), np.uint8)
    content = Picture(image).save(tmp_path / "picture.pdf").read_bytes()
    assert b"/MediaBox [ 0 0 50 30 ]" in content
    data = zlib.decompress(re.search(rb"/Subtype /Image.*?stream\n(.*?)\nendstream", content, re.DOTALL)[1])
    # The stream is that of a PNG, so adding the PNG chunks around it gives a file for an independent decoder.
    header = (50).to_bytes(4, "big") + (30).to_bytes(4, "big") + bytes([8, 2, 0, 0, 0])
    chunks = (b"IHDR" + header, b"IDAT" + zlib.compress(data), b"IEND")
    png = b"".join((len(c) - 4).to_bytes(4, "big") + c + zlib.crc32(c).to_bytes(4, "big") for c in chunks)
    (tmp_path / "picture.png").write_bytes(b"\x89PNG\r\n\x1a\n" + png)
    np.testing.assert_array_equal(read_image(tmp_path / "picture.png")[::-1], image)  # stored bottom row first


def test_plot_saves_pdf_with_truetype_fonts(ds, tmp_path):
    content = ds.render_views(0, views="top").save(tmp_path / "views.pdf").read_bytes()
    assert b"/CIDFontType2" in content and b"/Type3" not in content and b"/Subtype /Image" not in content
