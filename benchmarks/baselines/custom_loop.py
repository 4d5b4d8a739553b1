"""Measure the single-core CPU time of `DetectionDataset` and of `AircraftDetectionScore.update`.

python benchmarks/baselines/custom_loop.py ROOT

ROOT is a labeled dataset with JPEG images, such as one written by `laa3d simulate`.
"""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Callable, Mapping
from functools import partial

import cv2
import torch
from PIL import Image
from torchvision.transforms import v2

from laa3d_baselines import Detector, load_recipe
from laa3d_baselines.data import DetectionDataset, transforms
from laa3d_baselines.data.catalog import Catalog
from laa3d_baselines.data.frames import InputFrame
from laa3d_baselines.metrics import AircraftDetectionScore
from laa3d_baselines.models import build_model
from laa3d_devkit import LAA3D

ROUND_COUNT, FRAME_COUNT, BOX_COUNT = 5, 32, 50
OUTPUT_SIZE = (512, 288)


def measure_median_ms(jobs: Mapping[str, Callable[[int], object]], call_count: int) -> list[float]:
    """Return the median CPU time per call of each of `jobs`. Rounds are interleaved, so load affects all equally."""
    times_ms: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(ROUND_COUNT):
        for name, job in jobs.items():
            start_s = time.process_time()
            for index in range(call_count):
                job(index)
            times_ms[name].append(1000 * (time.process_time() - start_s) / call_count)
    return [statistics.median(values) for values in times_ms.values()]


def compare_loading(ds: LAA3D, jitter: dict[str, float] | None) -> None:
    """Print the samples/s of both pipelines with the color `jitter`. The plain one processes no labels."""
    aspect_ratio = OUTPUT_SIZE[0] / OUTPUT_SIZE[1]
    plain_steps = [v2.RandomResizedCrop(OUTPUT_SIZE[::-1], (0.5, 1), (aspect_ratio,) * 2), v2.RandomHorizontalFlip()]
    steps = [transforms.RandomResizedCrop(OUTPUT_SIZE, (0.5, 1)), transforms.RandomHorizontalFlip()]
    if jitter:
        plain_steps.append(v2.ColorJitter(**jitter))
        steps.append(transforms.ColorJitter(**jitter, offset=0))
    plain_transform = v2.Compose([*plain_steps, v2.PILToTensor()])
    dataset, paths = DetectionDataset(ds, transforms.Compose(steps)), [sample.path for sample in ds]
    jobs = {
        "plain": lambda index: plain_transform(Image.open(paths[index]).convert("RGB")),
        "ours": dataset.__getitem__,
    }
    plain_ms, devkit_ms = measure_median_ms(jobs, len(ds))
    name = "crop, flip and color jitter" if jitter else "crop and flip"
    print(
        f"| {name} | {1000 / plain_ms:.0f} samples/s | {1000 / devkit_ms:.0f} samples/s | {plain_ms / devkit_ms:.1f}x |"
    )


def compare_update(ds: LAA3D) -> None:
    """Print the time of `update` for one frame, and of the `monolaa-cpu` network for one frame."""
    recipe, metric = load_recipe("monolaa-cpu"), AircraftDetectionScore(ds)
    catalog = Catalog.from_dataset(ds, dict.fromkeys(ds.categories, 100.0))
    model = build_model(recipe, catalog, pretrained=False).to(memory_format=torch.channels_last)
    detector = Detector(model, recipe.data.input_size)
    inputs, tokens = detector.read([InputFrame.from_sample(ds[0])]), [sample.token for sample in ds]
    shapes = {"center": (3,), "size": (3,), "rotation": (4,), "score": ()}
    prediction = {name: torch.rand(BOX_COUNT, *shape) + 0.1 for name, shape in shapes.items()}
    prediction["label"] = torch.zeros(BOX_COUNT, dtype=torch.int64)
    detect = partial(detector.detect, inputs, min_score=1)
    jobs = {"forward": lambda _: detect(), "update": lambda index: metric.update([tokens[index]], [prediction])}
    forward_ms, update_ms = measure_median_ms(jobs, min(8, len(ds)))
    print(f"update of {BOX_COUNT} boxes: {update_ms:.2f} ms, {update_ms / forward_ms:.1%} of {forward_ms:.1f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root")
    ds = LAA3D(parser.parse_args().root, split="all").select(labelled=True)
    ds = ds.select(frame=[ds[index * len(ds) // FRAME_COUNT].token for index in range(FRAME_COUNT)])
    cv2.setNumThreads(0)
    torch.set_num_threads(1)
    print(f"| {ds[0].camera.width}x{ds[0].camera.height} | Pillow and torchvision | DetectionDataset | ratio |")
    print("|---|---|---|---|")
    compare_loading(ds, {"brightness": 0.3, "contrast": 0.2, "saturation": 0.4, "hue": 0.05})
    compare_loading(ds, None)
    compare_update(ds)


if __name__ == "__main__":
    main()
