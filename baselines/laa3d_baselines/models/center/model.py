"""The center-based detector: network, targets, loss and decoder."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from laa3d_baselines.config.sections import CenterSettings
from laa3d_baselines.data.catalog import Catalog
from laa3d_baselines.data.labeled_image import LabeledImage
from laa3d_baselines.models.base import DetectionModel, GraphSpec, ModelInputs
from laa3d_baselines.models.center.coding import BoxCoder
from laa3d_baselines.models.center.decoder import decode_boxes, encode_cameras, find_peaks
from laa3d_baselines.models.center.loss import compute_center_losses
from laa3d_baselines.models.center.network import CenterNetwork
from laa3d_baselines.models.center.rotation import ROTATION_CODERS
from laa3d_baselines.models.center.targets import CenterTargets, encode_targets
from laa3d_devkit import Boxes


class CenterModel(DetectionModel[CenterTargets]):
    """MonoLAA, CenterNet or Center-DORN, depending on `flu` (focal length unification) and `depth`."""

    supports_2d_labels = True

    def __init__(self, settings: CenterSettings, catalog: Catalog, *, pretrained: bool) -> None:
        super().__init__(catalog)
        self.coder = BoxCoder(catalog.categories, settings.stride, settings.flu, ROTATION_CODERS[settings.rotation])
        self.network = CenterNetwork(settings, list(catalog.ranges_m.values()), pretrained=pretrained)

    def get_target_encoder(self) -> Callable[[Sequence[LabeledImage]], CenterTargets]:
        return partial(encode_targets, self.coder)

    def forward(self, batch: CenterTargets) -> dict[str, Tensor]:
        logits, feature_maps = self.network(batch.images)
        outputs = self.network.predict_at_centers(feature_maps, batch.centers)
        return compute_center_losses(logits, outputs, batch, self.network.depth, self.coder.rotation)

    def detect(self, inputs: ModelInputs, min_score: float) -> list[Boxes]:
        cameras = encode_cameras(inputs.cameras).to(inputs.images.device, non_blocking=True)
        return decode_boxes(self.coder, self.predict_peaks(inputs.images, cameras), inputs.cameras, min_score)

    def get_graph_specs(self) -> dict[str, GraphSpec]:
        inputs = {"images": torch.zeros(2, 160, 224, 3, dtype=torch.uint8), "cameras": torch.ones(2, 3)}
        return {"network": GraphSpec(self, "predict_peaks", inputs, {"images": (0, 1, 2), "cameras": (0,)})}

    def predict_peaks(self, images: Tensor, cameras: Tensor) -> dict[str, Tensor]:
        """Run the exportable, tensor-only part of detection. `cameras` comes from `encode_cameras`."""
        logits, feature_maps = self.network(images)
        centers, scores = find_peaks(logits.sigmoid(), cameras, self.coder.stride)
        code = self.network.predict_at_centers(feature_maps, centers)
        code["log_depth"] = self.network.depth.decode(code.pop("depth"), centers.category)
        return code | {"image": centers.image, "category": centers.category, "cell": centers.cell, "score": scores}
