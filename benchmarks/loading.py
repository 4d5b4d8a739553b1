"""Measure single-core data loading speed for 1920x1080 JPEG files, and the growth of worker memory.

python benchmarks/loading.py
"""

from __future__ import annotations

import multiprocessing
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np
import torch
from support.harness import WORK_DIRECTORY

from laa3d_baselines import Detector, load_recipe
from laa3d_baselines.data.frames import InputFrame
from laa3d_baselines.training.detection import build_detection_job
from laa3d_baselines.training.sampler import StepSampler
from laa3d_devkit import LAA3D, sim
from laa3d_devkit.tables.storage.manifest import is_dataset

ROUNDS = 5
SETTINGS = {"model.backbone": "resnet18", "train.batch_size": 1, "train.samples": 10_000}


def load_full_hd_frames() -> LAA3D:
    """Open or simulate 128 frames that cover every background and weather."""
    root, splits = WORK_DIRECTORY / "full-hd", [sim.SplitSettings("train", 60, 2), sim.SplitSettings("val", 4, 2)]
    changes = {"splits": splits, "image_size": (1920, 1080)}
    return LAA3D(root) if is_dataset(root) else sim.simulate(root, "small", **changes)


def load_naive(path: str, size: tuple[int, int]) -> torch.Tensor:
    """Read, convert to float and resize, as typical training code does."""
    image = cv2.imread(path).astype(np.float32) / 255
    return torch.from_numpy(cv2.resize(image, size))


def read_private_memory_mb(pid: int) -> float:
    """Return the memory that process `pid` shares with no other."""
    lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
    return sum(int(line.split()[1]) for line in lines if line.startswith("Private_")) / 1024


def main() -> None:
    ds, recipe = load_full_hd_frames(), load_recipe("monolaa-resnet152", SETTINGS)
    cv2.setNumThreads(0)
    torch.set_num_threads(1)
    sampler = StepSampler(build_detection_job(recipe, ds, pretrained=False))
    frames, size = sampler.job.examples.frames, recipe.data.input_size
    detector = Detector(sampler.job.model, size)
    jobs: dict[str, Callable[[int], object]] = {
        "plain read, float conversion and resize": lambda i: load_naive(frames.get_sample(i).path, size),
        "a frame for prediction": lambda i: detector.read([InputFrame.from_sample(frames.get_sample(i))]),
        "a training example, with all augmentations and its targets": lambda i: sampler.job.examples[
            [sampler.get_example_spec(i)]
        ],
    }
    times_ms = defaultdict(list)
    for _ in range(ROUNDS):  # interleaved, so that load spikes affect all jobs equally
        for name, job in jobs.items():
            start_s = time.process_time()
            for position in range(len(frames.frame)):
                job(position)
            times_ms[name].append(1000 * (time.process_time() - start_s) / len(frames.frame))
    medians_ms = [statistics.median(job_times_ms) for job_times_ms in times_ms.values()]
    print(f"| 1920x1080 to {size[0]}x{size[1]}, one core | ms | samples/s | ratio |\n|---|---|---|---|")
    for name, ms in zip(jobs, medians_ms, strict=True):
        print(f"| {name} | {ms:.1f} | {1000 / ms:.0f} | {medians_ms[0] / ms:.1f}x |")

    if Path("/proc/self/smaps_rollup").exists():
        for example, _ in enumerate(sampler.build_loader(range(4100), worker_count=1)):
            if example in (500, 2000, 4000):
                (worker,) = multiprocessing.active_children()
                print(
                    f"A worker's private memory after {example:,} examples: {read_private_memory_mb(worker.pid):.0f} MB"
                )


if __name__ == "__main__":
    main()
