"""The optimization step, with gradient accumulation. Its result is independent of the number of devices."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import send_to_device
from torch import Tensor, nn

from laa3d_baselines.config.sections import TrainSettings
from laa3d_baselines.devices import make_autocast_context, select_dtype
from laa3d_baselines.errors import DivergedError
from laa3d_baselines.models.common.backbone import is_depthwise
from laa3d_baselines.training.muon import Muon, is_muon_parameter
from laa3d_devkit import LAA3DError
from laa3d_devkit.utils.text import format_list


def compute_lr_factor(step: int, total_steps: int, warmup_fraction: float) -> float:
    """Return the learning-rate multiplier at `step`: linear warm-up, then cosine decay to 0."""
    warmup_steps = math.ceil(warmup_fraction * total_steps)
    if step < warmup_steps:
        return (step + 1) / warmup_steps
    return (1 + math.cos(math.pi * (step - warmup_steps) / (total_steps - warmup_steps))) / 2


class TrainStep:
    """Computes gradients and updates weights. It owns the DDP-wrapped model, the optimizers and the loss scaler."""

    def __init__(self, model: nn.Module, settings: TrainSettings, accelerator: Accelerator) -> None:
        self._settings, self._accelerator, device = settings, accelerator, accelerator.device
        model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        # accelerate's mixed precision is not used: it cannot be changed again within a process.
        self._dtype = select_dtype(settings.precision, device)
        self._scaler = torch.GradScaler(device.type, enabled=self._dtype == torch.float16)
        self._optimizers = _build_optimizers(model, settings, self._dtype)
        self._model = accelerator.prepare_model(model)
        self._has_overflowed = False

    def state_dict(self) -> dict[str, Any]:
        """Return the state of the optimizers and the loss scaler."""
        states = {name: optimizer.state_dict() for name, optimizer in self._optimizers.items()}
        return states | {"scaler": self._scaler.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore a `state` returned by `state_dict`."""
        for name, optimizer in self._optimizers.items():
            optimizer.load_state_dict(state[name])
        if state["scaler"]:
            self._scaler.load_state_dict(state["scaler"])

    def compute_gradients(self, batches: Sequence[Any]) -> dict[str, float]:
        """Accumulate gradients over this process's micro-`batches`, and return the mean losses over all processes."""
        accelerator = self._accelerator
        target_count = torch.stack([batch.count for batch in batches]).sum().to(accelerator.device)
        target_count = accelerator.reduce(target_count, "sum").clamp(min=1)
        loss_sums: dict[str, Tensor] = defaultdict(lambda: torch.zeros((), device=accelerator.device))
        self._model.train()
        self._model.zero_grad()
        for batch in batches:
            with nullcontext() if batch is batches[-1] else accelerator.no_sync(self._model):
                with make_autocast_context(accelerator.device, self._dtype), _explain_batch_norm_error():
                    losses = self._model(send_to_device(batch, accelerator.device, non_blocking=True))
                # DDP averages gradients over processes; multiplying by their number gives the sum.
                self._scaler.scale(sum(losses.values()) * accelerator.num_processes / target_count).backward()
            for name, loss in losses.items():
                loss_sums[name] += loss.detach()

        for optimizer in self._optimizers.values():
            self._scaler.unscale_(optimizer)
        gradient_norm = nn.utils.clip_grad_norm_(self._model.parameters(), self._settings.max_grad_norm, foreach=True)
        means = accelerator.reduce(torch.stack(list(loss_sums.values())), "sum") / target_count
        mean_losses = dict(zip(loss_sums, means.tolist(), strict=True))
        if non_finite_names := [name for name, mean in mean_losses.items() if not math.isfinite(mean)]:
            raise DivergedError(f"The loss is not finite ({format_list(non_finite_names)}).")
        self._has_overflowed = not gradient_norm.isfinite()
        if self._has_overflowed and not self._scaler.is_enabled():  # occasional overflow is normal in float16
            raise DivergedError("The gradient is not finite.")
        return mean_losses

    def update_weights(self, lr: float) -> None:
        """Apply the accumulated gradients with the learning rate `lr`."""
        # The scaler would skip only the optimizer that overflowed, but clipping has corrupted the gradients of both.
        if not self._has_overflowed:
            for optimizer in self._optimizers.values():
                for group in optimizer.param_groups:
                    group["lr"] = lr * group["lr_share"]
                self._scaler.step(optimizer)
        self._scaler.update()


@contextmanager
def _explain_batch_norm_error() -> Iterator[None]:
    """Convert PyTorch's error for batch normalization over a single value into an `LAA3DError`."""
    try:
        yield
    except ValueError as error:
        if "more than 1 value per channel" not in str(error):
            raise
        raise LAA3DError(
            "Batch normalization needs more than one value per channel, but a device got a batch of 1 image that "
            "shrinks to 1x1 in the backbone. Increase data.input_size (or mosaic.size) beyond 32x32, or choose "
            "train.batch_size and train.device_batch so that every device batch has at least 2 images."
        ) from error


def _build_optimizers(
    model: nn.Module, settings: TrainSettings, dtype: torch.dtype
) -> dict[str, torch.optim.Optimizer]:
    for layer in model.modules():
        if settings.freeze_depthwise and is_depthwise(layer) and layer.get_parameter("weight").shape[-1] > 3:
            layer.requires_grad_(False)
    weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    muon_names = [
        name for name, weight in weights.items() if settings.optimizer == "muon" and is_muon_parameter(name, weight)
    ]
    muon_weights = {name: weights.pop(name) for name in muon_names}
    adam = torch.optim.AdamW(_build_parameter_groups(weights, settings), betas=(0.9, 0.99), fused=True)
    if not muon_weights:
        return {"adam": adam}
    # Small gradients would underflow in float16.
    muon_dtype = torch.bfloat16 if dtype == torch.bfloat16 else torch.float32
    return {"adam": adam, "muon": Muon(_build_parameter_groups(muon_weights, settings), muon_dtype)}


def _build_parameter_groups(weights: Mapping[str, Tensor], settings: TrainSettings) -> list[dict[str, Any]]:
    """Group `weights` so that the backbone has a separate learning rate, and biases and norms no weight decay."""
    groups = defaultdict(list)
    for name, weight in weights.items():
        lr_factor = settings.backbone_lr_share if "backbone" in name.split(".") else 1.0
        groups[lr_factor, settings.weight_decay if weight.ndim > 1 else 0.0].append(weight)
    return [
        {"params": parameters, "lr_share": lr_factor, "weight_decay": decay}
        for (lr_factor, decay), parameters in groups.items()
    ]
