"""Read files and translate operating system errors into `LAA3DError`."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from laa3d_devkit.errors import LAA3DError, NotFoundError

if TYPE_CHECKING:  # utils.typing imports NumPy, which `laa3d --help` must not load.
    from laa3d_devkit.utils.typing import PathLike


class _WriteError(LAA3DError):
    """An operating system error during a write."""


def resolve_path(path: PathLike) -> Path:
    """Return `path` as an absolute path, with `~` expanded and symbolic links resolved."""
    if "\0" in os.fspath(path):
        raise LAA3DError(f"{os.fspath(path)!r} is not a valid path: it contains a NUL character. Remove it.")
    return Path(os.path.realpath(os.path.expanduser(path)))


@contextmanager
def translate_read_errors(path: PathLike) -> Iterator[None]:
    """Convert operating system, UTF-8 decoding and memory errors into an `LAA3DError` that names `path`."""
    try:
        yield
    except FileNotFoundError as error:
        raise NotFoundError(f"{path} does not exist. Check the path.") from error
    except UnicodeDecodeError as error:
        raise LAA3DError(f"{path} is not UTF-8 text. Save it again with the encoding UTF-8.") from error
    except MemoryError as error:
        raise LAA3DError(f"{path} does not fit into memory. Split it, or allow more memory.") from error
    except OSError as error:
        raise LAA3DError(f"{path} cannot be read: {error.strerror or error}.") from error


@contextmanager
def translate_write_errors(path: PathLike) -> Iterator[None]:
    """Convert operating system errors into an `LAA3DError` that names `path`. When nested, the outermost path wins."""
    try:
        yield
    except (OSError, _WriteError) as error:
        cause = error.__cause__ if isinstance(error, _WriteError) else error
        error_number = getattr(cause, "errno", None)
        raise _WriteError(
            f"{path} cannot be written: {os.strerror(error_number) if error_number else cause}."
        ) from cause


def read_text(path: PathLike, max_size_mb: int | None = None) -> str:
    """Read a UTF-8 file with an optional byte-order mark and any line ending, of at most `max_size_mb` MB."""
    with translate_read_errors(path), open(path, encoding="utf-8-sig") as file:
        # The read is bounded, as a pipe has no size to check.
        text = file.read(-1 if max_size_mb is None else max_size_mb * 10**6 + 1)
    if max_size_mb is not None and len(text) > max_size_mb * 10**6:
        raise LAA3DError(f"{path} is over {max_size_mb} MB, the size limit for this file type. Check the path.")
    return text


class FileSignature(NamedTuple):
    """File metadata that changes with the content. `ctime_ns` detects a replacement that preserves `mtime_ns`."""

    size: int
    mtime_ns: int
    ctime_ns: int


def get_file_signature(path: PathLike) -> FileSignature:
    """Return the signature of the file at `path`, for use as a cache key."""
    with translate_read_errors(path):
        status = os.stat(path)
    return FileSignature(status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def check_not_exists(*paths: Path, force: bool) -> None:
    """Raise `LAA3DError` if any of `paths` exists, unless `force` is set."""
    for path in paths:
        if not force and path.exists():
            raise LAA3DError(f"{path} exists already. Choose another name, or replace it with --force (force=True).")


def check_output_directory(directory: PathLike, names: Iterable[str], *, force: bool) -> Path:
    """Return the resolved `directory`. Raise if it is a file, or contains one of `names` and `force` is not set."""
    if os.path.exists(path := resolve_path(directory)) and not path.is_dir():
        raise LAA3DError(f"{directory} is a file. Pass an output directory.")
    check_not_exists(*(path / name for name in names), force=force)
    return path
