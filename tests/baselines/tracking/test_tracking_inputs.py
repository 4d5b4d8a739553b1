"""Tracking with scores of any scale, with aircraft types, and on a dataset that changed after fitting."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import logit

from laa3d_baselines.tracking import Tracker, TrackerSettings, fit_tracker, track
from laa3d_devkit import LAA3D, Boxes, DatasetWriter, LAA3DError
from laa3d_devkit.eval import evaluate_tracking
from laa3d_devkit.geometry import LEVEL
from laa3d_devkit.sim import simulate
from laa3d_devkit.sim.results import simulated_results
from tests.scenes import CAMERA, make_box_row, make_dataset, make_empty_frame, to_results

each_mode = pytest.mark.parametrize(("tracker", "offline"), [("ab3dmot", False), ("ray", False), ("ray", True)])
OVERLAP_NOTICE = "fitted on some of these frames"


@pytest.fixture(scope="module")
def ds(tmp_path_factory):
    splits = [{"name": "val", "sequences": 4, "frames": 40}]
    return simulate(tmp_path_factory.mktemp("flights"), images=False, splits=splits, swarm_share=0.4, workers=1)


@pytest.fixture(scope="module")
def detections(ds):
    return simulated_results(ds).drop_columns(["track_id"]).to_pandas()


@each_mode
@pytest.mark.parametrize("factor", [1 / 3, 100, 1e-6])
def test_track_gives_the_same_tracks_for_scaled_scores(ds, detections, tracker, offline, factor):
    detections = detections.assign(score=detections["score"] / detections["score"].max())
    expected, actual = (
        track(ds, detections.assign(score=detections["score"] * scale), tracker, offline=offline).to_pandas()
        for scale in (1, factor)
    )
    pd.testing.assert_frame_equal(actual.assign(score=actual["score"] / factor), expected)


@each_mode
def test_track_keeps_its_hota_for_logits(ds, detections, tracker, offline):
    expected, actual = (
        evaluate_tracking(ds, track(ds, detections.assign(score=scores), tracker, offline=offline)).hota
        for scores in (detections["score"], logit(detections["score"]))
    )
    assert expected > 40 and actual == pytest.approx(expected, abs=0.5)


def test_default_threshold_is_absolute_for_probabilities(ds, detections):
    assert track(ds, detections).equals(track(ds, detections, TrackerSettings(all={"sure_score": 0.3})))


def test_track_keeps_its_hota_for_scores_divided_by_3(ds, detections):
    expected, actual = (
        evaluate_tracking(ds, track(ds, detections.assign(score=detections["score"] / divisor))).hota
        for divisor in (1, 3)
    )
    assert actual == pytest.approx(expected, abs=0.5)


@pytest.mark.parametrize("factor", [1, 1 / 3, 100])
def test_track_starts_no_track_in_a_sequence_with_only_clutter(tmp_path, factor):
    rows = [
        make_box_row(frame=frame, sequence=name, score=score * factor)
        for name, score in (("aircraft", 0.9), ("clutter", 0.2))
        for frame in range(5)
    ]
    ds = make_dataset(tmp_path, [make_box_row(frame=row["frame"], sequence=row["sequence"]) for row in rows])
    assert set(track(ds, rows)["sequence"].to_pylist()) == {"aircraft"}
    assert not len(track(ds.select(sequence="clutter"), rows))


@pytest.mark.parametrize("score", [0.02, 0.2, logit(0.2)])
def test_online_tracker_starts_no_track_on_clutter_alone(score):
    tracker, boxes = Tracker("ray"), Boxes([(0, 0, 50)], (1, 1, 1), LEVEL, category="MAV", score=score)
    assert not any(len(tracker.update(boxes)) for _ in range(5))


@pytest.mark.parametrize("rescale", [lambda p: p, lambda p: p / 3, lambda p: 100 * p, logit])
def test_online_tracker_ignores_persistent_clutter_at_any_scale(rescale):
    tracker, scores = Tracker("ray"), rescale(np.array([0.8, 0.4, 0.1]))
    boxes = Boxes([(-20, 0, 50), (0, 0, 50), (20, 0, 50)], (1, 1, 1), LEVEL, category="MAV", score=scores)
    for _ in range(5):
        assert tracker.update(boxes).center[:, 0].tolist() == pytest.approx([-20, 0])


@pytest.mark.parametrize(("tracker", "setting"), [("ray", "sure_score"), ("ab3dmot", "min_score")])
def test_track_rejects_a_threshold_above_every_score(tmp_path, tracker, setting):
    rows = [make_box_row(frame=frame) for frame in range(5)]
    settings = TrackerSettings(tracker=tracker, all={setting: 0.5})
    with pytest.raises(LAA3DError, match=rf"highest score .* is 0\.2, .*{setting}.* is 0\.5"):
        track(make_dataset(tmp_path, rows), to_results(rows, score=0.2), settings)


def test_track_rejects_repeated_frames(tmp_path):
    rows = [make_box_row(x, frame=frame, score=0.9) for frame in range(5) for x in (-10, 10)]
    with pytest.raises(LAA3DError, match="DistributedSampler"):
        track(make_dataset(tmp_path, [make_box_row(), *map(make_empty_frame, range(5))]), rows + rows[:4])


def make_typed_detections():
    types = ["quad", "quad", None, "quad", "hexa"]
    typed = [make_box_row(-10, frame=frame, aircraft_type=name) for frame, name in enumerate(types)]
    return typed + [make_box_row(10, frame=frame, aircraft_type=None) for frame in range(5)]


@each_mode
def test_track_keeps_aircraft_types(tmp_path, tracker, offline):
    ds = make_dataset(tmp_path, [make_box_row(), *map(make_empty_frame, range(5))])
    tracks = track(ds, make_typed_detections(), tracker, offline=offline).to_pylist()
    assert [row["aircraft_type"] for row in tracks if row["x"] < 0] == ["quad"] * 4 + ["quad" if offline else "hexa"]
    assert [row["aircraft_type"] for row in tracks if row["x"] > 0] == [None] * 5


@pytest.mark.parametrize("name", ["ab3dmot", "ray"])
def test_online_tracker_keeps_aircraft_types_while_coasting(name):
    tracker = Tracker(name)
    boxes = Boxes([(-10, 0, 50), (10, 0, 50)], (1, 1, 1), LEVEL, category="MAV", aircraft_type=["quad", None])
    for frame_boxes in (boxes, boxes, boxes, Boxes([], [])):
        assert tracker.update(frame_boxes).aircraft_type.tolist() == ["quad", None]


def make_sequence(name, split, frames=range(0, 12, 2), **camera):
    return [CAMERA | make_box_row(frame=frame, sequence=name, split=split, track_id=1, **camera) for frame in frames]


def test_track_reports_overlap_with_the_fitted_frames_after_an_append(tmp_path, caplog):
    rows = make_sequence("m", "val") + make_sequence("m", "test", range(12, 20)) + make_sequence("z", "test")
    settings_path, root = tmp_path / "fitted.toml", tmp_path / "ds"
    fit_tracker(make_dataset(root, rows), to_results(rows), split="val", rounds=1).save(settings_path)
    with DatasetWriter(root, append=True) as writer:
        writer.add_table(make_sequence("a", "test"))
    track(root, to_results(rows), settings_path, split="test")
    assert OVERLAP_NOTICE not in caplog.text
    track(LAA3D(root).select(split="val", frame=[10]), to_results(rows), settings_path)
    assert OVERLAP_NOTICE in caplog.text


def test_track_reports_no_overlap_for_another_dataset_with_the_same_names(tmp_path, caplog):
    rows, other_rows = make_sequence("m", "val"), make_sequence("m", "val", fx=1200.0)
    settings = fit_tracker(make_dataset(tmp_path / "first", rows), to_results(rows), "ab3dmot", split="val", rounds=1)
    track(make_dataset(tmp_path / "second", other_rows), to_results(rows), settings)
    assert OVERLAP_NOTICE not in caplog.text
