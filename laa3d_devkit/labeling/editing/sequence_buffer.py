"""An editable copy of one sequence's labels, by frame and track, with keyframe interpolation.

A key is `<category>:<track id>`, or `@<index in the frame>` for a box without a track. A keyframe is any box that
was not interpolated. Interpolated boxes always form a contiguous run between two keyframes.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Container, Iterable, Iterator, Sequence
from itertools import count

import numpy as np
from msgspec.structs import replace

from laa3d_devkit.errors import NotFoundError
from laa3d_devkit.geometry import Boxes, Camera, Transform
from laa3d_devkit.tables.editor import Snapshot
from laa3d_devkit.tables.storage.edits import AnnotationEdit, FrameLabels
from laa3d_devkit.tables.storage.journal import get_sequence_slice
from laa3d_devkit.tables.storage.store import Store

MAX_KEYFRAME_DISTANCE = 600
"""A new keyframe is interpolated to keyframes within this many frames."""

_NO_ROTATION = (np.nan,) * 4


def make_track_key(category: str, track_id: str) -> str:
    """Return the key of the track with `category` and `track_id`."""
    return f"{category}:{track_id}"


def find_unused_track_id(used_ids: Container[str | None]) -> str:
    """Return the lowest positive integer, as a string, that is not in `used_ids`."""
    return next(text for text in map(str, count(1)) if text not in used_ids)


def index_by_key(labels: FrameLabels) -> dict[str, AnnotationEdit]:
    """Return a frame's `labels` by key. A second box with the same track ID is treated as having no track."""
    label_by_key: dict[str, AnnotationEdit] = {}
    for index, label in enumerate(labels or ()):
        key = None if label.track_id is None else make_track_key(label.category, label.track_id)
        label_by_key[f"@{index}" if key is None or key in label_by_key else key] = label
    return label_by_key


def labels_to_boxes(labels: Sequence[AnnotationEdit]) -> Boxes:
    """Return the centers, sizes and rotations of `labels`."""
    rotations = [label.rotation or _NO_ROTATION for label in labels]
    return Boxes([label.center for label in labels], [label.size for label in labels], rotations)


def replace_geometry(labels: Iterable[AnnotationEdit], boxes: Boxes, *, keyframe: bool) -> list[AnnotationEdit]:
    """Return `labels` with the geometry of `boxes` and the flag `keyframe`."""
    rows = zip(
        labels, boxes.center.tolist(), boxes.size.tolist(), boxes.rotation.tolist(), boxes.has_rotation, strict=True
    )
    return [
        replace(
            label,
            center=tuple(center),
            size=tuple(size),
            rotation=tuple(rotation) if has_rotation else None,
            keyframe=keyframe,
        )
        for label, center, size, rotation, has_rotation in rows
    ]


class SequenceBuffer:
    """A sequence addressed by frame index. `changes` holds the differences from the snapshot, by frame number."""

    def __init__(self, store: Store, snapshot: Snapshot, preview_frame: int | None = None) -> None:
        """Wrap `snapshot` of `store`. With the frame number `preview_frame`, changes to other frames are skipped."""
        self.store, self.snapshot, self.rows = store, snapshot, get_sequence_slice(store, snapshot.name)
        self.numbers = store.get_memoryview("frame", "number")[self.rows]
        self.changes: dict[int, FrameLabels] = {}
        self._preview_index = None if preview_frame is None else self.get_frame_index(preview_frame)
        self._poses = store.get_column("frame", "world_T_camera")[self.rows]

    def get_frame_index(self, number: int) -> int:
        """Return the index of the frame `number`."""
        if number not in self.snapshot.frames:
            raise NotFoundError(f"There is no frame {self.snapshot.name}/{number}.")
        return bisect_left(self.numbers, number)

    def get_camera(self, frame_index: int) -> Camera:
        """Return the camera of `frame_index`, or raise if it has none."""
        return self.store.get_cameras(np.array([self.rows.start + frame_index]), "Labelling in 3D").take(0)

    def get_world_T_camera(self, frame_indices: Sequence[int]) -> Transform | None:
        """Return the camera poses of `frame_indices`, or None if any is missing."""
        vectors = self._poses[list(frame_indices)]
        return None if np.isnan(vectors).any() else Transform.from_vector(vectors)

    def transform_to_frame(self, boxes: Boxes, frame_indices: Sequence[int], target_index: int) -> Boxes:
        """Transform `boxes` from the cameras of `frame_indices` to that of `target_index`; a no-op without poses."""
        poses = self.get_world_T_camera([*frame_indices, target_index])
        return boxes if poses is None else boxes.transform(poses[-1].inverse() @ poses[:-1])

    def get_labels(self, frame_index: int) -> FrameLabels:
        number = self.numbers[frame_index]
        return self.changes[number] if number in self.changes else self.snapshot.frames[number]

    def get_label(self, frame_index: int, key: str) -> AnnotationEdit | None:
        labels = self.get_labels(frame_index) if 0 <= frame_index < len(self.numbers) else None
        return index_by_key(labels).get(key) if labels else None

    def set_labels(self, frame_index: int, labels: FrameLabels) -> None:
        self.changes[self.numbers[frame_index]] = labels

    def put_label(self, frame_index: int, key: str, label: AnnotationEdit | None) -> None:
        """Set the box `key` of `frame_index` to `label`; None removes it. A frame without boxes becomes unlabeled.

        A labeled 2D box is dropped when the projection of its 3D box changes.
        """
        labels: dict[str, AnnotationEdit | None] = {**index_by_key(self.get_labels(frame_index))}
        previous = labels.get(key)
        if label and label.box2d and previous and not _has_same_projection(previous, label):
            label = replace(label, box2d=None)
        labels[key] = label
        self.set_labels(frame_index, tuple(candidate for candidate in labels.values() if candidate is not None) or None)

    def list_track_labels(self, frame_index: int, key: str) -> list[tuple[int, AnnotationEdit]]:
        """Return (frame index, label) for the track `key`; only `frame_index` in a preview or without a track."""
        frame_indices = (
            [frame_index] if key.startswith("@") or self._preview_index is not None else range(len(self.numbers))
        )
        return [
            (other_index, label)
            for other_index in frame_indices
            if (label := self.get_label(other_index, key)) is not None
        ]

    def _iter_labels(
        self, frame_index: int, key: str, direction: int, max_distance: int
    ) -> Iterator[tuple[int, AnnotationEdit | None]]:
        end = min(max(frame_index + direction * (max_distance + 1), -1), len(self.numbers))
        return (
            (other_index, self.get_label(other_index, key))
            for other_index in range(frame_index + direction, end, direction)
            if not key.startswith("@")
        )

    def find_keyframe(self, frame_index: int, key: str, direction: int, *, bridge: bool) -> int | None:
        """Return the next keyframe of `key` from `frame_index` in `direction` (-1 or 1). `bridge` crosses gaps."""
        for other_index, label in self._iter_labels(frame_index, key, direction, len(self.numbers)):
            if label is not None and label.keyframe is not False:
                return other_index
            if label is None and not (bridge and abs(other_index - frame_index) < MAX_KEYFRAME_DISTANCE):
                break
        return None

    def find_nearest_label(
        self, frame_index: int, key: str, max_distance: int = MAX_KEYFRAME_DISTANCE
    ) -> AnnotationEdit | None:
        """Return the nearest other box of `key` within `max_distance` frames, transformed to `frame_index`."""
        neighbors = (
            next((hit for hit in self._iter_labels(frame_index, key, direction, max_distance) if hit[1]), None)
            for direction in (-1, 1)
        )
        other_index, label = min(
            (hit for hit in neighbors if hit), key=lambda hit: abs(hit[0] - frame_index), default=(0, None)
        )
        return (
            label
            and replace_geometry(
                [_clear_frame_fields(label)],
                self.transform_to_frame(labels_to_boxes([label]), [other_index], frame_index),
                keyframe=False,
            )[0]
        )

    def put_keyframe(self, frame_index: int, key: str, label: AnnotationEdit) -> None:
        """Store `label` as a keyframe of `key` at `frame_index`, and interpolate to the adjacent keyframes.

        Interpolation never crosses a frame marked empty. Moving an existing keyframe preserves adjacent gaps.
        """
        is_new = self.get_label(frame_index, key) is None
        self.put_label(frame_index, key, replace(label, keyframe=True))
        if self._preview_index is None:
            self.interpolate_to_neighbors(frame_index, key, bridge=is_new)

    def interpolate_to_neighbors(self, frame_index: int, key: str, *, bridge: bool) -> None:
        """Interpolate `key` from `frame_index` to the adjacent keyframes. `bridge` crosses gaps, but no empty frame."""
        for direction in (-1, 1):
            other = self.find_keyframe(frame_index, key, direction, bridge=bridge)
            if other is not None and () not in map(self.get_labels, range(frame_index, other, direction)):
                self.interpolate(key, min(frame_index, other), max(frame_index, other))

    def interpolate(self, key: str, first: int, last: int) -> None:
        """Interpolate `key` by time between the indices `first` and `last`, in world coordinates if poses exist."""
        frame_indices, start, end = range(first + 1, last), self.get_label(first, key), self.get_label(last, key)
        if not frame_indices or start is None or end is None:
            return
        times = self.store.get_column("frame", "timestamp")[self.rows][first : last + 1]
        times = times if np.all(np.diff(times) > 0) else np.array(self.numbers[first : last + 1], np.float64)
        ends, poses = labels_to_boxes([start, end]), self.get_world_T_camera(range(first, last + 1))
        ends = ends if poses is None else ends.transform(poses[[0, -1]])
        fraction = (times[1:-1] - times[0]) / (times[-1] - times[0])
        boxes = ends[[0] * len(frame_indices)].interpolate(ends[[1] * len(frame_indices)], fraction)
        boxes = boxes if poses is None else boxes.transform(poses[1:-1].inverse())
        previous_labels = [
            self.get_label(other_index, key) or _clear_frame_fields(start) for other_index in frame_indices
        ]
        for other_index, label in zip(
            frame_indices, replace_geometry(previous_labels, boxes, keyframe=False), strict=True
        ):
            self.put_label(other_index, key, label)


def _has_same_projection(first: AnnotationEdit, second: AnnotationEdit) -> bool:
    """Return whether the two boxes differ at most by a common factor on center and size."""
    boxes = labels_to_boxes([first, second])
    corners = boxes.corners() / boxes.size.max(axis=1)[:, None, None]
    return bool(np.allclose(corners[0], corners[1], rtol=1e-9, atol=1e-9))


def _clear_frame_fields(label: AnnotationEdit) -> AnnotationEdit:
    return replace(label, box2d=None, visibility=None, difficulty=None)
