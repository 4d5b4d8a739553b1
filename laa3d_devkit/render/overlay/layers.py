"""Layers of boxes, each with one style and one legend entry."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from laa3d_devkit.errors import LAA3DError
from laa3d_devkit.geometry import Boxes, Camera
from laa3d_devkit.render.overlay.colors import Color
from laa3d_devkit.utils.typing import FloatArray, IntArray

_MAX_NAME_LENGTH = 24


@dataclass(frozen=True)
class Style:
    """The legend name, RGB color and line style of a layer. Light colors contrast best with the dark outline."""

    name: str
    color: Color
    dashed: bool = False

    def __post_init__(self) -> None:
        color = np.asarray(self.color)
        if color.shape != (3,) or color.dtype.kind not in "iu" or color.min() < 0 or color.max() > 255:
            raise LAA3DError(f"color must be three RGB integers from 0 to 255, got {self.color!r}.")
        object.__setattr__(self, "color", tuple(color.tolist()))


# Green and pink are color-blind safe, and dashes keep the ground truth visible under an exact prediction.
TRUTH = Style("truth", (80, 255, 120))
RESULT = Style("result", (255, 125, 230), dashed=True)


def format_legend_entry(style: Style) -> str:
    """Return the legend text of `style`: a line sample and the name."""
    return f"{'╍╍' if style.dashed else '━━'} {style.name}"


class TrackKey(NamedTuple):
    """The key that links one aircraft's boxes across frames, if `track_id` is not None."""

    dashed: bool
    category: str | None
    track_id: str | None

    @property
    def name(self) -> str:
        """The display name, such as "MAV #3"."""
        names = [f"{prefix}{name}" for prefix, name in (("", self.category), ("#", self.track_id)) if name is not None]
        return " ".join(name if len(name) <= _MAX_NAME_LENGTH else f"{name[: _MAX_NAME_LENGTH - 1]}…" for name in names)


@dataclass(frozen=True)
class Layer:
    """Boxes in the camera frame that share a style."""

    boxes: Boxes
    style: Style = TRUTH
    labels: Sequence[str] | None = None
    """One label per box, replacing the class, track ID, range and score. An empty string hides the label."""
    colors: Sequence[Color] | None = None
    """One color per box, replacing the style's."""

    def __post_init__(self) -> None:
        if not isinstance(self.boxes, Boxes):
            raise LAA3DError(f"boxes must be Boxes, got {type(self.boxes).__name__}. Use Boxes.concatenate.")
        for name, values in (("labels", self.labels), ("colors", self.colors)):
            if values is not None and len(values) != len(self.boxes):
                raise LAA3DError(f"Got {len(values)} {name} for {len(self.boxes)} boxes. Pass one per box.")

    def identity(self, row: int) -> TrackKey:
        """Return the `TrackKey` of the box at `row`."""
        category, track_id = (
            None if column is None else column[row] for column in (self.boxes.category, self.boxes.track_id)
        )
        return TrackKey(self.style.dashed, category, track_id)

    def color(self, row: int) -> Color:
        """Return the RGB color of the box at `row`."""
        return self.style.color if self.colors is None else self.colors[row]

    def label(self, row: int) -> str:
        """Return the label of the box at `row`, such as "MAV #3 · 85 m · 0.91"."""
        if self.labels is not None:
            return str(self.labels[row])
        range_m, score = math.hypot(*self.boxes.center[row].tolist()), self.boxes.score
        has_range = self.boxes.range_std_m is None or self.boxes.range_std_m[row] != math.inf
        parts = [
            self.identity(row).name,
            f"{range_m:.{1 if range_m < 100 else 0}f} m" if has_range else "",
            "" if score is None else f"{score[row]:.2f}",
        ]
        return " · ".join(filter(None, parts))

    def only(self, rows: IntArray) -> Layer:
        """Return a layer of the boxes at `rows`, with their labels and colors."""
        row_list = rows.tolist()
        return Layer(self.boxes[rows], self.style, list(map(self.label, row_list)), list(map(self.color, row_list)))

    def by_importance(self) -> IntArray:
        """Return row indices in priority order for labels and insets: by descending score, or else ascending range."""
        return np.argsort(self.boxes.range_m if self.boxes.score is None else -self.boxes.score, kind="stable")


class Scene:
    """The visible boxes of all layers as one batch, ordered by layer and then by priority."""

    def __init__(self, layers: Sequence[Layer], camera: Camera) -> None:
        self.layers, self.camera = layers, camera
        orders = [layer.by_importance() for layer in layers]
        boxes = Boxes.concatenate(layer.boxes[order] for layer, order in zip(layers, orders, strict=True))
        bounds_px = boxes.box2d(camera)
        is_visible = ~np.isnan(bounds_px[:, 0])
        self.boxes, self.bounds_px = boxes[is_visible], bounds_px[is_visible]
        self.layer = np.repeat(np.arange(len(layers)), [len(order) for order in orders])[is_visible]
        rows = np.concatenate([np.arange(0), *orders])[is_visible]
        self._sources = [(layers[layer], row) for layer, row in zip(self.layer.tolist(), rows.tolist(), strict=True)]
        self.colors = [layer.color(row) for layer, row in self._sources]
        self.dashed = np.array([layer.style.dashed for layer, _ in self._sources], bool)
        self.corners = self.boxes.corners()

    def __len__(self) -> int:
        return len(self.boxes)

    @cached_property
    def span_px(self) -> FloatArray:
        """(N,) longer side of each projected box, before clipping to the image."""
        spans = np.ptp(self.camera.project(self.corners), axis=1).max(axis=1)
        return np.where(np.isnan(spans), np.inf, spans)

    @cached_property
    def track_keys(self) -> list[TrackKey]:
        """The `TrackKey` of each box."""
        return [layer.identity(row) for layer, row in self._sources]

    def get_label(self, box_index: int) -> str:
        """Return the label of the box at `box_index`."""
        layer, row = self._sources[box_index]
        return layer.label(row)
