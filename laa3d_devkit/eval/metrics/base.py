"""The base class of all tasks' metrics: table, JSON, breakdowns, bootstrap intervals and match table."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import msgspec

from laa3d_devkit.errors import NotFoundError
from laa3d_devkit.eval.inputs.scope import Scope
from laa3d_devkit.eval.metrics.accumulator import MEAN, MetricArrays
from laa3d_devkit.eval.metrics.bootstrap import compute_intervals
from laa3d_devkit.eval.metrics.breakdown import compute_breakdown
from laa3d_devkit.eval.metrics.values import AccumulatorType, MetricValues
from laa3d_devkit.tables.arrow import make_table
from laa3d_devkit.utils.atomic import write_file_atomically
from laa3d_devkit.utils.files import resolve_path
from laa3d_devkit.utils.text_table import TextTable
from laa3d_devkit.utils.typing import PathLike

if TYPE_CHECKING:
    import pandas as pd

SUMMARY_FILE_NAME = "metrics_summary.json"


def dataframe_to_records(table: pd.DataFrame) -> list[dict[str, Any]]:
    """Convert the rows of `table` to dicts of built-in types, with None for NaN."""
    return list(table.astype(object).where(table.notna(), None).to_dict("records"))


class Metrics(MetricValues[AccumulatorType]):
    """The metrics of one task. Rates are percentages, and an undefined metric is None.

    Breakdowns, intervals and the match table are computed on demand, from the same matches.
    """

    TASK: ClassVar[str]
    HEADLINE: ClassVar[tuple[str, ...]]
    """The summary metrics, read from the row `OVERALL`."""
    COMPARED: ClassVar[tuple[str, ...]]
    """The metrics that the paper's table gives for each class."""

    def __init__(self, accumulator: AccumulatorType, scope: Scope, metric_values: MetricArrays | None = None) -> None:
        super().__init__(accumulator, metric_values)
        self.scope = scope

    def _get_row(self, row_index: int) -> dict[str, Any]:
        return {name: column.to_builtin(self.metric_values[name][row_index]) for name, column in self.COLUMNS.items()}

    @property
    def _overall(self) -> dict[str, Any]:
        return self._get_row(self._overall_index)

    @property
    def _overall_index(self) -> int:
        """The index of `OVERALL` in `row_labels`."""
        return len(self.row_labels) - 1 if self.OVERALL == MEAN else self.row_labels.index(self.OVERALL)

    def _get_summary(self) -> dict[str, Any]:
        raise NotImplementedError

    def notes(self) -> list[str]:
        """Return the notes below the table."""
        return self.scope.format_notes()

    def table(self) -> TextTable:
        """Return the metrics as a printable table."""
        rows = [
            [
                row_label,
                *(
                    column.to_display_value(self.metric_values[name][row_index])
                    for name, column in self.COLUMNS.items()
                ),
            ]
            for row_index, row_label in enumerate(self.row_labels)
        ]
        header = [self.ROW_HEADER, *(column.header for column in self.COLUMNS.values())]
        return TextTable(header, rows, self.scope.format_title(self.TASK), self.notes())

    def to_pandas(self) -> pd.DataFrame:
        """Return the table as a DataFrame indexed by class, with the names and units of the JSON; NaN if undefined."""
        import pandas as pd

        table = pd.DataFrame(self.metric_values, index=pd.Index(self.row_labels, name=self.ROW_HEADER))
        return table.astype({name: "Int64" for name, column in self.COLUMNS.items() if column.is_count})

    def to_latex(self, columns: Sequence[str] | None = None) -> str:
        """Format the table as LaTeX (booktabs), with arrows for the better direction.

        Args:
            columns: The names of the metrics to show, as in `to_pandas`. By default all.
        """
        names = [
            self.find_metric(name) for name in ([columns] if isinstance(columns, str) else columns or self.COLUMNS)
        ]
        table, indices = self.table(), [0, *(1 + list(self.COLUMNS).index(name) for name in names)]
        return replace(
            table,
            header=[self.ROW_HEADER, *(self.COLUMNS[name].header_with_arrow for name in names)],
            rows=[[row[index] for index in indices] for row in table.rows],
        ).to_latex()

    @classmethod
    def find_metric(cls, name: str) -> str:
        """Return the key of `COLUMNS` that equals `name` or has it as its header, ignoring letter case."""
        for key, column in cls.COLUMNS.items():
            if str(name).strip().casefold() in (key, column.header.casefold()):
                return key
        raise NotFoundError(f"{cls.TASK} has no metric {name!r}. Choose from: {', '.join(cls.COLUMNS)}.")

    def to_dict(self) -> dict[str, Any]:
        """Return all metrics and the scope as built-in types."""
        values: dict[str, Any] = msgspec.to_builtins(self._get_summary() | self.scope.to_dict(), str_keys=True)
        return values

    def to_json(self, **more: Any) -> str:
        """Return `to_dict()`, with the additional keys in `more`, as strict JSON."""
        return msgspec.json.format(msgspec.json.encode(self.to_dict() | more)).decode()

    def save(self, folder: PathLike, **more: Any) -> Path:
        """Write `metrics_summary.json`, with the additional keys in `more`, into `folder`, and return its path."""
        path = resolve_path(folder) / SUMMARY_FILE_NAME
        with write_file_atomically(path) as temporary_path:
            temporary_path.write_text(f"{self.to_json(**more)}\n", encoding="utf-8")
        return path

    def breakdown(self, by: str, edges: Sequence[float] | None = None) -> pd.DataFrame:
        """Compute the metrics for each group and class.

        Args:
            by: The attribute to group by, such as `range_m` or `weather`.
            edges: Ascending bin edges for a numeric attribute. Each bin includes its upper edge.
        """
        return compute_breakdown(self, by, edges)

    def intervals(self, resamples: int = 1000, seed: int = 0) -> pd.DataFrame:
        """Compute 95% bootstrap confidence intervals, from `resamples` resamples of the sequences drawn with `seed`."""
        return compute_intervals(self, resamples, seed)

    def matches(self) -> pd.DataFrame:
        """Return the match table: one row per matched pair or unmatched box."""
        table = make_table(**self.accumulator.build_match_columns()).to_pandas()
        return table.astype({name: "Int64" for name in ("result", "thresholds_hit") if name in table})

    def __repr__(self) -> str:
        return repr(self.table())

    def _repr_html_(self) -> str:
        return self.table()._repr_html_()
