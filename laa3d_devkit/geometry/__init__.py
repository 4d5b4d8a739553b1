"""Batched rotations, rigid transforms, cameras and boxes.

Units are meters and pixels. The camera coordinate system has x right, y down and z forward; the body coordinate
system has x forward (nose), y left and z up. Quaternions are w, x, y, z.
"""

from laa3d_devkit.geometry import rotations
from laa3d_devkit.geometry.boxes import Box, Boxes
from laa3d_devkit.geometry.boxes2d import Boxes2D
from laa3d_devkit.geometry.camera import Camera
from laa3d_devkit.geometry.cuboid import CORNER_SIGNS, EDGES, FACES
from laa3d_devkit.geometry.cuboid_projection import NEAR_M
from laa3d_devkit.geometry.distortion import distort, undistort
from laa3d_devkit.geometry.overlap import iou_2d
from laa3d_devkit.geometry.pnp import PoseFit, pnp_candidates, solve_pnp
from laa3d_devkit.geometry.rotations import (
    LEVEL,
    angle_between_deg,
    matrix_to_quaternion,
    quaternion_to_matrix,
    quaternion_to_yaw_pitch_roll_deg,
    slerp,
    yaw_pitch_roll_deg_to_quaternion,
)
from laa3d_devkit.geometry.transform import Transform, interpolate_poses
from laa3d_devkit.geometry.vectors import norm

__all__ = [
    "CORNER_SIGNS",
    "EDGES",
    "FACES",
    "LEVEL",
    "NEAR_M",
    "Box",
    "Boxes",
    "Boxes2D",
    "Camera",
    "PoseFit",
    "Transform",
    "angle_between_deg",
    "distort",
    "interpolate_poses",
    "iou_2d",
    "matrix_to_quaternion",
    "norm",
    "pnp_candidates",
    "quaternion_to_matrix",
    "quaternion_to_yaw_pitch_roll_deg",
    "rotations",
    "slerp",
    "solve_pnp",
    "undistort",
    "yaw_pitch_roll_deg_to_quaternion",
]
