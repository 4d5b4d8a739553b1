"""Corrupt tables, unsupported format versions, and pruning."""

import json
from pathlib import Path

import numpy as np
import pytest

from laa3d_devkit import LAA3D, DatasetWriter, LAA3DError, cli
from laa3d_devkit.analysis import split_dataset
from laa3d_devkit.formats import export_dataset
from laa3d_devkit.tables.editor import DatasetEditor
from laa3d_devkit.tables.storage import manifest
from laa3d_devkit.tables.storage.edits import Edit
from tests.fault_injection import raise_disk_full, read_directory_files
from tests.scenes import make_box_row, make_dataset


@pytest.fixture
def ds(tmp_path):
    return make_dataset(tmp_path / "ds", [make_box_row(split="val")])


def test_export_uses_opened_generation_after_prune(ds, tmp_path):
    editor = DatasetEditor(ds.root)
    editor.save(Edit("s", {0: ()}), editor.read("s").revision)
    opened = {"plain": ds, "edited": LAA3D(ds.root)}
    for name, opened_dataset in opened.items():
        export_dataset("table", opened_dataset, tmp_path / f"{name}.csv")
    editor.compact_journal()
    assert manifest.prune_generations(ds.root)
    for name, opened_dataset in opened.items():
        export_dataset("table", opened_dataset, tmp_path / f"{name}-pruned.csv")
        assert (tmp_path / f"{name}-pruned.csv").read_text() == (tmp_path / f"{name}.csv").read_text()


def test_export_rejects_mapped_corrupt_table_after_file_is_restored(tmp_path):
    root = make_dataset(tmp_path / "set", [make_box_row(z=51.25)]).root
    (path,) = root.glob("tables/*/annotation.arrow")
    intact_path = path.rename(tmp_path / "sound")
    path.write_bytes(intact_path.read_bytes().replace(np.float64(51.25).tobytes(), np.float64(51.5).tobytes()))
    corrupt_dataset = LAA3D(root)
    intact_path.replace(path)
    with pytest.raises(LAA3DError, match=r"annotation\.arrow is corrupt.*open"):
        export_dataset("table", corrupt_dataset, tmp_path / "out.csv")
    export_dataset("table", LAA3D(root), tmp_path / "out.csv")


def test_prune_frees_space_and_keeps_edits_when_compaction_fails(ds, monkeypatch):
    make_dataset(ds.root, [make_box_row(frame=1)], append=True)
    (Path(ds.root) / "tables/.partial-killed").mkdir()
    editor = DatasetEditor(ds.root)
    editor.save(Edit("s", {0: ()}), editor.read("s").revision)
    monkeypatch.setattr(manifest, "sync_file", raise_disk_full)
    with pytest.raises(LAA3DError, match=r"cannot be written.*edits stay in the journal"):
        cli.datasets.prune(ds.root)
    assert len(list(Path(ds.root).glob("tables/*-*"))) == 1
    assert len(LAA3D(ds.root).get_boxes("s/0")) == 0


def test_open_reports_truncated_table(ds):
    for path in Path(ds.root).glob("tables/*/*.arrow"):
        data = path.read_bytes()
        for length in (0, len(data) // 2, len(data) - 1):
            path.unlink()  # rather than change what is mapped
            path.write_bytes(data[:length])
            with pytest.raises(LAA3DError, match=f"{path.name} cannot be read"):
                LAA3D(ds.root)
        path.write_bytes(data)


def test_check_reports_corrupt_strings(ds):
    (path,) = Path(ds.root).glob("tables/*/category.arrow")
    data = path.read_bytes()
    path.unlink()
    path.write_bytes(data.replace(b"MAV", b"M\xffV"))
    with pytest.raises(LAA3DError, match=r"category\.arrow is corrupt"):
        LAA3D(ds.root).check()


def test_operations_reject_checksum_mismatch(ds):
    root = make_dataset(ds.root, [make_box_row(sequence=name, z=51.25) for name in "tuv"], append=True).root
    editor = DatasetEditor(root)
    editor.save(Edit("s", {0: ()}), editor.read("s").revision)
    path = manifest.get_table_path(root, editor.store.manifest.generation, "annotation")
    data = path.read_bytes()
    path.unlink()
    path.write_bytes(data.replace(np.float64(51.25).tobytes(), np.float64(51.5).tobytes()))
    before = read_directory_files(root)
    for operation in (
        LAA3D(root).check,
        lambda: make_dataset(root, [make_box_row(frame=1)], append=True),
        lambda: split_dataset(root, force=True),
        lambda: export_dataset("coco", LAA3D(root), root / "out"),
        lambda: export_dataset("table", LAA3D(root).select(sequence="t"), root / "out.csv"),
        editor.compact_journal,
        lambda: manifest.prune_generations(root),
    ):
        with pytest.raises(LAA3DError, match=r"annotation\.arrow is corrupt.*Restore"):
            operation()
    assert read_directory_files(root) == before
    path.write_bytes(data)
    editor.compact_journal()
    assert LAA3D(root).check().ok


def test_writers_reject_newer_format_version(ds):
    path = Path(ds.root) / "laa3d.json"
    path.write_text(newer := json.dumps(json.loads(path.read_text()) | {"format_version": 99}))
    for change in (DatasetEditor, manifest.prune_generations, lambda root: DatasetWriter(root, append=True).close()):
        with pytest.raises(LAA3DError, match=r"format version 99.*Upgrade"):
            change(path.parent)
    assert path.read_text() == newer
    assert len(list(path.parent.glob("tables/*-*"))) == 1
