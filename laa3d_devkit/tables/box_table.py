"""Convert between `Labels` and the box table: one row per box, or one with empty box cells for an empty frame."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from laa3d_devkit.errors import LAA3DError
from laa3d_devkit.tables.arrow import (
    Arrow,
    Table,
    dictionary_encode,
    get_valid_mask,
    make_dictionary_array,
    make_table,
    remap_codes,
    take_rows,
    to_arrow,
    to_numpy,
)
from laa3d_devkit.tables.parsing.cell_values import clear_untracked_ids
from laa3d_devkit.tables.parsing.frame_numbers import derive_frame_numbers, parse_integer
from laa3d_devkit.tables.parsing.parsed_table import ParsedTable, read_parsed_table
from laa3d_devkit.tables.schema.flat_columns import COLUMN_TYPES, FLAT_COLUMNS, SPLIT_SEPARATOR
from laa3d_devkit.tables.schema.records import SCHEMA
from laa3d_devkit.tables.storage.label_tables import Labels
from laa3d_devkit.utils.arrays import concatenate_ranges, find_first_true, mark_run_starts
from laa3d_devkit.utils.typing import AnyArray, BoolArray, IntArray

LABEL_COLUMNS = tuple(name for name in COLUMN_TYPES if name not in ("score", "range_std_m", "step", "token"))

_NUMERIC_FRAME_ID = re.compile(r"-[\d.,]+|\d+[.,]\d+([eE][+-]\d+)?|[1-9]\d{0,2}([\s'.,]\d{3})+")
_BOX_COLUMNS = ("category", "x", "y", "z", "length", "width", "height")
_BOX2D_COLUMNS = FLAT_COLUMNS["annotation"]["box2d"]
_REQUIRED_OUTPUT_COLUMNS = (
    "sequence",
    "frame",
    *_BOX_COLUMNS,
    "qw",
    "qx",
    "qy",
    "qz",
    "fx",
    "fy",
    "cx",
    "cy",
    "image_width",
    "image_height",
)


def read_label_table(source: Any) -> Labels:
    """Read the labels in the box table `source`: a file, or an Arrow, pandas or polars table."""
    return build_labels(read_parsed_table(source, LABEL_COLUMNS))


def build_labels(parsed_table: ParsedTable) -> Labels:
    """Group the rows of `parsed_table` into sequences, frames and annotations."""
    if not parsed_table.row_count:
        raise LAA3DError(f"{parsed_table.name} has no rows. Give it one for each box, or for each frame without any.")
    is_2d = "x1" in parsed_table and not any(name in parsed_table for name in ("x", "y", "z", "length"))
    parsed_table.require_columns(("sequence", "frame", *(("category", *_BOX2D_COLUMNS) if is_2d else _BOX_COLUMNS)))
    for name in ("sequence", "frame"):
        if (row := find_first_true(~get_valid_mask(parsed_table[name]))) is not None:
            parsed_table.raise_row_error(row, f"{name} is empty. Every row needs its sequence and its frame")
    sequences = dictionary_encode(parsed_table["sequence"])[0]
    numbers, source_ids = _parse_frame_numbers(parsed_table, sequences)
    order = np.lexsort((numbers, sequences))
    starts = mark_run_starts(sequences[order], numbers[order])
    frames = np.empty(parsed_table.row_count, np.int64)
    frames[order] = np.cumsum(starts) - 1
    first_rows = order[starts]

    frame = {"sequence": take_rows(parsed_table["sequence"], first_rows), "number": numbers[first_rows]}
    frame["source_id"] = None if source_ids is None else take_rows(source_ids, first_rows)
    frame |= _read_group_fields(parsed_table, "frame", frames)
    sequence = _read_group_fields(parsed_table, "sequence", sequences)

    fields = {
        name: column_names
        for name, column_names in FLAT_COLUMNS["annotation"].items()
        if any(column_name in parsed_table for column_name in column_names) and not (is_2d and name == "size")
    }
    geometry_columns = _BOX2D_COLUMNS if is_2d else (*_BOX_COLUMNS[1:], *_BOX2D_COLUMNS)
    presence_masks = [_get_presence_mask(parsed_table[name]) for name in geometry_columns if name in parsed_table]
    box_rows = np.flatnonzero(np.logical_or.reduce([*presence_masks, get_valid_mask(parsed_table["category"])]))
    annotation = {name: _read_field(parsed_table, "annotation", name, box_rows) for name in fields}
    track_id = (
        clear_untracked_ids(take_rows(parsed_table["track_id"], box_rows)) if "track_id" in parsed_table else None
    )
    annotation |= {"frame": frames[box_rows], "track_id": track_id}
    return Labels(
        frame=make_table(**frame),
        annotation=make_table(**annotation),
        sequence=make_table(**sequence),
        splits=_parse_splits(parsed_table, frames),
        image_root=parsed_table.directory,
        locate_row=lambda table, row: parsed_table.format_location(
            int((first_rows if table == "frame" else box_rows)[row])
        ),
    )


def _parse_frame_numbers(parsed_table: ParsedTable, sequences: IntArray) -> tuple[IntArray, Arrow | None]:
    """Return each row's frame number, and its source id if the frame cell is not a plain integer."""
    if parsed_table["frame"].type == pa.int64():
        return to_numpy(parsed_table["frame"]), None
    codes, ids = dictionary_encode(parsed_table["frame"])
    for code, text in enumerate(ids):
        if _NUMERIC_FRAME_ID.fullmatch(text) and parse_integer(text) < 0:
            message = f"frame is {text}, but must be an integer >= 0 without separators, or a name"
            parsed_table.raise_row_error(int(np.argmax(codes == code)), message)
    numbers = [parse_integer(text) for text in ids]
    source_id_codes = [code if numbers[code] < 0 or re.match("0[0-9]", text) else -1 for code, text in enumerate(ids)]
    row_numbers = remap_codes(codes, numbers) if min(numbers) >= 0 else derive_frame_numbers(sequences, codes, ids)
    return row_numbers, make_dictionary_array(remap_codes(codes, source_id_codes), ids)


def _get_presence_mask(column: Arrow) -> BoolArray:
    return ~np.isnan(to_numpy(column)) if column.type == pa.float64() else get_valid_mask(column)


def _to_comparable_array(column: Arrow) -> AnyArray:
    return dictionary_encode(column)[0] if pa.types.is_dictionary(column.type) else to_numpy(column)


def _read_group_fields(parsed_table: ParsedTable, table: str, groups: IntArray) -> dict[str, Any]:
    """Read the fields that must be equal in all rows of a frame or a sequence. Some rows may leave them empty."""
    fields = {}
    for name, column_names in FLAT_COLUMNS[table].items():
        present = [
            column_name for column_name in column_names if column_name in parsed_table and column_name != "frame"
        ]
        if not present:
            continue
        source_rows = np.full(groups.max() + 1, -1)
        filled_rows = np.flatnonzero(
            np.logical_or.reduce([_get_presence_mask(parsed_table[column_name]) for column_name in present])
        )
        source_rows[groups[filled_rows[::-1]]] = filled_rows[::-1]
        for column_name in present:
            values = _to_comparable_array(parsed_table[column_name])
            row_values, first_values = values[filled_rows], values[source_rows[groups[filled_rows]]]
            if (
                conflict := find_first_true(
                    (row_values != first_values) & ((row_values == row_values) | (first_values == first_values))
                )
            ) is not None:
                row, other = int(filled_rows[conflict]), int(source_rows[groups[filled_rows[conflict]]])
                cells = parsed_table[column_name]
                parsed_table.raise_row_error(
                    row,
                    f"{column_name} is {cells[row]}, but {cells[other]} in {parsed_table.locate_row(other)}. "
                    f"The rows of one {table} must agree on it",
                )
        fields[name] = _read_field(parsed_table, table, name, source_rows)
    return fields


def _read_field(parsed_table: ParsedTable, table: str, name: str, rows: IntArray) -> Any:
    column, column_names = SCHEMA[table][name], FLAT_COLUMNS[table][name]
    if column.logical_type == "tags":
        return pa.array([_parse_tags(parsed_table, row) for row in rows.tolist()], column.type)
    if column.logical_type == "number":
        return to_numpy(take_rows(parsed_table[column_names[0]], rows))
    if column.logical_type != "vector":
        return take_rows(parsed_table[column_names[0]], rows)
    if name != "distortion":
        parsed_table.require_columns(column_names)
    values = parsed_table.stack_columns(column_names)[rows]
    values[rows < 0] = np.nan
    if name == "distortion":  # omitted trailing distortion coefficients are zero
        values[np.isnan(values) & ~np.isnan(values).all(axis=1, keepdims=True)] = 0
    return values


def _parse_tags(parsed_table: ParsedTable, row: int) -> dict[str, str] | None:
    try:
        return None if row < 0 else msgspec.json.decode(parsed_table["tags"][row].as_py(), type=dict[str, str])
    except (msgspec.DecodeError, RecursionError):
        parsed_table.raise_row_error(row, 'tags must be a JSON object of strings, such as {"site": "harbor"}')


def _parse_splits(parsed_table: ParsedTable, frames: IntArray) -> dict[str, IntArray]:
    if "split" not in parsed_table:
        return {}
    codes, cells = dictionary_encode(parsed_table["split"])
    members: dict[str, list[int]] = {}
    name_by_casefold: dict[str, str] = {}
    for code, cell in enumerate(cells):
        for name in filter(None, map(str.strip, cell.split(SPLIT_SEPARATOR))):
            members.setdefault(name_by_casefold.setdefault(name.casefold(), name), []).append(code)
    return {name: np.unique(frames[np.isin(codes, cell_codes)]) for name, cell_codes in members.items()}


def labels_to_table(labels: Labels) -> Table:
    """Convert `labels` to a box table. Annotations must be sorted by frame, as `read_labels` returns them."""
    annotation = make_table(frame=np.arange(0)) if labels.annotation is None else labels.annotation
    counts = np.bincount(to_numpy(annotation["frame"]), minlength=len(labels.frame))
    frames = np.repeat(np.arange(len(counts)), np.maximum(counts, 1))
    starts = np.where(counts > 0, np.cumsum(counts) - counts, -1)
    rows = {"frame": frames, "annotation": concatenate_ranges(starts, starts + np.maximum(counts, 1))}
    source_tables = {"frame": labels.frame, "annotation": annotation}
    flat_columns = {"sequence": take_rows(labels.frame["sequence"], frames)}
    if labels.sequence is not None:
        codes, names = dictionary_encode(labels.frame["sequence"])
        index_by_name = {name: row for row, name in enumerate(labels.sequence["name"].to_pylist())}
        rows["sequence"] = remap_codes(codes, [index_by_name.get(name, -1) for name in names])[frames]
        source_tables["sequence"] = labels.sequence
    for table, source_table in source_tables.items():
        for name, column_names in (FLAT_COLUMNS[table] | {"track_id": ("track_id",)}).items():
            if name in source_table.schema.names and column_names != ("sequence",):
                flat_columns |= flatten_field(source_table[name], column_names, rows[table])
    if labels.frame.num_rows and "labelled" in flat_columns and to_numpy(flat_columns["labelled"]).all():
        del flat_columns["labelled"]
    if labels.splits:
        flat_columns["split"] = take_rows(build_split_column(labels.splits, len(counts)), frames)
    for name in _REQUIRED_OUTPUT_COLUMNS:
        flat_columns.setdefault(name, pa.nulls(len(frames), pa.string() if name == "category" else pa.float64()))
    return make_table(**{name: flat_columns[name] for name in (*_REQUIRED_OUTPUT_COLUMNS, *flat_columns)})


def flatten_field(column: Arrow, column_names: tuple[str, ...], rows: IntArray) -> dict[str, Arrow]:
    """Split `rows` of `column` into the flat columns `column_names`. An index of -1 gives null."""
    if pa.types.is_map(column.type):
        json_strings = [msgspec.json.encode(dict(pairs)).decode() if pairs else None for pairs in column.to_pylist()]
        column = pa.array(json_strings, pa.string()).dictionary_encode()
    if len(column_names) == 1:
        return {column_names[0]: take_rows(column, rows)}
    parts = to_numpy(column).T
    return {
        column_name: to_arrow(np.append(part, np.nan)[rows])
        for column_name, part in zip(column_names, parts, strict=True)
    }


def build_split_column(splits: Mapping[str, IntArray], frame_count: int) -> Arrow:
    """Return for each of `frame_count` frames the names of its `splits`, joined into one string."""
    codes, cells = np.zeros(frame_count, np.int64), [""]
    for name, rows in splits.items():
        previous_codes, codes[rows] = np.unique(codes[rows], return_inverse=True)
        codes[rows] += len(cells)
        cells += [f"{cells[code]}{SPLIT_SEPARATOR if code else ''}{name}" for code in previous_codes]
    return make_dictionary_array(codes - 1, cells[1:])
