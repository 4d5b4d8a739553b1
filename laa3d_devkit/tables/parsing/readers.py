"""Read flat tables from Parquet, Arrow, CSV and JSON files, and from other libraries' tables."""

from __future__ import annotations

import math
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from laa3d_devkit.errors import LAA3DError
from laa3d_devkit.tables.arrow import Arrow, Table
from laa3d_devkit.tables.parsing.cell_values import to_python_scalar
from laa3d_devkit.utils.arrays import tensor_to_numpy
from laa3d_devkit.utils.files import read_text, translate_read_errors

FORMAT_BY_SUFFIX = {
    **dict.fromkeys((".parquet", ".pq"), "Parquet"),
    **dict.fromkeys((".arrow", ".feather", ".ipc"), "Arrow"),
    **dict.fromkeys((".csv", ".tsv", ".txt"), "CSV"),
    **dict.fromkeys((".json",), "JSON"),
    **dict.fromkeys((".jsonl", ".ndjson"), "JSON Lines"),
    **dict.fromkeys((".xlsx", ".xlsm", ".xls", ".ods"), "workbook"),
}
_RECORD_DECODER = msgspec.json.Decoder(dict)
_MAX_FIELD_COUNT = 1000  # each field allocates a column over all records

RowLocator = Callable[[int], str]
"""Maps a row index to its location in the file, such as "line 12"."""


def format_row_index(row: int) -> str:
    """Format the location of `row` in a table that has no lines."""
    return f"row {row} (counting from 0)"


def get_input_format(path: Path, table_description: str = "box table") -> str:
    """Return the table format for the suffix of `path`. `table_description` appears in the error for other suffixes."""
    if path.suffix.lower() not in FORMAT_BY_SUFFIX or path.is_dir():
        if path.suffix.lower() == ".numbers":
            hint = "Export the sheet as .xlsx."
        elif table_description == "box table":
            hint = "For another format, name it with --format (format=)."
        else:
            hint = "Save it as one."
        raise LAA3DError(
            f"{path} is not a {table_description}, which is a .parquet, .arrow, .csv, .xlsx or .json file. {hint}"
        )
    return FORMAT_BY_SUFFIX[path.suffix.lower()]


def read_table_file(
    path: Path,
    is_schema_column: Callable[[str], bool],
    example_header: str,
    table_description: str,
    *,
    errors: str = "strict",
) -> tuple[Table, RowLocator]:
    """Read the table in `path` with its original column names and types, and return it with its row locator.

    `is_schema_column` identifies the header. `example_header` and `table_description` appear in error messages.
    `errors` is the UTF-8 error handler for CSV, as in `open`.
    """
    with translate_read_errors(path):
        path.stat()
    file_type = get_input_format(path, table_description)
    if file_type == "CSV":
        from laa3d_devkit.tables.parsing.csv_reader import read_csv

        return read_csv(path, is_schema_column, example_header, errors)
    if file_type == "workbook":
        from laa3d_devkit.tables.parsing.workbook import read_workbook

        header, columns, locate_row = read_workbook(path, is_schema_column, example_header)
        return pa.Table.from_arrays([*map(_to_arrow_column, columns)], header), locate_row
    try:
        if file_type.startswith("JSON"):
            return _read_json(path, file_type), lambda row: f"record {row + 1}"
        with translate_read_errors(path), pa.OSFile(str(path)) as file:
            table = _read_parquet(file) if file_type == "Parquet" else pa.ipc.open_file(file).read_all()
        return table, format_row_index
    except RecursionError as error:
        raise LAA3DError(
            f"{path} cannot be read as {file_type}: it is nested too deeply. Give flat records."
        ) from error
    except pa.ArrowException as error:
        raise LAA3DError(f"{path} cannot be read as {file_type}: {error}. Write or copy it again.") from error


def _read_parquet(file: Any) -> Table:
    import pyarrow.parquet as pq

    metadata = pq.read_metadata(file)
    dictionary_columns = [
        column.path for column in map(metadata.schema.column, range(metadata.num_columns)) if not column.length
    ]
    return pq.ParquetFile(file, metadata=metadata, read_dictionary=dictionary_columns).read()


def _read_json(path: Path, file_type: str) -> Table:
    text = read_text(path)
    try:
        is_json_lines = file_type == "JSON Lines"
        records = (
            _RECORD_DECODER.decode_lines(text)
            if is_json_lines
            else msgspec.json.decode(text, type=list[dict[str, Any]])
        )
    except msgspec.DecodeError as error:
        if non_finite := re.search(r'"(\w+)":\s*(NaN|-?Infinity)', text):  # as Python's json module writes them
            record_number = text.count("}", 0, non_finite.start()) + 1
            raise LAA3DError(
                f"{path}, record {record_number}: {non_finite[1]} is {non_finite[2]}. Give a finite number, or null."
            ) from error
        expected_layout = (
            "one record in each line" if is_json_lines else "one list of records, as to_json(orient='records') does"
        )
        location = _format_error_line(error, text, is_json_lines=is_json_lines)
        raise LAA3DError(
            f"{path}{location} cannot be read as {file_type}: {error}. Write {expected_layout}."
        ) from error
    try:
        return to_arrow_table(records)
    except LAA3DError as error:
        raise LAA3DError(f"{path}: {error}") from error


def _format_error_line(error: msgspec.DecodeError, text: str, *, is_json_lines: bool) -> str:
    if is_json_lines:
        for number, line in enumerate(text.split("\n"), 1):
            try:
                _RECORD_DECODER.decode_lines(line)
            except msgspec.DecodeError:
                return f", line {number}"
    byte = re.search(r"\(byte (\d+)\)", str(error))
    return ", line {}".format(text.encode().count(b"\n", 0, int(byte[1])) + 1) if byte else ""


def to_arrow_table(source: Any) -> Table:
    """Convert `source` to Arrow: an Arrow, pandas or polars table, a list of records or a dict of columns."""
    if isinstance(source, pa.Table):
        return source
    if "pandas" in sys.modules and isinstance(source, sys.modules["pandas"].DataFrame):
        data_frame = (
            source.reset_index() if any(source.index.names) and not set(source.index.names) & {*source} else source
        )
        return pa.Table.from_arrays(
            [_to_arrow_column(column) for _, column in data_frame.items()], [*map(str, data_frame.columns)]
        )
    if hasattr(source, "__arrow_c_stream__"):
        try:
            return pa.table(source)
        except pa.ArrowException as error:
            raise LAA3DError(f"The table has a column that Arrow cannot hold: {error}. Drop or cast it.") from error
    if isinstance(source, Sequence) and all(isinstance(record, Mapping) for record in source):
        names = dict.fromkeys(name for record in source for name in record)
        if len(names) > _MAX_FIELD_COUNT:
            raise LAA3DError(
                f"The records have {len(names):,} different fields, and the limit is {_MAX_FIELD_COUNT:,}. "
                "Give one record a row, each with the same fields."
            )
        source = {name: [record.get(name) for record in source] for name in names}
    if not isinstance(source, Mapping):
        raise LAA3DError(
            "A box table is a path, an Arrow, pandas or polars table, a list of records or a dict of columns, "
            f"not a {type(source).__name__}."
        )
    input_columns = {str(name): tensor_to_numpy(values) for name, values in source.items()}
    lengths = {name: len(values) for name, values in input_columns.items() if not _is_scalar(values)}
    if len(set(lengths.values())) > 1:
        raise LAA3DError(f"Each column of a box table needs one value for each row, but their lengths are {lengths}.")
    row_count = max(lengths.values(), default=1)
    return pa.Table.from_arrays(
        [
            _to_arrow_column(values if name in lengths else [values] * row_count)
            for name, values in input_columns.items()
        ],
        list(input_columns),
    )


def _is_scalar(value: Any) -> bool:
    return isinstance(value, str | bytes) or not hasattr(value, "__len__") or getattr(value, "ndim", 1) == 0


def _to_arrow_column(values: Any) -> Arrow:
    with suppress(pa.ArrowException, OverflowError, TypeError):
        return pa.array(values)
    with suppress(pa.ArrowException, OverflowError, TypeError):
        if any(math.prod(getattr(value, "shape", ())) > 1 for value in values):
            return pa.array(
                [None if value is None else np.asarray(tensor_to_numpy(value)).tolist() for value in values]
            )
    cells = [to_python_scalar(value) for value in values]
    with suppress(pa.ArrowException, OverflowError):
        return pa.array(cells)
    return pa.array([None if cell is None else str(cell) for cell in cells])  # parsed later like CSV cells
