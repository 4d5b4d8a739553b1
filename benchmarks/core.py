"""Time opening, frame reads and scoring on the scale set against nuscenes-devkit: python benchmarks/core.py"""

from __future__ import annotations

import argparse
import json
from pathlib import Path

from support import harness, scale_set

from laa3d_devkit import LAA3D
from laa3d_devkit.tables.table_files import write_table

PEER_FRAMES = 12_000  # the peer's time is linear in frames; the full test split would take minutes more

OPEN_SCRIPT = """
import sys
from laa3d_devkit import LAA3D
ds = LAA3D(sys.argv[1])
path, boxes, K = ds.get_frame_data("flight-00007/10")
assert len(boxes) == 4
"""

READ_SCRIPT = """
import random, sys, time
from laa3d_devkit import LAA3D
ds, rng = LAA3D(sys.argv[1]), random.Random(0)
tokens = [f"flight-{rng.randrange(len(ds.sequence)):05d}/{rng.randrange(300)}" for _ in range(20_000)]
start = time.perf_counter()
for token in tokens:
    ds.get_frame_data(token)
print((time.perf_counter() - start) / len(tokens))
"""

# One process does both jobs, as opening takes it a minute. Its start and exit are not counted; ours are.
PEER_OPEN_AND_READ_SCRIPT = """
import json, os, random, sys, time
start = time.perf_counter()
from nuscenes.nuscenes import NuScenes
nusc = NuScenes(sys.argv[2], sys.argv[1], verbose=False)
path, boxes, K = nusc.get_sample_data(nusc.sample_data[10]["token"])
open_s = time.perf_counter() - start
tokens = [record["token"] for record in random.Random(0).choices(nusc.sample_data, k=20_000)]
start = time.perf_counter()
for token in tokens:
    nusc.get_sample_data(token)
print(json.dumps([open_s, (time.perf_counter() - start) / len(tokens)]), flush=True)
os._exit(0)
"""

# Box building and AP alone: no import, no loading, no filter, and none of the image matching that ADS needs.
PEER_AP_SCRIPT = """
import sys, time
import pyarrow.parquet as pq
from nuscenes.eval.common.data_classes import EvalBoxes
from nuscenes.eval.common.utils import center_distance
from nuscenes.eval.detection.algo import accumulate, calc_ap
from nuscenes.eval.detection.data_classes import DetectionBox
CLASSES = {"MAV": ("car", 1), "eVTOL": ("truck", 1.5), "Helicopter": ("bus", 3)}
tables = [pq.read_table(path).to_pylist() for path in sys.argv[1:]]
start = time.perf_counter()
ground_truth, results = EvalBoxes(), EvalBoxes()
for boxes, rows in zip((ground_truth, results), tables):
    for r in rows:
        token = f"{r['sequence']}/{r['frame']}"
        boxes.add_boxes(token, [DetectionBox(
            token, (r["x"], r["z"], -r["y"]), (r["width"], r["length"], r["height"]),
            (r["qw"], r["qx"], r["qy"], r["qz"]), detection_name=CLASSES[r["category"]][0],
            detection_score=r.get("score", -1.0))])
for name, min_threshold_m in CLASSES.values():
    for factor in (1, 2, 4, 8):
        calc_ap(accumulate(ground_truth, results, name, center_distance, min_threshold_m * factor), 0.1, 0.1)
print(time.perf_counter() - start)
"""


def export_nuscenes_tables(root: Path) -> Path:
    """Export the scale set as nuScenes tables, unless that export exists."""
    directory = root.with_name(f"{root.name}-nuscenes")
    if not directory.exists():
        harness.run_laa3d("export", "nuscenes", root, directory, "--images", "none")
    return directory


def benchmark_opening(root: Path) -> None:
    tables = export_nuscenes_tables(root)
    peer_run = harness.run_peer_code(PEER_OPEN_AND_READ_SCRIPT, tables, next(tables.glob("v1.0*")).name)
    (open_s, peer_s), devkit_run = peer_run.value, harness.run_devkit_code(OPEN_SCRIPT, root, repeats=9)
    harness.print_row(
        "start Python, open, read one frame",
        f"{open_s:.3g} s, {peer_run.peak_mb:,.0f} MB",
        devkit_run,
        open_s / devkit_run.seconds,
    )
    devkit_s = harness.run_devkit_code(READ_SCRIPT, root, repeats=5).value
    harness.print_row(
        "a random frame by token", f"{peer_s * 1e6:.0f} us", f"{devkit_s * 1e6:.1f} us", peer_s / devkit_s
    )


def benchmark_scoring(root: Path, sequences: int) -> None:
    test = LAA3D(root, "test")
    subset = test.select(sequence=[record.name for record in test.sequence[: PEER_FRAMES // scale_set.FRAMES]])
    paths = [harness.WORK_DIRECTORY / f"peer-{side}.parquet" for side in ("truths", "results")]
    for path, table in zip(paths, (subset.to_arrow(), scale_set.generate_noisy_results(subset)), strict=True):
        write_table(path, table, force=True)
    subset_s = harness.run_peer_code(PEER_AP_SCRIPT, *paths, repeats=3).value
    extrapolated_s = subset_s * len(test.frame) / len(subset.frame)
    for suffix in (".parquet", ".csv"):
        results = scale_set.ensure_results(sequences, suffix)
        devkit_run = harness.run_laa3d("eval", "detection", root, results, "--split", "test", "--json", repeats=5)
        assert json.loads(devkit_run.output)["frames"] == len(test.frame)
        peer_text = f"{subset_s:.3g} s per {len(subset.frame):,} frames"
        harness.print_row(
            f"ADS of {len(test.frame):,} frames from {suffix}, end to end",
            peer_text,
            devkit_run,
            extrapolated_s / devkit_run.seconds,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sequences", type=int, default=scale_set.SEQUENCES)
    parser.add_argument("--only", choices=["opening", "scoring"])
    options = parser.parse_args()
    harness.start_table()
    if options.only != "scoring":
        benchmark_opening(scale_set.ensure_dataset(options.sequences))
    if options.only != "opening":
        benchmark_scoring(scale_set.ensure_dataset(options.sequences), options.sequences)
