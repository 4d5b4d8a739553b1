"""One model of each family learns two frames well enough to score. `pytest -m slow` trains all of them for longer."""

import pytest

from laa3d_baselines import predict, train
from laa3d_devkit.eval import evaluate_detection
from tests.baselines import methods, toys, zooms

FRAME_COUNT = 2


@pytest.mark.parametrize(
    ("kind", "step_count", "lr", "input_size", "min_ads"),
    [
        ("monodetr", 300, 3e-3, [96, 64], 55),
        ("yolox-6d", 250, 3e-3, [192, 128], 70),
        ("zoom", 250, 5e-3, [192, 128], 70),
    ],
)
def test_model_overfits_two_frames(tmp_path, kind, step_count, lr, input_size, min_ads):
    ds = toys.write_dataset(tmp_path / "data", toys.generate_frames(["train"] * FRAME_COUNT))
    changes = {f"augment.{name}": False for name in ("scale", "flip", "photometric")} | {
        "data.input_size": input_size,
        "train.samples": FRAME_COUNT * step_count,
        "train.batch_size": FRAME_COUNT,
        "train.lr": lr,
        "train.backbone_lr_share": 1.0,
    }
    recipe = zooms.make_tiny_recipe(changes) if kind == "zoom" else methods.make_tiny_recipe(kind, changes)
    assert evaluate_detection(ds, predict(train(recipe, ds, tmp_path / "run").folder, ds)).ads > min_ads
