"""A registry of the exports and subsets that use the images in a dataset or export, for commands that delete them."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from laa3d_devkit.errors import LAA3DError
from laa3d_devkit.tables.storage.loading import load_store
from laa3d_devkit.tables.storage.manifest import is_dataset
from laa3d_devkit.utils.files import read_text, resolve_path

EXPORT_MANIFEST_NAME = ".laa3d_export"  # lists what an export wrote, which is all that the next one removes
_REGISTRY = ".laa3d_linked_exports"


def iter_exported_paths(directory: Path) -> Iterator[str]:
    """Yield the relative paths that the last export wrote into `directory`."""
    if (directory / EXPORT_MANIFEST_NAME).is_file():
        yield from read_text(directory / EXPORT_MANIFEST_NAME).splitlines()


def register_export(destination: Path, image_directories: Iterable[str | Path]) -> None:
    """Record `destination` in each dataset and export that contains one of `image_directories`."""
    directories = {resolve_path(directory) for directory in image_directories}
    for source_directory in directories.union(*(directory.parents for directory in directories)):
        if (
            is_dataset(source_directory) or os.path.isfile(source_directory / EXPORT_MANIFEST_NAME)
        ) and destination not in _read_registry(source_directory):
            # A read-only dataset can be exported, and no command can delete its images.
            with suppress(OSError), (source_directory / _REGISTRY).open("ab") as file:
                file.write(os.fsencode(os.path.relpath(destination, source_directory)) + b"\n")


def find_link_targets(source_directory: Path) -> dict[Path, set[str]]:
    """Return for each export or saved subset that uses files in `source_directory` their paths, relative to it.

    Siblings of `source_directory` and of the registered exports are searched too, to find unregistered exports.
    """
    registered, prefix = _read_registry(source_directory), os.path.join(source_directory, "")
    parents = {source_directory, source_directory.parent, *(path.parent for path in registered)}
    lists = (path for parent in parents for path in parent.glob(f"*/{EXPORT_MANIFEST_NAME}"))
    targets = {}
    for export in sorted({*registered, *(resolve_path(path.parent) for path in lists)} - {source_directory}):
        if os.access(export / EXPORT_MANIFEST_NAME, os.R_OK):
            links = filter(os.path.islink, (os.path.join(export, name) for name in iter_exported_paths(export)))
            targets[export] = {p.removeprefix(prefix) for p in map(os.path.realpath, links) if p.startswith(prefix)}
        elif is_dataset(export):
            with suppress(LAA3DError):  # an unreadable dataset must not block the command
                store = load_store(export, edits=False)
                images = store.get_arrow_column("frame", "image").drop_null().to_pylist()
                paths = (os.path.normpath(os.path.join(store.image_root, image)) for image in images)
                targets[export] = {path.removeprefix(prefix) for path in paths if path.startswith(prefix)}
    return {export: paths for export, paths in targets.items() if paths}


def list_table_exports(source_directory: Path) -> list[Path]:
    """Return the existing single-file exports whose `image` column was written to refer into `source_directory`."""
    return [path for path in _read_registry(source_directory) if os.path.isfile(path)]


def _read_registry(source_directory: Path) -> list[Path]:
    if not os.access(source_directory / _REGISTRY, os.R_OK):
        return []
    return [
        resolve_path(source_directory / os.fsdecode(line))
        for line in (source_directory / _REGISTRY).read_bytes().splitlines()
    ]
