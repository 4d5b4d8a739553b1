"""Gray-level, noise and spectrum statistics of one image.

Noise and spectrum are measured on fixed-size tiles at native resolution, so they depend on neither the image size
nor resampling.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from laa3d_devkit.media import Image
from laa3d_devkit.media.video_reader import select_evenly_spaced
from laa3d_devkit.utils.typing import FloatArray, IntArray

GrayArray = NDArray[np.float32]

TILE_PX = 64
GRAY_EDGES = np.linspace(0, 256, 33)  # Wide bins: limited-range video (220 levels) leaves gaps in narrow ones.
FREQUENCIES = np.arange(2, TILE_PX // 2 + 1) / TILE_PX
"""In cycles per pixel. Lower frequencies leak into the DC term through the window."""

_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
_BLOCK_PX = 16
_MAX_TILES = 256
_IS_HIGH_FREQUENCY = FREQUENCIES >= 0.25
_CLIPPING_LEVELS = (2, 253)
_MIN_AMPLITUDE = 1e-3  # Keeps the logarithm finite for a constant image.


@dataclass(frozen=True, eq=False)
class ImageStatistics:
    """Statistics of one image, in gray levels from 0 to 255."""

    grey_percent: FloatArray
    """Percentage of pixels in each bin of `GRAY_EDGES`."""
    brightness: float
    """The mean."""
    contrast: float
    """The standard deviation."""
    noise: float
    """Noise standard deviation in the flattest regions; NaN if the entire image is clipped."""
    spectrum: FloatArray
    """The amplitude at each of `FREQUENCIES`. White noise has its standard deviation at all of them."""

    @classmethod
    def from_image(cls, image: Image) -> ImageStatistics:
        """Measure `image`, whose width and height must be >= `TILE_PX`."""
        import cv2

        counts = cv2.calcHist([cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)], [0], None, [256], [0, 256])
        fractions, levels = counts.ravel().astype(float) / counts.sum(dtype=float), np.arange(256)
        mean = float(fractions @ levels)
        tiles = _sample_tiles(image) @ _LUMA  # Rounding would add quantization noise.
        return cls(
            100 * fractions.reshape(len(GRAY_EDGES) - 1, -1).sum(axis=1),
            mean,
            float(np.sqrt(fractions @ (levels - mean) ** 2)),
            _estimate_noise(tiles),
            _compute_spectrum(tiles),
        )

    @property
    def detail(self) -> float:
        """The RMS amplitude at wavelengths of 2 to 4 pixels."""
        return float(np.sqrt(np.mean(self.spectrum[_IS_HIGH_FREQUENCY] ** 2)))

    @property
    def slope(self) -> float:
        """The log-log slope of the spectrum: 0 for white noise, and negative for smoother images."""
        return float(np.polyfit(np.log(FREQUENCIES), np.log(self.spectrum), 1)[0])


def _sample_tiles(image: Image) -> Image:
    """Return (N, TILE_PX, TILE_PX, 3) evenly spaced tiles, aligned with the codec's block grid."""
    grid = sliding_window_view(image, (TILE_PX, TILE_PX, 3))[::TILE_PX, ::TILE_PX, 0]
    tiles_per_axis = int(np.sqrt(_MAX_TILES))
    rows, columns = (select_evenly_spaced(count, tiles_per_axis) for count in grid.shape[:2])
    return grid[np.ix_(rows, columns)].reshape(-1, TILE_PX, TILE_PX, 3)


def _estimate_noise(tiles: GrayArray) -> float:
    blocks_per_axis = TILE_PX // _BLOCK_PX
    blocks = (
        tiles.reshape(-1, blocks_per_axis, _BLOCK_PX, blocks_per_axis, _BLOCK_PX)
        .swapaxes(2, 3)
        .reshape(-1, _BLOCK_PX, _BLOCK_PX)
    )
    # Select flat blocks by their 4x4 pixel means: selecting by the noise itself would bias the estimate low.
    pool = np.kron(np.eye(_BLOCK_PX // 4), np.full(4, 0.25)).astype(np.float32)
    coarse = (pool @ blocks @ pool.T).reshape(len(blocks), -1)
    level = coarse.mean(axis=1)
    # Clipped blocks have no noise.
    usable = np.flatnonzero((level > _CLIPPING_LEVELS[0]) & (level < _CLIPPING_LEVELS[1]))
    if not len(usable):
        return np.nan
    flat = blocks[usable[np.argsort(coarse[usable].var(axis=1), kind="stable")[: -(-len(usable) // 4)]]]
    # Second differences along both axes cancel smooth shading, and amplify white noise by 6.
    second_differences = np.diff(np.diff(flat, 2, axis=1), 2, axis=2)
    return float(np.sqrt(np.mean(second_differences**2, dtype=float)) / 6)


@cache
def _compute_radial_bins() -> tuple[IntArray, FloatArray]:
    """Return the radial bin of each real-FFT coefficient, and the number of full-FFT coefficients it represents."""
    frequency_y, frequency_x = np.meshgrid(np.fft.fftfreq(TILE_PX), np.fft.rfftfreq(TILE_PX), indexing="ij")
    radial_bins = np.rint(TILE_PX * np.hypot(frequency_y, frequency_x)).astype(np.int64)
    return radial_bins.ravel(), np.where((frequency_x > 0) & (frequency_x < 0.5), 2.0, 1.0).ravel()


def _compute_spectrum(tiles: GrayArray) -> FloatArray:
    # Without a window, the tile borders would cause spectral leakage.
    hann = np.hanning(TILE_PX + 1)[:-1]
    window = np.outer(hann, hann).astype(np.float32)
    coefficients = np.fft.rfft2((tiles - tiles.mean(axis=(1, 2), keepdims=True)) * window)
    power = np.mean(coefficients.real**2 + coefficients.imag**2, axis=0).ravel() / np.sum(window**2)
    radial_bins, weights = _compute_radial_bins()
    mean_power = np.bincount(radial_bins, power * weights) / np.bincount(radial_bins, weights)
    return np.maximum(np.sqrt(mean_power[np.rint(TILE_PX * FREQUENCIES).astype(int)]), _MIN_AMPLITUDE)
