"""The tracking loop that both trackers share. It keeps the tracks of many sequences in flat arrays.

A *slot* is the position of one sequence in the batch. A *class index* selects a class and its settings; only boxes with
the same slot and class index are associated. A *step* advances every slot by one frame. With few slots, NumPy's call
overhead dominates a step, so everything that does not depend on the tracks is precomputed for many steps.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import msgspec
import numpy as np

from laa3d_baselines import kalman
from laa3d_baselines.kalman import Array, Gaussian
from laa3d_baselines.tracking.settings import ClassSettings
from laa3d_devkit.utils.arrays import concatenate_ranges, order_by
from laa3d_devkit.utils.typing import AnyArray, BoolArray, FloatArray, IntArray

if TYPE_CHECKING:
    import torch

_TRACK_DTYPE = np.dtype(
    [(name, np.int64) for name in ("slot", "class_index", "id", "hits", "misses", "aircraft_type")]
    + [("idle_s", float), ("score", float)]
)
_TRACK_BYTES_DTYPE = np.dtype((np.void, _TRACK_DTYPE.itemsize))  # NumPy concatenates records far faster as bytes
_YAW_180_MATRIX = np.array([[0, 0, 0, 1.0], [0, 0, -1, 0], [0, 1, 0, 0], [-1, 0, 0, 0]])  # q @ it: about the body's z
_ONES = np.ones((4, 1))
_INITIAL_SHAPE_VARIANCE = 10.0  # relative to the measurement noise, which equals the process noise per frame
_MAX_LEXSORT_ROWS = 256


def get_accelerator(device: str | torch.device) -> torch.device | None:
    """Return the PyTorch device for `device`, or None for the CPU, where NumPy computes and PyTorch is not imported."""
    if device == "cpu":
        return None
    from laa3d_baselines.devices import select_device

    resolved_device = select_device(device)
    return None if resolved_device.type == "cpu" else resolved_device


class Detections(NamedTuple):
    """The detections of several frames, as columns."""

    frame: IntArray
    """A row of `FrameIntervals`."""
    slot: IntArray
    class_index: IntArray
    score: FloatArray
    center: FloatArray
    shape: FloatArray
    """(N, 7): the size and the rotation."""
    range_std_m: FloatArray
    aircraft_type: IntArray
    """An index into the caller's type names, or -1 if unknown."""

    def take(self, rows: IntArray) -> Detections:
        return Detections._make(column.take(rows, axis=0) for column in self)


class FrameIntervals(NamedTuple):
    """The time and camera motion between each frame and its predecessor. Rows are ordered by step, then by slot."""

    elapsed_frames: FloatArray
    elapsed_s: FloatArray
    focal_px: FloatArray
    is_unposed: BoolArray
    """Whether this frame's pose is unknown."""
    camera_T_previous: FloatArray
    """(F, 4, 4), or NaN where either pose is unknown."""
    quaternion_rotation: FloatArray
    """(F, 4, 4): the rotation of `camera_T_previous`, as a matrix that acts on quaternions."""


class TrackBatch(NamedTuple):
    """Tracks in one frame of each slot."""

    state: AnyArray
    """Records with `slot`, `class_index`, `id`, `hits`, `misses`, `aircraft_type` and `score`."""
    center: FloatArray
    shape: FloatArray

    @classmethod
    def concatenate(cls, reports: Sequence[TrackBatch]) -> TrackBatch:
        states, centers, shapes = zip(*reports, strict=True)
        return cls(_concatenate_states(states), np.concatenate(centers), np.concatenate(shapes))


class CandidatePairs(NamedTuple):
    """All pairs of a detection and a track with the same slot and class index, ordered by detection."""

    detection: IntArray
    track: IntArray
    offset_m: FloatArray
    """From the track's predicted center to the detection's."""


class Engine(ABC):
    """The tracking loop: predict, compensate camera motion, associate, update, start tracks and delete tracks."""

    AXES: ClassVar[int]
    """3; or 1 where all noise is the same in every direction, so that x, y and z are channels of one small filter."""

    detections: Detections
    """The sorted detections of the current steps, without those under `min_score`."""
    intervals: FrameIntervals
    input_rows: IntArray
    """The row of each of `detections` in the argument of `advance`."""
    noise: FloatArray
    """(N, AXES, AXES): the covariance of each center."""

    def __init__(self, settings: Sequence[ClassSettings], slot_count: int, device: torch.device | None) -> None:
        self.device, self.frame_count, self._next_id = device, 0, np.ones(slot_count, np.int64)
        self.configure(settings)
        self.state, state_count = np.zeros(0, _TRACK_DTYPE), 2 * self.AXES
        self.motion = self._make_gaussian(
            np.zeros((0, state_count, 3 // self.AXES)), np.zeros((0, state_count, state_count))
        )
        self.shape = self._make_gaussian(np.zeros((0, 1, 7)), np.zeros((0, 1, 1)))
        self._unit_variance = self.to_device(np.ones((1, 1, 1)))

    def configure(self, settings: Sequence[ClassSettings]) -> None:
        """Set the settings of each class index."""
        self._class_count = len(settings)
        fields = [msgspec.structs.asdict(class_settings) for class_settings in settings]
        self.class_settings: dict[str, AnyArray] = {
            name: np.array([values[name] for values in fields]) for name in fields[0]
        }

    def to_device(self, values: AnyArray) -> Array:
        """Move an array to the engine's device."""
        if self.device is None:
            return values
        import torch

        return torch.from_numpy(values).to(self.device)

    def to_numpy(self, values: Array) -> FloatArray:
        """Move values from the engine's device to NumPy."""
        return values if self.device is None else values.cpu().numpy()

    def _make_gaussian(self, mean: FloatArray, covariance: FloatArray) -> Gaussian:
        return Gaussian(self.to_device(mean), self.to_device(covariance))

    @abstractmethod
    def _prepare(self) -> BoolArray:
        """Precompute `noise` and other values of `detections` and `intervals`.

        Return which detections may start a track.
        """

    @abstractmethod
    def _predict(self, frames: slice) -> None:
        """Predict the tracks for the rows `frames` of `intervals`."""

    def _check_gap_survival(self, frames: slice) -> BoolArray:
        """Return which tracks survive the frames that were dropped before `frames`."""
        return np.ones(len(self.state), bool)

    @abstractmethod
    def _associate(self, pairs: CandidatePairs) -> IntArray:
        """Return the indices of the matched `pairs`."""

    @abstractmethod
    def _build_initial_covariance(self, new_track_rows: IntArray) -> FloatArray:
        """Return the (N, 2 AXES, 2 AXES) covariances of tracks that start at these rows of `detections`."""

    @abstractmethod
    def _get_alive_and_reported(self) -> tuple[BoolArray, BoolArray]:
        """Return two masks over the tracks: those that stay alive, and those that are reported."""

    def advance(
        self, detections: Detections, intervals: FrameIntervals, slot_counts: Sequence[int]
    ) -> list[TrackBatch]:
        """Run one step for each of `slot_counts`. When the count falls, the sequences in the last slots have ended."""
        # In an order fixed by their content, so that neither ids nor ties depend on the order of the rows.
        order = _sort_detections(
            detections.frame * self._class_count + detections.class_index, detections.score, detections.center
        )
        self.input_rows = order[(detections.score >= self.class_settings["min_score"][detections.class_index])[order]]
        self.detections = detections = detections.take(self.input_rows)
        self.intervals, self._groups = intervals, detections.slot * self._class_count + detections.class_index
        self._missed_frame_counts = np.maximum(intervals.elapsed_frames + 0.5, 1).astype(np.int64)
        self._may_start = self._prepare()
        step_offsets = [0, *accumulate(slot_counts)]
        steps = zip(pairwise(step_offsets), pairwise(detections.frame.searchsorted(step_offsets).tolist()), strict=True)
        return [self._step(slice(*frames), slice(*rows)) for frames, rows in steps]

    def _step(self, frames: slice, rows: slice) -> TrackBatch:
        self.frame_count += 1
        if (slot_count := frames.stop - frames.start) < len(self._next_id):
            self._keep_tracks(self.state["slot"] < slot_count)
            self._next_id = self._next_id[:slot_count]
        if np.count_nonzero(self.intervals.elapsed_frames[frames] > 1.5):
            self._keep_tracks(self._check_gap_survival(frames))
        self._predict(frames)
        self.shape = kalman.predict(self.shape, None, self._unit_variance)
        state, slot = self.state, self.state["slot"]
        state["misses"] += self._missed_frame_counts[frames][slot]
        state["idle_s"] += self.intervals.elapsed_s[frames][slot]

        pairs = self._build_pairs(rows)
        if len(accepted := self._associate(pairs)):
            self._update(pairs.track[accepted], pairs.detection[accepted])
        if len(new_track_rows := self._may_start[rows].nonzero()[0]):
            self._start_tracks(rows.start + new_track_rows)
        alive, reported = self._get_alive_and_reported()
        report = self.get_tracks(reported.nonzero()[0])
        self._keep_tracks(alive)
        return report

    def get_tracks(self, tracks: IntArray) -> TrackBatch:
        """Return the current state of the tracks at the indices `tracks`."""
        shape = self.to_numpy(self.shape.mean)[:, 0]
        return TrackBatch(
            self.state.take(tracks), self.get_positions_m().take(tracks, axis=0), shape.take(tracks, axis=0)
        )

    def get_positions_m(self) -> FloatArray:
        """Return the (T, 3) track centers in each slot's current camera coordinate system."""
        return self.to_numpy(self.motion.mean).reshape(-1, 6)[:, :3]

    def _build_pairs(self, rows: slice) -> CandidatePairs:
        groups = self.state["slot"] * self._class_count + self.state["class_index"]
        detection_groups = self._groups[rows]
        order = groups.argsort(kind="stable")
        groups = groups[order]
        starts, stops = groups.searchsorted(detection_groups), groups.searchsorted(detection_groups, "right")
        detection = np.arange(rows.start, rows.stop).repeat(stops - starts)
        track = order[concatenate_ranges(starts, stops)]
        offset_m = self.detections.center.take(detection, axis=0)
        offset_m -= self.get_positions_m().take(track, axis=0)
        return CandidatePairs(detection, track, offset_m)

    def _update(self, tracks: IntArray, rows: IntArray) -> None:
        detections, state = self.detections, self.state
        center, noise = detections.center.take(rows, axis=0), self.noise.take(rows, axis=0)
        measured = self.to_device(center.reshape(len(rows), self.AXES, -1))
        self.motion.put(tracks, kalman.update(self.motion.take(tracks), measured, self.to_device(noise)))
        prior_shape, measured_shape = self.shape.take(tracks), detections.shape.take(rows, axis=0)
        shape = self.to_numpy(prior_shape.mean)
        shape[:, 0, 3:] = _align_quaternions(shape[:, 0, 3:], measured_shape[:, 3:])
        aligned_shape = Gaussian(self.to_device(shape), prior_shape.covariance)
        self.shape.put(
            tracks, kalman.update(aligned_shape, self.to_device(measured_shape[:, None]), self._unit_variance)
        )
        state["hits"][tracks] += 1
        state["misses"][tracks], state["idle_s"][tracks], state["score"][tracks] = 0, 0, detections.score[rows]
        aircraft_type = detections.aircraft_type[rows]
        state["aircraft_type"][tracks] = np.where(aircraft_type < 0, state["aircraft_type"][tracks], aircraft_type)
        self._may_start[rows] = False

    def _start_tracks(self, rows: IntArray) -> None:
        detections, count = self.detections, len(rows)
        # Ids do not depend on the class indices, which a stream assigns in order of appearance.
        rows = rows[
            _sort_detections(detections.slot[rows], detections.score[rows], detections.center.take(rows, axis=0))
        ]
        state, mean, slot = np.zeros(count, _TRACK_DTYPE), np.zeros((count, 6)), detections.slot[rows]
        state["slot"], state["class_index"], state["score"], state["hits"] = (
            slot,
            detections.class_index[rows],
            detections.score[rows],
            1,
        )
        state["aircraft_type"] = detections.aircraft_type[rows]
        state["id"] = self._next_id[slot] + np.arange(count) - slot.searchsorted(slot)
        self._next_id[slot] = state["id"] + 1  # the last write stays
        mean[:, :3] = detections.center.take(rows, axis=0)
        motion = self._make_gaussian(mean.reshape(count, 2 * self.AXES, -1), self._build_initial_covariance(rows))
        shape = self._make_gaussian(
            detections.shape.take(rows, axis=0)[:, None], np.full((count, 1, 1), _INITIAL_SHAPE_VARIANCE)
        )
        self.state, self.motion, self.shape = (
            _concatenate_states([self.state, state]),
            self.motion.concatenate(motion),
            self.shape.concatenate(shape),
        )

    def _keep_tracks(self, keep_mask: BoolArray) -> None:
        if len(rows := keep_mask.nonzero()[0]) < len(keep_mask):
            self.state, self.motion, self.shape = self.state.take(rows), self.motion.take(rows), self.shape.take(rows)


def _concatenate_states(states: Sequence[AnyArray]) -> AnyArray:
    return np.concatenate([state.view(_TRACK_BYTES_DTYPE) for state in states]).view(_TRACK_DTYPE)


def _sort_detections(group: IntArray, score: FloatArray, center: FloatArray) -> IntArray:
    """Return the indices that sort boxes by group, descending score, z, y and x."""
    keys = (*center.T, -score, group)
    return np.lexsort(keys) if len(group) <= _MAX_LEXSORT_ROWS else order_by(keys[::-1])


def _align_quaternions(tracked: FloatArray, measured: FloatArray) -> FloatArray:
    """Align the sign of `tracked` with `measured`, after a 180 degree yaw where that reduces their distance."""
    flipped = tracked @ _YAW_180_MATRIX
    direct_dot, flipped_dot = (tracked * measured) @ _ONES, (flipped * measured) @ _ONES
    is_direct = np.abs(direct_dot) >= np.abs(flipped_dot)
    aligned = np.where(is_direct, tracked, flipped)
    return aligned / np.copysign(np.sqrt((aligned * aligned) @ _ONES), np.where(is_direct, direct_dot, flipped_dot))
