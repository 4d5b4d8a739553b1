"""Frame sources for inference: a dataset, a directory of images, a video or one image."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import starmap
from pathlib import Path

from laa3d_baselines.data.frames import InputFrame
from laa3d_devkit import LAA3D, is_dataset
from laa3d_devkit.formats import CalibrationSource
from laa3d_devkit.media import (
    REFERENCE_FRAME_COUNT,
    VideoReader,
    image_size,
    is_image_path,
    list_image_files,
    read_image,
    select_evenly_spaced,
)
from laa3d_devkit.utils.files import translate_read_errors

_DEFAULT_FRAME_RATE_HZ = 10.0


@dataclass(frozen=True)
class FrameSource:
    """An ordered, lazily decoded sequence of frames."""

    frames: Iterable[InputFrame]
    frame_count: int | None
    frame_rate_hz: float = _DEFAULT_FRAME_RATE_HZ
    """Frame rate of the annotated video."""
    files: list[Path] = field(default_factory=list)
    """Image path by frame number, if the source consists of image files."""
    times_s: list[float | None] = field(default_factory=list)
    """For a video, the time of each frame that has been read so far."""

    def get_elapsed_frames(self, frame_number: int) -> float:
        """Return the frame periods since the previous frame, from the video timestamps; 1 unless they increase."""
        previous_s, current_s = (
            self.times_s[frame_number - 1 : frame_number + 1] if frame_number and self.times_s else (None, None)
        )
        return (
            1
            if previous_s is None or current_s is None or current_s <= previous_s
            else (current_s - previous_s) * self.frame_rate_hz
        )


def is_media_path(path: Path) -> bool:
    """Return whether `path` is a file or a directory of images, as opposed to a dataset."""
    with translate_read_errors(path):
        path.stat()
        return not path.is_dir() or (bool(list_image_files(path)) and not is_dataset(path))


def open_dataset_source(ds: LAA3D) -> FrameSource:
    """Return all frames of `ds`, labeled or not."""
    rate_hz = ds.sequence[0].frame_rate_hz if len(ds.sequence) else None
    return FrameSource(map(InputFrame.from_sample, ds.iter_frames()), len(ds.frame), rate_hz or _DEFAULT_FRAME_RATE_HZ)


def open_media_source(path: Path, calibration_source: CalibrationSource) -> FrameSource:
    """Return the frames at `path` as one sequence, named after the file or directory and numbered from 0."""
    if not (path.is_dir() or is_image_path(path)):
        return _open_video_source(path, calibration_source)
    name, files = (path.name, list_image_files(path)) if path.is_dir() else (path.stem, [path])
    reference_paths = [files[index] for index in select_evenly_spaced(len(files), REFERENCE_FRAME_COUNT)]

    def load_frame(frame_number: int, file: Path) -> InputFrame:
        calibration = calibration_source.get_calibration(frame_number, *image_size(file), 1)
        read = partial(read_image, file, get_reference_paths=lambda: reference_paths)
        source = str(file) if calibration.source_distortion is None else calibration.undistort_image(read())
        return InputFrame(f"{name}/{frame_number}", calibration.camera, source, read)

    return FrameSource(starmap(load_frame, enumerate(files)), len(files), files=files)


def _open_video_source(path: Path, calibration_source: CalibrationSource) -> FrameSource:
    video = VideoReader.open(path)
    times_s: list[float | None] = []

    def iter_frames() -> Iterator[InputFrame]:
        for frame in video.iter_frames():
            times_s.append(frame.time_s)
            height, width = frame.image.shape[:2]
            calibration = calibration_source.get_calibration(frame.number, width, height, video.pixel_aspect)
            yield InputFrame(
                f"{path.stem}/{frame.number}", calibration.camera, calibration.undistort_image(frame.image)
            )

    return FrameSource(
        iter_frames(), video.count_frames(), video.frame_rate_hz or _DEFAULT_FRAME_RATE_HZ, times_s=times_s
    )
