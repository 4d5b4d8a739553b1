"""Compare detectors beyond the scores that `laa3d-baselines ablation` prints.

python benchmarks/detectors.py speed ROOT RUN...       frames/s on the first frames of the test split
python benchmarks/detectors.py footage DIR RUN...      real clips NAME.mp4, with 2D boxes in NAME_boxes.csv
python benchmarks/detectors.py picture CLIP RUN OUT    one frame of a real clip, with its boxes
python benchmarks/detectors.py parts ROOT RUN          ZoomLAA without each part of its decoding, on 300 val frames
python benchmarks/detectors.py settings ROOT OUT       trains ZoomLAA with each of its settings changed; the same frames
python benchmarks/detectors.py held-out ROOT OUT       trains both without five of the simulator's types
"""

from __future__ import annotations

import sys
import time
from contextlib import nullcontext
from itertools import islice
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
from msgspec.structs import replace

from laa3d_baselines import Detector, load_recipe, predict, train
from laa3d_baselines.data.sources import open_dataset_source, open_media_source
from laa3d_baselines.inference.detector import CONFIDENT_MIN_SCORE
from laa3d_baselines.models.zoom import estimate
from laa3d_devkit import LAA3D
from laa3d_devkit.eval import evaluate_detection
from laa3d_devkit.formats.calibration.loader import load_calibration
from laa3d_devkit.geometry import iou_2d
from laa3d_devkit.render import draw_boxes

HFOV_DEG, MIN_IOU, FRAME_STRIDE = 30, 0.1, 3
SCORE_THRESHOLDS = (CONFIDENT_MIN_SCORE, 0.1, 0.2, 0.4, 0.5)
HELD_OUT = ["folding-pro", "lifting-hexa", "taxi-16", "lift-cruise-4", "light-twin"]
SHORT_RUN_FRACTION = 0.2  # of a recipe's length
SETTINGS = {
    "none": {},
    "another seed": {"train.seed": 1},
    "keypoints": {"model.keypoints": True},
    "no angle": {"model.angle": False},
    "no balance": {"model.balance": 0},
    "smaller crops": {"model.crop_size": [96, 64]},
    "convnext": {"model.backbone": "convnext_atto.d2_in1k"},
}


def benchmark_speed(root: str, *runs: str) -> None:
    """Time every tenth frame, read from its file, at the scoring threshold. The first pass is a warm-up."""
    frames = list(islice(open_dataset_source(LAA3D(root, "test")).frames, 0, None, 10))
    print("| run | frames/s |\n|---|---|")
    for run in runs:
        detector = Detector.load(run)
        list(detector.stream(frames[::4]))
        start_s = time.perf_counter()
        print(f"| {run} | {len(list(detector.stream(frames))) / (time.perf_counter() - start_s):.1f} |", flush=True)


def iter_clip_frames(clip: Path):
    return open_media_source(clip, load_calibration(HFOV_DEG, None, None)).frames


def evaluate_real_clips(directory: str, *runs: str) -> None:
    """Score every third frame, which has one labeled aircraft. The first threshold is that of `detector(image, K)`."""
    print("| run | clip | min score | recall, % | false positives per frame | center in the label, % |")
    print("|---|---|---|---|---|---|")
    for run in runs:
        detector, rows = Detector.load(run), []
        for clip in sorted(Path(directory).glob("*.mp4")):
            labels = pd.read_csv(clip.with_name(f"{clip.stem}_boxes.csv"), index_col="frame")
            for frame, boxes in detector.stream(
                islice(iter_clip_frames(clip), 0, len(labels), FRAME_STRIDE), min(SCORE_THRESHOLDS)
            ):
                x, y, w, h = labels.loc[int(frame.token.rpartition("/")[2])]
                on_label = iou_2d(boxes.box2d(frame.camera), [x, y, x + w, y + h]) >= MIN_IOU
                in_label = (np.abs(frame.camera.project(boxes.center) - (x + w / 2, y + h / 2)) < (w / 2, h / 2)).all(1)
                for score in SCORE_THRESHOLDS:
                    keep_mask = boxes.score >= score
                    hit = int(on_label[keep_mask].any())
                    rows.append((clip.stem, score, 100 * hit, keep_mask.sum() - hit, 100 * in_label[keep_mask].any()))
        table = pd.DataFrame(rows, columns=["clip", "score", "recall", "false", "inside"])
        pooled = table[table["clip"].str.contains("DRONE|HELICOPTER")].assign(clip="drones and helicopters")
        means = pd.concat([table[table["score"] == SCORE_THRESHOLDS[0]], pooled]).groupby(["clip", "score"]).mean()
        for (clip, score), (recall, false_positives, inside) in means.iterrows():
            print(
                f"| {Path(run).name} | {clip} | {score} | {recall:.1f} | {false_positives:.2f} | {inside:.1f} |",
                flush=True,
            )


def draw_clip_frame(clip: str, run: str, out: str, number: str = "150") -> None:
    frame = next(islice(iter_clip_frames(Path(clip)), int(number), None))
    boxes = Detector.load(run)(frame.source, frame.camera)
    draw_boxes(frame.source, frame.camera, None, boxes, legend=False).save(out)


def select_validation_frames(root: str) -> LAA3D:
    return LAA3D(root).select(split="val", frame=[3, 15, 27])


def train_short_run(name: str, ds: LAA3D, out: Path, changes: dict | None = None) -> Path:
    samples = round(SHORT_RUN_FRACTION * load_recipe(name).train.samples)
    recipe = load_recipe(name, {"train.samples": samples, "data.val_split": "none"} | (changes or {}))
    return train(recipe, ds, out, resume=True).folder


def run_decoding_ablation(root: str, run: str) -> None:
    val, detector = select_validation_frames(root), Detector.load(run)
    model = detector.model
    changes = {
        "all": nullcontext(),
        **{f"{n} look(s)": patch.object(model, "settings", replace(model.settings, looks=n)) for n in (1, 2)},
        "no heatmap term in the score": patch.object(model, "settings", replace(model.settings, finder_logit_weight=0)),
        "no hit probability in the score": patch.object(estimate, "_MIN_RANGE_SCORE_FACTOR", 1),
    }
    print("| decoding | ADS | mAP | ATE (m) |\n|---|---|---|---|")
    for name, change in changes.items():
        with change:
            scores = evaluate_detection(val, predict(detector, val))
        print(f"| {name} | {scores.ads:.1f} | {scores.map:.1f} | {scores.mate_m:.1f} |", flush=True)


def run_settings_ablation(root: str, out: str) -> None:
    val = select_validation_frames(root)
    print("| change | ADS | mAP | ATE (m) | AOE (deg) |\n|---|---|---|---|---|")
    for name, changes in SETTINGS.items():
        run = train_short_run("zoomlaa-cpu", LAA3D(root), Path(out) / name, changes)
        scores = evaluate_detection(val, predict(run, val))
        print(
            f"| {name} | {scores.ads:.1f} | {scores.map:.1f} | {scores.mate_m:.1f} | {scores.maoe_deg:.1f} |",
            flush=True,
        )


def evaluate_held_out_types(root: str, out: str) -> None:
    """Ignore the held-out types in training. Predictions have no type, so there is no AP per type."""
    ds = LAA3D(root)
    seen = [aircraft_type.name for aircraft_type in ds.aircraft_type if aircraft_type.name not in HELD_OUT]
    print("| recipe | types | mDR | ATE (m) | AOE (deg) | ASE (m) |\n|---|---|---|---|---|---|")
    for name in ("monolaa-cpu", "zoomlaa-cpu"):
        run = train_short_run(name, ds.select(aircraft_type=seen), Path(out) / name)
        test = ds.select(split="test", frame=list(range(0, 30, 6)))
        results = predict(run, test)
        for label, types in (("seen", seen), ("held out", HELD_OUT)):
            scores = evaluate_detection(test.select(aircraft_type=types), results)
            cells = f"{scores.mdr:.1f} | {scores.mate_m:.1f} | {scores.maoe_deg:.1f} | {scores.mase_m:.2f}"
            print(f"| {name} | {label} | {cells} |", flush=True)


if __name__ == "__main__":
    jobs = {
        "speed": benchmark_speed,
        "footage": evaluate_real_clips,
        "picture": draw_clip_frame,
        "parts": run_decoding_ablation,
    }
    jobs |= {"settings": run_settings_ablation, "held-out": evaluate_held_out_types}
    if len(sys.argv) < 2 or sys.argv[1] not in jobs:
        sys.exit(__doc__)
    jobs[sys.argv[1]](*sys.argv[2:])
