"""The original LAA3D layout: one pickled list of frames per split, and `result.pkl`."""

from __future__ import annotations

import contextlib
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from laa3d_devkit.errors import LAA3DError
from laa3d_devkit.formats.common import ids
from laa3d_devkit.formats.common.directories import find_child, require_single_path
from laa3d_devkit.formats.common.image_size import ImageSize
from laa3d_devkit.formats.common.result_builder import make_results, require_frames
from laa3d_devkit.formats.common.sequence_tags import get_tag_values
from laa3d_devkit.formats.export import sidecar
from laa3d_devkit.formats.export.context import ExportContext, get_image_suffixes, make_safe_file_names
from laa3d_devkit.formats.export.result_context import ResultExport
from laa3d_devkit.formats.export.serialization import concat_strings, format_zero_padded, select_fragments
from laa3d_devkit.formats.laa3d import safe_pickle
from laa3d_devkit.formats.laa3d.discovery import INFO_SUFFIX, find_info_files
from laa3d_devkit.formats.laa3d.nose_axis import AXIS_TAG, from_source_axes, get_frame_quarter_turns, to_source_axes
from laa3d_devkit.formats.laa3d.reader import read_layout
from laa3d_devkit.formats.laa3d.split_file import (
    PATH_ESCAPE_PATTERN,
    make_sequence_names,
    read_box_column,
    read_frame_column,
)
from laa3d_devkit.geometry import Transform, rotations
from laa3d_devkit.tables.arrow import (
    Arrow,
    dictionary_encode,
    get_valid_mask,
    remap_codes,
    take_rows,
    to_arrow,
    to_numpy,
)
from laa3d_devkit.tables.query.selection import Selection
from laa3d_devkit.tables.results import Results
from laa3d_devkit.tables.storage.label_tables import Labels
from laa3d_devkit.tables.storage.store import Store
from laa3d_devkit.utils.arrays import find_first_true, mark_run_starts
from laa3d_devkit.utils.parallel import disable_gc
from laa3d_devkit.utils.text import format_list, show_progress
from laa3d_devkit.utils.typing import AnyArray, BoolArray, IntArray

_LOADER_CATEGORIES = {"MAV", "EVTOL", "Helicopter"}
_DEFAULT_BRIGHTNESS = 125  # the midpoint of the authors' default BrightnessMask, which drops frames outside it
_REAL_LOADER_DOWNSCALE = 1.5
_PADDING_HINT = "Keep one record for each frame: DistributedSampler repeats frames to pad its shards"


def read_labels(source: Path, image_size: ImageSize | None = None, nose_axis: str | None = None) -> Labels:
    """Read all splits in the directory `source`."""
    return read_layout(source, image_size, nose_axis)[0]


def _is_native_sequence(store: Store) -> BoolArray:
    """Return for each sequence whether it was imported from this layout."""
    return np.array([axis is not None for axis in get_tag_values(store, AXIS_TAG)], bool)


def _get_frame_names(store: Store, renamed: BoolArray | bool = False) -> dict[str, Arrow]:
    """Return each frame's setting_id, seq_id and frame_id: the source's, or else derived from the dataset's names.

    Sequences in the mask `renamed` always use their dataset name as seq_id.
    """
    sequences, native = store.get_column("frame", "sequence"), _is_native_sequence(store)
    source_ids = store.get_column("sequence", "source_id")[:-1]
    safe_names = make_safe_file_names(store.get_column("sequence", "name")[:-1].tolist())
    seq_id = [
        source_id or name
        for source_id, name in zip(np.where(native & ~np.array(renamed), source_ids, ""), safe_names, strict=True)
    ]
    numbered_names = concat_strings(
        format_zero_padded(store.get_column("frame", "number"), 6), get_image_suffixes(store, np.arange(len(sequences)))
    )
    frame_id = store.get_arrow_column("frame", "source_id")
    return {
        "setting_id": take_rows(pa.array(get_tag_values(store, "setting_id"), pa.string()), sequences),
        "seq_id": take_rows(pa.array(seq_id, pa.string()), sequences),
        "frame_id": select_fragments(native[sequences] & get_valid_mask(frame_id), frame_id, numbered_names),
    }


def _make_frame_keys(names: dict[str, Arrow]) -> Arrow:
    return concat_strings(make_sequence_names(names["setting_id"], names["seq_id"]), "/", names["frame_id"])


def _find_id_conflicts(export: ExportContext, names: dict[str, Arrow]) -> BoolArray:
    """Return a mask of the sequences whose ids collide within a split, such as `train/a` and `val/a` in one split."""
    has_conflict, sequences = np.zeros(export.store.row_counts["sequence"], bool), export.get_frame_column("sequence")
    for rows in export.splits.values():
        first_frames = rows[mark_run_starts(sequences[rows])]
        codes = dictionary_encode(
            make_sequence_names(
                *(take_rows(names[key], export.frames[first_frames]) for key in ("setting_id", "seq_id"))
            )
        )[0]
        has_conflict[sequences[first_frames]] |= np.bincount(codes)[codes] > 1
    return has_conflict


def _get_camera_T_world(store: Store, frames: IntArray) -> Transform | None:
    """Return the transform from the source's box coordinates to the camera frame; None if it is the identity."""
    pose = store.get_column("frame", "world_T_camera")[frames]
    has_pose = _is_native_sequence(store)[store.get_column("frame", "sequence")[frames]] & ~np.isnan(pose[:, 0])
    return (
        Transform.from_vector(np.where(has_pose[:, None], pose, Transform().vector)).inverse()
        if has_pose.any()
        else None
    )


def read_results(source: Path, selection: Selection) -> Results:
    """Read a `result.pkl`, or the ground truth of one split's pickle as results."""
    if source.is_dir():
        result_path = find_child(source, "result.pkl")
        source = require_single_path(
            [result_path] if result_path else find_info_files(source).values(), source, "result.pkl or a split's pickle"
        )
    with disable_gc():
        records = safe_pickle.PickleRecords(source)
        names = {
            key: read_frame_column(records, key, required=key != "setting_id")
            for key in ("setting_id", "seq_id", "frame_id")
        }
        is_ground_truth = records.has_key("annos.box") and not records.has_key("pred_box9d")
        box, counts = (
            records.read_numbers("annos.box", 9)
            if is_ground_truth
            else records.read_numbers("pred_box9d", 10, required=True)
        )
        category = read_box_column(
            records, "annos.coarse_class" if is_ground_truth else "pred_name", counts, required=True
        )
        score = None if is_ground_truth else read_box_column(records, "confidence", counts, 1, required=True)[:, 0]
        track_id = read_box_column(records, "annos.ob_id" if is_ground_truth else "ob_id", counts)
        frames = np.repeat(_find_frames(records, names, selection), counts)
        del records
    record_indices, store = np.repeat(np.arange(len(counts)), counts), selection.store
    center, rotation = box[:, :3], rotations.xyz_rad_to_quaternion(box[:, 6:9])
    if (camera_T_world := _get_camera_T_world(store, frames)) is not None:
        center, rotation = camera_T_world.apply(center), rotations.multiply(camera_T_world.rotation, rotation)
    size, rotation = from_source_axes(box[:, 3:6], rotation, get_frame_quarter_turns(store, frames))
    return make_results(
        selection,
        source,
        lambda row: f"record {record_indices[row]}, box {row - record_indices.searchsorted(record_indices[row])}",
        frames,
        category=category,
        center=center,
        size=size,
        rotation=rotation,
        score=score,
        track_id=track_id if get_valid_mask(track_id).any() else None,
    )


def _find_frames(records: safe_pickle.PickleRecords, names: dict[str, Arrow], selection: Selection) -> IntArray:
    """Return each record's frame row. Ids may repeat across splits, so selected frames take precedence."""
    store = selection.store
    unset = (
        {}
        if get_valid_mask(names["setting_id"]).any()
        else {"setting_id": pa.nulls(store.row_counts["frame"], pa.string())}
    )
    queries, keys = _make_frame_keys(names), _make_frame_keys(_get_frame_names(store) | unset)
    first, last = ids.find_first_and_last_rows(queries, keys, selection.get_row_indices("frame"))
    if (row := find_first_true(first != last)) is not None:
        tokens = " and ".join(store.get_frame_tokens(np.array([first[row], last[row]])))
        records.raise_record_error(
            row, f"its ids fit both {tokens}. Score one split, and give setting_id if the frames have one"
        )
    frames = np.where(first >= 0, first, ids.find_string_rows(queries, keys))
    if (frames < 0).any():
        frames = np.where(
            frames >= 0, frames, ids.find_string_rows(queries, _make_frame_keys(_get_frame_names(store, True) | unset))
        )
    require_frames(frames, lambda row: f"{records.path}, record {row}", lambda row: f"frame {queries[row]}")
    first_records = ids.find_rows(frames, frames)
    if (row := find_first_true(first_records != np.arange(len(frames)))) is not None:
        records.raise_record_error(
            row, f"record {first_records[row]} is for the frame {queries[row]} too. {_PADDING_HINT}"
        )
    return frames


def write_results(export: ResultExport, path: Path) -> None:
    """Write a `result.pkl` to `path`, with one record per selected frame, in the source's coordinates and body axes."""
    results, store = export.results, export.results.store
    codes = dictionary_encode(take_rows(_make_frame_keys(_get_frame_names(store)), export.frames))[0]
    renamed = np.zeros(store.row_counts["sequence"], bool)
    renamed[store.get_column("frame", "sequence")[export.frames[np.bincount(codes)[codes] > 1]]] = True
    names = {
        key: take_rows(column, export.frames).to_pylist() for key, column in _get_frame_names(store, renamed).items()
    }
    camera_T_world, pose = _get_camera_T_world(store, results.frame_indices), results.boxes.pose
    pose = pose if camera_T_world is None else camera_T_world.inverse() @ pose
    quarter_turn_counts = get_frame_quarter_turns(store, results.frame_indices)
    size, rotation = to_source_axes(results.boxes.size, pose.rotation, quarter_turn_counts)
    class_indices = [
        store.categories.index(name) if name in store.categories else -1 for name in results.category_names
    ]
    columns = {
        "pred_box9d": np.column_stack(
            [
                pose.translation,
                size,
                rotations.quaternion_to_xyz_rad(rotation),
                remap_codes(results.category, class_indices),
            ]
        ),
        "pred_name": _to_source_class_names(results.category_names)[results.category],
        "confidence": np.asarray(results.boxes.score),
    }
    if results.track_id is not None:
        columns["ob_id"] = export.compute_track_numbers()
    with disable_gc():
        records = [
            {key: values[row] or "" for key, values in names.items()}
            | {key: column[start:stop] for key, column in columns.items()}
            for row, (start, stop) in enumerate(pairwise(export.box_offsets.tolist()))
        ]
        path.write_bytes(safe_pickle.serialize_records(records))


def _to_source_class_names(names: list[str]) -> AnyArray:
    return np.array(["EVTOL" if name == "eVTOL" else name for name in names], str)


def write_export(export: ExportContext) -> None:
    """Write a pickle for each split, with the keys of both the authors' loaders."""
    store, frames = export.store, export.frames
    names = _get_frame_names(store)
    if (renamed := _find_id_conflicts(export, names)).any():
        export.warn_count(
            renamed.sum(), "{} share a seq_id within a split, and are written under their names.", "sequence"
        )
        if _find_id_conflicts(export, names := _get_frame_names(store, renamed)).any():
            raise LAA3DError("Two sequences of one split would have the same seq_id. Export them one at a time.")
    names = {key: take_rows(column, frames) for key, column in names.items()}
    camera_T_world, tracks = _get_camera_T_world(store, frames), ids.get_track_numbers(store)
    annos = _build_annos(export, camera_T_world, tracks)
    K, export_ids = export.cameras.K, ids.get_frame_ids(store)[frames]
    extrinsics = np.tile(np.eye(4), (len(frames), 1, 1)) if camera_T_world is None else camera_T_world.matrix
    is_simulated, source_images = (
        get_valid_mask(names["setting_id"]),
        take_rows(store.get_arrow_column("frame", "image"), frames),
    )
    keeps_path = is_simulated & to_numpy(
        pc.fill_null(pc.invert(pc.match_substring_regex(source_images, PATH_ESCAPE_PATTERN)), False)
    )
    brightness = [
        _DEFAULT_BRIGHTNESS if tag is None else _parse_tag_value(tag) for tag in get_tag_values(store, "brightness")
    ]
    sequences, offsets = export.get_frame_column("sequence").tolist(), export.box_offsets.tolist()
    setting_id, seq_id, frame_id = (column.to_pylist() for column in names.values())

    for split, rows in export.splits.items():
        real_images = concat_strings(f"{split}/images/", names["seq_id"], "/", names["frame_id"])
        images = take_rows(select_fragments(keeps_path, source_images, real_images), rows)
        records = []
        with disable_gc():
            for row, image in zip(show_progress(rows.tolist(), split, unit="frame"), images.to_pylist(), strict=True):
                boxes = slice(offsets[row], offsets[row + 1])
                record = {
                    "seq_id": seq_id[row],
                    "frame_id": frame_id[row],
                    "image_info": {"intrinsic": K[row], "extrinsic": extrinsics[row]},
                    "annos": {key: column[boxes] for key, column in annos.items()},
                    "export_id": int(export_ids[row]),
                    "setting_id": setting_id[row] or "",
                    "brightness": brightness[sequences[row]],
                    "relative_im_path": image,
                }
                records.append(record)
            (export.directory / f"{split}{INFO_SUFFIX}").write_bytes(safe_pickle.serialize_records(records))
        export.export_images(images, rows)
    _report_loader_settings(export, annos["coarse_class"])
    export.report_unknown_rotations()
    export.report_distortion()
    sidecar.write_sidecar(export, export_ids, tracks=to_arrow(tracks))


def _report_loader_settings(export: ExportContext, categories: AnyArray) -> None:
    """Add the settings that the authors' loaders need, as they read neither image sizes nor classes from the data."""
    sizes_px = np.unique(
        np.stack([export.get_frame_column(name) for name in ("image_width", "image_height")], 1), axis=0
    )
    note = (
        "The authors' LAA3D_Det_Dataset assumes 1280x720 images. Their LAA3DReal_Det_Dataset assumes 1920x1080, and "
        f"divides the intrinsics by {_REAL_LOADER_DOWNSCALE}. "
    )
    if len(sizes_px) > 1:
        size_names = format_list(f"{width}x{height}" for width, height in sizes_px.tolist())
        note += f"These images are {size_names}, but IM_SIZE holds one size: export each size separately."
    else:
        (width, height), (real_width, real_height) = sizes_px[0], np.rint(sizes_px[0] / _REAL_LOADER_DOWNSCALE)
        note += (
            f"These are {width}x{height}: set IM_SIZE: [{width}, {height}] for the first loader, or "
            f"IM_SIZE: [{real_width:.0f}, {real_height:.0f}] for the second."
        )
    if not (names := set(categories.tolist())) <= _LOADER_CATEGORIES:
        note += f" Set CLASS_NAMES: {sorted(names)}, and each class's limits in LAA3D_ADS_METRIC."
    export.notes.append(note)


def _build_annos(export: ExportContext, camera_T_world: Transform | None, tracks: IntArray) -> dict[str, Any]:
    """Return the `annos` columns of all boxes, in the source's body axes."""
    boxes = export.get_boxes()
    pose = boxes.pose if camera_T_world is None else camera_T_world.inverse()[export.box_frame_indices] @ boxes.pose
    quarter_turn_counts = get_frame_quarter_turns(export.store, export.frames)[export.box_frame_indices]
    size, rotation = to_source_axes(boxes.size, pose.rotation, quarter_turn_counts)
    classes = _to_source_class_names(export.store.categories)
    types = np.array([*export.store.get_column("aircraft_type", "name")[:-1], ""], str)
    return {
        "box": np.hstack([pose.translation, size, rotations.quaternion_to_xyz_rad(rotation)]),
        "box2d": np.nan_to_num(export.get_box2d()),
        "coarse_class": classes[export.get_box_column("category")],
        "fine_class": types[export.get_box_column("aircraft_type")],
        "ob_id": remap_codes(export.get_box_column("instance"), tracks),
        "diff": export.get_box_column("difficulty"),  # -1 is unknown, and passes every DiffLevel
    }


def _parse_tag_value(tag: str) -> int | float | str:
    for number_type in (int, float):
        with contextlib.suppress(ValueError):
            return number_type(tag)
    return tag
