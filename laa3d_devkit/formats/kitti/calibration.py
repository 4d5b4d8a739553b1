"""KITTI's calibration files. Its boxes are in the frame of camera 0, and its images come from camera 2."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow.compute as pc

from laa3d_devkit.errors import LAA3DError
from laa3d_devkit.formats.common.camera_columns import make_intrinsic_columns
from laa3d_devkit.formats.common.directories import find_child, list_files_by_stem
from laa3d_devkit.formats.common.sequence_tags import get_tag_values, make_tag_column
from laa3d_devkit.formats.common.text_reader import TokenizedLines, read_lines
from laa3d_devkit.formats.export.serialization import concat_strings, format_decimals
from laa3d_devkit.tables.arrow import Arrow, to_numpy
from laa3d_devkit.tables.storage.store import Store
from laa3d_devkit.utils.arrays import find_first_true
from laa3d_devkit.utils.typing import AnyArray, FloatArray

_OFFSET_TAG = "kitti_offset_m"
_P2 = [f"P2[{row}, {column}]" for row in range(3) for column in range(4)]
_PRECISION = 6
_FIXED_LINES = """
R0_rect: 1 0 0 0 1 0 0 0 1
Tr_velo_to_cam: 0 -1 0 0 0 0 -1 0 1 0 0 0
Tr_imu_to_velo: 1 0 0 0 0 1 0 0 0 0 1 0
"""
_FILES_PER_BLOCK = 20_000  # six of a file's seven lines are dropped


def read_calibrations(subset_directory: Path, stems: Sequence[str]) -> tuple[dict[str, AnyArray], FloatArray]:
    """Return the intrinsic columns of `stems`, and the offsets (N, 3) from camera 0 to camera 2 in meters."""
    directory = find_child(subset_directory, "calib") or subset_directory / "calib"
    file_by_stem = list_files_by_stem(directory, ".txt")
    names = [file_by_stem.get(stem, f"{stem}.txt") for stem in stems]
    starts = range(0, max(len(names), 1), _FILES_PER_BLOCK)
    P = np.concatenate(
        [_parse_projections(read_lines(directory, names[i : i + _FILES_PER_BLOCK], separators=";:")) for i in starts]
    )
    columns = make_intrinsic_columns(P[:, :, :3], lambda row: str(directory / names[row]), "the left 3x3 of P2")
    return columns, np.linalg.solve(P[:, :, :3], P[:, :, 3:])[:, :, 0]


def _parse_projections(lines: TokenizedLines) -> FloatArray:
    lines = lines[to_numpy(pc.equal(pc.ascii_upper(lines.get_tokens(0)), "P2"))]
    counts = np.bincount(lines.file, minlength=len(lines.names))
    if (file := find_first_true(counts != 1)) is not None:
        raise LAA3DError(
            f"{lines.directory / lines.names[file]} has {counts[file]} lines that start with P2. It needs one, with "
            "the 12 numbers of the camera's 3x4 matrix."
        )
    lines.check_columns(["P2:", *_P2])
    return lines.parse_numbers(_P2, 1).reshape(-1, 3, 4)


def format_calibrations(K: FloatArray, offsets_m: FloatArray) -> Arrow:
    """Format one file per camera from `K` (N, 3, 3) and `offsets_m` (N, 3). Loaders rely on the line order."""
    at_origin = concat_strings(format_decimals(np.concatenate([K, np.zeros((len(K), 3, 1))], axis=2), _PRECISION, " "))
    P2 = at_origin
    if offsets_m.any():
        P2 = concat_strings(format_decimals(np.concatenate([K, K @ offsets_m[:, :, None]], axis=2), _PRECISION, " "))
    return concat_strings("P0: ", at_origin, "\nP1: ", at_origin, "\nP2: ", P2, "\nP3: ", P2, _FIXED_LINES)


def make_offset_tags(offsets_m: FloatArray) -> Arrow:
    """Return the sequence tags that store `offsets_m`."""
    return make_tag_column({_OFFSET_TAG: " ".join(map(repr, row)) if any(row) else None} for row in offsets_m.tolist())


def get_sequence_offsets_m(store: Store) -> FloatArray:
    """Return (sequences, 3) offsets that a KITTI import added to the boxes; 0 for other sequences."""
    try:
        offsets = [[float(token) for token in (tag or "0 0 0").split()] for tag in get_tag_values(store, _OFFSET_TAG)]
        return np.array(offsets).reshape(len(offsets), 3)
    except ValueError as error:
        raise LAA3DError(f"{store.root}: the sequence tag {_OFFSET_TAG} must be three numbers.") from error
