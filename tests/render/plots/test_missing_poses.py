"""Trajectory plots of a sequence in which one frame has no camera pose."""

import numpy as np
from matplotlib.figure import Figure

from laa3d_devkit import LAA3D, Boxes, Camera, DatasetWriter, Transform
from laa3d_devkit.geometry import LEVEL
from laa3d_devkit.render import render_trajectories


def test_render_trajectories_stays_in_the_world_frame_when_one_pose_is_missing(tmp_path):
    boxes = Boxes([(0, 0, 50)], (1, 1, 1), LEVEL, category="MAV", track_id=["1"])
    with DatasetWriter(tmp_path) as writer:
        for number in range(5):
            pose = None if number == 2 else Transform.from_vector([100 + number, 0, 0, 1, 0, 0, 0])
            writer.add_frame("s", number, boxes, Camera(400, 400, 160, 90, 320, 180), world_T_camera=pose)
    axes = Figure().add_subplot()
    render_trajectories(LAA3D(tmp_path), ax=axes)
    x_m = np.concatenate([line.get_xdata() for line in axes.lines])
    assert axes.get_xlabel() == "x (m)"
    assert set(x_m[~np.isnan(x_m)]) == {100, 101, 103, 104}
