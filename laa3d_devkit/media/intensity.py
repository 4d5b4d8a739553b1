"""Conversion of images with more than 8 bits per channel, such as radiometric thermal ones, to 8 bits."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from laa3d_devkit.utils.typing import AnyArray

IntensityRange = tuple[float, float]
"""The values that become 0 and 255."""

REFERENCE_FRAME_COUNT = 16
"""How many evenly spaced frames determine the intensity range of a sequence."""

_FULL_RANGE = (0.0, 65535.0)
_MAX_14_BIT = 2**14 - 1


def merge_intensity_ranges(ranges: Sequence[IntensityRange]) -> IntensityRange | None:
    """Return the smallest range that contains all `ranges`, or None if there are none."""
    return (min(low for low, _ in ranges), max(high for _, high in ranges)) if ranges else None


def measure_intensity_range(image: AnyArray) -> IntensityRange:
    """Return the range of `image`, (height, width) or (height, width, 3). Stuck pixels do not widen it."""
    values = image[np.isfinite(image)]
    minimum, low, high, maximum = np.percentile(values, [0, 0.1, 99.9, 100]) if values.size else np.zeros(4)
    is_color = image.ndim == 3 and bool(np.any(image[..., 0] != image[..., 1]))
    if image.dtype == np.uint16 and (high - low > _MAX_14_BIT or (is_color and low > _MAX_14_BIT)):
        return _FULL_RANGE  # an exposed photograph, whose tones are kept
    # One integer step never becomes more than one gray level, which would amplify noise.
    min_span = 255 if image.dtype.kind in "iu" else 0
    margin = max((high - low) / 2, min_span) or np.inf
    low, high = max(minimum, low - margin), min(maximum, high + margin)
    padding = max(min_span - (high - low), 0) / 2
    return low - padding, high + padding


def convert_to_8_bit(image: AnyArray, intensity_range: IntensityRange | None) -> NDArray[np.uint8]:
    """Map `intensity_range` linearly to 0..255. An image that lies mostly outside it is mapped by its own range."""
    low, high = intensity_range or measure_intensity_range(image)
    if np.mean((image < low) | (image > high)) > 0.5:
        low, high = measure_intensity_range(image)
    levels = (image.astype(np.float32) - low) * (255 / ((high - low) or 1))
    return np.asarray(np.nan_to_num(levels).clip(0, 255).round(), np.uint8)
