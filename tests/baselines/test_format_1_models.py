"""Checkpoints, ONNX exports and settings files that release 0.1.0 wrote. Never write these fixtures again.

A later release may add keys, but must neither lose nor rename one.
"""

import msgspec
import numpy as np
import pytest
import torch

from laa3d_baselines import Detector, load_recipe, train
from laa3d_baselines.checkpoint import Checkpoint
from laa3d_baselines.config.recipe import Recipe
from laa3d_baselines.forecasting import LSTMForecaster
from laa3d_baselines.forecasting.training import LSTMRecipe, train_lstm
from laa3d_baselines.models import restore_model
from laa3d_baselines.tracking import load_tracker, track
from laa3d_devkit import LAA3D, Camera, DatasetWriter
from laa3d_devkit.eval import forecast_windows
from tests.baselines import tiny_backbone, toys  # noqa: F401  registers the fixtures' backbone
from tests.format_1.fixtures import FIXTURE_DIRECTORY, assert_contains, read_json, unpack_fixture
from tests.scenes import CAMERA, make_box_row

EXPECTED = read_json("model_outputs.json")
STATE_DICTS = read_json("state_dicts.json")


@pytest.fixture(params=["unchanged", "appended"])
def ds(request, tmp_path):
    """The runs' dataset, optionally with a test sequence whose name sorts before the others."""
    root = unpack_fixture("flights", tmp_path)
    if request.param == "appended":
        with DatasetWriter(root, append=True) as writer:
            writer.add_table(
                [CAMERA | make_box_row(frame=n, sequence="airfield", split="test", track_id=1) for n in range(14)]
            )
    return LAA3D(root)


def assert_resumed_losses(run_directory, name):
    """Steps 3 and 4 follow the checkpoint; the loss of step 4 depends on the stored optimizer state."""
    losses = toys.read_logged_scalars(run_directory, "train/loss")
    assert losses == pytest.approx({step: EXPECTED["losses"][name][str(step)] for step in (3, 4)}, rel=2e-4)


@pytest.mark.parametrize("name", STATE_DICTS["models"])
def test_model_keeps_its_recipe_keys_and_loads_its_state_dict(name):
    stored = STATE_DICTS["models"][name]
    assert_contains(Recipe().replace(stored["recipe"]).to_flat(), stored["recipe"])
    weights = {key: torch.ones(shape) for key, shape in stored["shapes"].items()}
    state_dict = restore_model(stored["recipe"], STATE_DICTS["data"], weights).state_dict()
    assert [key for key in weights if not (state_dict[key] == 1).all()] == []


def test_detector_run_resumes(ds, tmp_path):
    run_directory = unpack_fixture("runs", tmp_path) / "center"
    assert Checkpoint.load(run_directory).optimizer.keys() == {"adam", "muon", "scaler"}
    assert train(load_recipe(run_directory / "recipe.toml"), ds, run_directory, resume=True).step == 4
    assert_resumed_losses(run_directory, "center")


def test_lstm_run_forecasts_and_resumes(ds, tmp_path):
    run_directory, windows = unpack_fixture("runs", tmp_path) / "lstm", forecast_windows(ds, split="train")
    assert LSTMForecaster.load(run_directory, "cpu")(windows)[0, -1] == pytest.approx(EXPECTED["forecast_m"], abs=1e-4)
    recipe = msgspec.toml.decode((run_directory / "recipe.toml").read_bytes(), type=LSTMRecipe)
    assert train_lstm(windows, run_directory, recipe=recipe, resume=True).step == 4
    assert_resumed_losses(run_directory, "lstm")


@pytest.mark.parametrize("kind", ["center", "zoom"])
def test_onnx_export_predicts_the_stored_boxes(kind, tmp_path):
    pytest.importorskip("onnxruntime")
    image = np.random.RandomState(0).randint(0, 255, (64, 96, 3), np.uint8)  # NumPy never changes this stream
    boxes = Detector.load(unpack_fixture("onnx", tmp_path) / kind)(image, Camera(300, 300, 48, 32, 96, 64), 0)[:2]
    expected = EXPECTED["boxes"][kind]
    assert list(boxes.category) == expected["category"]
    for field in ("score", "center", "size", "rotation"):
        np.testing.assert_allclose(getattr(boxes, field), expected[field], rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize("name", ["ray", "ray-fitted", "ab3dmot-fitted"])
def test_tracker_file_keeps_every_value(name):
    path = FIXTURE_DIRECTORY / f"settings/{name}.toml"
    stored, settings = msgspec.toml.decode(path.read_bytes()), load_tracker(path)
    assert settings.tracker == stored["tracker"]
    for category, values in stored["classes"].items():
        assert_contains(msgspec.structs.asdict(settings.of(category)), stored["all"] | values)


@pytest.mark.parametrize(("split", "overlaps"), [("val", True), ("train", False)])
def test_fitted_tracker_file_identifies_its_frames(split, overlaps, tmp_path, caplog):
    root = unpack_fixture("flights", tmp_path)
    track(root, root / "results.csv", FIXTURE_DIRECTORY / "settings/ray-fitted.toml", split=split)
    assert ("fitted on some of these frames" in caplog.text) == overlaps
