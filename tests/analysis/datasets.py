"""Small seeded datasets whose sequences differ in length, class, background and range."""

import numpy as np

from laa3d_devkit import LAA3D
from laa3d_devkit.geometry import rotations
from laa3d_devkit.tables.arrow import make_table
from laa3d_devkit.tables.storage.label_tables import Labels
from laa3d_devkit.tables.writer import write_dataset

CLASSES = ("MAV", "eVTOL", "Helicopter")


def make_dataset(root, sequences=60, max_length=20, *, seed=0, classes=CLASSES, splits=None, minimal=False):
    """Write a random dataset. `splits` maps the frame count to rows; `minimal` omits rotations, cameras and scenes."""
    rng = np.random.default_rng(seed)
    names = np.array([f"s{index:05d}" for index in range(sequences)], object)
    frame_sequences = np.repeat(np.arange(sequences), rng.integers(1, max_length + 1, sequences))
    labelled = rng.random(len(frame_sequences)) > 0.05
    frames = np.repeat(np.arange(len(frame_sequences)), labelled * rng.integers(1, 4, sequences)[frame_sequences])
    box_sequences, count = frame_sequences[frames], len(frames)
    weights = 1 / np.arange(1, len(classes) + 1)
    category = rng.choice(len(classes), sequences, p=weights / weights.sum())
    z = (rng.uniform(20, 100, sequences) * (1 + category % 3))[box_sequences] * rng.uniform(0.9, 1.1, count)
    length = (rng.uniform(0.3, 1, sequences) * 4.0 ** (category % 3))[box_sequences]
    frame = {"sequence": names[frame_sequences], "number": np.arange(len(frame_sequences)), "labelled": labelled}
    annotation = {
        "frame": frames,
        "category": np.array(classes, object)[category[box_sequences]],
        "center": np.stack([z * rng.uniform(-0.3, 0.3, count), z * rng.uniform(-0.1, 0.1, count), z], axis=1),
        "size": length[:, None] * (1, 1, 0.3),
    }
    sequence = {"name": names}
    if not minimal:
        camera = {"fx": 1000.0, "fy": 1000.0, "cx": 320.0, "cy": 240.0, "image_width": 640, "image_height": 480}
        frame |= {name: np.full(len(frame_sequences), value) for name, value in camera.items()}
        rotation = rotations.yaw_pitch_roll_deg_to_quaternion(rng.uniform(-1, 1, (count, 3)) * (180, 30, 60))
        annotation["rotation"] = np.where(rng.random((count, 1)) < 0.1, np.nan, rotation)
        sequence["background"] = rng.choice(np.array(["urban", "forest", "sky", None], object), sequences)
    tables = (make_table(**table) for table in (frame, annotation, sequence))
    write_dataset(root, Labels(*tables, splits=splits(len(frame_sequences)) if splits else {}))
    return LAA3D(root)


def split_interleaved(count):
    """Return splits that divide sequences."""
    return {"train": np.arange(count)[np.arange(count) % 3 > 0], "val": np.arange(0, count, 3)}
