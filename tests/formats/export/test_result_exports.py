"""`export_results`: every results format scores the same after export."""

import json
import pickle

import numpy as np
import pytest
from typer.testing import CliRunner

from laa3d_devkit import LAA3D, LAA3DError, export_results, write_table
from laa3d_devkit.cli.app import app
from laa3d_devkit.eval import evaluate_detection, evaluate_tracking
from laa3d_devkit.formats import export_dataset, import_dataset
from tests.scenes import make_box_row, make_dataset, make_empty_frame, to_results

NAME_BY_FORMAT = {
    "table": "r.csv",
    "laa3d": "result.pkl",
    "kitti": "r",
    "kitti-tracking": "r",
    "coco": "r.json",
    "omni3d": "r.json",
    "nuscenes": "r.json",
    "bop": "r.csv",
}
FORMATS = pytest.mark.parametrize("format", NAME_BY_FORMAT)


def make_noisy_results(ds, *, resize):
    """Shuffled results with pose errors, nearly equal scores, a track switch and untracked boxes."""
    rng = np.random.default_rng(0)
    table = ds.to_pandas().dropna(subset="category").sample(frac=1, random_state=0).reset_index(drop=True)
    table[["x", "y", "z"]] += rng.normal(0, 1, (len(table), 3))
    table[["qw", "qx", "qy", "qz"]] += rng.normal(0, 0.1, (len(table), 4))
    table[["length", "width", "height"]] *= rng.uniform(0.9, 1.1, (len(table), 3)) if resize else 1
    table["score"] = 0.5 + 1e-13 * rng.integers(0, 20, len(table))
    table.loc[table["frame"] > 12, "track_id"] = "7"
    table.loc[:3, "track_id"] = "-1"
    return table


def assert_same_metrics(actual, expected):
    np.testing.assert_allclose(list(actual.metric_values.values()), list(expected.metric_values.values()), atol=1e-5)


@FORMATS
@pytest.mark.parametrize("split", ["val", "all"])
def test_export_results_preserves_scores(flights, format, split, tmp_path):
    ds, path = flights.select(split=split), tmp_path / NAME_BY_FORMAT[format]
    results = flights.read_results(make_noisy_results(flights, resize=format != "bop"))
    notes = export_results(format, ds, results, path)
    assert any("outside the selection" in note for note in notes) == (split == "val")
    exported, expected = ds.read_results(path, format), evaluate_detection(ds, results)
    assert 20 < expected.map < 95
    assert_same_metrics(evaluate_detection(ds, exported), expected)
    if format in ("kitti", "bop"):
        assert exported.track_id is None and any("no track ids" in note for note in notes)
    else:
        assert_same_metrics(evaluate_tracking(ds, exported), evaluate_tracking(ds, results))


@pytest.mark.parametrize("format", ["laa3d", "kitti-tracking", "nuscenes", "bop"])
def test_export_results_preserves_scores_on_imported_dataset(flights, format, tmp_path):
    export_dataset(format, flights.select(split="val"), tmp_path / "export", images="none")
    for path in (tmp_path / "export/laa3d_sidecar").iterdir():
        path.unlink()
    (tmp_path / "export/laa3d_sidecar").rmdir()
    import_dataset(
        format,
        tmp_path / "export",
        tmp_path / "ds",
        image_size=(64, 48),
        **{"nose_axis": "y"} if format == "laa3d" else {},
    )
    ds, path = LAA3D(tmp_path / "ds", "all"), tmp_path / NAME_BY_FORMAT[format]
    results = make_noisy_results(ds.select(), resize=format != "bop").drop(columns="track_id")
    export_results(format, ds, results, path)
    assert_same_metrics(evaluate_detection(ds, path, format=format), evaluate_detection(ds, results))


@FORMATS
def test_export_results_accepts_unlabeled_frames_and_empty_results(format, tmp_path):
    rows = [make_box_row(split="train"), make_empty_frame(1, split="test", labelled=False)]
    ds, path = make_dataset(tmp_path / "ds", rows).select(split="test"), tmp_path / NAME_BY_FORMAT[format]
    export_results(format, ds, [make_box_row(frame=1, score=0.25)], path)
    assert ds.read_results(path, format).in_frame("s/1").score.tolist() == [0.25]
    with pytest.raises(LAA3DError, match="--force"):
        export_results(format, ds, [], path)
    export_results(format, ds, [], path, force=True)
    assert len(ds.read_results(path, format)) == 0


def test_export_results_writes_worked_values(tmp_path):
    row = make_box_row(0, 0, 51, size=(2, 4, 1), track_id="5", score=1.0)
    ds = make_dataset(tmp_path / "ds", [make_box_row(), make_empty_frame(1)])
    for format in ("kitti", "coco", "nuscenes", "laa3d"):
        export_results(format, ds, [row], tmp_path / format)
    name, *numbers = (tmp_path / "kitti/data/000000.txt").read_text().split()
    expected = [-1, -1, -np.pi / 2, 920, 630, 1000, 650, 1, 4, 2, 0, 0.5, 51, -np.pi / 2, 1]
    assert name == "MAV" and list(map(float, numbers)) == pytest.approx(expected)
    assert (tmp_path / "kitti/data/000001.txt").read_text() == ""
    assert json.loads((tmp_path / "coco").read_text())[0]["bbox"] == [920, 630, 80, 20]
    (box,), no_boxes = json.loads((tmp_path / "nuscenes").read_text())["results"].values()
    assert (box["translation"], box["size"], box["tracking_id"], no_boxes) == ([51, 0, 0], [4, 2, 1], "5", [])
    assert isinstance(box["detection_score"], float)  # nuscenes-devkit asserts this type
    records = pickle.loads((tmp_path / "laa3d").read_bytes())
    assert [record["pred_box9d"].shape for record in records] == [(1, 10), (0, 10)]


@pytest.mark.parametrize(
    ("format", "rows", "options", "message"),
    [
        ("bop", [make_box_row(size=(2, 2, 3))], {}, "--snap-sizes"),
        ("bop", [make_box_row(category="eVTOL")], {}, "no BOP object"),
        ("coco", [make_box_row(), make_box_row(category="bird")], {}, "category 'bird'"),
        ("coco", [make_box_row(track_id=1), make_box_row(z=60, track_id=1)], {}, "track"),
        ("coco", [make_box_row()], {"task": "tracking"}, "no track_id"),
        ("coco", [make_box_row()], {"snap_sizes": True}, "bop only"),
        ("kitti", [make_box_row()], {"task": "tracking"}, "no track ids"),
        ("kitti", [make_box_row(frame=9)], {}, "9"),
        ("table", [make_box_row()], {}, "Name a .parquet"),
        ("mav6d", [make_box_row()], {}, "The format mav6d cannot be"),
    ],
)
def test_export_results_rejects_invalid_input(format, rows, options, message, tmp_path):
    ds = make_dataset(tmp_path / "ds", [make_box_row()])
    with pytest.raises(LAA3DError, match=message):
        export_results(format, ds, rows, tmp_path / "out", **options)
    assert [path.name for path in tmp_path.iterdir()] == ["ds"]


def test_export_results_never_replaces_dataset(tmp_path):
    ds = make_dataset(tmp_path, [make_box_row()])
    with pytest.raises(LAA3DError, match="part of the dataset"):
        export_results("coco", ds, [make_box_row()], ds.manifest_path, force=True)


def test_export_results_command_converts_between_formats(tmp_path):
    ds = make_dataset(tmp_path / "ds", [make_box_row()])
    write_table(tmp_path / "r.parquet", to_results([make_box_row(z=52, size=(2, 2, 3))]))
    for arguments in (
        ["coco", ds.root, tmp_path / "r.parquet", tmp_path / "r.json"],
        ["bop", ds.root, tmp_path / "r.json", tmp_path / "r.csv", "--format", "coco", "--snap-sizes"],
    ):
        assert CliRunner().invoke(app, ["export-results", *map(str, arguments)], catch_exceptions=False).exit_code == 0
    (box,) = ds.read_results(tmp_path / "r.csv", "bop").in_frame(0)
    assert [*box.center, *box.size] == [0, 0, 52, 2, 2, 2]
