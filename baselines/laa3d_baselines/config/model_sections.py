"""The settings of the DETR, YOLO and user-defined models. The defaults are the published sizes."""

from __future__ import annotations

from typing import Annotated, Any

from msgspec import Meta

from laa3d_baselines.config.sections import Fraction, ModelSettings, PositiveFloat, PositiveInt, Section
from laa3d_devkit import LAA3DError

ChannelCount = Annotated[int, Meta(ge=8, multiple_of=8)]
Anchors = Annotated[tuple[tuple[PositiveFloat, PositiveFloat], ...], Meta(min_length=9, max_length=9)]


class DetrSettings(ModelSettings, frozen=True, kw_only=True):
    """Settings common to MonoDETR and MonoDGP."""

    width: ChannelCount = 256
    heads: PositiveInt = 8
    encoder_layers: PositiveInt = 3
    decoder_layers: PositiveInt = 3
    queries: PositiveInt = 50
    groups: PositiveInt = 11
    """Number of query groups, matched independently in training (Group DETR). Inference uses the first."""
    depth_bins: Annotated[int, Meta(ge=2)] = 80
    dropout: Annotated[float, Meta(ge=0, lt=1)] = 0.1

    def __post_init__(self) -> None:
        if self.width % self.heads:
            raise LAA3DError(f"model.width ({self.width}) must be a multiple of model.heads ({self.heads}).")


class MonoDETRSettings(DetrSettings, frozen=True, kw_only=True, tag="monodetr"):
    """MonoDETR."""


class MonoDGPSettings(DetrSettings, frozen=True, kw_only=True, tag="monodgp"):
    """MonoDGP. Each of its two decoders has `decoder_layers`."""


class PoseSettings(ModelSettings, frozen=True, kw_only=True):
    """Settings common to the three pose models."""

    half_turn: Fraction = 0.0
    """Fraction of the keypoint or rotation loss that is invariant to a 180-degree yaw error."""


class Yolo6DSettings(PoseSettings, frozen=True, kw_only=True, tag="yolo6d"):
    """YOLO-6D."""

    backbone: str = "darknet53.c2ns_in1k"
    width: ChannelCount = 1024
    cutoff_px: PositiveFloat = 80.0
    """Keypoint error at which the confidence target reaches 0."""


class PanSettings(PoseSettings, frozen=True, kw_only=True):
    """Settings common to YOLOv5-6D and YOLOX-6D-Pose."""

    backbone: str = "cspdarknet53.ra_in1k"
    width: ChannelCount = 256
    """The neck's channels at stride 8. They double with the stride."""
    blocks: PositiveInt = 3
    """Bottlenecks in each of the neck's CSP layers."""


class YoloV5Settings(PanSettings, frozen=True, kw_only=True, tag="yolov5-6d"):
    """YOLOv5-6D."""

    anchors_px: Anchors = ((6, 3), (11, 6), (20, 10), (36, 18), (64, 32), (112, 56), (192, 96), (320, 160), (512, 256))
    """Widths and heights in the input: three for each of the strides 8, 16 and 32."""


class YoloXSettings(PanSettings, frozen=True, kw_only=True, tag="yolox-6d"):
    """YOLOX-6D-Pose."""

    symmetric: tuple[str, ...] = ()
    """Classes trained with the ADD-S loss instead of ADD."""


class UserModelSettings(Section, frozen=True, kw_only=True, tag_field="kind", tag="user"):
    """A model from `register_model`. It holds built-in types only, so a loader worker needs no user module."""

    name: str
    """The recipe's `model.kind`."""
    values: dict[str, Any]
    """The other keys of the model section."""

    @property
    def pretrained(self) -> bool:
        return bool(self.values.get("pretrained"))
