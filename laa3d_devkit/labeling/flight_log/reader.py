"""Read an aircraft's poses from a flight log into an east-north-up (ENU) world frame."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from laa3d_devkit.errors import LAA3DError, log_warning
from laa3d_devkit.geometry import Transform, interpolate_poses, rotations
from laa3d_devkit.geometry.vectors import norm, stack_components
from laa3d_devkit.labeling.flight_log.layouts import ANGLES, GENERIC_LAYOUT, GEODETIC, LOCAL, QUATERNION
from laa3d_devkit.labeling.flight_log.table import LogTable, read_log_table
from laa3d_devkit.tables.parsing.parsed_table import ParsedTable
from laa3d_devkit.utils.arrays import find_first_true
from laa3d_devkit.utils.imports import import_optional
from laa3d_devkit.utils.text import format_count
from laa3d_devkit.utils.typing import BoolArray, FloatArray

_ENU_R_NED, _FRD_R_FLU = np.array([0, 1, 1, 0]) / np.sqrt(2), np.array([0.0, 1, 0, 0])
_MAX_SPEED_MPS = 350
_MAX_ATTITUDE_GAP_S = 2.5  # between two attitudes, unless the positions are as sparse
_HELD_POSITION_STEP_S = 0.25  # longer than the interval between fixes, and shorter than a gap


@dataclass(frozen=True, eq=False)
class FlightLog:
    """Poses at ascending times. The rotation is NaN where the attitude is missing."""

    name: str
    times_s: FloatArray
    world_T_body: Transform
    max_gap_s: float
    origin: str
    """A description of the world origin."""
    attitudes: FlightLog | None = None
    """The attitude samples, if their times differ from `times_s`."""

    def is_covered(self, times_s: FloatArray) -> BoolArray:
        """Return whether each of `times_s` is within the log and outside its gaps."""
        after = np.clip(self.times_s.searchsorted(times_s), 1, len(self.times_s) - 1)
        start_s, end_s = self.times_s[after - 1], self.times_s[after]
        return (start_s <= times_s) & (times_s <= end_s) & (end_s - start_s <= self.max_gap_s)

    def interpolate_positions(self, times_s: FloatArray) -> FloatArray:
        """Return (..., 3) positions at `times_s`, interpolated across gaps and clamped at the ends."""
        return stack_components(*(np.interp(times_s, self.times_s, axis) for axis in self.world_T_body.translation.T))

    def get_poses(self, times_s: FloatArray) -> Transform:
        """Return `world_T_body` at `times_s`, which the log must cover."""
        poses = interpolate_poses(self.times_s, self.world_T_body, times_s)
        if self.attitudes is None:
            return poses
        rotation, has_attitude = np.full((len(times_s), 4), np.nan), self.attitudes.is_covered(times_s)
        rotation[has_attitude] = self.attitudes.get_poses(times_s[has_attitude]).rotation
        return Transform(rotation, poses.translation)


def read_flight_log(
    source: Any,
    axes: str | None = None,
    attitude_axes: str | None = None,
    max_gap_s: float | None = None,
    *,
    angle_unit: str | None = None,
    attitude_source: Any = None,
) -> FlightLog:
    """Read a table in a file or in memory. A row without a time or a valid position is left out.

    Args:
        source: The log, in one of `LOG_LAYOUTS` or the TUM format.
        axes: "enu" or "ned", unless the layout implies it.
        attitude_axes: The attitude's convention, if it differs from `axes`.
        max_gap_s: A longer step is a gap. By default, the larger of 0.5 s and 2.5 median steps.
        angle_unit: "deg" or "rad", for angles whose unit is not stated.
        attitude_source: A second log on the same clock, which supplies the attitude.
    """
    table = read_log_table(source, angle_unit)
    parsed, times_s, local = table.parsed, _get_times_s(table), table.get_values(LOCAL)
    raw_positions = table.get_values(GEODETIC) if local is None else local
    assert raw_positions is not None
    is_selected = table.get_first_instance_mask()
    usable = is_selected & table.get_valid_mask() & ~np.isnan(times_s) & ~np.isnan(raw_positions).any(axis=1)
    usable &= local is not None or raw_positions[:, :2].any(axis=1)  # receivers log 0, 0 until they have a fix
    if len(invalid_rows := np.flatnonzero(is_selected & ~usable)) and usable.any():
        log_warning(
            f"{parsed.format_location(invalid_rows[0])}: no time or no position. "
            f"Left out: {format_count(len(invalid_rows), 'such row')}."
        )
    rows = np.flatnonzero(usable)
    rows = rows[~_find_repeated_rows(table, times_s[rows], raw_positions[rows])]
    if len(rows) < 2:
        raise LAA3DError(f"{parsed.name} has fewer than two rows with a time and a position. Export the entire flight.")
    attitude_table = (
        table if attitude_source is None else read_log_table(attitude_source, angle_unit, attitude_only=True)
    )
    attitude_times_s, attitudes = _get_times_s(attitude_table), _read_attitudes(attitude_table, attitude_axes or axes)
    row_attitudes = attitudes[rows] if attitude_source is None else np.full((len(rows), 4), np.nan)
    parsed, times_s = parsed.take_rows(rows, parsed.columns), times_s[rows]
    steps_s = np.diff(times_s)
    if (row := find_first_true(steps_s <= 0)) is not None:
        past_midnight = -86_400 < steps_s[row] < -80_000
        hint = "Past midnight, times need their dates" if past_midnight else "Sort the rows, and keep every decimal"
        parsed.raise_row_error(row + 1, f"the time is not later than the one before. {hint}")
    if steps_s.sum() < 1:
        raise LAA3DError(
            f"{parsed.name} lasts under a second. If its times are a spreadsheet's days, name the column time_days."
        )

    if local is None:
        positions, origin = _geodetic_to_enu(parsed, raw_positions[rows])
    else:
        is_ned = _resolve_axes(table, axes, "x, y and z") == "ned"
        positions = raw_positions[rows][:, [1, 0, 2]] * [1, 1, -1] if is_ned else raw_positions[rows]
        origin = "the log's own"
    if (row := find_first_true(norm(np.diff(positions, axis=0)) > _MAX_SPEED_MPS * np.maximum(steps_s, 1))) is not None:
        parsed.raise_row_error(
            row + 1, f"the position leaps at over {_MAX_SPEED_MPS} m/s. Remove the row, or fix the units"
        )
    if max_gap_s is None:
        max_gap_s = _compute_default_gap_s(times_s)
    attitude_rows = np.flatnonzero(
        ~np.isnan(attitudes[:, 0] + attitude_times_s) & attitude_table.get_first_instance_mask()
    )
    unique_times_s, first = np.unique(attitude_times_s[attitude_rows], return_index=True)
    attitude_log = None
    if len(unique_times_s) > 1 and (attitude_source is not None or not np.array_equal(unique_times_s, times_s)):
        gap_s = max(max_gap_s, min(_compute_default_gap_s(unique_times_s), _MAX_ATTITUDE_GAP_S))
        attitude_log = FlightLog(
            parsed.name, unique_times_s, Transform(attitudes[attitude_rows[first]], np.zeros(3)), gap_s, origin
        )
        if missing_attitude_count := int(np.sum(np.isnan(row_attitudes[:, 0]) & ~attitude_log.is_covered(times_s))):
            log_warning(
                f"{parsed.name} has no attitude round {format_count(missing_attitude_count, 'row')}, "
                "so boxes there have no rotation."
            )
    if attitude_source is not None and (attitude_log is None or not attitude_log.is_covered(times_s).any()):
        raise LAA3DError(
            f"{attitude_table.parsed.name} has no attitude at the times of {parsed.name}. "
            "Give --attitude-log (attitude_log=) a log of the same flight, on the same clock."
        )
    if not len(attitude_rows) and table.layout is not GENERIC_LAYOUT:
        log_warning(f"{parsed.name} has no full attitude, so boxes have no rotation. --attitude-log can supply one.")
    return FlightLog(parsed.name, times_s, Transform(row_attitudes, positions), max_gap_s, origin, attitude_log)


def _get_times_s(table: LogTable) -> FloatArray:
    times_s = table.get_values(["time"])
    assert times_s is not None
    return times_s[:, 0]


def _find_repeated_rows(table: LogTable, times_s: FloatArray, positions: FloatArray) -> BoolArray:
    """Return whether each row repeats the previous row, a vendor's rounded time, or a held position."""
    is_same_time = np.diff(times_s, prepend=np.nan) == 0
    is_same_position = np.all(np.diff(positions, axis=0, prepend=np.nan) == 0, axis=1)
    if table.layout is GENERIC_LAYOUT:
        return np.asarray(is_same_time & is_same_position)
    if not table.layout.holds_positions:
        return np.asarray(is_same_time)
    # The height may come from a faster sensor. A hovering aircraft keeps one row for each interval.
    is_repeated = np.all(np.diff(positions[:, :2], axis=0, prepend=np.nan) == 0, axis=1)
    intervals = (times_s - np.maximum.accumulate(np.where(is_repeated, -np.inf, times_s))) // _HELD_POSITION_STEP_S
    return np.asarray(is_same_time | (is_repeated & (np.diff(intervals, prepend=np.nan) == 0)))


def _compute_default_gap_s(times_s: FloatArray) -> float:
    return max(0.5, 2.5 * float(np.median(np.diff(times_s))))


def _resolve_axes(table: LogTable, axes: str | None, quantity: str) -> str:
    parsed, layout = table.parsed, table.layout
    axes = axes or layout.axes
    if layout.axes not in (None, str(axes).casefold()) and not layout.allows_other_axes:
        raise LAA3DError(
            f"{parsed.name} has the {layout.name} layout, whose axes are {layout.axes}, not {axes}. "
            "Leave out --axes and --attitude-axes (axes=, attitude_axes=)."
        )
    if str(axes).casefold() not in ("enu", "ned"):
        raise LAA3DError(
            f"{parsed.name} does not say how to read its {quantity}. Give --axes enu (axes=) for east, north, "
            f"up, as in "
            "ROS, or --axes ned for north, east, down, as in PX4 and ArduPilot."
        )
    return str(axes).casefold()


def _geodetic_to_enu(parsed: ParsedTable, geodetic: FloatArray) -> tuple[FloatArray, str]:
    if (row := find_first_true(np.any(np.abs(geodetic[:, :2]) > [90, 360], axis=1))) is not None:
        parsed.raise_row_error(
            row, "latitude and longitude are {:g} and {:g}. Give them in degrees".format(*geodetic[row])
        )
    origin = "latitude {:.8f}, longitude {:.8f}, height {:.3f} m".format(*geodetic[0])
    return stack_components(*import_optional("pymap3d", "labeling").geodetic2enu(*geodetic.T, *geodetic[0])), origin


def _read_attitudes(table: LogTable, axes: str | None) -> FloatArray:
    """Return `world_R_body` (N, 4). A NED log's body frame is forward-right-down; an ENU log's is the devkit's."""
    quaternions, angles_rad = table.get_values(QUATERNION), table.get_values(ANGLES)
    if angles_rad is not None:
        quaternions = rotations.xyz_rad_to_quaternion(angles_rad)
    if quaternions is None:
        return np.full((table.parsed.row_count, 4), np.nan)
    quaternions = np.where(norm(quaternions)[:, None] > 0, quaternions, np.nan)
    if _resolve_axes(table, axes, "attitude") == "enu":
        return quaternions
    return rotations.multiply(_ENU_R_NED, rotations.multiply(quaternions, _FRD_R_FLU))
