"""Simulate the camera and aircraft motion of one sequence: everything that its labels need, without rendering."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from laa3d_devkit.errors import LAA3DError
from laa3d_devkit.geometry import NEAR_M, Boxes, Camera, Transform
from laa3d_devkit.sim.aircraft import load_model
from laa3d_devkit.sim.aircraft.variants import VARIANT_COUNT, build_variant
from laa3d_devkit.sim.motion import rigs
from laa3d_devkit.sim.motion.flight import Flight
from laa3d_devkit.sim.motion.placement import MARGIN_FRAMES, FlightPlacer
from laa3d_devkit.sim.motion.recorded import read_recording
from laa3d_devkit.sim.sampling import choose_uniform
from laa3d_devkit.sim.sequence_plan import SequencePlan
from laa3d_devkit.sim.settings import Settings
from laa3d_devkit.utils.parallel import make_block_slices
from laa3d_devkit.utils.typing import AnyArray, FloatArray

_FRAMES_PER_BLOCK = 512  # each frame holds a transformed copy of the convex hull


@dataclass(frozen=True, eq=False)
class StagedSequence:
    """The camera and the aircraft at each of T frames."""

    plan: SequencePlan
    times_s: FloatArray
    cameras: Camera
    world_T_camera: Transform
    flights: list[Flight]

    @classmethod
    def from_plan(cls, plan: SequencePlan, settings: Settings) -> StagedSequence:
        """Simulate the motion of `plan`. The result is deterministic."""
        rng = plan.make_rng("motion")
        times_s = np.arange(-MARGIN_FRAMES, plan.frame_count + MARGIN_FRAMES) / settings.frame_rate_hz
        focal_px = rigs.sample_focal_lengths(rng, times_s, plan.focal_px, settings.focal_px, plan.has_zoom)
        rig = rigs.sample_rig(rng, plan.rig, times_s, focal_px, settings.image_size, skyward=plan.background == "sky")
        placer = FlightPlacer(
            rng, times_s, rig, {class_settings.name: class_settings.range_m for class_settings in settings.classes}
        )
        variant_rng = plan.make_rng("variants")
        for aircraft_index, model in enumerate(map(load_model, plan.aircraft)):
            if variant_rng.random() < settings.variant_share:
                model = build_variant(model, int(variant_rng.integers(VARIANT_COUNT)))
            if aircraft_index == 0 and settings.recordings:
                placer.add_replay(model, recording := read_recording(choose_uniform(rng, settings.recordings)))
                if not placer.flights:
                    raise LAA3DError(
                        f"{recording.path} leaves the range_m of {model.category!r}. Widen it, or use fewer frames."
                    )
            elif 0 < aircraft_index < plan.swarm_size and placer.flights:
                placer.add_follower(model, placer.flights[0])
            elif aircraft_index and rng.random() < settings.crossing_share:
                placer.add_flight(model, "cruise", crossing=True)
            else:
                placer.add_flight(model, choose_uniform(rng, settings.manoeuvres))
        rig, frame_slice = placer.rig, slice(MARGIN_FRAMES, -MARGIN_FRAMES)
        flights = [flight.slice_frames(frame_slice) for flight in placer.flights]
        return cls(plan, times_s[frame_slice], rig.cameras.take(frame_slice), rig.world_T_camera[frame_slice], flights)

    def compute_annotations(self) -> dict[str, AnyArray]:
        """Return columns with one row per aircraft and frame in which it is at least partly in the image."""
        flight_count, frame_count = len(self.flights), len(self.times_s)
        camera_T_world = self.world_T_camera.inverse()
        poses, bounds = np.empty((frame_count, flight_count, 7)), np.empty((frame_count, flight_count, 4))
        for index, flight in enumerate(self.flights):
            camera_T_body = camera_T_world @ flight.world_T_body
            poses[:, index] = camera_T_body.vector
            bounds[:, index] = self._compute_hull_box2d(camera_T_body.matrix[:, :3], flight.model.hull)
        frame_indices, track_indices = np.nonzero(np.all(bounds[..., :2] < bounds[..., 2:], axis=-1))
        size = np.reshape([flight.model.size_m for flight in self.flights], (-1, 3))[track_indices]
        center, rotation = poses[frame_indices, track_indices, :3], poses[frame_indices, track_indices, 3:]
        # The cuboid's projection is clipped exactly at the image border, where it may be the tighter bound.
        cuboid_box2d = Boxes.unchecked(center=center, size=size, rotation=rotation).box2d(
            self.cameras.take(frame_indices)
        )
        box2d = np.clip(
            bounds[frame_indices, track_indices], np.tile(cuboid_box2d[:, :2], 2), np.tile(cuboid_box2d[:, 2:], 2)
        )
        is_in_image = np.all(box2d[:, :2] < box2d[:, 2:], axis=-1)
        columns = {
            "frame": frame_indices,
            "track": track_indices,
            "center": center,
            "size": size,
            "rotation": rotation,
            "box2d": box2d,
        }
        return {name: column[is_in_image] for name, column in columns.items()}

    def _compute_hull_box2d(self, camera_T_body: FloatArray, hull: FloatArray) -> FloatArray:
        """Return the (T, 4) bounding boxes of the projected `hull`, clipped to the image."""
        parts = [
            _compute_normalized_bounds(camera_T_body[frame_slice], hull)
            for frame_slice in make_block_slices(len(camera_T_body), _FRAMES_PER_BLOCK)
        ]
        x1, y1, x2, y2, max_depth_m = np.hstack(parts)
        corners_px = [*self.cameras.plane_to_pixels(x1, y1), *self.cameras.plane_to_pixels(x2, y2)]
        size = [self.cameras.width, self.cameras.height] * 2
        return np.asarray(np.clip(np.transpose(corners_px), 0, size) * (max_depth_m > NEAR_M)[:, None])


def _compute_normalized_bounds(camera_T_body: FloatArray, hull: FloatArray) -> FloatArray:
    """Return (5, T): the bounds x1, y1, x2, y2 of `hull` on the plane z = 1, and its maximum depth."""
    rows = camera_T_body.transpose(1, 0, 2)
    points = (rows.reshape(-1, 4) @ np.vstack([hull.T, np.ones(len(hull))])).reshape(3, -1, len(hull))
    plane = points[:2] * (1 / np.maximum(points[2], NEAR_M))
    return np.vstack([plane.min(axis=2), plane.max(axis=2), points[2].max(axis=1)])
