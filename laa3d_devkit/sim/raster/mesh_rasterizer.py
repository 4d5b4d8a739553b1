"""Rasterize one aircraft with a supersampled depth buffer over the image window that it covers."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from laa3d_devkit.geometry import NEAR_M, Camera
from laa3d_devkit.sim.aircraft import AircraftModel
from laa3d_devkit.sim.aircraft.shapes import PaintRegion
from laa3d_devkit.sim.jit import compile_inline, compile_jit
from laa3d_devkit.sim.raster.scan_conversion import compute_transmittance, find_first_sample, scan_convex_polygon
from laa3d_devkit.sim.scenery.world import World
from laa3d_devkit.utils.typing import AnyArray, FloatArray, IntArray

_TARGET_SAMPLE_COUNT = 50_000  # per window, at 2 x 2 to 6 x 6 samples per pixel
_MAX_BLADE_COPIES = 16
_MIN_BLADE_WIDTH = 0.2  # in samples
_SUN_GAIN = 1.35  # exposure is set for the sky, so sunlit white paint saturates


@dataclass(frozen=True, eq=False)
class MeshInstance:
    """A posed aircraft or bird at one instant."""

    model: AircraftModel
    palette: FloatArray
    camera_T_body: FloatArray
    """A 4 x 4 matrix."""
    time_s: float = 0.0
    tilt_rad: float = 0.0


class _Lighting(NamedTuple):
    """The lighting at an aircraft, with vectors in body coordinates."""

    camera_position: FloatArray
    up: FloatArray
    to_sun: FloatArray
    sun: FloatArray
    skylight: FloatArray
    reflected_sky: FloatArray


def render_instance(
    instance: MeshInstance, window: Camera, world: World, world_R_camera: FloatArray, exposure_s: float
) -> AnyArray:
    """Return premultiplied RGBA (height, width, 4) in [0, 1], with rotor motion blur over `exposure_s`."""
    model, weather = instance.model, world.weather
    camera_R_body, center = instance.camera_T_body[:3, :3], instance.camera_T_body[:3, 3]
    world_R_body = world_R_camera @ camera_R_body
    reflected_sky = ((weather.zenith + weather.horizon) / 2) ** 2
    light = _Lighting(
        -center @ camera_R_body,
        world_R_body[2],
        weather.to_sun @ world_R_body,
        weather.sun,
        weather.skylight,
        reflected_sky,
    )
    vertices, normals = model.compute_body_geometry(instance.tilt_rad)

    range_m = math.hypot(*center)
    swept_px = model.tip_speed_mps * exposure_s * window.fx / range_m
    copy_count = min(math.ceil(swept_px / 1.5 + 1e-9), _MAX_BLADE_COPIES)
    instants_s = instance.time_s + exposure_s * ((np.arange(copy_count) + 0.5) / copy_count - 0.5)
    blades, blade_faces = model.compute_blade_geometry(instants_s, instance.tilt_rad)
    blade_color = np.sqrt(instance.palette[PaintRegion.BLADE, :3] * (0.7 * weather.skylight + 0.4 * weather.sun))

    scale = min(max(int(math.sqrt(_TARGET_SAMPLE_COUNT / (window.width * window.height))), 2), 6)
    projection = np.diag([scale, scale, 1.0]) @ window.K @ instance.camera_T_body[:3]
    depth = np.zeros((window.height * scale, window.width * scale), np.float32)
    color = np.empty(depth.shape, np.uint32)
    vertex_light = _shade_vertices(vertices, normals, light)
    _rasterize_body(
        _project_to_samples(vertices, projection),
        model.mesh.faces,
        model.mesh.paint,
        instance.palette,
        vertex_light,
        depth,
        color,
    )
    blade_coverage = _rasterize_blades(_project_to_samples(blades, projection), blade_faces, depth, scale)
    return _resolve_samples(
        depth, color, blade_coverage, 1 / copy_count, blade_color, range_m, weather.haze_m, world.haze_color
    )


@compile_jit
def _project_to_samples(points: FloatArray, projection: FloatArray) -> FloatArray:
    """Return the column, row and inverse depth of `points`. Inverse depth is 0 behind the camera."""
    samples = np.zeros((len(points), 3))
    for i in range(len(points)):
        x = _compute_dot(projection[0], points[i])
        y = _compute_dot(projection[1], points[i])
        z = _compute_dot(projection[2], points[i])
        z += projection[2, 3]
        if z >= NEAR_M:
            samples[i, 0], samples[i, 1], samples[i, 2] = (x + projection[0, 3]) / z, (y + projection[1, 3]) / z, 1 / z
    return samples


@compile_inline
def _compute_dot(a: FloatArray, b: FloatArray) -> float:
    return float(a[0] * b[0] + a[1] * b[1] + a[2] * b[2])


@compile_jit
def _shade_vertices(vertices: FloatArray, normals: FloatArray, light: _Lighting) -> FloatArray:
    """Return (V, 2, 3): the diffuse and the specular light at each vertex."""
    vertex_light, view = np.empty((len(vertices), 2, 3)), np.empty(3)
    for i in range(len(vertices)):
        for axis in range(3):
            view[axis] = light.camera_position[axis] - vertices[i, axis]
        distance = math.sqrt(_compute_dot(view, view))
        view_cosine, up_cosine = max(_compute_dot(normals[i], view) / distance, 0.0), _compute_dot(normals[i], light.up)
        sun_cosine = _compute_dot(normals[i], light.to_sun)
        specular = (
            max(2 * view_cosine * sun_cosine - _compute_dot(view, light.to_sun) / distance, 0.0) ** 16
            if sun_cosine > 0
            else 0.0
        )
        sky_reflection = min(
            max(0.55 + 2 * (2 * view_cosine * up_cosine - _compute_dot(view, light.up) / distance), 0.12), 1.0
        )
        fresnel = 0.07 + 0.5 * (1 - view_cosine) ** 4
        for c in range(3):
            ground_bounce = 0.05 * (1 - up_cosine) * light.sun[c] * _compute_dot(light.to_sun, light.up)
            vertex_light[i, 0, c] = (
                light.skylight[c] * (0.62 + 0.38 * up_cosine)
                + _SUN_GAIN * light.sun[c] * max(sun_cosine, 0.0)
                + ground_bounce
            )
            vertex_light[i, 1, c] = fresnel * sky_reflection * light.reflected_sky[c] + 0.5 * specular * light.sun[c]
    return vertex_light


@compile_inline
def _load_triangle(points: FloatArray, faces: IntArray, face: int, corners: FloatArray) -> float:
    """Copy `face` to `corners` and return twice its signed area: negative if front-facing, 0 if behind the camera."""
    for i in range(3):
        for axis in range(3):
            corners[i, axis] = points[faces[face, i], axis]
    if min(corners[0, 2], corners[1, 2], corners[2, 2]) == 0:
        return 0.0
    return float(
        (corners[1, 0] - corners[0, 0]) * (corners[2, 1] - corners[0, 1])
        - (corners[2, 0] - corners[0, 0]) * (corners[1, 1] - corners[0, 1])
    )


@compile_inline
def _fit_attribute_plane(corners: FloatArray, column: int, area: float) -> tuple[float, float, float]:
    """Return a, b, c such that a x + b y + c interpolates `column` of `corners` at sample x of scanline y."""
    first, second = corners[1, column] - corners[0, column], corners[2, column] - corners[0, column]
    a = (first * (corners[2, 1] - corners[0, 1]) - second * (corners[1, 1] - corners[0, 1])) / area
    b = (second * (corners[1, 0] - corners[0, 0]) - first * (corners[2, 0] - corners[0, 0])) / area
    return a, b, corners[0, column] - a * (corners[0, 0] - 0.5) - b * (corners[0, 1] - 0.5)


@compile_inline
def _evaluate_plane(plane: tuple[float, float, float], x: int, y: int) -> float:
    return plane[0] * x + (plane[1] * y + plane[2])


@compile_jit
def _rasterize_body(
    points: FloatArray,
    faces: IntArray,
    paint: IntArray,
    palette: FloatArray,
    vertex_light: FloatArray,
    depth: AnyArray,
    color: AnyArray,
) -> None:
    """Write the inverse depth and the color (10 bits per channel) of the nearest face at each sample."""
    corners, spans, width = np.empty((3, 6)), np.empty((len(depth), 2)), depth.shape[1]
    for face in range(len(faces)):
        area = _load_triangle(points, faces, face, corners)
        if area >= 0:
            continue
        top, bottom = scan_convex_polygon(corners, 3, spans)
        if top == bottom:
            continue
        for i in range(3):
            for c in range(3):
                vertex, palette_index = faces[face, i], paint[face]
                linear = (
                    palette[palette_index, c] * vertex_light[vertex, 0, c]
                    + palette[palette_index, 3] * vertex_light[vertex, 1, c]
                )
                corners[i, 3 + c] = 1 + 1020 * math.sqrt(min(linear, 1.0))
        inverse_depth, red = _fit_attribute_plane(corners, 2, area), _fit_attribute_plane(corners, 3, area)
        green, blue = _fit_attribute_plane(corners, 4, area), _fit_attribute_plane(corners, 5, area)
        for y in range(top, bottom):
            for x in range(find_first_sample(spans[y, 0], width), find_first_sample(spans[y, 1], width)):
                if _evaluate_plane(inverse_depth, x, y) > depth[y, x]:
                    depth[y, x] = _evaluate_plane(inverse_depth, x, y)
                    color[y, x] = (
                        int(_evaluate_plane(red, x, y))
                        | int(_evaluate_plane(green, x, y)) << 10
                        | int(_evaluate_plane(blue, x, y)) << 20
                    )


@compile_inline
def _find_longest_edge(corners: FloatArray) -> tuple[int, int, float]:
    """Return the two corner indices and the length of the longest edge."""
    first, longest = 0, 0.0
    for i in range(3):
        j = (i + 1) % 3
        squared = (corners[j, 0] - corners[i, 0]) ** 2 + (corners[j, 1] - corners[i, 1]) ** 2
        if squared > longest:
            first, longest = i, squared
    return first, (first + 1) % 3, math.sqrt(longest)


@compile_inline
def _interpolate_corners(corners: FloatArray, a: int, b: int, column: int, fraction: float) -> float:
    return float(corners[a, column] + (corners[b, column] - corners[a, column]) * fraction)


@compile_jit
def _rasterize_blades(points: FloatArray, faces: IntArray, depth: AnyArray, scale: int) -> AnyArray:
    """Return the number of blade samples in front of the body per pixel, summed over all blade copies."""
    corners, spans, width = np.empty((3, 3)), np.empty((len(depth), 2)), depth.shape[1]
    blade_coverage = np.zeros((len(depth) // scale, width // scale), np.float32)
    pixel_by_sample = np.arange(max(width, len(depth))) // scale
    for face in range(len(faces)):
        area = _load_triangle(points, faces, face, corners)
        if area == 0:
            continue
        a, b, length = _find_longest_edge(corners)
        if abs(area) < length:
            # An edge-on blade would cover no sample, so draw it as a line with partial coverage.
            steps = math.ceil(length)
            coverage = max(abs(area), _MIN_BLADE_WIDTH * length) / 2 / steps
            for step in range(steps):
                t = (step + 0.5) / steps
                column, row = _interpolate_corners(corners, a, b, 0, t), _interpolate_corners(corners, a, b, 1, t)
                if 0 <= column < width and 0 <= row < len(depth):
                    x, y = int(column), int(row)
                    blade_coverage[pixel_by_sample[y], pixel_by_sample[x]] += coverage * (
                        _interpolate_corners(corners, a, b, 2, t) > depth[y, x]
                    )
            continue
        top, bottom = scan_convex_polygon(corners, 3, spans)
        inverse_depth = _fit_attribute_plane(corners, 2, area)
        for y in range(top, bottom):
            for x in range(find_first_sample(spans[y, 0], width), find_first_sample(spans[y, 1], width)):
                blade_coverage[pixel_by_sample[y], pixel_by_sample[x]] += (
                    _evaluate_plane(inverse_depth, x, y) > depth[y, x]
                )
    return blade_coverage


@compile_jit
def _resolve_samples(
    depth: AnyArray,
    color: AnyArray,
    blade_coverage: AnyArray,
    copy_weight: float,
    blade_color: FloatArray,
    range_m: float,
    haze_m: float,
    haze_color: FloatArray,
) -> AnyArray:
    """Average the samples of each pixel, composite the blades over them, and apply haze."""
    rgba = np.zeros((*blade_coverage.shape, 4), np.float32)
    scale, transmittance = len(depth) // len(blade_coverage), compute_transmittance(range_m, haze_m)
    for y in range(blade_coverage.shape[0]):
        for x in range(blade_coverage.shape[1]):
            count = red = green = blue = 0
            for row in range(y * scale, (y + 1) * scale):
                for column in range(x * scale, (x + 1) * scale):
                    if depth[row, column] > 0:
                        packed_color = int(np.int64(color[row, column]))
                        count = count + 1
                        red = red + (packed_color & 1023)
                        green = green + (packed_color >> 10 & 1023)
                        blue = blue + (packed_color >> 20)
            if count or blade_coverage[y, x]:
                blade_alpha = min(blade_coverage[y, x] * copy_weight / scale**2, 1.0)
                body_weight = (1 - blade_alpha) / scale**2
                rgba[y, x, 3] = alpha = blade_alpha + body_weight * count
                for c, total in enumerate((red, green, blue)):
                    surface_color = blade_alpha * blade_color[c] + body_weight * total / 1021
                    rgba[y, x, c] = transmittance * surface_color + (1 - transmittance) * alpha * haze_color[c]
    return rgba
