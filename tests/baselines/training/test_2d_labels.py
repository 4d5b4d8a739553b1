"""`train --also` with datasets that have only 2D boxes."""

import numpy as np
import pytest
import torch

from laa3d_baselines import train
from laa3d_baselines.data.labeled_image import has_known_range
from laa3d_baselines.data.labels2d import ANY_CLASS, get_training_frame
from laa3d_baselines.data.torch_dataset import DetectionDataset
from laa3d_baselines.training.detection import build_detection_job
from laa3d_baselines.training.fingerprint import compute_fingerprint
from laa3d_devkit import LAA3D, Boxes2D, DatasetWriter, LAA3DError
from laa3d_devkit.media import write_image
from tests.baselines import methods, toys, zooms

BOX2D = np.array([[40.0, 30, 80, 50], [120, 70, 150, 100]])


def write_2d_dataset(root, categories, box2d=BOX2D):
    write_image(root / "image.png", np.full((128, 192, 3), 90, np.uint8))
    with DatasetWriter(root) as writer:
        for number in range(20):
            boxes = Boxes2D(box2d, category=categories)
            writer.add_frame("clip", number, boxes, image="image.png", image_size=(192, 128))
    return LAA3D(root)


def build_job(toy, additional, changes=None, make_recipe=toys.make_tiny_recipe):
    recipe = make_recipe({"data.also_share": 0.999} | (changes or {}))
    return build_detection_job(recipe, toy, pretrained=False, also=[additional])


def test_2d_label_becomes_placeholder_on_its_ray(toy, tmp_path):
    job = build_job(toy, write_2d_dataset(tmp_path, ["mav", "bird"]), {"data.background_classes": ["Bird"]})
    (labeled_image,) = job.examples.load_originals([0], np.random.default_rng(0))
    assert list(labeled_image.boxes.category) == ["MAV"] and not has_known_range(labeled_image.boxes).any()
    np.testing.assert_allclose(np.vstack([labeled_image.box2d, labeled_image.negatives_px]), BOX2D)
    np.testing.assert_allclose(labeled_image.camera.project(labeled_image.boxes.center), [[60, 40]])
    assert labeled_image.boxes.center[0, 2] == pytest.approx(labeled_image.camera.fx / 40)


def test_nominal_field_of_view_varies_by_frame(tmp_path):
    cameras = [get_training_frame(sample).camera for sample in write_2d_dataset(tmp_path, "MAV").iter_frames()]
    hfov_deg = np.degrees([2 * np.arctan(96 / camera.fx) for camera in cameras])
    assert 8 <= hfov_deg.min() < 15 and 35 < hfov_deg.max() <= 55


def test_center_model_trains_only_heatmap_of_best_class_on_unmatched_class(toy, tmp_path):
    job = build_job(toy, write_2d_dataset(tmp_path, "drone"))
    (labeled_image,) = job.examples.load_originals([0], np.random.default_rng(0))
    assert list(labeled_image.boxes.category) == [ANY_CLASS] * 2
    batch, outputs = job.examples.encode_targets([labeled_image]), []
    job.model.network.register_forward_hook(lambda module, inputs, output: outputs.append(output[0]))
    losses = job.model(batch)
    assert [name for name, loss in losses.items() if loss != 0] == ["heatmap"]
    (gradient,) = torch.autograd.grad(losses["heatmap"], outputs)
    center_gradients = gradient[0, :, batch.any_class_mask[0, 0]]
    assert (center_gradients < 0).sum(dim=0).tolist() == [1, 1] and (center_gradients <= 0).all()


def test_zoom_allows_every_type_for_unmatched_class(toy, tmp_path):
    job = build_job(toy, write_2d_dataset(tmp_path, ["drone", "evtol"]), make_recipe=zooms.make_tiny_recipe)
    batch = job.examples[[([0] * job.samples_per_example, np.random.default_rng(0))]]
    assert {tuple(row) for row in batch.allowed_types.tolist()} == {
        (True,) * len(job.model.catalog.aircraft_types),
        tuple(entry.category == "eVTOL" for entry in job.model.catalog.aircraft_types),
    }
    assert all(loss.isfinite() for loss in job.model(batch).values())


def test_mosaic_of_2d_and_3d_frames_keeps_unknown_ranges(toy, tmp_path):
    changes = {"data.also_share": 0.5, "mosaic.frames": 6, "mosaic.size": [192, 128]}
    examples = build_job(toy, write_2d_dataset(tmp_path, "drone"), changes).examples
    boxes = examples.load_example([0] * 6, np.random.default_rng(1)).boxes
    assert 0 < has_known_range(boxes).sum() < len(boxes)
    np.testing.assert_array_equal(has_known_range(boxes), boxes.category != ANY_CLASS)


@pytest.mark.parametrize("categories", [["drone", "plane"], ["MAV", "birds"]])
def test_also_rejects_ambiguous_classes(toy, tmp_path, categories):
    with pytest.raises(LAA3DError, match=r"data\.background_classes"):
        build_job(toy, write_2d_dataset(tmp_path, categories))


@pytest.mark.parametrize("name", ["monodetr", "yolox-6d"])
def test_also_rejects_2d_labels_for_other_models(toy, tmp_path, name):
    with pytest.raises(LAA3DError, match="only 2D boxes"):
        build_job(toy, write_2d_dataset(tmp_path, "MAV"), make_recipe=lambda _: methods.make_tiny_recipe(name))


def test_train_rejects_2d_main_dataset(tmp_path):
    with pytest.raises(LAA3DError, match="--also"):
        train(toys.make_tiny_recipe(), write_2d_dataset(tmp_path, "MAV"), tmp_path / "run")


def test_fingerprint_depends_on_2d_boxes(tmp_path):
    datasets = [write_2d_dataset(tmp_path / str(shift), "MAV", BOX2D + shift) for shift in (0, 1)]
    assert len({compute_fingerprint(ds)["labels_sha256"] for ds in datasets}) == 2


def test_detection_dataset_gives_2d_labels_no_position(tmp_path):
    target = DetectionDataset(write_2d_dataset(tmp_path, ["drone", "bird"]), categories=["drone"])[0]["target"]
    assert target["center"].isnan().all() and target["box2d"].tolist() == BOX2D[:1].tolist()
    assert target["ignored_box2d"].tolist() == BOX2D[1:].tolist()
