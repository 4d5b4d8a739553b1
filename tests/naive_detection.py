"""Reference ADS, computed one box at a time from its definition."""

from fractions import Fraction

import numpy as np
from scipy.spatial.transform import Rotation

from laa3d_devkit import Camera
from tests import naive_geometry
from tests.scenes import CAMERA

_CAMERA = Camera(*CAMERA.values())
_LEVEL = Rotation.from_matrix([[0, -1, 0], [0, 0, -1], [1, 0, 0]])


def get_center(row):
    return np.array([row["x"], row["y"], row["z"]])


def get_size(row):
    return np.array([row["length"], row["width"], row["height"]])


def get_rotation(row):
    return Rotation.from_quat([row["qx"], row["qy"], row["qz"], row["qw"]])


def compute_distance(a, b):
    return float(np.linalg.norm(get_center(a) - get_center(b)))


def compute_angles(row, convention):
    if convention == "stored":
        return get_rotation(row).as_euler("xyz", degrees=True)
    return (_LEVEL.inv() * get_rotation(row)).as_euler("ZYX", degrees=True)  # a pilot's, but for signs


def compute_iou(a, b):
    a, b = a["box2d"], b["box2d"]
    intersection = max(min(a[2], b[2]) - max(a[0], b[0]), 0) * max(min(a[3], b[3]) - max(a[1], b[1]), 0)
    return intersection / ((a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - intersection)


def filter_rows(rows, name, protocol):
    kept = []
    for row in rows:
        if row.get("category") == name and np.linalg.norm(get_center(row)) <= protocol.classes[name].max_range_m:
            quaternion = [row[part] for part in ("qw", "qx", "qy", "qz")]
            bounds = naive_geometry.compute_box2d(get_center(row), get_size(row), quaternion, _CAMERA.K, 1920, 1280)
            if bounds is not None and max(bounds[2] - bounds[0], bounds[3] - bounds[1]) >= protocol.min_size_px:
                kept.append(row | {"box2d": bounds})
    return sorted(kept, key=lambda row: (-row.get("score", 1), row["x"], row["y"], row["z"]))


def is_same_frame(a, b):
    return (a["sequence"], a["frame"]) == (b["sequence"], b["frame"])


def match_by_score(gt_rows, results, allowed, cost):
    pairs = {}
    for r, result in enumerate(results):
        free = [t for t, gt_row in enumerate(gt_rows) if is_same_frame(gt_row, result) and t not in pairs.values()]
        free = [t for t in free if allowed(gt_rows[t], result)]
        if free:
            pairs[r] = min(free, key=lambda t: cost(gt_rows[t], result))
    return pairs


def match_by_distance(gt_rows, results, threshold):
    pairs = {}
    candidates = [
        (compute_distance(a, b), r, t)
        for r, b in enumerate(results)
        for t, a in enumerate(gt_rows)
        if is_same_frame(a, b)
    ]
    for distance_m, r, t in sorted(candidates):
        if distance_m <= threshold and r not in pairs and t not in pairs.values():
            pairs[r] = t
    return pairs


def match_by_iou(gt_rows, results):
    return match_by_score(
        gt_rows,
        results,
        lambda a, b: compute_iou(a, b) >= 0.1,
        lambda a, b: (-compute_iou(a, b), compute_distance(a, b)),
    )


def compute_average_precision(outcomes, gt_count):
    points = []
    for score in {score for score, _ in outcomes}:
        above = [hit for other, hit in outcomes if other >= score]
        points.append((Fraction(sum(above), gt_count), sum(above) / len(above)))
    return 100 * np.mean([max([p for r, p in points if r >= Fraction(k, 100)], default=0) for k in range(101)])


def score_class(all_gt_rows, all_results, name, protocol, is_selected=lambda row: True):
    gt_rows, results = filter_rows(all_gt_rows, name, protocol), filter_rows(all_results, name, protocol)
    is_counted = [is_selected(gt_row) and gt_row.get("visibility") != 0 for gt_row in gt_rows]
    if not any(is_counted):
        return None
    limits, aps = protocol.classes[name], []
    for threshold in limits.ap_thresholds_m:
        if protocol.match_order == "distance":
            pairs = match_by_distance(gt_rows, results, threshold)
        else:
            pairs = match_by_score(
                gt_rows,
                results,
                lambda a, b, max_distance=threshold: compute_distance(a, b) <= max_distance,
                compute_distance,
            )
        kept = [r for r, result in enumerate(results) if (is_counted[pairs[r]] if r in pairs else is_selected(result))]
        aps.append(compute_average_precision([(results[r]["score"], r in pairs) for r in kept], sum(is_counted)))
    true_positives = [(gt_rows[t], results[r]) for r, t in match_by_iou(gt_rows, results).items() if is_counted[t]]
    angle_errors = [
        np.abs(compute_angles(a, protocol.angles) - compute_angles(b, protocol.angles)) % 180 for a, b in true_positives
    ]
    scores = {
        "ap": np.mean(aps),
        "dr": 100 * len(true_positives) / sum(is_counted),
        "ate_m": np.mean([compute_distance(a, b) for a, b in true_positives]) if true_positives else None,
        "aoe_deg": np.mean([np.minimum(angle_error, 180 - angle_error) for angle_error in angle_errors])
        if true_positives
        else None,
        "ase_m": np.mean([np.abs(get_size(a) - get_size(b)) for a, b in true_positives]) if true_positives else None,
    }
    errors = ("ate_m", "aoe_deg", "ase_m")
    error_score = (
        sum(1 - min(scores[key] / getattr(limits, f"max_{key}"), 1) for key in errors) if true_positives else 0
    )
    return scores | {"ads": (4 * scores["ap"] + 100 * error_score + scores["dr"]) / 8, "truths": sum(is_counted)}
