"""Rigid transforms, named `destination_T_source` so that adjacent names in a product must match."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from laa3d_devkit.errors import LAA3DError
from laa3d_devkit.geometry import rotations
from laa3d_devkit.geometry.vectors import as_vectors, copy_read_only
from laa3d_devkit.utils.arrays import tensor_to_numpy
from laa3d_devkit.utils.typing import FloatArray


@dataclass(frozen=True, init=False, eq=False)
class Transform:
    """A rotation followed by a translation: a single transform, or a batch along the leading axes."""

    rotation: FloatArray
    """Unit quaternions (..., 4): w, x, y, z."""
    translation: FloatArray
    """(..., 3), in meters."""

    def __init__(self, rotation: ArrayLike = (1, 0, 0, 0), translation: ArrayLike = (0, 0, 0)) -> None:
        quaternion, offset = rotations.normalize(rotation), as_vectors(translation, 3, "A translation")
        if quaternion.shape[:-1] != offset.shape[:-1]:
            batch = np.broadcast_shapes(quaternion.shape[:-1], offset.shape[:-1])
            quaternion, offset = np.broadcast_to(quaternion, (*batch, 4)), np.broadcast_to(offset, (*batch, 3))
        vars(self).update(rotation=copy_read_only(quaternion), translation=copy_read_only(offset))

    @classmethod
    def from_matrix(cls, matrix: ArrayLike) -> Transform:
        """Create from a homogeneous `matrix` (..., 4, 4) or its first three rows."""
        matrices = as_vectors(matrix, 4, "A transform's matrix")
        return cls(rotations.matrix_to_quaternion(matrices[..., :3, :3]), matrices[..., :3, 3])

    @classmethod
    def from_vector(cls, vector: ArrayLike) -> Transform:
        """Create from `vector` (..., 7): x, y, z, qw, qx, qy, qz."""
        vectors = as_vectors(vector, 7, "A pose")
        return cls(vectors[..., 3:], vectors[..., :3])

    @property
    def vector(self) -> FloatArray:
        """(..., 7): x, y, z, qw, qx, qy, qz."""
        return np.concatenate([self.translation, self.rotation], axis=-1)

    @property
    def matrix(self) -> FloatArray:
        """Homogeneous matrices (..., 4, 4)."""
        matrices = np.zeros((*self.translation.shape[:-1], 4, 4))
        matrices[..., :3, :3] = rotations.quaternion_to_matrix(self.rotation)
        matrices[..., :3, 3] = self.translation
        matrices[..., 3, 3] = 1
        return matrices

    def apply(self, points: ArrayLike) -> FloatArray:
        """Transform `points` (..., 3) from the source to the destination coordinate system. Leading axes broadcast."""
        return rotations.rotate(self.rotation, as_vectors(points, 3, "Points")) + self.translation

    def inverse(self) -> Transform:
        """Return `source_T_destination`."""
        inverse_rotation = rotations.invert(self.rotation)
        return Transform(inverse_rotation, -rotations.rotate(inverse_rotation, self.translation))

    def interpolate(self, other: Transform, fraction: ArrayLike) -> Transform:
        """Interpolate toward `other` by `fraction` (0 to 1): linearly in translation, and by slerp in rotation."""
        t = np.asarray(fraction, dtype=np.float64)
        position = (1 - t[..., None]) * self.translation + t[..., None] * other.translation
        return Transform(rotations.slerp(self.rotation, other.rotation, t), position)

    def __matmul__(self, other: Transform) -> Transform:
        return Transform(rotations.multiply(self.rotation, other.rotation), self.apply(other.translation))

    def __getitem__(self, index: Any) -> Transform:
        index = tensor_to_numpy(index)
        return Transform(self.rotation[index], self.translation[index])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Transform) and np.array_equal(self.vector, other.vector)

    def __hash__(self) -> int:
        return hash(tuple(self.vector.flat))


def interpolate_poses(times_s: ArrayLike, poses: Transform, at_s: ArrayLike) -> Transform:
    """Interpolate a trajectory of poses, without extrapolation.

    Args:
        times_s: (N,) strictly increasing timestamps, N >= 2.
        poses: A batch of N poses.
        at_s: Query times between the first and the last timestamp.
    """
    times, query_times = np.asarray(times_s, dtype=np.float64), np.asarray(at_s, dtype=np.float64)
    if times.shape != poses.translation.shape[:-1] or times.size < 2 or not np.all(np.diff(times) > 0):
        raise LAA3DError("Interpolation needs two or more poses, each with a time later than the one before.")
    if not np.all((times[0] <= query_times) & (query_times <= times[-1])):
        raise LAA3DError(f"Poses are known from {times[0]:g} s to {times[-1]:g} s only; none is extrapolated.")
    next_indices = np.clip(np.searchsorted(times, query_times), 1, len(times) - 1)
    fraction = (query_times - times[next_indices - 1]) / (times[next_indices] - times[next_indices - 1])
    return poses[next_indices - 1].interpolate(poses[next_indices], fraction)
