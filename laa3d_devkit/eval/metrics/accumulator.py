"""Accumulators, which connect matching to metrics.

A task matches once, and its `Accumulator` produces additive counts. Ratios are computed after pooling, so the overall
metrics, a breakdown and a bootstrap resample are the same sums over different groups.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from laa3d_devkit.eval.inputs.evaluation_inputs import EvaluationInputs
from laa3d_devkit.eval.inputs.scope import get_scored_sequences
from laa3d_devkit.tables.storage.store import Store
from laa3d_devkit.utils.typing import AnyArray, BoolArray, FloatArray, IntArray

MetricArrays = dict[str, FloatArray]
"""Arrays (..., rows) by name, with one value per row of the task's table, such as a class. NaN means undefined."""

MEAN = "mean"


@dataclass(frozen=True, eq=False)
class Groups:
    """The group index of each box, or -1 if it is in no group."""

    count: int
    ground_truth: IntArray
    results: IntArray | None
    """For unmatched results; None if a result cannot belong to a group."""
    sequences: IntArray | None = None
    """The group of each sequence of the store, if no sequence spans groups."""


class Accumulator(ABC):
    """The matches of one task, from which counts and metrics are computed for any grouping of the boxes."""

    store: Store
    row_labels: Sequence[str]
    sequences: IntArray
    """The rows of the sequences that have a scored frame."""
    annotations: IntArray
    """The annotation row of each ground-truth box."""
    is_gt_counted: BoolArray
    """Which ground-truth boxes count under the selection."""
    inputs: EvaluationInputs | None = None

    @abstractmethod
    def count_matches(self, groups: Groups) -> MetricArrays:
        """Return counts (groups, rows, ...) for `groups`. They are additive over sequences."""

    @abstractmethod
    def compute_metrics(self, counts: MetricArrays) -> MetricArrays:
        """Compute the metrics from pooled `counts`, whose first axis indexes groups or resamples."""

    @abstractmethod
    def build_match_columns(self) -> dict[str, Any]:
        """Build the columns of the match table."""

    def evaluate_groups(self, groups: Groups) -> MetricArrays:
        """Compute the metrics (groups, rows) of `groups`."""
        return self.compute_metrics(self.count_matches(groups))

    def build_resampler(self, sequences: Groups) -> Callable[[FloatArray], MetricArrays]:
        """Return a function from bootstrap weights (resamples, `sequences`) to metrics."""
        pool = self.build_count_pooler(sequences)
        return lambda weights: self.compute_metrics(pool(weights))

    def build_count_pooler(self, sequences: Groups) -> Callable[[FloatArray], MetricArrays]:
        """Return a function from bootstrap weights (resamples, `sequences`) to pooled counts."""
        counts = self.count_matches(sequences)
        flat = [sums.reshape(sequences.count, -1) for sums in counts.values()]
        stacked, split_indices = np.hstack(flat), np.cumsum([array.shape[1] for array in flat])[:-1]
        return lambda weights: {
            name: part.reshape(-1, *counts[name].shape[1:])
            for name, part in zip(counts, np.hsplit(weights @ stacked, split_indices), strict=True)
        }

    def build_groups(
        self,
        group_count: int,
        gt_groups: IntArray,
        result_groups: IntArray | None,
        sequence_groups: IntArray | None = None,
    ) -> Groups:
        """Build `Groups` from group indices, without the boxes that the selection ignores."""
        is_result_counted = None if self.inputs is None else self.inputs.is_result_counted
        counted_result_groups = (
            None
            if result_groups is None or is_result_counted is None
            else np.where(is_result_counted, result_groups, -1)
        )
        return Groups(group_count, np.where(self.is_gt_counted, gt_groups, -1), counted_result_groups, sequence_groups)

    def group_by_sequence(self, group_count: int, sequence_groups: IntArray) -> Groups:
        """Build `group_count` groups of entire sequences. `sequence_groups` has the group of each sequence row."""
        frame_groups = sequence_groups[self.store.get_column("frame", "sequence")]
        result_groups = None if self.inputs is None else frame_groups[self.inputs.results.frames]
        return self.build_groups(
            group_count,
            frame_groups[self.store.get_column("annotation", "frame")[self.annotations]],
            result_groups,
            sequence_groups,
        )

    def group_all(self) -> Groups:
        """Build a single group of all boxes that count."""
        return self.group_by_sequence(1, np.zeros(self.store.row_counts["sequence"], np.int64))

    def sum_by_group(
        self, group_count: int, groups: IntArray, row_indices: IntArray, **values: AnyArray | None
    ) -> MetricArrays:
        """Sum each of `values` by `groups` and `row_indices` into (`group_count`, rows). None counts the boxes."""
        size = group_count * len(self.row_labels)
        cells = np.where(groups < 0, size, groups * len(self.row_labels) + row_indices)
        return {
            name: np.bincount(cells, weights, size + 1)[:-1].reshape(group_count, len(self.row_labels)).astype(float)
            for name, weights in values.items()
        }


class ClassAccumulator(Accumulator):
    """The accumulator of a task whose table has one row per class."""

    inputs: EvaluationInputs

    def __init__(self, inputs: EvaluationInputs) -> None:
        self.inputs, self.store, self.row_labels = inputs, inputs.store, list(inputs.protocol.classes)
        self.annotations, self.is_gt_counted = inputs.ground_truth.rows, inputs.is_gt_counted
        self.sequences = get_scored_sequences(inputs.selection)


def divide_or_nan(numerator: AnyArray, denominator: AnyArray) -> FloatArray:
    """Return `numerator / denominator`, or NaN where `denominator` is 0."""
    return np.asarray(numerator / np.where(denominator > 0, denominator, np.nan))
