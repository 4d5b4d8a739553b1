"""Training and forecasting reject splits that overlap, and batches that batch normalization cannot process."""

import msgspec
import pytest

from laa3d_baselines import train
from laa3d_baselines.adaptation import adapt
from laa3d_baselines.benchmark import benchmark
from laa3d_baselines.forecasting.training import LSTMRecipe, train_lstm
from laa3d_devkit import DatasetWriter, LAA3DError
from laa3d_devkit.eval import forecast_windows
from tests.baselines import toys
from tests.baselines.inference.test_prediction import command  # noqa: F401
from tests.scenes import CAMERA, make_box_row, make_dataset

SMALLEST_INPUT = {"model.backbone": "test_resnet", "data.input_size": [32, 32], "data.val_split": "none"}


@pytest.mark.parametrize("changes", [{"train.batch_size": 1}, {"train.batch_size": 3, "train.device_batch": 2}])
def test_train_names_the_settings_for_a_batch_of_one_value_per_channel(toy, tmp_path, changes):
    with pytest.raises(LAA3DError, match=r"Batch normalization .*data\.input_size.*train\.batch_size"):
        train(toys.make_tiny_recipe(SMALLEST_INPUT | changes), toy, tmp_path)


@pytest.mark.parametrize("changes", [{"train.batch_size": 2}, {"train.batch_size": 1, "data.input_size": [96, 64]}])
def test_train_accepts_a_small_batch_with_two_values_per_channel(toy, tmp_path, changes):
    assert train(toys.make_tiny_recipe(SMALLEST_INPUT | changes), toy, tmp_path, max_steps=1).step == 1


def test_train_rejects_a_validation_split_that_overlaps_the_training_split(tmp_path):
    ds = toys.write_dataset(tmp_path / "data", toys.generate_frames(["train", ["train", "val"], "val"]))
    with pytest.raises(LAA3DError, match=r"'val' shares 1 frame with data\.train_split=train.*data\.val_split"):
        train(toys.make_tiny_recipe(), ds, tmp_path / "run")
    assert (
        train(toys.make_tiny_recipe({"data.val_split": "train"}), ds, tmp_path / "run", max_steps=1).best_score
        is not None
    )


def test_adapt_rejects_a_test_split_that_overlaps_the_training_split(toy, tmp_path):
    target = toys.write_dataset(tmp_path / "data", toys.generate_frames(["train", ["train", "test"], "val"]))
    with pytest.raises(LAA3DError, match=r"'test' shares 1 frame.*--split"):
        adapt(toy, target, tmp_path / "runs", recipe=toys.make_tiny_recipe())


@pytest.mark.parametrize("other_split", ["train", "val"])
def test_benchmark_rejects_a_test_split_that_overlaps_another(tmp_path, other_split):
    ds = toys.write_dataset(tmp_path / "data", toys.generate_frames(["train", "val", [other_split, "test"]]))
    with pytest.raises(LAA3DError, match=rf"'test' shares 1 frame with data\.{other_split}_split.*--split"):
        benchmark(ds, ["monolaa-cpu"], tmp_path / "runs", changes=toys.TINY_SETTINGS)
    assert not (tmp_path / "runs").exists()


def make_flight(name, split):
    return [
        CAMERA | make_box_row(n / 2, y=len(name), frame=n, sequence=name, split=split, track_id=1) for n in range(15)
    ]


@pytest.mark.parametrize("method", ["kalman", "checkpoint"])
def test_forecast_rejects_training_frames_after_an_append(command, tmp_path, method):  # noqa: F811
    ds = make_dataset(tmp_path / "data", make_flight("meadow", "train"))
    if method == "checkpoint":
        recipe = LSTMRecipe(train=msgspec.structs.replace(LSTMRecipe().train, samples=256))
        method = train_lstm(forecast_windows(ds, split="train"), tmp_path / "run", recipe=recipe).folder
    with DatasetWriter(ds.root, append=True) as writer:
        writer.add_table(make_flight("airfield", "test"))
    arguments = ("forecast", method, ds.root, "--out", tmp_path / "forecast.csv", "--force", "--split")
    assert "--allow-overlap" in command(*arguments, "train") and not (tmp_path / "forecast.csv").exists()
    assert "3 windows" in command(*arguments, "train", "--allow-overlap")
    assert "3 windows" in command(*arguments, "test")
