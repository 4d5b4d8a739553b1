"""timm backbones and a feature pyramid network (FPN) neck."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import Any

import timm
import torch
from timm.layers import LayerNorm2d
from torch import Tensor, nn
from torch.nn import functional

from laa3d_baselines.data.image_ops import ALIGNMENT_PX
from laa3d_devkit import LAA3DError, NotFoundError
from laa3d_devkit.utils.files import resolve_path
from laa3d_devkit.utils.text import format_suggestion

_VIT_MODULES = ("vision_transformer", "deit", "eva")


class Backbone(nn.Module):
    """Maps uint8 images (N, H, W, 3) to one feature map for each of `strides`."""

    mean: Tensor
    std: Tensor

    def __init__(self, name: str, finest_stride: int, *, pretrained: bool, weights_path: str = "") -> None:
        super().__init__()
        self.strides = [stride for stride in (4, 8, 16, ALIGNMENT_PX) if stride >= finest_stride]
        self.body = _create_timm_model(name, len(self.strides), pretrained, weights_path)
        for layer in self.body.modules():
            if is_depthwise(layer) and type(layer) is nn.Conv2d and layer.stride != (1, 1):
                layer.__class__ = _StridedDepthwise
        config: Any = self.body.pretrained_cfg
        for statistic in ("mean", "std"):
            self.register_buffer(statistic, 255 * torch.tensor(config[statistic]).view(3, 1, 1), persistent=False)
        self.widths, native_strides = _probe_feature_levels(self.body, name)
        self.to_stride = nn.ModuleList(map(_build_resampler, self.widths, native_strides, self.strides))

    def forward(self, images: Tensor) -> list[Tensor]:
        pixels = (images.permute(0, 3, 1, 2) - self.mean) / self.std  # channels-last, without a copy
        return [resample(level) for resample, level in zip(self.to_stride, self.body(pixels), strict=True)]


class Neck(nn.Module):
    """An FPN that outputs one map at the finest stride.

    Layer normalization per position makes it independent of the batch size, and equal on mosaics and full frames.
    """

    def __init__(self, widths: Sequence[int], width: int) -> None:
        super().__init__()
        self.lateral = nn.ModuleList(
            nn.Sequential(nn.Conv2d(input_width, width, 1), LayerNorm2d(width)) for input_width in widths
        )
        self.merge = nn.ModuleList(
            nn.Sequential(nn.Conv2d(width, width, 3, padding=1), LayerNorm2d(width), nn.ReLU()) for _ in widths[1:]
        )

    def forward(self, levels: Sequence[Tensor]) -> Tensor:
        merged: Tensor = self.lateral[-1](levels[-1])
        for index in reversed(range(len(self.merge))):
            finer = self.lateral[index](levels[index])
            merged = self.merge[index](finer + functional.interpolate(merged, finer.shape[-2:], mode="bilinear"))
        return merged


class _StridedDepthwise(nn.Conv2d):
    """Computes in float32 on a CPU, where its backward pass is about 100 times slower in bfloat16."""

    def forward(self, features: Tensor) -> Tensor:
        with torch.autocast("cpu", enabled=False):
            return super().forward(features.float()).to(features.dtype)


def is_depthwise(layer: nn.Module) -> bool:
    """Return whether `layer` is a depthwise convolution."""
    return isinstance(layer, nn.Conv2d) and layer.groups == layer.in_channels > 1


def _create_timm_model(name: str, level_count: int, pretrained: bool, weights_path: str) -> nn.Module:
    architecture = name.partition(".")[0]
    if not timm.is_model(architecture):
        raise NotFoundError(f"timm has no backbone {name!r}. {format_suggestion(architecture, timm.list_models())}")
    options: dict[str, Any] = {"features_only": True, "out_indices": tuple(range(-level_count, 0))}
    if timm.models.is_model_in_modules(architecture, _VIT_MODULES):
        options |= {"dynamic_img_size": True, "patch_size": 16}
    if pretrained and weights_path:
        if not (weights_file := resolve_path(weights_path)).is_file():
            raise NotFoundError(f"The weights file of the backbone {name!r} does not exist: {weights_file}.")
        options["pretrained_cfg_overlay"] = {"file": str(weights_file), "custom_load": False}
    logging.getLogger("timm.models._builder").setLevel(logging.ERROR)  # it warns that the classifier goes unused
    try:
        return timm.create_model(name, pretrained=pretrained, **options)
    except Exception as error:  # timm and the hub client have no common exception type
        hint = "Choose another"
        if pretrained and weights_path:
            hint = f"Check that {weights_path} contains timm's weights for it"
        elif pretrained:
            hint = "Check the name and the connection, or set model.backbone_weights=FILE or model.pretrained=false"
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise LAA3DError(f"The backbone {name!r} cannot be loaded: {cause}. {hint}.") from error


def _probe_feature_levels(body: nn.Module, name: str) -> tuple[list[int], list[int]]:
    """Return the channel count and stride of each level, and check that `body` accepts variable input sizes."""
    height, width = 2 * ALIGNMENT_PX, 3 * ALIGNMENT_PX
    error_message = (
        f"The backbone {name!r} does not take images of any size. Choose a ResNet, a ConvNeXt or a plain ViT."
    )
    try:
        with torch.no_grad():
            shapes = [level.shape for level in body.eval()(torch.zeros(1, 3, height, width))]
    except (AssertionError, RuntimeError) as error:
        raise LAA3DError(error_message) from error
    body.train()
    strides = [height // shape[2] for shape in shapes]
    if any(shape[3] * stride != width for shape, stride in zip(shapes, strides, strict=True)):
        raise LAA3DError(error_message)
    return [shape[1] for shape in shapes], strides


def _build_resampler(width: int, stride: int, target_stride: int) -> nn.Module:
    """Resample a level from `stride` to `target_stride`, which turns a ViT's single-stride levels into a pyramid."""
    if stride > target_stride:
        return nn.ConvTranspose2d(width, width, stride // target_stride, stride // target_stride)
    return nn.Identity() if stride == target_stride else nn.AvgPool2d(target_stride // stride)
