"""`Trajectory`: the boxes of one instance over time."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import numpy as np

from laa3d_devkit.errors import LAA3DError, MissingFieldError
from laa3d_devkit.geometry import Boxes, Transform
from laa3d_devkit.tables.storage import tokens
from laa3d_devkit.tables.storage.store import Store
from laa3d_devkit.utils.typing import FloatArray, IntArray


@dataclass(frozen=True, eq=False)
class Trajectory:
    """The annotations of one instance, in order."""

    token: str
    numbers: IntArray
    """(N,): the frame numbers."""
    times_s: FloatArray | None
    """(N,): the timestamps, or else the frame numbers over the frame rate; None if neither is known."""
    boxes: Boxes
    coordinates: Literal["world", "camera"]
    """The coordinate system: world if the sequence has camera poses, else that of each frame's camera."""

    def __len__(self) -> int:
        return len(self.numbers)

    @property
    def positions_m(self) -> FloatArray:
        """(N, 3) box centers."""
        return self.boxes.center

    @property
    def velocities_m_s(self) -> FloatArray:
        """(N, 3) central differences, one-sided at both ends. A track of one frame gives NaN."""
        if self.times_s is None:
            raise MissingFieldError(
                f"The velocity of {self.token} needs timestamps or a frame rate, and the dataset has neither. "
                "Pass frame_rate_hz=."
            )
        indices = np.arange(len(self))
        previous_indices, next_indices = np.maximum(indices - 1, 0), np.minimum(indices + 1, len(self) - 1)
        elapsed_s = self.times_s[next_indices] - self.times_s[previous_indices]
        displacement_m = self.positions_m[next_indices] - self.positions_m[previous_indices]
        return displacement_m / np.where(elapsed_s > 0, elapsed_s, np.nan)[:, None]


def has_poses(store: Store, sequence: int) -> bool:
    """Return whether any frame of the sequence with the row index `sequence` in `store` has a camera pose."""
    return not np.isnan(
        store.get_column("frame", "world_T_camera")[store.get_child_slice("frame", "sequence", sequence), 0]
    ).all()


def build_trajectory(
    store: Store, instance_index: int, annotation_indices: IntArray, frame_rate_hz: float | None = None
) -> Trajectory:
    """Build the trajectory of `instance_index` through `annotation_indices` of `store`.

    `frame_rate_hz` is used if the sequence has neither timestamps nor a frame rate.
    """
    if frame_rate_hz is not None and not 0 < frame_rate_hz < np.inf:
        raise LAA3DError(f"frame_rate_hz must be a positive number, not {frame_rate_hz}.")
    sequence = store.get_column("instance", "sequence").item(instance_index)
    frames = store.get_column("annotation", "frame")[annotation_indices]
    numbers, times_s = store.get_column("frame", "number")[frames], store.get_column("frame", "timestamp")[frames]
    if np.isnan(times_s).any():
        stored_hz = store.get_column("sequence", "frame_rate_hz").item(sequence)
        times_s = numbers / (stored_hz if stored_hz > 0 else frame_rate_hz or np.nan)
    poses = store.get_column("frame", "world_T_camera")
    uses_world_coordinates = has_poses(store, sequence)
    if uses_world_coordinates and len(without_pose := frames[np.isnan(poses[frames, 0])]):
        raise MissingFieldError(
            f"The frame {store.get_frame_tokens(without_pose[:1])[0]} has no world_T_camera, "
            f"but others of its sequence "
            "do, so the track's motion in the world frame is unknown there. Add the pose, or call get_trajectory on "
            "ds.select(frame=[...]) with the frames that have one."
        )
    boxes = store.get_labeled_boxes(annotation_indices)
    return Trajectory(
        token=tokens.get_tokens(store, "instance", np.array([instance_index]))[0],
        numbers=numbers,
        times_s=None if np.isnan(times_s).any() else times_s,
        boxes=boxes.transform(Transform.from_vector(poses[frames])) if uses_world_coordinates else boxes,
        coordinates="world" if uses_world_coordinates else "camera",
    )
