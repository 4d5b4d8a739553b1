"""Tiny datasets of rendered cuboids, and a recipe that trains on them quickly."""

import cv2
import numpy as np
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from laa3d_baselines import load_recipe
from laa3d_baselines.checkpoint import Checkpoint
from laa3d_devkit import LAA3D, Boxes, Camera, DatasetWriter
from laa3d_devkit.geometry import FACES, yaw_pitch_roll_deg_to_quaternion
from laa3d_devkit.media import write_image

SIZES_M = {"MAV": (1.2, 1.0, 0.6), "eVTOL": (4.0, 5.0, 2.0), "Helicopter": (10.0, 7.0, 4.0), "kite": (1.0, 2.0, 0.5)}
COLORS = [(255, 40, 40), (40, 255, 40), (40, 40, 255), (255, 255, 40), (255, 40, 255), (40, 255, 255)]
CLASSES = ("MAV", "eVTOL", "Helicopter")

TINY_SETTINGS = {
    "model.backbone": "test_convnext",
    "model.pretrained": False,
    "model.neck_width": 16,
    "model.head_width": 64,
    "data.input_size": [96, 64],
    "data.val_frames": 0,
    "mosaic.frames": 0,
    "train.samples": 8,
    "train.batch_size": 2,
    "train.workers": 0,
    "train.validations": 1,
    "train.precision": "fp32",
}


def make_tiny_recipe(changes=None, base="monolaa-cpu"):
    return load_recipe(base, TINY_SETTINGS | (changes or {}))


def to_set_options(changes):
    """Convert `changes` to `--set` command-line arguments."""
    return [argument for name, value in changes.items() for argument in ("--set", f"{name}={str(value).lower()}")]


def sample_boxes(rng, camera, categories=CLASSES):
    """Sample one aircraft per class, side by side, each about a fifth of the image wide."""
    count = len(categories)
    pixels = np.column_stack([(rng.permutation(count) + 0.5) / count, rng.uniform(0.25, 0.75, count)])
    sizes_m = np.array([SIZES_M[name] for name in categories])
    depth_m = camera.fx * sizes_m.max(axis=1) / (camera.width * rng.uniform(0.13, 0.2, count))
    rotation = yaw_pitch_roll_deg_to_quaternion(rng.uniform(-1, 1, (count, 3)) * [180, 20, 20])
    center = camera.back_project(pixels * [camera.width, camera.height], depth_m)
    return Boxes(center, sizes_m, rotation, category=categories)


def render_cuboids(camera, boxes):
    image = np.zeros((camera.height, camera.width, 3), np.uint8)
    for corners in boxes.corners():
        for face in sorted(range(6), key=lambda i: -np.linalg.norm(corners[list(FACES[i])].mean(axis=0))):
            outline = np.rint((camera.project(corners[list(FACES[face])]) - 0.5) * 16).astype(np.int32)
            cv2.fillConvexPoly(image, cv2.convexHull(outline), COLORS[face], shift=4)
    return image


def write_dataset(root, frames, suffix=".png", **sequence):
    """Write a dataset from `frames`, each a dict of `add_frame` arguments."""
    with DatasetWriter(root) as writer:
        writer.add_sequence("s", **sequence)
        for number, frame in enumerate(frames):
            image = f"images/{number}{suffix}"
            write_image(root / image, render_cuboids(frame["camera"], frame["boxes"] or Boxes([], [])))
            writer.add_frame("s", number, **{"image": image} | frame)
    return LAA3D(root)


def generate_frames(splits, categories=CLASSES, seed=0, sizes=((192, 128),)):
    rng = np.random.default_rng(seed)
    for index, split in enumerate(splits):
        (width, height), focal_px = sizes[index % len(sizes)], rng.uniform(200, 600)
        camera = Camera(focal_px, focal_px, width / 2 + 3, height / 2 - 2, width, height)
        yield {"boxes": sample_boxes(rng, camera, categories), "camera": camera, "split": split}


def read_logged_scalars(run_directory, name):
    return {
        event.step: event.value for event in EventAccumulator(str(run_directory / "tensorboard")).Reload().Scalars(name)
    }


def perturb_checkpoint(path):
    """Perturb the output layers of a barely trained checkpoint, so that it gives many distinct detections."""
    checkpoint, generator = Checkpoint.load(path), torch.Generator().manual_seed(0)
    for name, weight in checkpoint.weights.items():
        if ("by_class" in name or "regress" in name) and name.endswith(("weight", "bias")):
            weight += 0.05 * torch.randn(weight.shape, generator=generator) + 5 * name.endswith("heat.bias")
    checkpoint.save(path)
    return path


def load_weights(path):
    return torch.load(path, map_location="cpu", weights_only=True)["weights"]


def assert_same_weights(first, second, **tolerance):
    torch.testing.assert_close(load_weights(first), load_weights(second), **{"rtol": 0, "atol": 0} | tolerance)
