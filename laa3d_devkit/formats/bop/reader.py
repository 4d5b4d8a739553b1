"""Read BOP scenes: cameras, object poses and visibility."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from laa3d_devkit.errors import LAA3DError
from laa3d_devkit.formats.bop.models import MM_PER_M, ObjectModels, format_type_name, read_models
from laa3d_devkit.formats.common import ids
from laa3d_devkit.formats.common.box_columns import matrices_to_quaternions, xywh_to_box2d
from laa3d_devkit.formats.common.camera_columns import (
    RowLocator,
    make_intrinsic_columns,
    make_size_columns,
    read_image_sizes,
)
from laa3d_devkit.formats.common.directories import (
    find_child,
    list_files_by_stem,
    list_subdirectories,
    make_missing_input_error,
    require_single_path,
)
from laa3d_devkit.formats.common.image_size import ImageSize
from laa3d_devkit.formats.common.json_reader import Count, JsonRecord, Vector3, Vector4, extract_numbers, read_json
from laa3d_devkit.formats.export import sidecar
from laa3d_devkit.geometry import Transform, rotations
from laa3d_devkit.media.images import IMAGE_SUFFIXES
from laa3d_devkit.tables.arrow import make_dictionary_array, make_table, remap_codes
from laa3d_devkit.tables.parsing.frame_numbers import parse_integer
from laa3d_devkit.tables.storage.label_tables import Labels, concatenate_labels
from laa3d_devkit.utils.arrays import find_first_true
from laa3d_devkit.utils.parallel import BLOCK_ROWS
from laa3d_devkit.utils.text import format_list, show_progress
from laa3d_devkit.utils.typing import FloatArray, IntArray

_FlatMatrix3 = tuple[float, float, float, float, float, float, float, float, float]


class _Camera(JsonRecord):
    cam_K: _FlatMatrix3
    cam_R_w2c: _FlatMatrix3 | None = None
    cam_t_w2c: Vector3 | None = None


class _Pose(JsonRecord):
    obj_id: Count
    cam_R_m2c: _FlatMatrix3
    cam_t_m2c: Vector3


class _GroundTruthInfo(JsonRecord):
    bbox_obj: Vector4 | None = None
    visib_fract: float | None = None


class _ImageSize(JsonRecord):
    width: int = -1
    height: int = -1


class _Scene(NamedTuple):
    directory: Path
    name: str
    camera_file: Path
    labelled: bool
    sample_image: str | None
    """The image whose size applies to all frames."""
    cameras: dict[int, _Camera]
    images: list[str]
    poses: list[_Pose]
    seen: list[_GroundTruthInfo]
    frames: list[int]
    """Index into `cameras` of each pose."""
    locate_pose: RowLocator


def find_scenes(source: Path) -> list[Path]:
    """Return the scene directories under `source`, which is a dataset, split or scene directory."""
    candidates = [source]
    for _ in range(3):
        if scenes := [directory for directory in candidates if find_child(directory, "scene_camera.json")]:
            return scenes
        candidates = [subdirectory for directory in candidates for subdirectory in list_subdirectories(directory)]
    raise make_missing_input_error(source, "<split>/<scene>/scene_camera.json")


def read_ground_truth(scene: Path) -> tuple[list[_Pose], IntArray, RowLocator]:
    """Return the poses of `scene`, the image id of each, and their row locator."""
    path = find_child(scene, "scene_gt.json")
    by_image = read_json(path, dict[Count, list[_Pose]]) if path else {}
    images = np.repeat(np.array(list(by_image), np.int64), [len(poses) for poses in by_image.values()])
    return [pose for poses in by_image.values() for pose in poses], images, lambda row: f"{path}, image {images[row]}"


def make_box_columns(
    models: ObjectModels, obj_ids: IntArray, R: FloatArray, t_mm: FloatArray, locate_row: RowLocator
) -> dict[str, Any]:
    """Return category, center, size and rotation of the objects `obj_ids` in the poses `R` and `t_mm`."""
    rows = ids.find_rows(obj_ids, models.ids)
    if (row := find_first_true(rows < 0)) is not None:
        raise LAA3DError(
            f"{locate_row(row)}: obj_id is {obj_ids[row]}, but the objects are {format_list(models.ids)}. Correct it."
        )
    rotation = matrices_to_quaternions(R.reshape(-1, 3, 3), locate_row, "the matrix R")
    center = t_mm / MM_PER_M - rotations.rotate(rotation, models.origin_m[rows])
    distinct, codes = np.unique(rows, return_inverse=True)
    category = make_dictionary_array(codes, [models.category[row] for row in distinct])
    return {"category": category, "center": center, "size": models.size_m[rows], "rotation": rotation}


def extract_pose_columns(poses: list[_Pose]) -> tuple[IntArray, FloatArray, FloatArray]:
    """Return obj_ids (N,), rotation matrices (N, 9) and translations (N, 3) in millimeters."""
    return (
        extract_numbers(poses, "obj_id").astype(np.int64),
        extract_numbers(poses, "cam_R_m2c", 9),
        extract_numbers(poses, "cam_t_m2c", 3),
    )


def read_labels(source: Path, image_size: ImageSize | None = None) -> Labels:
    """Read each scene as a sequence, each split directory as a split, and each object as a class and aircraft type."""
    scenes = find_scenes(source)
    root = scenes[0].parent.parent
    info_paths = [
        find_child(find_child(root, name), "models_info.json") for name in ("models", "models_eval", "models_cad")
    ]
    models = read_models(
        require_single_path([path for path in info_paths if path][:1], root, "models/models_info.json")
    )
    camera_size = read_json(path, _ImageSize) if (path := find_child(root, "camera.json")) else _ImageSize()
    size = (camera_size.width, camera_size.height) if camera_size.width > 0 else image_size
    export_sidecar = sidecar.read_sidecar(root)
    has_duplicate_names = len({scene.name for scene in scenes}) < len(scenes)
    seen_keys: set[int] | None = None if export_sidecar is None else set()  # only exports repeat a frame across splits
    bar = show_progress(scenes, "Scenes", unit="scene")
    parsed_scenes = (
        _read_scene(directory, f"{directory.parent.name}/{directory.name}" if has_duplicate_names else directory.name)
        for directory in bar
    )
    parts = [_scenes_to_labels(batch, models, size, seen_keys) for batch in _iter_batches(parsed_scenes)]
    labels = replace(
        concatenate_labels([part for part, _ in parts], root), aircraft_type=models.to_aircraft_type_table()
    )
    if export_sidecar is None:
        return labels
    return export_sidecar.restore_labels(labels, np.concatenate([keys for _, keys in parts]))


def _read_scene(directory: Path, name: str) -> _Scene:
    camera_file = find_child(directory, "scene_camera.json") or directory
    cameras, (poses, images, locate_row) = read_json(camera_file, dict[Count, _Camera]), read_ground_truth(directory)
    row_by_image_id = {number: row for row, number in enumerate(cameras)}
    frames = [row_by_image_id.get(number, -1) for number in images.tolist()]
    if -1 in frames:
        raise LAA3DError(
            f"{locate_row(frames.index(-1))}: {camera_file.name} has no entry for this image. Add its cam_K."
        )
    image_directory = find_child(directory, "rgb", "gray") or directory / "rgb"
    files = list_files_by_stem(image_directory, *IMAGE_SUFFIXES)
    first, prefix = next(iter(files.values()), None), f"{directory.parent.name}/{directory.name}/{image_directory.name}"
    suffix = f".{(first or 'png').rpartition('.')[2]}"
    paths = [f"{prefix}/{files.get(f'{number:06d}', f'{number:06d}{suffix}')}" for number in cameras]
    is_labeled, gt_infos = find_child(directory, "scene_gt.json") is not None, _read_gt_infos(directory, images)
    sample_image = first and str(image_directory.absolute() / first)
    return _Scene(
        directory, name, camera_file, is_labeled, sample_image, cameras, paths, poses, gt_infos, frames, locate_row
    )


def _iter_batches(scenes: Iterable[_Scene]) -> Iterator[list[_Scene]]:
    """Group `scenes` into batches of about `BLOCK_ROWS` records, to bound memory."""
    batch, record_count = [], 0
    for scene in scenes:
        batch.append(scene)
        if (record_count := record_count + len(scene.cameras) + len(scene.poses)) >= BLOCK_ROWS:
            yield batch
            batch, record_count = [], 0
    if batch:
        yield batch


def _scenes_to_labels(
    scenes: list[_Scene], models: ObjectModels, size: ImageSize | None, seen_keys: set[int] | None
) -> tuple[Labels, IntArray]:
    """Convert `scenes`, skipping frames in `seen_keys`. Return the labels and their frame keys."""

    def concat_field(field: str) -> list[Any]:
        return [item for scene in scenes for item in getattr(scene, field)]

    frame_scenes, pose_scenes = (
        np.repeat(np.arange(len(scenes)), [len(getattr(scene, field)) for scene in scenes])
        for field in ("cameras", "poses")
    )
    number = np.array(concat_field("cameras"), np.int64)
    keys = ids.pack_keys(remap_codes(frame_scenes, [parse_integer(scene.directory.name) for scene in scenes]), number)
    keep_rows = np.arange(len(keys)) if seen_keys is None else _select_unseen_rows(keys, seen_keys)
    frames = ids.find_rows(
        frame_scenes.searchsorted(pose_scenes) + np.array(concat_field("frames"), np.int64), keep_rows
    )
    all_cameras = [camera for scene in scenes for camera in scene.cameras.values()]
    cameras = [all_cameras[row] for row in keep_rows.tolist()]
    frame_scenes = frame_scenes[keep_rows]
    number = number[keep_rows]

    # The labels keep the two closures below, which therefore must not reference the scenes' records.
    camera_files, locators = [scene.camera_file for scene in scenes], [scene.locate_pose for scene in scenes]

    def locate_image(row: int) -> str:
        return f"{camera_files[frame_scenes[row]]}, image {number[row]}"

    def locate_pose(row: int) -> str:
        return locators[pose_scenes[row]](row - int(pose_scenes.searchsorted(pose_scenes[row])))

    camera_R_world = matrices_to_quaternions(
        extract_numbers(cameras, "cam_R_w2c", 9).reshape(-1, 3, 3), locate_image, "cam_R_w2c"
    )
    world_T_camera = Transform(camera_R_world, extract_numbers(cameras, "cam_t_w2c", 3) / MM_PER_M).inverse().vector
    gt_infos, columns, rows = (
        concat_field("seen"),
        extract_pose_columns(concat_field("poses")),
        np.flatnonzero(frames >= 0),
    )
    obj_ids, object_indices = np.unique(columns[0], return_inverse=True)
    annotation = make_table(
        frame=frames,
        **make_box_columns(models, *columns, locate_pose),
        aircraft_type=pa.array(map(format_type_name, obj_ids.tolist()), pa.string()).take(object_indices),
        source_object_id=columns[0],
        box2d=xywh_to_box2d(extract_numbers(gt_infos, "bbox_obj", 4)),
        visibility=np.clip(extract_numbers(gt_infos, "visib_fract"), 0, 1),
    )
    splits, names = np.array([scene.directory.parent.name for scene in scenes]), [scene.name for scene in scenes]
    return Labels(
        frame=make_table(
            sequence=make_dictionary_array(frame_scenes, names),
            number=number,
            image=pa.array(concat_field("images"), pa.string()).take(keep_rows),
            labelled=np.array([scene.labelled for scene in scenes])[frame_scenes],
            **make_intrinsic_columns(extract_numbers(cameras, "cam_K", 9).reshape(-1, 3, 3), locate_image, "cam_K"),
            **make_size_columns(read_image_sizes(Path(), [scene.sample_image for scene in scenes], size)[frame_scenes]),
            world_T_camera=np.where(np.isnan(world_T_camera).any(axis=1, keepdims=True), np.nan, world_T_camera),
        ),
        annotation=annotation.take(rows),
        sequence=make_table(name=names, source_id=[scene.directory.name for scene in scenes]),
        splits={split: np.flatnonzero((splits == split)[frame_scenes]) for split in dict.fromkeys(splits.tolist())},
        locate_row=lambda table, row: locate_image(row) if table == "frame" else locate_pose(rows[row]),
    ), keys[keep_rows]


def _select_unseen_rows(keys: IntArray, seen_keys: set[int]) -> IntArray:
    """Return the rows of `keys` that are not in `seen_keys`, and add them to it. Negative keys are always selected."""
    rows = []
    for row, key in enumerate(keys.tolist()):
        if key < 0 or key not in seen_keys:
            rows.append(row)
            seen_keys.add(key)
    return np.array(rows, np.int64)


def _read_gt_infos(scene: Path, images: IntArray) -> list[_GroundTruthInfo]:
    if (path := find_child(scene, "scene_gt_info.json")) is None:
        return [_GroundTruthInfo()] * len(images)
    by_image, gt_infos = read_json(path, dict[Count, list[_GroundTruthInfo]]), []
    for image, count in Counter(images.tolist()).items():
        if len(image_infos := by_image.get(image, [])) != count:
            raise LAA3DError(
                f"{path}, image {image}: it has {len(image_infos)} objects, but scene_gt.json has {count}. "
                "Give it one for each, or delete the file."
            )
        gt_infos += image_infos
    return gt_infos
