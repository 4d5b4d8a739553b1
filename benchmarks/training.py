"""Measure the training throughput and peak GPU memory of each full-size recipe.

    python benchmarks/training.py                 # every recipe that is not for the CPU
    python benchmarks/training.py zoomlaa --set train.device_batch=32

A step is one device batch with its update, as each GPU of several takes it. The batches are loaded beforehand, and the
weights are random.
"""

from __future__ import annotations

import argparse
import gc
import statistics
import time

import torch
from loading import load_full_hd_frames

from laa3d_baselines import load_recipe
from laa3d_baselines.config.recipe import Recipe, list_recipe_names, parse_overrides
from laa3d_baselines.training.detection import build_detection_job
from laa3d_baselines.training.distributed import init_distributed
from laa3d_baselines.training.optimization import TrainStep
from laa3d_baselines.training.sampler import StepSampler
from laa3d_devkit import LAA3D

WARM_UP_STEPS, STEPS = 3, 9
LR = 1e-5


def measure_recipe(recipe: Recipe, ds: LAA3D) -> str:
    recipe = recipe.replace({"train.batch_size": recipe.train.device_batch})
    sampler = StepSampler(build_detection_job(recipe, ds, pretrained=False))
    train_step, times_s = TrainStep(sampler.job.model, sampler.job.settings, init_distributed()), []
    for batches in list(sampler.build_loader(range(WARM_UP_STEPS), 0, pin_memory=True)) * (1 + STEPS // WARM_UP_STEPS):
        start_s = time.perf_counter()
        train_step.compute_gradients(batches)
        train_step.update_weights(LR)
        torch.cuda.synchronize()
        times_s.append(time.perf_counter() - start_s)
    step_s, frames = statistics.median(times_s[WARM_UP_STEPS:]), sampler.samples_per_step
    return f"{frames} | {1000 * step_s:.0f} | {frames / step_s:.0f} | {torch.cuda.max_memory_allocated() / 1e9:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "recipes", nargs="*", default=[name for name in list_recipe_names() if not name.endswith("-cpu")]
    )
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("it needs a GPU")

    ds = load_full_hd_frames()
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}\n")
    print("| recipe | frames a step | ms a step | frames/s | peak GB |\n|---|---|---|---|---|")
    for name in options.recipes:
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        print(f"| `{name}` | {measure_recipe(load_recipe(name, parse_overrides(options.set)), ds)} |", flush=True)


if __name__ == "__main__":
    main()
