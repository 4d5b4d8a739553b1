"""Fast PnP for the center and eight corners of a cuboid.

The devkit's `solve_pnp` accepts any shape and tries 24 initial poses. A cuboid's edges give one in closed form.
"""

from __future__ import annotations

import cv2
import numpy as np

from laa3d_baselines.models.common.pose_coding import compute_camera_R_ray
from laa3d_devkit import Camera
from laa3d_devkit.geometry import CORNER_SIGNS, rotations
from laa3d_devkit.utils.typing import FloatArray

_UNIT_POINTS = np.vstack([np.zeros(3), CORNER_SIGNS / 2])


def solve_cuboid_poses(points_px: FloatArray, size_m: FloatArray, camera: Camera) -> tuple[FloatArray, FloatArray]:
    """Return centers (N, 3) and quaternions (N, 4) of cuboids of `size_m` (N, 3) observed at `points_px` (N, 9, 2).

    The center is NaN if the points determine no pose in front of the camera.
    """
    rays_by_box = camera.back_project(points_px)
    center_m, rotation = np.full((len(rays_by_box), 3), np.nan), np.tile([1.0, 0, 0, 0], (len(rays_by_box), 1))
    focal_px = np.array([camera.fx, camera.fy, 1.0])  # of a camera without the lens's distortion
    for index, (rays, box_size_m) in enumerate(zip(rays_by_box, size_m, strict=True)):
        if np.ptp(rays, axis=0).max() > 0:  # False for NaN too
            center, camera_R_body = _estimate_initial_pose(rays, box_size_m)
            pixels = np.ascontiguousarray((rays * focal_px)[:, :2])
            initial_pose = cv2.Rodrigues(camera_R_body)[0], center[:, None]
            _, rotation_vector, translation = cv2.solvePnP(
                _UNIT_POINTS * box_size_m, pixels, np.diag(focal_px), np.zeros(4), *initial_pose, True
            )
            if translation[2, 0] > 0:
                center_m[index] = translation[:, 0]
                rotation[index] = rotations.matrix_to_quaternion(cv2.Rodrigues(rotation_vector)[0])
    return center_m, rotation


def _estimate_initial_pose(rays: FloatArray, size_m: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Solve under weak perspective, where the projected edges are two rows of `ray_R_body` divided by the range."""
    ray_axes = rotations.quaternion_to_matrix(compute_camera_R_ray(rays[:1]))[0]
    points_in_ray_frame = rays @ ray_axes
    edges = (points_in_ray_frame[1:, :2] / points_in_ray_frame[1:, 2:]).T @ CORNER_SIGNS / 4
    left, _, right = np.linalg.svd(edges / size_m, full_matrices=False)
    rows = left @ right
    range_m = np.linalg.norm(rows * size_m) / max(float(np.linalg.norm(edges)), 1e-12)
    return ray_axes[:, 2] * range_m, ray_axes @ np.vstack([rows, np.cross(*rows)])
