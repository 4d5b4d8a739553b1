import json

import cv2
import numpy as np
import pytest
from numpy.testing import assert_allclose

from laa3d_devkit import Camera, LAA3DError, Transform

LENS = (-0.2306, 0.1497, -0.0009, -0.0008, -0.0522)
CAMERA = Camera(1979.4, 1979.1, 976.8, 533.9, 1920, 1080, LENS)
POINTS = np.random.default_rng(0).uniform([-8, -5, 18], [8, 5, 40], (300, 3))


def test_projection_equals_opencvs():
    expected = cv2.projectPoints(POINTS, np.zeros(3), np.zeros(3), CAMERA.K, np.array(LENS))[0][:, 0]
    assert_allclose(CAMERA.project(POINTS), expected, atol=1e-8)


@pytest.mark.parametrize("lens", [None, LENS, (0.9, 0.5, 0.01, 0.01, 0.2), (-0.45, 0, 0, 0)])
def test_back_projection_undoes_projection(lens):
    camera = Camera(1000, 1100, 900, 500, 1920, 1080, lens, skew=0.4)
    assert_allclose(camera.back_project(camera.project(POINTS), POINTS[:, 2]), POINTS, atol=1e-7)


def test_project_gives_nan_behind_camera():
    assert np.isnan(CAMERA.project([[0, 0, -5], [1, 1, 0]])).all()
    assert CAMERA.sees([[0, 0, -5], [0, 0, 5], [50, 0, 5]]).tolist() == [False, True, False]


def test_barrel_distortion_does_not_fold_far_points_back():
    camera = Camera(1000, 1000, 960, 640, 1920, 1280, (-0.4, 0, 0, 0, 0))
    x = np.linspace(0, 50, 2000)
    u = camera.project(np.stack([x, 0 * x, 0 * x + 1], axis=1))[:, 0]
    assert (np.diff(u) > 0).all()
    assert not camera.sees([1.58, 0, 1])  # the bare polynomial puts this point at the center


def test_halving_then_mirroring():
    camera = Camera(1000, 1000, 900, 640, 1920, 1280).resize(960, 640).mirror()
    assert (camera.fx, camera.cx) == (500, 510)
    assert_allclose(camera.project([-2, 1, 20]), [460, 345])


def test_resize_crop_and_mirror_move_pixels_as_they_move_the_image():
    camera = Camera(1000, 1100, 900, 500, 1920, 1080, LENS, skew=3.0)
    pixels = camera.project(POINTS)
    assert_allclose(camera.resize(480, 540).project(POINTS), pixels * [0.25, 0.5])
    assert_allclose(camera.crop(100, -20, 64, 64).project(POINTS), pixels - [100, -20])
    assert_allclose(camera.mirror().project(POINTS * [-1, 1, 1]), pixels * [-1, 1] + [1920, 0])
    assert camera.mirror().mirror() == camera


def test_fields_of_view():
    camera = Camera.from_fov(1280, 720, hfov_deg=90)
    assert camera.fx == pytest.approx(640)
    assert camera.vfov_deg == pytest.approx(np.degrees(2 * np.arctan(360 / 640)))
    assert Camera.from_fov(1280, 720, dfov_deg=84).dfov_deg == pytest.approx(84)


def test_batch_projects_each_point_with_matching_camera():
    focal = np.array([500.0, 1000.0])
    cameras = Camera(focal, focal, 640, 360, 1280, 720)
    assert_allclose(cameras.project([[1, 0, 10], [1, 0, 10]])[:, 0], [690, 740])


def test_invalid_cameras_raise():
    with pytest.raises(LAA3DError, match="fx"):
        Camera(0, 1, 1, 1, 10, 10)
    with pytest.raises(LAA3DError, match="K must be"):
        Camera.from_matrix(CAMERA.K.T, 1920, 1080)


def test_projection_matches_real_labels(real_data):
    directory = real_data / "eth-drone-tracking"
    calibration = json.loads((directory / "calibration/sony5100/sony5100.json").read_text())
    camera = Camera.from_matrix(calibration["K-matrix"], *calibration["resolution"], calibration["distCoeff"])
    matrix = np.c_[cv2.Rodrigues(np.array([0.854116, 1.33988, -1.723404]))[0], [-7.2357, 23.5254, 94.6165]]
    rtk = np.loadtxt(directory / "dataset3/trajectory/rtk.txt")
    labels = np.loadtxt(directory / "dataset3/detections/cam4.txt", skiprows=1)
    rows = 4.99992 * (labels[:, 0] / calibration["fps"] + 29.798)
    usable = labels[:, 1:].any(axis=1) & (rows <= len(rtk) - 1)
    points_world = np.stack([np.interp(rows[usable], np.arange(len(rtk)), axis) for axis in rtk.T], axis=1)
    pixels = camera.project(Transform.from_matrix(matrix).apply(points_world))
    errors_px = np.linalg.norm(pixels - labels[usable, 1:], axis=1)
    assert len(errors_px) > 12_000
    assert np.median(errors_px) < 1.2
