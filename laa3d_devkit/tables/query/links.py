"""The `prev` and `next` links of a selection: frames along a sequence, and annotations along an instance."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from laa3d_devkit.tables.query.selection import Selection
from laa3d_devkit.utils.typing import IntArray


@dataclass(frozen=True, eq=False)
class GroupedRows:
    """Row indices sorted by their parent and then by time."""

    rows: IntArray
    parent_indices: IntArray

    def get_rows(self, parent_index: int) -> IntArray:
        """Return the rows of `parent_index`."""
        return self.rows[slice(*self.parent_indices.searchsorted((parent_index, parent_index + 1)))]

    def get_neighbors(self, parent_index: int, row: int) -> tuple[int, int]:
        """Return the rows before and after `row` among those of `parent_index`, or -1 at either end."""
        chain = self.get_rows(parent_index)
        position = int(chain.searchsorted(row))
        return chain.item(position - 1) if position else -1, chain.item(position + 1) if position + 1 < len(
            chain
        ) else -1


class RecordLinks:
    """Links computed lazily per sequence, so that the cost of a query does not depend on the dataset's size."""

    def __init__(self, selection: Selection) -> None:
        self._selection = selection
        self.get_sequence_frames = lru_cache(maxsize=64)(self._compute_sequence_frames)
        self.get_sequence_tracks = lru_cache(maxsize=64)(self._compute_sequence_tracks)

    @cached_property
    def unfiltered(self) -> RecordLinks:
        """The links of the unfiltered dataset."""
        return RecordLinks(Selection(self._selection.store))

    def _compute_sequence_frames(self, sequence: int) -> GroupedRows:
        frame_slice = self._selection.store.get_child_slice("frame", "sequence", sequence)
        rows = frame_slice.start + np.flatnonzero(self._selection.frame_mask[frame_slice])
        return GroupedRows(rows, np.full(len(rows), sequence))

    def _compute_sequence_tracks(self, sequence: int) -> GroupedRows:
        store, selection = self._selection.store, self._selection
        frame_slice = store.get_child_slice("frame", "sequence", sequence)
        frames = store.get_column("annotation", "frame")
        annotation_slice = slice(*frames.searchsorted((frame_slice.start, frame_slice.stop)))
        rows = annotation_slice.start + np.flatnonzero(
            selection.frame_mask[frames[annotation_slice]] & selection.annotation_mask[annotation_slice]
        )
        instances = store.get_column("annotation", "instance")[rows]
        order = np.argsort(instances, kind="stable")
        return GroupedRows(rows[order], instances[order])

    def get_track_rows(self, instance: int) -> IntArray:
        """Return the annotation rows of the instance with the row index `instance`, in frame order."""
        return self.get_sequence_tracks(
            self._selection.store.get_column("instance", "sequence").item(instance)
        ).get_rows(instance)
