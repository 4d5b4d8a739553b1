"""Perspective-n-Point (PnP): estimate the pose of a known shape from the pixels of four or more of its points.

A small or planar shape has a two-fold tilt ambiguity, on which closed-form solvers pick one pose or fail. This solver
minimizes the reprojection error from 24 initial rotations in parallel, and keeps every local minimum.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import ArrayLike

from laa3d_devkit.errors import LAA3DError
from laa3d_devkit.geometry import rotations
from laa3d_devkit.geometry.camera import Camera
from laa3d_devkit.geometry.transform import Transform
from laa3d_devkit.geometry.vectors import as_vectors, norm, stack_components
from laa3d_devkit.utils.typing import FloatArray

MIN_POINT_COUNT = 4

_MAX_ITERATIONS = 100
_SAME_POSE_DEG = 5.0
_COLLINEARITY_TOLERANCE = 1e-6  # ratio of the second singular value to the first


@dataclass(frozen=True, eq=False)
class PoseFit:
    """A pose at a local minimum of the reprojection error."""

    camera_T_body: Transform
    errors_px: FloatArray
    """(N,): weighted reprojection error of each point."""
    range_std_m_per_px: float
    """Standard deviation of the range for 1 px of noise per pixel coordinate, assuming the shape's size is exact."""

    @property
    def rms_px(self) -> float:
        """The root mean square of `errors_px`."""
        return float(np.sqrt(np.mean(self.errors_px**2)))


def solve_pnp(points_body: ArrayLike, pixels: ArrayLike, camera: Camera, weights: ArrayLike | None = None) -> PoseFit:
    """Estimate the pose with the minimum reprojection error.

    Args:
        points_body: (N, 3) points in body coordinates, in meters.
        pixels: (N, 2) observed image positions.
        camera: The intrinsics, including lens distortion.
        weights: (N,) factors for the errors: the inverse of each pixel's standard deviation.

    Raises:
        LAA3DError: If there are fewer than four points, the points are collinear, or the pixels coincide.
    """
    return pnp_candidates(points_body, pixels, camera, weights)[0]


def pnp_candidates(
    points_body: ArrayLike, pixels: ArrayLike, camera: Camera, weights: ArrayLike | None = None
) -> list[PoseFit]:
    """Return all distinct local minima, best first.

    See `solve_pnp` for `points_body`, `pixels`, `camera` and `weights`.
    """
    problem = _PnpProblem.from_points(points_body, pixels, camera, weights)
    rotation, translation = problem.optimize(*problem.get_initial_poses())
    residuals, jacobian = problem.linearize(rotation, translation)
    order = np.argsort((residuals**2).sum(axis=1))
    is_same_pose = rotations.angle_between_deg(rotation[order, None], rotation[order]) < _SAME_POSE_DEG
    return [
        problem.build_fit(rotation[i], translation[i], residuals[i], jacobian[i])
        for i in order[~np.tril(is_same_pose, -1).any(1)]
    ]


@cache
def _build_initial_rotations() -> FloatArray:
    """Return the (24, 4) rotations of a cube. Every rotation is within 63 degrees of one of them."""
    grid = np.stack(np.meshgrid(*[[-1.0, 0.0, 1.0]] * 4, indexing="ij"), axis=-1).reshape(-1, 4)[41:]  # one of each +-q
    return rotations.normalize(grid[np.count_nonzero(grid, axis=1) != 3])


@dataclass(frozen=True, eq=False)
class _PnpProblem:
    """A step has six parameters: a rotation in camera coordinates, a shift on the plane z = 1, and the log depth."""

    centroid: FloatArray
    points: FloatArray
    """(N, 3), relative to `centroid`."""
    normalized_pixels: FloatArray
    """(N, 2): the pixels on the plane z = 1."""
    pixel_jacobian: FloatArray
    """(N, 2, 2): weighted derivative of the pixel position with respect to the position on that plane."""

    @classmethod
    def from_points(
        cls, points_body: ArrayLike, pixels: ArrayLike, camera: Camera, weights: ArrayLike | None
    ) -> _PnpProblem:
        points = as_vectors(points_body, 3, "Points").reshape(-1, 3)
        observed_px = as_vectors(pixels, 2, "Pixels").reshape(-1, 2)
        weight = np.ones(len(points)) if weights is None else np.asarray(weights, np.float64)
        if not len(observed_px) == len(points) >= MIN_POINT_COUNT or weight.shape != (len(points),):
            raise LAA3DError(f"A pose needs {MIN_POINT_COUNT} or more points, with one pixel (and weight) for each.")
        if not (
            np.isfinite(points).all() and np.isfinite(observed_px).all() and np.all((weight > 0) & (weight < np.inf))
        ):
            raise LAA3DError("A pose needs finite points and pixels, and positive weights. Leave the others out.")
        centroid = points.mean(axis=0)
        first_singular_value, second_singular_value, _ = np.linalg.svd(points - centroid, compute_uv=False)
        if (
            second_singular_value <= _COLLINEARITY_TOLERANCE * first_singular_value
            or np.ptp(observed_px, axis=0).max() < _COLLINEARITY_TOLERANCE
        ):
            raise LAA3DError(
                "Points on one line, or pixels in one spot, fix no pose. Add a point away from the others."
            )
        unprojected = camera.back_project(observed_px)
        offsets = 1e-6 * np.eye(3)[:2, None]
        derivatives = (camera.project(unprojected + offsets) - camera.project(unprojected - offsets)) / 2e-6
        return cls(
            centroid, points - centroid, unprojected[:, :2], derivatives.transpose(1, 2, 0) * weight[:, None, None]
        )

    def get_initial_poses(self) -> tuple[FloatArray, FloatArray]:
        center, radii = self.normalized_pixels.mean(axis=0), norm(self.points)
        depth_m = max(radii.mean() / norm(self.normalized_pixels - center).mean(), 1.2 * radii.max())
        return _build_initial_rotations().copy(), np.tile(np.append(center, 1) * depth_m, (24, 1))

    def linearize(self, rotation: FloatArray, translation: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return the residuals (S, 2N), NaN behind the camera, and their Jacobian (S, 2N, 6)."""
        rotated_points = self.points @ rotations.quaternion_to_batch_last_matrix(rotation).T
        a, b, c = rotated_points.transpose(2, 0, 1)
        tx, ty, tz = translation.T[..., None]
        inverse_depth = 1 / np.where(c + tz > 0, c + tz, np.nan)
        x, y = (a + tx) * inverse_depth, (b + ty) * inverse_depth
        jacobian_and_residuals = stack_components(
            *(-x * b, c + x * a, -b, tz, 0, tx - x * tz, a + tx - self.normalized_pixels[:, 0] * (c + tz)),
            *(-c - y * b, y * a, a, 0, tz, ty - y * tz, b + ty - self.normalized_pixels[:, 1] * (c + tz)),
        )
        scaled = (
            self.pixel_jacobian @ (jacobian_and_residuals * inverse_depth[..., None]).reshape(*a.shape, 2, 7)
        ).reshape(len(a), -1, 7)
        return scaled[..., 6], scaled[..., :6]

    def optimize(self, rotation: FloatArray, translation: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Run Levenberg-Marquardt from all initial poses in parallel, and return those that converge."""
        residuals, jacobian = self.linearize(rotation, translation)
        cost, damping = (residuals**2).sum(axis=1), np.full(len(rotation), 0.1)
        has_converged = np.zeros(len(rotation), bool)
        for _ in range(_MAX_ITERATIONS):
            normal = jacobian.transpose(0, 2, 1) @ jacobian
            # A planar shape facing the camera has a zero gradient in its tilt, so damp all rotation axes equally.
            scale = np.einsum("sii->si", normal).copy()
            scale[:, :3] = scale[:, :3].mean(axis=1, keepdims=True)
            damped = normal + (damping[:, None] * scale)[..., None] * np.eye(6)
            step = -np.linalg.solve(damped, jacobian.transpose(0, 2, 1) @ residuals[..., None])[..., 0]
            new_rotation = rotations.normalize(rotations.multiply(stack_components(2.0, *step[:, :3].T), rotation))
            shifted = translation + stack_components(step[:, 3], step[:, 4], 0) * translation[:, 2:]
            new_translation = shifted * np.exp(step[:, 5:].clip(-1, 1))
            new_residuals, new_jacobian = self.linearize(new_rotation, new_translation)
            new_cost = (new_residuals**2).sum(axis=1)
            is_better = new_cost < cost
            has_converged |= np.abs(cost - new_cost) <= 1e-7 * cost + 1e-18
            rotation[is_better], translation[is_better], cost[is_better] = (
                new_rotation[is_better],
                new_translation[is_better],
                new_cost[is_better],
            )
            residuals[is_better], jacobian[is_better] = new_residuals[is_better], new_jacobian[is_better]
            damping = (damping * np.where(is_better, 0.25, 5)).clip(1e-9, 1e9)
            if has_converged.all():
                break
        has_converged[cost.argmin()] = True
        return rotation[has_converged], translation[has_converged]

    def build_fit(
        self, rotation: FloatArray, translation: FloatArray, residuals: FloatArray, jacobian: FloatArray
    ) -> PoseFit:
        offset = rotations.rotate(rotation, self.centroid)
        origin = translation - offset
        ray = origin / max(float(norm(origin)), 1e-12)
        range_gradient = np.array([*np.cross(ray, offset), *(ray[:2] * translation[2]), ray @ translation])
        range_std_m = float(norm(range_gradient @ np.linalg.pinv(jacobian, 1e-12)))
        return PoseFit(Transform(rotation, origin), norm(residuals.reshape(-1, 2)), range_std_m)
