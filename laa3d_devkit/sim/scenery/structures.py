"""Add buildings, cars, masts, power lines, fences and lamps to a scene."""

from __future__ import annotations

from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from laa3d_devkit.geometry.vectors import norm, stack_components
from laa3d_devkit.sim.math_utils import UP, azimuth_to_direction
from laa3d_devkit.sim.sampling import choose_uniform
from laa3d_devkit.sim.scenery.polygons import (
    compute_billboard_corners,
    compute_right_vectors,
    compute_strip_corners,
    make_polygons,
    make_rods,
)
from laa3d_devkit.sim.scenery.scene_builder import SceneBuilder
from laa3d_devkit.sim.scenery.textures import FACADE_BAY_COUNT, FACADE_STYLE_COUNT, Texture
from laa3d_devkit.utils.typing import FloatArray

Vector3 = tuple[float, float, float]

# fmt: off
_WALL_COLORS = np.array([
    [0.72, 0.7, 0.66], [0.8, 0.79, 0.76], [0.55, 0.55, 0.55], [0.68, 0.61, 0.5], [0.5, 0.33, 0.26],
    [0.42, 0.46, 0.5], [0.62, 0.58, 0.53], [0.7, 0.58, 0.38], [0.45, 0.22, 0.18], [0.33, 0.35, 0.38],
])
# fmt: on
_ROOF_COLORS = np.array(
    [[0.47, 0.27, 0.2], [0.25, 0.25, 0.27], [0.38, 0.37, 0.36], [0.36, 0.25, 0.21], [0.55, 0.55, 0.56]]
)
_STEEL, _WOOD, _WHITE = (0.5, 0.51, 0.52), (0.36, 0.3, 0.24), (0.85, 0.85, 0.85)
_CAR_COLORS = np.array([[0.85] * 3, [0.6] * 3, [0.35] * 3, [0.15] * 3, [0.55, 0.14, 0.12], [0.16, 0.24, 0.42]])
# The center's x, whether the sides are painted, and length, width and height at the bottom and at the top.
_CAR_TIERS: list[tuple[float, bool, Vector3, Vector3]] = [
    (1.35, False, (0.4, 1.78, 0), (0.68, 1.78, 0.27)),
    (-1.3, False, (0.4, 1.78, 0), (0.68, 1.78, 0.27)),
    (0, True, (4.1, 1.72, 0.24), (4.35, 1.8, 0.62)),
    (0, True, (4.35, 1.8, 0.62), (3.9, 1.62, 0.93)),
    (-0.35, False, (3.0, 1.6, 0.93), (1.7, 1.25, 1.43)),
]
_BAY_M = 3.1


def _add_faces(
    scene: SceneBuilder, corners: FloatArray, color: FloatArray, distance_m: ArrayLike, texture: ArrayLike
) -> None:
    """Add one-sided faces whose `corners` start at the lower left. Textures repeat an integer number of bays."""
    bottom_edge, up = corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 1]
    normals = np.cross(bottom_edge, up)
    shaded_color = scene.weather.shade_diffuse(color, normals / norm(normals)[:, None])
    textures = np.broadcast_to(texture, len(corners))
    if scene.weather.is_night:
        windowed = textures >= Texture.FACADE
        shaded_color[windowed], textures = 0.5, textures + windowed * FACADE_STYLE_COUNT
    bays, stories = (np.maximum(np.round(norm(edge) / _BAY_M), 1) for edge in (bottom_edge, up))
    uv = stack_components(bays[:, None] * [0, 1, 1], stories[:, None] * [1, 1, 0])
    uv = (uv + scene.rng.integers(FACADE_BAY_COUNT, size=(len(uv), 1, 2))) / FACADE_BAY_COUNT
    shaded = shaded_color[:, None] * np.array([0.9, 0.9, 1])[:, None]  # less of the sky reaches the foot of a wall
    scene.add_polygons(make_polygons(corners, shaded, distance_m, textures, uv, one_sided=True))


def _list_box_sides(front: FloatArray, right: FloatArray) -> list[tuple[FloatArray, FloatArray]]:
    """Return, per side of a box, the vector from the box's center to the side's, and from there to its right end."""
    return [(front, -right), (-front, right), (right, front), (-right, -front)]


def _add_blocks(
    scene: SceneBuilder,
    base_positions: FloatArray,
    forward: FloatArray,
    size_m: FloatArray,
    texture: ArrayLike,
    gabled: bool,
    sort_offset_m: float = 0,
) -> None:
    rng, count = scene.rng, len(base_positions)
    length, width, height = size_m.T[..., None]
    front, right, top = forward * length / 2, compute_right_vectors(forward) * width / 2, base_positions + height * UP
    distance = norm(base_positions[:, :2]) + sort_offset_m
    wall = _WALL_COLORS[rng.integers(len(_WALL_COLORS), size=count)] * rng.uniform(0.85, 1.1, (count, 1))
    roof = _ROOF_COLORS[rng.integers(0 if gabled else 1, len(_ROOF_COLORS), size=count)] * rng.uniform(
        0.85, 1.1, (count, 1)
    )
    for outward, along in _list_box_sides(front, right):
        _add_faces(
            scene, compute_strip_corners(base_positions + outward, top + outward, along), wall, distance, texture
        )
        if not gabled:  # a parapet
            _add_faces(
                scene,
                compute_strip_corners(top + outward - 0.4 * UP, top + outward, along),
                0.8 * wall,
                distance - 0.001,
                Texture.SMOOTH,
            )
    if not gabled:
        _add_faces(scene, compute_strip_corners(top - front, top + front, right), roof, distance, Texture.SOIL)
        return
    ridge = top + width * rng.uniform(0.2, 0.45, (count, 1)) * UP
    for side in (1, -1):
        eaves = ridge + 1.1 * (top + side * right - ridge)
        _add_faces(
            scene, compute_strip_corners(eaves, ridge, 1.05 * side * front), roof, distance - 0.001, Texture.RIBBED
        )
        gable = np.stack([top + side * right, top - side * right, ridge, ridge], axis=1) + side * front[:, None]
        _add_faces(scene, gable, wall, distance, Texture.SMOOTH)


def add_buildings(
    scene: SceneBuilder, base_positions: FloatArray, forward: FloatArray, size_m: FloatArray, building_type: str
) -> None:
    """Add houses, sheds or towers of `size_m` (N, 3), whose length lies along the unit vectors `forward`."""
    rng = scene.rng
    keep_mask = scene.compute_placement_mask(base_positions, norm(size_m[:, :2]) / 2, size_m[:, 2] + 4)
    base_positions = base_positions[keep_mask]
    forward = np.broadcast_to(forward, (len(keep_mask), 3))[keep_mask]
    size_m = size_m[keep_mask]
    styles: dict[str, ArrayLike] = {
        "tower": Texture.FACADE + rng.integers(3, size=len(base_positions)),
        "house": Texture.FACADE + 3,
    }
    _add_blocks(
        scene,
        base_positions,
        forward,
        size_m,
        styles.get(building_type, Texture.RIBBED),
        gabled=building_type != "tower",
    )
    scene.add_shadows(base_positions, size_m[:, :2].mean(axis=1), size_m[:, 2] + 3, Texture.SMOOTH)

    # Chimneys, elevator housings and antennas on the skyline are hard negatives for a drone detector.
    is_near = norm(base_positions) < 1200
    base_positions, forward, size_m = base_positions[is_near], forward[is_near], size_m[is_near]
    top = base_positions + size_m[:, 2:] * UP
    if building_type == "tower":
        housing = size_m * [1, 1, 0] * rng.uniform(0.2, 0.55, size_m.shape) + rng.uniform(2, 4, (len(top), 1)) * UP
        _add_blocks(scene, top, forward, housing, Texture.RIBBED, gabled=False, sort_offset_m=-0.01)
    top += forward * size_m[:, :1] * rng.uniform(-0.4, 0.4, (len(top), 1))
    if building_type == "tower":
        scene.add_polygons(
            make_rods(top, top + rng.uniform(2, 11, (len(top), 1)) * UP, 0.22, scene.shade_upright(_STEEL, top))
        )
    else:
        flue = top + 0.3 * size_m[:, 1:2] * UP
        scene.add_polygons(make_rods(flue - UP, flue + 1.7 * UP, 0.5, scene.shade_upright(_ROOF_COLORS[3], top)))


def add_scattered_buildings(scene: SceneBuilder, base_positions: FloatArray, building_type: str) -> None:
    """Add houses or sheds with random orientations."""
    angle_rad = scene.rng.uniform(0, np.pi, len(base_positions))
    low, high = ((9, 7, 3), (15, 10, 6.5)) if building_type == "house" else ((14, 9, 4), (40, 18, 8))
    add_buildings(
        scene,
        base_positions,
        azimuth_to_direction(angle_rad),
        scene.rng.uniform(low, high, (len(base_positions), 3)),
        building_type,
    )


def add_cars(scene: SceneBuilder, base_positions: FloatArray, forward: FloatArray) -> None:
    """Add parked cars, modeled as tapering tiers over two axles."""
    base_positions = base_positions[scene.compute_placement_mask(base_positions, 2.4, 1.5)]
    paint = _CAR_COLORS[scene.rng.integers(len(_CAR_COLORS), size=len(base_positions))]
    outline = np.array([[1, -1], [1, 1], [-1, 1], [-1, -1]]) / 2
    corners, colors, tops = [], [], []
    for x, painted, *levels in _CAR_TIERS:
        low, high = (
            (outline * [length, width] + stack_components(x, 0)) @ [forward, -compute_right_vectors(forward)] + z * UP
            for length, width, z in levels
        )
        corners += [*np.stack([low, np.roll(low, -1, axis=0), np.roll(high, -1, axis=0), high], axis=1), high]
        colors += [paint if painted else np.full_like(paint, 0.15)] * 4 + [paint]
        tops += [high[0, 2]] * 5
    distance = norm(base_positions[:, :2]) - np.c_[tops]  # seen from above, a higher tier hides a lower one
    faces = (np.array(corners)[:, None] + base_positions[:, None]).reshape(-1, 4, 3)
    _add_faces(scene, faces, np.concatenate(colors), distance.ravel(), Texture.SMOOTH)


def _add_bar_structures(
    scene: SceneBuilder, base_positions: FloatArray, height_m: FloatArray, bars: ArrayLike, color: ArrayLike
) -> None:
    """Add a structure at each base position. `bars` has rows x1, z1, x2, z2, width, as fractions of `height_m`."""
    x1, z1, x2, z2, width = np.transpose(bars)[..., None]
    right, up = (compute_right_vectors(base_positions) * height_m[:, None])[:, None], (UP * height_m[:, None])[:, None]
    start, end = ((base_positions[:, None] + x * right + z * up).reshape(-1, 3) for x, z in ((x1, z1), (x2, z2)))
    scene.add_polygons(make_rods(start, end, np.outer(height_m, width).ravel(), scene.shade_upright(color, start)))


def _build_lattice(base: float, top: float, panel_count: int) -> list[list[float]]:
    """Return the bars of a tapering truss."""
    z, x = np.linspace(0, 1, panel_count + 1), np.linspace(base, top, panel_count + 1)
    braces = [[s * x[i], z[i], -s * x[i + 1], z[i + 1], 0.0025] for i in range(panel_count) for s in (1, -1)]
    return [*braces, *([s * base, 0, s * top, 1, 0.005] for s in (1, -1))]


def _sample_thin_structures(
    scene: SceneBuilder, base_positions: FloatArray, height_m: tuple[float, float], radius_ratio: float
) -> tuple[FloatArray, FloatArray]:
    height = scene.rng.uniform(*height_m, len(base_positions))
    keep_mask = scene.compute_placement_mask(base_positions, radius_ratio * height, height, thin=True)
    return base_positions[keep_mask], height[keep_mask]


def add_lamps(scene: SceneBuilder, points: FloatArray, size_m: float, color: ArrayLike = (1, 0.82, 0.55)) -> None:
    """Add glowing lights at night. Their size grows with distance, so that distant ones cover a few pixels."""
    if scene.weather.is_night:
        size = size_m + 0.006 * norm(points)
        corners = compute_billboard_corners(points - size[:, None] / 2 * UP, size, size)
        scene.add_polygons(make_polygons(corners, np.divide(color, 2), norm(points[:, :2]) - 1, Texture.GLOW))


def add_masts(scene: SceneBuilder, base_positions: FloatArray) -> None:
    """Add radio masts with antennas."""
    base_positions, height = _sample_thin_structures(scene, base_positions, (22, 60), 0.05)
    antennas = [[x, z, x, z + 0.05, 0.011] for x in (-0.028, 0.028) for z in (0.8, 0.92)]
    arms = [[-0.028, z, 0.028, z, 0.003] for z in (0.825, 0.945)]
    _add_bar_structures(
        scene,
        base_positions,
        height,
        [*_build_lattice(0.035, 0.012, 16), *antennas, *arms, [0, 1, 0, 1.1, 0.003]],
        _STEEL,
    )
    add_lamps(scene, base_positions + height[:, None] * UP, 1.5, (1, 0.2, 0.12))


def add_poles(scene: SceneBuilder, base_positions: FloatArray) -> None:
    """Add poles of one random type: flagpoles, antennas, floodlights, weather stations or signs."""
    heights_m, bars = choose_uniform(
        scene.rng,
        (
            ((8, 14), [[0, 0.99, 0, 1.005, 0.02]]),
            ((6, 14), [[-w, z, w, z, 0.003] for w, z in ((0.07, 0.97), (0.05, 0.92), (0.09, 0.8))]),
            ((9, 20), [[-0.06, 1, 0.06, 1, 0.008], *([x, 1, x, 1.03, 0.028] for x in (-0.05, 0, 0.05))]),
            (
                (4, 10),
                [[-0.08, 0.9, 0.08, 0.9, 0.007], [-0.08, 0.9, -0.08, 0.96, 0.018], [0.08, 0.87, 0.08, 0.93, 0.03]],
            ),
            ((2.2, 3.2), [[0, 0.8, 0, 1, 0.18]]),
        ),
    )
    base_positions, height = _sample_thin_structures(scene, base_positions, heights_m, 0.08)
    _add_bar_structures(
        scene,
        base_positions,
        height,
        [[0, 0, 0, 0.6, 0.014], [0, 0.6, 0, 1, 0.009], *bars],
        choose_uniform(scene.rng, (_STEEL, _WHITE, _WOOD)),
    )


def add_street_lamps(scene: SceneBuilder, base_positions: FloatArray) -> None:
    base_positions, height = _sample_thin_structures(scene, base_positions, (7, 9), 0.15)
    _add_bar_structures(
        scene,
        base_positions,
        height,
        [[0, 0, 0, 0.96, 0.016], [0, 0.96, 0.12, 1, 0.01], [0.1, 1, 0.19, 1, 0.02]],
        _STEEL,
    )
    add_lamps(scene, base_positions + height[:, None] * (UP + 0.15 * compute_right_vectors(base_positions)), 2.5)


def add_wind_turbines(scene: SceneBuilder, base_positions: FloatArray) -> None:
    for base_position in base_positions:
        angle_rad = scene.rng.uniform(0, 2.1) + np.arange(3) * 2 * np.pi / 3
        blades = [
            [0, 1, k * np.sin(a), 1 + k * np.cos(a), w] for a in angle_rad for k, w in ((0.3, 0.024), (0.55, 0.012))
        ]
        _add_bar_structures(
            scene,
            *_sample_thin_structures(scene, base_position[None], (70, 100), 0.55),
            [[0, 0, 0, 1, 0.036], *blades],
            _WHITE,
        )


def add_cranes(scene: SceneBuilder, base_positions: FloatArray) -> None:
    jib = [[-0.2, 0.9, 0.65, 0.9, 0.012], [0, 1, 0.45, 0.9, 0.003], [0, 1, -0.2, 0.9, 0.003]]
    loads = [[-0.18, 0.85, -0.18, 0.9, 0.05], [0.4, 0.9, 0.4, 0.6, 0.002]]
    _add_bar_structures(
        scene,
        *_sample_thin_structures(scene, base_positions, (45, 90), 0.65),
        [*_build_lattice(0.015, 0.015, 24), *jib, *loads],
        (0.75, 0.55, 0.15),
    )


class _WireLineSpec(NamedTuple):
    """Posts with wires between them. `bars`, `hooks` and `sag` are fractions of the height."""

    post_count: int
    spacing_m: float
    height_m: tuple[float, float]
    bars: list[list[float]]
    hooks: list[tuple[float, float]]
    sag: float
    wire_width_m: float
    color: tuple[float, float, float]


_POST, _CROSSBAR = [0, 0, 0, 1, 0.03], [-0.11, 0.93, 0.11, 0.93, 0.013]
_PYLON = [*_build_lattice(0.1, 0.01, 9), *([-0.2, z, 0.2, z, 0.009] for z in (0.72, 0.86))]
_WIRE_LINE_SPECS = {
    "fence": _WireLineSpec(81, 3, (1.2, 2.6), [_POST], [(0, 0.35), (0, 0.65), (0, 0.95)], 0, 0.006, _WOOD),
    "telephone": _WireLineSpec(19, 45, (8, 10), [_POST, _CROSSBAR], [(-0.1, 0.95), (0.1, 0.95)], 0.08, 0.02, _WOOD),
    "power": _WireLineSpec(19, 230, (30, 45), _PYLON, list(product((-0.2, 0.2), (0.7, 0.84))), 0.17, 0.06, _STEEL),
}


def add_wire_line(scene: SceneBuilder, point: FloatArray, line_type: str) -> None:
    """Add a straight fence, telephone line or power line through `point`."""
    spec = _WIRE_LINE_SPECS[line_type]
    heading, height_m = scene.rng.uniform(0, np.pi), scene.rng.uniform(*spec.height_m)
    along_m = (np.arange(spec.post_count) - spec.post_count // 2) * spec.spacing_m
    base_positions = scene.project_to_terrain(point + np.outer(along_m, azimuth_to_direction(heading)))
    keep_mask = scene.compute_placement_mask(base_positions, 0.2 * height_m, height_m, thin=True)
    _add_bar_structures(scene, base_positions[keep_mask], np.full(keep_mask.sum(), height_m), spec.bars, spec.color)
    can_attach = ~scene.is_in_view(base_positions, 0.2 * height_m) | keep_mask
    spans = np.flatnonzero(can_attach[:-1] & can_attach[1:] & (keep_mask[:-1] | keep_mask[1:]))
    x, z = np.transpose(spec.hooks)[..., None, None]
    hooks = base_positions + height_m * (x * compute_right_vectors(base_positions) + z * UP)
    t = np.linspace(0, 1, 9 if spec.sag else 2)[:, None]
    curves = hooks[:, spans, None] * (1 - t) + hooks[:, spans + 1, None] * t
    curves -= 4 * spec.sag * height_m * t * (1 - t) * UP
    starts, ends = curves[:, :, :-1].reshape(-1, 3), curves[:, :, 1:].reshape(-1, 3)
    scene.add_polygons(make_rods(starts, ends, spec.wire_width_m, scene.shade_horizontal((0.2, 0.2, 0.2))))
