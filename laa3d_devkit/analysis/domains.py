"""Sample and measure the images of one domain: a dataset, a directory of images and videos, or one file."""

from __future__ import annotations

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from laa3d_devkit.analysis.image_statistics import TILE_PX, ImageStatistics
from laa3d_devkit.analysis.statistics import format_dataset_name
from laa3d_devkit.dataset import BaseDataset
from laa3d_devkit.errors import LAA3DError, NotFoundError
from laa3d_devkit.formats.laa3d.discovery import find_info_files
from laa3d_devkit.media import Image, read_image
from laa3d_devkit.media.intensity import REFERENCE_FRAME_COUNT
from laa3d_devkit.media.listing import is_image_path, list_image_files, list_video_files
from laa3d_devkit.media.video_reader import VideoReader, select_evenly_spaced
from laa3d_devkit.tables.arrow import get_valid_mask
from laa3d_devkit.tables.query.sample import Sample
from laa3d_devkit.tables.storage.manifest import is_dataset
from laa3d_devkit.utils.files import resolve_path, translate_read_errors
from laa3d_devkit.utils.parallel import map_in_threads
from laa3d_devkit.utils.text import format_count, format_list
from laa3d_devkit.utils.text_table import nan_to_none
from laa3d_devkit.utils.typing import FloatArray, PathLike

Source = BaseDataset | PathLike
_ReadTask = tuple[Path, Callable[[], Iterator[Image]]]

MEASURES = ("brightness", "contrast", "noise", "detail", "slope")
THUMBNAIL_COUNT = 6
_THUMBNAIL_PX = 240


@dataclass(frozen=True, eq=False, repr=False)
class Domain:
    """Statistics of evenly sampled images. Empty for a dataset without images."""

    name: str
    image_statistics: Sequence[ImageStatistics]
    sizes: Counter[str]
    """Image count by original resolution, such as "1280x720"."""
    file_types: Counter[str]
    """Source file count by type, such as "jpg" or "mp4"."""
    thumbnails: Sequence[Image]

    def __repr__(self) -> str:
        files = format_list(format_count(count, f"{file_type} file") for file_type, count in self.file_types.items())
        return (
            f"{self.name}: "
            f"{format_count(len(self.image_statistics), 'image')} of {format_list(self.sizes, 3)} from {files}"
        )

    def get_values(self, measure: str) -> FloatArray:
        """Return the `ImageStatistics` field `measure`, with one row per image."""
        return np.array([getattr(statistics, measure) for statistics in self.image_statistics], float)

    def compute_quartiles(self, measure: str) -> FloatArray:
        """Return the 25th, 50th and 75th percentiles of `measure` over the images, ignoring NaN."""
        values = self.get_values(measure)
        return np.full(3, np.nan) if np.isnan(values).all() else np.nanpercentile(values, [25, 50, 75], axis=0)

    def to_dict(self) -> dict[str, Any]:
        """Return the statistics as JSON-serializable values."""
        summary = {
            "name": self.name,
            "images": len(self.image_statistics),
            "sizes": dict(self.sizes),
            "kinds": dict(self.file_types),
        }
        if not self.image_statistics:
            return summary
        return summary | {
            "quartiles": {measure: [*map(nan_to_none, self.compute_quartiles(measure))] for measure in MEASURES},
            "grey_percent": self.get_values("grey_percent").mean(axis=0).tolist(),
            "spectrum": self.compute_quartiles("spectrum")[1].tolist(),
        }


def open_source(source: Source) -> BaseDataset | Path:
    """Open `source` if it is a dataset; otherwise return the absolute path of its images or videos."""
    if isinstance(source, BaseDataset):
        return source
    path = resolve_path(source)
    with translate_read_errors(source):
        path.stat()
    return BaseDataset(path) if path.is_dir() and (is_dataset(path) or find_info_files(path)) else path


def get_source_name(source: BaseDataset | Path) -> str:
    """Return the display name of `source`."""
    return format_dataset_name(source) if isinstance(source, BaseDataset) else source.name


def sample_domain(source: BaseDataset | Path, name: str, count: int, height_px: int | None) -> Domain:
    """Measure `count` images of `source` as the domain `name`, downscaled to `height_px` unless it is None."""
    import cv2

    def scale_image(image: Image, scale: float) -> Image:
        size = (max(round(image.shape[1] * scale), 1), max(round(image.shape[0] * scale), 1))
        return np.asarray(cv2.resize(image, size, interpolation=cv2.INTER_AREA))

    def measure_image(path: Path, image: Image) -> tuple[ImageStatistics, str, Image]:
        height, width = image.shape[:2]
        if height_px is not None and height_px > height:
            raise LAA3DError(
                f"{path} is only {height} px high, and upscaling would smooth it. "
                f"height_px (--height) must be <= {height}, got {height_px}."
            )
        image = scale_image(image, height_px / height) if height_px else image
        if min(image.shape[:2]) < TILE_PX:
            size = f"{image.shape[1]}x{image.shape[0]}"
            raise LAA3DError(f"{path} is too small to measure at {size}. Use images of {TILE_PX} px a side or more.")
        stride = max(max(image.shape) // (2 * _THUMBNAIL_PX), 1)
        thumbnail = scale_image(image[::stride, ::stride], _THUMBNAIL_PX * stride / max(image.shape))
        return ImageStatistics.from_image(image), f"{width}x{height}", thumbnail

    tasks = _make_dataset_tasks(source, count) if isinstance(source, BaseDataset) else _make_media_tasks(source, count)
    measurements = [
        measurement
        for part in map_in_threads(lambda task: [measure_image(task[0], image) for image in task[1]()], tasks)
        for measurement in part
    ]
    statistics, sizes, thumbnails = zip(*measurements, strict=True) if measurements else ((), (), ())
    file_types = (path.suffix.lower()[1:].replace("jpeg", "jpg") for path, _ in tasks)
    selected_thumbnails = [thumbnails[index] for index in select_evenly_spaced(len(measurements), THUMBNAIL_COUNT)]
    return Domain(name, statistics, Counter(sizes), Counter(file_types), selected_thumbnails)


def _make_image_task(path: Path, read: Callable[[], Image]) -> _ReadTask:
    return path, lambda: iter([read()])


def _make_dataset_tasks(ds: BaseDataset, count: int) -> list[_ReadTask]:
    """Return a read task per sampled frame, or none if all their images are missing (a labels-only copy)."""
    store, frame_indices = ds.selection.store, ds.selection.get_row_indices("frame")
    frame_indices = frame_indices[get_valid_mask(store.get_arrow_column("frame", "image"))[frame_indices]]
    samples = [
        Sample(ds.selection, int(frame_indices[index])) for index in select_evenly_spaced(len(frame_indices), count)
    ]
    tasks = [_make_image_task(Path(str(sample.path)), sample.read_image) for sample in samples]
    return tasks if any(os.path.exists(path) for path, _ in tasks) else []


def _make_media_tasks(source: Path, count: int) -> list[_ReadTask]:
    """Return read tasks that sample uniformly over all images and video frames."""
    files = list_media_files(source)
    if not files:
        raise NotFoundError(f"{source} holds no dataset, images or videos. Check the path.")
    videos = {path: VideoReader.open(path) for path in files if not is_image_path(path)}
    frame_counts = [videos[path].count_frames() if path in videos else 1 for path in files]
    file_indices = np.cumsum(frame_counts).searchsorted(select_evenly_spaced(sum(frame_counts), count), "right")

    def read_frames(video: VideoReader, max_frames: int) -> Iterator[Image]:
        return (frame.image for frame in video.sample_frames(max_frames))

    selected = (
        (files[file_index], sample_count) for file_index, sample_count in Counter(file_indices.tolist()).items()
    )
    images_by_directory = defaultdict(list)
    for path in filter(is_image_path, files):
        images_by_directory[path.parent].append(path)

    def read_sequence_image(path: Path) -> Iterator[Image]:
        """Scale an image of more than 8 bits by the intensity range of its directory, as for a sequence."""
        paths = images_by_directory[path.parent]
        indices = select_evenly_spaced(len(paths), REFERENCE_FRAME_COUNT)
        yield read_image(path, get_reference_paths=lambda: [paths[index] for index in indices])

    return [
        (
            path,
            partial(read_frames, videos[path], frame_count) if path in videos else partial(read_sequence_image, path),
        )
        for path, frame_count in selected
    ]


def list_media_files(root: Path) -> list[Path]:
    """List the images and videos under `root` recursively, or `root` itself if it is a file."""
    if not root.is_dir():
        return [root]
    files = []
    for directory, subdirectories, _ in os.walk(root):
        subdirectories[:] = sorted(name for name in subdirectories if name[0] != ".")
        files += list_image_files(Path(directory)) + list_video_files(Path(directory))
    return files
