import cv2
import numpy as np
import pytest
from scipy.optimize import least_squares
from scipy.spatial.transform import Rotation

from laa3d_devkit import Camera, LAA3DError
from laa3d_devkit.geometry import pnp_candidates, solve_pnp

CAMERA = Camera(1500, 1520, 950, 560, 1920, 1080, (-0.23, 0.15, -0.001, 0.002, -0.05))


def project_points(points, pose):
    return cv2.projectPoints(points, pose[:3], pose[3:], CAMERA.K, np.array(CAMERA.distortion))[0][:, 0]


def make_scene(rng, count, flat, range_m):
    points = rng.uniform(-1, 1, (count, 3)) * [1, 1, 0 if flat else 0.4] + [0.3, 0, 0.2]
    center = np.array([*rng.uniform(-0.25, 0.25, 2), 1]) * range_m
    return points, np.append(Rotation.from_quat(rng.normal(size=4)).as_rotvec(), center)


@pytest.mark.parametrize("range_m", [5, 60, 1000])
@pytest.mark.parametrize("flat", [False, True])
def test_exact_pixels_give_the_true_pose(flat, range_m):
    rng = np.random.default_rng(0)
    for count in (4, 4, 4, 5, 9):
        points, pose = make_scene(rng, count, flat, range_m)
        found = solve_pnp(points, project_points(points, pose), CAMERA).camera_T_body
        np.testing.assert_allclose(found.translation, pose[3:], atol=1e-5 * range_m)
        np.testing.assert_allclose(found.matrix[:3, :3], Rotation.from_rotvec(pose[:3]).as_matrix(), atol=1e-4)


@pytest.mark.parametrize("flat", [False, True])
def test_pnp_matches_scipy_on_noisy_pixels(flat):
    rng = np.random.default_rng(1)
    for _ in range(20):
        points, pose = make_scene(rng, rng.integers(4, 9), flat, rng.choice([6, 30, 200]))
        pixels, weights = (
            project_points(points, pose) + rng.normal(size=(len(points), 2)),
            rng.uniform(0.5, 2, len(points)),
        )
        best = least_squares(lambda p: ((project_points(points, p) - pixels) * weights[:, None]).ravel(), pose)  # noqa: B023
        assert (solve_pnp(points, pixels, CAMERA, weights).errors_px ** 2).sum() <= 2 * best.cost * 1.005 + 1e-6


def test_range_std_matches_repeated_fits():
    rng = np.random.default_rng(2)
    points, pose = make_scene(rng, 8, False, 30)
    fits = [solve_pnp(points, project_points(points, pose) + rng.normal(size=(8, 2)), CAMERA) for _ in range(120)]
    spread_m = np.std([np.linalg.norm(fit.camera_T_body.translation) for fit in fits])
    assert solve_pnp(points, project_points(points, pose), CAMERA).range_std_m_per_px == pytest.approx(
        spread_m, rel=0.2
    )


def test_pnp_finds_two_poses_for_distant_planar_shape():
    square = np.array([[1, 1, 0], [1, -1, 0], [-1, -1, 0], [-1, 1, 0.0]])
    first, second = pnp_candidates(square, project_points(square, np.array([0.6, 0, 0, 0, 0, 200])), CAMERA)[:2]
    assert first.rms_px < 1e-6 < second.rms_px < 0.1
    tilts = [Rotation.from_matrix(fit.camera_T_body.matrix[:3, :3]).as_rotvec()[0] for fit in (first, second)]
    np.testing.assert_allclose(tilts, [0.6, -0.6], atol=0.01)


@pytest.mark.parametrize(
    ("points", "pixels", "message"),
    [
        (np.eye(3), np.eye(3)[:, :2], "4 or more"),
        (np.outer(range(4), [1, 2, 3]), np.eye(4)[:, :2], "one line"),
        (np.eye(4)[:, :3], np.ones((4, 2)), "one spot"),
        (np.eye(4)[:, :3], np.full((4, 2), np.nan), "finite"),
    ],
)
def test_degenerate_points_raise(points, pixels, message):
    with pytest.raises(LAA3DError, match=message):
        solve_pnp(points, pixels, CAMERA)
