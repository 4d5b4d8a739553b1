"""The depth predictor: a foreground map of unified depth, and the depth features that guide the decoder."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from timm.layers import LayerNorm2d
from torch import Tensor, nn
from torch.nn import functional

from laa3d_baselines.config.model_sections import DetrSettings
from laa3d_baselines.models.common.box_ops import compute_cell_centers
from laa3d_baselines.models.detr.attention import compute_sine_embedding
from laa3d_baselines.models.detr.transformer import Attention, FeedForward

DEPTH_STRIDE = 16

_BACKGROUND_ODDS = 20.0  # initial odds of background against all depth bins


@dataclass(frozen=True)
class DepthBins:
    """Linear-increasing discretization (LID) of depths from 0 to `max_depth_m`."""

    bin_count: int
    max_depth_m: float

    @property
    def _first_bin_width_m(self) -> float:
        return 2 * self.max_depth_m / (self.bin_count * (self.bin_count + 1))

    def to_continuous_index(self, depth_m: Tensor) -> Tensor:
        """Map `depth_m` to [0, bin_count], where bin k covers [k, k + 1)."""
        return ((1 + 8 * depth_m / self._first_bin_width_m).sqrt() - 1) / 2

    def to_index(self, depth_m: Tensor) -> Tensor:
        """Return the bin of `depth_m`. Depths beyond the maximum fall into the last bin."""
        return self.to_continuous_index(depth_m).long().clamp(max=self.bin_count - 1)

    def compute_centers_m(self, device: torch.device) -> Tensor:
        """Return the (bin_count,) bin centers."""
        return self._first_bin_width_m * torch.arange(1, self.bin_count + 1, device=device) ** 2 / 2


class DepthOutput(NamedTuple):
    """Output of the depth predictor, at `DEPTH_STRIDE`."""

    logits: Tensor
    """(N, bins + 1, rows, columns). The last is the background."""
    expected_m: Tensor
    """(N, 1, rows, columns) expected depth, conditional on foreground."""
    tokens: Tensor
    position: Tensor


class DepthPredictor(nn.Module):
    """Two convolutions predict the depth map, and one transformer layer encodes their features."""

    def __init__(self, settings: DetrSettings, bins: DepthBins) -> None:
        super().__init__()
        self.bins, width = bins, settings.width
        self.to_stride = nn.ModuleList(
            nn.Sequential(nn.Conv2d(width, width, *shape), LayerNorm2d(width)) for shape in ((3, 2, 1), (1,), (1,))
        )
        self.hidden = nn.Sequential(
            *(nn.Sequential(nn.Conv2d(width, width, 3, padding=1), LayerNorm2d(width), nn.ReLU()) for _ in range(2))
        )
        self.classify = nn.Conv2d(width, bins.bin_count + 1, 1)
        self.classify.bias = nn.Parameter(
            torch.tensor([1.0] * bins.bin_count + [_BACKGROUND_ODDS * bins.bin_count]).log()
        )
        self.attention, self.feed_forward = Attention(settings), FeedForward(settings)
        self.edges = nn.Embedding(bins.bin_count + 1, width)

    def forward(self, levels: Sequence[Tensor], foreground: Tensor | None = None) -> DepthOutput:
        """Predict from `levels` at strides 8, 16 and 32. `foreground` (N, cells, width) is added to the positions."""
        fine, medium, coarse = (layer(level) for layer, level in zip(self.to_stride, levels, strict=True))
        features = self.hidden((fine + medium + functional.interpolate(coarse, medium.shape[-2:], mode="bilinear")) / 3)
        logits = self.classify(features).float()
        # Exclude the background bin, which would dominate for an aircraft smaller than a cell.
        probabilities = logits[:, :-1].softmax(1)
        expected_m = (probabilities * self.bins.compute_centers_m(logits.device)[:, None, None]).sum(1, keepdim=True)

        _, width, rows, columns = features.shape
        position = compute_sine_embedding(compute_cell_centers(rows, columns, DEPTH_STRIDE, logits.device), width)
        position = position if foreground is None else position + foreground
        tokens = features.flatten(2).transpose(1, 2)
        tokens = self.feed_forward(self.attention(tokens, position, tokens, position))
        return DepthOutput(logits, expected_m, tokens + self._embed_depth(expected_m.flatten(1)), position)

    def _embed_depth(self, depth_m: Tensor) -> Tensor:
        """Interpolate the depth positional embedding, which is learned at the bin edges."""
        continuous_index = self.bins.to_continuous_index(depth_m)
        lower_index = continuous_index.detach().nan_to_num().long().clamp(0, self.bins.bin_count - 1)
        return torch.lerp(
            self.edges(lower_index), self.edges(lower_index + 1), (continuous_index - lower_index)[..., None]
        )
