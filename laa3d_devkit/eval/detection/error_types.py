"""Assign each detection to the object that it most likely refers to, and classify the errors."""

from __future__ import annotations

from dataclasses import dataclass, replace

import msgspec
import numpy as np

from laa3d_devkit.eval.inputs.evaluation_inputs import EvaluationInputs, filter_results
from laa3d_devkit.eval.inputs.filtering import TOLERANCE
from laa3d_devkit.eval.matching.match_table import STATUSES, MatchRows
from laa3d_devkit.eval.matching.matcher import MIN_IOU, Candidates, FrameBlock, map_frame_blocks
from laa3d_devkit.tables.arrow import Arrow, make_dictionary_array
from laa3d_devkit.utils.arrays import order_by
from laa3d_devkit.utils.assignment import UNMATCHED, assign_greedy
from laa3d_devkit.utils.typing import IntArray

ERROR_TYPE_NAMES = ("found", "depth", "lateral position", "wrong class", "duplicate", "background", "miss")
TRUE_POSITIVE, BEYOND_RANGE, LATERAL_OFFSET, WRONG_CLASS, DUPLICATE, BACKGROUND, MISS = range(len(ERROR_TYPE_NAMES))


@dataclass(frozen=True, eq=False)
class ErrorTypes:
    """An index into `ERROR_TYPE_NAMES` for each ground-truth box and each result row; -1 for an excluded row."""

    ground_truth: IntArray
    results: IntArray
    assigned_rows: IntArray
    """The row of the result assigned to each ground-truth box, or -1."""

    def build_column(self, inputs: EvaluationInputs, rows: MatchRows) -> Arrow:
        """Build the match table's `cause` column: the error type of each false negative or positive in `rows`."""
        result_types = rows.gather_result_values(self.results[inputs.results.rows], -1)
        error_masks = [rows.status == STATUSES.index(status) for status in ("missed", "false")]
        return make_dictionary_array(
            np.select(error_masks, [rows.gather_gt_values(self.ground_truth, -1), result_types], -1), ERROR_TYPE_NAMES
        )


def classify_errors(inputs: EvaluationInputs, matched_results: IntArray) -> ErrorTypes:
    """Assign results to the ground truth of `inputs` in four rounds, each among the boxes that are still unassigned.

    1. The true positives, `matched_results`.
    2. Results of the same class that overlap the ground truth but are beyond the range limit.
    3. Results of the same class within `max_ate_m` that do not overlap it.
    4. Results of another class that overlap it.
    """
    assigned_rows = np.append(inputs.results.rows, UNMATCHED)[matched_results]
    row_types = np.full(len(inputs.raw_results), -1)
    row_types[assigned_rows[matched_results >= 0]] = TRUE_POSITIVE
    unlimited_classes = {
        name: msgspec.structs.replace(limits, max_range_m=1e300) for name, limits in inputs.protocol.classes.items()
    }
    unmatched_rows = inputs.rows[row_types[inputs.rows] != TRUE_POSITIVE]
    ground_truth = inputs.ground_truth
    results = filter_results(inputs.raw_results, unmatched_rows, inputs.protocol.replace(classes=unlimited_classes))[0]
    gt_types, result_types = np.where(matched_results >= 0, TRUE_POSITIVE, MISS), np.full(len(results), BACKGROUND)
    max_ate_m = inputs.get_class_limits("max_ate_m")

    def classify_block(block: FrameBlock) -> None:
        overlapping = block.find_overlapping_pairs()
        near = block.find_pairs_within(max_ate_m[ground_truth.classes[block.gt_indices]])
        overlapping = overlapping.take(overlapping.iou >= MIN_IOU - TOLERANCE)
        near = near.take(matched_results[near.gt_indices] < 0)
        is_same_class = ground_truth.classes[overlapping.gt_indices] == results.classes[overlapping.result_indices]
        result_types[overlapping.result_indices[~is_same_class]] = WRONG_CLASS
        result_types[overlapping.result_indices[is_same_class]] = DUPLICATE

        classes, is_unassigned = ground_truth.classes[near.gt_indices], matched_results[overlapping.gt_indices] < 0
        near = near.take((classes == results.classes[near.result_indices]) & (near.distance_m <= max_ate_m[classes]))
        # A near pair that also overlaps is listed twice; its second entry never finds both boxes unassigned.
        gt_indices = np.append(overlapping.gt_indices[is_unassigned], near.gt_indices)
        result_indices = np.append(overlapping.result_indices[is_unassigned], near.result_indices)
        pair_types = np.append(
            np.where(is_same_class[is_unassigned], BEYOND_RANGE, WRONG_CLASS),
            np.full(len(near.gt_indices), LATERAL_OFFSET),
        )
        pairs = Candidates(ground_truth, results, gt_indices, result_indices)
        order = order_by([pair_types, -results.score[result_indices], result_indices, -pairs.iou, pairs.distance_m])
        accepted = order[assign_greedy(gt_indices[order], result_indices[order])]
        gt_types[gt_indices[accepted]] = result_types[result_indices[accepted]] = pair_types[accepted]
        assigned_rows[gt_indices[accepted]] = results.rows[result_indices[accepted]]

    as_one_class = [replace(box_set, classes=np.zeros_like(box_set.classes)) for box_set in (ground_truth, results)]
    map_frame_blocks(as_one_class[0], as_one_class[1], classify_block)
    row_types[results.rows] = result_types
    return ErrorTypes(gt_types, row_types, assigned_rows)
