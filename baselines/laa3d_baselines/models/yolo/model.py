"""The three pose models: network, label assignment, loss and decoder."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from laa3d_baselines.config.model_sections import PoseSettings, Yolo6DSettings, YoloV5Settings, YoloXSettings
from laa3d_baselines.config.recipe import Recipe
from laa3d_baselines.data.catalog import Catalog, TypeColumns
from laa3d_baselines.models.base import ModelInputs
from laa3d_baselines.models.common.postprocessing import NamedArrays
from laa3d_baselines.models.common.targets import BoxTargetModel, BoxTargets
from laa3d_baselines.models.yolo import assignment, decoder, loss
from laa3d_baselines.models.yolo.network import AnchorGrid, AnchorOutputs, DirectNetwork, KeypointNetwork
from laa3d_devkit import LAA3D, Boxes, Camera, LAA3DError, MissingFieldError
from laa3d_devkit.utils.text import format_suggestion


class PoseModel(BoxTargetModel, ABC):
    """An anchor-based model that also classifies the aircraft type."""

    network: nn.Module
    predicts_types = True

    def __init__(self, settings: PoseSettings, catalog: Catalog) -> None:
        super().__init__(catalog)
        self.half_turn, self.types = settings.half_turn, TypeColumns(catalog)

    def build_examples(
        self, frames: LAA3D, recipe: Recipe, additional_frames: Sequence[LAA3D] = ()
    ) -> Dataset[BoxTargets]:
        if frames.annotation.to_arrow()["qw"].null_count == len(frames.annotation):
            raise MissingFieldError("A pose method needs rotations, and the training boxes have none. Use a detector.")
        return super().build_examples(frames, recipe, additional_frames)

    def forward(self, batch: BoxTargets) -> dict[str, Tensor]:
        outputs, anchors = self.network(batch.images)
        with torch.autocast(batch.images.device.type, enabled=False):
            return self.compute_losses(outputs, anchors, batch, self.assign(outputs, anchors, batch))

    def detect(self, inputs: ModelInputs, min_score: float) -> list[Boxes]:
        outputs, _ = self.network(inputs.images)
        type_probabilities = self.compute_type_probabilities(outputs["aircraft_type"])
        detections = decoder.select_detections(outputs, type_probabilities, self.catalog, inputs.cameras, min_score)
        return list(map(self.decode_boxes, detections, inputs.cameras))

    @abstractmethod
    def assign(self, outputs: AnchorOutputs, anchors: AnchorGrid, targets: BoxTargets) -> Tensor:
        """Return the (K, S) mask of the anchors assigned to each ground-truth box."""

    @abstractmethod
    def compute_losses(
        self, outputs: AnchorOutputs, anchors: AnchorGrid, targets: BoxTargets, assignment_mask: Tensor
    ) -> dict[str, Tensor]:
        """Return the weighted losses by name."""

    def compute_type_probabilities(self, logits: Tensor) -> Tensor:
        """Convert `logits` (N, S, types) to probabilities."""
        return logits.sigmoid()

    def decode_boxes(self, rows: NamedArrays, camera: Camera) -> Boxes:
        """Decode the `rows` of one image that remain after NMS."""
        return decoder.decode_keypoint_boxes(rows, self.types, camera)


class Yolo6D(PoseModel):
    """Predicts nine keypoints on one coarse grid, followed by PnP."""

    def __init__(self, settings: Yolo6DSettings, catalog: Catalog, *, pretrained: bool) -> None:
        super().__init__(settings, catalog)
        self.cutoff_px = settings.cutoff_px
        self.network = KeypointNetwork(settings, len(catalog.aircraft_types), pretrained=pretrained)

    def assign(self, outputs: AnchorOutputs, anchors: AnchorGrid, targets: BoxTargets) -> Tensor:
        return assignment.assign_center_cells(targets, anchors)

    def compute_losses(
        self, outputs: AnchorOutputs, anchors: AnchorGrid, targets: BoxTargets, assignment_mask: Tensor
    ) -> dict[str, Tensor]:
        return loss.compute_yolo6d_losses(outputs, anchors, targets, assignment_mask, self.cutoff_px, self.half_turn)

    def compute_type_probabilities(self, logits: Tensor) -> Tensor:
        return logits.softmax(-1)


class YoloV5(PoseModel):
    """Predicts nine keypoints from anchors at three scales, followed by PnP."""

    anchors_px: Tensor

    def __init__(self, settings: YoloV5Settings, catalog: Catalog, *, pretrained: bool) -> None:
        super().__init__(settings, catalog)
        self.register_buffer("anchors_px", torch.tensor(settings.anchors_px).float(), persistent=False)
        self.network = KeypointNetwork(settings, len(catalog.aircraft_types), pretrained=pretrained)

    def assign(self, outputs: AnchorOutputs, anchors: AnchorGrid, targets: BoxTargets) -> Tensor:
        return assignment.assign_anchor_cells(targets, anchors, self.anchors_px)

    def compute_losses(
        self, outputs: AnchorOutputs, anchors: AnchorGrid, targets: BoxTargets, assignment_mask: Tensor
    ) -> dict[str, Tensor]:
        return loss.compute_yolov5_losses(outputs, anchors, targets, assignment_mask, self.half_turn)


class YoloX(PoseModel):
    """Regresses the pose directly."""

    def __init__(self, settings: YoloXSettings, catalog: Catalog, *, pretrained: bool) -> None:
        super().__init__(settings, catalog)
        for name in settings.symmetric:
            if name not in catalog.categories:
                raise LAA3DError(
                    f"model.symmetric names no class: {name!r}. {format_suggestion(name, catalog.categories)}"
                )
        self.symmetric = [name in settings.symmetric for name in catalog.categories]
        prior_depth_m = min(catalog.ranges_m.values()) / 2
        self.network = DirectNetwork(settings, len(catalog.aircraft_types), prior_depth_m, pretrained=pretrained)

    def assign(self, outputs: AnchorOutputs, anchors: AnchorGrid, targets: BoxTargets) -> Tensor:
        return assignment.assign_sim_ota(targets, anchors, outputs)

    def compute_losses(
        self, outputs: AnchorOutputs, anchors: AnchorGrid, targets: BoxTargets, assignment_mask: Tensor
    ) -> dict[str, Tensor]:
        return loss.compute_yolox_losses(
            outputs, anchors, targets, assignment_mask, assignment_mask.new_tensor(self.symmetric), self.half_turn
        )

    def decode_boxes(self, rows: NamedArrays, camera: Camera) -> Boxes:
        return decoder.decode_regressed_boxes(rows, self.types, camera)
