"""The center-based network: a dense heatmap, and regression heads evaluated sparsely at selected cells."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from scipy.special import logit
from torch import Tensor, nn

from laa3d_baselines.config.sections import CenterSettings
from laa3d_baselines.models.center.depth import DEPTH_HEADS, DepthHead
from laa3d_baselines.models.center.rotation import ROTATION_CODERS
from laa3d_baselines.models.common.backbone import Backbone, Neck

_HEATMAP_PRIOR = 0.01  # initial score of every cell


class Centers(NamedTuple):
    """K cells of a batch's heatmap."""

    image: Tensor
    category: Tensor
    cell: Tensor
    """(K, 2): column and row."""
    log_focal: Tensor
    """(K,) log(f / 640)."""


class CenterNetwork(nn.Module):
    """`forward` computes the heatmap, and `predict_at_centers` evaluates the regression heads."""

    def __init__(self, settings: CenterSettings, ranges_m: Sequence[float], *, pretrained: bool) -> None:
        super().__init__()
        self.backbone = Backbone(
            settings.backbone, settings.stride, pretrained=pretrained, weights_path=settings.backbone_weights
        )
        self.neck = Neck(self.backbone.widths, settings.neck_width)
        heatmap_head = nn.Conv2d(settings.neck_width, len(ranges_m), 3, padding=1)
        nn.init.normal_(heatmap_head.weight, std=0.01)
        nn.init.constant_(heatmap_head.get_parameter("bias"), logit(_HEATMAP_PRIOR))

        widths, width = [settings.neck_width, *self.backbone.widths], settings.head_width
        self.strides = [settings.stride, *self.backbone.strides]
        self.norms = nn.ModuleList(nn.LayerNorm(level_width) for level_width in widths)
        self.embed = nn.Linear(sum(widths), width)
        self.focal = None if settings.flu else nn.Linear(1, width, bias=False)
        self.hidden = nn.Sequential(nn.GELU(), nn.Linear(width, width), nn.GELU())
        self.output_widths = {
            "offset": 2,
            "log_extent": 2,
            "log_size": 3,
            "rotation": ROTATION_CODERS[settings.rotation].width,
        }
        self.regress = nn.Linear(width, sum(self.output_widths.values()))
        self.depth: DepthHead = DEPTH_HEADS[settings.depth](width, ranges_m, settings.depth_bins)
        self.by_class = nn.ModuleDict({"heat": heatmap_head, "embed": nn.Embedding(len(ranges_m), width)})

    def forward(self, images: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Return the heatmap logits (N, classes, rows, columns) and the feature maps for `predict_at_centers`."""
        levels = self.backbone(images)
        merged = self.neck(levels)
        # Half precision would round neighboring cells to equal values, creating duplicate peaks.
        with torch.autocast(images.device.type, enabled=False):
            return self.by_class["heat"](merged.float()), [merged, *levels]

    def predict_at_centers(self, feature_maps: Sequence[Tensor], centers: Centers) -> dict[str, Tensor]:
        """Return the regression outputs (K, ...) at `centers`. `depth` is the raw output of the depth head."""
        with torch.autocast(centers.cell.device.type, enabled=False):  # half precision is too coarse for a range
            center_px = (centers.cell + 0.5) * self.strides[0]
            level_features = [
                norm(_sample_bilinear(level, centers.image, center_px / stride - 0.5))
                for norm, level, stride in zip(self.norms, feature_maps, self.strides, strict=True)
            ]
            features = self.embed(torch.cat(level_features, 1)) + self.by_class["embed"](centers.category)
            if self.focal is not None:
                features = features + self.focal(centers.log_focal[:, None])
            features = self.hidden(features)
            outputs = self.regress(features).split(list(self.output_widths.values()), 1)
            return dict(zip(self.output_widths, outputs, strict=True), depth=self.depth(features, centers.category))


def _sample_bilinear(level: Tensor, image_indices: Tensor, xy_cells: Tensor) -> Tensor:
    """Interpolate `level` (N, width, rows, columns) at `xy_cells` (K, 2), giving (K, width)."""
    _, width, row_count, column_count = level.shape
    top_left, fraction = xy_cells.floor().long(), xy_cells - xy_cells.floor()
    x, y = (
        torch.stack([top_left[:, i], top_left[:, i] + 1], 1).clamp(0, n - 1)
        for i, n in enumerate((column_count, row_count))
    )
    x_weights, y_weights = (torch.stack([1 - fraction[:, i], fraction[:, i]], 1) for i in (0, 1))
    index = (image_indices[:, None, None] * row_count + y[:, :, None]) * column_count + x[:, None, :]
    # Unlike advanced indexing, index_select has a deterministic backward pass on the CPU.
    corners = level.permute(0, 2, 3, 1).reshape(-1, width).index_select(0, index.flatten()).view(-1, 2, 2, width)
    return (corners.float() * (y_weights[:, :, None] * x_weights[:, None, :])[..., None]).sum((1, 2))
