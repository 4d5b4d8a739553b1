"""Flight paths of each maneuver, before they are rotated and translated into the world."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from laa3d_devkit.geometry.vectors import stack_components
from laa3d_devkit.sim.sampling import Rng, sample_smooth_noise
from laa3d_devkit.utils.typing import FloatArray


@dataclass(frozen=True, eq=False)
class FlightPath:
    """A path sampled at uniform time steps."""

    positions: FloatArray
    """(T, 3)."""
    yaw_rad: FloatArray | None = None
    """(T,) heading; None if it follows the path."""
    touches_down: bool = False


@dataclass(frozen=True, eq=False)
class ManeuverParameters:
    """The inputs from which a maneuver's path is sampled."""

    rng: Rng
    times_s: FloatArray
    speed_mps: float
    max_offset_m: float
    """The distance from the start at which the aircraft turns back, so that it stays in view in long sequences."""
    can_strafe: bool
    """Whether it can fly sideways, as a small multirotor does."""

    def sample_noise(self, frequency_range_hz: tuple[float, float], channel_count: int = 3) -> FloatArray:
        return sample_smooth_noise(self.rng, self.times_s, frequency_range_hz, channel_count)

    def integrate_velocity(self, velocity: FloatArray) -> FloatArray:
        return np.asarray(np.cumsum(velocity, axis=0) * (self.times_s[1] - self.times_s[0]))

    def sample_idle_yaw_rad(self) -> FloatArray:
        return self.sample_noise((0.02, 0.12), 1)[:, 0] * (0.9 if self.can_strafe else 0.35) + self.rng.uniform(
            0, 2 * np.pi
        )


def sample_hover_path(parameters: ManeuverParameters) -> FlightPath:
    return FlightPath(
        parameters.sample_noise((0.03, 0.2)) * 0.05 * parameters.speed_mps, parameters.sample_idle_yaw_rad()
    )


def _integrate_steering(parameters: ManeuverParameters, lateral_mps2: FloatArray) -> FlightPath:
    """Integrate a path with slowly varying speed and height, and the leftward acceleration `lateral_mps2`."""
    speed_noise, height_noise = parameters.sample_noise((0.03, 0.15), 2).T
    speed = parameters.speed_mps * np.exp(0.18 * speed_noise)
    step_s, max_lateral_mps2 = float(parameters.times_s[1] - parameters.times_s[0]), parameters.rng.uniform(3, 6)
    x = y = heading = return_mps2 = 0.0
    points = []
    for speed_mps, command_mps2 in zip(speed.tolist(), lateral_mps2.tolist(), strict=True):
        return_weight = min(max(math.hypot(x, y) / parameters.max_offset_m - 1, 0) * 3, 1)
        bearing = math.remainder(math.atan2(-y, -x) - heading, math.tau)
        # A first-order lag with a time constant of 0.5 s.
        return_mps2 += (return_weight * (max_lateral_mps2 * math.tanh(2 * bearing) - command_mps2) - return_mps2) * min(
            2 * step_s, 1
        )
        heading += (command_mps2 + return_mps2) / max(speed_mps, 3) * step_s
        x, y = x + speed_mps * math.cos(heading) * step_s, y + speed_mps * math.sin(heading) * step_s
        points.append((x, y))
    return FlightPath(
        np.column_stack([points, height_noise * min(0.25 * parameters.speed_mps, 0.15 * parameters.max_offset_m)])
    )


def sample_cruise_path(parameters: ManeuverParameters) -> FlightPath:
    return _integrate_steering(parameters, 0.3 * parameters.sample_noise((0.03, 0.2), 1)[:, 0])


def sample_turn_path(parameters: ManeuverParameters) -> FlightPath:
    direction = np.tanh(2 * parameters.sample_noise((0.03, 0.14), 1)[:, 0] + parameters.rng.choice([-1.5, 1.5]))
    return _integrate_steering(parameters, parameters.rng.uniform(1.5, 5.5) * direction)


def sample_roam_path(parameters: ManeuverParameters) -> FlightPath:
    """Sample accelerations and stops in all directions, as in manual flight."""
    frequency_range_hz = (0.04, 0.25) if parameters.can_strafe else (0.015, 0.07)
    amplitude_m = min(
        0.07 * parameters.speed_mps / math.sqrt(frequency_range_hz[0] * frequency_range_hz[1]), parameters.max_offset_m
    )
    return FlightPath(
        parameters.sample_noise(frequency_range_hz) * amplitude_m * [1, 1, 0.3],
        parameters.sample_idle_yaw_rad() if parameters.can_strafe else None,
    )


def sample_survey_path(parameters: ManeuverParameters) -> FlightPath:
    """Sample a lawnmower pattern of parallel lines."""
    speed = 0.7 * parameters.speed_mps
    turn_s = max(speed / 3.5, 1)
    line_s = max(2 * parameters.max_offset_m / speed, 3 * turn_s)
    forward = np.tanh(
        line_s / (np.pi * turn_s) * np.sin(np.pi * (parameters.times_s / line_s + 2 * parameters.rng.random()))
    )
    return FlightPath(parameters.integrate_velocity(speed * stack_components(forward, 0.5 * (1 - forward**2) ** 2, 0)))


def _sample_vertical_path(parameters: ManeuverParameters, direction_sign: int) -> FlightPath:
    climb_mps = direction_sign * parameters.rng.uniform(0.8, 2.5)
    positions = np.outer(parameters.times_s, [abs(climb_mps) * parameters.rng.uniform(0, 1.5), 0, climb_mps])
    return FlightPath(positions, np.zeros(len(positions)), touches_down=True)


MANEUVERS: dict[str, Callable[[ManeuverParameters], FlightPath]] = {
    "hover": sample_hover_path,
    "cruise": sample_cruise_path,
    "turn": sample_turn_path,
    "roam": sample_roam_path,
    "survey": sample_survey_path,
    "take-off": lambda parameters: _sample_vertical_path(parameters, 1),
    "landing": lambda parameters: _sample_vertical_path(parameters, -1),
}
