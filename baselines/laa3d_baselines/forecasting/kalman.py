"""Forecasting with a constant-velocity Kalman filter."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from laa3d_baselines import kalman
from laa3d_baselines.kalman import Gaussian
from laa3d_devkit.errors import LAA3DError
from laa3d_devkit.eval import FORECAST_LENGTH, HISTORY_LENGTH, Windows
from laa3d_devkit.utils.typing import FloatArray

_INITIAL_VELOCITY_VARIANCE = 1e8  # relative to a measurement variance of 1
_NOISE_RATIOS = (*np.logspace(-2, 3, 21).tolist(), 1e6)


@dataclass(frozen=True)
class KalmanForecaster:
    """Filters the observed positions and extrapolates at the final velocity."""

    noise_ratio: float = 1.0
    """The variance of one step's acceleration over that of a measurement. The forecast depends on nothing else."""

    @classmethod
    def fit(cls, windows: Windows) -> KalmanForecaster:
        """Return the filter with the lowest ADE on `windows`."""
        if not len(windows):
            raise LAA3DError("There is no window to fit the filter to. Name a split with tracks of 13 frames or more.")
        sample_slice = slice(None, None, len(windows) // 50_000 + 1)
        history_m, future_m = windows.history_m[sample_slice], windows.future_m[sample_slice]
        return min(
            map(cls, _NOISE_RATIOS),
            key=lambda forecaster: float(np.linalg.norm(forecaster.predict(history_m) - future_m, axis=-1).mean()),
        )

    def __call__(self, windows: Windows) -> FloatArray:
        """Return the (N, 10, 3) forecast of `windows`."""
        return self.predict(windows.history_m)

    def predict(self, history_m: FloatArray) -> FloatArray:
        """Return the (N, 10, 3) forecast of `history_m` (N, 3, 3)."""
        # Every axis of every window has the same covariance, so they are the channels of one filter.
        observations = history_m.transpose(1, 0, 2).reshape(HISTORY_LENGTH, 1, 1, -1)
        one = np.ones((1, 1, 1))
        state = Gaussian(
            np.hstack([observations[0], np.zeros_like(observations[0])]), np.diag([1, _INITIAL_VELOCITY_VARIANCE])[None]
        )
        transition = kalman.build_constant_velocity_transition(one[0, 0], 1)
        noise = kalman.compute_process_noise(one[0, 0], self.noise_ratio * one)
        for measured in observations[1:]:
            state = kalman.update(kalman.predict(state, transition, noise), measured, one)
        position_m, velocity_m = state.mean[0].reshape(2, len(history_m), 1, 3)
        return position_m + velocity_m * np.arange(1, FORECAST_LENGTH + 1)[:, None]
