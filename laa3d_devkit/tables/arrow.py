"""Convert between Arrow and NumPy. In NumPy a null float is NaN, a null integer -1 and a null boolean False.

Buffers are shared directly: Arrow's converters import pandas, which would double the time to open a dataset.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from laa3d_devkit.utils.typing import AnyArray, BoolArray, IntArray

Arrow = Any
"""An Arrow array or chunked array. pyarrow ships no type information."""
Table = Any
"""An Arrow table."""

_DTYPES = {pa.float64(): np.float64, pa.int64(): np.int64, pa.int32(): np.int32}


def combine_chunks(column: Arrow) -> Arrow:
    """Return `column` as one contiguous array."""
    if not isinstance(column, pa.ChunkedArray):
        return column
    if not column.num_chunks:
        return pa.nulls(0, column.type)
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def _unpack_bits(buffer: Any, array: Arrow) -> BoolArray:
    bits = np.unpackbits(np.frombuffer(buffer, np.uint8), count=array.offset + len(array), bitorder="little")
    return bits[array.offset :].view(np.bool_)


def get_valid_mask(column: Arrow) -> BoolArray:
    """Return an (N,) mask that is True where `column` is not null."""
    array = combine_chunks(column)
    if array.null_count in (0, len(array)):
        return np.full(len(array), not array.null_count)
    return _unpack_bits(array.buffers()[0], array)


def get_buffer_view(column: Arrow) -> AnyArray:
    """Return the values of the numeric `column`, (N,) or (N, k), without copying. Values at nulls are undefined."""
    array = combine_chunks(column)
    if pa.types.is_fixed_size_list(array.type):
        return get_buffer_view(array.values).reshape(-1, array.type.list_size)[array.offset : array.offset + len(array)]
    buffer = array.buffers()[1] or b""
    if array.type == pa.bool_():
        return _unpack_bits(buffer, array)
    values = np.frombuffer(buffer, _DTYPES[array.type], array.offset + len(array))[array.offset :]
    values.flags.writeable = False
    return values


def to_numpy(column: Arrow) -> AnyArray:
    """Convert the numeric `column` to an (N,) or (N, k) array with NaN, -1 or False for nulls."""
    array = combine_chunks(column)
    values = get_buffer_view(array)
    if not array.null_count:
        return values
    filled = values.copy()
    filled[~get_valid_mask(array)] = {"f": np.nan, "i": -1, "b": False}[values.dtype.kind]
    return filled


def to_list(column: Arrow) -> list[Any]:
    """Return `column.to_pylist()`, computed several times faster for numbers, vectors and dictionary arrays."""
    array = combine_chunks(column)
    if pa.types.is_dictionary(array.type) and array.type.index_type in _DTYPES and len(array.dictionary) < len(array):
        return list(np.array([*array.dictionary.to_pylist(), None], object)[to_numpy(array.indices)])
    if array.null_count == len(array):
        return [None] * len(array)
    if (array.type.value_type if pa.types.is_fixed_size_list(array.type) else array.type) not in (*_DTYPES, pa.bool_()):
        return list(array.to_pylist())
    values: list[Any] = get_buffer_view(array).tolist()
    for row in np.flatnonzero(~get_valid_mask(array)).tolist():
        values[row] = None
    return values


def _pack_bits(bits: BoolArray | np.bool_) -> Any:
    return pa.py_buffer(np.packbits(bits, bitorder="little"))


def to_arrow(values: Any) -> Arrow:
    """Convert the array-like `values` to Arrow. In NumPy input, NaN and -1 become null, and (N, k) becomes N lists."""
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    if not isinstance(values, np.ndarray) or values.dtype.kind not in "fiub":
        return pa.array(values)
    if values.dtype.kind == "b":
        return pa.Array.from_buffers(pa.bool_(), len(values), [None, _pack_bits(values)])
    is_float = values.dtype.kind == "f"
    data = np.ascontiguousarray(values, np.float64 if is_float else np.int64)
    arrow_type = pa.float64() if is_float else pa.int64()
    is_null = np.isnan(data) if is_float else data == -1
    validity = _pack_bits(~(is_null if data.ndim == 1 else is_null.all(axis=1))) if is_null.any() else None
    buffer = pa.py_buffer(data.reshape(-1))
    if data.ndim == 1:
        return pa.Array.from_buffers(arrow_type, len(data), [validity, buffer])
    children = [pa.Array.from_buffers(arrow_type, data.size, [None, buffer])]
    return pa.Array.from_buffers(pa.list_(arrow_type, data.shape[1]), len(data), [validity], children=children)


def make_table(**columns: Any) -> Table:
    """Build an Arrow table from the `columns` that are not None, converting each with `to_arrow`."""
    arrays = {name: to_arrow(values) for name, values in columns.items() if values is not None}
    return pa.Table.from_arrays(list(arrays.values()), list(arrays))


def replace_columns(table: Table, **columns: Any) -> Table:
    """Return `table` with `columns` replaced or added, as in `make_table`. A value of None drops the column."""
    return make_table(**dict(zip(table.schema.names, table.columns, strict=True)) | columns)


def dictionary_encode(column: Arrow) -> tuple[IntArray, list[str]]:
    """Return the (N,) code of each row of the string `column` (-1 for null), and the distinct strings."""
    array = combine_chunks(column)
    if not pa.types.is_dictionary(array.type):
        array = (array if pa.types.is_integer(array.type) else array.cast(pa.string())).dictionary_encode()
    elif array.dictionary.null_count or len(array.dictionary.unique()) < len(array.dictionary):
        return dictionary_encode(array.cast(pa.string()))
    indices = array.indices if array.indices.type in _DTYPES else array.indices.cast(pa.int64())
    codes, names = to_numpy(indices).astype(np.int64), array.dictionary.cast(pa.string()).to_pylist()
    is_used = np.bincount(codes + 1, minlength=len(names) + 1)[1:] > 0
    if is_used.all():
        return codes, names
    return remap_codes(codes, np.cumsum(is_used) - 1), [name for name, keep in zip(names, is_used, strict=True) if keep]


def make_dictionary_array(codes: IntArray, names: Sequence[str] | Arrow) -> Arrow:
    """Build a dictionary array from `codes` (-1 for null) and `names`; the inverse of `dictionary_encode`."""
    return pa.DictionaryArray.from_arrays(
        to_arrow(codes), names if isinstance(names, pa.Array) else make_string_array(names)
    )


def make_string_array(strings: Sequence[str]) -> Arrow:
    """Build an Arrow string array from `strings`."""
    encoded = [name.encode() for name in strings]
    offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int32)
    return pa.StringArray.from_buffers(len(strings), pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded)))


def remap_codes(codes: IntArray, new_codes: Sequence[int] | IntArray) -> IntArray:
    """Return `new_codes[codes]`, preserving -1."""
    mapped: IntArray = np.append(np.asarray(new_codes, np.int64), -1)[codes]
    return mapped


def take_rows(column: Arrow, rows: IntArray) -> Arrow:
    """Return `rows` of the array or table `column`. An index of -1 gives null."""
    return column.take(to_arrow(rows))
