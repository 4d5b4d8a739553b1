"""Render the background at infinity: a procedural sky with clouds, or a user's photo or panorama."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import cv2
import numpy as np

from laa3d_devkit.errors import LAA3DError
from laa3d_devkit.geometry import Camera
from laa3d_devkit.geometry.vectors import split_components, stack_components
from laa3d_devkit.media import Image, read_image
from laa3d_devkit.sim.math_utils import compute_smoothstep, wrap_angle_rad
from laa3d_devkit.sim.scenery.noise import compute_fractal_noise
from laa3d_devkit.sim.scenery.weather import Weather
from laa3d_devkit.utils.files import get_file_signature, translate_read_errors
from laa3d_devkit.utils.typing import FloatArray

_SKY_STEP_PX = 4  # the sky is smooth, so render it at 1/16 of the pixel count


def _compute_world_rays(camera: Camera, world_R_camera: FloatArray, step_px: int) -> FloatArray:
    """Return unit world directions through the centers of a grid of `step_px` cells over the image."""
    columns, rows = (np.arange(0, size, step_px) + step_px / 2 for size in (camera.width, camera.height))
    x, y = (columns - camera.cx) / camera.fx, (rows[:, None] - camera.cy) / camera.fy
    inverse_norm = 1 / np.sqrt(x * x + y * y + 1)
    return stack_components(x * inverse_norm, y * inverse_norm, inverse_norm) @ world_R_camera.T


def draw_sky(weather: Weather, camera: Camera, world_R_camera: FloatArray) -> Image:
    """Render the sky over the entire image of `camera`."""
    rays = _compute_world_rays(camera, world_R_camera, _SKY_STEP_PX)
    rays = rays[: max(np.count_nonzero(rays[..., 2].max(axis=1) > -0.02), 1)]  # the ground hides the rest
    color = weather.compute_sky_color(rays)
    east, north, up = split_components(rays)
    up = np.maximum(up, 0)
    # Project onto a dome: clouds have height, so they are less foreshortened at the horizon than a plane.
    dome_scale = weather.cloud_scale / (up + 0.2)
    x, y = east * dome_scale + weather.cloud_offset[0], north * dome_scale + weather.cloud_offset[1]
    shade, bright = np.array(weather.preset.cloud)
    above_haze = 1 - np.exp(-up * weather.haze_m / 500)

    if weather.cirrus:
        warp_noise = compute_fractal_noise(0.4 * x, 0.4 * y, 2)
        cirrus_noise = (
            compute_fractal_noise(0.5 * x + 0.1 * warp_noise, 1.3 * y + 0.2 * warp_noise, 6, 0.62) + 0.7 * warp_noise
        )
        color += (bright - color) * (weather.cirrus * compute_smoothstep(cirrus_noise, -0.8, 4.5) * above_haze)[
            ..., None
        ]
    if weather.cloud_cover > 0:
        coarse_noise = compute_fractal_noise(x, y, 3, 0.55)
        fine_noise = compute_fractal_noise(5 * x, 5 * y, 5, 0.56, billow=True)
        density = coarse_noise + 0.22 * fine_noise + 4 * (weather.cloud_cover - 0.5)
        # Where the cloud thins towards the zenith and the sun, light reaches it.
        step = 0.09 * (0.5 * weather.to_sun[:2] - rays[..., :2])
        sun_gradient = coarse_noise - compute_fractal_noise(x + step[..., 0], y + step[..., 1], 3, 0.55)
        overcast_weight = min(max(2.5 * (weather.cloud_cover - 0.6), 0), 0.8)  # overcast has flat lighting
        light = (
            0.62
            + (1 - overcast_weight) * 0.3 * sun_gradient
            + (0.07 - 0.04 * overcast_weight) * fine_noise
            - (0.13 - 0.06 * overcast_weight) * (density - 3.5 * overcast_weight)
        )
        cloud = shade + (bright - shade) * compute_smoothstep(light, -0.3, 1.2)[..., None]
        color += (cloud - color) * (compute_smoothstep(density, -0.1, 0.65) * above_haze)[..., None]

    cells = np.clip(color * 255 + 0.5, 0, 255).astype(np.uint8)
    sky = cv2.resize(cells, None, fx=_SKY_STEP_PX, fy=_SKY_STEP_PX, interpolation=cv2.INTER_LINEAR)
    sky = sky[: camera.height, : camera.width]
    return np.asarray(cv2.copyMakeBorder(sky, 0, camera.height - len(sky), 0, 0, cv2.BORDER_REPLICATE))


def read_background_image(path: Path) -> Image:
    """Read a photo or a panorama. A Radiance HDR file is tone-mapped."""
    return _read_background_image(path, get_file_signature(path))


@lru_cache(maxsize=2)
def _read_background_image(path: Path, _file_signature: tuple[int, int]) -> Image:
    if path.suffix.lower() != ".hdr":
        image = read_image(path)
    else:
        with translate_read_errors(path):
            data = np.fromfile(path, np.uint8)
        bgr = cv2.imdecode(data, cv2.IMREAD_UNCHANGED) if data.size else None
        if bgr is None:
            raise LAA3DError(f"{path} is not a readable Radiance image. Copy or download it again.")
        exposed = bgr[..., ::-1] / max(float(np.percentile(bgr, 70)), 1e-9)
        image = np.asarray(255 * (1 - np.exp(-exposed)) ** (1 / 2.2), np.uint8)
    if max(image.shape) > 32_000:  # the limit of cv2.remap
        raise LAA3DError(f"{path} is more than 32,000 pixels wide. Scale it down.")
    return image


@dataclass(frozen=True, eq=False)
class BackgroundImage:
    """An equirectangular image at infinity: x is azimuth and y is elevation."""

    image: Image
    azimuth_rad: float
    elevation_rad: float
    """With `azimuth_rad`, the direction of the image center."""
    px_per_rad: float

    @classmethod
    def from_image(
        cls, image: Image, azimuth_rad: float, half_angle_rad: float, elevations_rad: FloatArray
    ) -> BackgroundImage:
        """Map a 2:1 panorama to the full sphere, and any other `image` to just the directions in view."""
        height, width = image.shape[:2]
        if width == 2 * height:
            return cls(image, 0.0, 0.0, width / (2 * np.pi))
        px_per_rad = min(width / (2 * half_angle_rad), height / float(np.ptp(elevations_rad)))
        return cls(image, azimuth_rad, float(np.mean(elevations_rad)), px_per_rad)

    def render_view(self, camera: Camera, world_R_camera: FloatArray) -> Image:
        """Resample the part of the image that `camera` sees."""
        east, north, up = split_components(_compute_world_rays(camera, world_R_camera, 1).astype(np.float32))
        azimuth_offset = wrap_angle_rad(self.azimuth_rad - np.arctan2(north, east))
        elevation_offset = self.elevation_rad - np.arcsin(np.clip(up, -1, 1))
        height, width = self.image.shape[:2]
        columns = (azimuth_offset * self.px_per_rad + (width - 1) / 2).astype(np.float32)
        rows = np.clip(elevation_offset * self.px_per_rad + (height - 1) / 2, 0, height - 1).astype(np.float32)
        image = self.image
        if (downscale := self.px_per_rad / camera.fx) > 1.5:  # prefilter to avoid aliasing
            image = np.asarray(cv2.blur(image, (round(downscale) | 1,) * 2))
        border = cv2.BORDER_WRAP if width == 2 * height else cv2.BORDER_REFLECT
        return np.asarray(cv2.remap(image, columns, rows, cv2.INTER_CUBIC, borderMode=border))
