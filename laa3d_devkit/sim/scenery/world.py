"""The complete environment of one sequence."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from laa3d_devkit.geometry import Camera
from laa3d_devkit.media import Image
from laa3d_devkit.sim.math_utils import azimuth_to_direction
from laa3d_devkit.sim.sampling import Rng
from laa3d_devkit.sim.scenery.backgrounds import BACKGROUNDS
from laa3d_devkit.sim.scenery.polygons import Polygons, sort_front_to_back
from laa3d_devkit.sim.scenery.scene_builder import SceneBuilder, ViewExtent
from laa3d_devkit.sim.scenery.sky import BackgroundImage, draw_sky, read_background_image
from laa3d_devkit.sim.scenery.weather import Weather
from laa3d_devkit.utils.typing import FloatArray


@dataclass(frozen=True, eq=False)
class World:
    """Scenery under a procedural sky, or a background image instead of both."""

    weather: Weather
    polygons: Polygons
    haze_color: FloatArray
    background_image: BackgroundImage | None = None

    @classmethod
    def build_procedural(cls, rng: Rng, background: str, condition: str, view_extent: ViewExtent) -> World:
        """Build `background`, a key of `BACKGROUNDS`, under `condition`, a key of `WEATHER_PRESETS`."""
        weather = Weather.sample_preset(rng, condition)
        scene = SceneBuilder(
            rng,
            weather,
            view_extent,
            occluder_probability=max(rng.uniform(-0.35, 0.3), 0),
            is_winter=rng.random() < 0.3,
        )
        BACKGROUNDS[background](scene)
        view_direction = azimuth_to_direction(view_extent.azimuth_rad)
        horizon = weather.compute_sky_color(view_direction)
        # Thin haze is bluer than the horizon, since it scatters the entire sky's light.
        zenith_weight = 0.4 * min(weather.haze_m / 6000, 1)
        return cls(weather, sort_front_to_back(scene.batches), horizon + (weather.zenith - horizon) * zenith_weight)

    @classmethod
    def from_background_image(cls, rng: Rng, path: Path, view_extent: ViewExtent) -> World:
        """Use the photo or panorama at `path`. Its upper half determines the lighting of the aircraft."""
        image = read_background_image(path)
        sky = image[: len(image) // 2 + 1 : 8, ::8].mean(axis=(0, 1)) / 255
        sun = np.full(3, 1.8 * sky.mean() ** 2)
        weather = replace(Weather.sample_preset(rng, "cloudy"), sun=sun, skylight=0.9 * sky**2, zenith=sky, horizon=sky)
        background_image = BackgroundImage.from_image(
            image, view_extent.azimuth_rad, view_extent.half_angle_rad, view_extent.elevations_rad
        )
        return cls(weather, sort_front_to_back([]), sky, background_image)

    def render_background(self, camera: Camera, world_R_camera: FloatArray) -> Image:
        """Render what `camera` sees behind the polygons."""
        if self.background_image is not None:
            return self.background_image.render_view(camera, world_R_camera)
        return draw_sky(self.weather, camera, world_R_camera)
