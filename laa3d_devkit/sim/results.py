"""Synthetic predictions: ground truth with monocular noise. No model is involved."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from laa3d_devkit.geometry import rotations
from laa3d_devkit.geometry.vectors import stack_components
from laa3d_devkit.tables.arrow import Table, make_dictionary_array, make_table

if TYPE_CHECKING:
    from laa3d_devkit.facade import LAA3D


def simulated_results(
    ds: LAA3D,
    seed: int = 0,
    *,
    range_error: float = 0.03,
    pixel_error_px: float = 2.0,
    missed: float = 0.15,
    clutter: float = 0.1,
    switched: float = 0.02,
) -> Table:
    """Return a box table of noisy tracks, for trying the evaluators without a model.

    Args:
        ds: The dataset or selection whose ground truth is perturbed.
        seed: The random seed.
        range_error: The relative standard deviation of each box's depth and size.
        pixel_error_px: The standard deviation of each box's projected center.
        missed: The fraction of ground-truth boxes without a prediction.
        clutter: The mean number of false positives per ground-truth box.
        switched: The per-frame probability of an identity switch.
    """
    rng, store, gt_rows = np.random.default_rng(seed), ds.selection.store, ds.selection.get_row_indices("annotation")
    detected_rows, clutter_rows = (
        gt_rows[rng.random(len(gt_rows)) < probability] for probability in (1 - missed, clutter)
    )
    rows = np.concatenate([detected_rows, clutter_rows])
    count, is_false_positive = len(rows), np.arange(len(rows)) >= len(detected_rows)
    frame_indices, boxes = store.get_column("annotation", "frame")[rows], store.get_box_geometry(rows)
    cameras = store.get_cameras(frame_indices, "Simulating results")

    pixels = cameras.project(boxes.center) + rng.normal(0, pixel_error_px, (count, 2))
    pixels[is_false_positive] = (rng.random((count, 2)) * stack_components(cameras.width, cameras.height))[
        is_false_positive
    ]
    center = cameras.back_project(pixels, boxes.center[:, 2] * np.exp(rng.normal(0, range_error, count)))
    size = boxes.size * np.exp(rng.normal(0, range_error, (count, 3)))
    rotation_noise = rotations.xyz_rad_to_quaternion(np.radians(rng.normal(0, (4, 4, 10), (count, 3))))
    rotation = rotations.multiply(boxes.drawn_rotation, rotation_noise)

    instances = np.where(is_false_positive, -1, store.get_column("annotation", "instance")[rows])
    order = np.argsort(instances, kind="stable")
    track_id = np.empty(count, np.int64)
    starts_track = (
        (np.diff(instances[order], prepend=-1) != 0) | (instances[order] < 0) | (rng.random(count) < switched)
    )
    track_id[order] = np.cumsum(starts_track)

    table = make_table(
        sequence=make_dictionary_array(
            store.get_column("frame", "sequence")[frame_indices], store.get_arrow_column("sequence", "name")
        ),
        frame=store.get_column("frame", "number")[frame_indices],
        category=make_dictionary_array(store.get_column("annotation", "category")[rows], store.categories),
        **dict(zip(("x", "y", "z", "length", "width", "height"), [*center.T, *size.T], strict=True)),
        **dict(zip(("qw", "qx", "qy", "qz"), rotation.T, strict=True)),
        score=np.where(is_false_positive, rng.beta(2, 5, count), rng.beta(6, 2, count)),
        range_std_m=range_error * boxes.range_m,
        track_id=track_id,
    )
    valid_rows = np.flatnonzero(np.isfinite(center[:, 0]) & (center[:, 2] > 0))
    return table.take(valid_rows[np.argsort(frame_indices[valid_rows], kind="stable")])
