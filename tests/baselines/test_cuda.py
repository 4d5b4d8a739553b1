"""Tests that require a GPU. The other baseline tests also use one if it is available."""

import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from laa3d_baselines import Detector, predict, train
from laa3d_baselines.checkpoint import Checkpoint
from laa3d_baselines.inference import cuda_graphs
from laa3d_devkit import Camera
from laa3d_devkit.geometry import angle_between_deg
from tests.baselines import methods, toys, zooms
from tests.baselines.toys import read_logged_scalars
from tests.baselines.training.test_training import run_torchrun

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")

CUDA_GRAPH_KINDS = ["monolaa", "centernet", "center-dorn", "zoomlaa"]
KINDS = [*CUDA_GRAPH_KINDS, *methods.METHODS]


def make_tiny_recipe(kind, changes=None):
    if kind in methods.METHODS:
        return methods.make_tiny_recipe(kind, changes)
    return zooms.make_tiny_recipe(changes) if kind == "zoomlaa" else toys.make_tiny_recipe(changes, f"{kind}-cpu")


@pytest.fixture(scope="module")
def trained(request, toy, tmp_path_factory):
    run_directory = train(
        make_tiny_recipe(request.param, {"data.val_split": "none"}), toy, tmp_path_factory.mktemp("run")
    ).folder
    return toys.perturb_checkpoint(run_directory / "last.pt")


def make_noise_frame(seed, size=(192, 128)):
    image = np.random.default_rng(seed).integers(0, 255, (size[1], size[0], 3), np.uint8)
    return image, Camera(400 + 50 * seed, 410, 70, 60, *size)


def is_same_boxes(first, second):
    return all(np.array_equal(getattr(first, name), getattr(second, name)) for name in ("center", "rotation", "score"))


@pytest.mark.parametrize("trained", KINDS, indirect=True)
def test_gpu_boxes_match_cpu(trained):
    expected, actual = (Detector.load(trained, device, "fp32")(*make_noise_frame(0), 0) for device in ("cpu", "cuda"))
    assert len(actual) == len(expected) > 0
    np.testing.assert_allclose(actual.score, expected.score, rtol=1e-3, atol=1e-5)
    actual = actual[np.linalg.norm(expected.center[:, None] - actual.center, axis=-1).argmin(1)]
    for field in ("center", "size"):
        np.testing.assert_allclose(getattr(actual, field), getattr(expected, field), rtol=2e-3, atol=2e-3)
    assert angle_between_deg(actual.rotation, expected.rotation).max() < 0.2


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("kind", KINDS)
def test_half_precision_trains_validates_and_predicts(kind, precision, toy, tmp_path):
    for name in ("fp32", precision):
        train(make_tiny_recipe(kind, {"train.precision": name}), toy, tmp_path / name)
    full, half = (read_logged_scalars(tmp_path / name, "train/loss")[1] for name in ("fp32", precision))
    assert half == pytest.approx(full, rel=0.05) and half != full
    assert np.isfinite(predict(Detector.load(tmp_path / precision, precision=precision), toy, min_score=0)["z"]).all()


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("trained", CUDA_GRAPH_KINDS, indirect=True)
def test_cuda_graphs_match_eager_boxes_across_threads(trained, precision, monkeypatch):
    frames = [make_noise_frame(seed, size) for seed in range(4) for size in ((192, 128), (60, 300))]
    with monkeypatch.context() as patch:
        patch.setattr(cuda_graphs, "MAX_CAPTURED_SHAPES", 0)
        eager_detector = Detector.load(trained, precision=precision)
        expected = [eager_detector(*frame, 0) for frame in frames]
    assert all(map(len, expected)) and not is_same_boxes(expected[0], expected[2])
    replays, replay_graph = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay_graph(graph)))
    detector = Detector.load(trained, precision=precision)
    with ThreadPoolExecutor(3) as pool:
        actual = list(pool.map(lambda frame: detector(*frame, 0), 3 * frames))
    assert all(map(is_same_boxes, actual, 3 * expected)) and len(replays) >= 2 * len(frames)
    model = weakref.ref(detector.model)
    detector = None
    assert model() is None  # and with it its memory on the GPU


def test_nccl_training_matches_single_process(toy, run, tmp_path):
    process = run_torchrun(toy.root, tmp_path, toys.TINY_SETTINGS, processes=1, on_cpu=False)
    assert process.returncode == 0 and "Warning" not in process.stderr, process.stderr
    assert read_logged_scalars(tmp_path, "train/loss") == pytest.approx(
        read_logged_scalars(run, "train/loss"), rel=1e-2
    )
    assert Checkpoint.load(tmp_path).step == 4
