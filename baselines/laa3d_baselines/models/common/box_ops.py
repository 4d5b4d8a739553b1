"""Operations on 2D box tensors (..., 4) as x1, y1, x2, y2. Leading axes broadcast."""

from __future__ import annotations

import torch
from torch import Tensor

_MIN_AREA = 1e-6


def compute_area(box_px: Tensor) -> Tensor:
    """Return the area of `box_px`; 0 for a negative width or height."""
    return (box_px[..., 2] - box_px[..., 0]).clamp(min=0) * (box_px[..., 3] - box_px[..., 1]).clamp(min=0)


def compute_center(box_px: Tensor) -> Tensor:
    """Return the (..., 2) center of `box_px`."""
    return (box_px[..., :2] + box_px[..., 2:]) / 2


def compute_extent(box_px: Tensor) -> Tensor:
    """Return the (..., 2) width and height of `box_px`."""
    return box_px[..., 2:] - box_px[..., :2]


def build_boxes(center_px: Tensor, extent_px: Tensor | float) -> Tensor:
    """Build boxes from `center_px` (..., 2) and `extent_px`."""
    return torch.cat([center_px - extent_px / 2, center_px + extent_px / 2], -1)


def compute_bounding_box(points_px: Tensor) -> Tensor:
    """Return the bounding box of `points_px` (..., P, 2)."""
    return torch.cat([points_px.amin(-2), points_px.amax(-2)], -1)


def compute_iou(first: Tensor, second: Tensor, *, generalized: bool = False) -> Tensor:
    """Return the IoU of `first` and `second`, or the GIoU in [-1, 1] if `generalized`."""
    lower, upper = torch.minimum(first, second), torch.maximum(first, second)
    intersection = compute_area(torch.cat([upper[..., :2], lower[..., 2:]], -1))
    union = (compute_area(first) + compute_area(second) - intersection).clamp(min=_MIN_AREA)
    if not generalized:
        return intersection / union
    enclosing_area = compute_area(torch.cat([lower[..., :2], upper[..., 2:]], -1)).clamp(min=_MIN_AREA)
    return intersection / union - (enclosing_area - union) / enclosing_area


def has_overlap(first: Tensor, second: Tensor) -> Tensor:
    """Return whether `first` and `second` overlap."""
    return ((first[..., :2] < second[..., 2:]) & (first[..., 2:] > second[..., :2])).all(-1)


def compute_cell_centers(row_count: int, column_count: int, stride: int, device: torch.device) -> Tensor:
    """Return the (rows x columns, 2) cell centers of a feature map in pixels, in row-major order."""
    y, x = torch.arange(row_count, device=device), torch.arange(column_count, device=device)
    return (torch.cartesian_prod(y, x).flip(-1) + 0.5) * stride


def reduce_any_per_image(flags: Tensor, image_indices: Tensor, image_count: int) -> Tensor:
    """Reduce `flags` (K, S) to (image_count, S) by a logical OR over the rows of each image."""
    return torch.zeros(image_count, flags.shape[1], device=flags.device).index_add(0, image_indices, flags.float()) > 0


def compute_coverage_mask(cells_px: Tensor, regions_px: Tensor, image_indices: Tensor, image_count: int) -> Tensor:
    """Return (image_count, S): which `cells_px` (S, 4) overlap any of their image's `regions_px` (K, 4)."""
    return reduce_any_per_image(has_overlap(cells_px, regions_px[:, None]), image_indices, image_count)


def select_min_cost_rows(cost: Tensor, image_indices: Tensor, image_count: int) -> Tensor:
    """Return (K, S): whether a row has the lowest finite `cost` of its image in a column. Ties go to the first row."""

    def compute_image_minimum(values: Tensor) -> Tensor:
        initial = values.new_full((image_count, values.shape[1]), torch.inf)
        return initial.scatter_reduce(0, image_indices[:, None].expand_as(values), values, "amin")[image_indices]

    row_indices = torch.arange(len(cost), device=cost.device)[:, None]
    return row_indices == compute_image_minimum(
        torch.where(cost.isfinite() & (cost == compute_image_minimum(cost)), row_indices, torch.inf)
    )
