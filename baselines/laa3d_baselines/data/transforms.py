"""Transforms that change the image, the camera, the boxes and the ignore regions of a `LabeledImage` together.

Sizes are (width, height) in pixels. Random values derive from PyTorch's generator, so `torch.manual_seed` makes them
reproducible, and each `DataLoader` worker draws different ones.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real

import cv2
import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from laa3d_baselines.data.image_ops import fit_camera, image_to_tensor
from laa3d_baselines.data.labeled_image import LabeledImage
from laa3d_baselines.data.lazy_image import ImageSource, decode_image
from laa3d_devkit import LAA3DError
from laa3d_devkit.utils.typing import FloatArray

__all__ = [
    "CenterCrop",
    "ColorJitter",
    "Compose",
    "PixelTransform",
    "RandomApply",
    "RandomCrop",
    "RandomHorizontalFlip",
    "RandomResize",
    "RandomResizedCrop",
    "Resize",
    "Transform",
]

_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114])
_GRAY_AXIS = np.full(3, 3**-0.5)

Interval = tuple[float, float]
TransformFunction = Callable[[LabeledImage], LabeledImage]


class Transform(ABC):
    """The base class of transforms. A subclass implements `apply`."""

    def __call__(self, source: ImageSource, rng: Generator | None = None) -> LabeledImage:
        """Transform `source` with random values from `rng`, which by default is seeded from PyTorch's generator."""
        if not isinstance(source, ImageSource):
            raise LAA3DError(
                f"{type(self).__name__} takes a LabeledImage, not a {type(source).__name__}. "
                "Pass the transform to DetectionDataset."
            )
        return self.apply(source, rng or np.random.default_rng(int(torch.randint(2**62, (), device="cpu"))))

    @abstractmethod
    def apply(self, source: ImageSource, rng: Generator) -> LabeledImage:
        """Transform `source` with random values from `rng`. `decode_image(source)` returns its pixels and labels."""


class Compose(Transform):
    """Apply `transforms` in order: each a `Transform`, or a function from `LabeledImage` to `LabeledImage`.

    If the first one reduces the size, a JPEG file is decoded at a reduced resolution, which is faster.
    """

    def __init__(self, transforms: Iterable[Transform | TransformFunction]) -> None:
        if not isinstance(transforms, Iterable):
            raise LAA3DError(f"transforms must be a list, not a {type(transforms).__name__}.")
        self.transforms = list(transforms)
        for transform in self.transforms:
            if isinstance(transform, type) or not callable(transform):
                raise LAA3DError(f"{transform!r} is not a transform instance, such as RandomHorizontalFlip().")
            if type(transform).__module__.startswith(("torchvision", "albumentations", "kornia")):
                raise LAA3DError(
                    f"{type(transform).__module__}.{type(transform).__name__} does not update the camera or the 3D "
                    "boxes. Use laa3d_baselines.data.transforms, or wrap it in PixelTransform if it moves no pixel."
                )

    def apply(self, source: ImageSource, rng: Generator) -> LabeledImage:
        for transform in self.transforms:
            source = transform(source, rng) if isinstance(transform, Transform) else transform(decode_image(source))
            if not isinstance(source, LabeledImage):
                raise LAA3DError(f"The transform {transform!r} returned a {type(source).__name__}, not a LabeledImage.")
        return decode_image(source)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.transforms})"


class RandomApply(Compose):
    """Apply all of `transforms` with probability `p`, and otherwise none."""

    def __init__(self, transforms: Iterable[Transform | TransformFunction], p: float = 0.5) -> None:
        super().__init__(transforms)
        self.p = _check_probability(p)

    def apply(self, source: ImageSource, rng: Generator) -> LabeledImage:
        return super().apply(source, rng) if rng.random() < self.p else decode_image(source)


@dataclass
class _SizedTransform(Transform, ABC):
    size: tuple[int, int]

    def __post_init__(self) -> None:
        lengths = tuple(self.size) if isinstance(self.size, Sequence) else ()
        if len(lengths) != 2 or not all(isinstance(length, Integral) and length > 0 for length in lengths):
            raise LAA3DError(f"size must be (width, height), two positive integers, not {self.size!r}.")
        self.size = (int(lengths[0]), int(lengths[1]))


@dataclass
class Resize(_SizedTransform):
    """Resize to fit into `size`, preserving the aspect ratio, and pad to `size` at the right or the bottom."""

    def apply(self, source: ImageSource, rng: Generator) -> LabeledImage:
        return source.resize(fit_camera(source.camera, self.size)).crop(0, 0, *self.size)


@dataclass
class RandomResize(_SizedTransform):
    """Resize to fit into `size`, then by a log-uniform factor in `scale_range`. The output size varies."""

    scale_range: Interval = (0.7, 1.3)

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_scale_interval("scale_range", self.scale_range)

    def apply(self, source: ImageSource, rng: Generator) -> LabeledImage:
        scale_factor = float(np.exp(rng.uniform(*np.log(self.scale_range))))
        return source.resize(fit_camera(source.camera, self.size, scale_factor))


@dataclass
class RandomCrop(_SizedTransform):
    """Crop or pad to `size` at a random offset. A box that loses over half of its area becomes an ignore region."""

    def apply(self, source: ImageSource, rng: Generator) -> LabeledImage:
        return _crop_at_fraction(decode_image(source), self.size, rng.random(2))


@dataclass
class CenterCrop(_SizedTransform):
    """Crop or pad to `size` around the image center."""

    def apply(self, source: ImageSource, rng: Generator) -> LabeledImage:
        return _crop_at_fraction(decode_image(source), self.size, 0.5)


@dataclass
class RandomResizedCrop(RandomCrop):
    """Crop a random window with the aspect ratio of `size`, and resize it to `size`.

    `scale` bounds the window's area, as a fraction of the largest such window in the image. Values above 1 pad.
    """

    scale: Interval = (0.5, 1.0)

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_scale_interval("scale", self.scale)

    def apply(self, source: ImageSource, rng: Generator) -> LabeledImage:
        ratios = (self.size[0] / source.camera.width, self.size[1] / source.camera.height)
        scale_factor = max(ratios) / min(ratios) / math.sqrt(rng.uniform(*self.scale))
        return super().apply(source.resize(fit_camera(source.camera, self.size, scale_factor)), rng)


@dataclass
class RandomHorizontalFlip(Transform):
    """Flip horizontally with probability `p`. A left bank becomes a right bank."""

    p: float = 0.5

    def __post_init__(self) -> None:
        _check_probability(self.p)

    def apply(self, source: ImageSource, rng: Generator) -> LabeledImage:
        labeled_image = decode_image(source)
        return labeled_image.mirror() if rng.random() < self.p else labeled_image


class ColorJitter(Transform):
    """Change the colors by one random affine map. The defaults are the trainer's; 0 disables a component.

    Each argument is an interval (low, high), or the largest deviation from the identity, as in torchvision.

    Args:
        brightness: Factor on all values.
        contrast: Factor on the difference from the image's mean gray level.
        saturation: Factor on the difference from each pixel's gray level.
        hue: Rotation about the gray axis, in turns.
        offset: Gray levels to add. A lower default would clip night images to 0.
    """

    def __init__(
        self,
        brightness: float | Interval = (0.7, 1.25),
        contrast: float | Interval = 0.0,
        saturation: float | Interval = (0.6, 1.4),
        hue: float | Interval = 0.05,
        offset: float | Interval = (-6, 18),
    ) -> None:
        self.brightness = _parse_jitter("brightness", brightness, 1, (0, math.inf))
        self.contrast = _parse_jitter("contrast", contrast, 1, (0, math.inf))
        self.saturation = _parse_jitter("saturation", saturation, 1, (0, math.inf))
        self.hue = _parse_jitter("hue", hue, 0, (-0.5, 0.5))
        self.offset = _parse_jitter("offset", offset, 0, (-255, 255))

    def sample_matrix(self, rng: Generator) -> FloatArray:
        """Sample all components except `contrast` from `rng`, as one (3, 4) affine color transform."""
        hue, _ = cv2.Rodrigues(_GRAY_AXIS * np.radians(rng.uniform(360 * self.hue[0], 360 * self.hue[1])))
        saturation, brightness = rng.uniform(*self.saturation), rng.uniform(*self.brightness)
        linear = brightness * (saturation * np.eye(3) + (1 - saturation) * _LUMA_WEIGHTS) @ hue
        return np.column_stack([linear, np.full(3, rng.uniform(*self.offset))])

    def apply(self, source: ImageSource, rng: Generator) -> LabeledImage:
        labeled_image, matrix = decode_image(source), self.sample_matrix(rng)
        if self.contrast != (1, 1):
            contrast = rng.uniform(*self.contrast)
            mean_gray = _LUMA_WEIGHTS @ matrix @ [*cv2.mean(labeled_image.image)[:3], 1]
            matrix *= contrast
            matrix[:, 3] += (1 - contrast) * mean_gray
        return labeled_image if np.array_equal(matrix, np.eye(3, 4)) else labeled_image.transform_colors(matrix)

    def __repr__(self) -> str:
        return f"ColorJitter({', '.join(f'{name}={interval}' for name, interval in vars(self).items())})"


@dataclass
class PixelTransform(Transform):
    """Apply `function`, such as torchvision's `GaussianBlur`, to the (3, H, W) uint8 tensor. It must move no pixel."""

    function: Callable[[Tensor], Tensor]

    def apply(self, source: ImageSource, rng: Generator) -> LabeledImage:
        labeled_image = decode_image(source)
        image = image_to_tensor(labeled_image.image)
        output = self.function(image)
        if not isinstance(output, Tensor) or (output.shape, output.dtype) != (image.shape, image.dtype):
            actual = f"{output.dtype} {tuple(output.shape)}" if isinstance(output, Tensor) else type(output).__name__
            raise LAA3DError(
                f"The function of a PixelTransform must return a {image.dtype} {tuple(image.shape)} tensor like its "
                f"input, not {actual}. Resize with transforms.Resize, and normalize in the model."
            )
        return replace(labeled_image, image=output.permute(1, 2, 0).contiguous().numpy())


def _crop_at_fraction(labeled_image: LabeledImage, size: tuple[int, int], fraction: FloatArray | float) -> LabeledImage:
    """Crop or pad to `size`. A `fraction` of 0 aligns the top left corners, and 1 the bottom right corners."""
    excess_px = np.subtract(labeled_image.image.shape[1::-1], size)
    left, top = np.rint(excess_px * fraction).astype(int).tolist()
    return labeled_image.crop(left, top, *size)


def _check_probability(p: float) -> float:
    if not isinstance(p, Real) or not 0 <= p <= 1:
        raise LAA3DError(f"p must be a probability from 0 to 1, not {p!r}.")
    return p


def _is_interval(value: object, limits: Interval) -> bool:
    return (
        isinstance(value, Sequence)
        and len(value) == 2
        and all(isinstance(bound, Real) and math.isfinite(bound) for bound in value)
        and limits[0] <= value[0] <= value[1] <= limits[1]
    )


def _check_scale_interval(name: str, value: Interval) -> None:
    if not _is_interval(value, (0, math.inf)) or value[0] == 0:
        raise LAA3DError(f"{name} must be (low, high) with 0 < low <= high, not {value!r}.")


def _parse_jitter(name: str, value: float | Interval, identity: float, limits: Interval) -> Interval:
    interval = (max(identity - value, limits[0]), identity + value) if isinstance(value, int | float) else value
    if not _is_interval(interval, limits):
        raise LAA3DError(
            f"{name} must be a deviation >= 0 or (low, high), within {limits[0]} to {limits[1]}, not {value!r}."
        )
    return interval[0], interval[1]
