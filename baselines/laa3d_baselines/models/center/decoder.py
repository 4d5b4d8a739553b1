"""Extract heatmap peaks and decode the outputs at the peaks into boxes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from laa3d_baselines.models.center.coding import BoxCoder
from laa3d_baselines.models.center.network import Centers
from laa3d_baselines.models.common.pose_coding import compute_relative_focal
from laa3d_baselines.models.common.postprocessing import to_finite_arrays
from laa3d_devkit import Boxes, Camera

MAX_PEAKS = 100


def encode_cameras(cameras: Sequence[Camera]) -> Tensor:
    """Return (N, 3): the width and height in pixels and f / 640 of each of `cameras`."""
    return torch.tensor([(camera.width, camera.height, float(compute_relative_focal(camera))) for camera in cameras])


def find_peaks(heatmap: Tensor, cameras: Tensor, stride: int) -> tuple[Centers, Tensor]:
    """Return the highest local maxima of `heatmap` (N, classes, rows, columns) and their scores.

    Each image has exactly `MAX_PEAKS`, padded with score 0, which avoids a device synchronization.
    """
    image_count, class_count, row_count, column_count = heatmap.shape
    is_valid_x, is_valid_y = (
        torch.arange(count, device=heatmap.device) * stride < cameras[:, axis, None]
        for axis, count in enumerate((column_count, row_count))
    )
    heatmap = heatmap * (is_valid_y[:, None, :, None] & is_valid_x[:, None, None, :])  # mask padding before NMS
    scores = heatmap * (heatmap == functional.max_pool2d(heatmap, 3, stride=1, padding=1))
    scores, flat_indices = functional.pad(scores.flatten(1), (0, MAX_PEAKS)).topk(MAX_PEAKS)
    image_indices = torch.arange(image_count * MAX_PEAKS, device=heatmap.device) // MAX_PEAKS
    stacked_rows = flat_indices.flatten() // column_count
    class_indices = stacked_rows // row_count
    cell = torch.stack(
        [flat_indices.flatten() - stacked_rows * column_count, stacked_rows - class_indices * row_count], 1
    )
    return Centers(
        image_indices, class_indices.clamp(max=class_count - 1), cell, cameras[image_indices, 2].log()
    ), scores.flatten()


def decode_boxes(
    coder: BoxCoder, peaks: Mapping[str, Tensor], cameras: Sequence[Camera], min_score: float
) -> list[Boxes]:
    """Decode the boxes of each image from the `image`, `category`, `cell`, `score` and regression keys of `peaks`."""
    code = to_finite_arrays(peaks)
    image_indices, class_indices, cells = (code.pop(name).astype(np.int64) for name in ("image", "category", "cell"))
    score = code.pop("score")
    categories, detections = np.array(coder.categories, object), []
    for index, camera in enumerate(cameras):
        rows = np.flatnonzero((image_indices == index) & (score >= min_score) & (score > 0))
        boxes = coder.decode({name: values[rows] for name, values in code.items()}, camera, cells[rows])
        detections.append(boxes.replace(category=categories[class_indices[rows]], score=score[rows]))
    return detections
