"""Read tables from spreadsheet workbooks."""

from __future__ import annotations

import datetime
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from python_calamine import CalamineError, CalamineWorkbook

from laa3d_devkit.errors import LAA3DError
from laa3d_devkit.tables.parsing.csv_reader import MAX_HEADER_LINE, is_header, make_header_error
from laa3d_devkit.utils.files import translate_read_errors
from laa3d_devkit.utils.text import format_list


def read_workbook(
    path: Path, is_schema_column: Callable[[str], bool], example_header: str
) -> tuple[list[str], list[list[Any]], Callable[[int], str]]:
    """Read the one worksheet that has a header of known columns.

    Returns:
        The column names, the cells of each column, and a function from a row index to its worksheet and row number.
    """
    try:
        with translate_read_errors(path), path.open("rb") as file:
            workbook = CalamineWorkbook.from_filelike(file)
        with warnings.catch_warnings():
            # The default is deprecated, but the releases for Python 3.10 do not all have the parameter.
            warnings.filterwarnings("ignore", ".*load_merged_cells", DeprecationWarning)
            worksheets = {
                name: workbook.get_sheet_by_name(name).to_python(skip_empty_area=False) for name in workbook.sheet_names
            }
    except CalamineError as error:
        raise LAA3DError(f"{path} cannot be read as a workbook: {error}. Save it again, without a password.") from error
    candidates = {name: [[*map(str, row)] for row in rows[:MAX_HEADER_LINE]] for name, rows in worksheets.items()}
    header_indices = {
        name: indices[0]
        for name, rows in candidates.items()
        if (indices := [index for index, row in enumerate(rows) if is_header(row, is_schema_column)])
    }
    if not header_indices:
        raise make_header_error(
            path, [row for rows in candidates.values() for row in rows], is_schema_column, example_header
        )
    if len(header_indices) > 1:
        raise LAA3DError(
            f"{path} has a table in each of the worksheets {format_list(header_indices)}. Keep one of them."
        )
    [(name, header_index)] = header_indices.items()
    header = worksheets[name][header_index]
    rows = {
        number: row
        for number, row in enumerate(worksheets[name][header_index + 1 :], header_index + 2)
        if row != header and any(str(cell).strip() for cell in row)
    }
    row_numbers = list(rows)
    columns = [[_convert_cell(row[index]) for row in rows.values()] for index in range(len(header))]
    return candidates[name][header_index], columns, lambda row: f"worksheet {name!r}, row {row_numbers[row]}"


def _convert_cell(cell: Any) -> Any:
    """Convert an integral float to an int, a duration to seconds, a date or time to ISO 8601, and "" to None."""
    if isinstance(cell, float):
        return int(cell) if cell.is_integer() and abs(cell) < 1e15 else cell  # a spreadsheet keeps 15 digits
    if isinstance(cell, datetime.timedelta):
        return cell.total_seconds()
    if isinstance(cell, datetime.date | datetime.time):
        return str(cell)
    return None if cell == "" else cell
