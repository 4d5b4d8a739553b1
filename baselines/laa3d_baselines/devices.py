"""Select the compute device and the mixed-precision dtype."""

from __future__ import annotations

import torch

from laa3d_baselines.config.sections import Precision
from laa3d_devkit import LAA3DError

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def select_device(name: str | torch.device | None = None) -> torch.device:
    """Return the device called `name`. The default is CUDA if available, otherwise the CPU."""
    try:
        return torch.empty(0, device=name or ("cuda" if torch.cuda.is_available() else "cpu")).device
    except (AssertionError, ImportError, RuntimeError) as error:
        raise LAA3DError(f"This machine has no device {str(name)!r}. Set device to another, such as cpu.") from error


def select_dtype(precision: Precision, device: torch.device) -> torch.dtype:
    """Return the compute dtype for `precision`. `auto` is half precision only if `device` supports it natively."""
    if precision in _DTYPES:
        return _DTYPES[precision]
    if precision != "auto":
        raise LAA3DError(f"There is no precision {precision!r}. Choose from: auto, {', '.join(_DTYPES)}.")
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    has_bf16 = getattr(torch.cpu, "_is_avx512_bf16_supported", bool)  # PyTorch has no public test for it
    return torch.bfloat16 if device.type == "cpu" and has_bf16() else torch.float32


def make_autocast_context(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    """Return an autocast context for `device`, which is disabled if `dtype` is float32."""
    is_mixed_precision = dtype != torch.float32
    return torch.autocast(device.type, dtype if is_mixed_precision else None, enabled=is_mixed_precision)
