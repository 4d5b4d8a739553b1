import pytest
from numpy.testing import assert_allclose

from laa3d_devkit import LAA3DError
from tests.scenes import make_box_row, make_dataset


def test_velocity_stays_in_world_frame_when_one_pose_is_missing(tmp_path):
    pose = {"camera_y": 0, "camera_z": 0, "camera_qw": 1, "camera_qx": 0, "camera_qy": 0, "camera_qz": 0}
    rows = [make_box_row(-n, frame=n, track_id=1, timestamp=n, camera_x=3 * n, **pose) for n in range(4)]
    ds = make_dataset(tmp_path, [*rows, make_box_row(-4, frame=4, track_id=1, timestamp=4)])
    assert_allclose(ds.box_velocity("s/1@0"), [2, 0, 0])
    assert ds.select(frame=[0, 1, 2, 3]).get_trajectory("s#1").coordinates == "world"
    for operation in (lambda: ds.box_velocity("s/3@0"), lambda: ds.get_trajectory("s#1")):
        with pytest.raises(LAA3DError, match="s/4 has no world_T_camera"):
            operation()
