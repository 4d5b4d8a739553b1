"""`format_1/monolaa.pt` is a checkpoint of format version 1. Never write it again: every release must open it.

Its weights are random, and overlap in one small buffer.
"""

from pathlib import Path

import numpy as np
import pytest

from laa3d_baselines import Detector
from laa3d_devkit import Camera


def test_format_1_checkpoint_predicts_stored_box():
    detector = Detector.load(Path(__file__).parents[1] / "format_1/monolaa.pt", "cpu", "fp32")
    image = np.random.RandomState(0).randint(0, 255, (64, 96, 3), np.uint8)  # NumPy never changes this stream
    box = detector(image, Camera(300, 300, 48, 32, 96, 64))[0]
    assert box.category == "eVTOL" and box.score == pytest.approx(0.6276, abs=1e-3)
    assert [*box.center, *box.size] == pytest.approx([4.853, 2.245, 56.452, 1.483, 1.165, 0.853], rel=2e-3)
    assert box.rotation == pytest.approx([0.6844, 0.1381, -0.1084, -0.7076], abs=2e-3)
