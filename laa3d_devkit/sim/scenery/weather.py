"""The eight weather and lighting presets.

Light values are linear. Colors are gamma-encoded in [0, 1], as the square root of the linear value.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from laa3d_devkit.geometry.vectors import stack_components
from laa3d_devkit.sim.sampling import Interval, Rng, sample_color_cast, sample_log_uniform
from laa3d_devkit.utils.typing import FloatArray

Rgb = tuple[float, float, float]


@dataclass(frozen=True)
class WeatherPreset:
    """The ranges from which a sequence's weather is sampled. A pair of colors is the two ends of a range."""

    weather: str
    time_of_day: str
    sun_elevation_deg: Interval
    sun: Rgb
    skylight: Rgb
    zenith: tuple[Rgb, Rgb]
    horizon: tuple[Rgb, Rgb]
    cloud_cover: Interval
    cloud: tuple[Rgb, Rgb]
    """The colors of the shaded and the lit side."""
    haze_m: Interval
    """The distance at which 63% of an object's light is lost."""
    exposure_s: Interval
    glow: Rgb = (0.0, 0.0, 0.0)
    """The color added to the sky toward the sun."""


_BLUE_ZENITH = ((0.21, 0.39, 0.63), (0.39, 0.59, 0.84))
_PALE_HORIZON = ((0.5, 0.65, 0.77), (0.76, 0.85, 0.93))
_WHITE_CLOUD = ((0.56, 0.61, 0.72), (0.96, 0.95, 0.95))

# fmt: off
WEATHER_PRESETS = {
    "sunrise": WeatherPreset(
        "clear", "sunrise", (3, 11), (0.95, 0.62, 0.36), (0.22, 0.25, 0.33),
        ((0.3, 0.42, 0.62), (0.44, 0.54, 0.7)), ((0.76, 0.69, 0.66), (0.86, 0.8, 0.69)),
        (-0.2, 0.35), ((0.5, 0.5, 0.6), (0.98, 0.85, 0.74)), (2_500, 12_000), (1 / 800, 1 / 200), (0.26, 0.15, -0.04),
    ),
    "clear": WeatherPreset(
        "clear", "day", (20, 65), (1.1, 1.03, 0.9), (0.26, 0.3, 0.39), _BLUE_ZENITH, _PALE_HORIZON,
        (-0.3, 0.15), _WHITE_CLOUD, (5_000, 22_000), (1 / 3000, 1 / 500), (0.15, 0.13, 0.08),
    ),
    "cloudy": WeatherPreset(
        "cloudy", "day", (20, 60), (0.88, 0.84, 0.76), (0.33, 0.36, 0.43), _BLUE_ZENITH, _PALE_HORIZON,
        (0.3, 0.7), _WHITE_CLOUD, (4_000, 16_000), (1 / 2500, 1 / 400), (0.12, 0.11, 0.07),
    ),
    "overcast": WeatherPreset(
        "overcast", "day", (35, 70), (0.12, 0.12, 0.11), (0.58, 0.6, 0.64),
        ((0.58, 0.62, 0.68), (0.76, 0.78, 0.82)), ((0.7, 0.73, 0.77), (0.85, 0.86, 0.87)),
        (1.2, 1.5), ((0.54, 0.57, 0.63), (0.84, 0.85, 0.87)), (3_000, 12_000), (1 / 1000, 1 / 250),
    ),
    "rain": WeatherPreset(
        "rain", "day", (35, 70), (0.05, 0.05, 0.05), (0.38, 0.41, 0.45),
        ((0.42, 0.45, 0.5), (0.56, 0.59, 0.63)), ((0.54, 0.57, 0.61), (0.66, 0.69, 0.71)),
        (1.25, 1.6), ((0.37, 0.4, 0.45), (0.64, 0.66, 0.69)), (900, 3_000), (1 / 400, 1 / 120),
    ),
    "fog": WeatherPreset(
        "fog", "day", (20, 50), (0.08, 0.08, 0.07), (0.55, 0.57, 0.6),
        ((0.64, 0.68, 0.73), (0.76, 0.78, 0.81)), ((0.68, 0.71, 0.74), (0.8, 0.81, 0.82)),
        (-1, -1), _WHITE_CLOUD, (260, 700), (1 / 800, 1 / 200), (0.05, 0.05, 0.03),
    ),
    "sunset": WeatherPreset(
        "clear", "sunset", (1, 7), (0.9, 0.42, 0.18), (0.16, 0.16, 0.23),
        ((0.2, 0.28, 0.47), (0.36, 0.42, 0.58)), ((0.68, 0.54, 0.52), (0.84, 0.68, 0.53)),
        (-0.1, 0.5), ((0.37, 0.34, 0.44), (0.95, 0.68, 0.54)), (4_000, 16_000), (1 / 500, 1 / 120), (0.34, 0.13, -0.1),
    ),
    "night": WeatherPreset(
        "clear", "night", (15, 55), (0.07, 0.075, 0.1), (0.045, 0.05, 0.072),
        ((0.05, 0.07, 0.13), (0.11, 0.15, 0.26)), ((0.17, 0.16, 0.19), (0.22, 0.25, 0.33)),
        (-0.3, 0.45), ((0.1, 0.11, 0.15), (0.23, 0.23, 0.27)), (3_000, 12_000), (1 / 150, 1 / 60), (0.03, 0.03, 0.04),
    ),
}
# fmt: on


@dataclass(frozen=True, eq=False)
class Weather:
    """The lighting and atmosphere of one sequence."""

    preset: WeatherPreset
    to_sun: FloatArray
    sun: FloatArray
    skylight: FloatArray
    zenith: FloatArray
    horizon: FloatArray
    cloud_cover: float
    cirrus: float
    cloud_scale: float
    cloud_offset: FloatArray
    haze_m: float
    exposure_s: float

    @classmethod
    def sample_preset(cls, rng: Rng, name: str) -> Weather:
        preset = WEATHER_PRESETS[name]
        elevation, azimuth = np.radians(rng.uniform(*preset.sun_elevation_deg)), rng.uniform(0, 2 * np.pi)
        brightness, color_cast = rng.random(), sample_color_cast(rng, 0.018)

        def sample_color(color_range: tuple[Rgb, Rgb]) -> FloatArray:
            weight = np.clip(brightness + rng.normal(0, 0.2), 0, 1)
            return np.asarray(np.average(color_range, axis=0, weights=[1 - weight, weight]) * color_cast)

        return cls(
            preset,
            stack_components(
                np.cos(elevation) * np.cos(azimuth), np.cos(elevation) * np.sin(azimuth), np.sin(elevation)
            ),
            np.multiply(preset.sun, rng.uniform(0.85, 1.2)),
            np.multiply(preset.skylight, rng.uniform(0.8, 1.2)),
            sample_color(preset.zenith),
            sample_color(preset.horizon),
            rng.uniform(*preset.cloud_cover),
            max(rng.uniform(-0.5, 0.7), 0) * (preset.weather in ("clear", "cloudy")),
            sample_log_uniform(rng, 0.6, 2.2),
            rng.uniform(0, 1000, 2),
            sample_log_uniform(rng, *preset.haze_m),
            sample_log_uniform(rng, *preset.exposure_s),
        )

    @property
    def is_night(self) -> bool:
        return self.preset.time_of_day == "night"

    @property
    def shadow_opacity(self) -> float:
        """The fraction by which a shadow darkens horizontal ground."""
        shade = self.skylight.mean()
        return float(1 - np.sqrt(shade / (shade + self.sun.mean() * self.to_sun[2])))

    def shade_diffuse(self, color: ArrayLike, normals: ArrayLike) -> FloatArray:
        """Return the shaded color of Lambertian surfaces with `color` (..., 3) and unit `normals` (..., 3)."""
        unit_normals = np.asarray(normals, dtype=np.float64)
        light = self.skylight * (0.7 + 0.3 * unit_normals[..., 2:])
        light += self.sun * np.maximum(unit_normals @ self.to_sun, 0)[..., None]
        return np.asarray(np.asarray(color) * np.sqrt(light))

    def compute_sky_color(self, directions: FloatArray) -> FloatArray:
        """Return the color (..., 3) of the cloudless sky along unit `directions` (..., 3)."""
        horizon_weight = np.exp(-5 * np.maximum(directions[..., 2], 0))
        sun_alignment = (directions @ self.to_sun + 1) / 2
        glow = sun_alignment**4 * (0.35 + 0.65 * horizon_weight) + sun_alignment**96
        colors = np.array([self.zenith, self.horizon - self.zenith, self.preset.glow])
        return stack_components(1, horizon_weight, glow) @ colors
