"""Rotations as unit quaternions (..., 4) in the order w, x, y, z.

An unknown rotation is a row of NaN and passes through every function as NaN, whereas SciPy's `Rotation` rejects NaN.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from laa3d_devkit.errors import LAA3DError
from laa3d_devkit.geometry.vectors import as_vectors, copy_read_only, norm, split_components, stack_components
from laa3d_devkit.utils.typing import FloatArray

LEVEL = copy_read_only(np.array([0.5, 0.5, -0.5, 0.5]))
"""`camera_R_body` of a level aircraft that flies straight away from the camera."""

_GIMBAL_LOCK_COSINE = 1e-7  # below this cosine of the pitch, yaw and roll are indistinguishable


def normalize(quaternion: ArrayLike) -> FloatArray:
    """Scale `quaternion` (..., 4) to unit length. Unit quaternions are returned bit for bit."""
    q = as_vectors(quaternion, 4, "A quaternion")
    length = norm(q)
    if np.any((length == 0) | np.isinf(length)):
        raise LAA3DError("A quaternion of length 0 or infinity is not a rotation.")
    return q / np.where(np.abs(length - 1) < 1e-14, 1.0, length)[..., None]


def multiply(a_R_b: FloatArray, b_R_c: FloatArray) -> FloatArray:
    """Compose the quaternions `a_R_b` and `b_R_c` into `a_R_c`."""
    (aw, ax, ay, az), (bw, bx, by, bz) = split_components(a_R_b), split_components(b_R_c)
    return stack_components(
        aw * bw - ax * bx - ay * by - az * bz,
        aw * bx + ax * bw + ay * bz - az * by,
        aw * by - ax * bz + ay * bw + az * bx,
        aw * bz + ax * by - ay * bx + az * bw,
    )


def invert(quaternion: FloatArray) -> FloatArray:
    """Return the inverse of the unit `quaternion` (..., 4)."""
    return quaternion * np.array([1.0, -1.0, -1.0, -1.0])


def quaternion_to_batch_last_matrix(quaternion: FloatArray) -> FloatArray:
    """Convert a unit `quaternion` (..., 4) to matrices (3, 3, ...), the fast layout for large batches."""
    w, x, y, z = split_components(quaternion)
    xx, yy, zz = x * x, y * y, z * z
    xy, xz, yz, wx, wy, wz = x * y, x * z, y * z, w * x, w * y, w * z
    entries = np.array(
        [
            [0.5 - yy - zz, xy - wz, xz + wy],
            [xy + wz, 0.5 - xx - zz, yz - wx],
            [xz - wy, yz + wx, 0.5 - xx - yy],
        ]
    )
    entries *= 2
    return entries


def quaternion_to_matrix(quaternion: ArrayLike) -> FloatArray:
    """Convert `quaternion` (..., 4) to rotation matrices (..., 3, 3)."""
    return np.ascontiguousarray(np.moveaxis(quaternion_to_batch_last_matrix(normalize(quaternion)), (0, 1), (-2, -1)))


def is_rotation(matrix: FloatArray) -> np.typing.NDArray[np.bool_]:
    """Return whether each `matrix` (..., 3, 3) is a proper rotation, within the rounding error of real labels."""
    with np.errstate(invalid="ignore"):
        error = np.abs(matrix @ np.swapaxes(matrix, -1, -2) - np.eye(3)).max(axis=(-1, -2))
        return np.asarray((error < 0.05) & (np.linalg.det(matrix) > 0))


def matrix_to_quaternion(matrix: ArrayLike) -> FloatArray:
    """Convert an approximately orthonormal `matrix` (..., 3, 3) to quaternions (..., 4) with w >= 0."""
    from scipy.spatial.transform import Rotation

    matrices = as_vectors(matrix, 3, "A rotation matrix")
    if matrices.shape[-2:] != (3, 3) or not is_rotation(matrices).all():
        raise LAA3DError("A rotation matrix must be 3x3 and orthonormal, with a determinant of +1.")
    if not matrices.size:
        return np.empty((*matrices.shape[:-2], 4))
    xyzw = Rotation.from_matrix(np.array(matrices).reshape(-1, 3, 3)).as_quat(canonical=True)
    return np.roll(xyzw, 1, axis=-1).reshape(*matrices.shape[:-2], 4)


def rotate(quaternion: FloatArray, points: FloatArray) -> FloatArray:
    """Rotate `points` (..., 3) by `quaternion` (..., 4). Leading axes broadcast."""
    x, y, z = split_components(points)
    return stack_components(
        *(row[0] * x + row[1] * y + row[2] * z for row in quaternion_to_batch_last_matrix(quaternion))
    )


def xyz_rad_to_quaternion(angles_rad: FloatArray) -> FloatArray:
    """Convert `angles_rad` (..., 3) = a, b, c to the rotation Rz(c) Ry(b) Rx(a): SciPy's extrinsic "xyz"."""
    (ca, cb, cc), (sa, sb, sc) = split_components(np.cos(angles_rad / 2)), split_components(np.sin(angles_rad / 2))
    return stack_components(
        ca * cb * cc + sa * sb * sc,
        sa * cb * cc - ca * sb * sc,
        ca * sb * cc + sa * cb * sc,
        ca * cb * sc - sa * sb * cc,
    )


def quaternion_to_xyz_rad(quaternion: FloatArray) -> FloatArray:
    """Convert `quaternion` (..., 4) to extrinsic "xyz" Euler angles (..., 3), exactly as SciPy does."""
    import warnings

    from scipy.spatial.transform import Rotation

    angles_rad = np.full((*quaternion.shape[:-1], 3), np.nan)
    is_valid = ~np.isnan(quaternion[..., 0])
    if is_valid.any():
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Gimbal lock")  # occurs for a level aircraft flying away
            angles_rad[is_valid] = Rotation.from_quat(np.roll(quaternion[is_valid], -1, axis=-1)).as_euler("xyz")
    return angles_rad


def yaw_pitch_roll_deg_to_quaternion(angles_deg: ArrayLike) -> FloatArray:
    """Convert `angles_deg` (..., 3) to `camera_R_body`. Positive means nose right, nose up and right side down."""
    yaw, pitch, roll = split_components(np.radians(as_vectors(angles_deg, 3, "Yaw, pitch and roll")))
    return multiply(LEVEL, xyz_rad_to_quaternion(stack_components(roll, -pitch, -yaw)))


def quaternion_to_yaw_pitch_roll_deg(camera_R_body: ArrayLike) -> FloatArray:
    """Convert `camera_R_body` (..., 4) to yaw, pitch and roll (..., 3). At a pitch of 90 degrees, roll is 0."""
    right, down, forward = quaternion_to_batch_last_matrix(normalize(camera_R_body))  # each over the body's x, y, z
    cos_pitch = np.sqrt(right[0] ** 2 + forward[0] ** 2)
    is_gimbal_lock = cos_pitch < _GIMBAL_LOCK_COSINE
    yaw = np.arctan2(np.where(is_gimbal_lock, forward[1], right[0]), np.where(is_gimbal_lock, -right[1], forward[0]))
    roll = np.where(is_gimbal_lock, 0.0, np.arctan2(-down[1], -down[2]))
    return np.degrees(stack_components(yaw, np.arctan2(-down[0], cos_pitch), roll)) + 0.0  # + 0.0 clears -0.0


def _align_hemisphere(a: FloatArray, b: FloatArray) -> FloatArray:
    return np.where(np.sum(a * b, axis=-1, keepdims=True) < 0, -b, b)


def _compute_arc_rad(a: FloatArray, b: FloatArray) -> FloatArray:
    # Unlike the arccosine of the dot product, this stays accurate for tiny angles.
    return 2 * np.arctan2(norm(a - b), norm(a + b))


def angle_between_deg(first: ArrayLike, second: ArrayLike) -> FloatArray:
    """Compute the geodesic angle, 0 to 180 degrees, between the quaternions `first` and `second` (..., 4)."""
    a = normalize(first)
    return np.degrees(2 * _compute_arc_rad(a, _align_hemisphere(a, normalize(second))))


def slerp(start: ArrayLike, end: ArrayLike, fraction: ArrayLike) -> FloatArray:
    """Interpolate the quaternions `start` and `end` (..., 4) spherically by `fraction`, along the shortest arc."""
    a = normalize(start)
    b = _align_hemisphere(a, normalize(end))
    t, arc = np.asarray(fraction, dtype=np.float64), _compute_arc_rad(a, b) / np.pi
    return normalize(((1 - t) * np.sinc((1 - t) * arc))[..., None] * a + (t * np.sinc(t * arc))[..., None] * b)
