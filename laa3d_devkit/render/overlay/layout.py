"""Compute an overlay's layout, in priority order: boxes, legend, insets, labels. Keep it stable across frames."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest

import numpy as np

from laa3d_devkit.media import Image
from laa3d_devkit.render.overlay.canvas import Canvas, Rect
from laa3d_devkit.render.overlay.insets import Inset, arrange_insets, find_tiny_boxes
from laa3d_devkit.render.overlay.labels import TextLabel, arrange_labels
from laa3d_devkit.render.overlay.layers import Scene
from laa3d_devkit.render.overlay.occupancy import OccupancyGrid
from laa3d_devkit.render.overlay.wireframe import compute_heading_markers
from laa3d_devkit.utils.text import format_count
from laa3d_devkit.utils.typing import BoolArray, FloatArray, IntArray


@dataclass(frozen=True)
class OverlayLayout:
    """The positioned legend panels, insets and labels, and notes on those omitted."""

    panel_rects: list[Rect | None]
    insets: list[Inset]
    labels: list[TextLabel]
    omissions: list[str]


@dataclass(frozen=True)
class PreviousLayout:
    """The previous frame's positions, keyed by the rows of the current scene. They are reused if free."""

    panel_rects: Sequence[Rect | None] = ()
    insets: Mapping[int, Inset] = field(default_factory=dict)
    labels: Mapping[int, TextLabel] = field(default_factory=dict)
    is_transient: BoolArray | None = None
    """(N,) mask of the boxes that are too new to start an inset."""


def compute_layout(
    canvas: Canvas,
    scene: Scene,
    panels: Sequence[Image | None],
    *,
    labels: bool,
    max_insets: int,
    previous_layout: PreviousLayout | None = None,
) -> OverlayLayout:
    """Position the legend `panels`, up to `max_insets` insets and, if `labels`, the labels of `scene` on `canvas`.

    Positions of `previous_layout` are reused where possible. Nothing is drawn.
    """
    occupancy = OccupancyGrid(canvas.width, canvas.height, canvas.gap_px)
    footprints_px = _compute_footprints(canvas, scene)
    occupancy.reserve(footprints_px)
    previous_layout = previous_layout or PreviousLayout()
    panel_rects = [
        None if panel is None else occupancy.reserve_border_rect(panel.shape[1], panel.shape[0], previous)
        for panel, previous in zip_longest(panels, previous_layout.panel_rects)
    ]
    insets = arrange_insets(canvas, scene, occupancy, max_insets, previous_layout.insets, previous_layout.is_transient)
    text_labels, omitted_label_count = (
        arrange_labels(canvas, scene, occupancy, footprints_px, insets, previous_layout.labels) if labels else ([], 0)
    )
    omitted_insets = set(find_tiny_boxes(canvas, scene) if max_insets else ()).difference(
        *(inset.box_indices for inset in insets)
    )
    return OverlayLayout(panel_rects, insets, text_labels, format_omissions(omitted_label_count, len(omitted_insets)))


def format_omissions(omitted_label_count: int, omitted_insets: int) -> list[str]:
    """Return a note on the counts `omitted_label_count` and `omitted_insets`; empty if both are 0."""
    parts = [
        format_count(count, noun)
        for count, noun in ((omitted_label_count, "label"), (omitted_insets, "inset"))
        if count
    ]
    return [f"No room for {' and '.join(parts)}."] if parts else []


def _compute_footprints(canvas: Canvas, scene: Scene) -> FloatArray:
    """Return (N, 4) bounds of each box's wireframe, including line width and heading marker."""
    tips_px = scene.camera.project(compute_heading_markers(scene.corners)[:, 1])
    tips_px[~scene.boxes.has_rotation] = np.nan
    low, high = np.fmin(scene.bounds_px[:, :2], tips_px), np.fmax(scene.bounds_px[:, 2:], tips_px)
    return np.clip(np.hstack([low - canvas.line_px, high + canvas.line_px]), 0, [canvas.width, canvas.height] * 2)


_MAX_DISPLACEMENT_PX = 40  # Association gate for boxes without a track ID, added to the box size.
_MIN_STABLE_FRAMES = 3  # A prediction younger than this cannot start an inset.


class Memory:
    """Layout history that keeps labels, insets and the legend stable. Pass one instance with each frame, in order."""

    def __init__(self) -> None:
        self._last: tuple[Scene, OverlayLayout] | None = None
        self._ages: IntArray = np.arange(0)


def get_previous_layout(memory: Memory, scene: Scene) -> PreviousLayout:
    """Map the layout in `memory` to the rows of `scene`, and update the box ages."""
    if memory._last is None:
        memory._ages = np.zeros(len(scene), np.int64)
        return PreviousLayout(is_transient=scene.dashed)
    previous, plan = memory._last
    rows = _associate_boxes(previous, scene)
    ages = np.zeros(len(scene), np.int64)
    ages[list(rows.values())] = memory._ages[list(rows)] + 1
    memory._ages = ages
    # Sort each inset's seed box before its neighbors, so that it has priority for the position.
    members = sorted((rank, i, row) for i, item in enumerate(plan.insets) for rank, row in enumerate(item.box_indices))
    return PreviousLayout(
        panel_rects=plan.panel_rects,
        insets={rows[row]: plan.insets[i] for _, i, row in members if row in rows},
        labels={rows[label.box_index]: label for label in plan.labels if label.box_index in rows},
        is_transient=scene.dashed & (ages < _MIN_STABLE_FRAMES),
    )


def record_layout(memory: Memory, scene: Scene, plan: OverlayLayout) -> None:
    """Store `scene` and its layout `plan` in `memory` for the next frame."""
    memory._last = scene, plan


def _associate_boxes(previous: Scene, current: Scene) -> dict[int, int]:
    """Map rows of `previous` to rows of `current`, by track ID or else by nearest box of the same line style."""
    tracked = {identity: row for row, identity in enumerate(current.track_keys) if identity.track_id is not None}
    rows = {row: tracked[identity] for row, identity in enumerate(previous.track_keys) if identity in tracked}
    old, new = (
        [r for r, item in enumerate(scene.track_keys) if item.track_id is None] for scene in (previous, current)
    )
    if old and new:
        from laa3d_devkit.utils.assignment import assign_greedy

        moved_px = np.abs(previous.bounds_px[old, None] - current.bounds_px[new]).max(axis=2)
        is_same_style = previous.dashed[old, None] == current.dashed[new]
        first, second = np.nonzero(is_same_style & (moved_px < _MAX_DISPLACEMENT_PX + current.span_px[new]))
        order = np.argsort(moved_px[first, second], kind="stable")
        rows |= {old[first[pair]]: new[second[pair]] for pair in order[assign_greedy(first[order], second[order])]}
    return rows
