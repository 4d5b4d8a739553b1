"""The scale set: 2,000 sequences of 300 frames with 4 aircraft each, and 10 results per test frame.

`ensure_dataset` and `ensure_results` cache their files in the harness's work directory.
"""

from __future__ import annotations

from pathlib import Path

import numpy as np

from laa3d_devkit import LAA3D
from laa3d_devkit.geometry import rotations
from laa3d_devkit.tables.arrow import Table, make_dictionary_array, make_table
from laa3d_devkit.tables.storage.label_tables import Labels
from laa3d_devkit.tables.storage.manifest import is_dataset
from laa3d_devkit.tables.table_files import write_table
from laa3d_devkit.tables.writer import write_dataset

from .harness import WORK_DIRECTORY

SEQUENCES, FRAMES, AIRCRAFT, RESULTS = 2000, 300, 4, 10
CLASSES = ["MAV", "eVTOL", "Helicopter"]
_RANGE_M = np.array([100.0, 150.0, 300.0])
_SIZE_M = np.array([[0.6, 0.6, 0.25], [6.0, 8.0, 2.5], [13.0, 11.0, 3.5]])


def generate_labels(
    sequences: int = SEQUENCES, frames: int = FRAMES, aircraft: int = AIRCRAFT, seed: int = 0
) -> Labels:
    """Generate aircraft that oscillate in front of a zooming camera. Some leave the image or their class's range."""
    rng = np.random.default_rng(seed)
    tracks = (sequences, 1, aircraft)
    category = rng.choice(3, tracks, p=[0.57, 0.33, 0.1])
    focal_px = rng.uniform(700, 3000, (sequences, 1)) * (1 + 0.2 * np.sin(np.arange(frames) / 60))

    def sample_oscillation(low: float, high: float) -> np.ndarray:
        phase = rng.uniform(0, 7, tracks) + rng.uniform(0.003, 0.02, tracks) * np.arange(frames)[:, None]
        return low + (high - low) * (0.5 + 0.5 * np.sin(phase) * rng.uniform(0.2, 1, tracks))

    z = _RANGE_M[category] * sample_oscillation(0.1, 1)
    center = np.stack(
        [
            sample_oscillation(-660, 660) * z / focal_px[..., None],
            sample_oscillation(-360, 360) * z / focal_px[..., None],
            z,
        ],
        -1,
    )
    angles_deg = np.stack([sample_oscillation(-180, 180), sample_oscillation(-20, 20), sample_oscillation(-30, 30)], -1)
    size = _SIZE_M[category] * rng.uniform(0.7, 1.3, (*tracks, 1))

    def broadcast_to_boxes(values: np.ndarray) -> np.ndarray:
        return np.broadcast_to(values, z.shape + values.shape[3:]).reshape(z.size, *values.shape[3:])

    names, count = [f"flight-{index:05d}" for index in range(sequences)], sequences * frames
    frame = make_table(
        sequence=make_dictionary_array(np.repeat(np.arange(sequences), frames), names),
        number=np.tile(np.arange(frames), sequences),
        timestamp=np.tile(np.arange(frames) / 10, sequences),
        image=[f"images/{name}/{number:06d}.jpg" for name in names for number in range(frames)],
        **dict.fromkeys(("fx", "fy"), focal_px.ravel()),
        **{name: np.full(count, value) for name, value in (("cx", 640.0), ("cy", 360.0))},
        **{name: np.full(count, value) for name, value in (("image_width", 1280), ("image_height", 720))},
    )
    annotation = make_table(
        frame=np.repeat(np.arange(count), aircraft),
        category=make_dictionary_array(broadcast_to_boxes(category), CLASSES),
        track_id=make_dictionary_array(np.tile(np.arange(aircraft), count), [str(index) for index in range(aircraft)]),
        center=broadcast_to_boxes(center),
        size=broadcast_to_boxes(size),
        rotation=rotations.yaw_pitch_roll_deg_to_quaternion(broadcast_to_boxes(angles_deg)),
    )
    weather = make_dictionary_array(rng.integers(3, size=sequences), ["clear", "rain", "fog"])
    cuts = [frames * round(sequences * fraction) for fraction in (0.6, 0.8)]
    splits = dict(zip(("train", "val", "test"), np.split(np.arange(count), cuts), strict=True))
    return Labels(frame, annotation, make_table(name=names, weather=weather), splits=splits)


def generate_noisy_results(ds: LAA3D, per_frame: int = RESULTS, seed: int = 1) -> Table:
    """Generate `per_frame` results per frame: one near each ground-truth box, then duplicates and clutter."""
    rng, store, frames = np.random.default_rng(seed), ds.selection.store, ds.selection.get_row_indices("frame")
    offsets = store.get_child_offsets("annotation", "frame")
    counts, result_index = np.diff(offsets)[frames, None], np.arange(per_frame)
    rows, is_primary = (offsets[frames, None] + result_index % counts).ravel(), (result_index < counts).ravel()
    gt_boxes, count = store.get_box_geometry(rows), len(rows)
    is_clutter = ~is_primary & (rng.random(count) < 0.6)
    center = gt_boxes.center * rng.normal(1, np.where(is_primary, 0.02, 0.06))[:, None] + rng.normal(
        0, 0.03, (count, 3)
    )
    center[is_clutter, :2] = center[is_clutter, 2:] * rng.uniform(-0.15, 0.15, (is_clutter.sum(), 2))
    size = gt_boxes.size * rng.uniform(0.9, 1.1, (count, 3))
    rotation = rotations.normalize(gt_boxes.rotation + rng.normal(0, 0.05, (count, 4)))
    frame_rows = np.repeat(frames, per_frame)
    return make_table(
        sequence=make_dictionary_array(
            store.get_column("frame", "sequence")[frame_rows], store.get_arrow_column("sequence", "name")
        ),
        frame=store.get_column("frame", "number")[frame_rows],
        category=make_dictionary_array(store.get_column("annotation", "category")[rows], store.categories),
        **dict(zip(("x", "y", "z", "length", "width", "height"), [*center.T, *size.T], strict=True)),
        **dict(zip(("qw", "qx", "qy", "qz"), rotation.T, strict=True)),
        score=np.where(is_primary, rng.beta(5, 2, count), rng.beta(2, 5, count)),
    )


def ensure_dataset(sequences: int = SEQUENCES) -> Path:
    """Return the root of the scale set, writing it if it does not exist."""
    root = WORK_DIRECTORY / f"scale-{sequences}"
    if not is_dataset(root):
        write_dataset(root, generate_labels(sequences))
    return root


def ensure_results(sequences: int = SEQUENCES, suffix: str = ".parquet") -> Path:
    """Return the path of the results for the test split, writing them if they do not exist."""
    path = WORK_DIRECTORY / f"results-{sequences}{suffix}"
    if not path.exists():
        write_table(path, generate_noisy_results(LAA3D(ensure_dataset(sequences), "test")))
    return path
