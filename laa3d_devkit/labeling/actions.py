"""Labeling actions. The page sends them as JSON tagged with the class name, and `Session.apply` executes them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Annotated

import msgspec
import numpy as np
from msgspec.structs import replace

from laa3d_devkit.errors import LAA3DError
from laa3d_devkit.geometry import LEVEL, Boxes, rotations
from laa3d_devkit.labeling.editing import keypoint_pose
from laa3d_devkit.labeling.editing.prelabels import Prelabels
from laa3d_devkit.labeling.editing.sequence_buffer import (
    SequenceBuffer,
    find_unused_track_id,
    labels_to_boxes,
    make_track_key,
    replace_geometry,
)
from laa3d_devkit.labeling.editing.type_catalog import AircraftTypeCatalog
from laa3d_devkit.labeling.editing.view_axes import compute_top_view_axes, compute_view_rotation
from laa3d_devkit.tables.storage.edits import AnnotationEdit, Vector3
from laa3d_devkit.utils.typing import FloatArray

Pair = tuple[float, float]
Factor = Annotated[float, msgspec.Meta(gt=1e-6, lt=1e6)]


@dataclass
class ActionContext:
    """The inputs of an action, and its outputs other than the changes in `buffer`."""

    buffer: SequenceBuffer
    catalog: AircraftTypeCatalog
    prelabels: Prelabels
    key: str | None = None
    """The key of the affected track after the action."""
    fit: keypoint_pose.ClickFit | None = None


class FrameAction(msgspec.Struct, frozen=True, tag=True, forbid_unknown_fields=True):
    """Base class of the actions on the frame numbered `frame`."""

    frame: int

    def run(self, context: ActionContext, frame_index: int) -> None:
        raise NotImplementedError


class Place(FrameAction, frozen=True):
    """Create a keyframe from the pixels of at least 4 keypoints. A new track requires `aircraft_type`."""

    key: str
    clicks: dict[str, Pair]
    aircraft_type: str | None = None
    flip: bool = False
    """Select the alternative PnP solution."""

    def run(self, context: ActionContext, frame_index: int) -> None:
        buffer = context.buffer
        label = (
            buffer.get_label(frame_index, self.key)
            or buffer.find_nearest_label(frame_index, self.key, len(buffer.numbers))
            or self._create_label(context)
        )
        keypoints = {
            name: point * label.size for name, point in context.catalog.get_shape(label.aircraft_type).keypoints.items()
        }
        prior_rotation = _get_neighbor_rotation(buffer, frame_index, self.key)
        pose, context.fit = keypoint_pose.estimate_pose(
            keypoints,
            self.clicks,
            buffer.get_camera(frame_index),
            prior_rotation=prior_rotation,
            up_cam=compute_top_view_axes(buffer, frame_index)[2],
            flip=self.flip,
        )
        box = Boxes(pose.translation, label.size, pose.rotation)
        buffer.put_keyframe(frame_index, self.key, replace_geometry([label], box, keyframe=True)[0])

    def _create_label(self, context: ActionContext) -> AnnotationEdit:
        type_label = _create_type_template(context.catalog, self.aircraft_type)
        track_id = self.key.removeprefix(make_track_key(type_label.category, ""))
        if track_id == self.key or not track_id.strip():
            raise LAA3DError(
                f"A new {self.aircraft_type} needs a key such as {make_track_key(type_label.category, '1')!r}."
            )
        label = replace(type_label, track_id=track_id)
        _check_track_identity(context.buffer, label, self.key)
        return label


class Adjust(FrameAction, frozen=True):
    """Translate or rotate a box and make it a keyframe. Size changes apply to the entire track."""

    key: str
    shift_px: Pair = (0, 0)
    shift_m: Vector3 = (0, 0, 0)
    top_m: Pair = (0, 0)
    """Translation (right, forward) in the top view."""
    range_factor: Factor = 1
    yaw_pitch_roll_deg: Vector3 = (0, 0, 0)
    view_deg: Vector3 = (0, 0, 0)
    """See `compute_view_rotation`."""
    size_factor: tuple[Factor, Factor, Factor] = (1, 1, 1)
    scale: Factor = 1
    """Factor on both size and range, which leaves the projection unchanged."""

    def run(self, context: ActionContext, frame_index: int) -> None:
        buffer, pose_only = context.buffer, replace(self, size_factor=(1, 1, 1), scale=1)
        existing = buffer.get_label(frame_index, self.key)
        if self == Adjust(self.frame, self.key) and existing is not None and existing.keyframe is not False:
            return
        if existing is None or self == pose_only or pose_only != Adjust(self.frame, self.key):
            label = (
                existing
                or buffer.find_nearest_label(frame_index, self.key)
                or _require_label(buffer, frame_index, self.key)
            )
            buffer.put_keyframe(
                frame_index,
                self.key,
                replace_geometry([label], self._transform_box(buffer, frame_index, label), keyframe=True)[0],
            )
        if self == pose_only:
            return
        for other_index, label in buffer.list_track_labels(frame_index, self.key):
            size = tuple(
                length * factor * self.scale for length, factor in zip(label.size, self.size_factor, strict=True)
            )
            buffer.put_label(
                other_index, self.key, replace(label, size=size, center=tuple(x * self.scale for x in label.center))
            )

    def _transform_box(self, buffer: SequenceBuffer, frame_index: int, label: AnnotationEdit) -> Boxes:
        box = labels_to_boxes([label])[0]
        center, rotation = box.center, box.rotation
        if any(self.shift_px) and center[2] > 0:
            camera = buffer.get_camera(frame_index)
            center = camera.rays(camera.project(center) + self.shift_px) * box.range_m
        center = (
            center * self.range_factor
            + self.shift_m
            + np.array(self.top_m) @ compute_top_view_axes(buffer, frame_index)[:2]
        )
        if any(self.yaw_pitch_roll_deg) or any(self.view_deg):
            angles_deg = rotations.quaternion_to_yaw_pitch_roll_deg(label.rotation or LEVEL) + self.yaw_pitch_roll_deg
            body_rotation = rotations.yaw_pitch_roll_deg_to_quaternion(angles_deg)
            rotation = rotations.multiply(compute_view_rotation(center, self.view_deg), body_rotation)
        return Boxes(center, box.size, rotation)


class Remove(FrameAction, frozen=True):
    """Remove a keyframe, a run of interpolated boxes (leaving a gap), or the entire track."""

    key: str
    whole_track: bool = False

    def run(self, context: ActionContext, frame_index: int) -> None:
        buffer = context.buffer
        if self.whole_track:
            for other_index, _ in buffer.list_track_labels(frame_index, self.key):
                buffer.put_label(other_index, self.key, None)
            return
        before, after = (buffer.find_keyframe(frame_index, self.key, direction, bridge=False) for direction in (-1, 1))
        if _require_label(buffer, frame_index, self.key).keyframe and before is not None and after is not None:
            buffer.interpolate(self.key, before, after)
        else:
            for other_index in range(
                frame_index if before is None else before + 1, frame_index + 1 if after is None else after
            ):
                buffer.put_label(other_index, self.key, None)


class Fill(FrameAction, frozen=True):
    """Interpolate across the track's gap that contains `frame`."""

    key: str

    def run(self, context: ActionContext, frame_index: int) -> None:
        before, after = (
            context.buffer.find_keyframe(frame_index, self.key, direction, bridge=True) for direction in (-1, 1)
        )
        if before is None or after is None or context.buffer.get_label(frame_index, self.key):
            raise LAA3DError("This frame is not in a gap between two keyframes of the aircraft.")
        context.buffer.interpolate(self.key, before, after)


class Describe(FrameAction, frozen=True):
    """Change a track's ID (an existing ID merges the tracks) or its aircraft type (the projection is preserved)."""

    key: str
    track_id: str | None = None
    aircraft_type: str | None = None

    def run(self, context: ActionContext, frame_index: int) -> None:
        buffer = context.buffer
        type_label = None if self.aircraft_type is None else _create_type_template(context.catalog, self.aircraft_type)
        for position, (other_index, label) in enumerate(buffer.list_track_labels(frame_index, self.key)):
            label = replace(label, track_id=(self.track_id or "").strip() or label.track_id)
            if type_label is not None:
                center = tuple(x * max(type_label.size) / max(label.size) for x in label.center)
                label = replace(
                    label,
                    category=type_label.category,
                    aircraft_type=type_label.aircraft_type,
                    size=type_label.size,
                    center=center,
                )
            context.key = self.key if label.track_id is None else make_track_key(label.category, label.track_id)
            if position == 0 and context.key != self.key:
                _check_track_identity(buffer, label, self.key)
            if context.key != self.key and buffer.get_label(other_index, context.key):
                raise LAA3DError(
                    f"Frame {buffer.numbers[other_index]} has a track {label.track_id} already. Choose another id."
                )
            buffer.put_label(other_index, self.key, label)


class MarkEmpty(FrameAction, frozen=True):
    """Mark or unmark a frame as empty. `onwards` includes the following frames that are in the same state."""

    empty: bool = True
    onwards: bool = False

    def run(self, context: ActionContext, frame_index: int) -> None:
        buffer, previous_labels = context.buffer, context.buffer.get_labels(frame_index)
        if previous_labels:
            raise LAA3DError("This frame has boxes. Remove them first.")
        for other_index in range(frame_index, len(buffer.numbers) if self.onwards else frame_index + 1):
            if buffer.get_labels(other_index) != previous_labels:
                break
            buffer.set_labels(other_index, () if self.empty else None)


class Accept(FrameAction, frozen=True):
    """Convert a pre-label to a keyframe of the matching labeled track, or of a new track.

    Pre-labels are matched to labeled tracks by image position, because tracker IDs are unrelated to label IDs.
    A pre-label without a track ID is tried against the track `key` first. `whole_track` accepts all pre-labels of its
    track, except in frames marked empty, and interpolates across the frames that the model missed.
    """

    index: int
    key: str | None = None
    whole_track: bool = False

    def run(self, context: ActionContext, frame_index: int) -> None:
        buffer, label = context.buffer, context.prelabels.get_label(context.buffer, frame_index, self.index)
        if label.track_id is not None:
            matched = context.prelabels.match_labeled_track(buffer, frame_index, self.index)
        else:
            matched = context.prelabels.match_untracked(buffer, frame_index, self.index, self.key)
        if matched is None:
            used_ids = {candidate.track_id for labels in buffer.snapshot.frames.values() for candidate in labels or ()}
            matched = (
                replace(label, track_id=find_unused_track_id(used_ids))
                if label.track_id in {None, *used_ids}
                else label
            )
        identity = {"track_id": matched.track_id, "aircraft_type": matched.aircraft_type or label.aircraft_type}
        context.key = make_track_key(label.category, str(matched.track_id))
        if label.track_id is not None and self.whole_track:
            track_labels = [
                (other_index, replace(candidate, **identity))
                for other_index, candidate in context.prelabels.list_track_labels(buffer, self.index)
                if buffer.get_labels(other_index) != ()
            ]
            for other_index, candidate in track_labels:
                if (previous := buffer.get_label(other_index, context.key)) is None or previous.keyframe is False:
                    buffer.put_label(other_index, context.key, candidate)
            for other_index, _ in track_labels:
                buffer.interpolate_to_neighbors(other_index, context.key, bridge=True)
        elif (existing := buffer.get_label(frame_index, context.key)) is not None and existing.keyframe is not False:
            raise LAA3DError(f"Track {matched.track_id} has a keyframe here already. Remove it first.")
        else:
            buffer.put_keyframe(frame_index, context.key, replace(label, **identity))


class MarkCenter(msgspec.Struct, frozen=True, tag=True, forbid_unknown_fields=True):
    """Mark the aircraft's center in the frame numbered `frame`, for `import_flight_log`. None deletes the mark."""

    frame: int
    pixel: Pair | None = None


class Review(msgspec.Struct, frozen=True, tag=True):
    """Mark the sequence as reviewed. Any later change to its labels clears the flag."""

    reviewed: bool = True


class Undo(msgspec.Struct, frozen=True, tag=True):
    """Undo the last action on the sequence."""


class Redo(msgspec.Struct, frozen=True, tag=True):
    """Redo the last undone action."""


Action = Place | Adjust | Remove | Fill | Describe | MarkEmpty | Accept | MarkCenter | Review | Undo | Redo


def _require_label(buffer: SequenceBuffer, frame_index: int, key: str) -> AnnotationEdit:
    if (label := buffer.get_label(frame_index, key)) is None:
        raise LAA3DError(f"{key} has no box in frame {buffer.numbers[frame_index]}. Click its keypoints first.")
    return label


def _check_track_identity(buffer: SequenceBuffer, label: AnnotationEdit, key: str) -> None:
    """Raise if a track other than `key` has the track ID of `label` with another class or aircraft type."""
    for labels in buffer.snapshot.frames.values():
        for other in labels or ():
            if other.track_id != label.track_id or make_track_key(other.category, str(other.track_id)) == key:
                continue
            if (other.category, other.aircraft_type) != (label.category, label.aircraft_type):
                raise LAA3DError(
                    f"Track {label.track_id} is a {other.aircraft_type or other.category}, and this one is a "
                    f"{label.aircraft_type or label.category}. Choose another id, or first give both the same type."
                )


def _create_type_template(catalog: AircraftTypeCatalog, name: str | None) -> AnnotationEdit:
    """Return a label of the aircraft type `name`, centered at the camera origin."""
    type_label = None if name is None else catalog.get_type(name)
    if type_label is None or type_label.category is None or type_label.size is None:
        raise LAA3DError("Choose an aircraft type that has a class and a size.")
    return AnnotationEdit(type_label.category, (0, 0, 0), type_label.size, aircraft_type=name)


def _get_neighbor_rotation(buffer: SequenceBuffer, frame_index: int, key: str) -> FloatArray | None:
    """Return the nearest other keyframe's rotation. This frame's box may come from a subset of the same clicks."""
    keyframe_indices = [
        other_index
        for direction in (-1, 1)
        if (other_index := buffer.find_keyframe(frame_index, key, direction, bridge=True)) is not None
    ]
    if not keyframe_indices:
        return None
    other_index = min(keyframe_indices, key=lambda other_index: abs(other_index - frame_index))
    box = buffer.transform_to_frame(
        labels_to_boxes([_require_label(buffer, other_index, key)]), [other_index], frame_index
    )[0]
    return box.rotation if box.has_rotation else None
