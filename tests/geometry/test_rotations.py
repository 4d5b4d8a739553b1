import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.transform import Rotation, Slerp

from laa3d_devkit import LAA3DError, Transform
from laa3d_devkit.geometry import (
    angle_between_deg,
    interpolate_poses,
    matrix_to_quaternion,
    quaternion_to_matrix,
    quaternion_to_yaw_pitch_roll_deg,
    rotations,
    slerp,
    yaw_pitch_roll_deg_to_quaternion,
)

A, B = (rotations.normalize(np.random.default_rng(seed).normal(size=(200, 4))) for seed in (0, 1))


def to_scipy_rotation(wxyz):
    return Rotation.from_quat(np.roll(wxyz, -1, axis=-1))


def test_matrices_products_and_angles_equal_scipys():
    assert_allclose(quaternion_to_matrix(A), to_scipy_rotation(A).as_matrix(), atol=1e-12)
    product = quaternion_to_matrix(rotations.multiply(A, B))
    assert_allclose(product, (to_scipy_rotation(A) * to_scipy_rotation(B)).as_matrix(), atol=1e-12)
    assert_allclose(
        angle_between_deg(A, B), np.degrees((to_scipy_rotation(A).inv() * to_scipy_rotation(B)).magnitude())
    )
    assert_allclose(angle_between_deg(matrix_to_quaternion(quaternion_to_matrix(A)), A), 0, atol=1e-9)
    xyz = to_scipy_rotation(A).as_euler("xyz")
    assert_allclose(angle_between_deg(rotations.xyz_rad_to_quaternion(xyz), A), 0, atol=1e-9)


def test_zero_angles_are_a_level_aircraft_flying_away():
    assert_allclose(yaw_pitch_roll_deg_to_quaternion([0, 0, 0]), [0.5, 0.5, -0.5, 0.5])


def test_positive_angles_are_nose_right_nose_up_and_right_side_down():
    yawed, pitched, rolled = quaternion_to_matrix(yaw_pitch_roll_deg_to_quaternion(10 * np.eye(3)))
    sine = np.sin(np.radians(10))
    assert yawed[0, 0] == pytest.approx(sine)
    assert pitched[1, 0] == pytest.approx(-sine)
    assert rolled[1, 1] == pytest.approx(-sine)  # the left side rises


def test_pilot_angles_apply_in_the_order_yaw_pitch_roll():
    nose_right_down_in_camera = Rotation.from_euler("YXZ", [40, 20, 10], degrees=True).as_matrix()
    expected = nose_right_down_in_camera[:, [2, 0, 1]] * [1, -1, -1]
    assert_allclose(quaternion_to_matrix(yaw_pitch_roll_deg_to_quaternion([40, 20, 10])), expected, atol=1e-12)


@pytest.mark.parametrize("sign", [1, -1])
def test_pilot_angles_round_trip(sign):
    quaternion = sign * yaw_pitch_roll_deg_to_quaternion([40, 20, 10])
    assert_allclose(quaternion_to_yaw_pitch_roll_deg(quaternion), [40, 20, 10])
    back = yaw_pitch_roll_deg_to_quaternion(quaternion_to_yaw_pitch_roll_deg(sign * A))
    assert_allclose(angle_between_deg(back, A), 0, atol=1e-9)


@pytest.mark.parametrize(("pitch", "yaw"), [(90, 30), (-90, 50)])
def test_roll_is_zero_in_gimbal_lock(pitch, yaw):
    quaternion = yaw_pitch_roll_deg_to_quaternion([40, pitch, 10])
    angles = quaternion_to_yaw_pitch_roll_deg(quaternion)
    assert_allclose(angles, [yaw, pitch, 0], atol=1e-9)
    assert angle_between_deg(yaw_pitch_roll_deg_to_quaternion(angles), quaternion) < 1e-6


def test_slerp_equals_scipys():
    for a, b in zip(A[:20], B[:20], strict=True):
        expected = Slerp([0, 1], to_scipy_rotation(np.array([a, b])))([0, 0.3, 1]).as_matrix()
        assert_allclose(quaternion_to_matrix(slerp(a, b, [0, 0.3, 1])), expected, atol=1e-9)
    assert_allclose(slerp(A, -A, 0.5), A)


def test_transforms_equal_their_matrices():
    rng = np.random.default_rng(2)
    a_T_b, b_T_c = Transform(A, rng.normal(size=(200, 3))), Transform(B, rng.normal(size=(200, 3)))
    points = rng.normal(size=(200, 3))
    assert_allclose((a_T_b @ b_T_c).matrix, a_T_b.matrix @ b_T_c.matrix, atol=1e-12)
    assert_allclose(a_T_b.inverse().matrix, np.linalg.inv(a_T_b.matrix), atol=1e-12)
    assert_allclose(a_T_b.apply(points), to_scipy_rotation(A).apply(points) + a_T_b.translation, atol=1e-12)
    assert_allclose(Transform.from_matrix(a_T_b.matrix).matrix, a_T_b.matrix, atol=1e-12)


def test_poses_are_interpolated_but_not_extrapolated():
    turns = yaw_pitch_roll_deg_to_quaternion([[170, 0, 0], [-170, 0, 0], [-170, 0, 0]])
    poses = Transform(turns, [[0, 0, 0], [4, 0, 0], [4, 8, 0]])
    between = interpolate_poses([0, 2, 3], poses, [0, 0.5, 2.5])
    assert_allclose(between.translation, [[0, 0, 0], [1, 0, 0], [4, 4, 0]])
    assert_allclose(quaternion_to_yaw_pitch_roll_deg(between.rotation)[:, 0], [170, 175, -170])
    with pytest.raises(LAA3DError, match="extrapolated"):
        interpolate_poses([0, 2, 3], poses, [3.1])


def test_invalid_rotations_raise():
    with pytest.raises(LAA3DError, match="determinant"):
        matrix_to_quaternion(np.diag([1, 1, -1]))
    with pytest.raises(LAA3DError, match="length 0"):
        Transform([0, 0, 0, 0])
