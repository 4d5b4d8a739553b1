"""Detection of KITTI files whose `rotation_y` is in degrees."""

from __future__ import annotations

import numpy as np

from laa3d_devkit.formats.common.text_reader import TokenizedLines
from laa3d_devkit.utils.typing import FloatArray, IntArray

_ALPHA_TOLERANCE_RAD = 0.1
_MAX_INITIAL_RAD = 8 * np.pi


def wrap_angle(angle_rad: FloatArray) -> FloatArray:
    """Return `angle_rad` wrapped to [-pi, pi)."""
    return (angle_rad + np.pi) % (2 * np.pi) - np.pi


def reject_degrees(
    lines: TokenizedLines, rotation_y: FloatArray, alpha: FloatArray, location_m: FloatArray, track_keys: IntArray
) -> None:
    """Raise if `rotation_y` is in degrees. Unwrapped radians of any magnitude are valid.

    `alpha` decides where it is consistent with one unit. Otherwise the first box of each track does, because a
    tracker unwraps from an initial angle near zero. `track_keys` is -1 for a box without a track.
    """
    rows = np.flatnonzero(np.abs(rotation_y) > 2 * np.pi)
    if not len(rows) or np.abs(rotation_y).max() > 360:
        return
    bearing_rad = np.arctan2(location_m[rows, 0], location_m[rows, 2])

    def is_consistent_with_alpha(rotation_rad: FloatArray, alpha_rad: FloatArray) -> bool:
        return bool(np.median(np.abs(wrap_angle(rotation_rad - bearing_rad - alpha_rad))) < _ALPHA_TOLERANCE_RAD)

    if is_consistent_with_alpha(rotation_y[rows], alpha[rows]):
        return
    is_initial = track_keys < 0
    is_initial[np.unique(track_keys, return_index=True)[1]] = True
    alpha_is_placeholder = np.isin(alpha[rows], (0, -1, -10)).all()
    if (np.abs(rotation_y[is_initial]) > _MAX_INITIAL_RAD).any() or (
        not alpha_is_placeholder
        and any(
            is_consistent_with_alpha(np.radians(rotation_y[rows]), alpha_rad)
            for alpha_rad in (alpha[rows], np.radians(alpha[rows]))
        )
    ):
        lines.raise_row_error(
            int(rows[0]),
            f"rotation_y is {rotation_y[rows[0]]:g}, and the column looks like degrees. Write radians from -pi to pi",
        )
