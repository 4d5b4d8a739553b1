"""Intersection over union of 2D boxes and of arbitrarily rotated cuboids."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from laa3d_devkit.geometry.cuboid import clip_polygons, get_face_polygons
from laa3d_devkit.geometry.vectors import as_vectors, split_components
from laa3d_devkit.utils.typing import FloatArray


def iou_2d(first: ArrayLike, second: ArrayLike) -> FloatArray:
    """Compute the IoU of `first` and `second` (..., 4), as x1, y1, x2, y2. Leading axes broadcast; NaN gives 0."""
    ax1, ay1, ax2, ay2 = split_components(as_vectors(first, 4, "A 2D box"))
    bx1, by1, bx2, by2 = split_components(as_vectors(second, 4, "A 2D box"))
    width = np.fmax(np.minimum(ax2, bx2) - np.maximum(ax1, bx1), 0)
    intersection = width * np.fmax(np.minimum(ay2, by2) - np.maximum(ay1, by1), 0)
    union = (ax2 - ax1) * (ay2 - ay1) + (bx2 - bx1) * (by2 - by1) - intersection
    iou: FloatArray = intersection / np.fmax(union, np.finfo(np.float64).tiny)
    return iou


def compute_intersection_volume(corners: FloatArray, size: FloatArray) -> FloatArray:
    """Compute the (N,) intersection volume of `corners` (3, 8, N) with axis-aligned cuboids of `size` (N, 3) at 0.

    By the divergence theorem, it is the flux through the faces of the field (clamp(x), 0, 0), restricted to the
    axis-aligned cuboid's extent in y and z. Coplanar faces need no special case.
    """
    half_size = np.tile(size.T / 2, 6)
    faces = get_face_polygons(corners)
    for axis in (1, 2):
        for sign in (1, -1):
            faces = clip_polygons(faces, half_size[axis] + sign * faces[axis])
    # clamp(x) + half is max(x + half, 0) - max(x - half, 0), and a constant has no flux.
    flux = _compute_flux_beyond(faces, -half_size[0]) - _compute_flux_beyond(faces, half_size[0])
    volume: FloatArray = np.maximum(flux.reshape(6, -1).sum(axis=0), 0)
    return volume


def _compute_flux_beyond(faces: FloatArray, x0: FloatArray) -> FloatArray:
    x, y, z = clip_polygons(faces, faces[0] - x0)
    dy, dz = y[1:] - y[0], z[1:] - z[0]
    areas = (dy[:-1] * dz[1:] - dy[1:] * dz[:-1]) / 2  # a fan of triangles, as seen along x
    return np.nan_to_num(np.sum(areas * ((x[0] + x[1:-1] + x[2:]) / 3 - x0), axis=0))
