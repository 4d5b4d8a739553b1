"""The interface between the trainer and a model with its data."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from accelerate import Accelerator
from torch import nn
from torch.utils.data import Dataset

from laa3d_baselines.config.sections import TrainSettings


@dataclass(frozen=True, eq=False)
class Job:
    """A model with its training examples and its validation function."""

    model: nn.Module
    """Maps a batch to its losses by name, each summed over the batch."""
    examples: Dataset[Any]
    """Maps a list of `ExampleSpec` to a batch: a named tuple of tensors whose `count`, such as the number of boxes,
    normalizes the losses.
    """
    sample_count: int
    """Number of samples (frames or trajectory windows) per epoch."""
    samples_per_example: int
    epochs: int
    validate: Callable[[Accelerator], dict[str, float]] | None
    """Runs in every process and returns the metrics in the main one. The first metric selects the best checkpoint."""
    settings: TrainSettings
    recipe: dict[str, Any]
    data: dict[str, Any]
    """Dataset metadata. Like `recipe`, it is stored in checkpoints and must match on resume."""
