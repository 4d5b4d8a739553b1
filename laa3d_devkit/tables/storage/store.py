"""`Store`: one generation of a dataset, memory-mapped and accessed by row index."""

from __future__ import annotations

import bisect
import os
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from laa3d_devkit.errors import LAA3DError, Missing3DError, MissingFieldError
from laa3d_devkit.geometry import Boxes, Boxes2D, Camera
from laa3d_devkit.tables import arrow
from laa3d_devkit.tables.arrow import Arrow, Table
from laa3d_devkit.tables.schema.records import SCHEMA
from laa3d_devkit.tables.storage.edits import Edit
from laa3d_devkit.tables.storage.image_groups import locate_images, replace_prefixes
from laa3d_devkit.tables.storage.manifest import Manifest, get_table_path, read_manifest, verify_table_checksums
from laa3d_devkit.utils.arrays import concatenate_ranges, find_first_true
from laa3d_devkit.utils.typing import AnyArray, BoolArray, FloatArray, IntArray

RowIndexer = IntArray | slice

_INTRINSICS = ("fx", "fy", "cx", "cy")
_SPLIT_NAME_TYPE = pa.dictionary(pa.int64(), pa.string())
_BOX_NAME_FIELDS = (
    ("category", "category", "name"),
    ("track_id", "instance", "track_id"),
    ("aircraft_type", "aircraft_type", "name"),
)


class Store:
    """The tables of a dataset. Opening builds nothing per row, and processes share the mapped pages.

    Sequences are sorted by name, frames by sequence and number, annotations by frame, instances by sequence,
    track id and class, and the split table by name and frame. A reference is a row index.
    """

    def __init__(self, root: Path, manifest: Manifest, tables: Mapping[str, Table] | None = None) -> None:
        """Memory-map the generation of `manifest` in `root`, unless in-memory `tables` are passed."""
        self.root, self.manifest = root, manifest
        self.journal_bytes = 0
        """The length of the journal prefix that these tables include."""
        self.reopen: Callable[[], Store] | None = None
        """Loads the same generation and journal prefix again; used for pickling if the journal was read."""
        self.edits: Sequence[Edit] = ()
        self.base_store: Store | None = None
        """The generation that `edits` were applied to, if there are any."""
        self.image_root = Path(os.path.normpath(root / manifest.image_root))
        self._image_replacements: dict[str, str] = {}
        if manifest.image_groups:
            self.image_root, self._image_replacements = locate_images(root, manifest.image_groups)
        self._image_prefix = os.path.join(self.image_root, "")
        mapped_files = (
            {}
            if tables
            else {name: _map_table(get_table_path(root, manifest.generation, name), name) for name in SCHEMA}
        )
        self.mapped_buffers = {name: content for name, (content, _) in mapped_files.items()}
        """The bytes of each table's file as it was opened."""
        self.tables = tables = tables or {name: table for name, (_, table) in mapped_files.items()}
        self.row_counts = {name: table.num_rows for name, table in tables.items()}
        self._arrays = {
            (name, field): arrow.combine_chunks(table[field])
            for name, table in tables.items()
            for field in table.schema.names
        }
        self.is_2d = bool(self.row_counts["annotation"]) and not self.has_column("annotation", "center")
        """Whether the annotations have only 2D boxes. Either all annotations have a center and a size, or none has."""
        self._column_cache: dict[tuple[str, str], AnyArray] = {}
        self._memoryview_cache: dict[tuple[str, str], Sequence[Any]] = {}
        self._sequence_rows: dict[str, int] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return (Store, (self.root, self.manifest)) if self.reopen is None else (self.reopen, ())

    def verify_checksums(self) -> None:
        """Raise `LAA3DError` if a table does not match its checksum."""
        # The current generation is checked on the disk. An earlier one may have been pruned since it was opened.
        is_current = not self.mapped_buffers or read_manifest(self.root).generation == self.manifest.generation
        verify_table_checksums(self.root, self.manifest, None if is_current else self.mapped_buffers)

    def validate(self) -> None:
        """Raise `LAA3DError` if a column's buffers or UTF-8 are corrupt, which opening does not detect."""
        for (table, field), array in self._arrays.items():
            try:
                array.validate(full=True)
            except pa.ArrowException as error:
                path = get_table_path(self.root, self.manifest.generation, table)
                raise LAA3DError(f"{path} is corrupt in {field}: {error}. Copy or import the dataset again.") from error

    def require_3d(self, operation: str = "This operation") -> None:
        """Raise `Missing3DError`, naming `operation`, if the annotations have only 2D boxes."""
        if self.is_2d:
            raise Missing3DError(
                f"{operation} needs 3D boxes, but {self.root} has only 2D boxes. Read them with Sample.boxes2d, score "
                "them with `laa3d eval detection2d`, or estimate 3D boxes with `laa3d-baselines lift`."
            )

    def has_column(self, table: str, field: str) -> bool:
        """Return whether `field` of `table` is stored. An all-null column is not."""
        return (table, field) in self._arrays

    def get_arrow_column(self, table: str, field: str) -> Arrow:
        """Return `field` of `table` as an Arrow array; all null if it is not stored."""
        array = self._images if field == "image" else self._arrays.get((table, field))
        return pa.nulls(self.row_counts[table], SCHEMA[table][field].type) if array is None else array

    @cached_property
    def _images(self) -> Arrow | None:
        """The image paths relative to `image_root`, which differ from the stored ones after a partial move."""
        images = self._arrays.get(("frame", "image"))
        return replace_prefixes(images, self._image_replacements) if self._image_replacements else images

    def get_column(self, table: str, field: str) -> AnyArray:
        """Return `field` of `table` as a read-only NumPy array, with NaN, -1, False or None for null.

        A non-numeric column is an object array with one extra None at the end, so that the index -1 gives None.
        In a 2D dataset, `center` and `size` of the annotations raise, so that nothing is computed from NaN.
        """
        key = table, field
        if key not in self._column_cache:
            if table == "annotation" and field in ("center", "size"):
                self.require_3d()
            column = SCHEMA[table][field]
            if not column.is_numeric:
                values = np.array([*self.get_arrow_column(table, field).to_pylist(), None], object)
            elif self.has_column(table, field) and column.logical_type == "flag":
                values = arrow.to_numpy(self._arrays[key])
            elif self.has_column(table, field):
                values = arrow.get_buffer_view(self._arrays[key])  # the writer leaves NaN or -1 under each null
            else:
                fill_value = arrow.to_numpy(pa.nulls(1, column.type))
                values = np.broadcast_to(fill_value, (self.row_counts[table], *fill_value.shape[1:]))
            values.flags.writeable = False
            self._column_cache[key] = values
        return self._column_cache[key]

    def get_memoryview(self, table: str, field: str) -> Sequence[Any]:
        """Return `field` of `table` as a memoryview, whose scalar access is several times faster than NumPy's."""
        key = table, field
        if key not in self._memoryview_cache:
            self._memoryview_cache[key] = self.get_column(table, field).data
        return self._memoryview_cache[key]

    def get_python_values(self, table: str, field: str, rows: IntArray) -> list[Any]:
        """Return `rows` of `field` of `table` as Python values."""
        if not self.has_column(table, field):
            return [None] * len(rows)
        array = self.get_arrow_column(table, field)
        return [array[rows[0]].as_py()] if len(rows) == 1 else arrow.to_list(arrow.take_rows(array, rows))

    @cached_property
    def categories(self) -> list[str]:
        """The names of the classes."""
        return list(self.get_arrow_column("category", "name").to_pylist())

    @cached_property
    def splits(self) -> dict[str, IntArray]:
        """The ascending frame indices of each split."""
        names = self.get_arrow_column("split", "name")
        offsets = arrow.get_buffer_view(names.indices).searchsorted(np.arange(len(names.dictionary) + 1))
        frame_indices = self.get_column("split", "frame")
        return {name: frame_indices[offsets[i] : offsets[i + 1]] for i, name in enumerate(names.dictionary.to_pylist())}

    def find_sequence_index(self, name: str) -> int | None:
        """Return the row index of the sequence `name`, or None if there is none."""
        if name not in self._sequence_rows:
            names = self.get_arrow_column("sequence", "name")
            row = bisect.bisect_left(names, name, key=lambda scalar: scalar.as_py())
            if row == len(names) or names[row].as_py() != name:
                return None
            self._sequence_rows[name] = row
        return self._sequence_rows[name]

    def get_child_slice(self, table: str, parent: str, row: int) -> slice:
        """Return the rows of `table` that belong to `row` of the table `parent`, by which `table` is sorted."""
        parents = self.get_memoryview(table, parent)
        start = bisect.bisect_left(parents, row)
        return slice(start, bisect.bisect_right(parents, row, start))

    def get_child_offsets(self, table: str, parent: str) -> IntArray:
        """Return the (P + 1,) offsets in `table` at which the children of each of the P rows of `parent` start."""
        key = table, f"{parent} offsets"
        if key not in self._column_cache:
            counts = np.bincount(self.get_column(table, parent), minlength=self.row_counts[parent])
            self._column_cache[key] = np.append(0, np.cumsum(counts))
        return self._column_cache[key]

    def get_child_indices(self, table: str, parent: str, rows: IntArray) -> IntArray:
        """Return the row indices of `table` that belong to `rows` of the table `parent`."""
        offsets = self.get_child_offsets(table, parent)
        return concatenate_ranges(offsets[rows], offsets[rows + 1])

    def get_image_path(self, frame_index: int) -> str | None:
        """Return the absolute image path of the frame at `frame_index`, or None. The file may not exist."""
        images = self._images
        image = None if images is None else images[frame_index].as_py()
        return None if image is None else f"{self._image_prefix}{image}"

    def get_intrinsic_matrix(self, frame_index: int) -> FloatArray | None:
        """Return the (3, 3) intrinsic matrix of the frame at `frame_index`, or None if it is unknown."""
        fx, fy, cx, cy, skew = [self.get_memoryview("frame", name)[frame_index] for name in (*_INTRINSICS, "skew")]
        return None if fx != fx else np.array([[fx, skew if skew == skew else 0, cx], [0, fy, cy], [0, 0, 1]])

    def has_camera(self) -> BoolArray:
        """Return a mask of the frames that have intrinsics and an image size."""
        return (self.get_column("frame", "fx") > 0) & (self.get_column("frame", "image_width") > 0)

    def get_cameras(self, frame_indices: IntArray, operation: str) -> Camera:
        """Return the batched cameras of `frame_indices`. `operation` is named in the error if one is unknown."""
        fields = {name: self.get_column("frame", name)[frame_indices] for name in _INTRINSICS}
        fields |= {
            dimension: self.get_column("frame", f"image_{dimension}")[frame_indices]
            for dimension in ("width", "height")
        }
        for name, missing_description in (
            ("fx", "intrinsics. Import the dataset with fx, fy, cx and cy"),
            ("width", "image size. Import the dataset with its images or with --image-size WxH (image_size=)"),
        ):
            if (row := find_first_true(~(fields[name] > 0))) is not None:
                token = self.get_frame_tokens(frame_indices[row : row + 1])[0]
                raise MissingFieldError(
                    f"{operation} needs each frame's camera, but {token} has no {missing_description}."
                )
        for name in ("distortion", "skew"):
            if self.has_column("frame", name):
                fields[name] = np.nan_to_num(self.get_column("frame", name)[frame_indices])
        return Camera(**fields)

    def get_image_sizes(self, frame_indices: IntArray, operation: str) -> IntArray:
        """Return (N, 2) width and height of `frame_indices`. `operation` is named in the error if one is unknown."""
        sizes = np.stack([self.get_column("frame", f"image_{side}")[frame_indices] for side in ("width", "height")], 1)
        if len(unknown := frame_indices[sizes[:, 0] < 0]):
            raise MissingFieldError(
                f"{operation} needs each frame's image size, but {self.get_frame_tokens(unknown[:1])[0]} has no "
                "image size. Import the dataset with its images or with --image-size WxH (image_size=)."
            )
        return sizes

    def get_frame_tokens(self, frame_indices: IntArray) -> list[str]:
        """Return the token of each of `frame_indices`."""
        names = self.get_python_values("sequence", "name", self.get_column("frame", "sequence")[frame_indices])
        numbers = self.get_column("frame", "number")[frame_indices].tolist()
        return [f"{name}/{number}" for name, number in zip(names, numbers, strict=True)]

    def get_box_geometry(self, annotation_indices: RowIndexer, **extra_fields: AnyArray | None) -> Boxes:
        """Return the geometry of `annotation_indices` as boxes, with `extra_fields` attached."""
        geometry = {
            name: take_read_only(self.get_column("annotation", name), annotation_indices)
            for name in ("center", "size", "rotation")
        }
        return Boxes.unchecked(**geometry, **extra_fields)

    def get_labeled_boxes(self, annotation_indices: RowIndexer, tokens: list[str] | None = None) -> Boxes:
        """Return `annotation_indices` as boxes with their class, track id, aircraft type and optional `tokens`."""
        return self.get_box_geometry(annotation_indices, **self._get_name_columns(annotation_indices, tokens))

    def get_box2d(self, annotation_indices: IntArray) -> FloatArray:
        """Return (N, 4) the labeled 2D box of `annotation_indices`, else the projection; NaN outside the image."""
        box2d: FloatArray = self.get_column("annotation", "box2d")[annotation_indices]
        if len(unlabeled := np.flatnonzero(np.isnan(box2d[:, 0]))):
            rows = annotation_indices[unlabeled]
            cameras = self.get_cameras(self.get_column("annotation", "frame")[rows], "Projecting 3D boxes")
            box2d[unlabeled] = self.get_box_geometry(rows).box2d(cameras)
        return box2d

    def get_labeled_boxes2d(self, annotation_indices: IntArray, tokens: list[str] | None = None) -> Boxes2D:
        """Return `get_box2d(annotation_indices)` with the class, track id, aircraft type and optional `tokens`."""
        names = self._get_name_columns(annotation_indices, tokens)
        return Boxes2D.unchecked(box2d=self.get_box2d(annotation_indices), **names)

    def _get_name_columns(self, annotation_indices: RowIndexer, tokens: list[str] | None) -> dict[str, AnyArray]:
        extra_fields = {} if tokens is None else {"token": np.array(tokens, object)}
        for box_field, table, field in _BOX_NAME_FIELDS:
            if self.has_column("annotation", table):
                extra_fields[box_field] = self.get_column(table, field)[
                    self.get_column("annotation", table)[annotation_indices]
                ]
        for column in extra_fields.values():
            column.setflags(write=False)
        return extra_fields


def take_read_only(values: AnyArray, rows: RowIndexer) -> AnyArray:
    """Return `values[rows]` as a read-only array."""
    if isinstance(rows, slice):
        return values[rows]
    selected = values.take(rows, axis=0) if values.flags.c_contiguous else values[rows]
    selected.flags.writeable = False
    return selected


def _map_table(path: Path, name: str) -> tuple[Any, Table]:
    try:
        with pa.memory_map(str(path)) as file:
            table = pa.ipc.open_file(content := file.read_buffer()).read_all()
        table.validate()
    except FileNotFoundError as error:
        raise LAA3DError(
            f"{path} is missing. Copy the complete dataset again; if it was rewritten and pruned, open it again."
        ) from error
    except (OSError, pa.ArrowException) as error:
        raise LAA3DError(f"{path} cannot be read: {error}. Copy or import the dataset again.") from error
    for field, column in SCHEMA[name].items():
        expected = _SPLIT_NAME_TYPE if (name, field) == ("split", "name") else column.type
        if table[field].type != expected if field in table.schema.names else not column.nullable:
            raise LAA3DError(f"{path} is corrupt: {field} should be {expected}. Import the dataset again.")
    if name == "annotation" and len(table):
        for field in ("center", "size") if {"center", "size"} & set(table.schema.names) else ("box2d",):
            if field not in table.schema.names or table[field].null_count:
                raise LAA3DError(f"{path} is corrupt: {field} is missing. Import the dataset again.")
    return content, table
