"""Losses of the refinement network, summed over the crops."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from laa3d_baselines.models.zoom.inspector import KEYPOINT_STRIDE

LOSS_WEIGHTS = {"presence": 1.0, "type": 2.0, "offset": 4.0, "span": 10.0, "size": 2.0, "spread": 0.1, "rotation": 0.5}
KEYPOINT_WEIGHT = 0.1


def compute_inspector_losses(
    outputs: dict[str, Tensor], code: dict[str, Tensor], count_2d: int = 0
) -> dict[str, Tensor]:
    """Compute the weighted losses by name.

    `code` has the targets of the first crops. The next `count_2d` crops are aircraft with 2D labels, and the rest are
    negatives.
    """
    gt_type, presence = code["type"], outputs["presence"]
    rows = torch.arange(len(gt_type), device=presence.device)
    is_aircraft = (torch.arange(len(presence), device=presence.device) < len(rows) + count_2d).float()
    span_error = outputs["log_span"][rows, gt_type] - code["log_span"]
    size_error = outputs["log_size"][rows, gt_type] - code["log_size"]
    range_error = (size_error.mean(-1) - span_error).detach()
    log_spread = outputs["log_spread"][rows]
    losses = {
        "presence": functional.binary_cross_entropy_with_logits(presence, is_aircraft, reduction="none"),
        "type": functional.cross_entropy(outputs["type"][rows], gt_type, reduction="none"),
        "offset": (outputs["offset"][rows] - code["offset"]).abs(),
        "span": span_error.abs(),
        "size": size_error.abs(),
        "spread": (range_error.abs() + 1e-3) * (-log_spread).exp() + log_spread,
        "rotation": (outputs["rotation"][rows] - code["rotation"].nan_to_num()).abs() * code["rotation"].isfinite(),
    }
    return {name: weight * losses[name].sum() for name, weight in LOSS_WEIGHTS.items()}


def compute_class_loss(type_logits: Tensor, allowed_types: Tensor) -> Tensor:
    """Return the cross-entropy of the class, marginalized over its types, for the first N rows of `type_logits`.

    Args:
        type_logits: (K, T) with K >= N.
        allowed_types: (N, T) True for the types of each crop's labeled class.
    """
    log_probabilities = type_logits[: len(allowed_types)].log_softmax(dim=1)
    return -log_probabilities.masked_fill(~allowed_types, -1e4).logsumexp(dim=1).sum()


def compute_keypoint_loss(logits: Tensor, points_px: Tensor, families: Tensor) -> Tensor:
    """Compare `logits` (K, families, rows, columns) with Gaussians at `points_px` (N, P, 2) of `families` (N, P)."""
    logits, is_valid = logits[: len(points_px)].float(), points_px.isfinite().all(-1)
    cells = points_px.nan_to_num() / KEYPOINT_STRIDE - 0.5
    x_profile, y_profile = (
        (-((torch.arange(count, device=logits.device) - cells[..., [axis]]) ** 2)).exp()
        for axis, count in enumerate(logits.shape[:1:-1])
    )
    in_family = functional.one_hot(families, logits.shape[1]) * is_valid[..., None]
    heatmap = torch.einsum("npf,npy,npx->nfyx", in_family.float(), y_profile, x_profile).clamp(max=1)
    errors = functional.binary_cross_entropy_with_logits(logits, heatmap.float(), reduction="none")
    return KEYPOINT_WEIGHT * (errors.sum((1, 2, 3)) * is_valid.any(-1)).sum()
