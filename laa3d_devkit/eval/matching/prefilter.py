"""Discard most candidate pairs of a dense frame before they are materialized, using 64-bit bitsets."""

from __future__ import annotations

import numpy as np

from laa3d_devkit.utils.arrays import concatenate_ranges
from laa3d_devkit.utils.typing import FloatArray, IntArray

_BIN_COUNT = 128
_LOW_BIT_MASKS = np.array([2**count - 1 for count in range(65)], np.uint64)


def prefilter_pairs(
    lower_bounds: FloatArray, values: FloatArray, starts: IntArray, stops: IntArray
) -> tuple[IntArray, IntArray]:
    """Return all pairs (i, j) with `lower_bounds[:, i] <= values[:, j]`, plus a few that nearly satisfy it.

    Each 64-bit word covers 64 consecutive i. For each condition, a table holds the bitset of the lower bounds that fall
    in
    or below each bin. Binning is monotonic, so rounding can admit a pair but never loses one.

    Args:
        lower_bounds: (C, I), one row per condition.
        values: (C, J).
        starts: (J,) first i to test for each j.
        stops: (J,) exclusive end of those i.

    Returns:
        The i and j of the pairs, sorted by j and then i.
    """
    first_words, last_words = starts >> 6, (stops + 63) >> 6
    word, j = concatenate_ranges(first_words, last_words), np.repeat(np.arange(len(starts)), last_words - first_words)
    below_start, below_stop = (_LOW_BIT_MASKS.take(ends[j] - (word << 6), mode="clip") for ends in (starts, stops))
    passing = below_stop & ~below_start
    i = np.arange(lower_bounds.shape[1])
    bits, bound_rows, value_rows = _LOW_BIT_MASKS[i & 63] + np.uint64(1), (i >> 6) * _BIN_COUNT, word * _BIN_COUNT
    for lower_bound, value in zip(lower_bounds, values, strict=True):
        minimum, maximum = value.min(), value.max()
        table = np.zeros(((len(i) + 63) >> 6, _BIN_COUNT), np.uint64)
        np.add.at(
            table.ravel(), bound_rows + _compute_bin_indices(lower_bound.clip(minimum, maximum), minimum, maximum), bits
        )
        passing &= table.cumsum(axis=1).take(value_rows + _compute_bin_indices(value, minimum, maximum)[j])
    bit_indices = np.flatnonzero(np.unpackbits(passing.astype("<u8").view(np.uint8), bitorder="little").view(bool))
    rows = bit_indices >> 6
    return bit_indices + ((word - np.arange(len(word))) << 6)[rows], j[rows]


def _compute_bin_indices(values: FloatArray, minimum: float, maximum: float) -> IntArray:
    return ((values - minimum) * ((_BIN_COUNT - 1) / max(maximum - minimum, 1e-9))).astype(np.int64)
