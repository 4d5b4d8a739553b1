"""Attributes of annotations and frames, and their values in a selection."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from laa3d_devkit.analysis import bins
from laa3d_devkit.errors import NotFoundError
from laa3d_devkit.tables.arrow import dictionary_encode
from laa3d_devkit.tables.query.conditions import compute_box_measure
from laa3d_devkit.tables.query.selection import Selection
from laa3d_devkit.utils.parallel import make_block_slices, map_in_threads
from laa3d_devkit.utils.text import format_suggestion
from laa3d_devkit.utils.typing import FloatArray, IntArray


@dataclass(frozen=True)
class Attribute:
    """A categorical or numeric attribute of annotations or frames."""

    name: str
    title: str
    table: str
    """The table that the attribute describes: "annotation" or "frame"."""
    unit: str = ""
    compute_edges: Callable[[FloatArray], FloatArray] | None = None
    """Computes the histogram bin edges of a numeric attribute; None for a categorical one."""

    @property
    def label(self) -> str:
        """The title with the unit."""
        return f"{self.title} ({self.unit})" if self.unit else self.title


ATTRIBUTES = {
    attribute.name: attribute
    for attribute in (
        Attribute("category", "class", "annotation"),
        Attribute("aircraft_type", "aircraft type", "annotation"),
        Attribute("annotations_per_frame", "aircraft in a frame", "frame", "", bins.compute_integer_edges),
        Attribute("range_m", "range", "annotation", "m", bins.compute_linear_edges),
        Attribute("length", "length", "annotation", "m", bins.compute_log_edges),
        Attribute("size_px", "size in the image", "annotation", "px", bins.compute_log_edges),
        Attribute("yaw_deg", "yaw", "annotation", "deg", bins.compute_angle_edges),
        Attribute("pitch_deg", "pitch", "annotation", "deg", bins.compute_angle_edges),
        Attribute("roll_deg", "roll", "annotation", "deg", bins.compute_angle_edges),
        Attribute("background", "background", "frame"),
        Attribute("weather", "weather", "frame"),
        Attribute("time_of_day", "time of day", "frame"),
        Attribute("focal_px", "focal length", "frame", "px", bins.compute_log_edges),
        Attribute("domain", "domain", "frame"),
    )
}
_ANGLES = ("yaw_deg", "pitch_deg", "roll_deg")


def get_attributes(names: str | Iterable[str]) -> list[Attribute]:
    """Return the attributes in `names`, without duplicates."""
    unique_names = list(dict.fromkeys([names] if isinstance(names, str) else names))
    for name in unique_names:
        if name not in ATTRIBUTES:
            raise NotFoundError(f"There is no attribute {name!r}. {format_suggestion(str(name), list(ATTRIBUTES))}")
    return [ATTRIBUTES[name] for name in unique_names]


class AttributeColumns:
    """Attribute values of a selection's annotations and frames, in row order."""

    def __init__(self, selection: Selection) -> None:
        self.selection, self._store = selection, selection.store
        self._frames, self._annotations = selection.get_row_indices("frame"), selection.get_row_indices("annotation")
        # A slice avoids copying every column.
        self._rows = slice(None) if selection.is_unfiltered("annotation") else self._annotations

    def count(self, table: str) -> int:
        """Return the selected row count of `table`."""
        return self.selection.count_rows(table)

    def get_frame_indices(self, table: str) -> IntArray:
        """Return the store's frame index for each selected row of `table`."""
        return self._frames if table == "frame" else self._store.get_column("annotation", "frame")[self._rows]

    def get_sequence_indices(self, table: str) -> IntArray:
        """Return the store's sequence index for each selected row of `table`."""
        return self._store.get_column("frame", "sequence")[self.get_frame_indices(table)]

    def get_categorical(self, name: str) -> tuple[IntArray, list[str]]:
        """Return the per-row codes (-1 if missing) and the value names of the categorical attribute `name`."""
        if ATTRIBUTES[name].table == "annotation":
            return self._store.get_column("annotation", name)[self._rows], self._store.get_column(name, "name")[
                :-1
            ].tolist()
        codes, names = dictionary_encode(self._store.get_arrow_column("sequence", name))
        return codes[self.get_sequence_indices("frame")], names

    def get_numeric(self, name: str) -> FloatArray:
        """Return the per-row values (NaN if missing) of the numeric attribute `name`."""
        store = self._store
        if store.is_2d and ATTRIBUTES[name].table == "annotation":
            sizes_px = store.get_labeled_boxes2d(self._annotations).size_px
            return sizes_px if name == "size_px" else np.full_like(sizes_px, np.nan)
        if name in _ANGLES:
            return self._angles_deg[_ANGLES.index(name)]
        if name == "size_px":
            return self._compute_sizes_px()
        if name == "focal_px":
            return store.get_column("frame", "fx")[self._frames]
        if name == "annotations_per_frame":
            counts = np.bincount(self.get_frame_indices("annotation"), minlength=store.row_counts["frame"])
            return np.where(store.get_column("frame", "labelled"), counts, np.nan)[self._frames]
        return compute_box_measure(
            store, name, store.get_box_geometry(self._rows), self.get_frame_indices("annotation")
        )

    @cached_property
    def _angles_deg(self) -> FloatArray:
        boxes = self._store.get_box_geometry(self._rows)
        angles_deg = np.empty((3, len(boxes)))

        def fill(rows: slice) -> None:
            angles_deg[:, rows] = boxes[rows].yaw_pitch_roll_deg.T

        map_in_threads(fill, make_block_slices(len(boxes)))
        return angles_deg

    def _compute_sizes_px(self) -> FloatArray:
        """Compute `size_px` as `select` does: from the labeled 2D box if there is no camera, and NaN if out of view."""
        store, frame_indices = self._store, self.get_frame_indices("annotation")
        has_camera = store.has_camera()[frame_indices]
        if has_camera.all():
            sizes_px = compute_box_measure(store, "size_px", store.get_box_geometry(self._rows), frame_indices)
        else:
            x1, y1, x2, y2 = store.get_column("annotation", "box2d")[self._rows].T
            sizes_px, boxes = np.maximum(x2 - x1, y2 - y1), store.get_box_geometry(self._annotations[has_camera])
            sizes_px[has_camera] = compute_box_measure(store, "size_px", boxes, frame_indices[has_camera])
        return np.where(sizes_px > 0, sizes_px, np.nan)
