"""Normalize image paths for storage: forward slashes, relative to one root, and without `..`."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa

from laa3d_devkit.tables.arrow import Arrow, Table, dictionary_encode, replace_columns, take_rows
from laa3d_devkit.tables.storage.image_groups import format_prefix

NON_NORMALIZED_PATH_PATTERN = r"^/|^[A-Za-z]:/|//|(^|/)\.\.?(/|$)"
"""Matches a path that is absolute or contains `.`, `..` or a doubled slash."""


def to_posix_paths(images: Arrow) -> Arrow:
    """Replace the backslashes in the paths `images` with forward slashes."""
    import pyarrow.compute as pc

    return pc.replace_substring(images.cast(pa.string()), "\\", "/")


def split_paths(images: Arrow) -> tuple[Arrow, Arrow]:
    """Return each path's directory, with its trailing slash, and its file name."""
    import pyarrow.compute as pc

    parts = pc.extract_regex(images, r"(?s)^(?P<directory>.*/|)(?P<file_name>[^/]*)$")
    return pc.struct_field(parts, "directory"), pc.struct_field(parts, "file_name")


def rebase_image_paths(frame_tables: Sequence[Table], roots: Sequence[Path]) -> tuple[list[Table], Path]:
    """Rewrite the image paths of `frame_tables`, each relative to its entry in `roots`, relative to one common root.

    Returns:
        The rewritten tables and the common root.
    """
    import pyarrow.compute as pc

    images = {
        i: to_posix_paths(table["image"])
        for i, table in enumerate(frame_tables)
        if "image" in table.schema.names and table["image"].null_count < len(table)
    }
    used_roots = {roots[i] for i in images}
    root = next(iter(used_roots), roots[0])
    if len(used_roots) > 1 or any(
        pc.any(pc.match_substring_regex(paths, NON_NORMALIZED_PATH_PATTERN)).as_py() for paths in images.values()
    ):
        # Normalize the few distinct directories instead of every file path.
        path_parts = {i: split_paths(paths) for i, paths in images.items()}
        directories = {i: dictionary_encode(parts[0]) for i, parts in path_parts.items()}
        absolute_directories = {
            i: [os.path.normpath(roots[i] / name) for name in names] for i, (_, names) in directories.items()
        }
        common_root = Path(
            os.path.commonpath(
                [directory for table_directories in absolute_directories.values() for directory in table_directories]
            )
        )
        root = root if len(used_roots) == 1 and common_root.is_relative_to(root) else common_root
        for i, parts in path_parts.items():
            prefixes = [format_prefix(Path(directory), root) for directory in absolute_directories[i]]
            row_prefixes = take_rows(pa.array(prefixes, pa.string()), directories[i][0])
            images[i] = pc.binary_join_element_wise(row_prefixes, parts[1], "")
    return [
        replace_columns(table, image=images[i]) if i in images else table for i, table in enumerate(frame_tables)
    ], root
