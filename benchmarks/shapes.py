"""Time each command and public call on datasets of extreme shapes.

python benchmarks/shapes.py [SHAPE]... [--only PATTERN]

A command's time includes startup. A call is timed on a newly opened dataset, after a warm-up on the tiny shape. Every
frame has the same image. The outputs of the shape `tenfold` need over 30 GB of temporary disk space.
"""

from __future__ import annotations

import argparse
import re
import shlex
import shutil
import sys
import tempfile
from dataclasses import replace
from itertools import repeat
from pathlib import Path

import numpy as np
from PIL import Image
from support import harness, scale_set

from laa3d_devkit import LAA3D
from laa3d_devkit.eval import forecast_windows
from laa3d_devkit.media import write_video
from laa3d_devkit.tables.arrow import to_arrow
from laa3d_devkit.tables.table_files import write_table
from laa3d_devkit.tables.writer import write_dataset

SHAPES = {
    "tiny": (5, 20, 4),
    "long": (1, 100_000, 4),
    "many": (50_000, 1, 8),
    "crowd": (10, 200, 200),
    "tenfold": (10_000, 100, 4),
}
"""Sequences, frames of each, and aircraft a frame."""

_SCORED = "{root} {results} --split all"
_EXPORTS = ("coco", "omni3d", "nuscenes", "laa3d", "kitti-tracking", "bop", "mot", "kitti", "yolo")
COMMANDS = {
    "info": "info {root}",
    "check": "check {root} --no-images",
    "protocol": "protocol {root}",
    "stats": "stats {root} --out {out}/stats",
    "split": "split {root} --dry-run",
    "gap": "gap {root} {root} --images 10 --names a b",
    "eval detection": f"eval detection {_SCORED}",
    "eval detection, from CSV": "eval detection {root} {csv} --split all",
    "eval detection --validate": f"eval detection {_SCORED} --validate",
    "eval detection --diagnose": f"eval detection {_SCORED} --diagnose",
    "eval detection --by range_m": f"eval detection {_SCORED} --by range_m",
    "eval detection --out": f"eval detection {_SCORED} --out {{out}}/report",
    "eval tracking": f"eval tracking {_SCORED}",
    "eval pose": f"eval pose {_SCORED}",
    "eval forecast": "eval forecast {root} {forecasts} --split all",
    "compare": "compare {root} a={results} b={csv} --split all",
    "render --frame": "render {root} --frame flight-00000/0 --results {results} --out {out}/frame.jpg",
    "render --sheet": "render {root} --sheet 12 --out {out}/sheet.jpg",
    "render --sequence --plot": "render {root} --sequence flight-00000 --plot --out {out}/flights.png",
    "simulate --no-images": "simulate {out}/simulated --preset {preset} --no-images",
    "ingest": "ingest {videos} {out}/ingested --hfov-deg 60",
    "export table": "export table {root} {out}/table.csv",
    "import table": "import table {out}/table.csv {out}/table-again",
}
for _name in _EXPORTS:
    COMMANDS[f"export {_name}"] = f"export {_name} {{root}} {{out}}/{_name} --images none"
    if _name not in ("mot", "yolo"):
        COMMANDS[f"import {_name}"] = f"import {_name} {{out}}/{_name} {{out}}/{_name}-again"
BASELINES = {
    "track": f"track {_SCORED} --out {{out}}/tracks.parquet",
    "fit-tracker": f"fit-tracker {_SCORED} --out {{out}}/tracker.toml",
    "train 3 steps": "train monolaa-cpu {root} --out {out}/run --max-steps 3 --set model.pretrained=false "
    "--set data.val_split=none",
    "forecast kalman": "forecast kalman {root} --split all --train-split all --out {out}/kalman.parquet",
}

# Each value is (setup code, timed code).
_SCORE = "scores = evaluate_detection(ds, results, split='all')"
_PART = "ds = ds.select(range_m=(30, 120), weather=ds.sequence[0].weather)"
_FEW = "ds = ds.select(frame=[frame.token for frame in ds.frame[:20]])"
_TINY_MODEL = str(
    harness.BENCHMARK_DIRECTORY.parent / "tests" / "format_1" / "monolaa.pt"
)  # so that data handling dominates
_LABEL = "page = Session(ds.root, results); page.overview(), page.sequence(name), page.draw(name, 0)"
CALLS = {
    "select by a stored field": ("", "ds.select(category='MAV').summary()"),
    "select by size_px": ("", "ds.select(size_px=(0, 32))"),
    "select by truncation": ("", "ds.select(truncation=(0, 0.5))"),
    "select 1,000 frames": ("tokens = [frame.token for frame in ds.frame[:1000]]", "ds.select(frame=tokens)"),
    "1,000 get_frame_data": (_PART, "[ds.get_frame_data(frame) for frame in ds.frame[:1000]]"),
    "1,000 get_box": (_PART, "[ds.get_box(each.token) for each in ds.annotation[:1000]]"),
    "1,000 box_velocity": (_PART, "[ds.box_velocity(each) for each in ds.annotation[:1000]]"),
    "10 get_trajectory": (_PART, "[ds.get_trajectory(each) for each in ds.instance[:10]]"),
    "field2token": (_PART, "ds.field2token('annotation', 'category', 'eVTOL')"),
    "iter_frames, with boxes": (_PART, "[sample.boxes for sample in ds.iter_frames()]"),
    "iter_sequences": (_PART, "list(ds.iter_sequences())"),
    "every list_*": (_PART, "ds.list_sequences(), ds.list_categories(), ds.list_splits(), ds.list_attributes()"),
    "to_pandas": (_PART, "ds.to_pandas(), ds.annotation.to_pandas()"),
    "pickle and back": (_PART, "pickle.loads(pickle.dumps(ds)).summary()"),
    "evaluate_detection": (_PART, _SCORE),
    "evaluate_tracking": (_PART, "evaluate_tracking(ds, results, split='all')"),
    "intervals": (_SCORE, "scores.intervals()"),
    "breakdown by sequence": (_SCORE, "scores.breakdown('sequence')"),
    "matches": (_SCORE, "scores.matches()"),
    "render_instance": (_PART, "ds.render_instance(ds.instance[0], results)"),
    "render_views": (_PART, "ds.render_views(0, results)"),
    "a video of up to 20 frames": (_FEW, "ds.render_sequence(None, results)"),
    "view up to 20 frames": (_FEW, "view(ds, None, results, out_path=f'{scratch}/view.rrd', force=True)"),
    "predict 20 frames": (f"{_FEW}; from laa3d_baselines import predict", f"predict({_TINY_MODEL!r}, ds)"),
    "open a sequence to label": ("from laa3d_devkit.labeling import Session; name = 'flight-00000'", _LABEL),
}
_TIME_CALL_SCRIPT = """
import pickle, sys, time
from laa3d_devkit import LAA3D
from laa3d_devkit.eval import *
from laa3d_devkit.render import view
scratch = sys.argv[3]
for directory in sys.argv[4:]:
    ds, results = LAA3D(f"{directory}/dataset"), f"{directory}/results.parquet"
    exec(sys.argv[1])
    start = time.perf_counter()
    exec(sys.argv[2])
print(time.perf_counter() - start)
"""


def ensure_inputs(shape: str) -> dict[str, Path]:
    """Write the dataset, tracked results near the ground truth, and forecasts, unless they exist."""
    directory, (sequences, frames, aircraft) = harness.WORK_DIRECTORY / f"shape-{shape}", SHAPES[shape]
    names = {"root": "dataset", "results": "results.parquet", "forecasts": "forecasts.parquet", "csv": "results.csv"}
    paths = {key: directory / name for key, name in names.items()}
    if not paths["csv"].exists():
        labels = scale_set.generate_labels(sequences, frames, aircraft)
        images = to_arrow(np.full(len(labels.frame), "sky.jpg"))
        frame = labels.frame.set_column(labels.frame.schema.get_field_index("image"), "image", images)
        write_dataset(paths["root"], replace(labels, frame=frame), force=True)
        Image.effect_noise((1280, 720), 10).convert("RGB").save(paths["root"] / "sky.jpg")
        ds = LAA3D(paths["root"])
        if frames > 1:
            windows = forecast_windows(ds, split="all")
            stationary_forecasts = windows.to_table(np.repeat(windows.history_m[:, -1:], 10, axis=1))
            write_table(paths["forecasts"], stationary_forecasts, force=True)
        results = scale_set.generate_noisy_results(ds, per_frame=aircraft)
        for key in ("results", "csv"):
            with_ids = results.append_column("track_id", to_arrow(np.arange(len(results)) % aircraft))
            write_table(paths[key], with_ids, force=True)
    return paths


def ensure_sources(shape: str) -> dict[str, Path]:
    """Write simulator settings and 160x90 videos. Shapes of over 10,000 frames are reduced to a tenth."""
    directory, (sequences, frames, aircraft) = harness.WORK_DIRECTORY / f"shape-{shape}", SHAPES[shape]
    if sequences * frames > 10_000:
        sequences, frames = (sequences // 10, frames) if sequences > frames else (sequences, frames // 10)
    videos, preset = directory / "videos", directory / "preset.toml"
    if not preset.exists():
        write_video(videos / "0.mp4", repeat(np.full((90, 160, 3), 128, np.uint8), frames), 10)
        for number in range(1, sequences):
            shutil.copy(videos / "0.mp4", videos / f"{number}.mp4")
        splits = f'[{{name = "train", sequences = {sequences}, frames = {frames}}}]'
        preset.write_text(f"splits = {splits}\naircraft = [{aircraft}, {aircraft}]\n")
    return {"videos": videos, "preset": preset}


def is_applicable(job: str, shape: str) -> bool:
    """Return False for forecasts of single frames, and for bootstrapping or splitting a single sequence."""
    sequences, frames, _ = SHAPES[shape]
    return not ((frames == 1 and "forecast" in job) or (sequences == 1 and job in ("intervals", "split")))


def time_job(job: str, shape: str, out: Path) -> harness.ProcessResult:
    paths = ensure_inputs(shape) | ensure_sources(shape)
    if job in CALLS:
        run = harness.run_devkit_code(
            _TIME_CALL_SCRIPT, *CALLS[job], out, ensure_inputs("tiny")["root"].parent, paths["root"].parent
        )
        return replace(run, seconds=run.value)
    arguments = [argument.format(**paths, out=out) for argument in shlex.split((COMMANDS | BASELINES)[job])]
    return harness.run_command(
        [sys.executable, "-m", "laa3d_baselines" if job in BASELINES else "laa3d_devkit", *arguments]
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=list(SHAPES))
    parser.add_argument("--only", default="", help="the jobs whose names match this regular expression")
    options = parser.parse_args()
    for shape in options.shapes:
        with tempfile.TemporaryDirectory() as temporary_directory:
            for job in (*COMMANDS, *BASELINES, *CALLS):
                if re.search(options.only, job) and is_applicable(job, shape):
                    print(f"| {shape} | {job} | {time_job(job, shape, Path(temporary_directory))} |", flush=True)
