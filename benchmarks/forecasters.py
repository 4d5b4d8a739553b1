"""Compare the LSTM with the tuned Kalman filter on held-out flights.

python benchmarks/forecasters.py simulated
python benchmarks/forecasters.py real DIR    contains flight-6dof/ (OpenVINS' logs) and eth-drone-tracking/
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
from support import harness

from laa3d_baselines.forecasting import KalmanForecaster, LSTMForecaster, train_lstm
from laa3d_devkit import LAA3D, DatasetWriter
from laa3d_devkit.eval import evaluate_forecast, forecast_windows
from laa3d_devkit.sim import simulate


def evaluate_folds(ds: LAA3D, folds: list[tuple[LAA3D, LAA3D]]) -> None:
    """Fit on the first of each fold, forecast the second, and score all forecasts together."""
    tables: dict[str, list[pa.Table]] = {"Kalman": [], "LSTM": []}
    for training_windows, held_out in (map(forecast_windows, fold) for fold in folds):
        run = train_lstm(training_windows, harness.WORK_DIRECTORY / "lstm", force=True).folder
        for name, model in (("Kalman", KalmanForecaster.fit(training_windows)), ("LSTM", LSTMForecaster.load(run))):
            tables[name].append(held_out.to_table(model(held_out)))
    print("| forecaster | all: ADE, FDE (m) | easy | hard |\n|---|---|---|---|")
    for name, parts in tables.items():
        metrics = evaluate_forecast(ds, pa.concat_tables(parts))
        subsets = (metrics.all, metrics.easy, metrics.hard)
        print(f"| {name} | {' | '.join(f'{subset.ade_m:.3f}, {subset.fde_m:.3f}' for subset in subsets)} |")
    print(f"| windows | {' | '.join(f'{subset.windows:,}' for subset in subsets)} |")


def evaluate_simulated() -> None:
    splits = [{"name": name, "sequences": count, "frames": 100} for name, count in (("train", 300), ("test", 100))]
    ds = simulate(harness.WORK_DIRECTORY / "forecast-flights", "small", images=False, force=True, splits=splits)
    evaluate_folds(ds.select(split="test"), [(ds.select(split="train"), ds.select(split="test"))])


def read_flight_logs(directory: Path) -> Iterator[tuple[str, float, np.ndarray, np.ndarray]]:
    """Yield each flight's name, rate, sample numbers and positions: 10 Hz, or 5 Hz for RTK. Gaps are not filled."""
    eth = directory / "eth-drone-tracking"
    for path in [*sorted(directory.glob("flight-6dof/*/*.txt")), eth / "dataset5/pose/fused_pose.txt"]:
        log = np.loadtxt(path, skiprows=1, usecols=range(4))
        times_s = log[:, 0] - log[0, 0]
        numbers = np.arange(int(10 * times_s[-1]))
        numbers = numbers[np.diff(times_s)[times_s.searchsorted(numbers / 10, "right") - 1] < 0.25]
        yield path.stem, 10, numbers, np.column_stack([np.interp(numbers / 10, times_s, axis) for axis in log.T[1:]])
    for path in sorted(eth.glob("dataset*/trajectory/rtk.txt")):
        positions_m = np.loadtxt(path)
        yield f"rtk-{path.parts[-3]}", 5, np.arange(len(positions_m)), positions_m


def write_real_flights(directory: Path) -> LAA3D:
    """Write a dataset whose camera is at the world origin, so that box centers are the logged positions."""
    fixed = {"category": "MAV", "track_id": 1, **dict.fromkeys(("length", "width", "height", "camera_qw"), 1)}
    fixed |= {f"camera_{part}": 0 for part in ("x", "y", "z", "qx", "qy", "qz")}
    with DatasetWriter(harness.WORK_DIRECTORY / "real-flights", force=True) as writer:
        for name, rate_hz, numbers, positions_m in read_flight_logs(directory):
            flight_columns = {"sequence": name, "frame": numbers, "frame_rate_hz": rate_hz}
            writer.add_table(fixed | flight_columns | dict(zip("xyz", positions_m.T, strict=True)))
    return LAA3D(harness.WORK_DIRECTORY / "real-flights")


def evaluate_real(directory: str) -> None:
    """Run leave-one-flight-out cross-validation."""
    ds = write_real_flights(Path(directory))
    names = [sequence.name for sequence in ds.sequence]
    evaluate_folds(
        ds, [(ds.select(sequence=[n for n in names if n != name]), ds.select(sequence=name)) for name in names]
    )


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1] not in ("simulated", "real"):
        sys.exit(__doc__)
    {"simulated": evaluate_simulated, "real": evaluate_real}[sys.argv[1]](*sys.argv[2:])
