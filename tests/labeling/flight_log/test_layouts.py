"""One flight, written as each vendor exports it, must give the same poses."""

import numpy as np
import pandas as pd
import pytest
from scipy.spatial.transform import Rotation

from laa3d_devkit import LAA3DError
from laa3d_devkit.labeling.flight_log.reader import read_flight_log

pymap3d = pytest.importorskip("pymap3d")

TIMES_S = np.arange(60) / 10
EAST, NORTH, UP = 3 * TIMES_S, 5 * np.sin(TIMES_S), 2 * TIMES_S
ROLL, PITCH, YAW = 10 * np.sin(TIMES_S), -8 + TIMES_S, 75 * TIMES_S  # degrees; the yaw is unwrapped to 7.7 rad
LATITUDE, LONGITUDE, HEIGHT = pymap3d.enu2geodetic(EAST, NORTH, UP, 47, 8, 400)
NED_R_FRD = Rotation.from_euler("ZYX", np.c_[YAW, PITCH, ROLL], degrees=True)
ENU_R_FLU = Rotation.from_euler("ZYX", np.c_[90 - YAW, -PITCH, ROLL], degrees=True)
TIMES_US, TIMES_MS = np.round(2e7 + TIMES_S * 1e6).astype(int), np.round(TIMES_S * 1e3).astype(int)
DATES, ZEROS = ["2025-06-01 12:00:00"] * 60, np.zeros(60, int)
GEODETIC, ANGLES, NED = [LATITUDE, LONGITUDE], [ROLL, PITCH, YAW], [NORTH, EAST, -UP]
PX4_QUATERNION, ROS_POSE = NED_R_FRD.as_quat()[:, [3, 0, 1, 2]].T, [EAST, NORTH, UP, *ENU_R_FLU.as_quat().T]
POSE_NAMES = ",".join(f"{{0}}.{name}" for name in ("position.x", "position.y", "position.z"))
POSE_NAMES += "".join(f",{{0}}.orientation.{axis}" for axis in "xyzw")

EXPORTS_WITH_ATTITUDE = {
    "Airdata": (
        "time(millisecond),datetime(utc),latitude,longitude,height_above_takeoff(feet),altitude(feet),"
        " roll(degrees), pitch(degrees), compass_heading(degrees),gimbal_pitch(degrees)",
        [TIMES_MS, DATES, *GEODETIC, UP / 0.3048, ZEROS, *ANGLES, ZEROS],
    ),
    "Litchi": (
        "latitude,longitude,altitude(m),time(millisecond),datetime(utc),datetime(local),roll(deg),pitch(deg),yaw(deg),"
        "timestamp",
        [*GEODETIC, UP, TIMES_MS, DATES, DATES, *ANGLES, ZEROS],
    ),
    "DJI": (
        "sep=,\nCUSTOM.updateTime [local],OSD.flyTime,OSD.flyTime [s],OSD.latitude,OSD.longitude,OSD.height [ft],"
        "OSD.roll,OSD.pitch,OSD.yaw,OSD.yaw [360],APP.tip",
        [["1:00:00 PM"] * 60, ["0m 1s"] * 60, TIMES_S, *GEODETIC, UP / 0.3048, *ANGLES, ZEROS, ["Höhe"] * 60],
    ),
    "PhantomHelp": (
        "Time(seconds),Time(text),Latitude,Longitude,Altitude(feet),Altitude(meters),VpsAltitude(feet),Roll,Pitch,Yaw",
        [TIMES_S, ["0m 1s"] * 60, *GEODETIC, UP / 0.3048, UP, ZEROS, *ANGLES],
    ),
    "DatCon": (
        "Clock:Tick#,Clock:offsetTime,IMU_ATTI(0):Latitude[degrees [-180;180]],IMU_ATTI(0):Longitude,"
        "IMU_ATTI(0):relativeHeight:C[meters],IMU_ATTI(0):roll:C,IMU_ATTI(0):pitch:C,IMU_ATTI(0):yaw:C,GPS:Lat",
        [TIMES_US, TIMES_S, *GEODETIC, UP, *ANGLES, ZEROS],
    ),
    "PX4 odometry": (
        "timestamp,timestamp_sample,position[0],position[1],position[2],q[0],q[1],q[2],q[3]",
        [TIMES_US, TIMES_US, *NED, *PX4_QUATERNION],
    ),
    "ArduPilot AHR2": (
        "timestamp,TimeUS,Roll,Pitch,Yaw,Lat,Lng,Alt",
        [ZEROS, TIMES_US, *ANGLES, *GEODETIC, HEIGHT],
    ),
    "ArduPilot XKF1": ("TimeUS,C,Roll,Pitch,Yaw,PN,PE,PD", [TIMES_US, ZEROS, *ANGLES, *NED]),
    "ArduPilot merged": (
        "timestamp(ms),POS.Lat,POS.Lng,POS.Alt,ATT.Roll,ATT.Pitch,ATT.Yaw",
        [TIMES_MS, *GEODETIC, HEIGHT, *ANGLES],
    ),
    "rostopic": (f"%time,field.header.stamp,{POSE_NAMES.format('field.pose')}", [TIMES_US * 1000, ZEROS, *ROS_POSE]),
    "bagpy": (f"Time,header.stamp.secs,{POSE_NAMES.format('pose.pose')}", [TIMES_S + 1.7e9, ZEROS, *ROS_POSE]),
}
EXPORTS_WITHOUT_ATTITUDE = {
    "PX4 local": ("timestamp,x,y,z,heading,ref_lat,xy_valid", [TIMES_US, *NED, YAW, ZEROS, ZEROS + 1]),
    "PX4 GPS": (
        "timestamp,lat,lon,alt,alt_ellipsoid,fix_type",
        [TIMES_US, *np.round([LATITUDE * 1e7, LONGITUDE * 1e7, HEIGHT * 1e3]).astype(int), ZEROS, ZEROS + 3],
    ),
    "PX4 1.15 GPS": (
        "timestamp,latitude_deg,longitude_deg,altitude_msl_m,fix_type",
        [TIMES_US, *GEODETIC, HEIGHT, ZEROS + 4],
    ),
    "PX4 global": ("timestamp,lat,lon,alt,alt_ellipsoid", [TIMES_US, *GEODETIC, HEIGHT, ZEROS]),
    "blackbox": (
        "time (us), GPS_coord[0], GPS_coord[1], GPS_altitude, BaroAlt (cm)",
        [TIMES_US, *GEODETIC, ZEROS, UP * 100],
    ),
    "NavSatFix": ("%time,field.latitude,field.longitude,field.altitude", [TIMES_US * 1000, *GEODETIC, HEIGHT]),
    "generic with a PX4 name": ("timestamp,lat,lon,alt,fix_type", [TIMES_S, *GEODETIC, HEIGHT, ZEROS + 3]),
}


def write_log(path, header, columns, delimiter=","):
    lines = [header, *(delimiter.join(map(str, row)) for row in zip(*columns, strict=True))]
    path.write_text("\n".join(lines) + "\n", encoding="latin-1")
    return path


def assert_flight(log, has_attitude=True):
    np.testing.assert_allclose(log.times_s - log.times_s[0], TIMES_S, atol=1e-6)
    poses = log.get_poses(log.times_s)
    np.testing.assert_allclose(poses.translation, np.c_[EAST, NORTH, UP], atol=0.02)
    if has_attitude:
        np.testing.assert_allclose(poses.matrix[:, :3, :3], ENU_R_FLU.as_matrix(), atol=1e-6)
    else:
        assert np.isnan(poses.rotation).all()


@pytest.mark.parametrize("name", [*EXPORTS_WITH_ATTITUDE, *EXPORTS_WITHOUT_ATTITUDE])
def test_vendor_export_implies_units_and_axes(tmp_path, name):
    path = write_log(tmp_path / "log.csv", *(EXPORTS_WITH_ATTITUDE | EXPORTS_WITHOUT_ATTITUDE)[name])
    assert_flight(read_flight_log(path), name in EXPORTS_WITH_ATTITUDE)


def test_vendor_export_reads_from_a_workbook(tmp_path):
    pytest.importorskip("openpyxl")
    pd.read_csv(write_log(tmp_path / "log.csv", *EXPORTS_WITH_ATTITUDE["Airdata"])).to_excel(tmp_path / "log.xlsx")
    assert_flight(read_flight_log(tmp_path / "log.xlsx"))


def test_tum_and_euroc_require_axes(tmp_path):
    tum = write_log(tmp_path / "log.txt", "# timestamp tx ty tz qx qy qz qw", [TIMES_S, *ROS_POSE], " ")
    header = "#timestamp, p_RS_R_x [m], p_RS_R_y [m], p_RS_R_z [m], q_RS_x [], q_RS_y [], q_RS_z [], q_RS_w []"
    for path in (tum, write_log(tmp_path / "log.csv", header, [TIMES_US * 1000, *ROS_POSE])):
        assert_flight(read_flight_log(path, "enu"))
        with pytest.raises(LAA3DError, match="--axes"):
            read_flight_log(path)


def test_attitude_log_supplies_the_rotation(tmp_path):
    positions = write_log(tmp_path / "position.csv", *EXPORTS_WITHOUT_ATTITUDE["PX4 local"])
    attitudes = write_log(tmp_path / "attitude.csv", "timestamp,q[0],q[1],q[2],q[3]", [TIMES_US, *PX4_QUATERNION])
    assert_flight(read_flight_log(positions, attitude_source=attitudes))
    with pytest.raises(LAA3DError, match=r"no column for x, y, z, read in the PX4 layout.*q\[0\]"):
        read_flight_log(attitudes)
    write_log(attitudes, "timestamp,q[0],q[1],q[2],q[3]", [TIMES_US * 10, *PX4_QUATERNION])
    with pytest.raises(LAA3DError, match="same clock"):
        read_flight_log(positions, attitude_source=attitudes)


@pytest.mark.parametrize(("unit", "factor"), [("rad", np.pi / 180), ("deg", 1)])
def test_bare_angles_require_a_unit_at_any_magnitude(tmp_path, unit, factor):
    path = write_log(tmp_path / "log.csv", "time,x,y,z,roll,pitch,yaw", [TIMES_S, *NED, *np.multiply(ANGLES, factor)])
    with pytest.raises(LAA3DError, match=r"roll may be degrees or radians.*--angle-unit"):
        read_flight_log(path, "ned")
    assert_flight(read_flight_log(path, "ned", angle_unit=unit))


def test_second_receivers_invalid_fixes_and_repeated_times_are_skipped(tmp_path):
    valid = pd.DataFrame({"TimeUS": TIMES_US, "I": 0, "Status": 3, "Lat": LATITUDE, "Lng": LONGITUDE, "Alt": HEIGHT})
    offset = valid.assign(TimeUS=TIMES_US - 10, Lat=46.9)
    rows = pd.concat([valid, valid.assign(Alt=0), offset.assign(I=1), offset.assign(Status=1)])
    assert_flight(read_flight_log(rows.sort_values("TimeUS", kind="stable")), has_attitude=False)


def test_read_log_interpolates_repeated_fixes_without_hover_gap():
    fix_indices = np.minimum(np.arange(1200) // 10, 59)
    columns = {"GPS_coord[0]": LATITUDE, "GPS_coord[1]": LONGITUDE, "GPS_altitude (m)": HEIGHT}
    log = read_flight_log({"time (us)": np.arange(1200) * 10_000} | {k: v[fix_indices] for k, v in columns.items()})
    assert log.interpolate_positions(np.array([1.05]))[0, 0] == pytest.approx(3.15, abs=0.01)
    assert log.is_covered(np.arange(0, 11.5, 0.05)).all()


@pytest.mark.parametrize(
    ("header", "axes", "message"),
    [
        ("time (ms),timestamp,x,y,z", "enu", r"2 columns for the time: 'time \(ms\)', 'timestamp'"),
        ("clock,x,y,z,speed", "enu", "no column for time.*clock, x, y, z, speed"),
        ("time,lat,lon,elevation", None, "no column for height.*elevation"),
        ("time,x,y,z,lat,lon,alt", "enu", "two positions: x, y, z and lat, lon, alt"),
        ("time (us),GPS_coord[0],GPS_coord[1],GPS_altitude", None, "unit of GPS_altitude"),
        ("time,latitude,longitude,height_above_takeoff(feet)", None, "unit of time"),
        ("TimeUS,PN,PE,PD", "enu", "ArduPilot layout, whose axes are ned"),
    ],
)
def test_ambiguous_log_error_names_the_columns(tmp_path, header, axes, message):
    path = write_log(tmp_path / "log.csv", header, [TIMES_US, *[TIMES_S] * header.count(",")])
    with pytest.raises(LAA3DError, match=message):
        read_flight_log(path, axes)
