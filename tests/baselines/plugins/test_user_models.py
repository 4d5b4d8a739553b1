import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

from laa3d_baselines import Detector, load_recipe, predict, register_model, registry, train
from laa3d_baselines.data import DetectionDataset, collate_batch, transforms
from laa3d_baselines.training.detection import build_detection_job
from laa3d_devkit import LAA3DError
from laa3d_devkit.media import write_video
from tests.baselines import toys
from tests.baselines.inference.test_prediction import command  # noqa: F401

MODEL_MODULE = """
from __future__ import annotations

import torch
from torch import nn

from laa3d_baselines import register_model


@register_model("pooled")
class Pooled(nn.Module):
    def __init__(self, categories, width: int = 4, grid=(2, 2), note: str | None = None, pretrained=True, act=nn.ReLU):
        super().__init__()
        self.pretrained, self.grid = pretrained, grid
        self.convolution, self.head = nn.Conv2d(3, width, 8, 8), nn.Linear(width * grid[0] * grid[1], 3)
        self.unused = nn.Linear(1, 1)

    def forward(self, image, K, targets=None, token=None):
        features = nn.functional.adaptive_avg_pool2d(self.convolution(image / 255), self.grid)
        centers = self.head(features.view(len(image), -1)) + K[:, 0, :1] * torch.tensor([0, 0, 0.1])
        if targets is not None:
            assert len(token) == len(image)
            errors = [(target["center"] - center).abs().sum() for center, target in zip(centers, targets)]
            return {"center": torch.stack(errors).mean()}
        box = {"size": torch.ones(2, 3), "rotation": torch.eye(4)[:2], "label": torch.tensor([0, 1])}
        return [box | {"center": center.expand(2, 3), "score": torch.tensor([0.1, 0.9])} for center in centers]
"""
SETTINGS = {"data.input_size": [96, 64], "train.samples": 12, "train.batch_size": 3, "train.device_batch": 2}
SETTINGS |= {"train.workers": 0, "train.validations": 1}


@pytest.fixture
def model_class():
    Path("user_model.py").write_text(MODEL_MODULE)
    registry.import_user_module("user_model")
    return sys.modules["user_model"].Pooled


def test_trainer_and_detector_match_own_loop(model_class, toy):
    changes = {f"augment.{name}": False for name in ("scale", "flip", "photometric")} | {"train.batch_size": 6}
    train(load_recipe("pooled", SETTINGS | changes), toy, "run")
    torch.manual_seed(0)
    model = model_class(toy.categories)
    dataset = DetectionDataset(toy.select(split="train"), transforms.Resize((96, 64)))
    batch = next(iter(DataLoader(dataset, batch_size=6, collate_fn=collate_batch)))
    expected_loss = model(batch["image"], batch["K"], batch["targets"], batch["token"])["center"].item()
    assert toys.read_logged_scalars(Path("run"), "train/center")[1] == pytest.approx(expected_loss, rel=1e-5)

    detector, sample = Detector.load("run", "cpu"), toy.get_sample(0)
    model.load_state_dict(detector.model.network.state_dict())
    boxes = detector(sample.image, sample.camera, min_score=0)
    assert boxes.center == pytest.approx(model(batch["image"], batch["K"])[0]["center"].detach().numpy(), abs=1e-4)
    assert boxes.category.tolist() == [detector.model.catalog.categories[index] for index in (1, 0)]
    assert len(detector(sample.image, sample.camera)) == 1 and not detector.model.network.pretrained


def test_resume_from_written_recipe_with_workers_matches_uninterrupted_run(model_class, toy):
    recipe = load_recipe("pooled", SETTINGS | {"model.width": 5, "model.grid": [1, 3]})
    train(recipe, toy, "whole")
    train(recipe, toy, "parts", max_steps=2)
    train(load_recipe("parts/recipe.toml", {"train.workers": 1}), toy, "parts", resume=True)
    toys.assert_same_weights("whole/last.pt", "parts/last.pt")
    assert toys.load_weights("parts/last.pt")["network.head.weight"].shape == (3, 15)
    with pytest.raises(LAA3DError, match=r"model\.width"):
        train(recipe.replace({"model.width": 6}), toy, "parts", resume=True)
    # Spawned workers unpickle the examples without importing the user's module.
    pickled_examples = pickle.dumps(build_detection_job(recipe, toy, pretrained=False).examples)
    del sys.modules["user_model"], registry.MODELS.plugins["pooled"]
    assert pickle.loads(pickled_examples).recipe == recipe and "user_model" not in sys.modules


def test_checkpoint_names_module_without_importing_it(model_class, toy, command):  # noqa: F811
    train(load_recipe("pooled", SETTINGS), toy, "run", max_steps=1)
    del sys.modules["user_model"], registry.MODELS.plugins["pooled"]
    arguments = ("predict", "run", toy.root, "--out", "boxes.csv", "--split", "val", "--where", "frame=6..7")
    assert "--import user_model," in command(*arguments) and "user_model" not in sys.modules
    assert "4 boxes" in command(*arguments, "--import", "user_model")


def test_predict_tracks_video_with_user_model_and_tracker(model_class, toy):
    @registry.TRACKERS.make_decorator("constant", ())
    class Constant:
        def update(self, boxes, camera):
            assert camera.width == 192
            return boxes.replace(track_id="a")

    train(load_recipe("pooled", SETTINGS), toy, "run", max_steps=1)
    write_video("clip.mp4", [toy.get_sample(index).image for index in range(3)], 10)
    assert predict("run", "clip.mp4", hfov_deg=40, tracker="constant")["track_id"].to_pylist() == ["1", "2"] * 3


def test_benchmark_and_adapt_evaluate_where_selection(model_class, tmp_path, command):  # noqa: F811
    ds = toys.write_dataset(tmp_path / "data", toys.generate_frames(["train"] * 3 + ["val"] + ["test"] * 3))
    options = (*toys.to_set_options(SETTINGS | {"train.samples": 3}), "--import", "user_model")
    for arguments in (
        ("benchmark", ds.root, "pooled", "--out", "benchmark", "--task", "detection"),
        ("adapt", ds.root, ds.root, "--recipe", "pooled", "--out", "adapt", "--method", "direct"),
    ):
        assert "split test, frame 5 to 6" in command(*arguments, *options, "--where", "frame=5..6")
        assert "split test\n" in command(*arguments, *options)


@pytest.mark.slow
def test_torchrun_matches_single_process(model_class, toy):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    arguments = ["train", "pooled", toy.root, "--out", "two", "--import", "user_model", *toys.to_set_options(SETTINGS)]
    subprocess.run([*launcher, "--nproc-per-node=2", "-m", "laa3d_baselines", *arguments], check=True)
    train(load_recipe("pooled", SETTINGS), toy, "one")
    expected_losses = toys.read_logged_scalars(Path("one"), "train/loss")
    assert toys.read_logged_scalars(Path("two"), "train/loss") == pytest.approx(expected_losses, rel=1e-4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.widht": 3}, "no setting 'model.widht'.*model.width"),
        ({"model.width": "wide"}, "Expected `int`.*width"),
        ({"model.note": 3}, "Expected `str | null`"),
        ({"model.act": "gelu"}, "no setting 'model.act'"),
        ({"model.kind": "poled"}, "pooled.*--import"),
        ({"mosaic.frames": 2}, "mosaic.frames=0"),
    ],
)
def test_train_rejects_invalid_settings(model_class, toy, changes, message):
    with pytest.raises(LAA3DError, match=message):
        train(load_recipe("pooled", SETTINGS | changes), toy, "run")


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda self, batch: None, r"must accept \(image, K, targets=None\)"),
        (lambda self, image, K, targets=None: {"a": torch.ones(2)}, "dict of scalar tensors"),
        (lambda self, image, K, targets=None: self.head.bias.sum(), "one prediction for each of the 1 images"),
        (lambda self, image, K, targets=None: self.head.bias.sum() if targets else [{"score": [1]}], "lacks center"),
    ],
)
def test_train_rejects_invalid_forward(model_class, toy, forward, message):
    register_model("faulty")(type("Faulty", (model_class,), {"forward": forward}))
    with pytest.raises(LAA3DError, match=message):
        train(load_recipe("faulty", SETTINGS), toy, "run")
