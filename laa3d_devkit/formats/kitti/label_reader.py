"""Read the label lines of KITTI's object and tracking formats, and the accompanying pitch and roll file."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from laa3d_devkit.formats.common.box_columns import corners_to_box2d
from laa3d_devkit.formats.common.box_matching import match_sidecar_boxes
from laa3d_devkit.formats.common.ids import find_string_rows, pack_keys
from laa3d_devkit.formats.common.result_builder import YAW_ONLY_NOTE, make_results
from laa3d_devkit.formats.common.text_reader import TokenizedLines, read_lines
from laa3d_devkit.formats.kitti.angles import reject_degrees
from laa3d_devkit.formats.kitti.calibration import get_sequence_offsets_m
from laa3d_devkit.geometry import yaw_pitch_roll_deg_to_quaternion
from laa3d_devkit.geometry.vectors import norm
from laa3d_devkit.tables.arrow import Arrow, Table, make_table, to_arrow, to_numpy
from laa3d_devkit.tables.query.selection import Selection
from laa3d_devkit.tables.results import Results
from laa3d_devkit.utils.arrays import find_first_true
from laa3d_devkit.utils.text import format_count
from laa3d_devkit.utils.typing import FloatArray, IntArray

_NUMERIC_COLUMNS = ("truncated", "occluded", "alpha", "left", "top", "right", "bottom", "h", "w", "l", "x", "y", "z")
_COLUMNS = ("type", *_NUMERIC_COLUMNS, "rotation_y")
_TILT_COLUMNS = ("x", "y", "z", "pitch_deg", "roll_deg")


@dataclass(frozen=True, eq=False)
class KittiBoxes:
    """The boxes of some files, without their DontCare lines, still in the frame of camera 0."""

    lines: TokenizedLines
    frame: IntArray
    """The frame within the file; 0 in the object format."""
    last_frame: IntArray
    """For each file, the last frame that any of its lines names, or -1."""
    fields: dict[str, Any]
    """Columns of the annotation table, and `score`."""
    dont_care_count: int
    yaw_only_count: int
    """The number of boxes without pitch and roll."""

    def to_annotation_table(self, frames: IntArray, offsets_m: FloatArray) -> Table:
        """Build the annotation table from each box's frame row in `frames` and each file's `offsets_m`."""
        center = self.fields["center"] + offsets_m[self.lines.file]
        return make_table(**self.fields | {"frame": frames, "center": center, "score": None})

    def to_results(self, selection: Selection, frames: IntArray) -> Results:
        """Build results from each box's frame row in `frames`."""
        store, count = selection.store, len(self.lines)
        center = self.fields["center"] + get_sequence_offsets_m(store)[store.get_column("frame", "sequence")[frames]]
        count_note = (
            "" if self.yaw_only_count == count else f" This is so for {self.yaw_only_count:,} of their {count:,} boxes."
        )
        fields = {name: column for name, column in self.fields.items() if name != "box2d"} | {"center": center}
        if fields["track_id"] is not None:  # evaluation skips the id -1, but rejects a null
            fields["track_id"] = pc.fill_null(fields["track_id"].cast(pa.string()), "-1")
        notes = [YAW_ONLY_NOTE + count_note] if self.yaw_only_count else []
        return make_results(
            selection, self.lines.directory, self.lines.format_relative_location, frames, notes, **fields
        )

    @property
    def notes(self) -> list[str]:
        """The import warnings."""
        if not self.dont_care_count:
            return []
        return [f"Left out {format_count(self.dont_care_count, 'DontCare region')}, which hold no 3D box."]


def get_tilt_path(label_directory: Path) -> Path:
    """Return the tilt file of `label_directory`. It has that name, so results never use the labels' pitch and roll."""
    return label_directory.with_name(f"{label_directory.name}.tilt")


def read_boxes(directory: Path, names: Sequence[str], *, tracking: bool) -> KittiBoxes:
    """Read the label or result files `names` in `directory`. `tracking` lines start with frame and track id."""
    leading_columns = ("frame", "track_id") if tracking else ()
    lines = read_lines(directory, names)
    lines.check_columns([*leading_columns, *_COLUMNS], ["score"])
    frame = lines.parse_integers("frame", 0) if tracking else np.zeros(len(lines), np.int64)
    last_frame = np.full(len(names), -1)
    np.maximum.at(last_frame, lines.file, frame)
    is_object = ~to_numpy(pc.equal(pc.ascii_lower(lines.get_tokens(len(leading_columns))), "dontcare"))
    lines, frame = lines[is_object], frame[is_object]

    has_score = lines.count > len(leading_columns) + len(_COLUMNS)
    if has_score.any() and (row := find_first_true(~has_score)) is not None:
        scored_line = lines.format_relative_location(int(has_score.argmax()))
        lines.raise_row_error(row, f"it has no score, but {scored_line} has. Give all lines one, or none")
    values = lines.parse_numbers(
        [*_COLUMNS[1:], "score"][: len(_COLUMNS) - 1 + has_score.any()], len(leading_columns) + 1
    )
    box2d, size, bottom = corners_to_box2d(values[:, 3:7]), values[:, [9, 8, 7]], values[:, 10:13]
    tilt_deg = _read_tilt(lines, frame, bottom, norm(size), leading_columns[:1])
    track_ids = lines.parse_integers("track_id", 1, min_value=-1) if tracking else np.full(len(lines), -1)
    reject_degrees(lines, values[:, 13], values[:, 2], bottom, pack_keys(lines.file, track_ids))
    yaw_deg = np.degrees(values[:, 13]) + 90
    fields = {
        "category": lines.get_tokens(len(leading_columns)).cast(pa.string()).dictionary_encode(),
        "center": bottom - size[:, 2:] * [0, 0.5, 0],
        "size": size,
        "rotation": yaw_pitch_roll_deg_to_quaternion(np.column_stack([yaw_deg, np.nan_to_num(tilt_deg)])),
        "box2d": box2d,
        "score": values[:, 14] if has_score.any() else None,
        "track_id": _format_track_ids(track_ids),
    }
    yaw_only_count = int(np.isnan(tilt_deg[:, 0]).sum())
    return KittiBoxes(lines.drop_tokens(), frame, last_frame, fields, int((~is_object).sum()), yaw_only_count)


def _format_track_ids(ids: IntArray) -> Arrow | None:
    return to_arrow(ids).cast(pa.string()).dictionary_encode() if (ids >= 0).any() else None


def _read_tilt(
    boxes: TokenizedLines,
    frame: IntArray,
    bottom: FloatArray,
    max_distance_m: FloatArray,
    leading_columns: Sequence[str],
) -> FloatArray:
    """Return (N, 2) pitch and roll in degrees; NaN where unknown."""
    if not boxes.directory.name or not (path := get_tilt_path(boxes.directory)).is_file():
        return np.full((len(boxes), 2), np.nan)
    lines = read_lines(path.parent, [path.name])
    lines.check_columns(["file", *leading_columns, *_TILT_COLUMNS])
    files = find_string_rows(
        lines.get_tokens(0), pa.array([name.rpartition(".")[0] for name in boxes.names], pa.string())
    )
    tilt_keys = pack_keys(
        files, lines.parse_integers("frame", 1) if leading_columns else np.zeros(len(lines), np.int64)
    )
    values = lines.parse_numbers(_TILT_COLUMNS, 1 + len(leading_columns))
    rows = match_sidecar_boxes(pack_keys(boxes.file, frame), bottom, max_distance_m, tilt_keys, values[:, :3])
    return np.asarray(np.vstack([values[:, 3:], [np.nan, np.nan]])[rows])
