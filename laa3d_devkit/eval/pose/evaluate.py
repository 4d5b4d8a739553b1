"""Evaluate 6-DoF poses with ADD and ADD-S, on the 2D IoU matches."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from laa3d_devkit.dataset import BaseDataset
from laa3d_devkit.errors import LAA3DError, MissingFieldError
from laa3d_devkit.eval.inputs.evaluation_inputs import EvaluationInputs, load_evaluation_inputs
from laa3d_devkit.eval.matching.match_table import MatchRows
from laa3d_devkit.eval.matching.matcher import match_boxes
from laa3d_devkit.eval.metrics.accumulator import ClassAccumulator, Groups, MetricArrays, divide_or_nan
from laa3d_devkit.eval.metrics.base import Metrics
from laa3d_devkit.eval.metrics.values import GT_COUNT_COLUMN, MetricColumn
from laa3d_devkit.eval.pose.model_points import Points, compute_corner_errors, load_model_points
from laa3d_devkit.eval.protocol import Protocol
from laa3d_devkit.geometry.vectors import norm
from laa3d_devkit.tables.storage import tokens
from laa3d_devkit.utils.arrays import find_first_true
from laa3d_devkit.utils.parallel import make_block_slices, map_in_threads
from laa3d_devkit.utils.text import format_count
from laa3d_devkit.utils.typing import IntArray, PathLike

_METRIC_THRESHOLDS = {"add": (0, 0.5), "add_s": (1, 0.5), "add_10": (0, 0.1), "add_s_10": (1, 0.1)}


def evaluate_pose(
    ds: BaseDataset,
    results: Any,
    *,
    points: Points = "corners",
    protocol: Protocol | PathLike = "laa3d",
    format: str = "table",
    split: str | None = None,
) -> PoseMetrics:
    """Evaluate the 6-DoF poses of detections with ADD and ADD-S.

    Args:
        ds: The dataset, or a selection of it, with the ground truth.
        results: The predictions, as for `evaluate_detection`.
        points: The ground-truth box's `corners`, the aircraft type's `keypoints` or `mesh`, or a dict from each
            aircraft type to points (P, 3) in body coordinates.
        protocol: `laa3d`, `authors`, the path of a TOML file, or a `Protocol`.
        format: The format of a results file.
        split: The split to evaluate.
    """
    if not isinstance(points, Mapping) and not (isinstance(points, str) and points in ("corners", "keypoints", "mesh")):
        raise LAA3DError(
            f"points must be corners, keypoints, mesh, or a dict of points by aircraft type, not {points!r}."
        )
    return PoseMetrics(load_evaluation_inputs(ds, results, format, protocol, split), points)


class PoseAccumulator(ClassAccumulator):
    """ADD, ADD-S and the diameter of each ground-truth box."""

    def __init__(self, inputs: EvaluationInputs, points: Points) -> None:
        super().__init__(inputs)
        self.is_gt_counted = self.is_gt_counted & ~np.isnan(
            inputs.ground_truth.source.rotation[inputs.ground_truth.rows, 0]
        )
        if not self.is_gt_counted.any():
            raise MissingFieldError("Scoring poses needs ground-truth rotations, and these have none.")
        self.matched = match_boxes(inputs, include_distance=False).by_iou
        self.errors_m, self.diameter_m = np.full((2, len(self.matched)), np.nan), np.full(len(self.matched), np.nan)
        matched_gt = np.flatnonzero(self.is_gt_counted & (self.matched >= 0))
        if isinstance(points, str) and points == "corners":
            map_in_threads(
                lambda block: self._measure_on_corners(matched_gt[block]), make_block_slices(len(matched_gt), 4096)
            )
        else:
            self._measure_on_models(matched_gt, points)

    def _measure_on_corners(self, gt_indices: IntArray) -> None:
        gt = self.inputs.ground_truth.get_boxes(gt_indices)
        self.errors_m[:, gt_indices] = compute_corner_errors(
            gt, self.inputs.results.get_boxes(self.matched[gt_indices])
        )
        self.diameter_m[gt_indices] = norm(gt.size)

    def _measure_on_models(self, matched_gt: IntArray, points: Points) -> None:
        types = self.store.get_column("annotation", "aircraft_type")[self.annotations]
        if (index := find_first_true(self.is_gt_counted & (types < 0))) is not None:
            token = tokens.get_tokens(self.store, "annotation", self.annotations[index : index + 1])[0]
            raise MissingFieldError(f"{token} has no aircraft type, so only its corners can be scored.")
        for row in np.unique(types[self.is_gt_counted]).tolist():
            model, gt_indices = load_model_points(self.store, row, points), matched_gt[types[matched_gt] == row]
            gt = self.inputs.ground_truth.get_boxes(gt_indices)
            scale = np.nan_to_num(norm(gt.size) / norm(self.store.get_column("aircraft_type", "size")[row]), nan=1)
            self.errors_m[:, gt_indices] = model.compute_errors(
                gt, self.inputs.results.get_boxes(self.matched[gt_indices]), scale
            )
            self.diameter_m[gt_indices] = model.diameter_m * scale

    def count_matches(self, groups: Groups) -> MetricArrays:
        is_correct = {
            name: self.errors_m[error_index] < fraction * self.diameter_m
            for name, (error_index, fraction) in _METRIC_THRESHOLDS.items()
        }
        return self.sum_by_group(
            groups.count, groups.ground_truth, self.inputs.ground_truth.classes, truths=None, **is_correct
        )

    def compute_metrics(self, counts: MetricArrays) -> MetricArrays:
        return {
            "truths": counts["truths"],
            **{name: 100 * divide_or_nan(counts[name], counts["truths"]) for name in _METRIC_THRESHOLDS},
        }

    def build_match_columns(self) -> dict[str, Any]:
        rows = MatchRows(self.inputs, self.matched, self.is_gt_counted)
        pose_columns = {"add_m": self.errors_m[0], "add_s_m": self.errors_m[1], "diameter_m": self.diameter_m}
        return rows.build_columns() | {name: rows.gather_gt_values(values) for name, values in pose_columns.items()}


@dataclass(frozen=True)
class ClassPose:
    """The percentages of one class's ground truth with an error under 50%, and under 10%, of the diameter."""

    add: float
    add_s: float
    add_10: float
    add_s_10: float
    truths: int


class PoseMetrics(Metrics[PoseAccumulator]):
    """Pose metrics. Unmatched ground truth counts as incorrect. A class without ground truth is None."""

    TASK = "Pose"
    COLUMNS: ClassVar = {
        "truths": GT_COUNT_COLUMN,
        "add": MetricColumn("ADD"),
        "add_s": MetricColumn("ADD-S"),
        "add_10": MetricColumn("ADD (10%)"),
        "add_s_10": MetricColumn("ADD-S (10%)"),
    }
    HEADLINE = COMPARED = ("add", "add_s")

    def __init__(self, inputs: EvaluationInputs, points: Points) -> None:
        accumulator = PoseAccumulator(inputs, points)
        self.points = points if isinstance(points, str) else "given points"
        notes = [f"The percentage of ground-truth boxes under 50% of the diameter, on the {self.points}."]
        if no_rotation_count := int(np.count_nonzero(inputs.is_gt_counted & ~accumulator.is_gt_counted)):
            excluded_boxes = format_count(no_rotation_count, "ground-truth box", "ground-truth boxes")
            notes.append(f"{excluded_boxes} without a rotation left out.")
        super().__init__(accumulator, inputs.scope.with_notes(*notes))
        rows = {name: self._get_row(index) for index, name in enumerate(accumulator.row_labels)}
        self.classes = {name: ClassPose(**row) if row["truths"] else None for name, row in rows.items()}
        self.add: float = self._overall["add"]
        self.add_s: float = self._overall["add_s"]

    def _get_summary(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in (*self.HEADLINE, "classes", "points")}
