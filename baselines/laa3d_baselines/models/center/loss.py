"""Losses of the center-based models, summed over the batch. The trainer divides by the step's box count."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from laa3d_baselines.models.center.depth import DepthHead
from laa3d_baselines.models.center.rotation import RotationCoder
from laa3d_baselines.models.center.targets import CenterTargets

LOSS_WEIGHTS = {"heatmap": 1.0, "offset": 0.5, "extent": 1.0, "size": 1.0, "rotation": 0.5, "depth": 1.0}

_RELATIVE_OFFSET_EXTENT_CELLS = 4.0  # for larger boxes, the offset error is relative to the extent


def compute_focal_loss(logits: Tensor, heatmap: Tensor, ignore_mask: Tensor) -> Tensor:
    """Compute CenterNet's penalty-reduced focal loss from `logits`, which is stable without clamping."""
    logits = logits.float()
    probabilities = logits.sigmoid()
    positive_loss = (1 - probabilities) ** 2 * functional.softplus(-logits)
    negative_loss = (1 - heatmap) ** 4 * probabilities**2 * functional.softplus(logits)
    return torch.where(heatmap == 1, positive_loss, negative_loss * ~ignore_mask).sum()


def compute_center_losses(
    heatmap_logits: Tensor,
    outputs: dict[str, Tensor],
    targets: CenterTargets,
    depth_head: DepthHead,
    rotation_coder: RotationCoder,
) -> dict[str, Tensor]:
    """Compute the weighted losses from `heatmap_logits` and the regression `outputs` at the cells of `targets`."""
    regression_targets = targets.code

    def compute_l1_errors(name: str) -> Tensor:
        return (outputs[name] - regression_targets[name]).abs()

    has_rotation = regression_targets["rotation"].isfinite().all(-1)
    offset_scale = (regression_targets["log_extent"].exp() / _RELATIVE_OFFSET_EXTENT_CELLS).clamp(min=1)
    rotation_loss = rotation_coder.compute_loss(outputs["rotation"], regression_targets["rotation"].nan_to_num())
    row_losses = {
        "offset": (compute_l1_errors("offset") / offset_scale).sum(-1),
        "extent": compute_l1_errors("log_extent").sum(-1),
        "size": compute_l1_errors("log_size").sum(-1),
        "rotation": rotation_loss * has_rotation,
        "depth": depth_head.compute_loss(outputs["depth"], targets.centers.category, regression_targets["log_depth"]),
    }
    losses = {name: (loss * targets.row_weights).sum() for name, loss in row_losses.items()}
    # At the center of a box of any class, only the class with the highest logit is trained.
    is_excluded = targets.any_class_mask & (heatmap_logits < heatmap_logits.amax(dim=1, keepdim=True))
    heatmap, ignore_mask = targets.heatmap.masked_fill(is_excluded, 0), targets.ignore_mask | is_excluded
    losses["heatmap"] = compute_focal_loss(heatmap_logits, heatmap, ignore_mask)
    return {name: weight * losses[name] for name, weight in LOSS_WEIGHTS.items()}
