"""Measure a ZoomLAA checkpoint on simulated and real data, and print one Markdown table.

python benchmarks/baselines/pretrained.py CHECKPOINT DATA_DIRECTORY [--rows ROW...] [--split val] [--set KEY=VALUE]

DATA_DIRECTORY has dut-validation (YOLO labels), halmstad-drone-video (NAME.mp4 with NAME_boxes.csv), birds-balloons and
tello-range (a box table). On real data a detection counts from a score of 0.3. It is a hit if its center is in a 2D
label or their IoU is at least 0.1; a label has at most one hit, and every other detection is a false positive.
"""

from __future__ import annotations

import argparse
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.optimize import linear_sum_assignment

from laa3d_baselines import Detector, Recipe
from laa3d_baselines.checkpoint import Checkpoint
from laa3d_baselines.config.recipe import parse_overrides
from laa3d_baselines.data.frames import InputFrame
from laa3d_baselines.data.sources import open_dataset_source, open_media_source
from laa3d_baselines.inference.detector import CONFIDENT_MIN_SCORE, SCORING_MIN_SCORE
from laa3d_baselines.inference.fusion import EstimateTracker
from laa3d_baselines.models.prior import AircraftPrior
from laa3d_baselines.models.zoom.model import rank_by_score
from laa3d_baselines.tracking.timing import iter_frame_timings
from laa3d_devkit import LAA3D, Boxes, Camera, is_dataset, sim
from laa3d_devkit.eval import evaluate_detection, evaluate_pose, evaluate_tracking
from laa3d_devkit.formats import load_calibration
from laa3d_devkit.geometry import iou_2d

ASSUMED_HFOV_DEG, MIN_IOU, MIN_SIZE_PX, TELLO_SPAN_M = 30, 0.1, 32, 0.18
SPEED_FRAME_COUNT = 100
KEEP_ALL_DETECTIONS = {"sure_score": 0, "min_hits": 1, "coast_frames": 0}

Measurements = Iterator[tuple[str, str]]


def match_labels(boxes: Boxes, camera: Camera, labels_px: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows of the hits in `boxes` and in `labels_px` (N, 4). The nearest centers are paired."""
    center_px = camera.project(boxes.center)[:, None]
    is_inside = ((center_px >= labels_px[:, :2]) & (center_px <= labels_px[:, 2:])).all(axis=-1)
    is_hit = is_inside | (iou_2d(boxes.box2d(camera)[:, None], labels_px) >= MIN_IOU)
    distance_px = np.linalg.norm(center_px - (labels_px[:, :2] + labels_px[:, 2:]) / 2, axis=-1)
    box_rows, label_rows = linear_sum_assignment(np.where(is_hit, distance_px, 1e9))
    is_matched = is_hit[box_rows, label_rows]
    return box_rows[is_matched], label_rows[is_matched]


def count_hits(boxes: Boxes, camera: Camera, labels_px: np.ndarray, category: str = "") -> dict[str, int]:
    """Count one image's labels, hits, false positives, and hits of the class `category`."""
    rows, _ = match_labels(boxes, camera, labels_px)
    return {
        "labels": len(labels_px),
        "hits": len(rows),
        "false_positives": len(boxes) - len(rows),
        "correct_class": sum(box.category == category for box in boxes[rows]),
    }


def format_recall(counts: pd.DataFrame) -> str:
    return f"{format_fraction(counts['hits'].sum(), counts['labels'].sum())}, {counts['false_positives'].mean():.2f}"


def format_fraction(count: int, total: int) -> str:
    return f"{count / total:.1%} of {total}" if total else "none"


def format_median_error(ratios: list[float]) -> str:
    """Format the median relative error of predicted over true ranges, and their median."""
    if not ratios:
        return "none"
    return f"{np.median(np.abs(np.subtract(ratios, 1))):.1%} of {len(ratios)} (median ratio {np.median(ratios):.2f})"


def check_coverage(boxes: Boxes, true_range_m: np.ndarray) -> list[bool]:
    """Return whether each of `true_range_m` is within two `range_std_m` of its box's range."""
    return list(np.abs(boxes.range_m - true_range_m) <= 2 * boxes.range_std_m)


def open_frames(path: Path):
    return open_media_source(path, load_calibration(ASSUMED_HFOV_DEG, None, None))


def open_simulated_split(options: argparse.Namespace) -> LAA3D:
    """Open the split of `small`, and simulate that split alone if it does not exist."""
    root = options.simulated or Path("out") / f"small-{options.split}"
    if not is_dataset(root):
        sim.simulate(
            root, "small", splits=[split for split in sim.PRESETS["small"].splits if split.name == options.split]
        )
    return LAA3D(root, options.split)


def measure_simulated(detector: Detector, options: argparse.Namespace) -> Measurements:
    ds, model = open_simulated_split(options), detector.model
    ds = ds.select(frame=np.unique(ds.frame.to_numpy("number"))[:: options.stride].tolist())
    detections, tracks, fused_detections = {}, {}, {}
    known_type_ratios, is_covered = [], []
    stream = detector.map_frames(open_dataset_source(ds).frames, model.estimate_aircraft)
    for (frame, estimate), sample, timing in zip(stream, ds.iter_frames(), iter_frame_timings(ds), strict=True):
        if timing.starts_sequence:
            trackers = [
                EstimateTracker(model, timing.frame_rate_hz, changes=changes) for changes in ({}, KEEP_ALL_DETECTIONS)
            ]
        for tracker, boxes_by_token in zip(trackers, (tracks, fused_detections), strict=True):
            boxes_by_token[frame.token] = tracker.update(
                estimate, frame.camera, world_T_camera=timing.world_T_camera, elapsed_frames=timing.elapsed_frames
            )
        boxes = model.decode_estimate(estimate)
        detections[frame.token] = boxes[rank_by_score(boxes, SCORING_MIN_SCORE)]
        labels, confident_rows = sample.boxes[sample.visibility != 0], rank_by_score(boxes, CONFIDENT_MIN_SCORE)
        rows, label_rows = match_labels(boxes[confident_rows], frame.camera, labels.box2d(frame.camera))
        rows, labels = confident_rows[rows], labels[label_rows]
        is_covered += check_coverage(boxes[rows], labels.range_m)
        for row, label in zip(rows, labels, strict=True):
            if label.size_px(frame.camera) > MIN_SIZE_PX:
                prior = AircraftPrior(aircraft_type=label.aircraft_type)
                known_type_ratios.append(model.decode_estimate(estimate.take([row]), prior)[0].range_m / label.range_m)
    for name, results in {
        "detections": detections,
        "fused tracks (`predict --track`)": tracks,
        "fused tracks, keeping every detection": fused_detections,
    }.items():
        metrics = evaluate_detection(ds, results)
        yield f"small {options.split}: ADS, mAP of {name}", f"{metrics.ads:.1f}, {metrics.map:.1f}"
    yield f"median range error over {MIN_SIZE_PX} px, with the type known", format_median_error(known_type_ratios)
    yield "simulated: true range within two `range_std_m`", format_fraction(sum(is_covered), len(is_covered))
    options.reports += [evaluate_tracking(ds, tracks), evaluate_pose(ds, detections)]


def measure_dut(detector: Detector, options: argparse.Namespace) -> Measurements:
    directory, counts = options.data_directory / "dut-validation", []
    source = open_frames(directory / "images")
    stream = detector.stream(islice(source.frames, 0, None, options.stride), CONFIDENT_MIN_SCORE)
    for (frame, boxes), image_path in zip(stream, source.files[:: options.stride], strict=True):
        values = np.array((directory / "labels" / f"{image_path.stem}.txt").read_text().split(), float).reshape(-1, 5)
        center, size = values[:, 1:3], values[:, 3:]
        labels_px = np.hstack([center - size / 2, center + size / 2]) * ([frame.camera.width, frame.camera.height] * 2)
        counts.append(count_hits(boxes, frame.camera, labels_px))
    yield "dut-validation: recall, false positives per image", format_recall(pd.DataFrame(counts))


def measure_halmstad(detector: Detector, options: argparse.Namespace) -> Measurements:
    records = []
    for kind, category in {"DRONE": "MAV", "HELICOPTER": "Helicopter"}.items():
        for clip in sorted((options.data_directory / "halmstad-drone-video").glob(f"V_{kind}_*.mp4")):
            labels = pd.read_csv(clip.with_name(f"{clip.stem}_boxes.csv"), index_col="frame").dropna()
            source = open_frames(clip)
            tracker = EstimateTracker(detector.model, source.frame_rate_hz / options.stride)
            frames = islice(source.frames, 0, None, options.stride)
            for frame, estimate in detector.map_frames(frames, detector.model.estimate_aircraft):
                boxes, tracks = detector.model.decode_estimate(estimate), tracker.update(estimate, frame.camera)
                if (number := int(frame.token.rpartition("/")[2])) not in labels.index:
                    continue
                x, y, width, height = labels.loc[number]
                labels_px = np.array([[x, y, x + width, y + height]])
                for output, results in {
                    "detections": boxes[boxes.score >= CONFIDENT_MIN_SCORE],
                    "tracks": tracks,
                }.items():
                    counts = count_hits(results, frame.camera, labels_px, category)
                    records.append(counts | {"output": output, "category": category})
    for output, counts in pd.DataFrame(records).groupby("output"):
        yield f"halmstad, {output}: recall, false positives per image", format_recall(counts)
        for category, class_counts in counts.groupby("category"):
            correct_fraction = format_fraction(class_counts["correct_class"].sum(), class_counts["hits"].sum())
            yield f"... {category}: the same; hits of that class", f"{format_recall(class_counts)}; {correct_fraction}"


def measure_birds(detector: Detector, options: argparse.Namespace) -> Measurements:
    frames = islice(open_frames(options.data_directory / "birds-balloons" / "images").frames, 0, None, options.stride)
    box_counts = [len(boxes) for _, boxes in detector.stream(frames, CONFIDENT_MIN_SCORE)]
    yield "birds-balloons: false positives per image", f"{np.mean(box_counts):.2f} on {len(box_counts)} images"


def measure_tello(detector: Detector, options: argparse.Namespace) -> Measurements:
    directory = options.data_directory / "tello-range"
    labels = list(pd.read_csv(directory / "boxes.csv").dropna(subset="x")[:: options.stride].itertuples())
    frames = [
        InputFrame(
            row.image,
            Camera(row.fx, row.fy, row.cx, row.cy, row.image_width, row.image_height, (row.k1, 0, 0, 0, 0)),
            str(directory / row.image),
        )
        for row in labels
    ]
    estimates = list(detector.map_frames(frames, detector.model.estimate_aircraft))
    for name, span_m in {"tello-range": None, f"tello-range with `--span-m {TELLO_SPAN_M}`": TELLO_SPAN_M}.items():
        counts, ratios, is_covered = [], [], []
        for (frame, estimate), label in zip(estimates, labels, strict=True):
            boxes = detector.model.decode_estimate(estimate, AircraftPrior(span_m))
            boxes, labels_px = (
                boxes[boxes.score >= CONFIDENT_MIN_SCORE],
                np.array([[label.x1, label.y1, label.x2, label.y2]]),
            )
            counts.append(count_hits(boxes, frame.camera, labels_px))
            hits, true_range_m = (
                boxes[match_labels(boxes, frame.camera, labels_px)[0]],
                np.linalg.norm([label.x, label.y, label.z]),
            )
            ratios += list(hits.range_m / true_range_m)
            is_covered += check_coverage(hits, true_range_m)
        yield f"{name}: median range error", format_median_error(ratios)
        yield "... recall, false positives per image", format_recall(pd.DataFrame(counts))
        yield "... true range within two `range_std_m`", format_fraction(sum(is_covered), len(is_covered))


def measure_speed(detector: Detector, options: argparse.Namespace) -> Measurements:
    """Time simulated frames from their files, at the scoring threshold, after a warm-up."""
    frames = list(open_dataset_source(open_simulated_split(options)).frames)
    frames = frames[:: max(len(frames) // SPEED_FRAME_COUNT, 1)][:: options.stride]
    list(detector.stream(frames[:8]))
    start_s, start_cpu_s = time.perf_counter(), time.process_time()
    list(detector.stream(frames))
    rate_hz, cpu_ms = (
        len(frames) / (time.perf_counter() - start_s),
        1000 * (time.process_time() - start_cpu_s) / len(frames),
    )
    camera = frames[0].camera
    yield (
        f"{camera.width}x{camera.height} frames/s on {detector.device}; CPU ms per frame",
        f"{rate_hz:.1f}; {cpu_ms:.0f}",
    )


ROWS = {
    "simulated": measure_simulated,
    "dut": measure_dut,
    "halmstad": measure_halmstad,
    "birds": measure_birds,
    "tello": measure_tello,
    "speed": measure_speed,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoint")
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--split", choices=("val", "test"), default="test", help="of the simulated dataset")
    parser.add_argument("--simulated", type=Path, metavar="ROOT", help="simulated if missing; default: out/small-SPLIT")
    parser.add_argument("--stride", type=int, default=1, metavar="N", help="use every Nth frame")
    parser.add_argument(
        "--set", action="append", metavar="KEY=VALUE", help="such as model.presence_bias=-2; repeatable"
    )
    parser.add_argument("--device")
    options = parser.parse_args(namespace=argparse.Namespace(reports=[]))
    detector = Detector.load(options.checkpoint, options.device)
    recipe = Recipe().replace(Checkpoint.load(options.checkpoint).recipe).replace(parse_overrides(options.set))
    detector.model.settings, detector.input_size = recipe.model, recipe.data.input_size
    print("| measurement | value |\n|---|---|")
    for row in options.rows:
        for name, value in ROWS[row](detector, options):
            print(f"| {name} | {value} |", flush=True)
    for report in options.reports:
        print(f"\n{report}")


if __name__ == "__main__":
    main()
