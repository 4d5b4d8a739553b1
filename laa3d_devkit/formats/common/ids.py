"""Lookups between the ids of external formats and the rows of a dataset.

The ids are stored with the dataset (`tables.storage.export_ids`), so they survive selections, appends and edits.
"""

from __future__ import annotations

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from laa3d_devkit.tables.arrow import Arrow, remap_codes, take_rows, to_numpy
from laa3d_devkit.tables.query.selection import Selection
from laa3d_devkit.tables.storage.export_ids import get_export_ids, parse_integer_ids
from laa3d_devkit.tables.storage.store import Store
from laa3d_devkit.utils.typing import IntArray

parse_ids = parse_integer_ids


def get_frame_ids(store: Store) -> IntArray:
    """Return the export id of each frame."""
    return get_export_ids(store, "frame")


def get_sequence_ids(store: Store) -> IntArray:
    """Return the export id of each sequence."""
    return get_export_ids(store, "sequence")


def get_frame_slots(store: Store) -> IntArray:
    """Return the export id of each frame within its sequence."""
    return get_export_ids(store, "frame_slot")


def get_track_numbers(store: Store) -> IntArray:
    """Return the export id of each instance within its sequence."""
    return get_export_ids(store, "instance")


def pack_keys(outer: IntArray, inner: IntArray) -> IntArray:
    """Pack `outer` (31 bits) and `inner` (32 bits) into one int64 key; -1 if either is out of range."""
    return np.where((outer < 0) | (inner < 0) | (inner >= 1 << 32) | (outer >= 1 << 31), -1, outer << 32 | inner)


def find_rows(queries: IntArray, keys: IntArray) -> IntArray:
    """Return the index in the distinct `keys` of each of `queries`, or -1."""
    if not len(keys):
        return np.full(len(queries), -1)
    order = np.argsort(keys, kind="stable")
    rows = order[np.minimum(keys[order].searchsorted(queries), len(keys) - 1)]
    return np.where((keys[rows] == queries) & (queries >= 0), rows, -1)


def get_frame_keys(store: Store) -> IntArray:
    """Return each frame's packed sequence id and id within the sequence."""
    return pack_keys(get_sequence_ids(store)[store.get_column("frame", "sequence")], get_frame_slots(store))


def find_string_rows(queries: Arrow, keys: Arrow) -> IntArray:
    """Return the first index in `keys` of each string in `queries`, or -1."""
    indices = pc.index_in(queries.cast(pa.string()), value_set=keys.cast(pa.string()), skip_nulls=True)
    return to_numpy(indices).astype(np.int64)


def find_first_and_last_rows(queries: Arrow, keys: Arrow, candidate_rows: IntArray) -> tuple[IntArray, IntArray]:
    """Return the first and the last of `candidate_rows` whose key equals each of `queries`, or -1."""
    first, last = (
        remap_codes(find_string_rows(queries, take_rows(keys, ordered_rows)), ordered_rows)
        for ordered_rows in (candidate_rows, candidate_rows[::-1])
    )
    return first, last


def find_frames_by_id(selection: Selection, names: Arrow) -> IntArray:
    """Return the frame row of each export id or source id in `names`; -1 if it is missing or ambiguous.

    Source ids may repeat across splits, so frames in `selection` take precedence.
    """
    store = selection.store
    rows, source_ids = find_rows(parse_ids(names), get_frame_ids(store)), store.get_arrow_column("frame", "source_id")
    for candidate_rows in (selection.get_row_indices("frame"), np.arange(len(source_ids))):
        if (rows < 0).any():
            first, last = find_first_and_last_rows(names, source_ids, candidate_rows)
            rows = np.where((rows < 0) & (first == last), first, rows)
    return rows
