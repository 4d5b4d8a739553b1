import os
import shutil
import subprocess
import sys
from dataclasses import replace
from typing import NamedTuple
from unittest.mock import Mock

import pytest
import torch

from laa3d_baselines import Detector, load_recipe, predict, train
from laa3d_baselines.checkpoint import Checkpoint
from laa3d_baselines.config.sections import TrainSettings
from laa3d_baselines.training import trainer
from laa3d_baselines.training.detection import build_detection_job
from laa3d_baselines.training.distributed import init_distributed
from laa3d_baselines.training.job import Job
from laa3d_baselines.training.optimization import TrainStep, compute_lr_factor
from laa3d_baselines.training.run_directory import RunDirectory
from laa3d_baselines.training.sampler import StepSampler
from laa3d_baselines.training.trainer import Trainer
from laa3d_devkit import LAA3D, LAA3DError
from laa3d_devkit.eval import evaluate_detection
from laa3d_devkit.media import read_image, write_image
from tests.baselines import toys
from tests.baselines.toys import read_logged_scalars

NO_AUGMENTATION = {f"augment.{name}": False for name in ("scale", "flip", "photometric")}


def run_torchrun(root, out, changes, processes=2, on_cpu=True):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = ["-m", "laa3d_baselines", "train", "monolaa-cpu", root, "--out", out, *toys.to_set_options(changes)]
    environment = os.environ | {"OMP_NUM_THREADS": "1"} | ({"CUDA_VISIBLE_DEVICES": ""} if on_cpu else {})
    launcher.append(f"--nproc-per-node={processes}")
    return subprocess.run([*launcher, *command], capture_output=True, text=True, env=environment)


@pytest.mark.parametrize("recipe", ["monolaa-cpu", "centernet-cpu", "center-dorn-cpu"])
def test_center_detector_overfits_three_frames(tmp_path, recipe):
    ds = toys.write_dataset(tmp_path / "data", toys.generate_frames([["train", "val"]] * 3))
    changes = {"train.samples": 3 * 250, "train.batch_size": 3, "train.lr": 5e-3, "train.backbone_lr_share": 0.2}
    changes["data.val_split"] = "train"
    result = train(toys.make_tiny_recipe(NO_AUGMENTATION | changes, recipe), ds, tmp_path / "run")
    ads = evaluate_detection(ds, predict(Detector.load(result.folder, precision="fp32"), ds), split="val").ads
    assert ads > 85 and ads == pytest.approx(result.best_score)


@pytest.mark.parametrize("name", ["monolaa-resnet152", "monolaa-vit-l", "monolaa-convnext-l"])
def test_paper_recipe_trains_one_step(toy, name):
    recipe = load_recipe(name, {"data.input_size": [96, 64], "train.batch_size": 1})
    job = build_detection_job(recipe, toy, pretrained=False)
    first = next(job.model.parameters())
    before = first.detach().clone()
    train_step = TrainStep(job.model, recipe.train, init_distributed())
    losses = train_step.compute_gradients(next(StepSampler(job).build_loader(range(1), 0)))
    train_step.update_weights(recipe.train.lr)
    assert all(loss > 0 for loss in losses.values())
    assert (first.cpu() - before).abs().max().item() == pytest.approx(1e-3, rel=0.05)  # Adam's first step is its rate
    assert all(weight.grad is not None for weight in job.model.parameters())


def test_train_writes_recipe_checkpoints_and_log(run):
    assert load_recipe(run / "recipe.toml") == toys.make_tiny_recipe()
    best, last = (torch.load(run / name, weights_only=True) for name in ("best.pt", "last.pt"))
    assert (last["format_version"], last["step"], best["optimizer"]) == (1, 4, None)
    assert list(read_logged_scalars(run, "train/loss")) == [1, 2, 3, 4]
    assert read_logged_scalars(run, "val/ADS") == {4: pytest.approx(best["best_score"])}


@pytest.mark.parametrize(
    "changes", [{}, {"model.backbone": "test_resnet", "mosaic.frames": 2, "train.samples": 16}], ids=["plain", "bn"]
)
def test_resume_reproduces_weights(toy, tmp_path, changes):
    train(toys.make_tiny_recipe(changes), toy, tmp_path / "whole")
    assert train(toys.make_tiny_recipe(changes), toy, tmp_path / "parts", max_steps=2).step == 2
    assert train(toys.make_tiny_recipe(changes | {"train.workers": 1}), toy, tmp_path / "parts", resume=True).step == 4
    toys.assert_same_weights(tmp_path / "whole/last.pt", tmp_path / "parts/last.pt")


def test_resume_reproduces_weights_after_interrupt(toy, tmp_path, monkeypatch):
    recipe = toys.make_tiny_recipe({"model.backbone": "test_resnet", "train.checkpoint_every_s": 0})
    train(recipe, toy, tmp_path / "whole")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        lr_factors = [compute_lr_factor(step, 4, recipe.train.warmup_share) for step in (0, 1)]
        patch.setattr(trainer, compute_lr_factor.__name__, Mock(side_effect=[*lr_factors, KeyboardInterrupt]))
        train(recipe, toy, tmp_path / "parts")
    assert Checkpoint.load(tmp_path / "parts").step == 2
    train(recipe, toy, tmp_path / "parts", resume=True)
    toys.assert_same_weights(tmp_path / "whole/last.pt", tmp_path / "parts/last.pt")


def test_gradient_accumulation_matches_full_batch(toy, run, tmp_path):
    train(toys.make_tiny_recipe({"train.device_batch": 1}), toy, tmp_path)
    assert read_logged_scalars(tmp_path, "train/loss") == pytest.approx(
        read_logged_scalars(run, "train/loss"), rel=1e-4
    )


def test_ddp_matches_single_process_losses_and_metrics(toy, tmp_path):
    changes = {"train.batch_size": 3, "train.device_batch": 1, "train.samples": 90, "train.lr": 0.004}
    process = run_torchrun(toy.root, tmp_path / "two", toys.TINY_SETTINGS | changes)
    assert process.returncode == 0, process.stderr
    assert process.stdout.count("step 30 of 30") == 1
    train(toys.make_tiny_recipe(changes), toy, tmp_path / "one", max_steps=5)
    ddp_losses = {step: loss for step, loss in read_logged_scalars(tmp_path / "two", "train/loss").items() if step <= 5}
    assert ddp_losses == pytest.approx(read_logged_scalars(tmp_path / "one", "train/loss"), rel=1e-3)
    detector = Detector.load(tmp_path / "two", "cpu", "fp32")
    single_process_metrics = evaluate_detection(toy, predict(detector, toy, split="val"), split="val")
    assert read_logged_scalars(tmp_path / "two", "val/frames") == {30: 5}
    assert single_process_metrics.mdr > 0 and read_logged_scalars(tmp_path / "two", "val/mATE_m") == {
        30: pytest.approx(single_process_metrics.mate_m, rel=1e-4)
    }


@pytest.fixture
def damaged(toy, tmp_path):
    """A copy of the toy dataset, and the path of its corrupt image: the second example of the third step."""
    ds = LAA3D(shutil.copytree(toy.root, tmp_path / "data"))
    (sample_index,), _ = StepSampler(
        build_detection_job(toys.make_tiny_recipe(), ds, pretrained=False)
    ).get_example_spec(5)
    (image := ds.root / f"images/{sample_index}.png").write_bytes(b"not an image")
    return ds, image


@pytest.mark.parametrize("workers", [0, 1])
def test_train_saves_checkpoint_and_reports_unreadable_image(toy, run, damaged, tmp_path, workers):
    ds, image = damaged
    with pytest.raises(LAA3DError, match=f"^{image} is not a readable image.*is at step 2.$"):
        train(toys.make_tiny_recipe({"train.workers": workers}), ds, tmp_path / "run")
    shutil.copy(toy.root / "images" / image.name, image)
    train(toys.make_tiny_recipe(), ds, tmp_path / "run", resume=True)
    toys.assert_same_weights(tmp_path / "run/last.pt", run / "last.pt")


def test_ddp_stops_all_processes_on_unreadable_image(damaged, tmp_path):
    ds, image = damaged
    process = run_torchrun(ds.root, tmp_path / "run", toys.TINY_SETTINGS)
    assert process.returncode != 0 and f"error: {image} is not a readable image" in process.stderr
    assert Checkpoint.load(tmp_path / "run").step == 2


@pytest.mark.parametrize("every_s", [0, 300])
def test_train_reports_non_finite_loss_and_keeps_valid_checkpoint(toy, tmp_path, every_s):
    with pytest.raises(LAA3DError, match=r"After step 1: The loss is not finite \(heatmap.*last\.pt"):
        train(toys.make_tiny_recipe({"train.lr": 1e30, "train.checkpoint_every_s": every_s}), toy, tmp_path)
    assert len(Detector.load(tmp_path)(toy.get_sample(0).image, toy.get_sample(0).camera, min_score=0))


def test_train_protects_existing_run(toy, run, tmp_path):
    run_directory = shutil.copytree(run, tmp_path / "run")
    (run_directory / "notes.txt").write_text("mine")
    with pytest.raises(LAA3DError, match="already contains a run"):
        train(toys.make_tiny_recipe(), toy, run_directory)
    with pytest.raises(LAA3DError, match=r"train.seed = 0 \(now 1\)"):
        train(toys.make_tiny_recipe({"train.seed": 1}), toy, run_directory, resume=True)
    with pytest.raises(LAA3DError, match=r"boxes = 18 \(now 6\)"):
        train(toys.make_tiny_recipe(), toy.select(category="MAV"), run_directory, resume=True)
    with RunDirectory(run_directory).acquire_lock(), pytest.raises(LAA3DError, match="Another run"):
        train(toys.make_tiny_recipe(), toy, run_directory, force=True)
    toys.assert_same_weights(run_directory / "last.pt", run / "last.pt")
    assert (
        train(toys.make_tiny_recipe(), toy, run_directory, force=True, max_steps=1).step
        == Checkpoint.load(run_directory).step
        == 1
    )
    assert (run_directory / "notes.txt").read_text() == "mine"


def test_resume_accepts_copied_data_and_rejects_changed_data(tmp_path):
    frames = list(toys.generate_frames(["train"] * 4))
    ds, recipe = toys.write_dataset(tmp_path / "data", frames), toys.make_tiny_recipe({"data.train_split": "Train"})
    train(recipe, ds, tmp_path / "run", max_steps=1)
    copy = shutil.copytree(ds.root, tmp_path / "copy")
    assert train(recipe, copy, tmp_path / "run", resume=True, max_steps=2).step == 2
    for path in copy.glob("images/*"):
        write_image(path, 255 - read_image(path))
    with pytest.raises(LAA3DError, match=r"began with other images\."):
        train(recipe, copy, tmp_path / "run", resume=True)
    moved = toys.write_dataset(tmp_path / "moved", toys.generate_frames(["train"] * 4, seed=5))
    with pytest.raises(LAA3DError, match="other labels"):
        train(recipe, moved, tmp_path / "run", resume=True)


def test_epochs_override_recipe_length():
    settings = load_recipe("monolaa-cpu", {"train.epochs": 2}).train
    assert (settings.epochs, settings.sim_epochs, settings.samples) == (2, 2, 0)
    assert load_recipe("monolaa-cpu", {"train.epochs": 2, "train.samples": 9}).train.samples == 9


def test_progress_bar_ends_with_newline_in_short_run(toy, tmp_path, capsys):
    train(toys.make_tiny_recipe(), toy, tmp_path / "run", max_steps=1)
    stderr = capsys.readouterr().err
    assert "Validation at step 1" in stderr and stderr.endswith("\n")


def test_fine_tuning_on_new_classes_resets_only_class_weights(run, tmp_path, caplog):
    ds = toys.write_dataset(tmp_path / "data", toys.generate_frames(["train", "val"], ("kite", "MAV")))
    result = train(toys.make_tiny_recipe({"train.lr": 1e-12, "model.pretrained": True}), ds, tmp_path / "run", init=run)
    assert Checkpoint.load(result.folder).data["ranges_m"].keys() == {"MAV", "kite"}
    before, after = toys.load_weights(run / "best.pt"), toys.load_weights(result.folder / "best.pt")
    shared_keys = [name for name in before if "by_class" not in name]
    torch.testing.assert_close([after[name] for name in shared_keys], [before[name] for name in shared_keys])
    assert "5 tensors reinitialized" in caplog.text
    with pytest.raises(LAA3DError, match=r"model\.backbone=test_convnext"):
        train(toys.make_tiny_recipe({"model.backbone": "test_resnet"}), ds, tmp_path / "other", init=run)


@pytest.mark.parametrize(("domain", "epochs"), [("sim", 30), ("real", 40), (None, 40)])
def test_epoch_count_depends_on_domain(tmp_path, domain, epochs):
    ds = toys.write_dataset(tmp_path, toys.generate_frames([(), ()]), domain=domain)
    assert (
        StepSampler(build_detection_job(toys.make_tiny_recipe({"train.samples": 0}), ds, pretrained=False)).total_steps
        == epochs
    )


@pytest.mark.parametrize(
    ("fault", "changes", "message"),
    [
        ({"image": None}, {}, "s/1 has no image"),
        ({}, {"data.train_split": "trian"}, "no split 'trian'.*train"),
        ({}, {"data.protocol": "laa3d"}, r"none of the dataset's classes \(kite\)"),
    ],
)
def test_train_rejects_unusable_data_before_writing(tmp_path, fault, changes, message):
    first, second = toys.generate_frames(["train"] * 2, ("kite",))
    with pytest.raises(LAA3DError, match=message):
        train(
            toys.make_tiny_recipe(changes),
            toys.write_dataset(tmp_path / "data", [first, second | fault]),
            tmp_path / "run",
        )
    assert not (tmp_path / "run").exists()


def test_lr_schedule_is_linear_warmup_then_cosine():
    lr_factors = [compute_lr_factor(step, 6, 1 / 3) for step in range(6)]
    assert lr_factors == pytest.approx([0.5, 1, 1, 0.5 + 0.5**1.5, 0.5, 0.5 - 0.5**1.5])


class NumberBatch(NamedTuple):
    x: torch.Tensor
    count: torch.Tensor


class LinearModel(torch.nn.Module):
    """Learns y = 3 x, with dropout."""

    def __init__(self):
        super().__init__()
        self.slope = torch.nn.Parameter(torch.zeros(()))

    def forward(self, batch):
        return {"error": torch.nn.functional.dropout((self.slope * batch.x - 3 * batch.x) ** 2).sum()}


class NumberDataset(torch.utils.data.Dataset):
    def __getitem__(self, draws):
        return NumberBatch(
            torch.tensor([sample_index + rng.random() for (sample_index,), rng in draws]), torch.tensor(len(draws))
        )


def test_trainer_runs_custom_job_and_keeps_best_checkpoint(tmp_path):
    settings, scores = TrainSettings(batch_size=4, lr=0.3, workers=0, validations=3), iter([1.0, 5.0, 2.0])
    job = Job(LinearModel(), NumberDataset(), 8, 1, 60, lambda _: {"fit": next(scores)}, settings, {}, {})
    assert Trainer(job, RunDirectory(tmp_path / "whole"), init_distributed(), None).run().best_score == 5
    assert (Checkpoint.load(tmp_path / "whole").step, job.model.slope.item()) == (80, pytest.approx(3, abs=0.02))
    run_directory = RunDirectory(tmp_path / "parts")
    for max_steps in (7, None):
        resume_checkpoint = run_directory.load_resume_checkpoint(resume=True, force=False)
        Trainer(
            replace(job, model=LinearModel(), validate=None), run_directory, init_distributed(), resume_checkpoint
        ).run(max_steps)
    toys.assert_same_weights(tmp_path / "whole/last.pt", run_directory.last_path)
