"""Interpolation and direction helpers shared by the simulator's modules."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from laa3d_devkit.geometry.vectors import stack_components
from laa3d_devkit.utils.typing import FloatArray

UP = np.array([0.0, 0.0, 1.0])


def azimuth_to_direction(azimuth_rad: ArrayLike) -> FloatArray:
    """Return horizontal unit vectors (..., 3) at `azimuth_rad`, counterclockwise from the x axis."""
    return stack_components(np.cos(azimuth_rad), np.sin(azimuth_rad), 0)


def wrap_angle_rad(angle_rad: FloatArray) -> FloatArray:
    """Wrap `angle_rad` to [-pi, pi)."""
    return (angle_rad + np.pi) % (2 * np.pi) - np.pi


def compute_smoothstep(values: FloatArray, low: float, high: float) -> FloatArray:
    """Map `values` to 0 at `low` and 1 at `high` with cubic Hermite interpolation."""
    t = np.clip((values - low) / (high - low), 0, 1)
    return t * t * (3 - 2 * t)
