"""Exports keep their ids, split roles and images, and match what their consumers decode."""

import json
import os
import shutil

import cv2
import numpy as np
import PIL.Image
import pytest

from laa3d_devkit import LAA3D, Boxes, Camera, DatasetWriter, LAA3DError
from laa3d_devkit.formats import export_dataset, import_dataset
from laa3d_devkit.formats.registry import EXPORT_FORMATS
from laa3d_devkit.geometry import LEVEL
from laa3d_devkit.media import write_image
from laa3d_devkit.sim.output_directory import SimulationDirectory
from tests.formats.kitti.test_kitti import LINES, import_tracking_files


def write_splits(root, splits, *, category="MAV", image_directory="images", append=False):
    with DatasetWriter(root, append=append) as writer:
        for index, split in enumerate(splits):
            image = f"{image_directory}/{split}.jpg"
            write_image(root / image, np.full((48, 64, 3), 40 * index, np.uint8))
            boxes = Boxes([[0, 0, 90], [3, 0, 20]], (4, 4, 4), LEVEL, category=category, track_id=["a", "b"])
            writer.add_frame(split, 0, boxes, Camera(100, 100, 32, 24, 64, 48), image=image, split=split)
    return LAA3D(root)


def read_files(root):
    return {str(path.relative_to(root)): path.read_bytes() for path in root.rglob("*") if path.is_file()}


@pytest.mark.parametrize("format", ["kitti", "kitti-tracking", "yolo", "mot"])
def test_export_keeps_label_files_after_append(format, tmp_path):
    export_dataset(format, write_splits(tmp_path / "ds", ["val"], category="zeppelin"), tmp_path / "before")
    ds = write_splits(tmp_path / "ds", ["train"], category="balloon", append=True)
    export_dataset(format, ds.select(split="val"), tmp_path / "after")
    before, after = read_files(tmp_path / "before"), read_files(tmp_path / "after")
    labels = {name: content for name, content in before.items() if name.endswith(".txt")}
    assert labels and labels == {name: after.get(name) for name in labels}


@pytest.mark.parametrize(
    ("splits", "options", "expected"),
    [
        (["train", "validation"], {}, ["train", "validation"]),
        (["train4", "val4", "test"], {}, ["train4", "val4"]),
        (["training", "holdout"], {"val_split": "holdout"}, ["training", "holdout"]),
        (["train", "val", "val2"], {"val_split": "val2"}, ["train", "val2"]),
        (["test"], {}, [None, None]),
    ],
)
def test_export_assigns_split_roles(splits, options, expected, tmp_path):
    ds = write_splits(tmp_path / "ds", splits)
    for format in ("yolo", "kitti"):
        export_dataset(format, ds, tmp_path / format, images="copy", **options)
    config = dict(line.split(": ", 1) for line in (tmp_path / "yolo/data.yaml").read_text().splitlines())
    for role, split in zip(("train", "val"), expected, strict=True):
        assert json.loads(config[role]) == (split and f"images/{split}")
        expected_list = f"{sorted(splits).index(split):06d}\n" if split else ""
        assert (tmp_path / f"kitti/ImageSets/{role}.txt").read_text() == expected_list
    import_dataset("kitti", tmp_path / "kitti", tmp_path / "restored")
    assert [frame.splits for frame in LAA3D(tmp_path / "restored").frame] == [frame.splits for frame in ds.frame]


@pytest.mark.parametrize("format", ["kitti", "yolo"])
@pytest.mark.parametrize(
    ("splits", "options"),
    [(["training", "holdout"], {}), (["train", "val2", "val4"], {}), (["train", "test"], {"val_split": "test"})],
)
def test_export_rejects_ambiguous_or_test_split_role(format, splits, options, tmp_path):
    with pytest.raises(LAA3DError, match="--val-split"):
        export_dataset(format, write_splits(tmp_path / "ds", splits), tmp_path / "out", **options)


@pytest.mark.parametrize("format", EXPORT_FORMATS)
def test_copy_export_has_no_symlinks_and_keeps_last_copies(format, tmp_path):
    ds = write_splits(tmp_path / "ds", ["train", "test"])
    for _ in range(2):
        export_dataset(format, ds, tmp_path / "out", images="copy", force=True)
    assert not any(path.is_symlink() for path in (tmp_path / "out").rglob("*"))
    expected = read_files(tmp_path / "out")
    (ds.root / "images/test.jpg").unlink()
    for images in ("copy", "none"):
        with pytest.raises(LAA3DError, match="last copy"):
            export_dataset(format, ds, tmp_path / "out", images=images, force=True)
    assert read_files(tmp_path / "out") == expected


@pytest.mark.parametrize("format", EXPORT_FORMATS)
def test_linked_export_moves_with_enclosing_directory(format, tmp_path):
    export_dataset(format, write_splits(tmp_path / "old/ds", ["train", "test"]), tmp_path / "old/out")
    (tmp_path / "old").rename(tmp_path / "new")
    links = [path for path in (tmp_path / "new/out").rglob("*") if path.is_symlink()]
    assert links and all(path.exists() for path in links)


def test_simulation_keeps_earlier_run_while_export_links_to_it(tmp_path):
    ds = write_splits(tmp_path / "ds", ["train"], image_directory="sim-0000000000/images")
    (ds.root / "sim-0000000000/settings.json").touch()
    export_dataset("coco", ds, output_directory := tmp_path / "exports/coco/out")
    for is_linked in (True, False):
        with SimulationDirectory(ds.root, "sim-1111111111", b"").acquire_lock():
            pass
        assert os.path.exists(ds.get_sample(0).path) == is_linked
        shutil.rmtree(output_directory, ignore_errors=True)


def test_simulation_keeps_earlier_run_while_subset_uses_it(tmp_path):
    ds = write_splits(tmp_path / "ds", ["train", "val"], image_directory="sim-0000000000/images")
    (ds.root / "sim-0000000000/settings.json").touch()
    ds.select(split="val").save(tmp_path / "subsets/val")
    for is_used in (True, False):
        with SimulationDirectory(ds.root, "sim-1111111111", b"").acquire_lock():
            pass
        assert os.path.exists(ds.get_sample(0).path) == is_used
        shutil.rmtree(tmp_path / "subsets", ignore_errors=True)


def test_forced_export_keeps_the_intact_copy_of_a_truncated_image(tmp_path):
    ds = write_splits(tmp_path / "ds", ["train"])
    export_dataset("coco", ds, tmp_path / "out", images="copy")
    image_path = ds.root / "images/train.jpg"
    image_path.write_bytes(image_path.read_bytes()[:-30])
    with pytest.raises(LAA3DError, match="last copy"):
        export_dataset("coco", ds, tmp_path / "out", images="copy", force=True)
    for _ in range(2):  # a copy of the truncated file may be replaced
        export_dataset("coco", ds, tmp_path / "other", images="copy", force=True)


def test_forced_export_keeps_images_that_another_export_links_to(tmp_path):
    export_dataset("coco", ds := write_splits(tmp_path / "ds", ["train"]), tmp_path / "copied", images="copy")
    import_dataset("coco", tmp_path / "copied", tmp_path / "imported")
    export_dataset("yolo", LAA3D(tmp_path / "imported"), tmp_path / "linked")
    with pytest.raises(LAA3DError, match="links to"):
        export_dataset("kitti", ds, tmp_path / "copied", force=True)


@pytest.mark.parametrize("format", EXPORT_FORMATS)
@pytest.mark.parametrize("quarter_turns", [0, -1])
def test_exported_image_decodes_to_labeled_pixels_with_exif_orientation(format, quarter_turns, tmp_path):
    stored, exif = np.full((48, 64, 3), 200, np.uint8), PIL.Image.Exif()
    stored[:16, :16], exif[0x0112] = 0, 6
    PIL.Image.fromarray(stored).save(tmp_path / "photo.jpg", exif=exif)
    height, width, _ = (expected := np.rot90(stored, quarter_turns)).shape
    with DatasetWriter(tmp_path / "ds") as writer:
        writer.add_frame("a", 0, [], Camera(100, 100, 24, 24, width, height), image=tmp_path / "photo.jpg")
    export_dataset(format, LAA3D(tmp_path / "ds"), tmp_path / "out")
    (path,) = (path for path in (tmp_path / "out").rglob("*") if path.suffix in (".jpg", ".png"))
    for decoded in (cv2.imread(str(path)), np.asarray(PIL.Image.open(path))):
        np.testing.assert_allclose(decoded, expected, atol=8)


def test_trackeval_scores_perfect_tracker_100_on_selection(peer, tmp_path):
    ds = write_splits(tmp_path / "ds", ["val"])
    export_dataset("mot", ds, tmp_path / "all")
    export_dataset("mot", ds.select(range_m=(0, 50)), tmp_path / "near")
    (results_directory := tmp_path / "trackers/LAA3D-val/perfect/data").mkdir(parents=True)
    shutil.copy(tmp_path / "all/MAV/LAA3D-val/val/gt/gt.txt", results_directory / "val.txt")
    code = """
import trackeval
paths = dict(GT_FOLDER=sys.argv[1] + "/near/MAV", TRACKERS_FOLDER=sys.argv[1] + "/trackers")
reader = trackeval.datasets.MotChallenge2DBox(dict(paths, BENCHMARK="LAA3D", SPLIT_TO_EVAL="val"))
data = reader.get_preprocessed_seq_data(reader.get_raw_seq_data("perfect", "val"), "pedestrian")
print(json.dumps([float(trackeval.metrics.CLEAR().eval_sequence(data)[key]) for key in ("MOTA", "CLR_TP")]))
"""
    assert peer(code, tmp_path) == [1, 1]


def test_kitti_export_writes_dontcare_last_and_monodetr_settings(tmp_path):
    notes = export_dataset("kitti", write_splits(tmp_path / "ds", ["val"]).select(range_m=(0, 50)), tmp_path / "out")
    lines = (tmp_path / "out/training/label_2/000000.txt").read_text().splitlines()
    assert [line.split()[0] for line in lines] == ["MAV", "DontCare"]
    assert any("np.array([64, 64])" in note and "threshold = 91" in note and "'MAV': 0" in note for note in notes)


def test_kitti_tracking_export_separates_splits_that_share_a_sequence(flights, tmp_path):
    export_dataset("kitti-tracking", flights, tmp_path, images="none")
    assert not (tmp_path / "evaluate_tracking.seqmap.train").exists()
    for split, expected in (("train", {1, 4, 7}), ("val", {10, 13, 16})):
        lines = (tmp_path / f"splits/{split}/training/label_02/0009.txt").read_text().splitlines()
        assert {int(line.split()[0]) for line in lines} == expected
        assert "0009 empty" in (tmp_path / f"splits/{split}/evaluate_tracking.seqmap.{split}").read_text()


def test_kitti_tracking_import_rejects_frame_count_out_of_proportion(tmp_path):
    with pytest.raises(LAA3DError, match=r"0003.txt.*10,000,000 frames"):
        import_tracking_files(tmp_path, LINES.replace("\n2 4", "\n9999999 4"))
    assert len(import_tracking_files(tmp_path, LINES.replace("\n2 4", "\n4999 4")).frame) == 5000


def test_kitti_import_accepts_unwrapped_radians_and_rejects_degrees(tmp_path, caplog):
    with pytest.raises(LAA3DError, match="degrees"):
        import_tracking_files(tmp_path, LINES.replace("20.25 0.0", "20.25 90"))
    ds = import_tracking_files(tmp_path, LINES.replace("20.25 0.0", f"20.25 {-4.5 * np.pi}"))
    assert ds.get_boxes("0003/0")[0].yaw_pitch_roll_deg[0] == pytest.approx(0, abs=1e-6)
    assert "degrees" not in caplog.text
