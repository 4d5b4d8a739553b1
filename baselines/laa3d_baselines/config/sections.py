"""The sections of a recipe. Defaults follow the paper where it specifies them."""

from __future__ import annotations

from typing import Annotated, Literal

import msgspec
from msgspec import Meta

PositiveInt = Annotated[int, Meta(ge=1)]
NonNegativeInt = Annotated[int, Meta(ge=0)]
PositiveFloat = Annotated[float, Meta(gt=0, le=1e30)]
Fraction = Annotated[float, Meta(ge=0, le=1)]
ImageLengthPx = Annotated[int, Meta(ge=32, le=8192)]
CropLengthPx = Annotated[int, Meta(ge=64, le=1024, multiple_of=32)]
ImageSize = tuple[ImageLengthPx, ImageLengthPx]
Precision = Literal["auto", "fp32", "bf16", "fp16"]


class Section(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Base class of immutable settings that reject unknown keys."""


class DataSettings(Section, frozen=True, kw_only=True):
    """Splits, classes and input resolution."""

    input_size: ImageSize = (1024, 512)
    """Width and height in pixels. Images are resized to fit, preserving the aspect ratio."""
    train_split: str = "train"
    val_split: str = "val"
    val_frames: NonNegativeInt = 0
    """Validate on this many evenly spaced frames; 0 for all."""
    protocol: str = "auto"
    """Protocol that defines the classes and ranges: laa3d, authors, a file, or auto to derive it from the dataset."""
    also_share: Annotated[float, Meta(gt=0, lt=1)] = 0.25
    """The fraction of training frames that is drawn from the additional datasets (`--also`), if there are any."""
    background_classes: tuple[str, ...] = ()
    """Labelled classes, such as birds, that are trained on as hard negatives."""


class AugmentSettings(Section, frozen=True, kw_only=True):
    """Data augmentation, applied consistently to the image, the camera and the boxes."""

    scale: bool = True
    """Scale by a factor in `scale_range`, then crop or pad at a random offset."""
    scale_range: tuple[PositiveFloat, PositiveFloat] = (0.7, 1.3)
    flip: bool = True
    photometric: bool = True


class MosaicSettings(Section, frozen=True, kw_only=True):
    """Mosaic augmentation: train on crops around the aircraft, packed into one image."""

    frames: NonNegativeInt = 0
    """Number of source frames per mosaic; 0 trains on full frames."""
    size: ImageSize = (384, 256)


class ModelSettings(Section, frozen=True, kw_only=True, tag_field="kind"):
    """Settings common to all detectors. Each `model.kind` has a subclass."""

    backbone: str = "resnet152.tv2_in1k"
    """A timm model name."""
    pretrained: bool = True
    backbone_weights: str = ""
    """A local file with the backbone's pretrained weights, in place of a download."""


class CenterSettings(ModelSettings, frozen=True, kw_only=True, tag="center"):
    """The network of MonoLAA, CenterNet and Center-DORN."""

    stride: Literal[4, 8] = 4
    neck_width: PositiveInt = 128
    head_width: PositiveInt = 512
    flu: bool = True
    """Focal-Length Unification. Without it, the head is given the focal length as an input."""
    depth: Literal["csd", "direct", "dorn"] = "csd"
    """Class-Specific Depth, CenterNet's direct regression, or DORN's ordinal regression."""
    depth_bins: Annotated[int, Meta(ge=2)] = 50
    rotation: Literal["sincos", "quaternion"] = "sincos"


class ZoomSettings(ModelSettings, frozen=True, kw_only=True, tag="zoom"):
    """ZoomLAA. `backbone` belongs to the inspector (refinement network), which processes one crop per aircraft."""

    finder: str = "resnet50.a1_in1k"
    """Backbone of the finder (proposal network)."""
    finder_weights: str = ""
    """A local file with the pretrained weights of that backbone."""
    neck_width: PositiveInt = 96
    head_width: PositiveInt = 512
    crop_size: tuple[CropLengthPx, CropLengthPx] = (192, 128)
    crop_margin: Annotated[float, Meta(ge=1, le=4)] = 1.0
    """The width of a crop, in spans of its aircraft."""
    crops: PositiveInt = 6
    """Number of crops per training frame or mosaic."""
    decoy_share: Annotated[float, Meta(ge=0, le=0.9)] = 0.2
    """Fraction of the crops that are hard negatives."""
    clutter_share: Fraction = 0.45
    """Fraction of the training frames that receive synthetic clutter (posts, signs and roofs)."""
    balance: Fraction = 0.5
    """Class-balancing exponent: 0 samples aircraft uniformly, 1 samples classes uniformly."""
    looks: Annotated[int, Meta(ge=1, le=8)] = 4
    """Number of refinement iterations, each centered on the previous estimate. The last two are averaged."""
    angle: bool = True
    """Whether the crop's angular span is an input of the inspector."""
    keypoints: bool = True
    """Whether to add an auxiliary keypoint loss, if the aircraft types have keypoints."""
    min_finder_score: Annotated[float, Meta(gt=0, lt=1)] = 0.25
    """Heatmap peaks below this score are not inspected."""
    finder_logit_weight: Annotated[float, Meta(ge=0, le=100)] = 2.0
    presence_bias: Annotated[float, Meta(ge=-100, le=100)] = -3.0
    """The presence logit is the inspector's, plus `finder_logit_weight` times the finder's, plus this bias."""
    type_temperature: PositiveFloat = 1.5
    """Divides the type logits, so that the type probabilities match the observed accuracy."""


class TrainSettings(Section, frozen=True, kw_only=True):
    """Model-independent training settings."""

    epochs: PositiveInt = 40
    sim_epochs: PositiveInt = 30
    """Replaces `epochs` if every training sequence is simulated."""
    samples: NonNegativeInt = 0
    """Training length in frames, which overrides the epochs; 0 to use epochs."""
    batch_size: PositiveInt = 64
    """Global batch size, summed over all processes."""
    device_batch: PositiveInt = 8
    """Maximum micro-batch size per device. Larger batches use gradient accumulation."""
    optimizer: Literal["adamw", "muon"] = "adamw"
    """Muon converges faster in short runs. It updates the hidden layers, and AdamW the other parameters."""
    freeze_depthwise: bool = False
    """Freeze pretrained depthwise kernels larger than 3x3. On a CPU, their gradients take a third of a step."""
    lr: PositiveFloat = 1e-3
    backbone_lr_share: Fraction = 1.0
    warmup_share: Fraction = 0.05
    weight_decay: Fraction = 0.01
    max_grad_norm: PositiveFloat = 10.0
    precision: Precision = "auto"
    seed: Annotated[int, Meta(ge=0, le=2**32)] = 0
    workers: NonNegativeInt = 8
    """Data loader workers per device, limited by the available cores."""
    validations: PositiveInt = 10
    """Number of evenly spaced validations per run; the last is at the final step."""
    checkpoint_every_s: Annotated[float, Meta(ge=0)] = 300.0


HARDWARE_SETTING_KEYS = ("device_batch", "precision", "workers", "checkpoint_every_s")
"""Hardware-dependent fields of `TrainSettings`, which may change on resume."""
