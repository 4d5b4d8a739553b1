"""A grid of small panels, and drawing helpers shared by the statistics and domain-gap plots."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Patch

from laa3d_devkit.render.plots.figure import Plot, sanitize_text
from laa3d_devkit.utils.typing import FloatArray

# For splits and datasets: the color-blind safe Okabe-Ito palette.
COLORS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00")
NEUTRAL = "#8c97a3"

_MAX_COLUMNS = 3
# Inches. The layout is computed here because Matplotlib's layout engines render everything twice.
LEFT_MARGIN = 0.68
_CELL_WIDTH = 3.9
_PANEL_HEIGHT = 1.8
_RIGHT_MARGIN = 0.24
_TOP_MARGIN = 0.38
_BOTTOM_MARGIN = 0.52
_TITLE_HEIGHT = 0.36
_LEGEND_HEIGHT = 0.26
_ROW_HEIGHT = _TOP_MARGIN + _PANEL_HEIGHT + _BOTTOM_MARGIN


class PanelGrid:
    """A figure with a title, a legend and a grid of panels. A tall panel spans several rows."""

    def __init__(
        self, title: str, heights: Sequence[float], legend: Mapping[str, str], footer_height: float = 0.0
    ) -> None:
        """Lay out panels of the minimum `heights` above `footer_height`, in inches, under `title` and `legend`."""
        rows_by_column = [0] * min(len(heights), _MAX_COLUMNS)
        self._header_height = _TITLE_HEIGHT + _LEGEND_HEIGHT * bool(legend)
        self._cells: list[tuple[int, int, int]] = []
        for height in heights:
            column = rows_by_column.index(min(rows_by_column))
            row_count = math.ceil((_TOP_MARGIN + height + _BOTTOM_MARGIN) / _ROW_HEIGHT)
            self._cells.append((column, rows_by_column[column], row_count))
            rows_by_column[column] += row_count
        self._column_count = len(rows_by_column)
        self.width, self.height = (
            _CELL_WIDTH * max(len(rows_by_column), 2),
            self._header_height + _ROW_HEIGHT * max(rows_by_column) + footer_height,
        )
        self.figure = Plot(figsize=(self.width, self.height), facecolor="white")
        self.figure.set_layout_engine("none")
        self.add_text(0.15, 0.24, sanitize_text(title, int(self.width / 0.095)), fontsize=11, fontweight="bold")
        entries = self.figure.legend(
            [Patch(color=color) for color in legend.values()],
            ["name"] * len(legend),
            loc="center left",
            bbox_to_anchor=(0.05 / self.width, 1 - 0.5 / self.height),
            ncols=max(len(legend), 1),
            fontsize=9,
            frameon=False,
            handlelength=1,
        )
        max_name_length = int((self.width / max(len(legend), 1) - 0.5) / 0.078)
        for entry, name in zip(entries.get_texts(), legend, strict=True):
            # legend() omits names that start with _.
            entry.set(text=sanitize_text(name, max_name_length), parse_math=False)

    def add_text(self, left: float, top: float, text: str, **style: Any) -> None:
        """Add `text` with `style` at (`left`, `top`) inches from the top left corner."""
        self.figure.text(left / self.width, 1 - top / self.height, text, va="center", parse_math=False, **style)

    def add_axes(self, left: float, top: float, width: float, height: float) -> Axes:
        """Add unstyled axes of `width` x `height` at (`left`, `top`) inches from the top left corner."""
        box = (left / self.width, 1 - (top + height) / self.height, width / self.width, height / self.height)
        return self.figure.add_axes(box)

    def add_panel(self, index: int, title: str, x_label: str, y_label: str = "", margin: float = LEFT_MARGIN) -> Axes:
        """Add the panel at `index` with `title`, `x_label`, `y_label` and a left `margin` in inches."""
        column, row, row_count = self._cells[index]
        cell_width = self.width / self._column_count
        left, top = cell_width * column, self._header_height + _ROW_HEIGHT * row + _TOP_MARGIN
        width, height = cell_width - margin - _RIGHT_MARGIN, _ROW_HEIGHT * row_count - _TOP_MARGIN - _BOTTOM_MARGIN
        panel = self.add_axes(left + margin, top, width, height)
        self.add_text(left + 0.15, top - 0.17, title, fontsize=10)
        panel.set_title("", y=1)  # Fixed title and label positions avoid measuring every tick.
        panel.set_xlabel(x_label, fontsize=8.5, color="0.25")
        panel.set_ylabel(y_label, fontsize=8.5, color="0.25")
        panel.xaxis.set_label_coords(0.5, -0.27 / height)
        panel.yaxis.set_label_coords(-0.42 / width, 0.5)
        panel.tick_params(labelsize=8, length=2, color="0.6")
        panel.spines[["top", "right"]].set_visible(False)
        panel.spines[["left", "bottom"]].set_color("0.6")
        panel.set_axisbelow(True)
        return panel


def draw_step_histogram(panel: Axes, edges: FloatArray, heights: FloatArray, color: str) -> None:
    """Draw a translucent histogram of `heights` between `edges` on `panel` in `color`."""
    steps = np.append(heights, heights[-1])
    panel.fill_between(edges, steps, step="post", color=color, alpha=0.12, linewidth=0)
    panel.step(edges, steps, where="post", color=color, linewidth=1.2)


def compute_log_ticks(low: float, high: float) -> tuple[list[float], list[str]]:
    """Return the log10 positions and the labels of round values from 10**`low` to 10**`high`."""
    factors = (1, 2, 5) if high - low <= 2.6 else (1, 3) if high - low <= 4 else (1,)
    powers = range(math.floor(low), math.ceil(high) + 1, math.ceil((high - low) / 6) or 1)
    values = [v for power in powers for f in factors if low - 1e-9 <= math.log10(v := f * 10.0**power) <= high + 1e-9]
    return [math.log10(value) for value in values], [f"{value:g}" for value in values]
