"""Detect labels that pass the schema but are implausible: duplicate rows, and lengths in the wrong unit."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from laa3d_devkit.errors import LAA3DError
from laa3d_devkit.geometry.vectors import norm
from laa3d_devkit.tables.arrow import dictionary_encode, to_numpy
from laa3d_devkit.tables.schema.records import SCHEMA
from laa3d_devkit.tables.storage.label_tables import Labels, format_row_location
from laa3d_devkit.tables.validation.names import SKIP_CHECKS_OPTION
from laa3d_devkit.utils.arrays import mark_run_starts
from laa3d_devkit.utils.typing import AnyArray, BoolArray, FloatArray, IntArray

MIN_SIDE_M, MAX_SIDE_M = 0.003, 150.0
"""Limits of a box's longest side. The largest airplanes span under 120 m."""
MAX_SIDE_BY_CATEGORY_M = {"drone": 25.0, "uav": 45.0} | dict.fromkeys(
    ("mav", "quadcopter", "quadrotor", "multirotor", "multicopter", "bird"), 9.0
)
MIN_FOCAL_LENGTH_RATIO = 0.125
"""The lower limit of fx over the image width: a field of view of 152 degrees. Fisheye lenses have over 0.2."""
FAR_RANGE_M, MAX_RANGE_M = 1000.0, 300_000.0
MIN_APPARENT_SIZE_PX = 1.0
MIN_SYSTEMATIC_FRACTION = 0.4
"""The fraction of boxes at which a condition that is legitimate for single boxes is reported as an error."""
_MIN_BOXES_PER_SEQUENCE = 10
_ASSUMED_FOCAL_LENGTH_PX = 10_000.0  # for frames without intrinsics: a long lens, so that no real box is too small


@dataclass(frozen=True, eq=False)
class LabelIssue:
    """The rows of one table of `Labels` that break one rule. `message` gives the values of the first."""

    rule: str
    table: str
    rows: IntArray
    message: str


def find_label_issues(labels: Labels) -> Iterator[LabelIssue]:
    """Yield the issues of `labels`, which must have passed `build_tables`."""
    yield from _find_focal_length_issues(labels)
    for table in ("annotation", "aircraft_type"):
        if getattr(labels, table):
            yield from _find_size_issues(labels, table)
    if labels.annotation:
        yield from _find_position_issues(labels)
        yield from _find_duplicates(labels)


def require_plausible_labels(labels: Labels) -> None:
    """Raise `LAA3DError` for the first issue of `labels`."""
    for issue in find_label_issues(labels):
        raise LAA3DError(
            f"{format_row_location(labels, issue.table, int(issue.rows[0]))}: {issue.message} Rows affected: "
            f"{len(issue.rows):,} "
            f"of {len(getattr(labels, issue.table)):,}. If the labels are correct, pass {SKIP_CHECKS_OPTION}."
        )


def _read_numbers(labels: Labels, table: str, field: str) -> AnyArray:
    rows, column_type = getattr(labels, table), SCHEMA[table][field].type
    is_present = field in rows.schema.names and rows[field].null_count < len(rows)
    return to_numpy(rows[field].cast(column_type) if is_present else pa.nulls(len(rows), column_type))


def _read_names(labels: Labels, table: str, field: str) -> tuple[IntArray, list[str]]:
    rows = getattr(labels, table)
    return dictionary_encode(rows[field]) if field in rows.schema.names else (np.full(len(rows), -1), [])


def _read_max_dimensions_m(labels: Labels, table: str) -> FloatArray:
    length_m, width_m, height_m = _read_numbers(labels, table, "size").T
    return np.asarray(np.maximum(np.maximum(length_m, width_m), height_m))


def _find_focal_length_issues(labels: Labels) -> Iterator[LabelIssue]:
    fx, fy, cx, cy, width, height = (
        _read_numbers(labels, "frame", field) for field in ("fx", "fy", "cx", "cy", "image_width", "image_height")
    )
    is_normalized = (cx > 0) & (cx <= 1) & (cy > 0) & (cy <= 1) & np.where(width > 0, width > 16, fx < 100)
    if len(rows := np.flatnonzero(is_normalized)):
        message = (
            f"fx is {fx[rows[0]]:g} and cx is {cx[rows[0]]:g}, which seem to be normalized by the image size. "
            "Give pixels: multiply fx and cx by the image width, and fy and cy by its height."
        )
        yield LabelIssue("unit", "frame", rows, message)
    width, height = np.where(width > 0, width, 2 * cx), np.where(height > 0, height, 2 * cy)
    is_short = (fx < MIN_FOCAL_LENGTH_RATIO * width) | (fy < MIN_FOCAL_LENGTH_RATIO * height)
    if len(rows := np.flatnonzero(is_short & ~is_normalized)):
        row = rows[0]
        message = (
            f"fx is {fx[row]:g} and fy is {fy[row]:g} for an image of {width[row]:g}x{height[row]:g}, so they seem to "
            "be in millimeters or normalized. Give pixels: the focal length in mm times the image width in pixels, "
            "divided by the sensor width in mm."
        )
        yield LabelIssue("unit", "frame", rows, message)


def _find_size_issues(labels: Labels, table: str) -> Iterator[LabelIssue]:
    longest_m = _read_max_dimensions_m(labels, table)
    codes, categories = _read_names(labels, table, "category")
    limits_m = np.array([MAX_SIDE_BY_CATEGORY_M.get(name.casefold(), MAX_SIDE_M) for name in (*categories, "")])[codes]
    if len(rows := np.flatnonzero(longest_m > limits_m)):
        message = (
            f"the longest side is {longest_m[rows[0]]:g}, over the limit of {limits_m[rows[0]]:g} m for its class. "
            "length, width and height seem to be in millimeters or centimeters. Give meters."
        )
        yield LabelIssue("unit", table, rows, message)
    if len(rows := np.flatnonzero(longest_m < MIN_SIDE_M)):
        message = (
            f"the longest side is {longest_m[rows[0]]:g} m. length, width and height seem to be in kilometers, or in "
            "meters where the format has millimeters. Convert them."
        )
        yield LabelIssue("unit", table, rows, message)


def _keep_systematic(suspect: BoolArray, sequences: IntArray) -> BoolArray:
    """Return `suspect` where it covers `MIN_SYSTEMATIC_FRACTION` of all boxes, or of the boxes of one sequence."""
    if not suspect.any() or suspect.mean() >= MIN_SYSTEMATIC_FRACTION:
        return suspect
    min_counts = np.maximum(MIN_SYSTEMATIC_FRACTION * np.bincount(sequences), _MIN_BOXES_PER_SEQUENCE)
    return np.asarray(suspect & (np.bincount(sequences, suspect) >= min_counts)[sequences])


def _find_position_issues(labels: Labels) -> Iterator[LabelIssue]:
    frames = _read_numbers(labels, "annotation", "frame")
    sequences = _read_names(labels, "frame", "sequence")[0][frames]
    range_m = norm(_read_numbers(labels, "annotation", "center"))
    longest_m = _read_max_dimensions_m(labels, "annotation")
    focal_px = np.nan_to_num(_read_numbers(labels, "frame", "fx"), nan=_ASSUMED_FOCAL_LENGTH_PX)[frames]
    is_invisible = (range_m > FAR_RANGE_M) & (focal_px * longest_m < MIN_APPARENT_SIZE_PX * range_m)
    is_outlier = (range_m > MAX_RANGE_M) | (
        is_invisible & (focal_px * longest_m < 0.1 * MIN_APPARENT_SIZE_PX * range_m)
    )
    if len(rows := np.flatnonzero(_keep_systematic(is_invisible, sequences) | is_outlier)):
        row = rows[0]
        message = (
            f"a box of {longest_m[row]:g} m at a range of {range_m[row]:,.0f} cannot be seen in the image. "
            "x, y and z seem to be in millimeters or centimeters. Give meters."
        )
        yield LabelIssue("unit", "annotation", rows, message)
    if len(rows := np.flatnonzero(_keep_systematic((range_m > 0) & (range_m < 0.1 * longest_m), sequences))):
        message = (
            f"a box of {longest_m[rows[0]]:g} m at a range of {range_m[rows[0]]:g} m encloses the camera. x, y and z "
            "seem to be in kilometers, or in meters where the format has millimeters. Convert them."
        )
        yield LabelIssue("unit", "annotation", rows, message)


def _get_duplicate_mask(columns: list[AnyArray]) -> BoolArray:
    order, repeats = np.lexsort(columns), np.empty(len(columns[0]), bool)
    repeats[order] = ~mark_run_starts(*(column[order] for column in columns))
    return repeats


def _find_duplicates(labels: Labels) -> Iterator[LabelIssue]:
    frames, center = (_read_numbers(labels, "annotation", field) for field in ("frame", "center"))
    if np.isnan(center[0, 0]):  # a 2D dataset
        center = _read_numbers(labels, "annotation", "box2d")
    hashes = np.sort(center[:, 0] + np.e * center[:, 1] + np.pi * center[:, 2] + np.euler_gamma * frames)
    if not np.any(hashes[1:] == hashes[:-1]):  # avoids the sort by twelve columns
        return
    size, rotation = (np.nan_to_num(_read_numbers(labels, "annotation", field)) for field in ("size", "rotation"))
    columns = [frames, *center.T, *size.T, *rotation.T, _read_names(labels, "annotation", "category")[0]]
    repeats = _get_duplicate_mask([*columns, _read_names(labels, "annotation", "track_id")[0]])
    # Some formats number tracks by row, so that repeated rows have distinct track ids.
    if (same_boxes := _get_duplicate_mask(columns)).sum() > 1:
        repeats |= _keep_systematic(same_boxes, _read_names(labels, "frame", "sequence")[0][frames])
    if len(rows := np.flatnonzero(repeats)):
        message = (
            "the box is a duplicate: its frame has the same class, position, size and rotation twice. "
            "Remove the repeated rows; a file may have been concatenated or added twice."
        )
        yield LabelIssue("duplicate", "annotation", rows, message)
