"""Pose estimation from clicked keypoints, with detection of ambiguous PnP solutions."""

from __future__ import annotations

from collections.abc import Mapping

import msgspec
import numpy as np

from laa3d_devkit.errors import LAA3DError, NotFoundError
from laa3d_devkit.geometry import Camera, PoseFit, Transform, angle_between_deg, pnp_candidates
from laa3d_devkit.geometry.rotations import rotate
from laa3d_devkit.utils.text import format_suggestion
from laa3d_devkit.utils.typing import FloatArray

_MIN_CLICK_STD_PX = 1.0  # lower bound, as the residual of few clicks underestimates their noise
_MAX_CHI_SQUARED_GAP = 9.0  # three standard deviations, squared


class ClickFit(msgspec.Struct, frozen=True):
    """Residual and uncertainty of a pose fitted to clicks."""

    rms_px: float
    range_m: float
    range_std_m: float
    """Assumes the correct aircraft size; a size error scales the range proportionally."""
    ambiguous: bool
    """Whether another pose fits about as well."""


def estimate_pose(
    keypoints_body: Mapping[str, FloatArray],
    clicks: Mapping[str, tuple[float, float]],
    camera: Camera,
    *,
    prior_rotation: FloatArray | None,
    up_cam: FloatArray,
    flip: bool,
) -> tuple[Transform, ClickFit]:
    """Return `camera_T_body` and the fit statistics.

    Args:
        keypoints_body: (3,) body-frame position of each keypoint, in meters.
        clicks: Pixel of each clicked keypoint.
        camera: The frame's camera.
        prior_rotation: Selects the closest plausible pose. If None, the most upright pose is selected.
        up_cam: (3,) up direction in the camera frame.
        flip: Return the alternative solution.
    """
    for name in clicks.keys() - keypoints_body.keys():
        raise NotFoundError(f"This aircraft has no keypoint {name!r}. {format_suggestion(name, list(keypoints_body))}")
    fits = pnp_candidates([keypoints_body[name] for name in clicks], list(clicks.values()), camera)

    def sum_squared_errors(fit: PoseFit) -> float:
        return float(np.sum(fit.errors_px**2))

    def estimate_variance(fit: PoseFit) -> float:
        return max(_MIN_CLICK_STD_PX**2, sum_squared_errors(fit) / (2 * len(clicks) - 6))

    def compute_prior_cost(fit: PoseFit) -> float:
        rotation = fit.camera_T_body.rotation
        return float(
            -rotate(rotation, np.eye(3)[2]) @ up_cam
            if prior_rotation is None
            else angle_between_deg(rotation, prior_rotation)
        )

    plausible = [
        fit
        for fit in fits
        if sum_squared_errors(fit) <= sum_squared_errors(fits[0]) + _MAX_CHI_SQUARED_GAP * estimate_variance(fits[0])
    ]
    selected = min(plausible, key=compute_prior_cost)
    if flip:
        if len(fits) < 2:
            raise LAA3DError("These clicks allow only one pose. If it is wrong, a keypoint is mistaken for another.")
        selected = next(fit for fit in fits if fit is not selected)
    range_m = float(np.linalg.norm(selected.camera_T_body.translation))
    range_std_m = selected.range_std_m_per_px * estimate_variance(selected) ** 0.5
    return selected.camera_T_body, ClickFit(selected.rms_px, range_m, range_std_m, len(plausible) > 1)
