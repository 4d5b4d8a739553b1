"""The table of a comparison: one row per method, and one column per class and metric."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from laa3d_devkit.errors import LAA3DError, NotFoundError
from laa3d_devkit.eval.metrics.accumulator import MEAN
from laa3d_devkit.eval.metrics.runs import Run
from laa3d_devkit.eval.metrics.values import MetricColumn
from laa3d_devkit.utils.text import format_suggestion
from laa3d_devkit.utils.text_table import TextTable, collapse_whitespace
from laa3d_devkit.utils.typing import FloatArray

Cell = tuple[int, str]
"""An index into `Run.row_labels`, and the name of a metric."""


def select_cells(run: Run, columns: Sequence[str] | None) -> list[Cell]:
    """Return the cells of `run` that `columns` name, grouped by row. None selects those of the paper's table."""
    metrics_class, rows = run.metrics_class, _get_scored_rows(run)
    if columns is None:
        cells = [(row_index, name) for row_index in rows for name in metrics_class.COMPARED]
        return cells + [
            (run.overall_index, n) for n in reversed(metrics_class.HEADLINE) if run.overall_index not in rows
        ]
    cells, index_by_label = [], {label.casefold(): index for index, label in enumerate(run.row_labels)}
    for column in [columns] if isinstance(columns, str) else columns:
        label, _, name = str(column).strip().rpartition("/")
        if label and label.casefold() not in index_by_label:
            raise NotFoundError(f"The column {column!r} names no row. {format_suggestion(label, run.row_labels)}")
        row_indices = [index_by_label[label.casefold()]] if label else [*rows, run.overall_index]
        cells += [(row_index, metrics_class.find_metric(name)) for row_index in row_indices]
    if not cells:
        raise LAA3DError("columns (--columns) is empty. Name at least one metric, or omit it.")
    row_order = list(dict.fromkeys(row_index for row_index, _ in cells))
    return sorted(dict.fromkeys(cells), key=lambda cell: row_order.index(cell[0]))


def _get_scored_rows(run: Run) -> list[int]:
    """Return the indices of the rows that have ground truth, without the class mean."""
    row_count = len(run.row_labels) - (run.metrics_class.OVERALL == MEAN)
    return list(np.flatnonzero(next(iter(run.values.values()))[:row_count]).tolist())


def stack_values(runs: Sequence[Run], cells: Sequence[Cell]) -> FloatArray:
    """Return the values (runs, cells)."""
    return np.array([[run.values[name][row_index] for row_index, name in cells] for run in runs])


def build_scores_table(runs_by_method: Mapping[str, list[Run]], cells: Sequence[Cell]) -> TextTable:
    """Build the table of `cells`, with the mean and standard deviation of each method's runs and the best in bold."""
    reference = next(iter(runs_by_method.values()))[0]
    columns = [reference.metrics_class.COLUMNS[name] for _, name in cells]
    values = [stack_values(runs, cells) * [column.scale for column in columns] for runs in runs_by_method.values()]
    means, directions = np.array([rows.mean(axis=0) for rows in values]), np.array([c.direction for c in columns])
    signed_means = np.nan_to_num(means.round(2) * directions, nan=-np.inf)
    is_best = (signed_means == signed_means.max(axis=0)) & ~np.isnan(means) & (directions != 0) & (len(means) > 1)
    return TextTable(
        title=reference.scope.format_title(reference.metrics_class.TASK),
        column_groups=["", *(reference.row_labels[row_index] for row_index, _ in cells)],
        header=["method", *(column.header_with_arrow for column in columns)],
        rows=[
            [collapse_whitespace(str(name)), *map(_format_values, method_values.T, columns)]
            for name, method_values in zip(runs_by_method, values, strict=True)
        ],
        has_formatted_numbers=True,
        bold_cells={(int(row), int(column) + 1) for row, column in np.argwhere(is_best)},
        notes=_collect_notes(runs_by_method),
    )


def _format_values(values: FloatArray, column: MetricColumn) -> str:
    if np.isnan(values).any():
        return "-"
    if len(values) > 1:
        return f"{values.mean():.2f} ± {values.std(ddof=1):.2f}"
    return f"{values[0]:,.0f}" if column.is_count else f"{values[0]:.2f}"


def _collect_notes(runs_by_method: Mapping[str, list[Run]]) -> list[str]:
    """Return the ground-truth counts, the run counts, the notes of all runs, and then those of single runs."""
    labeled_runs = [
        (name if len(runs) == 1 else f"{name}, run {number}", run)
        for name, runs in runs_by_method.items()
        for number, run in enumerate(runs, 1)
    ]
    reference = labeled_runs[0][1]
    count_name, counts = next(iter(reference.values.items()))
    count_list = ", ".join(f"{reference.row_labels[i]} {counts[i]:,.0f}" for i in _get_scored_rows(reference))
    notes = [f"{count_name.capitalize()}: {count_list}."]
    if len(labeled_runs) > len(runs_by_method):
        run_counts = ", ".join(f"{name} {len(runs)}" for name, runs in runs_by_method.items())
        notes.append(f"Mean ± sample standard deviation. Runs: {run_counts}.")
    common_notes = [note for note in reference.notes if all(note in run.notes for _, run in labeled_runs)]
    method_notes = [f"{label}: {note}" for label, run in labeled_runs for note in run.notes if note not in common_notes]
    return [*notes, *common_notes, *method_notes]
