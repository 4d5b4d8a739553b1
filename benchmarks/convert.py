"""Time exports of the scale set without images against plain Python, and how each conversion scales.

python benchmarks/convert.py [coco|kitti|growth|all] [SEQUENCES]
"""

from __future__ import annotations

import os
import sys
import tempfile
from pathlib import Path

from support import harness, scale_set

from laa3d_devkit.formats.registry import EXPORT_FORMATS, IMPORT_FORMATS

# The same fields as our export. Only building the dicts and json.dump are timed.
JSON_DUMP_SCRIPT = """
import json, sys, time
import numpy as np
from laa3d_devkit import LAA3D
store, seconds = LAA3D(sys.argv[1]).selection.store, 0
for split, frames in store.splits.items():
    rows = store.get_child_indices("annotation", "frame", frames)
    boxes, frame_indices = store.get_labeled_boxes(rows), store.get_column("annotation", "frame")[rows]
    tokens = store.get_frame_tokens(frames)
    box2d = np.nan_to_num(boxes.box2d(store.get_cameras(frame_indices, "")))
    K = store.get_cameras(frames, "").K
    classes, paths = store.get_column("annotation", "category")[rows], store.items("frame", "image", frames)
    start = time.perf_counter()
    images = [
        dict(id=frame, file_name=path, width=1280, height=720, sequence=token.split("/")[0], frame=frame % 300, K=k)
        for frame, path, token, k in zip(frames.tolist(), paths, tokens, K.tolist())
    ]
    columns = (rows, frame_indices, classes, box2d, boxes.center, boxes.size, boxes.rotation, boxes.track_id)
    annotations = [
        dict(id=row + 1, image_id=image_id, category_id=label + 1, bbox=[x1, y1, x2 - x1, y2 - y1],
             area=(x2 - x1) * (y2 - y1), iscrowd=0, center=center, size=size, rotation=rotation, track_id=track)
        for row, image_id, label, (x1, y1, x2, y2), center, size, rotation, track in zip(*(c.tolist() for c in columns))
    ]
    with open(f"{sys.argv[2]}/{split}.json", "w") as file:
        json.dump(dict(images=images, annotations=annotations), file)
    seconds += time.perf_counter() - start
print(seconds)
"""
# As many files as our export, of the same sizes, with their content ready.
WRITE_FILES_SCRIPT = """
import os, sys
for directory, size in (("label_2", int(sys.argv[3])), ("calib", int(sys.argv[4]))):
    os.makedirs(f"{sys.argv[1]}/{directory}")
    content = b"0" * size
    for number in range(int(sys.argv[2])):
        with open(f"{sys.argv[1]}/{directory}/{number:06d}.txt", "wb") as file:
            file.write(content)
"""


def make_temporary_directory() -> tempfile.TemporaryDirectory[str]:
    os.sync()  # so that no run pays for the one before it
    return tempfile.TemporaryDirectory(dir=harness.WORK_DIRECTORY)


def run_export(format: str, sequences: int, directory: str) -> harness.ProcessResult:
    return harness.run_laa3d("export", format, scale_set.ensure_dataset(sequences), directory, "--images", "none")


def benchmark_coco(sequences: int) -> None:
    with make_temporary_directory() as directory:
        devkit_run = run_export("coco", sequences, directory)
    with make_temporary_directory() as directory:
        baseline_run = harness.run_devkit_code(JSON_DUMP_SCRIPT, scale_set.ensure_dataset(sequences), directory)
    baseline_text = f"dicts and json.dump: {baseline_run.value:.3g} s, {baseline_run.peak_mb:,.0f} MB"
    harness.print_row(
        f"COCO export of {sequences * scale_set.FRAMES:,} frames",
        baseline_text,
        devkit_run,
        baseline_run.value / devkit_run.seconds,
    )


def benchmark_kitti(sequences: int) -> None:
    frames = sequences * scale_set.FRAMES
    # Both are deleted at the end: some file systems create files slowly just after many were deleted.
    with make_temporary_directory() as directory, make_temporary_directory() as baseline_directory:
        devkit_run = run_export("kitti", sequences, directory)
        sizes = [Path(directory, "training", name, "000000.txt").stat().st_size for name in ("label_2", "calib")]
        os.sync()
        baseline_run = harness.run_devkit_code(WRITE_FILES_SCRIPT, baseline_directory, frames, *sizes)
    baseline_text = f"writing {2 * frames:,} files: {baseline_run.seconds:.3g} s"
    harness.print_row(
        f"KITTI export of {frames:,} frames", baseline_text, devkit_run, baseline_run.seconds / devkit_run.seconds
    )


def benchmark_scaling(sequences: int) -> None:
    sizes = (max(sequences // 40, 1), max(sequences // 10, 4))
    print(
        f"\n| job | {' | '.join(f'{size * scale_set.FRAMES:,} frames' for size in sizes)} | growth |\n|---|---|---|---|"
    )
    for format in EXPORT_FORMATS:
        runs: dict[str, list[harness.ProcessResult]] = {"export": [], "import": []}
        for size in sizes:
            with make_temporary_directory() as directory:
                runs["export"].append(run_export(format, size, f"{directory}/out"))
                if format in IMPORT_FORMATS and format not in ("yolo", "mot"):  # those import no 3D boxes
                    runs["import"].append(harness.run_laa3d("import", format, f"{directory}/out", f"{directory}/back"))
        for job, (small, large) in ((job, pair) for job, pair in runs.items() if pair):
            harness.print_row(f"{job} {format}", small, large, large.seconds / small.seconds)


def main(job: str = "all", sequences: str = str(scale_set.SEQUENCES)) -> None:
    scale_set.ensure_dataset(int(sequences))
    harness.start_table()
    jobs = {"coco": benchmark_coco, "kitti": benchmark_kitti, "growth": benchmark_scaling}
    for run in jobs.values() if job == "all" else [jobs[job]]:
        run(int(sequences))


if __name__ == "__main__":
    main(*sys.argv[1:])
