"""Plot a sequence's trajectories in 3D and from above, with predicted tracks and forecasts."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from laa3d_devkit.dataset import BaseDataset
from laa3d_devkit.errors import LAA3DError
from laa3d_devkit.eval.forecast.windows import FORECAST_LENGTH
from laa3d_devkit.render.frames.layer_builder import DrawOptions, LayerBuilder
from laa3d_devkit.render.frames.sequence import resolve_sequence
from laa3d_devkit.render.frames.trajectory_data import FORECAST, TrackPath, TrackPaths, load_forecasts
from laa3d_devkit.render.overlay.colors import to_plot_color
from laa3d_devkit.render.overlay.layers import Style, TrackKey
from laa3d_devkit.render.plots.annotations import annotate_points, finalize_plot, make_legend_handle, style_axes
from laa3d_devkit.render.plots.figure import Plot, sanitize_text
from laa3d_devkit.tables.query.sample import Sample
from laa3d_devkit.utils.typing import FloatArray, PathLike

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from laa3d_devkit.tables.schema.records import Instance, Sequence

_FORECASTS_PER_TRACK = 5
_FORECAST_STYLE: dict[str, Any] = {
    "color": "black",
    "lw": 1.1,
    "ls": (0, (2, 1.5)),
    "marker": "o",
    "ms": 3.5,
    "mfc": "white",
}
_TICKS: dict[str, Any] = {"steps": [1, 2, 5, 10]}  # Steps of 2.5 make tick labels overlap.
_MIN_EXTENT_RATIO = 0.5  # Minimum ratio of the shortest to the longest axis extent.
_AXIS_LABELS = {
    True: ("x (m)", "y (m)", "z, up (m)"),
    False: ("x, right (m)", "z, forward (m)", "\N{MINUS SIGN}y, up (m)"),
}
_CAMERA_UPRIGHT = np.array([[1, 0, 0], [0, 0, -1], [0, 1, 0.0]])


def render_trajectories(
    dataset: BaseDataset,
    sequence: str | Sequence | None = None,
    results: Any = None,
    *,
    format: str = "table",
    forecasts: Any = None,
    instance: str | Instance | None = None,
    out_path: PathLike | None = None,
    ax: Axes | None = None,
    **draw_options: Unpack[DrawOptions],
) -> Plot:
    """Plot the trajectories of a sequence in 3D and from above.

    Args:
        dataset: A dataset or a selection.
        sequence: A name or record. The default is the first sequence with predictions, or else the first.
        results: Predictions, as for `render_frame`.
        format: The format of `results`.
        forecasts: Forecasts, as for `evaluate_forecast`. Up to five are shown per track.
        instance: Plot only this aircraft and the predictions matched to it.
        out_path: Also save the figure to this path.
        ax: Existing 3D axes, or 2D axes for the view from above.
        **draw_options: See `DrawOptions`. Without `results`, `color_by` defaults to "track".
    """
    aircraft = None if instance is None else dataset.get("instance", instance)
    sequence = aircraft.sequence if aircraft and sequence is None else sequence
    record, frame_indices, results = resolve_sequence(dataset, sequence, results, format)
    if aircraft is not None and aircraft.sequence != record.name:
        raise LAA3DError(f"{aircraft.token} is not in the sequence {record.name}. Leave the sequence out.")
    draw_options.setdefault("color_by", "track" if results is None else "source")
    builder = LayerBuilder(dataset, frame_indices, results, **draw_options)
    track_paths, styles = _collect_paths(builder, aircraft and TrackKey(False, aircraft.category, aircraft.track_id))
    if not track_paths.tracks:
        raise LAA3DError(
            f"The sequence {record.name} has no boxes to plot, or none in a frame with a pose. Choose another."
        )
    upright = np.eye(3) if track_paths.in_world else _CAMERA_UPRIGHT
    paths = {track_key: np.array(track.positions_m) @ upright for track_key, track in track_paths.tracks.items()}
    forecast_paths_m = [
        path_m @ upright for path_m in _sample_forecasts(track_paths, load_forecasts(builder, forecasts))
    ]
    poses = (track_paths.get_pose(Sample(dataset.selection, row)) for row in frame_indices)
    cameras_m = np.array([pose.translation for pose in poses if pose is not None]) @ upright
    cameras_m = cameras_m[: 0 if aircraft else None]  # The distant camera would dominate a single instance's plot.
    points_m = np.concatenate([*paths.values(), *forecast_paths_m, cameras_m])

    axes: list[Any] = [ax]
    if ax is None:
        figure = Plot(figsize=(10.5, 5.2), layout="constrained")
        grid = figure.add_gridspec(1, 2, wspace=0.12)
        with rc_context({"grid.color": "0.87"}):  # 3D axes have no setter for the grid color.
            axes_3d = figure.add_subplot(grid[0], projection="3d")
        axes = [axes_3d, figure.add_subplot(grid[1])]
        coordinate_system = "world" if track_paths.in_world else "camera"
        title = f"{sanitize_text((aircraft or record).token, 60)}, in the {coordinate_system} frame"
        figure.suptitle(f"{title}; a dot marks the end of each flight", fontsize="medium", parse_math=False)
    for panel in axes:
        floor_m = _configure_axes(panel, points_m, _AXIS_LABELS[track_paths.in_world])
        for track_key, track in track_paths.tracks.items():
            _plot_track(panel, track_key, track, paths[track_key], floor_m)
        dimension_count = 2 if floor_m is None else 3
        for path_m in forecast_paths_m:
            panel.plot(*path_m.T[:dimension_count], **_FORECAST_STYLE, markevery=[0], zorder=4)
        panel.plot(*cameras_m.T[:dimension_count], color="black", marker="^", markevery=[-1] * len(cameras_m[:1]))

    handles = [make_legend_handle(style, "" if style.dashed else "-") for style in styles]
    if forecast_paths_m:
        handles.append(Line2D([], [], **_FORECAST_STYLE, label=FORECAST.name))
    if len(cameras_m):
        handles.append(Line2D([], [], color="black", marker="^", ls="", label="camera"))
    labeled_keys = [
        track_key for track_key in paths if track_key.track_id is not None and (not track_key.dashed or aircraft)
    ]
    names = [
        (track_key.name, paths[track_key][-1, :2], to_plot_color(track_paths.tracks[track_key].colors[-1]))
        for track_key in labeled_keys
    ]

    def write_names() -> None:
        if axes[-1].name != "3d":
            annotate_points(axes[-1], names, list(points_m[:, :2]))

    return finalize_plot(axes[-1], handles, write_names, out_path, owns_figure=ax is None)


def _collect_paths(builder: LayerBuilder, target_key: TrackKey | None) -> tuple[TrackPaths, list[Style]]:
    """Return the paths of all boxes, or of the track `target_key` and its matched predictions, and their styles."""
    track_paths, styles = TrackPaths(builder), dict[Style, None]()
    for row in builder.frame_indices.tolist():
        layers = builder.build_layers(sample := Sample(builder.dataset.selection, row))
        if target_key is not None:
            gt_boxes, results = builder.get_boxes(sample)
            gt_rows = np.flatnonzero(
                (gt_boxes.category == target_key.category) & (gt_boxes.track_id == target_key.track_id)
            )
            result_rows = (
                builder.matches.get_frame_matches(row).matched_results[gt_rows] if builder.matches else gt_rows[:0]
            )
            target_centers = gt_boxes.center[gt_rows], results.center[result_rows[result_rows >= 0]]
            for index, layer in enumerate(layers):
                selected_rows = np.flatnonzero(
                    (layer.boxes.center[:, None] == target_centers[layer.style.dashed]).all(2).any(1)
                )
                layers[index] = layer.only(selected_rows)
        track_paths.add(sample, layers)
        styles |= dict.fromkeys(layer.style for layer in layers if len(layer.boxes))
    return track_paths, list(styles)


def _sample_forecasts(track_paths: TrackPaths, forecasts: dict[TrackKey, dict[int, FloatArray]]) -> list[FloatArray]:
    """Return evenly spaced forecasts of each track, each starting at its last observed position."""
    paths_m = []
    for track_key, track in track_paths.tracks.items():
        forecast_by_frame = forecasts.get(track_key, {})
        starts = [index for index, number in enumerate(track.frame_numbers) if number in forecast_by_frame]
        for index in starts[:: max(-(-len(starts) // _FORECASTS_PER_TRACK), FORECAST_LENGTH)]:
            paths_m.append(np.vstack([track.positions_m[index], forecast_by_frame[track.frame_numbers[index]]]))
    return paths_m


def _configure_axes(panel: Any, points_m: FloatArray, labels: tuple[str, str, str]) -> float | None:
    """Set equal scales and axis labels. Return the floor height of a 3D panel, and None for a 2D one."""
    if panel.name != "3d":
        style_axes(panel, "From above")
        panel.set(xlabel=labels[0], ylabel=labels[1])
        panel.margins(0.1)
        panel.locator_params(**_TICKS, nbins=7)
        panel.set_aspect("equal", adjustable="datalim")
        return None
    extents_m = np.ptp(points_m, axis=0)
    extents_m = 1.1 * np.maximum(extents_m, max(_MIN_EXTENT_RATIO * extents_m.max(), 1))
    low_m = (points_m.min(axis=0) + points_m.max(axis=0) - extents_m) / 2
    low_m[2] = points_m[:, 2].min() - 0.05 * extents_m[2]
    for axis, label, start_m, extent_m in zip("xyz", labels, low_m, extents_m, strict=True):
        panel.set(**{f"{axis}lim": (start_m, start_m + extent_m), f"{axis}label": label})
        panel.locator_params(axis, **_TICKS, nbins=round(2 + 3 * extent_m / extents_m.max()))
        getattr(panel, f"{axis}axis").labelpad = 8 if extent_m > 0.7 * extents_m.max() else 2
    panel.set_box_aspect(extents_m, zoom=0.95)
    panel.tick_params(labelsize="small", pad=0)
    panel.view_init(elev=24, azim=-58 if extents_m[0] > extents_m[1] else -32)
    return float(low_m[2])


def _plot_track(panel: Any, track_key: TrackKey, track: TrackPath, path_m: FloatArray, floor_m: float | None) -> None:
    plot_colors = {color: to_plot_color(color) for color in dict.fromkeys(track.colors)}
    colors, points = np.array([plot_colors[color] for color in track.colors]), path_m[:, : 2 if floor_m is None else 3]
    scatter_options = {} if floor_m is None else {"depthshade": False}
    if track_key.track_id is not None and len(points) > 1:
        # Draw one NaN-separated line per color. A segment has the color of its end point.
        steps = np.stack([points[:-1], points[1:], np.full_like(points[1:], np.nan)], axis=1)
        for color in plot_colors.values():
            has_color = (colors[1:] == color).all(axis=1)
            starts, ends = has_color & ~np.append(False, has_color[:-1]), has_color & ~np.append(has_color[1:], False)
            line = steps[np.column_stack([starts, has_color, ends])]
            panel.plot(*line.T, color=color, lw=0.6 if track_key.dashed else 2.2, solid_capstyle="round", zorder=2.1)
    if track_key.dashed or track_key.track_id is None:
        panel.scatter(
            *points.T, c=colors, marker="x" if track_key.dashed else "o", s=12, lw=0.8, zorder=3, **scatter_options
        )
        return
    panel.scatter(*points[-1:].T, c=colors[-1:], s=36, zorder=3, **scatter_options)
    if floor_m is not None:  # A floor projection and a vertical line give depth cues.
        panel.plot(*points.T[:2], floor_m, color="0.7", lw=1)
        panel.plot(*points[[-1, -1]].T[:2], [floor_m, points[-1, 2]], color="0.6", lw=0.7, ls=":")
