"""Load, check and filter ground truth and results: the first step of detection, tracking and pose evaluation."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from laa3d_devkit.dataset import BaseDataset
from laa3d_devkit.errors import NoGroundTruthError
from laa3d_devkit.eval.inputs.filtering import UNKNOWN_CLASS, BoxSet, filter_boxes
from laa3d_devkit.eval.inputs.result_checks import (
    check_camera_frame,
    check_repeated_frames,
    check_results,
    select_scored_rows,
    select_tracked_rows,
)
from laa3d_devkit.eval.inputs.scope import DroppedCounts, Scope, format_dropped_counts, get_scored_frame_mask
from laa3d_devkit.eval.inputs.units import check_box_units, measure_scales
from laa3d_devkit.eval.protocol import Protocol, load_protocol
from laa3d_devkit.formats.laa3d.nose_axis import get_nose_axes
from laa3d_devkit.tables.arrow import remap_codes
from laa3d_devkit.tables.query.selection import Selection
from laa3d_devkit.tables.results import Results
from laa3d_devkit.tables.storage.store import Store
from laa3d_devkit.utils.text import format_count, format_list
from laa3d_devkit.utils.typing import BoolArray, FloatArray, IntArray, PathLike


@dataclass(frozen=True, eq=False)
class EvaluationInputs:
    """Filtered ground truth and results, with masks of the boxes that count under the selection."""

    selection: Selection
    scope: Scope
    protocol: Protocol
    raw_results: Results
    rows: IntArray
    """The rows of `raw_results` that are for scored frames, before the filter."""
    ground_truth: BoxSet
    results: BoxSet
    is_gt_counted: BoolArray
    """False for ignored ground truth, which is matched normally and then excluded together with its result."""
    is_result_counted: BoolArray | None
    """Whether a result counts if it stays unmatched; None if results cannot meet the selection's conditions."""

    @property
    def store(self) -> Store:
        """The dataset's tables."""
        return self.selection.store

    def get_class_limits(self, name: str) -> FloatArray:
        """Return the field `name` of `ClassLimits` for each class."""
        return np.array([getattr(limits, name) for limits in self.protocol.classes.values()], float)

    def select_results(self, keep_mask: BoolArray) -> EvaluationInputs:
        """Return a copy with only the rows of `raw_results` in `keep_mask`."""
        indices = np.flatnonzero(keep_mask[self.results.rows])
        is_result_counted = None if self.is_result_counted is None else self.is_result_counted[indices]
        return replace(
            self,
            rows=self.rows[keep_mask[self.rows]],
            results=self.results.take(indices),
            is_result_counted=is_result_counted,
        )

    def with_results(self, raw_results: Results) -> EvaluationInputs:
        """Return a copy with `raw_results` replaced by a modified version with the same rows."""
        results = filter_results(raw_results, self.rows, self.protocol)[0]
        return replace(
            self,
            raw_results=raw_results,
            results=results,
            is_result_counted=_match_selection_conditions(self.selection, raw_results, results),
        )


def load_evaluation_inputs(
    ds: BaseDataset,
    results: Any,
    format: str,
    protocol: Protocol | PathLike,
    split: str | None,
    *,
    tracks_only: bool = False,
) -> EvaluationInputs:
    """Read and check `results`, then filter them and the ground truth of `ds`.

    See `evaluate_detection` for `format`, `protocol` and `split`. `tracks_only` omits boxes with the track id -1.
    """
    ds = ds if split is None else ds.select(split=split)
    selection, store, loaded_protocol = ds.selection, ds.selection.store, load_protocol(protocol)
    frame_mask, notes = get_scored_frame_mask(selection)
    nose_axes = tuple(get_nose_axes(selection))

    annotations = np.flatnonzero(frame_mask[store.get_column("annotation", "frame")])
    ground_truth, is_gt_counted, dropped_gt = _filter_ground_truth(selection, annotations, loaded_protocol)
    _require_ground_truth(store, loaded_protocol, ground_truth, is_gt_counted, dropped_gt)

    raw_results = ds.read_results(results, format)
    check_results(raw_results, loaded_protocol)
    rows, result_notes = select_scored_rows(raw_results.name, raw_results.frame_indices, selection, frame_mask)
    if tracks_only:
        rows, result_notes = select_tracked_rows(raw_results, rows, result_notes)
    filtered_results, dropped_results = filter_results(raw_results, rows, loaded_protocol)
    check_camera_frame(raw_results, rows, dropped_results, dropped_gt)
    result_notes += check_box_units(raw_results, rows, measure_scales(store, annotations))
    check_repeated_frames(raw_results, filtered_results.rows, is_sorted=True)
    if ignored_count := int(np.count_nonzero(~is_gt_counted)):
        ignored_boxes = format_count(ignored_count, "ground-truth box", "ground-truth boxes")
        result_notes.append(f"{ignored_boxes} ignored: not selected, or with a visibility of 0.")
    scope = replace(
        Scope.from_selection(
            selection,
            frame_mask,
            raw_results.name,
            raw_results.frame_indices[rows],
            [*notes, *result_notes, *raw_results.notes],
        ),
        protocol=loaded_protocol,
        nose_axes=nose_axes,
        dropped_truths=dropped_gt,
        dropped_results=dropped_results,
    )
    return EvaluationInputs(
        selection,
        scope,
        loaded_protocol,
        raw_results,
        rows,
        ground_truth,
        filtered_results,
        is_gt_counted,
        _match_selection_conditions(selection, raw_results, filtered_results),
    )


def build_unchecked_inputs(
    selection: Selection, protocol: Protocol, annotations: IntArray, raw_results: Results, rows: IntArray
) -> EvaluationInputs:
    """Filter `annotations` and the `rows` of `raw_results` by `protocol`, without the checks that metrics require."""
    ground_truth, is_gt_counted, _ = _filter_ground_truth(selection, annotations, protocol)
    results = filter_results(raw_results, rows, protocol)[0]
    scope = Scope.from_selection(selection, selection.frame_mask, raw_results.name, raw_results.frame_indices[rows], [])
    is_result_counted = _match_selection_conditions(selection, raw_results, results)
    return EvaluationInputs(
        selection, scope, protocol, raw_results, rows, ground_truth, results, is_gt_counted, is_result_counted
    )


def _filter_ground_truth(
    selection: Selection, rows: IntArray, protocol: Protocol
) -> tuple[BoxSet, BoolArray, DroppedCounts]:
    """Return the filtered ground truth, the mask of its boxes that count, and the dropped counts."""
    store = selection.store

    def is_ignored(annotation_rows: IntArray) -> BoolArray:
        return ~selection.annotation_mask[annotation_rows] | (
            store.get_column("annotation", "visibility")[annotation_rows] == 0
        )

    def get_tiebreaker(annotation_rows: IntArray) -> IntArray:
        """Order otherwise identical boxes by instance, and then counted before ignored."""
        return 2 * store.get_column("annotation", "instance")[annotation_rows] + is_ignored(annotation_rows)

    ground_truth, dropped = filter_boxes(
        store,
        protocol,
        store.get_box_geometry(slice(None)),
        rows,
        store.get_column("annotation", "frame"),
        (store.get_column("annotation", "category"), store.categories),
        get_tiebreaker,
    )
    return ground_truth, ~is_ignored(ground_truth.rows), dropped


def filter_results(raw_results: Results, rows: IntArray, protocol: Protocol) -> tuple[BoxSet, DroppedCounts]:
    """Filter the `rows` of `raw_results` by `protocol`, and return them with the dropped counts."""
    category, ranks = (raw_results.category, raw_results.category_names), raw_results.track_ranks
    return filter_boxes(
        raw_results.store, protocol, raw_results.boxes, rows, raw_results.frame_indices, category, ranks.__getitem__
    )


def _match_selection_conditions(selection: Selection, raw_results: Results, box_set: BoxSet) -> BoolArray | None:
    """Return the mask of `box_set` that meets the annotation conditions, or None if one cannot apply to results."""
    is_selected, store = np.ones(len(box_set), bool), selection.store
    row_by_category = {name: row for row, name in enumerate(store.categories)}
    for condition in selection.annotation_conditions:
        category = remap_codes(
            raw_results.category[box_set.rows], [row_by_category.get(name, -1) for name in raw_results.category_names]
        )
        mask = condition.match_results(store, box_set.get_boxes(), box_set.frames, category)
        if mask is None:
            return None
        is_selected &= mask
    return is_selected


def _require_ground_truth(
    store: Store, protocol: Protocol, ground_truth: BoxSet, is_counted: BoolArray, dropped: DroppedCounts
) -> None:
    if is_counted.any():
        return
    if len(ground_truth):
        cause = "the selection, or a visibility of 0, makes all of them ignored"
    elif not dropped:
        cause = "the scored frames have no annotations"
    elif all(list(reasons) == [UNKNOWN_CLASS] for reasons in dropped.values()):
        cause = (
            f"the dataset's classes ({format_list(dropped)}) are not those of the protocol {protocol.name} "
            f"({format_list(protocol.classes)}). "
            f"Make one for them with `laa3d protocol {store.root} --out protocol.toml`, "
            "and pass it with --protocol (protocol=)"
        )
    else:
        cause = (
            f"the protocol's filter dropped them all ({format_dropped_counts(dropped)}). "
            f"`laa3d protocol` helps to set other limits"
        )
    raise NoGroundTruthError(f"There is no ground truth to score: {cause}.")
