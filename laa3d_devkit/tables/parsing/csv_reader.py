"""Read CSV files with every cell as a string, detecting the delimiter and the header line."""

from __future__ import annotations

import csv
import io
import itertools
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from laa3d_devkit.errors import LAA3DError
from laa3d_devkit.tables.arrow import Arrow, Table, get_valid_mask, make_string_array, to_arrow, to_numpy
from laa3d_devkit.utils.files import translate_read_errors
from laa3d_devkit.utils.text import format_count, format_list

_DELIMITERS = ",;\t|"
MAX_HEADER_LINE = 100
_MAX_LINE_LENGTH = 65_536
_MAX_ROW_LENGTH = 1 << 22


def read_csv(
    path: Path, is_schema_column: Callable[[str], bool], example_header: str, errors: str = "strict"
) -> tuple[Table, Callable[[int], str]]:
    """Read the rows below the first line of `path` whose cells satisfy `is_schema_column`.

    `example_header` appears in the error for a missing header. `errors` is the UTF-8 error handler, as in `open`.

    Returns:
        The table, and a function from a row index to its line in the file.
    """
    header_line, delimiter, header = _find_header(path, is_schema_column, example_header, errors)
    names = [str(index) for index in range(len(header))]  # header names may be duplicated or empty

    def iter_rows(*, strict: bool = False) -> Iterator[tuple[int, list[str]]]:
        # Only an error needs a line number, so the slow reader is enough.
        with translate_read_errors(path), path.open(encoding="utf-8-sig", errors=errors, newline="") as file:
            # A truncated download may end in gigabytes of zeros.
            lines = iter(lambda: file.readline(_MAX_ROW_LENGTH), "")
            reader = csv.reader(itertools.islice(lines, header_line, None), delimiter=delimiter, strict=strict)
            line = header_line + 1
            try:
                for row in reader:
                    if not _is_empty_row(row) and row[1:] != header[1:]:
                        yield line, row
                    line = header_line + reader.line_num + 1
            except csv.Error as error:
                raise LAA3DError(
                    f"{path}, line {line}: a quote is not closed, or a cell is too long ({error}). "
                    'Put text in quotes, and write a quote within it as "".'
                ) from error

    def check_quotes() -> None:
        deque(iter_rows(strict=True), 0)

    def handle_invalid_row(row: Any) -> str:
        return "skip" if _is_empty_row(row.text.split(delimiter)) else "error"

    try:
        with translate_read_errors(path), path.open("rb") as file:
            table = pyarrow.csv.read_csv(
                file if errors == "strict" else io.BytesIO(file.read().decode(errors=errors).encode()),
                pyarrow.csv.ReadOptions(skip_rows=header_line, column_names=names, block_size=_MAX_ROW_LENGTH),
                pyarrow.csv.ParseOptions(
                    delimiter=delimiter, newlines_in_values=True, invalid_row_handler=handle_invalid_row
                ),
                pyarrow.csv.ConvertOptions(
                    column_types=dict.fromkeys(names, pa.string()), strings_can_be_null=True, null_values=[""]
                ),
            )
    except pa.ArrowInvalid as error:
        line = None
        for line, row in iter_rows():
            if len(row) != len(header):
                if any("\n" in cell or "\r" in cell for cell in row):
                    check_quotes()
                raise LAA3DError(
                    f"{path}, line {line}: it has {format_count(len(row), 'cell')}, but the header has {len(header)}. "
                    f"Give the row that starts {row[0][:30]!r} a cell for each column, with text that holds "
                    f"{delimiter!r} in quotes, or remove it."
                ) from error
        if line is not None:
            raise LAA3DError(f"{path} cannot be read as CSV: {error}.") from error
        table = pa.schema(dict.fromkeys(names, pa.string())).empty_table()
    if any(map(_has_newline, table.columns)):  # Arrow merges all rows after an unclosed quote
        check_quotes()
    table = _drop_repeated_headers(_drop_empty_rows(table), header)
    return table.rename_columns(header), lambda row: f"line {next(itertools.islice(iter_rows(), row, None))[0]}"


def _is_empty_row(cells: list[str]) -> bool:
    return not any(cell.strip() for cell in cells)


def _drop_empty_rows(table: Table) -> Table:
    is_empty = np.ones(len(table), bool)
    for column in table.columns:
        is_empty &= ~get_valid_mask(column) | to_numpy(pc.utf8_is_space(column))
        if not is_empty.any():
            return table
    return table.filter(to_arrow(~is_empty))


def _drop_repeated_headers(table: Table, header: list[str]) -> Table:
    """Drop the header rows of concatenated files. The first cell is not compared, as it may have a byte-order mark."""
    is_header_row = np.ones(len(table), bool)
    for column, name in zip(table.columns[1:], header[1:], strict=True):
        is_header_row &= to_numpy(pc.equal(column, make_string_array([name])[0])) if name else ~get_valid_mask(column)
        if not is_header_row.any():
            return table
    return table.filter(to_arrow(~is_header_row))


def _has_newline(column: Arrow) -> bool:
    buffers = (bytes(chunk.buffers()[2] or b"") for chunk in column.chunks)
    return any(b"\n" in content or b"\r" in content for content in buffers)


def _find_header(
    path: Path, is_schema_column: Callable[[str], bool], example_header: str, errors: str
) -> tuple[int, str, list[str]]:
    with translate_read_errors(path), path.open(encoding="utf-8-sig", errors=errors) as file:
        lines = [file.readline(_MAX_LINE_LENGTH + 1) for _ in range(MAX_HEADER_LINE)]
    candidates = []
    for number, line in enumerate(lines, 1):
        if len(line.rstrip("\n")) > _MAX_LINE_LENGTH:
            raise LAA3DError(
                f"{path}, line {number} is over {_MAX_LINE_LENGTH:,} characters, the limit for a header and the lines "
                "above it. Check the path, or remove columns."
            )
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([line.replace("\0", "")], delimiter=delimiter, skipinitialspace=True), [])
            if is_header(cells, is_schema_column):
                return number, delimiter, cells
            candidates.append(cells)
    raise make_header_error(path, candidates, is_schema_column, example_header)


def is_header(cells: list[str], is_schema_column: Callable[[str], bool]) -> bool:
    """Return whether at least 3 of `cells` satisfy `is_schema_column`."""
    return sum(map(is_schema_column, cells)) >= 3


def make_header_error(
    path: Path, rows: list[list[str]], is_schema_column: Callable[[str], bool], example_header: str
) -> LAA3DError:
    """Build the error for a file without a header. It quotes the one of `rows` that is closest to a header."""
    closest = max(rows, key=lambda cells: (sum(map(is_schema_column, cells)), len(cells)), default=[])
    names = [repr(cell.strip()[:40]) for cell in closest if cell.strip()]
    hint = f" The closest has {format_list(names, 20)}." if len(names) > 1 else ""
    return LAA3DError(
        f"{path} has no header with 3 known column names in its first {MAX_HEADER_LINE} lines.{hint} "
        f"Name the columns in the first line, as in: {example_header}"
    )
