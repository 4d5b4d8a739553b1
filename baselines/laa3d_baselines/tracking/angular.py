"""Association by direction and apparent size, which do not depend on the predicted class, type or range."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from laa3d_baselines.tracking.settings import TrackerSettings
from laa3d_baselines.tracking.streaming import Tracker
from laa3d_devkit import Boxes, Camera, Transform
from laa3d_devkit.utils.typing import FloatArray

# Settings of `ray` for boxes with a span of 1, so every length is in spans.
_UNIT_SPAN_SETTINGS = {"range_error": 0.12, "least_error_m": 0.1, "speed_m_s": 15.0, "acceleration_m_s2": 10.0}
_HALF_WEIGHT_SPAN_PX = 32.0
_MEMORY_S = 10.0  # the time constant of forgetting, so that a track recovers from an identity switch


class Association(NamedTuple):
    """The result of one frame."""

    tracks: Boxes
    """The reported tracks, filtered, with a span of 1."""
    detection_row_by_id: dict[str, int | None]
    """The matched detection of every live track, whether reported or not; None after a miss."""
    focal_px: float
    """The camera's focal length, or NaN."""


class AngularTracker(Tracker):
    """The `ray` tracker on boxes that are scaled to a span of 1, as one class."""

    def __init__(self, frame_rate_hz: float, changes: Mapping[str, Any]) -> None:
        """Create a tracker for `frame_rate_hz`, with `changes` to the settings of `ray`."""
        super().__init__(TrackerSettings(all={**_UNIT_SPAN_SETTINGS, **changes}), frame_rate_hz=frame_rate_hz)

    def associate_boxes(
        self,
        unit_boxes: Boxes,
        camera: Camera | ArrayLike | None,
        world_T_camera: Transform | None,
        elapsed_frames: float,
    ) -> Association:
        """Advance by one frame with `unit_boxes`, which have a span of 1. The other arguments are those of `update`."""
        if isinstance(world_T_camera, Transform):  # a translation in meters has no common scale in spans
            world_T_camera = Transform(world_T_camera.rotation, np.zeros(3))
        # A track keeps the type of its latest detection, so the row number is passed as the type.
        row_labels = [str(row) for row in range(len(unit_boxes))]
        tracks = self.update(
            unit_boxes.replace(category="aircraft", range_std_m=None, aircraft_type=row_labels),
            camera,
            world_T_camera=world_T_camera,
            elapsed_frames=elapsed_frames,
        )
        states = self._engine.state[["id", "misses", "aircraft_type"]].tolist()
        row_by_id = {str(track_id): None if misses else row for track_id, misses, row in states}
        return Association(tracks, row_by_id, self._engine.intervals.focal_px[0])


class RunningMean:
    """A weighted mean of arrays over time, in which earlier values decay exponentially."""

    def __init__(self) -> None:
        self.weight, self._time_s = 0.0, 0.0
        self.mean: FloatArray = np.zeros(())

    def add_value(self, value: FloatArray, weight: float, time_s: float) -> None:
        """Add `value` with a positive `weight` at `time_s`, which must not decrease."""
        self.weight, self._time_s = self.get_weight(time_s) + weight, time_s
        self.mean = self.mean + (value - self.mean) * (weight / self.weight)

    def get_weight(self, time_s: float) -> float:
        """Return the total weight, decayed to `time_s`."""
        return float(self.weight * np.exp((self._time_s - time_s) / _MEMORY_S))


def compute_frame_weights(probability: FloatArray, span_px: FloatArray) -> FloatArray:
    """Return how informative detections are of their type, from their `probability` and apparent size `span_px`."""
    return np.asarray(probability.clip(1e-3, 1) * span_px**2 / (span_px**2 + _HALF_WEIGHT_SPAN_PX**2))
