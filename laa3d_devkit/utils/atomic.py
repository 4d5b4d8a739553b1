"""Atomic writes of files and directories, and file locks."""

from __future__ import annotations

import os
import shutil
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from laa3d_devkit.errors import LAA3DError, log_warning
from laa3d_devkit.utils.files import translate_write_errors

if TYPE_CHECKING:  # utils.typing imports NumPy, which `laa3d --help` must not load.
    from laa3d_devkit.utils.typing import PathLike

_TEMPORARY_PREFIX = ".partial-"


def sync_file(path: Path) -> None:
    """Flush the file at `path` to disk, so that a power failure cannot leave it without its content."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def sync_directory(directory: Path) -> None:
    """Flush the entries of `directory` to disk. Does nothing on Windows, which has no such call."""
    if os.name == "posix":
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def acquire_lock(path: Path, operation: str) -> AbstractContextManager[object]:
    """Acquire the lock at `path` as a context manager. After 2 s, log that another process is doing `operation`."""
    from filelock import FileLock, Timeout

    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path)
    try:
        return lock.acquire(timeout=2)
    except Timeout:
        log_warning(f"Waiting for another process that is {operation}.")
        return lock.acquire()


def acquire_lock_or_raise(path: Path, error_message: str) -> AbstractContextManager[object]:
    """Acquire the lock at `path` as a context manager, or raise `error_message` if another process holds it."""
    from filelock import FileLock, Timeout

    with translate_write_errors(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            return FileLock(path).acquire(timeout=0)
        except Timeout as error:
            raise LAA3DError(error_message) from error


@contextmanager
def write_file_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path with the same suffix, which replaces `path` if the block exits without an error."""
    name = path.name if path.name.isprintable() else f"new{path.suffix}"  # Arrow opens only names in UTF-8
    with translate_write_errors(path), create_temporary_directory(path.parent) as temporary_directory:
        yield temporary_directory / name
        (temporary_directory / name).replace(path)


@contextmanager
def create_temporary_directory(parent: Path) -> Iterator[Path]:
    """Yield an empty, hidden directory under `parent` that is deleted on exit."""
    with suppress(FileExistsError):
        parent.mkdir(parents=True)
    with (
        tempfile.TemporaryDirectory(dir=parent, prefix=_TEMPORARY_PREFIX, ignore_cleanup_errors=True) as root,
        _try_lock_directory(root),
    ):
        content = Path(root, "content")  # callers may rename it, so it must not have the 0o700 mode of `root`
        content.mkdir()
        yield content


@contextmanager
def _try_lock_directory(directory: str) -> Iterator[bool]:
    """Yield whether `directory` could be locked. The system releases the lock of a killed process."""
    with ExitStack() as stack:
        is_locked = False
        with suppress(ImportError, OSError):  # held by another writer, or unsupported as on Windows
            import fcntl

            descriptor = os.open(directory, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_locked = True
        yield is_locked


def remove_abandoned_directories(root: Path) -> None:
    """Delete the directories of `create_temporary_directory` under `root` whose process no longer runs."""
    for parent, names, _ in os.walk(root):
        for name in [name for name in names if name.startswith(_TEMPORARY_PREFIX)]:
            names.remove(name)
            with _try_lock_directory(path := os.path.join(parent, name)) as is_abandoned:
                if is_abandoned and not os.path.islink(path):
                    shutil.rmtree(path)


@contextmanager
def write_directory_atomically(
    directory: Path, previous_paths: Iterable[str] = (), operation: str | None = None
) -> Iterator[Path]:
    """Yield an empty directory whose content moves into `directory` if the block exits without an error.

    Args:
        directory: The destination. Files with the same relative paths are replaced; other files are preserved.
        previous_paths: Further relative paths to delete. Iterated only after the block exits.
        operation: Names the marker that remains if the process is killed during the moves. The next write with the
            same `operation` (by default, the same paths) removes the marker.
    """
    directory_exists = directory.is_dir()  # it may be a mount point
    with (
        translate_write_errors(directory),
        create_temporary_directory(directory if directory_exists else directory.parent) as temporary_directory,
    ):
        (new_directory := temporary_directory / "new").mkdir()
        yield new_directory
        if directory.is_dir():
            replaced_paths = {*previous_paths, *list_relative_paths(new_directory)}
            operation = operation or f"{zlib.crc32(os.fsencode('/'.join(sorted(replaced_paths)))):08x}"
            _swap_files(
                directory,
                _find_replaced_entries(directory, replaced_paths)[0],
                temporary_directory,
                directory / get_unfinished_marker_name(operation),
            )
        else:
            new_directory.rename(directory)


def get_unfinished_marker_name(operation: str) -> str:
    """Return the name of the marker that holds the files not yet moved by an interrupted `operation`."""
    return f"UNFINISHED-{operation}"


def list_unfinished_writes(marker_path: Path) -> list[Path]:
    """List the directories of `old` and `new` files under `marker_path`. Other entries there belong to the user."""
    with suppress(OSError):
        return [new.parent for new in marker_path.glob(f"{'[0-9a-f]' * 8}/new")]
    return []


def _swap_files(directory: Path, old_paths: list[str], temporary_directory: Path, marker_path: Path) -> None:
    """Move all old files out, then the new files in. Both stay under `marker_path`, where a kill cannot lose them."""
    for parent in {os.path.dirname(name) for name in old_paths}:
        (temporary_directory / "old" / parent).mkdir(parents=True, exist_ok=True)
    work_directory, completed_moves = marker_path / os.urandom(4).hex(), list[tuple[Path, Path]]()
    try:
        marker_path.mkdir(exist_ok=True)
        _move_entry(temporary_directory, work_directory, completed_moves)
        for name in reversed(_sort_for_moving(directory, old_paths)):
            _move_entry(directory / name, work_directory / "old" / name, completed_moves)
        for name in _sort_for_moving(work_directory / "new", os.listdir(work_directory / "new")):
            _move_entry(work_directory / "new" / name, directory / name, completed_moves)
        for write_directory in list_unfinished_writes(marker_path):
            _move_entry(write_directory, temporary_directory.with_name(write_directory.name), completed_moves)
    except BaseException:
        for source, target in reversed(completed_moves):
            if not os.path.lexists(source):
                target.rename(source)
        raise
    finally:
        with suppress(OSError):  # not empty: it contains files of an interrupted write, or of the user
            marker_path.rmdir()


def _sort_for_moving(directory: Path, names: Iterable[str]) -> list[str]:
    """Sort hidden manifests first, and top-level files such as `data.yaml`, which loaders read first, last."""
    return sorted(names, key=lambda name: (name[0] != ".", "/" not in name and (directory / name).is_file(), name))


def list_relative_paths(directory: PathLike, prefix: str = "") -> Iterator[str]:
    """Yield `prefix` plus the relative path of every entry under `directory`, without following symbolic links."""
    for entry in list(os.scandir(directory)):
        yield prefix + entry.name
        if entry.is_dir(follow_symlinks=False):
            yield from list_relative_paths(entry, f"{prefix}{entry.name}/")


def _find_replaced_entries(directory: PathLike, replaced_paths: set[str], prefix: str = "") -> tuple[list[str], bool]:
    """Return the files in `replaced_paths` and the directories with only such files, and whether that is all."""
    entries, are_all_replaced = [], True
    for entry in list(os.scandir(directory)):
        child_entries, is_replaced = list[str](), (name := prefix + entry.name) in replaced_paths
        if is_replaced and entry.is_dir(follow_symlinks=False):
            child_entries, is_replaced = _find_replaced_entries(entry, replaced_paths, f"{name}/")
        entries += [name] if is_replaced else child_entries
        are_all_replaced &= is_replaced
    return entries, are_all_replaced


def _move_entry(source: Path, target: Path, completed_moves: list[tuple[Path, Path]]) -> None:
    if target.is_dir() and source.is_dir() and not source.is_symlink():
        for name in sorted(os.listdir(source)):
            _move_entry(source / name, target / name, completed_moves)
    else:
        completed_moves.append((source, target))  # before the rename, since Ctrl-C may arrive right after it
        source.rename(target)
