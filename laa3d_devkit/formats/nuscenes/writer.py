"""Write the thirteen nuScenes tables, with one single-camera scene per sequence."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import pyarrow.compute as pc

from laa3d_devkit.formats.export import sidecar
from laa3d_devkit.formats.export.annotation_ids import get_annotation_ids
from laa3d_devkit.formats.export.context import ExportContext, make_image_paths
from laa3d_devkit.formats.export.serialization import (
    METER_PRECISION,
    ROTATION_PRECISION,
    Fragment,
    encode_json,
    format_json_arrays,
    format_json_objects,
    format_json_strings,
    format_zero_padded,
    select_fragments,
    write_json_list_file,
)
from laa3d_devkit.geometry import LEVEL, Transform
from laa3d_devkit.tables.arrow import remap_codes
from laa3d_devkit.tables.storage.export_ids import get_export_ids
from laa3d_devkit.tables.storage.store import Store
from laa3d_devkit.utils.arrays import mark_run_starts
from laa3d_devkit.utils.typing import BoolArray, FloatArray, IntArray

VERSION, CHANNEL = "v1.0-laa3d", "CAM_FRONT"

_EGO_T_CAMERA = Transform(LEVEL).inverse()
_ID_LIMIT = 10**9  # above every export id; its square is above every annotation id
_ASSUMED_RATE_HZ = 10.0
_VISIBILITY_LEVELS = ("v0-40", "v40-60", "v60-80", "v80-100")


def get_camera_poses(store: Store, frames: IntArray) -> Transform:
    """Return `world_T_camera` of the rows `frames`. An unknown pose is level, facing the world's x axis."""
    pose = store.get_column("frame", "world_T_camera")[frames]
    return Transform.from_vector(np.where(np.isnan(pose[:, :1]), _EGO_T_CAMERA.vector, pose))


def _format_tokens(table_prefix: str, numbers: IntArray) -> Fragment:
    """Format 32-digit hexadecimal tokens: `table_prefix`, then the zero-padded `numbers`."""
    return [f'"{table_prefix}', format_zero_padded(numbers, 31), '"']


def _format_token(table_prefix: str, number: int = 0) -> str:
    return f"{table_prefix}{number:031d}"


def _make_link_formatter(
    table_prefix: str, numbers: IntArray, order: IntArray, starts: BoolArray
) -> Callable[[IntArray], dict[str, Fragment]]:
    """Return a formatter of `prev` and `next`. `order` concatenates the linked lists and `starts` marks their heads."""
    links = np.full((2, len(numbers)), -1)
    links[0, order] = np.where(starts, -1, np.roll(numbers[order], 1))
    links[1, order] = np.where(np.roll(starts, -1), -1, np.roll(numbers[order], -1))
    return lambda rows: {
        name: select_fragments(link < 0, '""', _format_tokens(table_prefix, link))
        for name, link in zip(("prev", "next"), links[:, rows], strict=True)
    }


def write_export(export: ExportContext) -> None:
    """Write `v1.0-laa3d/` and `samples/`."""
    store, sequences = export.store, export.get_frame_column("sequence")
    names, sample_ids = store.get_column("sequence", "name"), get_export_ids(store, "frame")[export.frames]
    scene_ids = get_export_ids(store, "sequence")
    parts = export.split_by_sequence(np.arange(len(sequences)))
    scenes = [
        {
            "token": _format_token("5", scene_ids[sequences[frames[0]]]),
            "name": names[sequences[frames[0]]],
            "description": "",
            "log_token": _format_token("6"),
            "nbr_samples": len(frames),
            "first_sample_token": _format_token("0", sample_ids[frames[0]]),
            "last_sample_token": _format_token("0", sample_ids[frames[-1]]),
        }
        for frames in parts
    ]
    complete_scenes = {
        split: np.setdiff1d(sequences[split_frames], np.delete(sequences, split_frames))
        for split, split_frames in export.splits.items()
    }
    small_tables = {
        "category": [
            {"token": _format_token("c", i), "name": n, "description": ""} for i, n in enumerate(store.categories)
        ],
        "attribute": [],
        "visibility": [
            {"token": str(i), "level": level, "description": ""} for i, level in enumerate(_VISIBILITY_LEVELS, 1)
        ],
        "sensor": [{"token": _format_token("7"), "channel": CHANNEL, "modality": "camera"}],
        "log": [
            {"token": _format_token("6"), **dict.fromkeys(("logfile", "vehicle", "date_captured", "location"), "")}
        ],
        "map": [
            {
                "token": _format_token("8"),
                "log_tokens": [_format_token("6")],
                "category": "semantic_prior",
                "filename": "",
            }
        ],
        "scene": scenes,
        "splits": {split: names[rows].tolist() for split, rows in complete_scenes.items()},
    }
    export.write_files(VERSION, [f"{name}.json" for name in small_tables], map(encode_json, small_tables.values()))
    world_T_camera = get_camera_poses(store, export.frames)
    _write_frames(export, sample_ids, world_T_camera)
    _write_boxes(export, sample_ids, world_T_camera)

    mixed_count = len(parts) - len(np.unique(np.concatenate(list(complete_scenes.values()))))
    export.warn_count(mixed_count, "splits.json lists entire scenes, so it leaves out {} that span splits.", "sequence")
    missing_pose_count = np.isnan(export.get_frame_column("world_T_camera")[:, 0]).sum()
    export.warn_count(
        missing_pose_count, "The camera's pose is unknown in {}. It is written as level, at the origin.", "frame"
    )
    export.report_unknown_rotations()
    export.report_distortion()
    sidecar.write_sidecar(export, sample_ids, numbered="frame")


def _fill_timestamps_s(export: ExportContext) -> FloatArray:
    """Return each frame's time. Unknown ones are interpolated in their sequence, or else follow the frame rate."""
    times_s, sequences = export.get_frame_column("timestamp"), export.get_frame_column("sequence")
    rate_hz = np.nan_to_num(export.store.get_column("sequence", "frame_rate_hz")[sequences], nan=_ASSUMED_RATE_HZ)
    is_unknown = np.isnan(times_s)
    export.warn_count(
        is_unknown.sum(),
        "The time of {} is unknown: it is interpolated, or made from the frame rate or 10 Hz.",
        "frame",
    )
    elapsed_s = get_export_ids(export.store, "frame_slot")[export.frames] / rate_hz
    times_s = np.where(is_unknown, elapsed_s, times_s)
    for sequence in np.intersect1d(sequences[is_unknown], sequences[~is_unknown]):
        rows = np.arange(*sequences.searchsorted([sequence, sequence + 1]))
        timed_rows, untimed_rows = rows[~is_unknown[rows]], rows[is_unknown[rows]]
        offsets_s = times_s[timed_rows] - elapsed_s[timed_rows]
        times_s[untimed_rows] += np.interp(elapsed_s[untimed_rows], elapsed_s[timed_rows], offsets_s)
    return times_s


def _write_frames(export: ExportContext, sample_ids: IntArray, world_T_camera: Transform) -> None:
    count, cameras, sequences = len(sample_ids), export.cameras, export.get_frame_column("sequence")
    microseconds = np.rint(_fill_timestamps_s(export) * 1e6).astype(np.int64)
    world_T_ego = world_T_camera @ _EGO_T_CAMERA.inverse()
    K, paths = cameras.K, make_image_paths(export, f"samples/{CHANNEL}")
    _, first_rows, calibration_rows = np.unique(K.reshape(count, 9), axis=0, return_index=True, return_inverse=True)
    sample_chain, data_chain = (
        _make_link_formatter(table_prefix, sample_ids, np.arange(count), mark_run_starts(sequences))
        for table_prefix in "0d"
    )

    def format_calibrations(rows: IntArray) -> Fragment:
        return format_json_objects(
            token=_format_tokens("9", sample_ids[first_rows[rows]]),
            sensor_token=f'"{_format_token("7")}"',
            translation="[0.0,0.0,0.0]",
            rotation=str(_EGO_T_CAMERA.rotation.tolist()),
            camera_intrinsic=format_json_arrays(K[first_rows[rows]], METER_PRECISION),
        )

    def format_poses(rows: IntArray) -> Fragment:
        pose = {
            "translation": format_json_arrays(world_T_ego.translation[rows], METER_PRECISION),
            "rotation": format_json_arrays(world_T_ego.rotation[rows], ROTATION_PRECISION),
        }
        return format_json_objects(token=_format_tokens("e", sample_ids[rows]), timestamp=microseconds[rows], **pose)

    def format_samples(rows: IntArray) -> Fragment:
        scene = _format_tokens("5", get_export_ids(export.store, "sequence")[sequences[rows]])
        return format_json_objects(
            token=_format_tokens("0", sample_ids[rows]),
            timestamp=microseconds[rows],
            scene_token=scene,
            **sample_chain(rows),
        )

    def format_images(rows: IntArray) -> Fragment:
        return format_json_objects(
            token=_format_tokens("d", sample_ids[rows]),
            sample_token=_format_tokens("0", sample_ids[rows]),
            ego_pose_token=_format_tokens("e", sample_ids[rows]),
            calibrated_sensor_token=_format_tokens("9", sample_ids[first_rows[calibration_rows.ravel()[rows]]]),
            filename=format_json_strings(paths.take(rows)),
            fileformat=format_json_strings(pc.utf8_slice_codeunits(export.image_suffixes.take(rows), 1)),
            width=cameras.width[rows],
            height=cameras.height[rows],
            timestamp=microseconds[rows],
            is_key_frame="true",
            **data_chain(rows),
        )

    write_json_list_file(export.directory / VERSION / "calibrated_sensor.json", len(first_rows), format_calibrations)
    for name, records in (("ego_pose", format_poses), ("sample", format_samples), ("sample_data", format_images)):
        write_json_list_file(export.directory / VERSION / f"{name}.json", count, records)
    export.export_images(paths)


def _get_instance_ids(export: ExportContext, annotation_ids: IntArray) -> IntArray:
    """Return the instance id of each box. The format requires one, so an untracked box uses its annotation id."""
    store, instances = export.store, export.get_box_column("instance")
    sequence_ids = get_export_ids(store, "sequence")[store.get_column("instance", "sequence")].astype(np.int64)
    track_ids = (sequence_ids + _ID_LIMIT) * _ID_LIMIT + get_export_ids(store, "instance")
    return np.where(instances < 0, annotation_ids, remap_codes(instances, track_ids))


def _write_boxes(export: ExportContext, sample_ids: IntArray, world_T_camera: Transform) -> None:
    annotation_ids = get_annotation_ids(export.store, export.boxes)
    instance = _get_instance_ids(export, annotation_ids)
    order = np.argsort(instance, kind="stable")
    starts = mark_run_starts(instance[order])
    edges = np.append(np.flatnonzero(starts), len(order))
    chain = _make_link_formatter("a", annotation_ids, order, starts)

    def format_instances(rows: IntArray) -> Fragment:
        first, last = order[edges[rows]], order[edges[rows + 1] - 1]
        return format_json_objects(
            token=_format_tokens("1", instance[first]),
            category_token=_format_tokens("c", export.get_box_column("category", first)),
            nbr_annotations=edges[rows + 1] - edges[rows],
            first_annotation_token=_format_tokens("a", annotation_ids[first]),
            last_annotation_token=_format_tokens("a", annotation_ids[last]),
            track_id=format_json_strings(export.get_names("instance", first)),
        )

    def format_annotations(rows: IntArray) -> Fragment:
        boxes, visibility = export.get_boxes(rows), export.get_box_column("visibility", rows)
        world_T_body = world_T_camera[export.box_frame_indices[rows]] @ boxes.pose
        return format_json_objects(
            token=_format_tokens("a", annotation_ids[rows]),
            sample_token=_format_tokens("0", sample_ids[export.box_frame_indices[rows]]),
            instance_token=_format_tokens("1", instance[rows]),
            attribute_tokens="[]",
            visibility_token=select_fragments(
                np.isnan(visibility), '""', ['"', np.digitize(visibility, [0.4, 0.6, 0.8]) + 1, '"']
            ),
            translation=format_json_arrays(world_T_body.translation, METER_PRECISION),
            size=format_json_arrays(boxes.size[:, [1, 0, 2]], METER_PRECISION),
            rotation=format_json_arrays(world_T_body.rotation, ROTATION_PRECISION),
            num_lidar_pts="-1",  # a sum of 0 would have the box dropped
            num_radar_pts="0",
            **chain(rows),
        )

    write_json_list_file(export.directory / VERSION / "instance.json", len(edges) - 1, format_instances)
    write_json_list_file(export.directory / VERSION / "sample_annotation.json", len(order), format_annotations)
