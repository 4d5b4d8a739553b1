"""2D boxes as proposals of the refinement network."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from laa3d_baselines.models.zoom.estimate import Estimate
from laa3d_baselines.models.zoom.virtual_cameras import VirtualCameras
from laa3d_devkit import Camera
from laa3d_devkit.utils.typing import FloatArray

# An aircraft's span over the longer side of its 2D box: a box may be loose, or omit the rotor blades.
_LOG_SPAN_RATIO_RANGE = np.log([0.3, 4.0])
_BORDER_PX = 2.0
_TRUNCATED_MAX_OFFSET = 1.0  # in spans; the center of a truncated aircraft may be outside its 2D box


@dataclass(frozen=True, eq=False)
class Regions:
    """N 2D boxes, as virtual cameras that span their longer sides."""

    virtual_cameras: VirtualCameras
    max_offsets: FloatArray
    """(N, 2): how far an aircraft's center may be from the center of its box, in spans."""

    @classmethod
    def from_boxes(cls, cameras: Sequence[Camera], boxes_px: Sequence[FloatArray]) -> Regions:
        """Concatenate the `boxes_px` (N, 4: x1, y1, x2, y2) of the frames of `cameras`."""
        directions, extents_rad, truncation_masks = [], [], []
        for camera, frame_boxes_px in zip(cameras, boxes_px, strict=True):
            top_left_px, bottom_right_px = frame_boxes_px[:, :2], frame_boxes_px[:, 2:]
            center_px = (top_left_px + bottom_right_px)[:, None] / 2
            half_axes_px = np.maximum(bottom_right_px - top_left_px, 1)[:, None] * np.eye(2) / 2
            chords = camera.rays(center_px + half_axes_px) - camera.rays(center_px - half_axes_px)
            directions.append(camera.rays(center_px[:, 0]))
            extents_rad.append(np.linalg.norm(chords, axis=-1))
            border_distance_px = np.minimum(top_left_px, (camera.width, camera.height) - bottom_right_px)
            truncation_masks.append(border_distance_px < _BORDER_PX)
        extent_rad = np.concatenate(extents_rad)
        span_rad = extent_rad.max(axis=1)
        return cls(
            VirtualCameras.from_centers(np.concatenate(directions), span_rad),
            np.where(np.concatenate(truncation_masks), _TRUNCATED_MAX_OFFSET, extent_rad / span_rad[:, None] / 2),
        )

    def constrain_estimate(self, estimate: Estimate) -> Estimate:
        """Clip the direction and span of `estimate` to its region, so that it cannot drift to another object."""
        offsets = self.virtual_cameras.points_to_offsets(estimate.direction_cam[:, None])[:, 0]
        log_span_limits = np.log(self.virtual_cameras.span_rad)[:, None] + _LOG_SPAN_RATIO_RANGE
        return estimate._replace(
            direction_cam=self.virtual_cameras.offsets_to_directions(offsets.clip(-self.max_offsets, self.max_offsets)),
            log_span_rad=estimate.log_span_rad.clip(log_span_limits[:, :1], log_span_limits[:, 1:]),
        )
