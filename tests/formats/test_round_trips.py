import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from laa3d_devkit import LAA3D, Boxes, Camera, DatasetWriter, LAA3DError
from laa3d_devkit.eval import evaluate_detection
from laa3d_devkit.formats import export_dataset, import_dataset
from laa3d_devkit.formats.registry import EXPORT_FORMATS, RESULT_FORMATS
from laa3d_devkit.geometry import LEVEL
from tests.formats.conftest import assert_same
from tests.scenes import make_box_row, make_dataset

FORMATS_3D = [name for name in RESULT_FORMATS if name not in ("yolo", "mot")]
both_ways = pytest.mark.parametrize("format", FORMATS_3D)
every_export = pytest.mark.parametrize("format", EXPORT_FORMATS)


def round_trip(format, ds, directory, **options):
    export_dataset(format, ds, directory / "out", **options)
    import_dataset(format, directory / "out", directory / "back")
    return LAA3D(directory / "back")


@both_ways
@pytest.mark.parametrize("images", ["link", "none"])
def test_export_and_import_restore_the_dataset(flights, format, images, tmp_path):
    back = round_trip(format, flights, tmp_path, images=images)
    assert_same(back, flights)
    for actual, expected in zip(back.sequence, flights.sequence, strict=True):
        assert (actual.frame_rate_hz, actual.weather, actual.tags) == (
            expected.frame_rate_hz,
            expected.weather,
            expected.tags,
        )
    for sample in back.iter_frames() if images == "link" else ():
        assert Path(sample.path).read_bytes() == Path(flights.get_sample(sample.token).path).read_bytes()


@pytest.mark.parametrize("format", ["bop", "kitti-tracking", "mot"])
def test_files_do_not_depend_on_which_sequences_share_a_block(flights, format, tmp_path, monkeypatch):
    export_dataset(format, flights, tmp_path / "together")
    monkeypatch.setattr("laa3d_devkit.formats.export.context._FRAMES_PER_BLOCK", 1)
    monkeypatch.setattr("laa3d_devkit.formats.bop.reader.BLOCK_ROWS", 1)
    export_dataset(format, flights, tmp_path / "alone")
    together, alone = (
        {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}
        for directory in (tmp_path / "together", tmp_path / "alone")
    )
    assert together == alone
    if format == "bop":
        import_dataset(format, tmp_path / "alone", tmp_path / "back")
        assert_same(LAA3D(tmp_path / "back"), flights)


@both_ways
def test_round_trip_omits_ignored_boxes(flights, format, tmp_path):
    part = flights.select(split="val", range_m=(0, 70))
    assert 0 < len(part.annotation) < len(flights.select(split="val").annotation)
    assert_same(round_trip(format, part, tmp_path), part)


@both_ways
def test_exported_ground_truth_scores_against_dataset_and_reimport(flights, format, tmp_path):
    back = round_trip(format, flights.select(split="val"), tmp_path, images="none")
    for ds in [flights] if format == "bop" else [flights, back]:
        metrics = evaluate_detection(ds.select(split="val"), tmp_path / "out", format=format)
        assert metrics.ads >= 99.9
        assert "yaw alone" not in str(ds.read_results(tmp_path / "out", format).notes)


@both_ways
def test_unknown_rotations_and_identities_stay_unknown(format, tmp_path):
    with DatasetWriter(tmp_path / "ds") as writer:
        lens = Camera(900, 900, 320, 240, 640, 480, (-0.1, 0.01, 0, 0, 0))
        writer.add_frame("a", 10**15, Boxes([[0, 0, 9], [1, 0, 8]], (1, 2, 3), category="fixed wing"), lens)
        writer.add_frame("b", 0, [], lens)
    back = round_trip(format, LAA3D(tmp_path / "ds"), tmp_path)
    assert_same(back, LAA3D(tmp_path / "ds"))
    assert back.splits == [] and back.frame[0].distortion[0] == -0.1
    assert back.annotation[0].box2d is None


@every_export
def test_frames_without_any_box_export(flights, format, tmp_path):
    empty = flights.select(sequence=flights.sequence[2].name, number=8)
    assert (len(empty.frame), len(empty.annotation)) == (1, 0)
    export_dataset(format, empty, tmp_path / "out")
    if format in FORMATS_3D:
        import_dataset(format, tmp_path / "out", tmp_path / "back")
        assert_same(LAA3D(tmp_path / "back"), empty)


@every_export
def test_copy_export_stays_in_destination_and_counts_skipped_frames(flights, format, tmp_path):
    target = tmp_path / "a" / "b" / "out"
    notes = export_dataset(format, flights, target, images="copy")
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert all(path.resolve().is_relative_to(target) for path in files)
    assert len({path.read_bytes() for path in files if path.suffix in (".jpg", ".png")}) == 23
    assert "Skipped 1 frame" in notes[0]


@every_export
def test_failed_export_preserves_previous_export(flights, format, tmp_path, monkeypatch):
    export_dataset("coco", flights, tmp_path / "out", images="none")
    before = sorted(tmp_path.rglob("*"))

    def raise_disk_full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(shutil, "copyfile", raise_disk_full)
    for target in ("out", "new"):
        with pytest.raises(LAA3DError, match="No space left"):
            export_dataset(format, flights, tmp_path / target, images="copy", force=True)
    assert sorted(tmp_path.rglob("*")) == before


def test_force_replaces_an_export_and_nothing_else(flights, tmp_path):
    export_dataset("kitti", flights, tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(LAA3DError, match="--force"):
        export_dataset("yolo", flights, tmp_path)
    export_dataset("yolo", flights, tmp_path, force=True)
    assert sorted(path.name for path in tmp_path.glob("[!.]*")) == ["data.yaml", "images", "labels", "notes.txt"]
    assert os.path.isfile(flights.get_sample(0).path)


def test_force_never_replaces_the_source_images(flights, tmp_path):
    shutil.copytree(flights.root, tmp_path / "ds")
    ds = LAA3D(tmp_path / "ds")
    with pytest.raises(LAA3DError, match="never replaced"):
        export_dataset("coco", ds, ds.root, force=True)
    assert ds.get_sample(0).image.shape == (48, 64, 3)

    export_dataset("coco", ds, tmp_path / "copied", images="copy")
    import_dataset("coco", tmp_path / "copied", tmp_path / "second")
    linked = round_trip("kitti", LAA3D(tmp_path / "second"), tmp_path)
    with pytest.raises(LAA3DError, match="never replaced"):
        export_dataset("coco", linked, tmp_path / "copied", force=True)


@pytest.mark.parametrize("target", ["ds", "between"])
def test_force_preserves_symlinks_to_source_images(flights, target, tmp_path):
    shutil.copytree(flights.root, tmp_path / "ds", ignore=shutil.ignore_patterns("images"))
    (tmp_path / "between").mkdir()
    (tmp_path / "between/images").symlink_to(flights.root / "images")
    (tmp_path / "ds/images").symlink_to("../between/images")
    with pytest.raises(LAA3DError, match="never replaced"):
        export_dataset("coco", LAA3D(tmp_path / "ds"), tmp_path / target, force=True)


def test_export_lowercases_standard_split_names(tmp_path):
    with DatasetWriter(tmp_path / "ds") as writer:
        for number, split in enumerate(("Train", "VAL")):
            writer.add_frame("a", number, [], Camera(900, 900, 320, 240, 640, 480), split=split)
    assert round_trip("kitti", LAA3D(tmp_path / "ds"), tmp_path).splits == ["Train", "VAL"]
    assert (tmp_path / "out/ImageSets/val.txt").read_text() == "000001\n"


def test_bop_import_of_a_partial_export_keeps_its_obj_ids(flights, tmp_path):
    export_dataset("bop", flights.select(category="Helicopter"), tmp_path / "out")
    import_dataset("bop", tmp_path / "out", tmp_path / "back")
    imported = LAA3D(tmp_path / "back", split="test")
    assert evaluate_detection(imported, tmp_path / "out/test", format="bop").ads == pytest.approx(100, abs=0.01)
    export_dataset("bop", imported, tmp_path / "again")
    assert [path.name for path in (tmp_path / "again/models").glob("*.ply")] == ["obj_000003.ply"]


def test_import_keeps_rotation_added_after_export(tmp_path):
    with DatasetWriter(tmp_path / "ds") as writer:
        writer.add_frame("a", 0, Boxes([[0, 0, 9]], (1, 2, 3), category="MAV"), Camera(900, 900, 320, 240, 640, 480))
    export_dataset("kitti", LAA3D(tmp_path / "ds"), tmp_path / "out")
    path = tmp_path / "out/training/label_2/000000.txt"
    path.write_text(" ".join([*path.read_text().split()[:-1], "0"]))
    import_dataset("kitti", tmp_path / "out", tmp_path / "back")
    np.testing.assert_allclose(LAA3D(tmp_path / "back").get_boxes("a/0").yaw_pitch_roll_deg, [[90, 0, 0]], atol=1e-3)


def test_level_results_get_yaw_warning(flights):
    frame = next(frame for frame in flights.frame if frame.world_T_camera is not None)
    boxes, turn = flights.get_boxes(frame.token), frame.world_T_camera.inverse().rotation
    boxes = boxes.replace(score=np.ones(3))
    assert not flights.read_results({frame.token: boxes}).notes
    for rotation in (LEVEL, turn):
        (note,) = flights.read_results({frame.token: boxes.replace(rotation=np.tile(rotation, (3, 1)))}).notes
        assert "yaw alone" in note


def test_import_keeps_edits_to_exported_labels(flights, tmp_path):
    export_dataset("kitti", flights, tmp_path / "out")
    path = tmp_path / "out/training/label_2/000000.txt"
    _, second, third = (line.split() for line in path.read_text().splitlines())
    third[13] = str(float(third[13]) + 0.5)
    path.write_text(f"{' '.join(third)}\n{' '.join(second)}\n")
    import_dataset("kitti", tmp_path / "out", tmp_path / "back")
    actual, expected = LAA3D(tmp_path / "back").get_sample(0).boxes, flights.get_sample(0).boxes[[2, 1]]
    assert actual.track_id.tolist() == expected.track_id.tolist()
    np.testing.assert_allclose(actual.center - expected.center, [[0, 0, 0.5], [0, 0, 0]], atol=1e-4)
    np.testing.assert_allclose(actual.yaw_pitch_roll_deg, expected.yaw_pitch_roll_deg, atol=1e-3)


@pytest.mark.parametrize("name", ["labels.csv", "labels.parquet", "labels.json"])
def test_table_file_references_source_images(flights, name, tmp_path):
    export_dataset("table", flights, tmp_path / name)
    import_dataset("table", tmp_path / name, tmp_path / "back")
    assert_same(back := LAA3D(tmp_path / "back"), flights)
    assert back.get_sample(0).path == flights.get_sample(0).path
    with pytest.raises(LAA3DError, match="--force"):
        export_dataset("table", flights, tmp_path / name)


def test_formats_and_options_are_checked(flights, tmp_path):
    for call, message in [
        (lambda: export_dataset("kiti", flights, tmp_path / "x"), "Did you mean 'kitti'"),
        (lambda: export_dataset("mav6d", flights, tmp_path / "x"), "cannot be exported"),
        (lambda: export_dataset("coco", flights, tmp_path / "x", images="move"), "link, copy, none"),
        (lambda: import_dataset("yolo", tmp_path, tmp_path / "x"), "no data.yaml"),
        (lambda: import_dataset("kitti", tmp_path, tmp_path / "x", image_size="wide"), "1920x1080"),
        (lambda: import_dataset("kitti", tmp_path, tmp_path / "x", nose_axis="y"), "laa3d only"),
        (lambda: import_dataset("bop", tmp_path / "absent", tmp_path / "x"), "does not exist"),
    ]:
        with pytest.raises(LAA3DError, match=message):
            call()
    for format in [*RESULT_FORMATS, "mav6d"]:
        with pytest.raises(LAA3DError, match=tmp_path.name):
            import_dataset(format, tmp_path, tmp_path / "x")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("format", ["kitti", "coco", "omni3d", "laa3d"])
def test_import_keeps_edits_to_exported_splits(format, tmp_path, caplog):
    splits = ["Train", "val", "val-night", "mine", None]
    ds = make_dataset(tmp_path / "ds", [make_box_row(sequence=f"s{n}", split=name) for n, name in enumerate(splits)])
    assert_same(round_trip(format, ds, tmp_path), ds)
    assert "splits were changed" not in caplog.text
    (path,) = (each for each in (tmp_path / "out").rglob("*mine*") if each.is_file())
    path.rename(path.with_name(path.name.replace("mine", "val3")))
    import_dataset(format, tmp_path / "out", tmp_path / "edited")
    frames = LAA3D(tmp_path / "edited").frame
    assert [list(frames[n].splits) for n in (0, 3, 4)] == [["train"], ["val3"], []]
    assert "splits were changed" in caplog.text
