"""Parse cells from hand-written files and spreadsheets into numbers, booleans and names. Ambiguity is an error."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import msgspec
import numpy as np
import pyarrow as pa

from laa3d_devkit.tables.arrow import (
    Arrow,
    dictionary_encode,
    get_valid_mask,
    make_dictionary_array,
    make_string_array,
    remap_codes,
    to_arrow,
    to_numpy,
)
from laa3d_devkit.tables.parsing.frame_numbers import parse_integer
from laa3d_devkit.tables.schema.flat_columns import SPLIT_SEPARATOR
from laa3d_devkit.utils.arrays import find_first_true, tensor_to_numpy
from laa3d_devkit.utils.parallel import map_in_threads

RowErrorRaiser = Callable[[int, str], NoReturn]

_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r", "'")
_NULL_STRINGS = frozenset(("nan", "NaN", "NA", "N/A", "n/a", "#N/A", "null", "NULL", "None", "<NA>"))
_INVISIBLE_CHARACTERS = "\ufeff\u200b\0"
_NULL_PATTERN = r"(?i)^(|nan|-nan|na|n/a|#n/a|null|none|<na>)$"
_NUMBER_PATTERN = r"(?i)^[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|infinity)$"
_DIGIT_GROUPING_PATTERN = r"^[+-]?[1-9]\d{{0,2}}([{group}]\d{{3}})+([{point}]\d*)?$"
_INTEGRAL_FLOAT = re.compile(r"^(-?\d+)\.0+$")
_UNTRACKED_ID = re.compile(r"[-\N{MINUS SIGN}]1([.,]0*)?([eE][+-]?0+)?")
_BOOLEAN_STRINGS = {"true": 1, "yes": 1, "y": 1, "t": 1, "1": 1, "false": 0, "no": 0, "n": 0, "f": 0, "0": 0}


def needs_quote(text: str) -> bool:
    """Return whether CSV stores `text` with a leading `'`, because it would be read as a formula, an escape or null."""
    return text.startswith(_FORMULA_PREFIXES) or text in _NULL_STRINGS


def is_string_column(column: Arrow) -> bool:
    """Return whether `column` has any Arrow string type, dictionary-encoded or not."""
    value_type = column.type.value_type if pa.types.is_dictionary(column.type) else column.type
    return bool(value_type in (pa.string(), pa.large_string(), pa.string_view()))


def to_python_scalar(value: Any) -> Any:
    """Convert `value` to a Python scalar. NaN becomes None; an array becomes a string that fails numeric parsing."""
    value = tensor_to_numpy(value)
    if isinstance(value, np.ndarray | np.generic):
        value = value.item() if value.size == 1 else "an array"
    return None if isinstance(value, float) and math.isnan(value) else value


def parse_track_id(value: Any) -> str | None:
    """Convert `value` to a track id string, or to None for -1, which trackers assign to untracked boxes."""
    text = _normalize_track_id(value)
    return None if text is None or _UNTRACKED_ID.fullmatch(text) else text


def clear_untracked_ids(column: Arrow) -> Arrow:
    """Replace the track id -1 with null. Return `column` itself if it has no such id."""
    codes, names = dictionary_encode(column)
    new_codes = [-1 if _UNTRACKED_ID.fullmatch(name) else code for code, name in enumerate(names)]
    return make_dictionary_array(remap_codes(codes, new_codes), names) if -1 in new_codes else column


def _normalize_track_id(value: Any) -> str | None:
    """Convert a track id to text. 7 and 7.0 are one track, since pandas turns integers with gaps into floats."""
    cell = value if isinstance(value, str) else to_python_scalar(value)
    text = "" if cell is None else _INTEGRAL_FLOAT.sub(r"\1", str(cell).strip())
    is_decimal_integer = ("." in text or "," in text) and parse_integer(text) >= 0
    return str(parse_integer(text)) if is_decimal_integer else text or None


def parse_numbers(columns: Mapping[str, Arrow], raise_error: RowErrorRaiser) -> dict[str, Arrow]:
    """Parse `columns` as float64 with one decimal separator for all of them. Errors go to `raise_error`."""

    def try_cast(column: Arrow) -> Arrow | None:
        try:
            return column if column.type == pa.float64() else column.cast(pa.float64(), safe=False)
        except pa.ArrowException:
            return None

    numbers = dict(zip(columns, map_in_threads(try_cast, columns.values()), strict=True))
    for name, column in columns.items():
        if numbers[name] is None and not is_string_column(column):
            raise_error(0, f"{name} must be a number, not a {column.type}")
    if any(values is None for values in numbers.values()):
        numbers |= _parse_localized_numbers(
            {name: cells for name, cells in columns.items() if is_string_column(cells)}, raise_error
        )
    return numbers


def _parse_localized_numbers(columns: Mapping[str, Arrow], raise_error: RowErrorRaiser) -> dict[str, Arrow]:
    import pyarrow.compute as pc

    def find_first_match(pattern: str, exclude_pattern: str = "^$") -> tuple[str, int] | None:
        for name, cells in cleaned.items():
            is_match = pc.and_not(
                pc.match_substring_regex(cells, pattern), pc.match_substring_regex(cells, exclude_pattern)
            )
            if (row := find_first_true(to_numpy(is_match))) is not None:
                return name, row
        return None

    def describe_cell(name: str, row: int) -> str:
        return f"{name} is {columns[name][row].as_py()!r}"

    cleaned = {}
    for name, column in columns.items():
        cells = pc.replace_substring(pc.utf8_trim_whitespace(column.cast(pa.string())), "\N{MINUS SIGN}", "-")
        cells = pc.replace_substring_regex(cells, r"(\d)[\x{a0}\x{202f} '](\d{3})\b", r"\1\2")
        cleaned[name] = pc.if_else(pc.match_substring_regex(cells, _NULL_PATTERN), None, cells)

    # A separator is certainly the decimal separator where it cannot be a thousands separator.
    comma = find_first_match(r"^[+-]?[\d.]*,\d+([eE][+-]?\d+)?$", _DIGIT_GROUPING_PATTERN.format(group=",", point="."))
    point = find_first_match(r"^[+-]?[\d,]*\.\d+([eE][+-]?\d+)?$", _DIGIT_GROUPING_PATTERN.format(group=".", point=","))
    if comma and point:
        raise_error(
            comma[1], f"{describe_cell(*comma)}, but elsewhere {describe_cell(*point)}. Use one decimal mark throughout"
        )
    if not (comma or point) and (ambiguous := find_first_match(r"^[+-]?\d+,\d{3}$")):
        raise_error(
            ambiguous[1],
            f"{describe_cell(*ambiguous)}, whose comma may mark decimals or thousands. Write decimal points",
        )
    group_separator, decimal_separator = ".," if comma else ",."
    for name, cells in cleaned.items():
        is_grouped = pc.match_substring_regex(
            cells, _DIGIT_GROUPING_PATTERN.format(group=group_separator, point=decimal_separator)
        )
        cleaned[name] = pc.replace_substring(
            pc.if_else(is_grouped, pc.replace_substring(cells, group_separator, ""), cells), decimal_separator, "."
        )
    if invalid_cell := find_first_match("", _NUMBER_PATTERN):
        raise_error(invalid_cell[1], f"{describe_cell(*invalid_cell)}, which is not a number")
    return {name: cells.cast(pa.float64()) for name, cells in cleaned.items()}


def dates_to_seconds(column: Arrow, name: str, raise_error: RowErrorRaiser) -> Arrow:
    """Convert a `column` of timestamps or ISO 8601 strings to Unix seconds. Return any other column unchanged.

    A time without a date becomes seconds since midnight. Errors go to `raise_error` and mention the column's `name`.
    """
    first_values = column.drop_null()[:1].to_pylist()
    has_temporal_type = pa.types.is_timestamp(column.type) or pa.types.is_time(column.type)
    if not (has_temporal_type or (is_string_column(column) and first_values and ":" in first_values[0])):
        return column
    import pandas as pd

    strings = column.cast(pa.string()).to_pandas().str.strip().str.replace(",", ".")
    strings = strings.str.replace(r"^(\d\d?:\d\d:\d\d)", r"1970-01-01 \1", regex=True)
    dates = pd.to_datetime(strings, format="ISO8601", utc=True, errors="coerce")
    if (row := find_first_true(dates.isna().to_numpy() & get_valid_mask(column))) is not None:
        raise_error(row, f"{name} is {column[row].as_py()!r}. Write seconds, 14:05:09.25 or 2025-06-30 14:05:09.25")
    return to_arrow((dates - pd.Timestamp(0, tz="UTC")).dt.total_seconds().to_numpy())


def parse_integers(numbers: Arrow, name: str, raise_error: RowErrorRaiser) -> Arrow:
    """Convert the floats `numbers` of the column `name` to int64, and report a fractional value to `raise_error`."""
    values = to_numpy(numbers)
    is_present = ~np.isnan(values)
    if (row := find_first_true(is_present & ~((values == np.round(values)) & (np.abs(values) <= 2**53)))) is not None:
        raise_error(row, f"{name} is {values[row]}, but must be an integer")
    return to_arrow(values).cast(pa.int64())


def parse_names(column: Arrow, name: str, raise_error: RowErrorRaiser, *, escaped: bool) -> Arrow:
    """Convert the `column` called `name` to a dictionary array of stripped strings, with null for empty cells.

    `escaped` removes CSV formula escapes and reads strings such as NA as null. Errors go to `raise_error`.
    """
    if pa.types.is_floating(column.type):
        column = to_arrow(to_numpy(column.cast(pa.float64())))
        values = to_numpy(column)
        if np.array_equal(values, np.round(values), equal_nan=True):
            column = parse_integers(column, name, raise_error)
    try:
        codes, names = dictionary_encode(column)
    except pa.ArrowException:
        raise_error(0, f"{name} must be text, not a {column.type}")
    cleaned = [text.strip(_INVISIBLE_CHARACTERS).strip() for text in names]
    if escaped:  # `sequence` is not nullable, so NA is a valid name there
        cleaned = [_unescape_cell(*pair, nullable=name != "sequence") for pair in zip(cleaned, names, strict=True)]
    if name == "track_id":
        cleaned = [_normalize_track_id(text) or "" if "." in text or "," in text else text for text in cleaned]
    if cleaned != names or "" in cleaned:
        names = [text for text in dict.fromkeys(cleaned) if text]
        code_by_name = {text: code for code, text in enumerate(names)}
        codes = remap_codes(codes, [code_by_name.get(text, -1) for text in cleaned])
    return make_dictionary_array(codes, names)


def _unescape_cell(text: str, cell: str, *, nullable: bool) -> str:
    if text[:1] == "'" and needs_quote(text[1:]):
        return text[1:]
    if cell[:2] == ' "' and text[-1] == '"':  # after `, ` a quote does not count as one for the CSV reader
        return text[1:-1].strip()
    return "" if nullable and text in _NULL_STRINGS else text


def join_nested_cells(column: Arrow, column_name: str) -> Arrow:
    """Convert `tags` given as objects, or `split` given as lists, to text. Return any other column as it is."""
    if column_name == "tags" and pa.types.is_struct(column.type):
        tags = [{k: str(v) for k, v in (row or {}).items() if v is not None} for row in column.to_pylist()]
        return make_string_array([msgspec.json.encode(row).decode() if row else "" for row in tags])
    if column_name == "split" and (pa.types.is_list(column.type) or pa.types.is_large_list(column.type)):
        return make_string_array(
            [SPLIT_SEPARATOR.join(map(str, filter(None, row or ()))) for row in column.to_pylist()]
        )
    return column


def parse_booleans(column: Arrow, name: str, raise_error: RowErrorRaiser) -> Arrow:
    """Parse the `column` called `name` as booleans (true, yes, 1, ...), and report other values to `raise_error`."""
    if column.type == pa.bool_():
        return column
    cells = parse_names(column, name, raise_error, escaped=True)
    codes, strings = dictionary_encode(cells)
    flags = remap_codes(codes, [_BOOLEAN_STRINGS.get(string.casefold().removesuffix(".0"), -1) for string in strings])
    if (row := find_first_true((flags < 0) & get_valid_mask(cells))) is not None:
        raise_error(row, f"{name} is {strings[codes[row]]!r}, but must be true or false")
    return to_arrow(flags).cast(pa.bool_())
