"""The DETR detector: network, matcher, loss and decoder."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from laa3d_baselines.config.model_sections import DetrSettings
from laa3d_baselines.data.catalog import Catalog
from laa3d_baselines.data.image_ops import PAD_VALUE, align_length
from laa3d_baselines.models.base import ModelInputs
from laa3d_baselines.models.common.targets import BoxTargetModel, BoxTargets
from laa3d_baselines.models.detr.decoder import decode_predictions
from laa3d_baselines.models.detr.depth import DepthBins
from laa3d_baselines.models.detr.loss import compute_detr_losses
from laa3d_baselines.models.detr.network import DetrNetwork
from laa3d_devkit import Boxes

_MAX_RANGE_FACTOR = 4.0  # below f = 640 px, the unified depth exceeds the true depth


class DetrModel(BoxTargetModel):
    """MonoDETR or MonoDGP, depending on the type of the settings."""

    def __init__(
        self, settings: DetrSettings, catalog: Catalog, input_size: tuple[int, int], *, pretrained: bool
    ) -> None:
        super().__init__(catalog)
        self.input_size = input_size
        self.bins = DepthBins(settings.depth_bins, _MAX_RANGE_FACTOR * max(catalog.ranges_m.values()))
        self.network = DetrNetwork(settings, len(catalog.categories), self.bins, pretrained=pretrained)

    def forward(self, batch: BoxTargets) -> dict[str, Tensor]:
        outputs = self.network(batch.images)
        with torch.autocast(batch.images.device.type, enabled=False):
            return compute_detr_losses(outputs, batch, self.bins, self.network.group_size)

    def detect(self, inputs: ModelInputs, min_score: float) -> list[Boxes]:
        # The queries are spread over the padded image, so it must be padded as in training whatever its aspect.
        lengths_px = zip(self.input_size, inputs.images.shape[2:0:-1], strict=True)
        right_px, bottom_px = (max(align_length(training_px) - actual_px, 0) for training_px, actual_px in lengths_px)
        outputs = self.network(functional.pad(inputs.images, (0, 0, 0, right_px, 0, bottom_px), value=PAD_VALUE))
        return decode_predictions(outputs.layers[-1], self.catalog.categories, inputs.cameras, min_score)
