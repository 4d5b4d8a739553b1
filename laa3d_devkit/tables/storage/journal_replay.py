"""Replay the journal: rebuild the edited sequences, and copy the rows of all others."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pyarrow as pa

from laa3d_devkit.tables.arrow import Table, combine_chunks, remap_codes, replace_columns, to_arrow
from laa3d_devkit.tables.storage.builder import build_stored_table, build_tables
from laa3d_devkit.tables.storage.edits import Edit
from laa3d_devkit.tables.storage.journal import apply_edits, get_sequence_slice
from laa3d_devkit.tables.storage.store import Store
from laa3d_devkit.utils.arrays import mark_run_starts
from laa3d_devkit.utils.typing import BoolArray, IntArray


def replay_edits(store: Store, edits: Sequence[Edit]) -> dict[str, Table]:
    """Return the tables of `store` after `edits`, equal to `build_tables(apply_edits(store, edits))`."""
    names = sorted({edit.sequence for edit in edits})
    frames = np.concatenate([np.r_[get_sequence_slice(store, name)] for name in names])
    labels = apply_edits(store, edits, frames)
    # Declaring every sequence gives the partial store the final sequence, category and aircraft type tables.
    sequence = replace_columns(store.tables["sequence"], export_id=None)
    declared = pa.concat_tables([sequence, labels.sequence], promote_options="default")
    edited_store = Store(store.root, store.manifest, build_tables(replace(labels, sequence=declared)))
    is_edited = np.zeros(store.row_counts["sequence"], bool)
    is_edited[np.array([store.find_sequence_index(name) for name in names])] = True

    old_offsets, new_offsets = (
        source_store.get_child_offsets("instance", "sequence") for source_store in (store, edited_store)
    )
    starts = np.append(0, np.cumsum(np.where(is_edited, np.diff(new_offsets), np.diff(old_offsets))))
    old_instances, new_instances = (
        np.arange(offsets[-1]) + np.repeat((starts - offsets)[:-1], np.diff(offsets))
        for offsets in (old_offsets, new_offsets)
    )
    instance = _splice_table(
        "instance", is_edited, (store.tables["instance"], old_offsets), (edited_store.tables["instance"], new_offsets)
    )

    old_types = np.flatnonzero(
        np.isin(edited_store.get_column("aircraft_type", "name"), store.get_column("aircraft_type", "name"))
    )
    existing = _remap_annotations(store, instance=old_instances, aircraft_type=old_types)
    annotation = _splice_table(
        "annotation", is_edited, existing, _remap_annotations(edited_store, instance=new_instances, frame=frames)
    )

    is_labeled = store.get_column("frame", "labelled").copy()
    is_labeled[frames] = edited_store.get_column("frame", "labelled")
    frame = store.tables["frame"].drop_columns("labelled").append_column("labelled", to_arrow(is_labeled))
    return {
        **edited_store.tables,
        "frame": frame,
        "instance": instance,
        "annotation": annotation,
        "split": store.tables["split"],
    }


def _remap_annotations(store: Store, **new_rows: IntArray) -> tuple[Table, IntArray]:
    """Return the annotation table with references remapped by `new_rows`, and each sequence's offset in it."""
    table = store.tables["annotation"]
    for name, rows in new_rows.items():
        if store.has_column("annotation", name):
            table = table.drop_columns(name).append_column(
                name, to_arrow(remap_codes(store.get_column("annotation", name), rows))
            )
    return table, store.get_column("annotation", "frame").searchsorted(store.get_child_offsets("frame", "sequence"))


def _splice_table(name: str, is_edited: BoolArray, old: tuple[Table, IntArray], new: tuple[Table, IntArray]) -> Table:
    """Take each sequence's rows from `new` if `is_edited`, else from `old`. Both are (table, sequence offsets)."""
    segments = []
    for first, stop in pairwise([*np.flatnonzero(mark_run_starts(is_edited)), len(is_edited)]):
        table, starts = new if is_edited[first] else old
        segments.append(table[starts[first] : starts[stop]])
    table = pa.concat_tables(segments, promote_options="default")
    return build_stored_table(name, {field: combine_chunks(table[field]) for field in table.schema.names})
