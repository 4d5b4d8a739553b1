"""Procedural noise as a function of world position, so that it is consistent at any zoom."""

from __future__ import annotations

from functools import cache

import numpy as np

from laa3d_devkit.sim.jit import compile_jit
from laa3d_devkit.sim.sampling import Interval, Rng, make_rng
from laa3d_devkit.utils.typing import AnyArray, FloatArray

TILE_SIZE = 512
_WAVELENGTH = 16  # texels; long enough that bilinear lookups show no creases


def make_noise_tile(rng: Rng, wavelengths: Interval, slope: float = 1.0, stretch: float = 1.0) -> AnyArray:
    """Return a seamless square of noise with unit standard deviation.

    At `slope` 1 all octaves have equal power. Above 1, long wavelengths dominate.
    """
    frequency = np.hypot(np.fft.fftfreq(TILE_SIZE)[:, None], stretch * np.fft.rfftfreq(TILE_SIZE)) + 1e-9
    band = (frequency >= 1 / wavelengths[1]) & (frequency <= 1 / wavelengths[0])
    spectrum = np.zeros(band.shape, np.complex64)
    spectrum[band] = frequency[band] ** -slope * np.exp(2j * np.pi * rng.random(band.sum()))
    values = np.fft.irfft2(spectrum)
    return np.asarray(values / values.std(), np.float32)


@cache
def _make_smooth_tile() -> AnyArray:
    return make_noise_tile(make_rng(0, "smooth noise"), (0.7 * _WAVELENGTH, 1.5 * _WAVELENGTH))


def compute_fractal_noise(
    x: AnyArray, y: AnyArray, octave_count: int, gain: float = 0.5, *, billow: bool = False
) -> FloatArray:
    """Return zero-mean noise whose first octave has unit wavelength and amplitude. `billow` adds sharp valleys."""
    x, y = np.broadcast_arrays(x, y)
    xs, ys = (np.array(values, np.float64).ravel() for values in (x, y))
    return _sum_octaves(_make_smooth_tile(), xs, ys, octave_count, gain, billow).reshape(x.shape)


@compile_jit
def _sum_octaves(
    noise_tile: AnyArray, x: FloatArray, y: FloatArray, octave_count: int, gain: float, billow: bool
) -> FloatArray:
    total = np.zeros(len(x))
    amplitude, cos, sin, wrap = 1.0, float(_WAVELENGTH), 0.0, TILE_SIZE - 1
    for _ in range(octave_count):
        for i in range(len(x)):
            u, v = x[i] * cos - y[i] * sin + 1e7, x[i] * sin + y[i] * cos + 1e7
            column, row = int(u), int(v)
            left, right, top, bottom = column & wrap, (column + 1) & wrap, row & wrap, (row + 1) & wrap
            upper = noise_tile[top, left] + (noise_tile[top, right] - noise_tile[top, left]) * (u - column)
            lower = noise_tile[bottom, left] + (noise_tile[bottom, right] - noise_tile[bottom, left]) * (u - column)
            value = upper + (lower - upper) * (v - row)
            total[i] += amplitude * (1.66 * abs(value) - 1.32 if billow else value)
        # Rotate each octave while doubling its frequency, so that tile repetitions do not align.
        amplitude, cos, sin = amplitude * gain, 1.62 * cos - 1.22 * sin, 1.22 * cos + 1.62 * sin
    return total
