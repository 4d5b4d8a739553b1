"""Rasterize text to coverage masks, with fallback fonts for scripts that the default font does not cover."""

from __future__ import annotations

from contextlib import suppress
from functools import cache, lru_cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from laa3d_devkit.errors import log_warning

Mask = NDArray[np.uint8]

# Chinese, Japanese and Korean on Linux, macOS and Windows. Pillow searches the system font directories for these.
_SYSTEM_FONTS = (
    "NotoSansCJK-Regular.ttc",
    "wqy-microhei.ttc",
    "DroidSansFallbackFull.ttf",
    "Arial Unicode.ttf",
    "msyh.ttc",
    "malgun.ttf",
)
_NO_GLYPH = "\U0010ffff"


def get_line_height_px(size_px: int) -> int:
    """Return the mask height for the font size `size_px`."""
    return round(size_px * 1.3)


def render_text_mask(text: str, size_px: int) -> Mask:
    """Rasterize one line of `text` at `size_px`. Masks are cached per word, since words recur across frames."""
    space = np.zeros((get_line_height_px(size_px), round(size_px * 0.3)), np.uint8)
    masks = [mask for word in text.split() for mask in (space, _render_word_mask(word, size_px))]
    return np.concatenate(masks[1:] or [space], axis=1)


@lru_cache(maxsize=4096)
def _render_word_mask(word: str, size_px: int) -> Mask:
    font = _load_font(_find_default_font(), size_px)
    if word.isascii() or _has_glyphs(font, word):
        return _rasterize_word(word, font)
    for path in _find_fallback_fonts():
        if _has_glyphs(fallback_font := _load_font(path, size_px), word):
            return _rasterize_word(word, fallback_font)
    _warn_missing_glyphs("".join(character for character in word if not _has_glyphs(font, character)))
    # Escaped code points keep names distinguishable, unlike replacement glyphs.
    return _rasterize_word(word.encode("ascii", "backslashreplace").decode(), font)


@cache
def _warn_missing_glyphs(characters: str) -> None:
    """Warn once per distinct set of `characters`."""
    log_warning(
        f"No font here can write {characters!r}, so it shows as code points. Install Noto Sans CJK or Arial Unicode."
    )


def _rasterize_word(word: str, font: ImageFont.FreeTypeFont) -> Mask:
    size_px = int(font.size)
    image = Image.new("L", (int(font.getlength(word)) + 1, get_line_height_px(size_px)))
    ImageDraw.Draw(image).text((0, size_px), word, 255, font, anchor="ls")
    return np.asarray(image)


def _has_glyphs(font: ImageFont.FreeTypeFont, word: str) -> bool:
    missing_glyph = _rasterize_word(_NO_GLYPH, font)
    return not any(np.array_equal(_rasterize_word(character, font), missing_glyph) for character in set(word))


@lru_cache(maxsize=32)
def _load_font(path: str, size_px: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(path, size_px)


@cache
def _find_default_font() -> str:
    """Return the path of Matplotlib's DejaVu Sans without importing Matplotlib."""
    spec = find_spec("matplotlib")
    path = Path((spec and spec.origin) or "").parent / "mpl-data" / "fonts" / "ttf" / "DejaVuSans.ttf"
    return str(path) if path.is_file() else path.name  # Linux distributions use the system copy.


@cache
def _find_fallback_fonts() -> list[str]:
    paths = []
    for name in _SYSTEM_FONTS:
        with suppress(OSError):
            paths.append(str(ImageFont.truetype(name).path))
    return paths
