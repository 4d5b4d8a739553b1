"""Decode per-anchor outputs into boxes. A box has the size of its predicted type, so no label is needed."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from laa3d_baselines.coding import apply_nms
from laa3d_baselines.data.catalog import Catalog, TypeColumns
from laa3d_baselines.models.common.pose_coding import decode_poses
from laa3d_baselines.models.common.postprocessing import MAX_BOXES_PER_IMAGE, NamedArrays, is_in_image, select_top_k
from laa3d_baselines.models.yolo.network import AnchorOutputs, rotation_6d_to_matrix
from laa3d_baselines.models.yolo.pnp import solve_cuboid_poses
from laa3d_devkit import Boxes, Camera
from laa3d_devkit.geometry import matrix_to_quaternion
from laa3d_devkit.utils.typing import IntArray

_MAX_NMS_CANDIDATES = 500


def select_detections(
    outputs: AnchorOutputs, type_probabilities: Tensor, catalog: Catalog, cameras: Sequence[Camera], min_score: float
) -> list[NamedArrays]:
    """Return each image's anchors that remain after NMS, with a `score` and an `aircraft_type`.

    Types of one class look alike, so the score uses the summed probability of the class.
    """
    class_indices = [catalog.categories.index(aircraft_type.category) for aircraft_type in catalog.aircraft_types]
    category = torch.tensor(class_indices, device=type_probabilities.device)
    class_probabilities = type_probabilities.new_zeros(*type_probabilities.shape[:2], len(catalog.categories))
    best_probability, best_class = class_probabilities.index_add(2, category, type_probabilities).max(-1)
    scored = {
        "score": outputs["objectness"].sigmoid()
        * best_probability.clamp(max=1)
        * is_in_image(outputs["box_px"], cameras),
        "aircraft_type": (type_probabilities * (category == best_class[..., None])).argmax(-1),
    }
    candidates = select_top_k(outputs | scored, _MAX_NMS_CANDIDATES, min_score)
    return [_take_rows(rows, _select_nms_rows(rows)) for rows in candidates]


def _select_nms_rows(rows: NamedArrays) -> IntArray:
    return apply_nms(torch.from_numpy(rows["box_px"]), torch.from_numpy(rows["score"]))[:MAX_BOXES_PER_IMAGE].numpy()


def _take_rows(rows: NamedArrays, indices: IntArray) -> NamedArrays:
    return {name: values[indices] for name, values in rows.items()}


def _attach_labels(boxes: Boxes, rows: NamedArrays, types: TypeColumns) -> Boxes:
    indices = rows["aircraft_type"].astype(int)
    return boxes.replace(score=rows["score"], category=types.category[indices], aircraft_type=types.name[indices])


def decode_keypoint_boxes(rows: NamedArrays, types: TypeColumns, camera: Camera) -> Boxes:
    """Solve PnP with `camera` for the nine points of each of `rows`, and drop those without a solution."""
    size_m = types.size_m[rows["aircraft_type"].astype(int)]
    center_m, rotation = solve_cuboid_poses(rows["points_px"], size_m, camera)
    solved_indices = np.flatnonzero(np.isfinite(center_m).all(axis=1))
    return _attach_labels(
        Boxes(center_m[solved_indices], size_m[solved_indices], rotation[solved_indices]),
        _take_rows(rows, solved_indices),
        types,
    )


def decode_regressed_boxes(rows: NamedArrays, types: TypeColumns, camera: Camera) -> Boxes:
    """Decode the directly regressed poses of `rows`."""
    log_size = np.log(types.size_m[rows["aircraft_type"].astype(int)])
    ray_R_body = matrix_to_quaternion(rotation_6d_to_matrix(torch.from_numpy(rows["rotation"])).numpy())
    return _attach_labels(decode_poses(rows["center_px"], rows["log_depth"], log_size, ray_R_body, camera), rows, types)
