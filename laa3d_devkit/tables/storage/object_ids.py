"""The rigid models that BOP numbers: each distinct class, aircraft type and size in millimeters is one object."""

from __future__ import annotations

import re

import numpy as np
import pyarrow as pa

from laa3d_devkit.tables.arrow import remap_codes, to_numpy
from laa3d_devkit.tables.storage.store import Store
from laa3d_devkit.utils.typing import FloatArray, IntArray

_OBJECT_TYPE_NAME = re.compile(r"obj_([0-9]{6,9})")


def parse_object_type_names(store: Store) -> IntArray:
    """Return for each aircraft type the id in its name, such as 7 for `obj_000007`, or -1."""
    matches = map(_OBJECT_TYPE_NAME.fullmatch, store.get_column("aircraft_type", "name")[:-1])
    return np.array([int(match[1]) if match else -1 for match in matches], np.int64)


def _get_type_ids(store: Store) -> IntArray:
    """Return for each annotation the id in its aircraft type's name if it has that type's nominal size, or -1."""
    types = store.get_column("annotation", "aircraft_type")
    ids = remap_codes(types, parse_object_type_names(store))
    rows = np.flatnonzero(ids >= 0)
    size_m = store.get_column("annotation", "size")[rows]
    nominal_m = store.get_column("aircraft_type", "size")[types[rows]]
    ids[rows[~np.isclose(size_m, nominal_m, atol=1e-4).all(axis=1)]] = -1
    return ids


def get_source_object_ids(store: Store) -> IntArray:
    """Return the object id that each annotation's source gave it, or -1."""
    if not store.has_column("annotation", "source_object_id"):
        return _get_type_ids(store)
    source_ids = to_numpy(store.get_arrow_column("annotation", "source_object_id"))
    return np.where(source_ids >= 0, source_ids, _get_type_ids(store))


def _make_keys(categories: IntArray, types: IntArray, size_m: FloatArray) -> IntArray:
    return np.column_stack([categories, types, np.clip(np.rint(size_m * 1000.0), 1, 2**62).astype(np.int64)])


def _encode_keys(keys: IntArray) -> tuple[IntArray, IntArray]:
    """Return the index of each row of `keys`, (N, 5), among the distinct rows; and those, by first occurrence."""
    if not len(keys):
        return np.arange(0), keys
    buffer = pa.py_buffer(np.ascontiguousarray(keys, np.int64).reshape(-1))
    encoded = pa.Array.from_buffers(pa.binary(8 * keys.shape[1]), len(keys), [None, buffer]).dictionary_encode()
    codes, rows = to_numpy(encoded.indices).astype(np.int64), np.empty(len(encoded.dictionary), np.int64)
    rows[codes] = np.arange(len(keys))
    return codes, keys[rows]


def derive_object_ids(store: Store) -> IntArray:
    """Assign ids to a dataset that has none. Version-1 datasets depend on this rule, so it must not change."""
    if store.is_2d:  # 2D boxes have no rigid model
        return np.full(store.row_counts["annotation"], -1)
    source_ids = get_source_object_ids(store)
    is_imported = store.has_column("annotation", "source_object_id") or (parse_object_type_names(store) >= 0).all()
    if is_imported and (source_ids >= 0).all():
        return source_ids
    fields = (store.get_column("annotation", field) for field in ("category", "aircraft_type", "size"))
    codes, distinct = _encode_keys(_make_keys(*fields))
    return remap_codes(codes, np.argsort(np.lexsort(distinct.T[::-1])) + 1)


def match_objects(store: Store, previous: Store) -> tuple[IntArray, IntArray, int]:
    """Return the object index of each annotation of `previous` and of `store`, and the number of objects.

    New objects are indexed in the order of the journal of `store`, so that a later edit changes no earlier index.
    """
    name_codes: dict[str | None, int] = {}

    def encode_names(names: list[str | None]) -> IntArray:
        return np.array([name_codes.setdefault(name, len(name_codes)) for name in names], np.int64)

    def make_store_keys(source: Store) -> IntArray:
        categories, types = (
            encode_names(source.get_column(table, "name").tolist())[source.get_column("annotation", table)]
            for table in ("category", "aircraft_type")
        )
        return _make_keys(categories, types, source.get_column("annotation", "size"))

    labels = [label for edit in store.edits for frame_labels in edit.frames.values() for label in frame_labels or ()]
    journal_keys = _make_keys(
        encode_names([label.category for label in labels]),
        encode_names([label.aircraft_type for label in labels]),
        np.reshape([label.size for label in labels], (-1, 3)),
    )
    codes, distinct = _encode_keys(np.concatenate([make_store_keys(previous), journal_keys, make_store_keys(store)]))
    previous_count = previous.row_counts["annotation"]
    return codes[:previous_count], codes[previous_count + len(labels) :], len(distinct)
