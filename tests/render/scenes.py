"""Test scenes and reference projections that are independent of the devkit's."""

import itertools

import cv2
import numpy as np
from scipy.spatial import cKDTree
from scipy.spatial.transform import Rotation

from laa3d_devkit import LAA3D, Boxes, Camera, DatasetWriter
from laa3d_devkit.geometry import yaw_pitch_roll_deg_to_quaternion
from laa3d_devkit.media import write_image

CAMERA = Camera(1000, 1000, 640, 360, 1280, 720)
SMALL_CAMERA = Camera(400, 400, 160, 90, 320, 180)
WIREFRAME_ONLY = {"labels": False, "insets": 0, "legend": False}


def make_image(camera=CAMERA, color=(128, 128, 128)):
    return np.full((camera.height, camera.width, 3), color, np.uint8)


def get_changed_mask(picture, image):
    return np.any(picture.array != image, axis=2)


def is_green(array):
    red, green, blue = array.astype(int).transpose(2, 0, 1)
    return (green - red > 45) & (green - blue > 35)


def is_pink(array):
    red, green, blue = array.astype(int).transpose(2, 0, 1)
    return (red - green > 45) & (blue - green > 35)


def get_pixel_centers(mask):
    return np.argwhere(mask)[:, ::-1] + 0.5


def compute_hausdorff_px(points, others):
    """Return the largest distance from any of `points` to the nearest of `others`."""
    return cKDTree(others).query(points)[0].max()


def sample_edge_points(box, count=1500):
    """Points along the twelve edges, in the camera frame."""
    signs = [np.array(sign) for sign in itertools.product((-1, 1), repeat=3)]
    edges = [np.linspace(a, b, count) for a, b in itertools.combinations(signs, 2) if np.sum(a != b) == 1]
    quaternion = box.rotation if box.has_rotation else np.array([0.5, 0.5, -0.5, 0.5])
    return Rotation.from_quat(np.roll(quaternion, -1)).apply(np.concatenate(edges) * box.size / 2) + box.center


def project_with_opencv(points_cam, camera):
    """Project the points in front of the camera with OpenCV."""
    distortion = np.array(camera.distortion or [0.0] * 5)
    return cv2.projectPoints(points_cam[points_cam[:, 2] >= 0.05], np.zeros(3), np.zeros(3), camera.K, distortion)[0][
        :, 0
    ]


def select_inside(pixels, camera):
    return pixels[np.all((pixels > 1) & (pixels < (camera.width - 1, camera.height - 1)), axis=1)]


def sample_boxes(count, seed, range_m=(20, 120), camera=CAMERA):
    rng = np.random.default_rng(seed)
    pixels = rng.uniform(0.03, 0.97, (count, 2)) * (camera.width, camera.height)
    rotation = yaw_pitch_roll_deg_to_quaternion(rng.uniform((-180, -20, -20), (180, 20, 20), (count, 3)))
    center = camera.back_project(pixels, rng.uniform(*range_m, count))
    return Boxes(center, [1, 0.9, 0.4], rotation, category="MAV", track_id=np.arange(count))


def make_box_pair(shift_m=0.0):
    """Return a near MAV on the left of `SMALL_CAMERA` and a far helicopter on its right."""
    center = [[-2 + shift_m, 0, 10], [20, 0, 100]]
    return Boxes(
        center, [[1, 1, 0.5], [12, 10, 4]], yaw_pitch_roll_deg_to_quaternion([60, 0, 0]), category=["MAV", "Helicopter"]
    )


def write_flight(root, frames, camera=SMALL_CAMERA, step=1, **sequence):
    """Write a sequence `flight` of gray images in which the MAV of `make_box_pair` moves right."""
    with DatasetWriter(root) as writer:
        writer.add_sequence("flight", **sequence)
        for index in range(frames):
            write_image(root / "images" / f"{index}.png", make_image(camera))
            writer.add_frame(
                "flight", index * step, make_box_pair(2 * index / frames), camera, image=f"images/{index}.png"
            )
    return LAA3D(root)


def write_results(path, *boxes):
    """A box table for the frame flight/0, with an MAV at 10 m for each (x, score)."""
    rows = [f"flight,0,MAV,{x:+},0,10,1,1,1,0.5,0.5,-0.5,0.5,{score}\n" for x, score in boxes]
    path.write_text("".join(["sequence,frame,category,x,y,z,length,width,height,qw,qx,qy,qz,score\n", *rows]))
    return path
