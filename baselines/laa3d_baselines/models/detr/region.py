"""MonoDGP's region head."""

from __future__ import annotations

from collections.abc import Sequence

from timm.layers import SEModule
from torch import Tensor, nn
from torch.nn import functional

from laa3d_baselines.models.detr.attention import STRIDES


class RegionHead(nn.Module):
    """Predicts, per level, the probability (N, 1, rows, columns) that a cell lies in an aircraft's 2D box."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.levels = nn.ModuleList(nn.Sequential(SEModule(width, 1 / 16), nn.Conv2d(width, 1, 1)) for _ in STRIDES)
        self.embedding = nn.Embedding(2, width)

    def forward(self, levels: Sequence[Tensor]) -> list[Tensor]:
        merged = [levels[-1]]
        for level in reversed(levels[:-1]):
            merged.insert(0, level + functional.interpolate(merged[0], level.shape[-2:], mode="bilinear"))
        return [head(level).float().sigmoid() for head, level in zip(self.levels, merged, strict=True)]

    def embed_foreground(self, probabilities: Tensor) -> Tensor:
        """Return (N, cells, width): the learned foreground or background embedding of each cell."""
        return self.embedding((probabilities.flatten(1) > 0.5).long())
