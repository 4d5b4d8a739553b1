"""Overviews of a selection, for `list_*` and `laa3d info`."""

from __future__ import annotations

from collections import Counter
from typing import Any

import numpy as np

from laa3d_devkit.tables.query.selection import Selection
from laa3d_devkit.utils.text import format_count, format_list
from laa3d_devkit.utils.text_table import TextTable
from laa3d_devkit.utils.typing import IntArray

_SEQUENCE_FIELDS = ("domain", "background", "weather", "time_of_day", "frame_rate_hz")


def _count_children(selection: Selection, table: str, parent: str) -> IntArray:
    """Return the number of selected rows of `table` for each row of `parent`."""
    store, rows = selection.store, selection.get_row_indices(table)
    if (table, parent) == ("annotation", "sequence"):
        parent_indices = store.get_column("frame", "sequence")[store.get_column("annotation", "frame")[rows]]
    else:
        parent_indices = store.get_column(table, parent)[rows]
    return np.bincount(parent_indices + 1, minlength=store.row_counts[parent] + 1)[1:]


def compute_summary(selection: Selection) -> dict[str, Any]:
    """Return the counts of `selection` as JSON-serializable values."""
    store = selection.store
    return {
        "root": str(store.root),
        "image_root": str(store.image_root),
        "format_version": store.manifest.format_version,
        **{f"{table}s": selection.count_rows(table) for table in ("sequence", "frame", "instance", "annotation")},
        "unlabelled_frames": int(np.sum(selection.frame_mask & ~store.get_column("frame", "labelled"))),
        "categories": dict(
            zip(store.categories, _count_children(selection, "annotation", "category").tolist(), strict=True)
        ),
        "splits": {name: int(selection.frame_mask[frames].sum()) for name, frames in store.splits.items()},
        "notes": list(store.manifest.notes),
    }


def build_overview(selection: Selection) -> TextTable:
    """Build the table that a notebook displays for `selection`."""
    counts = compute_summary(selection)

    def format_counts(sizes: dict[str, int]) -> str:
        return format_list(f"{name}: {size:,}" for name, size in sizes.items() if size) if any(sizes.values()) else ""

    unlabeled = {"not labelled": counts["unlabelled_frames"]}
    rows = [
        ["sequence", counts["sequences"], ""],
        ["frame", counts["frames"], format_counts(counts["splits"] | unlabeled)],
        ["instance", counts["instances"], ""],
        ["annotation", counts["annotations"], format_counts(counts["categories"])],
    ]
    notes = counts["notes"]
    if selection.store.is_2d:
        notes = ["The annotations are 2D boxes, without a position or size in 3D.", *notes]
    if selection.steps:
        notes = [f"Selected: {selection}.", *notes]
    return TextTable(["table", "rows", "of which"], rows, f"LAA3D: {counts['root']}", notes)


def list_attributes(selection: Selection) -> TextTable:
    """List each attribute or tag of the sequences in `selection`, with the sequence count of each value."""
    store, rows = selection.store, selection.get_row_indices("sequence")
    values = {name: Counter(store.get_python_values("sequence", name, rows)) for name in _SEQUENCE_FIELDS}
    for pairs in store.get_python_values("sequence", "tags", rows):
        for name, value in pairs or ():
            values.setdefault(name, Counter())[value] += 1
    table_rows = []
    for name, counts in values.items():
        if formatted_counts := [f"{value} ({count:,})" for value, count in counts.most_common() if value is not None]:
            table_rows.append([name, len(formatted_counts), format_list(formatted_counts, 8)])
    return TextTable(["attribute", "values", "value (sequences)"], table_rows)


def list_sequences(selection: Selection, max_rows: int | None) -> TextTable:
    """List the first `max_rows` sequences of `selection`, or all if None."""
    store, rows = selection.store, selection.get_row_indices("sequence")[:max_rows]
    columns = {"sequence": store.get_python_values("sequence", "name", rows)}
    columns |= {
        f"{table}s": _count_children(selection, table, "sequence")[rows].tolist()
        for table in ("frame", "instance", "annotation")
    }
    columns |= {
        name: store.get_python_values("sequence", name, rows)
        for name in _SEQUENCE_FIELDS
        if store.has_column("sequence", name)
    }
    count = selection.count_rows("sequence")
    footer = [f"and {count - len(rows):,} more; list_sequences(None) shows all"] if count > len(rows) else []
    return TextTable(list(columns), list(zip(*columns.values(), strict=True)), format_count(count, "sequence"), footer)


def list_classes(selection: Selection, table: str) -> TextTable:
    """List each category or aircraft type (`table`), with the mean size and the ranges of its boxes in `selection`."""
    store, rows = selection.store, selection.get_row_indices("annotation")
    if store.is_2d:
        counts = _count_children(selection, "annotation", table).tolist()
        return TextTable([table, "annotations"], list(zip(store.get_column(table, "name")[:-1], counts, strict=True)))
    parent_indices, boxes = store.get_column("annotation", table)[rows], store.get_box_geometry(rows)
    order = np.argsort(parent_indices, kind="stable")
    offsets, ranges_m = parent_indices[order].searchsorted(np.arange(store.row_counts[table] + 1)), boxes.range_m
    table_rows = []
    for row, name in enumerate(store.get_column(table, "name")[:-1]):
        class_rows = order[offsets[row] : offsets[row + 1]]
        statistics = (
            [*boxes.size[class_rows].mean(axis=0), np.median(ranges_m[class_rows]), ranges_m[class_rows].max()]
            if len(class_rows)
            else [None] * 5
        )
        table_rows.append([name, len(class_rows), *statistics])
    header = [table, "annotations", "length_m", "width_m", "height_m", "median_range_m", "max_range_m"]
    return TextTable(header, table_rows)


def list_splits(selection: Selection) -> TextTable:
    """List each split with its counts in `selection`."""
    store = selection.store
    annotation_counts = _count_children(selection, "annotation", "frame")
    table_rows = []
    for name, frames in store.splits.items():
        selected_frames = frames[selection.frame_mask[frames]]
        table_rows.append(
            [
                name,
                len(np.unique(store.get_column("frame", "sequence")[selected_frames])),
                len(selected_frames),
                int(annotation_counts[selected_frames].sum()),
            ]
        )
    return TextTable(["split", "sequences", "frames", "annotations"], table_rows)
