"""Regression parameterizations of the allocentric rotation `ray_R_body`."""

from __future__ import annotations

import numpy as np
from torch import Tensor

from laa3d_devkit.geometry import quaternion_to_yaw_pitch_roll_deg, rotations, yaw_pitch_roll_deg_to_quaternion
from laa3d_devkit.utils.typing import FloatArray


class SinCosCoder:
    """Sines and cosines of yaw, pitch, roll and twice the yaw.

    If nose and tail are indistinguishable, the yaw terms average to zero, but the double-angle terms still determine
    the axis. They replace CenterNet's two orientation bins.
    """

    width = 8

    def encode(self, ray_R_body: FloatArray) -> FloatArray:
        angles_rad = np.radians(quaternion_to_yaw_pitch_roll_deg(ray_R_body))[:, [0, 1, 2, 0]] * [1, 1, 1, 2]
        return np.hstack([np.sin(angles_rad), np.cos(angles_rad)])

    def decode(self, code: FloatArray) -> FloatArray:
        heading_rad, pitch_rad, roll_rad, double_rad = np.arctan2(code[:, :4], code[:, 4:]).T
        yaw_rad = double_rad / 2 + np.pi * (np.cos(heading_rad - double_rad / 2) < 0)
        return yaw_pitch_roll_deg_to_quaternion(np.degrees(np.column_stack([yaw_rad, pitch_rad, roll_rad])))

    def compute_loss(self, code: Tensor, target: Tensor) -> Tensor:
        return (code - target).abs().sum(-1)


class QuaternionCoder:
    """A quaternion w, x, y, z with a sign-invariant loss."""

    width = 4

    def encode(self, ray_R_body: FloatArray) -> FloatArray:
        return ray_R_body

    def decode(self, code: FloatArray) -> FloatArray:
        return rotations.normalize(code)

    def compute_loss(self, code: Tensor, target: Tensor) -> Tensor:
        return (code - target).abs().sum(-1).minimum((code + target).abs().sum(-1))


RotationCoder = SinCosCoder | QuaternionCoder
ROTATION_CODERS: dict[str, RotationCoder] = {"sincos": SinCosCoder(), "quaternion": QuaternionCoder()}
