"""3D boxes with six degrees of freedom: `Boxes` is a batch, and `Box` is one row of it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, TypeVar, cast, overload

import numpy as np
from numpy.typing import ArrayLike

from laa3d_devkit.errors import LAA3DError
from laa3d_devkit.geometry import cuboid_projection, rotations
from laa3d_devkit.geometry.camera import Camera
from laa3d_devkit.geometry.cuboid import compute_corners_batch_last
from laa3d_devkit.geometry.overlap import compute_intersection_volume
from laa3d_devkit.geometry.transform import Transform
from laa3d_devkit.geometry.vectors import as_vectors, copy_read_only, norm
from laa3d_devkit.utils.arrays import find_first_true, tensor_to_numpy
from laa3d_devkit.utils.nuscenes_names import BOX_EQUIVALENTS, make_attribute_error
from laa3d_devkit.utils.parallel import make_block_slices, map_in_threads
from laa3d_devkit.utils.text import format_count
from laa3d_devkit.utils.text_table import TextTable
from laa3d_devkit.utils.typing import AnyArray, BoolArray, FloatArray

if TYPE_CHECKING:
    import pandas as pd
    from pyquaternion import Quaternion

_OPTIONAL_FIELDS = {
    "category": object,
    "score": float,
    "range_std_m": float,
    "track_id": object,
    "aircraft_type": object,
    "token": object,
}
_REPR_FIELDS = ("center", "size", "yaw_pitch_roll_deg")

T = TypeVar("T")


@dataclass(frozen=True, init=False, eq=False, repr=False)
class Boxes:
    """A batch of N boxes, in camera coordinates unless stated otherwise. The arrays are read-only.

    An unknown rotation is a quaternion of NaN. Corners, 2D boxes and overlaps then assume a level aircraft flying away
    from the camera; the angles remain NaN.
    """

    center: FloatArray
    """(N, 3), in meters."""
    size: FloatArray
    """(N, 3): length, width and height along the body's x, y and z, in meters."""
    rotation: FloatArray
    """(N, 4): `camera_R_body` as w, x, y, z."""
    category: AnyArray | None = None
    score: FloatArray | None = None
    range_std_m: FloatArray | None = None
    """Standard deviation of a predicted range, or NaN."""
    track_id: AnyArray | None = None
    aircraft_type: AnyArray | None = None
    token: AnyArray | None = None

    def __init__(
        self,
        center: ArrayLike,
        size: ArrayLike,
        rotation: ArrayLike | None = None,
        *,
        category: ArrayLike | None = None,
        score: ArrayLike | None = None,
        range_std_m: ArrayLike | None = None,
        track_id: ArrayLike | None = None,
        aircraft_type: ArrayLike | None = None,
        token: ArrayLike | None = None,
    ) -> None:
        """Create a batch. Every argument but `center` may be one value for all boxes.

        Args:
            center: (N, 3), in meters.
            size: (N, 3) length, width and height, in meters.
            rotation: (N, 4) quaternions w, x, y, z, or None if unknown.
            category: (N,) class names.
            score: (N,) confidence scores.
            range_std_m: (N,) standard deviations of the predicted ranges.
            track_id: (N,) track ids.
            aircraft_type: (N,) aircraft type names.
            token: (N,) annotation tokens.
        """
        centers = as_vectors(center, 3, "Box centers").reshape(-1, 3)
        sizes = as_vectors(size, 3, "Box sizes")
        quaternions = np.full(4, np.nan) if rotation is None else rotations.normalize(rotation)
        optional_values = (category, score, range_std_m, track_id, aircraft_type, token)
        columns = {"center": centers, "size": sizes, "rotation": quaternions}
        for (name, dtype), values in zip(_OPTIONAL_FIELDS.items(), optional_values, strict=True):
            if values is not None:
                columns[name] = np.asarray(tensor_to_numpy(values), dtype=dtype)
        for name, column in columns.items():
            shape = (len(centers),) if name in _OPTIONAL_FIELDS else (len(centers), column.shape[-1])
            if column.shape not in (shape, shape[1:]):
                raise LAA3DError(f"{name} has the shape {column.shape}, but these boxes need {shape}.")
            vars(self)[name] = copy_read_only(column if column.shape == shape else np.broadcast_to(column, shape))
        valid = np.isfinite(self.center) & np.isfinite(self.size) & (self.size > 0)
        if (row := find_first_true(~valid.all(axis=1))) is not None:
            raise LAA3DError(
                f"Box {row} has the center {self.center[row].tolist()} and the size {self.size[row].tolist()}. "
                "Both must be finite, and the size positive."
            )

    @classmethod
    def unchecked(cls, **columns: AnyArray | None) -> Boxes:
        """Wrap valid `columns`, with unit quaternions, without validating or copying them."""
        boxes = object.__new__(cls)
        vars(boxes).update(columns)
        return boxes

    @classmethod
    def concatenate(cls, parts: Iterable[Boxes | Box]) -> Boxes:
        """Concatenate `parts`. An optional field such as `score` is kept only if all of them have it."""
        batches = [part.batch if isinstance(part, Box) else part for part in parts]
        batches = [batch for batch in batches if len(batch)] or batches[:1] or [cls([], [])]
        common_fields = [name for name in batches[0]._get_columns() if all(name in b._get_columns() for b in batches)]
        return cls.unchecked(
            **{n: copy_read_only(np.concatenate([getattr(b, n) for b in batches])) for n in common_fields}
        )

    def _get_columns(self) -> dict[str, AnyArray]:
        return {name: column for name, column in vars(self).items() if column is not None}

    def replace(self, **columns: ArrayLike | None) -> Boxes:
        """Return a copy with the fields in `columns` replaced."""
        fields: dict[str, Any] = self._get_columns() | columns
        return Boxes(**fields)

    def __len__(self) -> int:
        return len(self.center)

    @overload
    def __getitem__(self, index: int | np.integer[Any]) -> Box: ...
    @overload
    def __getitem__(self, index: slice | AnyArray | list[int] | list[bool]) -> Boxes: ...
    def __getitem__(self, index: Any) -> Box | Boxes:
        index = tensor_to_numpy(index)
        if isinstance(index, int | np.integer) or (getattr(index, "shape", None) == () and index.dtype.kind in "iu"):
            row = range(len(self))[index]
            return Box.of(self[row : row + 1])
        columns = {name: column[index] for name, column in self._get_columns().items()}
        for column in columns.values():
            column.flags.writeable = False
        return Boxes.unchecked(**columns)

    def __iter__(self) -> Iterator[Box]:
        return (self[row] for row in range(len(self)))

    @property
    def has_rotation(self) -> BoolArray:
        """(N,): whether the rotation is known."""
        return ~np.isnan(self.rotation[:, 0])

    @property
    def range_m(self) -> FloatArray:
        """(N,): the distance of the center from the camera."""
        return norm(self.center)

    @property
    def volume_m3(self) -> FloatArray:
        """(N,): the volume of each box."""
        return np.asarray(self.size.prod(axis=1))

    @property
    def rotation_matrix(self) -> FloatArray:
        """(N, 3, 3): `camera_R_body`, whose columns point to the nose, left and up."""
        return rotations.quaternion_to_matrix(self.rotation)

    @property
    def yaw_pitch_roll_deg(self) -> FloatArray:
        """(N, 3): yaw, pitch and roll relative to the camera."""
        return rotations.quaternion_to_yaw_pitch_roll_deg(self.rotation)

    @property
    def pose(self) -> Transform:
        """`camera_T_body` of each box."""
        return Transform(self.rotation, self.center)

    @property
    def drawn_rotation(self) -> FloatArray:
        """(N, 4): `rotation`, with `LEVEL` where it is unknown."""
        has_rotation = self.has_rotation
        return self.rotation if has_rotation.all() else np.where(has_rotation[:, None], self.rotation, rotations.LEVEL)

    def _compute_corners_batch_last(self) -> FloatArray:
        return compute_corners_batch_last(self.center, self.size, self.drawn_rotation)

    def corners(self) -> FloatArray:
        """Compute the corners (N, 8, 3) in the order of `CORNER_SIGNS`. The first four form the front face."""
        return np.ascontiguousarray(self._compute_corners_batch_last().T)

    def _measure_projection(self, measure: Callable[[FloatArray, Camera], FloatArray], camera: Camera) -> FloatArray:
        def measure_block(rows: slice) -> FloatArray:
            return measure(self[rows]._compute_corners_batch_last(), camera.take(rows))

        return np.concatenate(map_in_threads(measure_block, make_block_slices(len(self))))

    def box2d(self, camera: Camera) -> FloatArray:
        """Compute x1, y1, x2, y2 (N, 4) around each box's visible projection, or NaN if it is outside the image.

        `camera` is a single camera, or a batch with one camera per box.
        """
        return self._measure_projection(cuboid_projection.compute_image_boxes, camera)

    def size_px(self, camera: Camera) -> FloatArray:
        """Compute the (N,) longer side of the 2D box in `camera`, or 0 for a box outside the image."""
        x1, y1, x2, y2 = self.box2d(camera).T
        return np.nan_to_num(np.maximum(x2 - x1, y2 - y1))

    def truncation(self, camera: Camera) -> FloatArray:
        """Compute the (N,) fraction of each projection that lies outside the image of `camera`, from 0 to 1."""
        return self._measure_projection(cuboid_projection.compute_truncation, camera)

    def contains(self, points: ArrayLike) -> BoolArray:
        """Return an (N, P) mask of the `points` (P, 3) that are inside each box or on its surface."""
        offsets = as_vectors(points, 3, "Points").reshape(-1, 3) - self.center[:, None]
        points_body = rotations.rotate(rotations.invert(self.drawn_rotation)[:, None], offsets)
        return np.asarray(np.all(np.abs(points_body) <= self.size[:, None] / 2 + 1e-9, axis=-1))

    def iou_3d(self, other: Boxes) -> FloatArray:
        """Compute the exact (N, M) 3D intersection over union with each box of `other`."""
        radius_sum = (norm(self.size)[:, None] + norm(other.size)) / 2
        rows, columns = np.nonzero(norm(self.center[:, None] - other.center) < radius_sum)
        iou = np.zeros(radius_sum.shape)
        for pairs in make_block_slices(len(rows), 2048):
            a, b = self[rows[pairs]], other[columns[pairs]]
            b_R_camera = rotations.invert(b.drawn_rotation)
            center_b = rotations.rotate(b_R_camera, a.center - b.center)
            corners_b = compute_corners_batch_last(center_b, a.size, rotations.multiply(b_R_camera, a.drawn_rotation))
            intersection = compute_intersection_volume(corners_b, b.size)
            iou[rows[pairs], columns[pairs]] = np.minimum(intersection / (a.volume_m3 + b.volume_m3 - intersection), 1)
        return iou

    def transform(self, destination_T_source: Transform) -> Boxes:
        """Apply `destination_T_source`, which is one transform for all boxes or one per box."""
        pose = destination_T_source @ self.pose
        return self.replace(center=pose.translation, rotation=pose.rotation)

    def mirror(self) -> Boxes:
        """Return the boxes of the horizontally flipped image. A left bank becomes a right bank."""
        # Flipping the camera's x and the body's y keeps the rotation proper.
        rotation = self.rotation[:, ::-1] * np.array([1, -1, -1, 1])
        return self.replace(center=self.center * np.array([-1, 1, 1]), rotation=rotation)

    def interpolate(self, other: Boxes, fraction: ArrayLike) -> Boxes:
        """Interpolate each box toward the same row of `other` by `fraction` (0 to 1)."""
        if len(other) != len(self):
            raise LAA3DError(f"Cannot interpolate from {len(self)} boxes to {len(other)}.")
        pose = self.pose.interpolate(other.pose, fraction)
        size = self.size + (other.size - self.size) * np.asarray(fraction, dtype=np.float64)[..., None]
        return self.replace(center=pose.translation, size=size, rotation=pose.rotation, token=None)

    def to_pandas(self, camera: Camera | None = None) -> pd.DataFrame:
        """Return one row per box: the box table's columns, `range_m`, `yaw_deg`, `pitch_deg` and `roll_deg`.

        With a `camera`, the table also has `size_px` and `truncation`.
        """
        import pandas as pd

        columns = {name: column for name, column in self._get_columns().items() if name in _OPTIONAL_FIELDS}
        for names, values in (
            (("x", "y", "z"), self.center),
            (("length", "width", "height"), self.size),
            (("qw", "qx", "qy", "qz"), self.rotation),
            (("range_m",), self.range_m[:, None]),
            (("yaw_deg", "pitch_deg", "roll_deg"), self.yaw_pitch_roll_deg),
        ):
            columns |= zip(names, values.T, strict=True)
        if camera is not None:
            columns |= {"size_px": self.size_px(camera), "truncation": self.truncation(camera)}
        return pd.DataFrame(columns)

    if not TYPE_CHECKING:  # type checkers must still reject unknown attributes

        def __getattr__(self, name: str) -> Any:
            raise make_attribute_error(self, name, BOX_EQUIVALENTS)

    def _build_table(self) -> TextTable:
        head = self[:20]
        optional_columns = {name: column for name, column in head._get_columns().items() if name in _OPTIONAL_FIELDS}
        numbers = np.hstack([head.center, head.size, head.yaw_pitch_roll_deg]).tolist()
        rows = [[*(column[i] for column in optional_columns.values()), *row] for i, row in enumerate(numbers)]
        header = [*optional_columns, "x", "y", "z", "length", "width", "height", "yaw_deg", "pitch_deg", "roll_deg"]
        notes = [f"and {len(self) - len(head):,} more"] if len(self) > len(head) else []
        return TextTable(header, rows, format_count(len(self), "box", "boxes"), notes)

    def __repr__(self) -> str:
        return repr(self._build_table())

    def _repr_html_(self) -> str:
        return self._build_table()._repr_html_()


class _FirstRow(Generic[T]):
    """Descriptor that reads the attribute of the same name from the only row of `Box.batch`."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, box: Box | None, owner: type) -> T:
        if box is None:
            return cast(T, self)
        column = getattr(box.batch, self._name)
        value = None if column is None else column[0]
        return cast(T, value.item() if isinstance(value, np.generic) else value)


class Box:
    """One box. Every attribute and method is that of `Boxes`, without the leading axis."""

    __slots__ = ("_batch",)

    def __init__(self, center: ArrayLike, size: ArrayLike, rotation: ArrayLike | None = None, **details: Any) -> None:
        self._batch = Boxes(center, size, getattr(rotation, "elements", rotation), **details)
        if len(self._batch) != 1:
            raise LAA3DError(f"A Box has one center, not {len(self._batch)}. Use Boxes for a batch.")

    @classmethod
    def of(cls, batch: Boxes) -> Box:
        """Wrap `batch`, which must have exactly one row."""
        box = object.__new__(cls)
        box._batch = batch
        return box

    center = _FirstRow[FloatArray]()
    size = _FirstRow[FloatArray]()
    rotation = _FirstRow[FloatArray]()
    category = _FirstRow[str | None]()
    score = _FirstRow[float | None]()
    range_std_m = _FirstRow[float | None]()
    track_id = _FirstRow[str | None]()
    aircraft_type = _FirstRow[str | None]()
    token = _FirstRow[str | None]()
    has_rotation = _FirstRow[bool]()
    range_m = _FirstRow[float]()
    volume_m3 = _FirstRow[float]()
    rotation_matrix = _FirstRow[FloatArray]()
    yaw_pitch_roll_deg = _FirstRow[FloatArray]()
    pose = _FirstRow[Transform]()

    @property
    def batch(self) -> Boxes:
        """This box as a batch of one."""
        return self._batch

    @property
    def orientation(self) -> Quaternion | None:
        """`camera_R_body` as a pyquaternion object. Its `yaw_pitch_roll` differs from `yaw_pitch_roll_deg`."""
        from pyquaternion import Quaternion

        return Quaternion(self.rotation.copy()) if self.has_rotation else None

    def corners(self) -> FloatArray:
        """Compute the corners (8, 3) in the order of `CORNER_SIGNS`."""
        return np.asarray(self._batch.corners()[0])

    def box2d(self, camera: Camera) -> FloatArray | None:
        """Compute x1, y1, x2, y2 in `camera`, or None if the box is outside the image."""
        bounds: FloatArray = self._batch.box2d(camera)[0]
        return None if np.isnan(bounds[0]) else bounds

    def size_px(self, camera: Camera) -> float:
        """Compute the longer side of the 2D box in `camera`, or 0 if the box is outside the image."""
        return float(self._batch.size_px(camera)[0])

    def truncation(self, camera: Camera) -> float:
        """Compute the fraction of the projection that lies outside the image of `camera`."""
        return float(self._batch.truncation(camera)[0])

    def contains(self, points: ArrayLike) -> BoolArray:
        """Return whether each of `points` (..., 3) is inside the box or on its surface."""
        return np.asarray(self._batch.contains(points)[0]).reshape(np.shape(points)[:-1])

    def iou_3d(self, other: Box) -> float:
        """Compute the exact 3D intersection over union with `other`."""
        return float(self._batch.iou_3d(other.batch)[0, 0])

    def replace(self, **fields: ArrayLike | None) -> Box:
        """Return a copy with `fields` replaced."""
        return self._batch.replace(**fields)[0]

    def transform(self, destination_T_source: Transform) -> Box:
        """Apply `destination_T_source`."""
        return self._batch.transform(destination_T_source)[0]

    def mirror(self) -> Box:
        """Return the box of the horizontally flipped image."""
        return self._batch.mirror()[0]

    def interpolate(self, other: Box, fraction: float) -> Box:
        """Interpolate toward `other` by `fraction` (0 to 1)."""
        return self._batch.interpolate(other.batch, fraction)[0]

    if not TYPE_CHECKING:  # type checkers must still reject unknown attributes

        def __getattr__(self, name: str) -> Any:
            raise make_attribute_error(self, name, BOX_EQUIVALENTS)

    def __repr__(self) -> str:
        optional_fields = [
            f"{name}={getattr(self, name)!r}" for name in _OPTIONAL_FIELDS if getattr(self, name) is not None
        ]
        shape_fields = [f"{name}={getattr(self, name).round(2).tolist()}" for name in _REPR_FIELDS]
        return f"Box({', '.join(shape_fields + optional_fields)})"
