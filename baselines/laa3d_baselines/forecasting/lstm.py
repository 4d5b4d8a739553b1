"""An LSTM that forecasts the residual from constant-velocity motion."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from laa3d_baselines.checkpoint import Checkpoint
from laa3d_baselines.devices import select_device
from laa3d_devkit.errors import LAA3DError
from laa3d_devkit.eval import FORECAST_LENGTH, HISTORY_LENGTH, Windows
from laa3d_devkit.utils.parallel import make_block_slices
from laa3d_devkit.utils.typing import BoolArray, FloatArray, PathLike

DEFAULT_STEP_S = 0.1
_FROM_CAMERA = np.array([[0, 0, 1.0], [-1, 0, 0], [0, -1, 0]])  # forward, left and up, if the camera is level


class ForecastBatch(NamedTuple):
    """Windows in their heading frames, with the last observed position at the origin."""

    history_m: Tensor
    step_s: Tensor
    future_m: Tensor
    weight: Tensor
    count: Tensor  # type: ignore[assignment]


def compute_heading_rotations(history_m: FloatArray, in_world: BoolArray) -> FloatArray:
    """Return `heading_R_scored` (N, 3, 3) of `history_m`: x is forward, z is up (the camera's unless `in_world`)."""
    upright = np.where(in_world[:, None, None], np.eye(3), _FROM_CAMERA)
    x, y, _ = np.einsum("nij,nj->in", upright, history_m[:, -1] - history_m[:, 0])
    heading_rad = np.arctan2(y, x)
    rotation = np.zeros_like(upright)
    rotation[:, 0, 0] = rotation[:, 1, 1] = np.cos(heading_rad)
    rotation[:, 0, 1], rotation[:, 1, 0], rotation[:, 2, 2] = np.sin(heading_rad), -np.sin(heading_rad), 1
    return rotation @ upright


def to_heading_frames(windows: Windows, positions_m: FloatArray) -> FloatArray:
    """Transform `positions_m` (N, k, 3) to the heading frame of each of `windows`."""
    history_m = windows.history_m
    return (positions_m - history_m[:, -1:]) @ compute_heading_rotations(history_m, windows.in_world).transpose(0, 2, 1)


class Network(nn.Module):
    """An LSTM encoder of the observed steps, and a head that regresses all ten residuals."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.lstm = nn.LSTM(9, width, batch_first=True)
        self.head = nn.Sequential(nn.Linear(width, 2 * width), nn.SiLU(), nn.Linear(2 * width, FORECAST_LENGTH * 3 * 3))
        self.ahead: Tensor
        self.register_buffer("ahead", torch.arange(1.0, FORECAST_LENGTH + 1)[:, None], persistent=False)
        for weight in self.head[-1].parameters():
            nn.init.zeros_(weight)

    def forecast(self, history_m: Tensor, step_s: Tensor) -> Tensor:
        """Return (N, 10, 3) positions from `history_m` (N, 3, 3) and the step durations `step_s` (N,)."""
        step_s = step_s[:, None, None]
        steps_m = history_m.diff(dim=1)
        second_differences_m = steps_m.diff(dim=1, prepend=steps_m[:, :1])
        # asinh compresses the input range, from hovering (cm) to racing (m).
        velocity, acceleration = steps_m / step_s, second_differences_m / step_s**2
        lengths = torch.stack([velocity.norm(dim=2), acceleration.norm(dim=2)], 2)
        log_step = (step_s / DEFAULT_STEP_S).log().expand(-1, HISTORY_LENGTH - 1, 1)
        features = torch.cat([torch.cat([velocity, acceleration, lengths], 2).mul(2).asinh() / 2, log_step], 2)
        step_gain, acceleration_gain, offset = (
            self.head(self.lstm(features)[0][:, -1]).view(-1, 3, FORECAST_LENGTH, 3).unbind(1)
        )
        # The residual grows with the square of time, and mostly in proportion to what was observed.
        step_m, second_difference_m = steps_m[:, -1:], second_differences_m[:, -1:]
        residual_m = (
            0.05 * step_gain * step_m + 0.5 * acceleration_gain * second_difference_m + 0.5 * offset * step_s**2
        )
        return self.ahead * step_m + self.ahead**2 * residual_m

    def forward(self, batch: ForecastBatch) -> dict[str, Tensor]:
        """Return the weighted ADE, summed over `batch`."""
        errors_m = (self.forecast(batch.history_m, batch.step_s) - batch.future_m).square().sum(2).add(1e-8).sqrt()
        return {"ade_m": (errors_m.mean(1) * batch.weight).sum()}


class LSTMForecaster:
    """Inference wrapper of a trained network."""

    def __init__(self, network: Network) -> None:
        self._network = network

    @classmethod
    def load(cls, checkpoint: PathLike, device: str | torch.device | None = None) -> LSTMForecaster:
        """Load `checkpoint`, a file or a run directory, onto `device`."""
        saved = Checkpoint.load(checkpoint)
        if "lstm.width" not in saved.recipe:
            raise LAA3DError(f"{checkpoint} is no forecaster's checkpoint. `laa3d-baselines forecast lstm` trains one.")
        network = Network(saved.recipe["lstm.width"])
        network.load_state_dict(saved.weights)
        return cls(network.to(select_device(device)))

    @torch.inference_mode()
    def __call__(self, windows: Windows) -> FloatArray:
        """Return the (N, 10, 3) forecast of `windows`, in the evaluation coordinate system."""
        history_m, step_numbers = windows.history_m, self._network.ahead
        inputs = to_heading_frames(windows, history_m), np.nan_to_num(windows.step_s, nan=DEFAULT_STEP_S)
        forecast_m = np.empty((len(windows), FORECAST_LENGTH, 3))
        if not len(windows):
            return forecast_m
        for block in make_block_slices(len(windows)):
            observed_m, step_s = (step_numbers.new_tensor(values[block]) for values in inputs)
            # Test-time augmentation: average with the left-right mirrored forecast.
            mirror = step_numbers.new_tensor([1, -1, 1])
            both_m = (
                self._network.forecast(observed_m, step_s)
                + self._network.forecast(observed_m * mirror, step_s) * mirror
            )
            forecast_m[block] = both_m.cpu().numpy() / 2
        return history_m[:, -1:] + forecast_m @ compute_heading_rotations(history_m, windows.in_world)
