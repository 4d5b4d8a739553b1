"""The scope of an evaluation: its protocol, its frames and the excluded boxes. Printed with all metrics."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

import msgspec
import numpy as np

from laa3d_devkit.errors import LAA3DError
from laa3d_devkit.eval.protocol import Protocol
from laa3d_devkit.tables.query.selection import Selection
from laa3d_devkit.utils.text import format_count, format_list
from laa3d_devkit.utils.typing import BoolArray, IntArray

DroppedCounts = dict[str, dict[str, int]]
"""How many boxes the filter dropped, by class and reason."""


@dataclass(frozen=True)
class Scope:
    """The conditions under which metrics were computed."""

    split: str | None
    selection: str
    results: str
    frames: int
    frames_with_results: int
    notes: tuple[str, ...]
    protocol: Protocol | None = None
    """None for forecasts, whose score no protocol changes."""
    dropped_truths: DroppedCounts = field(default_factory=dict)
    dropped_results: DroppedCounts = field(default_factory=dict)
    nose_axes: tuple[str, ...] = ()
    """The source's body axes that were taken as the nose; empty unless the labels are in LAA3D's own layout."""

    @classmethod
    def from_selection(
        cls, selection: Selection, frame_mask: BoolArray, results_name: str, result_frames: IntArray, notes: list[str]
    ) -> Scope:
        """Describe the results `results_name`, with rows for `result_frames`, on `frame_mask` of `selection`."""
        steps = [str(step or "frames with annotations") for step in selection.steps if not step or step.name != "split"]
        counts = int(np.count_nonzero(frame_mask)), int(np.count_nonzero(np.bincount(result_frames)))
        return cls(selection.split, "; ".join(steps), results_name, *counts, tuple(notes))

    def with_notes(self, *notes: str) -> Scope:
        """Return a copy with `notes` appended."""
        return replace(self, notes=(*self.notes, *notes))

    def format_title(self, task: str) -> str:
        """Format the title of a metrics table for `task`."""
        protocol = "" if self.protocol is None else f"protocol {self.protocol.name}"
        nose = f"nose axis {' and '.join(self.nose_axes)}" if self.nose_axes else ""
        parts = (protocol, self.split and f"split {self.split}", nose, self.selection)
        return ": ".join(filter(None, (task, ", ".join(filter(None, parts)))))

    def format_notes(self) -> list[str]:
        """Format the notes below a metrics table."""
        lines = [f"{format_count(self.frames, 'frame')} scored, {self.frames_with_results:,} of them with results."]
        for description, dropped in (("ground truth", self.dropped_truths), ("results", self.dropped_results)):
            if dropped:
                lines.append(f"Filtered out of the {description}: {format_dropped_counts(dropped)}.")
        return [*lines, *self.notes]

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as built-in types."""
        values: dict[str, Any] = msgspec.to_builtins(self)
        return values


def format_dropped_counts(dropped: DroppedCounts) -> str:
    """Format `dropped`, such as "MAV 3 beyond the range, 1 outside the image; Van 7 not in the protocol"."""
    return "; ".join(
        f"{name} {', '.join(f'{count:,} {reason}' for reason, count in reasons.items())}"
        for name, reasons in dropped.items()
    )


def get_scored_frame_mask(selection: Selection) -> tuple[BoolArray, list[str]]:
    """Return the mask of the labeled frames of `selection` over all frame rows, and a note on the unlabeled ones."""
    require_split(selection)
    frame_mask = selection.frame_mask & selection.store.get_column("frame", "labelled")
    unlabeled_count = selection.count_rows("frame") - int(np.count_nonzero(frame_mask))
    if not frame_mask.any():
        cause = "no frame of it is labeled" if unlabeled_count else "it has no frames"
        subject = f"the selection ({selection})" if selection.steps else "the dataset"
        raise LAA3DError(f"There is nothing to score in {subject}: {cause}.")
    return frame_mask, [f"{format_count(unlabeled_count, 'unlabeled frame')} skipped."] if unlabeled_count else []


def get_scored_sequences(selection: Selection) -> IntArray:
    """Return the rows of the sequences of `selection` that have a scored frame."""
    return np.flatnonzero(
        np.bincount(selection.store.get_column("frame", "sequence")[get_scored_frame_mask(selection)[0]])
    )


def require_split(selection: Selection) -> None:
    """Raise unless `selection` names a split. Results for one split would get plausible, wrong metrics on all."""
    store = selection.store
    sizes = [len(frames) for frames in store.splits.values()]
    if selection.split is None and sizes not in ([], [store.row_counts["frame"]]):
        raise LAA3DError(
            f"Name the split to score with --split (split=): {format_list(store.splits, 40)}; or all, for every frame."
        )
