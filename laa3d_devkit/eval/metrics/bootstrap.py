"""95% bootstrap confidence intervals. Sequences are resampled, since the frames of a sequence are correlated."""

from __future__ import annotations

import warnings
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np

from laa3d_devkit.errors import LAA3DError
from laa3d_devkit.eval.metrics.accumulator import MEAN, Accumulator, Groups, MetricArrays
from laa3d_devkit.eval.metrics.values import MetricValues
from laa3d_devkit.utils.parallel import make_block_slices, map_in_threads
from laa3d_devkit.utils.text import format_count, format_list
from laa3d_devkit.utils.text_table import TextTable
from laa3d_devkit.utils.typing import FloatArray, IntArray

if TYPE_CHECKING:
    import pandas as pd

_MIN_RELIABLE_SEQUENCE_COUNT = 20
_MAX_RESAMPLES = 100_000


def resample_metrics(metrics: MetricValues[Any], resamples: int, seed: int) -> MetricArrays:
    """Compute `metrics` on `resamples` bootstrap samples, as (resamples, rows). Equal frames and `seed` pair them."""
    accumulator, sequences = metrics.accumulator, metrics.accumulator.sequences
    if len(sequences) < 2:
        raise LAA3DError(f"An interval needs two or more scored sequences to resample, got {len(sequences)}.")
    if (
        not (isinstance(resamples, Integral) and isinstance(seed, Integral) and 1 < resamples <= _MAX_RESAMPLES)
        or seed < 0
    ):
        raise LAA3DError(
            f"resamples must be an integer from 2 to {_MAX_RESAMPLES:,} and seed an integer >= 0, "
            f"got {resamples!r} and {seed!r}."
        )
    resample = accumulator.build_resampler(_group_each_sequence(accumulator))

    def evaluate_block(block: slice) -> MetricArrays:
        drawn = np.random.default_rng([seed, block.start]).integers(
            len(sequences), size=(block.stop - block.start, len(sequences))
        )
        return metrics._append_class_mean(
            resample(np.array([np.bincount(row, minlength=len(sequences)) for row in drawn], float))
        )

    parts = map_in_threads(evaluate_block, make_block_slices(resamples, 50))
    # Evaluate the original sample too, to remove the small bias of computing AP at fewer score thresholds.
    original_values = metrics._append_class_mean(resample(np.ones((1, len(sequences)))))
    samples = {
        name: np.concatenate([part[name] for part in parts]) + (metrics.metric_values[name] - original_values[name])
        for name in original_values
    }
    sequence_counts, count_name = _count_sequences_per_class(metrics), next(iter(metrics.COLUMNS))
    is_class_missing = ((samples[count_name][:, : len(sequence_counts)] == 0) & (sequence_counts > 0)).any(axis=1)
    for values in samples.values():
        values[:, np.flatnonzero(sequence_counts == 1)] = np.nan  # one sequence gives no variance estimate
        if metrics.OVERALL == MEAN:
            values[is_class_missing, -1] = np.nan  # the mean over the other classes is another score
    return samples


def _group_each_sequence(accumulator: Accumulator) -> Groups:
    sequence_groups = np.full(accumulator.store.row_counts["sequence"], -1)
    sequence_groups[accumulator.sequences] = np.arange(len(accumulator.sequences))
    return accumulator.group_by_sequence(len(accumulator.sequences), sequence_groups)


def _count_sequences_per_class(metrics: MetricValues[Any]) -> IntArray:
    return np.count_nonzero(
        metrics.accumulator.count_matches(_group_each_sequence(metrics.accumulator))[next(iter(metrics.COLUMNS))],
        axis=0,
    )


def compute_interval_bounds(samples: FloatArray) -> FloatArray:
    """Compute the 2.5th and 97.5th percentiles (2, ...) of `samples` (resamples, ...), ignoring NaN."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "All-NaN slice")
        return np.asarray(np.nanpercentile(samples, (2.5, 97.5), axis=0))


def compute_intervals(metrics: MetricValues[Any], resamples: int, seed: int) -> pd.DataFrame:
    """Return one row per class and defined metric, except counts. See `Metrics.intervals` for `resamples`, `seed`."""
    import pandas as pd

    interval_bounds = {
        name: compute_interval_bounds(samples) for name, samples in resample_metrics(metrics, resamples, seed).items()
    }
    rows = [
        (row_label, name, metrics.metric_values[name][row_index], *interval_bounds[name][:, row_index])
        for row_index, row_label in enumerate(metrics.row_labels)
        for name, column in metrics.COLUMNS.items()
        if not column.is_count and not np.isnan(metrics.metric_values[name][row_index])
    ]
    return pd.DataFrame(rows, columns=[metrics.ROW_HEADER, "figure", "value", "low", "high"])


def format_intervals(metrics: MetricValues[Any], table: pd.DataFrame, resamples: int) -> TextTable:
    """Format the intervals `table` of `metrics`, computed from `resamples` samples, with one row per class."""
    columns = {name: column for name, column in metrics.COLUMNS.items() if name in set(table["figure"])}
    cells: dict[str, dict[str, str]] = {}
    for row_label, name, _, low, high in table.itertuples(index=False):
        scale = columns[name].scale
        cells.setdefault(row_label, {})[name] = "-" if np.isnan(low) else f"{low * scale:.2f} to {high * scale:.2f}"
    rows = [[row_label, *(row_cells.get(name) for name in columns)] for row_label, row_cells in cells.items()]
    header = [metrics.ROW_HEADER, *(column.header for column in columns.values())]
    return TextTable(header, rows, "95% intervals", [describe_bootstrap(metrics, resamples)])


def describe_bootstrap(metrics: MetricValues[Any], resamples: int) -> str:
    """Describe the bootstrap of `metrics` with `resamples` samples, and warn of classes with few sequences."""
    sequence_counts = zip(metrics.accumulator.row_labels, _count_sequences_per_class(metrics).tolist(), strict=True)
    rare = [
        f"{row_label} ({count})" for row_label, count in sequence_counts if 0 < count < _MIN_RELIABLE_SEQUENCE_COUNT
    ]
    warning = f" Few sequences have {format_list(rare)}, so the intervals are likely too narrow." if rare else ""
    return (
        f"From {format_count(resamples, 'resample')} of "
        f"{format_count(len(metrics.accumulator.sequences), 'sequence')}.{warning}"
    )
