"""Estimate a fixed camera's pose and clock offset from a flight log and clicked points.

A grid search solves PnP at every feasible offset. The best candidates are refined jointly with the offset under a
robust loss.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass

import cv2
import numpy as np
from scipy.optimize import least_squares

from laa3d_devkit.errors import LAA3DError
from laa3d_devkit.geometry import Camera, Transform, pnp_candidates, rotations
from laa3d_devkit.geometry.vectors import norm, split_components, stack_components
from laa3d_devkit.labeling.flight_log.reader import FlightLog
from laa3d_devkit.utils.text import show_progress
from laa3d_devkit.utils.typing import BoolArray, FloatArray

MIN_CLICKS = 6
OFFSET_SEARCH_RADIUS_S = 2.0

_STEP_S = 0.2
_MAX_OFFSETS = 200_000
_MIN_COVERED_FRACTION = 0.75  # of the clicks; the video may run on beyond the log
_MAX_REFINED_OFFSETS = 6
_OUTLIER_PX = 3.0
_MAX_RELATIVE_POSITION_STD = 0.1  # relative to the range
_FINITE_DIFFERENCE_STEPS = np.array([1e-6] * 3 + [1e-4] * 3 + [0.05])  # a wide time step smooths log jitter
_MORE_CLICKS_HINT = "Click more points, far apart, where the aircraft turns and climbs."


@dataclass(frozen=True, eq=False)
class Alignment:
    """The log's time is the video's plus `offset_s`."""

    world_T_camera: Transform
    offset_s: float
    errors_px: FloatArray
    """Of each click; NaN where the log does not cover it."""
    offset_std_s: float
    position_std_m: float
    range_m: float
    """The median over the clicks."""

    @property
    def median_px(self) -> float:
        return float(np.nanmedian(self.errors_px))

    @property
    def cost(self) -> float:
        return float(np.nanmean(np.log1p((self.errors_px / _OUTLIER_PX) ** 2)) * len(self.errors_px) * _OUTLIER_PX**2)


@dataclass(frozen=True, eq=False)
class Clicks:
    """Clicked pixels (N, 2), their video timestamps (N,), and a batch of N cameras."""

    times_s: FloatArray
    pixels: FloatArray
    cameras: Camera


def align_log(log: FlightLog, clicks: Clicks, offset_s: float | None, max_residual_px: float) -> Alignment:
    """Return the unique alignment of `log` and `clicks` with a median residual within `max_residual_px`, or raise.

    An approximate `offset_s` narrows the search.
    """
    alignments = [
        alignment
        for start_s in _find_candidate_offsets(log, clicks, offset_s)
        for alignment in _refine_offset(log, clicks, start_s)
    ]
    alignments.sort(key=lambda alignment: alignment.cost)
    best = alignments[0] if alignments else None
    if best is None or best.median_px > max_residual_px:
        residual_note = (
            "" if best is None else f" The best leaves a median of {best.median_px:.1f} px (--max-residual-px)."
        )
        raise LAA3DError(
            f"No camera and clock offset explain the clicks with {log.name}.{residual_note} "
            "Check that the camera stood still, "
            "that its field of view and the log's units are right, and that the log spans the clicked frames."
        )
    if not best.position_std_m < _MAX_RELATIVE_POSITION_STD * best.range_m:
        raise LAA3DError(
            f"The clicks do not fix the camera, as on a straight line or a steady circle. {_MORE_CLICKS_HINT}"
        )
    for other in alignments[1:]:
        distance_m = norm(other.world_T_camera.translation - best.world_T_camera.translation)
        differs = (
            abs(other.offset_s - best.offset_s) > max(1, 4 * best.offset_std_s)
            or distance_m > 3 * _MAX_RELATIVE_POSITION_STD * best.range_m
        )
        if differs and other.cost - best.cost < 9 * max(1, best.median_px) ** 2:
            raise LAA3DError(
                f"The clicks fit two cameras about equally well, at clock offsets of {best.offset_s:.2f} s and "
                f"{other.offset_s:.2f} s. {_MORE_CLICKS_HINT} Or give the rough offset with --offset-s (offset_s=)."
            )
    return best


def _has_enough_coverage(covered: BoolArray) -> BoolArray:
    return np.asarray(covered.sum(axis=-1) >= max(MIN_CLICKS, _MIN_COVERED_FRACTION * covered.shape[-1]))


def _find_candidate_offsets(log: FlightLog, clicks: Clicks, near_s: float | None) -> FloatArray:
    """Return the offsets at the lowest local minima of the PnP error."""
    first_s, last_s = log.times_s[0] - clicks.times_s.max(), log.times_s[-1] - clicks.times_s.min()
    if near_s is not None:
        first_s, last_s = near_s - OFFSET_SEARCH_RADIUS_S, near_s + OFFSET_SEARCH_RADIUS_S
    if not (last_s - first_s) / _STEP_S < _MAX_OFFSETS:
        raise LAA3DError(
            f"{log.name} lasts {np.ptp(log.times_s) / 3600:,.0f} hours. If its times are not seconds, name the column "
            "time_ms, time_us or time_ns. Otherwise give the rough offset with --offset-s (offset_s=)."
        )
    offsets_s = np.arange(first_s, last_s + _STEP_S, _STEP_S)
    times_s = offsets_s[:, None] + clicks.times_s
    covered, image_points = log.is_covered(times_s), clicks.cameras.back_project(clicks.pixels)[:, :2]
    positions, pnp_errors = log.interpolate_positions(times_s), np.full(len(offsets_s), np.inf)
    for index in show_progress(np.flatnonzero(_has_enough_coverage(covered)), "Trying clock offsets", unit="offset"):
        points, target_points = positions[index, covered[index]], image_points[covered[index]]
        with suppress(cv2.error):  # as where the aircraft stood still
            *_, errors = cv2.solvePnPGeneric(
                points - points[0], target_points, np.eye(3), None, flags=cv2.SOLVEPNP_SQPNP
            )
            pnp_errors[index] = np.inf if errors is None else errors.min(initial=np.inf)
    padded_errors = np.pad(pnp_errors, 1, constant_values=np.inf)
    local_minima = np.flatnonzero((pnp_errors < padded_errors[:-2]) & (pnp_errors <= padded_errors[2:]))
    local_minima = local_minima[
        pnp_errors[local_minima] <= 4 * pnp_errors.min() + 4 * _OUTLIER_PX / np.mean(clicks.cameras.fx)
    ]
    return offsets_s[local_minima[np.argsort(pnp_errors[local_minima])[:_MAX_REFINED_OFFSETS]]]


def _refine_offset(log: FlightLog, clicks: Clicks, start_s: float) -> list[Alignment]:
    used = log.is_covered(clicks.times_s + start_s)
    try:
        points = log.interpolate_positions(clicks.times_s[used] + start_s)
        poses = pnp_candidates(points, clicks.pixels[used], clicks.cameras.take(used))[:2]
    except LAA3DError:  # on one line
        return []
    alignments = (_optimize_alignment(log, clicks, pose.camera_T_body.inverse(), start_s) for pose in poses)
    return [alignment for alignment in alignments if alignment is not None]


def _optimize_alignment(log: FlightLog, clicks: Clicks, start: Transform, start_s: float) -> Alignment | None:
    """Optimize a step (..., 7) of camera rotation, camera translation and clock offset."""

    def get_pose(step: FloatArray) -> Transform:
        rotation = stack_components(2, *split_components(step[..., :3]))
        return Transform(rotations.multiply(start.rotation, rotation), start.translation + step[..., 3:6])

    def get_points_cam(step: FloatArray) -> FloatArray:
        return (
            get_pose(step[..., None, :])
            .inverse()
            .apply(log.interpolate_positions(clicks.times_s + start_s + step[..., 6:]))
        )

    def compute_residuals(step: FloatArray) -> FloatArray:
        residuals_px = np.nan_to_num(clicks.cameras.project(get_points_cam(step)) - clicks.pixels, nan=1e4)
        return residuals_px[..., used, :].reshape(*step.shape[:-1], -1)

    def compute_jacobian(step: FloatArray) -> FloatArray:
        forward, backward = compute_residuals(
            step + np.stack([np.diag(_FINITE_DIFFERENCE_STEPS), -np.diag(_FINITE_DIFFERENCE_STEPS)])
        )
        return (forward - backward).T / (2 * _FINITE_DIFFERENCE_STEPS)

    step = np.zeros(7)
    for loss in ("soft_l1", "cauchy"):  # soft L1 finds the basin; Cauchy downweights outliers
        used = log.is_covered(clicks.times_s + start_s + step[6])
        if not _has_enough_coverage(used):
            return None
        step = least_squares(
            compute_residuals, step, compute_jacobian, loss=loss, f_scale=_OUTLIER_PX, x_scale="jac", max_nfev=30
        ).x
    errors_px = np.full(len(used), np.nan)
    errors_px[used] = norm(compute_residuals(step).reshape(-1, 2))
    _, singular_values, directions = np.linalg.svd(compute_jacobian(step), full_matrices=False)
    stds = max(1.0, float(np.median(errors_px[used]))) * norm(directions.T / np.maximum(singular_values, 1e-12))
    range_m = float(np.median(norm(get_points_cam(step)[used])))
    return Alignment(
        get_pose(step), float(start_s + step[6]), errors_px, float(stds[6]), float(norm(stds[3:6])), range_m
    )
