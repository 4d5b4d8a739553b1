"""Magnified crops of a frame around one aircraft."""

from __future__ import annotations

import cv2
import numpy as np

from laa3d_devkit.geometry import Box, Boxes, Camera, iou_2d
from laa3d_devkit.media import Image
from laa3d_devkit.render.overlay.canvas import DARK, Rect, resize_image
from laa3d_devkit.render.overlay.layers import Layer, Style

_WINDOW_TO_BOX_RATIO = 2.0
_MIN_WINDOW_HEIGHT_PX = 36
_NEIGHBOR = Style("other aircraft", (140, 144, 150))
_NEIGHBOR_RESULT = Style("their results", _NEIGHBOR.color, dashed=True)


def compute_crop_window(subject: Boxes, camera: Camera, aspect: float) -> Rect:
    """Return a window of ratio `aspect` around `subject`; the entire image of `camera` if it is not visible."""
    bounds_px = subject.box2d(camera)[0]
    x1, y1, x2, y2 = np.where(np.isnan(bounds_px), [0, 0, camera.width, camera.height], bounds_px)
    target_height_px = max(_WINDOW_TO_BOX_RATIO * max((x2 - x1) / aspect, y2 - y1), _MIN_WINDOW_HEIGHT_PX)
    # Extend beyond the image only as far as the box requires.
    height = max(min(target_height_px, camera.height, camera.width / aspect), (x2 - x1) / aspect, y2 - y1)
    size = np.maximum(np.round([height * aspect, height]), 1)
    margin_px = np.array([camera.width, camera.height]) - size
    corner = np.where(
        margin_px < 0, margin_px / 2, np.clip((np.array([x1 + x2, y1 + y2]) - size) / 2, 0, margin_px)
    ).round()
    left, top, right, bottom = map(int, (*corner, *(corner + size)))
    return left, top, right, bottom


def highlight_subject(layers: list[Layer], subject: Box, camera: Camera) -> list[Layer]:
    """Gray out and unlabel the ground truth in `layers` other than `subject`.

    Predictions whose 2D box in `camera` overlaps another ground-truth box more are grayed out too.
    """
    gt_boxes = [box for layer in layers if not layer.style.dashed for box in layer.boxes]
    others = Boxes.concatenate(box.batch for box in gt_boxes if box.token != subject.token)
    gt_boxes_px = Boxes.concatenate([subject.batch, others]).box2d(camera)
    faded, highlighted = [Layer(others, _NEIGHBOR, [""] * len(others))], []
    for layer in layers:
        if layer.style.dashed:
            is_subject = iou_2d(layer.boxes.box2d(camera)[:, None], gt_boxes_px).argmax(axis=1) == 0
            faded.append(Layer(layer.boxes[~is_subject], _NEIGHBOR_RESULT, [""] * int((~is_subject).sum())))
        else:
            is_subject = np.array([box.token == subject.token for box in layer.boxes], bool)
        highlighted.append(layer.only(np.flatnonzero(is_subject)))
    return [*faded, *highlighted]


def crop_and_resize(image: Image, camera: Camera, window: Rect, width_px: int, height_px: int) -> tuple[Image, Camera]:
    """Crop `image` and `camera` to `window`, and resize both to `width_px` x `height_px`."""
    left, top, right, bottom = window
    padding_px = [max(overhang, 0) for overhang in (-top, bottom - camera.height, -left, right - camera.width)]
    crop = image[max(top, 0) : bottom, max(left, 0) : right]
    padded = cv2.copyMakeBorder(
        crop, padding_px[0], padding_px[1], padding_px[2], padding_px[3], cv2.BORDER_CONSTANT, value=DARK
    )
    crop_camera = camera.crop(left, top, right - left, bottom - top).resize(width_px, height_px)
    return resize_image(np.asarray(padded), width_px, height_px), crop_camera
