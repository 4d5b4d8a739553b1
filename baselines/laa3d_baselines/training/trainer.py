"""The training loop."""

from __future__ import annotations

import math
import sys
import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from laa3d_baselines.checkpoint import Checkpoint
from laa3d_baselines.errors import DivergedError
from laa3d_baselines.training.distributed import count_cores_per_process, synchronize_errors
from laa3d_baselines.training.job import Job
from laa3d_baselines.training.optimization import TrainStep, compute_lr_factor
from laa3d_baselines.training.run_directory import RunDirectory
from laa3d_baselines.training.sampler import StepSampler
from laa3d_devkit import LAA3DError


@dataclass(frozen=True)
class TrainingResult:
    """The state of a run when training returns."""

    folder: Path
    step: int
    steps: int
    best_score: float | None
    """Best validation score; None without a validation split."""

    def __str__(self) -> str:
        score = "" if self.best_score is None else f" The best validation score is {self.best_score:.2f}."
        return f"{self.folder}: step {self.step:,} of {self.steps:,}.{score}"


class Trainer:
    """Trains a job into a run directory, from scratch or from `resume_checkpoint`."""

    def __init__(
        self, job: Job, run_directory: RunDirectory, accelerator: Accelerator, resume_checkpoint: Checkpoint | None
    ) -> None:
        self._job, self._run_directory, self._accelerator = job, run_directory, accelerator
        self._sampler = StepSampler(job, accelerator.process_index, accelerator.num_processes)
        self._is_resumed = resume_checkpoint is not None
        self._step, self._best_score = 0, None
        if resume_checkpoint is not None:
            run_directory.check_resumable(resume_checkpoint, job.recipe, job.data)
            job.model.load_state_dict(resume_checkpoint.weights)
            self._step, self._best_score = resume_checkpoint.step, resume_checkpoint.best_score
        self._optimization = TrainStep(job.model, job.settings, accelerator)
        if resume_checkpoint is not None and resume_checkpoint.optimizer is not None:
            self._optimization.load_state_dict(resume_checkpoint.optimizer)
        self._saved_step, self._saved_at_s = self._step, time.monotonic()
        self._summary_writer: SummaryWriter | None = None

    def run(self, max_steps: int | None = None) -> TrainingResult:
        """Train to the end of the schedule, or stop early after step `max_steps`."""
        steps = range(self._step, min(self._sampler.total_steps, max_steps or self._sampler.total_steps))
        with ExitStack() as stack:
            with synchronize_errors(self._accelerator):
                if self._accelerator.is_main_process:
                    self._open_run_directory(stack)
            try:
                self._run_steps(steps)
            except LAA3DError as error:
                raise self._add_recovery_hint(error) from error
        return TrainingResult(self._run_directory.path, self._step, self._sampler.total_steps, self._best_score)

    def _open_run_directory(self, stack: ExitStack) -> None:
        stack.enter_context(self._run_directory.acquire_lock())
        if not self._is_resumed:
            self._run_directory.clear()
            self._save_last()
        self._run_directory.write_recipe(self._job.recipe)
        # purge_step hides what an interrupted run logged after its last checkpoint.
        self._summary_writer = stack.enter_context(
            SummaryWriter(str(self._run_directory.tensorboard_directory), purge_step=self._step + 1)
        )

    def _run_steps(self, steps: range) -> None:
        settings, accelerator, total_steps = self._job.settings, self._accelerator, self._sampler.total_steps
        validation_steps = {
            math.ceil(total_steps * (index + 1) / settings.validations) for index in range(settings.validations)
        } | {steps.stop}
        worker_count = min(settings.workers, count_cores_per_process())
        loader = self._sampler.build_loader(steps, worker_count, pin_memory=accelerator.device.type == "cuda")
        with _create_progress_bar(steps.start, total_steps, is_visible=accelerator.is_main_process) as progress_bar:
            for batches in loader:
                loss = self._train_step(batches)
                progress_bar.set_postfix_str(f"loss {loss:.2f}", refresh=False)
                progress_bar.update()
                if self._step in validation_steps:
                    progress_bar.delay = 0  # tqdm.write redraws the bar, and a delayed bar omits its newline
                    self._validate()

    def _train_step(self, batches: list[Any]) -> float:
        """Run one optimization step on the micro-`batches`, and return the total loss."""
        settings, accelerator = self._job.settings, self._accelerator
        try:
            with synchronize_errors(accelerator):
                _raise_loading_error(batches)
        except LAA3DError:
            self._save_last()  # no step is lost when the run resumes with a repaired image
            accelerator.wait_for_everyone()  # torchrun terminates all processes when one exits
            raise
        # Seeding each step makes dropout resume exactly, with no generator to save.
        torch.manual_seed(hash((settings.seed, self._step, accelerator.process_index)))
        is_checkpoint_due = (
            accelerator.is_main_process and time.monotonic() - self._saved_at_s >= settings.checkpoint_every_s
        )
        previous_buffers = (
            {name: buffer.clone() for name, buffer in self._job.model.named_buffers()} if is_checkpoint_due else {}
        )
        losses = self._optimization.compute_gradients(batches)
        with synchronize_errors(accelerator):
            if is_checkpoint_due:  # only now are these weights known to give a finite loss
                self._save_last(previous_buffers)
        lr = settings.lr * compute_lr_factor(self._step, self._sampler.total_steps, settings.warmup_share)
        self._optimization.update_weights(lr)
        self._step += 1
        self._log_scalars("train", {"loss": sum(losses.values()), **losses, "lr": lr})
        return sum(losses.values())

    def _validate(self) -> None:
        scores = self._job.validate(self._accelerator) if self._job.validate else {}
        with synchronize_errors(self._accelerator):
            if scores and self._accelerator.is_main_process:
                self._log_scalars("val", scores)
                summary = ", ".join(f"{name} {value:.4g}" for name, value in scores.items())
                tqdm.write(f"Validation at step {self._step:,}: {summary}", sys.stderr)
                score = next(iter(scores.values()))
                if self._best_score is None or score > self._best_score:
                    self._best_score = score
                    self._save_checkpoint(self._run_directory.best_path, self._job.model.state_dict(), None)
            self._save_last()

    def _log_scalars(self, group: str, scalars: dict[str, float]) -> None:
        if self._summary_writer is not None:
            for name, value in scalars.items():
                self._summary_writer.add_scalar(f"{group}/{name}", value, self._step)

    def _save_checkpoint(self, path: Path, weights: dict[str, Tensor], optimizer: dict[str, Any] | None) -> None:
        Checkpoint(self._job.recipe, self._job.data, weights, self._step, self._best_score, optimizer).save(path)

    def _save_last(self, buffers: dict[str, Tensor] | None = None) -> None:
        """Save `last.pt`. `buffers` replace those changed by an unfinished step, such as batch-norm statistics."""
        if self._accelerator.is_main_process:
            weights = {name: (buffers or {}).get(name, tensor) for name, tensor in self._job.model.state_dict().items()}
            self._save_checkpoint(self._run_directory.last_path, weights, self._optimization.state_dict())
            self._saved_step, self._saved_at_s = self._step, time.monotonic()

    def _add_recovery_hint(self, error: LAA3DError) -> LAA3DError:
        if isinstance(error, DivergedError):
            return LAA3DError(
                f"After step {self._step:,}: {error} {self._run_directory.last_path} is from before that. "
                "Start from it with --init and a lower train.lr, or resume with train.precision=fp32."
            )
        if not self._accelerator.is_main_process:
            return LAA3DError(str(error))
        return LAA3DError(
            f"{error} Then continue with --resume: {self._run_directory.last_path} is at step {self._saved_step:,}."
        )


def _create_progress_bar(step: int, total_steps: int, *, is_visible: bool) -> Any:
    interval_s = 1 if sys.stderr.isatty() else 30  # a log file keeps every update
    refresh_options = {"delay": 1, "mininterval": interval_s, "maxinterval": 2 * interval_s}
    return tqdm(
        desc="Training", total=total_steps, initial=step, unit="step", disable=not is_visible, **refresh_options
    )


def _raise_loading_error(batches: list[Any]) -> None:
    for batch in batches:
        if isinstance(batch, LAA3DError):
            raise batch
