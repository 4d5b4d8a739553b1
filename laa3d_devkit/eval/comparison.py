"""Compare several results in the layout of the paper's tables, with paired bootstrap intervals."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import TYPE_CHECKING, Any

import numpy as np

from laa3d_devkit.dataset import BaseDataset
from laa3d_devkit.errors import LAA3DError, NotFoundError
from laa3d_devkit.eval.detection.evaluate import DetectionMetrics, evaluate_detection
from laa3d_devkit.eval.forecast.evaluate import ForecastMetrics, evaluate_forecast
from laa3d_devkit.eval.inputs.scope import Scope
from laa3d_devkit.eval.metrics import bootstrap
from laa3d_devkit.eval.metrics.base import Metrics
from laa3d_devkit.eval.metrics.comparison_table import build_scores_table, select_cells, stack_values
from laa3d_devkit.eval.metrics.runs import Run, check_comparable, find_summary, split_runs
from laa3d_devkit.eval.pose.evaluate import PoseMetrics, evaluate_pose
from laa3d_devkit.eval.protocol import load_protocol
from laa3d_devkit.eval.tracking.evaluate import TrackingMetrics, evaluate_tracking
from laa3d_devkit.utils.text import format_suggestion
from laa3d_devkit.utils.text_table import TextTable, collapse_whitespace, nan_to_none
from laa3d_devkit.utils.typing import FloatArray

if TYPE_CHECKING:
    import pandas as pd

EVALUATOR_BY_TASK: dict[str, Callable[..., Metrics[Any]]] = {
    "detection": evaluate_detection,
    "tracking": evaluate_tracking,
    "pose": evaluate_pose,
    "forecast": evaluate_forecast,
}
_METRICS_CLASS_BY_TASK: dict[str, type[Metrics[Any]]] = {
    "detection": DetectionMetrics,
    "tracking": TrackingMetrics,
    "pose": PoseMetrics,
    "forecast": ForecastMetrics,
}


@dataclass(frozen=True)
class Difference:
    """`second` minus `first` in the overall metric `figure`, with its 95% interval if there are several sequences."""

    first: str
    second: str
    figure: str
    difference: float
    low: float | None
    high: float | None


@dataclass(frozen=True, repr=False)
class Comparison:
    """The metrics of several methods. Displays as text or HTML; `to_markdown` and `to_latex` export the tables."""

    scores: dict[str, Any]
    """Each method's JSON, or a list of them if it has several runs."""
    differences: list[Difference]
    tables: tuple[TextTable, ...]
    statistics: list[dict[str, Any]]
    """For each method and column: `method`, `row`, `metric`, `mean`, `std` and `runs`, in the units of the JSON."""

    def to_dict(self) -> dict[str, Any]:
        """Return the metrics, the differences and the statistics as built-in types."""
        differences = [dict(vars(difference)) for difference in self.differences]
        return {"scores": self.scores, "differences": differences, "statistics": self.statistics}

    def to_pandas(self) -> pd.DataFrame:
        """Return `statistics` as a DataFrame."""
        import pandas as pd

        return pd.DataFrame(self.statistics).astype({"mean": float, "std": float})

    def to_markdown(self) -> str:
        """Format the tables as Markdown, with the best value of each column in bold."""
        return "\n\n".join(table.to_markdown() for table in self.tables)

    def to_latex(self, *, keep_citations: bool = False) -> str:
        r"""Format the tables as LaTeX (booktabs), with the best value of each column in bold.

        Names are escaped. With `keep_citations`, commands such as `~\cite{key}` in them are not.
        """
        return "\n\n".join(table.to_latex(keep_citations=keep_citations) for table in self.tables)

    def __repr__(self) -> str:
        return "\n\n".join(repr(table) for table in self.tables)

    def _repr_html_(self) -> str:
        return "".join(table._repr_html_() for table in self.tables)


def compare(
    ds: BaseDataset | None,
    results: Mapping[str, Any],
    task: str | None = None,
    *,
    columns: Sequence[str] | None = None,
    resamples: int = 1000,
    seed: int = 0,
    **options: Any,
) -> Comparison:
    """Compare methods on the same frames, with paired bootstrap intervals for their differences.

    All results use the same resamples of the sequences, so the difficulty of a sequence cancels out.

    Args:
        ds: The dataset, or a selection of it, with the ground truth. It may be None if all metrics are computed.
        results: By method name: results, computed `Metrics`, their `to_dict()`, or the JSON file or directory that they
            were saved to. A list of these, one per training seed, gives the mean and the sample standard deviation.
        task: `detection`, `tracking`, `pose` or `forecast`. By default that of the computed metrics, or `detection`.
        columns: A metric such as `ap` for every class and the mean, or one cell such as `MAV/ap` or `mean/ads`. By
            default the columns of the paper's table.
        resamples: The number of bootstrap resamples.
        seed: The random seed of the bootstrap.
        **options: Passed to the task's `evaluate_*` function.

    Raises:
        LAA3DError: Two runs differ in their task, protocol, frames or ground truth.
    """
    if task is not None and task not in EVALUATOR_BY_TASK:
        raise NotFoundError(f"There is no task {task!r}. {format_suggestion(str(task), list(EVALUATOR_BY_TASK))}")
    if not isinstance(results, Mapping) or not results:
        raise LAA3DError('Give the results by name, as in {"ours": "ours.parquet", "theirs": "theirs.parquet"}.')
    sources = {name: [_load_summary(run, name) for run in split_runs(source)] for name, source in results.items()}
    task = _resolve_task(task, sources, _describe_request(ds, options))
    has_saved_runs = any(isinstance(source, Run) for runs in sources.values() for source in runs)
    interval_note = "An interval needs " + (
        "results, not saved metrics." if has_saved_runs else "two or more sequences."
    )
    runs_by_method: dict[str, list[Run]] = {name: [] for name in sources}
    for name, runs in runs_by_method.items():
        for source in sources[name]:  # one at a time, to keep only one set of matches in memory
            if isinstance(source, Run):
                runs.append(source)
                continue
            if not isinstance(source, Metrics):
                if ds is None:
                    raise LAA3DError(f"{name!r} has results, which need a dataset to be scored. Pass it as ds.")
                source = EVALUATOR_BY_TASK[task](ds, source, **options)
            samples = None
            if len(sources) > 1 and not has_saved_runs and len(source.accumulator.sequences) > 1:
                samples = bootstrap.resample_metrics(source, resamples, seed)
                samples = {metric: samples[metric] for metric in source.HEADLINE}
                interval_note = bootstrap.describe_bootstrap(source, resamples)
            runs.append(Run.from_metrics(source, samples))
    check_comparable(runs_by_method)

    reference = runs[0]
    cells = select_cells(reference, columns)
    tables, differences = [build_scores_table(runs_by_method, cells)], _compute_differences(runs_by_method, seed)
    if differences:
        if reference.samples and any(len(runs) > 1 for runs in runs_by_method.values()):
            interval_note += " Each method's runs are resampled too."
        tables.append(_build_differences_table(reference.metrics_class, differences, interval_note))
    scores = {
        name: runs[0].summary if len(runs) == 1 else [run.summary for run in runs]
        for name, runs in runs_by_method.items()
    }
    statistics = [
        {
            "method": name,
            "row": reference.row_labels[row_index],
            "metric": metric,
            "mean": nan_to_none(values.mean()),
            "std": nan_to_none(values.std(ddof=1)) if len(runs) > 1 else None,
            "runs": len(runs),
        }
        for name, runs in runs_by_method.items()
        for (row_index, metric), values in zip(cells, stack_values(runs, cells).T, strict=True)
    ]
    return Comparison(scores, differences, tuple(tables), statistics)


def _load_summary(source: Any, name: str) -> Any:
    """Return `source` as a `Run` if it is saved metrics, and otherwise unchanged."""
    summary = find_summary(source)
    return source if summary is None else Run.from_summary(summary, name, _METRICS_CLASS_BY_TASK.values())


def _describe_request(ds: BaseDataset | None, options: Mapping[str, Any]) -> dict[str, str | None]:
    """Return the split, selection and protocol name that `ds` and `options` ask for; None or empty if they do not."""
    scope = None if ds is None else Scope.from_selection(ds.selection, ds.selection.frame_mask, "", np.arange(0), [])
    return {
        "split": options.get("split") or (scope.split if scope else None),
        "selection": scope.selection if scope else None,
        "protocol": load_protocol(options["protocol"]).name if "protocol" in options else None,
    }


def _resolve_task(task: str | None, sources: Mapping[str, list[Any]], request: Mapping[str, str | None]) -> str:
    """Return `task`, or else that of the computed metrics in `sources`. Raise if they contradict it or `request`."""
    task_by_class = {metrics_class: name for name, metrics_class in _METRICS_CLASS_BY_TASK.items()}
    for name, run in ((name, run) for name, runs in sources.items() for run in runs if isinstance(run, Run | Metrics)):
        run_task = task_by_class.get(run.metrics_class if isinstance(run, Run) else type(run))
        protocol_name = run.scope.protocol.name if run.scope.protocol else None
        actual = {
            "task": run_task,
            "split": run.scope.split,
            "selection": run.scope.selection,
            "protocol": protocol_name,
        }
        for condition, expected in {"task": task, **request}.items():
            if expected and (value := actual[condition]) is not None and value.casefold() != expected.casefold():
                raise LAA3DError(f"The metrics of {name!r} are for the {condition} {value!r}, not {expected!r}.")
        task = task or run_task
    return task or "detection"


def _compute_differences(runs_by_method: Mapping[str, list[Run]], seed: int) -> list[Difference]:
    reference = next(iter(runs_by_method.values()))[0]
    row_index, differences = reference.overall_index, []
    samples = {
        (name, metric): _resample_runs(runs, metric, np.random.default_rng([seed, index]))
        for index, (name, runs) in enumerate(runs_by_method.items())
        for metric in reference.samples or ()
    }
    for first, second in combinations(runs_by_method, 2):
        for metric in reference.metrics_class.HEADLINE:
            means = [stack_values(runs_by_method[name], [(row_index, metric)]).mean() for name in (first, second)]
            if not np.isnan(value := float(means[1] - means[0])):
                paired = samples[second, metric] - samples[first, metric] if samples else np.array([np.nan])
                low, high = map(nan_to_none, bootstrap.compute_interval_bounds(paired).tolist())
                differences.append(Difference(first, second, metric, value, low, high))
    return differences


def _resample_runs(runs: list[Run], metric: str, rng: np.random.Generator) -> FloatArray:
    """Return for each resample of the sequences the mean overall `metric` of `runs` drawn with replacement."""
    samples = np.array([run.samples[metric][:, run.overall_index] for run in runs if run.samples])
    return np.asarray(np.take_along_axis(samples, rng.integers(len(runs), size=samples.shape), axis=0).mean(axis=0))


def _build_differences_table(metrics_class: type[Metrics[Any]], differences: list[Difference], note: str) -> TextTable:
    rows = [
        [
            collapse_whitespace(f"{difference.second} minus {difference.first}"),
            metrics_class.COLUMNS[difference.figure].header_with_arrow,
            f"{difference.difference:+.2f}",
            "-" if difference.low is None else f"{difference.low:+.2f} to {difference.high:+.2f}",
        ]
        for difference in differences
    ]
    header = ["methods", "metric", "difference", "95% interval"]
    return TextTable(header, rows, "Differences", [note], has_formatted_numbers=True)
