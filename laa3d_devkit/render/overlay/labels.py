"""Position each text label near its box without covering a box or another label."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from laa3d_devkit.geometry import EDGES
from laa3d_devkit.media import Image
from laa3d_devkit.render.overlay.canvas import Canvas, Rect
from laa3d_devkit.render.overlay.colors import Color
from laa3d_devkit.render.overlay.insets import Inset
from laa3d_devkit.render.overlay.layers import Scene
from laa3d_devkit.render.overlay.occupancy import (
    OccupancyGrid,
    as_rect,
    compute_areas,
    compute_connectors,
    compute_line_lengths,
    compute_overlap_mask,
)
from laa3d_devkit.utils.typing import FloatArray, IntArray

_MAX_COVERED_FRACTION = 0.1  # Fraction of the image that labels may cover.
_MAX_FAILURES = 50  # Stop after this many labels found no free position.
_EDGE_SAMPLE_WEIGHTS = np.linspace(np.eye(8)[EDGES[:, 0]], np.eye(8)[EDGES[:, 1]], 5).reshape(-1, 8)  # Corner weights.
_RING_COUNT = 6  # Candidate positions form rings around the box, one label height apart.
_CANDIDATES_PER_RING = 12
_CANDIDATE_COUNT = _RING_COUNT * _CANDIDATES_PER_RING
_MAX_DISPLACED_FRAMES = 25  # After this many frames, a label in an outer ring is repositioned.


@dataclass(frozen=True)
class TextLabel:
    """A text panel, its rectangle, and the leader line to its box if they are not adjacent."""

    panel: Image
    rect: Rect
    color: Color
    leader_px: FloatArray | None
    box_index: int
    """Scene row of the labeled box."""
    candidate_index: int
    """Index of its position among the candidates around the box."""
    age: int
    """Number of video frames at that candidate index."""


def arrange_labels(
    canvas: Canvas,
    scene: Scene,
    occupancy: OccupancyGrid,
    footprints_px: FloatArray,
    insets: Sequence[Inset],
    previous_by_row: Mapping[int, TextLabel],
) -> tuple[list[TextLabel], int]:
    """Position the labels of `scene`.

    Args:
        canvas: The image to position the labels on.
        scene: The visible boxes.
        occupancy: Occupied rectangles, starting with `footprints_px`; updated in place.
        footprints_px: (N, 4) bounds of everything drawn for each box.
        insets: The positioned insets.
        previous_by_row: The previous frame's labels, whose candidate index is kept while it is free.

    Returns:
        The positioned labels, and the count of omitted labels.
    """
    texts = {row: text for row in range(len(scene)) if (text := scene.get_label(row))}
    anchors_px, at_window = footprints_px.copy(), np.zeros(len(scene), bool)
    for inset in insets:  # Anchor at the inset window, unless it contains another box of the same line style.
        is_dashed = scene.dashed[compute_overlap_mask(np.array([inset.window], float), scene.bounds_px)[0]]
        unambiguous_rows = inset.box_indices[
            np.bincount(is_dashed, minlength=2)[scene.dashed[inset.box_indices].astype(int)] == 1
        ]
        anchors_px[unambiguous_rows], at_window[unambiguous_rows] = inset.window, True
    edge_points_px = _sample_edge_points(scene)
    labels: dict[int, TextLabel] = {}
    remaining_area = _MAX_COVERED_FRACTION * canvas.width * canvas.height

    def try_add_label(row: int, previous: TextLabel | None) -> bool:
        nonlocal remaining_area
        panel, anchor = canvas.render_text_panel([(texts[row], scene.colors[row])]), anchors_px[row]
        position = _find_label_rect(
            occupancy,
            anchor,
            panel,
            footprints_px,
            bool(scene.dashed[row]),
            previous.candidate_index if previous else None,
        )
        if position is None:
            return False
        candidate_index, rect = position
        leader_px = (
            compute_connectors(rect, anchor) if at_window[row] else _compute_leader(rect, edge_points_px[row], anchor)
        )
        needs_leader = compute_line_lengths(leader_px) > 3 * occupancy.gap_px
        age = 0 if previous is None else previous.age + 1
        labels[row] = TextLabel(
            panel, as_rect(rect), scene.colors[row], leader_px if needs_leader else None, row, candidate_index, age
        )
        occupancy.reserve(rect)
        if needs_leader:
            occupancy.reserve_line(leader_px)
        remaining_area -= panel.shape[0] * panel.shape[1]
        return True

    for row, previous in previous_by_row.items():
        if (
            row in texts
            and remaining_area > 0
            and not (previous.candidate_index >= _CANDIDATES_PER_RING and previous.age >= _MAX_DISPLACED_FRAMES)
        ):
            try_add_label(row, previous)
    failure_count = 0
    for row in texts:
        if row not in labels and remaining_area > 0 and failure_count < _MAX_FAILURES:
            failure_count += not try_add_label(row, None)
    return list(labels.values()), len(texts) - len(labels)


def _sample_edge_points(scene: Scene) -> FloatArray:
    """Return (N, P, 2) pixels along each box's edges; infinite outside the image."""
    pixels = scene.camera.project(_EDGE_SAMPLE_WEIGHTS @ scene.corners)
    pixels[~np.all((pixels >= 0) & (pixels <= (scene.camera.width, scene.camera.height)), axis=2)] = np.inf
    return pixels


def _compute_leader(rect: FloatArray, edge_points_px: FloatArray, footprint: FloatArray) -> FloatArray:
    """Return the shortest line from `rect` to the box's edges, or to `footprint` if no edge point is visible."""
    starts_px = np.minimum(np.maximum(edge_points_px, rect[:2]), rect[2:])
    best = np.hypot(*(edge_points_px - starts_px).T).argmin()
    return (
        compute_connectors(rect, footprint)
        if edge_points_px[best, 0] == np.inf
        else np.array([starts_px[best], edge_points_px[best]])
    )


def _find_label_rect(
    occupancy: OccupancyGrid,
    anchor: FloatArray,
    panel: Image,
    footprints_px: FloatArray,
    below: bool,
    required_index: int | None,
) -> tuple[int, FloatArray] | None:
    """Return the best free (candidate index, rectangle), testing only `required_index` unless it is None.

    Negative indices are positions inside the box.
    """
    height, width = panel.shape[:2]
    candidate_indices = np.arange(_CANDIDATE_COUNT) if required_index is None else np.array([required_index])
    rects = _compute_candidate_rects(occupancy, anchor, width, height, below, candidate_indices)
    free = occupancy.is_free(rects)
    if free[0]:
        return int(candidate_indices[0]), rects[0]
    if not free.any():
        # Allow labels inside large boxes, which leave no free space outside.
        large = np.zeros(len(occupancy.occupied), bool)
        large[: len(footprints_px)] = compute_areas(footprints_px) > 20 * width * height
        if required_index is None and compute_areas(anchor[None]) > 20 * width * height:
            candidate_indices = np.arange(-_CANDIDATE_COUNT, _CANDIDATE_COUNT)
            rects = _compute_candidate_rects(occupancy, anchor, width, height, below, candidate_indices)
        free = occupancy.is_free(rects, ignore=large)
    if not free.any():
        return None
    candidate_indices, rects = candidate_indices[free], rects[free]
    best = 0 if free[0] else np.argmin(occupancy.count_crossings(compute_connectors(rects, anchor), anchor))
    return int(candidate_indices[best]), rects[best]


def _compute_candidate_rects(
    occupancy: OccupancyGrid, anchor: FloatArray, width: int, height: int, below: bool, candidate_indices: IntArray
) -> FloatArray:
    """Return (C, 4) rectangles for `candidate_indices`, ordered by ring: above or below `anchor`, then beside it."""
    x1, y1, x2, y2 = anchor.tolist()
    gap_px, rects = occupancy.gap_px, []
    lefts = [
        round(max(min(x, occupancy.width - width), 0)) for x in ((x1 + x2 - width) / 2, x1, x2 - width, x2, x1 - width)
    ]
    for (
        candidate_index
    ) in candidate_indices.tolist():  # Scalar code is faster: a video frame usually tests one candidate.
        ring, slot = divmod(candidate_index, _CANDIDATES_PER_RING)
        away_px, (side, column) = gap_px + ring % _RING_COUNT * (height + gap_px), divmod(slot, len(lefts))
        if side == 2:
            left, top = round(x1 - width - away_px if column else x2 + away_px), round((y1 + y2 - height) / 2)
        else:
            away_px = away_px if ring >= 0 else -(away_px + 2 * gap_px + height)
            left, top = lefts[column], round(y1 - height - away_px if side == below else y2 + away_px)
        rects.append((left, top, left + width, top + height))
    return np.array(rects, float)


def draw_labels(canvas: Canvas, labels: Sequence[TextLabel]) -> None:
    """Draw the leader lines of `labels` on `canvas`, and then their text panels."""
    for label in labels:
        if label.leader_px is not None:
            canvas.draw_connector(label.leader_px, label.color)
    for label in labels:
        canvas.paste(label.panel, *label.rect[:2])
