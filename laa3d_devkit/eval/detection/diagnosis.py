"""Diagnose a detector: correct each error type with an oracle, and measure the gain in ADS."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from laa3d_devkit.eval.detection import error_types
from laa3d_devkit.eval.detection.accumulator import DetectionAccumulator
from laa3d_devkit.eval.inputs.evaluation_inputs import EvaluationInputs
from laa3d_devkit.eval.matching.match_table import compute_pair_errors
from laa3d_devkit.eval.metrics.breakdown import DEFAULT_BIN_EDGES, assign_bins
from laa3d_devkit.geometry import Boxes
from laa3d_devkit.geometry.vectors import norm
from laa3d_devkit.tables.arrow import remap_codes
from laa3d_devkit.utils.text_table import TextTable
from laa3d_devkit.utils.typing import FloatArray, IntArray

ORACLE_CORRECTIONS = {
    "misses": "ground-truth boxes without an assigned result are ignored",
    "background": "results that are near no ground-truth box are removed",
    "duplicates": "additional results on a matched ground-truth box are removed",
    "wrong class": "results on an object of another class get its class if they are near it; else both are removed",
    "depth": "each result moves along its viewing ray to the ground-truth range",
    "lateral position": "each result moves to the ground-truth viewing ray and keeps its range",
    "rotation": "each result takes the ground-truth rotation",
    "size": "each result takes the ground-truth size",
}


@dataclass(frozen=True, repr=False)
class Diagnosis:
    """The ADS cost of each error type. Errors overlap, so the costs do not sum to 100 minus ADS."""

    ads: float
    points: dict[str, float]
    """The ADS gain from correcting each error type alone, in descending order."""
    points_by_class: dict[str, dict[str, float]]
    rotation: list[dict[str, Any]]
    """For each class, the true positives' geodesic rotation error, which unlike AOE is not folded."""
    depth: list[dict[str, Any]]
    """For each class and range bin, the true positives' error along the viewing ray."""

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as built-in types."""
        return dict(vars(self))

    def tables(self) -> list[TextTable]:
        """Return printable tables of the ADS gains, the rotation error and the depth error."""
        rows = [
            [error_type, *(class_points[error_type] for class_points in self.points_by_class.values()), points]
            for error_type, points in self.points.items()
        ]
        note = "Each error is corrected alone. Errors overlap, so the points do not add up to what is missing from 100."
        if min(self.points.values()) < -0.005:
            note += " A correction costs points where it makes true positives of boxes whose other errors are large."
        return [
            TextTable(
                ["error", *self.points_by_class, "ADS"],
                rows,
                f"Points that correcting one error adds to ADS {self.ads:.2f}",
                [note],
            ),
            _records_to_table(
                self.rotation, ["class", "found", "mean", "median", "90th percentile"], "Geodesic rotation error (deg)"
            ),
            _records_to_table(
                self.depth,
                ["class", "range (m)", "found", "bias (%)", "median (%)", "90th percentile (%)", "mean (m)"],
                "Depth error against range; a positive bias is too far",
            ),
        ]

    def __repr__(self) -> str:
        return "\n\n".join(map(repr, self.tables()))

    def _repr_html_(self) -> str:
        return "".join(table._repr_html_() for table in self.tables())


def _records_to_table(records: list[dict[str, Any]], header: list[str], title: str) -> TextTable:
    return TextTable(header, [list(record.values()) for record in records], title)


def compute_diagnosis(accumulator: DetectionAccumulator, ads: float, class_ads: FloatArray) -> Diagnosis:
    """Compute the gain of each oracle correction over `ads` and `class_ads` (classes,), the scores of `accumulator`."""
    has_gt = ~np.isnan(class_ads)
    gains = {}
    for error_type, corrected_inputs in _iter_corrected_inputs(accumulator.inputs, accumulator.error_types):
        corrected = DetectionAccumulator(corrected_inputs)
        all_boxes = corrected.group_all()
        metric_values = corrected.evaluate_groups(all_boxes, corrected.compute_precision_curves(all_boxes))
        # Ignoring the misses can leave a class without ground truth, which counts as a perfect score.
        gains[error_type] = np.where(metric_values["truths"][0] == 0, 100, metric_values["ads"][0]) - class_ads
    gains = {error_type: np.nan_to_num(gain) for error_type, gain in gains.items()}
    points = dict(
        sorted(
            ((error_type, float(gain[has_gt].mean())) for error_type, gain in gains.items()), key=lambda item: -item[1]
        )
    )
    by_class = {
        name: {error_type: float(gains[error_type][class_index]) for error_type in points}
        for class_index, name in enumerate(accumulator.row_labels)
        if has_gt[class_index]
    }
    return Diagnosis(ads, points, by_class, *_compute_error_statistics(accumulator))


def _iter_corrected_inputs(
    inputs: EvaluationInputs, box_types: error_types.ErrorTypes
) -> Iterator[tuple[str, EvaluationInputs]]:
    yield "misses", replace(inputs, is_gt_counted=inputs.is_gt_counted & (box_types.ground_truth != error_types.MISS))
    yield "background", inputs.select_results(box_types.results != error_types.BACKGROUND)
    yield "duplicates", inputs.select_results(box_types.results != error_types.DUPLICATE)
    yield "wrong class", _correct_classes(inputs, box_types)

    raw_results, gt_indices = inputs.raw_results, np.flatnonzero(box_types.ground_truth < error_types.WRONG_CLASS)
    rows, gt = box_types.assigned_rows[gt_indices], inputs.ground_truth.get_boxes(gt_indices)
    center = raw_results.boxes.center[rows]
    range_ratio = (gt.range_m / np.maximum(norm(center), 1e-12))[:, None]
    for error_type, field, values in (
        ("depth", "center", center * range_ratio),
        ("lateral position", "center", gt.center / np.maximum(range_ratio, 1e-12)),
        ("rotation", "rotation", np.where(gt.has_rotation[:, None], gt.rotation, raw_results.boxes.rotation[rows])),
        ("size", "size", gt.size),
    ):
        corrected_results = replace(raw_results, boxes=_replace_rows(raw_results.boxes, field, rows, values))
        yield error_type, inputs.with_results(corrected_results)


def _correct_classes(inputs: EvaluationInputs, box_types: error_types.ErrorTypes) -> EvaluationInputs:
    raw_results, misclassified = inputs.raw_results, np.flatnonzero(box_types.ground_truth == error_types.WRONG_CLASS)
    # A wrong class usually implies a wrong range; relabeling such a box would only worsen ATE.
    distance_m = norm(
        raw_results.boxes.center[box_types.assigned_rows[misclassified]] - inputs.ground_truth.center[misclassified]
    )
    is_near = distance_m <= inputs.get_class_limits("max_ate_m")[inputs.ground_truth.classes[misclassified]]
    relabeled_rows, is_gt_counted = box_types.assigned_rows[misclassified[is_near]], inputs.is_gt_counted.copy()
    is_gt_counted[misclassified[~is_near]] = False
    names = list(dict.fromkeys([*inputs.store.categories, *raw_results.category_names]))
    category = remap_codes(raw_results.category, [names.index(name) for name in raw_results.category_names])
    category[relabeled_rows] = inputs.store.get_column("annotation", "category")[
        inputs.ground_truth.rows[misclassified[is_near]]
    ]
    keep_mask = box_types.results != error_types.WRONG_CLASS
    keep_mask[relabeled_rows] = True
    corrected_inputs = inputs.select_results(keep_mask)
    if len(relabeled_rows):
        corrected_inputs = corrected_inputs.with_results(replace(raw_results, category=category, category_names=names))
    return replace(corrected_inputs, is_gt_counted=is_gt_counted)


def _replace_rows(boxes: Boxes, field: str, rows: IntArray, values: FloatArray) -> Boxes:
    column = getattr(boxes, field).copy()
    column[rows] = values
    return Boxes.unchecked(**vars(boxes) | {field: column})


def _compute_error_statistics(accumulator: DetectionAccumulator) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    ground_truth = accumulator.inputs.ground_truth
    gt_indices = np.flatnonzero(accumulator.is_gt_counted & (accumulator.matches.by_iou >= 0))
    errors = compute_pair_errors(accumulator.inputs, gt_indices, accumulator.matches.by_iou[gt_indices])
    range_m = norm(ground_truth.center[gt_indices])
    bin_indices, bin_names = assign_bins(range_m, DEFAULT_BIN_EDGES["range_m"])
    rotation, depth = [], []
    for class_index, name in enumerate(accumulator.row_labels):
        in_class = ground_truth.classes[gt_indices] == class_index
        rotation_errors_deg = errors["rotation_error_deg"][in_class & ~np.isnan(errors["rotation_error_deg"])]
        if len(rotation_errors_deg):
            median, p90 = np.percentile(rotation_errors_deg, (50, 90)).tolist()
            statistics = {"mean_deg": float(rotation_errors_deg.mean()), "median_deg": median, "p90_deg": p90}
            rotation.append({"category": name, "found": len(rotation_errors_deg), **statistics})
        for bin_index, bin_name in enumerate(bin_names):
            if (in_bin := in_class & (bin_indices == bin_index)).any():
                depth_m = errors["depth_error_m"][in_bin]
                percent = 100 * depth_m / np.maximum(range_m[in_bin], 1e-12)
                median, p90 = np.percentile(np.abs(percent), (50, 90)).tolist()
                statistics = {"bias_percent": float(np.median(percent)), "median_percent": median, "p90_percent": p90}
                depth.append(
                    {
                        "category": name,
                        "range_m": bin_name,
                        "found": len(percent),
                        **statistics,
                        "mean_m": float(np.abs(depth_m).mean()),
                    }
                )
    return rotation, depth
