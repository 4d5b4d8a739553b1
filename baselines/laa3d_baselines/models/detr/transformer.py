"""The visual encoder and the decoder layer of MonoDETR and MonoDGP."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from laa3d_baselines.config.model_sections import DetrSettings
from laa3d_baselines.models.common.box_ops import compute_cell_centers
from laa3d_baselines.models.detr.attention import STRIDES, DeformableAttention, compute_sine_embedding


class EncoderOutput(NamedTuple):
    """The visual and depth features that the queries attend to."""

    visual: Tensor
    """(N, cells of all levels, width)."""
    grids: Sequence[torch.Size]
    depth: Tensor
    """(N, cells at stride 16, width)."""
    depth_position: Tensor


def build_mlp(width: int, output_width: int, dropout: float = 0.0) -> nn.Sequential:
    """Build a two-layer MLP whose hidden layer has the input's `width`."""
    return nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Dropout(dropout), nn.Linear(width, output_width))


class Residual(nn.Module):
    """Dropout, residual connection and layer normalization."""

    def __init__(self, settings: DetrSettings) -> None:
        super().__init__()
        self.dropout, self.norm = nn.Dropout(settings.dropout), nn.LayerNorm(settings.width)

    def forward(self, tokens: Tensor, sublayer_output: Tensor) -> Tensor:
        return self.norm(tokens + self.dropout(sublayer_output))


class Attention(nn.Module):
    """Multi-head attention with a residual. Positional embeddings are added to queries and keys, not to values."""

    def __init__(self, settings: DetrSettings) -> None:
        super().__init__()
        self.attention = nn.MultiheadAttention(settings.width, settings.heads, settings.dropout, batch_first=True)
        self.residual = Residual(settings)

    def forward(self, tokens: Tensor, position: Tensor, context: Tensor, context_position: Tensor) -> Tensor:
        # On a CPU, the gradient of attention takes twice as long in half precision.
        with torch.autocast("cpu", enabled=False):
            tokens, context = tokens.float(), context.float()
            sublayer_output, _ = self.attention(
                tokens + position, context + context_position, context, need_weights=False
            )
        return self.residual(tokens, sublayer_output)


class FeedForward(nn.Module):
    """A transformer feed-forward block with a residual."""

    def __init__(self, settings: DetrSettings) -> None:
        super().__init__()
        self.layers, self.residual = build_mlp(settings.width, settings.width, settings.dropout), Residual(settings)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.residual(tokens, self.layers(tokens))


class VisualLayer(nn.Module):
    """Deformable attention and a feed-forward block: an encoder layer, or the end of a decoder layer."""

    def __init__(self, settings: DetrSettings) -> None:
        super().__init__()
        self.attention = DeformableAttention(settings.width, settings.heads)
        self.residual, self.feed_forward = Residual(settings), FeedForward(settings)

    def forward(
        self, tokens: Tensor, position: Tensor, reference_points_px: Tensor, visual: Tensor, grids: Sequence[torch.Size]
    ) -> Tensor:
        return self.feed_forward(
            self.residual(tokens, self.attention(tokens + position, reference_points_px, visual, grids))
        )


class VisualEncoder(nn.Module):
    """Encodes the levels (N, width, rows, columns) into `EncoderOutput.visual`."""

    def __init__(self, settings: DetrSettings) -> None:
        super().__init__()
        self.level = nn.Parameter(torch.randn(len(STRIDES), settings.width))
        self.layers = nn.ModuleList(VisualLayer(settings) for _ in range(settings.encoder_layers))

    def forward(self, levels: Sequence[Tensor]) -> Tensor:
        grids = [level.shape[-2:] for level in levels]
        tokens = torch.cat([level.flatten(2).transpose(1, 2) for level in levels], 1)
        level_centers_px = [
            compute_cell_centers(rows, columns, stride, tokens.device)
            for (rows, columns), stride in zip(grids, STRIDES, strict=True)
        ]
        position = torch.cat(
            [
                compute_sine_embedding(centers_px, len(level_embedding)) + level_embedding
                for centers_px, level_embedding in zip(level_centers_px, self.level, strict=True)
            ]
        )
        reference_points_px = torch.cat(level_centers_px)[None]
        for layer in self.layers:
            tokens = layer(tokens, position, reference_points_px, tokens, grids)
        return tokens


class DecoderLayer(nn.Module):
    """Depth cross-attention (if `is_depth_guided`), self-attention within each group, then visual cross-attention."""

    def __init__(self, settings: DetrSettings, *, is_depth_guided: bool) -> None:
        super().__init__()
        self.group_size = settings.queries
        self.to_depth = Attention(settings) if is_depth_guided else None
        self.to_group, self.to_image = Attention(settings), VisualLayer(settings)

    def forward(self, queries: Tensor, position: Tensor, reference_points_px: Tensor, memory: EncoderOutput) -> Tensor:
        if self.to_depth is not None:
            queries = self.to_depth(queries, position, memory.depth, memory.depth_position)
        grouped = [tensor.reshape(-1, self.group_size, tensor.shape[-1]) for tensor in (queries, position)]
        queries = self.to_group(*grouped, *grouped).reshape(queries.shape)
        return self.to_image(queries, position, reference_points_px, memory.visual, memory.grids)
