"""Random sampling shared by the simulator's modules."""

from __future__ import annotations

import math
import zlib
from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from laa3d_devkit.utils.typing import FloatArray

Rng = np.random.Generator
Interval = tuple[float, float]

T = TypeVar("T")


def make_rng(seed: int, *names: str) -> Rng:
    """Create an independent generator from `seed` and `names`, so that results do not depend on execution order."""
    return np.random.default_rng([seed, *(zlib.crc32(name.encode()) for name in names)])


def choose_uniform(rng: Rng, options: Sequence[T]) -> T:
    """Return a uniformly sampled element of `options`."""
    return options[int(rng.integers(len(options)))]


def sample_log_uniform(rng: Rng, low: float, high: float) -> float:
    """Sample a number between `low` and `high` whose logarithm is uniform."""
    return math.exp(rng.uniform(math.log(low), math.log(high)))


def sample_stratified(rng: Rng, weights: Sequence[float], count: int) -> list[int]:
    """Sample `count` shuffled indices whose frequencies match `weights` to within one."""
    cumulative_weights = np.cumsum(weights) / np.sum(weights)
    quantiles = (np.arange(count) + rng.random()) / count
    return [int(index) for index in rng.permutation(np.searchsorted(cumulative_weights, quantiles))]


def sample_color_cast(rng: Rng, strength: float) -> FloatArray:
    """Sample RGB gains that vary like daylight: mostly in color temperature, with standard deviation `strength`."""
    return 1 + rng.normal(0, strength) * np.array([1, 0, -1]) + rng.normal(0, strength / 5, 3)


def sample_smooth_noise(
    rng: Rng, times_s: FloatArray, frequency_range_hz: Interval, channel_count: int = 3
) -> FloatArray:
    """Sample band-limited 1/f noise (T, channel_count) with unit standard deviation at `times_s`."""
    frequency = np.exp(
        rng.uniform(math.log(frequency_range_hz[0]), math.log(frequency_range_hz[1]), (channel_count, 5))
    )
    amplitude = 1 / frequency
    amplitude *= np.sqrt(2 / np.sum(amplitude**2, axis=1, keepdims=True))
    phase = rng.random(frequency.shape)
    waves = np.sin(2 * np.pi * (times_s[:, None, None] * frequency + phase))
    return np.asarray(np.einsum("tcw,cw->tc", waves, amplitude))
