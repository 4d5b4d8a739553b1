"""Regression targets of the refinement network, and their rotation encoding."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from laa3d_baselines.data.catalog import Catalog, TypeColumns
from laa3d_baselines.data.labeled_image import get_class_names
from laa3d_baselines.models.zoom.virtual_cameras import VirtualCameras, offsets_to_px
from laa3d_devkit import Boxes
from laa3d_devkit.geometry import rotations
from laa3d_devkit.utils.typing import AnyArray, FloatArray, IntArray

ROTATION_WIDTH = 12

_UPPER_TRIANGLE = np.triu_indices(3)


def encode_rotation(virtual_R_body: FloatArray) -> FloatArray:
    """Encode quaternions as (N, 12): the up axis, the nose axis, and the nose axis's outer product with itself.

    All are continuous in the rotation. If nose and tail are indistinguishable, the nose axis averages to zero, but its
    sign-invariant outer product still determines the axis.
    """
    nose, _, up = rotations.quaternion_to_matrix(virtual_R_body).transpose(2, 0, 1)
    return np.hstack([up, nose, nose[:, _UPPER_TRIANGLE[0]] * nose[:, _UPPER_TRIANGLE[1]]])


def decode_rotation(code: FloatArray) -> FloatArray:
    """Invert `encode_rotation` for any finite `code`."""
    up = code[:, :3] + [0, -1e-9, 0]
    up /= np.linalg.norm(up, axis=1, keepdims=True)
    outer = np.zeros((len(code), 3, 3))
    outer[:, _UPPER_TRIANGLE[0], _UPPER_TRIANGLE[1]] = outer[:, _UPPER_TRIANGLE[1], _UPPER_TRIANGLE[0]] = code[:, 6:]
    plane_projector = np.eye(3) - up[:, :, None] * up[:, None]
    # The shift keeps the up axis, whose eigenvalue is 0, from being the largest.
    axis = np.linalg.eigh(
        plane_projector @ outer @ plane_projector + (1 + np.abs(outer).sum((1, 2), keepdims=True)) * plane_projector
    )[1][..., -1]
    nose = axis * np.where((axis * code[:, 3:6]).sum(1, keepdims=True) < 0, -1, 1)
    return rotations.matrix_to_quaternion(np.stack([nose, np.cross(up, nose), up], -1))


def mirror_rotation(code: FloatArray) -> FloatArray:
    """Return the encoding of the rotation `code` in the horizontally flipped crop."""
    flip = np.array([-1, 1, 1])
    return code * np.concatenate([flip, flip, flip[_UPPER_TRIANGLE[0]] * flip[_UPPER_TRIANGLE[1]]])


class TypeTable(TypeColumns):
    """`TypeColumns` with the class range and the keypoints of each type."""

    def __init__(self, catalog: Catalog) -> None:
        super().__init__(catalog)
        self.max_range_m = np.array([catalog.ranges_m[aircraft_type.category] for aircraft_type in self.catalog_types])
        self._index_by_key = {
            (aircraft_type.category, aircraft_type.name): row for row, aircraft_type in enumerate(self.catalog_types)
        }
        self.families = sorted(
            {
                _get_keypoint_family(name)
                for aircraft_type in self.catalog_types
                for name in aircraft_type.keypoints_body_m
            }
        )
        """Keypoints that differ only in a numeric suffix, such as rotor hubs, look alike and share one heatmap."""

    def __len__(self) -> int:
        return len(self.catalog_types)

    def get_type_indices(self, boxes: Boxes) -> IntArray:
        """Return the type index of each of the labeled `boxes`."""
        types = [None] * len(boxes) if boxes.aircraft_type is None else boxes.aircraft_type
        return np.array([self._index_by_key[key] for key in zip(get_class_names(boxes), types, strict=True)], np.int64)

    @cached_property
    def keypoints(self) -> tuple[FloatArray, IntArray]:
        """Body points (types, P, 3) divided by the box size and padded with NaN, and their families (types, P)."""
        max_count = max(len(aircraft_type.keypoints_body_m) for aircraft_type in self.catalog_types)
        normalized_points = np.full((len(self), max_count, 3), np.nan)
        family_indices = np.zeros((len(self), max_count), np.int64)
        for row, aircraft_type in enumerate(self.catalog_types):
            for column, (name, point_m) in enumerate(aircraft_type.keypoints_body_m.items()):
                normalized_points[row, column] = np.divide(point_m, aircraft_type.size_m)
                family_indices[row, column] = self.families.index(_get_keypoint_family(name))
        return normalized_points, family_indices


def encode_crop_targets(
    boxes: Boxes,
    virtual_cameras: VirtualCameras,
    types: TypeTable,
    crop_size: tuple[int, int],
    crop_margin: float = 1.0,
) -> dict[str, AnyArray]:
    """Return the targets of each of `boxes` in its virtual camera. Missing values are NaN."""
    type_indices = types.get_type_indices(boxes)
    normalized_points, families = (values[type_indices] for values in types.keypoints)
    points_cam = boxes.center[:, None] + rotations.rotate(
        boxes.rotation[:, None], normalized_points * boxes.size[:, None]
    )
    return {
        "type": type_indices,
        "offset": virtual_cameras.points_to_offsets(boxes.center[:, None])[:, 0],
        "log_span": np.log(boxes.size.max(axis=1) / boxes.range_m / virtual_cameras.span_rad),
        "log_size": np.log(boxes.size / types.size_m[type_indices]),
        "rotation": encode_rotation(
            rotations.multiply(rotations.invert(virtual_cameras.camera_R_virtual), boxes.rotation)
        ),
        "keypoints_px": offsets_to_px(virtual_cameras.points_to_offsets(points_cam) / crop_margin, crop_size),
        "families": families,
    }


def _get_keypoint_family(name: str) -> str:
    return name.rstrip("0123456789_- ")
