"""Time video rendering and selections: python benchmarks/notebook.py

A video's time includes decoding 1280x720 JPEG images, drawing four aircraft per frame, and encoding H.264.
"""

from __future__ import annotations

import os
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
from support import harness, scale_set
from support.images import make_background_image

from laa3d_devkit import LAA3D
from laa3d_devkit.media import write_image
from laa3d_devkit.tables.storage.manifest import is_dataset
from laa3d_devkit.tables.table_files import write_table
from laa3d_devkit.tables.writer import write_dataset

SEQUENCES, FRAMES, IMAGES = 3, 300, 20

CONDITIONS = [
    {"split": "val"},
    {"weather": "rain"},
    {"focal_px": (0, 2000)},
    {"image": "images/flight-00000/000003.jpg"},
    {"category": "MAV", "drop_empty": True},
    {"track_id": 1},
    {"range_m": (50, 100)},
    {"yaw_deg": (0, 30)},
    {"size_px": (0, 32)},
    {"truncation": (0, 0.1)},
]

# A few frames are drawn first: they pay for imports and fonts.
VIDEO_SCRIPT = """
import json, sys, time
from laa3d_devkit import LAA3D
root, sequences, frames, *results = sys.argv[1:]
ds = LAA3D(root).select(number=(0, int(frames) - 1))
options = {"results": ds.read_results(results[0]), "color_by": "match"} if results else {}
ds.select(number=(0, 2)).render_sequence(**options)
start, start_cpu = time.perf_counter(), time.process_time()
chosen = ds.sequence[: int(sequences)]
videos = [ds.render_sequence(each, out_path=f"{root}/out.mp4", force=True, **options) for each in chosen]
count = sum(video.frame_count for video in videos)
print(json.dumps([count / (time.perf_counter() - start), (time.process_time() - start_cpu) / count]))
"""


def ensure_dataset() -> Path:
    """Write sequences of the scale set whose images pan over one background with fresh noise, unless they exist."""
    root = harness.WORK_DIRECTORY / "video"
    if not is_dataset(root):
        labels, rng = scale_set.generate_labels(SEQUENCES, FRAMES), np.random.default_rng(0)
        background_image = make_background_image(rng)
        for index in range(IMAGES):
            image = np.roll(background_image, 3 * min(index, IMAGES - index), axis=1) + rng.normal(
                0, 2, background_image.shape
            )
            write_image(root / f"{index}.jpg", np.clip(image, 0, 255).astype(np.uint8))
        names = [[f"{index % IMAGES}.jpg" for index in range(SEQUENCES * FRAMES)]]
        frame = labels.frame.drop_columns("image").append_column("image", names)
        write_dataset(root, replace(labels, frame=frame, image_root=root))
        write_table(root / "results.parquet", scale_set.generate_noisy_results(LAA3D(root), per_frame=4))
    return root


def measure_selection(ds: LAA3D, conditions: dict[str, object]) -> tuple[float, float]:
    """Return the wall and CPU time to select by `conditions` and count the annotations."""
    start, start_cpu = time.perf_counter(), time.process_time()
    len(ds.select(**conditions).annotation)
    return time.perf_counter() - start, time.process_time() - start_cpu


if __name__ == "__main__":
    root = ensure_dataset()
    print(f"{os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}\n")
    print("| video | frames/s | CPU a frame | peak memory |\n|---|---|---|---|")
    for job, *arguments in (
        ("ground truth, 1 sequence of 60 frames", 1, 60),
        (f"ground truth, {SEQUENCES} of {FRAMES}", SEQUENCES, FRAMES),
        (f"with 4 results a frame, by match, {SEQUENCES} of {FRAMES}", SEQUENCES, FRAMES, root / "results.parquet"),
    ):
        run = harness.run_devkit_code(VIDEO_SCRIPT, root, *arguments)
        print(f"| {job} | {run.value[0]:.0f} | {run.value[1] * 1e3:.1f} ms | {run.peak_mb:.0f} MB |", flush=True)
    print("\n| select on the scale set | first | its CPU | again |\n|---|---|---|---|")
    for conditions in CONDITIONS:
        ds = LAA3D(scale_set.ensure_dataset())
        (first_s, cpu_s), (again_s, _) = measure_selection(ds, conditions), measure_selection(ds, conditions)
        print(f"| `{conditions}` | {first_s:.3f} s | {cpu_s:.3f} s | {again_s:.3f} s |", flush=True)
