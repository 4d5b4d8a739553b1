"""`Selection`: a store, and the frames and annotations that remain after filter conditions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from laa3d_devkit.errors import NotFoundError
from laa3d_devkit.tables.query.conditions import PROJECTED_MEASURES, FilterCondition, SavedConditions
from laa3d_devkit.tables.storage import tokens
from laa3d_devkit.tables.storage.label_tables import Labels, read_labels
from laa3d_devkit.tables.storage.store import Store
from laa3d_devkit.utils.typing import BoolArray, IntArray

FilterStep = FilterCondition | None
"""A condition, or None for dropping the frames that have no annotation left."""


class Selection:
    """A filtered store. A condition on sequences or frames drops frames; one on annotations marks the rest *ignored*.

    It pickles as its store's path and its conditions.
    """

    def __init__(self, store: Store, steps: tuple[FilterStep, ...] = ()) -> None:
        self.store = store
        self.steps: tuple[FilterStep, ...] = ()
        self.annotation_conditions: tuple[FilterCondition, ...] = ()
        self._masks: dict[str, BoolArray] = {}
        self._rows: dict[str, IntArray] = {}
        if store.has_column("annotation", "ignored") and (ignored := store.get_column("annotation", "ignored")).any():
            self._masks["annotation"] = ~ignored
        if store.has_column("sequence", "saved_conditions"):
            self.annotation_conditions = (SavedConditions("saved_conditions"),)
        self._update_masks(steps)

    def __reduce__(self) -> tuple[Any, ...]:
        return Selection, (self.store, self.steps)

    def filter_by(self, conditions: Mapping[str, Any], *, drop_empty: bool = False) -> Selection:
        """Return this selection filtered by `conditions`. `drop_empty` also drops frames left without annotations."""
        parsed = [FilterCondition.parse(name, argument) for name, argument in conditions.items()]
        return self.apply_steps([*parsed, None] if drop_empty else parsed)

    def apply_steps(self, steps: Sequence[FilterStep]) -> Selection:
        """Return this selection with `steps` applied after its own."""
        selection = Selection(self.store)
        selection.steps, selection.annotation_conditions = self.steps, self.annotation_conditions
        selection._masks = dict(self._masks)
        selection._update_masks(tuple(steps))
        return selection

    def _update_masks(self, steps: tuple[FilterStep, ...]) -> None:
        for step in steps:
            if step is None:
                table, mask = "frame", np.zeros(self.store.row_counts["frame"], bool)
                mask[self.store.get_column("annotation", "frame")[self.annotation_mask]] = True
            else:
                table, mask = step.evaluate(self.store)
                if table == "annotation":
                    self.annotation_conditions += (step,)
            self._masks[table] = mask & self._masks[table] if table in self._masks else mask
            self.steps += (step,)
        # Check for cameras after all steps, because a later step may drop the frames without one.
        for name in {step.name for step in steps if step is not None and not self.store.is_2d} & set(
            PROJECTED_MEASURES
        ):
            has_boxes = np.diff(self.store.get_child_offsets("annotation", "frame")) > 0
            if len(frames_without_camera := np.flatnonzero(self.frame_mask & has_boxes & ~self.store.has_camera())):
                self.store.get_cameras(frames_without_camera, name)

    def __str__(self) -> str:
        return "; ".join("frames with annotations" if step is None else str(step) for step in self.steps)

    @property
    def split(self) -> str | None:
        """The selected split, if any. A union is joined by `+`, and successive selections by `&`."""
        split_names = ["+".join(map(str, step.values)) for step in self.steps if step and step.name == "split"]
        return "&".join(dict.fromkeys(split_names)) or None

    def _get_mask(self, table: str) -> BoolArray:
        return self._masks[table] if table in self._masks else np.broadcast_to(True, self.store.row_counts[table])

    @property
    def frame_mask(self) -> BoolArray:
        """For every frame of the store, whether it is selected."""
        return self._get_mask("frame")

    @property
    def annotation_mask(self) -> BoolArray:
        """For every annotation of the store, whether it meets the conditions on annotations."""
        return self._get_mask("annotation")

    @cached_property
    def has_annotation_filter(self) -> bool:
        """Whether any condition is on annotations."""
        return "annotation" in self._masks

    def is_unfiltered(self, table: str) -> bool:
        """Return whether no condition affects the rows of `table`."""
        if table in ("category", "aircraft_type"):
            return True
        return not self._masks if table in ("annotation", "instance") else "frame" not in self._masks

    def get_row_indices(self, table: str) -> IntArray:
        """Return the ascending indices of the selected rows of `table`."""
        if table not in self._rows:
            self._rows[table] = (
                np.arange(self.store.row_counts[table])
                if self.is_unfiltered(table)
                else self._compute_row_indices(table)
            )
            self._rows[table].flags.writeable = False
        return self._rows[table]

    def _compute_row_indices(self, table: str) -> IntArray:
        store = self.store
        if table == "frame":
            return np.flatnonzero(self.frame_mask)
        if table == "split":
            return np.flatnonzero(self.frame_mask[store.get_column("split", "frame")])
        if table == "annotation":
            return np.flatnonzero(self.frame_mask[store.get_column("annotation", "frame")] & self.annotation_mask)
        child = "frame" if table == "sequence" else "annotation"
        is_referenced = np.zeros(store.row_counts[table] + 1, bool)  # the extra element absorbs null references (-1)
        is_referenced[store.get_column(child, table)[self.get_row_indices(child)]] = True
        return np.flatnonzero(is_referenced[:-1])

    def count_rows(self, table: str) -> int:
        """Return the number of selected rows of `table`."""
        return self.store.row_counts[table] if self.is_unfiltered(table) else len(self.get_row_indices(table))

    def find_row(self, table: str, token: Any) -> int:
        """Return the row index in `table` of `token` (or of a record). Raise `NotFoundError` if it is not selected."""
        token = getattr(token, "token", token)
        row = tokens.find_row(self.store, table, token)
        if self.is_unfiltered(table):
            return row
        if table == "frame":
            is_selected = self._masks["frame"][row]
        else:
            rows = self.get_row_indices(table)
            is_selected = row in rows[rows.searchsorted(row) :][:1]
        if not is_selected:
            raise NotFoundError(f"The {table} {token!r} is in the dataset, but not in this selection ({self}).")
        return row

    def to_labels(self) -> Labels:
        """Convert the selected frames and annotations to `Labels`."""
        if not self._masks:
            return read_labels(self.store)
        return read_labels(self.store, self.get_row_indices("frame"), self.get_row_indices("annotation"))


class HasSelection(Protocol):
    """A dataset, for modules that `BaseDataset` depends on."""

    selection: Selection
