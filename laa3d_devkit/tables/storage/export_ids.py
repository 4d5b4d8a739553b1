"""The integer ids of frames, sequences, tracks and classes in exported formats.

An id is assigned when its row is first written, and is preserved in every later generation. Format version 1
stores none: its ids are derived from the tables by the rule that also numbers a new dataset.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Literal
from weakref import WeakKeyDictionary

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from laa3d_devkit.tables.arrow import Arrow, Table, remap_codes, replace_columns, to_numpy
from laa3d_devkit.tables.storage.object_ids import (
    derive_object_ids,
    get_source_object_ids,
    match_objects,
    parse_object_type_names,
)
from laa3d_devkit.tables.storage.store import Store
from laa3d_devkit.utils.arrays import mark_run_starts
from laa3d_devkit.utils.typing import IntArray

IdType = Literal["sequence", "frame", "frame_slot", "instance", "category", "object"]

CATEGORY_IDS_NOTE = "The source's category ids: "
"""Prefix of the manifest note that maps class names to the source's ids, as a JSON object."""

_COLUMNS: dict[IdType, tuple[str, str]] = {
    "sequence": ("sequence", "export_id"),
    "frame": ("frame", "export_id"),
    "frame_slot": ("frame", "export_slot"),
    "instance": ("instance", "export_id"),
    "category": ("category", "export_id"),
    "object": ("annotation", "export_id"),
}
_FRAME_SLOT_LIMIT, _ID_LIMIT = 10**6, 10**9
_CACHE: WeakKeyDictionary[Store, dict[IdType, IntArray]] = WeakKeyDictionary()


def get_export_ids(store: Store, id_type: IdType) -> IntArray:
    """Return the read-only id of each row of a table.

    Args:
        store: The dataset, with or without journal edits.
        id_type: "sequence", "frame" and "category" are unique in the dataset. "frame_slot" (the frame's number in
            formats with six digits) and "instance" are unique in their sequence. "object" has an id for each
            annotation, which stands for a rigid model: a class, an aircraft type and a size in millimeters.
    """
    cached = _CACHE.setdefault(store, {})
    if id_type not in cached:
        if store.has_column(*_COLUMNS[id_type]):
            ids = to_numpy(store.get_arrow_column(*_COLUMNS[id_type]))
        elif store.base_store is None or store.manifest.format_version == 1:
            ids = _derive_ids(store, id_type)
        elif id_type == "instance":
            ids = _replay_track_ids(store, store.base_store)
        else:
            ids = _inherit_ids(store, store.base_store, id_type)
        ids.flags.writeable = False
        cached[id_type] = ids
    return cached[id_type]


def add_export_ids(store: Store, previous: Store | None) -> dict[str, Table]:
    """Return the tables of `store` with id columns, in which each row that is also in `previous` keeps its id."""
    tables = dict(store.tables)
    for id_type, (table, column) in _COLUMNS.items():
        ids = _derive_ids(store, id_type) if previous is None else _inherit_ids(store, previous, id_type)
        tables[table] = replace_columns(tables[table], **{column: ids})
    tables["annotation"] = replace_columns(tables["annotation"], source_object_id=None)
    return tables


def parse_integer_ids(strings: Arrow | Sequence[str]) -> IntArray:
    """Parse each of `strings` as a non-negative integer of up to nine digits; -1 where that fails."""
    column = (
        strings.cast(pa.string()) if isinstance(strings, pa.Array | pa.ChunkedArray) else pa.array(strings, pa.string())
    )
    return to_numpy(pc.if_else(pc.match_substring_regex(column, r"^0*[0-9]{1,9}$"), column, None).cast(pa.int64()))


def choose_ids(indices: IntArray, *columns: Arrow | None) -> IntArray:
    """Return the integers of the first of `columns` that holds only distinct integers, or else `indices`.

    `indices` are offset above every integer in `columns`, so that an id is never also another row's source id.
    """
    offset = 0
    for numbers in (parse_integer_ids(column) for column in columns if column is not None):
        if numbers.min(initial=0) >= 0 and len(np.unique(numbers)) == len(numbers):
            return numbers
        offset = max(offset, int(numbers.max(initial=-1)) + 1)
    return indices + offset if offset + len(indices) <= _ID_LIMIT else indices


def _derive_ids(store: Store, id_type: IdType) -> IntArray:
    """Assign ids to a dataset that has none. Version-1 datasets depend on this rule, so it must not change."""
    if id_type == "object":
        return derive_object_ids(store)
    table = _COLUMNS[id_type][0]
    indices = np.arange(store.row_counts[table])
    if id_type == "frame":
        return choose_ids(indices, store.get_arrow_column("frame", "source_id"))
    if id_type == "sequence":
        return choose_ids(
            indices, store.get_arrow_column("sequence", "source_id"), store.get_arrow_column("sequence", "name")
        )
    numbers = _get_source_numbers(store, id_type)
    if id_type == "category":
        source_ids = _read_category_ids(store)
        if not set(store.categories[: len(source_ids)]) <= set(source_ids):  # the note came with appended classes
            return indices + 1
        is_new = np.array([name not in source_ids for name in store.categories], bool)
        return np.where(is_new, max(source_ids.values(), default=0) + np.cumsum(is_new), numbers)
    sequences = store.get_column(table, "sequence")
    order = np.lexsort((numbers, sequences))
    unusable = order[~mark_run_starts(sequences[order], numbers[order]) | (numbers[order] < 0)]
    in_sequence = indices - store.get_child_offsets(table, "sequence")[sequences]
    return np.where(np.isin(sequences, sequences[unusable]), in_sequence, numbers)


def _read_category_ids(store: Store) -> dict[str, int]:
    notes = (note for note in store.manifest.notes if note.startswith(CATEGORY_IDS_NOTE))
    return dict(json.loads(next(notes, "{}").removeprefix(CATEGORY_IDS_NOTE)))


def _get_source_numbers(store: Store, id_type: IdType) -> IntArray:
    """Return the integer that each row's source gave it, or -1."""
    if id_type == "frame_slot":
        numbers = store.get_column("frame", "number")
        return np.where(numbers < _FRAME_SLOT_LIMIT, numbers, -1)
    if id_type == "category":
        source_ids = _read_category_ids(store)
        return np.array([source_ids.get(name, -1) for name in store.categories], np.int64)
    numbers = parse_integer_ids(store.get_arrow_column(id_type, "track_id" if id_type == "instance" else "source_id"))
    if id_type == "sequence":
        return np.where(numbers < 0, parse_integer_ids(store.get_arrow_column("sequence", "name")), numbers)
    return numbers


def _allocate_ids(used_ids: IntArray, source_numbers: IntArray) -> IntArray:
    """Return an id for each new row: its source number if that is unused and unique, or else the next above all."""
    _, inverse, counts = np.unique(source_numbers, return_inverse=True, return_counts=True)
    unusable = (source_numbers < 0) | (counts[inverse] > 1) | np.isin(source_numbers, used_ids)
    largest = max(used_ids.max(initial=-1), source_numbers.max(initial=-1))
    ids: IntArray = np.where(unusable, largest + np.cumsum(unusable), source_numbers)
    if ids.max(initial=0) >= _ID_LIMIT:  # readers parse at most nine digits, so use the lowest unused ids
        unused = np.setdiff1d(np.arange(len(used_ids) + len(ids)), np.append(used_ids, source_numbers[~unusable]))
        ids[unusable] = unused[: unusable.sum()]
    return ids


def _inherit_ids(store: Store, previous: Store, id_type: IdType) -> IntArray:
    table = _COLUMNS[id_type][0]
    previous_ids = get_export_ids(previous, id_type)
    if id_type == "object":
        can_inherit = len(previous_ids) and not (store.is_2d or previous.is_2d)
        return _inherit_object_ids(store, previous, previous_ids) if can_inherit else derive_object_ids(store)
    previous_rows = _match_rows(store, previous, table)
    ids, is_new = remap_codes(previous_rows, previous_ids), previous_rows < 0
    if not is_new.any():
        return ids
    if not len(previous_ids):
        return _derive_ids(store, id_type)
    numbers = _get_source_numbers(store, id_type)
    if id_type not in ("frame_slot", "instance"):
        ids[is_new] = _allocate_ids(previous_ids, numbers[is_new])
        return ids
    ids[is_new] = _derive_ids(store, id_type)[is_new]
    sequences, offsets = store.get_column(table, "sequence"), store.get_child_offsets(table, "sequence")
    for sequence in np.intersect1d(sequences[is_new], sequences[~is_new]).tolist():
        rows = np.arange(offsets[sequence], offsets[sequence + 1])
        new_rows = rows[is_new[rows]]
        ids[new_rows] = _allocate_ids(ids[rows[~is_new[rows]]], numbers[new_rows])
    return ids


def _inherit_object_ids(store: Store, previous: Store, previous_ids: IntArray) -> IntArray:
    previous_codes, codes, object_count = match_objects(store, previous)
    ids, numbers = np.full(object_count, -1), np.full(object_count, -1)
    ids[previous_codes], numbers[codes] = previous_ids, get_source_object_ids(store)
    reserved = np.setdiff1d(parse_object_type_names(store), numbers[ids < 0])
    ids[ids < 0] = _allocate_ids(np.append(ids, reserved), numbers[ids < 0])
    return ids[codes]


def _match_rows(store: Store, previous: Store, table: str) -> IntArray:
    """Return for each row of `table` in `store` the row with the same token in `previous`, or -1."""
    if table in ("sequence", "category"):
        return _find_strings(store.get_arrow_column(table, "name"), previous.get_arrow_column(table, "name"))
    references = ("sequence",) if table == "frame" else ("sequence", "category")
    keys = [remap_codes(store.get_column(table, name), _match_rows(store, previous, name)) for name in references]
    previous_keys = [previous.get_column(table, name) for name in references]
    if table == "frame":
        keys.append(store.get_column("frame", "number"))
        previous_keys.append(previous.get_column("frame", "number"))
    else:
        track_ids = previous.get_arrow_column("instance", "track_id")
        keys.append(_find_strings(store.get_arrow_column("instance", "track_id"), track_ids))
        previous_keys.append(_find_strings(track_ids, track_ids))
    previous_count = previous.row_counts[table]
    columns = [np.concatenate(pair) for pair in zip(previous_keys, keys, strict=True)]
    order = np.lexsort(columns[::-1])  # stable, so a row of `previous` directly precedes its match
    repeats = np.flatnonzero(~mark_run_starts(*(column[order] for column in columns)))
    repeats = repeats[order[repeats - 1] < previous_count]
    rows = np.full(store.row_counts[table], -1)
    rows[order[repeats] - previous_count] = order[repeats - 1]
    return rows


def _find_strings(strings: Arrow, candidates: Arrow) -> IntArray:
    return to_numpy(pc.index_in(strings, value_set=candidates)).astype(np.int64)


def _list_track_keys(store: Store) -> list[tuple[str, str, str]]:
    sequences, categories = (
        store.get_column(table, "name")[store.get_column("instance", table)] for table in ("sequence", "category")
    )
    track_ids = store.get_column("instance", "track_id")[:-1]
    return list(zip(sequences, track_ids, map(str.casefold, categories), strict=True))


def _replay_track_ids(store: Store, unedited: Store) -> IntArray:
    """Assign ids to the journal's new tracks in journal order, so that a later edit changes no earlier id."""
    ids: dict[str, dict[tuple[str, str], int]] = {}
    for (sequence, *key), number in zip(_list_track_keys(unedited), get_export_ids(unedited, "instance"), strict=True):
        ids.setdefault(sequence, {})[key[0], key[1]] = number
    for edit in store.edits:
        assigned = ids.setdefault(edit.sequence, {})
        for label in (label for labels in edit.frames.values() for label in labels or ()):
            if label.track_id is not None and (label.track_id, label.category.casefold()) not in assigned:
                used_ids = np.array([*assigned.values()], np.int64)
                (number,) = _allocate_ids(used_ids, parse_integer_ids([label.track_id]))
                assigned[label.track_id, label.category.casefold()] = number
    return np.array([ids[name][track_id, category] for name, track_id, category in _list_track_keys(store)], np.int64)
