"""The transforms of a recipe's `augment` section."""

from __future__ import annotations

from laa3d_baselines.config.sections import AugmentSettings
from laa3d_baselines.data.transforms import ColorJitter, Compose, RandomHorizontalFlip, RandomResize


def build_augmentation(settings: AugmentSettings, size: tuple[int, int]) -> Compose:
    """Build the transform that resizes a frame to fit `size`, then scales, flips and color-jitters it.

    An augmentation that `settings` disables still draws its random values, so that the others do not change.
    """
    scale_range = (min(settings.scale_range), max(settings.scale_range)) if settings.scale else (1, 1)
    return Compose(
        [
            RandomResize(size, scale_range),
            RandomHorizontalFlip(0.5 if settings.flip else 0),
            ColorJitter() if settings.photometric else ColorJitter(0, 0, 0, 0, 0),
        ]
    )
