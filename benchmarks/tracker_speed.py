"""Time the trackers on the scale set's test split.

python benchmarks/tracker_speed.py         against a simple tracker on filterpy
python benchmarks/tracker_speed.py cuda    on this device, against the CPU
"""

from __future__ import annotations

import sys

from support import harness, scale_set

from laa3d_devkit import LAA3D
from laa3d_devkit.tables.table_files import write_table

PEER_FRAMES = 6000

SPLIT_SCRIPT = """
import sys, time
import pyarrow.parquet as pq
from laa3d_baselines.tracking import track
from laa3d_devkit import LAA3D
ds, table = LAA3D(sys.argv[1], "test"), pq.read_table(sys.argv[2])
times = []
for _ in range(3):
    start = time.perf_counter()
    track(ds, table, sys.argv[3], device=sys.argv[4])
    times.append(time.perf_counter() - start)
print(len(ds.frame) / sorted(times)[1])
"""

# Five aircraft with a single camera's noise, some missed and some false, seen from a camera with a known pose.
STREAM_SCRIPT = """
import sys, time
import numpy as np
from laa3d_baselines.tracking import Tracker
from laa3d_devkit import Boxes, Camera, Transform
from laa3d_devkit.geometry import LEVEL
rng, times = np.random.default_rng(0), []
tracker, camera = Tracker(sys.argv[1], device=sys.argv[2]), Camera.from_fov(1280, 720, hfov_deg=40)
start_m, speed_m = rng.normal((0, 0, 70), 10, (5, 3)), rng.normal(0, 0.01, (5, 3))
for n in range(3000):
    center = (start_m + speed_m * n)[rng.random(5) > 0.1]
    false = rng.normal((0, 0, 70), 15, (rng.poisson(0.5), 3))
    center = np.vstack([center * rng.normal(1, 0.03, (len(center), 1)), false])
    boxes, pose = Boxes(center, (1, 1, 0.4), LEVEL, category="MAV", score=0.9), Transform()
    start = time.perf_counter()
    tracker.update(boxes, camera, world_T_camera=pose)
    times.append(time.perf_counter() - start)
print(1000 * float(np.median(times)))
"""

PEER_SCRIPT = """
import sys, time
import numpy as np, pyarrow.parquet as pq
from filterpy.kalman import KalmanFilter
from scipy.optimize import linear_sum_assignment
lanes = {}
for r in pq.read_table(sys.argv[1]).to_pylist():
    box = [r[name] for name in ("x", "y", "z", "qw", "length", "width", "height")]
    lanes.setdefault((r["sequence"], r["category"]), {}).setdefault(r["frame"], []).append(box)
start, reported = time.perf_counter(), []
for frames in lanes.values():
    tracks = []
    for frame in range(300):
        found = np.reshape(frames.get(frame, []), (-1, 7))
        for f in tracks:
            f.predict()
            f.misses += 1
        apart = np.linalg.norm(found[:, None, :3] - np.reshape([f.x[:3, 0] for f in tracks], (-1, 3)), axis=2)
        pairs = {d: tracks[t] for d, t in zip(*linear_sum_assignment(apart)) if apart[d, t] <= 6}
        for d, box in enumerate(found):
            if f := pairs.get(d):
                f.update(box)
                f.hits, f.misses = f.hits + 1, 0
            else:
                f = KalmanFilter(10, 7)
                f.F, f.H, f.x[:7, 0], f.hits, f.misses = np.eye(10) + np.eye(10, k=7), np.eye(7, 10), box, 1, 0
                f.P, f.Q = np.diag([10.0] * 7 + [1e4] * 3), np.diag([1.0] * 7 + [0.01] * 3)
                tracks.append(f)
        tracks = [f for f in tracks if f.misses < 2]
        reported += [(frame, id(f), f.x[:7, 0].copy()) for f in tracks if f.hits >= 3 or frame < 3]
print(time.perf_counter() - start)
"""

TRACKERS = ("ab3dmot", "ray")


def measure_split_hz(tracker: str, device: str = "cpu") -> float:
    return harness.run_devkit_code(
        SPLIT_SCRIPT, scale_set.ensure_dataset(), scale_set.ensure_results(), tracker, device
    ).value


def measure_update_ms(tracker: str, device: str = "cpu") -> float:
    return harness.run_devkit_code(STREAM_SCRIPT, tracker, device).value


def compare_with_cpu(device: str) -> None:
    print("| tracker | device | whole split, frames/s | one update, ms |\n|---|---|---|---|")
    for tracker in TRACKERS:
        for device_name in ("cpu", device):
            rate_hz, latency_ms = measure_split_hz(tracker, device_name), measure_update_ms(tracker, device_name)
            print(f"| {tracker} | {device_name} | {rate_hz:,.0f} | {latency_ms:.2f} |", flush=True)


def compare_with_peer() -> None:
    root, subset_path = scale_set.ensure_dataset(), harness.WORK_DIRECTORY / "peer-detections.parquet"
    test = LAA3D(root, "test")
    subset = test.select(sequence=[record.name for record in test.sequence[: PEER_FRAMES // scale_set.FRAMES]])
    write_table(subset_path, scale_set.generate_noisy_results(subset), force=True)
    harness.start_table()
    peer_hz = len(subset.frame) / harness.run_peer_code(PEER_SCRIPT, subset_path).value
    for tracker in TRACKERS:
        devkit_hz = measure_split_hz(tracker)
        harness.print_row(
            f"{tracker}, whole split",
            f"filterpy: {peer_hz:,.0f} frames/s",
            f"{devkit_hz:,.0f} frames/s",
            devkit_hz / peer_hz,
        )
        print(f"| {tracker}, one update with 5 aircraft | | {measure_update_ms(tracker):.2f} ms | |")


if __name__ == "__main__":
    compare_with_cpu(sys.argv[1]) if sys.argv[1:] else compare_with_peer()
