"""Match results to ground truth of the same frame and class, by center distance (for AP) and by 2D IoU."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import numpy as np

from laa3d_devkit.eval.inputs.evaluation_inputs import EvaluationInputs
from laa3d_devkit.eval.inputs.filtering import TOLERANCE, BoxSet
from laa3d_devkit.eval.matching.prefilter import prefilter_pairs
from laa3d_devkit.eval.protocol import Protocol
from laa3d_devkit.geometry import iou_2d
from laa3d_devkit.geometry.vectors import norm
from laa3d_devkit.utils.arrays import concatenate_ranges, mark_run_starts, order_by
from laa3d_devkit.utils.assignment import UNMATCHED, assign_greedy
from laa3d_devkit.utils.parallel import map_in_threads
from laa3d_devkit.utils.typing import BoolArray, FloatArray, IntArray

MIN_IOU = 0.1

_PAIRS_PER_BLOCK = 65_536
_DENSE_FRAME_THRESHOLD = 10  # ground-truth boxes per result above which prefiltering is faster

R = TypeVar("R")


@dataclass(frozen=True, eq=False)
class Candidates:
    """Candidate pairs of a ground-truth box and a result, as indices into the two box sets."""

    ground_truth: BoxSet
    results: BoxSet
    gt_indices: IntArray
    result_indices: IntArray

    @cached_property
    def distance_m(self) -> FloatArray:
        """The center distance of each pair."""
        return norm(
            self.ground_truth.center.take(self.gt_indices, axis=0)
            - self.results.center.take(self.result_indices, axis=0)
        )

    @cached_property
    def iou(self) -> FloatArray:
        """The 2D IoU of each pair."""
        return iou_2d(
            self.ground_truth.box2d.take(self.gt_indices, axis=0), self.results.box2d.take(self.result_indices, axis=0)
        )

    def take(self, keep_mask: BoolArray) -> Candidates:
        """Select the pairs in `keep_mask`."""
        indices = np.flatnonzero(keep_mask)
        return Candidates(self.ground_truth, self.results, self.gt_indices[indices], self.result_indices[indices])


@dataclass(frozen=True, eq=False)
class FrameBlock:
    """The boxes of a range of frames, for pairing each result with the ground truth of its frame and class.

    Candidates are sorted by result and then by ground truth. They are a superset of the requested pairs.
    """

    ground_truth: BoxSet
    results: BoxSet
    gt_indices: IntArray
    result_indices: IntArray
    starts: IntArray
    stops: IntArray
    """For each of `result_indices`, `starts:stops` is the slice of `gt_indices` with the same frame and class."""

    def find_pairs_within(self, max_distance_m: FloatArray) -> Candidates:
        """Find the pairs whose center distance is at most `max_distance_m`, which has one value per `gt_indices`."""
        if not self._is_dense:
            return self._all_pairs
        gt_m, result_m = self._gather_field("center")
        half_width_m = 1.001 * max_distance_m + TOLERANCE  # wider than any rounding of a distance
        return self._prefilter(np.vstack([gt_m - half_width_m, -gt_m - half_width_m]), np.vstack([result_m, -result_m]))

    def find_overlapping_pairs(self) -> Candidates:
        """Find the pairs whose 2D boxes overlap."""
        if not self._is_dense:
            return self._all_pairs
        gt_px, result_px = self._gather_field("box2d")
        return self._prefilter(np.vstack([gt_px[:2], -gt_px[2:]]), np.vstack([result_px[2:], -result_px[:2]]))

    @cached_property
    def _is_dense(self) -> bool:
        return bool(np.sum(self.stops - self.starts) > _DENSE_FRAME_THRESHOLD * len(self.result_indices))

    @cached_property
    def _all_pairs(self) -> Candidates:
        gt_indices = self.gt_indices[concatenate_ranges(self.starts, self.stops)]
        result_indices = np.repeat(self.result_indices, self.stops - self.starts)
        return Candidates(self.ground_truth, self.results, gt_indices, result_indices)

    def _gather_field(self, field: str) -> list[FloatArray]:
        indexed_sets = (self.ground_truth, self.gt_indices), (self.results, self.result_indices)
        return [
            np.ascontiguousarray(getattr(box_set, field).take(indices, axis=0).T) for box_set, indices in indexed_sets
        ]

    def _prefilter(self, lower_bounds: FloatArray, values: FloatArray) -> Candidates:
        gt_indices, result_indices = prefilter_pairs(lower_bounds, values, self.starts, self.stops)
        return Candidates(
            self.ground_truth, self.results, self.gt_indices[gt_indices], self.result_indices[result_indices]
        )


def map_frame_blocks(
    ground_truth: BoxSet, results: BoxSet, function: Callable[[FrameBlock], R], *, pairs_per_block: int = 0
) -> list[R]:
    """Apply `function` to blocks of frames of `ground_truth` and `results`, in order and with bounded memory.

    `pairs_per_block` is the approximate block size; 0 selects the default.
    """
    class_count = max(ground_truth.classes.max(initial=0), results.classes.max(initial=0)) + 1
    # A group is one (frame, class) pair. Both box sets are sorted by it.
    gt_groups = ground_truth.frames * class_count + ground_truth.classes
    result_groups = results.frames * class_count + results.classes
    starts = np.append(np.flatnonzero(mark_run_starts(result_groups)), len(results))
    result_counts = np.diff(starts)
    gt_starts, gt_stops = (gt_groups.searchsorted(result_groups[starts[:-1]], side) for side in ("left", "right"))
    gt_counts = gt_stops - gt_starts
    # The prefilter discards most pairs of a dense frame, so its blocks can be larger.
    pair_counts = result_counts * (
        gt_counts if pairs_per_block else np.minimum(gt_counts, _DENSE_FRAME_THRESHOLD + gt_counts // 16)
    )
    block_starts = np.flatnonzero(
        mark_run_starts(np.cumsum(pair_counts) // (pairs_per_block or _PAIRS_PER_BLOCK))
    ).tolist()

    def process_block(groups: slice) -> R:
        gt_indices = concatenate_ranges(gt_starts[groups], gt_stops[groups])
        result_indices = np.arange(starts[groups.start], starts[groups.stop])
        stops = np.cumsum(gt_counts[groups])
        bounds = (np.repeat(values, result_counts[groups]) for values in (stops - gt_counts[groups], stops))
        return function(FrameBlock(ground_truth, results, gt_indices, result_indices, *bounds))

    return map_in_threads(
        process_block,
        [slice(*bounds) for bounds in zip(block_starts or [0], [*block_starts[1:], len(result_counts)], strict=True)],
    )


def match_by_distance(block: FrameBlock, protocol: Protocol, matched_results: IntArray) -> None:
    """Match each result of `block` to the nearest unmatched ground truth within each AP threshold of `protocol`.

    Writes result indices into `matched_results` (K, G), for K thresholds and G ground-truth boxes.
    """
    thresholds_m, nearest_first = _get_ap_thresholds_m(protocol), protocol.match_order == "distance"
    max_distance_m = np.nanmax(thresholds_m, axis=0) + TOLERANCE
    pairs = block.find_pairs_within(max_distance_m[block.ground_truth.classes[block.gt_indices]])
    classes = pairs.ground_truth.classes[pairs.gt_indices]
    near = np.flatnonzero(pairs.distance_m <= max_distance_m[classes])
    result_indices, distance_m = pairs.result_indices[near], pairs.distance_m[near]
    if nearest_first:
        keys = [distance_m, result_indices]
    else:  # results are sorted by descending score, so their index is their priority
        keys = [_combine_sort_keys(result_indices, distance_m / max_distance_m.max()), distance_m]
    near = near[order_by(keys)]
    gt_indices, result_indices = pairs.gt_indices[near], pairs.result_indices[near]
    distance_m, classes = pairs.distance_m[near], classes[near]
    for threshold_m, matched in zip(thresholds_m, matched_results, strict=True):
        within_limit = np.flatnonzero(distance_m <= (threshold_m + TOLERANCE)[classes])
        _write_greedy_matches(gt_indices[within_limit], result_indices[within_limit], matched)


def match_by_iou(block: FrameBlock, matched_results: IntArray) -> None:
    """Match each result of `block` to the unmatched ground truth with the highest 2D IoU; distance breaks ties.

    Writes result indices into `matched_results` (G,). These matches are the true positives for DR, ATE, AOE and ASE.
    """
    pairs = block.find_overlapping_pairs()
    overlapping = np.flatnonzero(pairs.iou >= MIN_IOU - TOLERANCE)
    negative_iou = -pairs.iou[overlapping]
    priority = _combine_sort_keys(pairs.result_indices[overlapping], negative_iou)
    overlapping = overlapping[order_by([priority, negative_iou, pairs.distance_m[overlapping]])]
    _write_greedy_matches(pairs.gt_indices[overlapping], pairs.result_indices[overlapping], matched_results)


def _combine_sort_keys(result_indices: IntArray, secondary_key: FloatArray) -> FloatArray:
    """Combine `result_indices` and a `secondary_key` whose range is at most 1, to sort once instead of twice.

    Rounding can tie two values but never swaps them, so the exact value must follow as the next key.
    """
    return result_indices + secondary_key / 2


def _write_greedy_matches(gt_indices: IntArray, result_indices: IntArray, matched_results: IntArray) -> None:
    accepted = assign_greedy(gt_indices, result_indices)
    matched_results[gt_indices[accepted]] = result_indices[accepted]


@dataclass(frozen=True, eq=False)
class Matches:
    """The matched result index of each of the G ground-truth boxes, or -1."""

    by_distance: IntArray
    """(K, G): one row per AP threshold."""
    by_iou: IntArray


def _get_ap_thresholds_m(protocol: Protocol) -> FloatArray:
    """Return the AP thresholds (K, classes), padded with NaN."""
    by_class = [limits.ap_thresholds_m for limits in protocol.classes.values()]
    max_count = max(map(len, by_class))
    return np.array([[*thresholds_m, *[np.nan] * (max_count - len(thresholds_m))] for thresholds_m in by_class]).T


def match_boxes(inputs: EvaluationInputs, *, include_distance: bool = True) -> Matches:
    """Match the boxes of `inputs` by 2D IoU and, if `include_distance` is set, by center distance."""
    gt_count = len(inputs.ground_truth)
    threshold_count = len(_get_ap_thresholds_m(inputs.protocol)) if include_distance else 0
    matches = Matches(np.full((threshold_count, gt_count), UNMATCHED), np.full(gt_count, UNMATCHED))

    def match_block(block: FrameBlock) -> None:
        if include_distance:
            match_by_distance(block, inputs.protocol, matches.by_distance)
        match_by_iou(block, matches.by_iou)

    map_frame_blocks(inputs.ground_truth, inputs.results, match_block)
    return matches


def get_unmatched_mask(matched: IntArray, result_count: int) -> BoolArray:
    """Return a mask of the `result_count` results whose index is not in `matched`."""
    is_unmatched = np.ones(result_count + 1, bool)  # the extra element absorbs the index -1
    is_unmatched[matched] = False
    return is_unmatched[:-1]
