"""Corners, edges and faces of cuboids, and polygon clipping."""

from __future__ import annotations

import numpy as np

from laa3d_devkit.geometry.rotations import quaternion_to_batch_last_matrix
from laa3d_devkit.geometry.vectors import copy_read_only
from laa3d_devkit.utils.typing import FloatArray

CORNER_SIGNS = copy_read_only(
    np.array([[1, 1, 1, 1, -1, -1, -1, -1], [1, -1, -1, 1, 1, -1, -1, 1], [1, 1, -1, -1, 1, 1, -1, -1.0]]).T
)
"""(8, 3) along the body's x, y, z, in nuScenes' order: the first four corners are the nose's face."""

EDGES = np.array([0, 1, 1, 2, 2, 3, 3, 0, 4, 5, 5, 6, 6, 7, 7, 4, 0, 4, 1, 5, 2, 6, 3, 7]).reshape(12, 2)
"""Pairs of corners: four edges around the nose, four around the tail and four along the body."""

FACES = np.array([[0, 1, 2, 3], [7, 6, 5, 4], [0, 3, 7, 4], [1, 5, 6, 2], [0, 4, 5, 1], [3, 2, 6, 7]])
"""Nose, tail, left, right, top and bottom, each counterclockwise as seen from outside."""


def compute_corners_batch_last(center: FloatArray, size: FloatArray, rotation: FloatArray) -> FloatArray:
    """Compute corners (3, 8, N), the fast layout, from `center` (N, 3), `size` (N, 3) and `rotation` (N, 4)."""
    half_axes = quaternion_to_batch_last_matrix(rotation)
    half_axes *= size.T / 2
    # Not a matrix product, whose rounding would depend on a row's index in the batch.
    nose, left, up = half_axes[:, 0], half_axes[:, 1], half_axes[:, 2]
    corners = np.empty((3, 8, len(center)))
    ring = np.stack([left + up, up - left], axis=1)
    for first, end in ((0, center.T + nose), (4, center.T - nose)):
        np.add(end[:, None], ring, out=corners[:, first : first + 2])
        np.subtract(end[:, None], ring, out=corners[:, first + 2 : first + 4])
    return corners


def clip_polygons(polygons: FloatArray, signed_distance: FloatArray) -> FloatArray:
    """Clip each convex polygon to the positive side of its plane.

    Args:
        polygons: (3, V, M) vertices.
        signed_distance: (V, M) distance of each vertex from its plane.

    Returns:
        The polygons, padded to a common vertex count by repeating their last vertex; NaN if clipped entirely.
    """
    inside = signed_distance >= 0
    inside_count = inside.sum(axis=0)
    vertex_count = len(signed_distance)
    clipped = np.concatenate([polygons, polygons[:, -1:]], axis=1)
    clipped[:, :, inside_count == 0] = np.nan
    crossing_indices = np.flatnonzero((inside_count > 0) & (inside_count < vertex_count))
    if not len(crossing_indices):
        return clipped[:, :-1]
    # What stays of a convex polygon is one run of vertices, with a new vertex before it and one after.
    inside = inside[:, crossing_indices]
    first = np.argmax(inside & ~np.roll(inside, 1, axis=0), axis=0)
    last = np.argmax(inside & ~np.roll(inside, -1, axis=0), axis=0)
    before, after = (first - 1) % vertex_count, (last + 1) % vertex_count

    def intersect_edge(
        inside_vertex: np.typing.NDArray[np.intp], outside_vertex: np.typing.NDArray[np.intp]
    ) -> FloatArray:
        start, end = polygons[:, inside_vertex, crossing_indices], polygons[:, outside_vertex, crossing_indices]
        point: FloatArray = start + (end - start) * (
            signed_distance[inside_vertex, crossing_indices]
            / (signed_distance[inside_vertex, crossing_indices] - signed_distance[outside_vertex, crossing_indices])
        )
        return point

    steps = np.arange(vertex_count)[:, None]
    run = polygons[:, (first + steps) % vertex_count, crossing_indices]
    clipped[:, 0, crossing_indices] = intersect_edge(first, before)
    clipped[:, 1:, crossing_indices] = np.where(
        steps <= (last - first) % vertex_count, run, intersect_edge(last, after)[:, None]
    )
    return clipped


def get_face_polygons(corners: FloatArray) -> FloatArray:
    """Return the faces of `corners` (3, 8, N) as polygons (3, 4, 6 N). Polygon `f * N + n` is face f of cuboid n."""
    return corners[:, FACES.T].reshape(3, 4, -1)
