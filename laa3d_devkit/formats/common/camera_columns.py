"""Convert the intrinsics and image sizes of external formats to frame columns."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np

from laa3d_devkit import media
from laa3d_devkit.errors import LAA3DError
from laa3d_devkit.formats.common.image_size import ImageSize
from laa3d_devkit.geometry import Camera
from laa3d_devkit.tables.arrow import Arrow, take_rows
from laa3d_devkit.tables.storage.image_paths import to_posix_paths
from laa3d_devkit.utils.arrays import find_first_true, mark_run_starts
from laa3d_devkit.utils.text import show_progress
from laa3d_devkit.utils.typing import AnyArray, FloatArray, IntArray

RowLocator = Callable[[int], str]
"""Maps a row index to its file and record, for error messages."""


def make_intrinsic_columns(K: FloatArray, locate_row: RowLocator, name: str) -> dict[str, AnyArray]:
    """Validate `K` (N, 3, 3) and return fx, fy, cx, cy and skew. An all-NaN matrix stays unknown."""
    has_pinhole_form = np.abs(K.reshape(-1, 9)[:, [3, 6, 7, 8]] - [0, 0, 0, 1]).max(axis=1) < 1e-6
    is_valid = has_pinhole_form & np.isfinite(K).all(axis=(1, 2)) & (K[:, 0, 0] > 0) & (K[:, 1, 1] > 0)
    if (row := find_first_true(~is_valid & ~np.isnan(K).all(axis=(1, 2)))) is not None:
        raise LAA3DError(
            f"{locate_row(row)}: {name} is {K[row].tolist()}, but must be [[fx, skew, cx], [0, fy, cy], [0, 0, 1]] "
            "with positive fx and fy."
        )
    skew = np.where(K[:, 0, 1] == 0, np.nan, K[:, 0, 1])
    return {"fx": K[:, 0, 0], "fy": K[:, 1, 1], "cx": K[:, 0, 2], "cy": K[:, 1, 2], "skew": skew}


def make_camera_batch(K: FloatArray, size: IntArray) -> Camera:
    """Build a batched camera from `K` (N, 3, 3) and image `size` (N, 2)."""
    return Camera(K[:, 0, 0], K[:, 1, 1], K[:, 0, 2], K[:, 1, 2], size[:, 0], size[:, 1], None, K[:, 0, 1])


def find_first_image(root: Path, images: Iterable[str]) -> str | None:
    """Return the first of `images` that exists under `root`, or None."""
    return next((image for image in images if os.path.isfile(os.path.join(root, image))), None)


def read_image_sizes(root: Path, images: Iterable[str | None], default_size: ImageSize | None = None) -> IntArray:
    """Read (N, 2) width and height from the headers of `images`. A None entry gets `default_size`, or -1."""
    paths = show_progress(list(images), "Reading image sizes", unit="image")
    sizes = [media.image_size(root / image) if image else default_size or (-1, -1) for image in paths]
    return np.array(sizes, np.int64).reshape(-1, 2)


def fill_missing_sizes(
    size: IntArray, root: Path, images: Arrow | None, groups: IntArray, default_size: ImageSize | None
) -> IntArray:
    """Replace each (-1, -1) in `size` (N, 2) by the size of one image of its group, or else by `default_size`."""
    filled, missing_rows = size.copy(), np.flatnonzero((size == -1).all(axis=1))
    if images is not None and len(missing_rows):
        missing_rows = missing_rows[np.argsort(groups[missing_rows], kind="stable")]
        paths = to_posix_paths(take_rows(images, missing_rows)).to_pylist()
        starts = mark_run_starts(groups[missing_rows])
        edges = itertools.pairwise([*np.flatnonzero(starts).tolist(), len(missing_rows)])
        sample_images = (find_first_image(root, filter(None, paths[start:stop])) for start, stop in edges)
        filled[missing_rows] = read_image_sizes(root, sample_images)[np.cumsum(starts) - 1]
    filled[(filled == -1).all(axis=1)] = default_size or -1
    return filled


def make_size_columns(size: IntArray) -> dict[str, AnyArray]:
    """Return image_width and image_height from `size` (N, 2). Sizes below 1 become -1 (unknown)."""
    valid_size = np.where((size > 0).all(axis=1, keepdims=True), size, -1)
    return {"image_width": valid_size[:, 0], "image_height": valid_size[:, 1]}
