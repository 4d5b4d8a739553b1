"""A batched Kalman filter, shared by the trackers and the forecaster.

It accepts NumPy arrays, which have less overhead per call, or PyTorch tensors on any device.
"""

from __future__ import annotations

import operator
import sys
from functools import cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from laa3d_devkit.utils.typing import AnyArray, FloatArray, IntArray

Array: TypeAlias = Any
"""A NumPy array or a tensor. All arguments of one call have the same type."""

_INTEGRAL_POWERS = np.array([3.0, 2, 2, 1])
_MINOR_INDICES = np.array(
    [(np.arange(3)[:, None] + i) % 3 * 3 + (np.arange(3) + j) % 3 for i, j in ((1, 1), (2, 2), (1, 2), (2, 1))]
)
"""Each cofactor of a 3x3 matrix is a b - c d. These are the flat indices of a, b, c and d."""


class Gaussian(NamedTuple):
    """N estimates of D states. Each has K channels that share a covariance, such as x, y and z with equal noise."""

    mean: Array
    """(N, D, K)."""
    covariance: Array
    """(N, D, D)."""

    def take(self, rows: IntArray) -> Gaussian:
        """Return the estimates at `rows`."""
        if isinstance(self.mean, np.ndarray):  # three times as fast as indexing
            return Gaussian(self.mean.take(rows, axis=0), self.covariance.take(rows, axis=0))
        return Gaussian(self.mean[rows], self.covariance[rows])

    def put(self, rows: IntArray, estimates: Gaussian) -> None:
        """Replace the estimates at `rows` in place."""
        self.mean[rows], self.covariance[rows] = estimates

    def concatenate(self, other: Gaussian) -> Gaussian:
        """Return these estimates followed by `other`."""
        concatenate = _get_array_module(self.mean).concatenate
        return Gaussian(concatenate([self.mean, other.mean]), concatenate([self.covariance, other.covariance]))


def predict(state: Gaussian, transition: Array | None, noise: Array) -> Gaussian:
    """Run the prediction step. A `transition` of None is the identity."""
    if transition is None:
        return Gaussian(state.mean, state.covariance + noise)
    covariance = transition @ state.covariance @ transition.swapaxes(1, 2)
    covariance += noise
    return Gaussian(transition @ state.mean, covariance)


def update(state: Gaussian, measured: Array, noise: Array) -> Gaussian:
    """Run the update step for a measurement (N, M, K) of the first M states, with covariance `noise` (N, M, M).

    M is 1 or 3.
    """
    measured_count = measured.shape[1]
    cross_covariance = state.covariance[:, :measured_count]
    # With one measured state the products are outer ones, which broadcasting does far faster.
    multiply = operator.mul if measured_count == 1 else operator.matmul
    gain = multiply(
        cross_covariance.swapaxes(1, 2), _invert_symmetric(cross_covariance[..., :measured_count] + noise)[0]
    )
    mean = state.mean + multiply(gain, measured - state.mean[:, :measured_count])
    covariance = state.covariance - multiply(gain, cross_covariance)
    # Rounding makes it drift from symmetry, which a long track would amplify.
    return Gaussian(mean, (covariance + covariance.swapaxes(1, 2)) * 0.5)


def compute_mahalanobis(residual: Array, covariance: Array) -> tuple[Array, Array]:
    """Return the (N,) squared Mahalanobis distances of `residual` (N, M, K), and the determinants of `covariance`."""
    inverse, determinant = _invert_symmetric(covariance)
    return _get_array_module(residual).einsum("nij,nik,njk->n", inverse, residual, residual), determinant


def compute_smoother_gain(filtered: Gaussian, transition: Array, predicted: Gaussian) -> Array:
    """Return the (N, D, D) Rauch-Tung-Striebel gain that propagates a correction of `predicted` back to `filtered`."""
    return (
        _get_array_module(transition)
        .linalg.solve(predicted.covariance, transition @ filtered.covariance)
        .swapaxes(1, 2)
    )


def build_constant_velocity_transition(elapsed: Array, axis_count: int) -> Array:
    """Return the (N, 2 axis_count, 2 axis_count) transitions of positions followed by their velocities."""
    identity, velocity_block = _get_transition_blocks(axis_count)
    return _convert_like(elapsed, identity) + _convert_like(elapsed, velocity_block) * elapsed[:, None, None]


def compute_process_noise(elapsed: Array, density: Array) -> Array:
    """Return the (N, 2 A, 2 A) process noise of white-noise acceleration with the spectral `density` (N, A, A)."""
    powers, size = _convert_like(elapsed, _INTEGRAL_POWERS), 2 * density.shape[1]
    integrals = (elapsed[:, None] ** powers / powers).reshape(-1, 2, 1, 2, 1)
    return (integrals * density[:, None, :, None]).reshape(-1, size, size)


def _get_array_module(values: Array) -> Any:
    return np if isinstance(values, np.ndarray) else sys.modules["torch"]


def _convert_like(values: Array, constant: AnyArray) -> Array:
    return constant if isinstance(values, np.ndarray) else values.new_tensor(constant)


@cache
def _get_transition_blocks(axis_count: int) -> tuple[FloatArray, FloatArray]:
    return np.eye(2 * axis_count), np.eye(2 * axis_count, k=axis_count)


def _invert_symmetric(symmetric: Array) -> tuple[Array, Array]:
    """Return the inverses and determinants of 1x1 or 3x3 matrices in closed form, which is faster than LAPACK."""
    if symmetric.shape[1] == 1:
        return 1 / symmetric, symmetric[:, 0, 0]
    # With the batch as the last axis, each operation is a few long loops and not many short ones.
    entries = symmetric.reshape(-1, 9).T
    minors = entries[_MINOR_INDICES]
    adjugate = minors[0] * minors[1] - minors[2] * minors[3]
    determinant = (entries[:3] * adjugate[0]).sum(0)
    return (adjugate / determinant).swapaxes(0, 2), determinant
