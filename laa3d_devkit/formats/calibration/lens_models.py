"""Conversion of other lens models to the five coefficients that a `Camera` stores, by fitting or by undistorting."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from laa3d_devkit.errors import LAA3DError
from laa3d_devkit.geometry import Camera
from laa3d_devkit.media import Image
from laa3d_devkit.utils.typing import AnyArray, BoolArray, FloatArray

COEFFICIENT_NAMES = ("k1", "k2", "p1", "p2", "k3", "k4", "k5", "k6", "s1", "s2", "s3", "s4", "tau_x", "tau_y")
"""In OpenCV's order. A `Camera` stores the first five."""
FISHEYE_NAMES = ("k1", "k2", "k3", "k4")
MAX_FIT_ERROR_PX = 0.1

Distortion = Callable[[FloatArray], FloatArray]
"""Maps ideal points (N, 2) on the plane z = 1 to distorted ones. Must be hashable."""

_MAP_STEP_PX = 4
_MODEL_KEYWORDS = {
    "unsupported": ("omni", "mei", "ucm", "sphere", "scaramuzza", "equirect", "inverse", "prismfisheye", "fisheye62"),
    "fisheye": ("fisheye", "equi", "kannala", "kb4"),
    "opencv": ("plumb", "radtan", "radial", "rational", "brown", "opencv", "none"),
}


def classify_model(name: str) -> str | None:
    """Return "opencv", "fisheye" or "unsupported" for a lens model's name, or None for an unknown name."""
    key = "".join(filter(str.isalnum, name.casefold()))
    if key in ("ds", "fov", "pinholefov"):
        return "unsupported"
    return next(
        (model for model, keywords in _MODEL_KEYWORDS.items() if any(keyword in key for keyword in keywords)), None
    )


@dataclass(frozen=True)
class OpenCVDistortion:
    """OpenCV's rational, thin prism and tilt model, with `coefficients` in the order of `COEFFICIENT_NAMES`."""

    coefficients: tuple[float, ...]

    def __call__(self, points: FloatArray) -> FloatArray:
        import cv2

        rays, zero = np.c_[points, np.ones(len(points))], np.zeros(3)
        chunks = np.array_split(rays, len(rays) // 50_000 + 1)  # projectPoints also allocates the Jacobians
        coefficients = np.array(self.coefficients)
        return np.vstack([cv2.projectPoints(chunk, zero, zero, np.eye(3), coefficients)[0][:, 0] for chunk in chunks])


@dataclass(frozen=True)
class FisheyeDistortion:
    """The equidistant (Kannala-Brandt) model of `cv2.fisheye`, with `coefficients` k1 to k4."""

    coefficients: tuple[float, ...]

    def __call__(self, points: FloatArray) -> FloatArray:
        radius = np.maximum(np.hypot(points[:, 0], points[:, 1]), 1e-12)
        angle_rad = np.arctan(radius)
        distorted_radius = angle_rad * np.polyval([*self.coefficients[::-1], 1], angle_rad**2)
        return np.asarray(points * (distorted_radius / radius)[:, None])


@dataclass(frozen=True)
class FrameCalibration:
    """The camera of a frame after `undistort_image`."""

    camera: Camera
    source_distortion: Distortion | None = None
    """The distortion that must be removed from the image, or None if `camera` describes the image as it is."""

    def undistort_image(self, image: Image) -> Image:
        """Return `image` as `camera` sees it."""
        if self.source_distortion is None:
            return image
        import cv2

        if image.shape[:2] != (self.camera.height, self.camera.width):
            raise LAA3DError(
                f"The calibration is for images of {self.camera.width}x{self.camera.height}, but a frame is "
                f"{image.shape[1]}x{image.shape[0]}. Calibrate at the frame's size."
            )
        pixel_map = _compute_pixel_map(self.camera, self.source_distortion)
        return np.asarray(cv2.remap(image, pixel_map[0], pixel_map[1], cv2.INTER_CUBIC), np.uint8)


def apply_coefficients(pinhole: Camera, model: str | None, coefficients: Mapping[str, float]) -> FrameCalibration:
    """Combine `pinhole` with named distortion coefficients.

    Args:
        pinhole: A camera without distortion.
        model: "opencv", "fisheye", or None if the source states no model.
        coefficients: Values by the names in `COEFFICIENT_NAMES`; absent ones are 0.
    """
    if not np.isfinite(list(coefficients.values())).all():
        raise LAA3DError(f"Distortion coefficients must be finite, not {dict(coefficients)}.")
    if model == "fisheye":
        if extra := [name for name, value in coefficients.items() if value and name not in FISHEYE_NAMES]:
            raise LAA3DError(f"The fisheye model has only k1 to k4, but {extra[0]} is set. Correct distortion_model.")
        return convert_lens(pinhole, FisheyeDistortion(tuple(coefficients.get(name, 0) for name in FISHEYE_NAMES)))
    if model is None and coefficients.get("k4") and set(coefficients) <= set(FISHEYE_NAMES):
        raise LAA3DError(
            "k1 to k4 without p1 and p2 may be a fisheye or a rational model. "
            "Add distortion_model, with the value equidistant or rational_polynomial."
        )
    values = tuple(coefficients.get(name, 0) for name in COEFFICIENT_NAMES)
    if any(values[5:]):
        return convert_lens(pinhole, OpenCVDistortion(values))
    return FrameCalibration(replace(pinhole, distortion=values[:5]))


@lru_cache(maxsize=16)
def convert_lens(pinhole: Camera, distortion: Distortion) -> FrameCalibration:
    """Fit k1, k2, p1, p2 and k3 to `distortion`; above `MAX_FIT_ERROR_PX` in the image, require undistortion."""
    corner_radius = np.hypot(pinhole.width / pinhole.fx, pinhole.height / pinhole.fy) / 2
    radii = np.geomspace(corner_radius / 50, 8 * corner_radius, 400)
    corners = pinhole.back_project([(u, v) for u in (0, pinhole.width) for v in (0, pinhole.height)])
    angles_rad = np.r_[np.linspace(0, 2 * np.pi, 32, endpoint=False), np.arctan2(corners[:, 1], corners[:, 0])]
    ideal = np.c_[np.cos(angles_rad), np.sin(angles_rad)][:, None] * radii[:, None]
    distorted = distortion(ideal.reshape(-1, 2)).reshape(ideal.shape)
    is_outside = ~pinhole.sees(np.insert(distorted, 2, 1, axis=-1))
    if is_outside.any(axis=1).all():
        # Each direction contributes its samples up to the first one outside the image.
        is_used: BoolArray = np.cumsum(is_outside, axis=1) - is_outside == 0
        (x, y), shift = ideal[is_used].T, (distorted - ideal)[is_used]
        r2 = x * x + y * y
        x_terms = np.c_[x * r2, x * r2**2, 2 * x * y, r2 + 2 * x * x, x * r2**3]
        y_terms = np.c_[y * r2, y * r2**2, r2 + 2 * y * y, 2 * x * y, y * r2**3]
        if np.isfinite(shift).all():
            coefficients = np.linalg.lstsq(np.r_[x_terms, y_terms], shift.T.ravel(), rcond=None)[0]
            fitted = replace(pinhole, distortion=coefficients.round(12))
            errors_px = np.subtract(fitted.plane_to_pixels(x, y), pinhole.plane_to_pixels(*distorted[is_used].T))
            if np.hypot(*errors_px).max() <= MAX_FIT_ERROR_PX:
                return FrameCalibration(fitted)
    return FrameCalibration(pinhole, distortion)


@lru_cache(maxsize=1)
def _compute_pixel_map(pinhole: Camera, distortion: Distortion) -> list[AnyArray]:
    """Return the source column and row of each undistorted pixel, interpolated from a grid with a margin."""
    import cv2

    step, width, height = _MAP_STEP_PX, pinhole.width, pinhole.height
    grid = np.stack(np.meshgrid(*((np.arange(size // step + 3) - 0.5) * step for size in (width, height))), axis=-1)
    distorted = distortion(pinhole.back_project(grid)[..., :2].reshape(-1, 2))
    source_px = np.reshape(pinhole.plane_to_pixels(*distorted.T), (2, *grid.shape[:2])) - 0.5
    return [
        cv2.resize(axis, None, fx=step, fy=step)[step : step + height, step : step + width].copy()
        for axis in np.nan_to_num(source_px, nan=-1e4).astype(np.float32)
    ]
