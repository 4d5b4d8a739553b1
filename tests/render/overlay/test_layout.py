import itertools

import numpy as np
import pytest
import shapely
from scipy.ndimage import label

from laa3d_devkit import Box, Boxes
from laa3d_devkit.render import Layer, Style, draw_boxes, draw_layers
from laa3d_devkit.render.overlay.canvas import Canvas
from laa3d_devkit.render.overlay.layers import RESULT, Scene
from laa3d_devkit.render.overlay.layout import compute_layout
from laa3d_devkit.render.overlay.legend import render_legend
from laa3d_devkit.render.overlay.text import render_text_mask
from tests.render.scenes import (
    CAMERA,
    get_changed_mask,
    get_pixel_centers,
    is_green,
    is_pink,
    make_image,
    project_with_opencv,
    sample_boxes,
    sample_edge_points,
)


def compute_test_layout(count, seed):
    gt_boxes = sample_boxes(count, seed)
    layers = [Layer(gt_boxes), Layer(gt_boxes.replace(center=gt_boxes.center + 0.1, score=0.5), RESULT)]
    canvas = Canvas(make_image())
    legend = render_legend(canvas, "flight/0", layers, [])
    plan = compute_layout(canvas, Scene(layers, CAMERA), [legend], labels=True, max_insets=6)
    return plan, [box for layer in layers for box in layer.boxes]


@pytest.mark.parametrize(("count", "seed"), [(1, 0), (4, 1), (12, 2), (12, 3), (200, 4)])
def test_layout_avoids_overlaps(count, seed):
    plan, boxes = compute_test_layout(count, seed)
    aircraft = shapely.union_all(
        [shapely.MultiPoint(project_with_opencv(sample_edge_points(b, 2), CAMERA)).convex_hull for b in boxes]
    )
    placed = [shapely.box(*item.rect) for item in (*plan.labels, *plan.insets)]
    assert not any(item.intersects(aircraft) for item in placed)
    everything = [*placed, shapely.box(*plan.panel_rects[0])]
    assert not any(a.intersects(b) for a, b in itertools.combinations(everything, 2))
    assert all(shapely.box(0, 0, 1280, 720).covers(item) for item in everything)
    assert sum(item.area for item in everything) < 0.3 * 1280 * 720
    for inset, other in itertools.permutations(plan.insets, 2):
        assert not shapely.LineString(inset.connector_px).crosses(shapely.box(*other.rect))
    if count <= 12:
        assert len(plan.labels) == 2 * count
        assert plan.insets
    else:
        assert len(plan.labels) > 10
        assert f"No room for {2 * count - len(plan.labels)} labels" in plan.omissions[0]


def test_draw_boxes_notes_omitted_insets():
    (note,) = draw_boxes(make_image(), CAMERA, sample_boxes(12, 0, (60, 120)), insets=2).notes
    assert note == "No room for 10 insets."


@pytest.mark.parametrize("center_px", [(500, 300), (3, 716)])
def test_inset_magnifies_source_pixels(center_px):
    image, (u, v) = make_image(), center_px
    image[v - 1 : v + 1, u - 1 : u + 1] = (255, 0, 0)
    box = Box(CAMERA.back_project(center_px, 100), [0.01, 0.5, 0.5])
    array = draw_boxes(image, CAMERA, box, labels=False).array
    away = np.ones((720, 1280), bool)
    away[max(v - 20, 0) : v + 20, max(u - 20, 0) : u + 20] = False
    red_px = get_pixel_centers((array[..., 0] > 190) & (array[..., 1] < 65) & away)
    box_px = get_pixel_centers(is_green(array) & away)
    zoom = np.ptp(box_px, axis=0).mean() / 5
    assert zoom > 6
    assert np.ptp(red_px, axis=0) == pytest.approx([2 * zoom] * 2, abs=4)
    assert red_px.mean(axis=0) == pytest.approx((box_px.min(axis=0) + box_px.max(axis=0)) / 2, abs=1)


def test_inset_connector_is_continuous():
    image = make_image()
    white = draw_boxes(image, CAMERA, Box([0, 0, 100], [1, 1, 0.4]), labels=False).array.min(axis=2) > 160
    parts, _ = label(white, np.ones((3, 3)))
    (joined,) = set(parts[345:375, 625:655].ravel()) - {0}
    assert np.ptp(get_pixel_centers(parts == joined), axis=0).min() > 200


def test_inset_is_omitted_for_large_truncated_box():
    for box in (Box([0, 0, 10], [1, 1, 1]), Box([7.1, 4.2, 10], [1, 1, 1])):
        picture = draw_boxes(make_image(), CAMERA, box)
        assert get_changed_mask(picture, make_image()).any()
        assert np.array_equal(picture.array, draw_boxes(make_image(), CAMERA, box, insets=0))


def test_label_shows_class_track_range_and_score():
    boxes = Boxes(
        [[3, 0, 4], [0, 0, 250.4]], [1, 1, 1], category=["MAV", "x" * 40], track_id=[7, None], score=[0.914, -3]
    )
    assert [Layer(boxes).label(row) for row in (0, 1)] == ["MAV #7 · 5.0 m · 0.91", f"{'x' * 23}… · 250 m · -3.00"]
    assert Layer(Boxes([0, 0, 9], [1, 1, 1])).label(0) == "9.0 m"


@pytest.mark.parametrize("names", [("é", "e"), ("Дрон", "Борт"), ("无人机", "直升机")])
def test_text_mask_distinguishes_non_ascii_names(names):
    first, second = (render_text_mask(name, 13) for name in names)
    assert first.any()
    assert second.any()
    assert not np.array_equal(first, second)


def test_legend_appears_only_with_results():
    behind = Box([0, 0, -5], [1, 1, 1])
    corner = draw_boxes(make_image(), CAMERA, behind, behind).array[:40, :300]
    assert is_green(corner).any()
    assert is_pink(corner).any()
    assert np.array_equal(draw_boxes(make_image(), CAMERA, behind).array, make_image())


def test_draw_layers_applies_custom_colors_and_labels():
    box, style = Boxes([0, 0, 10], [1, 1, 1]), Style("miss", (255, 160, 0))
    short, long, none = (
        get_changed_mask(
            picture := draw_layers(make_image(), CAMERA, [Layer(box, style, [text])], legend=False), make_image()
        ).sum()
        for text in ("a", "a much longer text", "")
    )
    assert none < short < long
    assert (picture.array[..., 0] > 230).any()
    assert not is_green(picture.array).any()
