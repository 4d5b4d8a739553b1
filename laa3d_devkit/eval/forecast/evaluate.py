"""Evaluate trajectory forecasts with ADE and FDE, over all, easy and hard windows."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np

from laa3d_devkit.dataset import BaseDataset
from laa3d_devkit.errors import LAA3DError
from laa3d_devkit.eval.forecast.table import Forecasts, find_instances, read_forecasts
from laa3d_devkit.eval.forecast.windows import FORECAST_LENGTH, HARD_THRESHOLD_M, HISTORY_LENGTH, Windows, find_windows
from laa3d_devkit.eval.inputs.integer_keys import find_duplicate_pair
from laa3d_devkit.eval.inputs.result_checks import select_scored_rows
from laa3d_devkit.eval.inputs.scope import Scope, get_scored_frame_mask, get_scored_sequences
from laa3d_devkit.eval.inputs.units import describe_unit_error
from laa3d_devkit.eval.metrics.accumulator import Accumulator, Groups, MetricArrays, divide_or_nan
from laa3d_devkit.eval.metrics.base import Metrics
from laa3d_devkit.eval.metrics.values import MetricColumn
from laa3d_devkit.geometry.vectors import norm
from laa3d_devkit.tables.arrow import make_dictionary_array
from laa3d_devkit.tables.parsing.parsed_table import ParsedTable
from laa3d_devkit.tables.query.selection import Selection
from laa3d_devkit.tables.storage import tokens
from laa3d_devkit.utils.arrays import find_first_true
from laa3d_devkit.utils.parallel import make_block_slices, map_in_threads
from laa3d_devkit.utils.text import format_count
from laa3d_devkit.utils.typing import FloatArray, IntArray

_MIN_FRAME_OFFSET_M = 10
"""A distance that an aircraft does not cover in one step."""

Predict = Callable[[IntArray], FloatArray]
"""The forecasts (n, 10, 3) of the windows at the given indices."""


def evaluate_forecast(ds: BaseDataset, results: Any, *, split: str | None = None) -> ForecastMetrics:
    """Evaluate trajectory forecasts with ADE and FDE.

    Args:
        ds: The dataset, or a selection of it, with the ground-truth tracks.
        results: A forecast table, or an array (N, 10, 3) in meters in the order of `forecast_windows(ds)`.
        split: The split to evaluate.
    """
    selection = (ds if split is None else ds.select(split=split)).selection
    frame_mask, notes = get_scored_frame_mask(selection)
    windows = require_windows(selection)
    name, predict, result_notes = load_predictions(results, windows, selection)
    notes += result_notes
    world_count = int(np.count_nonzero(windows.in_world))
    notes += [
        *windows.notes,
        f"{format_count(world_count, 'window')} in the world frame, {len(windows) - world_count:,} in camera frames.",
        f"Hard means that a straight line misses the last position by over {HARD_THRESHOLD_M:g} m; "
        f"the paper does not define it.",
    ]
    accumulator = ForecastAccumulator(selection, windows, predict)
    return ForecastMetrics(accumulator, Scope.from_selection(selection, frame_mask, name, windows.frames, notes))


def is_array(results: Any) -> bool:
    """Return whether `results` is an array, a tensor or a nested list, as opposed to a table."""
    is_nested_list = isinstance(results, list) and bool(results) and not isinstance(results[0], Mapping)
    return is_nested_list or (hasattr(results, "ndim") and not hasattr(results, "columns"))


def load_predictions(results: Any, windows: Windows, selection: Selection) -> tuple[str, Predict, list[str]]:
    """Return the name of `results`, a function from indices of `windows` to positions, and notes."""
    predict: Predict
    if is_array(results):
        name, predict, notes = "The array", partial(np.take, windows.checked(results), axis=0), list[str]()
    else:
        forecasts = read_forecasts(results, selection)
        forecast_indices, notes = _match_forecasts_to_windows(forecasts, windows, selection)
        name = forecasts.keys.name
        predict = partial(_gather_positions_m, forecasts.xyz, forecasts.rows.take(forecast_indices, axis=0))
    sample = np.sort(np.random.default_rng(0).choice(len(windows), min(len(windows), 2000), replace=False))
    first_step_m = predict(sample)[:, 0]
    _check_coordinate_frame(name, windows, sample, first_step_m)
    if not is_array(results) and forecasts.keys.directory is not None:
        _check_unit(
            forecasts.keys.take_rows(forecast_indices[sample], ()), windows.path_m[windows.last[sample]], first_step_m
        )
    return name, predict, notes


def _check_coordinate_frame(name: str, windows: Windows, sample: IntArray, first_step_m: FloatArray) -> None:
    """Raise if the forecasts of the windows `sample` continue camera-frame positions where the world's are scored."""
    in_world_m = windows.path_m[windows.last[sample]]
    in_camera_m = windows.store.get_column("annotation", "center")[windows.annotations[sample]]
    offset_m = norm(in_world_m - in_camera_m)
    distinct = offset_m > _MIN_FRAME_OFFSET_M
    if distinct.any() and np.mean((norm(first_step_m - in_camera_m) < offset_m / 5)[distinct]) > 0.2:
        raise LAA3DError(
            f"{name}: the forecasts are in camera frames, but frames with camera poses are scored in the world frame. "
            "Continue the positions in `forecast_windows(ds).history_m`."
        )


def _check_unit(keys: ParsedTable, last_observed_m: FloatArray, first_step_m: FloatArray) -> None:
    """Raise if the first predicted positions (N, 3), which the rows of `keys` name, are not in meters."""
    distance_m = norm(last_observed_m)
    floor_m = np.maximum(distance_m, 1)
    # An aircraft near the origin may reach it in one step, so its distance has no lower bound.
    expected_m = np.column_stack([np.where(distance_m > _MIN_FRAME_OFFSET_M, distance_m, 0), floor_m, floor_m])
    if (error := describe_unit_error("distance from the origin", norm(first_step_m), expected_m)) is not None:
        keys.raise_row_error(error[0], f"{error[1]} Forecasts are positions, not displacements")


def _gather_positions_m(xyz: tuple[FloatArray, ...], rows: IntArray, indices: IntArray) -> FloatArray:
    selected_rows = rows.take(indices, axis=0)
    return np.stack([column[selected_rows] for column in xyz], axis=-1)


def require_windows(selection: Selection) -> Windows:
    """Return the windows of `selection`, or raise `LAA3DError` if there is none."""
    windows = find_windows(selection)
    if not len(windows):
        raise LAA3DError(
            "There is no window to score: "
            f"no selected track has {HISTORY_LENGTH + FORECAST_LENGTH} annotations in a row."
        )
    return windows


def _match_forecasts_to_windows(
    forecasts: Forecasts, windows: Windows, selection: Selection
) -> tuple[IntArray, list[str]]:
    """Return the forecast index of each window, and notes on the forecasts that match no window."""
    store, name = selection.store, forecasts.keys.name
    indices, notes = select_scored_rows(name, forecasts.frames, selection, get_scored_frame_mask(selection)[0])
    instances = find_instances(forecasts, store, indices)
    if (duplicate_indices := find_duplicate_pair(instances, forecasts.frames[indices])) is not None:
        first, second = indices[duplicate_indices].tolist()
        forecasts.keys.raise_row_error(
            second, f"this forecast is for the same window as {forecasts.keys.locate_row(first)}"
        )
    window_keys = windows.instances * store.row_counts["frame"] + windows.frames  # ascending, as the windows are sorted
    forecast_keys = instances * store.row_counts["frame"] + forecasts.frames[indices]
    window_indices = np.minimum(window_keys.searchsorted(forecast_keys), len(window_keys) - 1)
    has_window = window_keys[window_indices] == forecast_keys
    forecast_indices = np.full(len(windows), -1)
    forecast_indices[window_indices[has_window]] = indices[has_window]
    if (missing_index := find_first_true(forecast_indices < 0)) is not None:
        key = windows.keys.slice(missing_index, 1).to_pylist()[0]
        raise LAA3DError(
            f"{name} has no forecast for {np.count_nonzero(forecast_indices < 0):,} "
            f"of {format_count(len(windows), 'window')}, such as {key}. "
            "`frame` is the last observed one; `forecast_windows(ds)` lists them all."
        )
    if unused_count := len(indices) - len(windows):
        notes.append(f"{format_count(unused_count, 'forecast')} for no window left out.")
    return forecast_indices, notes


class ForecastAccumulator(Accumulator):
    """The error of each window at each step."""

    row_labels = ("all", "easy", "hard")

    def __init__(self, selection: Selection, windows: Windows, predict: Predict) -> None:
        self.store, self.sequences = selection.store, get_scored_sequences(selection)
        self.windows, self.predict = windows, predict
        self.annotations, self.is_gt_counted = windows.annotations, np.ones(len(windows), bool)
        self.errors_m = np.empty((len(windows), FORECAST_LENGTH))

        def measure_block(block: slice) -> None:
            future_m = windows.path_m.take(windows.last[block, None] + np.arange(1, FORECAST_LENGTH + 1), axis=0)
            self.errors_m[block] = norm(predict(np.arange(block.start, block.stop)) - future_m)

        map_in_threads(measure_block, make_block_slices(len(windows), 4096))
        self._ade_m = self.errors_m.mean(axis=1)

    def count_matches(self, groups: Groups) -> MetricArrays:
        values = {"windows": None, "ade_m": self._ade_m, "fde_m": self.errors_m[:, -1]}
        counts = self.sum_by_group(groups.count, groups.ground_truth, 1 + self.windows.hard, **values)
        for sums in counts.values():
            sums[:, 0] = sums[:, 1] + sums[:, 2]
        return counts

    def compute_metrics(self, counts: MetricArrays) -> MetricArrays:
        return counts | {name: divide_or_nan(counts[name], counts["windows"]) for name in ("ade_m", "fde_m")}

    def build_match_columns(self) -> dict[str, Any]:
        store, windows = self.store, self.windows
        return {
            "frame": tokens.get_token_column(store, "frame", windows.frames),
            "category": make_dictionary_array(
                store.get_column("annotation", "category")[self.annotations], store.categories
            ),
            "instance": tokens.get_token_column(store, "instance", windows.instances),
            "annotation": tokens.get_token_column(store, "annotation", self.annotations),
            "range_m": store.get_box_geometry(self.annotations).range_m,
            "hard": windows.hard,
            "ade_m": self._ade_m,
            "fde_m": self.errors_m[:, -1],
        }


@dataclass(frozen=True)
class WindowErrors:
    """ADE (mean over the ten steps) and FDE (last step) of a set of windows; None if the set is empty."""

    ade_m: float | None
    fde_m: float | None
    windows: int


class ForecastMetrics(Metrics[ForecastAccumulator]):
    """Forecasting errors in meters, for `all`, `easy` and `hard` windows."""

    TASK = "Trajectory prediction"
    COLUMNS: ClassVar = {
        "windows": MetricColumn("windows", 0, is_count=True),
        "ade_m": MetricColumn("ADE (m)", -1),
        "fde_m": MetricColumn("FDE (m)", -1),
    }
    HEADLINE = COMPARED = ("ade_m", "fde_m")
    OVERALL, ROW_HEADER = "all", "difficulty"

    def __init__(self, accumulator: ForecastAccumulator, scope: Scope) -> None:
        super().__init__(accumulator, scope)
        self.all, self.easy, self.hard = (WindowErrors(**self._get_row(row_index)) for row_index in range(3))

    def _get_summary(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.row_labels}
