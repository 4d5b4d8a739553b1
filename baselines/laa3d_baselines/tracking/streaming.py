"""`Tracker`: online tracking of one sequence, frame by frame."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from laa3d_baselines.tracking.ab3dmot import AB3DMOT
from laa3d_baselines.tracking.engine import Detections, Engine, FrameIntervals, get_accelerator
from laa3d_baselines.tracking.ray import Ray
from laa3d_baselines.tracking.score_scale import compute_sure_score, fill_sure_score
from laa3d_baselines.tracking.settings import TrackerSettings, load_tracker
from laa3d_baselines.tracking.user_trackers import PerClassTracker, make_settings_factory
from laa3d_devkit import Boxes, Camera, Transform
from laa3d_devkit.errors import LAA3DError
from laa3d_devkit.geometry import norm, rotations
from laa3d_devkit.utils.typing import FloatArray, PathLike

if TYPE_CHECKING:
    import torch

ENGINES: dict[str, type[Engine]] = {"ab3dmot": AB3DMOT, "ray": Ray}
DEFAULT_RATE_HZ = 10.0

_UNKNOWN_POSE = np.full((1, 7), np.nan)
# Multiplying by a quaternion as a 4x4 matrix: for one pose a frame, far fewer calls than `rotations` makes.
_PRODUCTS = rotations.multiply(np.eye(4)[:, None], np.eye(4))
_FROM_LEFT, _FROM_RIGHT = (_PRODUCTS.transpose(order).reshape(4, 16) for order in ((0, 2, 1), (1, 2, 0)))


def compute_camera_motion(world_T_previous: FloatArray, world_T_camera: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return `FrameIntervals.camera_T_previous` and `quaternion_rotation` between poses (N, 7)."""
    camera_R_world = rotations.invert(world_T_camera[:, 3:])
    from_left = (camera_R_world @ _FROM_LEFT).reshape(-1, 4, 4)
    camera_R_previous = (from_left @ world_T_previous[:, 3:, None])[..., 0]
    quaternion_rotation = (camera_R_previous @ _FROM_LEFT).reshape(-1, 4, 4)
    # q p q* rotates the point p: one product from the left, and one from the right.
    rotation_matrix = quaternion_rotation @ (rotations.invert(camera_R_previous) @ _FROM_RIGHT).reshape(-1, 4, 4)
    to_camera = from_left @ (world_T_camera[:, 3:] @ _FROM_RIGHT).reshape(-1, 4, 4)
    motion = np.zeros(quaternion_rotation.shape)
    motion[:, :3, :3], motion[:, 3, 3] = rotation_matrix[:, 1:, 1:], 1
    motion[:, :3, 3:] = to_camera[:, 1:, 1:] @ (world_T_previous - world_T_camera)[:, :3, None]
    return motion, quaternion_rotation


def tracks_to_boxes(center: FloatArray, shape: FloatArray, **details: np.typing.NDArray[np.generic]) -> Boxes:
    """Convert tracks to boxes, and normalize their filtered quaternions."""
    rotation = shape[:, 3:] / norm(shape[:, 3:])[:, None]
    return Boxes.unchecked(center=center, size=shape[:, :3], rotation=rotation, **details)


def _get_focal_px(camera: Camera | ArrayLike | None) -> float:
    if camera is None:
        return np.nan
    return (camera if isinstance(camera, Camera) else Camera.from_matrix(camera, 1, 1)).fx


class Tracker:
    """An online tracker for one sequence. It returns the same tracks as `track`, given the same `sure_score`.

    tracker = Tracker("ray", frame_rate_hz=30)
    for image in video:
        tracks = tracker.update(detector(image, K), camera)
    """

    def __init__(
        self,
        settings: TrackerSettings | PathLike = "ray",
        *,
        frame_rate_hz: float = DEFAULT_RATE_HZ,
        device: str | torch.device = "cpu",
    ) -> None:
        """Create a tracker from `settings` (a tracker's name or a fitted file) for `frame_rate_hz`, on `device`."""
        if not 0 < frame_rate_hz < math.inf:
            raise LAA3DError(f"frame_rate_hz must be a positive number, not {frame_rate_hz}.")
        self.settings, self._frame_rate_hz = load_tracker(settings), frame_rate_hz
        self._period_s, self._device = 1 / frame_rate_hz, get_accelerator(device)
        self.reset()

    def reset(self) -> None:
        """Delete all tracks, to start a new sequence."""
        self._user_tracker = None
        if self.settings.tracker not in ENGINES:
            self._user_tracker = PerClassTracker(make_settings_factory(self.settings), self._frame_rate_hz)
            return
        self._min_score, self._max_score, self._sure_score = math.inf, -math.inf, math.nan
        self._engine = ENGINES[self.settings.tracker](
            fill_sure_score([self.settings.of("")], self._sure_score), 1, self._device
        )
        self._class_index_by_name: dict[str, int] = {}
        self._names = np.array([], object)
        self._type_codes: dict[str, int] = {}
        self._pose = _UNKNOWN_POSE

    def update(
        self,
        boxes: Boxes,
        camera: Camera | ArrayLike | None = None,
        *,
        world_T_camera: Transform | None = None,
        elapsed_frames: float = 1,
    ) -> Boxes:
        """Advance by one frame and return its tracks, in its camera coordinate system.

        Args:
            boxes: The frame's detections, with classes and rotations. Pass empty `Boxes` for a frame without any.
            camera: The frame's `Camera` or intrinsic matrix.
            world_T_camera: The camera's pose, for camera motion compensation.
            elapsed_frames: The frames since the last call; more than 1 after dropped frames.
        """
        if not 0 < elapsed_frames < math.inf:
            raise LAA3DError(f"elapsed_frames must be a positive number, not {elapsed_frames}.")
        if not isinstance(world_T_camera, Transform | None):
            raise LAA3DError("world_T_camera must be a Transform; Transform.from_matrix(matrix) makes one.")
        if not isinstance(boxes, Boxes) or (len(boxes) and (boxes.category is None or not boxes.has_rotation.all())):
            raise LAA3DError("A tracker takes Boxes with a category and a rotation; for none, Boxes([], []).")
        if self._user_tracker is not None:
            return self._user_tracker.update(
                boxes,
                camera=camera,
                world_T_camera=world_T_camera,
                elapsed_frames=elapsed_frames,
                elapsed_s=elapsed_frames * self._period_s,
            )
        detections = self._convert_detections(boxes)
        pose = _UNKNOWN_POSE if world_T_camera is None else world_T_camera.vector[None]
        motion, self._pose = compute_camera_motion(self._pose, pose), pose
        interval_values = np.array([[elapsed_frames], [elapsed_frames * self._period_s], [_get_focal_px(camera)]])
        intervals = FrameIntervals(
            interval_values[0], interval_values[1], interval_values[2], np.isnan(pose[:, 0]), *motion
        )
        state, center, shape = self._engine.advance(detections, intervals, [1])[0]
        track_id = np.array([str(number) for number in state["id"].tolist()], object)
        details = {"category": self._names[state["class_index"]], "score": state["score"], "track_id": track_id}
        if self._type_codes:
            details["aircraft_type"] = np.array([*self._type_codes, None], object)[state["aircraft_type"]]
        return tracks_to_boxes(center, shape, **details)

    def _configure_engine(self, score: FloatArray, *, has_new_class: bool) -> None:
        """Update the engine's settings if there is a new class, or if `score` changes the default `sure_score`."""
        self._min_score, self._max_score = min(self._min_score, score.min()), max(self._max_score, score.max())
        sure_score = compute_sure_score(self._min_score, self._max_score, is_online=True)
        if has_new_class or sure_score != self._sure_score:
            self._sure_score = sure_score
            self._engine.configure(fill_sure_score([self.settings.of(name) for name in self._names], sure_score))

    def _convert_detections(self, boxes: Boxes) -> Detections:
        count, names = len(boxes), [] if boxes.category is None else [str(name) for name in boxes.category]
        score = np.ones(count) if boxes.score is None else boxes.score
        range_std_m = np.full(count, np.nan) if boxes.range_std_m is None else boxes.range_std_m
        if (range_std_m < 0).any() or np.isinf(range_std_m).any():
            raise LAA3DError(f"range_std_m must be finite and not negative, not {range_std_m.tolist()}.")
        if not np.isfinite(score).all():
            raise LAA3DError(f"Scores must be finite, not {score.tolist()}.")
        class_count = len(self._names)
        for name in names:
            if name.casefold() not in self._class_index_by_name:
                self._class_index_by_name[name.casefold()], self._names = (
                    len(self._names),
                    np.append(self._names, [name]),
                )
        if count:
            self._configure_engine(score, has_new_class=len(self._names) > class_count)
        class_index = np.array([self._class_index_by_name[name.casefold()] for name in names], np.int64)
        shape = np.concatenate([boxes.size, boxes.rotation], axis=1)
        zeros = np.zeros(count, np.int64)
        type_codes = np.full(count, -1)
        if boxes.aircraft_type is not None:
            for index, type_name in enumerate(boxes.aircraft_type):
                if type_name is not None:
                    type_codes[index] = self._type_codes.setdefault(type_name, len(self._type_codes))
        return Detections(zeros, zeros, class_index, score, boxes.center, shape, range_std_m, type_codes)
