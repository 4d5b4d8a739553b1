"""Legends and point labels for Matplotlib axes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patheffects import withStroke

from laa3d_devkit.render.overlay.colors import to_plot_color
from laa3d_devkit.render.overlay.layers import Style
from laa3d_devkit.render.overlay.occupancy import OccupancyGrid
from laa3d_devkit.render.plots.figure import Plot, sanitize_text, save_plot
from laa3d_devkit.utils.typing import FloatArray, PathLike

_MAX_LABELS = 30
# In half label widths and in lines.
_CANDIDATE_OFFSETS = [(x, y) for lines in (1, 2.2, 3.4) for x in (0, 1.4, -1.4) for y in (lines, -lines)]


def make_legend_handle(style: Style, line: str = "") -> Line2D:
    """Return the legend handle of `style` with the line style `line`: a disc for ground truth, else a cross."""
    shape = "x" if style.dashed else "o"
    label = sanitize_text(style.name, 32).replace("$", r"\$")
    label = f" {label}" if label.startswith("_") else label  # Older Matplotlib omits labels with this prefix.
    return Line2D([], [], color=to_plot_color(style.color), marker=shape, ms=5, ls=line, label=label)


def style_axes(panel: Axes, title: str) -> None:
    """Apply the shared 2D style and `title` to `panel`."""
    panel.set_title(title, loc="left", fontsize="medium")
    panel.grid(alpha=0.25)
    panel.set_axisbelow(True)
    panel.spines[["top", "right"]].set_visible(False)


def annotate_points(panel: Axes, names: Sequence[tuple[str, FloatArray, Any]], obstacles: Sequence[FloatArray]) -> None:
    """Label each (text, position, color) of `names` on `panel`, if it avoids `obstacles` and the other labels."""
    origin, px_per_pt = panel.bbox.min, panel.figure.dpi / 72
    occupancy = OccupancyGrid(round(panel.bbox.width), round(panel.bbox.height), 1)
    points_px = panel.transData.transform(np.reshape(obstacles, (-1, 2))) - origin
    occupancy.reserve(np.hstack([points_px - 3 * px_per_pt, points_px + 3 * px_per_pt]))
    for name, position, color in names[:_MAX_LABELS]:
        text = sanitize_text(name, 50)
        size_pt = np.array([5.6 * len(text), 9])
        offsets_pt = np.multiply(_CANDIDATE_OFFSETS, [size_pt[0] / 2, 10])
        centers_px = panel.transData.transform(position) - origin + offsets_pt * px_per_pt
        candidates = np.hstack([centers_px - size_pt * px_per_pt / 2, centers_px + size_pt * px_per_pt / 2])
        if (free := np.flatnonzero(occupancy.is_free(candidates))).size:
            occupancy.reserve(candidates[free[0]])
            text_style: dict[str, Any] = {
                "ha": "center",
                "va": "center",
                "fontsize": 8,
                "color": color,
                "parse_math": False,
            }
            text_style["path_effects"] = [withStroke(linewidth=2.5, foreground="white")]  # The text may cross a box.
            if free[0] > 1:  # Add a leader line unless the label is directly above or below its point.
                text_style["arrowprops"] = {"arrowstyle": "-", "color": color, "lw": 0.5, "shrinkA": 0, "shrinkB": 3}
                text_style["bbox"] = {"pad": 0.5, "fc": "none", "ec": "none"}
            offset_pt = tuple(offsets_pt[free[0]])
            panel.annotate(text, tuple(position), offset_pt, textcoords="offset points", **text_style).set_in_layout(
                False
            )


def finalize_plot(
    panel: Axes,
    handles: Sequence[Line2D],
    draw_point_labels: Callable[[], None],
    out_path: PathLike | None,
    *,
    owns_figure: bool,
) -> Plot:
    """Add the legend `handles`, call `draw_point_labels`, and save the figure of `panel` to `out_path` unless None.

    The legend goes below the figure if `owns_figure`, and otherwise inside the caller's axes.
    """
    figure = cast(Plot, panel.figure.figure)
    if handles and owns_figure:
        figure.legend(handles=handles, loc="outside lower center", ncols=min(len(handles), 7), frameon=False)
    elif handles:
        panel.legend(handles=handles, fontsize="small")
    figure.draw_without_rendering()  # Label positions depend on the final axes layout.
    draw_point_labels()
    return save_plot(figure, out_path)
