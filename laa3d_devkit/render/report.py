"""Write an evaluation report: JSON metrics, plots, breakdowns and a self-contained HTML page."""

from __future__ import annotations

import base64
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2

from laa3d_devkit.errors import MissingFieldError
from laa3d_devkit.eval import DetectionMetrics, ForecastMetrics, Metrics, PoseMetrics, TrackingMetrics
from laa3d_devkit.eval.detection.diagnosis import ORACLE_CORRECTIONS
from laa3d_devkit.eval.metrics import bootstrap, breakdown
from laa3d_devkit.eval.metrics.base import SUMMARY_FILE_NAME, dataframe_to_records
from laa3d_devkit.render import curves
from laa3d_devkit.render.plots.failures import render_worst_failures
from laa3d_devkit.render.plots.figure import Plot
from laa3d_devkit.tables.table_files import write_table
from laa3d_devkit.utils.atomic import write_directory_atomically
from laa3d_devkit.utils.files import check_output_directory
from laa3d_devkit.utils.typing import PathLike
from laa3d_devkit.version import __version__

if TYPE_CHECKING:
    import pandas as pd

REPORT_FILE_NAME = "report.html"

_CURVES: dict[type, tuple[str, Callable[[Any], Plot]]] = {
    DetectionMetrics: ("precision_recall.png", curves.plot_precision_recall),
    TrackingMetrics: ("hota.png", curves.plot_hota),
    PoseMetrics: ("pose_accuracy.png", curves.plot_pose_accuracy),
    ForecastMetrics: ("forecast_error.png", curves.plot_forecast_error),
}
FILES = (
    SUMMARY_FILE_NAME,
    REPORT_FILE_NAME,
    "breakdowns.csv",
    "diagnosis.png",
    *(name for name, _ in _CURVES.values()),
)
_RESAMPLE_COUNT = 1000
_MAX_GROUPS = 30


def write_report(
    metrics: Metrics[Any],
    folder: PathLike,
    *,
    by: Mapping[str, Sequence[float] | None] | None = None,
    caution: str = "",
    force: bool = False,
) -> Path:
    """Write an HTML report with its JSON metrics and plots.

    Args:
        metrics: The result of any `evaluate_*` function.
        folder: Output directory.
        by: Additional or replacement breakdowns: bin edges, or None for the default bins, by attribute name.
        caution: A warning to show at the top of the page.
        force: Overwrite an existing report.

    Returns:
        The path of report.html.
    """
    output_directory = check_output_directory(folder, FILES, force=force)
    overall = {
        name: metrics.COLUMNS[name].to_display_value(metrics.metric_values[name][metrics._overall_index])
        for name in metrics.HEADLINE
    }
    diagnosis = metrics.diagnosis() if isinstance(metrics, DetectionMetrics) and metrics.ads is not None else None
    interval_table = metrics.intervals(_RESAMPLE_COUNT) if len(metrics.accumulator.sequences) > 1 else None
    tables = {}
    for default_name in breakdown.REPORT_BREAKDOWNS:
        with suppress(MissingFieldError):
            tables[default_name] = metrics.breakdown(default_name)
    tables |= {requested_name: metrics.breakdown(requested_name, edges) for requested_name, edges in (by or {}).items()}
    name, plot = _CURVES[type(metrics)]
    plots = {name: plot(metrics).to_png()} if any(value is not None for value in overall.values()) else {}
    if diagnosis is not None:
        plots["diagnosis.png"] = curves.plot_diagnosis(diagnosis).to_png()

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."), autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.filters["base64"] = lambda data: base64.b64encode(data).decode()
    page = environment.get_template(REPORT_FILE_NAME).render(
        metrics=metrics,
        caution=caution,
        headline=[
            (metrics.COLUMNS[n].header, value, _get_interval(metrics, interval_table, n))
            for n, value in overall.items()
        ],
        intervals=None
        if interval_table is None
        else bootstrap.format_intervals(metrics, interval_table, _RESAMPLE_COUNT),
        curve=plots.get(name),
        diagnosis=diagnosis,
        diagnosis_plot=plots.get("diagnosis.png"),
        corrections=ORACLE_CORRECTIONS,
        failures=render_worst_failures(metrics),
        breakdowns=[
            _build_breakdown_section(metrics, attribute, table) for attribute, table in tables.items() if len(table)
        ],
        version=__version__,
    )
    extras = {
        "intervals": None if interval_table is None else dataframe_to_records(interval_table),
        "diagnosis": diagnosis and diagnosis.to_dict(),
    }
    with write_directory_atomically(output_directory, FILES) as staging_directory:
        for file, data in (plots | {REPORT_FILE_NAME: page.encode()}).items():
            (staging_directory / file).write_bytes(data)
        write_table(staging_directory / "breakdowns.csv", _concatenate_breakdowns(tables))
        metrics.save(staging_directory, **{name: extra for name, extra in extras.items() if extra is not None})
    return output_directory / REPORT_FILE_NAME


def _get_interval(metrics: Metrics[Any], interval_table: pd.DataFrame | None, metric_name: str) -> list[float] | None:
    if interval_table is None:
        return None
    metric_rows = interval_table[
        (interval_table[metrics.ROW_HEADER] == metrics.OVERALL) & (interval_table["figure"] == metric_name)
    ]
    return (
        metric_rows[["low", "high"]].iloc[-1].tolist()
        if len(metric_rows) and metric_rows["low"].notna().all()
        else None
    )


def _build_breakdown_section(metrics: Metrics[Any], by: str, table: pd.DataFrame) -> tuple[str, Any, str]:
    """Return the name, table and note of a breakdown, limited to the worst `_MAX_GROUPS` groups."""
    group_count, note = table[by].nunique(), ""
    if group_count > _MAX_GROUPS:
        metric_name = next(
            (name for name in (*metrics.HEADLINE, *metrics.COMPARED[::-1]) if table[name].notna().any()),
            metrics.HEADLINE[0],
        )
        overall = table[table[metrics.ROW_HEADER] == metrics.OVERALL]
        worst = overall.sort_values(metric_name, ascending=metrics.COLUMNS[metric_name].direction > 0, kind="stable")[
            by
        ][:_MAX_GROUPS]
        table = table.set_index(by).loc[worst].reset_index()
        header = metrics.COLUMNS[metric_name].header
        note = f"The {_MAX_GROUPS} worst of {group_count:,} by {header}; breakdowns.csv has them all."
    return by, breakdown.format_breakdown(metrics, table), note


def _concatenate_breakdowns(tables: dict[str, pd.DataFrame]) -> pd.DataFrame:
    import pandas as pd

    renamed = {by: table.rename(columns={by: "group"}) for by, table in tables.items()}
    return pd.concat(renamed, names=["by"]).reset_index(level=0).reset_index(drop=True)
