"""Compute ADS: AP from the center-distance matches, and DR, ATE, AOE and ASE from the 2D IoU matches."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import numpy as np

from laa3d_devkit.eval.detection.average_precision import (
    CELL_STRIDE,
    RECALL_PERCENT,
    build_ap_resampler,
    compute_interpolated_precision,
    rank_descending,
)
from laa3d_devkit.eval.detection.error_types import ErrorTypes, classify_errors
from laa3d_devkit.eval.inputs.evaluation_inputs import EvaluationInputs
from laa3d_devkit.eval.matching.match_table import MatchRows, compute_ads_error
from laa3d_devkit.eval.matching.matcher import Matches, get_unmatched_mask, match_boxes
from laa3d_devkit.eval.metrics.accumulator import ClassAccumulator, Groups, MetricArrays, divide_or_nan
from laa3d_devkit.utils.parallel import make_block_slices, map_in_threads
from laa3d_devkit.utils.typing import AnyArray, FloatArray, IntArray

ERROR_NAMES = ("ate_m", "aoe_deg", "ase_m")
_ERROR_FIELDS = ("center", "rotation", "size")


def compute_ads(ap: Any, dr: Any, errors: Any, limits: Any) -> FloatArray:
    """Compute the ADS of each class, from 0 to 100.

    Args:
        ap: Average precision, in percent.
        dr: Detection recall, in percent.
        errors: ATE, AOE and ASE. NaN counts as the limit.
        limits: The value of each error at which its term is 0.
    """
    error_score = sum(1 - np.fmin(np.divide(error, limit), 1) for error, limit in zip(errors, limits, strict=True))
    return np.asarray((4 * ap + 100 * error_score + dr) / 8)


class DetectionAccumulator(ClassAccumulator):
    """The center-distance and 2D IoU matches, and the errors of the true positives."""

    def __init__(self, inputs: EvaluationInputs) -> None:
        super().__init__(inputs)
        self.matches: Matches = match_boxes(inputs)
        self.errors: FloatArray = self._compute_errors()
        self._unmatched_masks = [
            get_unmatched_mask(matched, len(inputs.results)) for matched in self.matches.by_distance
        ]
        self._score_ranks = rank_descending(inputs.results.score).astype(np.int32)
        self._threshold_counts = [len(limits.ap_thresholds_m) for limits in inputs.protocol.classes.values()]

    def _compute_errors(self) -> FloatArray:
        """Return ATE, AOE and ASE (3, G) of each ground-truth box, or NaN if it is unmatched."""
        inputs, matched = self.inputs, self.matches.by_iou
        errors = np.full((len(ERROR_NAMES), len(matched)), np.nan)
        matched_gt_indices = np.flatnonzero(matched >= 0)

        def measure_block(block: slice) -> None:
            if len(gt_indices := matched_gt_indices[block]):
                for error, field in zip(errors, _ERROR_FIELDS, strict=True):
                    error[gt_indices] = compute_ads_error(inputs, field, gt_indices, matched[gt_indices])

        map_in_threads(measure_block, make_block_slices(len(matched_gt_indices)))
        return errors

    def count_matches(self, groups: Groups) -> MetricArrays:
        ground_truth = self.inputs.ground_truth
        values: dict[str, AnyArray | None] = {
            "truths": None,  # None counts the boxes
            "tp": self.matches.by_iou >= 0,
            "gt_with_rotation": ~np.isnan(ground_truth.source.rotation[ground_truth.rows, 0]),
            "tp_with_rotation": ~np.isnan(self.errors[1]),
            **dict(zip(ERROR_NAMES, np.fmax(self.errors, 0), strict=True)),  # NaN adds 0
        }
        return self.sum_by_group(groups.count, groups.ground_truth, ground_truth.classes, **values)

    def compute_metrics(self, counts: MetricArrays) -> MetricArrays:
        denominators = (counts["tp"], counts["tp_with_rotation"], counts["tp"])
        errors = {
            name: divide_or_nan(counts[name], count) for name, count in zip(ERROR_NAMES, denominators, strict=True)
        }
        dr, ap = 100 * divide_or_nan(counts["tp"], counts["truths"]), counts["ap"]
        score = compute_ads(
            ap, dr, errors.values(), [self.inputs.get_class_limits(f"max_{name}") for name in ERROR_NAMES]
        )
        return {
            "truths": counts["truths"],
            **errors,
            "dr": dr,
            "ap": ap,
            "ads": np.where(counts["gt_with_rotation"] > 0, score, np.nan),
        }

    def evaluate_groups(self, groups: Groups, curves: FloatArray | None = None) -> MetricArrays:
        """Compute the metrics of `groups`, reusing `curves` from `compute_precision_curves` if given."""
        if curves is None:
            curves = self.compute_precision_curves(groups, mean=True)
        ap_by_threshold = curves.mean(axis=-1)
        ap = divide_or_nan(np.nansum(ap_by_threshold, axis=0), np.count_nonzero(~np.isnan(ap_by_threshold), axis=0))
        return self.compute_metrics(self.count_matches(groups) | {"ap": ap})

    def compute_precision_curves(self, groups: Groups, *, mean: bool = False) -> FloatArray:
        """Compute the precision (thresholds, `groups`, classes, 101) at each percent of recall, or (..., 1) its `mean`.

        Values are NaN without ground truth, at a threshold that the class does not define, and if results cannot
        belong to a group.
        """
        shape = (len(self._unmatched_masks), groups.count, len(self.row_labels), 1 if mean else len(RECALL_PERCENT))
        if groups.results is None:
            return np.full(shape, np.nan)
        ground_truth, results, class_count = self.inputs.ground_truth, self.inputs.results, len(self.row_labels)
        is_gt_counted, is_result_counted, ranks = groups.ground_truth >= 0, groups.results >= 0, self._score_ranks
        # A cell is one (group, class) pair, which has its own precision-recall curve.
        gt_cells = groups.ground_truth * class_count + ground_truth.classes
        result_keys = (groups.results * class_count + results.classes) * CELL_STRIDE + ranks
        gt_counts = np.bincount(gt_cells[is_gt_counted], minlength=groups.count * class_count)

        def iter_tp_keys(matched: IntArray) -> Iterator[IntArray]:
            # In blocks, since the page faults of a large new array cost more than filling it.
            for block in make_block_slices(len(ground_truth)):
                gt_indices = block.start + np.flatnonzero(is_gt_counted[block] & (matched[block] >= 0))
                yield gt_cells[gt_indices] * CELL_STRIDE + ranks[matched[gt_indices]]

        def compute_at_threshold(threshold_index: int) -> FloatArray:
            tp_keys = np.concatenate(list(iter_tp_keys(self.matches.by_distance[threshold_index])))
            parts = compute_interpolated_precision(
                tp_keys, result_keys.compress(is_result_counted & self._unmatched_masks[threshold_index]), gt_counts
            )
            return np.concatenate([part.mean(axis=1, keepdims=True) if mean else part for part in parts])

        curves = np.array(map_in_threads(compute_at_threshold, range(len(self._unmatched_masks)))).reshape(shape)
        has_threshold = np.arange(len(curves))[:, None, None] < self._threshold_counts
        is_defined = has_threshold & (gt_counts > 0).reshape(groups.count, class_count)
        return np.where(is_defined[..., None], curves, np.nan)

    def _iter_true_and_false_positives(
        self, class_index: int, gt_indices: IntArray, result_indices: IntArray
    ) -> Iterator[tuple[IntArray, IntArray]]:
        """Yield, per threshold of a class, the results matched to `gt_indices` and the unmatched `result_indices`."""
        for matched, is_unmatched in zip(
            self.matches.by_distance[: self._threshold_counts[class_index]], self._unmatched_masks, strict=False
        ):
            matched_results = matched[gt_indices]
            yield matched_results[matched_results >= 0], result_indices[is_unmatched[result_indices]]

    def build_resampler(self, sequences: Groups) -> Callable[[FloatArray], MetricArrays]:
        pool, results, all_boxes = self.build_count_pooler(sequences), self.inputs.results, self.group_all()
        ap_resamplers: list[list[Callable[[AnyArray, FloatArray], FloatArray]]] = [[] for _ in self.row_labels]
        if all_boxes.results is not None and sequences.sequences is not None:
            result_sequences = sequences.sequences[self.store.get_column("frame", "sequence")[results.frames]]
            for class_index, class_resamplers in enumerate(ap_resamplers):
                gt_indices = np.flatnonzero(
                    (all_boxes.ground_truth == 0) & (self.inputs.ground_truth.classes == class_index)
                )
                candidates = np.flatnonzero((all_boxes.results == 0) & (results.classes == class_index))
                for tp_indices, fp_indices in self._iter_true_and_false_positives(class_index, gt_indices, candidates):
                    pairs = [
                        (results.score[indices], result_sequences[indices]) for indices in (tp_indices, fp_indices)
                    ]
                    class_resamplers.append(build_ap_resampler(pairs[0], pairs[1], sequences.count))

        def resample(weights: FloatArray) -> MetricArrays:
            pooled, by_sequence = pool(weights), np.ascontiguousarray(weights.T, np.float32)
            ap = np.full_like(pooled["truths"], np.nan)
            for class_index, class_resamplers in enumerate(ap_resamplers):
                if class_resamplers:
                    ap[:, class_index] = np.mean(
                        [compute_ap(by_sequence, pooled["truths"][:, class_index]) for compute_ap in class_resamplers],
                        axis=0,
                    )
            return self.compute_metrics(pooled | {"ap": ap})

        return resample

    @cached_property
    def error_types(self) -> ErrorTypes:
        """The error type of each box."""
        return classify_errors(self.inputs, self.matches.by_iou)

    def build_match_columns(self) -> dict[str, Any]:
        rows = MatchRows(self.inputs, self.matches.by_iou, self.is_gt_counted)
        return rows.build_columns() | {
            "aoe_deg": rows.gather_gt_values(self.errors[1]),
            "ase_m": rows.gather_gt_values(self.errors[2]),
            "thresholds_hit": rows.gather_gt_values(np.count_nonzero(self.matches.by_distance >= 0, axis=0), -1),
            "cause": self.error_types.build_column(self.inputs, rows),
        }
