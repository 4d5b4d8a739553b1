"""Render the scenery of each frame.

For a camera that only rotates and zooms, one wider background frame is rendered for a run of frames and warped into
each by a homography. For a translating camera, every frame is rendered.
"""

from __future__ import annotations

from collections.abc import Iterator

import cv2
import numpy as np

from laa3d_devkit.geometry import Camera
from laa3d_devkit.media import Image
from laa3d_devkit.sim.raster.polygon_rasterizer import draw_scenery
from laa3d_devkit.sim.scenery.world import World
from laa3d_devkit.utils.typing import FloatArray

_MAX_FRAMES_PER_BACKGROUND = 100
_MAX_AREA_RATIO = 3.0  # relative to one frame
_MAX_ZOOM_RATIO = 1.3  # rendering uses the longest focal length; more downsampling would alias
_PIXEL_CENTER_TO_CORNER = np.array([[1, 0, 0.5], [0, 1, 0.5], [0, 0, 1]])  # OpenCV uses pixel centers


def iter_scenery_frames(world: World, cameras: Camera, world_T_camera: FloatArray) -> Iterator[Image]:
    """Yield a writable image for each of `cameras`, whose poses `world_T_camera` are (T, 4, 4)."""
    size = (cameras.width, cameras.height)
    pixels_to_world = world_T_camera[:, :3, :3] @ np.linalg.inv(cameras.K)
    first_index = 0
    while first_index < len(world_T_camera):
        rows = slice(first_index, first_index + _MAX_FRAMES_PER_BACKGROUND)
        pixels_to_first_camera = world_T_camera[first_index, :3, :3].T @ pixels_to_world[rows]
        count, camera = _plan_background_frame(cameras.take(rows), pixels_to_first_camera, world_T_camera[rows, :3, 3])
        background_frame = draw_scenery(world, camera, world_T_camera[first_index])
        for homography in (
            np.linalg.inv(_PIXEL_CENTER_TO_CORNER) @ camera.K @ pixels_to_first_camera[:count] @ _PIXEL_CENTER_TO_CORNER
        ):
            if background_frame.shape[1::-1] == size and np.allclose(homography, np.eye(3), atol=1e-7):
                yield background_frame.copy()
            else:
                flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
                yield np.asarray(
                    cv2.warpPerspective(
                        background_frame, homography, size, flags=flags, borderMode=cv2.BORDER_REPLICATE
                    )
                )
        first_index += count


def _plan_background_frame(
    cameras: Camera, pixels_to_first_camera: FloatArray, positions: FloatArray
) -> tuple[int, Camera]:
    """Return the number of frames that share one background frame, and its camera, oriented as the first frame's."""
    width, height = cameras.width, cameras.height
    corners = pixels_to_first_camera @ np.array([[0, width, 0, width], [0, 0, height, height], [1, 1, 1, 1]])
    on_plane = corners[:, :2] / np.maximum(corners[:, 2:], 1e-6)
    focal = np.maximum.accumulate(cameras.fx)
    low = np.minimum.accumulate(on_plane.min(axis=2)) * focal[:, None]
    extent = np.ceil(np.maximum.accumulate(on_plane.max(axis=2)) * focal[:, None] - low - 1e-6)
    area = extent.prod(axis=1) / (width * height)
    fits = (area <= _MAX_AREA_RATIO) & (focal <= _MAX_ZOOM_RATIO * np.minimum.accumulate(cameras.fx))
    fits = np.logical_and.accumulate(fits & (positions == positions[0]).all(axis=1))
    last = int(np.argmin(np.where(fits, area / np.arange(1, len(area) + 1), np.inf)))
    return last + 1, Camera(focal[last], focal[last], *-low[last], *(int(length) for length in extent[last]))
