"""Build the stored tables from `Labels`: validate every value, resolve names to row indices, and sort."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NoReturn

import numpy as np
import pyarrow as pa

from laa3d_devkit.errors import LAA3DError
from laa3d_devkit.geometry.rotations import normalize
from laa3d_devkit.tables import arrow
from laa3d_devkit.tables.arrow import (
    Arrow,
    Table,
    dictionary_encode,
    get_valid_mask,
    make_dictionary_array,
    remap_codes,
    take_rows,
    to_arrow,
    to_numpy,
)
from laa3d_devkit.tables.schema.column import DEFAULT_CATEGORIES, Column
from laa3d_devkit.tables.schema.flat_columns import SPLIT_SEPARATOR
from laa3d_devkit.tables.schema.records import SCHEMA
from laa3d_devkit.tables.storage.label_tables import Labels, build_split_table, format_row_location
from laa3d_devkit.utils.arrays import find_first_true, mark_run_starts
from laa3d_devkit.utils.text import format_suggestion
from laa3d_devkit.utils.typing import BoolArray, IntArray

Fields = dict[str, Arrow]

_NAME_COLUMN = Column("text", "")
_LABELS_SCHEMA = {
    table: {
        "track_id" if name == "instance" else name: (
            replace(_NAME_COLUMN, nullable=column.nullable) if column.refers_to not in ("", "frame") else column
        )
        for name, column in SCHEMA[table].items()
    }
    for table in ("aircraft_type", "sequence", "frame", "annotation")
}
_LABELS_SCHEMA["frame"]["labelled"] = replace(SCHEMA["frame"]["labelled"], nullable=True)
_LABELS_SCHEMA["annotation"]["source_object_id"] = Column("integer", "", rule="not negative")
_ALL_OR_NONE_FIELDS = (("fx", "fy", "cx", "cy"), ("image_width", "image_height"))


def build_tables(labels: Labels) -> dict[str, Table]:
    """Build the stored tables of `labels`. Raise `LAA3DError` with the location of the first invalid row."""
    frame, annotation = _validate_table(labels, "frame"), _validate_table(labels, "annotation")
    _check_box_geometry(labels, annotation)
    _check_frames(labels, frame, annotation)
    categories = resolve_category_names(labels)
    annotation["category"] = _resolve_categories(labels, "annotation", annotation["category"], categories)
    sequence, frame["sequence"] = _resolve_names(_validate_table(labels, "sequence"), frame["sequence"])

    sequences, numbers = to_numpy(frame["sequence"]), to_numpy(frame["number"])
    order = np.lexsort((numbers, sequences))
    if (duplicate := find_first_true(~mark_run_starts(sequences[order], numbers[order]))) is not None:
        token = f"{sequence['name'][sequences[order[duplicate]]]}/{numbers[order[duplicate]]}"
        _raise_row_error(
            labels, "frame", order[duplicate], f"the dataset has a frame {token} already. Give it another number"
        )
    new_frame_indices = np.empty(len(order), np.int64)
    new_frame_indices[order] = np.arange(len(order))

    old_frames = to_numpy(annotation["frame"])
    instance = _build_instances(annotation, sequences[old_frames])
    aircraft_type = _build_aircraft_types(labels, annotation, categories)
    annotation["frame"] = to_arrow(new_frame_indices[old_frames])
    annotation_order = np.argsort(new_frame_indices[old_frames], kind="stable")
    annotation_table = build_stored_table("annotation", annotation, annotation_order)
    if "source_object_id" in annotation:  # `add_export_ids` replaces this column
        object_ids = take_rows(annotation["source_object_id"], annotation_order)
        annotation_table = annotation_table.append_column("source_object_id", object_ids)
    return {
        "category": build_stored_table("category", {"name": pa.array(categories, pa.string())}),
        "aircraft_type": build_stored_table("aircraft_type", aircraft_type),
        "sequence": build_stored_table("sequence", sequence),
        "frame": build_stored_table("frame", frame, order),
        "instance": build_stored_table("instance", instance),
        "annotation": annotation_table,
        "split": _build_splits(labels, new_frame_indices),
    }


def resolve_category_names(labels: Labels) -> list[str]:
    """Return the classes that `labels` declare; else the defaults if they cover the annotations; else those used."""
    names = labels.categories
    if names is None:
        tables = [table for table in (labels.annotation, labels.aircraft_type) if table is not None]
        used_names = sorted(
            {
                name
                for table in tables
                if "category" in table.schema.names
                for name in dictionary_encode(table["category"])[1]
            }
        )
        casefolded = {name.casefold() for name in used_names}
        defaults = [name for name in DEFAULT_CATEGORIES if name.casefold() in casefolded]
        names = DEFAULT_CATEGORIES if len(defaults) == len(casefolded) else [*defaults, *used_names]
    name_by_casefold: dict[str, str] = {}
    for name in names:
        name_by_casefold.setdefault(name.casefold(), name)
    return list(name_by_casefold.values())


def _raise_row_error(labels: Labels, table: str, row: int | np.integer, message: str) -> NoReturn:
    raise LAA3DError(f"{format_row_location(labels, table, int(row))}: {message}.")


def _validate_table(labels: Labels, table: str) -> Fields:
    """Cast the columns of one table of `labels` to their declared types, and validate every value."""
    input_table, schema = getattr(labels, table), _LABELS_SCHEMA[table]
    names = [] if input_table is None else input_table.schema.names
    for name in names:
        if name not in schema:
            raise LAA3DError(f"The {table} table has no field {name!r}. {format_suggestion(name, list(schema))}")
    fields = {}
    for name, column in schema.items():
        if name not in names and column.nullable:
            continue
        array = arrow.combine_chunks(input_table[name]) if name in names else pa.nulls(len(input_table or ()))
        try:
            if not (column.logical_type == "text" and pa.types.is_dictionary(array.type)):
                array = pa.nulls(len(array), column.type) if array.type == pa.null() else array.cast(column.type)
        except pa.ArrowException as error:
            raise LAA3DError(f"The {table}'s {name} must be of the type {column.type}: {error}") from error
        is_invalid = ~get_valid_mask(array) & (not column.nullable)
        if column.is_numeric:
            is_invalid = column.find_invalid_rows(to_numpy(array), get_valid_mask(array))
        elif column.logical_type == "text" and not column.nullable:
            codes, strings = dictionary_encode(array)
            is_invalid = remap_codes(codes, [bool(text.strip()) for text in strings]) <= 0
        if (row := find_first_true(is_invalid)) is not None:
            label = f"{name} ({', '.join(column.parts)})" if column.parts else name
            value = array[row].as_py()
            message = (
                f"is {value}, but must be {column.constraint_description}"
                if value is not None and column.is_numeric
                else "is missing"
            )
            _raise_row_error(labels, table, row, f"{label} {message}")
        if column.rule == "a rotation":
            values = to_numpy(array)
            quaternions = normalize(values[:, -4:])
            array = to_arrow(quaternions if values.shape[1] == 4 else np.hstack([values[:, :-4], quaternions]))
        fields[name] = array
    return fields


def _check_box_geometry(labels: Labels, annotation: Fields) -> None:
    """Require a center and a size in all annotations, or in none of them and a 2D box of positive area in each."""
    has_center, has_size, has_box2d = (
        get_valid_mask(annotation[name]) if name in annotation else np.zeros(len(annotation["frame"]), bool)
        for name in ("center", "size", "box2d")
    )
    if has_center.any() or has_size.any() or not has_box2d.any():
        if (row := find_first_true(~(has_center & has_size))) is not None:
            message = "size (length, width, height) is missing" if has_center[row] else "center (x, y, z) is missing"
            is_2d_row = ~has_center & ~has_size & has_box2d
            if is_2d_row[row]:
                message += (
                    ". A dataset has 3D boxes throughout or 2D boxes alone. Keep the two in separate datasets; "
                    "`laa3d-baselines train --also` trains on both"
                )
            _raise_row_error(labels, "annotation", row, message)
        return
    box2d = to_numpy(annotation["box2d"])
    if (row := find_first_true(~(box2d[:, 2:] > box2d[:, :2]).all(axis=1))) is not None:
        problem = f"is {box2d[row].tolist()}, but needs x1 < x2 and y1 < y2" if has_box2d[row] else "is missing"
        _raise_row_error(labels, "annotation", row, f"box2d (x1, y1, x2, y2) {problem}")


def _check_frames(labels: Labels, frame: Fields, annotation: Fields) -> None:
    frame_count = len(frame["number"])

    def has_value(name: str) -> BoolArray:
        return get_valid_mask(frame[name]) if name in frame else np.zeros(frame_count, bool)

    for group in _ALL_OR_NONE_FIELDS:
        is_present = np.array([has_value(name) for name in group])
        if (row := find_first_true(is_present.any(axis=0) & ~is_present.all(axis=0))) is not None:
            missing = group[is_present[:, row].argmin()]
            _raise_row_error(labels, "frame", row, f"{missing} is missing. Give all of {', '.join(group)}, or none")
    is_labeled = ~has_value("labelled") | (to_numpy(frame["labelled"]) if "labelled" in frame else True)
    frame["labelled"] = to_arrow(is_labeled)
    frames = to_numpy(annotation["frame"])
    if len(frames) and not 0 <= frames.min() <= frames.max() < frame_count:
        raise LAA3DError(f"annotation.frame must hold rows of the frame table, from 0 to {frame_count - 1}.")
    if (row := find_first_true(~is_labeled[frames])) is not None:
        _raise_row_error(labels, "annotation", row, "its frame is marked as not labelled. Remove the box or the mark")


def _resolve_categories(labels: Labels, table: str, names: Arrow, categories: Sequence[str]) -> Arrow:
    codes, distinct_names = dictionary_encode(names)
    index_by_name = {name.casefold(): row for row, name in enumerate(categories)}
    rows = remap_codes(codes, [index_by_name.get(name.casefold(), -1) for name in distinct_names])
    if (row := find_first_true((rows < 0) & (codes >= 0))) is not None:
        name = distinct_names[codes[row]]
        _raise_row_error(
            labels, table, row, f"the category {name!r} is not declared. {format_suggestion(name, categories)[:-1]}"
        )
    return to_arrow(rows)


def _resolve_names(declared: Fields, references: Arrow) -> tuple[Fields, Arrow]:
    """Return a sorted table with one row per declared or referenced name, and `references` as row indices.

    If a name is declared more than once, each field takes its last non-null value.
    """
    (declared_codes, declared_names), (codes, names) = (
        dictionary_encode(declared["name"]),
        dictionary_encode(references),
    )
    all_names = sorted({*declared_names, *names})
    index_by_name = {name: row for row, name in enumerate(all_names)}
    declared_rows = remap_codes(declared_codes, [index_by_name[name] for name in declared_names])
    fields = {"name": pa.array(all_names, pa.string())}
    for name, array in declared.items():
        source_rows, valid_rows = np.full(len(all_names), -1), np.flatnonzero(get_valid_mask(array))
        np.maximum.at(source_rows, declared_rows[valid_rows], valid_rows)
        fields.setdefault(name, take_rows(array, source_rows))
    return fields, to_arrow(remap_codes(codes, [index_by_name[name] for name in names]))


def _build_aircraft_types(labels: Labels, annotation: Fields, categories: Sequence[str]) -> Fields:
    declared = _validate_table(labels, "aircraft_type")
    if "category" in declared:
        declared["category"] = _resolve_categories(labels, "aircraft_type", declared["category"], categories)
    type_names = annotation.get("aircraft_type", pa.nulls(len(annotation["frame"]), pa.string()))
    fields, annotation["aircraft_type"] = _resolve_names(declared, type_names)
    annotated_categories = np.full(len(fields["name"]) + 1, -1)  # the last takes the annotations without a type
    annotated_categories[to_numpy(annotation["aircraft_type"])] = to_numpy(annotation["category"])
    declared_categories = to_numpy(fields["category"]) if "category" in fields else annotated_categories[:-1]
    return fields | {
        "category": to_arrow(np.where(declared_categories < 0, annotated_categories[:-1], declared_categories))
    }


def _build_instances(annotation: Fields, sequences: IntArray) -> Fields:
    """Build one sorted row per sequence, track id and class, and set `annotation["instance"]` in place."""
    codes, ids = dictionary_encode(annotation.pop("track_id", pa.nulls(len(sequences), pa.string())))
    # Shorter ids first, so that 2 comes before 10.
    id_order = sorted(range(len(ids)), key=lambda code: (len(ids[code]), ids[code]))
    tracked_rows = np.flatnonzero(codes >= 0)
    categories = to_numpy(annotation["category"])[tracked_rows]
    shape = (sequences.max(initial=0) + 1, len(ids) + 1, categories.max(initial=0) + 1)
    keys = np.ravel_multi_index(
        (sequences[tracked_rows], remap_codes(codes[tracked_rows], np.argsort(id_order)), categories), shape
    )
    distinct = np.sort(to_numpy(to_arrow(keys).unique()))
    instances = np.full(len(codes), -1)
    instances[tracked_rows] = distinct.searchsorted(keys)
    annotation["instance"] = to_arrow(instances)
    sequence, rank, category = np.unravel_index(distinct, shape)
    track_id = make_dictionary_array(rank, [ids[code] for code in id_order])
    return {"sequence": to_arrow(sequence), "track_id": track_id, "category": to_arrow(category)}


def _build_splits(labels: Labels, new_frame_indices: IntArray) -> Table:
    for name in labels.splits:
        if not isinstance(name, str) or not name.strip() or SPLIT_SEPARATOR in name:
            raise LAA3DError(f"{name!r} cannot name a split: expected a non-empty string without {SPLIT_SEPARATOR!r}.")
    standard_order = {name: index for index, name in enumerate(("train", "val", "test"))}
    names = sorted(labels.splits, key=lambda name: (standard_order.get(name, len(standard_order)), name))
    frames = {name: new_frame_indices[np.asarray(labels.splits[name], np.int64)] for name in names}
    return build_split_table({name: np.flatnonzero(np.bincount(frames[name])) for name in names})


def build_stored_table(table: str, fields: Fields, order: IntArray | None = None) -> Table:
    """Build `table` from the `fields` that are not all null, with its rows in `order`.

    Columns are in schema order, and numeric buffers hold NaN or -1 at each null.
    """
    needs_reordering = order is not None and bool(np.any(order[1:] < order[:-1]))
    stored_columns = {}
    for name, column in SCHEMA[table].items():
        array = fields.get(name)
        if array is None or (column.nullable and array.null_count == len(array)):
            continue
        array = (take_rows(array, order) if needs_reordering and order is not None else array).cast(column.type)
        if array.null_count and column.is_numeric and column.logical_type != "flag":
            array = to_arrow(to_numpy(array))
        stored_columns[name] = array
    return arrow.make_table(**stored_columns)
