"""Label a fixed camera's video from the aircraft's flight log."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike

from laa3d_devkit.errors import LAA3DError, MissingFieldError, log_warning
from laa3d_devkit.geometry import Boxes
from laa3d_devkit.labeling.center_marks import read_marks
from laa3d_devkit.labeling.editing.sequence_buffer import find_unused_track_id
from laa3d_devkit.labeling.editing.type_catalog import AircraftTypeCatalog
from laa3d_devkit.labeling.flight_log.alignment import MIN_CLICKS, Alignment, Clicks, align_log
from laa3d_devkit.labeling.flight_log.reader import FlightLog, read_flight_log
from laa3d_devkit.tables.arrow import make_table
from laa3d_devkit.tables.parsing.parsed_table import TableSpec, read_parsed_table
from laa3d_devkit.tables.schema.column import Column
from laa3d_devkit.tables.schema.records import SCHEMA
from laa3d_devkit.tables.storage.journal import build_aircraft_type_table, get_sequence_slice, read_aircraft_types
from laa3d_devkit.tables.storage.label_tables import Labels, read_labels, replace_annotations
from laa3d_devkit.tables.storage.loading import load_store
from laa3d_devkit.tables.storage.manifest import require_native_dataset
from laa3d_devkit.tables.storage.store import Store
from laa3d_devkit.tables.writer import rewrite_dataset
from laa3d_devkit.utils.arrays import find_first_true
from laa3d_devkit.utils.text import format_count, format_list, format_suggestion
from laa3d_devkit.utils.typing import FloatArray, IntArray, PathLike

_CLICKS = TableSpec(
    {"frame": "integer", "x": "number", "y": "number"}, example_header="frame,x,y", table_description="table of clicks"
)
_CLICK = Column("vector", "", nullable=False, parts=tuple(_CLICKS.column_types))


@dataclass(frozen=True, eq=False, repr=False)
class FlightFit:
    """The alignment and frame counts from `import_flight_log`."""

    sequence: str
    alignment: Alignment
    """`world_T_camera`, `offset_s`, and the residual of each click in `errors_px`."""
    boxes: int
    out_of_view: int
    """Frames that the log covers, with the aircraft outside the image."""
    uncovered: int
    """Frames before or after the log, or in a gap of it."""

    def __repr__(self) -> str:
        fit, used = self.alignment, int(np.isfinite(self.alignment.errors_px).sum())
        east, north, up = fit.world_T_camera.translation
        return (
            f"Residual of {used:,} clicks: median {fit.median_px:.2f} px, most {np.nanmax(fit.errors_px):.2f} px\n"
            f"Clock: the log's time is the video's plus {fit.offset_s:.3f} s (+/- {fit.offset_std_s:.3f} s)\n"
            f"Camera: {east:.2f} m east, {north:.2f} m north, {up:.2f} m up (+/- {fit.position_std_m:.2f} m)\n"
            f"{self.sequence}: {format_count(self.boxes, 'frame')} with the aircraft, "
            f"{self.out_of_view:,} with it out of "
            f"view, {self.uncovered:,} that the log does not cover"
        )


def import_flight_log(
    log: Any,
    root: PathLike,
    clicks: Any = None,
    *,
    axes: str | None = None,
    attitude_axes: str | None = None,
    angle_unit: str | None = None,
    attitude_log: Any = None,
    sequence: str | None = None,
    aircraft_type: str | None = None,
    category: str | None = None,
    size_m: ArrayLike | None = None,
    offset_s: float | None = None,
    max_gap_s: float | None = None,
    max_residual_px: float = 5.0,
    upside_down: bool = False,
    allow_partial: bool = False,
    append: bool = False,
    force: bool = False,
) -> FlightFit:
    """Label a sequence from a flight log and clicked points.

    Args:
        log: The flight log, as a file or an in-memory table.
        root: The dataset directory.
        clicks: A table with the columns frame, x and y. By default, the centers marked in the labeling page.
        axes: "enu" or "ned", unless the log's layout implies it.
        attitude_axes: The attitude's convention, if it differs from `axes`.
        angle_unit: "deg" or "rad", for angles whose unit is not stated.
        attitude_log: A second table that supplies the attitude.
        sequence: The sequence name; optional if there is only one.
        aircraft_type: The type that supplies the class and size.
        category: The class, instead of the type's.
        size_m: Length, width and height, instead of the type's.
        offset_s: Approximate log time minus video time.
        max_gap_s: Longer steps in the log are not interpolated.
        max_residual_px: Maximum median reprojection error.
        upside_down: Accept a camera that is mounted upside down.
        allow_partial: With `append`, accept frames that only the log or only the existing labels cover.
        append: Add this aircraft to existing labels.
        force: Replace existing labels.
    """
    if append and force:
        raise LAA3DError("Choose one: --append adds an aircraft to a sequence's labels, and --force replaces them.")
    if not (max_residual_px > 0 and (max_gap_s is None or max_gap_s > 0) and np.isfinite(offset_s or 0)):
        raise LAA3DError("--max-gap-s and --max-residual-px must be positive, and --offset-s finite.")
    store = load_store(require_native_dataset(root))
    name = _resolve_sequence_name(store, sequence)
    _require_frame_rows(store, name, append or force)
    catalog = AircraftTypeCatalog(store.root, read_aircraft_types(store))
    aircraft = _resolve_aircraft(catalog, aircraft_type, category, size_m)
    flight = read_flight_log(log, axes, attitude_axes, max_gap_s, angle_unit=angle_unit, attitude_source=attitude_log)
    if clicks is None:
        clicks = [{"frame": frame, "x": x, "y": y} for frame, (x, y) in read_marks(store.root, name).items()]
        if not clicks:
            raise LAA3DError(
                f"The sequence {name!r} has no marked centers. Press M in `laa3d label` and click the aircraft, or "
                "give --clicks FILE (clicks=), a table of frame, x, y."
            )
    numbers, clicked = _read_clicks(clicks, store, name)
    alignment = align_log(flight, clicked, offset_s, max_residual_px)
    if alignment.world_T_camera.matrix[2, 1] > 0.5 and not upside_down:
        raise LAA3DError(
            f"The camera fitted to {flight.name} is upside down, so --axes (axes=) is probably wrong. "
            "If the video is upside down, give --upside-down (upside_down=True)."
        )
    fits: list[FlightFit] = []

    def update_labels(current_store: Store) -> Labels:
        frames = _require_frame_rows(current_store, name, append or force)
        if append and not allow_partial:
            _require_equal_coverage(current_store, frames, flight, alignment)
        labels, fit = _build_labels(current_store, name, frames, flight, alignment, aircraft, keep=append)
        fits.append(fit)
        return labels

    rewrite_dataset(store.root, update_labels)
    _warn_about_clicks(numbers, alignment, max_residual_px)
    return fits[0]


def _resolve_sequence_name(store: Store, name: str | None) -> str:
    names = store.get_arrow_column("sequence", "name").to_pylist()
    if name in names or (name is None and len(names) == 1):
        return name or str(names[0])
    raise LAA3DError(
        f"Name the sequence that shows the flight with --sequence (sequence=). {format_suggestion(name or '', names)}"
    )


def _require_frame_rows(store: Store, name: str, may_change: bool) -> IntArray:
    frames = np.r_[get_sequence_slice(store, name)]
    if not may_change and store.get_column("frame", "labelled")[frames].any():
        raise LAA3DError(
            f"{name} has labels already. Add this aircraft with --append (append=True), "
            "or replace them with --force (force=True)."
        )
    if (row := find_first_true(np.isnan(store.get_column("frame", "timestamp")[frames]))) is not None:
        token = store.get_frame_tokens(frames[row : row + 1])[0]
        raise MissingFieldError(f"A flight log needs each frame's time, but {token} has none. Use `laa3d ingest`.")
    return frames


def _resolve_aircraft(
    catalog: AircraftTypeCatalog, name: str | None, category: str | None, size_m: ArrayLike | None
) -> _Aircraft:
    if name is not None:
        type_label = catalog.get_type(name)
        category, size_m = category or type_label.category, type_label.size if size_m is None else size_m
    size = np.asarray(() if size_m is None or isinstance(size_m, str) else size_m, np.float64)
    if not category or size.shape != (3,) or not np.all((size > 0) & np.isfinite(size)):
        raise LAA3DError(
            "A box needs a class and a size. Give --aircraft-type (aircraft_type=), or --category and --size-m LxWxH "
            f"(category=, size_m=(L, W, H)) in positive metres. "
            f"The types are {format_list(catalog.get_category_by_name(), 40)}."
        )
    return _Aircraft(category, size, name, catalog)


@dataclass(frozen=True, eq=False)
class _Aircraft:
    category: str
    size_m: FloatArray
    type_name: str | None
    catalog: AircraftTypeCatalog


def _read_clicks(source: Any, store: Store, name: str) -> tuple[IntArray, Clicks]:
    table = read_parsed_table(source, _CLICK.parts, _CLICKS)
    table.require_columns(_CLICK.parts)
    values, frame_rows = table.read_validated_field("click", _CLICK), get_sequence_slice(store, name)
    numbers, frame_numbers = values[:, 0].astype(np.int64), store.get_column("frame", "number")[frame_rows]
    if (row := find_first_true(~np.isin(numbers, frame_numbers))) is not None:
        table.raise_row_error(
            row, f"{name} has no frame {numbers[row]}. Its frames run from {frame_numbers[0]} to {frame_numbers[-1]}"
        )
    if len(set(numbers)) < MIN_CLICKS:
        raise LAA3DError(f"{table.name} needs clicks in {MIN_CLICKS} or more frames; about 20 give a good fit.")
    frames = frame_rows.start + frame_numbers.searchsorted(numbers)
    cameras, pixels = store.get_cameras(frames, "A flight log"), values[:, 1:]
    if (
        row := find_first_true(np.any((pixels < 0) | (pixels > np.c_[cameras.width, cameras.height]), axis=1))
    ) is not None:
        table.raise_row_error(row, "x and y lie outside the image. Give pixels from its top left corner")
    return numbers, Clicks(store.get_column("frame", "timestamp")[frames], pixels, cameras)


def _require_equal_coverage(store: Store, frames: IntArray, log: FlightLog, fit: Alignment) -> None:
    """Raise if a frame would count as labelled although one aircraft's position in it is unknown."""
    is_labelled = store.get_column("frame", "labelled")[frames]
    is_partial = is_labelled != log.is_covered(store.get_column("frame", "timestamp")[frames] + fit.offset_s)
    if is_labelled.any() and is_partial.any():
        numbers = store.get_column("frame", "number")[frames[is_partial]]
        raise LAA3DError(
            f"Only {log.name} or only the earlier labels cover {format_count(len(numbers), 'frame')} "
            f"({format_list(numbers)}), "
            "which would count as labelled but may omit an aircraft. Bridge short gaps with --max-gap-s or, if the "
            "other aircraft is not visible there, give --allow-partial (allow_partial=True)."
        )


def _build_labels(
    store: Store, name: str, frames: IntArray, log: FlightLog, fit: Alignment, aircraft: _Aircraft, *, keep: bool
) -> tuple[Labels, FlightFit]:
    times_s = store.get_column("frame", "timestamp")[frames] + fit.offset_s
    covered = log.is_covered(times_s)
    rows, camera_T_body = np.flatnonzero(covered), fit.world_T_camera.inverse() @ log.get_poses(times_s[covered])
    boxes = Boxes(camera_T_body.translation, aircraft.size_m, camera_T_body.rotation)
    is_visible = boxes.size_px(store.get_cameras(frames[rows], "A flight log")) > 0
    boxes, box_count = boxes[is_visible], int(is_visible.sum())

    sequence = store.find_sequence_index(name)
    used_ids = (
        store.get_column("instance", "track_id")[:-1][store.get_column("instance", "sequence") == sequence]
        if keep
        else ()
    )
    track_id = find_unused_track_id(used_ids)
    identity = {"category": aircraft.category, "track_id": track_id, "aircraft_type": aircraft.type_name}
    annotation = make_table(
        frame=rows[is_visible],
        center=boxes.center,
        size=boxes.size,
        rotation=boxes.rotation,
        **{field: pa.repeat(pa.scalar(value, pa.string()), box_count) for field, value in identity.items()},
    )
    # Each log has its own origin, and existing labels use the first log's world frame.
    has_poses = keep and not np.isnan(store.get_column("frame", "world_T_camera")[frames]).all()
    keep_mask = keep & store.get_column("frame", "labelled")[frames]
    frame = make_table(
        labelled=covered | keep_mask,
        world_T_camera=None if has_poses else np.tile(fit.world_T_camera.vector, (len(frames), 1)),
    )
    tags = dict(store.get_python_values("sequence", "tags", np.array([sequence]))[0] or ())
    tags[f"flight log {track_id}"] = (
        f"clock offset {fit.offset_s:.3f} s, residual {fit.median_px:.2f} px, origin {log.origin}"
    )
    sequence_table = make_table(
        name=[name], reviewed=[False], tags=pa.array([list(tags.items())], SCHEMA["sequence"]["tags"].type)
    )
    new = Labels(
        frame, annotation, sequence_table, build_aircraft_type_table(aircraft.catalog.import_type(aircraft.type_name))
    )
    report = FlightFit(name, fit, box_count, len(rows) - box_count, len(frames) - len(rows))
    return replace_annotations(read_labels(store), frames, new, keep=keep), report


def _warn_about_clicks(numbers: IntArray, fit: Alignment, max_residual_px: float) -> None:
    if len(unused := numbers[np.isnan(fit.errors_px)]):
        log_warning(f"The log does not cover the clicks in these frames, so they were not used: {format_list(unused)}.")
    if len(outliers := numbers[fit.errors_px > 3 * max_residual_px]):
        log_warning(f"The clicks in these frames lie far from the flight, and hardly count: {format_list(outliers)}.")
