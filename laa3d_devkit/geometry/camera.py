"""A pinhole camera with optional lens distortion. The image covers [0, width] x [0, height]."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from laa3d_devkit.errors import LAA3DError
from laa3d_devkit.geometry.distortion import distort, undistort
from laa3d_devkit.geometry.vectors import as_vectors, copy_read_only, norm, split_components, stack_components
from laa3d_devkit.utils.typing import BoolArray, FloatArray

PerCamera = Any
"""A number for one camera, or an array (N,) for a batch of cameras: one for each frame or box."""


@dataclass(frozen=True)
class Camera:
    """The intrinsics of one image, in pixels; or of a batch of images, if the fields are arrays."""

    fx: PerCamera
    fy: PerCamera
    cx: PerCamera
    cy: PerCamera
    width: PerCamera
    height: PerCamera
    distortion: PerCamera = None
    """OpenCV's k1, k2, p1, p2 and optionally k3; (N, 5) for a batch; None for no distortion."""
    skew: PerCamera = 0.0

    def __post_init__(self) -> None:
        for name in ("fx", "fy", "width", "height"):
            valid = (getattr(self, name) > 0) & (getattr(self, name) < math.inf)
            if valid is not True and not np.all(valid):
                raise LAA3DError(f"A camera's {name} must be a positive number, not {getattr(self, name)}.")
        if self.distortion is not None:
            object.__setattr__(self, "distortion", _parse_distortion(self.distortion))

    @classmethod
    def from_matrix(cls, K: ArrayLike, width: int, height: int, distortion: ArrayLike | None = None) -> Camera:
        """Create from the 3x3 intrinsic matrix `K`, the image `width` and `height`, and OpenCV's `distortion`."""
        matrix = as_vectors(K, 3, "An intrinsic matrix")
        if matrix.shape != (3, 3) or not np.allclose([*matrix[2], matrix[1, 0]], [0, 0, 1, 0]):
            raise LAA3DError(f"K must be [[fx, skew, cx], [0, fy, cy], [0, 0, 1]], not {matrix.tolist()}.")
        (fx, skew, cx), (_, fy, cy), _ = matrix.tolist()
        return cls(fx, fy, cx, cy, width, height, distortion, skew)

    @classmethod
    def from_fov(
        cls, width: int, height: int, *, hfov_deg: float | None = None, dfov_deg: float | None = None
    ) -> Camera:
        """Create a centered camera with square pixels from a field of view.

        Args:
            width: Image width in pixels.
            height: Image height in pixels.
            hfov_deg: Horizontal field of view. Pass either this or `dfov_deg`.
            dfov_deg: Diagonal field of view.
        """
        candidates = [(a, s) for a, s in ((hfov_deg, width), (dfov_deg, math.hypot(width, height))) if a is not None]
        if len(candidates) != 1 or not 0 < candidates[0][0] < 180:
            raise LAA3DError(
                f"Give one of hfov_deg and dfov_deg, between 0 and 180 degrees; got {hfov_deg} and {dfov_deg}."
            )
        fov_deg, span_px = candidates[0]
        focal_px = span_px / 2 / math.tan(math.radians(fov_deg) / 2)
        return cls(focal_px, focal_px, width / 2, height / 2, width, height)

    @property
    def K(self) -> FloatArray:
        """The intrinsic matrix (..., 3, 3)."""
        entries = stack_components(self.fx, self.skew, self.cx, 0, self.fy, self.cy, 0, 0, 1)
        return entries.reshape(*entries.shape[:-1], 3, 3)

    @property
    def hfov_deg(self) -> FloatArray:
        """The angle between the rays through the left and right edges, level with the principal point."""
        return self._compute_ray_angle_deg(stack_components(0, self.cy), stack_components(self.width, self.cy))

    @property
    def vfov_deg(self) -> FloatArray:
        """The angle between the rays through the top and bottom edges, in line with the principal point."""
        return self._compute_ray_angle_deg(stack_components(self.cx, 0), stack_components(self.cx, self.height))

    @property
    def dfov_deg(self) -> FloatArray:
        """The angle between the rays through opposite corners."""
        return self._compute_ray_angle_deg(stack_components(0, 0), stack_components(self.width, self.height))

    def _compute_ray_angle_deg(self, first_px: FloatArray, second_px: FloatArray) -> FloatArray:
        a, b = self.rays(first_px), self.rays(second_px)
        return np.degrees(2 * np.arctan2(norm(a - b), norm(a + b)))

    def plane_to_pixels(self, x: FloatArray, y: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Convert the normalized coordinates `x`, `y` on the plane z = 1 to pixel coordinates u, v, with distortion."""
        if self.distortion is not None:
            x, y = distort(x, y, np.asarray(self.distortion))
        u = x * self.fx + self.cx
        return u + y * self.skew if np.any(self.skew) else u, y * self.fy + self.cy

    def project(self, points_cam: ArrayLike) -> FloatArray:
        """Project `points_cam` (..., 3) to pixels (..., 2). Points with z <= 0 give NaN."""
        x, y, z = split_components(as_vectors(points_cam, 3, "Points"))
        depth = np.where(z > 0, z, np.nan)
        return stack_components(*self.plane_to_pixels(x / depth, y / depth))

    def back_project(self, pixels: ArrayLike, depth_m: ArrayLike = 1.0) -> FloatArray:
        """Unproject `pixels` (..., 2) to points (..., 3) in camera coordinates with z = `depth_m`."""
        u, v = split_components(as_vectors(pixels, 2, "Pixels"))
        y = (v - self.cy) / self.fy
        x = (u - self.cx - self.skew * y) / self.fx
        if self.distortion is not None:
            x, y = undistort(x, y, np.asarray(self.distortion))
        z = np.asarray(depth_m, dtype=np.float64)
        return stack_components(x * z, y * z, z)

    def rays(self, pixels: ArrayLike) -> FloatArray:
        """Compute the unit vectors (..., 3) through `pixels` (..., 2)."""
        points = self.back_project(pixels)
        return points / norm(points)[..., None]

    def sees(self, points_cam: ArrayLike) -> BoolArray:
        """Return whether each of `points_cam` (..., 3) projects inside the image."""
        u, v = split_components(self.project(points_cam))
        return np.asarray((u >= 0) & (u <= self.width) & (v >= 0) & (v <= self.height))

    def resize(self, width: int, height: int) -> Camera:
        """Return the camera of the image resized to `width` x `height`."""
        sx, sy = width / self.width, height / self.height
        return Camera(
            self.fx * sx, self.fy * sy, self.cx * sx, self.cy * sy, width, height, self.distortion, self.skew * sx
        )

    def crop(self, left: float, top: float, width: int, height: int) -> Camera:
        """Return the camera of the `width` x `height` crop at `left`, `top`. The crop may extend beyond the image."""
        return replace(self, cx=self.cx - left, cy=self.cy - top, width=width, height=height)

    def mirror(self) -> Camera:
        """Return the camera of the horizontally flipped image. Use it with `Boxes.mirror`."""
        distortion = None if self.distortion is None else np.multiply(self.distortion, [1, 1, 1, -1, 1])
        return replace(self, cx=self.width - self.cx, skew=0.0 - self.skew, distortion=distortion)

    def take(self, rows: Any) -> Camera:
        """Select `rows` of a batch. A single camera is returned unchanged."""
        batched = {
            name: value[rows] for name, value in vars(self).items() if isinstance(value, np.ndarray) and value.ndim
        }
        return replace(self, **batched) if batched else self


def _parse_distortion(distortion: ArrayLike) -> tuple[float, ...] | FloatArray | None:
    coefficients = np.asarray(distortion, dtype=np.float64)
    if coefficients.size in (8, 12, 14):
        if coefficients.ravel()[5:].any():
            raise LAA3DError(
                f"A Camera stores k1, k2, p1, p2 and k3, but distortion has more: {coefficients.ravel().tolist()}. "
                "Undistort the images, or pass the calibration as a file with --camera (camera=)."
            )
        coefficients = coefficients.ravel()[:5]
    if coefficients.size in (4, 5):  # OpenCV returns a row or a column vector, with or without k3
        coefficients = np.append(coefficients, np.zeros(5 - coefficients.size))
    if coefficients.shape[-1:] != (5,) or not np.isfinite(coefficients).all():
        raise LAA3DError(f"Distortion must be the finite numbers k1, k2, p1, p2 and k3, not {coefficients.tolist()}.")
    if not coefficients.any():
        return None
    return tuple(coefficients.tolist()) if coefficients.ndim == 1 else copy_read_only(coefficients)
