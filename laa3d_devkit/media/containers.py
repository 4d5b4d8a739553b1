"""Demux video containers: packet timestamps, frame numbers, and decoding that continues after corrupt data."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from laa3d_devkit.errors import LAA3DError
from laa3d_devkit.media.corruption import detect_corruption
from laa3d_devkit.utils.files import translate_read_errors
from laa3d_devkit.utils.typing import IntArray

if TYPE_CHECKING:
    import av
    from av.container import InputContainer

_MAX_REORDER_DISTANCE = 32  # in frames; a larger one is a timestamp reset
_MAX_UNVERIFIED_RATE_HZ = 240  # a higher header rate that no timestamps confirm is a time base
_RATE_TOLERANCE = 0.001
# sortdts reads an AVI by its index, so that a corrupt chunk does not shift the later timestamps.
# genpts fills in the timestamps that an MPEG program stream omits.
_FORMAT_FLAGS = {".avi": "+sortdts", ".mpg": "+genpts", ".mpeg": "+genpts"}


@dataclass(frozen=True)
class Timeline:
    """Frame timing read from a video's packets without decoding. Timestamps are in the stream's time base."""

    numbers: dict[int | None, int]
    """The frame number of each timestamp. Empty if timestamps do not identify the frames."""
    seek_points: list[int]
    """The keyframes' timestamps, in order. Empty if the container cannot seek by them."""
    frame_count: int
    frame_rate_hz: float | None
    end_s: float
    """The last timestamp of any stream, because audio may be longer than the video."""
    header_duration_s: float | None
    """For AVI, whose duration FFmpeg shortens when the file is truncated."""


@contextmanager
def open_container(path: Path) -> Iterator[InputContainer]:
    """Open a file that has a video stream, and convert FFmpeg's errors to `LAA3DError`."""
    import av

    error_message = f"{path} is not a readable video or image. Copy it again, or convert it to .mp4."
    with translate_read_errors(path):
        path.open("rb").close()
    options: dict[str, Any] = {"container_options": {"fflags": _FORMAT_FLAGS.get(path.suffix.lower(), "0")}}
    if int(av.__version__.partition(".")[0]) < 19:  # later releases accept any metadata, and have no such parameter
        options["metadata_errors"] = "replace"
    try:
        # FFmpeg would take the start of a relative name such as "12:30.mp4" for a protocol.
        with av.open(str(path.absolute()), **options) as container:
            if not container.streams.video or container.streams.video[0].codec_context is None:
                raise LAA3DError(error_message)
            yield container
    except av.FFmpegError as error:
        raise LAA3DError(error_message) from error


def decode_av_frames(container: InputContainer) -> Iterator[av.VideoFrame | None]:
    """Decode the first video stream from the current position. Yield None for each undecodable packet."""
    import av

    is_avi, pending_timestamps = _is_avi(container), deque[int | None]()
    is_reordered = container.streams.video[0].codec_context.has_b_frames
    for packet in container.demux(video=0):
        if is_avi:
            packet.pts = packet.dts
        try:
            av_frames = packet.decode()
        except av.FFmpegError:
            yield None
            continue
        if is_avi and is_reordered and packet.size:
            pending_timestamps.append(packet.dts)
        for av_frame in av_frames:
            if isinstance(av_frame, av.VideoFrame):
                av_frame.pts = pending_timestamps.popleft() if pending_timestamps else av_frame.pts
                yield av_frame


def read_timeline(path: Path, *, is_interlaced: bool) -> Timeline:
    """Demux all packets. If `is_interlaced`, a packet may hold one field, so its timestamp identifies no frame."""
    timestamps, keyframes, extents = list[int | None](), list[int](), list[tuple[int, int]]()
    end_s, is_corrupt, keyframe_offset, last_offset = 0.0, False, 0, 0
    with open_container(path) as container:
        stream, is_avi, format_name = container.streams.video[0], _is_avi(container), container.format.name
        for packet in container.demux():
            if not packet.size:
                continue
            pts = packet.dts if is_avi else packet.pts
            end_s = max(end_s, float((pts or 0) * (packet.time_base or 0)))
            last_offset = packet.pos or last_offset  # frames that share a container packet have no offset
            extents.append((packet.pos or 0, packet.size))
            if packet.stream_index == stream.index and not packet.is_discard:
                is_corrupt |= packet.is_corrupt
                timestamps.append(pts)
                if packet.is_keyframe and pts is not None:
                    keyframes.append(pts)
                    keyframe_offset = keyframe_offset or last_offset
        tick_s, header_rate_hz = float(stream.time_base or 0), float(stream.average_rate or stream.guessed_rate or 0)
        header_duration_s = stream.frames * tick_s if is_avi else None
    corruption = detect_corruption(path, format_name, extents, keyframe_offset)
    is_corrupt |= corruption.is_corrupt
    valid_timestamps = np.array([pts for pts in timestamps if pts is not None], np.int64)
    sorted_timestamps, order = np.unique(valid_timestamps, return_index=True)
    is_complete = len(sorted_timestamps) == len(timestamps) > 0
    if not is_complete or np.abs(order - np.arange(len(order))).max() > _MAX_REORDER_DISTANCE:
        rate_hz = header_rate_hz if 0 < header_rate_hz <= _MAX_UNVERIFIED_RATE_HZ else None
        return Timeline({}, [], len(timestamps), rate_hz, end_s, header_duration_s)
    if format_name in ("mpegts", "mpeg") and keyframes:
        # A recording of a stream starts between keyframes.
        sorted_timestamps = sorted_timestamps[sorted_timestamps >= keyframes[0]]
    numbers = _assign_frame_numbers(sorted_timestamps, is_corrupt=is_corrupt)
    rate_hz = _choose_rate_hz(numbers[-1], float(sorted_timestamps[-1] - sorted_timestamps[0]) * tick_s, header_rate_hz)
    if corruption.is_start_lost and rate_hz:
        numbers = [number + round(sorted_timestamps[0] * tick_s * rate_hz) for number in numbers]
    if is_interlaced and rate_hz and rate_hz > 45:  # no interlaced format has over 30 frames per second
        return Timeline({}, [], (numbers[-1] + 2) // 2, rate_hz / 2, end_s, header_duration_s)
    by_timestamp = dict(zip(sorted_timestamps.tolist(), numbers, strict=True))
    seek_points = [] if is_avi else sorted(keyframes)
    return Timeline(by_timestamp, seek_points, numbers[-1] + 1, rate_hz, end_s, header_duration_s)


def _is_avi(container: InputContainer) -> bool:
    """Return whether the container is AVI, which stores decoding timestamps only."""
    return container.format.name == "avi"


def _assign_frame_numbers(timestamps: IntArray, *, is_corrupt: bool) -> list[int]:
    """Assign frame numbers to ascending `timestamps`. A long interval means lost frames only if `is_corrupt`."""
    intervals = np.diff(timestamps)
    if not is_corrupt or not len(intervals):
        return list(range(len(timestamps)))
    # Timestamps are rounded, such as to 33 and 34 ms, so the period is a mean.
    period = intervals[intervals < 1.5 * np.median(intervals)].mean()
    return [0, *np.maximum(np.round(intervals / period), 1).astype(int).cumsum().tolist()]


def _choose_rate_hz(interval_count: int, span_s: float, header_rate_hz: float) -> float | None:
    """Return `header_rate_hz`, which is exact, if it agrees with the timestamps, and else their mean rate."""
    if not span_s:
        return header_rate_hz if 0 < header_rate_hz <= _MAX_UNVERIFIED_RATE_HZ else None
    tolerance_s = 0.001 + _RATE_TOLERANCE * span_s  # Matroska rounds to milliseconds
    is_confirmed = header_rate_hz and abs(interval_count / header_rate_hz - span_s) <= tolerance_s
    return header_rate_hz if is_confirmed else interval_count / span_s
