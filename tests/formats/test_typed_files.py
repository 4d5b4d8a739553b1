"""Calibrations, settings and recordings as people type them."""

import cv2
import numpy as np
import pytest

from laa3d_devkit import Camera, LAA3DError
from laa3d_devkit.eval import load_protocol
from laa3d_devkit.formats import export_dataset, import_dataset
from laa3d_devkit.formats.calibration.loader import load_calibration
from laa3d_devkit.labeling.flight_log.reader import read_flight_log
from laa3d_devkit.sim.motion.recorded import read_recording
from laa3d_devkit.sim.settings import load_settings
from tests.scenes import make_box_row, make_dataset

CAMERA = Camera(500, 510, 320, 240, 640, 480, (-0.1, 0.02, 0, 0, 0), 0.5)
MATRIX = "500, 0.5, 319.5, 0, 510, 239.5, 0, 0, 1"
ROS = f"""image_width: 640
image_height: 480
camera_matrix:
  rows: 3
  cols: 3
  data: [{MATRIX}]
distortion_model: plumb_bob
distortion_coefficients:
  data: [-0.1, 2e-2, 0, 0, 0]
"""
OPENCV_4 = "%YAML:1.0\n---\n" + ROS.replace("matrix:", "matrix: !!opencv-matrix")
LISTS = "camera_matrix: [[500, 0.5, 319.5], [0, 510, 239.5], [0, 0, 1]]\ndistortion_coefficients: [[-0.1, 0.02, 0, 0]]"


def write_text_file(directory, name, text):
    (directory / name).write_text(text, encoding="utf-8")
    return directory / name


def load_camera(path):
    return load_calibration(None, None, path)(0, 640, 480, 1)


@pytest.mark.parametrize("text", [ROS, OPENCV_4, LISTS], ids=["ROS", "OpenCV 4", "lists"])
def test_calibrations_in_yaml(tmp_path, text):
    assert load_camera(write_text_file(tmp_path, "a.YML", text)) == CAMERA


@pytest.mark.parametrize("name", ["a.xml", "a.yaml"])
def test_load_calibration_reads_opencv_files_and_rejects_stray_character(tmp_path, name):
    storage = cv2.FileStorage(str(tmp_path / name), cv2.FILE_STORAGE_WRITE)
    storage.write("camera_matrix", np.array(MATRIX.split(","), float).reshape(3, 3))
    storage.writeComment("a remark")
    storage.write("distortion_coefficients", np.array([[-0.1], [0.02], [0], [0]]))
    storage.release()
    assert load_camera(tmp_path / name) == CAMERA
    with pytest.raises(LAA3DError, match="camera_matrix must hold"):
        load_camera(write_text_file(tmp_path, name, (tmp_path / name).read_text().replace("319.5", "\\")))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.yaml", ROS.replace(MATRIX, "500, 0, 0, 0, 510, 0, 319.5, 239.5, 1"), r"must be \[\[fx, skew, cx\]"),
        ("a.yaml", ROS.replace("  rows", "\trows"), "line 4"),
        ("a.yaml", "- " * 100_000, "nested too deeply"),
        ("a.xml", "<a>" * 700_000, "over 2 MB"),
        ("a.csv", "fx,fy,cx,cy\n24,24,320,240", "fx is 24.*in pixels"),
        ("a.csv", "fx;fy;cx;cy\n1.200;1.200;320;240", "thousands mark"),
        ("a.csv", "fx,fy,cx,cy,k1\n500,500,320,240,inf", "Distortion"),
    ],
    ids=lambda value: value[:20],
)
def test_load_calibration_reports_invalid_file(tmp_path, name, text, message):
    with pytest.raises(LAA3DError, match=f"{name}.*{message}"):
        load_camera(write_text_file(tmp_path, name, text))


def test_numbers_in_settings_may_have_exponents_or_quotes(tmp_path):
    text = 'splits = [{name = "a", sequences = 2e3, frames = "5"}]\n# ' + "." * 80
    (split,) = load_settings(write_text_file(tmp_path, "a.TOML", text)).splits
    assert (split.sequences, split.frames) == (2000, 5)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("look = “clean”", "invalid TOML.*line 1.*'look = “clean”'"),
        ("\nlook = clean", "line 2.*'look = clean'"),
        ("swarm_share = 0,5", "line 1.*'swarm_share = 0,5'"),
        (r'backgrounds = ["C:\Users\a.jpg"]', "invalid TOML.*line 1.*Users"),
        (r'backgrounds = ["a\u0000.jpg"]', "NUL"),
        ('look = "Clean"', "Did you mean 'clean'"),
        ("self = 1", "no setting 'self'"),
        ('splits = [{name = "a", sequence = 2, frames = 5}]', "Did you mean 'sequences'"),
        ('splits = [{name = "a", sequences = 1e6, frames = 1e6}]', "limit is 100,000,000"),
        ("\n", "is empty"),
        ("a = " + "[" * 100_000, "nested too deeply"),
        ("a." * 100_000 + "a = 1", "nested too deeply"),
        ("a = " + "1" * 5000, ""),
        ("#" * 1_000_001, "over 1 MB"),
    ],
    ids=lambda value: value[:20],
)
def test_settings_report_invalid_value(tmp_path, text, message):
    with pytest.raises(LAA3DError, match=f"a.toml.*{message}"):
        load_settings(write_text_file(tmp_path, "a.toml", text))


def test_protocol_rejects_invalid_class_and_empty_file(tmp_path):
    text = load_protocol().to_toml().replace("max_ate_m = 6.0", "max_ate = 6.0")
    with pytest.raises(LAA3DError, match=r"limit of eVTOL.*Did you mean 'max_ate_m'"):
        load_protocol(write_text_file(tmp_path, "a.toml", text))
    with pytest.raises(LAA3DError, match="is empty"):
        load_protocol(write_text_file(tmp_path, "a.toml", ""))


def test_recording_rejects_unexpected_columns(tmp_path):
    lines = [f"{second};{second};2;3;0;0;0.6;0.8" for second in range(3)]
    assert read_recording(str(write_text_file(tmp_path, "a.csv", "\n".join(lines)))).times_s.tolist() == [0, 1, 2]
    with pytest.raises(LAA3DError, match="line 1: the quaternion's length"):
        read_recording(
            str(write_text_file(tmp_path, "b.csv", "\n".join(f"{i};{line}" for i, line in enumerate(lines))))
        )


def test_flight_log_requires_dates_across_midnight(tmp_path):
    with pytest.raises(LAA3DError, match=r"line 3.*need their dates"):
        read_flight_log(write_text_file(tmp_path, "a.csv", "time,x,y,z\n23:59:59,0,0,0\n00:00:00,1,0,0"), "enu")


def test_kitti_import_handles_boms_degrees_and_misspelled_class(tmp_path, caplog):
    export_dataset("kitti", make_dataset(tmp_path / "ds", [make_box_row()]), tmp_path / "out")
    (path,) = tmp_path.glob("out/training/label_2/*.txt")
    line = path.read_text().rsplit(" ", 1)[0]
    path.write_text(f"\ufeff{line} 0\n\ufeff{line} 1\n{line.replace('MAV', 'MAV.')} -70\n", encoding="utf-8")
    with pytest.raises(LAA3DError, match="line 3: rotation_y is -70"):
        import_dataset("kitti", tmp_path / "out", tmp_path / "again")
    path.write_text(path.read_text(encoding="utf-8").replace(" -70", " -1"), encoding="utf-8")
    import_dataset("kitti", tmp_path / "out", tmp_path / "again")
    assert caplog.text.count("is not the class") == 1 and "'MAV.' is not the class 'MAV'" in caplog.text
