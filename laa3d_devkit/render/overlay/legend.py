"""Render the legend: a title, the layer styles and warnings."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence

import numpy as np

from laa3d_devkit.media import Image
from laa3d_devkit.render.overlay.canvas import DARK, WHITE, Canvas, make_solid_image
from laa3d_devkit.render.overlay.colors import Color
from laa3d_devkit.render.overlay.layers import Layer, format_legend_entry

_AMBER: Color = (255, 205, 90)
_CHARACTER_WIDTH_RATIO = 0.6  # Mean character width relative to the font size.


def render_legend(
    canvas: Canvas, title: str, layers: Sequence[Layer], notes: Sequence[str], max_covered_fraction: float = 0.5
) -> Image | None:
    """Render `title` and the entries of `layers`, on one line if they fit, above `notes`.

    Returns:
        The panel, or None if it is empty or would cover more than `max_covered_fraction` of `canvas`.
    """
    entries = [(title, WHITE)] if title else []
    for style, count in ((layer.style, len(layer.boxes)) for layer in layers if layer.style.name):
        entries.append((f"{format_legend_entry(style)} ({count:,})", style.color))
    max_width_px = canvas.width - 4 * canvas.gap_px
    lines = [canvas.render_text_panel(entries)] if entries else []
    if lines and lines[0].shape[1] > max_width_px:
        lines = [canvas.render_text_panel([entry]) for entry in entries]
    max_characters = max(int(max_width_px / (canvas.font_px * _CHARACTER_WIDTH_RATIO)), 10)
    lines += [
        canvas.render_text_panel([(line, _AMBER)]) for note in notes for line in textwrap.wrap(note, max_characters)
    ]
    width_px = max((line.shape[1] for line in lines), default=0)
    if (
        not 0
        < width_px * len(lines) * canvas.text_panel_height_px
        <= max_covered_fraction * canvas.width * canvas.height
    ):
        return None
    if len(lines) == 1:
        return lines[0]
    return np.vstack([np.hstack([line, make_solid_image(width_px - line.shape[1], len(line), DARK)]) for line in lines])
