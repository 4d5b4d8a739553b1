"""Decode, resize and pad images. They remain uint8 until they reach the device."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import cv2
import numpy as np
import torch

from laa3d_devkit import Camera, LAA3DError
from laa3d_devkit.media import Image, read_image

PAD_VALUE = 114
"""Gray level of padding."""

ALIGNMENT_PX = 32
"""Largest backbone stride. The input width and height must be multiples of it."""


def fit_camera(camera: Camera, size: tuple[int, int], scale_factor: float = 1.0) -> Camera:
    """Resize `camera` to fit into `size`, preserving the aspect ratio, and then by `scale_factor`."""
    scale = scale_factor * min(size[0] / camera.width, size[1] / camera.height)
    return camera.resize(max(round(camera.width * scale), 1), max(round(camera.height * scale), 1))


def check_image_size(width: int, height: int, camera: Camera, name: str) -> None:
    """Raise `LAA3DError` if the image `name` is not of the size of `camera`, which would silently bias all ranges."""
    if (width, height) != (camera.width, camera.height):
        raise LAA3DError(
            f"{name} is {width}x{height}, but its camera is for {camera.width}x{camera.height}. "
            "Pass the intrinsics for the actual image size."
        )


def resize_image(image: Image, camera: Camera) -> Image:
    """Resize `image` to the size of `camera`. Repeated halving prevents aliasing of small aircraft."""
    while image.shape[1] >= 2 * camera.width and image.shape[0] >= 2 * camera.height:
        image = np.asarray(cv2.resize(image, (image.shape[1] // 2, image.shape[0] // 2), interpolation=cv2.INTER_AREA))
    size = (camera.width, camera.height)
    return image if image.shape[1::-1] == size else np.asarray(cv2.resize(image, size))


def read_resized_image(
    path: str, stored_camera: Camera, target_camera: Camera, read: Callable[..., Image] | None = None
) -> Image:
    """Read the image at `path` at the size of `target_camera`. A JPEG is decoded at reduced resolution if possible.

    `stored_camera` has the size of the file. `read(shrink=)` decodes it; the default is `read_image` of `path`.
    """
    lengths_px = ((stored_camera.width, target_camera.width), (stored_camera.height, target_camera.height))
    exact_factors = (
        factor
        for factor in (8, 4, 2)
        if all(stored_px % factor == 0 and stored_px // factor >= target_px for stored_px, target_px in lengths_px)
    )
    shrink = next(exact_factors, 1) if path.lower().endswith((".jpg", ".jpeg")) else 1
    image = read(shrink=shrink) if read else read_image(path, shrink=shrink)
    check_image_size(image.shape[1] * shrink, image.shape[0] * shrink, stored_camera, path)
    return resize_image(image, target_camera)


def crop_with_padding(image: Image, left: int, top: int, width: int, height: int) -> Image:
    """Crop a window from `image`, filling the area outside the image with `PAD_VALUE`."""
    cropped = np.full((height, width, 3), PAD_VALUE, np.uint8)
    visible = image[max(top, 0) : max(top + height, 0), max(left, 0) : max(left + width, 0)]
    x, y = max(-left, 0), max(-top, 0)
    cropped[y : y + visible.shape[0], x : x + visible.shape[1]] = visible
    return cropped


def align_length(length_px: int) -> int:
    """Round `length_px` up to a multiple of `ALIGNMENT_PX`."""
    return -(-length_px // ALIGNMENT_PX) * ALIGNMENT_PX


def image_to_tensor(image: Image) -> torch.Tensor:
    """Copy `image` (H, W, 3) into a contiguous (3, H, W) tensor."""
    return torch.from_numpy(np.stack(cv2.split(image)))


def stack_images(images: Sequence[Image]) -> Image:
    """Stack `images` into (N, H, W, 3). Padding is at the right and bottom, so the intrinsics are unchanged."""
    height, width = (align_length(max(image.shape[axis] for image in images)) for axis in (0, 1))
    batch = np.full((len(images), height, width, 3), PAD_VALUE, np.uint8)
    for padded_image, image in zip(batch, images, strict=True):
        padded_image[: image.shape[0], : image.shape[1]] = image
    return batch
