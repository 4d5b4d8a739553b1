"""Batches of flat textured polygons, the only primitive of the scenery."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from laa3d_devkit.geometry.vectors import norm, stack_components
from laa3d_devkit.sim.math_utils import UP
from laa3d_devkit.sim.scenery.textures import Texture
from laa3d_devkit.utils.typing import AnyArray, FloatArray, IntArray

GROUND_SORT_DISTANCE_M = 1e6
"""The minimum `distance_m` of polygons that lie on the ground, which sorts them behind all upright ones."""

_FULL_TEXTURE_UV = np.array([[0, 1], [1, 1], [1, 0.0]])


class Polygons(NamedTuple):
    """N convex polygons in world coordinates. `uv` and `color` are specified at the first three corners."""

    corners: FloatArray
    """(N, 4, 3); a triangle repeats its last corner."""
    uv: FloatArray
    """(N, 3, 2), in widths of the texture."""
    color: FloatArray
    """(N, 3, 3), already shaded."""
    texture: IntArray
    opacity: FloatArray
    one_sided: AnyArray
    """Whether back-face culling applies. The front has counterclockwise winding."""
    distance_m: FloatArray
    """The sort key for drawing: the distance from the world origin, which is near the camera."""

    def take(self, rows: slice | IntArray) -> Polygons:
        columns: list[AnyArray] = [column[rows] for column in self]
        return Polygons(*columns)

    def select_nearer_than(self, distance_m: float) -> Polygons:
        """Return the polygons nearer than `distance_m`. The batch must be sorted."""
        return self.take(slice(int(self.distance_m.searchsorted(distance_m))))


def make_polygons(
    corners: FloatArray,
    color: ArrayLike,
    distance_m: ArrayLike,
    texture: ArrayLike = Texture.SMOOTH,
    uv: ArrayLike = _FULL_TEXTURE_UV,
    *,
    opacity: float = 1.0,
    one_sided: bool = False,
) -> Polygons:
    """Create a batch, broadcasting the arguments after `corners`. `color` is (3,), (N, 3) or (N, 3, 3)."""
    colors = np.asarray(color)

    def broadcast_column(values: ArrayLike, dtype: type, *shape: int) -> AnyArray:
        return np.broadcast_to(np.asarray(values, dtype), (len(corners), *shape))

    return Polygons(
        corners,
        broadcast_column(uv, float, 3, 2),
        broadcast_column(colors[:, None] if colors.ndim == 2 else colors, float, 3, 3),
        broadcast_column(texture, np.int64),
        broadcast_column(opacity, float),
        broadcast_column(one_sided, bool),
        broadcast_column(distance_m, float),
    )


def sort_front_to_back(batches: Sequence[Polygons]) -> Polygons:
    """Concatenate `batches` in drawing order."""
    empty_batch = make_polygons(np.empty((0, 4, 3)), np.zeros(3), 0)
    merged = Polygons(*(np.concatenate(columns) for columns in zip(empty_batch, *batches, strict=True)))
    return merged.take(np.argsort(merged.distance_m, kind="stable"))


def compute_strip_corners(start: FloatArray, end: FloatArray, half_width: FloatArray) -> FloatArray:
    """Return the corners (N, 4, 3) of strips from `start` to `end` that extend `half_width` (N, 3) to each side."""
    return np.stack([start - half_width, start + half_width, end + half_width, end - half_width], axis=1)


def compute_right_vectors(directions: FloatArray) -> FloatArray:
    """Return horizontal unit vectors to the right of `directions` (..., 3)."""
    lateral = stack_components(directions[..., 1], -directions[..., 0], 0)
    return lateral / np.maximum(norm(lateral), 1e-9)[..., None]


def compute_billboard_corners(base_positions: FloatArray, width_m: ArrayLike, height_m: ArrayLike) -> FloatArray:
    """Return the corners of upright rectangles on `base_positions` (N, 3) that face the origin."""
    return compute_strip_corners(
        base_positions,
        base_positions + np.reshape(height_m, (-1, 1)) * UP,
        compute_right_vectors(base_positions) * np.reshape(width_m, (-1, 1)) / 2,
    )


def make_rods(start: FloatArray, end: FloatArray, width_m: ArrayLike, color: ArrayLike) -> Polygons:
    """Create posts, struts or wires from `start` to `end` (N, 3), as strips that face the origin."""
    center = (start + end) / 2
    lateral = np.cross(end - start, center * [1, 1, 0])
    lateral *= np.reshape(width_m, (-1, 1)) / 2 / np.maximum(norm(lateral), 1e-9)[:, None]
    shaded_color = np.reshape(color, (-1, 1, 3)) * np.array([1.2, 0.7, 0.7])[:, None]
    return make_polygons(compute_strip_corners(start, end, lateral), shaded_color, norm(center[:, :2]))


def make_ground_patches(
    corners: FloatArray, color: ArrayLike, layer: float, texture: Texture, tile_m: float
) -> Polygons:
    """Create polygons that lie on the ground. A higher `layer`, from 0 to 9, covers a lower one."""
    return make_polygons(corners, color, GROUND_SORT_DISTANCE_M + 10 - layer, texture, corners[:, :3, :2] / tile_m)
