"""Small datasets and results for tests, as lists of dicts with one dict per row of the box table."""

import numpy as np

from laa3d_devkit import LAA3D, DatasetWriter
from laa3d_devkit.geometry import yaw_pitch_roll_deg_to_quaternion

CAMERA = {"fx": 1000.0, "fy": 1000.0, "cx": 960.0, "cy": 640.0, "image_width": 1920, "image_height": 1280}
BOX_COLUMNS = ("x", "y", "z", "length", "width", "height", "qw", "qx", "qy", "qz")
SIZES = {"MAV": (1.0, 0.8, 0.4), "eVTOL": (6.0, 8.0, 2.5), "Helicopter": (12.0, 10.0, 4.0), "bird": (0.5, 1.0, 0.2)}
RANGES = {"MAV": 100, "eVTOL": 150, "Helicopter": 300, "bird": 100}


def make_box_row(
    x=0.0, y=0.0, z=50.0, *, frame=0, sequence="s", category="MAV", size=(2, 2, 2), angles=(0, 0, 0), **extra_columns
):
    numbers = [x, y, z, *size, *yaw_pitch_roll_deg_to_quaternion(angles)]
    shape = dict(zip(BOX_COLUMNS, map(float, numbers), strict=True))
    return {"sequence": sequence, "frame": frame, "category": category, **shape, **extra_columns}


def make_empty_frame(frame, sequence="s", **extra_columns):
    return {"sequence": sequence, "frame": frame, **extra_columns}


def make_dataset(root, rows, **options):
    with DatasetWriter(root, **options) as writer:
        writer.add_table([CAMERA | row for row in rows])
    return LAA3D(root)


def to_results(rows, **extra_columns):
    result_columns = ("sequence", "frame", "category", "track_id", "score", *BOX_COLUMNS)
    return [{name: row[name] for name in result_columns if name in row} | extra_columns for row in rows if "x" in row]


def make_random_scene(seed, sequences=2, frames=4, max_count=6):
    """Generate dense frames with ties, duplicates, clutter, wrong classes, and boxes out of range or view."""
    rng = np.random.default_rng(seed)
    gt_rows, results = [], []
    for sequence in map(str, range(sequences)):
        for frame in range(frames):
            gt_rows.append(make_empty_frame(frame, sequence))
            for category in rng.choice(list(SIZES), rng.integers(0, 3), replace=False).tolist():
                key = {"sequence": sequence, "frame": frame, "category": category}
                z = RANGES[category] * rng.uniform(0.1, 1.0)
                cluster_center, spread = (
                    np.array([rng.uniform(-1, 1) * z, rng.uniform(-0.3, 0.3) * z, z]),
                    SIZES[category][0],
                )
                for _ in range(rng.integers(0, max_count)):
                    center, angles = (
                        cluster_center + rng.normal(0, spread, 3),
                        rng.uniform(-180, 180, 3) * [1, 0.4, 0.4],
                    )
                    details = {"visibility": rng.choice([0, 0.5, 1, 1, 1, 1]), "aircraft_type": rng.choice(["a", "b"])}
                    gt_rows.append(make_box_row(*center, **key, size=SIZES[category], angles=angles, **details))
                    for _ in range(rng.choice([0, 1, 1, 1, 2, 3])):
                        predicted_center = center * rng.normal(1, 0.03) + rng.normal(0, 0.2 * spread, 3)
                        shape = {"size": SIZES[category] * rng.uniform(0.8, 1.2, 3), "angles": rng.normal(angles, 30)}
                        predicted_key = key | {"category": rng.choice([category] * 9 + ["MAV"])}
                        results.append(
                            make_box_row(*predicted_center, **predicted_key, **shape, score=float(rng.integers(-2, 6)))
                        )
    return gt_rows, results


def make_random_tracks(seed, sequences=3, frames=14, max_count=6):
    """Generate aircraft that cross, vanish and return, with tracks that switch, split, duplicate and drop out."""
    rng = np.random.default_rng(seed)
    gt_rows, results = [], []
    for sequence in map(str, range(sequences)):
        gt_rows += [make_empty_frame(frame, sequence) for frame in range(frames)]
        has_no_results = rng.random(frames) < 0.15
        for category in rng.choice(
            ["MAV", "eVTOL", "Helicopter"], rng.integers(1, 3), replace=False, p=[0.6, 0.3, 0.1]
        ):
            count, scale, is_labeled = rng.integers(1, max_count), RANGES[category] / 100, rng.random() < 0.85
            start, speed = rng.normal(0, 4, (count, 3)) + np.array([0, 0, 55]), rng.normal(0, 0.6, (count, 3))
            ids = list(range(count))
            for frame in range(frames):
                key = {"sequence": sequence, "frame": frame, "category": str(category)}
                if rng.random() < 0.2:
                    ids = rng.permutation(ids).tolist() if rng.random() < 0.5 else [max(ids) + 1, *ids[1:]]
                for index, center in enumerate((start + speed * frame) * scale):
                    if is_labeled and rng.random() < 0.85:
                        details = {"visibility": rng.choice([0, *[1] * 19]), "aircraft_type": "ab"[index % 2]}
                        gt_rows.append(make_box_row(*center, **key, track_id=index, **details))
                    for track_id, probability in ((ids[index], 0.8), (1000 + index, 0.2)):
                        if rng.random() < probability and not has_no_results[frame]:
                            results.append(make_box_row(*rng.normal(center, 1.6 * scale), **key, track_id=track_id))
    return gt_rows, results
