"""Procedural tree and grass sprites. Each is premultiplied RGBA, lit from the upper left."""

from __future__ import annotations

import math

import cv2
import numpy as np

from laa3d_devkit.geometry.vectors import norm, stack_components
from laa3d_devkit.media import Image
from laa3d_devkit.sim.sampling import Rng, choose_uniform
from laa3d_devkit.sim.scenery.noise import TILE_SIZE
from laa3d_devkit.utils.typing import AnyArray, FloatArray

_TO_LIGHT = np.array([-0.5, -0.75, 0.43])
_BARK_COLOR = (58, 48, 40)


def _make_canvas() -> Image:
    return np.zeros((TILE_SIZE, TILE_SIZE, 4), np.uint8)


def _draw_polylines(canvas: Image, points: FloatArray, color: tuple[float, ...], width_px: float) -> None:
    """Draw lines through `points` (N, P, 2), which are fractions of the canvas size."""
    lines = list(np.round(points * TILE_SIZE * 16).astype(np.int32))
    cv2.polylines(canvas, lines, False, (*color, 255), max(round(width_px), 1), shift=4)


def _draw_leaves(canvas: Image, points: FloatArray, colors: FloatArray) -> None:
    """Draw a leaf at each of `points` (N, 3), back to front."""
    order = np.argsort(points[:, 2])
    x, y = np.clip(points[order, :2] * TILE_SIZE, 2, TILE_SIZE - 4).astype(int).T
    leaf_rgba = np.column_stack([np.clip(colors[order], 0, 255), np.full(len(x), 255)]).astype(np.uint8)
    canvas[y[:, None] + [0, 0, 1, 1, 1, 2], x[:, None] + [0, 1, -1, 0, 1, 0]] = leaf_rgba[:, None]


def _sample_directions(rng: Rng, *shape: int) -> FloatArray:
    vectors = rng.normal(size=(*shape, 3))
    return vectors / norm(vectors)[..., None]


def draw_broadleaf(rng: Rng, trunk_fraction: float = 0.2) -> Image:
    """Draw a crown of leaf clusters above a trunk that is `trunk_fraction` of the height."""
    canvas = _make_canvas()
    lobes = _sample_directions(rng, 14, 1) * rng.uniform(0.35, 0.72, (14, 1, 1))
    clumps = (lobes + _sample_directions(rng, 14, 9) * rng.uniform(0.1, 0.27, (14, 9, 1))).reshape(-1, 1, 3)
    outward = _sample_directions(rng, len(clumps), 190)
    leaves = clumps + outward * rng.uniform(0.02, 0.15, (len(clumps), 190, 1)) * [1.15, 0.75, 1]
    light = 0.72 + 0.3 * leaves @ _TO_LIGHT + 0.24 * outward @ _TO_LIGHT + rng.normal(0, 0.1, leaves.shape[:2])
    colors = light[..., None] * (np.array([84, 104, 52]) + rng.normal(0, [7, 5, 3], (len(clumps), 1, 3)))
    low, high = leaves.min(axis=(0, 1)), leaves.max(axis=(0, 1))

    def normalize_points(points: FloatArray) -> FloatArray:
        return np.asarray(0.02 + (points - low) / (high - low) * [0.96, 0.98 - trunk_fraction, 1]).reshape(-1, 3)

    fork = [0.5, 0.92 - trunk_fraction]
    _draw_polylines(canvas, np.array([[fork, tip] for tip in normalize_points(lobes)[:, :2]]), _BARK_COLOR, 4)
    _draw_polylines(canvas, np.array([[[0.5, 1], fork]]), _BARK_COLOR, 15)
    _draw_leaves(canvas, normalize_points(leaves), colors.reshape(-1, 3))
    return canvas


def draw_conifer(rng: Rng) -> Image:
    """Draw drooping branches around a straight trunk."""
    canvas = _make_canvas()
    _draw_polylines(canvas, np.array([[[0.5, 1], [0.5, 0.08]]]), _BARK_COLOR, 9)
    depth_from_top, azimuth_rad = rng.random((190, 1)) ** 0.75, rng.uniform(0, 2 * np.pi, (190, 1))
    branch_fraction = rng.random((190, 130))
    radius = branch_fraction * (0.02 + 0.42 * depth_from_top**0.85) * rng.uniform(0.55, 1.05, depth_from_top.shape)
    droop = rng.exponential(0.009, branch_fraction.shape)
    x = 0.5 + radius * np.cos(azimuth_rad) + rng.normal(0, 0.012, branch_fraction.shape) * (0.3 + depth_from_top)
    y = 0.015 + 0.8 * depth_from_top + radius * (0.34 - 0.2 * branch_fraction) + droop
    light = (
        0.5
        + branch_fraction * (0.45 - 0.25 * np.cos(azimuth_rad))
        - 12 * droop
        + rng.normal(0, 0.08, branch_fraction.shape)
    )
    _draw_leaves(
        canvas, stack_components(x, y, radius * np.sin(azimuth_rad)).reshape(-1, 3), light.reshape(-1, 1) * [62, 84, 56]
    )
    return canvas


def draw_bare_tree(rng: Rng, is_birch: bool) -> Image:
    """Draw a leafless tree by recursive branching."""
    stem = stack_components(0.5 + np.cumsum(rng.normal(0, 0.004, 12)), np.linspace(1, 0.14, 12))
    height = rng.uniform(0.28 if is_birch else 0.2, 1, 34)
    starts = stack_components(*(np.interp(height, np.linspace(0, 1, 12), stem[:, axis]) for axis in (0, 1)))
    lean = rng.choice([-1, 1], 34) * rng.uniform(0.3, 1.2, 34) * (1.3 - height)
    length = 0.25 * (1.25 - height)
    levels = []
    for _ in range(4):
        ends = np.clip(starts + stack_components(np.sin(lean), -0.7 * np.cos(lean)) * length[:, None], 0.01, 0.99)
        levels.append(np.stack([starts, ends], axis=1))
        parent = np.repeat(np.arange(len(starts)), 4)
        starts = starts[parent] + (ends - starts)[parent] * rng.uniform(0.35, 1, (len(parent), 1))
        lean, length = 0.9 * lean[parent] + rng.normal(0, 0.6, len(parent)), 0.56 * length[parent]
    canvas = _make_canvas()
    _draw_polylines(canvas, np.concatenate(levels[2:]), (104, 88, 80), 1)
    canvas = np.asarray(canvas * 0.62, np.uint8)  # twigs are thinner than a texel
    _draw_polylines(canvas, levels[1], (86, 74, 66), 1)
    _draw_polylines(canvas, levels[0], (78, 68, 60), 2)
    for i in range(11):
        _draw_polylines(canvas, stem[None, i : i + 2], (176, 168, 156) if is_birch else (78, 68, 58), 11 - 0.9 * i)
    return canvas


def draw_grass(rng: Rng) -> Image:
    """Draw a tuft of gray blades, which the polygon's color tints."""
    canvas = _make_canvas()
    for shade in (90, 115, 140, 170):
        base_x, lean = rng.normal(0.5, 0.15, (150, 1)), rng.normal(0, 0.07, (150, 1))
        height = np.linspace(0, 1, 5) * rng.uniform(0.2, 1, (150, 1)) * np.exp(-6 * (base_x - 0.5) ** 2)
        _draw_polylines(
            canvas, stack_components(np.clip(base_x + lean * height**2, 0.01, 0.99), 1 - 0.97 * height), (shade,) * 3, 1
        )
    return canvas


def draw_grove(rng: Rng, trees: list[Image]) -> Image:
    """Draw 26 of `trees` in one sprite for distant forest. It is displayed with an aspect ratio of 4:1."""
    canvas: AnyArray = np.zeros((TILE_SIZE, TILE_SIZE, 4), np.float32)
    thumbnails = [cv2.resize(tree, (TILE_SIZE // 7, TILE_SIZE), interpolation=cv2.INTER_AREA) for tree in trees]
    for index in range(26):
        left = int(rng.integers(TILE_SIZE - TILE_SIZE // 7))
        height = int(TILE_SIZE * rng.uniform(0.65, 1) * (0.6 + 0.4 * math.sin(math.pi * (left / TILE_SIZE + 0.07))))
        cropped_rows = height // 6  # undergrowth hides the stems
        tree = cv2.resize(choose_uniform(rng, thumbnails), (TILE_SIZE // 7, height))[:-cropped_rows].astype(np.float32)
        tree[..., :3] *= rng.uniform(0.7, 1) + 0.007 * index
        background = canvas[-len(tree) :, left : left + TILE_SIZE // 7]
        background += tree - background * tree[..., 3:] / 255
    return canvas.astype(np.uint8)
