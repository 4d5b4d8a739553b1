"""A dataset on disk: a manifest that points at one immutable generation of Arrow files.

A writer adds a generation and then replaces the manifest, so a reader sees the old dataset or the new one.
"""

from __future__ import annotations

import os
import re
import shutil
import zlib
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import msgspec
import pyarrow as pa

from laa3d_devkit.errors import LAA3DError, NotFoundError
from laa3d_devkit.tables.arrow import Table, combine_chunks
from laa3d_devkit.tables.storage.image_groups import ImageGroup, group_images, make_relative_path
from laa3d_devkit.utils.atomic import (
    acquire_lock,
    remove_abandoned_directories,
    sync_directory,
    sync_file,
    write_file_atomically,
)
from laa3d_devkit.utils.files import read_text, resolve_path, translate_read_errors, translate_write_errors
from laa3d_devkit.utils.typing import PathLike

FORMAT_VERSION = 2
MANIFEST_NAME = "laa3d.json"

_GENERATION_NAME = re.compile(r"\d{6,}-[0-9a-f]{8}")


class _Versioned(msgspec.Struct, frozen=True):
    format_version: int


class Manifest(_Versioned, frozen=True):
    """The content of `laa3d.json`."""

    generation: str
    image_root: str = "."
    """Relative to the dataset's root. Format version 1 has an absolute path for a directory outside the root."""
    notes: tuple[str, ...] = ()
    """Inferences and assumptions made by the import."""
    checksums: dict[str, int] = {}
    """The CRC-32 of each table's file."""
    image_groups: tuple[ImageGroup, ...] = ()
    """If not empty, these take precedence over `image_root`."""


def is_dataset(root: PathLike) -> bool:
    """Return whether the directory `root` contains a dataset in the devkit's native format."""
    return os.path.isfile(os.path.join(root, MANIFEST_NAME))


def require_native_dataset(root: PathLike) -> Path:
    """Return the absolute path of `root`. Raise `NotFoundError` unless it is in the native, writable format."""
    if not is_dataset(directory := resolve_path(root)):
        raise NotFoundError(
            f"{directory} holds no dataset that can be changed. Make one with `laa3d ingest` or `laa3d import`."
        )
    return directory


def read_manifest(root: Path) -> Manifest:
    """Read and validate the manifest of the dataset in `root`."""
    path = root / MANIFEST_NAME
    text = read_text(path)
    try:
        version = msgspec.json.decode(text, type=_Versioned).format_version
        if version > FORMAT_VERSION:
            raise LAA3DError(
                f"{root} has the format version {version}, and this devkit reads up to {FORMAT_VERSION}. "
                "Upgrade it: pip install --upgrade laa3d-devkit"
            )
        manifest = msgspec.json.decode(text, type=Manifest)
    except (msgspec.DecodeError, RecursionError) as error:
        raise LAA3DError(f"{path} is corrupt: {error}. Restore it, or import the dataset again.") from error
    if not _GENERATION_NAME.fullmatch(manifest.generation):
        raise LAA3DError(f"{path} is corrupt: {manifest.generation!r} is not the name of a directory in tables/.")
    return manifest


def get_table_path(root: Path, generation: str, table: str) -> Path:
    """Return the path of the file of `table` in `generation` of the dataset in `root`."""
    return root / "tables" / generation / f"{table}.arrow"


def get_journal_path(root: Path, generation: str) -> Path:
    """Return the path of the journal of `generation` of the dataset in `root`. The file may not exist."""
    return root / "tables" / generation / "journal.jsonl"


def _compute_checksum(path: Path) -> int:
    with pa.memory_map(str(path)) as file:
        return zlib.crc32(file.read_buffer())


def verify_table_checksums(root: Path, manifest: Manifest, mapped_buffers: Mapping[str, Any] | None = None) -> None:
    """Raise `LAA3DError` if a table in `root` does not match its checksum in `manifest`. This reads every byte.

    `mapped_buffers` are the tables of an open dataset, whose files may have been pruned or replaced since.
    """
    for table, expected_checksum in manifest.checksums.items():
        with translate_read_errors(path := get_table_path(root, manifest.generation, table)):
            if (
                zlib.crc32(mapped_buffers[table])
                if mapped_buffers and table in mapped_buffers
                else _compute_checksum(path)
            ) != expected_checksum:
                raise LAA3DError(
                    f"{path} is corrupt: it has changed since it was written. Restore the file from a copy, "
                    "or import the dataset again. In a cache, delete the file. Then open the dataset again."
                )


def lock_dataset(root: Path) -> AbstractContextManager[object]:
    """Return a context manager that holds the write lock of `root`. The lock is released if the process dies."""
    with translate_write_errors(root):
        return acquire_lock(root / "tables" / ".lock", f"writing {root}")


def _list_generations(root: Path) -> list[Path]:
    return [directory for directory in (root / "tables").iterdir() if _GENERATION_NAME.fullmatch(directory.name)]


def _remove_partial_generations(root: Path) -> None:
    """Delete the temporary directories of killed writers. The caller holds the lock."""
    for directory in (root / "tables").glob(".partial-*"):
        shutil.rmtree(directory)


def commit_generation(root: Path, tables: Mapping[str, Table], image_root: Path, notes: tuple[str, ...]) -> None:
    """Write `tables` as the new generation in `root`, with `image_root` and `notes` in its manifest.

    The caller must have held the write lock since it read the data that `tables` derive from.
    """
    with translate_write_errors(root):
        _remove_partial_generations(root)
        last_number = max((int(directory.name.split("-")[0]) for directory in _list_generations(root)), default=0)
        # The random suffix stops an old pickle from opening a different dataset created at the same path.
        generation = f"{last_number + 1:06d}-{os.urandom(4).hex()}"
        temporary_directory = root / "tables" / f".partial-{generation}"
        temporary_directory.mkdir()
        checksums = {}
        try:
            for name, table in tables.items():
                path = get_table_path(root, temporary_directory.name, name)
                with path.open("wb") as file, pa.ipc.new_file(file, table.schema) as writer:
                    writer.write_table(table)
                checksums[name] = _compute_checksum(path)
                sync_file(path)
            temporary_directory.rename(temporary_directory.with_name(generation))
        finally:
            shutil.rmtree(temporary_directory, ignore_errors=True)
    frame = tables["frame"]
    groups = group_images(root, image_root, combine_chunks(frame["image"])) if "image" in frame.schema.names else ()
    manifest = Manifest(FORMAT_VERSION, generation, make_relative_path(image_root, root), notes, checksums, groups)
    with write_file_atomically(root / MANIFEST_NAME) as path:
        path.write_bytes(msgspec.json.format(msgspec.json.encode(manifest)) + b"\n")
        sync_file(path)
    with translate_write_errors(
        root
    ):  # without fsync, a power failure could restore the old manifest and hide later edits
        for directory in (root / "tables" / generation, root / "tables", root):
            sync_directory(directory)


def prune_generations(root: Path) -> int:
    """Delete all generations in `root` except the current one, and return how many were deleted."""
    read_manifest(root)  # fail before locking creates directories outside a dataset
    with lock_dataset(root), translate_write_errors(root):
        verify_table_checksums(root, current := read_manifest(root))  # an earlier generation may be the only intact one
        _remove_partial_generations(root)
        remove_abandoned_directories(root)
        old_generations = [directory for directory in _list_generations(root) if directory.name != current.generation]
        for directory in old_generations:
            shutil.rmtree(directory)
    return len(old_generations)
