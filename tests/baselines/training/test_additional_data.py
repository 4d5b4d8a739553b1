import numpy as np
import pytest
import timm
import torch
from safetensors.torch import save_file

from laa3d_baselines import train
from laa3d_baselines.checkpoint import Checkpoint
from laa3d_baselines.data.detection_dataset import TrainingExamples
from laa3d_baselines.models.common.backbone import Backbone
from laa3d_baselines.models.zoom.loss import compute_class_loss
from laa3d_baselines.training.detection import build_detection_job
from laa3d_devkit import LAA3DError
from tests.baselines import toys, zooms


@pytest.fixture(scope="module")
def kites(tmp_path_factory):
    frames = toys.generate_frames(["train"] * 3, categories=("MAV", "kite"))
    return toys.write_dataset(tmp_path_factory.mktemp("kites"), frames)


def test_also_supplies_the_configured_fraction_with_background_classes_as_negatives(toy, kites):
    recipe = toys.make_tiny_recipe({"data.also_share": 0.3, "data.background_classes": ["kite"]})
    examples: TrainingExamples = build_detection_job(recipe, toy, pretrained=False, also=[kites]).examples
    labeled_images = examples.load_originals([0] * 400, np.random.default_rng(0))
    counts = [
        (len(labeled_image.boxes), len(labeled_image.negatives_px), len(labeled_image.ignored_px))
        for labeled_image in labeled_images
    ]
    assert set(counts) == {(3, 0, 0), (1, 1, 0)}
    assert counts.count((1, 1, 0)) / len(counts) == pytest.approx(0.3, abs=0.06)


def test_also_rejects_unknown_classes(toy, kites, tmp_path):
    with pytest.raises(LAA3DError, match=r"kite.*data\.background_classes"):
        train(toys.make_tiny_recipe(), toy, tmp_path, also=[kites])


def test_resume_requires_the_same_additional_datasets(toy, kites, tmp_path):
    recipe = zooms.make_tiny_recipe({"data.background_classes": ["kite"]})
    train(recipe, toy, tmp_path, also=[kites], max_steps=1)
    with pytest.raises(LAA3DError, match="other also"):
        train(recipe, toy, tmp_path, resume=True)
    train(recipe, toy, tmp_path, also=[kites], resume=True, max_steps=2)
    assert Checkpoint.load(tmp_path / "last.pt").step == 2


def test_class_loss_marginalizes_over_the_types_of_a_class():
    logits = torch.tensor([[0.2, 0.3, 0.5], [0.9, 0.05, 0.05]]).log()
    assert compute_class_loss(logits, torch.tensor([[True, False, True]])).item() == pytest.approx(-np.log(0.7))


def test_backbone_loads_weights_from_a_local_file(tmp_path):
    expected = timm.create_model("test_convnext").state_dict()
    save_file(expected, tmp_path / "model.safetensors")
    backbone = Backbone("test_convnext", 8, pretrained=True, weights_path=str(tmp_path / "model.safetensors"))
    assert torch.equal(backbone.body.state_dict()["stem_0.weight"], expected["stem.0.weight"])
    with pytest.raises(LAA3DError, match=r"missing\.pt"):
        Backbone("test_convnext", 8, pretrained=True, weights_path=str(tmp_path / "missing.pt"))
