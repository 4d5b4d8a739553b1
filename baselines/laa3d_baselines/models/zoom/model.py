"""The ZoomLAA detector: the finder (proposal network) followed by the inspector (refinement network)."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from scipy.special import logit
from torch import Tensor

from laa3d_baselines.config.recipe import Recipe
from laa3d_baselines.config.sections import CenterSettings, ZoomSettings
from laa3d_baselines.data.catalog import Catalog
from laa3d_baselines.data.detection_dataset import TrainingExamples
from laa3d_baselines.data.frames import InputFrame
from laa3d_baselines.data.labeled_image import LabeledImage
from laa3d_baselines.models.base import DetectionModel, GraphSpec, ModelInputs
from laa3d_baselines.models.center.model import CenterModel
from laa3d_baselines.models.center.targets import CenterTargets
from laa3d_baselines.models.common.postprocessing import to_finite_arrays
from laa3d_baselines.models.prior import NO_PRIOR, AircraftPrior
from laa3d_baselines.models.zoom.coding import TypeTable
from laa3d_baselines.models.zoom.dataset import ZoomBatch, ZoomExamples
from laa3d_baselines.models.zoom.estimate import Estimate
from laa3d_baselines.models.zoom.inspector import Inspector
from laa3d_baselines.models.zoom.loss import compute_class_loss, compute_inspector_losses, compute_keypoint_loss
from laa3d_baselines.models.zoom.regions import Regions
from laa3d_baselines.models.zoom.type_priors import TYPE_LOG_SPAN_STD, compute_type_log_prior
from laa3d_baselines.models.zoom.virtual_cameras import ImagePyramid, VirtualCameras
from laa3d_devkit import LAA3D, Boxes
from laa3d_devkit.utils.typing import FloatArray, IntArray

# The finder is class-agnostic and scales every aircraft to a span of 1 m, so its range is 1 / angular size.
_FINDER_CATALOG = Catalog({"aircraft": 50.0})
_FINDER_WEIGHTS = {"heatmap": 2.0, "offset": 1.0, "depth": 0.5}
_MIN_PRESENCE_LOGIT = logit(0.01)
_SPAN_LIMITS_RAD = (1e-5, 2.0)


class ZoomModel(DetectionModel[Any]):
    """ZoomLAA."""

    needs_originals = predicts_types = supports_2d_labels = True
    cpu_batch_size = 8  # a few small crops cost hardly more than one

    def __init__(self, settings: ZoomSettings, catalog: Catalog, *, pretrained: bool) -> None:
        super().__init__(catalog)
        self.settings, self.types = settings, TypeTable(catalog)
        finder = CenterSettings(
            backbone=settings.finder,
            backbone_weights=settings.finder_weights,
            stride=8,
            neck_width=settings.neck_width,
            head_width=64,
            depth="direct",
        )
        self.finder = CenterModel(finder, _FINDER_CATALOG, pretrained=pretrained)
        self.inspector = Inspector(settings, self.types, pretrained=pretrained)

    def get_target_encoder(self) -> Callable[[Sequence[LabeledImage]], CenterTargets]:
        """Return the encoder of the finder's part of a batch."""
        return partial(_encode_for_finder, self.finder.get_target_encoder())

    def build_examples(self, frames: LAA3D, recipe: Recipe, additional_frames: Sequence[LAA3D] = ()) -> ZoomExamples:
        # Oversample rare classes, as the metrics are class means.
        box_counts = frames.annotation.to_arrow()["category"].to_pandas().value_counts()
        weights = (
            box_counts.reindex(self.types.category, fill_value=0).clip(1).to_numpy(float) ** -self.settings.balance
        )
        return ZoomExamples(
            TrainingExamples(frames, self.catalog.categories, recipe, self.get_target_encoder(), additional_frames),
            self.settings,
            self.types,
            weights,
        )

    def forward(self, batch: ZoomBatch) -> dict[str, Tensor]:
        outputs = self.inspector(batch.crops, batch.span_rad)
        losses = compute_inspector_losses(outputs, batch.code, len(batch.allowed_types))
        losses["class"] = compute_class_loss(outputs["type"][len(batch.code["type"]) :], batch.allowed_types)
        if "keypoints" in outputs:
            losses["keypoints"] = compute_keypoint_loss(
                outputs["keypoints"], batch.code["keypoints_px"], batch.code["families"]
            )
        finder_losses = self.finder(batch.finder)
        return losses | {f"finder_{name}": weight * finder_losses[name] for name, weight in _FINDER_WEIGHTS.items()}

    def detect(self, inputs: ModelInputs, min_score: float) -> list[Boxes]:
        return self.detect_with_prior(inputs, min_score, NO_PRIOR)

    def check_prior(self, prior: AircraftPrior) -> None:
        compute_type_log_prior(self.types, prior)

    def detect_with_prior(self, inputs: ModelInputs, min_score: float, prior: AircraftPrior) -> list[Boxes]:
        self.check_prior(prior)
        detections = [self.decode_estimate(estimate, prior) for estimate in self.estimate_aircraft(inputs)]
        return [boxes[rank_by_score(boxes, min_score)] for boxes in detections]

    def estimate_aircraft(self, inputs: ModelInputs) -> list[Estimate]:
        """Return the estimates of each frame of `inputs`, with calibrated type probabilities."""
        proposals = self.finder.detect(inputs, self.settings.min_finder_score)
        frame_indices = np.repeat(np.arange(len(proposals)), [len(frame_proposals) for frame_proposals in proposals])
        estimate = Estimate.make_empty(len(self.types))
        if len(frame_indices):
            estimate, frame_indices = self._refine_detections(
                _build_pyramids(inputs.originals), frame_indices, Boxes.concatenate(proposals)
            )
        return [estimate.take(frame_indices == frame_index) for frame_index in range(len(proposals))]

    def estimate_regions(self, frames: Sequence[InputFrame], boxes_px: Sequence[FloatArray]) -> Estimate:
        """Return one estimate for each of the `boxes_px` (N, 4: x1, y1, x2, y2) of `frames`, concatenated in order."""
        pyramids, regions = _build_pyramids(frames), Regions.from_boxes([frame.camera for frame in frames], boxes_px)
        frame_indices = np.repeat(np.arange(len(frames)), [len(frame_boxes_px) for frame_boxes_px in boxes_px])
        virtual_cameras, estimates = regions.virtual_cameras, []
        for iteration in range(self.settings.looks):
            latest = self._run_inspector(pyramids, frame_indices, virtual_cameras, is_mirrored=iteration % 2 == 1)
            estimates.append(regions.constrain_estimate(latest))
            virtual_cameras = estimates[-1].to_virtual_cameras()
        return self._combine_iterations(estimates)

    def decode_estimate(self, estimate: Estimate, prior: AircraftPrior = NO_PRIOR) -> Boxes:
        """Convert `estimate` to boxes in the same order, given `prior`."""
        if not len(estimate.presence):
            return Boxes([], [], category=[], score=[], range_std_m=[], aircraft_type=[])
        estimate = estimate.add_type_log_prior(compute_type_log_prior(self.types, prior))
        if prior.span_m is None:
            return estimate.to_boxes(self.types)
        boxes = estimate.scale_to_span(self.types, prior.span_m).to_boxes(self.types)
        # An airframe of another span is not of the type that it resembles.
        has_span = np.abs(np.log(self.types.size_m.max(axis=1) / prior.span_m)) <= 2 * TYPE_LOG_SPAN_STD
        assert boxes.aircraft_type is not None
        plausible_names = set(self.types.name[has_span])
        return boxes.replace(
            aircraft_type=np.array([name if name in plausible_names else None for name in boxes.aircraft_type], object)
        )

    def _refine_detections(
        self, pyramids: Sequence[ImagePyramid], frame_indices: IntArray, proposals: Boxes
    ) -> tuple[Estimate, IntArray]:
        """Refine `proposals` iteratively, and return the estimates that remain with their frame indices."""
        assert proposals.score is not None
        prior = self.settings.finder_logit_weight * logit(proposals.score.clip(max=0.99)) + self.settings.presence_bias
        virtual_cameras = VirtualCameras.from_centers(proposals.center, 1.0)
        estimates: list[Estimate] = []
        for iteration in range(self.settings.looks):
            # Mirror every second iteration, which decorrelates the errors.
            latest = self._run_inspector(pyramids, frame_indices, virtual_cameras, is_mirrored=iteration % 2 == 1)
            latest = latest._replace(presence=latest.presence + prior)
            keep_mask = latest.presence > _MIN_PRESENCE_LOGIT
            for frame_index in np.unique(frame_indices):
                keep_mask[frame_indices == frame_index] &= ~latest.take(frame_indices == frame_index).find_duplicates()
            estimates = [estimate.take(keep_mask) for estimate in (*estimates, latest)]
            frame_indices, prior, virtual_cameras = (
                frame_indices[keep_mask],
                prior[keep_mask],
                estimates[-1].to_virtual_cameras(),
            )
            if not len(frame_indices):
                break
        return self._combine_iterations(estimates), frame_indices

    def _combine_iterations(self, estimates: Sequence[Estimate]) -> Estimate:
        """Average the last two `estimates`, and apply `type_temperature`."""
        # The first iteration is poorly centered, so it is used only if it is the only one.
        estimate = Estimate.average(estimates[1:][-2:] or estimates)
        return estimate._replace(log_type_probability=estimate.log_type_probability / self.settings.type_temperature)

    def get_incompatible_keys(self, checkpoint_catalog: Catalog) -> set[str]:
        return {name for name in super().get_incompatible_keys(checkpoint_catalog) if not name.startswith("finder.")}

    def get_graph_specs(self) -> dict[str, GraphSpec]:
        width, height = self.settings.crop_size
        inputs = {"crops": torch.zeros(5, height, width, 3, dtype=torch.uint8), "span_rad": torch.ones(5)}
        inspector = GraphSpec(self.inspector, "forward", inputs, dict.fromkeys(inputs, (0,)))
        return {"finder": self.finder.get_graph_specs()["network"], "inspector": inspector}

    def _run_inspector(
        self,
        pyramids: Sequence[ImagePyramid],
        frame_indices: IntArray,
        virtual_cameras: VirtualCameras,
        *,
        is_mirrored: bool,
    ) -> Estimate:
        """Process the crops of all frames as one batch. `frame_indices` (ascending) has the frame of each camera."""
        virtual_cameras = replace(virtual_cameras, span_rad=virtual_cameras.span_rad.clip(*_SPAN_LIMITS_RAD))
        size, device = self.settings.crop_size, self.inspector.embed.weight.device
        pixels = np.concatenate(
            [
                pyramid.render_crops(virtual_cameras[frame_indices == index].widen(self.settings.crop_margin), size)
                for index, pyramid in enumerate(pyramids)
            ]
        )
        # Each batch size needs a new CUDA graph, so pad the batch to a power of two by repeating crops.
        rows = np.arange(
            max(1 << (len(virtual_cameras) - 1).bit_length(), 8) if device.type == "cuda" else len(virtual_cameras)
        )
        crops, span_rad = (
            torch.from_numpy(array.take(rows, axis=0, mode="wrap")).to(device)
            for array in (pixels, virtual_cameras.span_rad)
        )
        outputs = to_finite_arrays(self.inspector(crops.flip(2) if is_mirrored else crops, span_rad.float()))
        return Estimate.from_outputs(
            {name: values[: len(virtual_cameras)] for name, values in outputs.items()},
            virtual_cameras,
            is_mirrored=is_mirrored,
        )


def rank_by_score(boxes: Boxes, min_score: float) -> IntArray:
    """Return the indices of the `boxes` that reach `min_score`, by descending score."""
    assert boxes.score is not None
    order = np.argsort(-boxes.score, kind="stable")
    return order[boxes.score[order] >= min_score]


def _build_pyramids(frames: Sequence[InputFrame]) -> list[ImagePyramid]:
    return [ImagePyramid(frame.load_image(frame.camera), frame.camera) for frame in frames]


def _encode_for_finder(
    encode: Callable[[Sequence[LabeledImage]], CenterTargets], labeled_images: Sequence[LabeledImage]
) -> CenterTargets:
    def scale_to_unit_span(boxes: Boxes) -> Boxes:
        span_m = boxes.size.max(axis=1, keepdims=True)
        return Boxes(
            boxes.center / span_m,
            boxes.size / span_m,
            category=_FINDER_CATALOG.categories[0],
            range_std_m=boxes.range_std_m,
        )

    return encode(
        [replace(labeled_image, boxes=scale_to_unit_span(labeled_image.boxes)) for labeled_image in labeled_images]
    )
