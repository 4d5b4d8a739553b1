"""An input image with its camera."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from laa3d_baselines.data.image_ops import check_image_size, read_resized_image, resize_image
from laa3d_devkit import Camera, MissingFieldError, Sample
from laa3d_devkit.media import Image


@dataclass(frozen=True, eq=False)
class InputFrame:
    """An image and its camera: the input of a detector."""

    token: str
    camera: Camera
    source: str | Image
    """The image, or its path for lazy decoding."""
    read: Callable[..., Image] | None = None
    """Decodes the file at `source` with its sequence's orientation and intensity range; takes `shrink=`."""

    @classmethod
    def from_sample(cls, sample: Sample) -> InputFrame:
        """Build an input frame from `sample`. Raise `MissingFieldError` if it has no image or no camera."""
        if sample.path is None:
            raise MissingFieldError(f"The frame {sample.token} has no image. Import the dataset with its images.")
        if sample.camera is None:
            raise MissingFieldError(
                f"The frame {sample.token} has no intrinsics or no image size, which range estimation "
                "requires. Import the dataset with its cameras."
            )
        return cls(sample.token, sample.camera, sample.path, sample.read_image)

    def preload_image(self) -> InputFrame:
        """Return a copy that contains the decoded full-resolution image."""
        return InputFrame(self.token, self.camera, self.load_image(self.camera))

    def load_image(self, camera: Camera) -> Image:
        """Return the image at the resolution of `camera`, a resized copy of the frame's camera."""
        if isinstance(self.source, str):
            return read_resized_image(self.source, self.camera, camera, self.read)
        check_image_size(self.source.shape[1], self.source.shape[0], self.camera, self.token)
        return resize_image(self.source, camera)
