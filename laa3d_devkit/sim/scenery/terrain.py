"""Add ground, roads and vegetation to a scene."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from laa3d_devkit.geometry.vectors import norm, stack_components
from laa3d_devkit.sim.math_utils import azimuth_to_direction, compute_smoothstep
from laa3d_devkit.sim.scenery.polygons import (
    compute_billboard_corners,
    compute_right_vectors,
    compute_strip_corners,
    make_ground_patches,
    make_polygons,
)
from laa3d_devkit.sim.scenery.scene_builder import SceneBuilder
from laa3d_devkit.sim.scenery.textures import TREE_VARIANT_COUNT, Texture
from laa3d_devkit.sim.scenery.weather import Rgb
from laa3d_devkit.utils.typing import FloatArray

ASPHALT_COLOR = (0.36, 0.36, 0.37)

_TREE_LINE_M = 330
_SQUARE = np.array([[-1, -1, 0], [1, -1, 0], [1, 1, 0], [-1, 1, 0.0]])
_CROP_COLORS = np.array(
    [
        [0.3, 0.36, 0.19],
        [0.36, 0.39, 0.23],
        [0.24, 0.31, 0.18],
        [0.56, 0.5, 0.36],
        [0.39, 0.34, 0.28],
        [0.46, 0.45, 0.26],
    ]
)
_SPECIES = [Texture.BROADLEAF, Texture.CONIFER, Texture.BARE]


def add_ground_plane(scene: SceneBuilder, color: ArrayLike) -> None:
    """Add flat ground that extends to the horizon."""
    scene.add_polygons(make_ground_patches(60_000 * _SQUARE[None], scene.shade_horizontal(color), 0, Texture.SOIL, 9.0))


def add_hills(
    scene: SceneBuilder,
    lowland_color: ArrayLike,
    forest_color: ArrayLike,
    rock_color: Rgb | None = None,
    snow_m: float = np.inf,
) -> None:
    """Add the terrain as a polar mesh with patches of `lowland_color` and `forest_color`, and `rock_color` if steep."""
    terrain = scene.terrain
    half_angle_rad = float(scene.view_extent.compute_half_angle_rad(terrain.plain_radius_m))
    # A long lens sees a narrow wedge, which needs fewer spokes and more rings to keep its cells square.
    narrowness = min(max(0.5 / half_angle_rad, 1), 6) ** 0.5
    ring_count, spoke_count = (int(120 * narrowness), 190 / narrowness) if terrain.rugged else (26, 110)
    distance = np.geomspace(terrain.plain_radius_m, terrain.plain_radius_m + 7000 + 6 * terrain.height_m, ring_count)
    azimuth = scene.view_extent.azimuth_rad + half_angle_rad * np.linspace(
        -1, 1, int(spoke_count * max(1, half_angle_rad))
    )
    points = stack_components(distance[:, None] * np.cos(azimuth), distance[:, None] * np.sin(azimuth), 0)
    points[..., 2] = height = terrain.compute_height_m(points)
    normals = np.cross(np.gradient(points, axis=0), np.gradient(points, axis=1))
    normals /= norm(normals)[..., None]

    def blend_colors(base_color: ArrayLike, overlay_color: ArrayLike, fraction: FloatArray) -> FloatArray:
        return np.asarray(np.add(base_color, np.subtract(overlay_color, base_color) * fraction[..., None]))

    detail_noise = scene.compute_ground_noise(points, 170)
    color = blend_colors(
        lowland_color,
        forest_color,
        compute_smoothstep(scene.compute_ground_noise(points, 700) + 0.4 * detail_noise + height / 40, -0.1, 0.4),
    )
    if rock_color is not None:
        rock_weight = 3 * (1 - normals[..., 2]) + height / terrain.height_m + 0.1 * detail_noise
        color = blend_colors(color, rock_color, compute_smoothstep(rock_weight, 0.7, 1.1))
        snow_weight = height / snow_m + 1.2 * (normals[..., 2] - 0.8) + 0.06 * detail_noise
        color = blend_colors(color, (0.88, 0.9, 0.93), compute_smoothstep(snow_weight, 0.95, 1.05))
    color = scene.weather.shade_diffuse(color, normals).reshape(-1, 3)

    # Cull vertices that nearer rings occlude or that are level with the ground plane.
    slope = (height - scene.view_extent.camera_positions[:, 2].max()) / distance[:, None]
    is_visible = (slope > np.maximum.accumulate(slope) - 0.004) & (height > 0.3)
    ring, spoke = np.nonzero(is_visible[:-1, :-1] | is_visible[1:, :-1] | is_visible[:-1, 1:] | is_visible[1:, 1:])
    step = len(azimuth)
    corners = ((ring * step + spoke)[:, None] + [0, step, step + 1, step + 1, 0, step + 1, 1, 1]).reshape(-1, 4)
    faces = points.reshape(-1, 3)[corners]
    uv = (faces[:, :3, :2] + 0.3 * faces[:, :3, 2:]) / 260
    # A ring is drawn after the trees that stand on it.
    scene.add_polygons(make_polygons(faces, color[corners[:, :3]], distance[ring + 1].repeat(2), Texture.ROCK, uv))


def sample_grid(scene: SceneBuilder, cell_m: tuple[float, float], far_m: float) -> tuple[FloatArray, FloatArray]:
    """Return the centers (N, 3) of the visible cells of a randomly rotated grid, and its edge vectors (2, 3)."""
    angle_rad = scene.rng.uniform(0, np.pi)
    edges = (
        np.array([[np.cos(angle_rad), np.sin(angle_rad), 0], [-np.sin(angle_rad), np.cos(angle_rad), 0]])
        * np.c_[[*cell_m]]
    )
    steps = [np.arange(-far_m // size, far_m // size + 1) + scene.rng.random() for size in cell_m]
    centers = stack_components(steps[0][:, None], steps[1]).reshape(-1, 2) @ edges
    return centers[(norm(centers) < far_m) & scene.is_in_view(centers, np.hypot(*cell_m))], edges


def compute_cell_corners(centers: FloatArray, edges: FloatArray, fraction: float) -> FloatArray:
    """Return the corners (N, 4, 3) of a grid's cells, scaled by `fraction`."""
    return np.asarray(centers[:, None] + _SQUARE[:, :2] @ edges * fraction / 2)


def add_fields(scene: SceneBuilder, hedge_fraction: float) -> None:
    """Add crop fields with tractor tracks, and trees along `hedge_fraction` of their borders."""
    rng = scene.rng
    centers, edges = sample_grid(scene, (rng.uniform(70, 160), rng.uniform(140, 320)), 2000)
    color = scene.shade_horizontal(
        _CROP_COLORS[rng.integers(len(_CROP_COLORS), size=len(centers))] * rng.uniform(0.85, 1.1, (len(centers), 1))
    )
    scene.add_polygons(make_ground_patches(compute_cell_corners(centers, edges, 0.975), color, 1, Texture.SOIL, 7.0))
    near = norm(centers) < 500
    lines = (centers[near, None] + np.linspace(-0.42, 0.42, 9)[:, None] * edges[0]).reshape(-1, 3)
    tracks = compute_strip_corners(
        lines - 0.47 * edges[1], lines + 0.47 * edges[1], 0.35 * compute_right_vectors(edges[1])
    )
    scene.add_polygons(
        make_ground_patches(tracks, color[near].repeat(9, axis=0) * [0.9, 0.8, 0.8], 2, Texture.SOIL, 7.0)
    )
    for side, along in (edges, edges[::-1]):
        borders = centers[rng.random(len(centers)) < hedge_fraction] + side / 2
        base_positions = borders[:, None] + rng.uniform(-0.5, 0.5, (len(borders), int(norm(along) / 6), 1)) * along
        add_trees(scene, scene.project_to_terrain(base_positions.reshape(-1, 3)), (4, 17))


def add_strip(
    scene: SceneBuilder, path: FloatArray, width_m: float, color: ArrayLike, layer: float, texture: Texture
) -> None:
    """Add a road or a river along `path` (P, 3). `color` is already shaded."""
    half_width = compute_right_vectors(np.gradient(path, axis=0)) * width_m / 2
    left, right = path - half_width, path + half_width
    scene.add_polygons(
        make_ground_patches(np.stack([left[:-1], right[:-1], right[1:], left[1:]], axis=1), color, layer, texture, 14.0)
    )


def sample_winding_path(scene: SceneBuilder, point: FloatArray, amplitude_m: float) -> FloatArray:
    """Sample a path (P, 3) of several kilometers through `point`."""
    heading = scene.rng.uniform(0, np.pi)
    direction = azimuth_to_direction(heading)
    distance_m = 60 * np.sinh(np.linspace(-4.6, 4.6, 161))
    lateral_offset_m = amplitude_m * np.sin(distance_m / (4 * amplitude_m + scene.rng.uniform(80, 200)))
    return np.asarray(
        point * [1, 1, 0]
        + np.outer(distance_m, direction)
        + np.outer(lateral_offset_m, compute_right_vectors(direction))
    )


def add_road(scene: SceneBuilder, path: FloatArray, paved: bool = True) -> None:
    """Add a road with shoulders and markings if `paved`, or else a dirt track."""
    add_strip(scene, path, 8.5 if paved else 3.5, scene.shade_horizontal((0.5, 0.46, 0.37)), 5, Texture.SOIL)
    if paved:
        for width_m, color, layer in ((6.6, (0.7, 0.7, 0.68), 6), (6.3, ASPHALT_COLOR, 7), (0.14, (0.7, 0.7, 0.66), 8)):
            add_strip(scene, path, width_m, scene.shade_horizontal(color), layer, Texture.SMOOTH)


def _add_plants(
    scene: SceneBuilder,
    base_positions: FloatArray,
    width_m: FloatArray,
    height_m: FloatArray,
    texture: ArrayLike,
    tint: ArrayLike,
) -> None:
    keep_mask = scene.compute_placement_mask(base_positions, 0.4 * width_m, height_m)
    tints = np.multiply(
        tint, scene.rng.uniform(0.75, 1.15, (len(base_positions), 1)) * scene.rng.normal(1, 0.035, base_positions.shape)
    )
    base_positions, width_m, height_m = base_positions[keep_mask], width_m[keep_mask], height_m[keep_mask]
    textures = np.broadcast_to(texture, len(keep_mask))[keep_mask]
    # Sprites are lit from the left, so most are flipped where the sun is on the right.
    flip = np.where(
        compute_right_vectors(base_positions) @ scene.weather.to_sun + scene.rng.normal(0, 0.4, len(base_positions))
        > 0,
        -1,
        1,
    )
    color = scene.shade_upright(tints[keep_mask] / 2, base_positions)
    scene.add_polygons(
        make_polygons(
            compute_billboard_corners(base_positions, width_m * flip, height_m),
            color,
            norm(base_positions[:, :2]),
            textures,
        )
    )
    is_tall = height_m > 1.2
    scene.add_shadows(base_positions[is_tall], width_m[is_tall], height_m[is_tall], textures[is_tall])


def _sample_species(scene: SceneBuilder, base_positions: FloatArray, conifer_fraction: float) -> FloatArray:
    """Sample 0 (broadleaf), 1 (conifer) or 2 (bare) for each position, with spatial correlation."""
    is_conifer = scene.compute_ground_noise(base_positions, 230) + scene.rng.normal(0, 0.6, len(base_positions)) < 5 * (
        conifer_fraction - 0.5
    )
    return np.where(is_conifer, 1, 2 if scene.is_winter else 0)


def add_trees(
    scene: SceneBuilder, base_positions: FloatArray, height_m: tuple[float, float], conifer_fraction: float = 0.2
) -> None:
    """Add one tree sprite at each of `base_positions` (N, 3)."""
    species = _sample_species(scene, base_positions, conifer_fraction).astype(int)
    height = scene.rng.uniform(*height_m, len(base_positions))
    width = height * np.array([0.85, 0.48, 0.62])[species] * scene.rng.uniform(0.8, 1.2, len(base_positions))
    texture = np.array(_SPECIES)[species] + scene.rng.integers(TREE_VARIANT_COUNT, size=len(base_positions))
    _add_plants(scene, base_positions, width, height, texture, 1.0)


def add_forest(scene: SceneBuilder, cover_fraction: float, near_m: float, conifer_fraction: float = 0.4) -> None:
    """Cover `cover_fraction` of the ground beyond `near_m` with forest: single trees nearby, grove sprites far away."""

    def select_forest_points(points: FloatArray) -> FloatArray:
        return points[
            (scene.compute_ground_noise(points, 700) > 4.5 * (0.5 - cover_fraction)) & (points[:, 2] < _TREE_LINE_M)
        ]

    if near_m < 450:
        add_trees(scene, select_forest_points(scene.sample_by_density(150, near_m, 450)), (11, 23), conifer_fraction)
    for per_hectare, start_m, end_m in ((9, max(near_m, 450), 1100), (1.6, 1100, 3000)):
        base_positions = select_forest_points(scene.sample_by_density(per_hectare, start_m, end_m))
        height = scene.rng.uniform(17, 27, len(base_positions))
        # On a slope, lower a grove to its lowest end, so that no part floats above the ground.
        end_heights_m = [
            scene.terrain.compute_height_m(
                base_positions + side * height[:, None] * compute_right_vectors(base_positions)
            )
            for side in (-2, 0, 2)
        ]
        lowered_positions = stack_components(
            base_positions[:, 0], base_positions[:, 1], np.maximum(np.min(end_heights_m, axis=0) - 4, 0)
        )
        _add_plants(
            scene,
            lowered_positions,
            4 * height,
            height,
            Texture.GROVE + _sample_species(scene, base_positions, conifer_fraction),
            0.95,
        )


def add_bushes(
    scene: SceneBuilder, base_positions: FloatArray, height_m: tuple[float, float], dry: bool = False
) -> None:
    height = scene.rng.uniform(*height_m, len(base_positions))
    tint = (1.25, 0.95, 1.2) if dry or scene.is_winter else 1.0
    _add_plants(
        scene, base_positions, height * scene.rng.uniform(1.2, 2.2, len(base_positions)), height, Texture.BUSH, tint
    )


def add_grass_tufts(scene: SceneBuilder, color: ArrayLike, per_hectare: float = 9000) -> None:
    """Add grass sprites in front of the camera if it is near the ground."""
    if scene.view_extent.camera_positions[:, 2].min() < 6 and scene.view_extent.elevations_rad[0] < 0:
        base_positions = scene.sample_by_density(per_hectare, 6, 70)
        base_positions = base_positions[
            scene.compute_ground_noise(base_positions, 17) > norm(base_positions) / 40 - 0.8
        ]
        height = scene.rng.uniform(0.12, 0.5, len(base_positions))
        _add_plants(scene, base_positions, 2.5 * height, height, Texture.GRASS, 2.2 * np.asarray(color))
