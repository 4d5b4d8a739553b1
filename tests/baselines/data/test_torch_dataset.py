import pickle

import cv2
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from laa3d_baselines.data import DetectionDataset, collate_batch, transforms
from laa3d_baselines.training.detection import train
from laa3d_devkit import LAA3DError
from tests.baselines import toys

AUGMENTATION = transforms.Compose(
    [transforms.RandomResizedCrop((96, 48)), transforms.RandomHorizontalFlip(), transforms.ColorJitter()]
)


@pytest.fixture(scope="module")
def mixed_dataset(tmp_path_factory):
    """Two frames of different sizes, a frame without boxes and an unlabeled frame."""
    frames = list(toys.generate_frames(["train"] * 3 + ["test"], sizes=((192, 128), (160, 144))))
    frames[2]["boxes"], frames[3]["boxes"] = frames[2]["boxes"][:0], None
    return toys.write_dataset(tmp_path_factory.mktemp("mixed"), frames)


def test_detection_dataset_returns_stored_values_without_transform(toy):
    dataset, sample = DetectionDataset(toy), toy.get_sample(-1)
    item = pickle.loads(pickle.dumps(dataset))[-1]
    assert len(dataset) == len(list(dataset)) == 11
    assert item["token"] == sample.token
    np.testing.assert_array_equal(item["image"].permute(1, 2, 0), sample.image)
    np.testing.assert_allclose(item["K"], sample.camera.K, rtol=1e-6)
    for name in ("center", "size", "rotation"):
        np.testing.assert_allclose(item["target"][name], getattr(sample.boxes, name), rtol=1e-6)
    np.testing.assert_allclose(item["target"]["box2d"], sample.boxes.box2d(sample.camera), rtol=1e-6)
    assert [dataset.categories[label] for label in item["target"]["label"]] == list(sample.boxes.category)


def test_detection_dataset_ignores_classes_outside_categories(toy):
    dataset = DetectionDataset(toy, categories=["bird", "evtol"])
    assert dataset.categories == ["bird", "eVTOL"]
    assert dataset[0]["target"]["label"].tolist() == [1]
    assert dataset[0]["target"]["ignored_box2d"].shape == (2, 4)


def test_detection_dataset_never_presents_unlabeled_frame_as_background(mixed_dataset):
    assert len(DetectionDataset(mixed_dataset)) == 3
    item = DetectionDataset(mixed_dataset, AUGMENTATION, include_unlabeled=True)[3]
    assert item["target"]["ignored_box2d"].tolist() == [[0, 0, 96, 48]]
    with pytest.raises(LAA3DError, match="include_unlabeled=True"):
        DetectionDataset(mixed_dataset.select(split="test"))


def test_collate_batch_pads_right_and_bottom(mixed_dataset):
    items = list(DetectionDataset(mixed_dataset))
    batch = collate_batch(items)
    assert (batch["image"].shape, batch["image"].dtype) == ((3, 3, 144, 192), torch.uint8)
    assert batch["image"].is_contiguous()
    assert batch["image_size"].tolist() == [[192, 128], [160, 144], [192, 128]]
    assert torch.equal(batch["image"][1, :, :, :160], items[1]["image"])
    assert batch["token"] == ["s/0", "s/1", "s/2"]
    assert {name: tuple(values.shape) for name, values in batch["targets"][2].items()} == {
        "center": (0, 3),
        "size": (0, 3),
        "rotation": (0, 4),
        "box2d": (0, 4),
        "ignored_box2d": (0, 4),
        "label": (0,),
    }


@pytest.mark.filterwarnings("ignore:This process.*is multi-threaded", "ignore:This DataLoader will create")
@pytest.mark.parametrize("worker_count", [0, 2])
def test_data_loader_is_reproducible_and_varies_by_worker_and_epoch(toy, worker_count):
    loader = DataLoader(
        DetectionDataset(toy, AUGMENTATION), sampler=[0, 0], num_workers=worker_count, collate_fn=collate_batch
    )

    def load_epochs(seed, epoch_count):
        torch.manual_seed(seed)
        return [batch["image"].numpy().tobytes() for _ in range(epoch_count) for batch in loader]

    images = load_epochs(0, 2)
    assert load_epochs(0, 1) == images[:2]
    assert len({*images, *load_epochs(1, 1)}) == 6


def test_detection_dataset_rejects_image_that_does_not_match_camera(toy):
    def resize_pixels(labeled_image):
        return type(labeled_image)(**vars(labeled_image) | {"image": cv2.resize(labeled_image.image, (8, 8))})

    with pytest.raises(LAA3DError, match=r"\(8, 8, 3\) for s/0.*192x128"):
        DetectionDataset(toy, resize_pixels)[0]


@pytest.mark.parametrize("categories", ["MAV", ["MAV", "mav"], ["bird"], [0, 1]])
def test_detection_dataset_rejects_invalid_categories(toy, categories):
    with pytest.raises(LAA3DError, match="categories must"):
        DetectionDataset(toy, categories=categories)


def test_collate_batch_rejects_samples_of_unwrapped_dataset(toy):
    with pytest.raises(LAA3DError, match=r"Pass DetectionDataset\(ds\)"):
        next(iter(DataLoader(toy, collate_fn=collate_batch)))


def test_train_rejects_single_dataset_as_also(toy, tmp_path):
    with pytest.raises(LAA3DError, match="also must be a list"):
        train("monolaa-cpu", toy, tmp_path, also=toy)
