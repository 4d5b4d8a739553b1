"""Sample hard negatives: crops of objects that resemble aircraft, such as birds, lamps and mast tips."""

from __future__ import annotations

import cv2
import numpy as np
from numpy.random import Generator

from laa3d_baselines.data.labeled_image import LabeledImage
from laa3d_baselines.models.zoom.presence import sample_region_cameras
from laa3d_baselines.models.zoom.virtual_cameras import ImagePyramid, VirtualCameras
from laa3d_devkit.geometry import iou_2d
from laa3d_devkit.utils.typing import FloatArray

_MAX_SEARCH_WIDTH_PX = 320  # of the pyramid level that is searched
_CELL_PX = 16
_SPAN_PX = (10, 260)
_CROPS_PER_NEGATIVE = 3
_MAX_IOU = 0.1
_CONTRAST_NORMALIZATION_PROBABILITY = 0.6  # normalization favors points on a uniform background


def sample_hard_negatives(
    pyramid: ImagePyramid, labeled_image: LabeledImage, heads_px: FloatArray, count: int, rng: Generator
) -> VirtualCameras:
    """Aim up to `count` virtual cameras at labeled negatives, then clutter (`heads_px`), then high-contrast points."""
    negatives_px = labeled_image.negatives_px[
        iou_2d(labeled_image.negatives_px[:, None], labeled_image.box2d).max(axis=1, initial=0) == 0
    ]
    negatives_px = rng.permutation(negatives_px.repeat(_CROPS_PER_NEGATIVE, axis=0))[: (count + 1) // 2]
    negative_cameras = sample_region_cameras(labeled_image.camera, negatives_px, rng)
    count -= len(negative_cameras)
    points_px, contrast = (
        _find_salient_points(pyramid, labeled_image, rng) if count else (np.zeros((0, 2)), np.zeros(0))
    )
    span_px = _SPAN_PX[0] * (_SPAN_PX[1] / _SPAN_PX[0]) ** rng.random(len(points_px))
    points_px, contrast = np.vstack([heads_px[:, :2], points_px]), np.append(np.full(len(heads_px), np.inf), contrast)
    span_px = np.append(heads_px[:, 2] * rng.uniform(0.9, 2.2, len(heads_px)), span_px)
    half_px = span_px[:, None] * [0.5, 0.3]
    regions_px = np.hstack([points_px - half_px, points_px + half_px])
    overlaps = iou_2d(regions_px[:, None], np.vstack([labeled_image.box2d, labeled_image.ignored_px]))
    order = np.argsort(-contrast * rng.lognormal(0, 0.4, len(contrast)))
    selected_indices = order[overlaps.max(axis=1, initial=0)[order] < _MAX_IOU][:count]
    center_px = (
        points_px[selected_indices] + rng.normal(0, 0.05, (len(selected_indices), 2)) * span_px[selected_indices, None]
    )
    point_cameras = VirtualCameras.from_centers(
        labeled_image.camera.back_project(center_px), span_px[selected_indices] / labeled_image.camera.fx
    )
    return VirtualCameras(
        np.concatenate([negative_cameras.camera_R_virtual, point_cameras.camera_R_virtual]),
        np.concatenate([negative_cameras.span_rad, point_cameras.span_rad]),
    )


def _find_salient_points(
    pyramid: ImagePyramid, labeled_image: LabeledImage, rng: Generator
) -> tuple[FloatArray, FloatArray]:
    """Return the highest-contrast pixel of each grid cell, and its contrast."""
    pyramid_level = max(int(np.ceil(np.log2(labeled_image.camera.width / _MAX_SEARCH_WIDTH_PX))), 0)
    gray = cv2.cvtColor(pyramid.get_level(pyramid_level), cv2.COLOR_RGB2GRAY).astype(np.float32)
    detail = cv2.absdiff(gray, cv2.blur(gray, (7, 7)))
    contrast = (
        detail / (cv2.blur(detail, (21, 21)) + 1) if rng.random() < _CONTRAST_NORMALIZATION_PROBABILITY else detail
    )
    rows, columns = (-(-length_px // _CELL_PX) for length_px in gray.shape)
    padded = np.pad(contrast, [(0, -length_px % _CELL_PX) for length_px in gray.shape])
    cells = padded.reshape(rows, _CELL_PX, columns, _CELL_PX).swapaxes(1, 2).reshape(rows * columns, -1)
    corner, offset_in_cell = np.divmod(np.arange(len(cells)), columns), np.divmod(cells.argmax(axis=1), _CELL_PX)
    return (np.multiply(corner, _CELL_PX) + offset_in_cell + 0.5).T[:, ::-1] * 2**pyramid_level, cells.max(axis=1)
