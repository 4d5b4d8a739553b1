"""`ParsedTable`: a user's table with normalized column names and types, and the source location of each row."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import pyarrow as pa

from laa3d_devkit.errors import LAA3DError, log_warning
from laa3d_devkit.tables.arrow import Arrow, Table, combine_chunks, take_rows, to_numpy
from laa3d_devkit.tables.parsing import cell_values
from laa3d_devkit.tables.parsing.column_names import check_unused_columns, normalize_column_name, resolve_box_column
from laa3d_devkit.tables.parsing.readers import (
    RowLocator,
    format_row_index,
    get_input_format,
    read_table_file,
    to_arrow_table,
)
from laa3d_devkit.tables.schema.column import Column
from laa3d_devkit.tables.schema.flat_columns import COLUMN_TYPES
from laa3d_devkit.utils.arrays import find_first_true
from laa3d_devkit.utils.files import resolve_path
from laa3d_devkit.utils.parallel import make_block_slices, map_in_threads
from laa3d_devkit.utils.text import format_list
from laa3d_devkit.utils.typing import FloatArray, IntArray

_QUATERNION_HINT = " The rotation is a quaternion: geometry.yaw_pitch_roll_deg_to_quaternion makes one from angles."


@dataclass(frozen=True, eq=False)
class ParsedTable:
    """Typed columns: numbers are float64, strings are dictionary arrays, and `frame` is int64 or string."""

    columns: dict[str, Arrow]
    row_count: int
    name: str
    """The file path, or a description of an in-memory table."""
    locate_row: RowLocator = format_row_index
    directory: Path | None = None
    """The base directory of relative image paths. None for an in-memory table."""

    def __contains__(self, name: str) -> bool:
        return name in self.columns

    def __getitem__(self, name: str) -> Arrow:
        return combine_chunks(self.columns[name])

    def format_location(self, row: int) -> str:
        """Return the file name and the location of `row` in it."""
        return f"{self.name}, {self.locate_row(row)}"

    def raise_row_error(self, row: int, message: str) -> NoReturn:
        """Raise `LAA3DError` with `message`, prefixed with the location of `row`."""
        raise LAA3DError(f"{self.format_location(row)}: {message.rstrip('.')}{'' if message.endswith('?') else '.'}")

    def take_rows(self, rows: IntArray, names: Iterable[str]) -> ParsedTable:
        """Return `rows` of the columns `names`. Errors still report the original locations."""
        columns = {name: take_rows(self[name], rows) for name in names if name in self}
        return ParsedTable(columns, len(rows), self.name, lambda row: self.locate_row(int(rows[row])), self.directory)

    def require_columns(self, names: Iterable[str]) -> None:
        """Raise `LAA3DError` if any of the columns `names` is missing."""
        if missing := [name for name in names if name not in self]:
            hint = _QUATERNION_HINT if "qw" in missing else ""
            raise LAA3DError(f"{self.name} needs the columns {format_list(missing, 20)}. Add or rename them.{hint}")

    def stack_columns(self, names: Collection[str]) -> FloatArray:
        """Stack the numeric columns `names` into an (N, k) array, with NaN for empty cells and missing columns."""
        parts = [to_numpy(self[name]) if name in self else np.broadcast_to(np.nan, self.row_count) for name in names]
        vectors = np.empty((self.row_count, len(names)))
        map_in_threads(
            lambda rows: np.stack([part[rows] for part in parts], axis=1, out=vectors[rows]),
            make_block_slices(self.row_count),
        )
        return vectors

    def read_validated_field(self, name: str, column: Column) -> FloatArray:
        """Return the (N,) or (N, k) values of the field `name`, after validating them against `column`."""
        column_names = column.parts or (name,)
        values = self.stack_columns(column_names)
        is_present = np.asarray(~np.isnan(values).all(axis=1)) if column.nullable else np.ones(self.row_count, bool)
        if (row := find_first_true(column.find_invalid_rows(values, is_present))) is not None:
            actual = ", ".join(
                f"{column_name} = {value:g}" for column_name, value in zip(column_names, values[row], strict=True)
            )
            self.raise_row_error(
                row,
                f"the {name} must be {column.constraint_description}, but {actual.replace('= nan', 'is empty or NaN')}",
            )
        return values if column.parts else values[:, 0]


@dataclass(frozen=True)
class TableSpec:
    """The expected columns of a table format. The default is the box table."""

    column_types: Mapping[str, str] = field(default_factory=lambda: COLUMN_TYPES)
    """The logical type of each column. A "time" is a number, or a timestamp that is converted to Unix seconds."""
    resolve_name: Callable[[str], str] = normalize_column_name
    """Maps a column name in a file to its key in `column_types`."""
    example_header: str = "sequence,frame,category,x,y,z,length,width,height,qw,qx,qy,qz"
    """A header, for the error about a file without one."""
    table_description: str = "box table"


BOX_TABLE_SPEC = TableSpec(resolve_name=resolve_box_column)


def read_parsed_table(source: Any, used_columns: Collection[str], spec: TableSpec = BOX_TABLE_SPEC) -> ParsedTable:
    """Parse `source`, a path or an in-memory table, by `spec`. Warn about and drop columns outside `used_columns`."""
    if not isinstance(source, str | os.PathLike):
        return parse_table(to_arrow_table(source), used_columns, "The table", spec=spec)
    path = resolve_path(source)
    table, locate_row = read_table_file(
        path, lambda name: spec.resolve_name(name) in spec.column_types, spec.example_header, spec.table_description
    )
    escaped = get_input_format(path) in ("CSV", "workbook")
    return parse_table(table, used_columns, str(source), locate_row, path.parent, escaped=escaped, spec=spec)


def parse_table(
    table: Table,
    used_columns: Collection[str],
    name: str,
    locate_row: RowLocator = format_row_index,
    directory: Path | None = None,
    *,
    escaped: bool = False,
    spec: TableSpec = BOX_TABLE_SPEC,
) -> ParsedTable:
    """Normalize the column names and types of `table`.

    Args:
        table: The Arrow table as it was read.
        used_columns: The columns to keep.
        name: The source's name in error messages.
        locate_row: Maps a row index to its location in the source.
        directory: The base directory of relative image paths.
        escaped: Whether to remove the quote that `write_csv` puts before formulas.
        spec: The expected columns.
    """
    parsed_table = ParsedTable({}, table.num_rows, name, locate_row, directory)
    input_columns, unused = {}, {}
    for source_name, column in zip(table.schema.names, table.columns, strict=True):
        column_name = spec.resolve_name(source_name)
        if column_name in input_columns:
            source_names = [
                repr(other_name) for other_name in table.schema.names if spec.resolve_name(other_name) == column_name
            ]
            raise LAA3DError(f"{name} has two columns named {column_name}: {format_list(source_names)}. Keep one.")
        if column_name in used_columns:
            input_columns[column_name] = (
                cell_values.dates_to_seconds(column, column_name, parsed_table.raise_row_error)
                if spec.column_types[column_name] == "time"
                else column
            )
        elif column_name and column.null_count < len(column):
            unused[source_name] = column
    if spec is BOX_TABLE_SPEC:
        check_unused_columns(name, unused, used_columns, input_columns)
    if unused:
        log_warning(f"{name}: these columns are not used: {format_list(unused, 30)}.")

    numeric = {
        column_name: column
        for column_name, column in input_columns.items()
        if spec.column_types[column_name] in ("number", "vector", "time")
        or (spec.column_types[column_name] == "integer" and not pa.types.is_signed_integer(column.type))
        or (spec.column_types[column_name] == "id" and pa.types.is_floating(column.type))
    }
    for column_name, column in (
        input_columns | cell_values.parse_numbers(numeric, parsed_table.raise_row_error)
    ).items():
        if spec.column_types[column_name] in ("integer", "id") and column_name in numeric:
            column = cell_values.parse_integers(column, column_name, parsed_table.raise_row_error)
        elif spec.column_types[column_name] in ("integer", "id") and pa.types.is_signed_integer(column.type):
            column = column if column.type == pa.int64() else column.cast(pa.int64())
        elif spec.column_types[column_name] == "flag":
            column = cell_values.parse_booleans(column, column_name, parsed_table.raise_row_error)
        elif column_name not in numeric:
            column = cell_values.parse_names(
                cell_values.join_nested_cells(column, column_name),
                column_name,
                parsed_table.raise_row_error,
                escaped=escaped,
            )
        parsed_table.columns[column_name] = column
    return parsed_table
