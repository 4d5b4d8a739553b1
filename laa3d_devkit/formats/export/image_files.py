"""Image files of an export: relative symlinks, copies or re-encoded copies."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from laa3d_devkit.media.images import Image, encode_for_export, needs_reencoding


class ImageWriter:
    """Writes the images of one export, and records which directories it links into and which images it converts."""

    def __init__(self, *, copy: bool) -> None:
        self.linked_directories: set[str] = set()
        self.converted_sources: set[str] = set()
        self._copy = copy
        self._created_directories: set[str] = set()
        self._first_copies: dict[str, str] = {}

    def write_image(
        self, source: str, target: str, final_path: str, decode_image: Callable[[], Image], *, guard_jpeg: bool
    ) -> None:
        """Create the file `target` for the image `source`.

        Args:
            source: The dataset's image file.
            target: The path in the staging directory.
            final_path: The path of `target` after staging, to which a link is relative.
            decode_image: Returns the pixels that the labels refer to. Called only if loaders would decode others.
            guard_jpeg: Whether to copy, instead of link, a JPEG without an end marker.
        """
        if (directory := os.path.dirname(target)) not in self._created_directories:
            os.makedirs(directory, exist_ok=True)
            self._created_directories.add(directory)
        if needs_reencoding(source):
            Path(target).write_bytes(encode_for_export(decode_image(), Path(target).suffix))
            self.converted_sources.add(source)
        elif self._copy or (guard_jpeg and _is_truncated_jpeg(source)):
            self._copy_image(source, target)
        else:
            source_directory, name = os.path.split(os.path.realpath(source) if os.path.islink(source) else source)
            os.symlink(os.path.join(_get_link_prefix(source_directory, os.path.dirname(final_path)), name), target)
            self.linked_directories.add(source_directory)

    def _copy_image(self, source: str, target: str) -> None:
        """Copy `source`. Repeated copies in the export share their storage where the file system has hard links."""
        if (first_copy := self._first_copies.setdefault(source, target)) != target:
            with suppress(OSError):
                os.link(first_copy, target)
                return
        shutil.copyfile(source, target)


@lru_cache(maxsize=1024)
def _get_link_prefix(source_directory: str, link_directory: str) -> str:
    """Return the relative path to `source_directory`, or the absolute one if no movable directory contains both."""
    if Path(source_directory).parts[:2] != Path(link_directory).parts[:2]:
        return source_directory
    return os.path.relpath(source_directory, link_directory)


def _is_truncated_jpeg(path: str) -> bool:
    with open(path, "rb") as file:
        if file.read(2) != b"\xff\xd8":
            return False
        file.seek(-2, os.SEEK_END)
        return file.read() != b"\xff\xd9"
