"""Derive attitude from a path. Thrust acts along the body's z axis, so attitude follows from acceleration."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from laa3d_devkit.geometry import Transform
from laa3d_devkit.geometry.rotations import xyz_rad_to_quaternion
from laa3d_devkit.geometry.vectors import norm, split_components, stack_components
from laa3d_devkit.sim.aircraft import AircraftModel
from laa3d_devkit.sim.math_utils import compute_smoothstep
from laa3d_devkit.utils.typing import FloatArray

GRAVITY_MPS2 = 9.81

_YAW_SMOOTHING_S = 0.5


@dataclass(frozen=True, eq=False)
class Flight:
    """The motion of one aircraft in one sequence."""

    model: AircraftModel
    maneuver: str
    world_T_body: Transform
    """One pose per time step."""
    tilt_rad: FloatArray
    """(T,) forward tilt of the nacelles, if there are any."""

    def slice_frames(self, rows: slice) -> Flight:
        return Flight(self.model, self.maneuver, self.world_T_body[rows], self.tilt_rad[rows])


def compute_drag_per_s(model: AircraftModel) -> float:
    """Return the deceleration per m/s of airspeed: high for small drones and low for winged aircraft."""
    return 0.03 if model.is_winged else 0.2 / max(model.span_m, 0.5) ** 0.6


def _compute_heading_rad(velocity: FloatArray, step_s: float) -> FloatArray:
    """Return the direction of `velocity`, smoothed so that it does not jump where the aircraft reverses."""
    kernel_radius = int(2.5 * _YAW_SMOOTHING_S / step_s)
    weights = np.exp(-0.5 * (np.arange(-kernel_radius, kernel_radius + 1) * step_s / _YAW_SMOOTHING_S) ** 2)
    course_rad = np.unwrap(np.arctan2(velocity[:, 1], velocity[:, 0]))
    return np.convolve(
        np.pad(course_rad, kernel_radius, "reflect", reflect_type="odd"), weights / weights.sum(), "valid"
    )


def simulate_flight(
    model: AircraftModel,
    maneuver: str,
    path: FloatArray,
    yaw_rad: FloatArray | None,
    gust_offset_m: FloatArray,
    wind_mps: FloatArray,
    step_s: float,
) -> Flight:
    """Simulate a flight along `path` (T, 3), displaced by `gust_offset_m`. On the ground, the aircraft is level."""
    airborne_weight = compute_smoothstep(path[:, 2] - model.size_m[2] / 2, 0.02, 0.3 + 0.15 * model.span_m)[:, None]
    positions = path + gust_offset_m * airborne_weight
    velocity = np.gradient(positions, step_s, axis=0)
    airspeed = velocity - wind_mps
    thrust = (np.gradient(velocity, step_s, axis=0) + compute_drag_per_s(model) * airspeed) * airborne_weight
    east, north, up = split_components(thrust + stack_components(0, 0, GRAVITY_MPS2))
    yaw = _compute_heading_rad(np.gradient(path, axis=0), step_s) if yaw_rad is None else yaw_rad
    forward, left = east * np.cos(yaw) + north * np.sin(yaw), north * np.cos(yaw) - east * np.sin(yaw)
    angles_rad = stack_components(np.arctan2(-left, np.hypot(forward, up)), np.arctan2(forward, up), yaw)
    tilt_rad = np.radians(85) * compute_smoothstep(norm(velocity[:, :2]), 6, 26)
    return Flight(model, maneuver, Transform(xyz_rad_to_quaternion(angles_rad), positions), tilt_rad)
