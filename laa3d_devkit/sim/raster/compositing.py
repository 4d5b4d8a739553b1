"""Composite aircraft over the scenery image and measure their visibility."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from laa3d_devkit.geometry import NEAR_M, Camera
from laa3d_devkit.media import Image
from laa3d_devkit.sim.jit import compile_jit
from laa3d_devkit.sim.raster.effects import MAX_MOTION_BLUR_PX, apply_motion_blur
from laa3d_devkit.sim.raster.mesh_rasterizer import MeshInstance, render_instance
from laa3d_devkit.sim.raster.polygon_rasterizer import compute_scenery_transmittance
from laa3d_devkit.sim.scenery.world import World
from laa3d_devkit.utils.typing import AnyArray, FloatArray

_NAVIGATION_LIGHT_COLORS = {"left": (1.0, 0.16, 0.1), "right": (0.2, 1.0, 0.4), "tail": (1.0, 1.0, 1.0)}
_GLOW_RADIUS_PX = 8


@dataclass(frozen=True, eq=False)
class RenderCamera:
    """The intrinsics, pose and exposure time of one frame."""

    camera: Camera
    world_T_camera: FloatArray
    """A 4 x 4 matrix."""
    exposure_s: float = 0.0


def composite_instances(
    image: Image, world: World, render_camera: RenderCamera, instances: Sequence[MeshInstance], motions_px: FloatArray
) -> FloatArray:
    """Draw `instances` into `image`, blurred by `motions_px` (N, 2), and return their (N,) visibility.

    Visibility is the fraction of an instance's in-image area that no scenery or other instance occludes.
    """
    visible_area, total_area = np.zeros(len(instances)), np.zeros(len(instances))
    layers: list[tuple[int, int, AnyArray]] = []
    for index in np.argsort([math.hypot(*instance.camera_T_body[:3, 3]) for instance in instances]):
        instance = instances[index]
        has_lights = world.weather.is_night and instance.model.category != "bird"
        margin_px = min(math.hypot(*motions_px[index]), MAX_MOTION_BLUR_PX) / 2 + 1 + has_lights * _GLOW_RADIUS_PX
        left, top, right, bottom = _compute_pixel_bounds(instance, render_camera.camera, margin_px)
        if left >= right or top >= bottom:
            continue
        window = render_camera.camera.crop(left, top, right - left, bottom - top)
        rgba = render_instance(instance, window, world, render_camera.world_T_camera[:3, :3], render_camera.exposure_s)
        if has_lights:
            _add_navigation_lights(rgba, instance, window)
        rgba = apply_motion_blur(rgba, motions_px[index])
        total_area[index] = rgba[..., 3].sum()
        transmittance = compute_scenery_transmittance(
            world, window, render_camera.world_T_camera, instance.camera_T_body[2, 3]
        )
        if transmittance.min() < 1:
            rgba *= transmittance[..., None]
        visible_alpha = rgba[..., 3].copy()
        for nearer_left, nearer_top, nearer in layers:
            _apply_occlusion(visible_alpha, nearer, nearer_left - left, nearer_top - top)
        visible_area[index] = visible_alpha.sum()
        layers.append((left, top, rgba))
    for left, top, rgba in reversed(layers):
        _blend_over(image, rgba, left, top)
    return np.minimum(visible_area / np.maximum(total_area, 1e-9), 1)


def _compute_pixel_bounds(instance: MeshInstance, camera: Camera, margin_px: float) -> tuple[int, int, int, int]:
    """Return the left, top, right and bottom of the pixels that `instance` can cover."""
    x, y, z = instance.camera_T_body[:3, :3] @ instance.model.hull.T + instance.camera_T_body[:3, 3:]
    if z.max() < NEAR_M:
        return 0, 0, 0, 0
    z = np.maximum(z, NEAR_M)
    u, v = camera.plane_to_pixels(x / z, y / z)
    left, top = (max(math.floor(values.min() - margin_px), 0) for values in (u, v))
    return (
        left,
        top,
        min(math.ceil(u.max() + margin_px), camera.width),
        min(math.ceil(v.max() + margin_px), camera.height),
    )


def _add_navigation_lights(rgba: AnyArray, instance: MeshInstance, window: Camera) -> None:
    """Add a red light on the left, a green one on the right, and a white strobe at the tail."""
    camera_R_body, center = instance.camera_T_body[:3, :3], instance.camera_T_body[:3, 3]
    sigma_px = min(0.8 + 0.008 * instance.model.span_m * window.fx / math.hypot(*center), _GLOW_RADIUS_PX / 3)
    for name, color in _NAVIGATION_LIGHT_COLORS.items():
        u, v = window.project(camera_R_body @ instance.model.keypoints[name] + center)
        if np.isnan(u) or (name == "tail" and instance.time_s % 1 > 0.25):
            continue
        rows, columns = (
            slice(max(int(coordinate) - _GLOW_RADIUS_PX, 0), max(int(coordinate) + _GLOW_RADIUS_PX, 0))
            for coordinate in (v, u)
        )
        dy, dx = np.arange(window.height)[rows, None] + 0.5 - v, np.arange(window.width)[columns] + 0.5 - u
        # Additive blending: alpha is unchanged.
        rgba[rows, columns, :3] += 1.5 * np.exp(-(dx * dx + dy * dy) / (2 * sigma_px**2))[..., None] * color


@compile_jit
def _apply_occlusion(visible_alpha: AnyArray, occluder_rgba: AnyArray, left: int, top: int) -> None:
    for y in range(max(top, 0), min(top + occluder_rgba.shape[0], visible_alpha.shape[0])):
        for x in range(max(left, 0), min(left + occluder_rgba.shape[1], visible_alpha.shape[1])):
            visible_alpha[y, x] *= max(1 - occluder_rgba[y - top, x - left, 3], 0)


@compile_jit
def _blend_over(image: Image, rgba: AnyArray, left: int, top: int) -> None:
    for y in range(rgba.shape[0]):
        for x in range(rgba.shape[1]):
            if rgba[y, x, 3] or rgba[y, x, 0]:
                for c in range(3):
                    value = image[top + y, left + x, c] * (1 - rgba[y, x, 3]) + 255 * rgba[y, x, c]
                    image[top + y, left + x, c] = min(max(value + 0.5, 0), 255)
