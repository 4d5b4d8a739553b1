"""Evaluate the trackers on sequences that they were not fitted on.

python benchmarks/trackers.py simulated
python benchmarks/trackers.py kitti DIR            label_02, calib, results_pointrcnn and protocol.toml
python benchmarks/trackers.py detector ROOT FILE   a detector's results for the splits val and test
"""

from __future__ import annotations

import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
from support import harness

from laa3d_baselines.tracking import fit_tracker, track
from laa3d_devkit import LAA3D
from laa3d_devkit.eval import TrackingMetrics, evaluate_tracking
from laa3d_devkit.formats import import_dataset
from laa3d_devkit.sim import simulate
from laa3d_devkit.sim.results import simulated_results

RUNS = (("ab3dmot", False), ("ray", False), ("ray", True))


def print_metrics(tracker: str, offline: bool, metrics: TrackingMetrics) -> None:
    by_class = ", ".join(
        f"{name} {class_metrics.hota:.1f}" for name, class_metrics in metrics.classes.items() if class_metrics
    )
    cells = f"{metrics.hota:.1f} | {by_class} | {metrics.mota:.1f} | {metrics.idf1:.1f}"
    print(
        f"| {tracker}{', offline' if offline else ''} | {cells} | {metrics.metric_values['idsw'][-1]:,.0f} |",
        flush=True,
    )


def evaluate_on_splits(ds: LAA3D, results: object) -> None:
    """Fit on val and score on test."""
    detections = ds.read_results(results)
    for tracker, offline in RUNS:
        settings = fit_tracker(ds, detections, tracker, split="val", offline=offline)
        print_metrics(
            tracker,
            offline,
            evaluate_tracking(ds, track(ds, detections, settings, split="test", offline=offline), split="test"),
        )


def evaluate_simulated() -> None:
    """Use long sequences, a third of them swarms, with 3% range noise, 2 px lateral noise, 15% misses, 10% clutter."""
    splits = [{"name": name, "sequences": count, "frames": 300} for name, count in (("val", 15), ("test", 45))]
    dense_settings = {"swarm_share": 1 / 3, "crossing_share": 0.5, "aircraft": (2, 12)}
    ds = simulate(
        harness.WORK_DIRECTORY / "long-flights", "mini", images=False, force=True, splits=splits, **dense_settings
    )
    evaluate_on_splits(ds, simulated_results(ds).drop_columns(["track_id", "range_std_m"]))


def evaluate_kitti(directory: str) -> None:
    """Run leave-one-sequence-out cross-validation and pool the tracks."""
    root, protocol = harness.WORK_DIRECTORY / "kitti", Path(directory) / "protocol.toml"
    import_dataset("kitti-tracking", directory, root, image_size=(1242, 375), force=True)
    ds = LAA3D(root, "all")
    detections, names = (
        ds.read_results(Path(directory) / "results_pointrcnn", "kitti-tracking"),
        [s.name for s in ds.sequence],
    )
    for tracker, offline in RUNS:
        tracks = []
        for name in names:
            fitting_sequences = ds.select(sequence=np.setdiff1d(names, name).tolist())
            settings = fit_tracker(fitting_sequences, detections, tracker, protocol=protocol, offline=offline)
            tracks.append(track(ds.select(sequence=name), detections, settings, offline=offline))
        print_metrics(tracker, offline, evaluate_tracking(ds, pa.concat_tables(tracks), protocol=protocol))


if __name__ == "__main__":
    jobs = {
        "simulated": evaluate_simulated,
        "kitti": evaluate_kitti,
        "detector": lambda root, results: evaluate_on_splits(LAA3D(root), results),
    }
    if len(sys.argv) < 2 or sys.argv[1] not in jobs:
        sys.exit(__doc__)
    print("| tracker | HOTA | by class | MOTA | IDF1 | IDSW |\n|---|---|---|---|---|---|")
    jobs[sys.argv[1]](*sys.argv[2:])
