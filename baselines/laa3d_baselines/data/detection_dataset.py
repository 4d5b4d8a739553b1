"""The PyTorch dataset of a detector's training examples."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from torch.utils.data import Dataset

from laa3d_baselines.config.recipe import Recipe
from laa3d_baselines.data.augment import build_augmentation
from laa3d_baselines.data.image_ops import align_length
from laa3d_baselines.data.labeled_image import LabeledImage
from laa3d_baselines.data.labels2d import ANY_CLASS
from laa3d_baselines.data.lazy_image import ImageSource, LazyLabeledImage, decode_image
from laa3d_baselines.data.mosaic import build_mosaic
from laa3d_baselines.data.transforms import RandomCrop
from laa3d_devkit import LAA3D, Sample
from laa3d_devkit.utils.typing import AnyArray

Encoded = TypeVar("Encoded")

ExampleSpec = tuple[Sequence[int], Generator]
"""The frame indices of one example, and the random generator for its augmentation."""


@dataclass(frozen=True, eq=False)
class TrainingExamples(Dataset[Encoded], Generic[Encoded]):
    """Maps a list of `ExampleSpec` to a batch of augmented frames or mosaics with their targets.

    It keeps no per-frame state: all workers share the memory-mapped tables.
    """

    frames: LAA3D
    """Labeled frames only."""
    categories: Collection[str]
    recipe: Recipe
    encode_targets: Callable[[Sequence[LabeledImage]], Encoded]
    additional_frames: Sequence[LAA3D] = ()
    """Datasets that together supply the fraction `data.also_share` of the frames."""

    def __getitem__(self, example_specs: Sequence[ExampleSpec]) -> Encoded:
        return self.encode_targets([self.load_example(*example_spec) for example_spec in example_specs])

    def load_originals(self, frame_indices: Sequence[int], rng: Generator) -> list[LabeledImage]:
        """Load the frames at `frame_indices` at full resolution, without augmentation."""
        return [decode_image(source) for source in self._draw_sources(frame_indices, rng)]

    def _draw_sources(self, frame_indices: Sequence[int], rng: Generator) -> list[LazyLabeledImage]:
        return [
            LazyLabeledImage(
                self._draw_sample(frame_index, rng), (*self.categories, ANY_CLASS), self.recipe.data.background_classes
            )
            for frame_index in frame_indices
        ]

    def _draw_sample(self, frame_index: int, rng: Generator) -> Sample:
        """Return the frame at `frame_index`, or with probability `data.also_share` a random additional frame."""
        if not self.additional_frames or rng.random() >= self.recipe.data.also_share:
            return self.frames.get_sample(frame_index)
        frame_counts = np.array([len(dataset.frame) for dataset in self.additional_frames])
        dataset_index = rng.choice(len(frame_counts), p=frame_counts / frame_counts.sum())
        return self.additional_frames[dataset_index].get_sample(int(rng.integers(frame_counts[dataset_index])))

    def load_example(
        self, frame_indices: Sequence[int], rng: Generator, originals: Sequence[ImageSource] = ()
    ) -> LabeledImage:
        """Load and augment one example from the frames at `frame_indices`, or from their decoded `originals`."""
        size, settings = self.recipe.data.input_size, self.recipe.augment
        sources: Sequence[ImageSource] = originals or self._draw_sources(frame_indices, rng)
        augmentation = build_augmentation(settings, size)
        labeled_images = [augmentation(source, rng) for source in sources]
        if self.recipe.mosaic.frames:
            return build_mosaic(labeled_images, self.recipe.mosaic.size, rng)
        aligned_size = (align_length(size[0]), align_length(size[1]))
        if settings.scale:
            return RandomCrop(aligned_size)(labeled_images[0], rng)
        return labeled_images[0].crop(0, 0, *aligned_size)


def concatenate_columns(parts: Sequence[Mapping[str, AnyArray]]) -> dict[str, Tensor]:
    """Concatenate the arrays of `parts` by key into tensors. Floating-point arrays become float32."""
    columns = {name: torch.from_numpy(np.concatenate([part[name] for part in parts])) for name in parts[0]}
    return {name: column.float() if column.is_floating_point() else column for name, column in columns.items()}
