"""Select network outputs and convert them to NumPy."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from laa3d_baselines.errors import DivergedError
from laa3d_devkit import Camera
from laa3d_devkit.utils.typing import FloatArray

NamedArrays = dict[str, FloatArray]

MAX_BOXES_PER_IMAGE = 50


def to_finite_arrays(outputs: Mapping[str, Tensor]) -> NamedArrays:
    """Convert `outputs` to float64 arrays. Raise `DivergedError` on NaN or infinity, which would hide detections."""
    arrays = {name: values.float().cpu().numpy().astype(np.float64) for name, values in outputs.items()}
    if not all(np.isfinite(values).all() for values in arrays.values()):
        raise DivergedError("The network's output is not finite: its training diverged, or it needs precision fp32.")
    return arrays


def select_top_k(outputs: dict[str, Tensor], max_count: int, min_score: float) -> list[NamedArrays]:
    """Return each image's `max_count` best candidates that reach `min_score`, by descending `score`.

    `outputs` have the shape (N, candidates, ...).
    """
    scores = outputs["score"]
    top_indices = scores.topk(min(max_count, scores.shape[1])).indices  # topk ranks NaN first, so it is detected
    image_indices = torch.arange(len(scores), device=scores.device)[:, None]
    arrays = to_finite_arrays({name: values[image_indices, top_indices] for name, values in outputs.items()})
    keep_mask = (arrays["score"] >= min_score) & (arrays["score"] > 0)
    return [{name: values[index, rows] for name, values in arrays.items()} for index, rows in enumerate(keep_mask)]


def is_in_image(box_px: Tensor, cameras: Sequence[Camera]) -> Tensor:
    """Return (N, candidates): whether each of `box_px` (N, candidates, 4) starts in the image, not in the padding."""
    sizes_px = box_px.new_tensor([(camera.width, camera.height) for camera in cameras])
    return (box_px[..., :2] < sizes_px[:, None]).all(-1)
