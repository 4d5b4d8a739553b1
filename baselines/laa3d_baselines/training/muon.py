"""The Muon optimizer (Jordan et al., 2024): momentum with orthogonalized updates.

PyTorch's implementation rejects convolution kernels and always computes in bfloat16, which many CPUs only emulate.
"""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

_MOMENTUM = 0.9
_NEWTON_SCHULZ_COEFFICIENTS, _NEWTON_SCHULZ_ITERATIONS = (3.4445, -4.775, 2.0315), 4
_ADAM_RMS = 0.2  # RMS of an AdamW update over lr; matching it lets both optimizers share lr and weight decay
_MIN_MATRIX_DIMENSION = 24


def is_muon_parameter(name: str, weight: Tensor) -> bool:
    """Return whether `weight` is a hidden layer. AdamW updates biases, norms, depthwise kernels and output layers."""
    return weight.ndim > 1 and min(weight.shape[:2]) >= _MIN_MATRIX_DIMENSION and "by_class" not in name.split(".")


def orthogonalize_matrices(matrices: Tensor) -> Tensor:
    """Move the singular values of (N, rows, columns) `matrices` close to 1 by Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize_matrices(matrices.mT).mT
    linear, cubic, quintic = _NEWTON_SCHULZ_COEFFICIENTS
    matrices = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)
    for _ in range(_NEWTON_SCHULZ_ITERATIONS):
        gram = matrices @ matrices.mT
        factor = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
        matrices = torch.baddbmm(matrices, factor, matrices, beta=linear)
    return matrices


class Muon(torch.optim.Optimizer):
    """Each parameter group has `lr` and `weight_decay`. `dtype` applies only to the orthogonalization."""

    def __init__(self, groups: list[dict[str, Any]], dtype: torch.dtype) -> None:
        super().__init__(groups, {"lr": 0.0})
        self._dtype = dtype

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        """Update the parameters, batching those of equal shape."""
        for group in self.param_groups:
            weights_by_shape = defaultdict(list)
            for weight in group["params"]:
                if weight.grad is not None:
                    weights_by_shape[weight.shape].append(weight)
            for weights in weights_by_shape.values():
                updates = orthogonalize_matrices(
                    torch.stack([self._compute_nesterov_update(weight) for weight in weights])
                )
                step_size = group["lr"] * _ADAM_RMS * max(updates.shape[1:]) ** 0.5
                for weight, update in zip(weights, updates, strict=True):
                    weight.mul_(1 - group["lr"] * group["weight_decay"]).sub_(
                        update.reshape(weight.shape), alpha=step_size
                    )

    def _compute_nesterov_update(self, weight: Tensor) -> Tensor:
        assert weight.grad is not None
        if not (state := self.state[weight]):
            state["momentum"] = torch.zeros_like(weight)
        momentum = state["momentum"].lerp_(weight.grad, 1 - _MOMENTUM)
        return weight.grad.lerp(momentum, _MOMENTUM).to(self._dtype).flatten(1)
