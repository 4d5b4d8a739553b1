import json
import shutil
import subprocess
import sys

import av
import cv2
import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

from laa3d_baselines import Detector, cli, predict
from laa3d_baselines.data.frames import InputFrame
from laa3d_devkit import Camera, LAA3DError
from laa3d_devkit.formats.calibration.loader import load_calibration
from laa3d_devkit.media import write_image, write_video
from tests.baselines import toys


@pytest.fixture(scope="module")
def detector(run):
    return Detector.load(run, "cpu", "fp32")


@pytest.fixture
def command(monkeypatch, capsys):
    """Return a function that runs laa3d-baselines and returns its error message, or else its output."""

    def invoke(*arguments):
        monkeypatch.setattr(sys, "argv", ["laa3d-baselines", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            cli.main()
        return exit_info.value.code or capsys.readouterr().out

    return invoke


def get_centers(table, frame):
    rows = table.to_pandas().query(f"frame == {frame}")
    return rows[["x", "y", "z"]].to_numpy()


def test_predict_matches_detector_for_dataset_and_image(toy, detector, tmp_path):
    sample = toy.get_sample(7)
    boxes = detector(sample.image, sample.camera.K, min_score=0)
    assert len(boxes) and list(boxes.score) == sorted(boxes.score, reverse=True)
    table = predict(detector, toy.root, tmp_path / "val.parquet", split="val", min_score=0)
    assert set(pq.read_table(tmp_path / "val.parquet")["frame"].to_pylist()) == {6, 7, 8, 9, 10}
    np.testing.assert_allclose(get_centers(table, 7), boxes.center)
    single_result = predict(detector, sample.path, camera=sample.camera, min_score=0)
    np.testing.assert_allclose(get_centers(single_result, 0), boxes.center)


def test_detector_is_invariant_to_image_resolution(toy, detector):
    sample = toy.get_sample(0)
    doubled = detector(sample.image.repeat(2, 0).repeat(2, 1), sample.camera.resize(384, 256), 0)
    np.testing.assert_allclose(doubled.center, detector(sample.image, sample.camera, 0).center)


def test_detect_batch_matches_single_frames(toy, detector):
    frames = [InputFrame.from_sample(toy.get_sample(i)) for i in range(3)]
    for boxes, (_, single_result) in zip(
        detector.detect(detector.read(frames), 0), detector.stream(frames, 0), strict=True
    ):
        np.testing.assert_allclose(boxes.center[:3], single_result.center[:3], rtol=1e-3, atol=1e-3)


def test_predict_reads_mixed_size_directory_in_natural_order(detector, tmp_path):
    for name, shape in {"10.png": (61, 33, 3), "9.JPG": (90, 160, 3), "100.jpg": (7, 500, 3)}.items():
        write_image(tmp_path / "flight" / name, np.full(shape, 90, np.uint8))
    (tmp_path / "flight/notes.txt").touch()
    rows = predict(detector, tmp_path / "flight", dfov_deg=60, video=tmp_path / "a.mp4", min_score=0).to_pylist()
    names = {(row["sequence"], row["frame"], row["image"]) for row in rows}
    assert names == {("flight", 0, "9.JPG"), ("flight", 1, "10.png"), ("flight", 2, "100.jpg")}
    with av.open(str(tmp_path / "a.mp4")) as video:
        assert [(video_frame.width, video_frame.height) for video_frame in video.decode(video=0)] == [(160, 90)] * 3


def test_predict_uses_per_frame_intrinsics_for_video(toy, run, tmp_path, command):
    write_video(tmp_path / "clip.mp4", [np.full((128, 192, 3), 128, np.uint8)] * 2, 25)
    (tmp_path / "zoom.csv").write_text("frame,fx,fy,cx,cy\n0,300,300,96,64\n1,900,900,96,64\n")
    options = ["--camera", tmp_path / "zoom.csv", "--min-score", 0, "--video", tmp_path / "drawn.mp4"]
    assert "Wrote" in command("predict", run, tmp_path / "clip.mp4", "--out", tmp_path / "a.parquet", *options)
    table = pq.read_table(tmp_path / "a.parquet")
    np.testing.assert_allclose(get_centers(table, 1)[:, 2], 3 * get_centers(table, 0)[:, 2])
    with av.open(str(tmp_path / "drawn.mp4")) as video:
        assert (video.streams.video[0].frames, video.streams.video[0].average_rate) == (2, 25)
        assert next(video.decode(video=0)).to_ndarray(format="rgb24").std() > 5


def test_calibration_loads_from_opencv_and_json_files(tmp_path):
    storage = cv2.FileStorage(str(tmp_path / "a.yaml"), cv2.FILE_STORAGE_WRITE)
    storage.write("camera_matrix", np.array([[500, 0, 319.5], [0, 510, 239.5], [0, 0, 1]]))
    storage.write("distortion_coefficients", np.array([[-0.1, 0.02, 0, 0, 0]]))
    storage.release()
    (tmp_path / "a.json").write_text(json.dumps([{"fx": 500, "fy": 510, "cx": 320, "cy": 240, "k1": -0.1, "k2": 0.02}]))
    for name in ("a.yaml", "a.json"):
        camera = load_calibration(None, None, tmp_path / name)(4, 640, 480, 1)
        assert camera == Camera(500, 510, 320, 240, 640, 480, (-0.1, 0.02, 0, 0, 0))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("RUN a.png --out o.csv", "A range needs the camera"),
        ("RUN a.png --out o.csv --hfov-deg 30 --dfov-deg 40", "Give one of"),
        ("RUN a.png --out o.csv --hfov-deg 200", "between 0 and 180"),
        ("RUN a.png --out o.csv --camera late.csv", "no row for frame 0"),
        ("RUN a.png --out o.csv --camera large.csv", "its camera is for 1920x1080"),
        ("RUN a.png --out o.csv --camera blank.csv", "blank.csv, line 2"),
        ("RUN a.png --out o.csv --camera junk.yaml", "no OpenCV calibration"),
        ("RUN a.png --out o.csv --hfov-deg 30 --split val", "has no splits"),
        ("RUN a.png --out late.csv --hfov-deg 30", "exists already"),
        ("RUN a.png --out o.xlsx --hfov-deg 30", "Cannot write a table"),
        ("RUN a.png --out o.csv --hfov-deg 30 --device gpu", "no device 'gpu'"),
        ("RUN junk.mp4 --out o.csv --hfov-deg 30", "not a readable video"),
        ("RUN junk.mp4 --out o.csv --hfov-deg 30 --video junk.mp4 --force", "is the source"),
        ("RUN none.mp4 --out o.csv --hfov-deg 30", "does not exist"),
        ("RUN DATA --out o.csv --hfov-deg 30", "have their own cameras"),
        ("RUN DATA --out o.csv --split tset", "no split 'tset'"),
        ("junk.mp4 DATA --out o.csv", "not a laa3d-baselines checkpoint"),
        ("cut.pt DATA --out o.csv", "is corrupt"),
        ("new.pt DATA --out o.csv", "format version 99"),
        (". DATA --out o.csv", "contains no best.pt"),
    ],
)
def test_predict_command_reports_bad_input_and_writes_nothing(
    toy, run, tmp_path, monkeypatch, command, arguments, message
):
    monkeypatch.chdir(tmp_path)
    shutil.copy(toy.get_sample(0).path, "a.png")
    files = {"junk.mp4": "junk", "junk.yaml": "junk", "late.csv": "frame,fx,fy,cx,cy\n1,9,9,0,0"}
    files |= {
        "blank.csv": "fx,fy,cx,cy\n9,,0,0",
        "large.csv": "fx,fy,cx,cy,image_width,image_height\n9,9,0,0,1920,1080",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    (tmp_path / "cut.pt").write_bytes((run / "best.pt").read_bytes()[:5000])
    torch.save({"format_version": 99}, "new.pt")
    before = set(tmp_path.iterdir())
    error = command(
        "predict", *({"RUN": run, "DATA": toy.root}.get(argument, argument) for argument in arguments.split())
    )
    assert error.startswith("error: ") and message in error and "\n" not in error
    assert set(tmp_path.iterdir()) == before


def test_detector_requires_camera(toy, detector):
    with pytest.raises(LAA3DError, match="needs the camera"):
        detector(toy.get_sample(0).image, None)


def test_ablation_reuses_demo_run(tmp_path, command):
    splits = ", ".join(f'{{name = "{name}", sequences = 2, frames = 1}}' for name in ("train", "val", "test"))
    (tmp_path / "few.toml").write_text(f"splits = [{splits}]\nimage_size = [192, 128]\nfocal_px = [200, 300]\n")
    options = ["--preset", tmp_path / "few.toml", *toys.to_set_options(toys.TINY_SETTINGS)]
    report = command("demo", tmp_path / "out", *options)
    assert "split test" in report and "not on LAA3D" in report
    modification_times = {path: path.stat().st_mtime_ns for path in (tmp_path / "out/monolaa-cpu").glob("*.p*")}
    assert {path.name for path in modification_times} == {"best.pt", "last.pt", "few-test.parquet"}
    table = command("ablation", tmp_path / "out", *options)
    assert all(f"\n{name}-cpu " in table for name in ("monolaa", "centernet", "centernet-flu", "center-dorn"))
    assert "375 to 600 px" in table and modification_times == {
        path: path.stat().st_mtime_ns for path in modification_times
    }


def test_cli_import_does_not_load_torch():
    code = "import sys, laa3d_baselines.cli; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
