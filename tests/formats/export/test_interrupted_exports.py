"""Exports that are killed, run out of disk space or run concurrently."""

import errno
import os
import shutil
from pathlib import Path

import pytest

from laa3d_devkit import LAA3D, LAA3DError
from laa3d_devkit.eval import evaluate_detection
from laa3d_devkit.formats import export_dataset, import_dataset
from laa3d_devkit.formats.export import staging
from laa3d_devkit.utils.atomic import write_file_atomically
from tests.fault_injection import IGNORE_TEMPORARY, raise_disk_full, read_directory_files, snapshot_after_each_rename
from tests.scenes import make_box_row, make_dataset


@pytest.fixture
def ds(tmp_path):
    return make_dataset(tmp_path / "ds", [make_box_row(split="val")])


def test_forced_export_preserves_user_files(ds, tmp_path):
    export_dataset("kitti", ds, out := tmp_path / "out")
    user_files = {"training/label_2/notes.txt": b"mine", "annotations/mine.json": b"mine"}
    for name, data in user_files.items():
        (out / name).parent.mkdir(exist_ok=True)
        (out / name).write_bytes(data)
    export_dataset("coco", ds, out, force=True)
    export_dataset("coco", ds, tmp_path / "fresh")
    assert read_directory_files(out) == read_directory_files(tmp_path / "fresh") | user_files


def test_export_does_not_overwrite_concurrent_export(ds, tmp_path):
    (out := tmp_path / "out").mkdir()
    with (
        pytest.raises(LAA3DError, match="not empty"),
        staging.stage_export(out, ds.selection.store, force=False) as directory,
    ):
        (directory / "annotations").touch()
        export_dataset("coco", ds, out)
    assert (out / "annotations/val.json").is_file()


def test_forced_export_repairs_interrupted_export(ds, tmp_path, monkeypatch):
    out, snapshots, rename = tmp_path / "out", [], Path.rename
    export_dataset("kitti", ds, out)

    def rename_with_snapshot(source, target):
        snapshots.append(shutil.copytree(out, tmp_path / f"moment-{len(snapshots)}", ignore=IGNORE_TEMPORARY))
        return rename(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", rename_with_snapshot)
        export_dataset("yolo", ds, out, force=True)
    export_dataset("coco", ds, out, force=True)
    assert len(snapshots) > 5
    for snapshot in snapshots:
        export_dataset("coco", ds, snapshot, force=True)
        assert set(os.listdir(snapshot)) == set(os.listdir(out))


@pytest.mark.parametrize(("format", "part"), [("kitti", "training"), ("bop", "val"), ("laa3d", ".")])
def test_readers_reject_incomplete_export(ds, tmp_path, monkeypatch, format, part):
    export_dataset(format, ds, out := tmp_path / "out")
    (out / part / "mine").touch()
    *snapshots, last = snapshot_after_each_rename(
        lambda to: export_dataset(format, ds, to, force=True), out, monkeypatch
    )
    for snapshot in snapshots:
        for read in (
            LAA3D,
            lambda directory: import_dataset(format, directory / part, tmp_path / "back"),
            lambda directory: evaluate_detection(ds, directory, format=format),
        ):
            with pytest.raises(LAA3DError, match=r"is incomplete.*--force.*UNFINISHED-export"):
                read(snapshot)
    import_dataset(format, last, tmp_path / "back")


def test_export_preserves_user_directory_named_like_marker(ds, tmp_path):
    export_dataset("kitti", ds, out := tmp_path / "out")
    (notes := out / "UNFINISHED-export/draft/new/notes.txt").parent.mkdir(parents=True)
    notes.write_text("mine")
    export_dataset("kitti", ds, out, force=True)
    assert notes.read_text() == "mine"
    assert os.listdir(out / "UNFINISHED-export") == ["draft"]
    import_dataset("kitti", out, tmp_path / "back")


def test_readers_accept_unrelated_files_in_incomplete_export(ds, tmp_path, monkeypatch):
    export_dataset("kitti", ds, out := tmp_path / "out")
    export_dataset("laa3d", ds, out / "source", images="none")
    shutil.copytree(out / "training/label_2", out / "training/results")
    *snapshots, _ = snapshot_after_each_rename(lambda to: export_dataset("kitti", ds, to, force=True), out, monkeypatch)
    for snapshot in snapshots[:: len(snapshots) // 3]:
        assert len(LAA3D(snapshot / "source", image_size="64x48").frame) == len(ds.frame)
        assert len(ds.read_results(snapshot / "training/results", "kitti"))


def test_export_reports_full_disk_with_destination_path(ds, tmp_path):
    staged = staging.stage_export(tmp_path / "out", ds.selection.store, force=False)
    message = f"out cannot be written: {os.strerror(errno.ENOSPC)}.$"
    with pytest.raises(LAA3DError, match=message), staged as directory, write_file_atomically(directory / "a"):
        raise_disk_full()
    assert os.listdir(tmp_path) == ["ds"]
