"""`Labels`: a dataset as denormalized tables that refer to records by name; the interchange of all formats."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from laa3d_devkit.tables.arrow import (
    Table,
    dictionary_encode,
    make_dictionary_array,
    make_table,
    remap_codes,
    replace_columns,
    take_rows,
    to_arrow,
    to_numpy,
)
from laa3d_devkit.tables.schema.records import SCHEMA
from laa3d_devkit.tables.storage.image_paths import rebase_image_paths
from laa3d_devkit.tables.storage.store import Store
from laa3d_devkit.utils.typing import IntArray


@dataclass(frozen=True, eq=False)
class Labels:
    """Arrow tables (see `arrow.make_table`) whose columns are the schema's fields, in any order of rows.

    Columns that are unknown throughout may be left out. `frame.sequence`, `annotation.category`,
    `annotation.aircraft_type` and `aircraft_type.category` hold names. `annotation.frame` holds rows of
    `frame`, and `annotation.track_id` replaces the instance. `frame.labelled` is true unless given.
    `annotation.source_object_id` may give the source's id of the box's rigid model, which exports then use.
    """

    frame: Table
    annotation: Table | None = None
    sequence: Table | None = None
    """Optional metadata of the sequences."""
    aircraft_type: Table | None = None
    categories: Sequence[str] | None = None
    """The allowed classes, in order. None takes them from the annotations."""
    splits: Mapping[str, IntArray] = field(default_factory=dict)
    """The rows of `frame` in each split."""
    image_root: Path | None = None
    """The base directory of relative image paths. None is the root of the dataset that is written."""
    notes: Sequence[str] = ()
    """Inferences and assumptions made by the import; `laa3d info` shows them."""
    mesh_files: Mapping[str, Path] = field(default_factory=dict)
    """By aircraft type: a mesh file to copy into the dataset that is written."""
    locate_row: Callable[[str, int], str] | None = None
    """Names the file and line that a row of "frame" or "annotation" came from, for error messages."""


def read_labels(
    store: Store, frame_indices: IntArray | None = None, annotation_indices: IntArray | None = None
) -> Labels:
    """Convert `store` to `Labels`, optionally only the ascending `frame_indices` and `annotation_indices`."""
    is_unfiltered = frame_indices is None
    frame_indices = np.arange(store.row_counts["frame"]) if frame_indices is None else frame_indices
    annotation_indices = (
        store.get_child_indices("annotation", "frame", frame_indices)
        if annotation_indices is None
        else annotation_indices
    )
    new_frame_indices = np.full(store.row_counts["frame"], -1)
    new_frame_indices[frame_indices] = np.arange(len(frame_indices))
    sequences = (
        np.arange(store.row_counts["sequence"])
        if is_unfiltered
        else np.unique(store.get_column("frame", "sequence")[frame_indices])
    )
    splits = {name: new_frame_indices[rows] for name, rows in store.splits.items()}
    return Labels(
        frame=_denormalize_table(store, "frame", frame_indices, new_frame_indices),
        annotation=_denormalize_table(store, "annotation", annotation_indices, new_frame_indices),
        sequence=_denormalize_table(store, "sequence", sequences, new_frame_indices),
        aircraft_type=_denormalize_table(
            store, "aircraft_type", np.arange(store.row_counts["aircraft_type"]), new_frame_indices
        ),
        categories=store.categories,
        splits={name: rows[rows >= 0] for name, rows in splits.items() if is_unfiltered or (rows >= 0).any()},
        image_root=store.image_root,
        notes=store.manifest.notes,
    )


def _denormalize_table(store: Store, table: str, rows: IntArray, new_frame_indices: IntArray) -> Table:
    output_columns = {}
    for name, column in SCHEMA[table].items():
        if not store.has_column(table, name):
            continue
        array = store.get_arrow_column(table, name)
        array = array if len(rows) == len(array) else take_rows(array, rows)
        if column.refers_to == "frame":
            output_columns[name] = remap_codes(to_numpy(array), new_frame_indices)
        elif column.refers_to == "instance":
            ids = store.get_arrow_column("instance", "track_id").dictionary_encode()
            output_columns["track_id"] = make_dictionary_array(
                remap_codes(to_numpy(array), to_numpy(ids.indices)), ids.dictionary
            )
        elif column.refers_to:
            output_columns[name] = make_dictionary_array(
                to_numpy(array), store.get_arrow_column(column.refers_to, "name")
            )
        else:
            output_columns[name] = array
    return make_table(**output_columns)


def concatenate_labels(parts: Sequence[Labels], default_image_root: Path) -> Labels:
    """Concatenate `parts`, using `default_image_root` for those without an image root.

    Later rows of `sequence` and `aircraft_type` update earlier rows of the same name.
    """
    starts = {
        name: np.cumsum([0, *(len(getattr(part, name) or ()) for part in parts)]) for name in ("frame", "annotation")
    }
    roots = [part.image_root or default_image_root for part in parts]
    frames, image_root = rebase_image_paths([part.frame for part in parts], roots)
    annotations = [
        replace_columns(part.annotation, frame=to_numpy(part.annotation["frame"].cast(pa.int64())) + start)
        for part, start in zip(parts, starts["frame"], strict=False)
        if part.annotation is not None
    ]
    splits: dict[str, list[IntArray]] = {}
    for part, start in zip(parts, starts["frame"], strict=False):
        name_by_casefold = {str(name).casefold(): name for name in splits}
        for name, rows in part.splits.items():
            split_name = name if name in splits else name_by_casefold.get(str(name).casefold(), name)
            splits.setdefault(split_name, []).append(np.asarray(rows, np.int64) + start)

    def locate_row(table: str, row: int) -> str:
        index = int(starts[table].searchsorted(row, "right")) - 1
        return format_row_location(parts[index], table, row - int(starts[table][index]))

    category_lists = [part.categories for part in parts]
    return Labels(
        frame=_concatenate_tables(frames),
        annotation=_concatenate_tables(annotations),
        sequence=_concatenate_tables([part.sequence for part in parts]),
        aircraft_type=_concatenate_tables([part.aircraft_type for part in parts]),
        categories=None
        if None in category_lists
        else list(dict.fromkeys(name for names in category_lists for name in names or ())),
        splits={name: np.concatenate(rows) for name, rows in splits.items()},
        image_root=image_root,
        notes=list(dict.fromkeys(note for part in parts for note in part.notes)),
        mesh_files={name: path for part in parts for name, path in part.mesh_files.items()},
        locate_row=locate_row,
    )


def replace_annotations(labels: Labels, frame_indices: IntArray, new_labels: Labels, *, keep: bool = False) -> Labels:
    """Replace the annotations of `frame_indices` in `labels` with those of `new_labels`, or append them if `keep`.

    `new_labels.frame` has one row per frame index, whose columns overwrite the existing ones. Its other tables are
    appended.
    """
    frame, source_rows = labels.frame, np.arange(len(labels.frame))
    source_rows[frame_indices] = len(frame) + np.arange(len(frame_indices))
    for name, values in zip(new_labels.frame.schema.names, new_labels.frame.columns, strict=True):
        old = frame[name].chunks if name in frame.schema.names else [pa.nulls(len(frame), values.type)]
        frame = replace_columns(
            frame, **{name: take_rows(pa.chunked_array([*old, *values.chunks], values.type), source_rows)}
        )
    existing, added = labels.annotation, new_labels.annotation
    if existing is not None and not keep:
        existing = existing.filter(to_arrow(source_rows[to_numpy(existing["frame"])] < len(frame)))
    if added is not None:
        added = replace_columns(added, frame=frame_indices[to_numpy(added["frame"])])
    new_categories = [
        name
        for table in (added, new_labels.aircraft_type)
        if table is not None
        for name in dictionary_encode(table["category"])[1]
    ]
    return replace(
        labels,
        frame=frame,
        annotation=_concatenate_tables([existing, added]),
        sequence=_concatenate_tables([labels.sequence, new_labels.sequence]),
        aircraft_type=_concatenate_tables([labels.aircraft_type, new_labels.aircraft_type]),
        categories=None if labels.categories is None else [*labels.categories, *new_categories],
        notes=[*labels.notes, *new_labels.notes],
        locate_row=None,
    )


def build_split_table(splits: Mapping[str, IntArray]) -> Table:
    """Build the split table from `splits`, with one row per frame of each split."""
    codes = np.repeat(np.arange(len(splits)), [len(rows) for rows in splits.values()])
    return make_table(
        name=make_dictionary_array(codes, list(splits)), frame=np.concatenate([*splits.values(), np.arange(0)])
    )


def format_row_location(labels: Labels, table: str, row: int) -> str:
    """Return the source location of `row` of `table` in `labels`, as the prefix of an error message."""
    if table not in ("frame", "annotation"):
        return f"The {table} {getattr(labels, table)['name'][row].as_py()!r}"
    if labels.locate_row is not None:
        return labels.locate_row(table, row)
    if table == "frame":
        return f"Frame {labels.frame['sequence'][row]}/{labels.frame['number'][row]}"
    frames = to_numpy(getattr(labels, table)["frame"].cast(pa.int64()))
    return f"{format_row_location(labels, 'frame', int(frames[row]))}, box {np.sum(frames[:row] == frames[row])}"


def _concatenate_tables(tables: Sequence[Table | None]) -> Table | None:
    def decode_dictionaries(table: Table) -> Table:
        arrow_types = [
            pa.string() if pa.types.is_dictionary(arrow_type) else arrow_type for arrow_type in table.schema.types
        ]
        return table.cast(pa.schema(zip(table.schema.names, arrow_types, strict=True)))

    decoded_tables = [decode_dictionaries(table) for table in tables if table is not None]
    return pa.concat_tables(decoded_tables, promote_options="permissive") if decoded_tables else None
