"""Training targets with one row per box, which the DETR and YOLO models assign to predictions on the device."""

from __future__ import annotations

from abc import ABC
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from laa3d_baselines.data.catalog import Catalog, TypeColumns
from laa3d_baselines.data.detection_dataset import concatenate_columns
from laa3d_baselines.data.image_ops import stack_images
from laa3d_baselines.data.labeled_image import LabeledImage, get_class_names
from laa3d_baselines.models.base import DetectionModel
from laa3d_baselines.models.common.pose_coding import compute_camera_R_ray, encode_poses
from laa3d_devkit import Boxes
from laa3d_devkit.geometry import rotations
from laa3d_devkit.utils.typing import AnyArray, FloatArray, IntArray


class BoxTargets(NamedTuple):
    """N images with K ground-truth boxes in total. Values derived from a missing rotation are NaN."""

    images: Tensor
    """(N, height, width, 3), uint8."""
    image: Tensor
    """(K,) image index of each box."""
    category: Tensor
    aircraft_type: Tensor
    """(K,) indices into the catalog, like `category`."""
    box_px: Tensor
    """(K, 4) 2D boxes, clipped to the image."""
    points_px: Tensor
    """(K, 9, 2) projected center and corners. A corner behind the camera or far outside the image is NaN."""
    center_m: Tensor
    size_m: Tensor
    log_depth: Tensor
    """(K,) log unified depth."""
    focal_px: Tensor
    """(K, 2) per box, as the cameras of a mosaic's tiles differ."""
    camera_R_ray: Tensor
    ray_R_body: Tensor
    """(K, 3, 3), as is `camera_R_ray`."""
    angles_rad: Tensor
    """(K, 3): the yaw, pitch and roll of `ray_R_body`."""
    ignored_px: Tensor
    """(M, 4) ignore regions, excluded from the background loss."""
    ignored_image: Tensor
    count: Tensor  # type: ignore[assignment]
    """K."""


class BoxTargetModel(DetectionModel[BoxTargets], ABC):
    """A model trained on `BoxTargets`."""

    def get_target_encoder(self) -> Callable[[Sequence[LabeledImage]], BoxTargets]:
        return partial(encode_box_targets, self.catalog)


def encode_box_targets(catalog: Catalog, labeled_images: Sequence[LabeledImage]) -> BoxTargets:
    """Stack `labeled_images` into a batch, with the class and type indices of `catalog`."""
    columns = concatenate_columns(
        [_encode_image_rows(catalog, labeled_image, index) for index, labeled_image in enumerate(labeled_images)]
    )
    images = torch.from_numpy(stack_images([labeled_image.image for labeled_image in labeled_images]))
    return BoxTargets(images=images, count=torch.tensor(len(columns["image"])), **columns)


def _encode_image_rows(catalog: Catalog, labeled_image: LabeledImage, image_index: int) -> dict[str, AnyArray]:
    boxes, camera = labeled_image.boxes, labeled_image.camera
    log_depth, ray_R_body = encode_poses(boxes, camera)
    return {
        "image": np.full(len(boxes), image_index),
        "category": np.array([catalog.categories.index(name) for name in get_class_names(boxes)], np.int64),
        "aircraft_type": _find_type_indices(catalog, boxes),
        "box_px": labeled_image.box2d,
        "points_px": _project_center_and_corners(labeled_image),
        "center_m": boxes.center,
        "size_m": boxes.size,
        "log_depth": log_depth,
        "focal_px": np.broadcast_to(np.column_stack([camera.fx, camera.fy]), (len(boxes), 2)).astype(float),
        "camera_R_ray": rotations.quaternion_to_matrix(compute_camera_R_ray(boxes.center)),
        "ray_R_body": rotations.quaternion_to_matrix(ray_R_body),
        "angles_rad": np.radians(rotations.quaternion_to_yaw_pitch_roll_deg(ray_R_body)),
        "ignored_px": labeled_image.ignored_px,
        "ignored_image": np.full(len(labeled_image.ignored_px), image_index),
    }


def _project_center_and_corners(labeled_image: LabeledImage) -> FloatArray:
    # Move the box axis to -2, where a mosaic's per-box cameras broadcast.
    corners_px = labeled_image.camera.project(labeled_image.boxes.corners().swapaxes(0, 1)).swapaxes(0, 1)
    size_px = np.array(labeled_image.image.shape[1::-1])
    is_valid = (np.abs(corners_px / size_px - 0.5) < 2).all(-1) & labeled_image.boxes.has_rotation[:, None]
    center_px = labeled_image.camera.project(labeled_image.boxes.center)
    return np.concatenate([center_px[:, None], np.where(is_valid[..., None], corners_px, np.nan)], axis=1)


def _find_type_indices(catalog: Catalog, boxes: Boxes) -> IntArray:
    """Return the catalog index of each box's type, or else of the type of its class that is nearest in size."""
    if not (catalog.aircraft_types and len(boxes)):
        return np.zeros(len(boxes), np.int64)
    types = TypeColumns(catalog)
    size_distance = np.abs(np.log(boxes.size[:, None] / types.size_m)).sum(-1)
    if boxes.aircraft_type is not None:
        size_distance[boxes.aircraft_type[:, None] == types.name] = -1
    size_distance[np.array(get_class_names(boxes), object)[:, None] != types.category] = np.inf
    return size_distance.argmin(axis=1)
