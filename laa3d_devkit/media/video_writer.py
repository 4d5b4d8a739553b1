"""Write H.264 and GIF video files."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator
from fractions import Fraction
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from laa3d_devkit.errors import LAA3DError
from laa3d_devkit.media.images import Image, as_image
from laa3d_devkit.utils.atomic import write_file_atomically
from laa3d_devkit.utils.parallel import prefetch_map
from laa3d_devkit.utils.typing import PathLike

if TYPE_CHECKING:
    from av import VideoFrame

VIDEO_SUFFIXES = (".mp4", ".gif")

# OpenCV converts with the BT.601 matrix; without this tag, players assume BT.709 for large frames.
_H264_OPTIONS = {"preset": "ultrafast", "crf": "24", "colorspace": "smpte170m", "color_range": "tv"}
_FRAME_RATE_RANGE_HZ = (0.01, 1000)
_MAX_GIF_RATE_HZ = 50  # a GIF counts hundredths of a second, and browsers play a delay of one as ten
_MAX_PENDING_FRAMES = 3


def write_video(path: PathLike, images: Iterable[Image], frame_rate_hz: float) -> None:
    """Write a video atomically, encoding in a background thread.

    Args:
        path: An .mp4 file (H.264, playable in browsers) or a .gif file.
        images: RGB images of equal size, consumed lazily. H.264 pads an odd width or height by one pixel.
        frame_rate_hz: The playback rate: 0.01 to 1000, or to 50 for a GIF.
    """
    import av

    target, remaining = Path(path).expanduser(), map(as_image, images)
    if target.suffix.lower() not in VIDEO_SUFFIXES:
        raise LAA3DError(f"Cannot write a video whose name ends in {target.suffix!r}. Use .mp4 or .gif.")
    is_gif = target.suffix.lower() == ".gif"
    min_hz, max_hz = _FRAME_RATE_RANGE_HZ[0], _MAX_GIF_RATE_HZ if is_gif else _FRAME_RATE_RANGE_HZ[1]
    if not min_hz <= frame_rate_hz <= max_hz:
        raise LAA3DError(
            f"The frame rate of {target.name} must be from {min_hz} to {max_hz} Hz, not {frame_rate_hz:g}. "
            "Set one with --fps (frame_rate_hz=)."
        )
    if (first_image := next(remaining, None)) is None:
        raise LAA3DError(f"There are no images to write to {target}.")
    frames = (_convert_to_palette_frames if is_gif else _convert_to_yuv_frames)(
        _check_equal_sizes(first_image, remaining)
    )
    rate, options = Fraction(float(frame_rate_hz)).limit_denominator(1001), {} if is_gif else {"movflags": "faststart"}
    try:
        with (
            write_file_atomically(target) as temporary_path,
            av.open(str(temporary_path), "w", target.suffix.lower()[1:], options) as container,
        ):
            stream = (
                container.add_stream("gif", rate)
                if is_gif
                else container.add_stream("libx264", rate, options=dict(_H264_OPTIONS))
            )
            first_frame, codec = next(frames), stream.codec_context
            codec.width, codec.height, codec.pix_fmt = first_frame.width, first_frame.height, first_frame.format.name
            flushed = chain([first_frame], frames, [None])
            deque(
                prefetch_map(lambda frame: container.mux(stream.encode(frame)), flushed, 1, _MAX_PENDING_FRAMES),
                maxlen=0,
            )
    except av.FFmpegError as error:
        raise LAA3DError(f"{target} cannot be written as a video: {error}.") from error


def _check_equal_sizes(first_image: Image, remaining_images: Iterable[Image]) -> Iterator[Image]:
    for index, image in enumerate(chain([first_image], remaining_images)):
        if image.shape != first_image.shape:
            raise LAA3DError(
                f"A video's images must have one size, but image {index} is {image.shape[1]}x{image.shape[0]} "
                f"and the first is {first_image.shape[1]}x{first_image.shape[0]}. Write them to a directory instead."
            )
        yield image


def _convert_to_yuv_frames(images: Iterable[Image]) -> Iterator[VideoFrame]:
    import av
    import cv2

    for image in images:
        bottom_padding, right_padding = image.shape[0] % 2, image.shape[1] % 2
        padded = (
            cv2.copyMakeBorder(image, 0, bottom_padding, 0, right_padding, cv2.BORDER_REPLICATE)
            if bottom_padding or right_padding
            else image
        )
        yield av.VideoFrame.from_ndarray(np.asarray(cv2.cvtColor(padded, cv2.COLOR_RGB2YUV_I420), np.uint8), "yuv420p")


def _convert_to_palette_frames(images: Iterable[Image]) -> Iterator[VideoFrame]:
    """Quantize each image to its own palette, because a global palette would need all images in memory."""
    import av
    import PIL.Image

    for image in images:
        # Unlike a median cut, an octree keeps the colors of thin lines.
        indexed = PIL.Image.fromarray(image).quantize(256, PIL.Image.Quantize.FASTOCTREE)
        argb = np.full((256, 4), 255, np.uint8)
        rgb = np.reshape(indexed.getpalette() or [], (-1, 3))
        argb[: len(rgb), 1:] = rgb
        yield av.VideoFrame.from_ndarray((np.asarray(indexed), argb), "pal8")  # type: ignore[arg-type]
