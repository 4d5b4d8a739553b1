import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

from laa3d_devkit import LAA3D, DatasetWriter, LAA3DError, merge_datasets
from laa3d_devkit.cli.app import app
from laa3d_devkit.cli.conditions import parse_condition
from laa3d_devkit.eval import evaluate_detection
from laa3d_devkit.tables.editor import DatasetEditor
from laa3d_devkit.tables.storage.edits import Edit
from laa3d_devkit.tables.storage.export_ids import get_export_ids
from tests import scenes
from tests.scenes import CAMERA, make_box_row, make_random_scene, to_results


def make_dataset(root, sequences=("a", "b"), mesh_text="v 0 0 0"):
    rows = []
    for sequence, split, weather in zip(sequences, ("train", "val"), ("rain", "fog"), strict=True):
        for number in range(2):
            image = root / f"frames/{sequence}/{number}.jpg"
            image.parent.mkdir(parents=True, exist_ok=True)
            image.write_text(f"{root.name} {sequence} {number}")
            fields = {"sequence": sequence, "frame": number, "split": split, "weather": weather, "image": str(image)}
            rows += [CAMERA | make_box_row(z=z, track_id=z, aircraft_type="quad", **fields) for z in (30, 70)]
    (root / "quad.obj").write_text(mesh_text)
    with DatasetWriter(root) as writer:
        writer.add_table(rows)
        writer.add_sequence(sequences[1], tags={"site": "harbor, east", "wind": 7}, reviewed=True)
        writer.add_aircraft_type("quad", "MAV", size=(2, 2, 2), keypoints={"nose": (1, 0, 0)}, mesh="quad.obj")
    return LAA3D(root)


def read_type(ds, name="quad"):
    record = ds.aircraft_type[name]
    return record.size.tolist(), record.keypoints["nose"].tolist(), (ds.root / record.mesh).read_text()


def run_command(*arguments):
    result = CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0, result.output


def test_subset_with_copied_images_is_self_contained(tmp_path):
    source = make_dataset(tmp_path / "source")
    conditions = ("--where", "split=val", "--where", "range_m=50..100")
    run_command("subset", source.root, tmp_path / "out", *conditions, "--images", "copy")
    shutil.rmtree(source.root)
    ds = LAA3D(shutil.move(tmp_path / "out", tmp_path / "moved"))
    assert [Path(sample.path).read_text() for sample in ds.iter_frames()] == ["source b 0", "source b 1"]
    assert read_type(ds) == ([2, 2, 2], [1, 0, 0], "v 0 0 0")
    assert (ds.splits, ds.sequence["b"].tags["wind"], ds.sequence["b"].weather) == (["val"], "7", "fog")
    assert [each.token for each in ds.annotation] == ["b/0@1", "b/1@1"]
    assert ds.get_sample(0).ignored.center.tolist() == [[0, 0, 30]]
    assert get_export_ids(ds.selection.store, "frame").tolist() == [2, 3]
    with DatasetEditor(ds.root) as editor:
        snapshot = editor.read("b")
        editor.save(Edit("b", {0: snapshot.frames[0]}), snapshot.revision)
    assert len(LAA3D(ds.root).annotation) == 2


@pytest.mark.parametrize("conditions", [{"range_m": (40, None)}, {"category": "MAV"}, {"aircraft_type": "a"}])
def test_saved_selection_scores_as_selection(tmp_path, conditions):
    ground_truth, results = make_random_scene(3, frames=8)
    selection = scenes.make_dataset(tmp_path / "source", ground_truth).select(**conditions)
    halves = [selection.select(sequence=name).save(tmp_path / name) for name in ("0", "1")]
    expected = evaluate_detection(selection, to_results(results)).to_dict()
    for ds in (selection.save(tmp_path / "out"), merge_datasets(halves, tmp_path / "merged")):
        actual = evaluate_detection(ds, to_results(results)).to_dict()
        assert actual["classes"] == expected["classes"]
    assert evaluate_detection(LAA3D(selection.root), to_results(results)).to_dict()["classes"] != expected["classes"]


@pytest.mark.parametrize("images", ["link", "copy"])
def test_merge_keeps_images_types_and_splits(tmp_path, images):
    first, second = make_dataset(tmp_path / "one", ("m", "n")), make_dataset(tmp_path / "two")
    ds = merge_datasets([first, second.root], tmp_path / "out", images=images)
    expected = [f"{name} {number}" for name in ("two a", "two b", "one m", "one n") for number in range(2)]
    assert [Path(sample.path).read_text() for sample in ds.iter_frames()] == expected
    assert Path(ds.get_sample(0).path).is_relative_to(ds.root) == (images == "copy")
    assert [each.name for each in ds.select(split="val").sequence] == ["b", "n"]
    assert read_type(ds) == read_type(first)
    assert len(ds.instance) == 8


def test_merge_requires_prefix_for_clashing_names(tmp_path):
    roots = [make_dataset(tmp_path / "one/ds").root, make_dataset(tmp_path / "two/ds", ("A", "c"), "v 1 1 1").root]
    with pytest.raises(LAA3DError, match=r"sequences: A, a\..*--prefix"):
        merge_datasets(roots, tmp_path / "out")
    with pytest.raises(LAA3DError, match=r"keypoints or meshes: quad\..*--prefix"):
        merge_datasets([roots[0], LAA3D(roots[1], "val")], tmp_path / "out")
    assert not (tmp_path / "out").exists()
    run_command("merge", *roots, "--out", tmp_path / "out", "--prefix")
    ds = LAA3D(tmp_path / "out")
    assert [each.name for each in ds.sequence] == ["one-ds-a", "one-ds-b", "two-ds-A", "two-ds-c"]
    assert [read_type(ds, ds.annotation[row].aircraft_type)[2] for row in (0, -1)] == ["v 0 0 0", "v 1 1 1"]


def test_save_rejects_unsafe_output(tmp_path):
    ds = make_dataset(tmp_path / "source")
    ds.save(tmp_path / "out")
    (ds.root / "frames/a/0.jpg").unlink()
    for out, options, message in (
        (ds.root, {"force": True}, "is being read"),
        (tmp_path / "out", {}, "holds a dataset already"),
        (tmp_path / "new", {"images": "copy"}, r"0\.jpg is missing"),
        (tmp_path / "new", {"images": "none"}, "link or copy"),
    ):
        with pytest.raises(LAA3DError, match=message):
            ds.save(out, **options)
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize("container", ["arrow", "pandas", "parquet"])
def test_add_table_keeps_keypoints_and_meshes(tmp_path, container):
    source = make_dataset(tmp_path / "source")
    pq.write_table(source.to_arrow(), tmp_path / "labels.parquet")
    tables = {"arrow": source.to_arrow(), "pandas": source.to_pandas()[2:], "parquet": tmp_path / "labels.parquet"}
    with DatasetWriter(tmp_path / "out") as writer:
        writer.add_table(tables[container])
    shutil.rmtree(source.root)
    assert read_type(LAA3D(tmp_path / "out")) == ([2, 2, 2], [1, 0, 0], "v 0 0 0")


def test_where_matches_select(tmp_path):
    ds = make_dataset(tmp_path)
    for text, conditions in {
        "weather = rain, fog": {"weather": ["rain", "fog"]},
        "range_m=..50": {"range_m": (None, 50)},
        "frame=1": {"frame": 1},
        "frame=a/1": {"frame": "a/1"},
        "reviewed=True": {"reviewed": True},
        "track_id=30": {"track_id": 30},
        "wind=5..": {"wind": (5, None)},
        'site="harbor, east"': {"site": "harbor, east"},
    }.items():
        actual = [
            each.token
            for each in LAA3D._from_selection(LAA3D(tmp_path).selection.apply_steps([parse_condition(text)])).annotation
        ]
        assert actual and actual == [each.token for each in ds.select(**conditions).annotation], text
    for text in ("val", "range_m>=5", "range_m=50", "range_m=50-100", "range_m=a..b", "range_m=9..1", "reviewed=2"):
        with pytest.raises(LAA3DError, match=text.partition("=")[0]):
            LAA3D._from_selection(LAA3D(tmp_path).selection.apply_steps([parse_condition(text)]))


def test_subset_accepts_several_conditions_after_one_where(tmp_path):
    source = make_dataset(tmp_path / "source")
    run_command("subset", source.root, tmp_path / "out", "--where", "split=val", "range_m=50..100")
    assert [each.token for each in LAA3D(tmp_path / "out").annotation] == ["b/0@1", "b/1@1"]


def test_merge_with_prefix_rejects_repeated_sequence(tmp_path):
    source = make_dataset(tmp_path / "source")
    with pytest.raises(LAA3DError, match=r"source-b\. Give each sequence of a dataset once"):
        merge_datasets([source, source.select(split="val")], tmp_path / "out", prefix=True)


def test_dataset_contains_and_indexes_only_selected_frames(tmp_path):
    val = make_dataset(tmp_path / "source").select(split="val")
    assert all(frame in val for frame in ("b/0", val.frame[1], val[0]))
    assert not any(frame in val for frame in ("a/0", "b/9", "b", None, 0))
    with pytest.raises(IndexError, match="no frame 2: the selection has 2 frames"):
        val[2]
