"""Errors of matched pairs, and the match table columns that all tasks share."""

from __future__ import annotations

from typing import Any

import numpy as np

from laa3d_devkit.eval.inputs.evaluation_inputs import EvaluationInputs
from laa3d_devkit.eval.matching.matcher import get_unmatched_mask
from laa3d_devkit.geometry import iou_2d, rotations
from laa3d_devkit.geometry.vectors import norm
from laa3d_devkit.tables.arrow import make_dictionary_array, take_rows
from laa3d_devkit.tables.storage import tokens
from laa3d_devkit.utils.typing import AnyArray, BoolArray, FloatArray, IntArray

STATUSES = ("found", "missed", "false", "ignored")


def compute_ads_error(
    inputs: EvaluationInputs, field: str, gt_indices: IntArray, result_indices: IntArray
) -> FloatArray:
    """Compute ATE (m), AOE (degrees) or ASE (m) of pairs, for `field` = "center", "rotation" or "size".

    `gt_indices` and `result_indices` (P,) index the box sets of `inputs`.
    """
    gt, result = (
        getattr(box_set.source, field).take(box_set.rows[indices], axis=0)
        for box_set, indices in ((inputs.ground_truth, gt_indices), (inputs.results, result_indices))
    )
    if field == "center":
        return norm(gt - result)
    if field == "size":
        return _average_components(np.abs(gt - result))
    frames = inputs.ground_truth.frames[gt_indices]
    difference_deg = _compute_euler_angles_deg(inputs, frames, gt) - _compute_euler_angles_deg(inputs, frames, result)
    return _average_components(np.abs(difference_deg - 180 * np.rint(difference_deg / 180)))


def _compute_euler_angles_deg(inputs: EvaluationInputs, frames: IntArray, rotation: FloatArray) -> FloatArray:
    if inputs.protocol.angles == "pilot":
        return rotations.quaternion_to_yaw_pitch_roll_deg(rotation)
    from laa3d_devkit.formats.laa3d.nose_axis import to_source_rotation

    return np.degrees(rotations.quaternion_to_xyz_rad(to_source_rotation(inputs.store, frames, rotation)))


def _average_components(values: FloatArray) -> FloatArray:
    return (values[:, 0] + values[:, 1] + values[:, 2]) / 3


def compute_pair_errors(
    inputs: EvaluationInputs, gt_indices: IntArray, result_indices: IntArray
) -> dict[str, FloatArray]:
    """Compute the match table's error columns for the pairs `gt_indices`, `result_indices` (P,) of `inputs`.

    The depth error is along the ground truth's viewing ray, and positive if the result is too far.
    """
    gt, result = inputs.ground_truth.get_boxes(gt_indices), inputs.results.get_boxes(result_indices)
    offset_m, ray = result.center - gt.center, gt.center / np.maximum(gt.range_m, 1e-12)[:, None]
    depth_m = np.einsum("ij,ij->i", offset_m, ray)
    return {
        "iou": iou_2d(inputs.ground_truth.box2d[gt_indices], inputs.results.box2d[result_indices]),
        "distance_m": norm(offset_m),
        "depth_error_m": depth_m,
        "lateral_error_m": norm(offset_m - depth_m[:, None] * ray),
        "rotation_error_deg": rotations.angle_between_deg(gt.rotation, result.rotation),
    }


class MatchRows:
    """The rows of a match table, per frame: each ground-truth box with its result, then each unmatched result."""

    def __init__(
        self,
        inputs: EvaluationInputs,
        matched: IntArray,
        is_gt_counted: BoolArray,
        is_result_counted: BoolArray | None = None,
    ) -> None:
        """Build the rows. `is_result_counted` marks the results that are false positives if unmatched."""
        self._inputs = inputs
        unmatched_indices = np.flatnonzero(get_unmatched_mask(matched, len(inputs.results)))
        frames = np.concatenate([inputs.ground_truth.frames, inputs.results.frames[unmatched_indices]])
        order = np.argsort(frames, kind="stable")
        self.frames = frames[order]
        self.gt_indices = np.append(np.arange(len(matched)), np.full(len(unmatched_indices), -1))[order]
        self.result_indices = np.append(matched, unmatched_indices)[order]
        is_result_counted = inputs.is_result_counted if is_result_counted is None else is_result_counted
        is_false_positive = (
            np.zeros(len(unmatched_indices), bool)
            if is_result_counted is None
            else is_result_counted[unmatched_indices]
        )
        self.status = np.append(np.where(is_gt_counted, matched < 0, 3), np.where(is_false_positive, 2, 3))[order]

    def gather_gt_values(self, values: AnyArray, fill_value: Any = np.nan) -> AnyArray:
        """Gather per-ground-truth `values` onto the rows, with `fill_value` for rows without ground truth."""
        return np.append(values, fill_value)[self.gt_indices]

    def gather_result_values(self, values: AnyArray, fill_value: Any = np.nan) -> AnyArray:
        """Gather per-result `values` onto the rows, with `fill_value` for rows without a result."""
        return np.append(values, fill_value)[self.result_indices]

    def build_columns(self) -> dict[str, Any]:
        """Build the identifier, status and error columns."""
        inputs, store, has_gt = self._inputs, self._inputs.store, self.gt_indices >= 0
        ground_truth, results = inputs.ground_truth, inputs.results
        paired = np.flatnonzero(has_gt & (self.result_indices >= 0))
        errors = {}
        for name, values in compute_pair_errors(inputs, self.gt_indices[paired], self.result_indices[paired]).items():
            errors[name] = np.full(len(self.frames), np.nan)
            errors[name][paired] = values

        def gather_gt_or_result(gt_values: AnyArray, result_values: AnyArray) -> AnyArray:
            return np.where(has_gt, self.gather_gt_values(gt_values, 0), self.gather_result_values(result_values, 0))

        return {
            "frame": tokens.get_token_column(store, "frame", self.frames),
            "category": make_dictionary_array(
                gather_gt_or_result(ground_truth.classes, results.classes), list(inputs.protocol.classes)
            ),
            "status": make_dictionary_array(self.status, STATUSES),
            "annotation": take_rows(tokens.get_token_column(store, "annotation", ground_truth.rows), self.gt_indices),
            "result": self.gather_result_values(results.rows, -1),
            "score": self.gather_result_values(results.score),
            "range_m": gather_gt_or_result(norm(ground_truth.center), norm(results.center)),
            "size_px": gather_gt_or_result(
                *(np.max(box_set.box2d[:, 2:] - box_set.box2d[:, :2], axis=1) for box_set in (ground_truth, results))
            ),
            **errors,
        }
