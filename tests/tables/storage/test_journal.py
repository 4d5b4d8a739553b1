import pickle
import subprocess
import sys

import numpy as np
import pytest

from laa3d_devkit import LAA3D, DatasetWriter, LAA3DError
from laa3d_devkit.eval import evaluate_detection
from laa3d_devkit.formats import export_dataset, import_dataset
from laa3d_devkit.geometry import LEVEL
from laa3d_devkit.tables.editor import ConflictError, DatasetEditor
from laa3d_devkit.tables.schema.records import SCHEMA
from laa3d_devkit.tables.storage.builder import build_tables
from laa3d_devkit.tables.storage.edits import AircraftTypeEdit, AnnotationEdit, Edit
from laa3d_devkit.tables.storage.journal import apply_edits
from laa3d_devkit.tables.storage.loading import load_store
from laa3d_devkit.tables.storage.store import Store
from tests.scenes import make_box_row, make_dataset, make_empty_frame

DRONE = AnnotationEdit("MAV", (1.0, 2.0, 30.0), (2.0, 2.0, 2.0), tuple(LEVEL.tolist()), "7")


def save_edit(editor, sequence, frames, **more):
    return editor.save(Edit(sequence, frames, **more), editor.read(sequence).revision)


@pytest.fixture
def root(tmp_path):
    rows = [
        make_box_row(track_id=1, split="val", visibility=0.5),
        make_box_row(frame=2, track_id=1),
        make_empty_frame(3),
        make_box_row(sequence="t"),
    ]
    return make_dataset(tmp_path / "ds", rows).root


def test_random_edits_match_directly_written_dataset(tmp_path):
    rng = np.random.default_rng(0)
    state = {(name, frame): [] for name in "ab" for frame in (0, 2, 5)}
    untouched = make_box_row(sequence="c", track_id="0")
    editor = DatasetEditor(
        make_dataset(tmp_path / "ds", [untouched, *(make_empty_frame(frame, name) for name, frame in state)]).root
    )
    for step in range(12):
        name, frames = str(rng.choice(["a", "b"])), {}
        for frame in rng.choice([0, 2, 5], 2, replace=False).tolist():
            drawn = [(str(rng.choice(["MAV", "eVTOL"])), rng.uniform(), str(i)) for i in range(rng.integers(3))]
            state[name, frame] = drawn if rng.random() < 0.8 else None
            labels = tuple(AnnotationEdit(kind, (x, 0, 50), (2, 2, 2), LEVEL, track) for kind, x, track in drawn)
            frames[frame] = None if state[name, frame] is None else labels
        save_edit(editor, name, frames)
        if step % 5 == 4:
            editor.compact_journal()
        rows = [
            make_empty_frame(frame, name, labelled=drawn is not None)
            for (name, frame), drawn in state.items()
            if not drawn
        ]
        for (name, frame), drawn in state.items():
            rows += [make_box_row(x, frame=frame, sequence=name, category=c, track_id=t) for c, x, t in drawn or ()]
        assert LAA3D(editor.root).to_arrow().equals(make_dataset(tmp_path / str(step), [*rows, untouched]).to_arrow())


@pytest.mark.parametrize("seed", range(6))
def test_journal_replay_matches_full_rebuild(tmp_path, seed):
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    def label():
        more = pick(None, "1", "2", "10"), pick(None, None, *"klmnop"), pick(None, None, (1, 2, 3, 4))
        kind, rotation = pick("MAV", "mav", "eVTOL", "kite"), pick(None, DRONE.rotation)
        return AnnotationEdit(
            kind, (rng.uniform(), 0, 9), (1, 1, 1), rotation, *more, keyframe=pick(None, None, True, False)
        )

    with DatasetWriter(tmp_path) as writer:
        writer.add_sequence("c-empty", weather="rain")
        for name in "abcde":
            writer.add_frame(name, 0, [], split="val")
    editor, edits = DatasetEditor(tmp_path), []
    for step in range(12):
        name, labels = pick(*"abcde", "c-empty"), pick(None, (), (label(),), (label(), label(), label()))
        edits.append(Edit(name, {} if name == "c-empty" else {0: labels}, pick(None, None, True, False)))
        editor.save(edits[-1], editor.read(name).revision)
        opened, built = (
            load_store(tmp_path),
            Store(tmp_path, editor.store.manifest, build_tables(apply_edits(editor.store, edits))),
        )
        for table, fields in SCHEMA.items():
            for field in fields:
                assert opened.has_column(table, field) == built.has_column(table, field)
                assert opened.get_arrow_column(table, field).equals(built.get_arrow_column(table, field))
                np.testing.assert_array_equal(opened.get_column(table, field), built.get_column(table, field))
        if step % 4 == 3:
            editor.compact_journal()
            edits.clear()


def test_edit_is_visible_to_new_readers_only(root, tmp_path):
    editor, before = DatasetEditor(root), LAA3D(root)
    save_edit(editor, "s", {0: (DRONE,)}, reviewed=True, aircraft_types=(AircraftTypeEdit("kite", "toy", (1, 1, 1)),))
    between = LAA3D(root)
    pickles = pickle.dumps((before, between))
    assert (between.sequence["s"].reviewed, between.sequence["t"].reviewed) == (True, None)
    assert between.aircraft_type["kite"].category == "toy"
    assert between.check().ok
    assert evaluate_detection(LAA3D(root, "val"), [make_box_row(1, 2, 30)]).ads == pytest.approx(100)
    export_dataset("table", between, tmp_path / "labels.csv")
    import_dataset("table", tmp_path / "labels.csv", tmp_path / "copy")
    assert LAA3D(tmp_path / "copy").annotation[0].track_id == "7"

    save_edit(editor, "s", {0: None})
    editor.compact_journal()
    for old, middle in ((before, between), pickle.loads(pickles)):
        assert [ds.get_boxes("s/0").center.tolist() for ds in (old, middle)] == [[[0, 0, 50]], [[1, 2, 30]]]
    assert LAA3D(root).get_boxes("s/0") is None
    assert LAA3D(root).selection.store.journal_bytes == 0


def test_append_preserves_edits_and_editor_reloads(root):
    editor = DatasetEditor(root)
    seen = save_edit(editor, "s", {3: (DRONE,)})
    assert make_dataset(root, [make_box_row(sequence="a")], append=True).get_boxes("s/3").track_id.tolist() == ["7"]
    with pytest.raises(ConflictError):
        editor.save(Edit("s", {3: ()}), seen.revision)
    assert editor.read("s").frames == seen.frames
    assert seen.frames[0][0].visibility == 0.5
    save_edit(editor, "a", {0: ()})
    assert len(LAA3D(root).annotation) == 4


def test_editors_conflict_only_within_one_sequence(root):
    first, second = DatasetEditor(root), DatasetEditor(root)
    stale, other = second.read("s").revision, second.read("t").revision
    save_edit(first, "s", {0: (DRONE,)})
    with pytest.raises(ConflictError, match="changed elsewhere"):
        second.save(Edit("s", {0: ()}), stale)
    second.save(Edit("t", {0: ()}), other)
    assert second.read("s").frames[0] == (DRONE,)
    assert first.read("t").frames[0] == ()


@pytest.mark.parametrize(
    ("frames", "message"),
    [
        ({1: ()}, "no frame s/1"),
        ({0: (AnnotationEdit("MAV", (0, 0, 9), (1, 0, 1)),)}, "Frame s/0, box 0: size"),
        ({0: (AnnotationEdit("MAV", (0, np.nan, 9), (1, 1, 1)),)}, "finite numbers"),
        ({0: (AnnotationEdit(" ", (0, 0, 9), (1, 1, 1)),)}, "category is missing"),
    ],
)
def test_invalid_edit_is_not_journaled(root, frames, message):
    with pytest.raises(LAA3DError, match=message):
        save_edit(DatasetEditor(root), "s", frames)
    assert not list(root.glob("tables/*/journal*"))


def test_journal_ignores_truncated_line_and_reports_corrupt_line(root):
    save_edit(DatasetEditor(root), "s", {0: (DRONE,)})
    save_edit(DatasetEditor(root), "s", {2: (), 3: (DRONE,)})
    (path,) = root.glob("tables/*/journal.jsonl")
    first, second = path.read_bytes().splitlines(keepends=True)
    for cut in (1, len(second) // 2, len(second) - 1):
        path.write_bytes(first + second[:cut])
        assert [each.token for each in LAA3D(root).annotation] == ["s/0@0", "s/2@0", "t/0@0"]
    save_edit(DatasetEditor(root), "t", {0: ()})
    assert [each.track_id for each in LAA3D(root).annotation] == ["7", "1"]
    path.write_bytes(first + b"\xff?\n" + second)
    with pytest.raises(LAA3DError, match="line 2 is corrupt"):
        LAA3D(root)


EDITING = """
import itertools, sys
from laa3d_devkit.tables.editor import DatasetEditor
from laa3d_devkit.tables.storage.edits import AnnotationEdit, Edit
editor = DatasetEditor(sys.argv[1])
for x in itertools.count(1):
    labels = (AnnotationEdit("MAV", (x, 0, 9), (1, 1, 1)),)
    editor.save(Edit("s", {0: labels, 3: labels}), editor.read("s").revision)
    print(x, flush=True)
    if x % 4 == 0:
        editor.compact_journal()
"""


@pytest.mark.parametrize("after", [3, 8])
def test_acknowledged_edits_persist_after_kill(root, after):
    with subprocess.Popen([sys.executable, "-c", EDITING, root], stdout=subprocess.PIPE) as child:
        acknowledged = [int(child.stdout.readline()) for _ in range(after)]
        child.kill()
        acknowledged += map(int, child.stdout.read().split())
    first, last = (LAA3D(root).get_boxes(token).center[0, 0] for token in ("s/0", "s/3"))
    assert first == last
    assert first - acknowledged[-1] in (0, 1)
