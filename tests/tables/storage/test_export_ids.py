import shutil
from pathlib import Path

import pytest

from laa3d_devkit import LAA3D, LAA3DError
from laa3d_devkit.tables.editor import DatasetEditor
from laa3d_devkit.tables.storage import tokens
from laa3d_devkit.tables.storage.edits import AnnotationEdit, Edit
from laa3d_devkit.tables.storage.export_ids import get_export_ids
from tests.scenes import make_box_row, make_dataset

TABLES = {"sequence": "sequence", "frame": "frame", "frame_slot": "frame", "instance": "instance"}
TABLES |= {"category": "category", "object": "annotation"}


def read_ids(root):
    selection = LAA3D(root).selection
    store = selection.store
    return {
        (kind, token): number
        for kind, table in TABLES.items()
        for token, number in zip(
            tokens.get_tokens(store, table, selection.get_row_indices(table)), get_export_ids(store, kind), strict=True
        )
    }


def save_labels(root, sequence, number, *labels):
    editor = DatasetEditor(root)
    snapshot = editor.read(sequence)
    editor.save(Edit(sequence, {number: (*(snapshot.frames[number] or ()), *labels)}), snapshot.revision)


def test_export_ids_are_unchanged_after_append(tmp_path):
    make_dataset(tmp_path, [make_box_row(sequence="m", frame=n, track_id="k", source_id=str(n + 4)) for n in (2, 3)])
    before = read_ids(tmp_path)
    assert [before["frame", "m/2"], before["frame_slot", "m/2"], before["instance", "m#k"]] == [6, 2, 0]
    added = [
        make_box_row(sequence="a", source_id="6", category="bird", size=(1, 1, 1)),
        make_box_row(sequence="a", frame=1),
    ]
    added += [
        make_box_row(sequence="m", frame=10**7, track_id="a", size=(1, 1, 1)),
        make_box_row(sequence="m", source_id="40"),
    ]
    make_dataset(tmp_path, added, append=True)
    after = read_ids(tmp_path)
    assert before.items() <= after.items()
    assert [after["frame", token] for token in ("a/0", "a/1", "m/0", "m/10000000")] == [41, 42, 40, 43]
    assert [after["object", token] for token in ("a/0@0", "a/1@0", "m/10000000@0")] == [2, 1, 3]
    assert [after["frame_slot", "m/10000000"], after["instance", "m#a"], after["sequence", "a"]] == [4, 1, 1]


@pytest.mark.parametrize("format_version", [1, 2])
def test_export_ids_are_unchanged_after_edit_and_compaction(tmp_path, format_version):
    root, sequence = tmp_path / "ds", "Zürich"
    if format_version == 1:
        shutil.copytree(Path(__file__).parents[2] / "format_1" / "dataset", root)
    else:
        make_dataset(root, [make_box_row(sequence=sequence, frame=n, track_id="k") for n in (0, 1)])
    assert LAA3D(root).summary()["format_version"] == format_version
    expected = read_ids(root)
    for number, track_id, side_m in ((1, "c", 0.7), (0, "b", 0.3)):
        save_labels(root, sequence, number, AnnotationEdit("MAV", (3, 0, 70), (side_m,) * 3, track_id=track_id))
        assert expected.items() < read_ids(root).items()
        expected = read_ids(root)
    DatasetEditor(root).compact_journal()
    assert read_ids(root) == expected
    assert LAA3D(root).summary()["format_version"] == 2
    track_numbers = [number for (kind, token), number in expected.items() if token.startswith(f"{sequence}#")]
    assert len(set(track_numbers)) == len(track_numbers) > 2


@pytest.mark.parametrize(("old", "new"), [(b"70.0", b"71.0"), (b'"crc32"', b'"crc33"')])
def test_journal_rejects_changed_line(tmp_path, old, new):
    make_dataset(tmp_path, [make_box_row()])
    save_labels(tmp_path, "s", 0, AnnotationEdit("MAV", (3, 0, 70), (1, 1, 1)))
    (path,) = tmp_path.glob("tables/*/journal.jsonl")
    path.write_bytes(path.read_bytes().replace(old, new))
    for operation in (lambda: LAA3D(tmp_path), lambda: DatasetEditor(tmp_path).compact_journal()):
        with pytest.raises(LAA3DError, match=r"journal\.jsonl, line 1 is corrupt.*checksum"):
            operation()
