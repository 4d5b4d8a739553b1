"""The interface that the trainer and `Detector` require of a detection model."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

from torch import Tensor, nn
from torch.utils.data import Dataset

from laa3d_baselines.config.recipe import Recipe
from laa3d_baselines.config.sections import Precision
from laa3d_baselines.data.catalog import Catalog
from laa3d_baselines.data.detection_dataset import TrainingExamples
from laa3d_baselines.data.frames import InputFrame
from laa3d_baselines.data.labeled_image import LabeledImage
from laa3d_baselines.data.span import scale_to_span
from laa3d_baselines.models.prior import AircraftPrior
from laa3d_devkit import LAA3D, Boxes, Camera, LAA3DError

BatchT = TypeVar("BatchT")


class ModelInputs(NamedTuple):
    """A batch of resized frames for inference."""

    images: Tensor
    """(N, H, W, 3) uint8, padded at the right and bottom."""
    cameras: Sequence[Camera]
    originals: Sequence[InputFrame] = ()
    """The full-resolution frames, for a model that `needs_originals`."""


class GraphSpec(NamedTuple):
    """A method from tensors to named tensors that can be exported to ONNX or captured as a CUDA graph."""

    module: nn.Module
    method_name: str
    inputs: dict[str, Tensor]
    """Example inputs by name."""
    dynamic_axes: dict[str, tuple[int, ...]]
    """Variable-length axes by input name."""


class DetectionModel(nn.Module, ABC, Generic[BatchT]):
    """A network with its target encoder, loss and decoder.

    Two attribute names are special. Parameters under `backbone` have a separate learning rate, and those under any
    `by_class` are reinitialized when a checkpoint is fine-tuned on other classes.
    """

    needs_originals: ClassVar[bool] = False
    cpu_batch_size: ClassVar[int] = 1
    """Inference batch size on a CPU."""
    supports_2d_labels: ClassVar[bool] = False
    """Whether the loss handles the placeholder boxes of 2D labels; see `has_known_range`."""
    predicts_types: ClassVar[bool] = False
    """Whether the `by_class` parameters depend on the aircraft types as well as on the classes."""
    default_precision: ClassVar[Precision] = "auto"
    """The precision that the setting `auto` selects for this model."""

    def __init__(self, catalog: Catalog) -> None:
        super().__init__()
        self.catalog = catalog

    @abstractmethod
    def get_target_encoder(self) -> Callable[[Sequence[LabeledImage]], BatchT]:
        """Return the function that builds a training batch. It runs in loader workers and must reference no weights."""

    def build_examples(self, frames: LAA3D, recipe: Recipe, additional_frames: Sequence[LAA3D] = ()) -> Dataset[BatchT]:
        """Build the training dataset from `frames` and `additional_frames`, augmented as in `recipe`."""
        return TrainingExamples(frames, self.catalog.categories, recipe, self.get_target_encoder(), additional_frames)

    @abstractmethod
    def forward(self, batch: BatchT) -> dict[str, Tensor]:
        """Return the weighted losses by name, each summed over `batch`."""

    @abstractmethod
    def detect(self, inputs: ModelInputs, min_score: float) -> list[Boxes]:
        """Return the boxes that reach `min_score` for each frame of `inputs`, sorted by descending score."""

    def check_prior(self, prior: AircraftPrior) -> None:
        """Raise `LAA3DError` if `detect_with_prior` cannot use `prior`."""
        if prior.aircraft_type is not None:
            raise LAA3DError(
                "--aircraft-type (aircraft_type=) requires a ZoomLAA checkpoint. Pass --span-m (span_m=) to this model."
            )

    def detect_with_prior(self, inputs: ModelInputs, min_score: float, prior: AircraftPrior) -> list[Boxes]:
        """Detect as `detect` does, and scale each box about the camera to the span of `prior`, if it has one."""
        self.check_prior(prior)
        detections = self.detect(inputs, min_score)
        if prior.span_m is None:
            return detections
        return [scale_to_span(boxes, prior.span_m) for boxes in detections]

    def get_incompatible_keys(self, checkpoint_catalog: Catalog) -> set[str]:
        """Return the state-dict keys that must not be loaded from a model trained with `checkpoint_catalog`."""
        checkpoint_keys = checkpoint_catalog.get_comparison_keys(include_types=self.predicts_types)
        if checkpoint_keys == self.catalog.get_comparison_keys(include_types=self.predicts_types):
            return set()
        return {name for name in self.state_dict() if "by_class" in name}

    def resolve_precision(self, precision: Precision) -> Precision:
        """Return `precision`, or `default_precision` if it is `auto`."""
        return self.default_precision if precision == "auto" else precision

    def get_checkpoint_metadata(self) -> dict[str, Any]:
        """Return additional entries for the `data` field of this model's checkpoints."""
        return {}

    def get_graph_specs(self) -> dict[str, GraphSpec]:
        """Return the networks that `detect` calls, by name; empty if the model cannot be exported."""
        return {}
