"""Collect a sequence's tracks and forecasts in one coordinate system, for trajectory plots and the viewer."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from laa3d_devkit.eval.forecast.evaluate import is_array
from laa3d_devkit.eval.forecast.table import find_instances, read_forecasts
from laa3d_devkit.eval.forecast.windows import find_windows
from laa3d_devkit.geometry import Transform
from laa3d_devkit.render.frames.layer_builder import LayerBuilder
from laa3d_devkit.render.overlay.colors import Color
from laa3d_devkit.render.overlay.layers import Layer, Style, TrackKey
from laa3d_devkit.tables.query.sample import Sample
from laa3d_devkit.tables.query.trajectory import has_poses
from laa3d_devkit.utils.typing import FloatArray

FORECAST = Style("forecast", (255, 255, 255))

_IDENTITY_TRANSFORM = Transform()


@dataclass
class TrackPath:
    """The accumulated box centers of one track or, without a track ID, of one class."""

    frame_numbers: list[int] = field(default_factory=list)
    positions_m: list[FloatArray] = field(default_factory=list)
    colors: list[Color] = field(default_factory=list)


class TrackPaths:
    """Paths in world coordinates if the sequence has camera poses, and otherwise in camera coordinates."""

    def __init__(self, builder: LayerBuilder) -> None:
        store = builder.dataset.selection.store
        self.in_world = has_poses(store, store.get_column("frame", "sequence").item(builder.frame_indices[0]))
        self.tracks: dict[TrackKey, TrackPath] = defaultdict(TrackPath)

    def get_pose(self, sample: Sample) -> Transform | None:
        """Return the transform from the camera of `sample` to the common coordinate system, or None if unknown."""
        return sample.world_T_camera if self.in_world else _IDENTITY_TRANSFORM

    def add(self, sample: Sample, layers: list[Layer]) -> None:
        """Append the boxes in `layers` of the frame `sample`, unless its pose is unknown."""
        number, pose = sample.number, self.get_pose(sample)
        if pose is None:
            return
        for layer in (layer for layer in layers if len(layer.boxes)):
            for row, position_m in enumerate(pose.apply(layer.boxes.center) if self.in_world else layer.boxes.center):
                track = self.tracks[layer.identity(row)]
                track.frame_numbers.append(number)
                track.positions_m.append(position_m)
                track.colors.append(layer.color(row))


def load_forecasts(builder: LayerBuilder, forecasts: Any) -> dict[TrackKey, dict[int, FloatArray]]:
    """Return the (10, 3) forecast positions in the frames of `builder`, by ground-truth track and frame number.

    `forecasts` is as for `evaluate_forecast`, but a table may be incomplete.
    """
    if forecasts is None:
        return {}
    selection, store = builder.dataset.selection, builder.dataset.selection.store
    if is_array(forecasts):
        windows = find_windows(selection)
        selected_rows = np.flatnonzero(np.isin(windows.frames, builder.frame_indices))
        frame_indices, instance_indices, paths_m = (
            windows.frames[selected_rows],
            windows.instances[selected_rows],
            windows.checked(forecasts)[selected_rows],
        )
    else:
        table = read_forecasts(forecasts, selection)
        selected_rows = np.flatnonzero(np.isin(table.frames, builder.frame_indices))
        frame_indices, instance_indices = (
            table.frames[selected_rows],
            find_instances(table, store, selected_rows) if len(selected_rows) else selected_rows,
        )
        paths_m = np.stack([column[table.rows[selected_rows]] for column in table.xyz], axis=-1)
    categories = store.get_column("category", "name")[store.get_column("instance", "category")[instance_indices]]
    track_ids, numbers = (
        store.get_column("instance", "track_id")[instance_indices],
        store.get_column("frame", "number")[frame_indices],
    )
    forecasts_by_track: dict[TrackKey, dict[int, FloatArray]] = {}
    for category, track_id, number, path_m in zip(categories, track_ids, numbers.tolist(), paths_m, strict=True):
        forecasts_by_track.setdefault(TrackKey(False, category, track_id), {})[number] = path_m
    return forecasts_by_track
