"""Train the LSTM forecaster with the shared trainer."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec
import numpy as np
import torch
from msgspec import Meta
from torch.utils.data import Dataset

from laa3d_baselines.config.recipe import flatten_settings
from laa3d_baselines.config.sections import PositiveFloat, PositiveInt, Section, TrainSettings
from laa3d_baselines.data.detection_dataset import ExampleSpec
from laa3d_baselines.forecasting.lstm import DEFAULT_STEP_S, ForecastBatch, LSTMForecaster, Network, to_heading_frames
from laa3d_baselines.training.distributed import init_distributed
from laa3d_baselines.training.fingerprint import hash_chunks
from laa3d_baselines.training.job import Job
from laa3d_baselines.training.run_directory import RunDirectory
from laa3d_baselines.training.trainer import Trainer, TrainingResult
from laa3d_devkit.errors import LAA3DError
from laa3d_devkit.eval import HISTORY_LENGTH, Windows, is_hard_window
from laa3d_devkit.utils.typing import FloatArray, PathLike

_WINDOWS_PER_EXAMPLE = 256
_JITTER_PROBABILITY = 0.2

Factor = Annotated[float, Meta(ge=1, le=100)]


class LSTMSettings(Section, frozen=True, kw_only=True):
    """Network and augmentation settings."""

    width: PositiveInt = 64
    easy_weight: PositiveFloat = 2.0
    """Loss weight of an easy window; a hard window has 1."""
    scale: Factor = 1.3
    tempo: Factor = 1.15
    """`scale` and `tempo` are the maximum random factors on a path's size and speed."""
    jitter_s: Annotated[float, Meta(ge=0, le=1)] = 0.006
    """Standard deviation of the timestamp jitter applied to 20% of the windows."""


class LSTMRecipe(Section, frozen=True, kw_only=True):
    """Every setting of a run. `train.samples` counts windows, and `train.batch_size` sets of 256."""

    lstm: LSTMSettings = LSTMSettings()
    train: TrainSettings = TrainSettings(
        samples=512_000, batch_size=1, lr=5e-3, max_grad_norm=1, precision="fp32", workers=0, validations=4
    )


@dataclass(frozen=True, eq=False)
class _WindowDataset(Dataset[ForecastBatch]):
    paths_m: FloatArray
    """(N, 13, 3), in the heading frames."""
    step_s: FloatArray
    settings: LSTMSettings

    def __getitem__(self, draws: list[ExampleSpec]) -> ForecastBatch:
        columns = map(np.concatenate, zip(*(self._augment_windows(rows, rng) for rows, rng in draws), strict=True))
        history_m, step_s, future_m, weight = (torch.tensor(column, dtype=torch.float32) for column in columns)
        return ForecastBatch(history_m, step_s, future_m, weight, weight.sum())

    def _augment_windows(self, rows: Sequence[int], rng: np.random.Generator) -> tuple[FloatArray, ...]:
        settings, (size, speed, mirror) = self.settings, rng.uniform(-1, 1, (3, len(rows)))
        paths_m = self.paths_m[rows] * (settings.scale**size)[:, None, None]
        paths_m[..., 1] *= np.copysign(1, mirror)[:, None]
        step_s = self.step_s[rows] * settings.tempo**speed
        time_offsets_s = rng.normal(0, settings.jitter_s, (len(rows), HISTORY_LENGTH)) * (
            rng.random((len(rows), 1)) < _JITTER_PROBABILITY
        )
        step_m = (paths_m[:, HISTORY_LENGTH - 1] - paths_m[:, 0]) / (HISTORY_LENGTH - 1)
        paths_m[:, :HISTORY_LENGTH] += step_m[:, None] * (time_offsets_s / step_s[:, None])[..., None]
        paths_m -= paths_m[:, HISTORY_LENGTH - 1, None].copy()
        hard = is_hard_window(paths_m[:, 0], paths_m[:, HISTORY_LENGTH - 1], paths_m[:, -1])
        return (
            paths_m[:, :HISTORY_LENGTH],
            step_s,
            paths_m[:, HISTORY_LENGTH:],
            np.where(hard, 1.0, settings.easy_weight),
        )


def fingerprint_windows(windows: Windows) -> dict[str, Any]:
    """Return the `data` of a checkpoint that was trained on `windows`."""
    return {"windows": len(windows), "paths_sha256": hash_chunks([windows.path_m.tobytes()])}


def train_lstm(
    windows: Windows,
    out: PathLike,
    *,
    val: Windows | None = None,
    recipe: LSTMRecipe | None = None,
    resume: bool = False,
    force: bool = False,
) -> TrainingResult:
    """Train an LSTM forecaster.

    Args:
        windows: The training windows.
        out: The run directory.
        val: Validation windows; the best checkpoint has the lowest ADE on them.
        recipe: The settings; by default `LSTMRecipe()`.
        resume: Resume the run in `out`.
        force: Replace the run in `out`.
    """
    if not len(windows):
        raise LAA3DError("There is no window to train on. Name a split with tracks of 13 frames or more.")
    settings, run_directory = recipe or LSTMRecipe(), RunDirectory(out)
    resume_checkpoint = run_directory.load_resume_checkpoint(resume=resume, force=force)
    torch.manual_seed(settings.train.seed)
    network = Network(settings.lstm.width)
    paths_m = to_heading_frames(windows, np.concatenate([windows.history_m, windows.future_m], axis=1))

    def validate(_: Any) -> dict[str, float]:
        # The trainer keeps the highest score.
        return (
            {"minus_ADE_m": -float(np.linalg.norm(LSTMForecaster(network)(val) - val.future_m, axis=-1).mean())}
            if val
            else {}
        )

    task = Job(
        model=network,
        examples=_WindowDataset(paths_m, np.nan_to_num(windows.step_s, nan=DEFAULT_STEP_S), settings.lstm),
        sample_count=len(windows),
        samples_per_example=_WINDOWS_PER_EXAMPLE,
        epochs=settings.train.epochs,
        validate=validate,
        settings=settings.train,
        recipe=flatten_settings(msgspec.to_builtins(settings)),
        data=fingerprint_windows(windows),
    )
    return Trainer(task, run_directory, init_distributed(), resume_checkpoint).run()
