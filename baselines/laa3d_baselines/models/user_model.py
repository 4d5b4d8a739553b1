"""Adapt a user-defined module from `register_model` to the `DetectionModel` interface."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from accelerate.utils import send_to_device
from torch import Tensor, nn
from torch.utils.data import Dataset

from laa3d_baselines.config.model_sections import UserModelSettings
from laa3d_baselines.config.recipe import Recipe
from laa3d_baselines.data.catalog import Catalog
from laa3d_baselines.data.detection_dataset import ExampleSpec, TrainingExamples
from laa3d_baselines.data.labeled_image import LabeledImage
from laa3d_baselines.data.predictions import prediction_to_boxes
from laa3d_baselines.data.torch_dataset import build_item, collate_batch, convert_camera
from laa3d_baselines.models.base import DetectionModel, ModelInputs
from laa3d_baselines.registry import MODELS
from laa3d_devkit import LAA3D, Boxes, LAA3DError, NotFoundError

_OPTIONAL_BATCH_KEYS = ("distortion", "image_size", "token")


class UserBatch(NamedTuple):
    """A batch of `collate_batch`, with the image count that normalizes the losses."""

    fields: dict[str, Any]
    count: Tensor  # type: ignore[assignment]


class _UserExamples(TrainingExamples[Any]):
    """Training examples in the layout of `collate_batch`, with their frame tokens."""

    def __getitem__(self, example_specs: Sequence[ExampleSpec]) -> UserBatch:
        items = []
        for frame_indices, rng in example_specs:
            (source,) = self._draw_sources(frame_indices, rng)
            labeled_image = self.load_example(frame_indices, rng, [source])
            items.append(build_item(labeled_image, list(self.categories), source.sample.token))
        return UserBatch(collate_batch(items), torch.tensor(len(items)))


class UserModel(DetectionModel[UserBatch]):
    """Runs the registered module, `network`, as the user's own loop does: in float32 and in its own memory format."""

    default_precision = "fp32"

    def __init__(self, settings: UserModelSettings, catalog: Catalog, *, pretrained: bool) -> None:
        super().__init__(catalog)
        self._plugin = MODELS.plugins[settings.name]
        self._class_name = self._plugin.user_class.__name__
        values = settings.values | ({"pretrained": False} if settings.pretrained and not pretrained else {})
        self.network = self._plugin.create_instance(values, categories=list(catalog.categories))
        if not isinstance(self.network, nn.Module) or next(self.network.parameters(), None) is None:
            raise LAA3DError(f"{self._class_name} must be a torch.nn.Module with at least one parameter.")
        signature = inspect.signature(self.network.forward)
        self._optional_keys = [key for key in _OPTIONAL_BATCH_KEYS if key in signature.parameters]
        inference_arguments = dict.fromkeys(key for key in self._optional_keys if key != "token")
        try:
            signature.bind(None, None, **inference_arguments)
            signature.bind(None, None, targets=None, **inference_arguments)
        except TypeError as error:
            raise LAA3DError(
                f"{self._class_name}.forward must accept (image, K, targets=None): {error}. It may also declare "
                "distortion, image_size and token=None."
            ) from error

    def to(self, *args: Any, memory_format: object = None, **kwargs: Any) -> Any:
        """Move the module, but ignore `memory_format`: channels-last tensors break `Tensor.view` in user code."""
        return super().to(*args, **kwargs)

    def get_checkpoint_metadata(self) -> dict[str, Any]:
        return {"model_module": self._plugin.module_name}

    def get_target_encoder(self) -> Callable[[Sequence[LabeledImage]], Any]:
        return list  # `_UserExamples` encodes the targets, as a `LabeledImage` has no token

    def build_examples(
        self, frames: LAA3D, recipe: Recipe, additional_frames: Sequence[LAA3D] = ()
    ) -> Dataset[UserBatch]:
        if recipe.mosaic.frames:
            raise LAA3DError(
                f"The model {self._plugin.name!r} takes one K for each image, but a mosaic has one for each box. "
                f"Set mosaic.frames=0, got {recipe.mosaic.frames}."
            )
        return _UserExamples(frames, self.catalog.categories, recipe, self.get_target_encoder(), additional_frames)

    def _call_network(self, fields: Mapping[str, Any], **arguments: Any) -> Any:
        arguments |= {key: fields[key] for key in self._optional_keys if key in fields}
        return self.network(fields["image"], fields["K"], **arguments)

    def forward(self, batch: UserBatch) -> dict[str, Tensor]:
        output = self._call_network(batch.fields, targets=batch.fields["targets"])
        losses = output if isinstance(output, Mapping) else {"loss": output}
        if not losses or not all(isinstance(loss, Tensor) and loss.numel() == 1 for loss in losses.values()):
            description = {name: getattr(loss, "shape", type(loss).__name__) for name, loss in losses.items()}
            raise LAA3DError(
                f"With targets, {self._class_name}.forward must return a dict of scalar tensors, got {description}."
            )
        summed_losses = {name: losses[name].reshape(()) * batch.count for name in sorted(losses)}
        first_name = min(losses)
        # DDP needs a gradient for every parameter, also for a head that a batch without boxes does not use.
        parameters = (parameter for parameter in self.parameters() if parameter.requires_grad)
        if torch.distributed.is_initialized() or not any(loss.requires_grad for loss in losses.values()):
            summed_losses[first_name] = summed_losses[first_name] + 0 * sum(map(torch.sum, parameters))
        return summed_losses

    def detect(self, inputs: ModelInputs, min_score: float) -> list[Boxes]:
        cameras = torch.utils.data.default_collate([convert_camera(camera) for camera in inputs.cameras])
        cameras["image_size"] = torch.tensor([(camera.width, camera.height) for camera in inputs.cameras])
        image = inputs.images.permute(0, 3, 1, 2).contiguous()
        predictions = self._call_network(send_to_device(cameras, image.device) | {"image": image})
        if not isinstance(predictions, list | tuple) or len(predictions) != len(image):
            actual = (
                f"{len(predictions)} items" if isinstance(predictions, list | tuple) else type(predictions).__name__
            )
            raise LAA3DError(
                f"Without targets, {self._class_name}.forward must return a list with one prediction for each of the "
                f"{len(image)} images, got {actual}."
            )
        return [self._select_boxes(prediction, min_score) for prediction in predictions]

    def _select_boxes(self, prediction: Any, min_score: float) -> Boxes:
        """Return the boxes of `prediction` that reach `min_score`, by descending score."""
        boxes = prediction_to_boxes(prediction, self.catalog.categories, f"A prediction of {self._class_name}")
        scores = np.asarray(boxes.score)
        order = np.argsort(-scores, kind="stable")
        return boxes[order[scores[order] >= min_score]]


def require_registered_model(kind: str, checkpoint_data: Mapping[str, Any]) -> None:
    """Raise if no model is registered as `kind`. The error names the module in `checkpoint_data`; none is imported."""
    if MODELS.find_plugin(kind) is None:
        module_name = str(checkpoint_data.get("model_module"))
        is_importable = module_name != "__main__" and module_name.replace(".", "_").replace("-", "_").isidentifier()
        module_name = module_name if is_importable else "MODULE"
        raise NotFoundError(
            f"The checkpoint is of the model {kind!r}, which is not registered. Import the module that registers it: "
            f"--import {module_name}, or in Python, import {module_name}."
        )
