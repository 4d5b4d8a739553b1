from collections import Counter
from itertools import pairwise

import numpy as np
import pytest

from laa3d_devkit import LAA3DError
from laa3d_devkit.eval import evaluate_forecast, forecast_windows
from laa3d_devkit.tables.table_files import write_table
from tests.naive_detection import get_center
from tests.scenes import make_box_row, make_dataset, make_empty_frame

UPRIGHT = {"camera_y": 0, "camera_z": 0, "camera_qw": 1, "camera_qx": 0, "camera_qy": 0, "camera_qz": 0}


def extrapolate_linearly(windows):
    history = windows.history_m
    return history[:, 2:] + (history[:, 2:] - history[:, :1]) / 2 * np.arange(1, 11)[:, None]


def make_flights(seed):
    """Steps of 1, 2 and 5; dropped frames and boxes; camera poses throughout, in part, and not at all."""
    rng, rows = np.random.default_rng(seed), []
    for sequence, step, posed in (("a", 1, 1), ("b", 2, 0.98), ("c", 5, 0)):
        paths = np.cumsum(np.cumsum(rng.normal(0, 0.04, (3, 40, 3)), axis=1), axis=1) + np.array([0, 0, 400])
        for index in np.flatnonzero(rng.random(40) < 0.97).tolist():
            pose = {"camera_x": 0.1 * index, **UPRIGHT} if rng.random() < posed and (posed == 1 or index) else {}
            key = {"sequence": sequence, "frame": 3 + step * index, **pose}
            rows += [key, *(make_box_row(*paths[n, index], track_id=n, **key) for n in range(3) if rng.random() < 0.97)]
    return rows


def find_reference_windows(rows):
    windows = {}
    for sequence in "abc":
        frames = {row["frame"]: row.get("camera_x") for row in rows if row["sequence"] == sequence}
        step = Counter(b - a for a, b in pairwise(sorted(frames))).most_common(1)[0][0]
        shift = {frame: [x or 0, 0, 0] for frame, x in frames.items()}
        unposed = {frame for frame, x in frames.items() if x is None} if any(frames.values()) else set()
        for n in range(3):
            at = {
                r["frame"]: get_center(r) + shift[r["frame"]]
                for r in rows
                if (r["sequence"], r.get("track_id")) == (sequence, n)
            }
            for frame in at:
                if all(frame + step * k in at.keys() - unposed for k in range(-2, 11)):
                    windows[sequence, frame, n] = np.array([at[frame + step * k] for k in range(-2, 11)])
    return windows


@pytest.mark.parametrize("seed", range(8))
def test_forecast_matches_reference(tmp_path, seed):
    rng, rows = np.random.default_rng(seed), make_flights(seed)
    table, errors = [], {"all": [], "easy": [], "hard": []}
    for (sequence, frame, n), path in find_reference_windows(rows).items():
        guess = rng.normal(path[3:], 0.5)
        key = {"sequence": sequence, "frame": frame, "track_id": n}
        table += [key | {"step": k + 1, "x": x, "y": y, "z": z} for k, (x, y, z) in enumerate(guess)]
        hard = np.linalg.norm(path[2] + 5 * (path[2] - path[0]) - path[12]) > 1
        for name in ("all", "hard" if hard else "easy"):
            errors[name].append(np.linalg.norm(guess - path[3:], axis=1))
    scores = evaluate_forecast(make_dataset(tmp_path, rows), [table[i] for i in rng.permutation(len(table))]).to_dict()
    for name, track_rows in errors.items():
        assert scores[name] == pytest.approx(
            {"ade_m": np.mean(track_rows), "fde_m": np.mean(track_rows, axis=0)[-1], "windows": len(track_rows)}
        )


@pytest.fixture
def ds(tmp_path):
    steady = [make_box_row(n, frame=n, track_id=1) for n in range(14)]
    speeding = [make_box_row(0.1 * n * n, frame=n, track_id=1, category="eVTOL") for n in range(13)]
    return make_dataset(
        tmp_path,
        [*steady, *speeding, *(make_box_row(frame=n, track_id=2) for n in range(12)), make_box_row(track_id=3)],
    )


def test_forecast_gives_known_values_for_arrays_and_files(ds, tmp_path):
    windows = forecast_windows(ds)
    assert windows.keys["track_id"].to_pylist() == ["MAV:1", "MAV:1", "eVTOL:1"] and not windows.in_world.any()
    for suffix in (".csv", ".parquet"):
        write_table(tmp_path / f"f{suffix}", windows.to_table(extrapolate_linearly(windows)))
    by_class = (
        windows.to_table(extrapolate_linearly(windows))
        .to_pandas()
        .assign(track_id=1, category=["mav"] * 20 + ["eVTOL"] * 10)
    )
    for results in (extrapolate_linearly(windows), tmp_path / "f.csv", tmp_path / "f.parquet", by_class):
        metrics = evaluate_forecast(ds, results)
        assert (metrics.easy.ade_m, metrics.easy.windows) == (0, 2)
        assert (metrics.hard.ade_m, metrics.hard.fde_m, metrics.all.fde_m) == pytest.approx(
            (4.95, 12, 4)
        )  # 0.1 k (k + 2)
    assert "2 tracks too short" in str(metrics) and "the paper does not define it" in str(metrics)
    assert evaluate_forecast(ds, windows.future_m).all.ade_m == 0


def test_selection_requires_only_selected_windows(ds):
    windows = forecast_windows(ds)
    metrics = evaluate_forecast(ds.select(category="MAV"), windows.to_table(extrapolate_linearly(windows)))
    assert (metrics.all.windows, metrics.hard.ade_m) == (2, None) and "1 forecast for no window" in str(metrics)


def test_frame_step_ignores_unlabeled_frames(tmp_path):
    rows = [
        make_box_row(n, frame=n, track_id=1) if n % 3 == 0 else make_empty_frame(n, labelled=False) for n in range(37)
    ]
    assert forecast_windows(make_dataset(tmp_path, rows)).history_m[:, :, 0].tolist() == [[0, 3, 6]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t[10:], "no forecast for 1 of 3 windows"),
        (lambda t: t[:0], "holds no forecasts"),
        (lambda t: t.drop(index=13), "row 10 .*no step 4"),
        (lambda t: t.iloc[[*range(30), 4]], "row 30 .*step 5 of this forecast is in row 4"),
        (lambda t: t.assign(step=t.step - 1), "counts from 1 to 10"),
        (lambda t: t.assign(y=np.inf), "y is inf"),
        (lambda t: t.assign(track_id=t.track_id.astype(str).replace("eVTOL:1", "1")), "no one track '1'"),
        (lambda t: t.drop(columns="step"), "needs the columns step"),
        (lambda t: np.zeros((3, 9, 3)), "shape"),
    ],
)
def test_invalid_forecasts_raise(ds, change, message):
    windows = forecast_windows(ds)
    with pytest.raises(LAA3DError, match=message):
        evaluate_forecast(ds, change(windows.to_table(windows.future_m).to_pandas()))


def test_dataset_without_windows_raises(tmp_path):
    for name, rows, message in (
        ("a", [make_box_row()], "needs identities"),
        ("b", [make_box_row(track_id=1)], "no window"),
    ):
        with pytest.raises(LAA3DError, match=message):
            evaluate_forecast(make_dataset(tmp_path / name, rows), [])
