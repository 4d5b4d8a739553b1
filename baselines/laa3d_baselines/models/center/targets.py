"""Build the training targets of the center-based models."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from laa3d_baselines.data.detection_dataset import concatenate_columns
from laa3d_baselines.data.image_ops import stack_images
from laa3d_baselines.data.labeled_image import LabeledImage, compute_area_px, get_class_names, has_known_range
from laa3d_baselines.data.labels2d import ANY_CLASS
from laa3d_baselines.models.center.coding import BoxCoder
from laa3d_baselines.models.center.network import Centers
from laa3d_baselines.models.common.pose_coding import compute_relative_focal
from laa3d_devkit.utils.typing import AnyArray, FloatArray, IntArray

_SIGMA_FRACTION = 0.09  # of the box extent; equivalent to CenterNet's radius for an IoU of 0.7
_MIN_SIGMA_CELLS = 0.5  # CenterNet's radius is 0 under 15 px, which fully penalizes a near miss
_NEIGHBOR_OFFSETS = np.array([(x, y) for y in (0, -1, 1) for x in (0, -1, 1)])
_MIN_HEATMAP_SCORE = 0.1


class CenterTargets(NamedTuple):
    """A training batch. Its K rows are the regression cells: each center and its high-score neighbors."""

    images: Tensor
    """(N, height, width, 3), uint8."""
    heatmap: Tensor
    """(N, classes, rows, columns), exactly 1 at the centers."""
    ignore_mask: Tensor
    """(N, 1, rows, columns) cells excluded from the background loss."""
    centers: Centers
    code: dict[str, Tensor]
    """The targets of `BoxCoder.encode`, and `log_extent`: the log width and height of the 2D box in cells."""
    row_weights: Tensor
    """(K,) loss weights, which sum to 1 over the rows of a box."""
    count: Tensor  # type: ignore[assignment]
    """The number of boxes."""
    any_class_mask: Tensor
    """(N, 1, rows, columns) the centers of the boxes of `ANY_CLASS`, where `heatmap` is 1 for every class."""


def encode_targets(coder: BoxCoder, labeled_images: Sequence[LabeledImage]) -> CenterTargets:
    """Stack `labeled_images` into a batch with heatmaps and regression targets."""
    images = stack_images([labeled_image.image for labeled_image in labeled_images])
    grid_shape = (images.shape[1] // coder.stride, images.shape[2] // coder.stride)
    heatmap = np.zeros((len(labeled_images), len(coder.categories), *grid_shape), np.float32)
    ignore_mask = np.zeros((len(labeled_images), 1, *grid_shape), bool)
    any_class_mask, image_rows = np.zeros_like(ignore_mask), []
    for index, labeled_image in enumerate(labeled_images):
        for x1, y1, x2, y2 in labeled_image.ignored_px / coder.stride:
            ignore_mask[index, :, int(y1) : int(np.ceil(y2)), int(x1) : int(np.ceil(x2))] = True
        columns = _encode_image_targets(coder, labeled_image, heatmap[index], any_class_mask[index, 0])
        image_rows.append(columns | {"image": np.full(len(columns["row_weight"]), index)})
    rows = concatenate_columns(image_rows)
    centers = Centers(*(rows.pop(name) for name in Centers._fields))
    row_weights = rows.pop("row_weight")
    box_count = torch.tensor(sum(len(labeled_image.boxes) for labeled_image in labeled_images))
    return CenterTargets(
        torch.from_numpy(images),
        torch.from_numpy(heatmap),
        torch.from_numpy(ignore_mask),
        centers,
        rows,
        row_weights,
        box_count,
        torch.from_numpy(any_class_mask),
    )


def _encode_image_targets(
    coder: BoxCoder, labeled_image: LabeledImage, heatmap: AnyArray, any_class_mask: AnyArray
) -> dict[str, AnyArray]:
    """Draw the boxes into `heatmap` (classes, rows, columns) and `any_class_mask`; return the regression targets."""
    names = get_class_names(labeled_image.boxes)
    is_any_class = np.array([name == ANY_CLASS for name in names], bool)
    class_indices = np.array([0 if name == ANY_CLASS else coder.categories.index(name) for name in names], np.int64)
    box2d_cells = labeled_image.box2d / coder.stride
    extent = box2d_cells[:, 2:] - box2d_cells[:, :2]
    last_cell = np.array([heatmap.shape[2], heatmap.shape[1]]) - 1  # x, y
    peaks = np.minimum((box2d_cells[:, :2] + extent / 2).astype(np.int64), last_cell)
    gaussians = _render_gaussians(peaks, np.maximum(_SIGMA_FRACTION * extent, _MIN_SIGMA_CELLS), heatmap.shape[1:])
    for class_index, gaussian in zip(class_indices, gaussians, strict=True):
        np.maximum(heatmap[class_index], gaussian, out=heatmap[class_index])
    for (column, row), gaussian in zip(peaks[is_any_class], gaussians[is_any_class], strict=True):
        np.maximum(heatmap, gaussian, out=heatmap)
        any_class_mask[row, column] = True

    box_indices, cells, row_weights = _assign_regression_cells(
        peaks, gaussians, class_indices, compute_area_px(labeled_image.box2d)
    )
    is_regressed = has_known_range(labeled_image.boxes)[box_indices]  # a 2D label supervises only the heatmap
    camera = labeled_image.camera.take(box_indices)
    return coder.encode(labeled_image.boxes[box_indices], camera, cells) | {
        "log_extent": np.log(np.maximum(extent[box_indices], 0.1)),
        "cell": cells,
        "category": class_indices[box_indices],
        "log_focal": np.log(compute_relative_focal(camera)) + np.zeros(len(box_indices)),
        "row_weight": row_weights * is_regressed,
    }


def _render_gaussians(peaks: IntArray, sigmas: FloatArray, grid_shape: tuple[int, ...]) -> AnyArray:
    """Return (boxes, rows, columns): one Gaussian per peak."""
    x_profile, y_profile = (
        np.exp(-0.5 * ((np.arange(cell_count) - peaks[:, [axis]]) / sigmas[:, [axis]]) ** 2).astype(np.float32)
        for axis, cell_count in enumerate(grid_shape[::-1])
    )
    return y_profile[:, :, None] * x_profile[:, None, :]


def _assign_regression_cells(
    peaks: IntArray, gaussians: AnyArray, class_indices: IntArray, areas_px: FloatArray
) -> tuple[IntArray, IntArray, FloatArray]:
    """Return the box index, cell and loss weight of each regression row.

    A predicted peak is often one cell off, so the neighbors are trained too. Per class, a cell is assigned to the box
    with the highest Gaussian there; ties go to the largest box.
    """
    box_indices = np.repeat(np.arange(len(peaks)), len(_NEIGHBOR_OFFSETS))
    _, row_count, column_count = gaussians.shape
    cells = (peaks[:, None] + _NEIGHBOR_OFFSETS).reshape(-1, 2).clip(0, [column_count - 1, row_count - 1])
    cell_scores = gaussians[box_indices, cells[:, 1], cells[:, 0]]
    order = np.lexsort((-areas_px[box_indices], -cell_scores))
    class_and_cell = np.column_stack([class_indices[box_indices], cells])
    _, first_occurrences = np.unique(class_and_cell[order], axis=0, return_index=True)
    rows = order[first_occurrences]
    rows = rows[cell_scores[rows] >= _MIN_HEATMAP_SCORE]
    box_indices, cell_scores = box_indices[rows], cell_scores[rows]
    return box_indices, cells[rows], cell_scores / np.bincount(box_indices, cell_scores)[box_indices]
