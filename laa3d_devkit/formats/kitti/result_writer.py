"""Write results in KITTI's object and tracking formats: `data/*.txt`, with pitch and roll in `data.tilt`."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from laa3d_devkit.formats.common import ids
from laa3d_devkit.formats.common.result_builder import name_to_token
from laa3d_devkit.formats.export.result_context import RESULT_PRECISION, ResultExport, write_line_files
from laa3d_devkit.formats.export.serialization import (
    PIXEL_PRECISION,
    Fragment,
    format_decimals,
    format_lines,
    format_zero_padded,
    slice_bytes,
)
from laa3d_devkit.formats.kitti.angles import wrap_angle
from laa3d_devkit.formats.kitti.calibration import get_sequence_offsets_m
from laa3d_devkit.formats.kitti.label_reader import get_tilt_path
from laa3d_devkit.tables.arrow import Arrow, take_rows
from laa3d_devkit.utils.typing import IntArray


def write_object_results(export: ResultExport, directory: Path) -> None:
    """Write one file per selected frame into `directory`. A frame without results gets an empty file."""
    stems = format_zero_padded(ids.get_frame_ids(export.results.store)[export.frames], 6)
    _write_files(export, directory, stems, export.box_offsets, [])


def write_tracking_results(export: ResultExport, directory: Path) -> None:
    """Write one file per selected sequence into `directory`."""
    results, store = export.results, export.results.store
    sequences = results.selection.get_row_indices("sequence")
    offsets = store.get_column("frame", "sequence")[results.frame_indices].searchsorted(sequences)
    leading_columns = [ids.get_frame_slots(store)[results.frame_indices], export.compute_track_numbers()]
    stems = format_zero_padded(ids.get_sequence_ids(store)[sequences], 4)
    _write_files(export, directory, stems, np.append(offsets, len(results)), leading_columns)


def _write_files(
    export: ResultExport, directory: Path, stems: Arrow, offsets: IntArray, leading_columns: list[Fragment]
) -> None:
    results, boxes = export.results, export.results.boxes
    sequences = results.store.get_column("frame", "sequence")[results.frame_indices]
    bottom = boxes.center - get_sequence_offsets_m(results.store)[sequences] + boxes.size[:, 2:] * [0, 0.5, 0]
    angles_deg, location = boxes.yaw_pitch_roll_deg, format_decimals(bottom, RESULT_PRECISION, " ")
    rotation_y = wrap_angle(np.radians(angles_deg[:, 0] - 90))
    lines = format_lines(
        *leading_columns,
        export.get_category_names([name_to_token(name) for name in results.category_names]),
        "-1 -1",  # truncation and occlusion
        format_decimals(wrap_angle(rotation_y - np.arctan2(bottom[:, 0], bottom[:, 2])), RESULT_PRECISION),
        format_decimals(np.nan_to_num(boxes.box2d(export.cameras)), PIXEL_PRECISION, " "),
        format_decimals(boxes.size[:, ::-1], RESULT_PRECISION, " "),
        location,
        format_decimals(rotation_y, RESULT_PRECISION),
        export.format_scores(),
    )
    write_line_files(directory / "data", stems, lines, offsets)
    tilts = format_lines(
        take_rows(stems, np.repeat(np.arange(len(stems)), np.diff(offsets))),
        *leading_columns[:1],
        location,
        format_decimals(angles_deg[:, 1:], RESULT_PRECISION, " "),
    )
    get_tilt_path(directory / "data").write_bytes(slice_bytes(tilts)[0])
    export.notes.append("KITTI's lines hold yaw alone. Keep data.tilt, which has pitch and roll, beside data/.")
