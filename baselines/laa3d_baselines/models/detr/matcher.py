"""Hungarian matching of ground-truth boxes to the queries of each group, by 2D costs only."""

from __future__ import annotations

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torch.nn import functional

from laa3d_baselines.models.common.box_ops import compute_bounding_box, compute_iou
from laa3d_baselines.models.common.targets import BoxTargets
from laa3d_baselines.models.detr.heads import QueryPredictions

WEIGHTS_2D = {"class": 2.0, "center": 10.0, "sides": 5.0, "giou": 2.0}
"""Weights of both the matching costs and the losses."""
FOCAL_ALPHA = 0.25


def compute_amodal_boxes(targets: BoxTargets) -> Tensor:
    """Return (K, 4) 2D boxes that are not clipped to the image, so they contain the center and have the full height."""
    valid_points_px = torch.where(targets.points_px.isnan(), targets.points_px[:, :1], targets.points_px)
    return compute_bounding_box(torch.cat([valid_points_px, torch.unflatten(targets.box_px, -1, (2, 2))], 1))


def compute_focal_terms(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Return the sigmoid focal loss of `logits` for a positive label and for a negative label."""
    probabilities = logits.sigmoid()
    positive_loss = FOCAL_ALPHA * (1 - probabilities) ** 2 * functional.softplus(-logits)
    return positive_loss, (1 - FOCAL_ALPHA) * probabilities**2 * functional.softplus(logits)


def compute_box_errors(
    center_px: Tensor, box_px: Tensor, gt_center_px: Tensor, gt_box_px: Tensor, images: Tensor
) -> dict[str, Tensor]:
    """Compute the unweighted 2D terms, with lengths normalized by the image size. Leading axes broadcast."""
    size_px = center_px.new_tensor(images.shape[2:0:-1])
    shift_px = center_px - gt_center_px
    sides_px = torch.unflatten(box_px - gt_box_px, -1, (2, 2)) - shift_px[..., None, :]
    return {
        "center": (shift_px / size_px).abs().sum(-1),
        "sides": (sides_px / size_px).abs().sum((-2, -1)),
        "giou": 1 - compute_iou(box_px, gt_box_px, generalized=True),
    }


@torch.no_grad()
def match_queries(predictions: QueryPredictions, targets: BoxTargets, group_size: int) -> tuple[Tensor, Tensor]:
    """Return the ground-truth index and query index of each match. Boxes in excess of `group_size` stay unmatched."""
    image_indices = targets.image
    gt_2d = targets.points_px[:, :1], compute_amodal_boxes(targets)[:, None]
    terms = compute_box_errors(
        predictions["center_px"][image_indices], predictions["box_px"][image_indices], *gt_2d, targets.images
    )
    terms["class"] = torch.sub(*compute_focal_terms(predictions["logits"][image_indices, :, targets.category]))
    # Zero non-finite costs: the trainer reports divergence from the loss.
    cost = torch.stack([WEIGHTS_2D[name] * term for name, term in terms.items()]).sum(0).nan_to_num(0, 0, 0)
    costs, host_image_indices, pairs = cost.cpu().numpy(), image_indices.cpu().numpy(), [np.zeros((2, 0), np.int64)]
    for index in np.unique(host_image_indices):
        image_rows = np.flatnonzero(host_image_indices == index)
        for group_start in range(0, costs.shape[1], group_size):
            rows, queries = linear_sum_assignment(costs[image_rows, group_start : group_start + group_size])
            pairs.append(np.stack([image_rows[rows], group_start + queries]))
    gt_indices, query_indices = torch.from_numpy(np.hstack(pairs)).to(image_indices.device)
    return gt_indices, query_indices
