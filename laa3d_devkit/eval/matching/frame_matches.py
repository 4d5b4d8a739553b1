"""The match status of each box in a few frames, for drawing. Requires neither a split nor ground truth."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from laa3d_devkit.eval.inputs.evaluation_inputs import build_unchecked_inputs
from laa3d_devkit.eval.matching.match_table import STATUSES, MatchRows, compute_pair_errors
from laa3d_devkit.eval.matching.matcher import match_boxes
from laa3d_devkit.eval.protocol import Protocol
from laa3d_devkit.tables.query.selection import Selection
from laa3d_devkit.tables.results import Results
from laa3d_devkit.utils.assignment import UNMATCHED
from laa3d_devkit.utils.typing import FloatArray, IntArray

TRUE_POSITIVE, FALSE_NEGATIVE, FALSE_POSITIVE, IGNORED = (
    STATUSES.index(name) for name in ("found", "missed", "false", "ignored")
)


@dataclass(frozen=True, eq=False)
class FrameMatches:
    """The matches of one frame's selected ground truth and of its results above the score threshold, in input order."""

    gt_status: IntArray
    """Indices into `STATUSES`. Boxes that the protocol's filter drops are ignored."""
    result_status: IntArray
    matched_results: IntArray
    """The matched result index of each ground-truth box, or -1."""
    depth_error_m: FloatArray
    """For each matched ground-truth box, the error along its viewing ray; positive if the result is too far."""


class MatchLookup:
    """The 2D IoU matches of the detection match table, for a set of ascending frame rows."""

    def __init__(
        self,
        selection: Selection,
        raw_results: Results,
        frames: IntArray,
        protocol: Protocol,
        min_score: float = -np.inf,
    ) -> None:
        store, frame_mask = selection.store, np.zeros(selection.store.row_counts["frame"], bool)
        frame_mask[frames] = True
        annotations = store.get_child_indices("annotation", "frame", frames)
        rows = np.flatnonzero(frame_mask[raw_results.frame_indices])
        if raw_results.boxes.score is not None:
            rows = rows[raw_results.boxes.score[rows] >= min_score]
        is_labeled = store.get_column("frame", "labelled")[raw_results.frame_indices[rows]]
        inputs = build_unchecked_inputs(selection, protocol, annotations, raw_results, rows[is_labeled])
        table = MatchRows(inputs, match_boxes(inputs, include_distance=False).by_iou, inputs.is_gt_counted)
        gt_indices = table.gather_gt_values(annotations.searchsorted(inputs.ground_truth.rows), UNMATCHED)
        result_indices = table.gather_result_values(rows.searchsorted(inputs.results.rows), UNMATCHED)

        gt_status, result_status = np.full(len(annotations), IGNORED), np.full(len(rows), IGNORED)
        gt_status[gt_indices[gt_indices >= 0]], result_status[result_indices[result_indices >= 0]] = (
            table.status[gt_indices >= 0],
            table.status[result_indices >= 0],
        )
        is_true_positive = table.status == TRUE_POSITIVE
        order = np.argsort(raw_results.frame_indices[rows], kind="stable")
        matched_results, depth_error_m = np.full(len(annotations), UNMATCHED), np.full(len(annotations), np.nan)
        matched_results[gt_indices[is_true_positive]] = np.argsort(order)[result_indices[is_true_positive]]
        depth_error_m[gt_indices[is_true_positive]] = compute_pair_errors(
            inputs, table.gt_indices[is_true_positive], table.result_indices[is_true_positive]
        )["depth_error_m"]

        is_selected = selection.annotation_mask[annotations]
        self._frames = (
            store.get_column("annotation", "frame")[annotations[is_selected]],
            raw_results.frame_indices[rows[order]],
        )
        self._all = FrameMatches(
            gt_status[is_selected], result_status[order], matched_results[is_selected], depth_error_m[is_selected]
        )

    def get_frame_matches(self, frame: int) -> FrameMatches:
        """Return the matches of the frame row `frame`."""
        gt_slice, result_slice = (slice(*frames.searchsorted((frame, frame + 1))) for frames in self._frames)
        matches = self._all
        matched_results = np.maximum(matches.matched_results[gt_slice] - result_slice.start, UNMATCHED)
        return FrameMatches(
            matches.gt_status[gt_slice],
            matches.result_status[result_slice],
            matched_results,
            matches.depth_error_m[gt_slice],
        )
