import numpy as np
import PIL.Image
import pytest

from laa3d_devkit import Box, Camera, LAA3DError
from laa3d_devkit.geometry import yaw_pitch_roll_deg_to_quaternion
from laa3d_devkit.render import Layer, Style, draw_boxes
from tests.render.scenes import (
    CAMERA,
    WIREFRAME_ONLY,
    compute_hausdorff_px,
    get_changed_mask,
    get_pixel_centers,
    is_green,
    is_pink,
    make_image,
    project_with_opencv,
    sample_boxes,
    sample_edge_points,
    select_inside,
)

WIDE = Camera(1000, 1000, 960, 640, 1920, 1280)
BARREL = Camera(600, 600, 640, 360, 1280, 720, (-0.3, 0.09, 0.001, -0.002, 0))


def render_wireframe_mask(camera, boxes):
    image = make_image(camera)
    return get_changed_mask(draw_boxes(image, camera, boxes, **WIREFRAME_ONLY), image)


@pytest.mark.parametrize(
    ("camera", "box"),
    [
        (CAMERA, Box([1, -0.5, 12], [3, 2, 1])),
        (CAMERA, Box([7.5, 4, 12], [3, 2, 1])),
        (WIDE, Box([1.5, 0, 1], [4, 1, 1])),
        (CAMERA, Box([0, 0, 0], [10, 2, 1])),
        (BARREL, Box([0.5, -1.2, 4], [1, 7, 1])),
        (BARREL, Box([1.5, 0, 1], [4, 1, 1])),
    ],
    ids=["plain", "cut by the edge", "across the near plane", "round the camera", "bent", "bent and near"],
)
def test_wireframe_matches_opencv_projection(camera, box):
    expected_px, drawn_px = (
        project_with_opencv(sample_edge_points(box), camera),
        get_pixel_centers(render_wireframe_mask(camera, box)),
    )
    assert compute_hausdorff_px(drawn_px, expected_px) < 6
    assert compute_hausdorff_px(select_inside(expected_px, camera), drawn_px) < 1


@pytest.mark.parametrize("seed", range(4))
def test_wireframe_covers_rotated_box_edges(seed):
    box = sample_boxes(1, seed, (3, 8))[0]
    assert (
        compute_hausdorff_px(
            select_inside(project_with_opencv(sample_edge_points(box), CAMERA), CAMERA),
            get_pixel_centers(render_wireframe_mask(CAMERA, box)),
        )
        < 1
    )


@pytest.mark.parametrize("shift_px", [0, 0.25, 0.5])
def test_wireframe_has_subpixel_accuracy(shift_px):
    box = Box([shift_px / 100, 0, 10.0005], [0.001, 1, 1])
    row = draw_boxes(make_image(color=(12, 14, 18)), CAMERA, box, **WIREFRAME_ONLY).array[360, 680:700, 1] - 14.0
    assert np.average(np.arange(680, 700) + 0.5, weights=row) == pytest.approx(690 + shift_px, abs=0.2)
    assert np.any((row > 10) & (row < 200))


@pytest.mark.parametrize("camera", [CAMERA, BARREL])
def test_wireframe_omits_box_behind_camera(camera):
    box = Box([0.2, 0.1, -10], [2, 2, 1], yaw_pitch_roll_deg_to_quaternion([30, 0, 0]), category="MAV")
    assert np.array_equal(draw_boxes(make_image(), camera, box).array, make_image())


def test_wireframe_is_clipped_at_near_plane():
    drawn_px = get_pixel_centers(
        render_wireframe_mask(WIDE, Box([1.5, 0, 1], [4, 1, 1], yaw_pitch_roll_deg_to_quaternion([0, 0, 0])))
    )
    assert drawn_px[:, 1].min() > 160 - 6
    assert drawn_px[:, 1].max() < 1120 + 6
    assert drawn_px[:, 0].max() > 1919


def test_draw_boxes_labels_box_larger_than_image():
    camera = Camera(12000, 12000, 960, 640, 1920, 1280)
    box, image = Box([0, 0, 50], [4, 12, 6], category="Helicopter"), make_image(camera)
    assert not render_wireframe_mask(camera, box).any()
    picture = draw_boxes(image, camera, box)
    assert is_green(picture.array).sum() > 200
    assert get_changed_mask(picture, image).mean() < 0.01
    assert not picture.notes


def test_wireframe_avoids_distortion_foldback():
    camera = Camera(1000, 1000, 640, 360, 1280, 720, (-0.3, 0, 0, 0, 0))
    box = Box([18, 0, 10], [0.5, 0.5, 0.5], yaw_pitch_roll_deg_to_quaternion([20, 0, 0]), category="MAV")
    assert len(
        select_inside(project_with_opencv(sample_edge_points(box), camera), camera)
    )  # the bare polynomial does fold back
    assert np.array_equal(draw_boxes(make_image(), camera, box).array, make_image())


@pytest.mark.parametrize(("angles_deg", "way"), [([90, 0, 0], (1, 0)), ([-90, 0, 0], (-1, 0)), ([0, 90, 0], (0, -1))])
def test_heading_marker_points_forward(angles_deg, way):
    extent_px = (
        get_pixel_centers(
            render_wireframe_mask(CAMERA, Box([0, 0, 20], [4, 1, 1], yaw_pitch_roll_deg_to_quaternion(angles_deg)))
        )
        - (640, 360)
    ) @ way
    assert extent_px.max() == pytest.approx(1000 * (2 + 0.3 * 4) / 20, abs=6)
    assert extent_px.min() == pytest.approx(-1000 * 2 / 19.5, abs=4)


def test_heading_marker_is_omitted_without_rotation():
    center = np.s_[340:380, 620:660]
    assert render_wireframe_mask(CAMERA, Box([0, 0, 10], [2, 2, 2], yaw_pitch_roll_deg_to_quaternion([0, 0, 0])))[
        center
    ].all()
    assert not render_wireframe_mask(CAMERA, Box([0, 0, 10], [2, 2, 2]))[center].any()


def test_ground_truth_is_visible_under_exact_prediction():
    box = Box([1, 0.5, 10], [3, 2, 1], yaw_pitch_roll_deg_to_quaternion([40, 10, 5]))
    array = draw_boxes(make_image(), CAMERA, box, box, **WIREFRAME_ONLY).array
    assert is_green(array).sum() > 300
    assert is_pink(array).sum() > 300


@pytest.mark.parametrize("color", [(0, 0, 0), (255, 255, 255), (80, 255, 120)])
@pytest.mark.parametrize("width", [160, 1280, 3840])
def test_wireframe_contrasts_with_any_background(color, width):
    camera = CAMERA.resize(width, width * 9 // 16)
    array = draw_boxes(make_image(camera, color), camera, Box([0, 0, 10], [1, 3, 2]), **WIREFRAME_ONLY).array
    brightness = array[len(array) // 2] @ [0.3, 0.6, 0.1]
    assert np.count_nonzero(np.abs(brightness - brightness[0]) > 50) >= 2 * max(1, width // 1280)


def test_draw_boxes_copies_any_image_type():
    image, boxes = make_image(), sample_boxes(3, 0)
    expected = draw_boxes(image, CAMERA, boxes).array
    assert np.array_equal(image, make_image())
    assert not np.array_equal(image, expected)
    for other in (
        image[..., 0],
        image[..., ::-1],
        np.asfortranarray(image),
        PIL.Image.fromarray(image).convert("RGBA"),
    ):
        assert np.array_equal(draw_boxes(other, CAMERA, boxes).array, expected)


@pytest.mark.parametrize(("width", "height"), [(1, 1), (16, 9), (2000, 8), (8, 600)])
def test_draw_boxes_preserves_extreme_image_sizes(width, height):
    camera = Camera(100, 100, width / 2, height / 2, width, height)
    boxes = sample_boxes(5, 0, camera=camera)
    picture = draw_boxes(make_image(camera), camera, boxes, boxes)
    assert picture.array.shape == (height, width, 3)
    assert get_changed_mask(picture, make_image(camera)).any()


@pytest.mark.parametrize(
    ("attempt", "words"),
    [
        (lambda: draw_boxes(make_image() / 255, CAMERA, None), "must be uint8"),
        (lambda: draw_boxes(make_image()[::2, ::2], CAMERA, None), r"camera.resize\(640, 360\)"),
        (lambda: draw_boxes(make_image(), CAMERA.K, None), "Camera.from_matrix"),
        (lambda: draw_boxes(make_image(), Camera(np.ones(2), 1, 0, 0, 1280, 720), None), "a batch"),
        (lambda: draw_boxes(make_image(), CAMERA, np.zeros((2, 7))), "must be Boxes"),
        (lambda: draw_boxes(make_image(), CAMERA, None, insets=-1), "insets must be an integer"),
        (lambda: Layer(sample_boxes(2, 0), labels=["one"]), "1 labels for 2 boxes"),
        (lambda: Style("mine", (1.0, 0.5, 0.0)), "from 0 to 255"),
    ],
)
def test_draw_boxes_rejects_invalid_input(attempt, words):
    with pytest.raises(LAA3DError, match=words):
        attempt()
