"""The MonoDETR network. A region head and a second decoder turn it into MonoDGP."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from timm.layers import LayerNorm2d
from torch import Tensor, nn

from laa3d_baselines.config.model_sections import DetrSettings, MonoDGPSettings
from laa3d_baselines.models.common.backbone import Backbone
from laa3d_baselines.models.detr.attention import STRIDES, compute_sine_embedding
from laa3d_baselines.models.detr.depth import DEPTH_STRIDE, DepthBins, DepthOutput, DepthPredictor
from laa3d_baselines.models.detr.heads import Box2DHead, Box3DHead, QueryPredictions
from laa3d_baselines.models.detr.region import RegionHead
from laa3d_baselines.models.detr.transformer import DecoderLayer, EncoderOutput, VisualEncoder, build_mlp

_INITIAL_EDGE_DISTANCE_PX = 12.0


class DetrOutputs(NamedTuple):
    """The supervised outputs."""

    layers: list[QueryPredictions]
    """Predictions of each decoder layer; inference uses the last."""
    depth_logits: Tensor
    regions: list[Tensor]
    """Foreground probabilities of the region head; empty for MonoDETR."""


class DetrNetwork(nn.Module):
    """Maps uint8 images to per-query predictions."""

    def __init__(self, settings: DetrSettings, class_count: int, bins: DepthBins, *, pretrained: bool) -> None:
        super().__init__()
        width = settings.width
        layers = range(settings.decoder_layers)
        is_decoupled = isinstance(settings, MonoDGPSettings)
        self.group_size = settings.queries
        self.backbone = Backbone(
            settings.backbone, STRIDES[0], pretrained=pretrained, weights_path=settings.backbone_weights
        )
        convolutions = [nn.Conv2d(input_width, width, 1) for input_width in self.backbone.widths]
        convolutions.append(nn.Conv2d(self.backbone.widths[-1], width, 3, stride=2, padding=1))
        self.project = nn.ModuleList(nn.Sequential(layer, LayerNorm2d(width)) for layer in convolutions)
        self.region = RegionHead(width) if is_decoupled else None
        self.visual_encoder, self.depth_predictor = VisualEncoder(settings), DepthPredictor(settings, bins)

        # Both parameters are 1-D, which excludes them from Muon and from weight decay (it would pull the centers
        # into a corner). The queries are initialized small, so that they do not dominate the attention output.
        query_count = settings.groups * settings.queries
        self.queries = nn.Parameter(0.02 * torch.randn(query_count * width))
        # Normalized image coordinates. Any contiguous run of Sobol points is evenly spread, and so is each group.
        sobol = torch.quasirandom.SobolEngine(2, scramble=True)  # type: ignore[no-untyped-call]
        self.first_centers = nn.Parameter(sobol.draw(query_count).flatten())
        self.position = build_mlp(width, width)
        self.decoder_2d = nn.ModuleList(DecoderLayer(settings, is_depth_guided=False) for _ in layers if is_decoupled)
        self.decoder_3d = nn.ModuleList(DecoderLayer(settings, is_depth_guided=True) for _ in layers)
        self.plane_heads = nn.ModuleList(Box2DHead(width, class_count) for _ in layers)
        self.solid_heads = nn.ModuleList(Box3DHead(width, bins, averages_depths=not is_decoupled) for _ in layers)

    def forward(self, images: Tensor) -> DetrOutputs:
        features = self.backbone(images)
        levels = [project(level) for project, level in zip(self.project, [*features, features[-1]], strict=True)]
        regions, foreground = [], None
        if self.region is not None:
            regions = self.region(levels)
            levels = [level * probabilities for level, probabilities in zip(levels, regions, strict=True)]
            foreground = self.region.embed_foreground(regions[STRIDES.index(DEPTH_STRIDE)])
        depth: DepthOutput = self.depth_predictor(levels[:3], foreground)
        memory = EncoderOutput(
            self.visual_encoder(levels), [level.shape[-2:] for level in levels], depth.tokens, depth.position
        )
        return DetrOutputs(self._run_decoders(memory, depth.expected_m, images.shape), depth.logits, regions)

    def _run_decoders(self, memory: EncoderOutput, depth_map_m: Tensor, shape: torch.Size) -> list[QueryPredictions]:
        image_count, height, width, _ = shape
        active_queries = slice(None if self.training else self.group_size)
        normalized_centers = self.first_centers.view(-1, 2)
        queries = self.queries.view(len(normalized_centers), -1)[active_queries].expand(image_count, -1, -1)
        center_px = (normalized_centers[active_queries] * normalized_centers.new_tensor([width, height])).expand(
            image_count, -1, -1
        )
        log_sides = center_px.new_full((4,), math.log(_INITIAL_EDGE_DISTANCE_PX))
        layers = []
        for decoder in (self.decoder_2d, self.decoder_3d):
            for index, layer in enumerate(decoder):
                position = self.position(compute_sine_embedding(center_px.detach(), queries.shape[-1]))
                queries = layer(queries, position, center_px, memory)
                with torch.autocast(queries.device.type, enabled=False):  # half precision is too coarse for a range
                    predictions = self.plane_heads[index](queries.float(), center_px, log_sides)
                    if decoder is self.decoder_3d:
                        predictions |= self.solid_heads[index](queries.float(), predictions, depth_map_m)
                layers.append(predictions)
                center_px, log_sides = predictions["center_px"].detach(), predictions["log_sides"].detach()
        return layers
