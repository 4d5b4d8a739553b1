"""Fisheye footage and COLMAP models of sampled frames."""

import json

import cv2
import numpy as np
import pytest

from laa3d_baselines.data.sources import open_media_source
from laa3d_devkit import LAA3DError
from laa3d_devkit.formats.calibration.loader import load_calibration
from laa3d_devkit.labeling import ingest
from laa3d_devkit.media import write_image, write_video

pytest.importorskip("pycolmap")

K, FISHEYE = np.array([[70, 0, 79.5], [0, 70, 59.5], [0, 0, 1]]), np.array([-0.05, 0.02, -0.01, 0.002])
TARGET = np.array([8.0, -5, 10])


def write_colmap_model(directory, camera, image_numbers):
    """Image n is at x = n."""
    directory.mkdir()
    (directory / "cameras.txt").write_text(f"1 {camera}\n")
    (directory / "images.txt").write_text("".join(f"{n + 1} 1 0 0 0 {-n} 0 0 1 {n:04d}.jpg\n\n" for n in image_numbers))
    (directory / "points3D.txt").touch()
    return directory


def locate_target(image):
    weights = np.clip(image[..., 1] - 60.0, 0, None)
    return np.array([np.sum(weights * axis) for axis in np.indices(weights.shape)[::-1]]) / weights.sum() + 0.5


@pytest.fixture
def fisheye_directory(tmp_path):
    column, row = cv2.fisheye.projectPoints(TARGET[None, None], np.zeros(3), np.zeros(3), K, FISHEYE)[0].ravel()
    rows, columns = np.indices((120, 160))
    image = (255 * np.exp(-((columns - column) ** 2 + (rows - row) ** 2) / 4)).astype(np.uint8)
    write_video(tmp_path / "clip.mp4", [image] * 2, 10)
    write_image(tmp_path / "frame.png", image)
    document = {"K": K.tolist(), "D": FISHEYE.tolist(), "distortion_model": "equidistant"}
    (tmp_path / "lens.json").write_text(json.dumps(document))
    write_colmap_model(
        tmp_path / "sparse", f"OPENCV_FISHEYE 320 240 140 140 160 120 {' '.join(map(str, FISHEYE))}", [0, 1]
    )
    return tmp_path


@pytest.mark.parametrize("camera", ["lens.json", "sparse"])
def test_ingest_undistorts_fisheye_frames(fisheye_directory, camera):
    root = fisheye_directory
    dataset = ingest(root / "clip.mp4", root / "dataset", camera=root / camera, cut_threshold=None)
    sample = dataset.get_sample(1)
    np.testing.assert_allclose(locate_target(sample.image), sample.camera.project(TARGET), atol=0.3)
    assert dataset.sequence[0].tags["camera"].endswith("undistorted")


@pytest.mark.parametrize("footage", ["clip.mp4", "frame.png"])
def test_prediction_source_undistorts_fisheye_frames(fisheye_directory, footage):
    source = open_media_source(
        fisheye_directory / footage, load_calibration(None, None, fisheye_directory / "lens.json")
    )
    frame = next(iter(source.frames))
    np.testing.assert_allclose(locate_target(frame.load_image(frame.camera)), frame.camera.project(TARGET), atol=0.3)


@pytest.fixture
def ingest_model(tmp_path):
    write_video(tmp_path / "clip.mp4", [np.zeros((48, 64, 3), np.uint8)] * 20, 10)

    def run_ingest(image_numbers, camera="PINHOLE 64 48 90 90 32 24", **options):
        model = write_colmap_model(tmp_path / "sparse", camera, image_numbers)
        options |= {"camera": model, "metric_poses": True, "cut_threshold": None}
        return ingest(tmp_path / "clip.mp4", tmp_path / "dataset", **options)

    return run_ingest


@pytest.mark.parametrize(
    ("image_numbers", "options", "expected_x"),
    [
        (range(1, 6), {"colmap_step": 4}, 3),
        (range(1, 4), {"colmap_step": 4, "colmap_start": 1}, 3),
        (range(8), {"colmap_step": 8 / 3}, 3),
        (range(10), {"colmap_step": 1}, 8),
        (range(20), {}, 8),
        (range(1, 21), {}, 9),
        ([0, 5, 10], {}, 8),
    ],
)
def test_colmap_poses_map_to_frames(ingest_model, image_numbers, options, expected_x):
    assert ingest_model(image_numbers, **options).frame[8].world_T_camera.translation[0] == pytest.approx(expected_x)


@pytest.mark.parametrize(
    ("image_numbers", "options", "message"),
    [
        (range(1, 6), {}, "numbered 1 to 5.*--colmap-step.*15 frames will then have no pose"),
        (range(1, 20), {}, "--colmap-start"),
        (range(1, 6), {"colmap_step": 5}, "outside"),
        (range(1, 6), {"colmap_step": 0}, "1 or more"),
    ],
)
def test_colmap_rejects_ambiguous_image_numbers(ingest_model, image_numbers, options, message):
    with pytest.raises(LAA3DError, match=message):
        ingest_model(image_numbers, **options)


def test_colmap_rational_camera_matches_opencv(ingest_model):
    camera = ingest_model([0, 19], "FULL_OPENCV 64 48 90 90 32 24 0.4 0.1 0 0 0 0.7 0.15 0").frame[3].camera
    point, coefficients = np.array([[3.0, 2, 10]]), np.array([0.4, 0.1, 0, 0, 0, 0.7, 0.15, 0])
    expected = cv2.projectPoints(point, np.zeros(3), np.zeros(3), camera.K, coefficients)[0][0]
    np.testing.assert_allclose(camera.project(point), expected, atol=0.01)
