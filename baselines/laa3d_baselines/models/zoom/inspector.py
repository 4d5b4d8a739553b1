"""The inspector (refinement network), which predicts presence, type and pose from a crop."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from laa3d_baselines.config.sections import ZoomSettings
from laa3d_baselines.data.image_ops import PAD_VALUE
from laa3d_baselines.models.common.backbone import Backbone, Neck
from laa3d_baselines.models.zoom.coding import ROTATION_WIDTH, TypeTable

KEYPOINT_STRIDE = 8

_TARGET_STD, _STD_EPSILON = 48.0, 6.0
_CELL_WIDTHS = (4, 16, 64)  # channels per cell of each flattened level, which preserves spatial layout
_OUTPUT_WIDTHS = {"presence": 1, "offset": 2, "log_span": 1, "log_spread": 1, "rotation": ROTATION_WIDTH}
_REFERENCE_SPAN_RAD = 0.03


class Inspector(nn.Module):
    """Predicts the targets (K, ...) of `encode_crop_targets`, with these differences.

    `presence` and `type` are logits. `log_span` and `log_size` are predicted per type, as the same silhouette implies a
    different span for each airframe. `log_spread` is the log Laplace scale of the log-range error.
    """

    def __init__(self, settings: ZoomSettings, types: TypeTable, *, pretrained: bool) -> None:
        super().__init__()
        self.backbone = Backbone(
            settings.backbone, KEYPOINT_STRIDE, pretrained=pretrained, weights_path=settings.backbone_weights
        )
        widths, width = self.backbone.widths, settings.head_width
        self.narrow = nn.ModuleList(
            nn.Sequential(
                nn.Conv2d(input_width, cell_width, 1, bias=False), nn.BatchNorm2d(cell_width), nn.ReLU(), nn.Flatten()
            )
            for input_width, cell_width in zip(widths, _CELL_WIDTHS, strict=True)
        )
        cell_counts = [settings.crop_size[0] * settings.crop_size[1] // stride**2 for stride in self.backbone.strides]
        self.embed = nn.Linear(sum(map(int.__mul__, cell_counts, _CELL_WIDTHS)) + widths[-1], width)
        self.angle = nn.Sequential(nn.Linear(1, 32), nn.GELU(), nn.Linear(32, width)) if settings.angle else None
        self.hidden = nn.Sequential(nn.LayerNorm(width), nn.GELU(), nn.Linear(width, width), nn.GELU())
        self.regress, self.by_class = nn.Linear(width, sum(_OUTPUT_WIDTHS.values())), nn.Linear(width, 5 * len(types))
        for weight in (*self.regress.parameters(), *self.by_class.parameters()):
            nn.init.zeros_(weight)
        self.keypoints = None
        if settings.keypoints and types.families:
            self.keypoints = nn.Sequential(Neck(widths, 32), nn.Conv2d(32, len(types.families), 1))
            nn.init.constant_(self.keypoints[-1].get_parameter("bias"), -4)

    def forward(self, crops: Tensor, span_rad: Tensor) -> dict[str, Tensor]:
        """Predict from uint8 `crops` (K, H, W, 3) and the `span_rad` (K,) of their virtual cameras."""
        levels = self.backbone(_normalize_contrast(crops))
        cells = [narrow(level) for narrow, level in zip(self.narrow, levels, strict=True)]
        with torch.autocast(crops.device.type, enabled=False):  # half precision is too coarse for a range
            features = self.embed(torch.cat([*cells, levels[-1].mean((2, 3))], 1).float())
            if self.angle is not None:
                features = features + self.angle((span_rad / _REFERENCE_SPAN_RAD).log()[:, None])
            features = self.hidden(features)
            outputs = dict(
                zip(_OUTPUT_WIDTHS, self.regress(features).split(list(_OUTPUT_WIDTHS.values()), 1), strict=True)
            )
            by_type = self.by_class(features).unflatten(1, (-1, 5))
        outputs |= {
            "presence": outputs["presence"][:, 0],
            "type": by_type[..., 0],
            "offset": 0.25 * outputs["offset"],
            "log_span": 0.25 * (outputs["log_span"] + 0.25 * by_type[..., 1]),
            "log_size": 0.1 * by_type[..., 2:],
            "log_spread": outputs["log_spread"][:, 0] - 2.5,
        }
        if self.keypoints is not None and self.training:
            outputs["keypoints"] = self.keypoints(levels)
        return outputs


def _normalize_contrast(crops: Tensor) -> Tensor:
    """Standardize the brightness and contrast of each crop, for invariance to night and haze."""
    centered = crops.float() - crops.float().mean((1, 2), keepdim=True)
    return PAD_VALUE + centered * (
        _TARGET_STD / (centered.square().mean((1, 2, 3), keepdim=True).sqrt() + _STD_EPSILON)
    )
