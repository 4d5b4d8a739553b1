"""Calibration files in the layouts of common tools, checked against OpenCV's projections."""

import json

import cv2
import numpy as np
import pytest

from laa3d_devkit import Camera, LAA3DError
from laa3d_devkit.formats.calibration.loader import load_calibration

pytest.importorskip("yaml")

K = np.array([[300, 0, 159.5], [0, 310, 119.5], [0, 0, 1]])
RADTAN = [-0.2, 0.05, 0.001, -0.002]
FISHEYE = [-0.05, 0.02, -0.01, 0.002]
EXPECTED = Camera(300, 310, 160, 120, 320, 240, RADTAN)
ROWS, FLAT = K.tolist(), K.ravel().tolist()
KALIBR = "{name}:\n  camera_model: pinhole\n  intrinsics: [{fx}, 310, 159.5, 119.5]\n  resolution: [320, 240]\n"
KALIBR += "  distortion_model: {model}\n  distortion_coeffs: {coefficients}\n  rostopic: /image_raw\n"
NAMED = dict(zip(("k1", "k2", "p1", "p2"), RADTAN, strict=True))
SCALARS = {"fx": 300, "fy": 310, "cx": 159.5, "cy": 119.5}


def write_and_load_calibration(directory, name, content, selector=""):
    (directory / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return load_calibration(None, None, directory / (name + selector)).get_calibration(0, 320, 240, 1)


DOCUMENTS = {
    "kalibr.yaml": KALIBR.format(name="cam0", fx=300, model="radtan", coefficients=RADTAN),
    "ros.yaml": f"camera_matrix: {{rows: 3, cols: 3, data: {FLAT}}}\ndistortion_model: radtan\n"
    f"distortion_coefficients: {{data: {RADTAN}}}\nprojection_matrix: {{data: {[1] * 12}}}",
    "rostopic.yaml": f"header: {{seq: 1}}\nheight: 240\nwidth: 320\ndistortion_model: 'plumb_bob'\nD: {[*RADTAN, 0]}\n"
    f"K: {FLAT}\nR: {FLAT}\nP: {[1] * 12}\nroi: {{height: 0, width: 0}}\n---\n",
    "pyyaml.yaml": f"camera_matrix: {ROWS}\ndist_coeff: [{[*RADTAN, 0]}]\nrvecs: [[1, 2, 3]]",
    "tuple.yaml": f"mtx: {ROWS}\ndist: [{[*RADTAN, 0]}]\nimage_size: !!python/tuple [320, 240]",
    "euroc.yaml": f"%YAML:1.0\nsensor_type: camera\nT_BS: {{data: {[0] * 16}}}\nintrinsics: [300, 310, 159.5, 119.5]\n"
    f"camera_model: pinhole\ndistortion_model: radial-tangential\ndistortion_coefficients: {RADTAN}",
    "orb_slam.yaml": '%YAML:1.0\nCamera.type: "PinHole"\nCamera.width: 320\nCamera.height: 240\nViewer.ViewpointF: 5\n'
    + "".join(f"Camera1.{key}: {value}\n" for key, value in (SCALARS | NAMED).items()),
    "vins.yaml": f"model_type: PINHOLE\ndistortion_parameters: {NAMED}\nprojection_parameters: {SCALARS}",
    "nested.json": {"K-matrix": ROWS, "distCoeff": [*RADTAN, 0], "fps": 30, "resolution": [320, 240]},
    "groups.json": {
        "focal_length": {"fx": 300, "fy": 310},
        "principal_point": {"cx": 159.5, "cy": 119.5},
        "dist_coeffs": {"radial": {"k1": -0.2, "k2": 0.05}, "tangential": {"p1": 0.001, "p2": -0.002}},
        "image_size": {"width": 320, "height": 240},
    },
    "list.json": {"cameras": [{"intrinsics": SCALARS, "distortion": NAMED}], "board": {"width": 9, "height": 6}},
}


@pytest.mark.parametrize("name", DOCUMENTS)
def test_calibration_reads_common_layouts(tmp_path, name):
    calibration = write_and_load_calibration(tmp_path, name, DOCUMENTS[name])
    assert calibration.camera == EXPECTED and calibration.source_distortion is None


@pytest.mark.parametrize("suffix", ["xml", "yml", "json"])
@pytest.mark.parametrize(
    "keys", [("Camera_Matrix", "Distortion_Coefficients"), ("cameraMatrix", "distCoeffs"), ("M1", "D1"), ("K", "D")]
)
def test_calibration_reads_opencv_file_storage(tmp_path, suffix, keys):
    storage = cv2.FileStorage(str(tmp_path / f"a.{suffix}"), cv2.FILE_STORAGE_WRITE)
    for key, value in {"image_Width": 320, "image_Height": 240, "board_Width": 9, "fix_k1": 1, keys[0]: K}.items():
        storage.write(key, value)
    storage.write(keys[1], np.array([[*RADTAN, 0, 0, 0, 0]]))
    storage.write("image_points", np.ones((20, 54, 2)))
    storage.release()
    assert load_calibration(None, None, tmp_path / f"a.{suffix}")(0, 320, 240, 1) == EXPECTED


def test_calibration_requires_a_name_with_several_cameras(tmp_path):
    chain = KALIBR.format(name="cam0", fx=200, model="equidistant", coefficients=FISHEYE)
    chain += KALIBR.format(name="cam1", fx=300, model="radtan", coefficients=RADTAN)
    with pytest.raises(LAA3DError, match=r"cameras cam0, cam1.*a\.yaml#cam0"):
        write_and_load_calibration(tmp_path, "a.yaml", chain)
    assert write_and_load_calibration(tmp_path, "a.yaml", chain, "#cam1").camera == EXPECTED
    stereo = {"M1": [200, *FLAT[1:]], "D1": [0.3, 0, 0, 0, 0], "M2": FLAT, "D2": [*RADTAN, 0]}
    assert write_and_load_calibration(tmp_path, "a.json", stereo, "#2").camera == EXPECTED


@pytest.mark.parametrize("name", ["a.json", "a.csv"])
def test_rational_model_matches_opencv_without_undistortion(tmp_path, name):
    coefficients = [0.4, 0.1, 0.001, 0, 0, 0.7, 0.15, 0]
    table = f"fx,fy,cx,cy,k1,k2,p1,p2,k3,k4,k5,k6\n300,310,160,120,{','.join(map(str, coefficients))}"
    calibration = write_and_load_calibration(
        tmp_path, name, table if name == "a.csv" else {"K": ROWS, "D": coefficients}
    )
    points = np.random.default_rng(0).uniform([-0.55, -0.4, 1], [0.55, 0.4, 1], (200, 3))
    expected = cv2.projectPoints(points, np.zeros(3), np.zeros(3), K, np.array(coefficients))[0][:, 0] + 0.5
    assert calibration.source_distortion is None
    np.testing.assert_allclose(calibration.camera.project(points), expected, atol=0.1)


WIDE_K = np.array([[130, 0, 159.5], [0, 310, 119.5], [0, 0, 1]])
WIDE_DOCUMENTS = {
    "kalibr.yaml": KALIBR.format(name="cam0", fx=130, model="equidistant", coefficients=FISHEYE),
    "opencv.json": {"camera_matrix": WIDE_K.tolist(), "distortion_coefficients": FISHEYE, "fisheye_model": 1},
    "gyroflow.json": {"fisheye_params": {"camera_matrix": WIDE_K.tolist(), "distortion_coeffs": FISHEYE}},
    "camodocal.json": {
        "model_type": "KANNALA_BRANDT",
        "projection_parameters": dict(zip(("k2", "k3", "k4", "k5"), FISHEYE, strict=True))
        | {"mu": 130, "mv": 310, "u0": 159.5, "v0": 119.5},
    },
    "table.csv": f"fx,fy,cx,cy,k1,k2,k3,k4,distortion_model\n130,310,160,120,{','.join(map(str, FISHEYE))},fisheye",
    "prism.json": {"K": WIDE_K.tolist(), "D": [0.4, 0.1, 0, 0, 0, 0.7, 0.15, 0, 0.01, 0, 0.01, 0, 0.02, 0.01]},
}


@pytest.mark.parametrize("name", WIDE_DOCUMENTS)
def test_undistortion_matches_opencv(tmp_path, name):
    calibration = write_and_load_calibration(tmp_path, name, WIDE_DOCUMENTS[name])
    module, coefficients = (cv2, WIDE_DOCUMENTS[name]["D"]) if name == "prism.json" else (cv2.fisheye, FISHEYE)
    maps = module.initUndistortRectifyMap(WIDE_K, np.array(coefficients), np.eye(3), WIDE_K, (320, 240), cv2.CV_32FC1)
    image = cv2.resize(np.random.default_rng(0).integers(0, 256, (30, 40, 3), np.uint8), (320, 240))
    assert calibration.camera == Camera(130, 310, 160, 120, 320, 240)
    expected = cv2.remap(image, *maps, cv2.INTER_CUBIC)
    np.testing.assert_allclose(calibration.undistort_image(image)[4:-4, 4:-4], expected[4:-4, 4:-4], atol=2)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", {"K": ROWS, "D": FISHEYE, "DIM": [320, 240]}, "4 values of D.*radtan or equidistant"),
        ("a.json", {"K": ROWS, "radial_terms": [0.1, 0.2]}, "has radial_terms"),
        ("a.json", {"K": ROWS, "D": [0.1, 0.2]}, "has D"),
        ("a.json", {"K": ROWS, "dist_coeffs": [0.1] * 15}, "dist_coeffs must hold up to 14"),
        ("a.json", {"K": ROWS, "mtx": [200, *FLAT[1:]]}, "K and mtx contradict"),
        ("a.json", {"cam0": {"camera_model": "omni", "intrinsics": [1, 2, 3, 4, 5]}}, "'omni', an unsupported"),
        ("a.json", {"K": ROWS, "k1": 0.1, "other": {"k2": 0.2}}, "has other.k2"),
        ("a.json", SCALARS | {"cx": 119.5}, "far from the center of an image of 320x240"),
        ("a.json", {"focal": 3}, "has the keys focal"),
        ("a.yaml", KALIBR.format(name="cam0", fx=300, model="fov", coefficients=[0.9]), "'fov', an unsupported"),
        ("a.csv", "fx,fy,cx,cy,k1,k2,k3,k4\n300,310,160,120,0.1,0.1,0.1,0.1", "fisheye or a rational"),
        ("a.csv", "fx,fy,cx,cy,d0,d1\n300,310,160,120,0.1,0.1", "unknown distortion columns d0, d1"),
        ("a.csv", "fx,fy,cx,cy,model\n300,310,160,120,omni", "distortion_model is 'omni'"),
    ],
)
def test_calibration_rejects_ambiguous_lenses(tmp_path, name, content, message):
    with pytest.raises(LAA3DError, match=message):
        write_and_load_calibration(tmp_path, name, content)


def test_camera_accepts_long_coefficient_vectors_only_with_a_zero_tail():
    assert Camera(300, 310, 160, 120, 320, 240, [[*RADTAN, 0, 0, 0, 0]]) == EXPECTED
    with pytest.raises(LAA3DError, match="distortion has more"):
        Camera(300, 310, 160, 120, 320, 240, [*RADTAN, 0, 0.1, 0, 0])
