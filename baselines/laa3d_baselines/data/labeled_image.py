"""A training image with its labels. Transforms apply to the pixels, the camera and the boxes consistently."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field, replace

import cv2
import numpy as np

from laa3d_baselines.data.image_ops import crop_with_padding, resize_image
from laa3d_baselines.data.labels2d import get_training_frame, read_placeholder_boxes
from laa3d_devkit import Boxes, Camera, Sample
from laa3d_devkit.geometry import NEAR_M
from laa3d_devkit.media import Image
from laa3d_devkit.utils.typing import BoolArray, FloatArray

_MIN_VISIBLE_FRACTION = 0.5  # of a box's area; a box cropped to less becomes an ignore region


@dataclass(frozen=True, eq=False)
class LabeledImage:
    """An image with its camera, target boxes and ignore regions."""

    image: Image
    camera: Camera
    """One camera; in a mosaic, one for each box."""
    boxes: Boxes
    box2d: FloatArray
    """(N, 4) x1, y1, x2, y2 of each box, clipped to the image."""
    ignored_px: FloatArray
    """(M, 4) ignore regions, excluded from the background loss."""
    negatives_px: FloatArray = field(default_factory=lambda: np.zeros((0, 4)))
    """(K, 4) labeled hard negatives. `crop` drops them."""

    @classmethod
    def from_sample(
        cls, sample: Sample, camera: Camera, categories: Collection[str], background_classes: Collection[str] = ()
    ) -> LabeledImage:
        """Read the labeled frame `sample` at the resolution of `camera`.

        Boxes of `background_classes` are negatives. Fully occluded boxes and those outside `categories` are ignored.
        A 2D label gets a placeholder box; see `read_placeholder_boxes`. `categories` may include `ANY_CLASS`.
        """
        if sample.is_2d:
            boxes, box2d = read_placeholder_boxes(sample, camera, categories, background_classes)
        else:
            boxes = Boxes.concatenate(part for part in (sample.boxes, sample.ignored) if part is not None)
            # `Boxes.concatenate` keeps a column only if all parts have it, and a mosaic may include 2D labels.
            boxes, box2d = boxes.replace(range_std_m=0), boxes.box2d(camera)
        is_eligible = np.zeros(len(boxes), bool)  # stays False for `sample.ignored`, which comes last
        is_eligible[: len(sample.visibility)] = sample.visibility != 0
        is_eligible &= np.array([box_class in categories for box_class in get_class_names(boxes)], bool)
        is_eligible &= boxes.center[:, 2] > NEAR_M
        is_in_image = ~np.isnan(box2d[:, 0])
        image = get_training_frame(sample).load_image(camera)
        is_negative = np.array([box_class in background_classes for box_class in get_class_names(boxes)], bool)
        is_target, is_ignored = is_eligible & is_in_image, ~is_eligible & ~is_negative & is_in_image
        return cls(
            image, camera, boxes[is_target], box2d[is_target], box2d[is_ignored], box2d[is_negative & is_in_image]
        )

    def resize(self, camera: Camera) -> LabeledImage:
        """Resize to the resolution of `camera`, a resized copy of this image's camera."""
        scale = np.tile([camera.width / self.camera.width, camera.height / self.camera.height], 2)
        regions_px = (regions * scale for regions in (self.box2d, self.ignored_px, self.negatives_px))
        return LabeledImage(resize_image(self.image, camera), camera, self.boxes, *regions_px)

    def mirror(self) -> LabeledImage:
        """Flip horizontally."""

        def flip_regions(regions_px: FloatArray) -> FloatArray:
            return regions_px[:, [2, 1, 0, 3]] * [-1, 1, -1, 1] + [self.camera.width, 0, self.camera.width, 0]

        image = np.asarray(cv2.flip(self.image, 1), np.uint8)
        regions_px = map(flip_regions, (self.box2d, self.ignored_px, self.negatives_px))
        return LabeledImage(image, self.camera.mirror(), self.boxes.mirror(), *regions_px)

    def crop(self, left: int, top: int, width: int, height: int) -> LabeledImage:
        """Crop a window, padding the area outside the image."""
        origin, limits = np.array([left, top, left, top]), np.array([width, height, width, height])
        box2d, ignored_px = ((regions_px - origin).clip(0, limits) for regions_px in (self.box2d, self.ignored_px))
        keep_mask = compute_area_px(box2d) >= _MIN_VISIBLE_FRACTION * compute_area_px(self.box2d)
        ignored_px = np.concatenate([ignored_px, box2d[~keep_mask]])
        return LabeledImage(
            crop_with_padding(self.image, left, top, width, height),
            self.camera.crop(left, top, width, height),
            self.boxes[keep_mask],
            box2d[keep_mask],
            ignored_px[compute_area_px(ignored_px) > 0],
        )

    def transform_colors(self, color_matrix: FloatArray) -> LabeledImage:
        """Apply the (3, 4) affine transform `color_matrix` to every RGB pixel."""
        return replace(self, image=np.asarray(cv2.transform(self.image, color_matrix)))


def get_class_names(boxes: Boxes) -> list[str]:
    """Return the class name of each of `boxes`."""
    return [] if boxes.category is None else list(boxes.category)


def has_known_range(boxes: Boxes) -> BoolArray:
    """Return (N,) False for a box that stands for a 2D label: only its direction is meaningful."""
    return np.ones(len(boxes), bool) if boxes.range_std_m is None else boxes.range_std_m != np.inf


def compute_area_px(regions_px: FloatArray) -> FloatArray:
    """Return the (N,) areas of the (N, 4) `regions_px`."""
    return (regions_px[:, 2] - regions_px[:, 0]) * (regions_px[:, 3] - regions_px[:, 1])
