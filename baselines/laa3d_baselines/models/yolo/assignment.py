"""Label assignment. Each rule returns a (K boxes, S anchors) mask with at most one box per anchor and image."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from laa3d_baselines.models.common import box_ops
from laa3d_baselines.models.common.targets import BoxTargets
from laa3d_baselines.models.yolo.network import ANCHORS_PER_CELL, AnchorGrid, AnchorOutputs

_MAX_ANCHOR_RATIO = 4.0
_CENTER_RADIUS_CELLS = 2.5
_TOP_IOU_COUNT = 10
_IOU_WEIGHT = 3.0
_OUTSIDE_COST = 1e3


def _compute_offsets_cells(points_px: Tensor, anchors: AnchorGrid) -> Tensor:
    """Return the (K, S, 2) offsets from each anchor's cell center to each of `points_px`, in cells."""
    return (points_px[:, None] - anchors.center_px) / anchors.stride


def _is_within_radius(offsets_cells: Tensor, radius_cells: float) -> Tensor:
    """Test each axis separately. A point on a border belongs to the cell with the higher index."""
    return (offsets_cells >= -radius_cells) & (offsets_cells < radius_cells)


def _resolve_conflicts(candidate_mask: Tensor, cost: Tensor, targets: BoxTargets) -> Tensor:
    return box_ops.select_min_cost_rows(
        torch.where(candidate_mask, cost, torch.inf), targets.image, len(targets.images)
    )


def assign_center_cells(targets: BoxTargets, anchors: AnchorGrid) -> Tensor:
    """Assign the cell of the projected center, as in YOLO-6D. A contested cell goes to the larger box."""
    candidate_mask = _is_within_radius(_compute_offsets_cells(targets.points_px[:, 0], anchors), 0.5).all(-1)
    return _resolve_conflicts(candidate_mask, -box_ops.compute_area(targets.box_px)[:, None], targets)


def assign_anchor_cells(targets: BoxTargets, anchors: AnchorGrid, anchors_px: Tensor) -> Tensor:
    """Assign the center cell and its two nearest neighbors for each of `anchors_px` (9, 2) of similar size (YOLOv5)."""
    offsets_cells = _compute_offsets_cells(targets.points_px[:, 0], anchors)
    is_near = _is_within_radius(offsets_cells, 1).all(-1) & _is_within_radius(offsets_cells, 0.5).any(-1)
    ratios = box_ops.compute_extent(targets.box_px)[:, None] / anchors_px
    max_ratio = torch.maximum(ratios, 1 / ratios).amax(-1)
    # Every box gets an anchor.
    is_size_match = (max_ratio < _MAX_ANCHOR_RATIO) | (max_ratio == max_ratio.amin(1, keepdim=True))
    level = (anchors.stride[:, 0] / anchors.stride[0]).log2().round().long()
    prior_indices = ANCHORS_PER_CELL * level + torch.arange(len(level), device=level.device) % ANCHORS_PER_CELL
    return _resolve_conflicts(is_near & is_size_match[:, prior_indices], offsets_cells.norm(dim=-1), targets)


@torch.no_grad()
def assign_sim_ota(targets: BoxTargets, anchors: AnchorGrid, outputs: AnchorOutputs) -> Tensor:
    """Assign by YOLOX's SimOTA: the k lowest-cost nearby anchors, where k is the sum of the ten best IoUs."""
    offsets_cells = _compute_offsets_cells(box_ops.compute_center(targets.box_px), anchors)
    is_near = _is_within_radius(offsets_cells, _CENTER_RADIUS_CELLS).all(-1)
    # A box that is smaller than a cell may contain no cell center, so it counts as a cell wide.
    is_inside = (
        2 * offsets_cells.abs() <= (box_ops.compute_extent(targets.box_px)[:, None] / anchors.stride).clamp(min=1)
    ).all(-1)
    ious = box_ops.compute_iou(outputs["box_px"][targets.image], targets.box_px[:, None]) * (is_near | is_inside)

    log_probability = (
        functional.logsigmoid(outputs["aircraft_type"]) + functional.logsigmoid(outputs["objectness"])[..., None]
    ) / 2
    negative_cost = -torch.log(1e-7 - torch.expm1(log_probability))
    gt_type_index = (targets.image, slice(None), targets.aircraft_type)
    type_cost = negative_cost.sum(-1)[targets.image] - negative_cost[gt_type_index] - log_probability[gt_type_index]
    cost = type_cost - _IOU_WEIGHT * (ious + 1e-8).log() + _OUTSIDE_COST * ~(is_near & is_inside)
    cost = torch.where(is_near | is_inside, cost, torch.inf)

    top_count = min(_TOP_IOU_COUNT, cost.shape[1])
    dynamic_k = ious.topk(top_count).values.sum(1, keepdim=True).floor().clamp(min=1)
    is_selected = torch.arange(top_count, device=cost.device) < dynamic_k
    candidate_mask = torch.zeros_like(is_near).scatter(1, cost.topk(top_count, largest=False).indices, is_selected)
    return _resolve_conflicts(candidate_mask, cost, targets)
