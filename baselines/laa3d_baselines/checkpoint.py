"""Save and load checkpoints. They contain only tensors and built-in types, so loading executes no code."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from laa3d_devkit import LAA3DError, NotFoundError
from laa3d_devkit.errors import log_warning
from laa3d_devkit.utils.atomic import sync_file, write_file_atomically
from laa3d_devkit.utils.files import resolve_path, translate_read_errors
from laa3d_devkit.utils.text import format_count, format_list
from laa3d_devkit.utils.typing import PathLike

FORMAT_VERSION = 1
BEST_CHECKPOINT_NAME, LAST_CHECKPOINT_NAME = "best.pt", "last.pt"

_BACKBONE_SETTING_KEYS = ("model.kind", "model.backbone", "model.finder")


@dataclass(frozen=True, eq=False, repr=False)
class Checkpoint:
    """A model's state dict and the configuration needed to rebuild the model."""

    recipe: dict[str, Any]
    """All settings, by dotted key."""
    data: dict[str, Any]
    """Metadata of the training dataset: classes, ranges, aircraft types and fingerprint."""
    weights: dict[str, Tensor]
    step: int
    best_score: float | None
    """The highest validation score so far."""
    optimizer: dict[str, Any] | None = None
    """Optimizer state for resuming; present only in `last.pt`."""

    def save(self, path: Path) -> None:
        """Write the checkpoint to `path` atomically."""
        with write_file_atomically(path) as temporary_path:
            try:
                torch.save({"format_version": FORMAT_VERSION, **vars(self)}, temporary_path)
            except RuntimeError as error:  # how PyTorch reports a full disk
                raise LAA3DError(f"{path} cannot be written. Check the free space and the permissions.") from error
            sync_file(temporary_path)

    @classmethod
    def load(cls, source: PathLike) -> Checkpoint:
        """Load `source`: a checkpoint file, or a run directory (its `best.pt` if present, otherwise its `last.pt`)."""
        path = _resolve_checkpoint_path(resolve_path(source))
        corrupt_error = LAA3DError(f"{path} is corrupt or is not a laa3d-baselines checkpoint. Copy it again.")
        with translate_read_errors(path), path.open("rb") as file:
            try:
                payload = torch.load(file, map_location="cpu", weights_only=True)
            except Exception as error:  # the unpickler can raise any exception type
                raise corrupt_error from error
        if not isinstance(payload, dict) or "format_version" not in payload:
            raise corrupt_error
        check_format_version(path, payload.pop("format_version"), FORMAT_VERSION)
        if set(payload) != {field.name for field in fields(cls)}:
            raise corrupt_error
        return cls(**payload)

    @staticmethod
    def is_run_directory(directory: Path) -> bool:
        """Return whether `directory` contains a checkpoint."""
        return (directory / LAST_CHECKPOINT_NAME).exists() or (directory / BEST_CHECKPOINT_NAME).exists()

    def initialize_model(self, model: nn.Module, recipe: Mapping[str, Any], incompatible_keys: Collection[str]) -> None:
        """Copy the compatible weights into `model` for fine-tuning, and log the keys that are skipped.

        Args:
            model: Model to initialize.
            recipe: Flat settings of `model`, used to report a backbone mismatch.
            incompatible_keys: State-dict keys to skip even if their shapes match.
        """
        model_state = model.state_dict()
        compatible_weights = {
            name: weight
            for name, weight in self.weights.items()
            if name in model_state and weight.shape == model_state[name].shape and name not in incompatible_keys
        }
        reinitialized_keys = [name for name in model_state if name not in compatible_weights]
        if any("backbone.body" in name for name in reinitialized_keys):
            differing_keys = (name for name in _BACKBONE_SETTING_KEYS if self.recipe.get(name) != recipe.get(name))
            name = next(differing_keys, "model.backbone")
            raise LAA3DError(f"The --init checkpoint has another backbone. Set {name}={self.recipe.get(name)}.")
        if reinitialized_keys:
            log_warning(
                f"{format_count(len(reinitialized_keys), 'tensor')} reinitialized, as the classes or heads differ: "
                f"{format_list(reinitialized_keys, 6)}."
            )
        model.load_state_dict(compatible_weights, strict=False)


def check_format_version(path: Path, version: object, supported_version: int) -> None:
    """Raise `LAA3DError` if the `version` of the file at `path` is not `supported_version`."""
    if version != supported_version:
        raise LAA3DError(
            f"{path} has the format version {version}, and this laa3d-devkit reads {supported_version}. Upgrade it."
        )


def _resolve_checkpoint_path(path: Path) -> Path:
    if not path.is_dir():
        return path
    for name in (BEST_CHECKPOINT_NAME, LAST_CHECKPOINT_NAME):
        if (path / name).exists():
            return path / name
    raise NotFoundError(
        f"{path} contains no {BEST_CHECKPOINT_NAME} or {LAST_CHECKPOINT_NAME}. Pass a checkpoint or a run directory."
    )
