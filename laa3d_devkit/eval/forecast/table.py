"""Read a forecast table: ten rows, in any order, for each aircraft and last observed frame."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from laa3d_devkit.errors import LAA3DError
from laa3d_devkit.eval.forecast.windows import FORECAST_LENGTH
from laa3d_devkit.eval.inputs.integer_keys import factorize, find_duplicate_pair, find_first_occurrences
from laa3d_devkit.eval.inputs.result_checks import PADDING_HINT, describe_frames
from laa3d_devkit.tables.arrow import Arrow, dictionary_encode, get_buffer_view, remap_codes, to_numpy
from laa3d_devkit.tables.frame_lookup import find_frames
from laa3d_devkit.tables.parsing.parsed_table import ParsedTable, read_parsed_table
from laa3d_devkit.tables.query.selection import Selection
from laa3d_devkit.tables.storage import tokens
from laa3d_devkit.tables.storage.store import Store
from laa3d_devkit.utils.arrays import find_first_true, mark_run_starts
from laa3d_devkit.utils.typing import AnyArray, FloatArray, IntArray

_KEY_COLUMNS = ("sequence", "frame", "image", "token", "track_id", "category")


@dataclass(frozen=True, eq=False)
class Forecasts:
    """Complete forecasts, in the order in which the table first names them."""

    keys: ParsedTable
    """The first row of each."""
    frames: IntArray
    rows: IntArray
    """(N, 10): the table's row for each step."""
    xyz: tuple[FloatArray, ...]
    """The table's columns."""


def read_forecasts(source: Any, selection: Selection) -> Forecasts:
    """Read and validate the forecast table `source`, and look up its frames in `selection`."""
    table = read_parsed_table(source, (*_KEY_COLUMNS, "step", "x", "y", "z"))
    if not table.row_count:
        raise LAA3DError(f"{table.name} holds no forecasts. `forecast_windows(ds)` gives the windows that need one.")
    table.require_columns(("track_id", "step", "x", "y", "z"))
    xyz, steps = tuple(to_numpy(table[name]) for name in "xyz"), to_numpy(table["step"])
    for name, values in zip("xyz", xyz, strict=True):
        if (row := find_first_true(~np.isfinite(values))) is not None:
            table.raise_row_error(row, f"{name} is {table[name][row]}, but must be finite")
    if (row := find_first_true((steps < 1) | (steps > FORECAST_LENGTH))) is not None:
        table.raise_row_error(
            row, f"step is {table['step'][row]}, but counts from 1 to {FORECAST_LENGTH} after the last observed frame"
        )

    # A forecast's rows are usually consecutive, so only the first row of each run is looked up.
    starts = mark_run_starts(*(_to_comparable_array(table[name]) for name in _KEY_COLUMNS if name in table))
    runs = table.take_rows(np.flatnonzero(starts), _KEY_COLUMNS)
    frames, ids = find_frames(runs, selection.store, selection.frame_mask), dictionary_encode(runs["track_id"])[0]
    if (row := find_first_true(ids < 0)) is not None:
        runs.raise_row_error(row, "track_id is empty")
    if "category" in runs:
        ids = factorize(ids * (runs.row_count + 1) + dictionary_encode(runs["category"])[0] + 1)
    forecast_by_run = factorize(frames * (ids.max() + 1) + ids)
    first_runs = find_first_occurrences(forecast_by_run)
    forecast_by_row = np.repeat(forecast_by_run, np.diff(np.flatnonzero(starts), append=table.row_count))

    rows = np.full((len(first_runs), FORECAST_LENGTH), -1)
    rows.reshape(-1)[forecast_by_row * FORECAST_LENGTH + steps - 1] = np.arange(table.row_count)
    keys = runs.take_rows(first_runs, _KEY_COLUMNS)
    if (
        np.count_nonzero(rows >= 0) < table.row_count
        and (duplicate_rows := find_duplicate_pair(forecast_by_row, steps)) is not None
    ):
        message = (
            f"step {steps[duplicate_rows[0]]} of this forecast is in {table.locate_row(int(duplicate_rows[0]))} too"
        )
        if len(repeats := np.unique(frames[first_runs][np.bincount(forecast_by_row) >= 2 * FORECAST_LENGTH])):
            message += f". Forecasts of {describe_frames(selection.store, repeats)} are repeated. {PADDING_HINT}"
        table.raise_row_error(int(duplicate_rows[1]), message)
    if (missing_index := find_first_true(rows.reshape(-1) < 0)) is not None:
        keys.raise_row_error(
            missing_index // FORECAST_LENGTH,
            f"this forecast has no step {missing_index % FORECAST_LENGTH + 1}. "
            f"Steps 1 to {FORECAST_LENGTH} are required",
        )
    return Forecasts(keys, frames[first_runs], rows, xyz)


def _to_comparable_array(column: Arrow) -> AnyArray:
    return to_numpy(column.indices) if hasattr(column, "indices") else get_buffer_view(column)


def find_instances(forecasts: Forecasts, store: Store, indices: IntArray) -> IntArray:
    """Return the instance rows in `store` of the `forecasts` at `indices`.

    A track id that several classes share needs a `category`, or the form `MAV:7`.
    """
    all_rows = np.arange(store.row_counts["instance"])
    instance_sequences, ids = (
        store.get_column("instance", "sequence").tolist(),
        store.get_column("instance", "track_id")[:-1],
    )
    classes = [store.categories[row].casefold() for row in store.get_column("instance", "category")]
    row_by_key: dict[tuple[int, str, str | None], int] = {}
    for row, key in enumerate(tokens.get_instance_keys(store, all_rows)):
        row_by_key[instance_sequences[row], key, None] = row_by_key[instance_sequences[row], key, classes[row]] = row
        row_by_key[instance_sequences[row], ids[row], classes[row]] = row

    keys, sequences = forecasts.keys, store.get_column("frame", "sequence")[forecasts.frames[indices]]
    codes, names = dictionary_encode(keys["track_id"])
    category_codes, category_names = (
        dictionary_encode(keys["category"]) if "category" in keys else (np.full(keys.row_count, -1), [])
    )
    tracks = factorize(
        (sequences * len(names) + codes[indices]) * (len(category_names) + 1) + category_codes[indices] + 1
    )
    instance_rows = []
    for first in find_first_occurrences(tracks).tolist():
        row, sequence = int(indices[first]), int(sequences[first])
        track = (
            sequence,
            names[codes[row]],
            category_names[category_codes[row]].casefold() if category_codes[row] >= 0 else None,
        )
        if track not in row_by_key:
            name = store.get_column("sequence", "name")[sequence]
            keys.raise_row_error(
                row, f"the sequence {name!r} has no one track {track[1]!r}. Use the ids of `forecast_windows(ds)`"
            )
        instance_rows.append(row_by_key[track])
    return remap_codes(tracks, instance_rows)
