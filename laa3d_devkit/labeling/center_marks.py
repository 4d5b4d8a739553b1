"""Center marks: the aircraft's pixel position in a few frames, to which `import_flight_log` fits the camera."""

from __future__ import annotations

from pathlib import Path

import msgspec

from laa3d_devkit.errors import LAA3DError
from laa3d_devkit.tables.storage.manifest import lock_dataset
from laa3d_devkit.utils.atomic import sync_file, write_file_atomically
from laa3d_devkit.utils.files import read_text

MARKS_FILE_NAME = "marks.json"

Pixel = tuple[float, float]


def _read_all_marks(root: Path) -> dict[str, dict[int, Pixel]]:
    if not (path := root / MARKS_FILE_NAME).exists():
        return {}
    try:
        return msgspec.json.decode(read_text(path), type=dict[str, dict[int, Pixel]])
    except msgspec.DecodeError as error:
        raise LAA3DError(f"{path} is corrupt: {error}. Restore it, or delete it and mark the centers again.") from error


def read_marks(root: Path, sequence: str) -> dict[int, Pixel]:
    """Return the marks of `sequence` in the dataset `root`, by frame number."""
    return _read_all_marks(root).get(sequence, {})


def write_mark(root: Path, sequence: str, frame: int, pixel: Pixel | None) -> Pixel | None:
    """Set the mark of the frame number `frame` of `sequence`, or delete it with None. Return the previous mark."""
    with lock_dataset(root):
        all_marks = _read_all_marks(root)
        marks = all_marks.setdefault(sequence, {})
        previous_pixel = marks.pop(frame, None)
        if pixel is not None:
            marks[frame] = pixel
        with write_file_atomically(root / MARKS_FILE_NAME) as temporary_path:
            temporary_path.write_bytes(msgspec.json.encode(all_marks))
            sync_file(temporary_path)
    return previous_pixel
