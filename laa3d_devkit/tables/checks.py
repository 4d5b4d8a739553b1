"""Validate a dataset's references, values, tracks and images."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from laa3d_devkit.errors import LAA3DError
from laa3d_devkit.geometry.rotations import rotate
from laa3d_devkit.geometry.vectors import norm
from laa3d_devkit.media import image_size
from laa3d_devkit.media.images import is_truncated_image
from laa3d_devkit.tables.arrow import get_valid_mask
from laa3d_devkit.tables.query.sample import Sample
from laa3d_devkit.tables.query.selection import Selection
from laa3d_devkit.tables.schema.records import SCHEMA
from laa3d_devkit.tables.storage import tokens
from laa3d_devkit.tables.storage.label_tables import read_labels
from laa3d_devkit.tables.storage.store import Store
from laa3d_devkit.tables.validation.names import normalize_name
from laa3d_devkit.tables.validation.plausibility import find_label_issues
from laa3d_devkit.utils.arrays import mark_run_starts
from laa3d_devkit.utils.parallel import make_block_slices, map_in_threads
from laa3d_devkit.utils.text import format_count, format_list, show_progress
from laa3d_devkit.utils.typing import BoolArray, FloatArray, IntArray

JUMP_FACTOR = 5
"""Step i is a jump if its speed exceeds this multiple of the larger speed of steps i - 2 and i + 2."""
MIN_JUMP_RANGE_FRACTION = 0.05
"""A jump must also be longer than the aircraft, and than this fraction of its range."""
MAX_SIZE_CHANGE = 0.1

_SORTED_BY = {"frame": "sequence", "annotation": "frame", "instance": "sequence"}

Severity = Literal["error", "warning"]


@dataclass(frozen=True)
class Finding:
    """One rule and all records that violate it. An error causes failures or wrong results; a warning may be benign."""

    severity: Severity
    rule: str
    message: str
    table: str
    tokens: list[str]

    def __str__(self) -> str:
        count = format_count(len(self.tokens), self.table)
        return f"{self.severity} [{self.rule}] {count}: {self.message}\n  {format_list(self.tokens, 8)}"


@dataclass(frozen=True, repr=False)
class CheckReport:
    """The findings of `LAA3D.check`."""

    findings: tuple[Finding, ...]

    @property
    def ok(self) -> bool:
        """Whether there is no error."""
        return all(finding.severity != "error" for finding in self.findings)

    def to_dict(self) -> dict[str, Any]:
        """Return the report with all tokens; its text form shows only the first few."""
        return {"ok": self.ok, "findings": [vars(finding) for finding in self.findings]}

    def __repr__(self) -> str:
        return "\n".join(map(str, self.findings)) or "No problems found."


RawFinding = tuple[Severity, str, str, str, IntArray]


def check_dataset(selection: Selection, *, images: bool = True) -> CheckReport:
    """Check all stored tables, and the frames and tracks of `selection`; also its image files if `images`."""
    store = selection.store
    store.verify_checksums()
    store.validate()
    reference_errors = [raw_finding for raw_finding in _check_references(store) if len(raw_finding[-1])]
    if reference_errors:  # tokens and all other rules depend on valid references
        return CheckReport(
            tuple(
                Finding(*raw_finding[:4], [f"row {row}" for row in raw_finding[4]]) for raw_finding in reference_errors
            )
        )
    raw_findings = [raw_finding for raw_finding in _check_values(store) if len(raw_finding[-1])]
    raw_findings = [*(raw_findings or _find_implausible_labels(selection)), *_find_name_variants(store)]
    raw_findings += [
        *_check_frames(selection),
        *_check_tracks(selection),
        *(_check_images(selection) if images else ()),
    ]
    findings = [
        Finding(severity, rule, message, table, tokens.get_tokens(store, table, rows))
        for severity, rule, message, table, rows in raw_findings
        if len(rows)
    ]
    return CheckReport(tuple(sorted(findings, key=lambda finding: finding.severity)))


def _check_references(store: Store) -> Iterator[RawFinding]:
    for table, fields in SCHEMA.items():
        for name, column in fields.items():
            if column.refers_to:
                rows = store.get_column(table, name)
                broken = (rows < -column.nullable) | (rows >= store.row_counts[column.refers_to])
                if _SORTED_BY.get(table) == name:
                    broken[1:] |= rows[1:] < rows[:-1]
                message = f"{name} is not a valid {column.refers_to} index, or is unsorted. Import the dataset again."
                yield "error", "reference", message, table, np.flatnonzero(broken)


def _check_values(store: Store) -> Iterator[RawFinding]:
    for table, fields in SCHEMA.items():
        for name, column in fields.items():
            if column.is_numeric and store.has_column(table, name):
                is_invalid = column.find_invalid_rows(
                    store.get_column(table, name), get_valid_mask(store.get_arrow_column(table, name))
                )
                if column.rule == "a rotation":
                    is_invalid |= np.abs(norm(store.get_column(table, name)[:, -4:]) - 1) > 1e-6
                yield (
                    "error",
                    "value",
                    f"{name} must be {column.constraint_description}.",
                    table,
                    np.flatnonzero(is_invalid),
                )


def _find_implausible_labels(selection: Selection) -> Iterator[RawFinding]:
    for issue in find_label_issues(
        read_labels(selection.store, selection.get_row_indices("frame"), selection.get_row_indices("annotation"))
    ):
        yield "error", issue.rule, issue.message, issue.table, selection.get_row_indices(issue.table)[issue.rows]


def _find_name_variants(store: Store) -> Iterator[RawFinding]:
    for table, field in (("sequence", "name"), ("aircraft_type", "name"), ("instance", "track_id")):
        names = store.get_column(table, field)[:-1]
        scopes = store.get_column(table, "sequence").tolist() if table == "instance" else [0] * len(names)
        keys = list(zip(scopes, map(normalize_name, names), strict=True))
        name_by_key = dict(zip(keys, names, strict=True))
        rows = np.flatnonzero([name_by_key[key] != name for key, name in zip(keys, names, strict=True)])
        message = f"its {field} differs from another only in letter case, whitespace or Unicode form."
        yield "warning", "spelling", message, table, rows


def _check_frames(selection: Selection) -> Iterator[RawFinding]:
    store, frames, rows = selection.store, selection.get_row_indices("frame"), selection.get_row_indices("annotation")
    has_camera = store.has_camera()
    message = "no intrinsics or no image size, which scoring and drawing need."
    if not store.is_2d:
        yield "warning", "no-camera", message, "frame", frames[~has_camera[frames]]

    timestamped = frames[~np.isnan(store.get_column("frame", "timestamp")[frames])]
    is_not_increasing = np.diff(store.get_column("frame", "timestamp")[timestamped], prepend=-np.inf) <= 0
    is_not_increasing &= ~mark_run_starts(store.get_column("frame", "sequence")[timestamped])
    yield (
        "error",
        "time-order",
        "the timestamp is not later than the one before.",
        "frame",
        timestamped[is_not_increasing],
    )

    x1, y1, x2, y2 = store.get_column("annotation", "box2d")[rows].T
    yield "error", "box2d", "the labelled 2D box ends before it starts.", "annotation", rows[(x2 < x1) | (y2 < y1)]

    if store.is_2d:
        box_frames = store.get_column("annotation", "frame")[rows]
        width, height = (store.get_column("frame", f"image_{side}")[box_frames] for side in ("width", "height"))
        is_outside = (x2 <= 0) | (y2 <= 0) | ((width > 0) & ((x1 >= width) | (y1 >= height)))
        yield "warning", "unseen", "the 2D box is entirely outside the image.", "annotation", rows[is_outside]
        return
    rows = rows[has_camera[store.get_column("annotation", "frame")[rows]]]

    def classify_boxes(block: slice) -> BoolArray:
        """Return (N, 2): whether a box is outside the image, and whether its labeled 2D box is elsewhere."""
        cameras = store.get_cameras(store.get_column("annotation", "frame")[rows[block]], "Checking")
        projected = store.get_box_geometry(rows[block]).box2d(cameras)
        labeled = store.get_column("annotation", "box2d")[rows[block]]
        overlap_px = np.minimum(projected[:, 2:], labeled[:, 2:]) - np.maximum(projected[:, :2], labeled[:, :2])
        min_sides_px = np.minimum(projected[:, 2:] - projected[:, :2], labeled[:, 2:] - labeled[:, :2])
        # A label may be tighter or looser than the cuboid, so the overlap is relative to the smaller of the two.
        is_mismatch = (overlap_px < 0.5 * min_sides_px - 1).any(axis=1) & (min_sides_px >= 0).all(axis=1)
        return np.column_stack([np.isnan(projected[:, 0]), is_mismatch])

    is_outside, is_mismatch = np.concatenate(map_in_threads(classify_boxes, make_block_slices(len(rows)))).T
    message = "entirely outside the image or behind the camera, so never scored."
    yield "warning", "unseen", message, "annotation", rows[is_outside]
    message = "the labelled 2D box does not cover the projected 3D box, and exports write the labelled one."
    yield "warning", "box2d-mismatch", message, "annotation", rows[is_mismatch]


def _check_tracks(selection: Selection) -> Iterator[RawFinding]:
    store, rows = selection.store, selection.get_row_indices("annotation")
    rows = rows[store.get_column("annotation", "instance")[rows] >= 0]
    rows = rows[np.argsort(store.get_column("annotation", "instance")[rows], kind="stable")]
    frames = store.get_column("annotation", "frame")[rows]
    instances = store.get_column("annotation", "instance")[rows]
    has_predecessor = ~mark_run_starts(instances)
    is_duplicate = has_predecessor & ~mark_run_starts(frames)
    yield (
        "error",
        "track-twice",
        "its track id occurs twice in its frame and class.",
        "annotation",
        np.sort(rows[is_duplicate]),
    )

    if store.is_2d:
        return
    boxes, previous_indices = store.get_box_geometry(rows), np.maximum(np.arange(len(rows)) - 1, 0)
    is_resized = (
        np.abs(boxes.size - boxes.size[previous_indices]) > MAX_SIZE_CHANGE * boxes.size[previous_indices]
    ).any(axis=1)
    message = f"a side differs by over {MAX_SIZE_CHANGE:.0%} from the track's box before."
    yield "warning", "size-change", message, "annotation", np.sort(rows[has_predecessor & is_resized])

    distance_m = _compute_step_lengths_m(store, frames, boxes.center, previous_indices)
    numbers = store.get_column("frame", "number")[frames]
    elapsed = np.maximum(numbers - numbers[previous_indices], 1)
    speed_m_per_frame = np.where(has_predecessor, distance_m / elapsed, np.nan)
    # Compare at offset 2, as one misplaced box causes two consecutive long steps. Very short tracks use offset 1.
    far_speed, near_speed = (
        np.fmax(*(_shift_within_groups(speed_m_per_frame, instances, direction * offset) for direction in (-1, 1)))
        for offset in (2, 1)
    )
    reference_speed = np.where(np.isnan(far_speed), near_speed, far_speed)
    min_distance_m = np.maximum(boxes.size.max(axis=1, initial=0), MIN_JUMP_RANGE_FRACTION * boxes.range_m)
    jumps = (speed_m_per_frame > JUMP_FACTOR * reference_speed) & (distance_m > min_distance_m) & ~is_duplicate
    message = f"it moved over {JUMP_FACTOR} times as fast as before and after."
    yield "warning", "jump", message, "annotation", np.sort(rows[jumps])


def _compute_step_lengths_m(
    store: Store, frames: IntArray, center: FloatArray, previous_indices: IntArray
) -> FloatArray:
    """Return each box's distance from its predecessor, in world coordinates where both camera poses are known."""
    distance_m = norm(center - center[previous_indices])
    if store.has_column("frame", "world_T_camera"):
        poses = store.get_column("frame", "world_T_camera")[frames]
        world_center = rotate(poses[:, 3:], center) + poses[:, :3]
        world_m = norm(world_center - world_center[previous_indices])
        distance_m = np.where(np.isnan(world_m), distance_m, world_m)
    return distance_m


def _shift_within_groups(values: FloatArray, groups: IntArray, offset: int) -> FloatArray:
    indices = np.arange(len(values)) + offset
    is_in_group = (indices >= 0) & (indices < len(values)) & (groups.take(indices, mode="clip") == groups)
    return np.where(is_in_group, values.take(indices, mode="clip"), np.nan)


def _check_images(selection: Selection) -> Iterator[RawFinding]:
    store, frames = selection.store, selection.get_row_indices("frame")
    frames = frames[get_valid_mask(store.get_arrow_column("frame", "image"))[frames]]

    def read_size(frame: int) -> tuple[int, int]:
        path = store.get_image_path(frame) or ""
        try:
            if not os.path.exists(path):
                return 0, 0
            size = image_size(path, apply_exif=Sample(selection, frame).exif_applied)
            return (-1, -1) if is_truncated_image(path) else size
        except LAA3DError:
            return -1, -1

    sizes = [
        size
        for block in show_progress(make_block_slices(len(frames), 2000), "Checking images", unit="block")
        for part in map_in_threads(lambda batch: [*map(read_size, batch.tolist())], np.array_split(frames[block], 8))
        for size in part
    ]
    width, height = np.array(sizes, np.int64).reshape(-1, 2).T
    stored_width, stored_height = (
        store.get_column("frame", f"image_{dimension}")[frames] for dimension in ("width", "height")
    )
    has_wrong_size = (width > 0) & (stored_width > 0) & ((width != stored_width) | (height != stored_height))
    for rule, message, rows in (
        ("image-missing", "the image is missing", frames[width == 0]),
        ("image-unreadable", "the image is truncated or cannot be read", frames[width < 0]),
        ("image-size", "the image's size is not the one stored", frames[has_wrong_size]),
    ):
        example = store.get_image_path(rows[0]) if len(rows) else None
        yield "error", rule, f"{message}, such as {example}", "frame", rows
