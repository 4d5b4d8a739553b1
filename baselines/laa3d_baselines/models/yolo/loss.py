"""Losses of the three pose models, summed over the batch. The anchor weights of one box sum to 1."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from laa3d_baselines.models.common import box_ops
from laa3d_baselines.models.common.targets import BoxTargets
from laa3d_baselines.models.yolo.network import AnchorGrid, AnchorOutputs, rotation_6d_to_matrix
from laa3d_devkit.geometry import CORNER_SIGNS

_IGNORE_CONFIDENCE_THRESHOLD = 0.6
_CUTOFF_FRACTION = 0.25  # of the image's diagonal
_OKS_SIGMA = 0.026
# The index of each of the nine points after a 180-degree rotation about the body's up axis.
_YAW_180_PERMUTATION = [0, *(1 + CORNER_SIGNS.tolist().index([-x, -y, z]) for x, y, z in CORNER_SIGNS.tolist())]


class AssignedAnchors(NamedTuple):
    """P pairs of an anchor and its ground-truth box."""

    gt_indices: Tensor
    image_indices: Tensor
    anchor_indices: Tensor
    weights: Tensor
    outputs: AnchorOutputs
    """(P, ...)."""

    @classmethod
    def from_assignment(
        cls, assignment_mask: Tensor, outputs: AnchorOutputs, ground_truth: BoxTargets
    ) -> AssignedAnchors:
        """Gather the pairs of `assignment_mask` (K, S)."""
        gt_indices, anchor_indices = assignment_mask.nonzero().unbind(1)
        image_indices = ground_truth.image[gt_indices]
        predictions = {name: values[image_indices, anchor_indices] for name, values in outputs.items()}
        return cls(gt_indices, image_indices, anchor_indices, 1 / assignment_mask.sum(1)[gt_indices], predictions)

    def sum_weighted(self, losses: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return the weighted sum of each of `losses` (P,)."""
        return {name: (loss * self.weights).sum() for name, loss in losses.items()}

    def scatter(self, values: Tensor, defaults: Tensor) -> Tensor:
        """Return a copy of `defaults` (N, S) with `values` at the assigned anchors."""
        return defaults.float().index_put((self.image_indices, self.anchor_indices), values.expand_as(self.weights))


def compute_keypoint_confidence(points_px: Tensor, gt_points_px: Tensor, cutoff_px: float) -> Tensor:
    """Compute YOLO-6D's confidence of `points_px` (..., 9, 2): 1 at zero error, decaying to 0 at `cutoff_px`."""
    proximity = (1 - (points_px.detach() - gt_points_px).norm(dim=-1) / cutoff_px).clamp(min=0)
    return (torch.expm1(2 * proximity) / math.expm1(2)).nanmean(-1)


def _stack_with_yaw_180(points_px: Tensor) -> Tensor:
    """Return (2, ..., 9, 2): `points_px`, and the same points with nose and tail swapped."""
    return torch.stack([points_px, points_px[..., _YAW_180_PERMUTATION, :]])


def _blend_symmetric_errors(errors: Tensor, yaw_invariance: float) -> Tensor:
    """Interpolate from `errors[0]` (ground truth) to the minimum with `errors[1]` (rotated by 180 degrees).

    If nose and tail are indistinguishable, the mean of both corner sets is a line, for which PnP overestimates the
    range.
    """
    return torch.lerp(errors[0], errors.amin(0), yaw_invariance)


def _compute_point_errors_px(points_px: Tensor, gt_points_px: Tensor) -> Tensor:
    """Return (..., 9, 2) errors of the center and of the center-relative corners, which determine the range."""
    center_px, corners_px = torch.split(points_px - gt_points_px.nan_to_num(), [1, 8], -2)
    return torch.cat([center_px, corners_px - center_px], -2) * gt_points_px.isfinite()


def _compute_background_mask(ground_truth: BoxTargets, anchors: AnchorGrid, assignment_mask: Tensor) -> Tensor:
    """Return (N, S): False for anchors that overlap an ignore region or an unassigned ground-truth box."""
    is_unassigned = ~assignment_mask.any(1)
    regions_px = torch.cat([ground_truth.ignored_px, ground_truth.box_px[is_unassigned]])
    image_indices = torch.cat([ground_truth.ignored_image, ground_truth.image[is_unassigned]])
    return ~box_ops.compute_coverage_mask(
        box_ops.build_boxes(*anchors), regions_px, image_indices, len(ground_truth.images)
    )


def _compute_objectness_loss(
    logits: Tensor, pairs: AssignedAnchors, positive_target: Tensor, background_mask: Tensor
) -> Tensor:
    targets = pairs.scatter(positive_target, torch.zeros_like(logits))
    weights = pairs.scatter(logits.new_ones(()), background_mask)
    return functional.binary_cross_entropy_with_logits(logits, targets, weights, reduction="sum")


def _compute_type_loss(
    pairs: AssignedAnchors, ground_truth: BoxTargets, positive_target: Tensor | float = 1.0
) -> Tensor:
    logits = pairs.outputs["aircraft_type"]
    targets = positive_target * (
        torch.arange(logits.shape[1], device=logits.device) == ground_truth.aircraft_type[pairs.gt_indices, None]
    )
    return functional.binary_cross_entropy_with_logits(logits, targets, reduction="none").sum(-1)


def compute_yolo6d_losses(
    outputs: AnchorOutputs,
    anchors: AnchorGrid,
    ground_truth: BoxTargets,
    assignment_mask: Tensor,
    cutoff_px: float,
    yaw_invariance: float,
) -> dict[str, Tensor]:
    """Compute the squared errors of the keypoints (in cells) and of the confidence, and the type cross-entropy."""
    pairs, logits = AssignedAnchors.from_assignment(assignment_mask, outputs, ground_truth), outputs["objectness"]
    gt_points_px = _stack_with_yaw_180(ground_truth.points_px)
    errors = (
        _compute_point_errors_px(pairs.outputs["points_px"], gt_points_px[:, pairs.gt_indices])
        / anchors.stride[pairs.anchor_indices, None]
    )
    types = pairs.outputs["aircraft_type"], ground_truth.aircraft_type[pairs.gt_indices]
    pair_losses = {
        "points": _blend_symmetric_errors(errors.square().sum((-2, -1)), yaw_invariance),
        "type": functional.cross_entropy(*types, reduction="none"),
    }
    confidence_targets = -_blend_symmetric_errors(
        -compute_keypoint_confidence(outputs["points_px"][ground_truth.image], gt_points_px[:, :, None], cutoff_px),
        yaw_invariance,
    )
    ignore_mask = box_ops.reduce_any_per_image(
        confidence_targets > _IGNORE_CONFIDENCE_THRESHOLD, ground_truth.image, len(logits)
    )
    weights = pairs.scatter(
        logits.new_tensor(5), _compute_background_mask(ground_truth, anchors, assignment_mask) & ~ignore_mask
    )
    targets = pairs.scatter(confidence_targets[pairs.gt_indices, pairs.anchor_indices], torch.zeros_like(logits))
    return pairs.sum_weighted(pair_losses) | {"objectness": (weights * (logits.sigmoid() - targets) ** 2).sum()}


def compute_yolov5_losses(
    outputs: AnchorOutputs,
    anchors: AnchorGrid,
    ground_truth: BoxTargets,
    assignment_mask: Tensor,
    yaw_invariance: float,
) -> dict[str, Tensor]:
    """Compute the keypoint error relative to the box size, and the confidence and type cross-entropies."""
    pairs = AssignedAnchors.from_assignment(assignment_mask, outputs, ground_truth)
    points_px = pairs.outputs["points_px"], _stack_with_yaw_180(ground_truth.points_px[pairs.gt_indices])
    size_px = box_ops.compute_area(ground_truth.box_px[pairs.gt_indices]).sqrt().clamp(min=1)
    relative_errors = _compute_point_errors_px(*points_px).abs().sum(-1).mean(-1) / size_px
    confidence_targets = -_blend_symmetric_errors(
        -compute_keypoint_confidence(*points_px, _CUTOFF_FRACTION * math.hypot(*ground_truth.images.shape[1:3])),
        yaw_invariance,
    )
    objectness = _compute_objectness_loss(
        outputs["objectness"],
        pairs,
        confidence_targets,
        _compute_background_mask(ground_truth, anchors, assignment_mask),
    )
    pair_losses = {
        "points": 1.5 * _blend_symmetric_errors(-torch.expm1(-relative_errors), yaw_invariance),
        "type": 0.5 * _compute_type_loss(pairs, ground_truth),
    }
    return pairs.sum_weighted(pair_losses) | {"objectness": 0.1 * objectness}


def compute_yolox_losses(
    outputs: AnchorOutputs,
    anchors: AnchorGrid,
    ground_truth: BoxTargets,
    assignment_mask: Tensor,
    symmetric: Tensor,
    yaw_invariance: float,
) -> dict[str, Tensor]:
    """Compute the YOLOX losses, the pose component losses and ADD. `symmetric` marks the classes that use ADD-S."""
    pairs = AssignedAnchors.from_assignment(assignment_mask, outputs, ground_truth)
    predictions, gt_indices, stride = pairs.outputs, pairs.gt_indices, anchors.stride[pairs.anchor_indices]
    box_px, shift_px = ground_truth.box_px[gt_indices], predictions["center_px"] - ground_truth.points_px[gt_indices, 0]
    ious = box_ops.compute_iou(predictions["box_px"], box_px)
    # Unlike IoU and OKS, the L1 terms have a gradient when a small box is missed entirely.
    l1_terms = (
        (box_ops.compute_center(predictions["box_px"]) - box_ops.compute_center(box_px)) / stride,
        (box_ops.compute_extent(predictions["box_px"]) / box_ops.compute_extent(box_px).clamp(min=0.1)).log(),
        shift_px / stride,
    )
    squared_sigmas = shift_px.square().sum(-1) / (_OKS_SIGMA**2 * box_ops.compute_area(box_px).clamp(min=1))
    pair_losses = {
        "iou": 5 * (1 - ious**2),
        "l1": torch.cat(l1_terms, -1).abs().sum(-1),
        "type": _compute_type_loss(pairs, ground_truth, ious.detach()[:, None]),
        "center": -5 * torch.expm1(-squared_sigmas / 4),
    }
    pair_losses |= _compute_pose_losses(pairs, ground_truth, shift_px, symmetric, yaw_invariance)
    background_mask = _compute_background_mask(ground_truth, anchors, assignment_mask)
    objectness = _compute_objectness_loss(outputs["objectness"], pairs, ious.new_ones(()), background_mask)
    # YOLOX normalizes by the number of positive anchors, about five per box.
    return pairs.sum_weighted(pair_losses) | {"objectness": objectness / 5}


def _compute_pose_losses(
    pairs: AssignedAnchors, ground_truth: BoxTargets, shift_px: Tensor, symmetric: Tensor, yaw_invariance: float
) -> dict[str, Tensor]:
    predictions, gt_indices = pairs.outputs, pairs.gt_indices
    center_m = ground_truth.center_m[gt_indices]
    size_m = ground_truth.size_m[gt_indices]
    has_rotation = ground_truth.angles_rad[gt_indices, 0].isfinite()
    ray_R_body = ground_truth.ray_R_body[gt_indices].nan_to_num()
    # Back-project with each box's camera, as an offset from the ground-truth center.
    lateral_m = functional.pad(shift_px / ground_truth.focal_px[gt_indices], (0, 1)) * center_m[:, 2:]
    shift_m = (center_m + lateral_m) * (predictions["log_depth"] - ground_truth.log_depth[gt_indices]).exp()[
        :, None
    ] - center_m
    corners_m = size_m[:, None] / 2 * size_m.new_tensor(CORNER_SIGNS.tolist())
    predicted_corners_m, gt_corners_m = (
        corners_m @ (ground_truth.camera_R_ray[gt_indices] @ rotation).mT
        for rotation in (rotation_6d_to_matrix(predictions["rotation"]), ray_R_body)
    )
    squared_distances_m2 = (
        (predicted_corners_m[:, None] + shift_m[:, None, None] - gt_corners_m[:, :, None]).square().sum(-1)
    )
    errors_m2 = torch.where(
        symmetric[ground_truth.category[gt_indices], None],
        squared_distances_m2.amin(2),
        squared_distances_m2.diagonal(0, 1, 2),
    )
    diameter_m, axes = size_m.norm(dim=-1), ray_R_body.mT[:, :2].flatten(1)
    # A drone may be hundreds of its diameters away. Without the logarithms, the range error would dominate.
    return {
        "rotation": _blend_symmetric_errors(
            (predictions["rotation"] - torch.stack([axes, -axes])).abs().sum(-1), yaw_invariance
        )
        * has_rotation,
        "depth": (shift_m[:, 2].abs() / diameter_m).log1p(),
        "add": ((errors_m2.mean(-1) + 1e-12).sqrt() / diameter_m).log1p() * has_rotation,
    }
