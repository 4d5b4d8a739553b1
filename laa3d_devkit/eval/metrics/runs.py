"""`Run`: the values that a comparison needs of one evaluation, from `Metrics` or from their saved JSON."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from laa3d_devkit.errors import LAA3DError
from laa3d_devkit.eval.inputs.scope import Scope
from laa3d_devkit.eval.metrics.accumulator import MEAN, MetricArrays
from laa3d_devkit.eval.metrics.base import SUMMARY_FILE_NAME, Metrics
from laa3d_devkit.tables.query.conditions import ALL_SPLITS
from laa3d_devkit.utils.files import read_text, resolve_path

_SUMMARY_KEY = "frames_with_results"
_MAX_SUMMARY_BYTES = 1 << 22  # a larger JSON file holds boxes, and is not parsed twice


@dataclass(frozen=True, eq=False)
class Run:
    """The metrics of one evaluation, without its matches."""

    metrics_class: type[Metrics[Any]]
    scope: Scope
    row_labels: list[str]
    values: MetricArrays
    """The value of each metric for each of `row_labels`."""
    summary: dict[str, Any]
    notes: list[str]
    samples: MetricArrays | None = None
    """The bootstrap samples (resamples, rows) of the headline metrics."""
    sequence_names: tuple[str, ...] | None = None
    """The scored sequences. A saved summary does not have them."""

    @classmethod
    def from_metrics(cls, metrics: Metrics[Any], samples: MetricArrays | None) -> Run:
        """Copy the values of `metrics`, and attach their bootstrap `samples`."""
        names = metrics.accumulator.store.get_column("sequence", "name")[metrics.accumulator.sequences]
        values, summary, notes = metrics.metric_values, metrics.to_dict(), metrics.notes()
        return cls(type(metrics), metrics.scope, metrics.row_labels, values, summary, notes, samples, tuple(names))

    @classmethod
    def from_summary(cls, summary: Mapping[str, Any], name: str, candidates: Iterable[type[Metrics[Any]]]) -> Run:
        """Restore the values in `summary`, the `to_dict()` of one of the classes `candidates`, of the method `name`."""
        try:
            scope = msgspec.convert(summary, Scope)
            rows = summary.get("classes") or {
                label: row for label, row in summary.items() if isinstance(row, Mapping) and "windows" in row
            }
            keys = {key for row in rows.values() for key in row or ()}
            metrics_class = next(candidate for candidate in candidates if keys.issuperset(candidate.COLUMNS))
            has_mean, values = metrics_class.OVERALL == MEAN, {}
            for metric, column in metrics_class.COLUMNS.items():
                row_values = np.array([row[metric] if row else None for row in rows.values()], float)
                count = int(np.count_nonzero(~np.isnan(row_values)))
                mean = np.nansum(row_values) / (1 if column.is_count else count) if count else np.nan
                values[metric] = np.append(row_values, np.array([summary.get(metric, mean)] * has_mean, float))
        except (msgspec.ValidationError, StopIteration, AttributeError, KeyError, TypeError, ValueError) as error:
            raise LAA3DError(
                f"The metrics of {name!r} are incomplete or edited ({error!r}). Write them again with `laa3d eval`."
            ) from error
        count_name = next(iter(values))
        values[count_name] = np.nan_to_num(values[count_name])
        return cls(metrics_class, scope, [*rows, *[MEAN] * has_mean], values, dict(summary), scope.format_notes())

    @property
    def overall_index(self) -> int:
        """The index in `row_labels` of the row with the headline metrics."""
        overall = self.metrics_class.OVERALL
        return len(self.row_labels) - 1 if overall == MEAN else self.row_labels.index(overall)

    def get_conditions(self) -> dict[str, Any]:
        """Return the conditions that must be equal for two runs to be comparable; None where one is unknown."""
        counts = zip(self.row_labels, next(iter(self.values.values())).tolist(), strict=True)
        return {
            "task": self.metrics_class.TASK,
            "split": None if (split := (self.scope.split or ALL_SPLITS).casefold()) == ALL_SPLITS else split,
            "protocol": self.scope.protocol and msgspec.structs.replace(self.scope.protocol, name=""),
            "frame count": self.scope.frames,
            "sequences": self.sequence_names,
            "ground-truth counts": [(label, round(count)) for label, count in counts],
            "nose axes": self.scope.nose_axes,
            "model points": self.summary.get("points"),
        }


def find_summary(source: Any) -> Mapping[str, Any] | None:
    """Return `source` if it is `Metrics.to_dict()`, or that dict if it is its JSON file or directory; else None."""
    if isinstance(source, str | os.PathLike):
        path = resolve_path(source)
        path = path / SUMMARY_FILE_NAME if path.is_dir() else path
        if path.suffix.lower() != ".json" or not path.is_file() or path.stat().st_size > _MAX_SUMMARY_BYTES:
            return None
        try:
            source = msgspec.json.decode(read_text(path))
        except msgspec.DecodeError:
            return None  # the results reader reports the error
    return source if isinstance(source, Mapping) and _SUMMARY_KEY in source else None


def split_runs(source: Any) -> list[Any]:
    """Return the items of `source` if it is a list of runs; else `[source]`, as for a list of rows or of forecasts."""
    if not (isinstance(source, list | tuple) and source):
        return [source]
    first = source[0]
    if isinstance(first, Mapping):
        is_run = _SUMMARY_KEY in first or not any(map(np.isscalar, first.values()))
    elif isinstance(first, list | tuple) and (not first or isinstance(first[0], Mapping)):
        is_run = True
    else:  # one window of a forecast has the shape (steps, 3)
        is_run = hasattr(first, "columns") or not (isinstance(first, list | tuple) or hasattr(first, "ndim"))
        is_run = is_run or np.ndim(first) == 3
    return list(source) if is_run else [source]


def check_comparable(runs_by_method: Mapping[str, list[Run]]) -> None:
    """Raise unless all runs have the same task, protocol and ground truth."""
    first_seen: dict[str, tuple[str, Any]] = {}
    for name, runs in runs_by_method.items():
        for condition, value in (item for run in runs for item in run.get_conditions().items() if item[1] is not None):
            other_name, expected = first_seen.setdefault(condition, (name, value))
            if value != expected:
                detail = "" if condition in ("protocol", "sequences") else f": {expected} and {value}"
                subject = f"Two runs of {name!r}" if name == other_name else f"{other_name!r} and {name!r}"
                raise LAA3DError(
                    f"{subject} differ in their {condition}{detail}. Evaluate all on the same frames and protocol."
                )
