"""AB3DMOT (Weng et al., 2020) with association by center distance, as in the LAA3D paper, and full 3D rotations."""

from __future__ import annotations

import numpy as np
from scipy.optimize import linear_sum_assignment

from laa3d_baselines import kalman
from laa3d_baselines.tracking.engine import CandidatePairs, Engine
from laa3d_devkit.geometry import norm
from laa3d_devkit.utils.arrays import mark_run_starts
from laa3d_devkit.utils.assignment import assign_greedy
from laa3d_devkit.utils.typing import BoolArray, FloatArray, IntArray

_INITIAL_COVARIANCE = np.diag([10.0, 10_000.0])[None]


class AB3DMOT(Engine):
    """A constant-velocity Kalman tracker with isotropic noise and a distance gate in meters."""

    AXES = 1

    def _prepare(self) -> BoolArray:
        setting, class_index = self.class_settings, self.detections.class_index
        self.noise = setting["measurement_variance"][class_index, None, None]
        self._gate_m, self._is_greedy = setting["gate_m"][class_index], (setting["solver"] == "greedy")[class_index]
        self._transitions = kalman.build_constant_velocity_transition(self.intervals.elapsed_frames, 1)
        self._has_motion = ~np.isnan(self.intervals.camera_T_previous[:, 0, 0])
        self._process_noise = np.zeros((self._class_count, 2, 2))
        self._process_noise[:, 0, 0], self._process_noise[:, 1, 1] = (
            setting["position_variance"],
            setting["velocity_variance"],
        )
        return np.ones(len(class_index), bool)

    def _predict(self, frames: slice) -> None:
        frame = frames.start + self.state["slot"]
        noise = (
            self._process_noise.take(self.state["class_index"], axis=0)
            * self.intervals.elapsed_frames[frame][:, None, None]
        )
        transition = self._transitions.take(frame, axis=0)
        self.motion = kalman.predict(self.motion, self.to_device(transition), self.to_device(noise))
        # As in the original, the camera's motion moves the positions and nothing else.
        if len(moved := self._has_motion[frame].nonzero()[0]):
            motion = self.intervals.camera_T_previous.take(frame[moved], axis=0)
            positions_m = np.einsum("nij,nj->ni", motion[:, :3, :3], self.get_positions_m()[moved]) + motion[:, :3, 3]
            self.motion.mean[moved, 0] = self.to_device(positions_m)

    def _associate(self, pairs: CandidatePairs) -> IntArray:
        distance_m = norm(pairs.offset_m)
        is_within_gate, is_greedy = distance_m <= self._gate_m[pairs.detection], self._is_greedy[pairs.detection]
        accepted = [np.arange(0)]
        if len(nearest_first := (is_within_gate & is_greedy).nonzero()[0]):
            nearest_first = nearest_first[np.argsort(distance_m[nearest_first], kind="stable")]
            accepted.append(nearest_first[assign_greedy(pairs.track[nearest_first], pairs.detection[nearest_first])])

        # The gate comes after the assignment, so all pairs of a slot and class form one dense cost matrix.
        starts = mark_run_starts(self._groups[pairs.detection]).nonzero()[0]
        stops = np.concatenate([starts[1:], [len(is_within_gate)]])[: len(starts)]
        row_counts, is_hungarian = pairs.detection[stops - 1] - pairs.detection[starts] + 1, ~is_greedy[starts]
        starts, stops, row_counts = starts[is_hungarian], stops[is_hungarian], row_counts[is_hungarian]
        assignments = [
            linear_sum_assignment(distance_m[start:stop].reshape(row_count, -1))
            for start, stop, row_count in zip(starts.tolist(), stops.tolist(), row_counts.tolist(), strict=True)
        ]
        if assignments:
            (rows, columns), column_counts = (
                map(np.concatenate, zip(*assignments, strict=True)),
                (stops - starts) // row_counts,
            )
            counts = np.minimum(row_counts, column_counts)
            assigned = starts.repeat(counts) + rows * column_counts.repeat(counts) + columns
            accepted.append(assigned[is_within_gate[assigned]])
        return np.concatenate(accepted)

    def _build_initial_covariance(self, new_track_rows: IntArray) -> FloatArray:
        return _INITIAL_COVARIANCE.repeat(len(new_track_rows), axis=0)

    def _get_alive_and_reported(self) -> tuple[BoolArray, BoolArray]:
        min_hits = self.class_settings["min_hits"][self.state["class_index"]]
        alive = self.state["misses"] < self.class_settings["max_age"][self.state["class_index"]]
        return alive, alive & ((self.state["hits"] >= min_hits) | (self.frame_count <= min_hits))
