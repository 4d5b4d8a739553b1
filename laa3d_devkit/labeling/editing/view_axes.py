"""Axes of the top view and of the line-of-sight view."""

from __future__ import annotations

import numpy as np

from laa3d_devkit.geometry import rotations
from laa3d_devkit.geometry.vectors import norm
from laa3d_devkit.labeling.editing.sequence_buffer import SequenceBuffer
from laa3d_devkit.utils.typing import FloatArray


def compute_top_view_axes(buffer: SequenceBuffer, frame_index: int) -> FloatArray:
    """Return camera-frame rows (3, 3) right, forward, up for `frame_index` of `buffer`; level without a pose."""
    pose = buffer.get_world_T_camera([frame_index])
    up = np.array([0, -1.0, 0]) if pose is None else pose.matrix[0, 2, :3]
    right = np.cross([0, 0, 1], up) if abs(up[2]) < 0.99 else np.eye(3)[0] - up[0] * up
    right = right / norm(right)
    return np.array([right, np.cross(up, right), up])


def compute_view_rotation(center: FloatArray, angles_deg: tuple[float, float, float]) -> FloatArray:
    """Return the quaternion that rotates a body at `center` by `angles_deg`: near side right, down, then clockwise."""
    forward = center / max(float(norm(center)), 1e-9)
    axes = np.array([np.cross([1, 0, 0], forward), np.cross([0, 1, 0], forward), forward])
    half_rad = np.radians(angles_deg) @ axes / 2
    return rotations.normalize(np.append(np.cos(norm(half_rad)), half_rad * np.sinc(norm(half_rad) / np.pi)))
