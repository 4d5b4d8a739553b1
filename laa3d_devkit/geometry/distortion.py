"""OpenCV's lens distortion model (k1, k2, p1, p2, k3) on the plane z = 1.

The polynomial is valid only near the image: farther out it decreases and would map distant points back into view.
Beyond the radius of its maximum, it is extrapolated linearly from the center.
"""

from __future__ import annotations

import numpy as np

from laa3d_devkit.geometry.vectors import split_components
from laa3d_devkit.utils.arrays import mark_run_starts
from laa3d_devkit.utils.typing import FloatArray

_MAX_RADIUS = 10.0  # 84 degrees off the axis; no pinhole calibration reaches so far


def _compute_valid_radius_squared(coefficients: FloatArray) -> FloatArray:
    rows = coefficients.reshape(-1, 5)
    changes = mark_run_starts(*rows.T)  # consecutive rows usually share their coefficients
    k1, k2, _, _, k3 = rows[changes].T
    # The slope 1 + 3 k1 s + 5 k2 s^2 + 7 k3 s^3 in s = r^2 is monic in 1 / s: eigenvalues give its roots.
    companion = np.zeros((len(k1), 3, 3))
    companion[:, 0] = -np.stack([3 * k1, 5 * k2, 7 * k3], axis=1)
    companion[:, 1, 0] = companion[:, 2, 1] = 1
    roots = np.linalg.eigvals(companion)
    largest = np.where(np.abs(roots.imag) < 1e-9, roots.real, 0).max(axis=1, initial=_MAX_RADIUS**-2)
    limit: FloatArray = (1 / largest)[np.cumsum(changes) - 1].reshape(coefficients.shape[:-1])
    return limit


def _distort_with_slope(
    x: FloatArray, y: FloatArray, coefficients: FloatArray, limit: FloatArray
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Return the distorted point, and the larger of the radial and circumferential derivatives there."""
    k1, k2, p1, p2, k3 = split_components(coefficients)
    r2 = x * x + y * y
    tangential_scale = np.sqrt(limit / np.maximum(r2, limit))
    s = np.minimum(r2, limit)
    radial = 1 + s * (k1 + s * (k2 + s * k3))
    slope = 1 + s * (3 * k1 + s * (5 * k2 + s * 7 * k3))
    return (
        x * radial + tangential_scale * (2 * p1 * x * y + p2 * (r2 + 2 * x * x)),
        y * radial + tangential_scale * (2 * p2 * x * y + p1 * (r2 + 2 * y * y)),
        np.maximum(radial, slope),
    )


def distort(x: FloatArray, y: FloatArray, coefficients: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Apply the distortion `coefficients` (..., 5) to the normalized coordinates `x`, `y`."""
    return _distort_with_slope(x, y, coefficients, _compute_valid_radius_squared(coefficients))[:2]


def undistort(x: FloatArray, y: FloatArray, coefficients: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Invert `distort` iteratively for the distorted coordinates `x`, `y` and `coefficients` (..., 5)."""
    limit = _compute_valid_radius_squared(coefficients)
    ideal_x, ideal_y = x, y
    for _ in range(500):
        distorted_x, distorted_y, slope = _distort_with_slope(ideal_x, ideal_y, coefficients, limit)
        if not np.any(np.abs(x - distorted_x) + np.abs(y - distorted_y) > 1e-12):
            break
        ideal_x, ideal_y = ideal_x + (x - distorted_x) / slope, ideal_y + (y - distorted_y) / slope
    return ideal_x, ideal_y
