"""Place flights in the camera's view, within their class's range, and without collisions."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import numpy as np

from laa3d_devkit.geometry import Transform
from laa3d_devkit.geometry.rotations import xyz_rad_to_quaternion
from laa3d_devkit.geometry.vectors import norm, stack_components
from laa3d_devkit.sim.aircraft import AircraftModel
from laa3d_devkit.sim.motion.flight import Flight, simulate_flight
from laa3d_devkit.sim.motion.manoeuvres import MANEUVERS, ManeuverParameters
from laa3d_devkit.sim.motion.recorded import Recording
from laa3d_devkit.sim.motion.rigs import CameraRig
from laa3d_devkit.sim.sampling import Interval, Rng, choose_uniform, sample_smooth_noise
from laa3d_devkit.utils.typing import BoolArray, FloatArray

MARGIN_FRAMES = 2
"""Extra samples before the first frame and after the last, for central differences at both ends."""

_CANDIDATE_COUNT = 48
_MAX_ATTEMPTS = 6
_MIN_SIZE_PX = 9
_TYPICAL_SIZE_PX, _CLOSE_SIZE_PX = 12, 120  # target apparent sizes, equal for all classes
_CLOSE_PROBABILITY = 0.12  # without close passes, apparent size would reveal the class
_SPEED_SCALES = np.array([1, 0.75, 0.55, 0.4, 0.25, 0.12, 0.02])


@dataclass
class FlightPlacer:
    """Adds flights to one sequence by rejection sampling. The camera tracks the first flight."""

    rng: Rng
    times_s: FloatArray
    rig: CameraRig
    ranges_m: dict[str, Interval]
    flights: list[Flight] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._step_s = float(self.times_s[1] - self.times_s[0])
        self._wind_speed_mps, wind_azimuth_rad = self.rng.uniform(0.5, 6), self.rng.uniform(0, 2 * np.pi)
        gusts = 0.25 * sample_smooth_noise(self.rng, self.times_s, (0.1, 0.8)) * [1, 1, 0]
        self._wind_mps = self._wind_speed_mps * (
            gusts + stack_components(math.cos(wind_azimuth_rad), math.sin(wind_azimuth_rad), 0)
        )

    def add_flight(self, model: AircraftModel, maneuver: str, crossing: bool = False) -> None:
        """Add a flight, unless every attempt is rejected. If `crossing`, it passes in front of or behind another."""
        for _ in range(_MAX_ATTEMPTS):
            anchor_index = self._sample_anchor_index()
            other = choose_uniform(self.rng, self.flights) if crossing and self.flights else None
            point = self._sample_visible_point(
                model, anchor_index, other, near_ground=maneuver in ("take-off", "landing")
            )
            if self._try_add_flight(self._sample_flight(model, maneuver, point, anchor_index), anchor_index):
                return
            crossing = False

    def add_replay(self, model: AircraftModel, recording: Recording) -> None:
        """Add a segment of `recording`, translated and rotated about the vertical axis."""
        for _ in range(20 * _MAX_ATTEMPTS):
            anchor_index = self._sample_anchor_index()
            yaw_rotation = Transform(xyz_rad_to_quaternion(stack_components(0, 0, self.rng.uniform(0, 2 * np.pi))))
            poses = yaw_rotation @ recording.sample_segment(self.rng, self.times_s, self.times_s[-1 - MARGIN_FRAMES])
            positions = (
                poses.translation - poses.translation[anchor_index] + self._sample_visible_point(model, anchor_index)
            )
            positions[:, 2] += max(model.span_m - positions[:, 2].min(), 0)
            flight = Flight(model, "replay", Transform(poses.rotation, positions), np.zeros(len(positions)))
            if self._try_add_flight(flight, anchor_index):
                return

    def add_follower(self, model: AircraftModel, leader: Flight) -> None:
        """Add a flight that holds a formation offset from `leader`."""
        path = leader.world_T_body.translation
        view_width_m = (
            norm(path - self.rig.camera_positions).mean() * self.rig.cameras.width / self.rig.cameras.fx.mean()
        )
        spread_m = max(0.09 * view_width_m, 2 * model.span_m)
        for _ in range(4 * _MAX_ATTEMPTS):
            formation_offset = self.rng.normal(0, spread_m, 3) + 0.2 * spread_m * sample_smooth_noise(
                self.rng, self.times_s, (0.02, 0.1)
            )
            if self._try_add_flight(
                self._simulate_with_wind(
                    model, "swarm", self._clamp_above_ground(model, path + formation_offset * [1, 1, 0.5]), None
                ),
                0,
            ):
                return

    def _sample_anchor_index(self) -> int:
        """Sample the time index at which a new aircraft must be in view: central, to maximize its time in view."""
        return MARGIN_FRAMES + int((len(self.times_s) - 2 * MARGIN_FRAMES) * self.rng.uniform(0.3, 0.7))

    def _get_range_limits_m(self, model: AircraftModel) -> Interval:
        near_m, far_m = self.ranges_m[model.category]
        return max(near_m, 1.5 * model.span_m), far_m

    def _sample_visible_point(
        self, model: AircraftModel, anchor_index: int, crossed: Flight | None = None, near_ground: bool = False
    ) -> FloatArray:
        """Sample a world point that is in the camera's view at `anchor_index`."""
        rng = self.rng
        camera = self.rig.cameras.take(anchor_index)
        world_T_camera = self.rig.world_T_camera[anchor_index]
        near_m, far_m = np.multiply(self._get_range_limits_m(model), [1.05, 0.97])
        unit_size_range_m = camera.fx * model.span_m  # the range at which it is one pixel across
        low_m, high_m = np.clip(
            [unit_size_range_m / (0.6 * camera.width), unit_size_range_m / _MIN_SIZE_PX], near_m, far_m
        )
        range_m = low_m + (high_m - low_m) * rng.random(_CANDIDATE_COUNT)
        is_tracked = not self.flights and self.rig.rig_type != "fixed"
        max_image_offset = 0.3 if is_tracked else 0.47
        rays = camera.rays(
            (0.5 + rng.uniform(-max_image_offset, max_image_offset, (_CANDIDATE_COUNT, 2)))
            * [camera.width, camera.height]
        )
        points = world_T_camera.apply(rays * range_m[:, None])
        if crossed is not None:
            line_of_sight = crossed.world_T_body.translation[anchor_index] - world_T_camera.translation
            jitter_m = rng.normal(0, 0.3 * crossed.model.span_m, (_CANDIDATE_COUNT, 3))
            points = world_T_camera.translation + (line_of_sight + jitter_m) * (range_m / norm(line_of_sight))[:, None]
        clearance_m = points[:, 2] - model.size_m[2] / 2
        target_size_px, log_std = (
            (_CLOSE_SIZE_PX, 0.5) if rng.random() < _CLOSE_PROBABILITY else (_TYPICAL_SIZE_PX, 0.8)
        )
        logits = (
            -0.5 * (np.log(unit_size_range_m / range_m / target_size_px) / log_std) ** 2
            - near_ground * np.abs(clearance_m) / 3
        )
        logits -= 50 * np.maximum((0 if near_ground else 0.4 * model.span_m + 0.5) - clearance_m, 0)
        return np.asarray(points[np.argmax(logits + rng.gumbel(size=_CANDIDATE_COUNT))])

    def _sample_flight(self, model: AircraftModel, maneuver: str, point: FloatArray, anchor_index: int) -> Flight:
        """Sample a maneuver through `point`, with a rotation and a speed scale that keep it within range."""
        rng, camera_positions = self.rng, self.rig.camera_positions
        range_m = float(norm(point - camera_positions[anchor_index]))
        view_width_m = range_m * self.rig.cameras.width / self.rig.cameras.fx[anchor_index]
        # Limit the speed near the camera, or the aircraft would leave the view within a second.
        speed_mps = min(model.speed_mps, 0.4 * view_width_m + 1) * rng.uniform(0.35, 1.1)
        max_offset_m = max(min(0.3 * view_width_m, 0.4 * range_m), 2)
        flight_path = MANEUVERS[maneuver](
            ManeuverParameters(rng, self.times_s, speed_mps, max_offset_m, model.span_m < 3 and not model.is_winged)
        )

        yaw_candidates_rad = rng.uniform(0, 2 * np.pi, (5, 1))
        x, y, z = (flight_path.positions - flight_path.positions[anchor_index]).T
        rotated_paths = stack_components(
            x * np.cos(yaw_candidates_rad) - y * np.sin(yaw_candidates_rad),
            x * np.sin(yaw_candidates_rad) + y * np.cos(yaw_candidates_rad),
            z,
        )
        subsample = slice(None, None, max(len(x) // 16, 1))
        relative_positions = (
            point + _SPEED_SCALES[:, None, None, None] * rotated_paths[:, subsample] - camera_positions[subsample]
        )
        scale_index, yaw_index = divmod(
            int(self._is_within_range(model, relative_positions, 0.02).argmax()), len(yaw_candidates_rad)
        )
        path = point + _SPEED_SCALES[scale_index] * rotated_paths[yaw_index]
        path = (
            self._clamp_to_touchdown(model, path) if flight_path.touches_down else self._clamp_above_ground(model, path)
        )
        return self._simulate_with_wind(
            model,
            maneuver,
            path,
            None if flight_path.yaw_rad is None else flight_path.yaw_rad + yaw_candidates_rad[yaw_index],
        )

    def _is_within_range(
        self, model: AircraftModel, relative_positions: FloatArray, tolerance: float = 0.0
    ) -> BoolArray:
        """Return whether camera-relative paths (..., T, 3) stay within the range limits and away from the zenith."""
        near_m, far_m = self._get_range_limits_m(model)
        range_m = norm(relative_positions)
        is_in_range = (range_m > near_m * (1 + tolerance)) & (range_m < far_m * (1 - tolerance))
        return np.asarray(
            (is_in_range & (np.abs(relative_positions[..., 2]) < (0.93 - tolerance) * range_m)).all(axis=-1)
        )

    @staticmethod
    def _clamp_above_ground(model: AircraftModel, path: FloatArray) -> FloatArray:
        """Smoothly clamp `path` to a minimum height at which the aircraft can bank."""
        floor_m = model.size_m[2] / 2 + 0.3 * model.span_m + 0.3
        return stack_components(path[:, 0], path[:, 1], floor_m + np.logaddexp(0, 2 * (path[:, 2] - floor_m)) / 2)

    @staticmethod
    def _clamp_to_touchdown(model: AircraftModel, path: FloatArray) -> FloatArray:
        """Smoothly stop a straight climb or descent where it meets the ground."""
        height_m = path[:, 2] - model.size_m[2] / 2
        penetration_m = np.logaddexp(0, -2 * height_m) / 2
        return np.asarray(path + np.outer(penetration_m, (path[-1] - path[0]) / (height_m[-1] - height_m[0])))

    def _simulate_with_wind(
        self, model: AircraftModel, maneuver: str, path: FloatArray, yaw_rad: FloatArray | None
    ) -> Flight:
        gust_offset_m = (0.02 + 0.012 * self._wind_speed_mps) * sample_smooth_noise(
            self.rng, self.times_s, (0.15, 0.9 if model.span_m < 3 else 0.4)
        )
        return simulate_flight(model, maneuver, path, yaw_rad, gust_offset_m, self._wind_mps, self._step_s)

    def _try_add_flight(self, flight: Flight, anchor_index: int) -> bool:
        positions = flight.world_T_body.translation
        if not self._is_within_range(flight.model, positions - self.rig.camera_positions):
            return False
        for other in self.flights:
            gap_m = norm(positions - other.world_T_body.translation).min()
            if gap_m < (norm(flight.model.size_m) + norm(other.model.size_m)) / 2:
                return False
        if not self.flights:
            self.rig = self.rig.track_target(self.rng, self.times_s, positions, anchor_index)
        self.flights.append(flight)
        return True
