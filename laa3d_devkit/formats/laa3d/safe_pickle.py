"""A restricted unpickler that executes no code from the file.

It allows only built-in containers and NumPy's array, dtype and scalar constructors. Those constructors are replaced
by stubs that keep the raw bytes, which are decoded here. A pickle therefore cannot build an object array from a raw
buffer, and a column of many small arrays is decoded with a single concatenation.
"""

from __future__ import annotations

import math
import pickle
from functools import cache
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import pyarrow as pa

from laa3d_devkit.errors import LAA3DError
from laa3d_devkit.tables.arrow import Arrow, take_rows
from laa3d_devkit.utils.arrays import concatenate_ranges
from laa3d_devkit.utils.files import translate_read_errors
from laa3d_devkit.utils.typing import AnyArray, FloatArray, IntArray

_DECODE_ERRORS = (TypeError, ValueError, IndexError, KeyError, AttributeError, OverflowError, RecursionError)


class _Dtype(list[Any]):
    """Its code, such as "f8"; then its state's version, byte order, and more."""

    __slots__ = ()
    __setstate__ = list.extend


class _Array(list[Any]):
    """Version, shape, dtype, whether it is in Fortran's order, and its bytes (a list, for objects)."""

    __slots__ = ()
    __setstate__ = list.extend


@cache
def _get_primitive_dtype(code: str, byte_order: str) -> np.dtype[Any]:
    dtype = np.dtype(byte_order + code)
    if dtype.kind not in "biufSU":
        raise TypeError(f"an array of the type {dtype} cannot be read from raw bytes")
    return dtype


def _decode_scalar(dtype: _Dtype, raw: bytes) -> Any:
    return np.frombuffer(raw, _get_primitive_dtype(dtype[0], dtype[2])).item() if raw else ""


_NUMPY_CONSTRUCTORS = {
    "dtype": lambda code, *_: _Dtype((code,)),
    "ndarray": None,  # only ever an argument of _reconstruct
    "_reconstruct": lambda *_: _Array(),
    "_frombuffer": lambda raw, dtype, shape, order, *_: _Array((1, shape, dtype, order == "F", raw)),
    "scalar": _decode_scalar,
}
_NUMPY_MODULES = {
    "numpy",
    *(f"numpy.{core}.{name}" for core in ("core", "_core") for name in ("multiarray", "numeric")),
}
_BUILTIN_CONSTRUCTORS = {
    ("collections", "OrderedDict"): lambda pairs=(): dict(pairs),
    ("_codecs", "encode"): lambda text, _: text.encode("latin-1"),  # protocol 2's encoding of bytes
    **{(module, "bytes"): lambda: b"" for module in ("builtins", "__builtin__")},
    **{(m, name): lambda items=(): set(items) for m in ("builtins", "__builtin__") for name in ("set", "frozenset")},
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module in _NUMPY_MODULES and name in _NUMPY_CONSTRUCTORS:
            return _NUMPY_CONSTRUCTORS[name]
        if (module, name) in _BUILTIN_CONSTRUCTORS:
            return _BUILTIN_CONSTRUCTORS[module, name]
        raise LAA3DError(f"it references {module}.{name}")


def _to_numpy(cell: Any) -> AnyArray:
    if type(cell) is not _Array:
        return np.array([_to_numpy(item) for item in cell] if isinstance(cell, list | tuple) else cell)
    _, shape, dtype, fortran, raw = cell
    if isinstance(raw, list):
        items = _to_numpy(raw)
        return items.reshape(shape) if items.ndim == 1 else items
    if not len(raw):
        return np.full(shape, "") if math.prod(shape) == 1 else np.empty(0)
    return np.frombuffer(raw, _get_primitive_dtype(dtype[0], dtype[2])).reshape(shape, order="F" if fortran else "C")


def _to_string(value: Any) -> str | None:
    if isinstance(value, bytes):
        return value.decode()
    if isinstance(value, float):
        return None if value != value else str(int(value) if value.is_integer() else value)
    if not isinstance(value, str | int | None):
        raise TypeError(f"it holds a {type(value).__name__}")
    return None if value is None or value == "" else str(value)


class PickleRecords:
    """The list of dicts in a pickle, read by column. A key such as `annos.box` reaches into a dict."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._parents: dict[str, tuple[list[dict[str, Any]], set[str]]] = {}
        try:
            with translate_read_errors(path), path.open("rb") as file:
                try:
                    self._records = _Unpickler(file).load()
                except LAA3DError as error:
                    raise LAA3DError(
                        f"{path} was rejected without being executed: {error}, and a pickle can run any code. "
                        "Save it again with only NumPy arrays, numbers, text, lists and dicts."
                    ) from None
        except MemoryError as error:
            raise LAA3DError(f"{path} is corrupt, or too large for this machine's memory.") from error
        except (pickle.UnpicklingError, EOFError, *_DECODE_ERRORS) as error:
            raise LAA3DError(f"{path} is not a complete pickle ({error}). Copy or download it again.") from error
        if type(self._records) not in (list, tuple):
            raise LAA3DError(f"{path} must hold a list with one dict for each frame. Check the file and the format.")

    def __len__(self) -> int:
        return len(self._records)

    def raise_record_error(self, row: int, message: str) -> NoReturn:
        """Raise LAA3DError with the location of the record `row` and `message`."""
        raise LAA3DError(f"{self.path}, record {row}: {message}.")

    def _get_dicts(self, key: str) -> tuple[list[dict[str, Any]], set[str]]:
        """Return the dicts under `key`, or the records if `key` is empty, and the union of their keys."""
        if key not in self._parents:
            dicts: list[Any] = [
                {} if cell is None else cell for cell in (self.get_values(key) if key else self._records)
            ]
            if set(map(type, dicts)) - {dict}:
                row = next(row for row, cell in enumerate(dicts) if type(cell) is not dict)
                self.raise_record_error(row, f"{key or 'it'} must be a dict, not a {type(dicts[row]).__name__}")
            self._parents[key] = dicts, set().union(*dicts)
        return self._parents[key]

    def has_key(self, key: str) -> bool:
        """Return whether any record has `key`."""
        parent, _, name = key.rpartition(".")
        return name in self._get_dicts(parent)[1]

    def get_values(self, key: str, *, required: bool = False) -> list[Any]:
        """Return each record's value for `key`, or None. Raise for a missing value if `required`."""
        parent, _, name = key.rpartition(".")
        dicts = self._get_dicts(parent)[0]
        cells = [item.get(name) for item in dicts] if self.has_key(key) else [None] * len(dicts)
        if required and None in cells:
            self.raise_record_error(cells.index(None), f"it has no {key}. Every frame needs one")
        return cells

    def read_numbers(self, key: str, width: int, *, required: bool = False) -> tuple[FloatArray, IntArray]:
        """Return the concatenated (M, width) rows of the arrays under `key`, and each record's row count."""
        cells = self.get_values(key, required=required)
        try:
            return _decode_uniform_arrays(cells, width)
        except _DECODE_ERRORS:  # mixed types, lists or invalid data: decode each cell
            pass
        arrays = [np.empty((0, width))]
        for row, cell in enumerate(cells):
            try:
                array = _to_numpy(() if cell is None else cell).astype(np.float64)
                if array.size and array.shape[-1:] != (width,) and width > 1:
                    raise ValueError(f"its shape is {array.shape}")
            except _DECODE_ERRORS as error:
                self.raise_record_error(row, f"{key} must be numbers of the shape (N, {width}), but {error}")
            arrays.append(array.reshape(-1, width))
        return np.concatenate(arrays), np.array([len(array) for array in arrays[1:]], np.int64)

    def read_strings(self, key: str, *, required: bool = False) -> tuple[Arrow, IntArray]:
        """Return the concatenated items under `key` as strings, and each record's item count."""
        cells = self.get_values(key, required=required)
        if not self.has_key(key):
            return pa.nulls(0, pa.string()).dictionary_encode(), np.zeros(len(cells), np.int64)
        # Successive frames mostly repeat their classes and ids, so each distinct value is read once.
        first_row_by_key: dict[Any, int] = {}
        first_rows = np.array(
            [first_row_by_key.setdefault(_make_hash_key(cell, row), row) for row, cell in enumerate(cells)], np.int64
        )
        items: list[str | None] = []
        starts, stops = np.zeros((2, len(cells)), np.int64)
        for row in first_row_by_key.values():
            starts[row], cell = len(items), cells[row]
            try:
                if cell is not None:
                    items += map(
                        _to_string, _to_numpy(cell).ravel().tolist() if isinstance(cell, list | tuple) else [cell]
                    )
            except _DECODE_ERRORS as error:
                self.raise_record_error(row, f"{key} must be text or numbers, but {error}")
            stops[row] = len(items)
        starts, stops = starts[first_rows], stops[first_rows]
        return take_rows(
            pa.array(items, pa.string()).dictionary_encode(), concatenate_ranges(starts, stops)
        ), stops - starts


def _make_hash_key(cell: Any, row: int) -> Any:
    """Return a hashable key that is equal for equal values, or `row` if `cell` is not hashable."""
    if type(cell) is str:
        return cell
    try:
        if type(cell) is _Array and type(cell[4]) in (bytes, bytearray):
            return cell[2][0], cell[2][2], bytes(cell[4])
        items = tuple(cell[4] if type(cell) is _Array else cell if type(cell) is list else [cell])
        hash(items)
    except _DECODE_ERRORS:
        return row
    return items


def _decode_uniform_arrays(cells: list[Any], width: int) -> tuple[FloatArray, IntArray]:
    cell_types = set(map(type, cells))
    if cell_types <= {type(None)}:
        return np.empty((0, width)), np.zeros(len(cells), np.int64)
    if cell_types != {_Array}:
        raise TypeError
    raws = [cell[4] for cell in cells]
    layouts = {(dtype[0], dtype[2], fortran, shape[-1]) for _, shape, dtype, fortran, raw in cells if raw}
    ((code, byte_order, fortran, last_axis),) = layouts if width > 1 else {(*form[:3], 1) for form in layouts}
    dtype = _get_primitive_dtype(code, byte_order)
    counts, remainders = np.divmod(np.fromiter(map(len, raws), np.int64, len(raws)), dtype.itemsize * width)
    if fortran or last_axis != width or remainders.any():
        raise ValueError
    return np.frombuffer(b"".join(raws), dtype).astype(np.float64, copy=False).reshape(-1, width), counts


def serialize_records(records: list[dict[str, Any]]) -> bytes:
    """Pickle `records` so that both NumPy 1 and NumPy 2 can load them."""
    # Protocol 3 names the constructor once, in plain text. NumPy 2 still resolves the old module path.
    return pickle.dumps(records, 3).replace(b"cnumpy._core.multiarray\n", b"cnumpy.core.multiarray\n", 1)
