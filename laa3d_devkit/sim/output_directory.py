"""The directory that holds a simulation's images and meshes.

Its name is a digest of every input. A resumed run therefore finds only its own images, and a dataset that is being
replaced keeps its images until the new labels are written.
"""

from __future__ import annotations

import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np

from laa3d_devkit.errors import log_warning
from laa3d_devkit.sim.settings import Settings, is_image_background
from laa3d_devkit.tables.linked_exports import find_link_targets, list_table_exports
from laa3d_devkit.utils.atomic import acquire_lock_or_raise, write_file_atomically
from laa3d_devkit.utils.files import translate_read_errors
from laa3d_devkit.utils.typing import FloatArray

_PACKAGE_DIRECTORY = Path(__file__).parent
_SETTINGS_FILE_NAME = "settings.json"


@dataclass(frozen=True)
class SimulationDirectory:
    """The directory `root / name`. Returned paths are relative to `root`, as the dataset stores them."""

    root: Path
    name: str
    settings_json: bytes

    @classmethod
    def from_settings(cls, root: Path, settings: Settings, seed: int, images: bool) -> SimulationDirectory:
        settings_json = msgspec.json.format(msgspec.json.encode({"seed": seed, "images": images, "settings": settings}))
        package_files = (path for path in _PACKAGE_DIRECTORY.rglob("*") if path.suffix in (".py", ".toml"))
        # results.py is excluded, because it affects no output.
        source_files = sorted(path for path in package_files if path != _PACKAGE_DIRECTORY / "results.py")
        input_paths = [*(mesh_type.path for mesh_type in settings.mesh_types), *settings.recordings]
        digest = hashlib.sha256(settings_json)
        for path in (*source_files, *map(Path, [*input_paths, *filter(is_image_background, settings.backgrounds)])):
            with translate_read_errors(path):
                digest.update(path.read_bytes())
        return cls(root, f"sim-{digest.hexdigest()[:10]}", settings_json + b"\n")

    def get_image_path(self, sequence_name: str, frame_number: int) -> str:
        return f"{self.name}/images/{sequence_name}/{frame_number:06d}.jpg"

    def get_mesh_path(self, type_index: int, name: str) -> str:
        safe_name = "".join(character if character.isalnum() else "-" for character in name)
        return f"{self.name}/meshes/{type_index:02d}-{safe_name}.ply"

    def list_other_runs(self) -> list[Path]:
        """List the directories of runs with other settings in `root`."""
        directories = (
            settings_path.parent for settings_path in self.root.glob(f"sim-{'[0-9a-f]' * 10}/{_SETTINGS_FILE_NAME}")
        )
        return [directory for directory in directories if directory.name != self.name]

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Lock `root` for this run. On success, delete the progress files and all other runs."""
        error_message = f"Another run is simulating into {self.root}. Wait for it, or stop it."
        with acquire_lock_or_raise(self.root / ".simulate.lock", error_message):
            with write_file_atomically(self.root / self.name / _SETTINGS_FILE_NAME) as path:
                path.write_bytes(self.settings_json)
            yield
            shutil.rmtree(self._progress_directory, ignore_errors=True)
            self._delete_unused_runs()

    def _delete_unused_runs(self) -> None:
        """Delete the other runs in `root`, except those whose images an export refers to."""
        if not (directories := self.list_other_runs()):
            return
        link_targets, table_exports = find_link_targets(self.root), list_table_exports(self.root)
        for directory in directories:
            prefix = os.path.join(directory.name, "")
            exports = [export for export, paths in link_targets.items() if any(p.startswith(prefix) for p in paths)]
            if exports := exports + table_exports:
                log_warning(
                    f"Kept {directory}, whose images {exports[0]} uses. Delete it when that is no longer needed."
                )
            else:
                shutil.rmtree(directory, ignore_errors=True)

    @property
    def _progress_directory(self) -> Path:
        return self.root / self.name / "progress"

    def load_progress(self, sequence_name: str, frame_count: int) -> FloatArray | None:
        """Return the visibilities that an interrupted run saved for a sequence, or None if it is incomplete."""
        with suppress(OSError, ValueError, EOFError):
            if all(
                (self.root / self.get_image_path(sequence_name, frame_number)).stat().st_size
                for frame_number in range(frame_count)
            ):
                return np.asarray(np.load(self._progress_directory / f"{sequence_name}.npy"))
        return None

    def save_progress(self, sequence_name: str, visibility: FloatArray) -> None:
        with write_file_atomically(self._progress_directory / f"{sequence_name}.npy") as path:
            np.save(path, visibility)
