"""Register `laa3d_tiny_resnet` with timm: the backbone of the models in `format_1/`, which keeps those files small."""

from timm.models import build_model_with_cfg, register_model
from timm.models.resnet import BasicBlock, ResNet


@register_model
def laa3d_tiny_resnet(pretrained=False, **options):
    architecture = {"block": BasicBlock, "layers": (1, 1, 1, 1), "channels": (8,) * 4, "stem_type": "deep"}
    options["pretrained_cfg"] = {"mean": (0.5, 0.5, 0.5), "std": (0.25, 0.25, 0.25)}
    return build_model_with_cfg(ResNet, "laa3d_tiny_resnet", pretrained, stem_width=4, **architecture, **options)
