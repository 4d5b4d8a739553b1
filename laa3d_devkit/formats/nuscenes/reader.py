"""nuScenes' tables and result files. Their boxes are in the world frame, and belong to a sample of all cameras."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from laa3d_devkit.errors import LAA3DError
from laa3d_devkit.formats.common import ids
from laa3d_devkit.formats.common.box_columns import normalize_quaternions
from laa3d_devkit.formats.common.camera_columns import (
    RowLocator,
    fill_missing_sizes,
    make_camera_batch,
    make_intrinsic_columns,
    make_size_columns,
)
from laa3d_devkit.formats.common.directories import find_child, list_subdirectories, require_single_path
from laa3d_devkit.formats.common.image_size import ImageSize
from laa3d_devkit.formats.common.json_reader import (
    Id,
    JsonRecord,
    Vector3,
    Vector4,
    extract_numbers,
    extract_strings,
    read_json,
)
from laa3d_devkit.formats.common.result_builder import make_results, require_frames
from laa3d_devkit.formats.export import sidecar
from laa3d_devkit.formats.export.serialization import concat_strings
from laa3d_devkit.formats.nuscenes.writer import get_camera_poses, write_export
from laa3d_devkit.geometry import Boxes, Transform
from laa3d_devkit.tables.arrow import Arrow, get_valid_mask, make_table, take_rows
from laa3d_devkit.tables.parsing.cell_values import clear_untracked_ids
from laa3d_devkit.tables.query.selection import Selection
from laa3d_devkit.tables.results import Results
from laa3d_devkit.tables.storage.image_paths import to_posix_paths
from laa3d_devkit.tables.storage.label_tables import Labels
from laa3d_devkit.utils.arrays import concatenate_ranges, find_first_true
from laa3d_devkit.utils.typing import FloatArray, IntArray

__all__ = ["read_labels", "read_results", "write_export"]

_POSE = [("translation", Vector3), ("rotation", Vector4)]
_FIELDS: dict[str, list[Any]] = {
    "category": [("name", str)],
    "instance": [("category_token", str), ("track_id", Id | msgspec.UnsetType | None, msgspec.UNSET)],
    "sensor": [("channel", str), ("modality", str)],
    "calibrated_sensor": [("sensor_token", str), *_POSE, ("camera_intrinsic", list[Vector3] | None, None)],
    "ego_pose": _POSE,
    "scene": [("name", str)],
    "sample": [("scene_token", str), ("timestamp", float)],
    "sample_data": [
        *((name, str) for name in ("sample_token", "ego_pose_token", "calibrated_sensor_token", "filename")),
        *(("timestamp", float), ("is_key_frame", bool), ("width", int, 0), ("height", int, 0)),
    ],
    "sample_annotation": [("sample_token", str), ("instance_token", str), ("size", Vector3), *_POSE],
}
"""The fields that are read of each table, besides the token."""
_BOX_SHAPES = {"translation": (3,), "rotation": (4,), "size": (3,)}
_SHAPES = (
    _BOX_SHAPES | {"camera_intrinsic": (3, 3)} | dict.fromkeys(("timestamp", "is_key_frame", "width", "height"), ())
)
"""The fields that are numbers. The others are text."""

_Columns = dict[str, Any]


class _Result(JsonRecord):
    translation: Vector3
    size: Vector3
    rotation: Vector4
    detection_name: str | None = None
    detection_score: float | None = None
    tracking_name: str | None = None
    tracking_score: float | None = None
    tracking_id: Id | None = None


class _Results(JsonRecord):
    results: dict[str, list[_Result]]


def _extract_columns(records: Sequence[Any], fields: Iterable[str]) -> _Columns:
    return {
        f: extract_numbers(records, f, *_SHAPES[f]) if f in _SHAPES else extract_strings(records, f) for f in fields
    }


class _Table:
    """One file as columns, which take a fraction of its records' memory."""

    def __init__(self, directory: Path, name: str) -> None:
        self.path = find_child(directory, f"{name}.json") or directory / f"{name}.json"
        kind = msgspec.defstruct(name, [("token", str), *_FIELDS[name]], bases=(JsonRecord,))
        records: list[Any] = read_json(self.path, list[kind])  # type: ignore[valid-type]
        if name == "instance":
            for item in records:
                item.track_id = item.token if item.track_id is msgspec.UNSET else item.track_id
        elif name == "calibrated_sensor":
            for item in records:
                item.camera_intrinsic = item.camera_intrinsic if len(item.camera_intrinsic or ()) == 3 else None
        self.columns = _extract_columns(records, kind.__struct_fields__)

    def __getitem__(self, field: str) -> Any:
        return self.columns[field]

    def select_rows(self, rows: IntArray) -> None:
        """Keep only `rows`."""
        self.columns = {f: item[rows] if f in _SHAPES else take_rows(item, rows) for f, item in self.columns.items()}

    def format_location(self, row: int) -> str:
        return f"{self.path}, token {self['token'][row]}"

    def resolve_references(self, other: _Table, field: str) -> IntArray:
        """Return the row of `other` that each record's `field` references."""
        rows = ids.find_string_rows(self[field], other["token"])
        if (row := find_first_true(rows < 0)) is not None:
            token = self[field][row].as_py()
            raise LAA3DError(
                f"{self.format_location(row)}: {field} is {token!r}, which is not in {other.path.name}. "
                "Add or correct it."
            )
        return rows


def _extract_poses(columns: _Columns, locate_row: RowLocator) -> Transform:
    return Transform(normalize_quaternions(columns["rotation"], locate_row, "rotation"), columns["translation"])


def _find_table_directory(source: Path) -> Path:
    return require_single_path(
        (item for item in (source, *list_subdirectories(source)) if find_child(item, "sample_data.json")),
        source,
        "nuScenes tables",
    )


def _read_annotations(directory: Path) -> tuple[_Table, dict[str, Arrow], list[str]]:
    """Return the annotation table, its category and track id columns, and all category names."""
    boxes, instances, categories = (_Table(directory, name) for name in ("sample_annotation", "instance", "category"))
    rows, names = boxes.resolve_references(instances, "instance_token"), categories["name"]
    category = take_rows(names, instances.resolve_references(categories, "category_token")[rows])
    return boxes, {"category": category, "track_id": take_rows(instances["track_id"], rows)}, names.to_pylist()


def _transform_to_cameras(
    boxes: _Columns, locate_row: RowLocator, samples: IntArray, frame_samples: IntArray, world_T_camera: Transform
) -> tuple[IntArray, IntArray, dict[str, FloatArray]]:
    """Pair each box with each frame of its sample. Return box rows, frame rows and the boxes in the camera frame."""
    order = np.argsort(frame_samples, kind="stable")
    starts, stops = (frame_samples[order].searchsorted(samples, side) for side in ("left", "right"))
    rows, frames = np.repeat(np.arange(len(samples)), stops - starts), order[concatenate_ranges(starts, stops)]
    pose, size = world_T_camera.inverse()[frames] @ _extract_poses(boxes, locate_row)[rows], boxes["size"]
    return rows, frames, {"center": pose.translation, "size": size[rows][:, [1, 0, 2]], "rotation": pose.rotation}


def read_labels(source: Path, image_size: ImageSize | None = None) -> Labels:
    """Read each camera as a sequence `<scene>/<channel>` with its key frames and visible boxes."""
    directory = _find_table_directory(source)
    data, calibrations, sensors, egos, samples, scenes = (
        _Table(directory, name)
        for name in ("sample_data", "calibrated_sensor", "sensor", "ego_pose", "sample", "scene")
    )
    calibration_rows, sensor = (
        data.resolve_references(calibrations, "calibrated_sensor_token"),
        calibrations.resolve_references(sensors, "sensor_token"),
    )
    is_camera = np.array([item == "camera" for item in sensors["modality"].to_pylist()], bool)
    keep_rows = np.flatnonzero(is_camera[sensor[calibration_rows]] & (data["is_key_frame"] > 0))
    if not len(keep_rows):
        raise LAA3DError(f"{data.path} has no key frame of a camera. Only cameras are imported.")
    data.select_rows(keep_rows)
    calibration_rows = calibration_rows[keep_rows]
    K = calibrations["camera_intrinsic"][calibration_rows]
    sample, scene = data.resolve_references(samples, "sample_token"), samples.resolve_references(scenes, "scene_token")
    if (row := find_first_true(np.isnan(K[:, 0, 0]))) is not None:
        raise LAA3DError(
            f"{calibrations.format_location(calibration_rows[row])}: camera_intrinsic must be a 3x3 matrix, "
            "as its sensor is a camera."
        )
    camera = make_intrinsic_columns(
        K, lambda row: calibrations.format_location(calibration_rows[row]), "camera_intrinsic"
    )
    world_T_ego = _extract_poses(egos.columns, egos.format_location)[data.resolve_references(egos, "ego_pose_token")]
    world_T_camera = world_T_ego @ _extract_poses(calibrations.columns, calibrations.format_location)[calibration_rows]
    by_time, number = np.lexsort((samples["timestamp"], scene)), np.empty(len(scene), np.int64)
    number[by_time] = np.arange(len(scene)) - scene[by_time].searchsorted(scene[by_time])
    scene_names = take_rows(scenes["name"], scene[sample])
    images = to_posix_paths(data["filename"])
    size = np.stack([data["width"], data["height"]], axis=1).astype(np.int64)
    size = fill_missing_sizes(np.where(size > 0, size, -1), directory.parent, images, calibration_rows, image_size)

    boxes, names, categories = _read_annotations(directory)
    names["track_id"] = clear_untracked_ids(names["track_id"])
    rows, frames, shapes = _transform_to_cameras(
        boxes.columns, boxes.format_location, boxes.resolve_references(samples, "sample_token"), sample, world_T_camera
    )
    export_sidecar, visible_rows = sidecar.read_sidecar(directory.parent), np.arange(len(rows))
    if export_sidecar is None:  # a devkit export has one camera, and keeps even the boxes outside its image
        if (row := find_first_true(size[:, 0] < 0)) is not None:
            raise LAA3DError(
                f"{data.format_location(row)}: width and height are missing. Give --image-size WxH (image_size=)."
            )
        visible_rows = np.flatnonzero(Boxes.unchecked(**shapes).size_px(make_camera_batch(K[frames], size[frames])) > 0)
    splits_path = find_child(directory, "splits.json")
    splits = {
        name: np.flatnonzero(ids.find_string_rows(scene_names, pa.array(members, pa.string())) >= 0)
        for name, members in (read_json(splits_path, dict[str, list[str]]) if splits_path else {}).items()
    }
    sequence_names = concat_strings(scene_names, "/", take_rows(sensors["channel"], sensor[calibration_rows]))
    first_rows = np.unique(ids.find_string_rows(sequence_names, sequence_names))
    labels = Labels(
        frame=make_table(
            sequence=sequence_names,
            number=number[sample],
            source_id=take_rows(samples["token"], sample),
            timestamp=data["timestamp"] / 1e6,
            image=images,
            **camera,
            **make_size_columns(size),
            world_T_camera=world_T_camera.vector,
            labelled=np.full(len(sample), len(boxes["token"]) > 0),  # as in nuScenes' test set
        ),
        annotation=make_table(
            frame=frames[visible_rows],
            **{name: take_rows(column, rows[visible_rows]) for name, column in names.items()},
            **{name: values[visible_rows] for name, values in shapes.items()},
        ),
        # The cameras of one scene record the same objects, so they must stay in one split.
        sequence=make_table(
            name=take_rows(sequence_names, first_rows), source_video=take_rows(scene_names, first_rows)
        ),
        categories=categories,
        splits={name: members for name, members in splits.items() if len(members)},
        image_root=directory.parent,
        locate_row=lambda table, row: (
            data.format_location(row) if table == "frame" else boxes.format_location(rows[visible_rows[row]])
        ),
    )
    return (
        labels
        if export_sidecar is None
        else export_sidecar.restore_labels(labels, ids.parse_ids(labels.frame["source_id"]))
    )


def read_results(source: Path, selection: Selection) -> Results:
    """Read a detection or tracking submission, or the annotations of a table directory as results."""
    if source.is_dir():
        table, fields, _ = _read_annotations(_find_table_directory(source))
        boxes, tokens, path = table.columns, table["sample_token"], table.path
    else:
        by_sample, path = read_json(source, _Results).results, source
        records = [item for sample_results in by_sample.values() for item in sample_results]
        tokens = pa.array([token for token, sample_results in by_sample.items() for _ in sample_results], pa.string())
        task = "tracking" if any(item.tracking_name for item in records) else "detection"
        fields = {
            "category": extract_strings(records, f"{task}_name"),
            "track_id": extract_strings(records, "tracking_id"),
        }
        fields["score"] = pa.array(extract_numbers(records, f"{task}_score"))
        boxes = _extract_columns(records, _BOX_SHAPES)
        del by_sample, records

    def locate_box(row: int) -> str:
        return f"box {row} (counting from 0), of the sample {tokens[row]}"

    def locate_row(row: int) -> str:
        return f"{path}, {locate_box(row)}"

    store, distinct = selection.store, tokens.unique()
    exported = ids.find_rows(ids.get_frame_ids(store), ids.parse_ids(distinct))
    frame_samples = np.where(
        exported >= 0, exported, ids.find_string_rows(store.get_arrow_column("frame", "source_id"), distinct)
    )
    samples, used = ids.find_string_rows(tokens, distinct), np.flatnonzero(frame_samples >= 0)
    require_frames(np.where(np.isin(samples, frame_samples), 0, -1), locate_row, lambda row: f"sample {tokens[row]}")
    rows, frames, shapes = _transform_to_cameras(
        boxes, locate_row, samples, frame_samples[used], get_camera_poses(store, used)
    )
    frames, is_visible = used[frames], np.ones(len(rows), bool)
    if len(shared := np.flatnonzero(exported[frames] < 0)):  # a sample of the source has several cameras
        cameras = store.get_cameras(frames[shared], "Placing results in a sample's images")
        is_visible[shared] = Boxes.unchecked(**shapes)[shared].size_px(cameras) > 0
    rows = rows[is_visible]
    return make_results(
        selection,
        path,
        lambda row: locate_box(rows[row]),
        frames[is_visible],
        notes=(),
        **{
            name: take_rows(column, rows)
            for name, column in fields.items()
            if name != "track_id" or get_valid_mask(column).any()
        },
        **{name: values[is_visible] for name, values in shapes.items()},
    )
