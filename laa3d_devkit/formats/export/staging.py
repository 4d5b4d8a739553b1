"""Atomic replacement of an export directory, with checks that protect the dataset and its images."""

from __future__ import annotations

import filecmp
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import pyarrow.compute as pc

from laa3d_devkit.errors import LAA3DError
from laa3d_devkit.formats.common.directories import EXPORT_OPERATION, list_names
from laa3d_devkit.media.images import IMAGE_SUFFIXES, is_truncated_image
from laa3d_devkit.tables.linked_exports import EXPORT_MANIFEST_NAME, find_link_targets, iter_exported_paths
from laa3d_devkit.tables.storage.store import Store
from laa3d_devkit.utils.atomic import list_relative_paths, write_directory_atomically
from laa3d_devkit.utils.files import check_output_directory, resolve_path
from laa3d_devkit.utils.text import format_count

_MAX_SYMLINK_DEPTH = 40  # symlinks may form a cycle


@contextmanager
def stage_export(
    destination: Path, store: Store, protected_paths: Sequence[Path] = (), *, force: bool
) -> Iterator[Path]:
    """Yield an empty directory whose content moves to `destination` on success.

    Raises:
        LAA3DError: `destination` is not empty and `force` is False, or the move would replace the tables or images of
            `store` or one of `protected_paths`.
    """
    _check_empty(destination, force=force)
    with write_directory_atomically(
        destination, iter_exported_paths(destination), EXPORT_OPERATION
    ) as staging_directory:
        yield staging_directory
        (staging_directory / EXPORT_MANIFEST_NAME).write_text(
            "\n".join(sorted(list_relative_paths(staging_directory))), encoding="utf-8"
        )
        _check_empty(destination, force=force)  # a concurrent export may have finished first
        names = {*os.listdir(staging_directory), *iter_exported_paths(destination)}
        _check_sources_preserved(
            [destination / name for name in list_names(destination) if name in names], store, protected_paths
        )
        if old_paths := set(iter_exported_paths(destination)):
            _reject_deleting_last_copies(destination, old_paths, store)
            _reject_breaking_links(destination, old_paths - set(iter_exported_paths(staging_directory)))


def _reject_deleting_last_copies(destination: Path, old_paths: set[str], store: Store) -> None:
    """Raise if images of `store` are lost and the earlier export has a copy that equals no remaining file."""
    paths = (os.path.join(destination, name) for name in sorted(old_paths) if name.lower().endswith(IMAGE_SUFFIXES))
    copies = [path for path in paths if not os.path.islink(path) and os.path.isfile(path)]
    if not copies:
        return
    sources = {
        f"{store.image_root}/{image}" for image in store.get_arrow_column("frame", "image").drop_null().to_pylist()
    }
    missing = {source for source in sources if _is_lost(source)}
    if not missing:
        return
    sources_by_size: dict[int, list[str]] = {}
    for source in filter(os.path.isfile, sources):
        sources_by_size.setdefault(os.path.getsize(source), []).append(source)
    for path in copies:
        if not any(
            filecmp.cmp(path, source, shallow=False) for source in sources_by_size.get(os.path.getsize(path), ())
        ):
            raise LAA3DError(
                f"The dataset has lost {format_count(len(missing), 'image')}, such as {min(missing)}, "
                f"and replacing the export "
                f"would delete {path}, which may be the last copy. Restore the images, give their directory with "
                "--image-root (image_root=), or export to another directory."
            )


def _is_lost(image_path: str) -> bool:
    """Return whether an image file is missing, unreadable or truncated."""
    try:
        return is_truncated_image(image_path)
    except LAA3DError:
        return True


def _reject_breaking_links(destination: Path, deleted_paths: set[str]) -> None:
    """Raise if another export links to one of `deleted_paths`, which are relative to `destination`."""
    if not deleted_paths:
        return
    for export, targets in find_link_targets(destination).items():
        if broken := targets & deleted_paths:
            raise LAA3DError(
                f"{export} links to {destination / min(broken)}, which replacing {destination} would "
                "delete. Delete it first, or export to another directory."
            )


def _check_empty(destination: Path, *, force: bool) -> None:
    if list_names(check_output_directory(destination, (), force=force)) and not force:
        raise LAA3DError(f"{destination} is not empty. Choose another directory, or pass --force (force=True).")


def _check_sources_preserved(replaced_paths: list[Path], store: Store, protected_paths: Sequence[Path]) -> None:
    if not replaced_paths:
        return
    directories = (
        pc.replace_substring_regex(store.get_arrow_column("frame", "image"), r"[^/]*$", "").unique().drop_null()
    )
    sources = {store.root / "tables", *protected_paths}
    for directory in (store.image_root / name for name in directories.to_pylist()):
        if directory.is_dir():
            with os.scandir(directory) as entries:
                link_directories = {
                    os.path.dirname(target)
                    for entry in entries
                    if entry.is_symlink()
                    for target in _iter_symlink_targets(entry.path)
                }
            sources |= {directory, *map(Path, link_directories)}
    required_paths: set[Path] = set()
    for source in sources:
        _add_traversed_paths(source, required_paths)
    for path in replaced_paths:
        if path in required_paths:
            raise LAA3DError(
                f"{path} holds the dataset or its images, and is never replaced. Choose another directory."
            )


def _iter_symlink_targets(path: str) -> Iterator[str]:
    """Yield each target in the symlink chain that starts at `path`."""
    for _ in range(_MAX_SYMLINK_DEPTH):
        if os.path.islink(path):
            yield (path := os.path.join(os.path.dirname(path), os.readlink(path)))
        else:
            return


def _add_traversed_paths(path: Path, traversed_paths: set[Path]) -> None:
    """Add every directory and symlink that resolving `path` traverses to `traversed_paths`."""
    for component in (path, *path.parents):
        if (resolved_path := resolve_path(component.parent) / component.name) not in traversed_paths:
            traversed_paths.add(resolved_path)
            if resolved_path.is_symlink():
                _add_traversed_paths(resolved_path.parent / resolved_path.readlink(), traversed_paths)
