"""Distributed data parallel (DDP) setup, for a single process or those started by torchrun."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import joblib
import torch
from accelerate import Accelerator, InitProcessGroupKwargs
from accelerate.utils import gather_object

from laa3d_devkit import LAA3DError

_COLLECTIVE_TIMEOUT = timedelta(hours=1)  # one process may download weights or evaluate for long


def init_distributed() -> Accelerator:
    """Initialize the process group, on CUDA if available. Without CUDA, accelerate needs `cpu=True` for DDP."""
    process_group_options = InitProcessGroupKwargs(timeout=_COLLECTIVE_TIMEOUT)
    return Accelerator(cpu=not torch.cuda.is_available(), mixed_precision="no", kwargs_handlers=[process_group_options])


def count_cores_per_process() -> int:
    """Return the number of CPU cores divided by the number of local processes, at least 1."""
    return max(joblib.cpu_count() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)), 1)


@contextmanager
def synchronize_errors(accelerator: Accelerator) -> Iterator[None]:
    """Raise an `LAA3DError` of any process in all processes, so that none blocks in a collective operation."""
    local_error = None
    try:
        yield
    except LAA3DError as error:
        local_error = error
    if accelerator.reduce(torch.tensor(int(local_error is not None), device=accelerator.device), "sum"):
        raise gather_object([] if local_error is None else [local_error])[0]
