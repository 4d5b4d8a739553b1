"""Match the boxes in a format's files, which may have been edited, to sidecar rows."""

from __future__ import annotations

import numpy as np

from laa3d_devkit.geometry.vectors import norm
from laa3d_devkit.utils.arrays import concatenate_ranges
from laa3d_devkit.utils.typing import FloatArray, IntArray

_POSITION_TOLERANCE_M = 1e-3


def match_sidecar_boxes(
    frames: IntArray,
    center: FloatArray,
    max_distance_m: FloatArray,
    sidecar_frames: IntArray,
    sidecar_center: FloatArray,
) -> IntArray:
    """Return the matching sidecar row of each box, or -1.

    A box matches the row with the same index in its frame if the center is unchanged. Otherwise it matches the nearest
    unmatched row of its frame within `max_distance_m`.
    """
    matches = np.full(len(frames), -1)
    if not (len(frames) and len(sidecar_frames)):
        return matches
    order, sidecar_order = np.argsort(frames, kind="stable"), np.argsort(sidecar_frames, kind="stable")
    sorted_frames, sorted_sidecar_frames = frames[order], sidecar_frames[sidecar_order]
    same_index_rows = sidecar_order[
        np.minimum(
            sorted_sidecar_frames.searchsorted(sorted_frames)
            + np.arange(len(sorted_frames))
            - sorted_frames.searchsorted(sorted_frames),
            len(sidecar_order) - 1,
        )
    ]
    unmoved = (sidecar_frames[same_index_rows] == sorted_frames) & (
        norm(sidecar_center[same_index_rows] - center[order]) < _POSITION_TOLERANCE_M
    )
    matches[order[unmoved]] = same_index_rows[unmoved]

    unmatched, unmatched_sidecar = order[~unmoved], sidecar_order[~np.isin(sidecar_order, same_index_rows[unmoved])]
    starts, stops = (
        sidecar_frames[unmatched_sidecar].searchsorted(frames[unmatched], side) for side in ("left", "right")
    )
    boxes, candidates = np.repeat(unmatched, stops - starts), unmatched_sidecar[concatenate_ranges(starts, stops)]
    distance_m = norm(center[boxes] - sidecar_center[candidates])
    pairs = np.argsort(distance_m, kind="stable")
    pairs = pairs[distance_m[pairs] <= max_distance_m[boxes[pairs]]]
    for side in (boxes, candidates):  # keep each box's nearest candidate, then each candidate's nearest box
        pairs = pairs[np.sort(np.unique(side[pairs], return_index=True)[1])]
    matches[boxes[pairs]] = candidates[pairs]
    return matches
