"""Cache of the tables converted from a directory in the original LAA3D layout. The source is never written to."""

from __future__ import annotations

import contextlib
import hashlib
import os
from collections.abc import Iterable
from pathlib import Path

import msgspec

from laa3d_devkit.errors import LAA3DError, log_warning
from laa3d_devkit.formats.common.image_size import ImageSize
from laa3d_devkit.formats.laa3d.discovery import find_info_files
from laa3d_devkit.tables.storage.loading import load_store
from laa3d_devkit.tables.storage.manifest import read_manifest, verify_table_checksums
from laa3d_devkit.tables.storage.store import Store
from laa3d_devkit.utils.atomic import acquire_lock, write_file_atomically
from laa3d_devkit.utils.files import get_file_signature, resolve_path
from laa3d_devkit.version import __version__

_CONVERSION_VERSION = 2
"""Part of the cache key. Increment it when the same pickles convert to different tables."""

_EXPORTED_MARKER = "exported"

FileSignatures = dict[str, tuple[int, int, int] | None]


class _Sources(msgspec.Struct):
    """The source files of one cache generation."""

    generation: str
    pickles: FileSignatures
    images: FileSignatures


def _get_file_signatures(paths: Iterable[str | Path]) -> FileSignatures:
    """Return size, mtime and ctime by path. ctime detects a replacement that preserves mtime."""
    signatures: FileSignatures = {}
    for path in map(str, paths):
        try:
            signatures[path] = get_file_signature(path)
        except LAA3DError:
            signatures[path] = None
    return signatures


def list_source_pickles(store: Store) -> list[Path]:
    """Return the pickles that `store` was converted from; empty if it is not a cache."""
    try:
        return [*map(Path, _read_sources(store.root).pickles)]
    except (OSError, msgspec.DecodeError):
        return []


def mark_exported(store: Store) -> None:
    """If `store` is a cache, record that its ids were exported, so that a rebuild keeps them."""
    if list_source_pickles(store):
        with contextlib.suppress(OSError):  # a read-only cache is never rebuilt
            (store.root / _EXPORTED_MARKER).touch()


def _open_id_source(directory: Path) -> Store | None:
    """Return the outdated cache in `directory` if its ids were exported, so that its frames keep them."""
    if not (directory / _EXPORTED_MARKER).exists():
        return None
    try:
        verify_table_checksums(directory, read_manifest(directory))
    except LAA3DError:  # a corrupt cache has no ids to keep
        return None
    return load_store(directory)


def _read_sources(directory: Path) -> _Sources:
    return msgspec.json.decode((directory / "sources.json").read_bytes(), type=_Sources)


def _open_if_current(directory: Path, root: Path) -> Store | None:
    try:
        sources = _read_sources(directory)
        if sources.pickles != _get_file_signatures(
            find_info_files(root).values()
        ) or sources.images != _get_file_signatures(sources.images):
            return None
        store = load_store(directory)
    except (OSError, msgspec.DecodeError, LAA3DError):  # missing or corrupt: rebuild it
        return None
    return store if store.manifest.generation == sources.generation else None


def open_cached(root: Path, image_root: Path | None, image_size: ImageSize | None, nose_axis: str | None) -> Store:
    """Open the cached tables of the pickles in `root`, converting them first if the cache is stale."""
    import platformdirs

    key = repr((__version__, _CONVERSION_VERSION, str(root), image_root and str(image_root), image_size, nose_axis))
    cache_directory = resolve_path(os.environ.get("LAA3D_CACHE") or platformdirs.user_cache_dir("laa3d-devkit"))
    directory = cache_directory / f"{root.name[:40]}-{hashlib.sha256(key.encode(errors='replace')).hexdigest()[:16]}"
    if (store := _open_if_current(directory, root)) is not None:
        return store
    try:
        lock = acquire_lock(directory / ".converting", f"converting {root}")
    except OSError as error:
        raise LAA3DError(
            f"The cache {directory} cannot be written: {error.strerror}. Set LAA3D_CACHE to a writable directory."
        ) from error
    with lock:
        return _open_if_current(directory, root) or _build_cache(directory, root, image_root, image_size, nose_axis)


def _build_cache(
    directory: Path, root: Path, image_root: Path | None, image_size: ImageSize | None, nose_axis: str | None
) -> Store:
    from laa3d_devkit.formats.common.import_warnings import log_import_warnings
    from laa3d_devkit.formats.laa3d.reader import read_layout
    from laa3d_devkit.tables.writer import write_dataset

    # Take the signatures before reading, so that a concurrent change is detected.
    pickles = _get_file_signatures(find_info_files(root).values())
    labels, probed_paths = read_layout(root, image_size, nose_axis, image_root)
    write_dataset(directory, labels, force=True, id_source=_open_id_source(directory))
    store = load_store(directory)
    sources = _Sources(
        store.manifest.generation, pickles, _get_file_signatures((image_root or root) / path for path in probed_paths)
    )
    with write_file_atomically(directory / "sources.json") as path:
        path.write_bytes(msgspec.json.encode(sources))
    log_warning(f"Converted {root} once, into the cache {directory}.")
    log_import_warnings(labels)
    return store
