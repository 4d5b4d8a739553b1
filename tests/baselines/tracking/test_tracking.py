import random
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.optimize import linear_sum_assignment

from laa3d_baselines import kalman
from laa3d_baselines.tracking import Tracker, TrackerSettings, batch, engine, fit_tracker, load_tracker, track
from laa3d_baselines.tracking.streaming import compute_camera_motion
from laa3d_devkit import Boxes, LAA3DError, Transform
from laa3d_devkit.eval import evaluate_tracking
from laa3d_devkit.geometry import LEVEL, angle_between_deg, yaw_pitch_roll_deg_to_quaternion
from laa3d_devkit.sim import simulate
from laa3d_devkit.sim.results import simulated_results
from laa3d_devkit.utils.arrays import tensor_to_numpy
from tests.scenes import make_box_row, make_dataset, make_empty_frame, make_random_tracks

BOTH = pytest.mark.parametrize("tracker", ["ab3dmot", "ray"])
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))]


@pytest.fixture(scope="module")
def flights(tmp_path_factory):
    splits = [{"name": name, "sequences": 3, "frames": frames} for name, frames in (("val", 40), ("test", 25))]
    ds = simulate(tmp_path_factory.mktemp("flights"), images=False, splits=splits, swarm_share=0.4, workers=1)
    return ds, simulated_results(ds).drop_columns(["track_id"])


def run_textbook_filter(mean, covariance, transition, process, measured, noise):
    seen = np.eye(len(measured), len(mean))
    mean, covariance = transition @ mean, transition @ covariance @ transition.T + process
    spread, residual = seen @ covariance @ seen.T + noise, measured - seen @ mean
    gain = covariance @ seen.T @ np.linalg.inv(spread)
    distance = np.sum(residual * np.linalg.solve(spread, residual))
    return mean + gain @ residual, (np.eye(len(mean)) - gain @ seen) @ covariance, distance, np.linalg.det(spread)


@pytest.mark.parametrize("device", ["numpy", *DEVICES])
@pytest.mark.parametrize(("axes", "channels"), [(3, 1), (1, 4)])
def test_kalman_filter_matches_textbook(device, axes, channels):
    rng = np.random.default_rng(0)
    covariance, density, noise = (
        (root := rng.normal(size=(5, n, n))) @ root.transpose(0, 2, 1) for n in (2 * axes, axes, axes)
    )
    mean, measured, elapsed = (
        rng.normal(size=(5, 2 * axes, channels)),
        rng.normal(size=(5, axes, channels)),
        rng.random(5),
    )
    m, c, z, r, t, q = (
        item if device == "numpy" else torch.tensor(item, device=device)
        for item in (mean, covariance, measured, noise, elapsed, density)
    )
    ahead = kalman.predict(
        kalman.Gaussian(m, c), kalman.build_constant_velocity_transition(t, axes), kalman.compute_process_noise(t, q)
    )
    actual = [
        *kalman.update(ahead, z, r),
        *kalman.compute_mahalanobis(z - ahead.mean[:, :axes], ahead.covariance[:, :axes, :axes] + r),
    ]
    for n, dt in enumerate(elapsed):
        transition, process = (
            np.kron([[1, dt], [0, 1]], np.eye(axes)),
            np.kron([[dt**3 / 3, dt**2 / 2], [dt**2 / 2, dt]], density[n]),
        )
        for selected, expected in zip(
            actual, run_textbook_filter(mean[n], covariance[n], transition, process, measured[n], noise[n]), strict=True
        ):
            assert_allclose(tensor_to_numpy(selected[n]), expected, atol=1e-9)


def run_naive_ab3dmot(frames):
    """One class, one track at a time, on the state x, y, z, l, w, h, vx, vy, vz."""
    transition, process = np.eye(9) + np.eye(9, k=6), np.diag([1.0] * 6 + [0.01] * 3)
    tracks, reported = [], []
    for count, actual in enumerate(frames, 1):
        ahead = np.reshape([(transition @ item["mean"])[:3] for item in tracks], (-1, 3))
        apart = np.linalg.norm(actual[:, None, :3] - ahead, axis=2)
        pairs = {t: d for d, t in zip(*linear_sum_assignment(apart), strict=True) if apart[d, t] <= 6}
        for t, item in enumerate(tracks):
            measured, noise = (actual[pairs[t]], np.eye(6)) if t in pairs else (np.zeros(0), np.eye(0))
            item["mean"], item["cov"] = run_textbook_filter(
                item["mean"], item["cov"], transition, process, measured, noise
            )[:2]
            item["hits"], item["misses"] = item["hits"] + (t in pairs), 0 if t in pairs else item["misses"] + 1
        for d in set(range(len(actual))) - set(pairs.values()):
            tracks.append(
                {"mean": np.append(actual[d], [0] * 3), "cov": np.diag([10.0] * 6 + [1e4] * 3), "hits": 1, "misses": 0}
            )
        tracks = [item for item in tracks if item["misses"] < 2]
        reported.append(sorted(item["mean"][:6].tolist() for item in tracks if item["hits"] >= 3 or count <= 3))
    return reported


@pytest.mark.parametrize("seed", range(5))
def test_ab3dmot_matches_naive_implementation(seed):
    rng, tracker = np.random.default_rng(seed), Tracker("ab3dmot")
    start, speed = rng.normal(0, 8, (6, 3)), rng.normal(0, 1, (6, 3))
    frames = [
        np.hstack([rng.normal(start + speed * n, 1), rng.uniform(1, 2, (6, 3))])[rng.random(6) < 0.75]
        for n in range(25)
    ]
    for actual, expected in zip(frames, run_naive_ab3dmot(frames), strict=True):
        tracks = tracker.update(Boxes(actual[:, :3], actual[:, 3:], LEVEL, category="MAV"))
        assert_allclose(sorted(np.hstack([tracks.center, tracks.size]).tolist()), expected, atol=1e-8)


@BOTH
def test_track_keeps_id_of_fast_drone_over_missed_frame(tmp_path, tracker):
    rows = [make_box_row(n - 5, z=30, frame=n, size=(0.3, 0.3, 0.3)) for n in range(10)]
    tracks = track(make_dataset(tmp_path, rows), rows[:5] + rows[6:], tracker)
    assert set(tracks["track_id"].to_pylist()) == {"1"} and len(tracks) == 10


@BOTH
@pytest.mark.parametrize("device", DEVICES)
def test_streaming_gives_the_tracks_of_the_whole_split(flights, tracker, device, monkeypatch):
    monkeypatch.setattr(batch, "_MAX_BATCH_FRAMES", 100)
    ds = flights[0].select(frame=[n for n in range(40) if n % 7 != 3])  # with dropped frames
    actual = ds.read_results(flights[1])
    whole = ds.read_results(track(ds, actual, tracker, device=device))
    assert not whole.to_arrow().to_pandas().duplicated(["sequence", "frame", "track_id"]).any() and len(whole) > 300
    for sequence, samples in ds.iter_sequences():
        follower, before = Tracker(tracker, frame_rate_hz=sequence.frame_rate_hz, device=device), -1
        for sample in samples:
            options = {"world_T_camera": sample.world_T_camera, "elapsed_frames": sample.number - before}
            tracks, expected = (
                follower.update(actual.in_frame(sample), sample.camera, **options),
                whole.in_frame(sample),
            )
            before = sample.number
            assert_allclose(sorted(tracks.center.tolist()), sorted(expected.center.tolist()), atol=1e-6)
            assert sorted(zip(tracks.center[:, 0].round(4), tracks.track_id, strict=True)) == sorted(
                zip(expected.center[:, 0].round(4), expected.track_id, strict=True)
            )


EVERY_MODE = pytest.mark.parametrize(("tracker", "offline"), [("ab3dmot", False), ("ray", False), ("ray", True)])


def assert_same_tracks(actual, expected):
    pd.testing.assert_frame_equal(actual.to_pandas(), expected.to_pandas(), rtol=0, atol=1e-8)


@EVERY_MODE
def test_tensors_give_the_tracks_of_arrays(flights, tracker, offline, monkeypatch):
    expected = track(*flights, tracker, offline=offline)
    monkeypatch.setattr(batch, "get_accelerator", torch.device)
    # Copies in both directions, as with a GPU.
    monkeypatch.setattr(engine.Engine, "to_device", lambda _, values: torch.tensor(values))
    monkeypatch.setattr(engine.Engine, "to_numpy", lambda _, values: values.numpy().copy())
    assert_same_tracks(track(*flights, tracker, offline=offline), expected)


@EVERY_MODE
@pytest.mark.parametrize("rows", [1, 100])
def test_track_is_independent_of_block_size(flights, tracker, offline, rows, monkeypatch):
    expected = track(*flights, tracker, offline=offline)
    monkeypatch.setattr(batch, "BLOCK_ROWS", rows)
    assert_same_tracks(track(*flights, tracker, offline=offline), expected)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("range_error", [1e3, 1e9, 1e30])
def test_ray_stays_finite_with_ill_conditioned_noise(flights, range_error):
    tracks = track(*flights, TrackerSettings(all={"range_error": range_error}))
    assert len(tracks) and np.isfinite(tracks["z"].to_numpy()).all()


def test_filtering_on_the_cpu_does_not_load_pytorch():
    code = (
        "from laa3d_baselines.forecasting import KalmanForecaster;"
        "import sys, laa3d_baselines.cli; from laa3d_baselines.tracking import Tracker; from laa3d_devkit import Boxes;"
        "Tracker().update(Boxes((0, 0, 9), (1, 1, 1), (1, 0, 0, 0), category='MAV')); sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@BOTH
def test_track_is_independent_of_row_order(tmp_path, tracker):
    truths, results = make_random_tracks(0)
    ds = make_dataset(tmp_path, truths)
    before = track(ds, results, tracker)
    random.Random(0).shuffle(results)
    assert track(ds, results, tracker).equals(before)


@BOTH
def test_track_survives_camera_rotation_and_dropped_frames(tmp_path, tracker):
    rows = []
    for n in (*range(8), *range(16, 20)):
        half = np.radians(15) * (n % 2)  # the camera jerks by 30 degrees about its y
        pose = {
            "camera_x": 0,
            "camera_y": 0,
            "camera_z": 0,
            "camera_qw": np.cos(half),
            "camera_qx": 0,
            "camera_qy": np.sin(half),
            "camera_qz": 0,
        }
        rows.append(make_box_row(-50 * np.sin(2 * half), n - 10, 50 * np.cos(2 * half), frame=n, **pose))
    assert track(make_dataset(tmp_path, rows), rows, tracker)["track_id"].to_pylist() == ["1"] * 12


@BOTH
def test_tracker_filters_rotation_through_flip_and_wraparound(tracker):
    follower = Tracker(tracker)
    for yaw in (176, 178, 180, 2, -176, -174):
        rotation = yaw_pitch_roll_deg_to_quaternion((yaw, *((-10, -20) if yaw == 2 else (10, 20))))
        tracks = follower.update(Boxes((0, 0, 50), (1, 1, 1), rotation * np.sign(yaw), category="MAV"))
        assert angle_between_deg(tracks.rotation[0], rotation) < 3


def test_ray_separates_by_direction_and_tolerates_range_noise(tmp_path):
    rng = np.random.default_rng(0)
    truths = [make_box_row(x, z=90, frame=n, size=(0.5, 0.5, 0.2), track_id=x + 1) for n in range(60) for x in (-1, 1)]
    stretched = [
        make_box_row(row["x"] * s, z=90 * s, frame=row["frame"], size=(0.5, 0.5, 0.2))
        for row, s in zip(truths, rng.normal(1, 0.03, 120), strict=True)
    ]
    ds = make_dataset(tmp_path, truths)
    online, offline, plain = (
        evaluate_tracking(ds, track(ds, stretched, name, offline=late))
        for name, late in (("ray", False), ("ray", True), ("ab3dmot", False))
    )
    assert offline.hota > online.hota > plain.hota + 10 and offline.classes["MAV"].idsw == 0


def test_low_scores_prolong_tracks_and_start_none_and_gaps_are_bridged(tmp_path):
    ds = make_dataset(tmp_path, [make_box_row(), *map(make_empty_frame, range(30))])
    path = [make_box_row(n / 2, frame=n, score=0.9 if n < 5 or n > 17 else 0.1) for n in (*range(10), *range(18, 24))]
    rows = path + [make_box_row(-20, frame=n, score=0.1) for n in range(30)]
    online, offline = (track(ds, rows, offline=late).to_pandas() for late in (False, True))
    assert online["frame"].tolist() == [*range(11), *range(18, 25)] and set(online["track_id"]) == {"1"}
    assert offline["frame"].tolist() == list(range(24))
    assert_allclose(offline["x"], np.arange(24) / 2, atol=0.02)


@BOTH
def test_fit_tracker_generalizes_and_overlap_is_reported(flights, tracker, tmp_path, caplog):
    ds, actual = flights
    spoiled = TrackerSettings(tracker=tracker, all={"min_hits": 3, "min_score": 0.8})
    fit_tracker(ds, actual, spoiled, split="val", rounds=1).save(tmp_path / "t.toml")
    before, after = (
        evaluate_tracking(ds, track(ds, actual, item, split="test"), split="test")
        for item in (spoiled, tmp_path / "t.toml")
    )
    assert after.hota > before.hota + 3 and "optimistic" not in caplog.text
    track(ds, actual, tmp_path / "t.toml", split="all")
    assert "optimistic" in caplog.text


def test_no_detections_give_no_tracks(tmp_path):
    ds = make_dataset(tmp_path, [make_box_row(track_id=1)])
    assert [evaluate_tracking(ds, track(ds, [], offline=late)).hota for late in (False, True)] == [0, 0]
    assert len(Tracker().update(Boxes([], []))) == 0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda ds: load_tracker("sort"), "no tracker 'sort'"),
        (lambda ds: TrackerSettings(all={"gate_m": 3}), "unknown field `gate_m`"),
        (lambda ds: TrackerSettings(classes={"MAV": {"gate": -1}}), "gate"),
        (lambda ds: track(ds, [make_box_row()], "ab3dmot", offline=True), "Only the tracker ray"),
        (lambda ds: fit_tracker(ds, []), "no detections"),
        (lambda ds: fit_tracker(ds, [make_box_row()]), "needs identities"),
        (lambda ds: Tracker().update(Boxes((0, 0, 9), (1, 1, 1), category="MAV")), "a rotation"),
        (lambda ds: Tracker().update(Boxes([], []), elapsed_frames=0), "elapsed_frames"),
    ],
)
def test_tracking_rejects_invalid_arguments(tmp_path, call, message):
    with pytest.raises(LAA3DError, match=message):
        call(make_dataset(tmp_path, [make_box_row()]))


def test_camera_motion_matches_pose_product():
    before, after = (Transform(item[:, 3:], item[:, :3]) for item in np.random.default_rng(0).normal(size=(2, 5, 7)))
    motion, spin = compute_camera_motion(before.vector, after.vector)
    assert_allclose(motion, (after.inverse() @ before).matrix, atol=1e-12)
    assert_allclose(spin @ LEVEL, (after.inverse() @ before @ Transform(LEVEL)).rotation, atol=1e-12)


def make_detection(center):
    return Boxes(center, (1, 1, 1), LEVEL, category="MAV", score=0.9)


@BOTH
def test_tracker_ends_track_after_long_gap(tracker):
    follower = Tracker(tracker)
    for _ in range(10):
        follower.update(make_detection((0, 0, 50)), np.diag([1000.0, 1000, 1]))
    assert len(follower.update(make_detection((150, 0, 250)), elapsed_frames=600)) == 0


@pytest.mark.parametrize(("range_m", "turn_deg", "posed"), [(300, 2, []), (100, 2, [*range(10), *range(11, 20)])])
def test_ray_follows_a_pan_without_poses_or_with_one_missing(range_m, turn_deg, posed):
    follower, ids = Tracker("ray"), []
    for n in range(20):
        half = np.radians(turn_deg * (n - 10)) / 2
        pose = Transform((np.cos(half), 0, np.sin(half), 0))
        actual = make_detection(pose.inverse().apply((0, 0, range_m)))
        ids += follower.update(actual, world_T_camera=pose if n in posed else None).track_id.tolist()
    assert ids == ["1"] * 20


@BOTH
@pytest.mark.parametrize("stamp", [lambda n: n / 10, lambda n: None, lambda n: n // 10], ids=["fine", "none", "coarse"])
def test_time_comes_from_timestamps_only_where_they_rise(tmp_path, tracker, stamp):
    moments = [*range(8), *range(18, 26)]
    numbers = range(16) if stamp(1) else moments  # with fine timestamps, the gap shows in them alone
    rows = [
        make_box_row(n - 12, frame=k, timestamp=stamp(n), frame_rate_hz=10)
        for k, n in zip(numbers, moments, strict=True)
    ]
    tracks = track(make_dataset(tmp_path, rows), rows, tracker).to_pandas()
    assert set(tracks["track_id"]) == {"1"} and np.abs(tracks["x"] + 12 - moments).max() < 0.05
