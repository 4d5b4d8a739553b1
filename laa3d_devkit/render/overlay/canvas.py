"""Draw anti-aliased lines, polygons and text on an image. Coordinates are pixels in [0, width] x [0, height]."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache

import cv2
import numpy as np
from numpy.typing import NDArray

from laa3d_devkit.media import Image
from laa3d_devkit.render.overlay.colors import Color
from laa3d_devkit.render.overlay.text import get_line_height_px, render_text_mask
from laa3d_devkit.utils.typing import FloatArray

Rect = tuple[int, int, int, int]
"""x1, y1, x2, y2."""

ColoredText = Sequence[tuple[str, Color]]
"""One line of text, as (text, color) segments."""

DARK: Color = (12, 14, 18)
WHITE: Color = (245, 245, 245)
OUTLINE_OPACITY = 0.55

_BORDER_COLOR: Color = (70, 74, 80)
_FRACTION_BITS = 6
_CIRCLE = np.sin(np.arange(16)[:, None] * np.pi / 8 + (0, np.pi / 2))  # cv2.circle draws small circles as diamonds.


class Canvas:
    """An image that is drawn on in place, with line and font sizes that match its resolution."""

    def __init__(self, image: Image, scale: float | None = None) -> None:
        self.image = image
        self.height, self.width = image.shape[:2]
        self.scale = max(self.width, self.height) / 1280 if scale is None else scale
        """1 for an image 1280 pixels wide. Lines and text scale with the image, which is displayed at a fixed width."""
        self.line_px = max(1, round(self.scale))
        self.font_px = max(11, round(13 * self.scale))
        self.gap_px = round(self.font_px * 0.3)
        self.text_panel_height_px = get_line_height_px(self.font_px) + 2 * (self.gap_px // 3)

    def get_region(self, rect: Rect) -> Image:
        """Return a view of the pixels in `rect`, clipped to the image."""
        x1, y1, x2, y2 = rect
        return self.image[max(y1, 0) : max(y2, 0), max(x1, 0) : max(x2, 0)]

    @contextmanager
    def apply_opacity(self, opacity: float, points_px: FloatArray, margin_px: int = 2) -> Iterator[None]:
        """Blend the block's drawing at `opacity`. It must lie within `margin_px` of the bounds of `points_px`."""
        x, y, width, height = cv2.boundingRect(points_px.reshape(-1, 2).astype(np.int32))
        region = self.get_region((x - margin_px, y - margin_px, x + width + margin_px, y + height + margin_px))
        background = region.copy()
        yield
        if region.size:
            cv2.addWeighted(region, opacity, background, 1 - opacity, 0, dst=region)

    def draw_lines(self, segments_px: FloatArray, color: Color, width_px: int) -> None:
        """Draw the (M, 2, 2) `segments_px` in `color`, `width_px` wide."""
        if len(segments_px):
            cv2.polylines(
                self.image, list(_to_fixed_point(segments_px)), False, color, width_px, cv2.LINE_AA, _FRACTION_BITS
            )

    def draw_connector(self, ends_px: FloatArray, color: Color) -> None:
        """Draw a thin line between the (2, 2) `ends_px` in `color`, with a dark outline for contrast."""
        with self.apply_opacity(OUTLINE_OPACITY / 2, ends_px, self.line_px + 3):
            self.draw_lines(ends_px[None], DARK, self.line_px + 1)
        self.draw_lines(ends_px[None], color, self.line_px)

    def draw_border(self, rect: Rect, color: Color) -> None:
        """Draw a border in `color` just outside `rect`, with a dark outline."""
        x1, y1, x2, y2 = rect
        for offset_px, line_color in enumerate([*[color] * self.line_px, _BORDER_COLOR]):
            cv2.rectangle(
                self.image, (x1 - 1 - offset_px, y1 - 1 - offset_px), (x2 + offset_px, y2 + offset_px), line_color
            )

    def draw_dot(self, center_px: FloatArray, radius_px: float, color: Color) -> None:
        """Draw an outlined disc of `radius_px` in `color`, if `center_px` is in the image."""
        if 0 <= center_px[0] <= self.width and 0 <= center_px[1] <= self.height:
            for fill_color, radius in ((DARK, radius_px + 0.6 * self.line_px), (color, radius_px)):
                cv2.fillPoly(
                    self.image, [_to_fixed_point(center_px + radius * _CIRCLE)], fill_color, cv2.LINE_AA, _FRACTION_BITS
                )

    def fill_polygon(self, polygon_px: FloatArray, color: Color, opacity: float) -> None:
        """Fill the (V, 2) `polygon_px` with `color` at `opacity`."""
        with self.apply_opacity(opacity, polygon_px):
            cv2.fillPoly(self.image, [_to_fixed_point(polygon_px)], color, cv2.LINE_AA, _FRACTION_BITS)

    def render_text_panel(self, colored_text: ColoredText) -> Image:
        """Return a read-only image of `colored_text` on a dark background."""
        return _render_text_panel(tuple(colored_text), self.font_px, self.gap_px, self.text_panel_height_px)

    def paste(self, patch: Image, left: int, top: int, opacity: float = 0.86) -> None:
        """Blend `patch` onto the image at (`left`, `top`) with `opacity`, clipped at the right and bottom edges."""
        region = self.get_region((left, top, left + patch.shape[1], top + patch.shape[0]))
        if region.size:
            cv2.addWeighted(patch[: region.shape[0], : region.shape[1]], opacity, region, 1 - opacity, 0, dst=region)


def make_solid_image(width: int, height: int, color: Color) -> Image:
    """Return a (`height`, `width`, 3) image filled with `color`."""
    return np.frombuffer(bytes(color) * width, np.uint8).reshape(1, width, 3).repeat(height, axis=0)


def resize_image(image: Image, width: int, height: int) -> Image:
    """Resize `image` to `width` x `height` with anti-aliasing."""
    interpolation = cv2.INTER_AREA if width < image.shape[1] else cv2.INTER_CUBIC
    return np.asarray(cv2.resize(image, (width, height), interpolation=interpolation))


@lru_cache(maxsize=128)
def _render_text_panel(colored_text: ColoredText, font_px: int, gap_px: int, height_px: int) -> Image:
    masks, spacing_px = [render_text_mask(text, font_px) for text, _ in colored_text], 3 * gap_px
    panel = make_solid_image(
        sum(mask.shape[1] + spacing_px for mask in masks) - spacing_px + 2 * gap_px, height_px, DARK
    )
    left, top = gap_px, gap_px // 3
    for mask, (_, color) in zip(masks, colored_text, strict=True):
        panel[top : top + mask.shape[0], left : left + mask.shape[1]] = _make_color_ramp(color).take(mask, axis=0)
        left += mask.shape[1] + spacing_px
    panel.flags.writeable = False
    return panel


@lru_cache(maxsize=256)
def _make_color_ramp(color: Color) -> Image:
    """Return a (256, 3) lookup table from text coverage to color."""
    return np.linspace(DARK, color, 256).round().astype(np.uint8)


def _to_fixed_point(points_px: FloatArray) -> NDArray[np.int32]:
    """Convert to OpenCV's fixed-point coordinates, whose origin is the center of the first pixel, not its corner."""
    return np.rint((points_px - 0.5) * (1 << _FRACTION_BITS)).astype(np.int32)
