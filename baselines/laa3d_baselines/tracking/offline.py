"""The offline mode of `ray`: the same associations, then Rauch-Tung-Striebel smoothing and gap filling."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from laa3d_baselines import kalman
from laa3d_baselines.tracking.engine import TrackBatch
from laa3d_baselines.tracking.ray import Ray
from laa3d_devkit.utils.typing import BoolArray, FloatArray, IntArray


@dataclass(eq=False)
class _StepRecord:
    """All tracks of one step. The first `len(previous_indices)` of them existed in the previous step."""

    previous_indices: IntArray
    predicted: FloatArray
    gain: FloatArray
    mean: FloatArray
    report: TrackBatch


class OfflineRay(Ray):
    """The `ray` tracker with a record of every step, for `smooth_tracks`."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._history: list[_StepRecord] = []
        self._previous_indices = np.arange(0)

    def _keep_tracks(self, keep_mask: BoolArray) -> None:
        super()._keep_tracks(keep_mask)
        self._previous_indices = self._previous_indices[keep_mask]

    def _predict(self, frames: slice) -> None:
        filtered = self.motion
        super()._predict(frames)
        self._gain = self.to_numpy(kalman.compute_smoother_gain(filtered, self.transition, self.motion))
        self._predicted = self.to_numpy(self.motion.mean).copy()

    def _get_alive_and_reported(self) -> tuple[BoolArray, BoolArray]:
        all_indices, mean = np.arange(len(self.state)), self.to_numpy(self.motion.mean).copy()
        self._history.append(
            _StepRecord(self._previous_indices, self._predicted, self._gain, mean, self.get_tracks(all_indices))
        )
        self._previous_indices = all_indices
        return super()._get_alive_and_reported()

    def smooth_tracks(self) -> list[TrackBatch]:
        """Return for each step the confirmed tracks, from first to last match, each with one size, score and type."""
        reports: list[TrackBatch] = []
        next_step: tuple[_StepRecord, IntArray] | None = None
        for frame in reversed(self._history):
            state, _, shape = frame.report
            hits = state["hits"].copy()  # becomes the number that the track reaches in the end
            if next_step is not None:
                next_frame, final_hits = next_step
                survivor_count = len(next_frame.previous_indices)
                frame.mean[next_frame.previous_indices] += next_frame.gain @ (
                    next_frame.mean[:survivor_count] - next_frame.predicted
                )
                hits[next_frame.previous_indices] = final_hits[:survivor_count]
            next_step = frame, hits
            is_reported = ((state["misses"] == 0) | (hits > state["hits"])) & (
                hits >= self.class_settings["min_hits"][state["class_index"]]
            )
            reports.append(TrackBatch(state[is_reported], frame.mean[is_reported, :3, 0], shape[is_reported]))
        return _average_over_tracks(reports[::-1])


def _average_over_tracks(reports: list[TrackBatch]) -> list[TrackBatch]:
    state, _, shape = TrackBatch.concatenate(reports)
    track = np.unique(state["slot"] * (state["id"].max(initial=0) + 1) + state["id"], return_inverse=True)[1]
    is_matched = state["misses"] == 0
    for values in (*shape.T[:3], state["score"]):
        values[:] = (np.bincount(track, values * is_matched) / np.bincount(track, is_matched))[track]
    state["aircraft_type"] = _vote_types(track, np.where(is_matched, state["aircraft_type"], -1))[track]
    step_offsets = np.cumsum([len(step_report.state) for step_report in reports])[:-1]
    parts = zip(np.split(state, step_offsets), reports, np.split(shape, step_offsets), strict=True)
    return [TrackBatch(step_state, report.center, step_shape) for step_state, report, step_shape in parts]


def _vote_types(track: IntArray, aircraft_type: IntArray) -> IntArray:
    """Return each track's most frequent `aircraft_type` other than -1, or -1 if it has none."""
    has_type, type_count = aircraft_type >= 0, aircraft_type.max(initial=0) + 1
    pairs, votes = np.unique(track[has_type] * type_count + aircraft_type[has_type], return_counts=True)
    voted_track, voted_type = np.divmod(pairs[np.argsort(votes, kind="stable")], type_count)
    winners = np.full(track.max(initial=0) + 1, -1)
    winners[voted_track] = voted_type  # the last write, which has the most votes, stays
    return winners
