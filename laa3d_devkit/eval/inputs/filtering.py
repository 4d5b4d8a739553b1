"""Apply the protocol's filter to ground truth and results, and sort the boxes independently of file order."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from laa3d_devkit.eval.inputs.scope import DroppedCounts
from laa3d_devkit.eval.protocol import Protocol
from laa3d_devkit.geometry import Boxes
from laa3d_devkit.tables.storage.store import Store
from laa3d_devkit.utils.arrays import order_by
from laa3d_devkit.utils.parallel import make_block_slices, map_in_threads
from laa3d_devkit.utils.typing import AnyArray, FloatArray, IntArray

TOLERANCE = 1e-9
"""Added to limits, so that a value equal to a limit passes despite floating-point rounding."""

UNKNOWN_CLASS = "not in the protocol"
OUTSIDE_IMAGE = "outside the image"

_DROP_REASONS = ("", UNKNOWN_CLASS, "beyond the range", OUTSIDE_IMAGE, "too small")
_GEOMETRY_FIELDS = ("center", "size", "rotation")


@dataclass(frozen=True, eq=False)
class BoxSet:
    """Ground truth or results after filtering, sorted by frame, class, descending score, then x, y, z."""

    source: Boxes
    """All annotations of the dataset, or all results."""
    rows: IntArray
    """The row in `source` of each box."""
    frames: IntArray
    """The frame row of each box."""
    classes: IntArray
    """Indices into the protocol's classes."""
    center: FloatArray
    box2d: FloatArray
    score: FloatArray

    def __len__(self) -> int:
        return len(self.rows)

    def get_boxes(self, indices: IntArray | slice = slice(None)) -> Boxes:
        """Return the center, size and rotation of the boxes at `indices`."""
        return _take_geometry(self.source, self.rows[indices])

    def take(self, indices: IntArray) -> BoxSet:
        """Select the boxes at the ascending `indices`."""
        columns = {name: column.take(indices, axis=0) for name, column in vars(self).items() if name != "source"}
        return BoxSet(self.source, **columns)


def _take_geometry(boxes: Boxes, rows: IntArray) -> Boxes:
    return Boxes.unchecked(**{name: getattr(boxes, name).take(rows, axis=0) for name in _GEOMETRY_FIELDS})


def filter_boxes(
    store: Store,
    protocol: Protocol,
    boxes: Boxes,
    rows: IntArray,
    frames: IntArray,
    category: tuple[IntArray, list[str]],
    get_tiebreaker: Callable[[IntArray], AnyArray],
) -> tuple[BoxSet, DroppedCounts]:
    """Filter boxes by the protocol's classes and limits, and sort them.

    Args:
        store: The dataset's tables, for the cameras.
        protocol: The classes and limits.
        boxes: All N annotations or results.
        rows: The rows of `boxes` to filter.
        frames: (N,) frame row of each box.
        category: (N,) category codes, and the name of each code.
        get_tiebreaker: Maps rows to a sort key for boxes that are otherwise identical.

    Returns:
        The remaining boxes, and the number of dropped boxes by class and reason.
    """
    codes, names = category
    class_index_by_name = {name.casefold(): index for index, name in enumerate(protocol.classes)}
    class_by_code = np.array([class_index_by_name.get(name.casefold(), -1) for name in names], np.int64)
    max_range_m = np.array([limits.max_range_m for limits in protocol.classes.values()])
    sorted_rows = rows[np.argsort(frames[rows], kind="stable")]
    sorted_frames = frames[sorted_rows]

    def filter_block(span: slice) -> tuple[AnyArray, ...]:
        # Both ends move back to the start of their frame, so that no frame is in two blocks.
        bounds = [sorted_frames.searchsorted(sorted_frames[i]) if i < len(rows) else i for i in (span.start, span.stop)]
        block_rows = sorted_rows[bounds[0] : bounds[1]]
        block_frames, block_codes = sorted_frames[bounds[0] : bounds[1]], codes[block_rows]
        block_boxes = _take_geometry(boxes, block_rows)
        box2d, classes = block_boxes.box2d(store.get_cameras(block_frames, "Scoring")), class_by_code[block_codes]
        size_px = np.maximum(box2d[:, 2] - box2d[:, 0], box2d[:, 3] - box2d[:, 1])
        drop_masks = [classes < 0, block_boxes.range_m > max_range_m[classes] + TOLERANCE, np.isnan(size_px)]
        # An index into _DROP_REASONS, where 0 keeps the box.
        reason = np.select([*drop_masks, size_px < protocol.min_size_px - TOLERANCE], [1, 2, 3, 4])
        score = np.ones(len(block_rows)) if boxes.score is None else boxes.score[block_rows]
        # Dropped boxes get distinct negative keys, so they sort first and are sliced off `order`.
        group = np.where(
            reason == 0, block_frames * len(class_index_by_name) + classes, -1 - np.arange(len(block_rows))
        )
        sortable_rotation = np.fmax(block_boxes.rotation, -2)  # an unknown rotation (NaN) sorts first
        keys = [group, -score, *block_boxes.center.T, *block_boxes.size.T, *sortable_rotation.T]
        order = order_by([*keys, get_tiebreaker(block_rows)])[np.count_nonzero(reason) :]
        reason_counts = np.bincount(
            block_codes * len(_DROP_REASONS) + reason, minlength=len(names) * len(_DROP_REASONS)
        )
        return reason_counts, *(
            column.take(order, axis=0)
            for column in (block_rows, block_frames, classes, block_boxes.center, box2d, score)
        )

    block_counts, *columns = zip(*map_in_threads(filter_block, make_block_slices(len(rows))), strict=True)
    dropped = {
        name: {reason: count for reason, count in zip(_DROP_REASONS, counts, strict=True) if reason and count}
        for name, counts in zip(
            names, np.sum(block_counts, axis=0).reshape(-1, len(_DROP_REASONS)).tolist(), strict=True
        )
    }
    box_set = BoxSet(boxes, *map_in_threads(np.concatenate, columns))
    return box_set, {name: reasons for name, reasons in dropped.items() if reasons}
