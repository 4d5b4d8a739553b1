"""Project cuboids into the image, clipping them at the near plane and at the image border."""

from __future__ import annotations

from typing import Any

import numpy as np

from laa3d_devkit.geometry.camera import Camera
from laa3d_devkit.geometry.cuboid import clip_polygons, get_face_polygons
from laa3d_devkit.geometry.vectors import stack_components
from laa3d_devkit.utils.typing import FloatArray

NEAR_M = 0.05
"""Depth of the near clipping plane."""

_MAX_SEGMENT_LENGTH = 0.02  # on the plane z = 1, distortion bends such a segment by under 0.1 px
_MIN_EXTENT_PX = 1e-9  # a box that only touches the image's edge is not in it


def compute_image_boxes(corners: FloatArray, camera: Camera) -> FloatArray:
    """Compute x1, y1, x2, y2 (N, 4) around the part of `corners` (3, 8, N) visible to `camera`, or NaN."""
    depth = np.maximum(corners[2], NEAR_M)
    x, y = corners[0] / depth, corners[1] / depth
    u, v = camera.plane_to_pixels(x, y)
    x1, y1, x2, y2 = bounds = np.array([u.min(axis=0), v.min(axis=0), u.max(axis=0), v.max(axis=0)])

    # The corners decide most boxes: those entirely inside the image or entirely beyond one edge.
    corners_suffice = corners[2].min(axis=0) >= NEAR_M
    if camera.distortion is not None:
        corners_suffice &= np.maximum(np.ptp(x, axis=0), np.ptp(y, axis=0)) < _MAX_SEGMENT_LENGTH
    is_inside = corners_suffice & (x1 >= 0) & (y1 >= 0) & (x2 <= camera.width) & (y2 <= camera.height)
    is_invisible = corners_suffice & ((x2 <= 0) | (y2 <= 0) | (x1 >= camera.width) | (y1 >= camera.height))
    is_invisible |= corners[2].max(axis=0) <= NEAR_M
    clipped_indices = np.flatnonzero(~(is_inside | is_invisible))
    if len(clipped_indices):
        compute_bounds = _compute_pinhole_bounds if camera.distortion is None else _compute_distorted_bounds
        bounds[:, clipped_indices] = compute_bounds(corners[:, :, clipped_indices], camera.take(clipped_indices))
    bounds[:, is_invisible | ~(np.minimum(x2 - x1, y2 - y1) > _MIN_EXTENT_PX)] = np.nan
    return bounds.T


def _clip_faces_at_near_plane(corners: FloatArray) -> FloatArray:
    faces = get_face_polygons(corners)
    return clip_polygons(faces, faces[2] - NEAR_M) if np.any(corners[2] < NEAR_M) else faces


def _project_faces(corners: FloatArray, camera: Camera) -> tuple[FloatArray, FloatArray]:
    """Return the faces in pixels (2, V, 6 N), unclipped and clipped to the image, for a camera without distortion."""
    count = corners.shape[-1]
    x, y, z = _clip_faces_at_near_plane(corners).reshape(3, -1, count)
    visible = unclipped = np.array(camera.plane_to_pixels(x / z, y / z)).reshape(2, -1, 6 * count)
    for axis, size_px in enumerate((camera.width, camera.height)):
        visible = clip_polygons(visible, visible[axis])
        visible = clip_polygons(visible, np.tile(np.broadcast_to(size_px, count), 6) - visible[axis])
    return unclipped, visible


def _compute_pinhole_bounds(corners: FloatArray, camera: Camera) -> FloatArray:
    pixels = _project_faces(corners, camera)[1].reshape(2, -1, corners.shape[-1])
    size_px = stack_components(camera.width, camera.height).reshape(-1, 2).T
    return np.concatenate([np.clip(extremum.reduce(pixels, axis=1), 0, size_px) for extremum in (np.fmin, np.fmax)])


def _compute_outline_area_px2(faces: FloatArray) -> FloatArray:
    """Compute the (N,) area of each outline. The back faces cover it exactly once, also after near-plane clipping."""
    du, dv = faces[:, 1:] - faces[:, :1]
    signed = np.sum(du[:-1] * dv[1:] - du[1:] * dv[:-1], axis=0) / 2
    return np.asarray(np.fmax(signed, 0).reshape(6, -1).sum(axis=0))


def _build_distorted_outlines(corners: FloatArray, camera: Camera) -> tuple[Any, Any]:
    """Return Shapely polygons in pixels: each cuboid's distorted outline, and its part inside the image."""
    import shapely

    x, y, z = _clip_faces_at_near_plane(corners).reshape(3, -1, corners.shape[-1])
    points = np.stack([(x / z).T, (y / z).T], axis=-1)
    # Faces that were cut away are NaN; a repeat of another vertex leaves the hull as it is.
    valid_vertex = points[np.arange(len(points)), np.isnan(points[..., 0]).argmin(axis=1)]
    hulls = shapely.convex_hull(
        shapely.linestrings(np.nan_to_num(np.where(np.isnan(points), valid_vertex[:, None], points)))
    )
    hulls = shapely.segmentize(shapely.clip_by_rect(hulls, -20, -20, 20, 20), _MAX_SEGMENT_LENGTH)
    plane, cuboid_indices = shapely.get_coordinates(hulls, return_index=True)
    unclipped = shapely.set_coordinates(hulls, stack_components(*camera.take(cuboid_indices).plane_to_pixels(*plane.T)))
    is_invalid = ~shapely.is_valid(unclipped)  # distortion can make a thin polygon self-intersect
    unclipped[is_invalid] = shapely.make_valid(unclipped[is_invalid])
    return unclipped, shapely.intersection(unclipped, shapely.box(0, 0, camera.width, camera.height))


def _compute_distorted_bounds(corners: FloatArray, camera: Camera) -> FloatArray:
    import shapely

    return np.asarray(shapely.bounds(_build_distorted_outlines(corners, camera)[1]).T)


def _compute_distorted_areas(corners: FloatArray, camera: Camera) -> list[FloatArray]:
    import shapely

    return [shapely.area(outline) for outline in _build_distorted_outlines(corners, camera)]


def compute_truncation(corners: FloatArray, camera: Camera) -> FloatArray:
    """Compute the (N,) fraction of the projected area of `corners` (3, 8, N) outside the image of `camera`."""
    x1, y1, x2, y2 = compute_image_boxes(corners, camera).T
    fraction = np.isnan(x1).astype(np.float64)
    margin_px = np.minimum(np.minimum(x1, y1), np.minimum(camera.width - x2, camera.height - y2))
    at_edge = np.flatnonzero(margin_px < 1e-6)
    if len(at_edge):
        edge_inputs = corners[:, :, at_edge], camera.take(at_edge)
        unclipped, visible = (
            map(_compute_outline_area_px2, _project_faces(*edge_inputs))
            if camera.distortion is None
            else _compute_distorted_areas(*edge_inputs)
        )
        fraction[at_edge] = np.clip(1 - visible / unclipped, 0, 1)
    return fraction
