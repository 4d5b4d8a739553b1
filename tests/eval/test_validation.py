"""Validation of results without labels."""

import pytest

from laa3d_devkit import LAA3DError
from laa3d_devkit.eval import (
    evaluate_detection,
    forecast_windows,
    validate_results,
)
from tests.scenes import make_box_row, make_dataset, make_empty_frame


def test_validation_works_without_labels(tmp_path):
    ds = make_dataset(
        tmp_path,
        [make_box_row(split="val"), *(make_empty_frame(n, "t", split="test", labelled=False) for n in range(3))],
    )
    good = [make_box_row(sequence="t", track_id=1), make_box_row(sequence="t", z=120, track_id=2)]
    valid = validate_results(ds, good, "tracking", split="test")
    assert (valid.count, valid.scope.frames, valid.scope.dropped_results) == (1, 3, {"MAV": {"beyond the range": 1}})
    steps = [{"sequence": "t", "frame": 2, "track_id": 1, "step": k, "x": 0, "y": 0, "z": 9} for k in range(1, 11)]
    assert validate_results(ds, steps, "forecast", split="test").count == 1
    for results, task, message in (
        ([make_box_row()], "detection", "They are for frames of: val"),
        ([make_box_row(sequence="t", frame=3)], "pose", "no frame 3"),
        (good * 2, "tracking", "twice"),
        (steps[:9], "forecast", "no step 10"),
    ):
        with pytest.raises(LAA3DError, match=message):
            validate_results(ds, results, task, split="test")
    with pytest.raises(LAA3DError, match="no frame of it is labeled"):
        evaluate_detection(ds, good, split="test")


def test_validation_rejects_same_results_as_evaluation(tmp_path):
    ds = make_dataset(
        tmp_path, [*(make_box_row(n, frame=n, track_id=1) for n in range(13)), make_box_row(category="drone")]
    )
    future_m = forecast_windows(ds).future_m
    assert validate_results(ds, future_m, "forecast").count == 1
    for results, task, message in (
        (future_m[:, :9], "forecast", "shape"),
        ([make_box_row(z=-50)], "detection", "behind the camera"),
        ([make_box_row(category="drone")], "detection", "laa3d protocol"),
    ):
        with pytest.raises(LAA3DError, match=message):
            validate_results(ds, results, task)
