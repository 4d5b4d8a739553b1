"""Factorize integer keys and find duplicates."""

from __future__ import annotations

import numpy as np

from laa3d_devkit.tables.arrow import to_arrow, to_numpy
from laa3d_devkit.utils.arrays import find_first_true
from laa3d_devkit.utils.typing import IntArray


def factorize(keys: IntArray) -> IntArray:
    """Encode `keys` as integers from 0, in order of first appearance."""
    return to_numpy(to_arrow(keys).dictionary_encode().indices).astype(np.int64)


def find_first_occurrences(codes: IntArray) -> IntArray:
    """Return the index of the first occurrence of each value in `codes`, the output of `factorize`."""
    return np.flatnonzero(np.diff(np.maximum.accumulate(codes), prepend=-1))


def find_duplicate_pair(first: IntArray, second: IntArray) -> IntArray | None:
    """Return the indices of two rows that are equal in both `first` and `second`, or None."""
    keys = first * (second.max(initial=0) + 1) + second
    sorted_keys = np.sort(keys)
    duplicate_index = find_first_true(sorted_keys[1:] == sorted_keys[:-1])
    return None if duplicate_index is None else np.flatnonzero(keys == sorted_keys[duplicate_index])[:2]
