"""Convert between boxes and the regression targets at a heatmap cell."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from laa3d_baselines.models.center.rotation import RotationCoder
from laa3d_baselines.models.common.pose_coding import decode_poses, encode_poses
from laa3d_devkit import Boxes, Camera
from laa3d_devkit.utils.typing import FloatArray, IntArray


@dataclass(frozen=True)
class BoxCoder:
    """Encodes a box as `offset`, `log_depth`, `log_size` and `rotation`."""

    categories: tuple[str, ...]
    stride: int
    flu: bool
    """Focal length unification: depth is encoded for a canonical focal length."""
    rotation: RotationCoder

    def encode(self, boxes: Boxes, camera: Camera, cells: IntArray) -> dict[str, FloatArray]:
        """Return the regression targets of `boxes` at `cells` (N, 2). A missing rotation is NaN."""
        log_depth, ray_R_body = encode_poses(boxes, camera, unified=self.flu)
        return {
            # To the projected 3D center, which may lie outside the image.
            "offset": camera.project(boxes.center) / self.stride - (cells + 0.5),
            "log_depth": log_depth,
            "log_size": np.log(boxes.size),
            "rotation": self.rotation.encode(ray_R_body),
        }

    def decode(self, code: dict[str, FloatArray], camera: Camera, cells: IntArray) -> Boxes:
        """Invert `encode`."""
        center_px, ray_R_body = (cells + 0.5 + code["offset"]) * self.stride, self.rotation.decode(code["rotation"])
        return decode_poses(center_px, code["log_depth"], code["log_size"], ray_R_body, camera, unified=self.flu)
