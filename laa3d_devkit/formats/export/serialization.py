"""Vectorized serialization of columns to text lines and JSON, in blocks of rows."""

from __future__ import annotations

import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from laa3d_devkit.tables.arrow import Arrow, combine_chunks, dictionary_encode, make_dictionary_array, to_arrow
from laa3d_devkit.utils.parallel import make_block_slices, prefetch_map
from laa3d_devkit.utils.text import show_progress
from laa3d_devkit.utils.typing import AnyArray, FloatArray, IntArray

T = TypeVar("T")

Fragment = Any
"""A constant string, a string or integer column, or a list of fragments."""

METER_PRECISION, PIXEL_PRECISION, ROTATION_PRECISION = 6, 3, 9
"""Decimal places: a micrometre, a thousandth of a pixel, and about a ten-millionth of a degree."""

_WORKER_COUNT = 2


def format_decimals(values: FloatArray, precision: int, separator: str = ",") -> Fragment:
    """Format `values` (N, ...) with `precision` decimals, joined by `separator`. NaN becomes -1, meaning unknown."""
    flat = np.nan_to_num(values.reshape(len(values), int(np.prod(values.shape[1:]))).T, nan=-1.0)
    if np.abs(flat).max(initial=0) * 10**precision >= 2**62:
        return _interleave([to_arrow(column).cast(pa.string()) for column in flat], separator)
    # Integers are formatted several times faster than floats, so the decimal point is inserted afterward.
    scaled = np.rint(flat * 10**precision).astype(np.int64)
    digits = pc.ascii_lpad(pa.array(np.abs(scaled).ravel()).cast(pa.string()), precision + 1, "0")
    digits = pc.binary_replace_slice(digits, -precision, -precision, ".")
    signs = pa.array(["", "-", separator, f"{separator}-"])
    count = len(values)
    return [
        [signs.take(to_arrow((column < 0) + 2 * (i > 0))), digits.slice(i * count, count)]
        if (column < 0).any()
        else [separator * (i > 0), digits.slice(i * count, count)]
        for i, column in enumerate(scaled)
    ]


def _interleave(fragments: Sequence[Fragment], separator: str) -> Fragment:
    return [part for fragment in fragments for part in (separator, fragment)][1:]


def format_zero_padded(numbers: IntArray, width: int) -> Arrow:
    """Format the integers `numbers`, zero-padded to `width` digits."""
    return pc.ascii_lpad(pa.array(numbers).cast(pa.string()), width, "0")


def concat_strings(*fragments: Fragment) -> Arrow:
    """Concatenate `fragments` row by row."""
    merged: list[Any] = []
    for fragment in _flatten_fragments(fragments):
        if isinstance(fragment, str) and merged and isinstance(merged[-1], str):
            merged[-1] += fragment
        else:
            merged.append(fragment)
    return pc.binary_join_element_wise(*merged, "")


def _flatten_fragments(fragments: Sequence[Fragment]) -> Iterator[Any]:
    for fragment in fragments:
        if isinstance(fragment, list | tuple):
            yield from _flatten_fragments(fragment)
        else:
            yield (
                fragment
                if isinstance(fragment, str)
                else combine_chunks(pa.array(fragment) if isinstance(fragment, np.ndarray) else fragment).cast(
                    pa.string()
                )
            )


def format_lines(*fragments: Fragment, separator: str = " ") -> Arrow:
    """Join `fragments` with `separator` into one newline-terminated line per row."""
    return concat_strings(_interleave(fragments, separator), "\n")


def format_json_strings(strings: Arrow) -> Arrow:
    """Format `strings` as ASCII JSON, which loaders read in any system encoding. Nulls become `null`."""
    column = strings.cast(pa.string())
    if pc.any(pc.match_substring_regex(column, r'["\\\x00-\x1f]|[^\x00-\x7e]')).as_py():
        codes, names = dictionary_encode(column)
        return pc.fill_null(
            make_dictionary_array(codes, [json.dumps(name) for name in names]).cast(pa.string()), "null"
        )
    return pc.fill_null(concat_strings('"', column, '"'), "null")


def format_json_arrays(values: FloatArray, precision: int) -> Fragment:
    """Format vectors (N, k) or matrices (N, j, k) as JSON arrays with `precision` decimals."""
    inner = (
        format_decimals(values, precision)
        if values.ndim == 2
        else _interleave([format_json_arrays(v, precision) for v in values.swapaxes(0, 1)], ",")
    )
    return ["[", inner, "]"]


def select_fragments(mask: AnyArray, if_true: Fragment, if_false: Fragment) -> Arrow:
    """Return `if_true` where `mask` is set and `if_false` elsewhere."""
    return pc.if_else(
        to_arrow(mask),
        *(fragment if isinstance(fragment, str) else concat_strings(fragment) for fragment in (if_true, if_false)),
    )


def format_json_objects(**fields: Fragment) -> Fragment:
    """Format one JSON object per row from the `fields` that are not None."""
    return [
        "{",
        _interleave([[f'"{name}":', fragment] for name, fragment in fields.items() if fragment is not None], ","),
        "}",
    ]


def encode_json(value: Any) -> bytes:
    """Encode `value` as ASCII JSON."""

    return json.dumps(value).encode()


def slice_bytes(strings: Arrow, edges: IntArray | None = None) -> list[memoryview]:
    """Return zero-copy views of the bytes of `strings` between consecutive row `edges`, or one view of all rows."""
    _, offsets, data = strings.buffers()
    byte_offsets = np.frombuffer(offsets, np.int32)[strings.offset :][
        [0, len(strings)] if edges is None else edges
    ].tolist()
    content = memoryview(data or b"")
    return [content[start:stop] for start, stop in itertools.pairwise(byte_offsets)]


def prefetch_blocks(fn: Callable[[slice], T], slices: Sequence[slice], label: str) -> Iterator[T]:
    """Yield `fn` of each slice in order, prefetched in threads, with a progress bar named `label`."""
    return prefetch_map(fn, show_progress(slices, label, unit="block"), _WORKER_COUNT, _WORKER_COUNT)


def write_json_list(file: BinaryIO, rows: IntArray, format_records: Callable[[IntArray], Fragment], label: str) -> None:
    """Write `format_records` of `rows` to `file` as a JSON list."""
    file.write(b"[")
    parts = make_block_slices(len(rows)) if len(rows) else []
    for index, strings in enumerate(
        prefetch_blocks(lambda part: concat_strings(",\n", format_records(rows[part])), parts, label)
    ):
        file.write(slice_bytes(strings)[0][index == 0 :])
    file.write(b"\n]")


def write_json_list_file(path: Path, row_count: int, format_records: Callable[[IntArray], Fragment]) -> None:
    """Write `format_records` of `row_count` rows to `path` as a JSON list."""
    with path.open("wb") as file:
        write_json_list(file, np.arange(row_count), format_records, path.stem)
