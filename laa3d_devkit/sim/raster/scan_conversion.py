"""Scan conversion shared by the polygon and mesh rasterizers."""

from __future__ import annotations

import math

from laa3d_devkit.sim.jit import compile_inline
from laa3d_devkit.utils.typing import FloatArray


@compile_inline
def find_first_sample(position: float, sample_count: int) -> int:
    """Return the index of the first sample at or after `position`. Samples lie at 0.5, 1.5 and so on."""
    return math.ceil(min(max(position - 0.5, 0.0), float(sample_count)))


@compile_inline
def scan_convex_polygon(points: FloatArray, count: int, spans: FloatArray) -> tuple[int, int]:
    """Write the x interval of the polygon `points[:count]` on each scanline to `spans` (lines, 2).

    Polygons that share an edge neither overlap nor leave a gap. Uncovered rows of `spans` are unchanged.

    Returns:
        The half-open range of covered scanlines.
    """
    line_count = len(spans)
    low, high = points[0, 1], points[0, 1]
    for i in range(1, count):
        low, high = min(low, points[i, 1]), max(high, points[i, 1])
    top, bottom = find_first_sample(low, line_count), find_first_sample(high, line_count)
    for line in range(top, bottom):
        spans[line, 0], spans[line, 1] = 1e30, -1e30
    for i in range(count):
        j = i + 1 if i + 1 < count else 0
        # Traverse top to bottom, so that both polygons of a shared edge round identically.
        a, b = (i, j) if points[i, 1] < points[j, 1] else (j, i)
        start, stop = find_first_sample(points[a, 1], line_count), find_first_sample(points[b, 1], line_count)
        if start < stop:
            slope = (points[b, 0] - points[a, 0]) / (points[b, 1] - points[a, 1])
            for line in range(start, stop):
                x = points[a, 0] + slope * (line + 0.5 - points[a, 1])
                spans[line, 0], spans[line, 1] = min(spans[line, 0], x), max(spans[line, 1], x)
    return top, bottom


@compile_inline
def compute_transmittance(distance_m: float, haze_m: float) -> float:
    """Return a fast approximation of exp(-distance_m / haze_m)."""
    optical_depth = distance_m / haze_m
    return 1 / (1 + optical_depth * (1 + optical_depth * (0.5 + 0.25 * optical_depth)))
