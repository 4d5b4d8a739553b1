"""Resolve a results table's class indices to the dataset's class names."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from laa3d_devkit.tables.arrow import dictionary_encode, make_dictionary_array, remap_codes
from laa3d_devkit.tables.parsing.parsed_table import ParsedTable
from laa3d_devkit.utils.arrays import find_first_true
from laa3d_devkit.utils.text import format_list

_INTEGER_PATTERN = re.compile(r"(-?[0-9]{1,18})(\.0*)?")


def resolve_class_indices(parsed_table: ParsedTable, categories: Sequence[str]) -> ParsedTable:
    """Return `parsed_table` with names in `category`, if that column holds only indices into `categories`.

    If one of `categories` is itself an integer, integers are names.
    """
    if "category" not in parsed_table or any(map(_INTEGER_PATTERN.fullmatch, categories)):
        return parsed_table
    codes, names = dictionary_encode(parsed_table["category"])
    indices = [int(match[1]) for name in names if (match := _INTEGER_PATTERN.fullmatch(name))]
    if not indices or len(indices) < len(names):
        return parsed_table
    row_indices = remap_codes(codes, [index if 0 <= index < len(categories) else -1 for index in indices])
    if (row := find_first_true(np.asarray((row_indices < 0) & (codes >= 0)))) is not None:
        valid_indices = format_list(f"{index} for {name}" for index, name in enumerate(categories))
        parsed_table.raise_row_error(
            row, f"category is {names[codes[row]]}, but a class index counts from 0: {valid_indices}"
        )
    category = make_dictionary_array(row_indices, categories)
    return replace(parsed_table, columns=parsed_table.columns | {"category": category})
