import gc
import io
import os
import pickle
import subprocess
import sys
import weakref
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
from matplotlib.figure import Figure

from laa3d_devkit import LAA3D, DatasetWriter, LAA3DError
from laa3d_devkit.formats import registry
from laa3d_devkit.media import write_image
from laa3d_devkit.render import draw_boxes
from laa3d_devkit.render.frames import results_cache
from tests.render.scenes import (
    SMALL_CAMERA,
    WIREFRAME_ONLY,
    get_changed_mask,
    is_green,
    is_pink,
    make_box_pair,
    make_image,
    write_flight,
    write_results,
)

LEFT, RIGHT = np.s_[:, :160], np.s_[:, 160:]


@pytest.fixture
def ds(tmp_path):
    return write_flight(tmp_path / "set", 3)


def is_amber(array):
    return (array[..., 0] > 200) & (array[..., 2] < 110)


def write_single_frame(root, boxes, camera, image):
    with DatasetWriter(root) as writer:
        writer.add_frame("flight", 0, boxes, camera, image=image)
    return LAA3D(root)


def test_render_frame_matches_draw_boxes(ds):
    expected = draw_boxes(make_image(SMALL_CAMERA), SMALL_CAMERA, make_box_pair(), legend=False).array
    for token in ("flight/0", ds.frame[0], ds.get_sample(0)):
        assert np.array_equal(ds.render_frame(token, legend=False).array, expected)


def test_render_frame_applies_min_score(ds, tmp_path):
    results = write_results(tmp_path / "r.csv", (-2, 0.4), (2, 0.6))
    for min_score, expected in ((None, [True, True]), (0.6, [False, True]), (0.7, [False, False])):
        shown = is_pink(ds.render_frame("flight/0", results, min_score=min_score, **WIREFRAME_ONLY).array)
        assert [shown[LEFT].any(), shown[RIGHT].any()] == expected
    assert not is_pink(ds.render_frame("flight/1", results, **WIREFRAME_ONLY).array).any()
    with pytest.raises(LAA3DError, match="must be a number"):
        ds.render_frame("flight/0", results, min_score="high")


def test_render_frame_accepts_all_result_types(ds, tmp_path):
    path = write_results(tmp_path / "r.csv", (2, 0.6))
    read = ds.read_results(path)
    expected = ds.render_frame("flight/0", str(path)).array
    for results in (read, read.to_arrow(), {"flight/0": read.in_frame(0)}):
        assert np.array_equal(ds.render_frame("flight/0", results).array, expected)


@pytest.mark.parametrize("tick_ns", [0, 10**12], ids=["an old file", "a fresh file"])
def test_results_cache_reads_unchanged_file_once(ds, tmp_path, monkeypatch, tick_ns):
    path, read, readings = write_results(tmp_path / "r.csv", (2, 0.6)), registry.read_results, []
    monkeypatch.setattr(results_cache, "_CLOCK_TICK_NS", tick_ns)
    monkeypatch.setattr(registry, "read_results", lambda *arguments: readings.append(1) or read(*arguments))
    for frame in ds.frame:
        ds.render_frame(frame, path)
    assert len(readings) == 1
    write_results(path, (-2, 0.6), (-1, 0.5))
    assert not is_pink(ds.render_frame("flight/0", path, **WIREFRAME_ONLY).array)[RIGHT].any()
    path.unlink()
    with pytest.raises(LAA3DError, match="does not exist"):
        ds.render_frame("flight/0", path)


def test_results_cache_detects_rewrite_with_same_stat(ds, tmp_path, monkeypatch):
    path = write_results(tmp_path / "r.csv", (2, 0.6))
    frozen, stat = path.stat(), Path.stat
    monkeypatch.setattr(Path, "stat", lambda self, **options: frozen if self == path else stat(self, **options))
    assert is_pink(ds.render_frame("flight/0", path, **WIREFRAME_ONLY).array)[RIGHT].any()
    write_results(path, (-2, 0.6))
    assert not is_pink(ds.render_frame("flight/0", path, **WIREFRAME_ONLY).array)[RIGHT].any()


def test_results_cache_is_released_with_dataset(tmp_path):
    ds = write_flight(tmp_path / "set", 1)
    results = weakref.ref(results_cache.read_cached_results(ds, write_results(tmp_path / "r.csv", (2, 0.6)), "table"))
    assert results() is not None
    del ds
    gc.collect()
    assert results() is None


def test_render_frame_hides_ignored_annotations(ds):
    drawn_mask = get_changed_mask(
        ds.select(category="MAV").render_frame("flight/0", **WIREFRAME_ONLY), make_image(SMALL_CAMERA)
    )
    assert drawn_mask[LEFT].any()
    assert not drawn_mask[RIGHT].any()


@pytest.mark.parametrize(
    ("boxes", "camera", "image", "note", "has_boxes"),
    [
        (None, SMALL_CAMERA, "0.png", "Not labelled", False),
        (make_box_pair(), None, "0.png", "No camera", False),
        (make_box_pair(), SMALL_CAMERA, "lost.png", "No image: lost.png is missing", True),
        (make_box_pair(), SMALL_CAMERA, None, "No image: this frame has none", True),
    ],
)
def test_render_frame_notes_missing_data(tmp_path, boxes, camera, image, note, has_boxes):
    write_image(tmp_path / "0.png", make_image(SMALL_CAMERA))
    picture = write_single_frame(tmp_path, boxes, camera, image).render_frame("flight/0", **WIREFRAME_ONLY)
    assert picture.array.shape == (180, 320, 3)
    assert [item[: len(note)] for item in picture.notes] == [note]
    assert is_amber(picture.array).sum() > 50
    assert is_green(picture.array).any() == has_boxes


def test_render_frame_adds_no_note_to_empty_frame(tmp_path):
    write_image(tmp_path / "0.png", make_image(SMALL_CAMERA))
    picture = write_single_frame(tmp_path, [], SMALL_CAMERA, "0.png").render_frame("flight/0")
    assert not picture.notes
    assert not is_amber(picture.array).any()


def test_render_frame_rejects_missing_image_and_size(tmp_path):
    with pytest.raises(LAA3DError, match="neither an image nor an image size"):
        write_single_frame(tmp_path, make_box_pair(), None, None).render_frame("flight/0")


@pytest.mark.parametrize(("shape", "words"), [((90, 160), "160x90.*320x180.*resized"), ((320, 180), "rotated")])
def test_render_frame_rejects_image_size_mismatch(ds, tmp_path, shape, words):
    write_image(ds.get_sample(0).path, np.zeros((*shape, 3), np.uint8))
    with pytest.raises(LAA3DError, match=words):
        ds.render_frame("flight/0", out_path=tmp_path / "out.png")
    assert not (tmp_path / "out.png").exists()


def test_picture_save_overwrites_output(ds, tmp_path):
    path = tmp_path / "new" / "0.png"
    ds.render_frame("flight/1", out_path=path)
    picture = ds.render_frame("flight/0")
    assert np.array_equal(PIL.Image.open(picture.save(path)), picture.array)
    for data in (picture.save(path.with_suffix(".JPG")).read_bytes(), picture._repr_jpeg_()):
        assert np.abs(np.asarray(PIL.Image.open(io.BytesIO(data)), int) - picture.array).mean() < 2
    for name in ("0.docx", "0.pgm", "0"):
        with pytest.raises(LAA3DError, match=r"Use \.png"):
            picture.save(path.with_name(name))
    assert sorted(os.listdir(path.parent)) == ["0.JPG", "0.png"]
    assert np.array_equal(pickle.loads(pickle.dumps(picture)), picture.array)


def test_picture_save_never_overwrites_dataset_image(ds, tmp_path):
    images = ds.root / "images"
    (tmp_path / "folder").symlink_to(images)
    (tmp_path / "link.png").symlink_to(images / "1.png")
    (images / "2.png").unlink()
    picture = ds.select(drop_empty=True, category="MAV").render_frame("flight/0")
    for path in (
        images / "0.png",
        images / ".." / "images" / "1.png",
        tmp_path / "folder" / "2.png",
        tmp_path / "link.png",
    ):
        with pytest.raises(LAA3DError, match="dataset's image of the frame flight/"):
            picture.save(path)
    assert all(np.array_equal(ds.get_sample(index).image, make_image(SMALL_CAMERA)) for index in (0, 1))
    assert picture.save(images / "10.png").exists()


def test_picture_save_protects_renamed_symlink_target(ds, tmp_path):
    (ds.root / "images" / "0.png").rename(tmp_path / "original.png")
    (ds.root / "images" / "0.png").symlink_to(tmp_path / "original.png")
    with pytest.raises(LAA3DError, match="frame flight/0"):
        ds.render_frame("flight/1", out_path=tmp_path / "original.png")


def test_render_frame_sets_axes_to_pixel_coordinates(ds):
    ax = Figure().subplots()
    picture = ds.render_frame("flight/0", ax=ax)
    assert np.array_equal(ax.images[0].get_array(), picture.array)
    assert (ax.get_xlim(), ax.get_ylim()) == ((0, 320), (180, 0))


def test_render_imports_dependencies_lazily(ds, tmp_path):
    code = f"""
import sys, laa3d_devkit.render
ds = laa3d_devkit.LAA3D({str(ds.root)!r})
assert not {{"cv2", "PIL", "av"}} & set(sys.modules)
ds.render_frame("flight/0", out_path={str(tmp_path / "out.png")!r})
assert "matplotlib" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True, env=os.environ | {"DISPLAY": ""})
    assert (tmp_path / "out.png").exists()
