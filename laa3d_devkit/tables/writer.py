"""Write a dataset: at once from `Labels`, or frame by frame with `DatasetWriter`."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from types import TracebackType
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike

from laa3d_devkit.errors import LAA3DError
from laa3d_devkit.geometry import Box, Boxes, Boxes2D, Camera, Transform
from laa3d_devkit.tables.arrow import Table, make_table, replace_columns
from laa3d_devkit.tables.parsing.cell_values import parse_track_id, to_python_scalar
from laa3d_devkit.tables.results import stack_boxes
from laa3d_devkit.tables.schema.records import SCHEMA
from laa3d_devkit.tables.storage.builder import build_tables, resolve_category_names
from laa3d_devkit.tables.storage.edits import AircraftTypeEdit
from laa3d_devkit.tables.storage.image_paths import rebase_image_paths
from laa3d_devkit.tables.storage.journal import read_aircraft_types, table_to_records
from laa3d_devkit.tables.storage.label_tables import Labels, concatenate_labels, read_labels
from laa3d_devkit.tables.storage.loading import load_store
from laa3d_devkit.tables.storage.manifest import (
    FORMAT_VERSION,
    Manifest,
    commit_generation,
    is_dataset,
    lock_dataset,
    read_manifest,
    require_native_dataset,
    verify_table_checksums,
)
from laa3d_devkit.tables.storage.meshes import copy_meshes
from laa3d_devkit.tables.storage.store import Store
from laa3d_devkit.tables.validation.names import SKIP_CHECKS_OPTION, require_unambiguous_names, unify_names
from laa3d_devkit.tables.validation.plausibility import require_plausible_labels
from laa3d_devkit.utils.files import resolve_path
from laa3d_devkit.utils.text import format_suggestion
from laa3d_devkit.utils.typing import AnyArray, PathLike

_FRAMES_PER_PART = 4096  # after this many, Python objects are packed into columns


def check_dataset_writable(root: Path, *, append: bool = False, force: bool = False) -> None:
    """Raise `LAA3DError` if `root` contains a dataset and neither `append` nor `force` is set, or if both are."""
    if append and force:
        raise LAA3DError("Choose one: --append adds to a dataset, and --force replaces it.")
    if is_dataset(root) and not (append or force):
        raise LAA3DError(
            f"{root} holds a dataset already. Add to it with --append (append=True), "
            "or replace it with --force (force=True)."
        )


def check_not_laa3d_layout(root: Path) -> None:
    """Raise `LAA3DError` if `root` contains LAA3D's `*_info.pkl` files, which a new dataset would shadow."""
    if not is_dataset(root) and any(path.name.lower().endswith("_info.pkl") for path in root.glob("*_*.*")):
        raise LAA3DError(
            f"{root} holds a dataset in LAA3D's own layout, which a new one would hide. Choose another directory. "
            "To add to it, run `laa3d import laa3d` first."
        )


def write_dataset(
    root: PathLike,
    labels: Labels,
    *,
    append: bool = False,
    force: bool = False,
    check_labels: bool = True,
    resolve_exif: bool = True,
    id_source: Store | None = None,
) -> None:
    """Write `labels` as a dataset. Nothing is written unless all labels are valid.

    Args:
        root: The dataset's root directory.
        labels: The tables to write.
        append: Whether to add to an existing dataset.
        force: Whether to replace an existing dataset.
        check_labels: Whether to reject duplicate boxes, implausible units and ambiguous names.
        resolve_exif: Whether to determine `exif_applied`. Pass False for frames from a stored dataset.
        id_source: A store whose export ids are preserved for matching rows.
    """
    from laa3d_devkit.tables.validation.orientations import resolve_exif_orientations

    directory = resolve_path(root)
    check_dataset_writable(directory, append=append, force=force)
    (frame,), image_root = rebase_image_paths([labels.frame], [labels.image_root or directory])
    labels = replace(labels, frame=frame, image_root=image_root)
    if resolve_exif:
        labels = resolve_exif_orientations(labels)
    if check_labels:
        labels = unify_names(labels)
    tables = build_tables(labels)
    if check_labels:
        require_unambiguous_names(labels)
        require_plausible_labels(labels)
    with lock_dataset(directory):
        check_dataset_writable(directory, append=append, force=force)  # check again under the lock
        previous = _load_verified_store(directory) if append and is_dataset(directory) else None
        if previous is not None:
            added = replace(labels, categories=resolve_category_names(labels))
            existing = read_labels(previous)
            if check_labels:
                added = unify_names(added, [existing])
                require_unambiguous_names(added, [existing])
                _require_unchanged_types(added, previous)
            labels = concatenate_labels([existing, copy_meshes(added, directory)], directory)
            tables = build_tables(labels)
        elif labels.mesh_files:
            labels = copy_meshes(labels, directory)
            tables |= {"aircraft_type": _replace_mesh_paths(tables["aircraft_type"], labels.aircraft_type)}
        _commit_tables(directory, tables, labels, previous or id_source)


def _require_unchanged_types(added: Labels, previous: Store) -> None:
    """Raise `LAA3DError` if `added` would replace the size or keypoints that existing annotations refer to."""
    if added.aircraft_type is None:
        return
    stored = read_aircraft_types(previous)
    for new in table_to_records(added.aircraft_type, AircraftTypeEdit):
        old = stored.get(new.name, new)
        for field, new_value, old_value in (
            ("size", new.size, old.size),
            ("keypoints", dict(new.keypoints or ()), dict(old.keypoints or ())),
        ):
            if new_value and old_value and new_value != old_value:
                raise LAA3DError(
                    f"The aircraft type {new.name!r} has the {field} {old_value}, but {new_value} in "
                    f"the appended data. Rename one, or pass {SKIP_CHECKS_OPTION} to replace the stored values."
                )


def _replace_mesh_paths(stored: Table, declared: Table) -> Table:
    paths = {row["name"]: row["mesh"] for row in declared.select(["name", "mesh"]).to_pylist() if row["mesh"]}
    return replace_columns(stored, mesh=pa.array([paths.get(name) for name in stored["name"].to_pylist()], pa.string()))


def rewrite_dataset(root: PathLike, transform: Callable[[Store], Labels] = read_labels) -> None:
    """Replace the dataset in `root` with `transform(store)`, holding the write lock from reading to writing."""
    directory = require_native_dataset(root)
    with lock_dataset(directory):
        rewrite_locked_dataset(directory, transform)


def rewrite_locked_dataset(root: Path, transform: Callable[[Store], Labels] = read_labels) -> None:
    """Do the work of `rewrite_dataset` for a caller that holds the lock of `root`."""
    labels = transform(previous := _load_verified_store(root))
    _commit_tables(root, build_tables(labels), labels, previous)


def _commit_tables(root: Path, tables: Mapping[str, Table], labels: Labels, previous: Store | None) -> None:
    """Write `tables`, built from `labels`, as a new generation whose rows keep their export ids from `previous`."""
    from laa3d_devkit.tables.storage.export_ids import add_export_ids

    store = Store(root, Manifest(FORMAT_VERSION, "", notes=tuple(labels.notes)), tables)
    commit_generation(root, add_export_ids(store, previous), labels.image_root or root, store.manifest.notes)


def _load_verified_store(root: Path) -> Store:
    """Load the dataset after verifying its checksums, since a new generation's checksums would mask corruption."""
    verify_table_checksums(root, read_manifest(root))
    return load_store(root)


class DatasetWriter:
    """Builds a dataset from custom data, and writes it atomically when the `with` block exits without an error.

    Frames may be added in any order. They are buffered in columns, at about 200 bytes per box.

        with DatasetWriter("data/mine", image_root="footage") as writer:
            writer.add_sequence("flight-1", frame_rate_hz=30, weather="rain")
            writer.add_frame("flight-1", 0, boxes, camera, image="flight-1/000000.jpg", split="train")
    """

    def __init__(
        self,
        root: PathLike,
        *,
        categories: Sequence[str] | None = None,
        image_root: PathLike | None = None,
        append: bool = False,
        force: bool = False,
        check_labels: bool = True,
    ) -> None:
        """Start a dataset.

        Args:
            root: The dataset's root directory.
            categories: The allowed class names. By default they are taken from the boxes.
            image_root: The base directory of relative image paths; `root` by default.
            append: Whether to add to an existing dataset.
            force: Whether to replace an existing dataset.
            check_labels: Whether to reject duplicate boxes, implausible units and names that differ only in case.
        """
        self._check_labels = check_labels
        self._root, self._write_mode = resolve_path(root), {"append": append, "force": force}
        check_dataset_writable(self._root, **self._write_mode)
        if not force:
            check_not_laa3d_layout(self._root)
        self._categories = [categories] if isinstance(categories, str) else categories
        self._image_root = resolve_path(image_root or root)
        self._parts: list[Labels] = []
        self._metadata_rows: dict[str, list[dict[str, Any]]] = {"sequence": [], "aircraft_type": []}
        self._frames: list[dict[str, Any]] = []
        self._boxes: list[dict[str, AnyArray]] = []
        self._splits: dict[str, list[int]] = {}
        self._split_names: dict[str, str] = {}
        self._closed = False

    def add_sequence(self, name: str, **fields: Any) -> None:
        """Set metadata `fields` of the sequence `name`, such as `frame_rate_hz`, `weather` or `tags`."""
        if fields.get("tags"):
            fields["tags"] = {str(key): str(value) for key, value in fields["tags"].items()}
        self._add_metadata_row("sequence", name, fields)

    def add_aircraft_type(
        self,
        name: str,
        category: str,
        *,
        size: ArrayLike | None = None,
        keypoints: Mapping[str, ArrayLike] | None = None,
        mesh: str | None = None,
    ) -> None:
        """Declare an aircraft model.

        Args:
            name: The model's name.
            category: Its class.
            size: Its nominal (length, width, height) in meters.
            keypoints: Named (x, y, z) points in the body coordinate system, in meters.
            mesh: The path of its mesh, relative to the dataset's root.
        """
        points = keypoints and {key: np.asarray(point, float).tolist() for key, point in keypoints.items()}
        if any(np.shape(point) != (3,) for point in (points or {}).values()):
            raise LAA3DError(f"Each keypoint of {name!r} must be the three numbers x, y and z.")
        nominal_size = None if size is None else np.asarray(size, float).tolist()
        self._add_metadata_row(
            "aircraft_type", name, {"category": category, "size": nominal_size, "keypoints": points, "mesh": mesh}
        )

    def add_frame(
        self,
        sequence: str,
        number: int,
        boxes: Boxes | Boxes2D | Iterable[Box] | None,
        camera: Camera | None = None,
        *,
        image: PathLike | None = None,
        image_size: tuple[int, int] | None = None,
        split: str | Iterable[str] | None = None,
        timestamp: float | None = None,
        world_T_camera: Transform | None = None,
        source_id: str | None = None,
        **per_box: ArrayLike,
    ) -> None:
        """Add one frame.

        Args:
            sequence: The sequence's name.
            number: The frame number, unique in its sequence.
            boxes: Boxes in the camera coordinate system, or `Boxes2D` for a 2D dataset, each with a `category`.
                `[]` is a frame without aircraft, and None an unlabeled frame.
            camera: The intrinsics and image size.
            image: The image's path.
            image_size: (width, height) in pixels, for a frame without `camera`.
            split: The name or names of the frame's splits.
            timestamp: The capture time in seconds.
            world_T_camera: The camera pose.
            source_id: The frame's id in the source data.
            **per_box: `box2d`, `visibility`, `difficulty` or `keyframe`, with one value per box.
        """
        self._require_open()
        if not isinstance(camera, Camera | None) or not isinstance(world_T_camera, Transform | None):
            raise LAA3DError(
                f"Frame {sequence}/{number}: camera must be a Camera, and world_T_camera a Transform. "
                "Camera.from_matrix(K, width, height) and Transform.from_matrix(matrix) make them."
            )
        location = f"Frame {sequence}/{number}"
        path, names = to_python_scalar(image), [split] if isinstance(split, str) or not np.iterable(split) else split
        if not isinstance(path, str | os.PathLike | None) or isinstance(image, np.ndarray):
            raise LAA3DError(f"{location}: image is the path of a file, not a {type(image).__name__}. Save it first.")
        if image_size is not None and np.shape(image_size) != (2,):
            raise LAA3DError(f"{location}: image_size must be (width, height), not {image_size}.")
        frame = {"sequence": str(sequence).strip(), "number": number, "labelled": boxes is not None}
        frame |= {"timestamp": timestamp, "source_id": source_id, "image": None if path is None else str(path)}
        if image_size is not None:
            frame["image_width"], frame["image_height"] = image_size
        if camera is not None:
            frame |= {name: getattr(camera, name) for name in ("fx", "fy", "cx", "cy", "distortion")}
            frame |= {"skew": camera.skew or None, "image_width": camera.width, "image_height": camera.height}
        if world_T_camera is not None:
            frame["world_T_camera"] = world_T_camera.vector.tolist()
        if boxes is not None:
            batch = boxes if isinstance(boxes, Boxes2D) else stack_boxes(boxes)
            if len(batch):
                self._boxes.append(_build_annotation_columns(batch, len(self._frames), per_box, location))
        for name in (split_name for split_name in map(to_python_scalar, names) if split_name is not None):
            canonical_name = self._split_names.setdefault(str(name).strip().casefold(), str(name).strip())
            self._splits.setdefault(canonical_name, []).append(len(self._frames))
        self._frames.append(frame)
        if len(self._frames) >= _FRAMES_PER_PART:
            self._flush_buffers()

    def add_table(self, table: Any) -> None:
        """Add the labels in the box table `table`: a file, or an Arrow, pandas or polars table."""
        from laa3d_devkit.tables.box_table import read_label_table
        from laa3d_devkit.tables.storage.type_metadata import STORED_FRAMES_KEY, read_metadata, restore_aircraft_types
        from laa3d_devkit.tables.validation.orientations import preserve_stored_orientations

        self._require_open()
        labels = restore_aircraft_types(read_label_table(table), table)
        labels = replace(labels, image_root=labels.image_root or self._image_root)
        self._parts.append(preserve_stored_orientations(labels) if read_metadata(table, STORED_FRAMES_KEY) else labels)

    def close(self) -> None:
        """Validate all data and write the dataset. Exiting the `with` block calls this."""
        if self._closed:
            return
        self._flush_buffers(**{table: _build_typed_table(table, rows) for table, rows in self._metadata_rows.items()})
        labels = replace(concatenate_labels(self._parts, self._image_root), categories=self._categories)
        write_dataset(
            self._root,
            labels,
            append=self._write_mode["append"],
            force=self._write_mode["force"],
            check_labels=self._check_labels,
        )
        self._closed, self._parts = True, []

    def __enter__(self) -> DatasetWriter:
        return self

    def __exit__(self, exception_type: type[BaseException] | None, *_: BaseException | TracebackType | None) -> None:
        if exception_type is None:
            self.close()

    def _require_open(self) -> None:
        if self._closed:
            raise LAA3DError(f"{self._root} is written already. Add to it with a new writer and append=True.")

    def _add_metadata_row(self, table: str, name: str, fields: dict[str, Any]) -> None:
        self._require_open()
        for field in fields:
            if field not in SCHEMA[table]:
                raise LAA3DError(f"A {table} has no field {field!r}. {format_suggestion(field, list(SCHEMA[table]))}")
        self._metadata_rows[table].append({"name": str(name).strip(), **fields})

    def _flush_buffers(self, **metadata_tables: Table) -> None:
        annotation = None
        if self._boxes:
            fill_values = {name: _FILL_VALUES.get(name) for boxes in self._boxes for name in boxes}
            filled = {
                name: np.concatenate([boxes.get(name, [fill_value] * len(boxes["frame"])) for boxes in self._boxes])
                for name, fill_value in fill_values.items()
            }
            if "track_id" in filled:
                filled["track_id"] = np.array([*map(parse_track_id, filled["track_id"])], object)
            annotation = make_table(**filled)
        splits = {name: np.array(rows) for name, rows in self._splits.items()}
        frame = _build_typed_table("frame", self._frames)
        self._parts.append(Labels(frame, annotation, splits=splits, image_root=self._image_root, **metadata_tables))
        self._frames, self._boxes, self._splits = [], [], {}


_PER_BOX_FILL_VALUES: dict[str, Any] = {
    "box2d": [np.nan] * 4,
    "visibility": np.nan,
    "difficulty": np.nan,
    "keyframe": None,
}
_FILL_VALUES = _PER_BOX_FILL_VALUES | {"center": [np.nan] * 3, "size": [np.nan] * 3, "rotation": [np.nan] * 4}


def _build_annotation_columns(
    boxes: Boxes | Boxes2D, frame_index: int, per_box: Mapping[str, ArrayLike], location: str
) -> dict[str, AnyArray]:
    if boxes.category is None:
        raise LAA3DError(f'{location}: the boxes have no class. Give one, as in Boxes(..., category="MAV").')
    geometry = ("box2d",) if isinstance(boxes, Boxes2D) else ("center", "size", "rotation")
    names = (*geometry, "category", "track_id", "aircraft_type")
    fields = {name: getattr(boxes, name) for name in names if getattr(boxes, name) is not None}
    for name, values in per_box.items():
        if name not in _PER_BOX_FILL_VALUES:
            raise LAA3DError(
                f"{location}: add_frame takes no {name!r}. {format_suggestion(name, list(_PER_BOX_FILL_VALUES))}"
            )
        shape = (len(boxes), *np.shape(_PER_BOX_FILL_VALUES[name]))
        try:
            fields[name] = np.broadcast_to(np.array(values, object if name == "keyframe" else float), shape)
        except ValueError as error:
            raise LAA3DError(f"{location}: {name} must be numbers of the shape {shape}.") from error
    return fields | {"frame": np.full(len(boxes), frame_index)}


def _build_typed_table(table: str, rows: list[dict[str, Any]]) -> Table:
    fields = {}
    for name, column in SCHEMA[table].items():
        values = [row.get(name) for row in rows]
        if column.nullable and all(value is None for value in values):
            continue
        try:
            # Infer the type and then cast: with an explicit integer type, Arrow silently truncates 1.5.
            infer_type = column.logical_type in ("integer", "number", "text")
            arrow_type = pa.string() if column.refers_to else column.type
            fields[name] = pa.array(values, None if infer_type else arrow_type).cast(arrow_type)
        except (pa.ArrowException, OverflowError) as error:
            raise LAA3DError(f"A {table}'s {name} must be of the type {column.logical_type}: {error}") from error
    return make_table(**fields)
