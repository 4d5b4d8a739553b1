"""Training on frames that have only 2D labels: their camera, their classes and their placeholder 3D boxes."""

from __future__ import annotations

import zlib
from collections.abc import Collection, Iterable

import numpy as np

from laa3d_baselines.data.frames import InputFrame
from laa3d_devkit import Boxes, Camera, Sample
from laa3d_devkit.utils.typing import FloatArray

ANY_CLASS = "*"
"""The class of a 2D label that shows an aircraft of any of the model's classes."""

_NOMINAL_HFOV_DEG = (8.0, 55.0)
_PLACEHOLDER_SIZE_M = (1.0, 1.0, 0.5)


def get_training_frame(sample: Sample) -> InputFrame:
    """Return `sample` as an input frame. A frame of a 2D dataset without a camera gets a nominal one.

    The nominal field of view varies by frame, so that a network cannot identify the dataset by it.
    """
    if not sample.is_2d or sample.camera is not None or sample.path is None or sample.image_size is None:
        return InputFrame.from_sample(sample)
    min_deg, max_deg = _NOMINAL_HFOV_DEG
    hfov_deg = min_deg * (max_deg / min_deg) ** np.random.default_rng(zlib.crc32(sample.token.encode())).random()
    return InputFrame(
        sample.token, Camera.from_fov(*sample.image_size, hfov_deg=hfov_deg), sample.path, sample.read_image
    )


def map_class_names(
    names: Iterable[str], categories: Collection[str], background_classes: Collection[str]
) -> list[str]:
    """Map `names` to `categories` or `background_classes` regardless of letter case, and the others to `ANY_CLASS`."""
    name_by_casefold = {name.casefold(): name for name in (*categories, *background_classes)}
    return [name_by_casefold.get(name.casefold(), ANY_CLASS) for name in names]


def read_placeholder_boxes(
    sample: Sample, camera: Camera, categories: Collection[str], background_classes: Collection[str]
) -> tuple[Boxes, FloatArray]:
    """Return the selected and then the ignored 2D labels of `sample`, at the resolution of `camera`.

    Returns:
        A box on the ray through each label's center, with an infinite `range_std_m` and a class from
        `map_class_names`; and the (N, 4) 2D boxes, clipped to the image and NaN outside it.
    """
    parts = [part for part in (sample.boxes2d, sample.ignored2d) if part]
    size_px, full_camera = np.array([camera.width, camera.height]), get_training_frame(sample).camera
    corners_px = np.concatenate([np.empty((0, 4)), *(part.box2d for part in parts)]).reshape(-1, 2, 2)
    corners_px *= size_px / (full_camera.width, full_camera.height)
    clipped_px = corners_px.clip(0, size_px)
    depth_m = camera.fx / (corners_px[:, 1] - corners_px[:, 0]).max(axis=1)
    names = (name for part in parts for name in np.asarray(part.category))
    boxes = Boxes(
        camera.back_project(clipped_px.mean(axis=1)) * depth_m[:, None],
        _PLACEHOLDER_SIZE_M,
        category=map_class_names(names, categories, background_classes),
        range_std_m=np.inf,
    )
    is_in_image = (clipped_px[:, 1] > clipped_px[:, 0]).all(axis=1, keepdims=True)
    return boxes, np.where(is_in_image, clipped_px.reshape(-1, 4), np.nan)
