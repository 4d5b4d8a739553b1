"""Clutter augmentation: draw synthetic posts, signs, lamps and buildings, which are common in real skylines."""

from __future__ import annotations

from dataclasses import replace

import cv2
import numpy as np
from numpy.random import Generator

from laa3d_baselines.data.labeled_image import LabeledImage
from laa3d_devkit.geometry import iou_2d
from laa3d_devkit.media import Image
from laa3d_devkit.utils.typing import FloatArray

_MAX_OBJECTS = 3
_HEAD_PX, _MARGIN_PX = (8, 70), 4
_BUILDING_PROBABILITY = 0.35
_SUBPIXEL_BITS = 4
_SQUARE = np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)]) / 2
_DISC_ANGLES_RAD = np.linspace(0, 2 * np.pi, 12, endpoint=False)
_DISC = np.column_stack([np.cos(_DISC_ANGLES_RAD), np.sin(_DISC_ANGLES_RAD)]) / 2


def add_clutter(labeled_image: LabeledImage, probability: float, rng: Generator) -> tuple[LabeledImage, FloatArray]:
    """With `probability`, draw a few objects that overlap no labeled box.

    Returns:
        The image, and (N, 3) x, y and size in pixels of the objects' heads.
    """
    if rng.random() >= probability:
        return labeled_image, np.zeros((0, 3))
    image = labeled_image.image.copy()
    boxes_px = np.vstack([labeled_image.box2d, labeled_image.ignored_px, labeled_image.negatives_px])
    heads_px = []
    for _ in range(rng.integers(1, _MAX_OBJECTS + 1)):
        is_building, head_px = rng.random() < _BUILDING_PROBABILITY, np.exp(rng.uniform(*np.log(_HEAD_PX)))
        position_px = rng.uniform((0, 0.7 if is_building else 0.25), (1, 0.97)) * image.shape[1::-1]
        polygons = [
            position_px + head_px * part for part in (_sample_buildings(rng) if is_building else _sample_post(rng))
        ]
        points_px = np.vstack([position_px, *polygons])
        bounds_px = np.concatenate([points_px.min(axis=0) - _MARGIN_PX, points_px.max(axis=0) + _MARGIN_PX])
        if not iou_2d(bounds_px, boxes_px).any():
            left, top, right, bottom = bounds_px.clip(0).astype(int)
            _draw_polygons(image[top:bottom, left:right], [polygon - (left, top) for polygon in polygons], rng)
            heads_px.append((*position_px, head_px))
    return replace(labeled_image, image=image), np.reshape(heads_px, (-1, 3))


def _sample_post(rng: Generator) -> list[FloatArray]:
    """Sample the polygons of a unit-size head at the origin on a support, optionally offset by a horizontal arm."""
    width = rng.uniform(0.06, 0.4) if rng.random() < 0.8 else rng.uniform(0.8, 4)
    arm_length = rng.uniform(-1.2, 1.2) if rng.random() < 0.4 else 0
    support = (_SQUARE + np.array([0, 0.5])) * [width, rng.uniform(2.5, 12)] + [arm_length, -rng.exponential(0.4)]
    support[0, 1] += rng.normal(0, 0.15) * width  # a roof slopes
    parts = [support, _SQUARE * [arm_length, rng.uniform(0.05, 0.15)] + [arm_length / 2, 0]]
    for _ in range(rng.integers(0, 6)):
        shape = (_SQUARE if rng.random() < 0.6 else _DISC) * np.exp(rng.uniform(np.log((0.15, 0.06)), 0))
        parts.append(shape + rng.uniform((-0.25, -0.4), (0.25, 0.4)))
    shear = rng.normal(0, 0.03)
    return [part @ [[1, shear], [-shear, 1]] for part in parts]


def _sample_buildings(rng: Generator) -> list[FloatArray]:
    """Sample a row of rectangles on a common baseline."""
    sizes = np.exp(rng.uniform(np.log((0.1, 0.1)), np.log((0.8, 0.35)), (rng.integers(2, 8), 2)))
    return [(_SQUARE - [0, 0.5]) * size + [rng.uniform(-0.4, 0.4), 0.1] for size in sizes]


def _draw_polygons(patch: Image, polygons: list[FloatArray], rng: Generator) -> None:
    """Draw with blur and partial opacity, so that sharp edges and flat colors do not identify the clutter."""
    painted, base_color = patch.copy(), _sample_color(rng)
    for polygon in polygons:
        color = base_color * rng.uniform(0.6, 1.2) if rng.random() < 0.6 else _sample_color(rng)
        corners = np.rint(polygon * 2**_SUBPIXEL_BITS).astype(np.int32)
        cv2.fillConvexPoly(painted, corners, color.tolist(), cv2.LINE_AA, _SUBPIXEL_BITS)
    change = cv2.GaussianBlur(painted.astype(np.float32) - patch, (0, 0), rng.uniform(0.4, 1.3))
    patch[:] = (patch + rng.uniform(0.55, 1) * change).clip(0, 255)


def _sample_color(rng: Generator) -> FloatArray:
    """Sample an RGB color, usually of low saturation."""
    return (255 * rng.random() ** 1.5 + rng.normal(0, 70 if rng.random() < 0.3 else 10, 3)).clip(0, 255)
