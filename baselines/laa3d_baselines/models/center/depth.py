"""The three depth heads.

All predict log depth. An error in unified depth is multiplied by f / 640 when converted to meters, so only a relative
error is comparable across lenses.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

# Bins span these multiples of a class's range. Below f = 640 px the unified depth exceeds the true depth, and a
# last bin that collected all such depths would be the most probable one for every uncertain aircraft.
_MIN_RANGE_FACTOR, _MAX_RANGE_FACTOR = 0.01, 4.0


class DepthHead(nn.Module, ABC):
    """Predicts depth from features (N, width) and class indices (N,)."""

    @abstractmethod
    def forward(self, features: Tensor, class_indices: Tensor) -> Tensor:
        """Return the raw outputs (N, ...)."""

    @abstractmethod
    def compute_loss(self, outputs: Tensor, class_indices: Tensor, log_depth: Tensor) -> Tensor:
        """Return the (N,) loss of `outputs` against the target `log_depth`."""

    @abstractmethod
    def decode(self, outputs: Tensor, class_indices: Tensor) -> Tensor:
        """Return the (N,) log depth."""


class DirectDepth(DepthHead):
    """CenterNet's head: direct regression of log depth, shared by all classes."""

    def __init__(self, width: int, ranges_m: Sequence[float], bin_count: int) -> None:
        super().__init__()
        self.linear = nn.Linear(width, 1)
        nn.init.constant_(self.linear.bias, math.log(min(ranges_m) / 2))

    def forward(self, features: Tensor, class_indices: Tensor) -> Tensor:
        return self.linear(features)[:, 0]

    def compute_loss(self, outputs: Tensor, class_indices: Tensor, log_depth: Tensor) -> Tensor:
        return 4 * (outputs - log_depth).abs()

    def decode(self, outputs: Tensor, class_indices: Tensor) -> Tensor:
        return outputs


class ClassSpecificDepth(DepthHead):
    """MonoLAA's head: per-class bins scaled to the class's range, each with a residual.

    Residuals are unbounded, so no depth is clamped.
    """

    log_centers: Tensor

    def __init__(self, width: int, ranges_m: Sequence[float], bin_count: int) -> None:
        super().__init__()
        self.by_class = nn.Linear(width, len(ranges_m) * 2 * bin_count)
        self.bin_width = math.log(_MAX_RANGE_FACTOR / _MIN_RANGE_FACTOR) / bin_count
        log_nearest = (_MIN_RANGE_FACTOR * torch.tensor(ranges_m)).log()[:, None]
        self.register_buffer(
            "log_centers", log_nearest + self.bin_width * (torch.arange(bin_count) + 0.5), persistent=False
        )

    def forward(self, features: Tensor, class_indices: Tensor) -> Tensor:
        """Return (N, 2, bins): logits and residuals."""
        outputs: Tensor = self.by_class(features).unflatten(1, (len(self.log_centers), 2, -1))
        return outputs[torch.arange(class_indices.shape[0], device=class_indices.device), class_indices]

    def _decode_bin_depths(self, outputs: Tensor, class_indices: Tensor) -> Tensor:
        return self.log_centers[class_indices] + outputs[:, 1] * self.bin_width

    def compute_loss(self, outputs: Tensor, class_indices: Tensor, log_depth: Tensor) -> Tensor:
        # Soft labels: neighboring bins may be selected at inference, so their residuals are trained too.
        soft_labels = (-0.5 * ((self.log_centers[class_indices] - log_depth[:, None]) / self.bin_width) ** 2).softmax(
            -1
        )
        errors = (self._decode_bin_depths(outputs, class_indices) - log_depth[:, None]).abs()
        return functional.cross_entropy(outputs[:, 0], soft_labels, reduction="none") + 4 * (soft_labels * errors).sum(
            -1
        )

    def decode(self, outputs: Tensor, class_indices: Tensor) -> Tensor:
        # Average only bins near the mode: the mean of a bimodal distribution (two aircraft types) fits neither.
        logits = outputs[:, 0]
        is_distant_bin = (
            torch.arange(logits.shape[1], device=logits.device) - logits.argmax(-1, keepdim=True)
        ).abs() > 2
        return (
            logits.masked_fill(is_distant_bin, -math.inf).softmax(-1) * self._decode_bin_depths(outputs, class_indices)
        ).sum(-1)


class OrdinalDepth(DepthHead):
    """DORN's head: ordinal regression over log-spaced edges that all classes share.

    Decoding sums the edge probabilities, which resolves depths within a bin.
    """

    log_edges: Tensor

    def __init__(self, width: int, ranges_m: Sequence[float], bin_count: int) -> None:
        super().__init__()
        self.by_class = nn.Linear(width, bin_count)  # its edges follow from the classes' ranges
        self.log_nearest = math.log(_MIN_RANGE_FACTOR * min(ranges_m))
        self.bin_width = (math.log(_MAX_RANGE_FACTOR * max(ranges_m)) - self.log_nearest) / bin_count
        edges = self.log_nearest + self.bin_width * (torch.arange(bin_count) + 0.5)
        self.register_buffer("log_edges", edges, persistent=False)

    def forward(self, features: Tensor, class_indices: Tensor) -> Tensor:
        return self.by_class(features)

    def compute_loss(self, outputs: Tensor, class_indices: Tensor, log_depth: Tensor) -> Tensor:
        ordinal_targets = ((log_depth[:, None] - self.log_edges) / self.bin_width + 0.5).clamp(0, 1)
        edge_losses = functional.binary_cross_entropy_with_logits(outputs, ordinal_targets, reduction="none")
        return 4 * self.bin_width * edge_losses.sum(-1)

    def decode(self, outputs: Tensor, class_indices: Tensor) -> Tensor:
        return self.log_nearest + self.bin_width * outputs.sigmoid().sum(-1)


DEPTH_HEADS: dict[str, Callable[[int, Sequence[float], int], DepthHead]] = {
    "csd": ClassSpecificDepth,
    "direct": DirectDepth,
    "dorn": OrdinalDepth,
}
