"""The columns that `to_pandas` adds to a table of boxes: the computed attributes that `select` filters on."""

from __future__ import annotations

import numpy as np

from laa3d_devkit.geometry import Boxes
from laa3d_devkit.tables.arrow import Arrow, Table, replace_columns, take_rows, to_arrow
from laa3d_devkit.tables.query.conditions import PROJECTED_MEASURES, compute_box_measure
from laa3d_devkit.tables.query.selection import Selection
from laa3d_devkit.tables.storage.store import Store
from laa3d_devkit.tables.storage.tokens import get_token_column
from laa3d_devkit.utils.typing import FloatArray, IntArray


def compute_measure_columns(store: Store, boxes: Boxes, frame_indices: IntArray) -> dict[str, FloatArray]:
    """Compute the range, angles and pixel measures of `boxes`, which are in the frames `frame_indices` of `store`.

    A measure is NaN if the rotation or camera that it needs is unknown.
    """
    columns = {"range_m": boxes.range_m}
    columns |= zip(("yaw_deg", "pitch_deg", "roll_deg"), boxes.yaw_pitch_roll_deg.T, strict=True)
    rows = np.flatnonzero(store.has_camera()[frame_indices] & ~np.isnan(columns["range_m"]))
    for name in PROJECTED_MEASURES:
        columns[name] = np.full(len(boxes), np.nan)
        if len(rows):
            columns[name][rows] = compute_box_measure(store, name, boxes[rows], frame_indices[rows])
    return columns | {"focal_px": store.get_column("frame", "fx")[frame_indices]}


def compute_annotation_columns(selection: Selection) -> dict[str, FloatArray]:
    """Compute `compute_measure_columns` for the annotations of `selection`."""
    store, rows = selection.store, selection.get_row_indices("annotation")
    if store.is_2d:
        focal_px = store.get_column("frame", "fx")[store.get_column("annotation", "frame")[rows]]
        size_px = store.get_labeled_boxes2d(rows).size_px
        return {"range_m": np.full(len(rows), np.nan), "size_px": size_px, "focal_px": focal_px}
    return compute_measure_columns(store, store.get_box_geometry(rows), store.get_column("annotation", "frame")[rows])


def extend_label_table(table: Table, selection: Selection) -> Table:
    """Return `table`, the box table of `selection`, with the measures and tokens of each row."""
    store, frames, annotations = selection.store, *map(selection.get_row_indices, ("frame", "annotation"))
    box_counts = np.bincount(store.get_column("annotation", "frame")[annotations], minlength=store.row_counts["frame"])
    row_frames = np.repeat(frames, np.maximum(box_counts[frames], 1))
    has_box = box_counts[row_frames] > 0
    box_indices = np.where(has_box, np.cumsum(has_box) - 1, -1)
    columns: dict[str, Arrow] = {
        name: to_arrow(values) for name, values in compute_annotation_columns(selection).items()
    }
    columns["annotation_token"] = get_token_column(store, "annotation", annotations)
    columns["instance_token"] = get_token_column(
        store, "instance", store.get_column("annotation", "instance")[annotations]
    )
    return replace_columns(
        table,
        **{name: take_rows(column, box_indices) for name, column in columns.items() if name != "focal_px"},
        frame_token=get_token_column(store, "frame", row_frames),
        focal_px=store.get_column("frame", "fx")[row_frames],
    )
