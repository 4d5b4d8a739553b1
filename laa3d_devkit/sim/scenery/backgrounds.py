"""The eight built-in backgrounds. Each is a function that populates a `SceneBuilder`."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from laa3d_devkit.geometry.vectors import norm, stack_components
from laa3d_devkit.sim.sampling import choose_uniform, sample_log_uniform
from laa3d_devkit.sim.scenery import structures, terrain
from laa3d_devkit.sim.scenery.polygons import compute_right_vectors, compute_strip_corners, make_ground_patches
from laa3d_devkit.sim.scenery.scene_builder import SceneBuilder, Terrain
from laa3d_devkit.sim.scenery.textures import Texture
from laa3d_devkit.utils.typing import FloatArray

_FOREST_COLOR = (0.19, 0.23, 0.16)


def _add_countryside(scene: SceneBuilder, hills_m: tuple[float, float], plain_radius_m: float = 900) -> FloatArray:
    """Add grassland and hills, and return the grass color."""
    rng = scene.rng
    dryness = rng.uniform(0.4, 1) if scene.is_winter else rng.uniform(0, 0.6)
    grass = np.average([[0.27, 0.33, 0.18], [0.42, 0.39, 0.27]], axis=0, weights=[1 - dryness, dryness])
    scene.terrain = Terrain(
        rng.uniform(*hills_m), plain_radius_m, rng.uniform(1500, 3500), noise_offset=rng.uniform(0, 500)
    )
    terrain.add_ground_plane(scene, grass)
    terrain.add_hills(scene, grass, _FOREST_COLOR)
    return np.asarray(grass)


def _add_thin_structures(scene: SceneBuilder, amount: float = 1.0) -> None:
    """Add masts, poles and wires, which are distractors against the sky."""
    rng = scene.rng
    structures.add_masts(scene, scene.sample_positions(rng.poisson(0.7 * amount), 120, 1500))
    structures.add_poles(scene, scene.sample_positions(rng.poisson(1.0 * amount), 15, 160))
    for structure_type, probability, near_m, far_m in (
        ("fence", 0.3, 10, 50),
        ("telephone", 0.2, 30, 200),
        ("power", 0.2, 250, 900),
    ):
        if rng.random() < probability * amount:
            structures.add_wire_line(scene, scene.sample_positions(1, near_m, far_m)[0], structure_type)


def _add_streets(
    scene: SceneBuilder, block_m: tuple[float, float], far_m: float, color: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Add a grid of blocks with streets and lamps, and return its cell centers and edge vectors."""
    centers, edges = terrain.sample_grid(scene, block_m, far_m)
    scene.add_polygons(
        make_ground_patches(
            terrain.compute_cell_corners(centers, edges, 1.001),
            scene.shade_horizontal(terrain.ASPHALT_COLOR),
            1,
            Texture.SMOOTH,
            9.0,
        )
    )
    scene.add_polygons(
        make_ground_patches(
            terrain.compute_cell_corners(centers, edges, 0.88),
            scene.shade_horizontal((0.56, 0.55, 0.52)),
            2,
            Texture.SMOOTH,
            9.0,
        )
    )
    shades = scene.rng.uniform(0.8, 1.15, (len(centers), 1))
    scene.add_polygons(
        make_ground_patches(
            terrain.compute_cell_corners(centers, edges, 0.83),
            scene.shade_horizontal(color * shades),
            3,
            Texture.SOIL,
            9.0,
        )
    )
    near_centers = centers[norm(centers) < 700]
    for along, side in (edges, edges[::-1]):
        # The lane markings and parked cars of the street beside each block.
        dashes = _compute_block_points(near_centers, np.array([along, side]), np.linspace(-0.4, 0.4, 9).tolist(), [0.5])
        lines = compute_strip_corners(dashes, dashes + 0.035 * along, 0.09 * compute_right_vectors(along))
        scene.add_polygons(
            make_ground_patches(lines, scene.shade_horizontal((0.75, 0.75, 0.72)), 4, Texture.SMOOTH, 9.0)
        )
        parking_positions = _compute_block_points(
            near_centers, np.array([along, side]), np.linspace(-0.4, 0.4, 11).tolist(), [-0.47, 0.47]
        )
        structures.add_cars(
            scene, parking_positions[scene.rng.random(len(parking_positions)) < 0.15], along / norm(along)
        )
    structures.add_street_lamps(
        scene, (near_centers[:, None] + np.array([[0.44, 0.2], [-0.2, 0.44]]) @ edges).reshape(-1, 3)
    )
    return centers, edges


def _compute_block_points(
    centers: FloatArray, edges: FloatArray, first_fractions: list[float], second_fractions: list[float]
) -> FloatArray:
    """Return points in each block at the specified fractions of its two `edges`."""
    return (centers[:, None] + np.array([[a, b] for a in first_fractions for b in second_fractions]) @ edges).reshape(
        -1, 3
    )


def build_urban_scene(scene: SceneBuilder) -> None:
    rng = scene.rng
    grass = _add_countryside(scene, (20, 200), 2400)
    paving = np.array([0.45, 0.44, 0.42])
    centers, edges = _add_streets(
        scene, (rng.uniform(70, 90), rng.uniform(80, 110)), 1700, choose_uniform(rng, (paving, paving, grass))
    )
    base_positions = _compute_block_points(centers, edges, [-0.2, 0.2], [-0.2, 0.2])
    distance = norm(base_positions)
    is_built = (distance > sample_log_uniform(rng, 60, 220)) & (
        rng.random(len(base_positions)) < np.minimum(0.85, 500 / distance)
    )
    parks, base_positions = base_positions[~is_built & (distance < 600)], base_positions[is_built]
    size = np.append(0.39 * norm(edges), 1) * rng.uniform(0.6, 1, (len(base_positions), 3))
    height_scale = np.exp(
        0.35 * scene.compute_ground_noise(base_positions, 600) + rng.normal(0, 0.45, len(base_positions))
    )
    size[:, 2] = np.clip(rng.uniform(14, 34) * height_scale * np.minimum(0.5 + norm(base_positions) / 600, 1.3), 7, 190)
    structures.add_buildings(scene, base_positions, edges[0] / norm(edges[0]), size, "tower")
    terrain.add_trees(
        scene, parks.repeat(3, axis=0) + rng.uniform(-13, 13, (3 * len(parks), 3)) * [1, 1, 0], (6, 14), 0.1
    )
    structures.add_cranes(scene, scene.sample_positions(rng.poisson(0.7), 300, 1200))
    _add_thin_structures(scene, 0.7)


def build_suburban_scene(scene: SceneBuilder) -> None:
    rng = scene.rng
    grass = _add_countryside(scene, (20, 160), 1100)
    centers, edges = _add_streets(scene, (rng.uniform(62, 75), rng.uniform(95, 120)), 900, grass)
    base_positions = _compute_block_points(centers, edges, [-0.27, 0.27], [-0.32, -0.11, 0.11, 0.32])
    base_positions = base_positions[
        (rng.random(len(base_positions)) < 0.8) & (norm(base_positions) > sample_log_uniform(rng, 30, 140))
    ]
    size = rng.uniform((10, 7, 3), (16, 10, 6.8), (len(base_positions), 3))
    structures.add_buildings(scene, base_positions, edges[1] / norm(edges[1]), size, "house")
    gardens = _compute_block_points(centers, edges, [0] * 2, [-0.3, -0.15, 0, 0.15, 0.3])
    terrain.add_trees(scene, gardens + rng.uniform(-9, 9, gardens.shape) * [1, 1, 0], (5, 17), 0.3)
    near = base_positions[norm(base_positions) < 350].repeat(3, axis=0)
    terrain.add_bushes(scene, near + rng.uniform(-11, 11, near.shape) * [1, 1, 0], (1, 3))
    structures.add_scattered_buildings(scene, scene.sample_positions(rng.poisson(1.5), 50, 600), "shed")
    terrain.add_forest(scene, 0.6, 900)
    _add_thin_structures(scene, 1.3)


def build_mountain_scene(scene: SceneBuilder) -> None:
    rng = scene.rng
    meadow = np.array([0.34, 0.36, 0.22]) * rng.normal(1, 0.03, 3)
    height_m = rng.uniform(500, 1300)
    scene.terrain = Terrain(
        height_m, 480, height_m * rng.uniform(3.6, 5.5), rugged=True, noise_offset=rng.uniform(0, 500)
    )
    terrain.add_ground_plane(scene, meadow)
    rock = choose_uniform(rng, ((0.47, 0.45, 0.43), (0.44, 0.39, 0.33), (0.38, 0.38, 0.39)))
    terrain.add_hills(
        scene,
        meadow,
        _FOREST_COLOR,
        rock,
        height_m * (rng.uniform(0.4, 0.7) if scene.is_winter else rng.uniform(0.8, 1.6)),
    )
    base_positions = scene.sample_by_density(22, sample_log_uniform(rng, 80, 300), 1000)
    terrain.add_trees(scene, base_positions[scene.compute_ground_noise(base_positions, 300) > 0], (9, 24), 0.9)
    terrain.add_forest(scene, 0.6, 900, conifer_fraction=1)
    terrain.add_bushes(scene, scene.sample_by_density(12, 25, 300), (0.6, 2))
    structures.add_scattered_buildings(scene, scene.sample_positions(rng.poisson(1.5), 150, 480), "house")
    terrain.add_grass_tufts(scene, meadow)
    _add_thin_structures(scene, 0.5)


def build_sky_scene(scene: SceneBuilder) -> None:
    """Build an airfield. Its cameras point upward, so only tall objects are in view."""
    _add_countryside(scene, (10, 60))
    structures.add_scattered_buildings(scene, scene.sample_positions(scene.rng.poisson(2), 30, 200), "shed")
    terrain.add_trees(scene, scene.sample_positions(scene.rng.poisson(3), 35, 200), (10, 22))
    terrain.add_forest(scene, 0.5, 500)
    _add_thin_structures(scene, 2.0)


def build_river_scene(scene: SceneBuilder) -> None:
    rng = scene.rng
    _add_countryside(scene, (30, 260), 1300)
    width_m = sample_log_uniform(rng, 60, 420)
    path = terrain.sample_winding_path(
        scene, scene.sample_positions(1, 0.4 * width_m, 0.6 * width_m + 40)[0], rng.uniform(0.3, 0.8) * width_m
    )
    reflected_sky = np.average([scene.weather.zenith, scene.weather.horizon], axis=0, weights=[2, 1])
    water_color = scene.shade_horizontal(
        choose_uniform(rng, ((0.12, 0.16, 0.15), (0.21, 0.2, 0.13), (0.11, 0.13, 0.17)))
    )
    terrain.add_strip(scene, path, width_m + 14, scene.shade_horizontal((0.55, 0.5, 0.4)), 3, Texture.SOIL)
    terrain.add_strip(scene, path, width_m, reflected_sky * rng.uniform(0.15, 0.35) + water_color, 4, Texture.WATER)

    segments = np.diff(path, axis=0)
    weights = norm(segments) * np.exp(-norm(path[1:]) / 900)

    def sample_bank_positions(count: int, inland_m: float) -> FloatArray:
        segment_indices = rng.choice(len(segments), count, p=weights / weights.sum())
        lateral_offset_m = rng.choice([-1, 1], (count, 1)) * (width_m / 2 + 9 + rng.exponential(inland_m, (count, 1)))
        return scene.project_to_terrain(
            path[segment_indices]
            + segments[segment_indices] * rng.random((count, 1))
            + compute_right_vectors(segments[segment_indices]) * lateral_offset_m
        )

    terrain.add_trees(scene, sample_bank_positions(4000, 70), (7, 21), 0.3)
    terrain.add_bushes(scene, sample_bank_positions(1200, 5), (1.5, 4))
    structures.add_scattered_buildings(scene, sample_bank_positions(choose_uniform(rng, (10, 150)), 40), "house")
    structures.add_scattered_buildings(scene, sample_bank_positions(14, 60), "shed")
    structures.add_lamps(scene, sample_bank_positions(90, 40) + stack_components(0, 0, 6), 2)
    terrain.add_forest(scene, 0.6, 900)
    structures.add_masts(scene, sample_bank_positions(6, 150))


def build_forest_scene(scene: SceneBuilder) -> None:
    rng = scene.rng
    grass = _add_countryside(scene, (40, 260), 600)
    edge_m = sample_log_uniform(rng, 60, 320)
    terrain.add_forest(scene, rng.uniform(0.8, 1.1), edge_m, rng.uniform(0.15, 0.9))
    terrain.add_bushes(scene, scene.sample_by_density(90, 0.85 * edge_m, 1.15 * edge_m), (1.5, 5))
    terrain.add_bushes(scene, scene.sample_by_density(8, 20, edge_m), (0.6, 2.2))
    terrain.add_road(
        scene, terrain.sample_winding_path(scene, scene.sample_positions(1, 15, edge_m)[0], 20), paved=False
    )
    terrain.add_grass_tufts(scene, grass)
    _add_thin_structures(scene, 0.6)


def build_farmland_scene(scene: SceneBuilder) -> None:
    rng = scene.rng
    grass = _add_countryside(scene, (15, 130), 1500)
    terrain.add_fields(scene, hedge_fraction=rng.uniform(0.05, 0.3))
    terrain.add_forest(scene, rng.uniform(0.25, 0.55), sample_log_uniform(rng, 200, 800))
    farms = scene.sample_positions(rng.poisson(4), 150, 1400)
    for structure_type in ("house", "shed"):
        structures.add_scattered_buildings(scene, farms + rng.normal(0, 25, farms.shape) * [1, 1, 0], structure_type)
    structures.add_lamps(scene, farms + stack_components(0, 0, 5), 2)
    if rng.random() < 0.6:
        terrain.add_road(
            scene,
            terrain.sample_winding_path(scene, scene.sample_positions(1, 12, 200)[0], 25),
            paved=rng.random() < 0.6,
        )
    if rng.random() < 0.3:
        structures.add_wind_turbines(scene, scene.sample_positions(int(rng.integers(1, 6)), 900, 3500))
    terrain.add_grass_tufts(scene, grass, 4000)
    _add_thin_structures(scene, 1.3)


def build_desert_scene(scene: SceneBuilder) -> None:
    rng = scene.rng
    sand = np.array(choose_uniform(rng, ((0.7, 0.59, 0.43), (0.66, 0.49, 0.34), (0.63, 0.57, 0.47))))
    height_m = sample_log_uniform(rng, 90, 600)
    scene.terrain = Terrain(height_m, 700, height_m * rng.uniform(6, 11), rugged=True, noise_offset=rng.uniform(0, 500))
    terrain.add_ground_plane(scene, sand)
    terrain.add_hills(scene, sand, 0.88 * sand, (0.78 * sand[0], 0.7 * sand[1], 0.7 * sand[2]))
    density = sample_log_uniform(rng, 8, 90)
    terrain.add_bushes(scene, scene.sample_by_density(density, 10, 450), (0.3, 1.5), dry=True)
    terrain.add_bushes(scene, scene.sample_by_density(density / 10, 450, 1200), (1.2, 3), dry=True)
    if rng.random() < 0.5:
        terrain.add_road(
            scene,
            terrain.sample_winding_path(scene, scene.sample_positions(1, 15, 250)[0], 8),
            paved=rng.random() < 0.5,
        )
    structures.add_scattered_buildings(scene, scene.sample_positions(rng.poisson(0.7), 150, 700), "shed")
    terrain.add_grass_tufts(scene, 0.9 * sand, 1200)
    _add_thin_structures(scene, 0.7)


BACKGROUNDS: dict[str, Callable[[SceneBuilder], None]] = {
    "urban": build_urban_scene,
    "suburban": build_suburban_scene,
    "mountain": build_mountain_scene,
    "sky": build_sky_scene,
    "river": build_river_scene,
    "forest": build_forest_scene,
    "farmland": build_farmland_scene,
    "desert": build_desert_scene,
}
