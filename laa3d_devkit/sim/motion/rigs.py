"""Camera rigs: position, orientation and zoom over time."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from laa3d_devkit.geometry import LEVEL, Camera, Transform
from laa3d_devkit.geometry.rotations import invert, multiply, xyz_rad_to_quaternion
from laa3d_devkit.geometry.vectors import norm, stack_components
from laa3d_devkit.sim.math_utils import wrap_angle_rad
from laa3d_devkit.sim.sampling import Interval, Rng, sample_log_uniform, sample_smooth_noise
from laa3d_devkit.utils.typing import FloatArray

RIGS = ("fixed", "pan", "handheld", "flying")

_MAX_TRAVEL_M = 50  # from the world's z axis, which the scenery's sprites face


@dataclass(frozen=True, eq=False)
class CameraRig:
    """The camera's intrinsics and pose over one sequence."""

    rig_type: str
    cameras: Camera
    """One camera per time step."""
    camera_positions: FloatArray
    orientation_rad: FloatArray
    """(T, 3): azimuth, elevation and roll."""

    @cached_property
    def world_T_camera(self) -> Transform:
        azimuth, elevation, roll = self.orientation_rad.T
        # The optical axis is the x axis of a body with these angles.
        world_R_body = xyz_rad_to_quaternion(stack_components(roll, -elevation, azimuth))
        return Transform(multiply(world_R_body, invert(LEVEL)), self.camera_positions)

    def track_target(self, rng: Rng, times_s: FloatArray, target: FloatArray, anchor_index: int) -> CameraRig:
        """Return this rig rotated to keep `target` (T, 3) near its image position at `anchor_index`."""
        if self.rig_type == "fixed":
            return self
        line_of_sight = target - self.camera_positions
        bearing = stack_components(
            np.unwrap(np.arctan2(line_of_sight[:, 1], line_of_sight[:, 0])),
            np.arctan2(line_of_sight[:, 2], norm(line_of_sight[:, :2])),
        )
        offset = wrap_angle_rad(self.orientation_rad[anchor_index, :2] - bearing[anchor_index])
        focal_px = self.cameras.fx[:, None]
        lag_px = sample_smooth_noise(rng, times_s, (0.08, 0.5), 2) * 0.03 * self.cameras.height
        orientation = self.orientation_rad.copy()
        orientation[:, :2] += (
            bearing + (offset * focal_px[anchor_index] + lag_px) / focal_px - self.orientation_rad[anchor_index, :2]
        )
        return replace(self, orientation_rad=orientation)


def sample_focal_lengths(
    rng: Rng, times_s: FloatArray, midpoint_px: float, limits_px: Interval, has_zoom: bool
) -> FloatArray:
    """Sample (T,) focal lengths that equal `midpoint_px` at half time, and oscillate around it if `has_zoom`."""
    phase = rng.uniform(0, 2 * np.pi)
    angular_frequency = rng.uniform(0.2, 0.7)
    log_amplitude = rng.uniform(0.15, 0.45) * has_zoom
    wave = np.sin(angular_frequency * (times_s - times_s.mean()) + phase) - np.sin(phase)
    return np.asarray(np.clip(midpoint_px * np.exp(log_amplitude * wave), *limits_px))


def sample_rig(
    rng: Rng, rig_type: str, times_s: FloatArray, focal_px: FloatArray, image_size: tuple[int, int], skyward: bool
) -> CameraRig:
    """Sample a camera on the ground, on a roof or in the air, with the horizon in or just below the image."""
    width, height = image_size
    azimuth = rng.uniform(0, 2 * np.pi)
    camera_positions = np.zeros((len(times_s), 3))
    # The horizon's row, in image heights below the image center.
    if rig_type == "flying":
        camera_positions[:, 2], horizon = rng.uniform(28, 75), rng.uniform(-0.6, 0.05)
        course, speed_mps = azimuth + rng.uniform(-2, 2), rng.uniform(2, 9)
        travel_m = _MAX_TRAVEL_M * np.sin(speed_mps * (times_s - times_s.mean()) / _MAX_TRAVEL_M)
        camera_positions += np.outer(travel_m, [math.cos(course), math.sin(course), 0]) + 0.15 * sample_smooth_noise(
            rng, times_s, (0.1, 0.5)
        )
    elif rng.random() < 0.38 and not skyward:
        camera_positions[:, 2], horizon = sample_log_uniform(rng, 9, 45), rng.uniform(-0.4, 0.25)
    else:
        camera_positions[:, 2], horizon = rng.uniform(1.4, 3), rng.uniform(0.1, 0.52)
    half_fov_rad = math.atan(height / 2 / focal_px.mean())
    elevation = math.atan(horizon * height / focal_px.mean())
    if skyward:
        elevation = min(half_fov_rad + sample_log_uniform(rng, 0.03, 0.5), 0.7)
    orientation = np.tile(
        [azimuth, elevation, rng.normal(0, 0.008 if rig_type in ("fixed", "pan") else 0.02)], (len(times_s), 1)
    )
    if rig_type in ("handheld", "flying"):
        orientation += (
            sample_smooth_noise(rng, times_s, (0.4, 4)) * sample_log_uniform(rng, 0.0004, 0.002) * [1, 1, 2.5]
        )
    return CameraRig(
        rig_type, Camera(focal_px, focal_px, width / 2, height / 2, width, height), camera_positions, orientation
    )
