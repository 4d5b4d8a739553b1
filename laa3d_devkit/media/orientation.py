"""The eight display orientations of images and videos, numbered as in EXIF. 1 is the pixels as stored."""

from __future__ import annotations

import numpy as np

from laa3d_devkit.utils.typing import AnyArray

# By EXIF orientation: transpose, then mirror left to right, then mirror top to bottom.
_OPERATIONS = {
    1: (False, False, False),
    2: (False, True, False),
    3: (False, True, True),
    4: (False, False, True),
    5: (True, False, False),
    6: (True, True, False),
    7: (True, True, True),
    8: (True, False, True),
}
ORIENTATIONS = tuple(_OPERATIONS)


def is_transposed(orientation: int) -> bool:
    """Return whether `orientation` swaps width and height."""
    return _OPERATIONS[orientation][0]


def apply_orientation(image: AnyArray, orientation: int) -> AnyArray:
    """Return the stored `image` as it is displayed, in contiguous memory."""
    transpose, mirror_x, mirror_y = _OPERATIONS[orientation]
    image = image.swapaxes(0, 1) if transpose else image
    return np.ascontiguousarray(image[:: -1 if mirror_y else 1, :: -1 if mirror_x else 1])


def parse_display_matrix(data: bytes) -> int | None:
    """Return the orientation of FFmpeg's display matrix, or None if it rotates by no multiple of 90 degrees."""
    (a, b), (c, d) = np.frombuffer(data, np.int32, 9).reshape(3, 3)[:2, :2].tolist()
    if min(abs(a), abs(b)) > 0.02 * max(abs(a), abs(b)):
        return None
    operations = (True, c < 0, b < 0) if abs(b) > abs(a) else (False, a < 0, d < 0)
    return next(orientation for orientation, candidate in _OPERATIONS.items() if candidate == operations)
