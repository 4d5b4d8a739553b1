"""Decode the frames of a video file as players display them."""

from __future__ import annotations

import hashlib
from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from laa3d_devkit.errors import LAA3DError, log_warning
from laa3d_devkit.media.containers import Timeline, decode_av_frames, open_container, read_timeline
from laa3d_devkit.media.images import Image, as_image
from laa3d_devkit.media.intensity import (
    REFERENCE_FRAME_COUNT,
    IntensityRange,
    convert_to_8_bit,
    measure_intensity_range,
    merge_intensity_ranges,
)
from laa3d_devkit.media.orientation import apply_orientation, is_transposed, parse_display_matrix
from laa3d_devkit.utils.files import translate_read_errors
from laa3d_devkit.utils.text import format_count, format_list
from laa3d_devkit.utils.typing import AnyArray, PathLike

if TYPE_CHECKING:
    import av

_FINGERPRINT_BYTES = 1 << 22


def select_evenly_spaced(length: int, count: int) -> list[int]:
    """Return the centers of `count` equal bins of `range(length)`, or every index if `length` < `count`."""
    bin_count = min(length, count)
    return [(2 * bin_index + 1) * length // (2 * bin_count) for bin_index in range(bin_count)]


@dataclass(frozen=True, eq=False)
class VideoFrame:
    """One decoded frame. It is converted to RGB only if `image` is used, so skipping it is cheap."""

    number: int
    """Zero-based, in display order. The numbers of corrupt frames are skipped."""
    time_s: float | None
    """The presentation time, also valid for a variable frame rate. The first frame's need not be 0."""
    _av_frame: av.VideoFrame = field(repr=False)
    _convert: Callable[[av.VideoFrame], Image] = field(repr=False)

    @cached_property
    def image(self) -> Image:
        """The (height, width, 3) RGB pixels, as displayed."""
        return self._convert(self._av_frame)


@dataclass(frozen=True)
class VideoReader:
    """A video file that can be decoded any number of times. It keeps no file open. Sizes are as displayed."""

    path: Path
    width: int
    height: int
    duration_s: float | None
    pixel_aspect: float
    """A pixel's width over its height: 4/3 where 1440x1080 is shown as 1920x1080."""
    orientation: int
    """The display rotation and mirroring, numbered as in EXIF."""
    _is_interlaced: bool = field(repr=False)

    @classmethod
    def open(cls, path: PathLike) -> VideoReader:
        """Read the header and the first frame of the first video stream of `path`."""
        import av

        file = Path(path).expanduser()
        with open_container(file) as container:
            stream = container.streams.video[0]
            duration_s = container.duration / av.time_base if container.duration else None
            if stream.duration and stream.time_base:
                duration_s = float(stream.duration * stream.time_base)
            first_frame = next(filter(None, decode_av_frames(container)), None)
            width, height = stream.codec_context.width, stream.codec_context.height
            aspect, orientation = float(stream.sample_aspect_ratio or 1), _get_orientation(first_frame, file)
            if is_transposed(orientation):
                width, height, aspect = height, width, 1 / aspect
            return cls(
                file, width, height, duration_s, aspect, orientation, bool(first_frame and first_frame.interlaced_frame)
            )

    @property
    def frame_rate_hz(self) -> float | None:
        """The mean rate of the frames' timestamps, which a header may misstate."""
        return self._timeline.frame_rate_hz

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the file's size and first bytes, which identifies it under any name."""
        with translate_read_errors(self.path), self.path.open("rb") as file:
            return f"{hashlib.sha256(file.read(_FINGERPRINT_BYTES)).hexdigest()[:16]}-{self.path.stat().st_size}"

    def count_frames(self) -> int:
        """Return the last frame number plus 1, without decoding. Corrupt frames are included."""
        return self._timeline.frame_count

    def iter_frames(self) -> Iterator[VideoFrame]:
        """Decode every readable frame in order, then log a warning that lists any missing frames."""
        numbers, last_time_s = list[int](), None
        for frame in self._decode_frames():
            numbers.append(frame.number)
            last_time_s = frame.time_s
            yield frame
        if not numbers:
            raise LAA3DError(f"{self.path} holds no frames that can be decoded. Copy it again, or leave it out.")
        missing = np.setdiff1d(np.arange(self.count_frames() if self._timeline.numbers else numbers[-1]), numbers)
        if len(missing):
            runs = np.split(missing, np.flatnonzero(np.diff(missing) > 1) + 1)
            ranges = [f"{run[0]} to {run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
            log_warning(
                f"{self.path} is corrupt and missing {format_count(len(missing), 'frame')}: "
                f"{format_list(ranges, 50)}. The other "
                "frames keep their numbers and times, but may show artifacts up to the next keyframe. Copy it again."
            )
        header_duration_s = self._timeline.header_duration_s or self.duration_s or 0
        min_end_s = header_duration_s - max(1, 2 / (self.frame_rate_hz or 2))
        if last_time_s is not None and max(last_time_s, self._timeline.end_s) < min_end_s:
            log_warning(
                f"{self.path} says that it lasts {header_duration_s:.1f} s, but its frames end at {last_time_s:.1f} s. "
                "If it was cut short, copy it again."
            )

    def sample_frames(self, count: int) -> Iterator[VideoFrame]:
        """Decode `count` evenly spaced frames, or all if there are fewer, by seeking between keyframes."""
        pending = select_evenly_spaced(self.count_frames(), count)
        for frame in self._seek_frames(pending.copy()):
            del pending[0]
            yield frame
        if not pending:
            return
        # Some containers have no timestamps or no index, and seek to the wrong position.
        for frame in self._decode_frames():
            if frame.number >= pending[0]:
                del pending[0]
                yield frame
                if not pending:
                    return

    @cached_property
    def _timeline(self) -> Timeline:
        return read_timeline(self.path, is_interlaced=self._is_interlaced)

    @cached_property
    def _intensity_range(self) -> IntensityRange | None:
        frames = self.sample_frames(REFERENCE_FRAME_COUNT)
        return merge_intensity_ranges([measure_intensity_range(_get_gray_16(frame._av_frame)) for frame in frames])

    def _convert_av_frame(self, av_frame: av.VideoFrame) -> Image:
        if av_frame.format.name.startswith("gray") and av_frame.format.components[0].bits > 8:
            image = as_image(convert_to_8_bit(_get_gray_16(av_frame), self._intensity_range))
        else:
            image = np.asarray(av_frame.to_ndarray(format="rgb24"), np.uint8)
        return apply_orientation(image, self.orientation)

    def _decode_frames(self) -> Iterator[VideoFrame]:
        numbers, previous = self._timeline.numbers, -1
        with open_container(self.path) as container:
            for av_frame in decode_av_frames(container):
                if av_frame is None:
                    previous += not numbers  # without timestamps, each undecodable packet counts as one frame
                elif (number := numbers.get(av_frame.pts, -1) if numbers else previous + 1) > previous:
                    previous = number
                    yield VideoFrame(number, av_frame.time, av_frame, self._convert_av_frame)

    def _seek_frames(self, numbers: list[int]) -> Iterator[VideoFrame]:
        """Decode the frames `numbers`, up to the first that seeking does not find."""
        keyframes, timestamps = self._timeline.seek_points, {n: pts for pts, n in self._timeline.numbers.items()}
        if not keyframes or not timestamps:
            return
        with open_container(self.path) as container:
            av_frames, current_pts = decode_av_frames(container), keyframes[0]
            for number in numbers:
                if (pts := timestamps.get(number)) is None:
                    return
                if (keyframe := keyframes[max(bisect_right(keyframes, pts) - 1, 0)]) > current_pts:
                    container.seek(keyframe, stream=container.streams.video[0])
                    av_frames = decode_av_frames(container)
                av_frame = next(
                    (
                        candidate
                        for candidate in av_frames
                        if candidate and (candidate.pts is None or candidate.pts >= pts)
                    ),
                    None,
                )
                if av_frame is None or av_frame.pts != pts:
                    return
                current_pts = pts
                yield VideoFrame(number, av_frame.time, av_frame, self._convert_av_frame)


def _get_orientation(av_frame: av.VideoFrame | None, path: Path) -> int:
    matrix = None if av_frame is None else av_frame.side_data.get("DISPLAYMATRIX")
    if (orientation := 1 if matrix is None else parse_display_matrix(bytes(matrix))) is None:
        raise LAA3DError(f"The display rotation of {path} is no multiple of 90 degrees. Re-encode it with ffmpeg.")
    return orientation


def _get_gray_16(av_frame: av.VideoFrame) -> AnyArray:
    return av_frame.to_ndarray(format="gray16le")
