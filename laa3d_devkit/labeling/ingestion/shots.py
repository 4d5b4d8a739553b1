"""Extract a video's frames and detect shot boundaries in one decoding pass."""

from __future__ import annotations

from bisect import bisect_right
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import cv2

from laa3d_devkit.errors import LAA3DError
from laa3d_devkit.media import Image, encode_image
from laa3d_devkit.media.video_reader import VideoReader
from laa3d_devkit.utils.imports import import_optional
from laa3d_devkit.utils.parallel import map_in_threads
from laa3d_devkit.utils.text import show_progress

CUT_THRESHOLD = 5.0
"""PySceneDetect's default of 15 misses cuts between two sky backgrounds."""

_SAMPLE_SIZE_PX = (512, 288)
_MIN_SHOT_FRAMES = 10  # prevents a flash from becoming a shot
_JPEG_QUALITY = 95
_WRITE_BATCH_SIZE = 8


@dataclass(frozen=True)
class ExtractedFrame:
    """A video frame that was written to disk."""

    number: int
    """Zero-based index in the video."""
    time_s: float | None
    path: Path
    width: int
    height: int


class _CutDetector:
    """Detects frames whose difference from the previous frame far exceeds that of their neighbors."""

    def __init__(self, threshold: float) -> None:
        self._scenedetect = import_optional("scenedetect", "labeling")
        self._detector = self._scenedetect.AdaptiveDetector(min_content_val=threshold, min_scene_len=_MIN_SHOT_FRAMES)
        self.numbers: list[int] = []

    def process_frame(self, number: int, image: Image) -> None:
        # Averaging is fast only by an integer factor, so the frame is first sampled at twice the size.
        halved = cv2.resize(cv2.resize(image, _SAMPLE_SIZE_PX), None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
        small = cv2.cvtColor(halved, cv2.COLOR_RGB2BGR)
        cuts = self._detector.process_frame(self._scenedetect.FrameTimecode(number, fps=1.0), small)
        self.numbers += [cut.frame_num for cut in cuts]


def extract_shots(
    video: VideoReader, output_directory: Path, every: int, cut_threshold: float | None
) -> list[list[ExtractedFrame]]:
    """Write every `every`th frame of `video` to `output_directory`, grouped by shot; one if `cut_threshold` is None."""
    cuts = None if cut_threshold is None else _CutDetector(cut_threshold)
    extracted_frames: list[ExtractedFrame] = []
    pending: list[tuple[Path, Image]] = []

    def flush_pending() -> None:
        output_directory.mkdir(parents=True, exist_ok=True)  # a temporary directory: no atomic writes needed
        map_in_threads(lambda item: item[0].write_bytes(encode_image(item[1], ".jpg", _JPEG_QUALITY)), pending)
        pending.clear()

    for frame in show_progress(video.iter_frames(), f"Reading {video.path.name}", video.count_frames(), "frame"):
        if cuts is not None:
            cuts.process_frame(frame.number, frame.image)
        if frame.number % every == 0:
            height, width = frame.image.shape[:2]
            extracted_frames.append(
                ExtractedFrame(frame.number, frame.time_s, output_directory / f"{frame.number:06d}.jpg", width, height)
            )
            pending.append((extracted_frames[-1].path, frame.image))
        if len(pending) == _WRITE_BATCH_SIZE:
            flush_pending()
    flush_pending()
    if not extracted_frames:
        raise LAA3DError(f"No frame of {video.path} that --every {every} selects can be decoded. Copy it again.")
    starts = [] if cuts is None else cuts.numbers
    return [
        list(shot) for _, shot in groupby(extracted_frames, lambda extracted: bisect_right(starts, extracted.number))
    ]
