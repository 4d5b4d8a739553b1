"""The output directory of a training run: recipe, checkpoints and TensorBoard log."""

from __future__ import annotations

import shutil
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import msgspec

from laa3d_baselines.checkpoint import BEST_CHECKPOINT_NAME, LAST_CHECKPOINT_NAME, Checkpoint
from laa3d_baselines.config.recipe import nest_settings
from laa3d_baselines.config.sections import HARDWARE_SETTING_KEYS
from laa3d_baselines.training.fingerprint import describe_differences
from laa3d_devkit import LAA3DError
from laa3d_devkit.utils.atomic import acquire_lock_or_raise, write_file_atomically
from laa3d_devkit.utils.files import resolve_path, translate_write_errors
from laa3d_devkit.utils.text import format_list
from laa3d_devkit.utils.typing import PathLike


class RunDirectory:
    """The files of a run. Only the main process writes them."""

    def __init__(self, directory: PathLike) -> None:
        self.path = resolve_path(directory)
        self.best_path, self.last_path = self.path / BEST_CHECKPOINT_NAME, self.path / LAST_CHECKPOINT_NAME
        self.recipe_path, self.tensorboard_directory = self.path / "recipe.toml", self.path / "tensorboard"

    def load_resume_checkpoint(self, *, resume: bool, force: bool) -> Checkpoint | None:
        """Return the checkpoint to resume from, if any. An existing run requires `resume` or `force`."""
        if resume and force:
            raise LAA3DError("Choose one: --resume continues a run, and --force replaces it.")
        if resume and self.last_path.exists():
            return Checkpoint.load(self.last_path)
        if not force and (existing_names := [path.name for path in self._list_run_paths() if path.exists()]):
            hint = "Continue with --resume (resume=True)" if self.last_path.exists() else "Choose another directory"
            raise LAA3DError(
                f"{self.path} already contains a run ({format_list(existing_names)}). {hint}, "
                f"or replace it with --force "
                "(force=True)."
            )
        return None

    def check_resumable(self, checkpoint: Checkpoint, recipe: dict[str, Any], data: dict[str, Any]) -> None:
        """Raise `LAA3DError` if `recipe` or `data` differs from `checkpoint`, except in hardware-dependent settings."""
        mutable_keys = [f"train.{name}" for name in HARDWARE_SETTING_KEYS] + [
            "model.backbone_weights",
            "model.finder_weights",
            "model_module",
        ]
        if "also_sha256" in checkpoint.data:
            data = {"also_sha256": []} | data
        current = {name: value for name, value in (recipe | data).items() if name not in mutable_keys}
        if changed := describe_differences(checkpoint.recipe | checkpoint.data, current):
            raise LAA3DError(
                f"{self.path} began with {format_list(changed)}. Resume it on the same data with the settings in "
                f"{self.recipe_path}, or choose another directory for a new run."
            )

    def acquire_lock(self) -> AbstractContextManager[object]:
        """Return a context manager that locks the directory against concurrent runs."""
        return acquire_lock_or_raise(
            self.path / ".lock", f"Another run is writing to {self.path}. Wait, or choose another directory."
        )

    def clear(self) -> None:
        """Delete the run's files and keep all others."""
        with translate_write_errors(self.path):
            for path in filter(Path.exists, self._list_run_paths()):
                shutil.rmtree(path) if path.is_dir() else path.unlink()

    def write_recipe(self, recipe: dict[str, Any]) -> None:
        """Write the flat settings `recipe` as a TOML file that `train` accepts."""
        recipe = {name: value for name, value in recipe.items() if value is not None}  # TOML has no null
        with write_file_atomically(self.recipe_path) as temporary_path:
            temporary_path.write_bytes(msgspec.toml.encode(nest_settings(recipe)))

    def _list_run_paths(self) -> list[Path]:
        return [self.last_path, self.best_path, self.recipe_path, self.tensorboard_directory]
