"""Read a `<split>_info.pkl` as columns, and identify the frames that splits share."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from laa3d_devkit.formats.common.box_columns import corners_to_box2d, matrices_to_quaternions
from laa3d_devkit.formats.common.camera_columns import make_intrinsic_columns
from laa3d_devkit.formats.common.ids import find_rows
from laa3d_devkit.formats.laa3d.safe_pickle import PickleRecords
from laa3d_devkit.geometry import Transform, rotations
from laa3d_devkit.tables.arrow import (
    Arrow,
    Table,
    dictionary_encode,
    get_valid_mask,
    make_table,
    remap_codes,
    take_rows,
    to_numpy,
)
from laa3d_devkit.tables.parsing.cell_values import clear_untracked_ids
from laa3d_devkit.tables.parsing.frame_numbers import parse_integer
from laa3d_devkit.tables.storage.image_paths import to_posix_paths
from laa3d_devkit.utils.arrays import concatenate_ranges, find_first_true
from laa3d_devkit.utils.typing import FloatArray, IntArray

PATH_ESCAPE_PATTERN = r"^/|^[A-Za-z]:|(^|/)\.\.(/|$)|\x00"


@dataclass(frozen=True, eq=False)
class SplitFile:
    """One `frame` row per record, and the boxes in the camera frame with the source's body axes."""

    frame: Table
    annotation: Table


def read_frame_column(records: PickleRecords, key: str, *, required: bool = False) -> Arrow:
    """Return one string per record for `key`."""
    strings, counts = records.read_strings(key, required=required)
    if (row := find_first_true(counts > 1)) is not None:
        records.raise_record_error(row, f"{key} must be one value, not {counts[row]}")
    column = take_rows(strings, np.where(counts > 0, np.cumsum(counts) - 1, -1)).cast(pa.string())
    if required and (row := find_first_true(~get_valid_mask(column))) is not None:
        records.raise_record_error(row, f"{key} is empty. Every frame needs one")
    return column


def read_box_column(
    records: PickleRecords, key: str, box_counts: IntArray, width: int = 0, *, required: bool = False
) -> Any:
    """Return `width` numbers per box for `key`, or one string if `width` is 0. Each record has all values or none."""
    values, counts = records.read_numbers(key, width) if width else records.read_strings(key)
    if (row := find_first_true((counts != box_counts) & (box_counts > 0) & ((counts > 0) | required))) is not None:
        records.raise_record_error(
            row, f"it has {box_counts[row]} boxes, but {counts[row]} of {key}. Give one for each box"
        )
    if np.array_equal(counts, box_counts):
        return values
    starts = np.cumsum(counts) - counts
    rows = np.where(np.repeat(counts > 0, box_counts), concatenate_ranges(starts, starts + box_counts), -1)
    return np.vstack([values, np.full(width, np.nan)])[rows] if width else take_rows(values, rows)


def make_sequence_names(setting_id: Arrow, seq_id: Arrow) -> Arrow:
    """Return `<setting_id>/<seq_id>`, or `<seq_id>` where `setting_id` is null."""
    return pc.binary_join_element_wise(setting_id, seq_id, "/", null_handling="skip")


def _read_matrices(records: PickleRecords, key: str, dimension: int, default: FloatArray | None = None) -> FloatArray:
    rows, counts = records.read_numbers(key, dimension, required=default is None)
    if (row := find_first_true((counts != dimension) & ((counts > 0) | (default is None)))) is not None:
        records.raise_record_error(
            row, f"{key} must be a {dimension}x{dimension} matrix, not {counts[row]}x{dimension}"
        )
    if default is None or counts.all():
        return rows.reshape(-1, dimension, dimension)
    matrices = np.tile(default, (len(counts), 1, 1))
    matrices[counts > 0] = rows.reshape(-1, dimension, dimension)
    return matrices


def read_split(path: Path, name: str) -> SplitFile:
    """Read the frames and boxes of the split `name` from `path`."""

    def locate_row(row: int) -> str:
        return f"{path}, record {row}"

    records = PickleRecords(path)
    frame = {key: read_frame_column(records, key, required=True) for key in ("seq_id", "frame_id")}
    frame |= {
        key: read_frame_column(records, key) for key in ("setting_id", "brightness", "relative_im_path", "export_id")
    }
    K = _read_matrices(records, "image_info.intrinsic", 3)
    extrinsic = _read_matrices(records, "image_info.extrinsic", 4, np.eye(4))
    box, counts = records.read_numbers("annos.box", 9)
    category = read_box_column(records, "annos.coarse_class", counts, required=True)
    aircraft_type, track_id, levels = (
        read_box_column(records, f"annos.{k}", counts) for k in ("fine_class", "ob_id", "diff")
    )
    box2d = read_box_column(records, "annos.box2d", counts, 4)
    is_labeled = np.array([cell is not None for cell in records.get_values("annos")], bool)

    real_path = pc.binary_join_element_wise(f"{name}/images", frame["seq_id"], frame["frame_id"], "/")
    image = to_posix_paths(pc.coalesce(frame["relative_im_path"], real_path))
    if (row := find_first_true(to_numpy(pc.match_substring_regex(image, PATH_ESCAPE_PATTERN)))) is not None:
        records.raise_record_error(
            row, f"its image {image[row].as_py()!r} lies outside the dataset. Give a path inside the root"
        )
    record_indices = np.repeat(np.arange(len(counts)), counts)
    if (row := find_first_true(~np.isfinite(box).all(axis=1))) is not None:
        records.raise_record_error(int(record_indices[row]), f"annos.box holds {box[row].tolist()}, but must be finite")
    del records

    world_T_camera = np.tile(Transform().vector, (len(counts), 1))
    center, rotation = box[:, :3], rotations.xyz_rad_to_quaternion(box[:, 6:])
    if (extrinsic != np.eye(4)).any():
        camera_R_world = matrices_to_quaternions(extrinsic[:, :3, :3], locate_row, "image_info.extrinsic")
        center = rotations.rotate(camera_R_world[record_indices], center) + extrinsic[record_indices, :3, 3]
        rotation = rotations.multiply(camera_R_world[record_indices], rotation)
        world_T_camera = Transform(camera_R_world, extrinsic[:, :3, 3]).inverse().vector
    codes, tokens = dictionary_encode(levels)
    content = _hash_rows(K.reshape(-1, 9)) + _hash_rows(world_T_camera)
    np.add.at(content, record_indices, _hash_rows(box) * (2 * _hash_categories(category) + 1))
    return SplitFile(
        make_table(
            **frame,
            name=make_sequence_names(frame["setting_id"], frame["seq_id"]),
            image=image,
            **make_intrinsic_columns(K, locate_row, "image_info.intrinsic"),
            world_T_camera=world_T_camera,
            labelled=is_labeled,
            content=content & (2**62 - 1),
            record=np.arange(len(counts)),
            boxes=counts,
        ),
        make_table(
            category=category,
            aircraft_type=aircraft_type,
            track_id=clear_untracked_ids(track_id),
            center=center,
            size=box[:, 3:6],
            rotation=rotation,
            box2d=corners_to_box2d(box2d),
            difficulty=remap_codes(codes, [max(parse_integer(token), -1) for token in tokens]),
        ),
    )


def _hash_categories(category: Arrow) -> IntArray:
    codes, names = dictionary_encode(category)
    return remap_codes(codes, [sum(i * ord(c) for i, c in enumerate(name.casefold(), 1)) for name in names])


def _hash_rows(values: FloatArray) -> IntArray:
    """Hash each row of `values` in single precision, because a split may be stored as float32."""
    bits = (values.astype(np.float32) + np.float32(0)).view(np.int32)
    digest = np.zeros(len(values), np.int64)
    for column in bits.T:
        digest = (digest ^ digest >> 29 ^ column) * 0x5851F42D4C957F2D
    return digest


def assign_split_prefixes(sequence: IntArray, key: IntArray, content: IntArray, split: IntArray) -> IntArray:
    """Return (sequences, splits): the index of the split whose name prefixes each sequence id, or -1 for no prefix.

    A prefix is needed only if one frame `key` has different `content` in two splits. Splits that agree share a prefix.
    """
    split_count = int(split.max(initial=0)) + 1
    shared, has_conflict = np.zeros((2, int(sequence.max(initial=0)) + 1, split_count, split_count), bool)
    for first, second in itertools.combinations(range(split_count), 2):
        first_rows, second_rows = np.flatnonzero(split == first), np.flatnonzero(split == second)
        duplicate_rows = find_rows(key[second_rows], key[first_rows])
        second_rows, first_rows = second_rows[duplicate_rows >= 0], first_rows[duplicate_rows[duplicate_rows >= 0]]
        shared[sequence[second_rows], second, first] = True
        has_conflict[sequence[second_rows[content[second_rows] != content[first_rows]]], second, first] = True
    prefix_splits = np.zeros(shared.shape[:2], np.int64)
    for row in np.flatnonzero(has_conflict.any(axis=(1, 2))):
        groups: list[list[int]] = []
        for split_index in np.unique(split[sequence == row]).tolist():
            compatible_groups = [group for group in groups if not has_conflict[row, split_index, group].any()]
            if not compatible_groups:
                groups.append([])
                compatible_groups = groups[-1:]
            group = max(compatible_groups, key=lambda group: bool(shared[row, split_index, group].any()))
            group.append(split_index)
            prefix_splits[row, split_index] = group[0] + 1
    return prefix_splits - 1
