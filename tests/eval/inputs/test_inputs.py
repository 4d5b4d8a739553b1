"""Results as training code really holds them."""

import json
import pickle

import numpy as np
import pytest

from laa3d_devkit import LAA3D, Box, Boxes, DatasetWriter, LAA3DError
from laa3d_devkit.eval import evaluate_detection, evaluate_forecast, evaluate_tracking, forecast_windows
from laa3d_devkit.geometry import LEVEL
from tests.scenes import BOX_COLUMNS, make_box_row, make_dataset, make_empty_frame

TRACK = [make_box_row(n / 4, frame=n, track_id=1) for n in range(14)]


@pytest.fixture
def ds(tmp_path):
    return make_dataset(tmp_path, [*TRACK, make_empty_frame(14)])


def make_single_box(frame, track_id):
    return Box((frame / 4, 0, 50), (2, 2, 2), LEVEL, category="MAV", track_id=track_id)


def test_integer_track_id_is_independent_of_notation(ds, tmp_path):
    lines = [
        ",".join(TRACK[0]),
        *(",".join(map(str, (row | {"track_id": [1, 1.0][n // 7]}).values())) for n, row in enumerate(TRACK)),
    ]
    (tmp_path / "r.csv").write_text("\n".join(lines))
    by_token = {f"s/{n}": [make_single_box(n, [1, 1.0][n // 7])] for n in range(14)} | {"s/14": []}
    assert [evaluate_tracking(ds, results).hota for results in (tmp_path / "r.csv", by_token, ds.to_pandas())] == [
        100
    ] * 3
    with pytest.raises(LAA3DError, match="track_id is empty"):
        evaluate_tracking(ds, {"s/0": [make_single_box(0, np.nan)]})
    with DatasetWriter(tmp_path / "own") as writer:
        for frame, track_id in enumerate((1, 1.0, np.nan)):
            writer.add_frame("a ", frame, [make_single_box(frame, track_id)], split=["Val", "val", None][frame])
    selected = LAA3D(tmp_path / "own", "ALL")
    assert (
        [each.token for each in selected.instance],
        len(selected.select(track_id=1.0).annotation),
        selected.splits,
    ) == (
        ["a#1"],
        2,
        ["Val"],
    )


def test_results_accept_tensors_scalars_and_unused_arrays(ds):
    torch = pytest.importorskip("torch")
    columns = {name: torch.tensor([row[name] for row in TRACK], requires_grad=True) for name in BOX_COLUMNS}
    columns |= {"sequence": "s", "frame": torch.arange(14), "category": "MAV", "track_id": torch.ones(14, dtype=int)}
    columns |= {
        "score": torch.ones(14, dtype=torch.bfloat16),
        "embedding": torch.zeros(14, 8),
        "bbox": np.zeros((14, 4)),
    }
    records = [row | {"score": torch.tensor(0.5), "track_id": torch.tensor(1), "mask": np.eye(2)} for row in TRACK]
    for results in (columns, records):
        metrics = evaluate_tracking(ds, results)
        assert metrics.hota == 100 and set(metrics.matches()["track_id"]) == {"1"}
    assert Boxes(torch.ones(3, requires_grad=True), (1, 1, 1), score=torch.ones(1, requires_grad=True)).score == [1]
    future_m = forecast_windows(ds).future_m
    assert (
        evaluate_forecast(ds, torch.tensor(future_m)).all.ade_m
        == evaluate_forecast(ds, future_m.tolist()).all.ade_m
        == 0
    )


def test_unit_check_accepts_large_class_among_small_ones(tmp_path):
    helicopter = make_box_row(z=200, category="Helicopter", size=(12, 10, 4))
    ds = make_dataset(tmp_path, [helicopter, *(make_box_row(n, size=(0.35, 0.35, 0.1)) for n in range(9))])
    assert evaluate_detection(ds, [helicopter]).classes["Helicopter"].ads == 100


def test_missing_score_and_json_nan_are_reported(ds, tmp_path):
    assert "every box has the score 1" in evaluate_detection(ds, [make_box_row()]).to_dict()["notes"][0]
    (tmp_path / "r.json").write_text(json.dumps([make_box_row(), make_box_row(np.nan)]))
    with pytest.raises(LAA3DError, match="record 2: x is NaN"):
        evaluate_detection(ds, tmp_path / "r.json")


def test_metrics_are_picklable(ds):
    windows = forecast_windows(ds)
    for metrics in (
        evaluate_forecast(ds, windows.to_table(windows.future_m)),
        evaluate_detection(ds, TRACK),
        evaluate_tracking(ds, TRACK),
    ):
        assert pickle.loads(pickle.dumps(metrics)).to_dict() == metrics.to_dict()
