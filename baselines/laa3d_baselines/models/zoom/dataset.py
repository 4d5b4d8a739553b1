"""ZoomLAA's training examples: an image for the finder, and crops of the same frames for the inspector."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from torch.utils.data import Dataset

from laa3d_baselines.config.sections import ZoomSettings
from laa3d_baselines.data.detection_dataset import ExampleSpec, TrainingExamples, concatenate_columns
from laa3d_baselines.data.labeled_image import LabeledImage, get_class_names, has_known_range
from laa3d_baselines.data.labels2d import ANY_CLASS
from laa3d_baselines.data.transforms import ColorJitter
from laa3d_baselines.models.center.targets import CenterTargets
from laa3d_baselines.models.zoom import coding
from laa3d_baselines.models.zoom.clutter import add_clutter
from laa3d_baselines.models.zoom.hard_negatives import sample_hard_negatives
from laa3d_baselines.models.zoom.presence import sample_region_cameras
from laa3d_baselines.models.zoom.virtual_cameras import ImagePyramid, VirtualCameras
from laa3d_devkit import Boxes
from laa3d_devkit.geometry import rotations
from laa3d_devkit.media import Image
from laa3d_devkit.utils.typing import AnyArray, FloatArray

# Jitter ranges of the virtual cameras: from the error after one refinement to that of the finder.
_SPAN_STD, _OFFSET_STD, _OFFSET_STD_PX = (0.05, 0.45), (0.01, 0.08), (0.3, 4.0)
_FULL_WEIGHT_SIZE_PX, _MIN_SIZE_WEIGHT = 48, 0.35  # smaller aircraft reveal little of their type
_WEIGHT_2D = 2.0  # of an aircraft with a 2D label, relative to the mean type: real frames have few aircraft
_ROLL_STD_RAD = 0.08
_BLUR_PROBABILITY, _BLUR_PX = 0.2, (0.5, 2.5)

_Columns = dict[str, AnyArray]

_COLOR_JITTER = ColorJitter()


class ZoomBatch(NamedTuple):
    """The K crops are in three groups: aircraft with 3D labels, aircraft with 2D labels, and negatives."""

    finder: CenterTargets
    crops: Tensor
    """(K, height, width, 3), uint8."""
    span_rad: Tensor
    """(K,)."""
    code: dict[str, Tensor]
    """The targets of the first group."""
    allowed_types: Tensor
    """(N, types): for the second group, True for the types of the labeled class."""
    count: Tensor  # type: ignore[assignment]
    """K."""


@dataclass(frozen=True, eq=False)
class ZoomExamples(Dataset[ZoomBatch]):
    """Decodes each frame once for both networks."""

    finder_examples: TrainingExamples[CenterTargets]
    settings: ZoomSettings
    types: coding.TypeTable
    weights: FloatArray
    """Sampling weight of each aircraft type."""

    def __getitem__(self, example_specs: Sequence[ExampleSpec]) -> ZoomBatch:
        labeled_images, parts = [], list[tuple[_Columns, ...]]()
        for frame_indices, rng in example_specs:
            cluttered_images = [
                add_clutter(labeled_image, self.settings.clutter_share, rng)
                for labeled_image in self.finder_examples.load_originals(frame_indices, rng)
            ]
            originals, heads_px = zip(*cluttered_images, strict=True)
            labeled_images.append(self.finder_examples.load_example(frame_indices, rng, originals))
            parts += self._sample_crops(originals, heads_px, rng)
        aircraft, codes, aircraft_2d, classes_2d, hard_negatives = zip(*parts, strict=True)
        crop_columns = concatenate_columns(aircraft + aircraft_2d + hard_negatives)
        allowed_types = concatenate_columns(classes_2d)["allowed_types"]
        count = torch.tensor(len(crop_columns["crop"]))
        return ZoomBatch(
            self.finder_examples.encode_targets(labeled_images),
            crop_columns["crop"],
            crop_columns["span_rad"],
            concatenate_columns(codes),
            allowed_types,
            count,
        )

    def _sample_crops(
        self, labeled_images: Sequence[LabeledImage], heads_px: Sequence[FloatArray], rng: Generator
    ) -> Iterator[tuple[_Columns, ...]]:
        """Yield per image the crops and targets of its 3D labels, those of its 2D labels, and its negative crops.

        Every example has the same number of crops, as convolution backends replan for each batch size.
        """
        weights = [self._compute_sampling_weights(labeled_image) for labeled_image in labeled_images]
        aircraft_crop_count = round(self.settings.crops * (1 - self.settings.decoy_share))
        crop_counts = np.split(
            _sample_systematic_counts(np.concatenate(weights), aircraft_crop_count, rng),
            np.cumsum([len(image_weights) for image_weights in weights]),
        )
        negative_counts = _sample_systematic_counts(
            np.ones(len(labeled_images)), self.settings.crops - sum(map(sum, crop_counts)), rng
        )
        for labeled_image, image_heads_px, box_crop_counts, negative_count in zip(
            labeled_images, heads_px, crop_counts, negative_counts, strict=False
        ):
            pyramid = ImagePyramid(labeled_image.image, labeled_image.camera)
            box_indices = np.arange(len(box_crop_counts)).repeat(box_crop_counts)
            is_3d = has_known_range(labeled_image.boxes)[box_indices]
            aircraft, code = self._crop_3d_labels(pyramid, labeled_image.boxes[box_indices[is_3d]], rng)
            aircraft_2d, classes_2d = self._crop_2d_labels(pyramid, labeled_image, box_indices[~is_3d], rng)
            virtual_cameras = sample_hard_negatives(pyramid, labeled_image, image_heads_px, negative_count, rng)
            yield (
                aircraft,
                code,
                aircraft_2d,
                classes_2d,
                {
                    "crop": self._render_augmented_crops(pyramid, virtual_cameras, rng),
                    "span_rad": virtual_cameras.span_rad,
                },
            )

    def _compute_sampling_weights(self, labeled_image: LabeledImage) -> FloatArray:
        size_px = (labeled_image.box2d[:, 2:] - labeled_image.box2d[:, :2]).max(axis=1)
        is_3d = has_known_range(labeled_image.boxes)
        type_weights = np.full(len(is_3d), _WEIGHT_2D * self.weights.mean())
        type_weights[is_3d] = self.weights[self.types.get_type_indices(labeled_image.boxes[is_3d])]
        return type_weights * (size_px / _FULL_WEIGHT_SIZE_PX).clip(_MIN_SIZE_WEIGHT, 1)

    def _crop_2d_labels(
        self, pyramid: ImagePyramid, labeled_image: LabeledImage, box_indices: AnyArray, rng: Generator
    ) -> tuple[_Columns, _Columns]:
        virtual_cameras = sample_region_cameras(labeled_image.camera, labeled_image.box2d[box_indices], rng)
        class_names = np.array(get_class_names(labeled_image.boxes), object)[box_indices, None]
        allowed_types = (class_names == self.types.category) | (class_names == ANY_CLASS)
        return {
            "crop": self._render_augmented_crops(pyramid, virtual_cameras, rng),
            "span_rad": virtual_cameras.span_rad,
        }, {"allowed_types": allowed_types}

    def _crop_3d_labels(self, pyramid: ImagePyramid, boxes: Boxes, rng: Generator) -> tuple[_Columns, _Columns]:
        virtual_cameras = _jitter_virtual_cameras(
            VirtualCameras.from_centers(boxes.center, boxes.size.max(axis=1)), pyramid.camera.fx, rng
        )
        crops = self._render_augmented_crops(pyramid, virtual_cameras, rng)
        code = coding.encode_crop_targets(
            boxes, virtual_cameras, self.types, self.settings.crop_size, self.settings.crop_margin
        )
        if self.finder_examples.recipe.augment.flip:
            is_flipped = rng.random(len(boxes)) < 0.5
            mirrored_code = coding.encode_crop_targets(
                boxes.mirror(), virtual_cameras.mirror(), self.types, self.settings.crop_size, self.settings.crop_margin
            )
            for name, values in code.items():
                values[is_flipped] = mirrored_code[name][is_flipped]
            crops[is_flipped] = crops[is_flipped, :, ::-1]
        return {"crop": crops, "span_rad": virtual_cameras.span_rad}, code

    def _render_augmented_crops(self, pyramid: ImagePyramid, virtual_cameras: VirtualCameras, rng: Generator) -> Image:
        crops = pyramid.render_crops(virtual_cameras.widen(self.settings.crop_margin), self.settings.crop_size)
        if not self.finder_examples.recipe.augment.photometric:
            return crops
        for crop in crops:
            # Permute the channels: color does not indicate the type, but would let the network memorize an aircraft.
            cv2.transform(crop, rng.permutation(_COLOR_JITTER.sample_matrix(rng)), crop)
            if rng.random() < _BLUR_PROBABILITY:
                cv2.GaussianBlur(crop, (0, 0), rng.uniform(*_BLUR_PX), crop)
        return crops


def _sample_systematic_counts(weights: FloatArray, count: int, rng: Generator) -> AnyArray:
    """Divide `count` in proportion to `weights`, with stochastic rounding (systematic sampling)."""
    if not len(weights):
        return np.zeros(0, np.int64)
    cumulative_counts = np.floor(np.append(np.cumsum(weights[:-1]) / weights.sum(), 1) * count + rng.random())
    return np.diff(cumulative_counts, prepend=0).astype(np.int64)


def _jitter_virtual_cameras(virtual_cameras: VirtualCameras, focal_px: float, rng: Generator) -> VirtualCameras:
    count = len(virtual_cameras)
    severity = rng.random(count) ** 3
    span_std, offset_std, std_px = (
        np.interp(severity, (0, 1), std_range) for std_range in (_SPAN_STD, _OFFSET_STD, _OFFSET_STD_PX)
    )
    offset_std = np.minimum(np.hypot(offset_std, std_px / (focal_px * virtual_cameras.span_rad)), 0.25)
    shifted = VirtualCameras.from_centers(
        virtual_cameras.offsets_to_directions(rng.normal(size=(count, 2)) * offset_std[:, None]), 1.0
    )
    roll = rotations.xyz_rad_to_quaternion(rng.normal(size=(count, 1)) * [0, 0, _ROLL_STD_RAD])
    span_rad = virtual_cameras.span_rad * np.exp(rng.normal(size=count) * span_std)
    return VirtualCameras(rotations.multiply(shifted.camera_R_virtual, roll), span_rad)
