"""Mosaic augmentation: pack crops around the aircraft of several frames into one image.

Most of a frame is background. A mosaic has many more aircraft per pixel, each at its original scale, so a model trained
on mosaics runs on full frames. The remaining area is filled with background crops.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from laa3d_baselines.data.labeled_image import LabeledImage
from laa3d_devkit import Boxes, Camera
from laa3d_devkit.utils.typing import FloatArray

_MIN_TILE_PX = 32
# Margins vary widely, so that the tile size does not leak the size of the aircraft.
_MARGIN_PX = (8, 48)
_MARGIN_FRACTION = (0.0, 0.25)


class _Rectangle(NamedTuple):
    x: int
    y: int
    width: int
    height: int


class _Tile(NamedTuple):
    rectangle: _Rectangle
    labeled_image: LabeledImage


def build_mosaic(labeled_images: Sequence[LabeledImage], size: tuple[int, int], rng: Generator) -> LabeledImage:
    """Pack crops of the aircraft and labeled negatives in `labeled_images` into an image of `size`.

    Each box of the result has a separate camera, which accounts for the offset of its tile.
    """
    candidates = [
        (labeled_image, box2d, _sample_tile_size(box2d, size, rng))
        for labeled_image in labeled_images
        for box2d in (*labeled_image.box2d, *labeled_image.negatives_px)
    ]
    free_rectangles, tiles = [_Rectangle(0, 0, *size)], []
    for index in _sample_packing_order([tile_size_px for _, _, tile_size_px in candidates], size, rng):
        labeled_image, box2d, (width, height) = candidates[index]
        if large_enough := [
            rectangle for rectangle in free_rectangles if rectangle.width >= width and rectangle.height >= height
        ]:
            free_rectangles.remove(
                rectangle := min(large_enough, key=lambda candidate: candidate.width * candidate.height)
            )
            tile_rectangle, *remainders = _split_rectangle(rectangle, width, height)
            free_rectangles += remainders
            tiles.append(_Tile(tile_rectangle, _crop_tile(labeled_image, tile_rectangle, box2d, rng)))
    tiles += [
        _Tile(rectangle, _crop_tile(labeled_images[int(rng.integers(len(labeled_images)))], rectangle, None, rng))
        for rectangle in free_rectangles
    ]
    return _merge_tiles(tiles, size)


def _sample_tile_size(box2d: FloatArray, size: tuple[int, int], rng: Generator) -> list[int]:
    tile_size_px = (box2d[2:] - box2d[:2]) * (1 + rng.uniform(*_MARGIN_FRACTION, 2)) + rng.uniform(*_MARGIN_PX, 2)
    return list(map(int, tile_size_px.clip(_MIN_TILE_PX, size)))


def _sample_packing_order(tile_sizes_px: list[list[int]], size: tuple[int, int], rng: Generator) -> list[int]:
    """Order a random subset that fits the total area by descending area, followed by the remaining tiles."""
    order = rng.permutation(len(tile_sizes_px))
    areas_px = np.array([width * height for width, height in tile_sizes_px], int)[order]
    is_selected = np.cumsum(areas_px) <= size[0] * size[1]
    return list(order[np.lexsort((-areas_px, ~is_selected))])


def _split_rectangle(rectangle: _Rectangle, width: int, height: int) -> list[_Rectangle]:
    """Return a tile at the top left of `rectangle`, then the free remainders. The tile absorbs narrow remainders."""
    width = rectangle.width if rectangle.width - width < _MIN_TILE_PX else width
    height = rectangle.height if rectangle.height - height < _MIN_TILE_PX else height
    right_px, below_px = rectangle.width - width, rectangle.height - height
    is_vertical_split = right_px * rectangle.height > below_px * rectangle.width  # do not divide the larger remainder
    parts = [
        _Rectangle(rectangle.x, rectangle.y, width, height),
        _Rectangle(rectangle.x + width, rectangle.y, right_px, rectangle.height if is_vertical_split else height),
        _Rectangle(rectangle.x, rectangle.y + height, width if is_vertical_split else rectangle.width, below_px),
    ]
    return [part for part in parts if part.width and part.height]


def _crop_tile(
    labeled_image: LabeledImage, rectangle: _Rectangle, box2d: FloatArray | None, rng: Generator
) -> LabeledImage:
    """Crop a random window of the size of `rectangle` that contains `box2d`, inside the frame if possible."""
    size_px = np.array([rectangle.width, rectangle.height])
    max_offset_px = np.maximum(labeled_image.image.shape[1::-1] - size_px, 0)
    if box2d is None:
        corner_px = max_offset_px * rng.random(2)
    else:
        corner_px = box2d[:2] - (size_px - (box2d[2:] - box2d[:2])) * rng.uniform(0.15, 0.85, 2)
    left, top = np.rint(corner_px.clip(0, max_offset_px)).astype(int).tolist()
    return labeled_image.crop(left, top, rectangle.width, rectangle.height)


def _merge_tiles(tiles: Sequence[_Tile], size: tuple[int, int]) -> LabeledImage:
    image = np.empty((size[1], size[0], 3), np.uint8)
    for (x, y, width, height), labeled_image in tiles:
        image[y : y + height, x : x + width] = labeled_image.image
    cameras = [labeled_image.camera.crop(-rectangle.x, -rectangle.y, *size) for rectangle, labeled_image in tiles]
    fx, fy, cx, cy, skew, *distortion = np.repeat(
        [
            (camera.fx, camera.fy, camera.cx, camera.cy, camera.skew, *(camera.distortion or (0,) * 5))
            for camera in cameras
        ],
        [len(labeled_image.boxes) for _, labeled_image in tiles],
        axis=0,
    ).T
    return LabeledImage(
        image,
        Camera(fx, fy, cx, cy, *size, np.column_stack(distortion), skew),
        Boxes.concatenate(labeled_image.boxes for _, labeled_image in tiles),
        np.concatenate([labeled_image.box2d + rectangle[:2] * 2 for rectangle, labeled_image in tiles]),
        np.concatenate([labeled_image.ignored_px + rectangle[:2] * 2 for rectangle, labeled_image in tiles]),
    )
