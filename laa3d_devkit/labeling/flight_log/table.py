"""A flight log's columns, matched to a `LogLayout` and converted to seconds, meters, radians and geodetic degrees."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from laa3d_devkit.errors import LAA3DError, log_warning
from laa3d_devkit.labeling.flight_log.layouts import (
    ANGLES,
    GENERIC_LAYOUT,
    GEODETIC,
    LOCAL,
    LOG_LAYOUTS,
    QUATERNION,
    LogLayout,
)
from laa3d_devkit.sim.motion.recorded import read_tum_rows
from laa3d_devkit.tables.arrow import Arrow, Table, make_table
from laa3d_devkit.tables.parsing.parsed_table import ParsedTable, TableSpec, parse_table
from laa3d_devkit.tables.parsing.readers import RowLocator, format_row_index, read_table_file, to_arrow_table
from laa3d_devkit.utils.arrays import find_first_true
from laa3d_devkit.utils.files import resolve_path, translate_read_errors
from laa3d_devkit.utils.text import format_list
from laa3d_devkit.utils.typing import BoolArray, FloatArray

# The factor of each unit, by quantity. The first unit is the default.
_UNIT_FACTORS: dict[str, dict[str, float]] = {
    "time": {"s": 1, "ms": 1e-3, "us": 1e-6, "ns": 1e-9, "days": 86_400},
    **{name: {"m": 1, "ft": 0.3048, "dm": 0.1, "cm": 0.01, "mm": 1e-3} for name in (*LOCAL, "height")},
    **{name: {"deg": 1, "dege7": 1e-7, "rad": 180 / math.pi} for name in GEODETIC[:2]},
    **{name: {"deg": math.pi / 180, "rad": 1} for name in ANGLES},
    **{name: {"": 1} for name in (*QUATERNION, "validity", "instance")},
}
_UNIT_PATTERNS = {
    "s": "s|secs?|seconds?|utc",
    "ms": "ms|msec|milliseconds?",
    "us": "[u\N{GREEK SMALL LETTER MU}]s|usec|microseconds?",
    "ns": "ns|nsec|nanoseconds?",
    "m": "m|meters?|metres?",
    "ft": "ft|feet",
    "deg": "deg|degrees?",
    "rad": "rad|radians?",
    **{unit: unit for unit in ("days", "dm", "cm", "mm", "dege7")},
}
_TABLE_SPEC = TableSpec({name: "time" if name == "time" else "number" for name in _UNIT_FACTORS}, str)
_EXAMPLE_HEADER = "time_s,latitude,longitude,height_m or time_s,x,y,z"
_TUM_COLUMNS = ("time", *LOCAL, "qx", "qy", "qz", "qw")
_TUM_START = re.compile(r"(?P<comments>(?: *(?:#.*)?\r?\n)*) *(?:[-+.\deE]+ +){7}[-+.\deE]+\s")


@dataclass(frozen=True)
class _Column:
    index: int
    name: str
    unit: str
    """`?` if neither the name nor the layout states it."""


@dataclass(frozen=True, eq=False)
class LogTable:
    """A parsed table whose columns are named by quantity."""

    parsed: ParsedTable
    layout: LogLayout
    columns: dict[str, _Column]

    def get_values(self, quantities: Sequence[str]) -> FloatArray | None:
        """Return (N, k) converted values, or None unless each of `quantities` has a column."""
        if not all(name in self.columns for name in quantities):
            return None
        values = self.parsed.stack_columns(quantities) * [
            _UNIT_FACTORS[name][self.columns[name].unit] for name in quantities
        ]
        if (row := find_first_true(np.isinf(values).any(axis=1))) is not None:
            self.parsed.raise_row_error(
                row, f"{quantities[np.isinf(values[row]).argmax()]} is infinite. Leave the cell empty"
            )
        return values

    def get_first_instance_mask(self) -> BoolArray:
        """Return whether each row belongs to the sensor with the lowest instance number."""
        instances = np.nan_to_num(self.parsed.stack_columns(["instance"])[:, 0])
        return np.asarray(instances == instances.min(initial=np.inf))

    def get_valid_mask(self) -> BoolArray:
        """Return whether the logger marks each row's position as valid."""
        column = self.columns.get("validity")
        minimum = 0 if column is None else dict(self.layout.validity)[_split_unit(column.name)[0]]
        return np.asarray(~(self.parsed.stack_columns(["validity"])[:, 0] < minimum))


def read_log_table(source: Any, angle_unit: str | None, *, attitude_only: bool = False) -> LogTable:
    """Read a table from a file or from memory, in the first layout whose required columns it has.

    Args:
        source: A path, or a table in memory.
        angle_unit: "deg" or "rad", for angles whose unit neither the name nor the layout states.
        attitude_only: Require a time and an attitude instead of a time and a position.
    """
    if angle_unit not in (None, *_UNIT_FACTORS["yaw"]):
        raise LAA3DError(f"--angle-unit (angle_unit=) must be deg or rad, not {angle_unit!r}.")
    table, name, locate_row = _load_table(source)
    groups = (QUATERNION, ANGLES) if attitude_only else (LOCAL, GEODETIC)
    errors = []
    for layout in (layout for layout in LOG_LAYOUTS if _has_signature(table, layout)):
        columns = _match_columns(table, name, layout)
        missing = min(
            ([required for required in ("time", *group) if required not in columns] for group in groups), key=len
        )
        if not missing:
            break
        errors.append(
            f"{name} has no column for {format_list(missing)}, read in the {layout.name} layout. Its columns are "
            f"{format_list(table.schema.names, 40)}. Export the {'attitude' if attitude_only else 'position'} log, or "
            f"rename columns to {'time_s,qw,qx,qy,qz' if attitude_only else _EXAMPLE_HEADER}."
        )
    else:
        raise LAA3DError(errors[0] if errors else f"{name} has no columns. Name them {_EXAMPLE_HEADER}.")

    if layout is GENERIC_LAYOUT:
        _check_generic_columns(table, name, columns)
    for group in (LOCAL, GEODETIC, QUATERNION, ANGLES):
        is_redundant = group is ANGLES and all(required in columns for required in QUATERNION)
        if is_redundant or not all(required in columns for required in group):
            columns = {quantity: column for quantity, column in columns.items() if quantity not in group}
    for quantity, column in columns.items():
        if column.unit == "?" and quantity in ANGLES and angle_unit:
            columns[quantity] = _Column(column.index, column.name, angle_unit)
        elif column.unit == "?" and quantity in ANGLES:
            raise LAA3DError(
                f"{name}: {column.name} may be degrees or radians. Give --angle-unit deg or rad (angle_unit=), "
                f"or name the column {quantity}_deg or {quantity}_rad."
            )
        elif column.unit == "?":
            units = list(_UNIT_FACTORS[quantity])
            raise LAA3DError(
                f"{name}: the unit of {column.name} varies among {layout.name} logs. Put it in the column's name, "
                f"as in '{column.name} ({units[0]})'. The units are {format_list(units)}."
            )
    selected = pa.Table.from_arrays([table.column(column.index) for column in columns.values()], list(columns))
    return LogTable(parse_table(selected, columns, name, locate_row, spec=_TABLE_SPEC), layout, columns)


def _load_table(source: Any) -> tuple[Table, str, RowLocator]:
    if not isinstance(source, str | os.PathLike):
        return to_arrow_table(source), "The table", format_row_index
    path = resolve_path(source)
    if _is_tum_file(path):
        rows = read_tum_rows(path)
        line_numbers, values = list(rows), np.array(list(rows.values()))
        table = make_table(**dict(zip(_TUM_COLUMNS, values.T, strict=True)))
        return table, str(source), lambda row: f"line {line_numbers[row]}"
    table, locate_row = read_table_file(path, _is_log_column, _EXAMPLE_HEADER, "flight log", errors="replace")
    return table, str(source), locate_row


def _is_tum_file(path: Path) -> bool:
    """Return whether the first data line has 8 numbers with spaces between them, and no header gives another order."""
    if path.suffix.lower() not in (".txt", ".tum"):
        return False
    with translate_read_errors(path), path.open(encoding="utf-8-sig", errors="replace") as file:
        match = _TUM_START.match(file.read(65_536))
    return match is not None and not re.search(r"q_?w.*q_?x", match["comments"].casefold())


def _normalize_name(name: str) -> str:
    without_range = re.sub(r"\[-?\d+[;,]\d+\]", "", name)  # DatCon writes [degrees [-180;180]]
    return "_".join(re.findall(r"[^\W_]+", without_range.casefold().replace("°", "_deg")))


@lru_cache(maxsize=4096)
def _split_unit(name: str) -> tuple[str, str | None]:
    """Split a column's name: `Altitude (feet)` gives `altitude` and `ft`, and `TimeUS` gives `time` and `us`."""
    normalized = re.sub(r"time(us|ms)$", r"time_\1", _normalize_name(name))
    stem, _, suffix = normalized.rpartition("_")
    unit = next((unit for unit, pattern in _UNIT_PATTERNS.items() if re.fullmatch(pattern, suffix)), None)
    return (stem, unit) if stem and unit else (normalized, None)


def _get_patterns(layout: LogLayout) -> dict[str, list[str]]:
    quantities = {"time": layout.time, "validity": " ".join(dict(layout.validity)), "instance": layout.instance}
    groups = {GEODETIC: layout.geodetic, LOCAL: layout.local, ANGLES: layout.angles, QUATERNION: layout.quaternion}
    for names, patterns in groups.items():
        quantities |= dict(zip(names, patterns, strict=False))
    return {quantity: patterns.split() for quantity, patterns in quantities.items()}


_COLUMN_STEM_PATTERN = re.compile(
    "|".join(
        pattern.partition("@")[0]
        for layout in LOG_LAYOUTS
        for quantity, patterns in _get_patterns(layout).items()
        if quantity not in ("validity", "instance")
        for pattern in patterns
    )
)


def _is_log_column(name: str) -> bool:
    # A long cell is an entire line that was split at the wrong delimiter.
    return len(name) < 200 and bool(_COLUMN_STEM_PATTERN.fullmatch(_split_unit(name)[0]))


def _has_signature(table: Table, layout: LogLayout) -> bool:
    names = [_normalize_name(name) for name in table.schema.names]
    return any(re.fullmatch(layout.signature, name) for name in names) and all(
        re.fullmatch(r"\s*-?\d+([.,]0*)?\s*", str(value))
        for name, column in zip(names, table.columns, strict=True)
        if name and re.fullmatch(layout.integer_columns, name)
        for value in column.drop_null()[-20:].to_pylist()
    )


def _match_columns(table: Table, table_name: str, layout: LogLayout) -> dict[str, _Column]:
    """Return the preferred column of each quantity that `table` has."""
    names, selected = table.schema.names, {}
    for quantity, patterns in _get_patterns(layout).items():
        factors, candidates = _UNIT_FACTORS[quantity], []
        for pattern, _, default_unit in (pattern.partition("@") for pattern in patterns):
            matches = [
                (index, stem, unit)
                for index, (stem, unit) in enumerate(map(_split_unit, names))
                if re.fullmatch(pattern, stem) and (unit is None or unit in factors)
            ]
            # A vendor may export one quantity twice, such as formatted text beside a number with a unit.
            if len(matches if layout is GENERIC_LAYOUT else {stem for _, stem, _ in matches}) > 1:
                raise LAA3DError(
                    f"{table_name} has {len(matches)} columns for the {quantity}: "
                    f"{format_list(repr(names[index].strip()) for index, *_ in matches)}. Remove or rename all but one."
                )
            for index, _, unit in sorted(matches, key=lambda match: match[2] is None):
                candidates.append(_Column(index, names[index].strip(), unit or default_unit or next(iter(factors))))
        if candidates:
            selected[quantity] = min(
                candidates, key=lambda column: (_is_unset(table.column(column.index), quantity), column.unit == "?")
            )
    return selected


def _is_unset(column: Arrow, quantity: str) -> bool:
    """Return whether a column is empty, or is a clock that never advances."""
    return len(column.drop_null().unique()) < 2 if quantity == "time" else bool(column.null_count == len(column))


def _check_generic_columns(table: Table, table_name: str, columns: dict[str, _Column]) -> None:
    def format_names(quantities: Sequence[str]) -> str:
        return format_list(columns[quantity].name for quantity in quantities if quantity in columns)

    if all(quantity in columns for quantity in (*LOCAL, *GEODETIC)):
        raise LAA3DError(
            f"{table_name} has two positions: {format_names(LOCAL)} and {format_names(GEODETIC)}. Remove or rename one."
        )
    has_attitude = any(all(quantity in columns for quantity in group) for group in (ANGLES, QUATERNION))
    if not has_attitude and columns.keys() & {*ANGLES, *QUATERNION}:
        raise LAA3DError(
            f"{table_name} has {format_names(ANGLES + QUATERNION)}, but an attitude is roll, pitch and yaw, or qw, qx, "
            "qy and qz. Add the other columns, or remove these."
        )
    used = {column.index for column in columns.values()}
    if unused := [name for index, name in enumerate(table.schema.names) if index not in used and name.strip()]:
        log_warning(f"{table_name}: these columns are not used: {format_list(unused, 30)}.")
