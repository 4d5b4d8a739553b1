"""Parse the `image_size` option."""

from __future__ import annotations

import re

from laa3d_devkit.errors import LAA3DError

ImageSize = tuple[int, int]


def parse_image_size(size: ImageSize | str | None) -> ImageSize | None:
    """Return (width, height) from a pair or a string such as `1920x1080`."""
    if size is None:
        return None
    text = "x".join(map(str, size)) if isinstance(size, tuple | list) else str(size)
    match = re.fullmatch(r"\s*([1-9]\d{0,5})\s*[xX*,\N{MULTIPLICATION SIGN}]\s*([1-9]\d{0,5})\s*", text)
    if match is None:
        raise LAA3DError(f"The image size {size!r} must be a width and a height in pixels, such as 1920x1080.")
    return int(match[1]), int(match[2])
