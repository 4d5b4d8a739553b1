"""Histogram bin edges at round numbers. Each function takes a non-empty array of finite values."""

from __future__ import annotations

import math

import numpy as np

from laa3d_devkit.utils.typing import FloatArray

_MAX_BINS = 40


def _round_up_step(min_step: float) -> float:
    """Return the smallest of 1, 2 or 5 times a power of ten that is >= `min_step`."""
    power = 10.0 ** math.floor(math.log10(min_step))
    return next(factor * power for factor in (1, 2, 5, 10) if factor * power >= min_step)


def _compute_upper_limit(values: FloatArray) -> float:
    """Return the maximum of `values`, or a lower limit if a few outliers would compress the rest into one bin."""
    largest = float(values.max())
    if np.count_nonzero(values > largest / 2) > len(values) / 200:
        return largest
    high_quantile = float(np.quantile(values, 0.995, method="lower"))
    return min(largest, 2 * high_quantile) or largest


def compute_linear_edges(values: FloatArray) -> FloatArray:
    """Return evenly spaced edges from 0 that cover `values`."""
    upper_limit = _compute_upper_limit(values) or 1.0
    step = _round_up_step(upper_limit / _MAX_BINS)
    return np.round(step * np.arange(math.ceil(upper_limit / step) + 1), 12)


def compute_integer_edges(values: FloatArray) -> FloatArray:
    """Return edges for the counts `values`: one bin per integer, or per several for a wide range."""
    upper_limit = max(_compute_upper_limit(values), 4.0)
    step = _round_up_step(max(upper_limit / _MAX_BINS, 1))
    return step * np.arange(upper_limit // step + 2) - 0.5


def compute_log_edges(values: FloatArray) -> FloatArray:
    """Return logarithmically spaced edges that cover `values` and span at least one decade."""
    low, high = -math.log10(_compute_upper_limit(1 / values)), math.log10(_compute_upper_limit(values))
    margin = max(1 - (high - low), 0) / 2
    step = _round_up_step((high - low + 2 * margin) / _MAX_BINS)
    first, last = round((low - margin) / step, 6), round((high + margin) / step, 6)
    return 10 ** (step * np.arange(math.floor(first), math.ceil(last) + 1))


def compute_angle_edges(values: FloatArray) -> FloatArray:
    """Return edges symmetric about 0 that cover `values`, in degrees."""
    max_angle_deg = max(-values.min(), values.max())
    limit_deg = next((limit for limit in (45, 90) if max_angle_deg <= limit), 180)
    return np.linspace(-limit_deg, limit_deg, 37, dtype=np.float64)
