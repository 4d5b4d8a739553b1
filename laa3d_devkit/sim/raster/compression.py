"""The artifacts of H.264 compression."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from fractions import Fraction
from itertools import chain

import av
import numpy as np

from laa3d_devkit.media import Image

CRF_RANGE = (20, 35)
"""The constant rate factors of x264 that the simulator samples from: higher is coarser."""


def compress_frames(images: Iterable[Image], image_size: tuple[int, int], crf: int) -> Iterator[Image]:
    """Encode RGB images of `image_size` (width, height) as H.264 at quality `crf`, and yield them decoded."""
    width, height = image_size
    encoder, decoder = av.CodecContext.create("libx264", "w"), av.CodecContext.create("h264", "r")
    # Chroma subsampling needs even sides.
    encoder.width, encoder.height = width + width % 2, height + height % 2
    encoder.pix_fmt, encoder.time_base = "yuv420p", Fraction(1, 30)
    encoder.options = {"crf": str(crf), "preset": "veryfast", "tune": "zerolatency"}
    encoder.thread_count = decoder.thread_count = 1  # the output of x264 depends on its thread count
    padding = ((0, height % 2), (0, width % 2), (0, 0))
    frames = (av.VideoFrame.from_ndarray(np.pad(image, padding, "edge"), "rgb24") for image in images)
    packets = (packet for frame in chain(frames, [None]) for packet in encoder.encode(frame))
    for packet in chain(packets, [None]):
        for decoded in decoder.decode(packet):
            yield np.ascontiguousarray(decoded.to_ndarray(format="rgb24")[:height, :width], np.uint8)
