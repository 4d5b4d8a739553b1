"""Measure how fast oversized files are rejected, and the memory of `DatasetWriter`.

python -m benchmarks.files.limits

The limits are in docs/formats.md. Each file is read in a separate process, limited to 1 GB beyond its memory after
imports. Requires Linux.
"""

from __future__ import annotations

import json
import tempfile
from pathlib import Path

import numpy as np

from laa3d_devkit import Boxes, Camera, DatasetWriter
from laa3d_devkit.geometry import LEVEL

from ..support import harness

_PROTOCOL, _CAMERA, _RESULTS = "load_protocol(path)", "load_calibration(None, None, path)", "ds.read_results(path)"
_HEADER = "sequence,frame,category,x,y,z,length,width,height,score\n"
_NESTING_DEPTH = 100_000
# For each file: its text, and the call that reads it.
FILES = {
    "large.toml": ("a = 1\n" * 20_000_000, _PROTOCOL),
    "deep.toml": (f"a = {'[' * _NESTING_DEPTH}{']' * _NESTING_DEPTH}", _PROTOCOL),
    "dotted.toml": (f"a{'.a' * _NESTING_DEPTH} = 1", _PROTOCOL),
    "large.yaml": ("a: 1\n" * 20_000_000, _CAMERA),
    "deep.yaml": (f"a: {'[' * _NESTING_DEPTH}{']' * _NESTING_DEPTH}", _CAMERA),
    "deep.xml": ("<a>" * _NESTING_DEPTH + "</a>" * _NESTING_DEPTH, _CAMERA),
    "header.csv": ("x," * 50_000_000, _RESULTS),
    "late-header.csv": ("# a note\n" * 10_000_000 + _HEADER, _RESULTS),
    "row.csv": (_HEADER + "x" * 100_000_000, _RESULTS),
    "fields.json": (json.dumps([{f"field {number}": 1} for number in range(100_000)]), _RESULTS),
    "deep.json": ("[" * _NESTING_DEPTH + "]" * _NESTING_DEPTH, _RESULTS),
    "label_02/0000.txt": (
        "2000000000 0 Car 0 0 0 0 0 10 10 1 1 1 0 0 20 0\n",
        "import_dataset('kitti-tracking', path.parents[1], root / 'imported')",
    ),
    "frames.toml": ('splits = [{name = "a", sequences = 1000000, frames = 1000000}]', "simulate(root / 'sim', path)"),
    "flight.csv": (
        "0,0,0,9,1,0,0,0\n1,1,0,9,1,0,0,0\n1e9,2,0,9,1,0,0,0\n",
        "simulate(root / 'sim', images=False, workers=1, recordings=[path])",
    ),
}
_REJECTION_SCRIPT = """
import json, resource, sys, time
from pathlib import Path
import joblib, pandas, pyarrow.csv, yaml
from laa3d_devkit import LAA3D, LAA3DError
from laa3d_devkit.eval import load_protocol
from laa3d_devkit.formats import import_dataset
from laa3d_devkit.formats.calibration.loader import load_calibration
from laa3d_devkit.sim import simulate
root, path, ds = Path(sys.argv[1]), Path(sys.argv[1], sys.argv[2]), LAA3D(Path(sys.argv[1], "dataset"))
held = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_DATA, (held + 2**30,) * 2)
start = time.perf_counter()
try:
    exec(sys.argv[3])
except LAA3DError as error:
    print(json.dumps([time.perf_counter() - start, str(error).replace(f"{root}/", "")]))
else:
    sys.exit(f"{path} was not rejected.")
"""
_WRITER_MEMORY_SCRIPT = """
import resource, sys
import numpy as np
from laa3d_devkit import Boxes, Camera, DatasetWriter
frames, aircraft = int(sys.argv[2]), int(sys.argv[3])
writer, rng, camera = DatasetWriter(sys.argv[1]), np.random.default_rng(0), Camera(1000, 1000, 640, 360, 1280, 720)
for number in range(frames):
    center, size, rotation = np.split(rng.uniform(1, 2, (aircraft, 10)), [3, 6], axis=1)
    boxes = Boxes(center, size, rotation, category="MAV", track_id=np.arange(aircraft))
    writer.add_frame("flight", number, boxes, camera, image=f"flight/{number:06d}.jpg")
"""


def main(root: Path) -> None:
    with DatasetWriter(root / "dataset") as writer:
        boxes = Boxes((0, 0, 50), np.ones(3), LEVEL, category="MAV")
        writer.add_frame("flight", 0, boxes, Camera(1000, 1000, 640, 360, 1280, 720))
    (root / "calib").mkdir()
    (root / "calib" / "0000.txt").write_text("P2: 1000 0 640 0 0 1000 360 0 0 0 1 0\n")
    print("| file | rejected after | message |\n|---|---|---|")
    for name, (text, call) in FILES.items():
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_text(text)
        seconds, message = harness.run_devkit_code(_REJECTION_SCRIPT, root, name, call).value
        print(f"| {name} | {seconds:.2f} s | {message[:150]} |", flush=True)
    small_mb, large_mb = (
        harness.run_devkit_code(_WRITER_MEMORY_SCRIPT, root / "held", frames, 4).peak_mb for frames in (20_000, 120_000)
    )
    print(f"\nAt 4 aircraft a frame, an open writer holds {(large_mb - small_mb) * 2**20 / 400_000:.0f} bytes a box.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(Path(temporary_directory))
