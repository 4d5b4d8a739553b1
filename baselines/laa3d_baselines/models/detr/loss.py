"""DETR losses, summed over the batch and the decoder layers and averaged over the query groups."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn import functional

from laa3d_baselines.models.common import box_ops
from laa3d_baselines.models.common.targets import BoxTargets
from laa3d_baselines.models.detr.attention import STRIDES
from laa3d_baselines.models.detr.depth import DEPTH_STRIDE, DepthBins
from laa3d_baselines.models.detr.heads import QueryPredictions, encode_angles
from laa3d_baselines.models.detr.matcher import (
    FOCAL_ALPHA,
    WEIGHTS_2D,
    compute_amodal_boxes,
    compute_box_errors,
    compute_focal_terms,
    match_queries,
)
from laa3d_baselines.models.detr.network import DetrOutputs

_FOREGROUND_WEIGHT = 13.0


def compute_detr_losses(
    outputs: DetrOutputs, targets: BoxTargets, bins: DepthBins, group_size: int
) -> dict[str, Tensor]:
    """Compute the weighted losses by name. All but the 2D terms have weight 1."""
    losses: dict[str, Tensor] = {}
    for predictions in outputs.layers:
        group_count = predictions["logits"].shape[1] // group_size
        for name, loss in _compute_layer_losses(
            predictions, targets, *match_queries(predictions, targets, group_size)
        ).items():
            losses[name] = losses.get(name, 0) + WEIGHTS_2D.get(name, 1) * loss.sum() / group_count
    # The trainer divides by the box count, so per-image losses are multiplied by the image's box count.
    box_counts = torch.bincount(targets.image, minlength=len(targets.images)).clamp(min=1)
    losses["depth_map"] = (box_counts * compute_depth_map_loss(outputs.depth_logits, targets, bins)).sum()
    if outputs.regions:
        dice = [
            compute_dice_loss(probabilities, stride, targets)
            for probabilities, stride in zip(outputs.regions, STRIDES, strict=True)
        ]
        losses["region"] = (box_counts * torch.stack(dice)).sum()
    return losses


def _compute_layer_losses(
    predictions: QueryPredictions, targets: BoxTargets, gt_indices: Tensor, query_indices: Tensor
) -> dict[str, Tensor]:
    image_indices, logits = targets.image[gt_indices], predictions["logits"]
    matched = {name: values[image_indices, query_indices] for name, values in predictions.items()}
    gt_2d = targets.points_px[gt_indices, 0], compute_amodal_boxes(targets)[gt_indices]
    losses = compute_box_errors(matched["center_px"], matched["box_px"], *gt_2d, targets.images)

    is_positive = torch.zeros_like(logits, dtype=torch.bool)
    is_positive[image_indices, query_indices, targets.category[gt_indices]] = True
    is_in_ignore_region = box_ops.has_overlap(
        predictions["center_px"][targets.ignored_image].tile(2), targets.ignored_px[:, None]
    )
    ignore_mask = box_ops.reduce_any_per_image(is_in_ignore_region, targets.ignored_image, len(logits))
    positive_loss, negative_loss = compute_focal_terms(logits)
    losses["class"] = torch.where(is_positive, positive_loss, negative_loss * ~ignore_mask[..., None])

    if "log_depth" in matched:
        error = (matched["log_depth"] - targets.log_depth[gt_indices]).abs()
        losses["depth"] = math.sqrt(2) * error / matched["log_scale"].exp() + matched["log_scale"]
        losses["size"] = (matched["log_size"] - targets.size_m[gt_indices].log()).abs().mean(-1)
        losses["angles"] = _compute_angle_loss(
            matched["angle_logits"], matched["angle_residuals_rad"], targets.angles_rad[gt_indices]
        )
    return losses


def _compute_angle_loss(logits: Tensor, residuals_rad: Tensor, angles_rad: Tensor) -> Tensor:
    bins, target_residuals_rad = encode_angles(angles_rad.nan_to_num()[..., None])
    loss = (residuals_rad.gather(-1, bins) - target_residuals_rad).abs() - logits.log_softmax(-1).gather(-1, bins)
    return (loss[..., 0] * angles_rad.isfinite()).mean(-1)


def _compute_cell_masks(level: Tensor, stride: int, targets: BoxTargets) -> tuple[Tensor, Tensor]:
    """Return the (K, S) cells that overlap each ground-truth box, and the (N, S) cells in ignore regions."""
    cells_px = box_ops.build_boxes(
        box_ops.compute_cell_centers(level.shape[2], level.shape[3], stride, level.device), stride
    )
    ignore_mask = box_ops.compute_coverage_mask(cells_px, targets.ignored_px, targets.ignored_image, len(level))
    return box_ops.has_overlap(cells_px, targets.box_px[:, None]), ignore_mask


def compute_depth_map_loss(logits: Tensor, targets: BoxTargets, bins: DepthBins) -> Tensor:
    """Compute the (N,) focal loss against 2D boxes filled with their depth bin, with the nearest box on top.

    It is normalized by the number of foreground cells, so that it does not vanish for small aircraft.
    """
    is_in_box, ignore_mask = _compute_cell_masks(logits, DEPTH_STRIDE, targets)
    is_nearest = box_ops.select_min_cost_rows(
        torch.where(is_in_box, targets.center_m[:, 2:], torch.inf), targets.image, len(logits)
    )
    bin_offsets = is_nearest * (bins.to_index(targets.log_depth.exp())[:, None] - bins.bin_count)
    target_bins = torch.full_like(ignore_mask, bins.bin_count, dtype=torch.long).index_add(
        0, targets.image, bin_offsets
    )
    cross_entropy = functional.cross_entropy(logits.flatten(2), target_bins, reduction="none")
    is_foreground = target_bins < bins.bin_count
    loss = (
        FOCAL_ALPHA
        * torch.expm1(-cross_entropy) ** 2
        * cross_entropy
        * torch.where(is_foreground, 1, ~ignore_mask / _FOREGROUND_WEIGHT)
    )
    return loss.sum(1) / is_foreground.sum(1).clamp(min=1)


def compute_dice_loss(probabilities: Tensor, stride: int, targets: BoxTargets) -> Tensor:
    """Compute the (N,) Dice loss of one level of the region head against the union of the 2D boxes."""
    is_in_box, ignore_mask = _compute_cell_masks(probabilities, stride, targets)
    is_foreground = box_ops.reduce_any_per_image(is_in_box, targets.image, len(probabilities))
    masked = probabilities.flatten(1) * (is_foreground | ~ignore_mask)
    return 1 - (2 * (masked * is_foreground).sum(1) + 1) / (masked.sum(1) + is_foreground.sum(1) + 1)
