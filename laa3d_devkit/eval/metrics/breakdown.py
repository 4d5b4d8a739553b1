"""Break metrics down by range, focal length, pixel size, aircraft type, scene or sequence."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np

from laa3d_devkit.errors import LAA3DError, MissingFieldError, NotFoundError
from laa3d_devkit.eval.metrics.accumulator import Accumulator, Groups
from laa3d_devkit.eval.metrics.values import MetricValues
from laa3d_devkit.geometry import Boxes
from laa3d_devkit.tables.arrow import dictionary_encode
from laa3d_devkit.tables.query.conditions import BOX_MEASURES, compute_box_measure
from laa3d_devkit.utils.text import format_suggestion
from laa3d_devkit.utils.text_table import TextTable
from laa3d_devkit.utils.typing import FloatArray, IntArray

if TYPE_CHECKING:
    import pandas as pd

DEFAULT_BIN_EDGES = {
    "range_m": (0, 25, 50, 75, 100, 150, 300, np.inf),
    "focal_px": (0, 1000, 2000, 4000, 8000, np.inf),
    "size_px": (0, 16, 32, 64, 128, 256, np.inf),
}
REPORT_BREAKDOWNS = (*DEFAULT_BIN_EDGES, "aircraft_type", "background", "weather", "sequence")
"""The breakdowns of a report."""

_SEQUENCE_ATTRIBUTES = ("sequence", "background", "weather", "time_of_day", "domain")
_UNKNOWN = "(unknown)"


def compute_breakdown(metrics: MetricValues[Any], by: str, edges: Sequence[float] | None) -> pd.DataFrame:
    """Return one row per group and class with ground truth. See `Metrics.breakdown` for `by` and `edges`."""
    import pandas as pd

    groups, names = _build_groups(metrics.accumulator, by, edges)
    metric_values = metrics._append_class_mean(metrics.accumulator.evaluate_groups(groups))
    group_indices, row_indices = np.nonzero(next(iter(metric_values.values())) > 0)
    columns = {
        by: np.array(names, object)[group_indices],
        metrics.ROW_HEADER: np.array(metrics.row_labels, object)[row_indices],
    }
    table = pd.DataFrame(columns | {name: values[group_indices, row_indices] for name, values in metric_values.items()})
    return table.astype({name: "Int64" for name, column in metrics.COLUMNS.items() if column.is_count})


def format_breakdown(metrics: MetricValues[Any], table: pd.DataFrame) -> TextTable:
    """Format the breakdown `table` of `metrics`, omitting the mean of a group that has one class."""
    by, row_header = table.columns[:2]
    if metrics.ROW_HEADER == "class":
        table = table[~(table.duplicated(by) & (table.groupby(by)[by].transform("size") == 2))]
    values = table[list(metrics.COLUMNS)].astype(float).to_numpy().tolist()
    rows = [
        [
            group,
            name,
            *(
                column.to_display_value(value)
                for column, value in zip(metrics.COLUMNS.values(), row_values, strict=True)
            ),
        ]
        for group, name, row_values in zip(table[by], table[row_header], values, strict=True)
    ]
    return TextTable([by, row_header, *(column.header for column in metrics.COLUMNS.values())], rows, f"By {by}")


def assign_bins(values: FloatArray, edges: Sequence[float]) -> tuple[IntArray, list[str]]:
    """Return the bin index of `values`, or -1, and the bin names. Bins include their upper `edges`; the first, both."""
    bin_indices = np.searchsorted(edges, values) - 1 + (values == edges[0])
    names = [
        f"over {low:g}" if high == np.inf else f"{low:g} to {high:g}".replace("-inf", "up")
        for low, high in pairwise(edges)
    ]
    return np.where(bin_indices < len(names), bin_indices, -1), names


def _build_groups(accumulator: Accumulator, by: str, edges: Sequence[float] | None) -> tuple[Groups, list[str]]:
    store, inputs = accumulator.store, accumulator.inputs
    if by in (*_SEQUENCE_ATTRIBUTES, "aircraft_type"):
        if by == "aircraft_type":
            codes = store.get_column("annotation", by)[accumulator.annotations]
            names = store.get_column(by, "name")[:-1].tolist()
        else:
            codes, names = dictionary_encode(store.get_arrow_column("sequence", "name" if by == "sequence" else by))
        if edges is not None:
            raise LAA3DError(f"{by} is text, so it takes no edges.")
        if not (codes >= 0).any():
            raise MissingFieldError(f"Cannot break scores down by {by}: the field is null throughout the dataset.")
        codes, names = np.where(codes < 0, len(names), codes), [*names, _UNKNOWN]
        if by == "aircraft_type":
            return accumulator.build_groups(len(names), codes, None), names
        return accumulator.group_by_sequence(len(names), codes), names

    if by not in BOX_MEASURES and by not in DEFAULT_BIN_EDGES:
        valid_names = list(dict.fromkeys([*REPORT_BREAKDOWNS, *_SEQUENCE_ATTRIBUTES, *BOX_MEASURES]))
        raise NotFoundError(f"Cannot break scores down by {by!r}. {format_suggestion(str(by), valid_names)}")
    bin_edges = list(DEFAULT_BIN_EDGES.get(by, ()) if edges is None else edges)
    if bin_edges and bin_edges[0] is None:
        bin_edges[0] = -np.inf
    if bin_edges and bin_edges[-1] is None:
        bin_edges[-1] = np.inf
    if (
        len(bin_edges) < 2
        or not all(isinstance(edge, Real) for edge in bin_edges)
        or not np.all(np.diff(bin_edges) > 0)
    ):
        raise LAA3DError(
            f"A breakdown by {by} needs two or more ascending edges, got {bin_edges}. "
            f"For example: --by {by}=0,10,50 (edges=[0, 10, 50])."
        )

    def assign_box_bins(boxes: Boxes, frames: IntArray) -> tuple[IntArray, list[str]]:
        focal_px = store.get_column("frame", "fx")
        return assign_bins(
            focal_px[frames] if by == "focal_px" else compute_box_measure(store, by, boxes, frames), bin_edges
        )

    gt_bins, names = assign_box_bins(
        store.get_box_geometry(accumulator.annotations),
        store.get_column("annotation", "frame")[accumulator.annotations],
    )
    result_bins = None if inputs is None else assign_box_bins(inputs.results.get_boxes(), inputs.results.frames)[0]
    return accumulator.build_groups(len(names), gt_bins, result_bins), names
