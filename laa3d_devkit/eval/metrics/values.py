"""The metric values of an evaluation, which breakdowns and the bootstrap recompute for other groups of boxes."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np

from laa3d_devkit.eval.metrics.accumulator import MEAN, Accumulator, MetricArrays, divide_or_nan
from laa3d_devkit.utils.typing import FloatArray

AccumulatorType = TypeVar("AccumulatorType", bound=Accumulator)


@dataclass(frozen=True)
class MetricColumn:
    """The display format of one metric."""

    header: str
    direction: int = 1
    """1 if higher is better, -1 if lower is, 0 if neither."""
    scale: float = 1
    is_count: bool = False

    @property
    def header_with_arrow(self) -> str:
        """The header, followed by ↑ if higher is better or ↓ if lower is."""
        return self.header + {1: " ↑", -1: " ↓", 0: ""}[self.direction]

    def to_builtin(self, value: float) -> float | int | None:
        """Convert `value` to an int or float, or to None if it is NaN."""
        return None if math.isnan(value) else round(value) if self.is_count else float(value)

    def to_display_value(self, value: float) -> float | int | None:
        """Convert `value` to the unit of the header."""
        return self.to_builtin(value * self.scale)


GT_COUNT_COLUMN = MetricColumn("truths", 0, is_count=True)


class MetricValues(Generic[AccumulatorType]):
    """The displayed metrics of `accumulator`, for each class and for the class mean."""

    COLUMNS: ClassVar[dict[str, MetricColumn]]
    """The displayed metrics. The first is the number of ground-truth boxes or windows."""
    OVERALL: ClassVar[str] = MEAN
    ROW_HEADER: ClassVar[str] = "class"
    """The header of the row labels."""

    def __init__(self, accumulator: AccumulatorType, metric_values: MetricArrays | None = None) -> None:
        self.accumulator = accumulator
        self.row_labels = [*accumulator.row_labels, MEAN] if self.OVERALL == MEAN else list(accumulator.row_labels)
        all_values = accumulator.evaluate_groups(accumulator.group_all()) if metric_values is None else metric_values
        self.metric_values = {name: values[0] for name, values in self._append_class_mean(all_values).items()}
        """The value of each displayed metric for each of `row_labels`."""

    def _append_class_mean(self, metric_values: MetricArrays) -> MetricArrays:
        """Select the displayed metrics (N, rows), set rows without ground truth to NaN, and append the class mean."""
        count_name = next(iter(self.COLUMNS))
        has_gt, displayed_values = metric_values[count_name] > 0, {}
        for name, column in self.COLUMNS.items():
            values = metric_values[name] if name == count_name else np.where(has_gt, metric_values[name], np.nan)
            if self.OVERALL == MEAN:
                values = np.column_stack([values, self._average_classes(name, column, values, has_gt)])
            displayed_values[name] = values
        return displayed_values

    def _average_classes(self, name: str, column: MetricColumn, values: FloatArray, has_gt: Any) -> FloatArray:
        valid_count = np.count_nonzero(~np.isnan(values), axis=1)
        divisor = np.minimum(valid_count, 1) if column.is_count else valid_count  # counts are summed, not averaged
        return divide_or_nan(np.nansum(values, axis=1), divisor)
