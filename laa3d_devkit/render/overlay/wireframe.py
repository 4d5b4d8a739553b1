"""Draw 3D boxes as wireframes, with frustum clipping, lens distortion and heading markers."""

from __future__ import annotations

import numpy as np

from laa3d_devkit.geometry import EDGES, FACES, NEAR_M, Camera
from laa3d_devkit.geometry.cuboid import clip_polygons
from laa3d_devkit.geometry.vectors import stack_components
from laa3d_devkit.render.overlay.canvas import DARK, OUTLINE_OPACITY, Canvas, Rect
from laa3d_devkit.render.overlay.layers import Scene
from laa3d_devkit.render.overlay.occupancy import compute_overlap_mask
from laa3d_devkit.utils.typing import BoolArray, FloatArray, IntArray

_EDGE_ON_FACE = np.array([[set(edge) <= set(face) for edge in EDGES] for face in FACES])
_HEADING_LENGTH_RATIO = 0.3  # Length of the heading marker relative to the box length.
# Weights of the eight corners.
_FACE_CENTERS = np.eye(8)[FACES].mean(axis=1)
_OUTWARD = _FACE_CENTERS - 1 / 8
_HEADING_ENDS = _FACE_CENTERS[0] + np.outer([0, _HEADING_LENGTH_RATIO], _FACE_CENTERS[0] - _FACE_CENTERS[1])
_NOSE_OPACITY = 0.13
_MIN_BOLD_SIZE_PX = 160  # Bold lines would cover the aircraft in a smaller box.
_MIN_DETAIL_SIZE_PX = 40  # So would the front face's fill and the heading dot.
_SEGMENT_LENGTH_PX = 6  # Length of a dash, and of one straight segment of a distorted edge.
_FRUSTUM_MARGIN = 0.05  # Lines extend beyond the image by this fraction, which hides their clipped ends.


class Wireframe:
    """The edges and heading markers of a scene's boxes, clipped once for the image and all its insets."""

    def __init__(self, scene: Scene) -> None:
        self._scene, camera, has_nose = scene, scene.camera, scene.boxes.has_rotation
        view, headings_cam = compute_frustum_planes(camera), compute_heading_markers(scene.corners)
        edges_cam, box_indices, is_hidden, is_heading = compute_box_edges(scene.corners, headings_cam, has_nose)
        is_visible, self._edges_plane = clip_edges(edges_cam, view)
        self._box_indices, self._is_hidden = box_indices[is_visible], is_hidden[is_visible]
        self._dashed = scene.dashed[self._box_indices] & ~is_heading[is_visible]
        self._colors = list(dict.fromkeys(scene.colors))
        self._color_indices = np.array([self._colors.index(color) for color in scene.colors], np.int64)
        self._faces_px = _project_faces(scene.corners[:, FACES[0]], view, camera) if len(scene) else np.empty((0, 4, 2))
        self._has_face = has_nose & np.isfinite(self._faces_px).all(axis=(1, 2))
        self._tips_px = np.where(has_nose[:, None], camera.project(headings_cam[:, 1]), np.nan)

    def draw(self, canvas: Canvas, window: Rect | None = None) -> None:
        """Draw on `canvas`, which holds the scene's image or a magnified square `window` of it."""
        scene, thin_px = self._scene, canvas.line_px
        origin_px, zoom, is_visible = (0, 0), 1.0, np.ones(len(scene), bool)
        if window is not None:
            origin_px, zoom = window[:2], canvas.width / (window[2] - window[0])
            is_visible = compute_overlap_mask(np.array([window], float), scene.bounds_px)[0]
        span_px = scene.span_px * (zoom / max(canvas.scale, 1))
        has_detail = is_visible & (span_px > _MIN_DETAIL_SIZE_PX)
        for row in np.flatnonzero(has_detail & self._has_face).tolist():
            canvas.fill_polygon((self._faces_px[row] - origin_px) * zoom, scene.colors[row], _NOSE_OPACITY)

        edges = np.flatnonzero(is_visible[self._box_indices])
        if not len(edges):
            return
        source_segments_px, edge_indices = split_edges(
            self._edges_plane[edges], self._dashed[edges], scene.camera, _SEGMENT_LENGTH_PX * thin_px / zoom
        )
        segments_px = (source_segments_px - origin_px) * zoom
        box_indices = self._box_indices[edges[edge_indices]]
        is_hidden = self._is_hidden[edges[edge_indices]]
        bold, color_indices = span_px[box_indices] > _MIN_BOLD_SIZE_PX, self._color_indices[box_indices]
        widths = [(thin_px, ~bold & ~is_hidden), (2 * thin_px, bold & ~is_hidden)]
        colors = [
            (self._colors[index], color_indices == index)
            for index in sorted(set(self._color_indices[is_visible].tolist()))
        ]
        with canvas.apply_opacity(OUTLINE_OPACITY, segments_px, 2 * thin_px + 3):
            for width_px, has_width in (*widths, (thin_px, bold & is_hidden)):
                canvas.draw_lines(segments_px[has_width], DARK, width_px + thin_px)
            for color, has_color in colors:  # Faint hidden edges disambiguate the heading.
                canvas.draw_lines(segments_px[has_color & is_hidden], color, thin_px)
        for color, has_color in colors:
            for width_px, has_width in widths:
                canvas.draw_lines(segments_px[has_color & has_width], color, width_px)
        for row in np.flatnonzero(has_detail).tolist():
            radius_px = (3.5 if span_px[row] > _MIN_BOLD_SIZE_PX else 2) * thin_px
            canvas.draw_dot((self._tips_px[row] - origin_px) * zoom, radius_px, scene.colors[row])


def compute_heading_markers(corners: FloatArray) -> FloatArray:
    """Return (N, 2, 3) lines that point forward from the front face center of the (N, 8, 3) `corners`."""
    return _HEADING_ENDS @ corners


def compute_box_edges(
    corners: FloatArray, headings_cam: FloatArray, has_nose: BoolArray
) -> tuple[FloatArray, IntArray, BoolArray, BoolArray]:
    """Collect the lines to draw for the (N, 8, 3) `corners`, with `headings_cam` where `has_nose`.

    Returns:
        The (M, 2, 3) lines, and for each its box index, whether it is hidden, and whether it is a heading marker.
    """
    facing = np.einsum("nfi,nfi->nf", _OUTWARD @ corners, _FACE_CENTERS @ corners) < 0
    is_hidden = ~(facing @ _EDGE_ON_FACE) & facing.any(axis=1, keepdims=True)  # No edge is hidden from inside.
    return (
        np.concatenate([corners[:, EDGES].reshape(-1, 2, 3), headings_cam[has_nose]]),
        np.concatenate([np.arange(len(corners)).repeat(len(EDGES)), np.flatnonzero(has_nose)]),
        np.concatenate([is_hidden.ravel(), np.zeros(has_nose.sum(), bool)]),
        np.arange(is_hidden.size + has_nose.sum()) >= is_hidden.size,
    )


def compute_frustum_planes(camera: Camera) -> FloatArray:
    """Return the (5, 4) planes that bound the view of `camera`; p is inside where plane . (p, 1) >= 0."""
    steps = np.linspace(-_FRUSTUM_MARGIN, 1 + _FRUSTUM_MARGIN, 2 if camera.distortion is None else 5)
    rays = camera.back_project(stack_components(steps[:, None] * camera.width, steps * camera.height)).reshape(-1, 3)
    (left, top, _), (right, bottom, _) = rays.min(axis=0), rays.max(axis=0)
    return np.array([[0, 0, 1, -NEAR_M], [1, 0, -left, 0], [-1, 0, right, 0], [0, 1, -top, 0], [0, -1, bottom, 0]])


def clip_edges(edges_cam: FloatArray, frustum_planes: FloatArray) -> tuple[BoolArray, FloatArray]:
    """Clip `edges_cam` to `frustum_planes`. Return the visibility mask and the (M, 2, 2) endpoints at z = 1."""
    start, end = (edges_cam @ frustum_planes[:, :3].T + frustum_planes[:, 3]).transpose(1, 0, 2)
    crossing = start / np.where(start == end, 1, start - end)
    enters, leaves = np.where(start < 0, crossing, 0).max(axis=1), np.where(end < 0, crossing, 1).min(axis=1)
    is_visible = (enters < leaves) & ~np.any((start < 0) & (end < 0), axis=1)
    ends_cam = _interpolate_lines(edges_cam[is_visible], stack_components(enters, leaves)[is_visible])
    return is_visible, ends_cam[..., :2] / ends_cam[..., 2:]


def _interpolate_lines(lines: FloatArray, fractions: FloatArray) -> FloatArray:
    """Return the (M, P, k) points at the (M, P) `fractions` along the (M, 2, k) `lines`."""
    return lines[:, :1] + (lines[:, 1:] - lines[:, :1]) * fractions[..., None]


def split_edges(
    edges_plane: FloatArray, dashed: BoolArray, camera: Camera, segment_length_px: float
) -> tuple[FloatArray, IntArray]:
    """Split `edges_plane` into segments of `segment_length_px` where `dashed` or where `camera` has distortion.

    Returns:
        The (S, 2, 2) segments in pixels, and the edge index of each.
    """
    length_px = np.hypot(*(edges_plane[:, 1] - edges_plane[:, 0]).T) * camera.fx
    segment_counts = np.minimum(length_px / segment_length_px, 2000).astype(np.int64) | 1  # Odd: a dash at both ends.
    segment_counts[~dashed & (camera.distortion is None)] = 1
    edge_indices = np.arange(len(segment_counts)).repeat(segment_counts)
    segment_indices = np.arange(len(edge_indices)) - (np.cumsum(segment_counts) - segment_counts)[edge_indices]
    is_drawn = ~dashed[edge_indices] | (segment_indices % 2 == 0)
    edge_indices, segment_indices = edge_indices[is_drawn], segment_indices[is_drawn]
    ends = _interpolate_lines(
        edges_plane[edge_indices],
        stack_components(segment_indices, segment_indices + 1) / segment_counts[edge_indices, None],
    )
    return stack_components(*camera.plane_to_pixels(ends[..., 0], ends[..., 1])), edge_indices


def _project_faces(faces_cam: FloatArray, frustum_planes: FloatArray, camera: Camera) -> FloatArray:
    """Clip and project (N, 4, 3) faces to (N, V, 2) pixel polygons; NaN for a face that is out of view."""
    polygons = faces_cam.T
    for plane in frustum_planes[
        np.any(faces_cam.reshape(-1, 3) @ frustum_planes[:, :3].T + frustum_planes[:, 3] < 0, axis=0)
    ]:
        polygons = clip_polygons(polygons, np.tensordot(plane[:3], polygons, 1) + plane[3])
    x, y = polygons[:2] / polygons[2]
    if camera.distortion is not None:
        steps = np.linspace(0, 1, 24, endpoint=False)[:, None]
        x, y = (np.concatenate(a[:, None] + (np.roll(a, -1, axis=0) - a)[:, None] * steps) for a in (x, y))
    return stack_components(*camera.plane_to_pixels(x.T, y.T))
