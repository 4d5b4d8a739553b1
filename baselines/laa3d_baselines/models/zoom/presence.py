"""Crops that supervise only presence and class: of aircraft with 2D labels, and of labeled non-aircraft."""

from __future__ import annotations

import numpy as np
from numpy.random import Generator

from laa3d_baselines.models.zoom.virtual_cameras import VirtualCameras
from laa3d_devkit import Camera
from laa3d_devkit.utils.typing import FloatArray

# An aircraft's span over the longer side of its 2D label. Labels range from tight to 2.5 times the aircraft's size.
_SPAN_RATIO_RANGE = (0.4, 1.25)
_CENTER_STD_SPANS = 0.04


def sample_region_cameras(camera: Camera, regions_px: FloatArray, rng: Generator) -> VirtualCameras:
    """Aim one virtual camera, with random framing, at each of `regions_px` (N, 4: x1, y1, x2, y2)."""
    side_px = (regions_px[:, 2:] - regions_px[:, :2]).max(axis=1, initial=1)
    span_px = side_px * np.exp(np.interp(rng.random(len(side_px)), (0, 1), np.log(_SPAN_RATIO_RANGE)))
    center_px = (regions_px[:, :2] + regions_px[:, 2:]) / 2
    center_px = center_px + rng.normal(0, _CENTER_STD_SPANS, center_px.shape) * span_px[:, None]
    return VirtualCameras.from_centers(camera.back_project(center_px), span_px / camera.fx)
