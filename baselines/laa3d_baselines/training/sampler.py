"""Deterministic sampling of the examples of each training step.

The samples and their augmentation depend only on the seed and the step. A run therefore resumes exactly, and uses the
same examples with any number of workers and processes.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import cv2
import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from laa3d_baselines.data.detection_dataset import ExampleSpec
from laa3d_baselines.training.job import Job
from laa3d_devkit import LAA3DError
from laa3d_devkit.utils.typing import IntArray

_SHUFFLE_STREAM, _AUGMENT_STREAM = 0, 1


@dataclass(frozen=True)
class StepSampler:
    """Samples one process's shard of every step. Epochs are concatenated, so every batch is full."""

    job: Job
    process_index: int = 0
    process_count: int = 1

    def __post_init__(self) -> None:
        if self.job.settings.batch_size < self.process_count:
            raise LAA3DError(
                f"A batch of {self.job.settings.batch_size} cannot be shared among {self.process_count} processes. "
                "Start fewer, or raise train.batch_size."
            )

    @property
    def samples_per_step(self) -> int:
        return self.job.settings.batch_size * self.job.samples_per_example

    @property
    def total_steps(self) -> int:
        """Number of steps in the run."""
        total_samples = self.job.settings.samples or self.job.epochs * self.job.sample_count
        return math.ceil(total_samples / self.samples_per_step)

    def get_micro_batches(self, step: int) -> list[range]:
        """Return this process's example indices in `step`, split into micro-batches."""
        batch_size, micro_batch_size = self.job.settings.batch_size, self.job.settings.device_batch
        example_indices = range(step * batch_size + self.process_index, (step + 1) * batch_size, self.process_count)
        return [
            example_indices[start : start + micro_batch_size]
            for start in range(0, len(example_indices), micro_batch_size)
        ]

    def get_example_spec(self, example_index: int) -> ExampleSpec:
        """Return the sample indices and the random generator of the example at `example_index`."""
        seed = self.job.settings.seed
        sample_count = self.job.sample_count
        samples_per_example = self.job.samples_per_example
        epoch_offsets = (
            divmod(global_index, sample_count)
            for global_index in range(example_index * samples_per_example, (example_index + 1) * samples_per_example)
        )
        sample_indices = [
            int(_get_epoch_permutation(seed, epoch, sample_count)[index]) for epoch, index in epoch_offsets
        ]
        return sample_indices, np.random.default_rng([seed, _AUGMENT_STREAM, example_index])

    def build_loader(self, steps: range, worker_count: int, *, pin_memory: bool = False) -> Iterator[list[Any]]:
        """Iterate over the micro-batches of each of `steps`. A batch that failed to load is its `LAA3DError`."""
        loader = DataLoader(
            _ErrorReturningDataset(self.job.examples),
            batch_size=None,
            sampler=(
                [self.get_example_spec(example_index) for example_index in batch]
                for step in steps
                for batch in self.get_micro_batches(step)
            ),
            num_workers=worker_count,
            pin_memory=pin_memory,
            worker_init_fn=_use_one_thread,
            generator=torch.Generator(),  # keeps the loader from advancing the global random state
        )
        batches = iter(loader)
        return ([next(batches) for _ in self.get_micro_batches(step)] for step in steps)


@lru_cache(maxsize=2)
def _get_epoch_permutation(seed: int, epoch: int, sample_count: int) -> IntArray:
    return np.random.default_rng([seed, _SHUFFLE_STREAM, epoch]).permutation(sample_count)


@dataclass(frozen=True, eq=False)
class _ErrorReturningDataset(Dataset[Any]):
    """Returns an `LAA3DError` instead of raising it: `DataLoader` would add the worker's traceback to the message."""

    examples: Dataset[Any]

    def __getitem__(self, example_specs: list[ExampleSpec]) -> Any:
        try:
            return self.examples[example_specs]
        except LAA3DError as error:
            return error


def _use_one_thread(_: int) -> None:
    cv2.setNumThreads(0)
