"""Render the frames of a staged sequence."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from laa3d_devkit.geometry import Transform
from laa3d_devkit.geometry.rotations import xyz_rad_to_quaternion
from laa3d_devkit.geometry.vectors import norm, stack_components
from laa3d_devkit.media import Image
from laa3d_devkit.sim.aircraft import AircraftModel, birds
from laa3d_devkit.sim.aircraft.liveries import sample_livery
from laa3d_devkit.sim.aircraft.shapes import PaintRegion
from laa3d_devkit.sim.math_utils import azimuth_to_direction, wrap_angle_rad
from laa3d_devkit.sim.raster.background_frames import iter_scenery_frames
from laa3d_devkit.sim.raster.compositing import RenderCamera, composite_instances
from laa3d_devkit.sim.raster.effects import SensorModel, add_rain, apply_motion_blur
from laa3d_devkit.sim.raster.mesh_rasterizer import MeshInstance
from laa3d_devkit.sim.sampling import Rng, choose_uniform, sample_log_uniform, sample_smooth_noise
from laa3d_devkit.sim.scenery.scene_builder import ViewExtent
from laa3d_devkit.sim.scenery.world import World
from laa3d_devkit.sim.settings import is_image_background
from laa3d_devkit.sim.staged_sequence import StagedSequence
from laa3d_devkit.utils.typing import FloatArray

_CLEAN_JPEG_QUALITY = 95
_BIRD_COLORS = ((0.02, 0.02, 0.02), (0.07, 0.05, 0.035), (0.2, 0.2, 0.21), (0.7, 0.7, 0.7))


@dataclass(frozen=True, eq=False)
class _SceneObject:
    """The per-frame model and pose of an aircraft or a bird."""

    models: list[AircraftModel]
    palette: FloatArray
    world_T_body: Transform
    tilt_rad: FloatArray


class SequenceRenderer:
    """The scenery, liveries and sensor model of one sequence. The scene does not depend on `look`."""

    def __init__(self, sequence: StagedSequence, look: str) -> None:
        plan, self.sequence = sequence.plan, sequence
        rng, view_extent = plan.make_rng("scenery"), _compute_view_extent(sequence)
        if is_image_background(plan.background):
            self.world = World.from_background_image(rng, Path(plan.background), view_extent)
        else:
            self.world = World.build_procedural(rng, plan.background, plan.condition, view_extent)
        rng = plan.make_rng("actors")
        self._scene_objects = [
            _SceneObject(
                [flight.model] * plan.frame_count,
                sample_livery(rng, flight.model),
                flight.world_T_body,
                flight.tilt_rad,
            )
            for flight in sequence.flights
        ]
        self._scene_objects += _sample_birds(rng, sequence)
        self._sensor = (
            SensorModel.sample_random(plan.make_rng("sensor"), self.world.weather, sequence.times_s)
            if look == "camera"
            else None
        )
        self.jpeg_quality = self._sensor.jpeg_quality if self._sensor else _CLEAN_JPEG_QUALITY

    def iter_frames(self) -> Iterator[tuple[Image, FloatArray]]:
        """Yield each frame's image and the visibility of each flight in it."""
        sequence, weather = self.sequence, self.world.weather
        rain_rng, grain_rng = sequence.plan.make_rng("rain"), sequence.plan.make_rng("grain")
        slant, time_offset_s = rain_rng.normal(0, 0.15), rain_rng.uniform(0, 100)
        world_T_camera, camera_T_world = sequence.world_T_camera.matrix, sequence.world_T_camera.inverse()
        camera_T_bodies = [(camera_T_world @ scene_object.world_T_body).matrix for scene_object in self._scene_objects]
        motions_px = np.zeros((len(sequence.times_s), len(self._scene_objects), 2))
        for index, poses in enumerate(camera_T_bodies):
            motions_px[:, index] = self._compute_motion_blur_px(
                lambda rows, frame_indices, poses=poses: poses[rows, :3, 3]
            )
        distant_point = sequence.world_T_camera.apply([0, 0, 1e5])
        pan_px = self._compute_motion_blur_px(
            lambda rows, frame_indices: camera_T_world[rows].apply(distant_point[frame_indices])
        )

        for frame_index, image in enumerate(iter_scenery_frames(self.world, sequence.cameras, world_T_camera)):
            image = apply_motion_blur(image, pan_px[frame_index])
            time_s = time_offset_s + sequence.times_s[frame_index]
            instances = [
                MeshInstance(
                    scene_object.models[frame_index],
                    scene_object.palette,
                    poses[frame_index],
                    time_s,
                    scene_object.tilt_rad[frame_index],
                )
                for scene_object, poses in zip(self._scene_objects, camera_T_bodies, strict=True)
            ]
            render_camera = RenderCamera(
                sequence.cameras.take(frame_index), world_T_camera[frame_index], weather.exposure_s
            )
            visibility = composite_instances(image, self.world, render_camera, instances, motions_px[frame_index])
            if weather.preset.weather == "rain":
                add_rain(rain_rng, image, slant, weather.horizon)
            yield (
                self._sensor.apply_to_image(grain_rng, image, frame_index) if self._sensor else image,
                visibility[: len(sequence.flights)],
            )

    def _compute_motion_blur_px(self, get_points_in_camera: Callable[..., FloatArray]) -> FloatArray:
        """Return the (T, 2) image motion of a point during each exposure.

        `get_points_in_camera(rows, frame_indices)` returns the point of each frame in the camera coordinates of `rows`.
        """
        times_s, frame_indices = self.sequence.times_s, np.arange(len(self.sequence.times_s))
        before, after = np.maximum(frame_indices - 1, 0), np.minimum(frame_indices + 1, frame_indices[-1])
        start, end = (
            self.sequence.cameras.take(rows).project(get_points_in_camera(rows, frame_indices))
            for rows in (before, after)
        )
        elapsed_s = np.maximum(times_s[after] - times_s[before], 1e-9)[:, None]
        return np.nan_to_num((end - start) * self.world.weather.exposure_s / elapsed_s)


def _compute_view_extent(sequence: StagedSequence) -> ViewExtent:
    cameras, camera_positions = sequence.cameras, sequence.world_T_camera.translation
    border_px = stack_components(np.array([[0], [0.5], [1]]) * cameras.width, np.array([0, 0.5, 1]) * cameras.height)
    rays = sequence.world_T_camera.apply(cameras.rays(border_px.reshape(-1, 1, 2))) - camera_positions
    center_azimuth = np.arctan2(*rays[4].sum(axis=0)[1::-1])
    bearings = wrap_angle_rad(np.arctan2(rays[..., 1], rays[..., 0]) - center_azimuth)
    rows = np.unique(np.linspace(0, len(camera_positions) - 1, len(camera_positions) // 3 + 2).astype(int))
    targets = [flight.world_T_body.translation[rows] for flight in sequence.flights]
    radii_m = [flight.model.span_m / 2 for flight in sequence.flights]
    return ViewExtent(
        center_azimuth + (bearings.max() + bearings.min()) / 2,
        float(np.ptp(bearings)) / 2 + 0.01,
        np.arcsin([rays[..., 2].min(), rays[..., 2].max()]),
        float(norm(camera_positions[:, :2]).max()),
        # The camera's own path counts as a flight, so that nothing is built on it.
        np.tile(camera_positions[rows], (len(targets) + 1, 1)),
        np.concatenate([*targets, camera_positions[rows]]),
        np.repeat([*radii_m, 1.0], len(rows)),
    )


def _sample_birds(rng: Rng, sequence: StagedSequence) -> list[_SceneObject]:
    """Sample zero or more flocks that cross the image at the apparent size of a distant drone."""
    times_s, scene_objects = sequence.times_s, []
    for _ in range(rng.poisson(0.35 + 0.04 * times_s[-1])):
        frame_index, span_m = int(rng.integers(len(times_s))), choose_uniform(rng, birds.SPANS_M)
        camera, heading = sequence.cameras.take(frame_index), rng.uniform(0, 2 * np.pi)
        range_m = np.clip(camera.fx * span_m / sample_log_uniform(rng, 7, 45), 20, 400)
        point = sequence.world_T_camera[frame_index].apply(
            range_m * camera.rays(rng.random(2) * [camera.width, 0.8 * camera.height])
        )
        track = point + np.outer(times_s - times_s[frame_index], azimuth_to_direction(heading)) * rng.uniform(5, 13)
        palette = np.tile([*choose_uniform(rng, _BIRD_COLORS), 0.05], (len(PaintRegion), 1))
        palette[PaintRegion.TIP, :3] = _BIRD_COLORS[0]
        for _ in range(choose_uniform(rng, (1, 1, 1, 2, 5))):
            drift = sample_smooth_noise(rng, times_s, (0.05, 0.4), 5)
            positions = track + rng.normal(0, 3 * span_m, 3) + 0.5 * drift[:, :3]
            if positions[:, 2].min() > 1 and norm(positions - sequence.world_T_camera.translation).min() > 12:
                flap_phase = (times_s * 3.7 / np.sqrt(span_m) + rng.random()) * birds.FLAP_STEP_COUNT
                steps = np.where(drift[:, 3] > 0.5, 0, flap_phase.astype(int) % birds.FLAP_STEP_COUNT)
                pose = Transform(xyz_rad_to_quaternion(stack_components(0.3 * drift[:, 4], 0, heading)), positions)
                scene_objects.append(
                    _SceneObject([birds.build_bird(span_m, int(step)) for step in steps], palette, pose, 0 * times_s)
                )
    return scene_objects
