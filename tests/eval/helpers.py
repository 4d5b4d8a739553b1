"""Scenes and task lists shared by the evaluation tests."""

import numpy as np

from laa3d_devkit.eval import (
    evaluate_detection,
    evaluate_pose,
    evaluate_tracking,
)
from tests.scenes import make_random_tracks

BOX_EVALUATORS = [evaluate_detection, evaluate_tracking, evaluate_pose]


def make_tracking_scene(seed=0, sequences=4):
    gt_rows, results = make_random_tracks(seed, sequences)
    rng = np.random.default_rng(seed)
    lens = lambda row: dict.fromkeys(("fx", "fy"), 900 + 30 * row["frame"])  # noqa: E731
    gt_rows = [row | lens(row) | {"weather": ["rain", "fog"][int(row["sequence"]) % 2]} for row in gt_rows]
    return gt_rows, [row | {"score": round(rng.random(), 1)} for row in results]
