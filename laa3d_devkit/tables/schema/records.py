"""The schema: one frozen record class per table. A field declared with `declare_stored` is a column on disk."""

from __future__ import annotations

from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any

import numpy as np

from laa3d_devkit.errors import MissingFieldError, NotFoundError
from laa3d_devkit.geometry import Box, Camera, Transform
from laa3d_devkit.tables.schema.column import Column, ColumnType
from laa3d_devkit.utils.nuscenes_names import FIELD_EQUIVALENTS, format_equivalent, make_attribute_error
from laa3d_devkit.utils.text import format_suggestion
from laa3d_devkit.utils.text_table import TextTable
from laa3d_devkit.utils.typing import FloatArray

_SIZE_COMPONENTS = ("length", "width", "height")
_POSE_COMPONENTS = tuple(f"camera_{part}" for part in ("x", "y", "z", "qw", "qx", "qy", "qz"))


def declare_stored(logical_type: ColumnType, description: str, **column_options: Any) -> Any:
    return field(metadata={"column": Column(logical_type, description, **column_options), "about": description})


def declare_reference(table: str, description: str, *, nullable: bool = False) -> Any:
    return declare_stored("reference", description, refers_to=table, nullable=nullable)


def declare_derived(description: str) -> Any:
    return field(metadata={"about": description})


@dataclass(frozen=True, eq=False)
class Record:
    """One row of a table. `record.next` and `record["next"]` are equivalent; a missing value is None."""

    token: str

    def keys(self) -> list[str]:
        """Return the field names, so that `dict(record)` works."""
        return [record_field.name for record_field in fields(self)]

    def __getitem__(self, name: str) -> Any:
        if name not in vars(self):
            hint = format_equivalent(name, self._get_equivalents()) or format_suggestion(str(name), self.keys())
            raise NotFoundError(f"{type(self).__name__} has no field {name!r}. {hint}")
        return vars(self)[name]

    def _get_equivalents(self) -> dict[str, str]:
        """Return the entries of `FIELD_EQUIVALENTS` that name an attribute of this record's class."""
        names = {*self.keys(), *dir(type(self))}
        return {nuscenes_name: name for nuscenes_name, name in FIELD_EQUIVALENTS.items() if name in names}

    if not TYPE_CHECKING:  # type checkers must still reject unknown attributes

        def __getattr__(self, name: str) -> Any:
            raise make_attribute_error(self, name, self._get_equivalents() if name in FIELD_EQUIVALENTS else {})

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Record)
            and type(other) is type(self)
            and all(np.array_equal(self[name], other[name]) for name in vars(self))
        )

    def __hash__(self) -> int:
        return hash(self.token)

    def _repr_html_(self) -> str:
        units = {
            record_field.name: record_field.metadata["column"].unit
            for record_field in fields(self)
            if "column" in record_field.metadata
        }
        rows = [[name, _format_value(self[name]), units.get(name, "")] for name in self.keys()]
        return TextTable(["field", "value", "unit"], rows, type(self).__name__)._repr_html_()


def _format_value(value: Any) -> str:
    if isinstance(value, dict):
        return "; ".join(f"{key}: {_format_value(item)}" for key, item in value.items())
    if isinstance(value, np.ndarray | tuple):
        return ", ".join(map(_format_value, value))
    return str(round(value, 4)) if isinstance(value, float) else str(value)


@dataclass(frozen=True, eq=False)
class Category(Record):
    """A class of aircraft. Token: its name."""

    name: str = declare_stored("text", "MAV, eVTOL and Helicopter by default; any list is allowed", nullable=False)


@dataclass(frozen=True, eq=False)
class AircraftType(Record):
    """A fine-grained class: one aircraft model. Token: its name."""

    name: str = declare_stored("text", "The model's name", nullable=False)
    category: str | None = declare_reference("category", "Its class", nullable=True)
    size: FloatArray | None = declare_stored(
        "vector", "Nominal size", unit="m", parts=_SIZE_COMPONENTS, rule="positive"
    )
    keypoints: dict[str, FloatArray] | None = declare_stored("points", "Named points in the body frame", unit="m")
    mesh: str | None = declare_stored("text", "Path of a mesh in the body frame, relative to the dataset's root")


@dataclass(frozen=True, eq=False)
class Sequence(Record):
    """Frames in order from one camera. An unordered image is a sequence of one frame. Token: its name."""

    name: str = declare_stored("text", "Unique in the dataset", nullable=False)
    source_id: str | None = declare_stored("text", "Its id in the format that it came from")
    source_video: str | None = declare_stored(
        "text", "Identifies the video that it was cut from; its shots share the value"
    )
    frame_rate_hz: float | None = declare_stored("number", "Frame numbers per second", unit="Hz", rule="positive")
    domain: str | None = declare_stored("text", "real or sim")
    background: str | None = declare_stored("text", "Such as urban, forest or sky")
    weather: str | None = declare_stored("text", "Such as clear, rain or fog")
    time_of_day: str | None = declare_stored("text", "Such as sunrise, noon or night")
    reviewed: bool | None = declare_stored("flag", "Whether its labels have been reviewed")
    tags: dict[str, str] = declare_stored("tags", "Arbitrary key-value pairs")
    saved_conditions: str | None = declare_stored(
        "text", "JSON: the conditions on annotations of the selection that it was saved from; scoring applies them"
    )
    frame_count: int = declare_derived("How many frames it has")
    first_frame: str | None = declare_derived("Token of its first frame")
    last_frame: str | None = declare_derived("Token of its last frame")


@dataclass(frozen=True, eq=False)
class Frame(Record):
    """One image and its camera. Token: `<sequence>/<number>`."""

    sequence: str = declare_reference("sequence", "Its sequence")
    number: int = declare_stored(
        "integer", "Increases along the sequence; may have gaps", nullable=False, rule="not negative"
    )
    source_id: str | None = declare_stored("text", "Its id in the format that it came from")
    timestamp: float | None = declare_stored("number", "Capture time", unit="s")
    image: str | None = declare_stored("text", "Path of the image, relative to the image root")
    image_width: int | None = declare_stored("integer", "Width of the image", unit="px", rule="positive")
    image_height: int | None = declare_stored("integer", "Height of the image", unit="px", rule="positive")
    exif_applied: bool | None = declare_stored(
        "flag", "True if size, camera and labels refer to the image with its EXIF orientation applied; else as stored"
    )
    fx: float | None = declare_stored("number", "Focal length along x", unit="px", rule="positive")
    fy: float | None = declare_stored("number", "Focal length along y", unit="px", rule="positive")
    cx: float | None = declare_stored("number", "Column of the principal point", unit="px")
    cy: float | None = declare_stored("number", "Row of the principal point", unit="px")
    skew: float | None = declare_stored("number", "K[0, 1]; taken as 0 where unknown", unit="px")
    distortion: FloatArray | None = declare_stored(
        "vector", "OpenCV's lens model; an ideal lens where unknown", parts=("k1", "k2", "p1", "p2", "k3")
    )
    world_T_camera: Transform | None = declare_stored(
        "vector", "The camera's position and rotation in the world", unit="m", parts=_POSE_COMPONENTS, rule="a rotation"
    )
    labelled: bool = declare_stored("flag", "False if it has not been annotated", nullable=False)
    splits: tuple[str, ...] = declare_derived("Names of the splits that contain it")
    annotations: tuple[str, ...] = declare_derived("Tokens of its annotations")
    prev: str | None = declare_derived("Token of the frame before it in the sequence")
    next: str | None = declare_derived("Token of the frame after it in the sequence")

    @property
    def camera(self) -> Camera | None:
        """The frame's camera, if its intrinsics and image size are known."""
        if self.fx is None or self.image_width is None:
            return None
        size = (self.image_width, self.image_height)
        return Camera(self.fx, self.fy, self.cx, self.cy, *size, self.distortion, self.skew or 0.0)


@dataclass(frozen=True, eq=False)
class Instance(Record):
    """One aircraft in one sequence. Token: `<sequence>#<track id>`.

    Where several classes of a sequence use the same track id, it is `<sequence>#<category>:<track id>`.
    """

    sequence: str = declare_reference("sequence", "Its sequence")
    track_id: str = declare_stored("text", "Unique within its sequence and class", nullable=False)
    category: str = declare_reference("category", "Its class")
    annotation_count: int = declare_derived("How many annotations it has")
    first_annotation: str = declare_derived("Token of its first annotation")
    last_annotation: str = declare_derived("Token of its last annotation")


@dataclass(frozen=True, eq=False)
class Annotation(Record):
    """One aircraft in one frame, in the camera coordinate system. Token: `<frame>@<index in the frame>`."""

    frame: str = declare_reference("frame", "Its frame")
    instance: str | None = declare_reference("instance", "The aircraft that it shows", nullable=True)
    category: str = declare_reference("category", "Its class")
    aircraft_type: str | None = declare_reference("aircraft_type", "Its fine-grained class", nullable=True)
    center: FloatArray | None = declare_stored(
        "vector", "Center of the box; unknown only in a 2D dataset", unit="m", parts=("x", "y", "z")
    )
    size: FloatArray | None = declare_stored(
        "vector",
        "Along the body's x, y and z; unknown only in a 2D dataset",
        unit="m",
        parts=_SIZE_COMPONENTS,
        rule="positive",
    )
    rotation: FloatArray | None = declare_stored(
        "vector", "`camera_R_body`", parts=("qw", "qx", "qy", "qz"), rule="a rotation"
    )
    box2d: FloatArray | None = declare_stored(
        "vector", "The labelled 2D box", unit="px", parts=("x1", "y1", "x2", "y2")
    )
    visibility: float | None = declare_stored("number", "The unoccluded fraction", rule="from 0 to 1")
    difficulty: int | None = declare_stored("integer", "The source's level of difficulty", rule="not negative")
    keyframe: bool | None = declare_stored("flag", "True if it was annotated manually, False if it was interpolated")
    ignored: bool | None = declare_stored(
        "flag", "True if it is hidden from queries, and neither a target nor background"
    )
    sequence: str = declare_derived("Its frame's sequence")
    track_id: str | None = declare_derived("Its instance's track id")
    prev: str | None = declare_derived("Token of the instance's annotation before it")
    next: str | None = declare_derived("Token of the instance's annotation after it")

    @property
    def box(self) -> Box:
        """The annotation as a box."""
        if self.center is None or self.size is None:
            raise MissingFieldError(f"The annotation {self.token} has only a 2D box, and no 3D box. Use its box2d.")
        details = {name: self[name] for name in ("category", "track_id", "aircraft_type", "token")}
        return Box(self.center, self.size, self.rotation, **details)


@dataclass(frozen=True, eq=False)
class Split(Record):
    """The membership of one frame in one split; a frame may be in several. Token: `<name>:<frame>`."""

    name: str = declare_stored("text", "Such as train, val or test", nullable=False)
    frame: str = declare_reference("frame", "A frame of the split")


RECORD_CLASSES: dict[str, type[Record]] = {
    "category": Category,
    "aircraft_type": AircraftType,
    "sequence": Sequence,
    "frame": Frame,
    "instance": Instance,
    "annotation": Annotation,
    "split": Split,
}

SCHEMA: dict[str, dict[str, Column]] = {
    table: {each.name: each.metadata["column"] for each in fields(record) if "column" in each.metadata}
    for table, record in RECORD_CLASSES.items()
}
"""The stored fields of each table."""
