"""Synthetic images for the rendering benchmarks."""

import cv2
import numpy as np


def make_background_image(rng: np.random.Generator) -> np.ndarray:
    """Generate sky over ground with multi-scale detail and noise, so that it compresses like a photograph."""
    rows = np.linspace(0, 1, 720)[:, None, None]
    detail = sum(cv2.resize(rng.normal(size=(n, 2 * n)), (1280, 720)) for n in (6, 24, 96, 360))[..., None]
    image = np.where(rows < 0.7, [90, 140, 210] + 60 * rows + 2 * detail, [80, 95, 60] + 14 * detail)
    return np.clip(image + rng.normal(0, 2, image.shape), 0, 255).astype(np.uint8)
