"""The mipmapped texture atlas of the scenery, generated once per process."""

from __future__ import annotations

from enum import IntEnum
from functools import cache

import cv2
import numpy as np

from laa3d_devkit.media import Image
from laa3d_devkit.sim.sampling import Rng, make_rng
from laa3d_devkit.sim.scenery import foliage
from laa3d_devkit.sim.scenery.noise import TILE_SIZE, make_noise_tile
from laa3d_devkit.utils.typing import AnyArray

FACADE_BAY_COUNT = 8
"""The number of window columns and rows in a facade texture."""


class Texture(IntEnum):
    """The first atlas row of each texture type. A texel value of 128 leaves the polygon's color unchanged."""

    # Noise, which tiles.
    SMOOTH = 0
    SOIL = 1
    ROCK = 2
    WATER = 3
    # Patterns, which tile.
    RIBBED = 4
    FACADE = 5
    NIGHT_FACADE = 9
    # Sprites, which have holes.
    BROADLEAF = 13
    CONIFER = 16
    BARE = 19
    BUSH = 22
    GRASS = 23
    GROVE = 24
    """Of broadleaf, conifer and bare trees, in that order."""
    GLOW = 27


FACADE_STYLE_COUNT = Texture.NIGHT_FACADE - Texture.FACADE
TREE_VARIANT_COUNT = Texture.CONIFER - Texture.BROADLEAF

# Left, top, right and bottom of the glass in a bay: flats, offices, a curtain wall, and a house.
_WINDOWS = ((14, 16, 50, 46), (2, 20, 63, 48), (2, 3, 63, 54), (21, 18, 43, 46))


def _make_opaque_texture(values: AnyArray) -> Image:
    """Convert brightness factors around 1, (H, W) or (H, W, 3), to an RGBA texture."""
    rgba = np.full((TILE_SIZE, TILE_SIZE, 4), 255, np.uint8)
    rgba[..., :3] = np.clip(values.reshape(TILE_SIZE, TILE_SIZE, -1) * 128, 0, 255)
    return rgba


def _make_facade(rng: Rng, window: tuple[int, int, int, int], dirt: AnyArray, is_night: bool) -> Image:
    bay = TILE_SIZE // FACADE_BAY_COUNT
    wall = np.repeat(1 + 0.03 * dirt[..., None], 3, axis=2)
    wall[::bay] *= 0.8
    left, top, right, bottom = window
    for story in wall.reshape(FACADE_BAY_COUNT, bay, FACADE_BAY_COUNT, bay, 3):
        for cell in story.swapaxes(0, 1):
            cell[top - 2 : bottom + 3, left - 2 : right + 2] *= 1.15
            glass = cell[top:bottom, left:right]
            glass[:] = np.array([0.36, 0.42, 0.48]) * rng.uniform(0.6, 1.35)
            if rng.random() < 0.35:
                glass[: rng.integers(bottom - top)] = rng.uniform(0.6, 0.95)  # a blind
            if is_night and rng.random() < 0.3:
                glass[:] = np.array([14, 11.5, rng.uniform(6, 11)]) * rng.uniform(0.35, 1)
            glass[:3] *= 0.6
            glass[:, (right - left) // 2] = 0.8
    # At night the texture is dark except for lit windows, and the polygon's color is not dimmed.
    return _make_opaque_texture(wall * 0.16 if is_night else wall)


def _generate_textures(rng: Rng) -> list[Image]:
    fine_noise, coarse_noise = make_noise_tile(rng, (2, 256), 1.05), make_noise_tile(rng, (6, 256), 1.3)
    soil = 1 + 0.06 * fine_noise[..., None] + coarse_noise[..., None] * np.array([0.026, 0.012, 0.014])
    cracks = np.abs(make_noise_tile(rng, (4, 200), 1.35)) ** 0.6
    rock = 0.85 + 0.18 * cracks + 0.06 * fine_noise
    water = 1 + 0.075 * make_noise_tile(rng, (2, 128), 0.6, stretch=2)
    ribs = 1 + 0.025 * coarse_noise + 0.1 * np.tanh(3 * np.sin(np.arange(TILE_SIZE) * np.pi / 8))
    textures = [_make_opaque_texture(values) for values in (1 + 0.03 * fine_noise, soil, rock, water, ribs)]
    textures += [_make_facade(rng, window, fine_noise, is_night) for is_night in (False, True) for window in _WINDOWS]
    species = [
        [foliage.draw_broadleaf(rng, trunk) for trunk in (0.08, 0.15, 0.24)],
        [foliage.draw_conifer(rng) for _ in range(TREE_VARIANT_COUNT)],
        [foliage.draw_bare_tree(rng, is_birch) for is_birch in (True, True, False)],
    ]
    textures += [tree for trees in species for tree in trees]
    textures += [foliage.draw_broadleaf(rng, trunk_fraction=-0.02), foliage.draw_grass(rng)]
    textures += [foliage.draw_grove(rng, trees) for trees in species]
    radius = np.hypot(*np.meshgrid(*[np.linspace(-1, 1, TILE_SIZE)] * 2))
    glow = np.minimum(1.5 * np.exp(-50 * radius**2) + 0.3 * np.maximum(1 - radius, 0) ** 3, 1)
    return [*textures, np.repeat((255 * glow[..., None]).astype(np.uint8), 4, axis=2)]


@cache
def build_atlas() -> AnyArray:
    """Return one row per texture: its RGBA texels as uint32, followed by those of each mipmap level."""
    rows = []
    for texture in _generate_textures(make_rng(0, "textures")):
        levels: list[AnyArray] = [texture]
        while len(levels[-1]) > 1:
            levels.append(cv2.resize(levels[-1], None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA))
        rows.append(np.concatenate([level.reshape(-1) for level in levels]).view("<u4"))
    return np.array(rows)
