"""Write flat tables as Parquet, Arrow, CSV or JSON files."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.csv

from laa3d_devkit.errors import LAA3DError
from laa3d_devkit.tables.arrow import Arrow, Table, dictionary_encode, make_dictionary_array
from laa3d_devkit.tables.parsing.cell_values import is_string_column, join_nested_cells, needs_quote
from laa3d_devkit.tables.parsing.readers import FORMAT_BY_SUFFIX, to_arrow_table
from laa3d_devkit.utils.atomic import write_file_atomically
from laa3d_devkit.utils.files import check_not_exists, resolve_path
from laa3d_devkit.utils.typing import PathLike


def get_output_format(path: Path) -> str:
    """Return the format in which a table is written to `path`. Workbooks are only read."""
    file_type = FORMAT_BY_SUFFIX.get(path.suffix.lower())
    if file_type is None or file_type == "workbook" or path.is_dir():
        raise LAA3DError(f"Cannot write a table to {path}. Name a .parquet, .arrow, .csv or .json file.")
    return file_type


def check_table_path(path: PathLike) -> None:
    """Raise `LAA3DError` if `path` is a directory or has a suffix that `write_table` does not support."""
    get_output_format(resolve_path(path))


def write_table(path: PathLike, table: Any, *, force: bool = False) -> None:
    """Write a table atomically as Parquet, Arrow, CSV or JSON records.

    Args:
        path: The output file. Its suffix selects the format.
        table: Any table or results that the `evaluate_*` functions accept, or the path of a box table to convert.
        force: Whether to overwrite an existing file.
    """
    target = resolve_path(path)
    file_type = get_output_format(target)
    check_not_exists(target, force=force)
    arrow_table = _convert_to_table(table)
    with write_file_atomically(target) as temporary_path:
        if file_type == "CSV":
            write_csv(temporary_path, arrow_table)
        elif file_type == "Parquet":
            import pyarrow.parquet as pq

            # Dictionary encoding of floats costs time and saves no space.
            dictionary_columns = [field.name for field in arrow_table.schema if not pa.types.is_floating(field.type)]
            pq.write_table(arrow_table, str(temporary_path), use_dictionary=dictionary_columns)
        elif file_type == "Arrow":
            with pa.ipc.new_file(str(temporary_path), arrow_table.schema) as writer:
                writer.write_table(arrow_table.unify_dictionaries())
        else:
            _write_json(temporary_path, arrow_table, lines=file_type == "JSON Lines")


def _convert_to_table(source: Any) -> Table:
    from laa3d_devkit.tables.parsing.parsed_table import BOX_TABLE_SPEC, read_parsed_table
    from laa3d_devkit.tables.results import flatten_results

    if isinstance(source, str | os.PathLike):
        return pa.table(read_parsed_table(source, BOX_TABLE_SPEC.column_types).columns)
    if getattr(source, "ndim", 0) == 3:
        raise LAA3DError("An array of forecasts names no windows. Write `forecast_windows(ds).to_table(array)`.")
    return to_arrow_table(flatten_results(source))


def _write_json(path: Path, table: Table, *, lines: bool) -> None:
    encoder = msgspec.json.Encoder()
    with path.open("wb") as file:
        file.write(b"" if lines else b"[")
        for index, batch in enumerate(batch for batch in table.to_batches(20_000) if len(batch)):
            records = batch.to_pylist()
            file.write(encoder.encode_lines(records) if lines else b","[:index] + encoder.encode(records)[1:-1])
        file.write(b"" if lines else b"]\n")


def _serialize_nested(name: str, column: Arrow) -> Arrow:
    """Convert a column of lists or objects to strings: `split` joined by its separator, any other as JSON."""
    column = join_nested_cells(column, name)
    if not pa.types.is_nested(column.type):
        return column
    cells = [None if cell is None else msgspec.json.encode(cell).decode() for cell in column.to_pylist()]
    return pa.array(cells, pa.string())


def write_csv(path: Path, table: Table) -> None:
    """Write `table` to `path`, prefixing `'` to strings that would be evaluated as a formula or read as null."""

    def escape_column(column: Any) -> Any:
        codes, names = dictionary_encode(column)
        return make_dictionary_array(codes, [f"'{name}" if needs_quote(name) else name for name in names])

    columns = map(_serialize_nested, table.schema.names, table.columns)
    escaped_columns = [escape_column(column) if is_string_column(column) else column for column in columns]
    with path.open("wb") as file:
        pyarrow.csv.write_csv(pa.Table.from_arrays(escaped_columns, table.schema.names), file)
