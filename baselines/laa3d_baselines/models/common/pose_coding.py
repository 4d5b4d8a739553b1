"""Encode a pose as projected center, focal-length-unified depth and allocentric rotation.

These quantities determine an aircraft's appearance independently of the lens and of its position in the image.
"""

from __future__ import annotations

import numpy as np

from laa3d_baselines.coding import LOG_LIMIT, UNIFIED_FOCAL_PX
from laa3d_devkit import Boxes, Camera
from laa3d_devkit.geometry import rotations
from laa3d_devkit.utils.typing import FloatArray


def compute_relative_focal(camera: Camera) -> FloatArray:
    """Return f / 640 for the network input's `camera`. Unified depth is depth divided by this."""
    return np.sqrt(np.multiply(camera.fx, camera.fy)) / UNIFIED_FOCAL_PX


def compute_camera_R_ray(center_cam: FloatArray) -> FloatArray:
    """Return the (N, 4) minimal rotations from the optical axis to the directions `center_cam` (N, 3)."""
    x, y, z = center_cam.T
    return rotations.normalize(np.column_stack([np.linalg.norm(center_cam, axis=1) + z, -y, x, np.zeros_like(x)]))


def encode_poses(boxes: Boxes, camera: Camera, *, unified: bool = True) -> tuple[FloatArray, FloatArray]:
    """Return each box's log depth (N,), focal-length-unified if `unified`, and allocentric `ray_R_body` (N, 4)."""
    log_depth = np.log(boxes.center[:, 2] / (compute_relative_focal(camera) if unified else 1))
    return log_depth, rotations.multiply(rotations.invert(compute_camera_R_ray(boxes.center)), boxes.rotation)


def decode_poses(
    center_px: FloatArray,
    log_depth: FloatArray,
    log_size: FloatArray,
    ray_R_body: FloatArray,
    camera: Camera,
    *,
    unified: bool = True,
) -> Boxes:
    """Invert `encode_poses`, given the projected centers (N, 2) and the log sizes (N, 3) in meters."""
    depth, size_m = (np.exp(log_values.clip(-LOG_LIMIT, LOG_LIMIT)) for log_values in (log_depth, log_size))
    center_cam = camera.back_project(center_px, depth * (compute_relative_focal(camera) if unified else 1))
    return Boxes(center_cam, size_m, rotations.multiply(compute_camera_R_ray(center_cam), ray_R_body))
