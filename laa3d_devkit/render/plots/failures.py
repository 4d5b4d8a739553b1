"""Render close-ups of a model's worst failures for the report."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from laa3d_devkit.dataset import BaseDataset
from laa3d_devkit.errors import LAA3DError
from laa3d_devkit.eval import DetectionMetrics, ForecastMetrics, Metrics, PoseMetrics, TrackingMetrics
from laa3d_devkit.eval.forecast.windows import FORECAST_LENGTH, HISTORY_LENGTH
from laa3d_devkit.geometry import Boxes
from laa3d_devkit.media import encode_image
from laa3d_devkit.render.frames.close_ups import compute_crop_window, crop_and_resize
from laa3d_devkit.render.frames.frame import load_background
from laa3d_devkit.render.overlay.draw import draw_layers
from laa3d_devkit.render.overlay.layers import RESULT, TRUTH, Layer
from laa3d_devkit.render.plots.figure import Plot

if TYPE_CHECKING:
    import pandas as pd

_EXAMPLES_PER_TYPE = 3
_WIDTH_PX, _HEIGHT_PX = 400, 280


@dataclass(frozen=True)
class Failure:
    """An encoded image and its caption."""

    caption: str
    data: bytes | None
    """None if rendering failed, in which case `caption` gives the error."""
    image_format: str = "jpeg"


FailureType = tuple[str, "pd.DataFrame", str, Callable[[Any], str]]
"""A heading, its rows of the match table, the ranking column, and a function that formats one row's caption."""


def render_worst_failures(metrics: Metrics[Any]) -> dict[str, list[Failure]]:
    """Render the worst examples of each failure type in `metrics`, preferring different sequences."""
    failures_by_heading, table = {}, metrics.matches()
    for heading, rows, ranking_column, describe in _iter_failure_types(metrics, table):
        worst = rows.nlargest(5000, ranking_column)
        repeats = worst.groupby(worst["frame"].str.rpartition("/")[0]).cumcount() if len(worst) else np.arange(0)
        selected = worst.iloc[np.sort(np.argsort(np.asarray(repeats), kind="stable")[:_EXAMPLES_PER_TYPE])]
        failures = [
            _render_failure(metrics, row, f"{row.frame}: {row.category}, {describe(row)}")
            for row in selected.itertuples()
        ]
        if failures:
            failures_by_heading[heading] = failures
    return failures_by_heading


def _iter_failure_types(metrics: Metrics[Any], table: pd.DataFrame) -> Iterator[FailureType]:
    if isinstance(metrics, ForecastMetrics):
        yield (
            "Largest final errors",
            table[table["fde_m"] > 1e-6],
            "fde_m",
            lambda row: f"{row.fde_m:.2f} m off at the end",
        )
        return
    matched, missed, false_positives = (table[table["status"] == status] for status in ("found", "missed", "false"))
    if isinstance(metrics, TrackingMetrics):
        switches = table[table["switched_from"].notna()]
        yield "Identity switches", switches, "size_px", lambda row: f"track {row.switched_from} became {row.track_id}"
    if isinstance(metrics, PoseMetrics):
        matched = matched.assign(share=matched["add_m"] / matched["diameter_m"])
        yield "Worst poses", matched[matched["share"] >= 0.1], "share", lambda row: f"ADD is {row.share:.1f} diameters"
    else:
        yield (
            "Most confident false positives",
            false_positives,
            "score",
            lambda row: f"score {row.score:.2f}{_format_error_type(row)}",
        )
    yield (
        "Largest aircraft missed",
        missed,
        "size_px",
        lambda row: f"{row.size_px:.0f} px at {row.range_m:.0f} m{_format_error_type(row)}",
    )
    if isinstance(metrics, DetectionMetrics):
        displaced = matched[matched["distance_m"] > 1e-6]
        yield (
            "Largest position errors",
            displaced,
            "distance_m",
            lambda row: f"{row.distance_m:.1f} m off at {row.range_m:.0f} m",
        )


def _format_error_type(row: Any) -> str:
    return f" ({row.cause})" if getattr(row, "cause", "miss") != "miss" else ""


def _render_failure(metrics: Metrics[Any], row: Any, caption: str) -> Failure:
    if isinstance(metrics, ForecastMetrics):
        return Failure(caption, _plot_forecast_window(metrics, row.Index).to_png(), "png")
    try:
        return Failure(caption, _render_close_up(metrics, row))
    except LAA3DError as error:  # An unreadable image must not abort the report.
        return Failure(f"{caption}. {error}", None)


def _render_close_up(metrics: Metrics[Any], row: Any) -> bytes:
    inputs = metrics.accumulator.inputs
    ds = BaseDataset._from_selection(inputs.selection)
    sample = ds.get_sample(row.frame)
    image, camera, notes = load_background(ds, sample)
    if camera is None or sample.boxes is None:
        raise LAA3DError("The frame has no camera or no labels.")
    results = inputs.raw_results.get_boxes_by_frame_row(sample.row)
    subject = ds.get_box(row.annotation).batch if row.status != "false" else inputs.raw_results.boxes[[int(row.result)]]
    window, crop_camera = crop_and_resize(
        image, camera, compute_crop_window(subject, camera, _WIDTH_PX / _HEIGHT_PX), _WIDTH_PX, _HEIGHT_PX
    )
    layers = [
        Layer(_select_nearest_boxes(boxes, subject), style)
        for boxes, style in ((sample.boxes, TRUTH), (results, RESULT))
    ]
    picture = draw_layers(window, crop_camera, layers, insets=0, legend=False, notes=notes)
    return encode_image(picture.array, ".jpg", 85, sharp_color=True)


def _select_nearest_boxes(boxes: Boxes, subject: Boxes) -> Boxes:
    """Return the two boxes closest in direction to `subject`; more would obscure it."""
    alignment = boxes.center @ subject.center[0] / np.maximum(boxes.range_m, 1e-9)
    return boxes[np.argsort(-alignment)[:2]]


def _plot_forecast_window(metrics: ForecastMetrics, window_index: int) -> Plot:
    windows = metrics.accumulator.windows
    last = windows.last[window_index]
    observed_m = windows.path_m[last + 1 - HISTORY_LENGTH : last + 1]
    true_m = windows.path_m[last : last + 1 + FORECAST_LENGTH]
    predicted_m = np.vstack([observed_m[-1], metrics.accumulator.predict(np.array([window_index]))[0]])
    figure = Plot(figsize=(4, 2.8), layout="constrained")
    panel, forward_axis = figure.add_subplot(), 1 if windows.in_world[window_index] else 2
    for label, path_m, color in (
        ("truth", true_m, "green"),
        ("forecast", predicted_m, "magenta"),
        ("observed", observed_m, "black"),
    ):
        panel.plot(path_m[:, 0], path_m[:, forward_axis], marker=".", color=color, label=label)
    frame = "world" if windows.in_world[window_index] else "camera"
    panel.set(xlabel=f"{frame} x (m)", ylabel=f"{frame} {'xyz'[forward_axis]} (m)")
    panel.set_aspect("equal", adjustable="datalim")
    figure.legend(loc="outside upper center", ncols=3, fontsize="small", frameon=False)
    return figure
