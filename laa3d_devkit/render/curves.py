"""Plot evaluation metrics."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib import colormaps

from laa3d_devkit.errors import LAA3DError
from laa3d_devkit.render.plots.figure import Plot, sanitize_text, save_plot
from laa3d_devkit.utils.typing import PathLike

if TYPE_CHECKING:
    from laa3d_devkit.eval import DetectionMetrics, ForecastMetrics, PoseMetrics, TrackingMetrics
    from laa3d_devkit.eval.detection.diagnosis import Diagnosis

_MAX_COLUMNS = 4
_PRIMARY_COLOR, _ACCENT_COLOR = "#31688e", "#d95f02"


def create_panels(titles: list[str], caption: str, x_label: str, y_label: str) -> tuple[Plot, list[Any]]:
    """Return a figure titled `caption`, and one axes per entry of `titles`, labeled `x_label` and `y_label`."""
    column_count = min(len(titles), _MAX_COLUMNS)
    row_count = -(-len(titles) // column_count)
    figure = Plot(figsize=(max(4 * column_count, 6), 4 * row_count + 0.3), layout="constrained")
    figure.suptitle(sanitize_text(caption, 200), fontsize="medium", parse_math=False, wrap=True)
    axes = [figure.add_subplot(row_count, column_count, index + 1) for index in range(len(titles))]
    for panel, title in zip(axes, titles, strict=True):
        panel.set_title(sanitize_text(title, 40), parse_math=False)
        panel.set(xlabel=x_label, ylabel=y_label)
        panel.grid(alpha=0.25)
        panel.spines[["top", "right"]].set_visible(False)
    return figure, axes


def add_legend_below(panel: Any) -> None:
    """Add the legend below `panel`, where it covers no curve."""
    panel.legend(loc="upper center", bbox_to_anchor=(0.5, -0.17), ncols=2, fontsize="small", frameon=False)


def plot_precision_recall(metrics: DetectionMetrics, out_path: PathLike | None = None) -> Plot:
    """Plot the precision-recall curves of `metrics` by class and threshold; save to `out_path` unless None."""
    classes = {name: scores for name, scores in metrics.classes.items() if scores and name in metrics.precision}
    if not classes:
        raise LAA3DError("These metrics have no AP, so there is no precision to plot.")
    titles = [f"{name}: AP {scores.ap:.1f}" for name, scores in classes.items()]
    figure, axes = create_panels(titles, metrics.scope.format_title("Detection"), "recall (%)", "precision (%)")
    for panel, curves in zip(axes, metrics.precision.values(), strict=True):
        for index, (threshold_m, curve) in enumerate(curves.items()):
            color = colormaps["viridis"](0.85 * index / max(len(curves) - 1, 1))
            panel.plot(curve, color=color, label=f"{threshold_m:g} m: AP {curve.mean():.1f}", clip_on=False)
        panel.set(xlim=(0, 100), ylim=(0, 101))
        add_legend_below(panel)
    return save_plot(figure, out_path)


def plot_hota(metrics: TrackingMetrics, out_path: PathLike | None = None) -> Plot:
    """Plot the HOTA of `metrics` against the similarity threshold alpha, by class; save to `out_path` unless None."""
    classes = {name: scores for name, scores in metrics.classes.items() if scores and scores.hota_by_alpha}
    if not classes:
        raise LAA3DError("These metrics have no HOTA to plot.")
    titles = [f"{name}: HOTA {scores.hota:.1f}" for name, scores in classes.items()]
    figure, axes = create_panels(
        titles, metrics.scope.format_title("Tracking"), "minimum similarity of a match (alpha)", "HOTA"
    )
    for panel, (name, scores) in zip(axes, classes.items(), strict=True):
        curve, gate_m = scores.hota_by_alpha or {}, metrics.accumulator.inputs.protocol.classes[name].track_gate_m
        panel.plot(list(curve), list(curve.values()), marker=".", color=_PRIMARY_COLOR, clip_on=False)
        panel.axvline(0.5, color="grey", linestyle=":", label=f"the gate of CLEAR and Identity, {gate_m:g} m")
        panel.set(xlim=(0, 1), ylim=(0, 101))
        add_legend_below(panel)
    return save_plot(figure, out_path)


def plot_pose_accuracy(metrics: PoseMetrics, out_path: PathLike | None = None) -> Plot:
    """Plot the ADD and ADD-S accuracy of `metrics` against the threshold, by class; save to `out_path` unless None."""
    accumulator, percent = metrics.accumulator, np.arange(201)
    index_by_class = {name: index for index, (name, scores) in enumerate(metrics.classes.items()) if scores}
    figure, axes = create_panels(
        list(index_by_class),
        metrics.scope.format_title("Pose"),
        "error (% of the diameter)",
        "ground truth below it (%)",
    )
    for panel, index in zip(axes, index_by_class.values(), strict=True):
        mask = accumulator.is_gt_counted & (accumulator.inputs.ground_truth.classes == index)
        for label, errors_m, color in zip(
            ("ADD", "ADD-S"), accumulator.errors_m, (_PRIMARY_COLOR, _ACCENT_COLOR), strict=True
        ):
            # Misses are NaN and sort last.
            errors_percent = np.sort(100 * errors_m[mask] / accumulator.diameter_m[mask])
            panel.plot(
                percent, 100 * errors_percent.searchsorted(percent) / len(errors_percent), color=color, label=label
            )
        panel.axvline(50, color="grey", linestyle=":")
        panel.set(xlim=(0, percent[-1]), ylim=(0, 101))
        add_legend_below(panel)
    return save_plot(figure, out_path)


def plot_forecast_error(metrics: ForecastMetrics, out_path: PathLike | None = None) -> Plot:
    """Plot the mean error of `metrics` per step for all, easy and hard windows; save to `out_path` unless None."""
    errors_m, hard = metrics.accumulator.errors_m, metrics.accumulator.windows.hard
    figure, (panel,) = create_panels(
        [""], metrics.scope.format_title("Trajectory prediction"), "steps ahead", "mean error (m)"
    )
    steps = np.arange(1, errors_m.shape[1] + 1)
    for label, mask, color in (
        ("all", hard | ~hard, "black"),
        ("easy", ~hard, _PRIMARY_COLOR),
        ("hard", hard, _ACCENT_COLOR),
    ):
        if mask.any():
            panel.plot(steps, errors_m[mask].mean(axis=0), marker=".", color=color, label=label)
    panel.set(xticks=steps, ylim=(0, None))
    panel.legend(frameon=False)
    return save_plot(figure, out_path)


def plot_diagnosis(diagnosis: Diagnosis, out_path: PathLike | None = None) -> Plot:
    """Plot the ADS gain from correcting each error type of `diagnosis`; save to `out_path` unless None."""
    figure, (panel,) = create_panels(
        [""], f"What ADS {diagnosis.ads:.2f} would gain without one kind of error", "points", ""
    )
    figure.set_size_inches(7, 3.2)
    panel.bar_label(
        panel.barh(list(diagnosis.points), list(diagnosis.points.values()), color=_PRIMARY_COLOR), fmt="%.2f", padding=3
    )
    panel.invert_yaxis()
    panel.grid(False, axis="y")
    panel.margins(x=0.1)
    panel.set_axisbelow(True)
    return save_plot(figure, out_path)
