import json

import cv2
import numpy as np
import pandas as pd
import pytest
from scipy.spatial.transform import Rotation
from typer.testing import CliRunner

from laa3d_devkit import LAA3D, Camera, DatasetWriter, LAA3DError
from laa3d_devkit.cli.app import app
from laa3d_devkit.labeling import import_flight_log
from laa3d_devkit.labeling.flight_log.reader import read_flight_log
from laa3d_devkit.media import write_video

CAMERA = Camera(900, 900, 640, 360, 1280, 720, (-0.1, 0.02, 0, 0))
POSITION, WORLD_R_CAMERA = np.array([5, -60, 2]), Rotation.from_euler("xz", [-75, 6], degrees=True)
OFFSET_S, VIDEO_S = 17.33, np.arange(200) / 5
DRONE = {"category": "MAV", "size_m": (0.5, 0.5, 0.2)}


def make_weaving_path(t):
    return np.stack([24 * np.sin(t / 6), 18 * np.sin(t / 4.3 + 1), 18 + 8 * np.cos(t / 3.1)], axis=-1)


def make_log(path, **more):
    times_s = np.arange(0, 70, 0.1)
    return pd.DataFrame(path(times_s), columns=["x", "y", "z"]).assign(time=times_s, **more)


def to_camera_frame(path, frames):
    return WORLD_R_CAMERA.inv().apply(path(VIDEO_S[frames] + OFFSET_S) - POSITION)


def project_pixels(points_cam, camera=CAMERA):
    return cv2.projectPoints(points_cam, np.zeros(3), np.zeros(3), camera.K, np.array(camera.distortion))[0][:, 0]


def make_clicks(path, camera=CAMERA, noise_px=0.7):
    frames = np.arange(3, 200, 13)
    x, y = (
        project_pixels(to_camera_frame(path, frames), camera) + np.random.default_rng(0).normal(0, noise_px, (16, 2))
    ).T
    return pd.DataFrame({"frame": frames, "x": x, "y": y})


@pytest.fixture
def root(tmp_path):
    with DatasetWriter(tmp_path / "ds") as writer:
        for number, time_s in enumerate(VIDEO_S):
            writer.add_frame("s", number, None, CAMERA, timestamp=time_s)
    return tmp_path / "ds"


def test_import_labels_covered_frames_despite_gap_and_outlier(root, caplog):
    log, clicks = make_log(make_weaving_path, roll_deg=20, pitch_deg=10, yaw_deg=90), make_clicks(make_weaving_path)
    log = log.assign(x=log.y, y=log.x, z=-log.z, time=log.time + 1.7e9)[(log.time < 30.05) | (log.time > 32.95)]
    clicks.loc[1, "x"] += 80
    fit = import_flight_log(log, root, clicks, axes="NED", aircraft_type="racer")
    assert fit.alignment.offset_s - 1.7e9 == pytest.approx(OFFSET_S, abs=0.01) and fit.alignment.median_px < 1.2
    assert "hardly count: 16." in caplog.text and "not used: 68." in caplog.text

    ds = LAA3D(root)
    in_gap = (VIDEO_S + OFFSET_S > 30) & (VIDEO_S + OFFSET_S < 33)
    assert [frame.labelled for frame in ds.frame] == (~in_gap).tolist() and ds.check().ok
    centers = np.array([annotation.center for annotation in ds.annotation])
    np.testing.assert_allclose(centers, to_camera_frame(make_weaving_path, ~in_gap), atol=0.25)
    np.testing.assert_allclose(ds.frame[0].world_T_camera.translation, POSITION, atol=0.3)
    nose, left, _ = WORLD_R_CAMERA.apply(ds.annotation[5].box.rotation_matrix.T)
    np.testing.assert_allclose(nose, [np.cos(np.radians(10)), 0, np.sin(np.radians(10))], atol=0.01)  # east, and up
    assert left[1] > 0.9 and left[2] > 0.3  # the left wing points north, and is raised
    assert (root / ds.aircraft_type["racer"].mesh).is_file()


@pytest.mark.parametrize("sparse", [["roll_deg", "pitch_deg", "yaw_deg"], ["x", "y", "z"]])
def test_read_log_supports_separate_attitude_rate(sparse):
    swaying = 20 * np.sin(np.pi * np.arange(700) / 10) if "x" in sparse else 0.0
    log, times_s = (
        make_log(make_weaving_path, roll_deg=swaying, pitch_deg=0.0, yaw_deg=lambda log: 2 * log.time),
        VIDEO_S + 0.55,
    )
    complete = read_flight_log(log, "enu").get_poses(times_s).rotation
    log.loc[log.index % 10 > 0, sparse] = np.nan
    np.testing.assert_allclose(read_flight_log(log, "enu").get_poses(times_s).rotation, complete, atol=1e-9)


def test_read_log_skips_attitude_across_long_gap(caplog):
    log = make_log(make_weaving_path, roll_deg=0.0, pitch_deg=0.0, yaw_deg=30.0)
    log.loc[1:698, "yaw_deg"] = np.nan
    assert np.isnan(read_flight_log(log, "enu").get_poses(VIDEO_S + 1).rotation).all() and "698 rows" in caplog.text


def test_import_requires_append_or_force_on_labeled_sequence(root):
    arguments = (make_log(make_weaving_path), root, make_clicks(make_weaving_path))
    import_flight_log(*arguments, axes="enu", offset_s=16, **DRONE)
    assert LAA3D(root).annotation[0].rotation is None
    with pytest.raises(LAA3DError, match="has labels already"):
        import_flight_log(*arguments, axes="enu", **DRONE)
    shorter = (arguments[0].query("time < 55.05"), *arguments[1:])
    with pytest.raises(LAA3DError, match=r"cover 11 frames.*--allow-partial"):
        import_flight_log(*shorter, axes="enu", offset_s=16, append=True, **DRONE)
    import_flight_log(*shorter, axes="enu", offset_s=16, append=True, allow_partial=True, **DRONE)
    assert LAA3D(root).get_boxes("s/9").track_id.tolist() == ["1", "2"]
    with pytest.raises(LAA3DError, match=r"--axes.*--upside-down"):
        import_flight_log(*arguments, axes="ned", offset_s=16, force=True, **DRONE)
    import_flight_log(*arguments, axes="ned", offset_s=16, force=True, upside_down=True, **DRONE)
    assert len(LAA3D(root).annotation) == 200


def make_circle_path(t):
    return np.stack([20 * np.cos(t / 7), 20 * np.sin(t / 7), 18 + 0 * t], axis=-1)


def make_line_path(t):
    return np.stack([t - 35, 0.2 * t, 18 + 0 * t], axis=-1)


def make_lap_path(t):
    return np.stack([20 * np.cos(t * np.pi / 5), 9 * np.sin(t * np.pi / 5), 18 + 5 * np.sin(t * np.pi / 2.5)], axis=-1)


@pytest.mark.parametrize(
    ("logged", "clicked", "message"),
    [
        (make_circle_path, make_circle_path, "do not fix"),
        (make_line_path, make_line_path, "do not fix|No camera"),
        (make_lap_path, make_lap_path, "two cameras"),
        (make_weaving_path, make_lap_path, "No camera"),
    ],
)
def test_import_rejects_degenerate_clicks(root, logged, clicked, message):
    with pytest.raises(LAA3DError, match=message):
        import_flight_log(make_log(logged), root, make_clicks(clicked), axes="enu", **DRONE)
    assert not len(LAA3D(root).annotation)


def test_read_log_parses_spreadsheet_geodetic_dates_and_feet(tmp_path):
    pytest.importorskip("pymap3d")
    lines = ["Flight 7;;;;", "Time (UTC);Lat;Lng;Altitude (feet);Battery", "2025-06-30 23:59:59;0;0;0;99"]
    lines += ["2025-06-30 23:59:59.5;45;8;0;99", *["2025-07-01 00:00:01;45,001;8,0010;100;98"] * 2]
    (tmp_path / "log.csv").write_text("\r\n".join(lines), encoding="utf-8-sig")
    log = read_flight_log(tmp_path / "log.csv", None)
    # At 45 degrees north, a degree is 78,847 m to the east and 111,132 m to the north.
    np.testing.assert_allclose(log.world_T_body.translation, [[0, 0, 0], [78.847, 111.132, 30.48]], atol=0.005)
    assert np.diff(log.times_s).tolist() == [1.5]


@pytest.mark.parametrize(
    ("name", "first", "last"),
    [
        ("time", "9:59:59.25", "10:00:01"),
        ("time", "2025/06/30 23:59:59,25", "2025/07/01 00:00:01,00"),
        ("Time (days)", "45838.5", "45838.5000202546"),
        ("time(millisecond)", "250", "2000"),
    ],
)
def test_read_log_parses_time_formats_and_skips_missing_fix(tmp_path, caplog, name, first, last):
    (tmp_path / "log.csv").write_text(f"{name};x;y;z\n{first};0;0;0\n{first};;;\n{last};1;2;3")
    assert np.diff(read_flight_log(tmp_path / "log.csv", "enu").times_s) == pytest.approx([1.75], abs=1e-4)
    assert "line 3: no time or no position. Left out: 1 such row." in caplog.text


@pytest.mark.parametrize(
    ("text", "axes", "message"),
    [
        ("time,x,y,z\n45838.5,0,0,0\n45838.51,1,1,1", "enu", "time_days"),
        ("time,x,y,z\n05:09.3,0,0,0\n05:11.4,1,1,1", "enu", "line 2: time is '05:09.3'"),
        ("time,x,y,z\n0,0,0,0\n1,1,1,1", None, "--axes enu"),
        ("time,lat,lon,alt,qw,qx,qy,qz\n0,1,1,0,1,0,0,0\n1,1,1,1,1,0,0,0", None, "how to read its attitude"),
        ("time,x,y,z\n0,0,0,0\n1,1,1,1\n1,2,1,1", "enu", "line 4: the time is not later"),
        ("time,x,y,z\n0,0,0,0\n1,1,far,1", "enu", "line 3: y is 'far'"),
        ("time,x,y,z\n1/2/25 10:00,0,0,0\n1/2/25 10:01,1,1,1", "enu", "line 2: time is"),
        ("time,x,y,z,roll,pitch,yaw\n0,0,0,0,0,0,1\n1,1,1,1,0,0,2", "enu", "degrees or radians"),
        ("time,x,y,z,yaw_deg\n0,0,0,0,1\n1,1,1,1,2", "enu", "Add the other columns"),
        ("time,lat,lon,alt\n0,450000000,80000000,0\n1,450000001,80000000,0", None, "line 2: latitude"),
        ("time,x,y\n0,0,0", "enu", "no column for z.*columns are time, x, y"),
        ("a,b,c\n0,0,0", "enu", "time_s,latitude"),
    ],
)
def test_read_log_rejects_ambiguous_input_with_hint(tmp_path, text, axes, message):
    pytest.importorskip("pymap3d")
    (tmp_path / "log.csv").write_text(text)
    with pytest.raises(LAA3DError, match=message):
        read_flight_log(tmp_path / "log.csv", axes)


def test_cli_labels_video_from_flight_log(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_video("flight.mp4", [np.zeros((72, 128, 3), np.uint8)] * len(VIDEO_S), 5)
    make_log(make_weaving_path).to_csv("log.csv", index=False)
    make_clicks(make_weaving_path, Camera(64, 64, 64, 36, 128, 72, (1e-12, 0, 0, 0)), 0).to_csv(
        "clicks.csv", index=False
    )
    for command in (
        "ingest flight.mp4 ds --hfov-deg 90 --no-cuts",
        "import flight-log log.csv ds --clicks clicks.csv --axes enu --category MAV --size-m 1x1x0.3",
    ):
        done = CliRunner().invoke(app, command.split(), catch_exceptions=False)
    assert "plus 17.330 s" in done.stdout and "200 frames with the aircraft" in done.stdout
    np.testing.assert_allclose(LAA3D("ds").annotation[77].center, to_camera_frame(make_weaving_path, 77), atol=0.02)


def test_import_matches_eth_ground_truth(real_data, tmp_path):
    directory = real_data / "eth-drone-tracking"
    lens = json.loads((directory / "calibration/sony5100/sony5100.json").read_text())
    camera = Camera.from_matrix(lens["K-matrix"], *lens["resolution"], lens["distCoeff"])
    marks = np.loadtxt(directory / "dataset3/detections/cam4.txt", skiprows=1)
    with DatasetWriter(tmp_path / "ds") as writer:
        for number in marks[:, 0].astype(int).tolist():
            writer.add_frame("cam4", number, None, camera, timestamp=number / lens["fps"])
    marks = pd.DataFrame(marks[marks[:, 1] > 0], columns=["frame", "x", "y"]).astype({"frame": int})
    clicks = marks.sample(20, random_state=0)
    log = pd.DataFrame(np.loadtxt(directory / "dataset3/trajectory/rtk.txt"), columns=["x", "y", "z"])
    fit = import_flight_log(log.assign(time=log.index / 5), tmp_path / "ds", clicks, axes="enu", **DRONE)

    others = marks.drop(clicks.index).merge(LAA3D(tmp_path / "ds").to_pandas(), on="frame", suffixes=("_px", ""))
    errors_px = np.linalg.norm(
        project_pixels(others[["x", "y", "z"]].to_numpy(), camera) - others[["x_px", "y_px"]], axis=1
    )
    errors_px = np.nan_to_num(errors_px, nan=np.inf)
    print(f"{fit}\n{len(others):,} other labels: median {np.median(errors_px):.2f} px")
    assert len(others) > 12_000 and np.median(errors_px) < 2
