import shutil

import numpy as np
import pytest

from laa3d_devkit import LAA3D, Boxes, Camera, DatasetWriter, LAA3DError
from laa3d_devkit.eval import evaluate_detection
from laa3d_devkit.formats import export_dataset, import_dataset
from laa3d_devkit.geometry import yaw_pitch_roll_deg_to_quaternion

LINES = "0 4 Café 0 0 0 10 20 30 40 2.0 1.0 4.0 1.5 2.5 20.25 0.0\n2 4 Café 0 0 0 10 20 30 40 2 1 4 1.5 2.5 21 0\n"
CALIB = "P2: 100 0 50 10 0 100 40 0 0 0 1 0\nR_rect 1 0 0 0 1 0 0 0 1\n"


def import_tracking_files(directory, lines=LINES, calib=CALIB, label_name="label_02/0003.txt"):
    for name, text in ((label_name, lines), ("calib/0003.txt", calib)):
        (directory / "src" / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / "src" / name).write_bytes(text.encode())
    import_dataset("kitti-tracking", directory / "src", directory / "ds", image_size=(100, 80))
    return LAA3D(directory / "ds")


def test_export_writes_expected_label_line_and_calibration(tmp_path):
    with DatasetWriter(tmp_path / "ds", check_labels=False) as writer:
        center, size = [[10, -5, 10], [0, 0, 66], [0, 0, 30]], [[4, 1, 2], [1, 1, 12.34], [1, 1, 3.456]]
        boxes = Boxes(center, size, yaw_pitch_roll_deg_to_quaternion([90, 0, 0]), category="MAV")
        writer.add_frame("a", 0, boxes, Camera(500, 500, 960, 640, 1920, 1280), split="train")
    notes = export_dataset("kitti", LAA3D(tmp_path / "ds"), tmp_path / "out", lidar_placeholders=True)
    lines = [line.split(" ") for line in (tmp_path / "out/training/label_2/000000.txt").read_text().splitlines()]
    assert [len(line) for line in lines] == [15] * 3 and lines[0][2] == "0"
    assert [float(lines[0][i]) for i in (11, 12, 13, 14, 3)] == pytest.approx([10, -4, 10, 0, -0.785], abs=1e-3)
    assert [float(line[8]) for line in lines[1:]] == [12.34, 3.456]
    calib = [line.split(" ") for line in (tmp_path / "out/training/calib/000000.txt").read_text().splitlines()]
    assert " ".join(line[0] for line in calib) == "P0: P1: P2: P3: R0_rect: Tr_velo_to_cam: Tr_imu_to_velo:"
    assert [len(line) for line in calib] == [13, 13, 13, 13, 10, 13, 13]
    assert list(map(float, calib[2][1:])) == [500, 0, 960, 0, 0, 500, 640, 0, 0, 0, 1, 0]
    assert any("MonoDETR silently skips 1 box " in note for note in notes)
    assert [(tmp_path / f"out/ImageSets/{name}.txt").read_text() for name in ("train", "val")] == ["000000\n", ""]
    assert np.fromfile(tmp_path / "out/training/velodyne/000000.bin", np.float32).shape == (4,)


@pytest.mark.parametrize(
    "saved",
    [
        str,
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace(" ", "\t"),
        lambda text: "\n " + text.replace(" ", "  ").replace("\n", " \n\n"),
        lambda text: text.replace(" ", ";").replace(".", ","),
        lambda text: f"# a title\n{text.replace('P2', 'p2').rstrip()}",
    ],
)
def test_import_accepts_text_encoding_variants(saved, tmp_path):
    ds = import_tracking_files(tmp_path, saved(LINES), saved(CALIB), "Label_02/0003.TXT")
    assert [len(frame.annotations) for frame in ds.frame] == [1, 0, 1]
    box = ds.get_boxes("0003/0")[0]
    assert (box.category, box.track_id, ds.sequence[0].frame_rate_hz) == ("Café", "4", None)
    np.testing.assert_allclose(
        [box.center, box.size, box.yaw_pitch_roll_deg], [[1.6, 1.5, 20.25], [4, 1, 2], [90, 0, 0]], atol=1e-9
    )


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (" 21 0", " 21", r"0003.txt, line 2: it has 16 values"),
        (" 21 0", " far 0", r"0003.txt, line 2: z is 'far'"),
        (" 21 0", " nan 0", r"0003.txt, line 2: z is nan"),
        (" 2 1 4", " 0 1 4", r"0003.txt, line 2: size"),
        ("\n2 4", "\n-2 4", r"0003.txt, line 2: frame is -2"),
        (" 21 0", " 21 0 0.9", r"0003.txt, line 1: it has no score"),
        ("P2", "P1", r"calib/0003.txt has 0 lines that start with P2"),
        ("P2: 100", "P2: 0", r"calib/0003.txt: .*positive fx"),
    ],
)
def test_import_reports_invalid_line(old, new, message, tmp_path):
    with pytest.raises(LAA3DError, match=message):
        import_tracking_files(tmp_path, LINES.replace(old, new), CALIB.replace(old, new))
    assert not (tmp_path / "ds").exists()


def test_camera_offset_applies_to_results_and_exports(tmp_path):
    ds = import_tracking_files(tmp_path)
    export_dataset("kitti-tracking", ds, tmp_path / "out")
    assert (tmp_path / "out/training/label_02/0003.txt").read_text().split()[13] == "1.50000"
    for directory in ("src", "out"):
        results = ds.read_results(tmp_path / directory, "kitti-tracking")
        np.testing.assert_allclose(results.boxes.center[0], ds.annotation[0].center)
    (tmp_path / "0004.txt").write_text(LINES, encoding="utf-8")
    with pytest.raises(LAA3DError, match=r"0004.txt, line 1: the dataset has no frame 0 in a sequence 0004"):
        ds.read_results(tmp_path / "0004.txt", "kitti-tracking")


def test_results_ignore_tilt_file_of_labels(flights, tmp_path):
    val = flights.select(split="val")
    export_dataset("kitti", val, tmp_path, images="none")
    shutil.copytree(tmp_path / "training/label_2", tmp_path / "training/mine")
    metrics = evaluate_detection(val, tmp_path / "training/mine", format="kitti")
    assert metrics.ads < 99 and "yaw alone" in str(metrics)
