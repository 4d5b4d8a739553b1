"""Find dataset roots and the split pickles of the original LAA3D layout."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

from laa3d_devkit.errors import LAA3DError, NotFoundError
from laa3d_devkit.formats.common.directories import list_names, list_subdirectories
from laa3d_devkit.tables.storage.manifest import MANIFEST_NAME, is_dataset

INFO_SUFFIX = "_info.pkl"


def find_info_files(root: Path) -> dict[str, Path]:
    """Map split names to their pickles in `root`, with train, val and test first."""
    path_by_split = {
        name[: -len(INFO_SUFFIX)]: root / name for name in list_names(root) if name.lower().endswith(INFO_SUFFIX)
    }
    return {name: path_by_split[name] for name in ("train", "val", "test") if name in path_by_split} | path_by_split


def _is_root(directory: Path) -> bool:
    with contextlib.suppress(LAA3DError):
        return is_dataset(directory) or bool(find_info_files(directory))
    return False


def make_no_dataset_error(directory: Path) -> NotFoundError:
    """Return the error for a `directory` without a dataset. It suggests nearby dataset roots."""
    reason = (
        "holds no dataset"
        if os.path.isdir(directory)
        else "is not a directory"
        if directory.exists()
        else "does not exist"
    )
    nearby_roots = [path for path in list_subdirectories(directory)[:1000] if _is_root(path)]
    nearby_roots = (
        nearby_roots
        or [path for path in list(directory.parents)[: 4 if directory.exists() else 0] if _is_root(path)][:1]
    )
    if nearby_roots:
        return NotFoundError(f"{directory} {reason}. Did you mean {' or '.join(map(str, nearby_roots[:8]))}?")
    return NotFoundError(
        f"{directory} {reason}. A dataset's root holds {MANIFEST_NAME}, or LAA3D's own <split>{INFO_SUFFIX} files. "
        "`laa3d import` makes one from another format."
    )
