"""Collect scenery in the region that a sequence's camera sees, keeping flight paths clear."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from laa3d_devkit.geometry.vectors import norm, stack_components
from laa3d_devkit.sim.math_utils import UP, compute_smoothstep, wrap_angle_rad
from laa3d_devkit.sim.sampling import Rng
from laa3d_devkit.sim.scenery.noise import compute_fractal_noise
from laa3d_devkit.sim.scenery.polygons import (
    GROUND_SORT_DISTANCE_M,
    Polygons,
    compute_right_vectors,
    compute_strip_corners,
    make_polygons,
)
from laa3d_devkit.sim.scenery.weather import Weather
from laa3d_devkit.utils.typing import BoolArray, FloatArray


@dataclass(frozen=True, eq=False)
class ViewExtent:
    """The view directions and flight positions of one sequence. The camera stays near the world's z axis."""

    azimuth_rad: float
    half_angle_rad: float
    elevations_rad: FloatArray
    """The minimum and maximum elevation in view."""
    travel_m: float
    """The camera's maximum distance from the z axis."""
    camera_positions: FloatArray
    target_positions: FloatArray
    """(P, 3), like `camera_positions`: the endpoints of the lines of sight to aircraft."""
    target_radius_m: FloatArray

    def compute_half_angle_rad(self, distance_m: ArrayLike, margin_m: ArrayLike = 15.0) -> FloatArray:
        """Return the maximum angle from `azimuth_rad` at which an object at `distance_m` can be in view."""
        offset_ratio = (self.travel_m + np.asarray(margin_m)) / np.maximum(distance_m, 1e-6)
        return np.minimum(
            self.half_angle_rad + np.where(offset_ratio < 1, np.arcsin(np.minimum(offset_ratio, 1)), np.pi), np.pi
        )


@dataclass(frozen=True)
class Terrain:
    """Hills around a flat plain, over which the aircraft fly."""

    height_m: float = 0.0
    plain_radius_m: float = 900.0
    wavelength_m: float = 2500.0
    rugged: bool = False
    noise_offset: float = 0.0

    def compute_height_m(self, points: FloatArray) -> FloatArray:
        x, y = points[..., 0] / self.wavelength_m + self.noise_offset, points[..., 1] / self.wavelength_m
        shape = np.logaddexp(0, 1.5 + 1.2 * compute_fractal_noise(x, y, 2, 0.45)) / 3
        if self.rugged:
            shape *= np.maximum(1 - 0.17 * compute_fractal_noise(1.7 * x, 1.7 * y, 7, 0.46, billow=True), 0)
        ramp = compute_smoothstep(
            norm(points[..., :2]), self.plain_radius_m, self.plain_radius_m + max(9 * self.height_m, 900)
        )
        return self.height_m * shape * ramp


@dataclass
class SceneBuilder:
    """Collects the polygons of one sequence's scenery."""

    rng: Rng
    weather: Weather
    view_extent: ViewExtent
    occluder_probability: float
    """The probability of keeping an object that occludes an aircraft."""
    is_winter: bool
    terrain: Terrain = field(default_factory=Terrain)
    batches: list[Polygons] = field(default_factory=list)

    def add_polygons(self, *batches: Polygons) -> None:
        self.batches += batches

    def project_to_terrain(self, points: FloatArray) -> FloatArray:
        """Return `points` (N, 2 or 3) with z set to the terrain height."""
        return stack_components(points[:, 0], points[:, 1], self.terrain.compute_height_m(points))

    def sample_positions(self, count: int, near_m: float, far_m: float) -> FloatArray:
        """Sample `count` ground points in view, with a log-uniform distance from `near_m` to `far_m`."""
        distance = np.exp(self.rng.uniform(np.log(near_m), np.log(far_m), count))
        return self._polar_to_ground(distance, self.rng.uniform(-1, 1, count) * self.view_extent.half_angle_rad)

    def sample_by_density(self, per_hectare: float, near_m: float, far_m: float) -> FloatArray:
        """Sample a Poisson process on the potentially visible ground from `near_m` to `far_m`."""
        edges = np.geomspace(near_m, far_m, 7)
        half_angles_rad = self.view_extent.compute_half_angle_rad(edges[:-1])
        ring_indices = np.repeat(
            np.arange(6), self.rng.poisson(per_hectare * 1e-4 * half_angles_rad * np.diff(edges**2))
        )
        distance = np.sqrt(self.rng.uniform(edges[ring_indices] ** 2, edges[ring_indices + 1] ** 2))
        return self._polar_to_ground(
            distance, self.rng.uniform(-1, 1, len(ring_indices)) * half_angles_rad[ring_indices]
        )

    def _polar_to_ground(self, distance_m: FloatArray, bearing_rad: FloatArray) -> FloatArray:
        azimuth = self.view_extent.azimuth_rad + bearing_rad
        return self.project_to_terrain(stack_components(distance_m * np.cos(azimuth), distance_m * np.sin(azimuth)))

    def compute_ground_noise(self, points: FloatArray, wavelength_m: float) -> FloatArray:
        """Return noise that depends only on position and `wavelength_m`. It determines where forests and towns are."""
        return compute_fractal_noise(
            points[..., 0] / wavelength_m, points[..., 1] / wavelength_m + self.terrain.noise_offset, 3
        )

    def is_in_view(self, points: FloatArray, radius_m: ArrayLike) -> BoolArray:
        """Return whether objects of `radius_m` at `points` could be in the image."""
        bearing = np.arctan2(points[:, 1], points[:, 0]) - self.view_extent.azimuth_rad
        off_axis = np.abs(wrap_angle_rad(bearing))
        return np.asarray(off_axis <= self.view_extent.compute_half_angle_rad(norm(points[:, :2]), radius_m))

    def compute_placement_mask(
        self, base_positions: FloatArray, radius_m: ArrayLike, height_m: ArrayLike, thin: bool = False
    ) -> BoolArray:
        """Return which objects to keep: those in view, clear of flight paths, and not too close to the camera.

        An object that occludes an aircraft is kept if it is `thin`, and otherwise with `occluder_probability`.
        """
        radius, height = (
            np.broadcast_to(np.asarray(values, float), len(base_positions)) for values in (radius_m, height_m)
        )
        extent, distance = self.view_extent, norm(base_positions[:, :2])
        allowed = self.is_in_view(base_positions, radius)
        allowed &= (distance > extent.travel_m + 3 * radius + 3) | (height < extent.camera_positions[:, 2].min() - 1)
        lines_of_sight = extent.target_positions - extent.camera_positions
        length = np.maximum(norm(lines_of_sight[:, :2]), 1e-6)
        rows = np.flatnonzero(allowed & (distance - radius < length.max() + extent.travel_m + 15))
        east, north = (base_positions[rows, axis, None] - extent.camera_positions[:, axis] for axis in (0, 1))
        axial_m = (east * lines_of_sight[:, 0] + north * lines_of_sight[:, 1]) / length
        lateral_m = np.abs(east * lines_of_sight[:, 1] - north * lines_of_sight[:, 0]) / length
        object_radius_m = radius[rows, None]
        object_height_m = height[rows, None]
        target_radius_m = extent.target_radius_m
        collides = (np.hypot(axial_m - length, lateral_m) < object_radius_m + target_radius_m + 2) & (
            extent.target_positions[:, 2] - target_radius_m < object_height_m + 1
        )
        sight_fraction = axial_m / length
        occludes = (
            (sight_fraction > 0)
            & (sight_fraction < 1)
            & (lateral_m < object_radius_m + target_radius_m * sight_fraction)
        )
        occludes &= (
            extent.camera_positions[:, 2]
            + sight_fraction * lines_of_sight[:, 2]
            - object_radius_m * np.abs(lines_of_sight[:, 2]) / length
            < object_height_m
        )
        may_occlude = thin | (self.rng.random(len(rows)) < self.occluder_probability)
        allowed[rows] = ~collides.any(axis=1) & (may_occlude | ~occludes.any(axis=1))
        return allowed

    def add_shadows(
        self, base_positions: FloatArray, width_m: FloatArray, height_m: FloatArray, texture: ArrayLike
    ) -> None:
        """Add the shadows of nearby objects on the plain."""
        to_sun, opacity = self.weather.to_sun, self.weather.shadow_opacity
        has_shadow = (norm(base_positions) < 600) & (base_positions[:, 2] == 0) & (opacity > 0.1)
        shadow_direction = -to_sun * [1, 1, 0] / max(to_sun[2], 0.3)
        corners = compute_strip_corners(
            base_positions[has_shadow],
            base_positions[has_shadow] + height_m[has_shadow, None] * shadow_direction,
            compute_right_vectors(shadow_direction) * width_m[has_shadow, None] / 2,
        )
        self.add_polygons(
            make_polygons(
                corners,
                np.zeros(3),
                GROUND_SORT_DISTANCE_M,
                np.broadcast_to(texture, len(base_positions))[has_shadow],
                opacity=opacity,
            )
        )

    def shade_horizontal(self, color: ArrayLike) -> FloatArray:
        """Return the shaded color of horizontal ground with albedo `color`."""
        return self.weather.shade_diffuse(color, UP)

    def shade_upright(self, color: ArrayLike, base_positions: FloatArray) -> FloatArray:
        """Return the shaded color of rounded upright objects as seen from the camera."""
        normals = 0.8 * np.cross(compute_right_vectors(base_positions), UP) + 0.6 * UP
        return 0.55 * self.weather.shade_diffuse(color, normals) + 0.4 * self.shade_horizontal(color)
