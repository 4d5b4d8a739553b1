"""Insets: magnified crops of small aircraft, positioned along the image border and connected to their source."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from laa3d_devkit.media import Image
from laa3d_devkit.render.overlay.canvas import WHITE, Canvas, Rect, resize_image
from laa3d_devkit.render.overlay.layers import Scene
from laa3d_devkit.render.overlay.occupancy import (
    OccupancyGrid,
    as_rect,
    compute_connectors,
    compute_crossing_mask,
    compute_line_lengths,
)
from laa3d_devkit.render.overlay.wireframe import Wireframe
from laa3d_devkit.utils.typing import BoolArray, FloatArray, IntArray

# Sizes are for an image 1280 pixels wide.
_MAX_TINY_SIZE_PX = 44
_MAX_GROUP_SIZE_PX = 60
_MAX_GROUP_TO_BOX_RATIO = 2.5  # A wider group would magnify its seed box too little.
_MIN_WINDOW_SIZE_PX = 20
_WINDOW_TO_GROUP_RATIO = 1.5  # Leaves space for the heading marker and some background.
_WINDOW_SIZE_TOLERANCE = (0.8, 1.6)  # In a video, a window keeps its size within these ratios of the target.
_INSET_SIZES_PX = (208, 160, 120)  # The smaller sizes apply with many insets or little free space.
_MIN_INSET_SIZE_PX = 48  # Independent of the image size.
_MIN_ZOOM = 2
_CROSSING_PENALTY_PX = 300  # Cost added to a connector's length per rectangle that it crosses.
_MAX_CONNECTOR_COST_PX = 700  # Includes the crossing penalties.


@dataclass(frozen=True)
class Inset:
    """A source `window` of the image, and the `rect` in which it is shown magnified."""

    window: Rect
    rect: Rect
    box_indices: IntArray
    """Scene rows of the magnified boxes."""
    connector_px: FloatArray
    """The (2, 2) line from `rect` to `window`."""


def find_tiny_boxes(canvas: Canvas, scene: Scene) -> IntArray:
    """Return the rows of `scene` that are small enough on `canvas` to need an inset."""
    return np.flatnonzero(scene.span_px < _MAX_TINY_SIZE_PX * canvas.scale)


def arrange_insets(
    canvas: Canvas,
    scene: Scene,
    occupancy: OccupancyGrid,
    max_insets: int,
    previous_by_row: Mapping[int, Inset],
    is_transient: BoolArray | None,
) -> list[Inset]:
    """Position insets for the small boxes of `scene`. Adjacent boxes share one inset.

    Args:
        canvas: The image to position the insets on.
        scene: The visible boxes.
        occupancy: Occupied rectangles; updated in place.
        max_insets: Maximum number of insets.
        previous_by_row: The previous frame's insets, whose position and zoom are kept if possible.
        is_transient: (N,) mask of the boxes that may join an inset but not start one.
    """
    groups = _group_small_boxes(canvas, scene, 4 * max_insets, list(previous_by_row), is_transient)
    if not groups:
        return []
    previous_insets = [previous_by_row.get(int(group[0])) for group in groups]
    windows = [
        _compute_window(canvas, scene.bounds_px[group], previous)
        for group, previous in zip(groups, previous_insets, strict=True)
    ]
    occupancy.reserve(windows[:max_insets])
    insets: list[Inset] = []

    def try_add_inset(index: int, candidates: FloatArray, max_cost_px: float) -> bool:
        window = windows[index]
        if len(insets) == max_insets or candidates[0, 2] - candidates[0, 0] < _MIN_ZOOM * (window[2] - window[0]):
            return False
        if (
            best := _select_inset_rect(canvas, occupancy, np.array(window, float), candidates, insets, max_cost_px)
        ) is not None:
            insets.append(Inset(window, best[0], groups[index], best[1]))
            occupancy.reserve([best[0], window])
            occupancy.reserve_line(best[1])
        return best is not None

    kept_flags = [
        previous and try_add_inset(index, np.array([previous.rect], float), math.inf)
        for index, previous in enumerate(previous_insets)
    ]
    sizes_px = [round(min(size * canvas.scale, 0.4 * min(canvas.width, canvas.height))) for size in _INSET_SIZES_PX]
    sizes_px = [size for size in sizes_px[min(len(groups), max_insets) > 3 :] if size >= _MIN_INSET_SIZE_PX]
    for index in (index for index, is_kept in enumerate(kept_flags) if not is_kept and len(insets) < max_insets):
        for size_px in sizes_px:
            if try_add_inset(index, occupancy.get_border_candidates(size_px, size_px), _MAX_CONNECTOR_COST_PX):
                break
    return insets


def _group_small_boxes(
    canvas: Canvas, scene: Scene, max_groups: int, priority_rows: list[int], is_transient: BoolArray | None
) -> list[IntArray]:
    """Return up to `max_groups` clusters of small boxes, seeded by `priority_rows` and then by tiny boxes."""
    max_group_size_px = _MAX_GROUP_SIZE_PX * canvas.scale
    is_ungrouped = scene.span_px < max_group_size_px
    tiny = find_tiny_boxes(canvas, scene)
    # Prioritize the smallest ground-truth boxes. The smallest predictions usually have the lowest scores.
    gt_rows = tiny[~scene.dashed[tiny]]
    seeds = np.concatenate([np.array(priority_rows, np.int64), gt_rows[np.argsort(scene.span_px[gt_rows])], tiny])
    if is_transient is not None:
        seeds = seeds[~is_transient[seeds]]
    groups: list[IntArray] = []
    while len(seeds := seeds[is_ungrouped[seeds]]) and len(groups) < max_groups:
        rows = np.flatnonzero(is_ungrouped)
        rows = rows[np.argsort(np.abs(scene.bounds_px[rows] - scene.bounds_px[seeds[0]]).max(axis=1), kind="stable")]
        spans = np.maximum.accumulate(scene.bounds_px[rows, 2:]) - np.minimum.accumulate(scene.bounds_px[rows, :2])
        max_extent_px = _clamp(
            _MAX_GROUP_TO_BOX_RATIO * scene.span_px[seeds[0]], _MIN_WINDOW_SIZE_PX * canvas.scale, max_group_size_px
        )
        groups.append(rows[: max(1, np.count_nonzero(spans.max(axis=1) <= max_extent_px))])
        is_ungrouped[groups[-1]] = False
    return groups


def _compute_window(canvas: Canvas, bounds_px: FloatArray, previous: Inset | None) -> Rect:
    """Return an integer square around `bounds_px`, shifted into the image."""
    x1, y1, x2, y2 = (pick(edges) for pick, edges in zip((min, min, max, max), bounds_px.T.tolist(), strict=True))
    target_size_px = max(max(x2 - x1, y2 - y1) * _WINDOW_TO_GROUP_RATIO + 2, _MIN_WINDOW_SIZE_PX * canvas.scale)
    if previous is not None:
        target_size_px = _clamp(
            previous.window[2] - previous.window[0], *(ratio * target_size_px for ratio in _WINDOW_SIZE_TOLERANCE)
        )
    size_px = min(math.ceil(target_size_px), canvas.width, canvas.height)
    left = round(_clamp((x1 + x2 - size_px) / 2, 0, canvas.width - size_px))
    top = round(_clamp((y1 + y2 - size_px) / 2, 0, canvas.height - size_px))
    return left, top, left + size_px, top + size_px


def _clamp(value: float, low: float, high: float) -> float:
    return min(max(value, low), high)


def _select_inset_rect(
    canvas: Canvas,
    occupancy: OccupancyGrid,
    window: FloatArray,
    candidates: FloatArray,
    others: list[Inset],
    max_cost_px: float,
) -> tuple[Rect, FloatArray] | None:
    """Return the free candidate with the cheapest connector to `window`, and that connector."""
    candidates = candidates[occupancy.is_free(candidates)]
    connectors_px = compute_connectors(candidates, window)
    distance_px = compute_line_lengths(connectors_px)
    cost = distance_px / canvas.scale
    if max_cost_px < math.inf:
        cost += occupancy.count_crossings(connectors_px, window) * _CROSSING_PENALTY_PX
    is_valid = (distance_px > 8 * occupancy.gap_px) & (cost < max_cost_px)  # Leave space for the window's labels.
    if others:  # A connector under another inset would appear to belong to it.
        is_valid &= ~compute_crossing_mask(connectors_px, np.array([other.rect for other in others], float)).any(axis=1)
    if not is_valid.any():
        return None
    best = np.where(is_valid, cost, np.inf).argmin()
    return as_rect(candidates[best]), connectors_px[best]


def render_inset(canvas: Canvas, wireframe: Wireframe, inset: Inset) -> Image:
    """Render the content of `inset` with `wireframe`. Call it before drawing on `canvas`, or lines get magnified."""
    size_px = inset.rect[2] - inset.rect[0]
    close_up = Canvas(resize_image(canvas.get_region(inset.window), size_px, size_px), canvas.scale)
    wireframe.draw(close_up, inset.window)
    zoom = size_px / (inset.window[2] - inset.window[0])
    close_up.paste(
        close_up.render_text_panel([(f"{zoom:.{0 if zoom >= 3 else 1}f}\N{MULTIPLICATION SIGN}", WHITE)]), 0, 0
    )
    return close_up.image


def draw_insets(canvas: Canvas, insets: Sequence[Inset], contents: Sequence[Image]) -> None:
    """Draw the borders and connectors of `insets` on `canvas`, and then their `contents`."""
    for inset in insets:
        canvas.draw_border(inset.window, WHITE)
        canvas.draw_border(inset.rect, WHITE)
    for inset in insets:
        canvas.draw_connector(inset.connector_px, WHITE)
    for inset, content in zip(insets, contents, strict=True):
        canvas.get_region(inset.rect)[:] = content
