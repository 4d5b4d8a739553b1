"""Prediction heads on a decoder layer's queries (N, Q, width)."""

from __future__ import annotations

import math

import torch
from scipy.special import logit
from torch import Tensor, nn

from laa3d_baselines.coding import UNIFIED_FOCAL_PX
from laa3d_baselines.models.common.box_ops import compute_extent
from laa3d_baselines.models.detr.attention import sample_feature_map
from laa3d_baselines.models.detr.depth import DEPTH_STRIDE, DepthBins
from laa3d_baselines.models.detr.transformer import build_mlp

ANGLE_BIN_COUNT = 12

QueryPredictions = dict[str, Tensor]
"""(N, Q, ...) by name: `logits`, `center_px`, `log_sides` and `box_px`; a depth-guided layer adds `log_size`,
`angle_logits`, `angle_residuals_rad`, `log_depth` and `log_scale`.
"""

_CLASS_PRIOR = 0.01
_CENTER_SCALE_PX = 32.0  # center shift per unit of output
_LOG_LIMIT = 12.0  # keeps the exponentials of an untrained network finite
_MIN_LOG_SCALE = -5.0  # of the relative depth error; bounds the gradient of the Laplace loss


def encode_angles(angles_rad: Tensor) -> tuple[Tensor, Tensor]:
    """Return the nearest bin and the residual of each of `angles_rad`."""
    bins = (angles_rad * ANGLE_BIN_COUNT / math.tau).round()
    return bins.long() % ANGLE_BIN_COUNT, angles_rad - bins * math.tau / ANGLE_BIN_COUNT


def decode_angles(logits: Tensor, residuals_rad: Tensor) -> Tensor:
    """Return angles in radians from `logits` and `residuals_rad`, both (..., `ANGLE_BIN_COUNT`)."""
    bins = logits.argmax(-1, keepdim=True)
    return (bins * math.tau / ANGLE_BIN_COUNT + residuals_rad.gather(-1, bins))[..., 0]


class Box2DHead(nn.Module):
    """Predicts the class, and refines the projected center and its distances to the 2D box edges."""

    def __init__(self, width: int, class_count: int) -> None:
        super().__init__()
        self.by_class, self.box = nn.Linear(width, class_count), build_mlp(width, 6)
        nn.init.constant_(self.by_class.bias, logit(_CLASS_PRIOR))
        for weight in self.box[-1].parameters():
            nn.init.zeros_(weight)

    def forward(self, queries: Tensor, center_px: Tensor, log_sides: Tensor) -> QueryPredictions:
        shift, log_side_delta = self.box(queries).split([2, 4], -1)
        center_px = center_px + _CENTER_SCALE_PX * shift
        log_sides = (log_sides + log_side_delta).clamp(-_LOG_LIMIT, _LOG_LIMIT)
        left_top_px, right_bottom_px = log_sides.exp().chunk(2, -1)
        box_px = torch.cat([center_px - left_top_px, center_px + right_bottom_px], -1)
        return {"logits": self.by_class(queries), "center_px": center_px, "log_sides": log_sides, "box_px": box_px}


class Box3DHead(nn.Module):
    """Predicts size, rotation, unified depth and the Laplace scale of the relative depth error.

    MonoDETR averages three depth estimates. MonoDGP adds a predicted error to the geometric depth.
    """

    def __init__(self, width: int, bins: DepthBins, *, averages_depths: bool) -> None:
        super().__init__()
        self.averages_depths, self.prior_log_depth = averages_depths, math.log(bins.max_depth_m / 16)
        self.size = build_mlp(width, 3)
        self.angles = build_mlp(width, 2 * 3 * ANGLE_BIN_COUNT)
        self.depth = build_mlp(width, 2)

    def forward(self, queries: Tensor, predictions_2d: QueryPredictions, depth_map_m: Tensor) -> QueryPredictions:
        log_size = self.size(queries)
        angle_logits, angle_residuals_rad = self.angles(queries).unflatten(-1, (2, 3, ANGLE_BIN_COUNT)).unbind(-3)
        regressed, log_scale = self.depth(queries).unbind(-1)
        # Geometric depth f H / h, with the unified focal length.
        geometric = (
            log_size[..., 2] + (UNIFIED_FOCAL_PX / compute_extent(predictions_2d["box_px"])[..., 1].clamp(min=1)).log()
        )
        if self.averages_depths:
            mapped_m = sample_feature_map(
                depth_map_m, predictions_2d["center_px"].detach()[:, None], DEPTH_STRIDE, "border"
            )[:, 0, 0]
            estimates = torch.stack([regressed + self.prior_log_depth, geometric, mapped_m.log()])
            log_depth = estimates.logsumexp(0) - math.log(len(estimates))
        else:
            log_depth = geometric + regressed
        return {
            "log_size": log_size,
            "angle_logits": angle_logits,
            "angle_residuals_rad": angle_residuals_rad,
            "log_depth": log_depth,
            "log_scale": _MIN_LOG_SCALE + nn.functional.softplus(log_scale - _MIN_LOG_SCALE),
        }
