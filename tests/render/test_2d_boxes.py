"""Draw 2D labels and 2D results."""

import numpy as np
import pytest

from laa3d_devkit import LAA3D, Boxes, Boxes2D, Camera, DatasetWriter, MissingFieldError
from laa3d_devkit.render.frames.layer_builder2d import create_layer_builder

BOX2D = [100, 60, 300, 160]
DISTORTED_CAMERA = Camera(300, 300, 200, 100, 400, 200, (-0.3, 0, 0, 0, 0))


def write_dataset(root, boxes, camera=None):
    with DatasetWriter(root) as writer:
        writer.add_frame("a", 0, boxes, camera, image_size=(400, 200))
    return LAA3D(root)


def measure_bounds(picture, channel):
    """Return the bounds of the pixels below the warning whose `channel` clearly exceeds another."""
    pixels = picture.array.astype(int)
    rows, columns = np.nonzero((pixels[..., channel] - pixels[..., 1 - channel] > 70)[(top := len(pixels) // 4) :])
    return np.array([columns.min(), rows.min() + top, columns.max() + 1, rows.max() + top + 1])


@pytest.mark.parametrize("camera", [None, DISTORTED_CAMERA])
@pytest.mark.parametrize("scale", [1, 2])
def test_render_frame_draws_2d_label_at_its_pixels(tmp_path, camera, scale):
    ds = write_dataset(tmp_path, Boxes2D(BOX2D, category="drone"), camera)
    picture = ds.render_frame(0, labels=False, legend=False, insets=0, width_px=400 * scale)
    np.testing.assert_allclose(measure_bounds(picture, channel=1), np.multiply(BOX2D, scale), atol=2)


def test_render_frame_draws_2d_result_on_3d_dataset(tmp_path):
    ds = write_dataset(tmp_path, Boxes([0, 0, 20], [1, 1, 1], category="MAV"), DISTORTED_CAMERA)
    picture = ds.render_frame(0, Boxes2D(BOX2D, category="MAV"), labels=False, legend=False, insets=0)
    np.testing.assert_allclose(measure_bounds(picture, channel=0), BOX2D, atol=2)


def test_match_layers_label_2d_boxes_without_range(tmp_path):
    ds = write_dataset(tmp_path, Boxes2D([BOX2D, [0, 0, 9, 9], [20, 0, 50, 30]], category=["drone", "drone", "bird"]))
    results = Boxes2D([BOX2D, BOX2D, [25, 5, 30, 9]], category=["drone", "drone", "bird"], score=[0.4, 0.9, 0.5])
    builder = create_layer_builder(selection := ds.select(category="drone"), np.array([0]), results, color_by="match")
    layers = builder.build_layers(selection.get_sample(0))
    assert {layer.style.name: [layer.label(row) for row in range(len(layer.boxes))] for layer in layers} == {
        "hit": ["drone"],
        "its result": ["drone · 0.90"],
        "miss": ["missed drone"],
        "false positive": ["false drone · 0.40"],
        "not scored": ["bird"],
        "result not scored": ["bird · 0.50"],
    }


def test_close_up_and_sequence_draw_2d_dataset_but_3d_plot_raises(tmp_path):
    ds = write_dataset(tmp_path, Boxes2D(BOX2D, category="drone", track_id=1))
    assert ds.render_annotation(ds.annotation[0]).title == "a/0@0 · drone #1"
    assert ds.render_sequence(out_path=tmp_path / "frames").frame_count == 1
    with pytest.raises(MissingFieldError, match="only 2D boxes"):
        ds.render_trajectories("a")
