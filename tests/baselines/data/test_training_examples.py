import pickle
from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch

from laa3d_baselines.data.detection_dataset import TrainingExamples
from laa3d_baselines.data.image_ops import fit_camera, read_resized_image
from laa3d_baselines.data.labeled_image import LabeledImage
from laa3d_baselines.training.detection import build_detection_job
from laa3d_baselines.training.sampler import StepSampler
from laa3d_devkit import Boxes, Camera, LAA3DError
from laa3d_devkit.geometry import LEVEL
from laa3d_devkit.media import write_image
from tests.baselines import toys

MOSAIC = {"mosaic.frames": 3, "mosaic.size": [256, 192]}


def make_sampler(ds, changes=None):
    return StepSampler(build_detection_job(toys.make_tiny_recipe(changes), ds, pretrained=False))


def load_examples(ds, changes, count):
    sampler = make_sampler(ds, changes)
    examples: TrainingExamples = sampler.job.examples
    return [examples.load_example(*sampler.get_example_spec(example)) for example in range(count)]


@pytest.mark.parametrize("changes", [{}, MOSAIC], ids=["frames", "mosaics"])
@pytest.mark.parametrize("suffix", [".png", ".jpg"])
def test_augmentation_keeps_pixels_cameras_and_boxes_aligned(tmp_path, changes, suffix):
    frames = toys.generate_frames(["train"] * 4, sizes=[(768, 512), (401, 333), (300, 500), (160, 90)])
    settings = {"data.input_size": [256, 192], "augment.photometric": False} | changes
    checked_count = 0
    for labeled_image in load_examples(toys.write_dataset(tmp_path, frames, suffix), settings, 12):
        is_bright = labeled_image.image.max(axis=2) > 150
        for box, corners, box2d in zip(
            range(len(labeled_image.boxes)), labeled_image.boxes.corners(), labeled_image.box2d, strict=True
        ):
            projected = corners @ labeled_image.camera.take(box).K.T
            pixels = projected[:, :2] / projected[:, 2:]
            if np.allclose([*pixels.min(axis=0), *pixels.max(axis=0)], box2d):  # no crop has cut it
                outline = cv2.convexHull(np.rint((pixels - 0.5) * 16).astype(np.int32))
                inside = cv2.fillConvexPoly(np.zeros(is_bright.shape, np.uint8), outline, 1, shift=4)
                assert is_bright[cv2.erode(inside, np.ones((3, 3))) > 0].mean() > 0.97
                checked_count += 1
        is_labeled = np.zeros_like(is_bright)
        for x1, y1, x2, y2 in np.vstack([labeled_image.box2d, labeled_image.ignored_px]).astype(int):
            is_labeled[max(y1 - 2, 0) : y2 + 3, max(x1 - 2, 0) : x2 + 3] = True
        assert not (is_bright & ~is_labeled).any()
    assert checked_count > 20


def test_mirror_negates_yaw_and_roll(toy):
    sample = toy.get_sample(0)
    labeled_image = LabeledImage.from_sample(sample, sample.camera, toys.CLASSES)
    flipped = labeled_image.mirror()
    np.testing.assert_allclose(flipped.boxes.yaw_pitch_roll_deg, sample.boxes.yaw_pitch_roll_deg * [-1, 1, -1])
    np.testing.assert_array_equal(flipped.image, sample.image[:, ::-1])
    np.testing.assert_allclose(flipped.box2d, flipped.boxes.box2d(flipped.camera))


def test_example_equals_frame_without_augmentation(toy):
    no_augmentation = {f"augment.{name}": False for name in ("scale", "flip", "photometric")}
    examples: TrainingExamples = make_sampler(toy, no_augmentation | {"data.input_size": [192, 128]}).job.examples
    labeled_image = examples.load_example([2], np.random.default_rng(0))
    np.testing.assert_array_equal(labeled_image.image, toy.get_sample(2).image)
    assert labeled_image.camera == toy.get_sample(2).camera


def test_augmentation_depends_on_epoch_but_not_worker_count(toy):
    sampler = make_sampler(toy, {"train.samples": 12, "train.batch_size": 1})
    without_workers, with_workers = (
        [batch.images for (batch,) in sampler.build_loader(range(12), workers)] for workers in (0, 2)
    )
    assert without_workers[0].dtype == torch.uint8
    assert torch.equal(torch.cat(without_workers), torch.cat(with_workers))
    first, second = ([sampler.get_example_spec(6 * epoch + i)[0][0] for i in range(6)] for epoch in (0, 1))
    assert sorted(first) == sorted(second) == list(range(6)) and first != second
    assert not any(
        torch.equal(without_workers[first.index(frame)], without_workers[6 + second.index(frame)]) for frame in range(6)
    )


def test_sampler_partitions_batch_across_processes(toy):
    job = make_sampler(toy, {"train.batch_size": 7, "train.device_batch": 2}).job
    for processes in (1, 2, 3, 7):
        batches = [
            batch for process in range(processes) for batch in StepSampler(job, process, processes).get_micro_batches(5)
        ]
        assert sorted(example for batch in batches for example in batch) == list(range(35, 42))
        assert max(map(len, batches)) <= 2
    with pytest.raises(LAA3DError, match="among 8 processes"):
        StepSampler(job, 0, 8)


def test_pickled_examples_size_is_independent_of_frame_count(toy, tmp_path):
    frame = next(toys.generate_frames(["train"], sizes=[(32, 32)]))
    small_size, large_size = (
        len(pickle.dumps(make_sampler(ds).job.examples)) for ds in (toy, toys.write_dataset(tmp_path, [frame] * 400))
    )
    assert abs(large_size - small_size) < 200


def test_labeled_image_ignores_occluded_unselected_and_unknown_boxes(tmp_path):
    camera = Camera(200, 200, 96, 64, 192, 128)
    names = ["MAV", "MAV", "eVTOL", "kite"]
    boxes = Boxes([(x, 0, 10) for x in (-3.6, -1.2, 1.2, 3.6)], (0.1, 1, 1), LEVEL, category=names)
    ds = toys.write_dataset(tmp_path, [{"boxes": boxes, "camera": camera, "visibility": [1, 0, 1, 1]}])
    sample = ds.select(category=["MAV", "kite"]).get_sample(0)
    labeled_image = LabeledImage.from_sample(sample, camera, toys.CLASSES)
    np.testing.assert_allclose(labeled_image.boxes.center, [(-3.6, 0, 10)])
    np.testing.assert_allclose(sorted(labeled_image.ignored_px[:, ::2].mean(axis=1)), [72, 120, 168], atol=0.1)


def test_crop_ignores_mostly_truncated_box():
    boxes = Boxes([(0, 0, 10)] * 2, (1, 1, 1), category="MAV")
    box2d = np.array([[10.0, 10, 30, 30], [44, 10, 64, 30]])
    labeled_image = LabeledImage(
        np.zeros((64, 64, 3), np.uint8), Camera(9, 9, 0, 0, 64, 64), boxes, box2d, np.empty((0, 4))
    )
    cropped = labeled_image.crop(14, -4, 36, 64)
    assert (cropped.box2d.tolist(), cropped.ignored_px.tolist()) == ([[0, 14, 16, 34]], [[30, 14, 36, 34]])


def test_training_skips_and_counts_unlabeled_frames(tmp_path, caplog):
    frames = list(toys.generate_frames(["train"] * 5))
    frames[1]["boxes"], frames[2]["boxes"], frames[3]["boxes"] = None, None, []
    sampler = make_sampler(toys.write_dataset(tmp_path, frames))
    assert [sample.number for sample in sampler.job.examples.frames.iter_frames()] == [0, 3, 4]
    assert "2 unlabelled training frames skipped" in caplog.text


def test_mosaic_of_empty_frames_has_no_targets(tmp_path):
    frames = list(toys.generate_frames(["train"] * 2))
    frames[0]["boxes"] = []
    batch = make_sampler(toys.write_dataset(tmp_path, frames), MOSAIC).job.examples[
        [([0, 0, 0], np.random.default_rng(0))]
    ]
    assert (batch.images.shape, batch.count, batch.heatmap.max()) == ((1, 192, 256, 3), 0, 0)


@pytest.mark.parametrize("size", [(960, 540), (910, 512), (400, 225), (100, 56)])
def test_read_resized_image_matches_full_decode(tmp_path, size):
    image = cv2.resize(np.random.default_rng(0).integers(0, 256, (9, 16, 3), np.uint8), (1920, 1080))
    write_image(tmp_path / "a.jpg", image, 98)
    camera = Camera.from_fov(1920, 1080, hfov_deg=40)
    fast = read_resized_image(str(tmp_path / "a.jpg"), camera, fit_camera(camera, size))
    assert np.abs(fast - cv2.resize(image, size, interpolation=cv2.INTER_AREA).astype(float)).mean() < 2
    with pytest.raises(LAA3DError, match="is 1920x1080, but its camera is for 1920x1280"):
        read_resized_image(str(tmp_path / "a.jpg"), replace(camera, height=1280), fit_camera(camera, size))
