import json

import numpy as np
import pytest
from scipy.stats import ks_2samp
from typer.testing import CliRunner

from laa3d_devkit import LAA3D, DatasetWriter
from laa3d_devkit.analysis import domain_gap
from laa3d_devkit.analysis.footage_labels import MediaLabels
from laa3d_devkit.analysis.image_statistics import FREQUENCIES, ImageStatistics
from laa3d_devkit.cli.app import app
from laa3d_devkit.errors import LAA3DError
from laa3d_devkit.media import as_image, write_image, write_video
from laa3d_devkit.render.gap import plot_image_gap, plot_label_gap
from tests.analysis.datasets import make_dataset


def make_gray_image(levels):
    return as_image(np.clip(np.rint(levels), 0, 255).astype(np.uint8))


def write_noise_images(directory, sigma, shape, count=4, seed=0):
    rng = np.random.default_rng(seed)
    for number in range(count):
        write_image(directory / f"{number}.png", make_gray_image(rng.normal(rng.uniform(100, 150), sigma, shape)))
    return directory


@pytest.mark.parametrize("shape", [(256, 256), (300, 700), (1200, 1300)])
def test_image_statistics_measures_white_noise_at_any_size(shape):
    statistics = ImageStatistics.from_image(make_gray_image(np.random.default_rng(0).normal(120, 5, shape)))
    assert (statistics.noise, statistics.detail, statistics.contrast) == pytest.approx((5, 5, 5), rel=0.04)
    assert statistics.spectrum == pytest.approx(5, rel=0.15)
    assert abs(statistics.slope) < 0.05


def test_noise_estimate_ignores_shading_texture_and_clipping():
    rng = np.random.default_rng(0)
    levels = np.linspace(60, 190, 512) + rng.normal(0, 2, (384, 512))
    levels[256:] += rng.normal(0, 25, (128, 512))
    levels[:128] = 0
    assert ImageStatistics.from_image(make_gray_image(levels)).noise == pytest.approx(2, rel=0.06)


def test_image_statistics_matches_sine_wave():
    image = make_gray_image(np.tile(128 + 60 * np.sin(2 * np.pi * np.arange(128) / 8), (128, 1)))
    statistics = ImageStatistics.from_image(image)
    assert FREQUENCIES[statistics.spectrum.argmax()] == 1 / 8
    assert statistics.grey_percent == pytest.approx(100 * np.histogram(image, 32, (0, 256))[0] / image.size)
    assert (statistics.brightness, statistics.contrast) == pytest.approx((image.mean(), image.std()))


def test_domain_gap_ignores_resolution_unless_downscaled(tmp_path):
    a, b = (
        write_noise_images(tmp_path / "a", 8, (256, 256)),
        write_noise_images(tmp_path / "b", 8, (512, 640), 6, seed=1),
    )
    gap, shrunk = domain_gap(a, b), domain_gap(a, b, height_px=256)
    assert [domain.compute_quartiles("noise")[1] for domain in (gap.a, gap.b)] == pytest.approx([8, 8], rel=0.04)
    assert [domain.compute_quartiles("noise")[1] for domain in (shrunk.a, shrunk.b)] == pytest.approx([8, 4], rel=0.04)
    assert shrunk.image_gaps["noise"] == 100
    assert "takes more noise from the larger" in repr(shrunk)
    expected = ks_2samp(gap.a.get_values("brightness"), gap.b.get_values("brightness")).statistic
    assert gap.image_gaps["brightness"] == pytest.approx(100 * expected)
    with pytest.raises(LAA3DError, match="only 256 px high"):
        domain_gap(a, b, height_px=300)


def test_domain_gap_samples_by_video_length_and_selection(tmp_path):
    for name, level, count in (("clips/a.mp4", 50, 30), ("clips/more/b.mp4", 200, 10)):
        write_video(tmp_path / name, [make_gray_image(np.full((64, 96), level))] * count, 10)
    with DatasetWriter(tmp_path / "ds") as writer:
        for number, level in enumerate((0, 0, 90)):
            write_image(tmp_path / f"ds/{number}.png", make_gray_image(np.full((64, 64), level)))
            writer.add_frame("s", number, [], image=f"{number}.png", split="val" if level else "train")
    gap = domain_gap(tmp_path / "clips", LAA3D(tmp_path / "ds", "train"), images=8, names=["$\\bad{$", "_b"])
    assert gap.a.get_values("brightness") == pytest.approx([50] * 6 + [200] * 2, abs=3)
    assert gap.b.get_values("brightness").tolist() == [0, 0]
    assert json.loads(gap.to_json())["image_gaps"]["noise"] is None  # black has no noise to measure
    assert plot_image_gap(gap).to_png(dpi=20)
    assert "2 mp4 files" in gap._repr_html_()


def test_domain_gap_bins_labels_case_insensitively(tmp_path):
    a = make_dataset(tmp_path / "a", classes=["Quad", "Wing"])
    b = make_dataset(tmp_path / "b", classes=["QUAD"], minimal=True, seed=1)
    gap = domain_gap(a, b.root)
    assert list(gap.distributions) == ["category", "annotations_per_frame", "range_m", "length"]
    assert gap.label_gaps["category"] == pytest.approx(
        100 * len(a.select(category="Wing").annotation) / len(a.annotation)
    )
    ranges_m = [[np.linalg.norm(annotation.center) for annotation in domain.annotation] for domain in (a, b)]
    assert gap.label_gaps["range_m"] == pytest.approx(100 * ks_2samp(*ranges_m).statistic, abs=3)
    assert gap.typical["range_m"] == pytest.approx([*map(np.median, ranges_m)])
    assert plot_label_gap(gap).to_png(dpi=20)
    assert "a has no images" in repr(gap)
    assert set(domain_gap(a, a).label_gaps.values()) == {0}


def test_domain_gap_reads_2d_box_files(tmp_path):
    clips, photos = tmp_path / "clips", write_noise_images(tmp_path / "yolo/images/val", 1, (100, 200))
    for name in ("a.mp4", "unlabelled.mp4"):
        write_video(clips / name, [make_gray_image(np.full((64, 96), 90))] * 5, 10)
    (clips / "a_boxes.csv").write_text("Frame,x,y,w,h\n0,1,1,10,4\n0,5,5,3,20\n4,1,1,30,30\n")
    (labels := tmp_path / "yolo/labels/val").mkdir(parents=True)
    (labels / "0.txt").write_text("0 0.5 0.5 0.3 0.1\n\n1 0.5 0.5 0.1 0.8\n")
    (photos / "1.txt").write_text("0 0.5 0.5 0.2 0.1\n")
    (photos / "2.txt").write_text("a caption")
    gap = domain_gap(clips, photos, images=2)
    assert gap.typical == {"annotations_per_frame": [0, 1.5], "size_px": pytest.approx([20, 60])}
    assert gap.distributions["annotations_per_frame"].counts[:, :3].tolist() == [[3, 1, 1], [0, 1, 1]]
    assert gap.label_gaps["size_px"] == 100
    assert plot_label_gap(gap).to_png(dpi=20)
    assert list(domain_gap(make_dataset(tmp_path / "ds", 5), clips, images=1).typical) == list(gap.typical)
    assert "No labels are compared" in repr(domain_gap(clips / "unlabelled.mp4", photos, images=1))
    for line in ("0 40 30 12 8", "0 0.1 0.1 0.3 0.1 0.3 0.4"):  # pixels, and a polygon
        (photos / "1.txt").write_text(line)
        with pytest.raises(LAA3DError, match=r"1\.txt, line 1: .* as fractions of the image"):
            domain_gap(clips, photos, images=1)
    for row, message in {"5,1,1,2,2": ".* from 0 to 4", "0,1,1,nan,2": "w is nan", "0,1": "it has 2 cells"}.items():
        (clips / "a_boxes.csv").write_text(f"frame,x,y,w,h\n{row}\n")
        with pytest.raises(LAA3DError, match=rf"a_boxes\.csv, line 2: {message}"):
            domain_gap(clips, photos, images=1)


def test_media_labels_parses_or_rejects_every_row(tmp_path):
    write_video(clip := tmp_path / "a.mp4", [make_gray_image(np.full((64, 96), 90))] * 2, 10)
    for rows, frames in {"1;10,5;4\r\n": [[], [10.5]], "": [[], []]}.items():
        (tmp_path / "a_boxes.csv").write_bytes(f"frame;w;h\r\n{rows}".encode("utf-8-sig"))
        assert MediaLabels.from_media_files([clip]).frames == frames
    photo, box = write_noise_images(tmp_path / "photos", 1, (100, 200)) / "0.png", "0 0.5 0.5 0.2 0.1\n"
    for content, message in {
        box.encode("utf-16"): "not UTF-8",
        box.replace(".", ",").encode(): "line 1: .* decimal points",
        f"{box}drone 0.5 0.5 0.2 0.1".encode(): "line 2",
    }.items():
        photo.with_suffix(".txt").write_bytes(content)
        with pytest.raises(LAA3DError, match=message):
            MediaLabels.from_media_files([photo])


def test_domain_gap_rejects_invalid_sources(tmp_path):
    good, tiny = write_noise_images(tmp_path / "good", 1, (64, 64)), write_noise_images(tmp_path / "tiny", 1, (20, 90))
    (tmp_path / "empty").mkdir()
    (tmp_path / "junk.txt").write_text("junk")
    make_dataset(tmp_path / "labels", 3)
    messages = {tiny.name: "too small", "empty": "holds no", "absent": "does not exist", "labels": "nothing to compare"}
    for name, message in (messages | {"junk.txt": "not a readable video"}).items():
        with pytest.raises(LAA3DError, match=message):
            domain_gap(good, tmp_path / name)


def test_gap_command_writes_json_and_plots(tmp_path):
    directory, out = write_noise_images(tmp_path / "a", 3, (64, 64)), tmp_path / "out"
    command = ["gap", str(directory), str(directory / "0.png"), "--out", str(out), "--json", "--names", "all", "one"]
    printed = json.loads(CliRunner().invoke(app, command).stdout)
    assert [(printed[domain]["name"], printed[domain]["images"]) for domain in "ab"] == [("all", 4), ("one", 1)]
    assert sorted(path.name for path in out.iterdir()) == ["gap-images.png", "gap.json"]
    assert "exists already" in str(CliRunner().invoke(app, command).exception)
