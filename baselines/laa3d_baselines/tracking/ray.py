"""The `ray` tracker. A single camera measures range poorly, so measurement noise is elongated along the viewing ray."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from laa3d_baselines import kalman
from laa3d_baselines.kalman import Array, Gaussian
from laa3d_baselines.tracking.engine import CandidatePairs, Engine
from laa3d_devkit.geometry import norm
from laa3d_devkit.utils.assignment import assign_optimal
from laa3d_devkit.utils.typing import BoolArray, FloatArray, IntArray

if TYPE_CHECKING:
    pass

_IDENTITY_3, _IDENTITY_4 = np.eye(3), np.eye(4)
_NOMINAL_FOCAL_PX = 1000.0  # turns pixel_error_px into an angle where the camera is unknown
_PANNING_S = 4.0  # a camera may already turn as fast as panning_rad_s2 makes it in this time
_UNCONFIRMED_COST = 6.0
"""What a match costs, in units of -2 log likelihood, for a track that is not confirmed yet."""
_NEW_TRACK_COST = 12.0
"""On the same scale, a match is preferred to a new track until it costs this much more than the gate."""


def _build_ray_covariance(center: FloatArray, radial_variance: FloatArray, lateral_variance: FloatArray) -> FloatArray:
    """Return (N, 3, 3) covariances with `radial_variance` along the rays and `lateral_variance` across them."""
    stretch = (radial_variance - lateral_variance) / np.maximum(np.einsum("ij,ij->i", center, center), 1e-12)
    return (center * stretch[:, None])[:, :, None] * center[:, None] + lateral_variance[:, None, None] * _IDENTITY_3


class Ray(Engine):
    """Association by likelihood, a second pass for low scores, and recovery after gaps."""

    AXES = 3

    transition: Array
    """The last prediction's transition, including the camera's rotation, for smoothing."""

    _was_motion_unknown: BoolArray

    def _prepare(self) -> BoolArray:
        detections = self.detections
        intervals = self.intervals
        setting = self.class_settings
        class_index = self.detections.class_index
        range_m, focal_px = norm(detections.center), intervals.focal_px[detections.frame]
        predicted_std_m = detections.range_std_m * setting["range_std_scale"][class_index]
        min_variance = setting["least_error_m"][class_index] ** 2
        radial_std_m = np.where(
            np.isnan(predicted_std_m), setting["range_error"][class_index] * range_m, predicted_std_m
        )
        lateral_std_m = (
            setting["pixel_error_px"][class_index] * range_m / np.where(focal_px > 0, focal_px, _NOMINAL_FOCAL_PX)
        )
        radial_variance, lateral_variance = radial_std_m**2 + min_variance, lateral_std_m**2 + min_variance
        self.noise = _build_ray_covariance(detections.center, radial_variance, lateral_variance)
        self._noise_xy = self.noise.diagonal(0, 1, 2).T[:2].copy()
        self._noise_volume = radial_variance * lateral_variance**2
        self._gate = setting["gate"][class_index]
        self._is_confident = detections.score >= setting["sure_score"][class_index]

        self._is_motion_unknown = np.isnan(intervals.camera_T_previous[:, 0, 0])
        self._transitions, self._has_camera_motion = (
            kalman.build_constant_velocity_transition(intervals.elapsed_s, 3),
            not self._is_motion_unknown.all(),
        )
        if self._has_camera_motion:
            # The full state is transformed to the new camera frame. The noise is then the same in every direction.
            motion, self._quaternion_rotations = (
                np.where(self._is_motion_unknown[:, None, None], _IDENTITY_4, matrices)
                for matrices in (intervals.camera_T_previous, intervals.quaternion_rotation)
            )
            rotation, self._shifts = np.zeros((len(motion), 6, 6)), np.zeros((len(motion), 6, 1))
            rotation[:, :3, :3] = rotation[:, 3:, 3:] = motion[:, :3, :3]
            self._shifts[:, :3] = motion[:, :3, 3:]
            self._transitions = rotation @ self._transitions
        return self._is_confident.copy()

    def _check_gap_survival(self, frames: slice) -> BoolArray:
        dropped_s = self.intervals.elapsed_s[frames] * np.maximum(1 - 1 / self.intervals.elapsed_frames[frames], 0)
        return (
            self.state["idle_s"] + dropped_s[self.state["slot"]]
            <= self.class_settings["max_gap_s"][self.state["class_index"]] + 1e-9
        )

    def _predict(self, frames: slice) -> None:
        slot, class_index, elapsed_s = self.state["slot"], self.state["class_index"], self.intervals.elapsed_s[frames]
        is_motion_unknown = self._is_motion_unknown[frames]
        flight_variance = self.class_settings["acceleration_m_s2"][class_index] ** 2
        # A slot's first frame has no motion, so its second is the first to tell whether it has poses.
        switched = is_motion_unknown != (
            self._was_motion_unknown[: len(is_motion_unknown)] if self.frame_count > 2 else is_motion_unknown
        )
        self._was_motion_unknown = is_motion_unknown
        if np.count_nonzero(is_motion_unknown | switched):
            # When the pose is lost or regained, the angular velocity of the camera enters or leaves the tracks.
            switch_factor, positions_m = 3 * _PANNING_S**2 / elapsed_s * switched, self.get_positions_m()
            panning = (self.class_settings["panning_rad_s2"][class_index] * norm(positions_m)) ** 2 * (
                is_motion_unknown + switch_factor
            )[slot]
            density = _build_ray_covariance(positions_m, flight_variance, flight_variance + panning)
        else:
            density = flight_variance[:, None, None] * _IDENTITY_3
        noise = kalman.compute_process_noise(self.to_device(elapsed_s[slot]), self.to_device(density))
        self.transition = self.to_device(self._transitions[frames].take(slot, axis=0))
        self.motion = kalman.predict(self.motion, self.transition, noise)
        if self._has_camera_motion:
            shift = self.to_device(self._shifts[frames].take(slot, axis=0))
            shape = self.to_numpy(self.shape.mean)
            shape[:, 0, 3:] = np.einsum(
                "nij,nj->ni", self._quaternion_rotations[frames].take(slot, axis=0), shape[:, 0, 3:]
            )
            self.motion = Gaussian(self.motion.mean + shift, self.motion.covariance)
            self.shape = Gaussian(self.to_device(shape), self.shape.covariance)

    def _associate(self, pairs: CandidatePairs) -> IntArray:
        state, (detection, track, offset_m) = self.state, pairs
        # A pair within the gate is also within it on each axis. Testing x and y first rejects most pairs cheaply.
        position_covariance = self.to_numpy(self.motion.covariance)[:, :3, :3]
        variance = position_covariance.diagonal(0, 1, 2).T[:2].take(track, axis=1) + self._noise_xy.take(
            detection, axis=1
        )
        within = np.square(offset_m.T[:2], order="C") <= variance * self._gate[detection]
        near = (within[0] & within[1]).nonzero()[0]
        if not len(near):
            return near
        detection, track, residual = detection[near], track[near], offset_m.take(near, axis=0)[..., None]
        innovation_covariance = position_covariance.take(track, axis=0) + self.noise.take(detection, axis=0)
        gate, is_confident = self._gate[detection], self._is_confident[detection]
        confirmed = (state["hits"] >= self.class_settings["min_hits"][state["class_index"]])[track]
        # Where one noise is some 10,000 times another, rounding may leave no covariance. Such a pair is no match.
        with np.errstate(divide="ignore", invalid="ignore"):
            distance, volume = map(
                self.to_numpy,
                kalman.compute_mahalanobis(self.to_device(residual), self.to_device(innovation_covariance)),
            )
            cost = distance + np.log(volume / self._noise_volume[detection]) + _UNCONFIRMED_COST * ~confirmed
            weight, allowed = np.logaddexp(0, gate + _NEW_TRACK_COST - cost) + 1e-9, (distance <= gate) & (volume > 0)
        first_pass = (allowed & is_confident).nonzero()[0]
        first_pass = first_pass[assign_optimal(detection[first_pass], track[first_pass], weight[first_pass])]
        if len(second_pass := (allowed & ~is_confident & confirmed).nonzero()[0]):
            is_matched = np.zeros(len(state), bool)
            is_matched[track[first_pass]] = True
            second_pass = second_pass[~is_matched[track[second_pass]]]
            second_pass = second_pass[assign_optimal(detection[second_pass], track[second_pass], weight[second_pass])]
        return near[np.concatenate([first_pass, second_pass])]

    def _build_initial_covariance(self, new_track_rows: IntArray) -> FloatArray:
        class_index = self.detections.class_index[new_track_rows]
        center = self.detections.center.take(new_track_rows, axis=0)
        covariance = np.zeros((len(new_track_rows), 6, 6))
        covariance[:, :3, :3] = self.noise.take(new_track_rows, axis=0)
        flight_variance = self.class_settings["speed_m_s"][class_index] ** 2
        unposed = self.intervals.is_unposed[self.detections.frame[new_track_rows]]
        panning = (self.class_settings["panning_rad_s2"][class_index] * _PANNING_S * norm(center)) ** 2
        covariance[:, 3:, 3:] = _build_ray_covariance(center, flight_variance, flight_variance + panning * unposed)
        return covariance

    def _get_alive_and_reported(self) -> tuple[BoolArray, BoolArray]:
        state, class_index = self.state, self.state["class_index"]
        confirmed = state["hits"] >= self.class_settings["min_hits"][class_index]
        # A track may miss at most as often as it was hit, so that clutter does not linger or coast.
        alive = (state["idle_s"] <= self.class_settings["max_gap_s"][class_index] + 1e-9) & (
            state["misses"] <= state["hits"] * np.where(confirmed, 3, 1)
        )
        coasting = state["misses"] <= np.minimum(self.class_settings["coast_frames"][class_index], state["hits"] - 1)
        return alive, alive & coasting & (confirmed | (self.frame_count < self.class_settings["min_hits"][class_index]))
