"""The records that are stored in the edit journal."""

from __future__ import annotations

import msgspec

Vector3 = tuple[float, float, float]
Vector4 = tuple[float, float, float, float]


class AnnotationEdit(msgspec.Struct, frozen=True, omit_defaults=True):
    """One annotation, with the schema's fields."""

    category: str
    center: Vector3
    size: Vector3
    rotation: Vector4 | None = None
    track_id: str | None = None
    aircraft_type: str | None = None
    box2d: Vector4 | None = None
    visibility: float | None = None
    difficulty: int | None = None
    keyframe: bool | None = None
    ignored: bool | None = None


class AircraftTypeEdit(msgspec.Struct, frozen=True, omit_defaults=True):
    """One aircraft type, with the schema's fields."""

    name: str
    category: str | None = None
    size: Vector3 | None = None
    keypoints: list[tuple[str, Vector3]] | None = None
    mesh: str | None = None


FrameLabels = tuple[AnnotationEdit, ...] | None
"""All the labels of a frame; None if it is unlabelled."""


class Edit(msgspec.Struct, frozen=True, omit_defaults=True):
    """An atomic change to one sequence."""

    sequence: str
    frames: dict[int, FrameLabels] = {}
    """The new labels, by frame number."""
    reviewed: bool | None = None
    """None keeps the current value."""
    aircraft_types: tuple[AircraftTypeEdit, ...] = ()
