"""Image degradations: motion blur, rain, and a camcorder's lens and sensor."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import lru_cache

import cv2
import numpy as np

from laa3d_devkit.geometry.vectors import stack_components
from laa3d_devkit.media import Image
from laa3d_devkit.sim.sampling import Rng, make_rng, sample_color_cast, sample_log_uniform, sample_smooth_noise
from laa3d_devkit.sim.scenery.weather import Weather
from laa3d_devkit.utils.typing import AnyArray, FloatArray

MAX_MOTION_BLUR_PX = 24

_NOISE_PADDING_PX = 256
_NOISE_TEXTURE_STD = 24  # in gray levels


def apply_motion_blur(image: AnyArray, motion_px: FloatArray) -> AnyArray:
    """Blur `image` by the motion `motion_px` (x, y) during the exposure."""
    length = math.hypot(*motion_px)
    if not length >= 1:
        return image
    path = np.linspace(-0.5, 0.5, 64)[:, None] * motion_px * min(MAX_MOTION_BLUR_PX / length, 1)
    kernel_radius = np.round(np.abs(path[0])).astype(int)
    kernel = np.zeros(2 * kernel_radius[::-1] + 1, np.float32)
    columns, rows = (np.round(path).astype(int) + kernel_radius).T
    np.add.at(kernel, (rows, columns), 1 / len(path))
    return np.asarray(cv2.filter2D(image, -1, kernel))


def add_rain(rng: Rng, image: Image, slant: float, color: FloatArray) -> None:
    """Draw the streaks of raindrops near the lens into `image`."""
    height, width = image.shape[:2]
    count = width * height // 1300
    proximity = rng.random((count, 1)) ** 3
    steps = np.arange(48) / 48
    row_offsets = (10 + 38 * proximity) * steps
    rows = (rng.integers(height, size=(count, 1)) + row_offsets).astype(int) % height
    columns = (rng.integers(width, size=(count, 1)) + row_offsets * rng.normal(slant, 0.03, (count, 1))).astype(
        int
    ) % width
    opacity = (0.12 + 0.2 * proximity) * np.sin(np.pi * steps)
    background = image[rows, columns]
    image[rows, columns] = background + (np.minimum(300 * color, 255) - background) * opacity[..., None]


@lru_cache(maxsize=2)
def _make_noise_texture(width: int, height: int) -> Image:
    """Return mostly luminance noise with mean 128, spatially correlated as after demosaicing."""
    rng, shape = make_rng(0, "sensor noise"), (height + _NOISE_PADDING_PX, width + _NOISE_PADDING_PX)
    grain = rng.standard_normal((*shape, 1), np.float32) + 0.5 * rng.standard_normal((*shape, 3), np.float32)
    grain = np.asarray(cv2.GaussianBlur(grain, (3, 3), 0.6))
    return np.asarray(np.clip(128.5 + grain * (_NOISE_TEXTURE_STD / grain[:64].std()), 0, 255), np.uint8)


@dataclass(frozen=True, eq=False)
class SensorModel:
    """The lens and sensor degradations of one camera over one sequence."""

    defocus_px: FloatArray
    gain: FloatArray
    """(T,), like `defocus_px`: autofocus and autoexposure vary over time."""
    sharpening: float
    color_matrix: FloatArray
    noise_std: float
    jpeg_quality: int

    @classmethod
    def sample_random(cls, rng: Rng, weather: Weather, times_s: FloatArray) -> SensorModel:
        focus, exposure = sample_smooth_noise(rng, times_s, (0.05, 0.6), 2).T
        saturation = rng.uniform(0.75, 1.1)
        saturation_matrix = saturation * np.eye(3) + (1 - saturation) * stack_components(0.3, 0.55, 0.15)
        return cls(
            sample_log_uniform(rng, 0.45, 1.0) * np.exp(0.15 * focus),
            rng.uniform(0.85, 1.1) * np.exp(0.035 * exposure),
            rng.uniform(0.1, 0.8),
            sample_color_cast(rng, 0.02)[:, None] * saturation_matrix,
            sample_log_uniform(rng, 2.5, 6) if weather.is_night else sample_log_uniform(rng, 0.6, 2.8),
            int(rng.integers(60, 91)),
        )

    def apply_to_image(self, rng: Rng, image: Image, frame_index: int) -> Image:
        """Apply defocus and sharpening in one pass, then white balance, gain and noise."""
        defocus_px = self.defocus_px[frame_index]
        defocus_kernel, unsharp_kernel = (
            cv2.getGaussianKernel(7, sigma) for sigma in (defocus_px, math.hypot(defocus_px, 1.2))
        )
        kernel = defocus_kernel + self.sharpening * (defocus_kernel - unsharp_kernel)
        output = cv2.sepFilter2D(image, -1, kernel, kernel)
        output = cv2.transform(output, self.color_matrix * self.gain[frame_index])
        height, width = image.shape[:2]
        top, left = rng.integers(_NOISE_PADDING_PX, size=2)
        grain = _make_noise_texture(width, height)[top : top + height, left : left + width]
        strength = rng.choice([-1, 1]) * self.noise_std / _NOISE_TEXTURE_STD
        return np.asarray(cv2.addWeighted(output, 1, grain, strength, -128 * strength, dst=output))
