"""Time tracking against TrackEval, and pose, forecasts and the bootstrap against ADS: python benchmarks/tasks.py

Each time is of one call on in-memory tables. TrackEval receives filtered boxes and their similarities, whose
computation counts toward laa3d-devkit's time. HOTA, MOTA and IDF1 must agree.
"""

from __future__ import annotations

import argparse
import pickle
from dataclasses import replace
from pathlib import Path

import numpy as np
from support import harness, scale_set

from laa3d_devkit import LAA3D
from laa3d_devkit.eval import forecast_windows
from laa3d_devkit.eval.inputs.evaluation_inputs import load_evaluation_inputs
from laa3d_devkit.tables.arrow import to_arrow, to_numpy
from laa3d_devkit.tables.table_files import write_table
from laa3d_devkit.tables.writer import write_dataset

DEVKIT_SCRIPT = """
import json, statistics, sys, time
import pyarrow.parquet as pq
from laa3d_devkit import LAA3D, eval
root, split, path, call = sys.argv[1:]
ds, table, times = LAA3D(root, split), pq.read_table(path), []
scored = eval.evaluate_detection(ds, table) if call == "intervals" else None
for _ in range(3):
    metrics, start = None, time.perf_counter()
    metrics = scored.intervals(1000) if scored else getattr(eval, f"evaluate_{call}")(ds, table)
    times.append(time.perf_counter() - start)
print(json.dumps([statistics.median(times), (scored or metrics).to_dict()]))
"""

TRACKEVAL_SCRIPT = """
import json, pickle, sys, time
import numpy as np
from trackeval.metrics import CLEAR, HOTA, Identity
metrics, seconds, scores = (HOTA(), CLEAR({"PRINT_CONFIG": False}), Identity({"PRINT_CONFIG": False})), 0, {}
for name, (gate_m, sequences) in pickle.load(open(sys.argv[1], "rb")).items():
    each = [{} for _ in metrics]
    for key, (frames, *sides) in enumerate(sequences):
        data, centers = {"num_timesteps": frames}, []
        for side, (numbers, ids, center) in zip(("gt", "tracker"), sides):
            cuts, (distinct, ids) = np.searchsorted(numbers, range(1, frames)), np.unique(ids, return_inverse=True)
            data |= {f"{side}_ids": np.split(ids, cuts), f"num_{side}_ids": len(distinct), f"num_{side}_dets": len(ids)}
            centers.append(np.split(np.reshape(center, (-1, 3)), cuts))
        apart_m = (np.linalg.norm(a[:, None] - b, axis=2) for a, b in zip(*centers))
        data["similarity_scores"] = [np.maximum(0, 1 - d / (2 * gate_m)) for d in apart_m]
        start = time.perf_counter()
        for metric, results in zip(metrics, each):
            results[key] = metric.eval_sequence(data)
        seconds += time.perf_counter() - start
    pooled = {k: v for metric, results in zip(metrics, each) for k, v in metric.combine_sequences(results).items()}
    scores[name] = {key.lower(): 100 * float(np.mean(pooled[key])) for key in ("HOTA", "MOTA", "IDF1")}
print(json.dumps([seconds, scores]))
"""


def write_tracks(ds: LAA3D, per_frame: int, frames_per_id: int) -> Path:
    """Write noisy results in which the nth of each frame keeps its id for `frames_per_id` frames."""
    table = scale_set.generate_noisy_results(ds, per_frame)
    result_index = np.arange(len(table)) % per_frame
    ids = (to_numpy(table["frame"]) + 7 * result_index) // frames_per_id * per_frame + result_index
    path = harness.WORK_DIRECTORY / f"tracks-{ds.root.name}.parquet"
    write_table(path, table.append_column("track_id", to_arrow(ids)), force=True)
    return path


def write_trackeval_inputs(ds: LAA3D, results: Path) -> Path:
    """Pickle the filtered ground truth and results by class and sequence, as lists that any NumPy can load."""
    inputs, store = load_evaluation_inputs(ds, results, "table", "laa3d", None), ds.selection.store
    ids = (
        store.get_column("annotation", "instance")[inputs.ground_truth.rows],
        inputs.raw_results.track_ranks[inputs.results.rows],
    )
    classes = {}
    for class_index, (name, limits) in enumerate(inputs.protocol.classes.items()):
        sequences = []
        for row in ds.selection.get_row_indices("sequence"):
            frames, columns = store.get_child_slice("frame", "sequence", row), []
            for box_set, track_ids in zip((inputs.ground_truth, inputs.results), ids, strict=True):
                rows = np.arange(*box_set.frames.searchsorted((frames.start, frames.stop)))
                rows = rows[box_set.classes[rows] == class_index]
                columns.append(
                    [
                        column.tolist()
                        for column in (box_set.frames[rows] - frames.start, track_ids[rows], box_set.center[rows])
                    ]
                )
            sequences.append((frames.stop - frames.start, *columns))
        classes[name] = limits.track_gate_m, sequences
    path = results.with_suffix(".pkl")
    path.write_bytes(pickle.dumps(classes))
    return path


def benchmark_tracking(job: str, root: Path, split: str, per_frame: int, frames_per_id: int) -> None:
    ds = LAA3D(root, split)
    results = write_tracks(ds, per_frame, frames_per_id)
    peer_run, devkit_run = (
        harness.run_peer_code(TRACKEVAL_SCRIPT, write_trackeval_inputs(ds, results)),
        harness.run_devkit_code(DEVKIT_SCRIPT, root, split, results, "tracking"),
    )
    (peer_s, expected), (devkit_s, scores) = peer_run.value, devkit_run.value
    for name, peer_scores in expected.items():
        if actual := scores["classes"][name]:
            assert np.allclose([actual[key] for key in peer_scores], list(peer_scores.values()), atol=1e-6), (
                actual,
                peer_scores,
            )
    harness.print_row(
        job, f"TrackEval: {peer_s:.3g} s", f"{devkit_s:.3g} s, {devkit_run.peak_mb:,.0f} MB", peer_s / devkit_s
    )


def benchmark_hard_cases() -> None:
    long = scale_set.generate_labels(sequences=1, frames=10_000, aircraft=4)
    short_ids = (to_numpy(long.annotation["frame"]) // 8 * 4 + np.arange(40_000) % 4).astype(str)
    column = long.annotation.schema.get_field_index("track_id")
    long = replace(long, annotation=long.annotation.set_column(column, "track_id", to_arrow(short_ids)))
    write_dataset(harness.WORK_DIRECTORY / "long", long, force=True)
    benchmark_tracking("tracking, 10,000 frames with 5,000 tracks", harness.WORK_DIRECTORY / "long", "all", 4, 8)
    write_dataset(
        harness.WORK_DIRECTORY / "swarm", scale_set.generate_labels(sequences=1, frames=1000, aircraft=200), force=True
    )
    benchmark_tracking("tracking, 1,000 frames of 200 aircraft", harness.WORK_DIRECTORY / "swarm", "all", 250, 100)


def benchmark_other_tasks(root: Path, sequences: int) -> None:
    windows, forecasts = forecast_windows(LAA3D(root, "test")), harness.WORK_DIRECTORY / "forecasts.parquet"
    write_table(forecasts, windows.to_table(np.repeat(windows.history_m[:, -1:], 10, axis=1)), force=True)
    results = scale_set.ensure_results(sequences)
    ads_s = harness.run_devkit_code(DEVKIT_SCRIPT, root, "test", results, "detection").value[0]
    for job, path, call in (
        ("pose", results, "pose"),
        (f"forecasts, {len(windows):,} windows", forecasts, "forecast"),
        ("1,000 resamples of ADS", results, "intervals"),
    ):
        seconds = harness.run_devkit_code(DEVKIT_SCRIPT, root, "test", path, call).value[0]
        harness.print_row(job, f"our ADS: {ads_s:.3g} s", f"{seconds:.3g} s", ads_s / seconds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sequences", type=int, default=scale_set.SEQUENCES)
    parser.add_argument("--only", choices=["tracking", "hard", "others"])
    options = parser.parse_args()
    scale = scale_set.ensure_dataset(options.sequences)
    harness.start_table()
    if options.only in (None, "tracking"):
        benchmark_tracking(f"tracking, {options.sequences * 60:,} frames", scale, "test", scale_set.RESULTS, 100)
    if options.only in (None, "hard"):
        benchmark_hard_cases()
    if options.only in (None, "others"):
        benchmark_other_tasks(scale, options.sequences)
