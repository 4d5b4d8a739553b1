"""Array operations on columns: ranges, runs and sort orders."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from laa3d_devkit.utils.typing import AnyArray, BoolArray, IntArray


def concatenate_ranges(starts: IntArray, stops: IntArray) -> IntArray:
    """Concatenate `np.arange(start, stop)` for each pair of `starts` and `stops`."""
    counts = stops - starts
    ends = np.cumsum(counts)
    indices: IntArray = np.repeat(stops - ends, counts) + np.arange(ends[-1] if len(ends) else 0)
    return indices


def mark_run_starts(*keys: AnyArray) -> BoolArray:
    """Return a mask of the rows that differ from the previous row in any of `keys`. The first row is True."""
    starts = np.zeros(len(keys[0]), bool)
    starts[:1] = True
    for key in keys:
        starts[1:] |= key[1:] != key[:-1]
    return starts


def order_by(keys: Sequence[AnyArray]) -> IntArray:
    """Return the indices that sort rows stably by `keys`, the first key being the primary one.

    Equals `np.lexsort(keys[::-1])`, but reads a key only for rows that are still tied. Keys must not contain NaN.
    """
    order = np.argsort(keys[0])
    starts = mark_run_starts(keys[0][order])
    tied_indices = np.arange(len(order))
    for key in (*keys[1:], None):
        is_unique = starts & np.append(starts[1:], True)
        tied_indices, starts = tied_indices[~is_unique], starts[~is_unique]
        if not len(tied_indices):
            break
        rows = order[tied_indices]
        values = rows if key is None else key[rows]
        if not np.any((values[1:] != values[:-1]) & ~starts[1:]):
            continue
        # Pack the tie group and the rank into one integer, because only `np.sort` is vectorized.
        by_value = np.argsort(values)
        rank = np.empty(len(rows), np.int64)
        rank[by_value] = np.arange(len(rows))
        permutation = by_value[np.sort(np.cumsum(starts) << 32 | rank) & 0xFFFFFFFF]
        order[tied_indices] = rows[permutation]
        starts |= mark_run_starts(values[permutation])
    return order


def find_first_true(mask: BoolArray | np.bool_) -> int | None:
    """Return the index of the first True in `mask`, or None."""
    return int(mask.argmax()) if mask.any() else None


def tensor_to_numpy(values: Any) -> Any:
    """Convert `values` to a NumPy array if it is a PyTorch tensor on any device; return other types unchanged."""
    if not hasattr(values, "detach"):
        return values
    return (values.double() if values.is_floating_point() else values).numpy(force=True)
