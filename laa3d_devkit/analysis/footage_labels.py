"""Read 2D box files stored next to media: NAME_boxes.csv for a video, and YOLO's NAME.txt for an image."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from laa3d_devkit.analysis.attributes import ATTRIBUTES
from laa3d_devkit.errors import LAA3DError
from laa3d_devkit.formats.common.text_reader import read_columns
from laa3d_devkit.media.images import image_size
from laa3d_devkit.media.listing import is_image_path
from laa3d_devkit.media.video_reader import VideoReader, select_evenly_spaced
from laa3d_devkit.utils.arrays import find_first_true
from laa3d_devkit.utils.files import read_text
from laa3d_devkit.utils.typing import FloatArray, IntArray

_COLUMNS = ("frame", "w", "h")
_MAX_IMAGES = 5000  # Each image requires opening two files.
_NUMBER = re.compile(r"[\d.,eE+-]+|nan|inf")
_MAX_NORMALIZED_VALUE = 1.5  # A box may extend beyond the image.

_BoxSizesByFrame = list[list[float]]
"""For each labeled frame, the longer side of each of its boxes in pixels."""


@dataclass(frozen=True)
class MediaLabels:
    """The attributes that 2D boxes determine, with the interface of `AttributeColumns`. All others are missing."""

    frames: _BoxSizesByFrame

    @classmethod
    def from_media_files(cls, files: Sequence[Path]) -> MediaLabels:
        """Read the labels of `files`. A file without a label file is skipped, not counted as empty."""
        images = [path for path in files if is_image_path(path)]
        sampled_images = [images[index] for index in select_evenly_spaced(len(images), _MAX_IMAGES)]
        video_frames = [frame for path in files if not is_image_path(path) for frame in _read_video_labels(path)]
        return cls(video_frames + [frame for path in sampled_images for frame in _read_image_labels(path)])

    def count(self, table: str) -> int:
        """Return the row count of `table`: "frame" or "annotation"."""
        return len(self.frames) if table == "frame" else sum(map(len, self.frames))

    def get_categorical(self, name: str) -> tuple[IntArray, list[str]]:
        """Return all-missing codes for `name`: 2D boxes determine no categorical attribute."""
        return np.full(self.count(ATTRIBUTES[name].table), -1), []

    def get_numeric(self, name: str) -> FloatArray:
        """Return the per-row values (NaN if missing) of the numeric attribute `name`."""
        if name == "size_px":
            return np.array([size_px for frame in self.frames for size_px in frame], float)
        if name == "annotations_per_frame":
            return np.array([*map(len, self.frames)], float)
        return np.full(self.count(ATTRIBUTES[name].table), np.nan)


def _read_video_labels(video: Path) -> _BoxSizesByFrame:
    path = video.with_name(f"{video.stem}_boxes.csv")
    if not path.is_file():
        return []
    reader = VideoReader.open(video)
    frames: _BoxSizesByFrame = [[] for _ in range(reader.count_frames())]
    table = read_columns(path, _COLUMNS)
    table.check_columns(_COLUMNS)
    frame_numbers, extents_px = table.parse_integers("frame", 0), table.parse_numbers(_COLUMNS[1:], 1)
    if (row := find_first_true((frame_numbers >= len(frames)) | (extents_px <= 0).any(axis=1))) is not None:
        table.raise_row_error(row, f"a box needs a frame from 0 to {len(frames) - 1}, and a positive w and h in pixels")
    for number, size_px in zip(frame_numbers.tolist(), extents_px.max(axis=1).tolist(), strict=True):
        frames[number].append(size_px)
    return frames


def _read_image_labels(image: Path) -> _BoxSizesByFrame:
    """Read the YOLO file under `labels` (replacing the path's last `images` component), or else next to `image`."""
    sibling_path = image.with_suffix(".txt")
    label_paths = [
        candidate.with_name("labels") / sibling_path.relative_to(candidate)
        for candidate in sibling_path.parents
        if candidate.name == "images"
    ]
    if (
        path := next((candidate for candidate in (*label_paths[:1], sibling_path) if candidate.is_file()), None)
    ) is None:
        return []
    (width, height), sizes_px = image_size(image), list[float]()
    for line_number, line in enumerate(read_text(path).splitlines(), 1):
        if not (fields := line.split()):
            continue
        try:
            _, x, y, w, h, *score = map(float, fields)
            if len(score) > 1 or not (w > 0 and h > 0) or max(x, y, w, h, *score) > _MAX_NORMALIZED_VALUE:
                raise ValueError
        except ValueError as error:
            if path == sibling_path and not sizes_px and not all(map(_NUMBER.fullmatch, fields)):
                return []  # The file is a caption or a note, not a label file.
            raise LAA3DError(
                f"{path}, line {line_number}: a YOLO box is class, x, y, w, h, as fractions of the image size, "
                "with decimal points. Polygons, keypoints and pixel coordinates are not supported. Correct the line."
            ) from error
        sizes_px.append(max(w * width, h * height))
    return [sizes_px]
