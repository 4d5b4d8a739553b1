"""Multi-scale deformable attention in pure PyTorch, and sinusoidal positional embeddings."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

STRIDES = (8, 16, 32, 64)

_POINTS_PER_LEVEL = 4
_WAVELENGTHS_PX = (16.0, 4096.0)


def compute_sine_embedding(points_px: Tensor, width: int) -> Tensor:
    """Embed `points_px` (..., 2) as (..., width). Pixel units make the embedding independent of the image size."""
    shortest, longest = map(math.log2, _WAVELENGTHS_PX)
    wavelengths_px = torch.logspace(shortest, longest, width // 4, base=2, device=points_px.device)
    phases = (2 * math.pi * points_px[..., None] / wavelengths_px).flatten(-2)
    return torch.cat([phases.sin(), phases.cos()], -1)


def sample_feature_map(level: Tensor, points_px: Tensor, stride: int, padding: str = "zeros") -> Tensor:
    """Sample `level` (N, width, rows, columns) at `points_px` (N, A, B, 2), giving (N, width, A, B) in float32."""
    rows, columns = level.shape[-2:]
    x, y = (points_px * (2 / stride)).unbind(-1)
    grid = torch.stack([x / columns - 1, y / rows - 1], -1)
    return functional.grid_sample(level.float(), grid, padding_mode=padding, align_corners=False)


class DeformableAttention(nn.Module):
    """Each head samples a few points per level, at learned offsets from the query's reference point."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.shape = (heads, len(STRIDES), _POINTS_PER_LEVEL)
        self.offsets = nn.Linear(width, 2 * math.prod(self.shape))
        self.weights = nn.Linear(width, math.prod(self.shape))
        self.value, self.out = nn.Linear(width, width), nn.Linear(width, width)
        for weight in (self.offsets.weight, self.weights.weight, self.weights.bias, self.value.bias, self.out.bias):
            nn.init.zeros_(weight)
        for weight in (self.value.weight, self.out.weight):  # PyTorch's default has a third of the variance
            nn.init.xavier_uniform_(weight)
        # Each head starts with a distinct direction and offsets of at most 1.5 cells, as most aircraft are small.
        angles_rad = torch.arange(heads) * 2 * math.pi / heads
        directions = torch.stack([angles_rad.cos(), angles_rad.sin()], -1)[:, None, None]
        cells = (directions * torch.arange(_POINTS_PER_LEVEL)[:, None] / 2).expand(*self.shape, 2)
        self.offsets.bias = nn.Parameter(cells.flatten())

    def forward(
        self, queries: Tensor, reference_points_px: Tensor, tokens: Tensor, grids: Sequence[torch.Size]
    ) -> Tensor:
        """Attend from `queries` (N, Q, width) at `reference_points_px` (N, Q, 2) to `tokens`, the flattened `grids`."""
        heads = self.shape[0]
        offsets_cells = self.offsets(queries).float().unflatten(-1, (*self.shape, 2)).transpose(1, 2)
        weights = self.weights(queries).float().unflatten(-1, (heads, -1)).softmax(-1).transpose(1, 2)
        weights = weights.flatten(0, 1).unflatten(-1, self.shape[1:])  # (N heads, Q, levels, points)
        values = self.value(tokens).unflatten(-1, (heads, -1)).permute(0, 2, 3, 1).flatten(0, 1)
        levels = values.split([grid.numel() for grid in grids], -1)
        level_outputs = []
        for index, (level, grid, stride) in enumerate(zip(levels, grids, STRIDES, strict=True)):
            points_px = reference_points_px[:, None, :, None] + offsets_cells[:, :, :, index] * stride
            sampled = sample_feature_map(level.unflatten(-1, grid), points_px.flatten(0, 1), stride)
            level_outputs.append((sampled * weights[:, None, :, index]).sum(-1))
        return self.out(torch.stack(level_outputs).sum(0).view(len(queries), -1, queries.shape[1]).transpose(1, 2))
