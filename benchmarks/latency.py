"""A detector's time per frame, in the columns of the paper's table 7, and its frames/s with reading overlapped.

    python benchmarks/latency.py                  # the paper's model and input sizes, on CUDA if there is any
    python benchmarks/latency.py monolaa-cpu --sizes 512x288

The weights are random, and every peak is decoded, which is the most work that trained ones could cause. ZoomLAA's
untrained proposal network would leave its refinement network idle: time that model with `detectors.py speed`.
"""

from __future__ import annotations

import argparse
import time

import numpy as np
import torch
from loading import load_full_hd_frames

from laa3d_baselines import Detector, load_recipe
from laa3d_baselines.data.catalog import Catalog
from laa3d_baselines.data.frames import InputFrame
from laa3d_baselines.devices import select_device
from laa3d_baselines.inference.detector import prepare_for_inference
from laa3d_baselines.models import build_model
from laa3d_baselines.training.splits import get_class_ranges_m
from laa3d_devkit.eval import load_protocol

WARM_UP_FRAMES = 3


def measure_stage_times_ms(detector: Detector, frame: InputFrame) -> np.ndarray:
    """Time reading, uploading and detecting, synchronizing the device after each."""

    def get_time_ms() -> float:
        if detector.device.type == "cuda":
            torch.cuda.synchronize(detector.device)
        return 1000 * time.perf_counter()

    start_ms = get_time_ms()
    inputs, read_ms = detector.read([frame]), get_time_ms()
    inputs, copied_ms = detector.upload(inputs), get_time_ms()
    detector.detect(inputs, min_score=0)
    return np.diff([start_ms, read_ms, copied_ms, get_time_ms()])


def measure_pipelined_hz(detector: Detector, frames: list[InputFrame]) -> float:
    """Measure the throughput of `Detector.stream`, which `predict` and validation use."""
    start_s = time.perf_counter()
    return sum(1 for _ in detector.stream(frames, min_score=0)) / (time.perf_counter() - start_s)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recipe", nargs="?", default="monolaa-convnext-l")
    parser.add_argument("--sizes", nargs="+", default=["1024x512", "512x512", "512x256", "256x256"], metavar="WxH")
    parser.add_argument("--frames", type=int, default=128)
    parser.add_argument("--device")
    options = parser.parse_args()

    ds, device = load_full_hd_frames(), select_device(options.device)
    frames = [InputFrame.from_sample(ds.get_sample(i % len(ds.frame))) for i in range(options.frames)]
    model = build_model(
        load_recipe(options.recipe), Catalog.from_dataset(ds, get_class_ranges_m(ds, load_protocol())), pretrained=False
    )
    prepare_for_inference(model, device)
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else f"{torch.get_num_threads()} CPU threads"
    print(f"{options.recipe} on {hardware}, 1920x1080 JPEG files, medians in ms\n")
    print("| input size | read | to device | detect | all | frames/s, pipelined |\n|---|---|---|---|---|---|")
    for size in options.sizes:
        width, height = map(int, size.split("x"))
        detector = Detector(model, (width, height))
        times_ms = np.array([measure_stage_times_ms(detector, frame) for frame in frames[:WARM_UP_FRAMES] + frames])
        times_ms = np.column_stack([times_ms, times_ms.sum(axis=1)])[-len(frames) :]
        if device.type == "cuda":
            measure_pipelined_hz(detector, frames)  # warm up cuDNN for this batch shape
        cells = " | ".join(f"{ms:.1f}" for ms in np.median(times_ms, axis=0))
        print(f"| {size} | {cells} | {measure_pipelined_hz(detector, frames):.1f} |", flush=True)


if __name__ == "__main__":
    main()
