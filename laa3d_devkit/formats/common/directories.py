"""Find a format's files, ignoring letter case."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path

from laa3d_devkit.errors import LAA3DError
from laa3d_devkit.tables.linked_exports import iter_exported_paths
from laa3d_devkit.utils.atomic import get_unfinished_marker_name, list_unfinished_writes
from laa3d_devkit.utils.files import translate_read_errors

EXPORT_OPERATION = "export"


def check_export_complete(source: Path) -> None:
    """Raise if `source` is a partially replaced export, or a path in one such as `training/label_2`."""
    for directory in (source, *source.parents):
        writes = list_unfinished_writes(marker_path := directory / get_unfinished_marker_name(EXPORT_OPERATION))
        versions = [directory, *(path / version for path in writes for version in ("old", "new"))]
        relative_path = source.relative_to(directory).as_posix()
        if writes and (source == directory or any(relative_path in iter_exported_paths(path) for path in versions)):
            raise LAA3DError(
                f"{directory} is incomplete: an export stopped while it replaced the files. Export again with --force "
                f"(force=True). Until then, the missing files are in {marker_path}."
            )


def list_names(directory: Path | None) -> list[str]:
    """List the sorted names in `directory`, without hidden ones such as `._0001.txt`. Empty if it does not exist."""
    if directory is None or not os.path.isdir(directory):
        return []
    with translate_read_errors(directory):
        return sorted(name for name in os.listdir(directory) if not name.startswith("."))


def find_child(directory: Path | None, *names: str) -> Path | None:
    """Return the path of the first of `names` in `directory`, ignoring case, or None."""
    if directory is None:
        return None
    for name in names:
        if os.path.exists(directory / name):
            return directory / name
    name_by_key = {name.casefold(): name for name in list_names(directory)}
    return next((directory / name_by_key[name.casefold()] for name in names if name.casefold() in name_by_key), None)


def list_subdirectories(directory: Path | None) -> list[Path]:
    """List the subdirectories of `directory`, sorted."""
    return [directory / name for name in list_names(directory) if directory and os.path.isdir(directory / name)]


def list_files_by_stem(directory: Path | None, *suffixes: str) -> dict[str, str]:
    """Map stems to file names for the files in `directory` that end in one of `suffixes`."""
    return {name.rpartition(".")[0]: name for name in list_names(directory) if name.lower().endswith(suffixes)}


def make_missing_input_error(source: Path, description: str) -> LAA3DError:
    """Return the error for a `source` that is missing the files named by `description`."""
    return LAA3DError(f"{source} holds no {description}. Check the path and the format.")


def require_single_path(candidates: Iterable[Path], source: Path, description: str) -> Path:
    """Return the only distinct path in `candidates`. Raise, naming `source` and `description`, for none or several."""
    paths = list(dict.fromkeys(candidates))
    if not paths:
        raise make_missing_input_error(source, description)
    if len(paths) > 1:
        raise LAA3DError(f"{source} holds {description} more than once. Name one: {' or '.join(map(str, paths[:8]))}.")
    return paths[0]
