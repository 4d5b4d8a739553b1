"""Rasterize scenery polygons with an A-buffer.

Polygons are drawn front to back. Each pixel stores a 4 x 4 coverage mask and its accumulated alpha, so edges are
antialiased, a pixel is shaded once per polygon, and occluded pixels are skipped.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from laa3d_devkit.geometry import NEAR_M, Camera
from laa3d_devkit.media import Image
from laa3d_devkit.sim.jit import compile_inline, compile_jit
from laa3d_devkit.sim.raster.scan_conversion import compute_transmittance, find_first_sample, scan_convex_polygon
from laa3d_devkit.sim.raster.texels import blend_texels, locate_mipmap, sample_bilinear, unpack_channels
from laa3d_devkit.sim.scenery.noise import TILE_SIZE
from laa3d_devkit.sim.scenery.polygons import Polygons
from laa3d_devkit.sim.scenery.textures import Texture, build_atlas
from laa3d_devkit.sim.scenery.world import World
from laa3d_devkit.utils.typing import AnyArray, FloatArray

_OPAQUE = 1 << 15  # fixed-point alpha of 1
_NEARLY_OPAQUE = int(0.98 * _OPAQUE)
_ALL_SAMPLES = 0xFFFF
_POPCOUNT = np.array([byte.bit_count() for byte in range(256)], np.uint8)
_WATER, _FIRST_PATTERN, _FIRST_SPRITE = int(Texture.WATER), int(Texture.RIBBED), int(Texture.BROADLEAF)
_COARSE_NOISE_SCALE = 23.0  # a second noise layer at this scale hides the tiling
_COARSE_NOISE_LOD = int(256 * math.log2(_COARSE_NOISE_SCALE))
_SHADING_RUN_PX = 32  # haze and mipmap level are computed once per run of pixels


class _CameraParameters(NamedTuple):
    focal_px: float
    cx: float
    cy: float
    height_m: float


def draw_scenery(world: World, camera: Camera, world_T_camera: FloatArray) -> Image:
    """Render `world` without aircraft. `world_T_camera` is a 4 x 4 matrix."""
    image = world.render_background(camera, world_T_camera[:3, :3])
    _blend_over(_render_polygons(world, world.polygons, camera, world_T_camera, math.inf), image)
    return image


def compute_scenery_transmittance(world: World, camera: Camera, world_T_camera: FloatArray, depth_m: float) -> AnyArray:
    """Return the (height, width) fraction of each pixel that no scenery nearer than `depth_m` covers."""
    longest_ray = math.hypot(
        max(camera.cx, camera.width - camera.cx) / camera.fx, max(camera.cy, camera.height - camera.cy) / camera.fy, 1
    )
    # Polygons are sorted by their center's distance from the origin, not from the camera, so add a margin.
    max_distance_m = depth_m * longest_ray + math.hypot(*world_T_camera[:2, 3]) + 30
    accumulator = _render_polygons(
        world, world.polygons.select_nearer_than(max_distance_m), camera, world_T_camera, depth_m
    )
    return np.asarray(1 - accumulator[..., 3] * np.float32(1 / _OPAQUE))


def _render_polygons(
    world: World, polygons: Polygons, camera: Camera, world_T_camera: FloatArray, depth_m: float
) -> AnyArray:
    """Return premultiplied RGBA (height, width, 4) in units of 1 / `_OPAQUE`."""
    projection = camera.K @ world_T_camera[:3, :3].T
    projection = np.column_stack([projection, -projection @ world_T_camera[:3, 3]])
    accumulator = np.zeros((camera.height, camera.width, 4), np.uint16)
    intrinsics = _CameraParameters(float(camera.fx), float(camera.cx), float(camera.cy), world_T_camera[2, 3])
    _rasterize_polygons(
        polygons,
        projection,
        intrinsics,
        min(depth_m, 1e30),
        world.weather.haze_m,
        world.haze_color,
        build_atlas().ravel(),
        accumulator,
    )
    return accumulator


@compile_jit
def _blend_over(accumulator: AnyArray, image: Image) -> None:
    for y in range(image.shape[0]):
        for x in range(image.shape[1]):
            if accumulator[y, x, 3]:
                background_weight = _OPAQUE - accumulator[y, x, 3]
                for c in range(3):
                    image[y, x, c] = min(
                        (accumulator[y, x, c] * 255 + image[y, x, c] * background_weight + _OPAQUE // 2) >> 15, 255
                    )


@compile_inline
def _count_samples(samples: int) -> int:
    return int(_POPCOUNT[samples & 255] + _POPCOUNT[samples >> 8 & 255])


@compile_inline
def _project_corners(
    corners: FloatArray, projection: FloatArray, homogeneous: FloatArray, width: int, height: int, depth_m: float
) -> bool:
    """Write (u z, v z, z) of `corners` to `homogeneous`. Return False if all are outside one frustum plane."""
    outcode = 63
    for i in range(4):
        for row in range(3):
            homogeneous[i, row] = projection[row, 3]
            for axis in range(3):
                homogeneous[i, row] += projection[row, axis] * corners[i, axis]
        x, y, z = homogeneous[i, 0], homogeneous[i, 1], homogeneous[i, 2]
        outcode &= (
            (x < 0) + 2 * (x > width * z) + 4 * (y < 0) + 8 * (y > height * z) + 16 * (z < NEAR_M) + 32 * (z > depth_m)
        )
    return outcode == 0


@compile_inline
def _clip_to_near_plane(homogeneous: FloatArray, outline: FloatArray) -> int:
    """Write the clipped polygon to `outline`, in sample coordinates, and return its vertex count."""
    count = 0
    for i in range(4):
        j = (i + 1) % 4
        if homogeneous[i, 2] >= NEAR_M:
            outline[count, 0], outline[count, 1] = (
                4 * homogeneous[i, 0] / homogeneous[i, 2],
                4 * homogeneous[i, 1] / homogeneous[i, 2],
            )
            count += 1
        if (homogeneous[i, 2] >= NEAR_M) != (homogeneous[j, 2] >= NEAR_M):
            fraction = (NEAR_M - homogeneous[i, 2]) / (homogeneous[j, 2] - homogeneous[i, 2])
            for axis in range(2):
                outline[count, axis] = (
                    4 * (homogeneous[i, axis] + fraction * (homogeneous[j, axis] - homogeneous[i, axis])) / NEAR_M
                )
            count += 1
    return count


@compile_inline
def _fit_planes(homogeneous: FloatArray, uv: FloatArray, color: FloatArray, planes: FloatArray) -> float:
    """Write rows a, b, c to `planes` such that a x + b y + c is 1, u, v, red, green or blue, divided by depth.

    Returns:
        The determinant: negative for a front-facing polygon and 0 for an edge-on one.
    """
    planes[:] = 0
    determinant = 0.0
    for i in range(3):
        j, k = (i + 1) % 3, (i + 2) % 3
        for axis in range(3):
            p, q = (axis + 1) % 3, (axis + 2) % 3
            cofactor = homogeneous[j, p] * homogeneous[k, q] - homogeneous[j, q] * homogeneous[k, p]
            determinant += cofactor * homogeneous[i, axis] / 3
            planes[0, axis] += cofactor
            for n in range(2):
                planes[1 + n, axis] += cofactor * uv[i, n] * (256 * TILE_SIZE)
            for n in range(3):
                planes[3 + n, axis] += cofactor * color[i, n]
    for row in range(6):
        for axis in range(3):
            planes[row, axis] /= determinant if determinant else 1.0
    return determinant


@compile_inline
def _evaluate_plane_on_row(planes: FloatArray, plane: int, y: int) -> tuple[float, float]:
    """Return the per-pixel increment of `plane` in row `y`, and its value at the first pixel."""
    return planes[plane, 0], planes[plane, 0] / 2 + planes[plane, 1] * (y + 0.5) + planes[plane, 2]


@compile_inline
def _compute_coverage_mask(span_ends: AnyArray, x: int) -> int:
    """Return a bit for each sample of pixel `x` that lies between the `span_ends` of its scanline."""
    samples = 0
    for line in range(4):
        left, right = min(max(span_ends[line, 0] - 4 * x, 0), 4), min(max(span_ends[line, 1] - 4 * x, 0), 4)
        samples |= max((1 << right) - (1 << left), 0) << 4 * line
    return samples


@compile_inline
def _compute_surface_weight(
    intrinsics: _CameraParameters, x: int, y: int, depth_m: float, haze_m: float, texture: int
) -> float:
    """Return the weight of the surface color against the haze and, on water, the reflected horizon."""
    range_m = depth_m * math.sqrt(((x - intrinsics.cx) ** 2 + (y - intrinsics.cy) ** 2) / intrinsics.focal_px**2 + 1)
    reflectance = 0.45 * max(1 - intrinsics.height_m / range_m, 0) ** 7 if texture == _WATER else 0.0
    return compute_transmittance(range_m, haze_m) * (1 - reflectance)


@compile_inline
def _add_haze(surface_color: float, haze: float, coverage: float) -> int:
    return int(min(max(surface_color + coverage * haze, 0.0), 1.9 * coverage))  # beyond 2, a channel would overflow


@compile_inline
def _compute_lod(planes: FloatArray, u: float, v: float, depth_m: float, texture: int) -> int:
    """Return the mipmap level, in 256ths, at which a texel is as large as a pixel."""
    x_gradient_squared = (planes[1, 0] - u * planes[0, 0]) ** 2 + (planes[2, 0] - v * planes[0, 0]) ** 2
    y_gradient_squared = (planes[1, 1] - u * planes[0, 1]) ** 2 + (planes[2, 1] - v * planes[0, 1]) ** 2
    # Aliasing at grazing angles is acceptable for noise textures, but not for facades.
    area = (
        math.sqrt(x_gradient_squared * y_gradient_squared)
        if texture < _FIRST_PATTERN
        else max(x_gradient_squared, y_gradient_squared) / 2
    )
    return int(128 * np.log2(area * (depth_m / 256) ** 2 + 1e-9))


@compile_jit
def _rasterize_polygons(
    polygons: Polygons,
    projection: FloatArray,
    intrinsics: _CameraParameters,
    depth_m: float,
    haze_m: float,
    haze_color: FloatArray,
    textures: AnyArray,
    accumulator: AnyArray,
) -> None:
    height, width = accumulator.shape[:2]
    coverage_masks = np.zeros((height, width), np.uint16)
    homogeneous, outline, planes = np.empty((4, 3)), np.empty((8, 2)), np.empty((6, 3))
    spans, span_ends = np.empty((4 * height, 2)), np.empty((4, 2), np.int64)
    for n in range(len(polygons.corners)):
        if not _project_corners(polygons.corners[n], projection, homogeneous, width, height, depth_m):
            continue
        determinant = _fit_planes(homogeneous, polygons.uv[n], polygons.color[n], planes)
        if determinant == 0 or (determinant > 0 and polygons.one_sided[n]):
            continue
        top, bottom = scan_convex_polygon(outline, _clip_to_near_plane(homogeneous, outline), spans)
        texture, opacity = polygons.texture[n], polygons.opacity[n]
        for y in range(top >> 2, bottom + 3 >> 2):
            for line in range(4):
                for end in range(2):
                    inside = top <= 4 * y + line < bottom
                    span_ends[line, end] = find_first_sample(spans[4 * y + line, end], 4 * width) if inside else 0
            _rasterize_row(
                y,
                span_ends,
                planes,
                texture,
                opacity,
                intrinsics,
                depth_m,
                haze_m,
                haze_color,
                textures,
                coverage_masks,
                accumulator,
            )


@compile_inline
def _rasterize_row(
    y: int,
    span_ends: AnyArray,
    planes: FloatArray,
    texture: int,
    opacity: float,
    intrinsics: _CameraParameters,
    depth_m: float,
    haze_m: float,
    haze_color: FloatArray,
    textures: AnyArray,
    coverage_masks: AnyArray,
    accumulator: AnyArray,
) -> None:
    """Shade pixel row `y` of one polygon, whose four scanlines run between `span_ends` (4, 2)."""
    start, stop, full_start, full_stop = 1 << 30, 0, 0, 1 << 30
    for line in range(4):
        full_start, full_stop = max(full_start, span_ends[line, 0] + 3 >> 2), min(full_stop, span_ends[line, 1] >> 2)
        if span_ends[line, 0] < span_ends[line, 1]:
            start, stop = min(start, span_ends[line, 0] >> 2), max(stop, span_ends[line, 1] + 3 >> 2)
    is_sprite, is_noise = texture >= _FIRST_SPRITE, texture < _FIRST_PATTERN
    inverse_depth = _evaluate_plane_on_row(planes, 0, y)
    u_plane = _evaluate_plane_on_row(planes, 1, y)
    v_plane = _evaluate_plane_on_row(planes, 2, y)
    red_plane = _evaluate_plane_on_row(planes, 3, y)
    green_plane = _evaluate_plane_on_row(planes, 4, y)
    blue_plane = _evaluate_plane_on_row(planes, 5, y)
    row = np.uint64(y)  # unsigned indices skip the test for a negative one
    run_stop, lod, surface_weight, haze = 0, 0, 1.0, (0.0, 0.0, 0.0)
    mip = second_mip = (0, 0)
    for x in range(start, stop):
        column = np.uint64(x)
        free_samples = samples = _ALL_SAMPLES ^ coverage_masks[row, column]
        if not free_samples:
            continue
        weight = opacity / 255 * (_OPAQUE - accumulator[row, column, 3])
        if not full_start <= x < full_stop:
            samples &= _compute_coverage_mask(span_ends, x)
            if not samples:
                continue
            weight *= _count_samples(samples) / _count_samples(free_samples)
        z = 1 / max(inverse_depth[0] * x + inverse_depth[1], 1e-6)
        if z > depth_m:
            continue
        u, v = (u_plane[0] * x + u_plane[1]) * z, (v_plane[0] * x + v_plane[1]) * z
        if x >= run_stop:
            run_stop, lod = x + _SHADING_RUN_PX, _compute_lod(planes, u, v, z, texture)
            # For noise, dither between the two nearest levels by row instead of blending them.
            lod += (y * 159 & 255) if is_noise else 128 * is_sprite
            mip = locate_mipmap(texture, lod)
            second_mip = locate_mipmap(texture, lod - _COARSE_NOISE_LOD if is_noise else lod + 256)
            surface_weight = _compute_surface_weight(intrinsics, x, y, z, haze_m, texture)
            haze = (
                (1 - surface_weight) * haze_color[0],
                (1 - surface_weight) * haze_color[1],
                (1 - surface_weight) * haze_color[2],
            )

        texel = sample_bilinear(textures, mip, int(u), int(v), not is_sprite)
        if not texel:
            continue
        gain = weight * surface_weight * z * (255 / 128)
        if is_noise:
            gain *= (
                unpack_channels(
                    sample_bilinear(
                        textures, second_mip, int(u / _COARSE_NOISE_SCALE), int(v / _COARSE_NOISE_SCALE), True
                    )
                )[0]
                / 128
            )
        elif not is_sprite and lod > 0:
            texel = blend_texels(texel, sample_bilinear(textures, second_mip, int(u), int(v), True), lod & 255)
        red, green, blue, alpha = unpack_channels(texel)
        coverage = weight * alpha
        accumulator[row, column, 0] += _add_haze(gain * red * (red_plane[0] * x + red_plane[1]), haze[0], coverage)
        accumulator[row, column, 1] += _add_haze(
            gain * green * (green_plane[0] * x + green_plane[1]), haze[1], coverage
        )
        accumulator[row, column, 2] += _add_haze(gain * blue * (blue_plane[0] * x + blue_plane[1]), haze[2], coverage)
        accumulator[row, column, 3] += int(coverage + 0.5)
        if accumulator[row, column, 3] > _NEARLY_OPAQUE:
            coverage_masks[row, column] = _ALL_SAMPLES
        elif not is_sprite and opacity == 1:
            coverage_masks[row, column] |= samples
