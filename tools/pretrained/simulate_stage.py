"""Simulate the training frames of one stage of the pretrained detector.

python tools/pretrained/simulate_stage.py PHOTOS OUT --seed 1 --frames 20000
"""

from __future__ import annotations

import argparse
from pathlib import Path

import cv2
import numpy as np
from joblib import Parallel, delayed
from negatives import write_negative_meshes

from laa3d_devkit.media import read_image, write_image
from laa3d_devkit.sim import simulate
from laa3d_devkit.sim.settings import PRESETS

IMAGE_SIZE = (1024, 576)
PHOTO_SHARE = 0.45
MAX_BACKGROUND_COUNT = 1000


def write_background(photo_path: Path, output_path: Path, seed: tuple[int, int]) -> str:
    """Write a randomly zoomed, rotated and recolored part of a photograph, and return its path."""
    rng, photo = np.random.default_rng(seed), read_image(photo_path)
    angle_deg = rng.normal(0, 4) if rng.random() < 0.7 else rng.uniform(-180, 180)
    center_px = rng.uniform(0.2, 0.8, 2) * photo.shape[1::-1]
    matrix = cv2.getRotationMatrix2D(center_px.tolist(), angle_deg, float(np.exp(rng.uniform(-0.3, 0.8))))
    matrix[:, 2] += np.divide(IMAGE_SIZE, 2) - center_px
    image = cv2.warpAffine(photo, matrix, IMAGE_SIZE, flags=cv2.INTER_CUBIC, borderMode=cv2.BORDER_REFLECT)
    levels = 255 * (np.arange(256)[:, None] / 255) ** np.exp(rng.normal(0, 0.25) + rng.normal(0, 0.05, 3))
    write_image(output_path, cv2.LUT(image, levels.astype(np.uint8)[None]), 95)
    return str(output_path)


def simulate_stage(photo_directory: Path, output_directory: Path, seed: int, frame_count: int, workers: int) -> None:
    """Write `frame_count` one-frame sequences with aircraft, birds and balloons to `output_directory`."""
    input_directory, small = output_directory.with_name(f"{output_directory.name}-inputs"), PRESETS["small"]
    mesh_types = write_negative_meshes(input_directory, np.random.default_rng(seed))
    photo_paths = sorted(photo_directory.glob("*.jpg"))
    photos = Parallel(workers, prefer="threads")(
        delayed(write_background)(
            photo_paths[index % len(photo_paths)], input_directory / f"{index}.jpg", (seed, index)
        )
        for index in range(min(MAX_BACKGROUND_COUNT, frame_count))
    )
    scenes = (*small.backgrounds, "sky")
    simulate(
        output_directory,
        small,
        seed,
        workers=workers,
        splits=[{"name": "train", "sequences": frame_count, "frames": 1}],
        classes=[
            *small.classes,
            {"name": "Bird", "share": 0.09, "range_m": (3, 100)},
            {"name": "Balloon", "share": 0.03, "range_m": (10, 300)},
        ],
        mesh_types=mesh_types,
        aircraft=(5, 16),
        image_size=IMAGE_SIZE,
        backgrounds=[*scenes * round(len(photos) * (1 / PHOTO_SHARE - 1) / len(scenes)), *photos],
        variant_share=0.3,
        compression_share=0.25,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="a directory of JPEG photographs without aircraft")
    parser.add_argument("out", type=Path)
    parser.add_argument("--seed", type=int, required=True)
    parser.add_argument("--frames", type=int, required=True)
    parser.add_argument("--workers", type=int, default=2)
    arguments = parser.parse_args()
    simulate_stage(arguments.photos, arguments.out.resolve(), arguments.seed, arguments.frames, arguments.workers)
