import itertools
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from laa3d_devkit import Box, Boxes, Camera, LAA3DError, Transform
from laa3d_devkit.geometry import EDGES, LEVEL, iou_2d, yaw_pitch_roll_deg_to_quaternion
from tests import naive_geometry as naive

CAMERA = Camera(1000, 1000, 960, 640, 1920, 1280)
ALIGNED = (1, 0, 0, 0)


def make_random_boxes(seed, count, low=(-8, -6, -3), high=(8, 6, 12)):
    rng = np.random.default_rng(seed)
    return Boxes(rng.uniform(low, high, (count, 3)), rng.uniform(0.2, 5, (count, 3)), rng.normal(size=(count, 4)))


def test_corners_start_with_the_nose_in_nuscenes_order():
    corners = Box([0, 0, 10], [4, 2, 1], LEVEL).corners()
    assert_allclose(corners[:4], [[-1, -0.5, 12], [1, -0.5, 12], [1, 0.5, 12], [-1, 0.5, 12]])
    assert_allclose(corners[4:], corners[:4] - [0, 0, 4])


def test_box2d_is_none_behind_camera():
    box = Box([0, 0, -10], [1, 1, 1], LEVEL)
    assert box.box2d(CAMERA) is None
    assert (box.truncation(CAMERA), box.size_px(CAMERA)) == (1, 0)


def test_box2d_is_clipped_at_near_plane():
    assert_allclose(Box([1.5, 0, 1], [1, 1, 4], ALIGNED).box2d(CAMERA), [1293.333, 160, 1920, 1120], atol=1e-3)


def test_box2d_fills_image_when_all_corners_are_outside():
    camera = Camera(12000, 12000, 960, 640, 1920, 1280)
    assert_allclose(Box([0, 0, 50], [12, 6, 4], ALIGNED).box2d(camera), [0, 0, 1920, 1280], atol=1e-9)


def test_box2d_and_truncation_match_reference():
    boxes = make_random_boxes(0, 1500)
    focal = np.random.default_rng(1).uniform(300, 4000, len(boxes))
    cameras = Camera(focal, focal * 1.1, 900, 600, 1920, 1280, skew=2.0)
    found = zip(boxes, cameras.K, boxes.box2d(cameras), boxes.truncation(cameras), strict=True)
    for box, K, bounds, truncation in found:
        expected = naive.compute_box2d(box.center, box.size, box.rotation, K, 1920, 1280)
        assert_allclose(bounds, expected or [np.nan] * 4, atol=1e-5)
        unclipped = naive.compute_outline(box.center, box.size, box.rotation, K)
        seen = unclipped.intersection(naive.shapely.box(0, 0, 1920, 1280)).area
        assert truncation == pytest.approx(1 - seen / unclipped.area if seen else 1, abs=1e-7)


def test_box2d_follows_distorted_edges():
    camera = Camera(1000, 1000, 960, 640, 1920, 1280, (-0.2, 0.05, 0.001, -0.001, 0))
    boxes = Boxes.concatenate(
        [make_random_boxes(2, 60, (-8, -6, 6)), make_random_boxes(3, 60, (-90, -60, 200), (90, 60, 300))]
    )
    steps = np.linspace(0, 1, 3000)[:, None, None]
    compared = 0
    for box, bounds in zip(boxes, boxes.box2d(camera), strict=True):
        start, end = box.corners()[EDGES.T]
        points = (start + steps * (end - start)).reshape(-1, 3)
        pixels = camera.project(points)[camera.sees(points)]
        image_corners = camera.rays([[0, 0], [1920, 0], [0, 1280], [1920, 1280]])
        if len(pixels) and not box.contains(np.linspace(0, 30, 900)[:, None, None] * image_corners).any():
            assert_allclose(bounds, [*pixels.min(axis=0), *pixels.max(axis=0)], atol=0.5)
            compared += 1
    assert compared > 80


def test_box2d_is_unchanged_by_negligible_distortion():
    boxes = make_random_boxes(4, 300)
    faint = Camera(1000, 1000, 960, 640, 1920, 1280, (1e-12, 0, 0, 0, 0))
    assert_allclose(boxes.box2d(faint), boxes.box2d(CAMERA), atol=1e-4)


def test_iou_3d_matches_reference():
    a, b = make_random_boxes(5, 16, (-1, -1, -1), (2, 2, 2)), make_random_boxes(6, 16, (-1, -1, -1), (2, 2, 2))
    expected = [[naive.compute_iou_3d(first, second) for second in b] for first in a]
    assert np.count_nonzero(expected) > 100
    assert_allclose(a.iou_3d(b), expected, atol=1e-9)


@pytest.mark.parametrize(("shift", "iou"), [(0, 1), (0.5, 1 / 3), (1, 0)])
@pytest.mark.parametrize("axis", range(3))
def test_iou_3d_handles_coplanar_faces(axis, shift, iou):
    boxes = make_random_boxes(7, 300, (-300, -300, 0), (300, 300, 300))
    step = boxes.rotation_matrix[:, :, axis] * boxes.size[:, [axis]]
    moved = boxes.replace(center=boxes.center + shift * step)
    assert_allclose(np.diag(boxes.iou_3d(moved)), iou, atol=1e-9)


def test_iou_3d_is_invariant_to_axis_permutation():
    for box, turn in itertools.product(make_random_boxes(8, 100), ([0, 1, 0, 0], [0, 0, 1, 0], [1, 0, 0, 1])):
        size = box.size[[1, 0, 2]] if turn[0] else box.size
        assert box.iou_3d(Box(box.center, size, (box.pose @ Transform(turn)).rotation)) == pytest.approx(1)


def test_iou_2d():
    others = [[1, 1, 3, 3], [2, 0, 4, 2], [np.nan] * 4, [0, 0, 2, 2]]
    assert_allclose(iou_2d([0, 0, 2, 2], others), [1 / 7, 0, 0, 1])


def test_contains_finds_interior_points():
    box = Box([0, 0, 10], [4, 2, 1], yaw_pitch_roll_deg_to_quaternion([90, 0, 0]))
    assert box.contains([[1.9, 0, 10], [0, 0, 11.1], [0, 0.6, 10]]).tolist() == [True, False, False]
    assert box.contains(box.corners()).all()


def test_mirror_negates_roll():
    box = Box([2, 1, 20], [4, 2, 1], yaw_pitch_roll_deg_to_quaternion([30, 10, -20]))
    assert_allclose(box.mirror().center, [-2, 1, 20])
    assert_allclose(box.mirror().yaw_pitch_roll_deg, [-30, 10, 20])
    assert_array_equal(box.mirror().mirror().rotation, box.rotation)
    x1, y1, x2, y2 = box.box2d(CAMERA)
    assert_allclose(box.mirror().box2d(CAMERA.mirror()), [1920 - x2, y1, 1920 - x1, y2])


def test_transforming_boxes_transforms_their_corners():
    boxes, world_T_camera = make_random_boxes(9, 20), Transform([1, 2, 3, 4], [5, 6, 7])
    assert_allclose(boxes.transform(world_T_camera).corners(), world_T_camera.apply(boxes.corners()), atol=1e-12)


def test_interpolation():
    start = Box([0, 0, 10], [1, 1, 1], LEVEL, category="MAV")
    middle = start.interpolate(Box([4, 0, 10], [3, 1, 1], yaw_pitch_roll_deg_to_quaternion([80, 0, 0])), 0.25)
    assert_allclose(
        [*middle.center, *middle.size, *middle.yaw_pitch_roll_deg], [1, 0, 10, 1.5, 1, 1, 20, 0, 0], atol=1e-9
    )
    assert middle.category == "MAV"


def test_unknown_rotation_stays_nan_but_has_corners():
    box = Box([0, 0, 10], [4, 2, 1])
    assert box.orientation is None
    assert np.isnan(box.yaw_pitch_roll_deg).all()
    assert_allclose(box.box2d(CAMERA), box.replace(rotation=LEVEL).box2d(CAMERA))


def test_boxes_are_immutable_values():
    center = np.array([[0.0, 0, 10]])
    boxes = Boxes(center, [1, 1, 1], LEVEL, category="MAV", score=0.5)
    center[0, 0] = 99
    assert boxes.center[0, 0] == 0
    with pytest.raises(ValueError, match="read-only"):
        boxes[0].center[0] = 1
    with pytest.raises(AttributeError):
        boxes[0].center = center
    assert pickle.loads(pickle.dumps(boxes[-1])).score == 0.5
    assert_allclose(boxes[0].orientation.rotation_matrix, boxes.rotation_matrix[0])
    assert "MAV" in repr(boxes)


def test_empty_batch_is_supported():
    none = Boxes([], [])
    assert (none.corners().shape, none.box2d(CAMERA).shape, none.iou_3d(none).shape) == ((0, 8, 3), (0, 4), (0, 0))


@pytest.mark.parametrize(
    ("center", "size", "words"),
    [([0, 0, np.nan], [1, 1, 1], "finite"), ([0, 0, 1], [1, 0, 1], "positive"), ([0, 0], [1, 1, 1], "shape")],
)
def test_invalid_boxes_raise(center, size, words):
    with pytest.raises(LAA3DError, match=words):
        Box(center, size, LEVEL)
