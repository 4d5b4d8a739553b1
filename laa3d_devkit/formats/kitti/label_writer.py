"""Write the label lines of KITTI's object and tracking formats, and the pitch and roll file."""

from __future__ import annotations

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from laa3d_devkit.formats.common.result_builder import name_to_token
from laa3d_devkit.formats.export.context import ExportContext
from laa3d_devkit.formats.export.serialization import concat_strings, format_decimals, format_lines, slice_bytes
from laa3d_devkit.formats.kitti.angles import wrap_angle
from laa3d_devkit.formats.kitti.calibration import get_sequence_offsets_m
from laa3d_devkit.formats.kitti.label_reader import get_tilt_path
from laa3d_devkit.formats.kitti.monodetr import describe_settings
from laa3d_devkit.tables.arrow import Arrow, take_rows, to_arrow
from laa3d_devkit.utils.typing import IntArray

_METER_PRECISION, _RADIAN_PRECISION, _DEGREE_PRECISION, _PIXEL_PRECISION = 5, 6, 4, 2
_MONODETR_DEPTH_M, _MONODETR_HEIGHT_PX = (2, 65), 25


class LabelWriter:
    """Formats label lines and writes the tilt file. `format_labels` is thread-safe."""

    def __init__(
        self, export: ExportContext, label_directory: str, stems: Arrow, slots: IntArray | None = None
    ) -> None:
        """`stems` names each frame's file. The tracking format also has `slots`, each frame's number in its file."""
        self._export, self._stems, self._slots = export, stems, slots
        self._offsets_m = get_sequence_offsets_m(export.store)[export.get_frame_column("sequence")]
        self._types = pa.array([*map(name_to_token, export.store.categories), "DontCare"])
        self._skipped_counts: list[int] = []
        (export.directory / label_directory).mkdir(parents=True, exist_ok=True)
        self._path = get_tilt_path(export.directory / label_directory)

    def __enter__(self) -> LabelWriter:
        self._file = self._path.open("wb")
        self._file.write(b"# file %sx y z pitch_deg roll_deg\n" % (b"" if self._slots is None else b"frame "))
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()
        export = self._export
        export.notes.append(f"KITTI's lines hold yaw alone. Pitch and roll are in training/{self._path.name}.")
        if self._slots is None:
            export.warn_count(
                sum(self._skipped_counts),
                "MonoDETR silently skips {} of these: nearer than 2 m, beyond 65 m or under 25 px tall.",
            )
            export.notes.append(describe_settings(export))
        renamed = pc.sum(pc.not_equal(pc.utf8_lower(export.image_suffixes), ".png")).as_py()
        if export.images != "none" and export.store.has_column("frame", "image"):
            export.warn_count(renamed, "Loaders expect .png, so the images of {} were given that suffix.", "frame")
        export.report_unknown_rotations()
        export.report_distortion()

    def add_tilts(self, tilts: Arrow) -> None:
        """Append `tilts`, as returned by `format_labels`, to the tilt file."""
        self._file.write(slice_bytes(tilts)[0])

    def format_labels(self, rows: IntArray, track_id: IntArray | None = None) -> tuple[Arrow, Arrow]:
        """Return the label lines of the boxes `rows`, and the tilt lines of those that are not ignored."""
        export = self._export
        boxes, frames, ignored = export.get_boxes(rows), export.box_frame_indices[rows], export.ignored[rows]
        box2d, truncation = np.nan_to_num(export.get_box2d(rows)), boxes.truncation(export.get_box_cameras(rows))
        angles_deg = boxes.yaw_pitch_roll_deg
        bottom = boxes.center - self._offsets_m[frames] + boxes.size[:, 2:] * [0, 0.5, 0]
        rotation_y = wrap_angle(np.radians(angles_deg[:, 0] - 90))
        alpha = wrap_angle(rotation_y - np.arctan2(bottom[:, 0], bottom[:, 2]))
        # Unknown is written as 0 and not as KITTI's 3, which loaders drop.
        visibility = export.get_box_column("visibility", rows)
        occluded = (visibility < 0.9).astype(np.int64) + (visibility < 0.5)
        near_m, far_m = _MONODETR_DEPTH_M
        is_skipped = (
            (bottom[:, 2] < near_m) | (bottom[:, 2] > far_m) | (box2d[:, 3] - box2d[:, 1] + 1 < _MONODETR_HEIGHT_PX)
        )
        self._skipped_counts.append(int((is_skipped & ~ignored).sum()))

        frame = [] if self._slots is None else [self._slots[frames]]
        location = concat_strings(format_decimals(bottom, _METER_PRECISION, " "))
        labels = format_lines(
            *frame,
            *([] if track_id is None else [track_id]),
            take_rows(self._types, np.where(ignored, len(self._types) - 1, export.get_box_column("category", rows))),
            format_decimals(truncation, 2)
            if self._slots is None
            else (truncation > 0).astype(np.int64) + (truncation > 0.5),
            occluded,
            format_decimals(alpha, _RADIAN_PRECISION),
            format_decimals(box2d, _PIXEL_PRECISION, " "),
            format_decimals(boxes.size[:, ::-1], _METER_PRECISION, " "),
            location,
            format_decimals(rotation_y, _RADIAN_PRECISION),
        )
        tilts = format_lines(
            take_rows(self._stems, frames), *frame, location, format_decimals(angles_deg[:, 1:], _DEGREE_PRECISION, " ")
        )
        return labels, tilts.filter(to_arrow(~ignored)) if ignored.any() else tilts
