"""Training of each adaptation method. All except `target-only` start from the source model."""

from __future__ import annotations

import json
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from laa3d_baselines.adaptation.datasets import SPLIT, write_pseudo_labels, write_replaced_backgrounds
from laa3d_baselines.checkpoint import Checkpoint
from laa3d_baselines.config.recipe import Recipe
from laa3d_baselines.data.frames import InputFrame
from laa3d_baselines.experiment_run import ExperimentRun, has_different_text, write_text
from laa3d_baselines.inference.detector import Detector
from laa3d_baselines.training import splits
from laa3d_baselines.training.distributed import init_distributed, synchronize_errors
from laa3d_baselines.training.fingerprint import SAMPLED_IMAGE_COUNT, hash_chunks, hash_image_file
from laa3d_baselines.training.run_directory import RunDirectory
from laa3d_devkit import LAA3D, is_dataset
from laa3d_devkit.errors import LAA3DError
from laa3d_devkit.eval import load_protocol
from laa3d_devkit.utils.files import translate_write_errors
from laa3d_devkit.utils.text import format_list

METHODS = ("target-only", "direct", "background", "pseudo-label", "fine-tune")
"""In the order of the paper's table."""
SUPERVISED = ("target-only", "fine-tune")
"""The methods that use the target's labels."""

_DATA, _ORIGIN, _PROTOCOL = "data", "origin.json", "protocol.toml"


@dataclass(frozen=True, eq=False)
class Adaptation:
    """A source dataset, a target dataset, and a directory with one run per method."""

    source: LAA3D
    target: LAA3D
    directory: Path
    recipe: Recipe
    tuning_recipe: Recipe
    """The recipe of the runs initialized from the source model."""
    min_score: float
    force: bool

    def check_target(self, methods: Sequence[str]) -> None:
        """Raise if the target is missing the data that `methods` require."""
        if set(methods) & set(SUPERVISED):
            try:
                splits.select_training_frames(self.target, self.recipe.data)
            except LAA3DError as error:
                others = format_list(name for name in METHODS if name not in SUPERVISED)
                raise LAA3DError(f"The target: {error} Without labels, choose each --method from: {others}.") from error
        if set(methods) - {"direct", *SUPERVISED} and not self._target_frames:
            raise LAA3DError("The target has no frames to adapt to. Set data.train_split to another split.")

    def train_method(self, method: str) -> ExperimentRun:
        """Train `method` to completion and return its run."""
        if method == "direct":
            return self._source_run
        directory = self.directory / method
        if method == "target-only":
            (run := ExperimentRun(directory, self.recipe)).train(self.target, force=self.force)
            return run
        start, accelerator = self._source_run.folder, init_distributed()
        with synchronize_errors(accelerator):
            if accelerator.is_main_process:
                self._prepare_directory(directory, self._compute_provenance(method))
                if method != "fine-tune" and not is_dataset(directory / _DATA):
                    self._write_data(method, directory)
        if method == "fine-tune":
            run, ds = ExperimentRun(directory, self.tuning_recipe), self.target
        else:
            # The source's protocol keeps the ranges that the weights were trained for.
            protocol = (
                "laa3d" if load_protocol(directory / _PROTOCOL) == load_protocol() else str(directory / _PROTOCOL)
            )
            run = ExperimentRun(
                directory, self.tuning_recipe.replace({"data.train_split": SPLIT, "data.protocol": protocol})
            )
            ds = LAA3D(directory / _DATA)
        run.train(ds, init=start)
        return run

    @cached_property
    def _source_run(self) -> ExperimentRun:
        (run := ExperimentRun(self.directory / "direct", self.recipe)).train(self.source, force=self.force)
        return run

    @cached_property
    def _target_frames(self) -> list[InputFrame]:
        """The unsupervised methods' only target input: the images and cameras of its training split."""
        frames = self.target.select(split=self.recipe.data.train_split) if self.target.splits else self.target
        return list(map(InputFrame.from_sample, frames.iter_frames()))

    def _compute_provenance(self, method: str) -> dict[str, object]:
        """Return the inputs of the run of `method` that its checkpoint does not record."""
        weights = Checkpoint.load(self._source_run.folder).weights.values()
        origin: dict[str, object] = {"source model": hash_chunks(tensor.numpy().tobytes() for tensor in weights)}
        if method != "fine-tune":
            frames = self._target_frames
            parts = [f"{frame.token} {frame.camera}" for frame in frames]
            parts += [
                hash_image_file(str(frames[index].source))
                for index in splits.get_spaced_indices(len(frames), SAMPLED_IMAGE_COUNT)
            ]
            origin |= {"target": hash_chunks(map(str.encode, parts)), "--min-score": self.min_score}
        return origin

    def _prepare_directory(self, directory: Path, origin: dict[str, object]) -> None:
        """Check that the contents of `directory` derive from `origin`, as a stale run would give wrong scores."""
        run, record, text = RunDirectory(directory), directory / _ORIGIN, json.dumps(origin, indent=2)
        if self.force:
            run.clear()
            if record.exists() and (directory / _DATA).exists():
                with translate_write_errors(directory):
                    shutil.rmtree(directory / _DATA)
        if (run.last_path.exists() or is_dataset(directory / _DATA)) and (
            not record.exists() or has_different_text(record, text)
        ):
            raise LAA3DError(
                f"{directory} was made with another {' or '.join(origin)}. Delete it, choose another --out, or "
                "retrain all runs with --force (force=True)."
            )
        write_text(record, text)

    def _write_data(self, method: str, directory: Path) -> None:
        write_text(directory / _PROTOCOL, splits.resolve_protocol(self.source, self.recipe.data.protocol).to_toml())
        detector = Detector.load(self._source_run.folder, precision=self.recipe.train.precision)
        if method == "pseudo-label":
            write_pseudo_labels(directory / _DATA, detector, self._target_frames, self.min_score)
        else:
            frames = splits.select_training_frames(self.source, self.recipe.data)
            write_replaced_backgrounds(directory / _DATA, frames, detector, self._target_frames, self.min_score)
