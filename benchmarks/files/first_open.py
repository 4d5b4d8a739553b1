"""Time the first open of the scale set in LAA3D's pickle layout, against `pickle.load` alone.

python -m benchmarks.files.first_open [SEQUENCES]
"""

from __future__ import annotations

import os
import pickle
import sys
import tempfile
from pathlib import Path

import numpy as np

from laa3d_devkit import LAA3D
from laa3d_devkit.geometry import rotations

from ..support import harness, scale_set

PICKLE_LOAD_SCRIPT = """
import glob, pickle, sys
splits = [pickle.load(open(path, "rb")) for path in glob.glob(sys.argv[1] + "/*_info.pkl")]
import os; os._exit(0)  # freeing it all is not part of loading
"""
OPEN_SCRIPT = """
import sys
from laa3d_devkit import LAA3D
ds = LAA3D(sys.argv[1], image_size=(1280, 720))
ds.get_frame_data(ds.frame[0].token)
"""


def ensure_pickle_layout(sequences: int) -> Path:
    """Write the scale set in LAA3D's pickle layout, with a dict of separate arrays per frame, unless it exists."""
    root = harness.WORK_DIRECTORY / f"layout-{sequences}"
    if (root / "done").exists():
        return root
    root.mkdir(parents=True, exist_ok=True)
    store = LAA3D(scale_set.ensure_dataset(sequences)).selection.store
    boxes, offsets = store.get_box_geometry(slice(None)), store.get_child_offsets("annotation", "frame")
    box = np.hstack([boxes.center, boxes.size, rotations.quaternion_to_xyz_rad(np.array(boxes.rotation))])
    box2d = np.nan_to_num(boxes.box2d(store.get_cameras(store.get_column("annotation", "frame"), "The benchmark")))
    classes = np.array(["MAV", "EVTOL", "Helicopter"])[store.get_column("annotation", "category")]
    for split, frames in store.splits.items():
        records = []
        for frame, token in zip(frames.tolist(), store.get_frame_tokens(frames), strict=True):
            rows, (sequence, number) = slice(offsets[frame], offsets[frame + 1]), token.split("/")
            annos = {"box": box[rows], "box2d": box2d[rows], "coarse_class": classes[rows], "fine_class": classes[rows]}
            records.append(
                {
                    "seq_id": sequence,
                    "frame_id": f"{int(number):06d}.jpg",
                    "image_info": {"intrinsic": store.get_intrinsic_matrix(frame), "extrinsic": np.eye(4)},
                    "annos": annos | {"ob_id": np.arange(rows.stop - rows.start)},
                }
            )
        (root / f"{split}_info.pkl").write_bytes(pickle.dumps(records, 4))
    (root / "done").touch()
    return root


def main(sequences: int = scale_set.SEQUENCES) -> None:
    root = ensure_pickle_layout(sequences)
    harness.start_table()
    pickle_run = harness.run_devkit_code(PICKLE_LOAD_SCRIPT, root)
    with tempfile.TemporaryDirectory(dir=harness.WORK_DIRECTORY) as os.environ["LAA3D_CACHE"]:
        first, later = harness.run_devkit_code(OPEN_SCRIPT, root), harness.run_devkit_code(OPEN_SCRIPT, root, repeats=3)
    job = f"open of {sequences * scale_set.FRAMES:,} frames in the pickle layout"
    harness.print_row(f"first {job}", f"pickle.load alone: {pickle_run}", first, pickle_run.seconds / first.seconds)
    harness.print_row(f"later {job}", f"pickle.load alone: {pickle_run}", later, pickle_run.seconds / later.seconds)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
