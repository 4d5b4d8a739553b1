"""Class and track colors, consistent across images and plots."""

from __future__ import annotations

import zlib
from collections.abc import Sequence

import numpy as np

Color = tuple[int, int, int]
"""Red, green and blue, from 0 to 255."""

PlotColor = tuple[float, float, float]
"""Red, green and blue for Matplotlib, from 0 to 1."""

GRAY: Color = (205, 205, 205)

# Light enough to contrast with a dark outline, and ordered so that consecutive IDs differ most.
PALETTE: tuple[Color, ...] = (
    (80, 255, 120),
    (255, 165, 40),
    (120, 230, 255),
    (255, 125, 230),
    (255, 245, 90),
    (175, 150, 255),
    (255, 105, 105),
    (60, 215, 190),
    (255, 205, 170),
    (110, 165, 255),
    (185, 220, 70),
)
# Darkening would make the first three colors indistinguishable to color-blind viewers; use Okabe-Ito equivalents.
_PLOT_COLOR_OVERRIDES = dict(zip(PALETTE, ((0.0, 0.62, 0.45), (0.9, 0.62, 0.0), (0.0, 0.45, 0.7)), strict=False))


def get_track_color(track_id: str | None) -> Color:
    """Return a deterministic color for `track_id`; gray for None."""
    if track_id is None:
        return GRAY
    return PALETTE[(int(track_id[-9:]) if track_id.isdecimal() else zlib.crc32(track_id.encode())) % len(PALETTE)]


def category_color(categories: Sequence[str], name: str) -> Color:
    """Return the RGB color of the class `name` by its index in `categories`; gray if it is not in the list."""
    return PALETTE[categories.index(name) % len(PALETTE)] if name in categories else GRAY


def to_plot_color(color: Color) -> PlotColor:
    """Darken the overlay `color` for a white background and convert it to Matplotlib's range."""
    if color in _PLOT_COLOR_OVERRIDES:
        return _PLOT_COLOR_OVERRIDES[color]
    red, green, blue = 0.8 * (np.array(color) / 255) ** 1.5 * min(1, (190 / color[1] if color[1] else 1) ** 0.6)
    return red, green, blue
