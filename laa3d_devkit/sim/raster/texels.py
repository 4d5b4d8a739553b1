"""Texture lookups. A texel is packed into one integer with 16 bits per channel, so one multiply blends all four."""

from __future__ import annotations

import numpy as np

from laa3d_devkit.sim.jit import compile_inline
from laa3d_devkit.sim.scenery.noise import TILE_SIZE
from laa3d_devkit.utils.typing import AnyArray

_MAX_LEVEL = TILE_SIZE.bit_length() - 1
_LOW_BYTES = 0x00FF00FF00FF00FF
_LEVEL_STARTS = np.cumsum([0, *((TILE_SIZE >> level) ** 2 for level in range(_MAX_LEVEL))])
_TEXELS_PER_TEXTURE = int(_LEVEL_STARTS[-1]) + 1


@compile_inline
def _expand_to_16_bit(packed_rgba: int) -> int:
    return (packed_rgba | packed_rgba << 24) & _LOW_BYTES


@compile_inline
def blend_texels(first: int, second: int, weight: int) -> int:
    """Interpolate from `first` to `second` by `weight` / 256."""
    return ((first << 8) + (second - first) * weight + 0x0080008000800080) >> 8 & _LOW_BYTES


@compile_inline
def unpack_channels(texel: int) -> tuple[int, int, int, int]:
    """Return red, green, blue and alpha, from 0 to 255."""
    return texel & 255, texel >> 32 & 255, texel >> 16 & 255, texel >> 48


@compile_inline
def locate_mipmap(texture: int, lod: int) -> tuple[int, int]:
    """Return the offset in the flat atlas and the level of a mipmap. `lod` is the level in 256ths."""
    level = min(max(lod >> 8, 0), _MAX_LEVEL)
    return texture * _TEXELS_PER_TEXTURE + _LEVEL_STARTS[level], level


@compile_inline
def _read_texel(atlas: AnyArray, index: int) -> int:
    return int(np.int64(atlas[np.uint64(index)]))  # unsigned, to skip the test for a negative index


@compile_inline
def sample_bilinear(atlas: AnyArray, mip: tuple[int, int], u: int, v: int, tiled: bool) -> int:
    """Sample the mipmap `mip` at `u`, `v`, which are in 256ths of a level-0 texel."""
    start, level = mip
    last, row_bits = (TILE_SIZE >> level) - 1, _MAX_LEVEL - level
    x, y = (u >> level) - 128, (v >> level) - 128
    if not tiled:
        x, y = min(max(x, 0), last << 8), min(max(y, 0), last << 8)
    left, right = x >> 8 & last, ((x >> 8) + 1) & last
    top, bottom = start + ((y >> 8 & last) << row_bits), start + ((((y >> 8) + 1) & last) << row_bits)
    a, b = _read_texel(atlas, top + left), _read_texel(atlas, top + right)
    c, d = _read_texel(atlas, bottom + left), _read_texel(atlas, bottom + right)
    if not (tiled or a | b | c | d):
        return 0
    return blend_texels(
        blend_texels(_expand_to_16_bit(a), _expand_to_16_bit(b), x & 255),
        blend_texels(_expand_to_16_bit(c), _expand_to_16_bit(d), x & 255),
        y & 255,
    )
