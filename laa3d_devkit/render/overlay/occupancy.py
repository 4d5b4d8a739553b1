"""Track the occupied rectangles of an image, to position legends, insets and labels without overlap."""

from __future__ import annotations

from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike

from laa3d_devkit.geometry.vectors import copy_read_only, stack_components
from laa3d_devkit.render.overlay.canvas import Rect
from laa3d_devkit.utils.typing import BoolArray, FloatArray, IntArray

_OUTWARD = np.array([-1, -1, 1, 1.0])


class OccupancyGrid:
    """The occupied rectangles (x1, y1, x2, y2) of an image."""

    def __init__(self, width: int, height: int, gap_px: int) -> None:
        self.width, self.height, self.gap_px = width, height, gap_px
        self.occupied = np.empty((0, 4))

    def reserve(self, rects: ArrayLike) -> None:
        """Mark `rects`, one rectangle or (N, 4), as occupied."""
        self.occupied = np.concatenate([self.occupied, np.asarray(rects).reshape(-1, 4)])

    def reserve_line(self, line_px: FloatArray) -> None:
        """Mark the (2, 2) `line_px` as occupied, approximated by a chain of small rectangles."""
        (x1, y1), (x2, y2) = line_px.tolist()
        rect_count = int(min(abs(x2 - x1), abs(y2 - y1)) / (4 * self.gap_px)) + 1
        x, y = (x2 - x1) / rect_count, (y2 - y1) / rect_count
        first_rect = x1 + min(x, 0) - 1, y1 + min(y, 0) - 1, x1 + max(x, 0) + 1, y1 + max(y, 0) + 1
        self.reserve(np.arange(rect_count)[:, None] * (x, y, x, y) + first_rect)

    def is_free(self, rects: FloatArray, ignore: BoolArray | None = None) -> BoolArray:
        """Return whether each of `rects` (C, 4) is in the image and free. `ignore` masks occupied rectangles."""
        inside = (rects * _OUTWARD <= (0, 0, self.width, self.height)).all(axis=1)
        occupied = self.occupied if ignore is None else self.occupied[~ignore]
        return np.asarray(inside & ~compute_overlap_mask(rects, occupied, self.gap_px / 2).any(axis=1))

    def count_crossings(self, lines_px: FloatArray, source: FloatArray) -> IntArray:
        """Count the occupied rectangles that each of the (C, 2, 2) `lines_px` crosses, except those overlapping
        `source`.
        """
        return np.asarray(
            compute_crossing_mask(lines_px, self.occupied[~compute_overlap_mask(source[None], self.occupied)[0]]).sum(
                axis=1
            )
        )

    def get_border_candidates(self, width: int, height: int) -> FloatArray:
        """Return (C, 4) rectangles of `width` x `height` along the image border, the four corners first."""
        return _compute_border_candidates(self.width, self.height, 2 * self.gap_px, width, height)

    def reserve_border_rect(self, width: int, height: int, previous_rect: Rect | None = None) -> Rect:
        """Reserve and return the `width` x `height` border rectangle that covers the least content.

        Ties resolve to the candidate nearest to `previous_rect`, or else the first.
        """
        candidates = self.get_border_candidates(width, height)
        if previous_rect is not None:  # Compare the nearer edges, since the size may have changed.
            moved_px = np.abs(candidates - previous_rect).reshape(-1, 2, 2).min(axis=1).sum(axis=1)
            candidates = candidates[np.argsort(moved_px, kind="stable")]
        # Covering a corner of a large box costs less than covering a small box entirely.
        cost = compute_overlap_mask(candidates, self.occupied) @ (
            1 / np.maximum(compute_areas(self.occupied), width * height / 4)
        )
        self.reserve(best := candidates[np.argmin(cost.round(12))])
        return as_rect(best)


@lru_cache(maxsize=64)
def _compute_border_candidates(image_width: int, image_height: int, margin: int, width: int, height: int) -> FloatArray:
    xs, ys = (
        np.linspace(
            margin, image_extent - margin - extent, 4 * max((image_extent - margin) // (extent + margin), 2) - 3
        ).round()
        for image_extent, extent in ((image_width, width), (image_height, height))
    )
    corners = [(x, y) for y in ys[[0, -1]] for x in xs[[0, -1]]]
    edge_positions = [(x, y) for y in ys[[0, -1]] for x in xs[1:-1]] + [(x, y) for x in xs[[0, -1]] for y in ys[1:-1]]
    left, top = np.maximum(np.array(corners + edge_positions), 0).T
    return copy_read_only(stack_components(left, top, left + width, top + height))


def compute_overlap_mask(rects: FloatArray, others: FloatArray, within_px: float = 0) -> BoolArray:
    """Return a (C, N) mask of whether each of `rects` is within `within_px` of each of `others`."""
    x1, y1, x2, y2 = (rects + _OUTWARD * within_px).T[..., None]
    left, top, right, bottom = others.T
    return np.asarray((x1 < right) & (x2 > left) & (y1 < bottom) & (y2 > top))


def compute_crossing_mask(lines_px: FloatArray, rects: FloatArray) -> BoolArray:
    """Return a (C, N) mask of whether each of the (C, 2, 2) `lines_px` crosses each of `rects`."""
    start, step = lines_px[:, :1], lines_px[:, 1:] - lines_px[:, :1]
    step = np.where(step == 0, 1e-9, step)
    low, high = (rects[:, :2] - start) / step, (rects[:, 2:] - start) / step
    return np.asarray(np.minimum(low, high).max(axis=2, initial=0) < np.maximum(low, high).min(axis=2, initial=1))


def compute_areas(rects: FloatArray) -> FloatArray:
    """Return the (N,) areas of `rects`."""
    return (rects[:, 2] - rects[:, 0]) * (rects[:, 3] - rects[:, 1])


def compute_connectors(rects: FloatArray, target: FloatArray) -> FloatArray:
    """Return the shortest lines (..., 2, 2) from `rects` (..., 4) to `target`, centered where their sides face."""
    low, high, lines = rects[..., :2], rects[..., 2:], np.empty((*rects.shape[:-1], 2, 2))
    center = (np.maximum(low, target[:2]) + np.minimum(high, target[2:])) / 2
    lines[..., 0, :] = np.minimum(np.maximum(center, low), high)
    lines[..., 1, :] = np.minimum(np.maximum(center, target[:2]), target[2:])
    return lines


def compute_line_lengths(lines: FloatArray) -> FloatArray:
    """Return the lengths of the (..., 2, 2) `lines`."""
    steps = lines[..., 1, :] - lines[..., 0, :]
    return np.asarray(np.hypot(steps[..., 0], steps[..., 1]))


def as_rect(edges: FloatArray) -> Rect:
    """Round `edges` to integer pixels."""
    x1, y1, x2, y2 = (round(edge) for edge in edges.tolist())
    return x1, y1, x2, y2
