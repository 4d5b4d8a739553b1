"""List the image and video files of a directory."""

from __future__ import annotations

from pathlib import Path

from laa3d_devkit.errors import LAA3DError
from laa3d_devkit.media.images import IMAGE_SUFFIXES
from laa3d_devkit.utils.files import translate_read_errors
from laa3d_devkit.utils.text import argsort_natural

VIDEO_SUFFIXES = (".avi", ".m2ts", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".ts", ".webm", ".wmv")


def is_image_path(path: Path) -> bool:
    """Return whether `path` has the suffix of a supported image format."""
    return path.suffix.lower() in IMAGE_SUFFIXES


def list_image_files(directory: Path) -> list[Path]:
    """List the images directly in `directory`, in natural order (9.jpg before 10.jpg)."""
    return _list_files(directory, IMAGE_SUFFIXES)


def list_video_files(directory: Path) -> list[Path]:
    """List the videos directly in `directory`, in natural order."""
    return _list_files(directory, VIDEO_SUFFIXES)


def _list_files(directory: Path, suffixes: tuple[str, ...]) -> list[Path]:
    with translate_read_errors(directory):
        files = [path for path in directory.iterdir() if path.suffix.lower() in suffixes and path.name[0] != "."]
    for path in files:
        if path.name != path.name.encode(errors="replace").decode():
            raise LAA3DError(f"The name of {str(path)!a} is not UTF-8, so no table can store it. Rename the file.")
    return [files[index] for index in argsort_natural([path.name for path in files])]
