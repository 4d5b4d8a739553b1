"""A dataset frame whose decoding is deferred until the target resolution is known."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from laa3d_baselines.data.labeled_image import LabeledImage
from laa3d_baselines.data.labels2d import get_training_frame
from laa3d_devkit import Camera, Sample


@dataclass(frozen=True, eq=False)
class LazyLabeledImage:
    """The arguments of `LabeledImage.from_sample` except the camera."""

    sample: Sample
    categories: Collection[str]
    background_classes: Collection[str] = ()

    @property
    def camera(self) -> Camera:
        """The camera at full resolution."""
        return get_training_frame(self.sample).camera

    def resize(self, camera: Camera) -> LabeledImage:
        """Decode at the resolution of `camera`, a resized copy of this frame's camera."""
        return LabeledImage.from_sample(self.sample, camera, self.categories, self.background_classes)


ImageSource = LabeledImage | LazyLabeledImage


def decode_image(source: ImageSource) -> LabeledImage:
    """Return `source` as a `LabeledImage`, decoding it at full resolution if it is not one."""
    return source if isinstance(source, LabeledImage) else source.resize(source.camera)
