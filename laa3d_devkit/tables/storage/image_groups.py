"""Finding a dataset's images after the dataset, or a directory above it, was moved or copied.

A move takes along the images below the moved directory and leaves the others. The manifest therefore groups images
by the nearest directory that they share with the dataset, and records a relative and an absolute path for each group.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

import msgspec

from laa3d_devkit.tables.arrow import Arrow, get_valid_mask, to_numpy
from laa3d_devkit.utils.arrays import find_first_true


class ImageGroup(msgspec.Struct, frozen=True):
    """The stored image paths that start with `prefix` and belong to no earlier group."""

    prefix: str
    relative_directory: str
    """What `prefix` stands for, relative to the dataset's root."""
    absolute_directory: str
    """What `prefix` stood for when the dataset was written."""
    sample: str
    """The path of one image, without `prefix`."""
    sample_bytes: int

    @property
    def is_inside_root(self) -> bool:
        """Whether the images are in the dataset's own directory."""
        return self.relative_directory == "."


def make_relative_path(path: Path, root: Path) -> str:
    """Return `path` relative to `root` with forward slashes; unchanged if they are on different drives."""
    return (Path(os.path.relpath(path, root)) if path.anchor == root.anchor else path).as_posix()


def format_prefix(directory: Path, image_root: Path) -> str:
    """Return the start of the stored paths of the images in `directory`: empty, or ending with a slash."""
    return "".join(f"{part}/" for part in directory.relative_to(image_root).parts)


def group_images(root: Path, image_root: Path, images: Arrow) -> tuple[ImageGroup, ...]:
    """Return the groups of the paths `images`, innermost first; none if `image_root` is inside the dataset's `root`."""
    import pyarrow.compute as pc

    if image_root.is_relative_to(root):
        return ()
    groups, remaining = [], get_valid_mask(images)
    ancestors = [directory for directory in (root, *root.parents) if directory.is_relative_to(image_root)]
    for directory in ancestors or [image_root]:
        prefix = format_prefix(directory, image_root)
        members = remaining & to_numpy(pc.starts_with(images, prefix))
        if (row := find_first_true(members)) is not None:
            sample = images[row].as_py().removeprefix(prefix)
            paths = make_relative_path(directory, root), directory.as_posix()
            groups.append(ImageGroup(prefix, *paths, sample, _get_file_size(directory / sample)))
        remaining = remaining & ~members
    return tuple(groups)


def _get_file_size(path: Path) -> int:
    return os.path.getsize(path) if os.path.isfile(path) else -1


def _locate_group(root: Path, group: ImageGroup) -> Path:
    """Return the group's directory: the relative one, unless the absolute one matches the sample image better."""
    relative, absolute = Path(os.path.normpath(root / group.relative_directory)), Path(group.absolute_directory)
    if group.is_inside_root or relative == absolute:
        return relative

    def rank_directory(directory: Path) -> int:
        size = _get_file_size(directory / group.sample)
        return 0 if size < 0 else 2 if size == group.sample_bytes else 1

    return relative if rank_directory(relative) >= max(rank_directory(absolute), 1) else absolute


def locate_images(root: Path, groups: Sequence[ImageGroup]) -> tuple[Path, dict[str, str]]:
    """Return the present image root of `groups`, and each stored prefix's replacement if any has to change."""
    directories = {group.prefix: _locate_group(root, group) for group in groups}
    outermost = groups[-1].prefix
    image_root = Path(os.path.normpath(directories[outermost] / ("../" * outermost.count("/"))))
    if all(image_root / prefix == directory for prefix, directory in directories.items()):
        return image_root, {}
    image_root = Path(os.path.commonpath([*directories.values()]))
    return image_root, {prefix: format_prefix(directory, image_root) for prefix, directory in directories.items()}


def override_groups(groups: Sequence[ImageGroup], image_root: Path) -> tuple[ImageGroup, ...]:
    """Return `groups` with those outside the dataset's root moved to `image_root`; none if all are inside."""
    if all(group.is_inside_root for group in groups):
        return ()
    directories = [(image_root / group.prefix).as_posix() for group in groups]
    return tuple(
        group
        if group.is_inside_root
        else msgspec.structs.replace(group, relative_directory=directory, absolute_directory=directory)
        for group, directory in zip(groups, directories, strict=True)
    )


def replace_prefixes(images: Arrow, replacements: dict[str, str]) -> Arrow:
    """Return the paths `images`, each with the first key of `replacements` that it starts with replaced."""
    import pyarrow.compute as pc

    replaced = images
    for prefix, replacement in reversed(replacements.items()):
        paths = pc.utf8_replace_slice(images, 0, len(prefix), replacement)
        replaced = pc.if_else(pc.starts_with(images, prefix), paths, replaced)
    return replaced
