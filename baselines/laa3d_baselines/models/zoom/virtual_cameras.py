"""Virtual cameras that each point at one aircraft, and the rendering of their crops."""

from __future__ import annotations

from dataclasses import dataclass

import cv2
import numpy as np

from laa3d_baselines.data.image_ops import PAD_VALUE
from laa3d_baselines.models.common.pose_coding import compute_camera_R_ray
from laa3d_devkit import Camera
from laa3d_devkit.geometry import rotations
from laa3d_devkit.media import Image
from laa3d_devkit.utils.typing import AnyArray, FloatArray

_SQUARE = np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)])
_MAX_DOWNSAMPLING = 1.5  # source pixels per crop pixel; more would alias thin arms and blades


@dataclass(frozen=True, eq=False)
class VirtualCameras:
    """N cameras rotated toward their aircraft, which removes the perspective stretch near the edges of a wide lens.

    A crop therefore depends only on the aircraft's allocentric pose, not on the lens.
    """

    camera_R_virtual: FloatArray
    """(N, 4)."""
    span_rad: FloatArray
    """(N,) estimated longest box dimension divided by the range."""

    @classmethod
    def from_centers(cls, center_cam: FloatArray, span_m: FloatArray | float) -> VirtualCameras:
        """Aim cameras without roll at aircraft with centers `center_cam` (N, 3) and longest dimensions `span_m`."""
        return cls(compute_camera_R_ray(center_cam), span_m / np.linalg.norm(center_cam, axis=1))

    def __len__(self) -> int:
        return len(self.span_rad)

    def __getitem__(self, rows: AnyArray) -> VirtualCameras:
        return VirtualCameras(self.camera_R_virtual[rows], self.span_rad[rows])

    def widen(self, factor: float) -> VirtualCameras:
        """Return cameras in the same directions that cover `factor` times the angle."""
        return VirtualCameras(self.camera_R_virtual, self.span_rad * factor)

    def mirror(self) -> VirtualCameras:
        """Return the cameras for the horizontally flipped image."""
        return VirtualCameras(self.camera_R_virtual * [1, 1, -1, -1], self.span_rad)

    def offsets_to_directions(self, offsets: FloatArray) -> FloatArray:
        """Convert `offsets` (N, ..., 2) from the crop centers, in spans, to unit vectors in camera coordinates."""
        broadcast_index = (slice(None), *(None,) * (offsets.ndim - 2))
        points = np.concatenate(
            [offsets * self.span_rad[broadcast_index][..., None], np.ones_like(offsets[..., :1])], -1
        )
        return rotations.rotate(
            self.camera_R_virtual[broadcast_index], points / np.linalg.norm(points, axis=-1, keepdims=True)
        )

    def points_to_offsets(self, points_cam: FloatArray) -> FloatArray:
        """Project `points_cam` (N, P, 3) to offsets in spans; the inverse of `offsets_to_directions`."""
        points = rotations.rotate(rotations.invert(self.camera_R_virtual)[:, None], points_cam)
        return points[..., :2] / (np.maximum(points[..., 2:], 1e-6) * self.span_rad[:, None, None])


def offsets_to_px(offsets: FloatArray, size: tuple[int, int]) -> FloatArray:
    """Convert `offsets` from the crop center, in crop widths, to pixels of a crop of `size`."""
    return offsets * size[0] + np.divide(size, 2)


class ImagePyramid:
    """A full-resolution frame with lazily computed half-size levels."""

    def __init__(self, image: Image, camera: Camera) -> None:
        self._levels, self.camera = [image], camera

    def get_level(self, level: int) -> Image:
        """Return the image downsampled by 2**level. An odd last row or column is dropped at each level."""
        while len(self._levels) <= level:
            rows, columns = (length_px // 2 for length_px in self._levels[-1].shape[:2])
            even = self._levels[-1][: 2 * rows, : 2 * columns]
            self._levels.append(np.asarray(cv2.resize(even, (columns, rows), interpolation=cv2.INTER_AREA)))
        return self._levels[level]

    def render_crops(self, virtual_cameras: VirtualCameras, size: tuple[int, int]) -> Image:
        """Render (N, H, W, 3) crops. Each homography is fitted to four projected rays, which includes distortion."""
        square = _SQUARE * np.minimum(0.5, 0.05 / virtual_cameras.span_rad)[:, None, None]
        source_px = np.nan_to_num(self.camera.project(virtual_cameras.offsets_to_directions(square)))
        crop_px = offsets_to_px(square, size)
        downsampling = np.linalg.norm(source_px[:, 2] - source_px[:, 0], axis=1) / np.hypot(
            *(crop_px[:, 2] - crop_px[:, 0]).T
        )
        max_level = int(np.log2(min(self.camera.width, self.camera.height)))
        levels = np.ceil(np.log2(np.maximum(downsampling / _MAX_DOWNSAMPLING, 1))).astype(int).clip(max=max_level)
        crops = np.empty((len(virtual_cameras), size[1], size[0], 3), np.uint8)
        for crop, source, target, level in zip(crops, source_px, crop_px, levels, strict=True):
            # Integer coordinates are pixel centers in OpenCV and pixel corners in the devkit.
            corners = (np.float32(points_px - 0.5) for points_px in (target, source / 2**level))
            flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
            homography = cv2.getPerspectiveTransform(*corners)  # type: ignore[call-overload]
            cv2.warpPerspective(self.get_level(level), homography, size, crop, flags, borderValue=(PAD_VALUE,) * 3)
        return crops
