"""Vectorized reader for many text files with one whitespace-separated record per line."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from laa3d_devkit.errors import LAA3DError
from laa3d_devkit.tables.arrow import Arrow, combine_chunks, take_rows, to_arrow, to_numpy
from laa3d_devkit.tables.parsing import cell_values
from laa3d_devkit.tables.parsing.column_names import normalize_column_name
from laa3d_devkit.tables.parsing.readers import RowLocator
from laa3d_devkit.utils.arrays import find_first_true
from laa3d_devkit.utils.files import read_text
from laa3d_devkit.utils.text import format_count, format_list, show_progress
from laa3d_devkit.utils.typing import BoolArray, FloatArray, IntArray


@dataclass(frozen=True, eq=False)
class TokenizedLines:
    """The tokenized lines of several files, excluding blank lines and comments."""

    directory: Path
    names: Sequence[str]
    """File names relative to `directory`."""
    file: IntArray
    """Index into `names` of each line."""
    number: IntArray
    start: IntArray
    """Offset of each line into `tokens`."""
    count: IntArray
    tokens: Arrow
    locate: RowLocator = "line {}".format
    """Formats a line `number` for error messages."""

    def __len__(self) -> int:
        return len(self.file)

    def __getitem__(self, rows: BoolArray | IntArray) -> TokenizedLines:
        return replace(self, **{name: getattr(self, name)[rows] for name in ("file", "number", "start", "count")})

    def drop_tokens(self) -> TokenizedLines:
        """Return a copy that keeps only the line locations, to free memory."""
        return replace(self, tokens=None)

    def format_relative_location(self, row: int) -> str:
        """Return the file name and line number of `row`."""
        return f"{self.names[self.file[row]]}, {self.locate(int(self.number[row]))}"

    def format_location(self, row: int) -> str:
        """Return the full path and line number of `row`."""
        return str(self.directory / self.format_relative_location(row))

    def raise_row_error(self, row: int, message: str) -> NoReturn:
        """Raise LAA3DError with the location of `row` and `message`."""
        raise LAA3DError(f"{self.format_location(row)}: {message}.")

    def check_columns(self, names: Sequence[str], optional: Sequence[str] = ()) -> None:
        """Raise unless each line has one token for each of `names`, followed at most by the `optional` ones."""
        if (row := find_first_true((self.count < len(names)) | (self.count > len(names) + len(optional)))) is not None:
            expected = " ".join([*names, *(f"[{name}]" for name in optional)])
            self.raise_row_error(
                row,
                f"it has {format_count(int(self.count[row]), 'value')}, but needs these {len(names)}, with blanks "
                f"between them: {expected}. Put # before a title or a header",
            )

    def get_tokens(self, column: int) -> Arrow:
        """Return the token at index `column` of each line; null for shorter lines."""
        return take_rows(self.tokens, np.where(column < self.count, self.start + column, -1))

    def parse_numbers(self, names: Sequence[str], first_column: int = 0) -> FloatArray:
        """Parse (N, len(names)) finite numbers, starting at `first_column`."""
        columns = {name: self.get_tokens(first_column + column) for column, name in enumerate(names)}
        values = np.stack(
            [to_numpy(column) for column in cell_values.parse_numbers(columns, self.raise_row_error).values()], axis=1
        )
        if (cell := find_first_true(~np.isfinite(values).ravel())) is not None:
            row, name = cell // len(names), names[cell % len(names)]
            self.raise_row_error(
                row, f"{name} is {columns[name][row].as_py() or 'missing'}, but must be a finite number"
            )
        return values

    def parse_integers(self, name: str, column: int, min_value: int = 0) -> IntArray:
        """Parse the token at index `column` as an integer >= `min_value`. Errors refer to it as `name`."""
        values = self.parse_numbers([name], column)[:, 0]
        if (row := find_first_true((values != np.round(values)) | (values < min_value) | (values > 2**53))) is not None:
            self.raise_row_error(row, f"{name} is {values[row]:g}, but must be an integer >= {min_value}")
        return values.astype(np.int64)


def read_lines(directory: Path, names: Sequence[str], *, separators: str = ";") -> TokenizedLines:
    """Read the files `names` in `directory`, splitting at whitespace and at the characters in `separators`."""
    paths = show_progress(
        (os.path.join(directory, name) for name in names), f"Reading {directory.name}", len(names), "file"
    )
    # Concatenated files keep their byte-order marks.
    contents = pa.array([read_text(path).replace("\ufeff", "") for path in paths], pa.large_string())
    for separator in separators:
        contents = pc.replace_substring(contents, separator, " ")
    by_file = pc.split_pattern(contents, "\n")
    lines, file_offsets = pc.utf8_trim_whitespace(by_file.values), to_numpy(by_file.offsets).astype(np.int64)
    keep_rows = np.flatnonzero((to_numpy(pc.binary_length(lines)) > 0) & ~to_numpy(pc.starts_with(lines, "#")))
    by_line = pc.utf8_split_whitespace(lines.take(to_arrow(keep_rows)))
    file, starts = file_offsets.searchsorted(keep_rows, "right") - 1, to_numpy(by_line.offsets).astype(np.int64)
    return TokenizedLines(
        directory, names, file, keep_rows - file_offsets[file] + 1, starts[:-1], np.diff(starts), by_line.values
    )


def read_columns(path: Path, names: Sequence[str]) -> TokenizedLines:
    """Read the CSV columns `names`, in that order, as tokenized lines. A cell may contain several tokens."""
    from laa3d_devkit.tables.parsing.csv_reader import read_csv

    table, locate_row = read_csv(path, lambda name: normalize_column_name(name) in names, ",".join(names))
    header = [normalize_column_name(name) for name in table.schema.names]
    if invalid_names := [name for name in names if header.count(name) != 1]:
        raise LAA3DError(
            f"{path} needs one column each for {format_list(names)}. Fix {format_list(invalid_names)} in its header."
        )
    columns = (
        pc.utf8_trim_whitespace(pc.fill_null(combine_chunks(table.column(header.index(n))), "nan")) for n in names
    )
    by_line = pc.utf8_split_whitespace(pc.binary_join_element_wise(*columns, " "))
    starts, rows = to_numpy(by_line.offsets).astype(np.int64), np.arange(len(table))
    return TokenizedLines(
        path.parent, [path.name], 0 * rows, rows, starts[:-1], np.diff(starts), by_line.values, locate_row
    )
