"""Validate results on a split without labels, with all the checks that evaluation applies."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from laa3d_devkit.dataset import BaseDataset
from laa3d_devkit.errors import LAA3DError, NotFoundError
from laa3d_devkit.eval.forecast.evaluate import is_array, load_predictions, require_windows
from laa3d_devkit.eval.forecast.table import read_forecasts
from laa3d_devkit.eval.inputs import result_checks
from laa3d_devkit.eval.inputs.filtering import UNKNOWN_CLASS, filter_boxes
from laa3d_devkit.eval.inputs.scope import Scope, require_split
from laa3d_devkit.eval.inputs.units import check_box_units, estimate_scales
from laa3d_devkit.eval.protocol import Protocol, load_protocol
from laa3d_devkit.tables.query.selection import Selection
from laa3d_devkit.utils.text import format_count, format_suggestion
from laa3d_devkit.utils.typing import PathLike

TASKS = ("detection", "tracking", "pose", "forecast")


@dataclass(frozen=True, repr=False)
class Validation:
    """A summary of valid results. Invalid results raise the same error as in evaluation."""

    task: str
    count: int
    """The boxes, or the forecasts, that would be scored."""
    scope: Scope

    def to_dict(self) -> dict[str, Any]:
        """Return the summary as built-in types."""
        return {"valid": True, "task": self.task, "count": self.count, **self.scope.to_dict()}

    def __repr__(self) -> str:
        content = (
            format_count(self.count, "forecast")
            if self.task == "forecast"
            else format_count(self.count, "box", "boxes")
        )
        frames = f"{self.scope.frames_with_results:,} of {format_count(self.scope.frames, 'frame')}"
        return "\n".join(
            [
                self.scope.format_title(f"Valid for {self.task}"),
                f"{content} in {frames}.",
                *self.scope.format_notes()[1:],
            ]
        )


def validate_results(
    ds: BaseDataset,
    results: Any,
    task: str = "detection",
    *,
    protocol: Protocol | PathLike = "laa3d",
    format: str = "table",
    split: str | None = None,
) -> Validation:
    """Validate results without reading any ground truth. Unlabeled frames are included.

    Args:
        ds: The dataset, or a selection of it.
        results: The predictions, as for the task's `evaluate_*` function.
        task: `detection`, `tracking`, `pose` or `forecast`.
        protocol: `laa3d`, `authors`, the path of a TOML file, or a `Protocol`.
        format: The format of a results file.
        split: The split that the results are for.

    Raises:
        LAA3DError: If evaluation would reject the results.
    """
    if task not in TASKS:
        raise NotFoundError(f"There is no task {task!r}. {format_suggestion(str(task), TASKS)}")
    ds = ds if split is None else ds.select(split=split)
    selection, loaded_protocol = ds.selection, load_protocol(protocol)
    require_split(selection)
    if task == "forecast":
        return _validate_forecasts(selection, results)
    raw_results = ds.read_results(results, format)
    result_checks.check_results(raw_results, loaded_protocol)
    rows, notes = result_checks.select_scored_rows(
        raw_results.name, raw_results.frame_indices, selection, selection.frame_mask
    )
    if task == "tracking":
        rows, notes = result_checks.select_tracked_rows(raw_results, rows, notes)
    category = raw_results.category, raw_results.category_names
    filtered_results, dropped = filter_boxes(
        selection.store, loaded_protocol, raw_results.boxes, rows, raw_results.frame_indices, category, np.zeros_like
    )
    if (
        len(rows)
        and not len(filtered_results)
        and all(list(reasons) == [UNKNOWN_CLASS] for reasons in dropped.values())
    ):
        raise LAA3DError(
            f"No result has a class of the protocol {loaded_protocol.name}. `laa3d protocol` makes one for others."
        )
    result_checks.check_camera_frame(raw_results, rows, dropped, {})
    notes += check_box_units(raw_results, rows, estimate_scales(loaded_protocol))
    result_checks.check_repeated_frames(raw_results, filtered_results.rows, is_sorted=True)
    if task == "tracking":
        result_checks.compute_track_indices(raw_results)
    scope = Scope.from_selection(
        selection, selection.frame_mask, raw_results.name, raw_results.frame_indices[rows], [*notes, *raw_results.notes]
    )
    return Validation(task, len(filtered_results), replace(scope, protocol=loaded_protocol, dropped_results=dropped))


def _validate_forecasts(selection: Selection, results: Any) -> Validation:
    if selection.count_rows("instance") or is_array(results):
        windows = require_windows(selection)
        (name, _, notes), frames = load_predictions(results, windows, selection), windows.frames
    else:
        forecasts = read_forecasts(results, selection)
        name = forecasts.keys.name
        indices, notes = result_checks.select_scored_rows(name, forecasts.frames, selection, selection.frame_mask)
        frames = forecasts.frames[indices]
        notes.append("Without the tracks, neither the unit nor that every window has a forecast could be checked.")
    return Validation(
        "forecast", len(frames), Scope.from_selection(selection, selection.frame_mask, name, frames, notes)
    )
