"""Plot bird's-eye and side views of a frame, and the depth error of each prediction."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection

from laa3d_devkit.dataset import BaseDataset
from laa3d_devkit.errors import LAA3DError
from laa3d_devkit.eval.matching.frame_matches import FALSE_NEGATIVE, TRUE_POSITIVE, FrameMatches
from laa3d_devkit.geometry import EDGES, Boxes, Camera
from laa3d_devkit.render.frames.layer_builder import MATCHED_RESULT, MISS, DrawOptions, LayerBuilder
from laa3d_devkit.render.overlay.colors import to_plot_color
from laa3d_devkit.render.overlay.layers import Layer, TrackKey
from laa3d_devkit.render.plots.annotations import annotate_points, finalize_plot, make_legend_handle, style_axes
from laa3d_devkit.render.plots.figure import Plot, sanitize_text
from laa3d_devkit.utils.text import format_suggestion
from laa3d_devkit.utils.typing import PathLike

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from laa3d_devkit.tables.query.sample import Sample
    from laa3d_devkit.tables.schema.records import Frame

VIEWS = {"top": "From above", "side": "From the side", "error": "Depth error"}
_LATERAL_AXIS_BY_VIEW = {"top": (0, "x, right (m)"), "side": (1, "y, down (m)")}
_MAX_BARS = 20


def render_views(
    dataset: BaseDataset,
    token: str | Frame | Sample | int,
    results: Any = None,
    *,
    views: str | Sequence[str] | None = None,
    out_path: PathLike | None = None,
    ax: Axes | Sequence[Axes] | None = None,
    format: str = "table",
    **draw_options: Unpack[DrawOptions],
) -> Plot:
    """Plot a frame's boxes from above (bird's-eye view) and from the side, and their depth errors.

    Args:
        dataset: A dataset or a selection.
        token: The frame, as a token, record, sample or index.
        results: Predictions, as for `render_frame`.
        views: Any of "top", "side" and "error" (needs `results`). The default is all available, up to one per axes.
        out_path: Also save the figure to this path.
        ax: Existing Matplotlib axes, one per view.
        format: The format of `results`.
        **draw_options: See `DrawOptions`. With `results`, `color_by` defaults to "match".
    """
    sample = dataset.get_sample(token)
    draw_options.setdefault("color_by", "source" if results is None else "match")
    builder = LayerBuilder(dataset, np.array([sample.row]), results, format=format, **draw_options)
    axes = None if ax is None else np.array(ax, object).ravel().tolist()
    names = _resolve_views(views, axes, with_results=results is not None)
    if axes is None:
        figure = Plot(figsize=(10.5, 6 if len(names) > 1 else 4), layout="constrained")
        stacked = [name for name in names if name != "error"]
        mosaic = [[name, name, "error"] if "error" in names else [name] for name in stacked] or [names]
        panels = figure.subplot_mosaic(mosaic)  # type: ignore[arg-type]
        axes = [panels[name] for name in names]
        figure.suptitle(f"{sanitize_text(sample.token, 80)}, in the camera frame", fontsize="medium", parse_math=False)

    layers, (gt_boxes, predicted_boxes) = builder.build_layers(sample), builder.get_boxes(sample)
    matches = None if builder.matches is None else builder.matches.get_frame_matches(sample.row)
    for name, panel in zip(names, axes, strict=True):
        style_axes(panel, VIEWS[name])
        if name != "error":
            _plot_view(panel, name, layers, sample.camera)
        if matches is not None and name == "error":
            _plot_errors(panel, gt_boxes, matches)
        elif matches is not None:
            is_matched = matches.gt_status == TRUE_POSITIVE
            match_lines_m = np.stack(
                [gt_boxes.center[is_matched], predicted_boxes.center[matches.matched_results[is_matched]]], axis=1
            )
            panel.add_collection(
                LineCollection(list(match_lines_m[..., [2, _LATERAL_AXIS_BY_VIEW[name][0]]]), colors="black", lw=0.8)
            )
    handles = [make_legend_handle(layer.style) for layer in layers if len(layer.boxes)]
    points = [(layer.identity(row), layer.boxes.center[row]) for layer in layers for row in range(len(layer.boxes))]
    point_labels = [(track_key.name, center_m) for track_key, center_m in points if not track_key.dashed]
    labeled_panels = [
        (panel, _LATERAL_AXIS_BY_VIEW[name][0]) for name, panel in zip(names, axes, strict=True) if name != "error"
    ]

    def write_names() -> None:
        for panel, lateral_axis in labeled_panels:
            annotate_points(
                panel,
                [(text, at[[2, lateral_axis]], "0.15") for text, at in point_labels],
                [p[[2, lateral_axis]] for _, p in points],
            )

    return finalize_plot(axes[0], handles, write_names, out_path, owns_figure=ax is None)


def _resolve_views(views: str | Sequence[str] | None, axes: list[Axes] | None, *, with_results: bool) -> list[str]:
    default_views = list(VIEWS)[: 2 + with_results][: None if axes is None else len(axes)]
    names = default_views if views is None else list(dict.fromkeys([views] if isinstance(views, str) else views))
    for name in names or [""]:
        if name not in VIEWS:
            raise LAA3DError(f"There is no view {name!r}. {format_suggestion(str(name), list(VIEWS))}")
    if "error" in names and not with_results:
        raise LAA3DError("The view 'error' needs results. Pass results=.")
    if axes is not None and len(axes) != len(names):
        raise LAA3DError(f"ax holds {len(axes)} axes, but views names {len(names)}. Pass one per view.")
    return names


def _plot_view(panel: Axes, view: str, layers: Sequence[Layer], camera: Camera | None) -> None:
    """Plot depth on the x axis. The lateral axis has a separate scale, since a telephoto view is narrow."""
    lateral_axis, label = _LATERAL_AXIS_BY_VIEW[view]
    corners = Boxes.concatenate(layer.boxes for layer in layers).corners().reshape(-1, 3)
    far_m = 1.08 * corners[:, 2].max(initial=10)
    if camera is not None:
        border = camera.back_project([(x, y) for x in (0, camera.width) for y in (0, camera.height)], far_m)[
            :, lateral_axis
        ]
        panel.fill([0, far_m, far_m], [0, border.min(), border.max()], color="#e9f0f7", zorder=0)
    panel.plot(0, 0, marker="<", color="black", clip_on=False)
    for layer in (layer for layer in layers if len(layer.boxes)):
        colors = np.array([to_plot_color(layer.color(row)) for row in range(len(layer.boxes))])
        edges = layer.boxes.corners()[:, EDGES][..., [2, lateral_axis]].reshape(-1, 2, 2)
        panel.add_collection(LineCollection(list(edges), colors=colors.repeat(len(EDGES), axis=0), lw=0.6, alpha=0.45))
        shape = "x" if layer.style.dashed else "o"
        panel.scatter(
            layer.boxes.center[:, 2], layer.boxes.center[:, lateral_axis], c=colors, marker=shape, s=32, zorder=3
        )
    panel.autoscale_view()
    panel.set(xlabel="z, forward (m)", ylabel=label, xlim=(corners[:, 2].min(initial=0), far_m))
    panel.yaxis.set_inverted(True)  # Keeps the top view unmirrored and the side view upright.


def _plot_errors(panel: Axes, gt_boxes: Boxes, matches: FrameMatches) -> None:
    scored = np.flatnonzero(np.isin(matches.gt_status, (TRUE_POSITIVE, FALSE_NEGATIVE)))
    rows = scored[np.argsort(gt_boxes.range_m[scored])][:_MAX_BARS]
    if len(rows) < len(scored):
        panel.set_title(f"{VIEWS['error']}: the nearest {len(rows)} of {len(scored)}", loc="left", fontsize="medium")
    errors_m, boxes = matches.depth_error_m[rows], gt_boxes[rows]
    panel.barh(np.arange(len(rows)), np.nan_to_num(errors_m), 0.6, color=to_plot_color(MATCHED_RESULT.color))
    for index, (error_m, range_m) in enumerate(zip(errors_m, boxes.range_m, strict=True)):
        missed, direction = np.isnan(error_m), -1 if error_m > 0 else 1  # Write opposite the bar.
        panel.annotate(
            "missed" if missed else f"{error_m:+.1f} m, {error_m / range_m:+.1%}".replace("-", "\N{MINUS SIGN}"),
            (0, index),
            (4 * direction, 0),
            textcoords="offset points",
            ha="left" if direction > 0 else "right",
            va="center",
            fontsize="small",
            color=to_plot_color(MISS.color) if missed else "0.15",
        )
    names = [f"{sanitize_text(TrackKey(False, box.category, box.track_id).name)}\n{box.range_m:.0f} m" for box in boxes]
    names = [name.replace("\n", ", ") for name in names] if len(names) > 10 else names
    panel.set_yticks(np.arange(len(rows)), names, fontsize="small", parse_math=False)
    panel.axvline(0, color="black", lw=0.8)
    panel.grid(False, axis="y")
    limit_m = 1.1 * np.nan_to_num(np.abs(errors_m)).max(initial=0.5)
    panel.set(xlabel="← too near     (m)     too far →", xlim=(-limit_m, limit_m), ylim=(max(len(rows), 6) - 0.4, -0.6))
