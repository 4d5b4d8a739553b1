"""The model points for ADD and ADD-S: box corners, or an aircraft type's keypoints or mesh vertices."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from laa3d_devkit.errors import LAA3DError, MissingFieldError
from laa3d_devkit.geometry import Boxes, rotations
from laa3d_devkit.geometry.cuboid import CORNER_SIGNS, compute_corners_batch_last
from laa3d_devkit.geometry.vectors import as_vectors, norm
from laa3d_devkit.media import load_mesh
from laa3d_devkit.tables.storage.store import Store
from laa3d_devkit.utils.files import translate_read_errors
from laa3d_devkit.utils.parallel import make_block_slices
from laa3d_devkit.utils.typing import FloatArray, IntArray

Points = str | Mapping[str, ArrayLike]
"""`corners`, `keypoints`, `mesh`, or points (P, 3) in the body frame for each aircraft type."""

MAX_POINT_COUNT = 1000


def _compute_relative_pose(ground_truth: Boxes, result: Boxes) -> tuple[FloatArray, FloatArray]:
    """Return the rotation and translation of `estimate_T_gt`. In this coordinate system, the estimate is fixed."""
    inverse_rotation = rotations.invert(result.rotation)
    return rotations.multiply(inverse_rotation, ground_truth.rotation), rotations.rotate(
        inverse_rotation, ground_truth.center - result.center
    )


def compute_corner_errors(ground_truth: Boxes, result: Boxes) -> tuple[FloatArray, FloatArray]:
    """Compute ADD and ADD-S in meters between the poses of `ground_truth` and `result`, on the ground-truth corners."""
    rotation, translation = _compute_relative_pose(ground_truth, result)
    transformed = compute_corners_batch_last(translation, ground_truth.size, rotation)
    half_size = ground_truth.size.T[:, None] / 2

    def compute_mean_length(offsets: FloatArray) -> FloatArray:
        return np.sqrt(np.einsum("ijk,ijk->jk", offsets, offsets)).sum(axis=0) / 8

    # The nearest corner to a point is the one in its own octant.
    return compute_mean_length(transformed - CORNER_SIGNS.T[..., None] * half_size), compute_mean_length(
        np.abs(transformed) - half_size
    )


class ModelPoints:
    """The points of one aircraft type."""

    def __init__(self, points: FloatArray) -> None:
        self._all_points = np.unique(points, axis=0)
        self._points = self._all_points[
            np.linspace(0, len(self._all_points) - 1, min(len(self._all_points), MAX_POINT_COUNT)).astype(int)
        ]

    @cached_property
    def diameter_m(self) -> float:
        """The largest distance between any two of all the points."""
        from scipy.spatial import ConvexHull, distance

        outer = self._all_points
        if len(outer) > MAX_POINT_COUNT:
            outer = outer[ConvexHull(outer, qhull_options="QJ").vertices]
        return max(float(distance.cdist(outer[block], outer).max()) for block in make_block_slices(len(outer), 256))

    def compute_errors(self, ground_truth: Boxes, result: Boxes, scale: FloatArray) -> FloatArray:
        """Compute ADD and ADD-S (2, N) in meters of `ground_truth` and `result`, scaling the points by `scale`."""
        from scipy.spatial import KDTree

        rotation, translation = _compute_relative_pose(ground_truth, result)
        tree, errors = KDTree(self._points), np.empty((2, len(ground_truth)))
        for block in make_block_slices(len(ground_truth), 200_000 // len(self._points)):
            transformed = (
                rotations.rotate(rotation[block, None], self._points)
                + (translation[block] / scale[block, None])[:, None]
            )
            errors[:, block] = (
                norm(transformed - self._points).mean(axis=1),
                tree.query(transformed, workers=-1)[0].mean(axis=1),
            )
        return errors * scale


def load_model_points(store: Store, row: int, points: Points) -> ModelPoints:
    """Load the `points` of the aircraft type at `row` of `store`."""
    name, rows = store.get_column("aircraft_type", "name")[row], np.array([row])
    if isinstance(points, Mapping):
        model_points = points.get(name)
    elif points == "keypoints":
        model_points = [
            point for _, point in store.get_python_values("aircraft_type", "keypoints", rows)[0] or ()
        ] or None
    else:
        model_points = _load_mesh_vertices(store, rows)
    if model_points is None:
        source_name = points if isinstance(points, str) else "points"
        raise MissingFieldError(
            f"The aircraft type {name!r} has no {source_name}. Score on the corners, which is the default."
        )
    vertices = as_vectors(model_points, 3, f"The points of {name!r}").reshape(-1, 3)
    if not np.isfinite(vertices).all() or len(np.unique(vertices, axis=0)) < 2:
        raise LAA3DError(f"The aircraft type {name!r} needs two or more different, finite points to have a diameter.")
    return ModelPoints(vertices)


def _load_mesh_vertices(store: Store, rows: IntArray) -> FloatArray | None:
    if (mesh := store.get_python_values("aircraft_type", "mesh", rows)[0]) is None:
        return None
    path = store.root / mesh
    with translate_read_errors(path):
        path.stat()
    return load_mesh(path, lambda mesh: np.asarray(mesh.vertices))
