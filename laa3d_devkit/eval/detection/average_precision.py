"""Precision-recall curves and AP: exact for the metrics, and at a subset of score thresholds for the bootstrap."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np

from laa3d_devkit.utils.parallel import make_block_slices
from laa3d_devkit.utils.typing import AnyArray, FloatArray, IntArray

RECALL_PERCENT = np.arange(101)

CELL_STRIDE = 1 << 32
"""A result's sort key is `CELL_STRIDE` times its cell (group and class), plus its rank from `rank_descending`."""

_MAX_SCORE_THRESHOLDS = 2000
_CELLS_PER_BLOCK = 1024


def rank_descending(scores: FloatArray) -> IntArray:
    """Return the dense rank of `scores`: 0 for the highest. Equal scores have the same rank."""
    return np.unique(-scores, return_inverse=True)[1]


def compute_interpolated_precision(tp_keys: IntArray, fp_keys: IntArray, gt_counts: IntArray) -> Iterator[FloatArray]:
    """Yield, per block of cells, the (N, 101) maximum precision in percent at a recall of at least 0, 1, ... 100.

    Precision is evaluated after each group of equal scores, and can only peak after a group with a true positive.

    Args:
        tp_keys: Keys of the true positives (see `CELL_STRIDE`). Sorted in place.
        fp_keys: Keys of the false positives. Sorted in place.
        gt_counts: The number of ground-truth boxes in each cell.
    """
    tp_keys.sort()
    fp_keys.sort()
    tp_starts, fp_starts = (
        keys.searchsorted(np.arange(len(gt_counts) + 1) * CELL_STRIDE) for keys in (tp_keys, fp_keys)
    )
    precision = np.empty(len(tp_keys))
    for block in make_block_slices(len(tp_keys)):
        # Within tied scores this underestimates precision, but the envelope uses the last of them.
        cells = tp_keys[block] // CELL_STRIDE
        tp_count = np.arange(block.start, block.stop) + 1 - tp_starts[cells]
        precision[block] = tp_count / (tp_count + fp_keys.searchsorted(tp_keys[block], "right") - fp_starts[cells])
    for block in make_block_slices(len(gt_counts), _CELLS_PER_BLOCK):
        edges = tp_starts[block.start : block.stop + 1] - tp_starts[block.start]
        recall_indices = edges[:-1, None] + np.maximum(_count_required_true_positives(gt_counts[block]) - 1, 0)
        yield _compute_envelope(precision[tp_starts[block.start] : tp_starts[block.stop]], recall_indices, edges[1:])


def _count_required_true_positives(gt_counts: IntArray) -> IntArray:
    """Return the (N, 101) true positives needed for each recall. Integer arithmetic avoids rounding at 0.07 etc."""
    return (RECALL_PERCENT * gt_counts[:, None] + 99) // 100


def _compute_envelope(precision: FloatArray, recall_indices: IntArray, ends: IntArray) -> FloatArray:
    """Return the (N, 101) maximum of concatenated `precision` curves, from each of `recall_indices` to `ends`."""
    indices = np.column_stack([np.minimum(recall_indices, ends[:, None]), ends])
    best = np.maximum.reduceat(np.append(precision, 0), indices.ravel()).reshape(indices.shape)[:, :-1]
    best[recall_indices >= ends[:, None]] = 0
    return np.asarray(100 * np.maximum.accumulate(best[:, ::-1], axis=1)[:, ::-1])


def build_ap_resampler(
    true_positives: tuple[FloatArray, IntArray], false_positives: tuple[FloatArray, IntArray], sequence_count: int
) -> Callable[[AnyArray, FloatArray], FloatArray]:
    """Return a function from bootstrap weights (`sequence_count`, resamples) and ground-truth counts to AP.

    `true_positives` and `false_positives` are (scores, sequence indices). Precision is evaluated at up to 2,000 true
    positive scores, so it is exact for fewer. One sparse product gives the counts of all resamples.
    """
    from scipy.sparse import csc_matrix

    thresholds = np.unique(true_positives[0])
    if len(thresholds) > _MAX_SCORE_THRESHOLDS:
        thresholds = np.unique(
            np.sort(true_positives[0])[np.linspace(0, len(true_positives[0]) - 1, _MAX_SCORE_THRESHOLDS).astype(int)]
        )
    shape = (len(thresholds) + 1, sequence_count)  # the last row holds scores below all thresholds
    # In CSC format, the product reads the weights sequentially and its sums stay in the CPU cache.
    counts = [
        csc_matrix(
            (
                np.ones(len(scores), np.float32),
                (len(thresholds) - thresholds.searchsorted(scores, "right"), sequence_indices),
            ),
            shape,
        )
        for scores, sequence_indices in (true_positives, false_positives)
    ]

    def compute_ap(weights: AnyArray, gt_counts: FloatArray) -> FloatArray:
        tp_counts, fp_counts = (
            np.cumsum(np.ascontiguousarray((matrix @ weights)[:-1].T, float), axis=1) for matrix in counts
        )
        recall_indices = np.array(
            [
                cumulative_counts.searchsorted(required_counts)
                for cumulative_counts, required_counts in zip(
                    tp_counts, _count_required_true_positives(gt_counts.astype(int)), strict=True
                )
            ]
        )
        edges = np.arange(len(tp_counts) + 1) * len(thresholds)
        precision = (tp_counts / np.maximum(tp_counts + fp_counts, 1)).ravel()
        return np.asarray(_compute_envelope(precision, recall_indices + edges[:-1, None], edges[1:]).mean(axis=1))

    return compute_ap
