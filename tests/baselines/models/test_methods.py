"""Properties common to MonoDETR, MonoDGP and the three pose models."""

import numpy as np
import pytest
import torch

from laa3d_baselines import Detector, load_recipe, predict, train
from laa3d_baselines.data.mosaic import build_mosaic
from laa3d_baselines.errors import DivergedError
from laa3d_baselines.models.base import ModelInputs
from laa3d_baselines.models.common.targets import encode_box_targets
from laa3d_devkit import Boxes
from laa3d_devkit.eval import evaluate_detection, evaluate_pose
from laa3d_devkit.geometry import LEVEL
from tests.baselines import toys
from tests.baselines.methods import (
    CAMERA,
    CATALOG,
    DETRS,
    METHODS,
    build_tiny_model,
    generate_varied_images,
    make_labeled_image,
    make_tiny_recipe,
)

parametrize_methods = pytest.mark.parametrize("method", METHODS)

HARD_BOXES = {
    "none": Boxes([], []),
    "no rotation": Boxes((0, 0, 30), (1, 1, 1), category="MAV"),
    "one pixel": Boxes((1, 1, 100), (0.3, 0.3, 0.1), LEVEL, category="MAV"),
    "centre outside": Boxes((2, 0, 10), (2, 2, 1), LEVEL, category="eVTOL"),
    "tail behind the camera": Boxes((0, 0, 3), (10, 7, 4), LEVEL, category="Helicopter"),
    "more than the queries": Boxes([(0, 0, 30)] * 12, (1, 1, 1), LEVEL, category="MAV"),
}


def sample_labeled_image(seed):
    return make_labeled_image(toys.sample_boxes(np.random.default_rng(seed), CAMERA))


@parametrize_methods
def test_gradients_are_finite_in_half_precision(method):
    """DDP blocks on a parameter that gets no gradient."""
    model = build_tiny_model(method)
    for name, boxes in HARD_BOXES.items():
        model.zero_grad()
        with torch.autocast("cpu", torch.bfloat16):
            losses = model(model.get_target_encoder()([make_labeled_image(boxes, ignored_px=[5, 9, 11, 12])]))
        assert all(loss.dtype == torch.float32 and loss.isfinite() for loss in losses.values()), name
        sum(losses.values()).backward()
        assert all(weight.grad.isfinite().all() for weight in model.parameters()), name


@parametrize_methods
def test_batch_loss_equals_sum_of_image_losses(method):
    """This makes a step independent of the number of devices."""
    model = build_tiny_model(method, {"model.groups": 1} if method in DETRS else {}).eval()
    labeled_images = [
        sample_labeled_image(0),
        make_labeled_image(Boxes([], []), ignored_px=[0, 0, 50, 40]),
        sample_labeled_image(1),
    ]
    with torch.no_grad():
        batch_losses, image_losses = (
            model(model.get_target_encoder()(labeled_images)),
            [model(model.get_target_encoder()([labeled_image])) for labeled_image in labeled_images],
        )
    torch.testing.assert_close(
        batch_losses, {name: sum(item[name] for item in image_losses) for name in batch_losses}, atol=1e-4, rtol=1e-4
    )


@parametrize_methods
def test_loss_is_zero_for_fully_ignored_image(method):
    model = build_tiny_model(method)
    background_loss, ignored_loss = (
        sum(model(model.get_target_encoder()([make_labeled_image(Boxes([], []), ignored_px=item)])).values())
        for item in ([], [-9, -9, 200, 200])
    )
    assert background_loss > 0 and ignored_loss == 0


@parametrize_methods
def test_loss_decreases_on_one_image(method):
    model = build_tiny_model(method)
    batch, optimizer, totals = (
        model.get_target_encoder()([sample_labeled_image(0)]),
        torch.optim.Adam(model.parameters(), 6e-3),
        [],
    )
    for _ in range(80):  # YOLOX's loss fluctuates until the SimOTA assignment is stable
        optimizer.zero_grad()
        totals.append(sum(model(batch).values()))
        totals[-1].backward()
        optimizer.step()
    assert totals[-1] < 0.55 * totals[0]


@parametrize_methods
def test_mosaic_run_resumes_exactly_and_detects_at_any_size(method, toy, tmp_path):
    changes = {"mosaic.frames": 2, "mosaic.size": [96, 64], "data.val_split": "none"}
    recipe = make_tiny_recipe(method, changes | ({"model.dropout": 0.1} if method in DETRS else {}))
    train(recipe, toy, tmp_path / "whole")
    train(recipe, toy, tmp_path / "broken", max_steps=1)
    train(recipe, toy, tmp_path / "broken", resume=True)
    uninterrupted, resumed = (toys.read_logged_scalars(tmp_path / name, "train/loss") for name in ("whole", "broken"))
    assert resumed == pytest.approx(uninterrupted, rel=1e-3)
    if not (method in DETRS and torch.cuda.is_available()):  # there, grid_sample adds its gradients in any order
        toys.assert_same_weights(tmp_path / "whole/last.pt", tmp_path / "broken/last.pt")
    detector, tall = Detector.load(tmp_path / "whole", "cpu", "bf16"), CAMERA.crop(0, 0, 21, 77)
    boxes = detector(np.zeros((77, 21, 3), np.uint8), tall, min_score=0)
    assert len(boxes) and np.all(np.diff(boxes.score) <= 0) and 0 < boxes.score[-1] <= boxes.score[0] <= 1
    assert not len(detector(np.zeros((77, 21, 3), np.uint8), tall, min_score=1))


@parametrize_methods
def test_detect_raises_for_diverged_network(method):
    model = build_tiny_model(method)
    for weight in model.network.backbone.parameters():
        weight.data.fill_(torch.nan)
    batch = model.get_target_encoder()([sample_labeled_image(0)])
    assert not sum(model(batch).values()).isfinite()
    with torch.no_grad(), pytest.raises(DivergedError):
        model.eval().detect(ModelInputs(batch.images, [CAMERA]), 0.5)


def test_mosaic_targets_use_per_box_cameras():
    labeled_images = list(generate_varied_images())
    frame_targets = encode_box_targets(CATALOG, labeled_images)
    mosaic_targets = encode_box_targets(CATALOG, [build_mosaic(labeled_images, (512, 256), np.random.default_rng(0))])
    row = torch.cdist(mosaic_targets.center_m, frame_targets.center_m).argmin(1)
    assert set(row.tolist()) == set(range(6))
    torch.testing.assert_close(mosaic_targets.log_depth, frame_targets.log_depth[row])
    shapes_px = [item.points_px - item.points_px[:, :1] for item in (mosaic_targets, frame_targets)]
    torch.testing.assert_close(shapes_px[0], shapes_px[1][row], atol=1e-3, rtol=0)


def test_type_target_falls_back_to_nearest_size_in_class():
    sizes_m, types = [(1.2, 1, 0.6), (0.3, 0.3, 0.1), (0.3, 0.3, 0.1), (0.3, 0.3, 0.1)], ["mini", None, "new", "new"]
    boxes = Boxes([(0, 0, 30)] * 4, sizes_m, LEVEL, category=["MAV"] * 3 + ["eVTOL"], aircraft_type=types)
    assert encode_box_targets(CATALOG, [make_labeled_image(boxes)]).aircraft_type.tolist() == [3, 0, 3, 1]


@pytest.mark.slow
@parametrize_methods
def test_model_overfits_four_frames(method, tmp_path):
    ds = toys.write_dataset(tmp_path / "few", toys.generate_frames(["train"] * 4))
    no_augmentation = {f"augment.{name}": False for name in ("scale", "flip", "photometric")}
    fast = {"train.samples": 4 * 600, "train.batch_size": 4, "train.lr": 3e-3, "train.backbone_lr_share": 1.0}
    # Over the few cells of a smaller input, batch norm's variance in training is 4% under the one that it keeps.
    size = {} if method in DETRS else {"data.input_size": [192, 128], "train.samples": 4 * 400}
    results = predict(train(make_tiny_recipe(method, no_augmentation | fast | size), ds, tmp_path / "run").folder, ds)
    score = evaluate_detection(ds, results).ads if method in DETRS else evaluate_pose(ds, results).add_s
    print(f"{method}: {score:.1f}")
    assert score > 80


@pytest.mark.slow
@parametrize_methods
def test_full_size_recipe_trains_one_step(method, tmp_path):
    ds = toys.write_dataset(tmp_path / "few", toys.generate_frames(["train", "val"], sizes=[(1920, 1280)]), ".jpg")
    recipe = load_recipe(method, {"model.pretrained": False, "train.batch_size": 1, "train.workers": 0})
    assert train(recipe, ds, tmp_path / "run", max_steps=1).step == 1
    for checkpoint in tmp_path.glob("run/*.pt"):  # a gigabyte each, which pytest would keep
        checkpoint.unlink()
