"""The YOLO networks. Each predicts per anchor: one or `ANCHORS_PER_CELL` for each cell of each level."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from scipy.special import logit
from torch import Tensor, nn

from laa3d_baselines.config.model_sections import Yolo6DSettings, YoloV5Settings, YoloXSettings
from laa3d_baselines.models.common.backbone import Backbone
from laa3d_baselines.models.common.box_ops import build_boxes, compute_bounding_box, compute_cell_centers
from laa3d_baselines.models.yolo.necks import Passthrough, PathAggregation, build_conv_block
from laa3d_devkit.geometry import LEVEL, quaternion_to_matrix

ANCHORS_PER_CELL = 3

AnchorOutputs = dict[str, Tensor]
"""(N, anchors, ...) by name. Every network outputs `box_px`, and the logits `objectness` and `aircraft_type`."""

_LOG_LIMIT = 12.0  # keeps the exponentials of an untrained network finite


class AnchorGrid(NamedTuple):
    """The S anchors of all levels, ordered by level, row, column and anchor."""

    center_px: Tensor
    """(S, 2) center of each anchor's cell."""
    stride: Tensor
    """(S, 1)."""

    @classmethod
    def from_feature_maps(
        cls, feature_maps: Sequence[Tensor], strides: Sequence[int], anchors_per_cell: int = 1
    ) -> AnchorGrid:
        """Build the anchors of `feature_maps`, which have the given `strides`."""
        levels = [
            nn.functional.pad(
                compute_cell_centers(level.shape[2], level.shape[3], stride, level.device), (0, 1), value=stride
            )
            for level, stride in zip(feature_maps, strides, strict=True)
        ]
        return cls(*torch.split(torch.cat(levels).repeat_interleave(anchors_per_cell, 0), [2, 1], -1))


class Predictor(nn.Module):
    """Maps each level to per-anchor outputs (N, S, len(initial_bias))."""

    def __init__(
        self, widths: Sequence[int], initial_bias: Sequence[float], *, anchors_per_cell: int = 1, tower_depth: int = 0
    ) -> None:
        super().__init__()
        self.output_width = len(initial_bias)
        self.towers = nn.ModuleList(
            nn.Sequential(*(build_conv_block(level_width, level_width, 3) for _ in range(tower_depth)))
            for level_width in widths
        )
        self.levels = nn.ModuleList(
            nn.Linear(level_width, anchors_per_cell * len(initial_bias)) for level_width in widths
        )
        for level in self.levels:
            nn.init.normal_(level.get_parameter("weight"), std=0.01)
            level.bias = nn.Parameter(torch.tensor([*initial_bias] * anchors_per_cell, dtype=torch.float32))

    def forward(self, feature_maps: Sequence[Tensor]) -> Tensor:
        features = [tower(level).permute(0, 2, 3, 1) for tower, level in zip(self.towers, feature_maps, strict=True)]
        with torch.autocast(feature_maps[0].device.type, enabled=False):  # half precision is too coarse for a range
            level_outputs = [
                level(level_features.float()) for level, level_features in zip(self.levels, features, strict=True)
            ]
        return torch.cat(
            [level_output.reshape(len(level_output), -1, self.output_width) for level_output in level_outputs], 1
        )


class KeypointNetwork(nn.Module):
    """YOLO-6D or YOLOv5-6D. It also outputs `points_px` (N, S, 9, 2): the projected center, then the corners."""

    def __init__(self, settings: Yolo6DSettings | YoloV5Settings, type_count: int, *, pretrained: bool) -> None:
        super().__init__()
        self.neck: Passthrough | PathAggregation
        if isinstance(settings, Yolo6DSettings):
            self.backbone = Backbone(
                settings.backbone, 16, pretrained=pretrained, weights_path=settings.backbone_weights
            )
            self.neck = Passthrough(self.backbone.widths, settings.width)
            # A squared error has no gradient where the sigmoid saturates, so the confidence starts higher.
            self.anchors_per_cell, self.offset_scale_cells, prior = 1, 1, 0.1
        else:
            self.backbone = Backbone(
                settings.backbone, 8, pretrained=pretrained, weights_path=settings.backbone_weights
            )
            self.neck = PathAggregation(self.backbone.widths, settings.width, settings.blocks, skip=True)
            self.anchors_per_cell, self.offset_scale_cells, prior = ANCHORS_PER_CELL, 2, 0.01
        self.points = Predictor(self.neck.widths, [0] * 18 + [logit(prior)], anchors_per_cell=self.anchors_per_cell)
        self.by_class = Predictor(
            self.neck.widths, [-math.log(type_count)] * type_count, anchors_per_cell=self.anchors_per_cell
        )

    def forward(self, images: Tensor) -> tuple[AnchorOutputs, AnchorGrid]:
        feature_maps = self.neck(self.backbone(images))
        anchors = AnchorGrid.from_feature_maps(
            feature_maps, self.backbone.strides[-len(feature_maps) :], self.anchors_per_cell
        )
        center, corners, objectness = self.points(feature_maps).split([2, 16, 1], -1)
        unit_px = self.offset_scale_cells * anchors.stride
        center_px = (anchors.center_px + (center.sigmoid() - 0.5) * unit_px)[..., None, :]
        points_px = torch.cat([center_px, center_px + (corners * unit_px).unflatten(-1, (8, 2))], -2)
        outputs = {
            "points_px": points_px,
            "box_px": compute_bounding_box(points_px.detach()),
            "objectness": objectness[..., 0],
        }
        return outputs | {"aircraft_type": self.by_class(feature_maps)}, anchors


class DirectNetwork(nn.Module):
    """YOLOX-6D-Pose, with decoupled heads.

    It also outputs `center_px`, `log_depth` and `rotation`, the first two columns of `ray_R_body` (6D representation).
    """

    def __init__(self, settings: YoloXSettings, type_count: int, prior_depth_m: float, *, pretrained: bool) -> None:
        super().__init__()
        self.backbone = Backbone(settings.backbone, 8, pretrained=pretrained, weights_path=settings.backbone_weights)
        self.neck = PathAggregation(self.backbone.widths, settings.width, settings.blocks, skip=False)
        self.stems = nn.ModuleList(build_conv_block(level_width, settings.width) for level_width in self.neck.widths)
        widths = [settings.width] * len(self.stems)
        self.box = Predictor(widths, [0, 0, 0, 0, logit(0.01)], tower_depth=2)
        self.by_class = Predictor(widths, [-math.log(type_count)] * type_count, tower_depth=2)
        self.rotation = Predictor(widths, quaternion_to_matrix(LEVEL).T[:2].ravel().tolist(), tower_depth=2)
        self.translation = Predictor(widths, [0, 0, math.log(prior_depth_m)], tower_depth=2)

    def forward(self, images: Tensor) -> tuple[AnchorOutputs, AnchorGrid]:
        feature_maps = [stem(level) for stem, level in zip(self.stems, self.neck(self.backbone(images)), strict=True)]
        anchors = AnchorGrid.from_feature_maps(feature_maps, self.backbone.strides)
        box_center, log_extent, objectness = self.box(feature_maps).split([2, 2, 1], -1)
        center, log_depth = self.translation(feature_maps).split([2, 1], -1)
        extent_px = log_extent.clamp(-_LOG_LIMIT / 2, _LOG_LIMIT).exp() * anchors.stride
        return {
            "box_px": build_boxes(anchors.center_px + box_center * anchors.stride, extent_px),
            "objectness": objectness[..., 0],
            "aircraft_type": self.by_class(feature_maps),
            "center_px": anchors.center_px + center * anchors.stride,
            "log_depth": log_depth[..., 0].clamp(-_LOG_LIMIT, _LOG_LIMIT),
            "rotation": self.rotation(feature_maps),
        }, anchors


def rotation_6d_to_matrix(rotation: Tensor) -> Tensor:
    """Convert `rotation` (..., 6) to matrices (..., 3, 3) by Gram-Schmidt orthonormalization."""
    nose, left = rotation.chunk(2, -1)
    nose = nn.functional.normalize(nose, dim=-1)
    left = nn.functional.normalize(left - (left * nose).sum(-1, keepdim=True) * nose, dim=-1)
    return torch.stack([nose, left, torch.linalg.cross(nose, left)], -1)
