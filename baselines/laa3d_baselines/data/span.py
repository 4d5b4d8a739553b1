"""Scale boxes about the camera, which preserves their projections."""

from __future__ import annotations

from laa3d_devkit import Boxes
from laa3d_devkit.utils.typing import FloatArray


def scale_to_span(boxes: Boxes, span_m: FloatArray | float) -> Boxes:
    """Scale the center, size and `range_std_m` of each of `boxes`, so that its longest side is `span_m`."""
    scale = span_m / boxes.size.max(axis=1)
    return boxes.replace(
        center=boxes.center * scale[:, None],
        size=boxes.size * scale[:, None],
        range_std_m=None if boxes.range_std_m is None else boxes.range_std_m * scale,
    )
