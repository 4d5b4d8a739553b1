"""Convert the rotations and 2D boxes of external formats to schema columns."""

from __future__ import annotations

import numpy as np

from laa3d_devkit.errors import LAA3DError
from laa3d_devkit.formats.common.camera_columns import RowLocator
from laa3d_devkit.geometry import rotations
from laa3d_devkit.utils.arrays import find_first_true
from laa3d_devkit.utils.parallel import make_block_slices
from laa3d_devkit.utils.typing import FloatArray


def matrices_to_quaternions(matrices: FloatArray, locate_row: RowLocator, name: str) -> FloatArray:
    """Validate rotation `matrices` (N, 3, 3) and return quaternions (N, 4). An all-NaN matrix stays unknown."""
    result = np.full((len(matrices), 4), np.nan)
    for block in make_block_slices(len(matrices)):
        rows = block.start + np.flatnonzero(~np.isnan(matrices[block]).all(axis=(1, 2)))
        if (index := find_first_true(~rotations.is_rotation(block_matrices := matrices[rows]))) is not None:
            raise LAA3DError(
                f"{locate_row(int(rows[index]))}: {name} is {block_matrices[index].tolist()}, but must be a "
                "rotation: orthonormal, with a determinant of +1."
            )
        result[rows] = rotations.matrix_to_quaternion(block_matrices)
    return result


def normalize_quaternions(values: FloatArray, locate_row: RowLocator, name: str) -> FloatArray:
    """Validate the quaternions `values` (N, 4) and scale them to unit length. An all-NaN row stays unknown."""
    squared_norm = np.einsum("ij,ij->i", values, values)
    if (
        row := find_first_true(~((squared_norm > 1e-12) & (squared_norm < 1e300)) & ~np.isnan(values).all(axis=1))
    ) is not None:
        raise LAA3DError(
            f"{locate_row(row)}: {name} is {values[row].tolist()}, but must be a quaternion that is not zero."
        )
    return rotations.normalize(values)


def corners_to_box2d(corners_px: FloatArray) -> FloatArray:
    """Return (N, 4) x1, y1, x2, y2. Formats write an unknown box with zero area, which becomes NaN."""
    return np.where((corners_px[:, 2:] > corners_px[:, :2]).all(axis=1, keepdims=True), corners_px, np.nan)


def xywh_to_box2d(xywh_px: FloatArray) -> FloatArray:
    """Convert (N, 4) left, top, width and height as `corners_to_box2d` does."""
    return corners_to_box2d(np.hstack([xywh_px[:, :2], xywh_px[:, :2] + xywh_px[:, 2:]]))
