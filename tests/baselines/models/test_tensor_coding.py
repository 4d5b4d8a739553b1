import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from laa3d_baselines import coding
from laa3d_devkit import Camera, LAA3DError

CENTER_M = torch.tensor([[0, 0, 10], [-8, 3, 40], [20, -9, 55]], dtype=torch.float64)
ROTATION = torch.tensor(np.roll(Rotation.random(3, 0).as_quat(), 1, axis=1))


def test_encode_depth_matches_worked_value():
    K = torch.tensor([[1600.0, 0, 5], [0, 1024, 7], [0, 0, 1]])  # the geometric mean is 1280 = 2 x 640
    log_depth = coding.encode_depth(torch.tensor([100.0], dtype=torch.bfloat16), K)
    torch.testing.assert_close(log_depth.exp(), torch.tensor([50.0]))
    torch.testing.assert_close(coding.decode_depth(log_depth, K), torch.tensor([100.0]))


@pytest.mark.parametrize("distortion", [None, (-0.2, 0.05, 0.01, -0.02, 0)])
def test_center_coding_matches_camera(distortion):
    camera = Camera(700, 650, 300, 200, 640, 480, distortion, 4)
    K, coefficients = torch.tensor(camera.K).expand(3, 3, 3), distortion and torch.tensor([distortion] * 3, dtype=float)
    center_px = coding.encode_center(CENTER_M, K, coefficients)
    np.testing.assert_allclose(center_px, camera.project(CENTER_M.numpy()))
    torch.testing.assert_close(coding.decode_center(center_px, CENTER_M[:, 2], K, coefficients), CENTER_M)


def test_rotation_coding_matches_scipy():
    ray_R_body = coding.encode_rotation(ROTATION, CENTER_M)
    for center_m, rotation, actual in zip(CENTER_M.numpy(), ROTATION.numpy(), ray_R_body.numpy(), strict=True):
        ray_R_camera, _ = Rotation.align_vectors([[0, 0, 1]], [center_m])
        expected = ray_R_camera * Rotation.from_quat(np.roll(rotation, -1))
        assert (expected.inv() * Rotation.from_quat(np.roll(actual, -1))).magnitude() < 1e-9
    torch.testing.assert_close(coding.decode_rotation(3 * ray_R_body, CENTER_M), ROTATION)


def test_decoding_is_differentiable():
    K = torch.tensor(Camera(700, 650, 300, 200, 640, 480).K)

    def decode_pose(code):
        center_m = coding.decode_center(300 * code[:, :2], coding.decode_depth(code[:, 2], K), K)
        return center_m, coding.decode_rotation(code[:, 3:], center_m)

    assert torch.autograd.gradcheck(decode_pose, torch.cat([CENTER_M / 20, ROTATION], 1).requires_grad_())


def test_apply_nms_suppresses_within_class_and_keeps_first_of_ties():
    box2d = torch.tensor([[0, 0, 10, 10], [1, 0, 11, 10], [1, 0, 11, 10], [-90, -90, -80, -80]]).half()
    score = torch.tensor([0.5, 0.7, 0.7, 0.9]).half()
    assert coding.apply_nms(box2d, score).tolist() == [3, 1]
    assert coding.apply_nms(box2d, score, torch.tensor([0, 1, 1, 0])).tolist() == [3, 1, 0]
    assert coding.apply_nms(box2d[:0], score[:0]).tolist() == []


def test_codings_reject_invalid_shapes():
    with pytest.raises(LAA3DError, match=r"rotation must have the shape \(..., 4\)"):
        coding.encode_rotation(CENTER_M, CENTER_M)
    with pytest.raises(LAA3DError, match=r"center_px has the leading axes \(3,\), but depth_m has \(3, 1\)"):
        coding.decode_center(CENTER_M[:, :2], CENTER_M[:, 2:], torch.eye(3))
    with pytest.raises(LAA3DError, match="box2d, score and label"):
        coding.apply_nms(CENTER_M, CENTER_M[:, 0])


@pytest.mark.parametrize("shape", [(2, 1), (2, 2), (2, 2, 2), (2, 5), (3,)])
def test_codings_reject_leading_axes_that_differ_from_K(shape):
    K = torch.eye(3).expand(2, 3, 3)
    for function in (coding.encode_depth, coding.decode_depth):
        with pytest.raises(LAA3DError, match=r"but K has \(2,\)"):
            function(torch.ones(shape), K)
    with pytest.raises(LAA3DError, match=r"but K has \(2,\)"):
        coding.encode_center(torch.ones(*shape, 3), K)


def test_decode_depth_broadcasts_each_K_over_its_queries():
    K = torch.stack([torch.diag(torch.tensor([focal_px, focal_px, 1])) for focal_px in (640.0, 1280.0)])
    assert coding.decode_depth(torch.zeros(2, 2), K[:, None]).tolist() == [[1, 1], [2, 2]]
    assert coding.decode_depth(torch.zeros(0), K[0]).tolist() == []
    with pytest.raises(LAA3DError, match="K must be a tensor"):
        coding.decode_depth(torch.zeros(2), K.numpy())
