"""The column names, units and axes of flight log exports. To support another export, add a row to `LOG_LAYOUTS`."""

from __future__ import annotations

from dataclasses import dataclass

LOCAL, GEODETIC = ("x", "y", "z"), ("latitude", "longitude", "height")
ANGLES, QUATERNION = ("roll", "pitch", "yaw"), ("qw", "qx", "qy", "qz")


@dataclass(frozen=True)
class LogLayout:
    """One export format.

    Patterns match column names in lower case, with `_` for punctuation and without the unit: `OSD.height [ft]` is
    `osd_height`. A quantity lists its patterns by preference, separated by spaces. A unit in a column's name takes
    precedence over the one after the pattern's `@`. The default is s, m or deg; `@?` means that the name must state it.
    """

    name: str
    signature: str
    """A pattern that identifies the export. It must match one column's name, including the unit."""
    time: str
    geodetic: tuple[str, ...] = ()
    local: tuple[str, ...] = ()
    angles: tuple[str, ...] = ()
    quaternion: tuple[str, ...] = ()
    """In the order w, x, y, z."""
    axes: str | None = "ned"
    """None if the format does not define them."""
    allows_other_axes: bool = False
    integer_columns: str = ""
    """The layout applies only if the columns that match hold integers."""
    validity: tuple[tuple[str, float], ...] = ()
    """Alternative columns, each with its minimum value in a row with a valid position."""
    instance: str = ""
    """A column that numbers redundant sensors. Only the first sensor is read."""
    holds_positions: bool = False
    """Whether rows repeat the last fix until the next one arrives."""


def _expand_template(template: str, *names: str) -> tuple[str, ...]:
    return tuple(template.format(name) for name in names)


_PX4_QUATERNION = _expand_template("q_{}", *"0123")
_ROS_POSITION = _expand_template(".*(position|translation|field_point)_{}", *LOCAL)
_ROS_QUATERNION = _expand_template(".*(orientation|rotation)_{}", *"wxyz")

GENERIC_LAYOUT = LogLayout(
    "generic",
    ".*",
    time="t|time|timestamp|datetime",
    geodetic=("latitude|lat", "longitude|lon|lng|long", "height|alt|altitude"),
    local=_expand_template("t?{}", *LOCAL),
    angles=_expand_template("{}@?", *ANGLES),
    quaternion=("qw|q_w|q_0", "qx|q_x|q_1", "qy|q_y|q_2", "qz|q_z|q_3"),
    axes=None,
)

LOG_LAYOUTS = (
    LogLayout(
        "Airdata or Litchi",
        "(height_above_takeoff|altitude_above_sealevel|compass_heading|ascent)_.*|datetime_local|isflying",
        time="time@? datetime",
        geodetic=("latitude", "longitude", "height_above_takeoff@? altitude@? altitude_above_sealevel@?"),
        angles=("roll@?", "pitch@?", "compass_heading@? yaw@?"),
    ),
    LogLayout(
        "DJI flight record",
        "osd_latitude.*",
        time="osd_flytime custom_updatetime custom_datetime",
        geodetic=("osd_latitude", "osd_longitude", "osd_height osd_altitude"),
        angles=_expand_template("osd_{}", *ANGLES),
    ),
    LogLayout(
        "PhantomHelp",
        "vpsaltitude_.*",
        time="time",
        geodetic=("latitude", "longitude", "altitude@?"),
        angles=ANGLES,
    ),
    LogLayout(
        "DatCon",
        "(clock_)?offsettime.*",
        time="(clock_)?offsettime",
        geodetic=(
            "imu_atti(_0)?_latitude latitude gps(_0)?_lat",
            "imu_atti(_0)?_longitude longitude gps(_0)?_long",
            "imu_atti(_0)?_relativeheight(_c)? (general_)?relativeheight imu_atti(_0)?_alti_d gps(_0)?_heightmsl",
        ),
        angles=_expand_template("imu_atti(_0)?_{0}(_c)? {0}", *ANGLES),
        holds_positions=True,
    ),
    LogLayout(
        "PX4 GPS before version 1.15",
        "fix_type",
        time="timestamp@us",
        geodetic=("lat@dege7", "lon@dege7", "alt@mm"),
        quaternion=_PX4_QUATERNION,
        integer_columns="timestamp|lat",
        validity=(("fix_type", 3),),
    ),
    LogLayout(
        "PX4",
        "timestamp_sample|q_0|xy_valid|ref_timestamp|lat_lon_reset_counter|alt_ellipsoid|altitude_msl_m",
        time="timestamp@us",
        geodetic=("lat latitude", "lon longitude", "alt altitude_msl"),
        local=("x position_0", "y position_1", "z position_2"),
        quaternion=_PX4_QUATERNION,
        integer_columns="timestamp",
        validity=(("fix_type", 3), ("xy_valid", 1)),
    ),
    LogLayout(
        "ArduPilot",
        "(.*_)?time(us|ms)|(pos|ahr2|gps_0)_lng",
        time="time timestamp pos_time ahr2_time gps(_0)?_time",
        geodetic=_expand_template("{0} pos_{0} ahr2_{0} gps(_0)?_{0}", "lat", "lng", "alt"),
        local=_expand_template("{0} [xn]kf1(_0)?_{0}", "pn", "pe", "pd"),
        angles=_expand_template("{0} att_{0} ahr2_{0} [xn]kf1(_0)?_{0}", *ANGLES),
        validity=(("status", 3),),
        instance="i|c",
    ),
    LogLayout(
        "Betaflight or INAV blackbox",
        "gps_coord_0",
        time="time@us",
        # GPS_altitude is in m, dm or cm, depending on the firmware and the decoder.
        geodetic=("gps_coord_0", "gps_coord_1", "gps_altitude@? baroalt@cm"),
        validity=(("gps_numsat", 4),),
        holds_positions=True,
    ),
    LogLayout(
        "rostopic echo -p",
        "field_.*",
        time="field_header_stamp@ns time@ns",
        geodetic=_expand_template("field_{}", "latitude", "longitude", "altitude"),
        local=_ROS_POSITION,
        quaternion=_ROS_QUATERNION,
        axes="enu",
        allows_other_axes=True,
        validity=(("field_status_status", 0),),
    ),
    LogLayout(
        "ROS pose from bagpy or PlotJuggler",
        ".*(pose_position|transform_translation)_x",
        time="time",
        local=_ROS_POSITION,
        quaternion=_ROS_QUATERNION,
        axes="enu",
        allows_other_axes=True,
    ),
    LogLayout(
        "EuRoC",
        "p_rs_r_x_m",
        time="timestamp@ns",
        local=_expand_template("p_rs_r_{}", *LOCAL),
        quaternion=_expand_template("q_rs_{}", *"wxyz"),
        axes=None,
    ),
    GENERIC_LAYOUT,
)
