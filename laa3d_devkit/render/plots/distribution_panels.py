"""Plot distributions as panels: stacked by class, or side by side for splits and datasets."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.colors import to_hex
from matplotlib.ticker import FuncFormatter, MaxNLocator

from laa3d_devkit.analysis import Distribution, bins
from laa3d_devkit.render.overlay.colors import PALETTE, category_color, to_plot_color
from laa3d_devkit.render.plots.figure import Plot, sanitize_text
from laa3d_devkit.render.plots.panel_grid import (
    COLORS,
    LEFT_MARGIN,
    NEUTRAL,
    PanelGrid,
    compute_log_ticks,
    draw_step_histogram,
)
from laa3d_devkit.utils.typing import AnyArray, FloatArray

_LINE_HEIGHT, _CHARACTER_WIDTH = 0.145, 0.072  # inches
_MAX_NAMES, _MAX_CLASSES = 30, 6
_NAME_STYLE: dict[str, Any] = {"ha": "right", "va": "center_baseline", "fontsize": 8, "parse_math": False}


def plot_stacked_distributions(
    title: str, distributions: Sequence[Distribution], categories: Sequence[str] = ()
) -> Plot:
    """Plot the counts of `distributions` under `title`, stacking annotations by class in the colors of `categories`."""
    classes = distributions[0].groups if categories else ()
    shown_class_count = len(classes) if len(classes) <= _MAX_CLASSES else _MAX_CLASSES - 1
    colors = [*_get_class_colors(categories, classes[:shown_class_count]), NEUTRAL]
    legend = dict(zip(_truncate_names(classes, shown_class_count + 1), colors, strict=False))
    grid = PanelGrid(
        title, [_compute_panel_height(distribution, _MAX_NAMES, 1) for distribution in distributions], legend
    )
    for index, distribution in enumerate(distributions):
        by_class = distribution.attribute.table == "annotation"
        counts, bar_colors = (
            (_merge_trailing_columns(distribution.counts.T, shown_class_count + 1).T, colors)
            if by_class
            else (distribution.counts, [NEUTRAL])
        )
        count_label = f"{distribution.attribute.table}s"
        if distribution.edges is None:
            counts = _merge_trailing_columns(counts, _MAX_NAMES)
            panel = _add_categorical_panel(
                grid, index, distribution, _format_title(distribution), count_label, _MAX_NAMES
            )
            ends, rows = counts.cumsum(axis=0), np.arange(counts.shape[1])
            for start, end, color in zip(ends - counts, ends, bar_colors, strict=False):
                _draw_bars(panel, start, end, rows - 0.38, rows + 0.38, color)
            for row, end in enumerate(ends[-1]):
                panel.text(
                    end + 0.015 * ends.max(), row, _format_percent(end / counts.sum()), va="center", fontsize=7.5
                )
            _configure_count_axis(panel, "x", 1.16 * ends.max(), integer_ticks=True)
        else:
            panel, edges = _add_numeric_panel(grid, index, distribution, _format_title(distribution), count_label)
            for end, color in reversed(list(zip(counts.cumsum(axis=0), bar_colors, strict=False))):
                panel.fill_between(edges, np.append(end, end[-1]), step="post", color=color, linewidth=0)
            if distribution.attribute.compute_edges is bins.compute_integer_edges:
                panel.vlines(edges[1:-1], 0, distribution.total.max(), color="white", linewidth=1.5)
            _configure_count_axis(panel, "y", 1.05 * distribution.total.max(), integer_ticks=True)
    return grid.figure


def plot_grouped_distributions(
    title: str, distributions: Sequence[Distribution], legend: Sequence[str], gaps: Mapping[str, float]
) -> Plot:
    """Plot the percentages of `distributions` under `title`, one group per `legend` entry, headed by their `gaps`."""
    group_count = len(legend)
    max_names = 2 * _MAX_NAMES // max(group_count, 2)
    heights = [
        _compute_panel_height(distribution, max_names, max(1, group_count / 2)) for distribution in distributions
    ]
    grid = PanelGrid(title, heights, dict(zip(legend, COLORS, strict=False)))
    for index, distribution in enumerate(distributions):
        heading = f"{distribution.attribute.title.capitalize()}: gap {gaps[distribution.attribute.name]:.1f}"
        percent = np.nan_to_num(distribution.percent[:group_count])
        count_label = f"% of {distribution.attribute.table}s"
        if distribution.edges is None:
            percent = _merge_trailing_columns(percent, max_names)
            panel = _add_categorical_panel(grid, index, distribution, heading, count_label, max_names)
            for group, (percentages, color) in enumerate(zip(percent, COLORS, strict=False)):
                tops = np.arange(len(percentages)) - 0.4 + 0.8 * group / group_count
                _draw_bars(panel, 0 * percentages, percentages, tops, tops + 0.8 / group_count, color)
        else:
            panel, edges = _add_numeric_panel(grid, index, distribution, heading, count_label)
            for percentages, color in zip(percent, COLORS, strict=False):
                draw_step_histogram(panel, edges, percentages, color)
        _configure_count_axis(panel, "x" if distribution.edges is None else "y", 1.05 * percent.max() or 1)
    return grid.figure


def _get_class_colors(categories: Sequence[str], classes: Sequence[str]) -> list[str]:
    """Return the overlay colors of `classes`. Where the palette repeats, the rarer class gets an unused color."""
    overlay_colors = [category_color(categories, name) for name in classes]
    unused_colors = (color for color in PALETTE if color not in overlay_colors)
    return [
        to_hex(to_plot_color(next(unused_colors) if color in overlay_colors[:index] else color))
        for index, color in enumerate(overlay_colors)
    ]


def _format_title(distribution: Distribution) -> str:
    missing_fraction = distribution.unknown.sum() / (distribution.unknown.sum() + distribution.counts.sum())
    return distribution.attribute.title.capitalize() + (
        f" ({_format_percent(missing_fraction)} unknown)" if missing_fraction else ""
    )


def _format_percent(fraction: float) -> str:
    return "<1%" if fraction < 0.01 else f"{fraction:.0%}"


def _compute_panel_height(distribution: Distribution, max_names: int, lines_per_name: float) -> float:
    return _LINE_HEIGHT * lines_per_name * min(len(distribution.names), max_names)


def _merge_trailing_columns(values: AnyArray, max_columns: int) -> AnyArray:
    """Reduce `values` to `max_columns` columns, the last of which sums the remainder."""
    return np.add.reduceat(values, np.arange(min(values.shape[1], max_columns)), axis=1)


def _truncate_names(names: Sequence[str], max_names: int) -> list[str]:
    return (
        list(names) if len(names) <= max_names else [*names[: max_names - 1], f"{len(names) - max_names + 1:,} others"]
    )


def _add_categorical_panel(
    grid: PanelGrid, index: int, distribution: Distribution, title: str, count_label: str, max_names: int
) -> Axes:
    names = [sanitize_text(name) for name in _truncate_names(distribution.names, max_names)]
    panel = grid.add_panel(
        index, title, count_label, margin=max(LEFT_MARGIN, 0.25 + _CHARACTER_WIDTH * max(map(len, names)))
    )
    panel.set(yticks=[], ylim=(max(len(names), 3) - 0.4, -0.6))
    for row, name in enumerate(names):  # Text objects render much faster than tick labels.
        panel.text(-0.025, row, name, transform=panel.get_yaxis_transform(), **_NAME_STYLE)
    return panel


def _add_numeric_panel(
    grid: PanelGrid, index: int, distribution: Distribution, title: str, count_label: str
) -> tuple[Axes, FloatArray]:
    """Return the panel and the bin edges in its x coordinates."""
    attribute, edges = distribution.attribute, np.asarray(distribution.edges)
    label = attribute.label + (", with strays in the end bins" if distribution.open_ends else "")
    panel = grid.add_panel(index, title, label, count_label)
    if attribute.compute_edges is bins.compute_log_edges:
        edges = np.log10(edges)
        panel.set_xticks(*compute_log_ticks(edges[0], edges[-1]))
    elif attribute.compute_edges is bins.compute_angle_edges:
        panel.set_xticks(np.linspace(edges[0], edges[-1], 7))
    else:
        panel.xaxis.set_major_locator(MaxNLocator(7, steps=[1, 2, 5, 10], integer=bool(edges[-1] > 4)))
    panel.set_xlim(edges[0], edges[-1])
    return panel, edges


def _draw_bars(panel: Axes, left: AnyArray, right: AnyArray, top: AnyArray, bottom: AnyArray, color: str) -> None:
    corners = np.array([[left, top], [right, top], [right, bottom], [left, bottom]]).transpose(2, 0, 1)
    panel.add_collection(PolyCollection(list(corners), facecolors=color, linewidths=0), autolim=False)


def _configure_count_axis(panel: Axes, axis_name: str, limit: float, *, integer_ticks: bool = False) -> None:
    axis = panel.xaxis if axis_name == "x" else panel.yaxis
    panel.set(**{f"{axis_name}lim": (0, limit)})
    axis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10], integer=integer_ticks))
    axis.set_major_formatter(FuncFormatter(_format_tick))
    axis.grid(color="0.92")


def _format_tick(number: float, _: int) -> str:
    return f"{number / 1e6:g}M" if number >= 1e6 else f"{number / 1e3:g}k" if number >= 1e3 else f"{number:g}"
