"""Fuse the class, type and size along tracks from boxes alone, by a weighted vote."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from laa3d_baselines.tracking.angular import AngularTracker, RunningMean, compute_frame_weights
from laa3d_baselines.tracking.streaming import DEFAULT_RATE_HZ
from laa3d_baselines.tracking.timing import iter_frame_timings
from laa3d_devkit import LAA3D, Boxes, Camera, LAA3DError, Results, Transform, boxes_to_table

if TYPE_CHECKING:
    import pyarrow as pa

_NOMINAL_FOCAL_PX = 1000.0

_Label = tuple[str, str | None]  # a class and a type


class FusingTracker:
    """An online tracker whose tracks survive changes of the detected class, type and range.

    It associates by direction and apparent size. Each track takes the class and type with the most votes, and the mean
    size of those votes; its range is that size over its apparent size. It suits detectors that derive range from size.
    """

    def __init__(self, *, frame_rate_hz: float = DEFAULT_RATE_HZ, changes: Mapping[str, Any] | None = None) -> None:
        """Create a tracker for `frame_rate_hz`, with `changes` to the settings of `ray`, whose lengths are in spans."""
        self._tracker, self._period_s = AngularTracker(frame_rate_hz, changes or {}), 1 / frame_rate_hz
        self.reset()

    def reset(self) -> None:
        """Delete all tracks, to start a new sequence."""
        self._tracker.reset()
        self._time_s = 0.0
        self._log_sizes_by_id: dict[str, defaultdict[_Label, RunningMean]] = {}

    def update(
        self,
        boxes: Boxes,
        camera: Camera | ArrayLike | None = None,
        *,
        world_T_camera: Transform | None = None,
        elapsed_frames: float = 1,
    ) -> Boxes:
        """Advance by one frame. `boxes`, `camera`, `world_T_camera` and `elapsed_frames` are as in `Tracker.update`."""
        from laa3d_baselines.data.span import scale_to_span  # the data package imports PyTorch

        if not isinstance(boxes, Boxes) or (len(boxes) and boxes.category is None):
            raise LAA3DError("boxes must be Boxes with a category; for no detections, Boxes([], []).")
        unit_boxes = scale_to_span(boxes, 1.0)
        tracks, row_by_id, focal_px = self._tracker.associate_boxes(unit_boxes, camera, world_T_camera, elapsed_frames)
        self._time_s += elapsed_frames * self._period_s
        span_px = np.nan_to_num(focal_px, nan=_NOMINAL_FOCAL_PX) / unit_boxes.range_m
        weights = compute_frame_weights(np.ones(len(boxes)) if boxes.score is None else boxes.score, span_px)
        self._log_sizes_by_id = {
            track_id: self._log_sizes_by_id.get(track_id, defaultdict(RunningMean)) for track_id in row_by_id
        }
        for track_id, row in row_by_id.items():
            if row is not None:
                box = boxes[row]
                log_size = self._log_sizes_by_id[track_id][str(box.category), box.aircraft_type]
                log_size.add_value(np.log(box.size), weights[row], self._time_s)
        assert tracks.track_id is not None
        winners = [
            max(self._log_sizes_by_id[track_id].items(), key=lambda vote: vote[1].get_weight(self._time_s))
            for track_id in tracks.track_id
        ]
        size_m = np.exp([log_size.mean for _, log_size in winners]).reshape(-1, 3)
        labels = np.array([label for label, _ in winners], object).reshape(-1, 2)
        return tracks.replace(
            center=tracks.center * size_m.max(axis=1, keepdims=True),
            size=size_m,
            category=labels[:, 0],
            aircraft_type=labels[:, 1],
        )


def track_with_fusion(ds: LAA3D, detections: Results, frame_rate_hz: float | None, sure_score: float) -> pa.Table:
    """Track the `detections` in each sequence of `ds` with a `FusingTracker` that has `sure_score`."""
    tracks_by_token = {}
    for sample, timing in zip(ds.iter_frames(), iter_frame_timings(ds, frame_rate_hz), strict=True):
        if timing.starts_sequence:
            tracker = FusingTracker(frame_rate_hz=timing.frame_rate_hz, changes={"sure_score": float(sure_score)})
        tracks_by_token[sample.token] = tracker.update(
            detections.in_frame(sample),
            sample.camera,
            world_T_camera=timing.world_T_camera,
            elapsed_frames=timing.elapsed_frames,
        )
    return boxes_to_table(tracks_by_token)
