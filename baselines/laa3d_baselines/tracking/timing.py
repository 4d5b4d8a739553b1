"""The time between the frames of a dataset's sequences."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from laa3d_baselines.tracking.streaming import DEFAULT_RATE_HZ
from laa3d_devkit import LAA3D, Transform
from laa3d_devkit.utils.arrays import mark_run_starts
from laa3d_devkit.utils.typing import FloatArray


class FrameTiming(NamedTuple):
    """What an online tracker needs of one frame besides its detections."""

    starts_sequence: bool
    frame_rate_hz: float
    elapsed_frames: float
    world_T_camera: Transform | None = None


def iter_frame_timings(ds: LAA3D, frame_rate_hz: float | None = None) -> Iterator[FrameTiming]:
    """Yield the timing of each frame of `ds`. `frame_rate_hz` is for sequences without timestamps or a rate."""
    is_start = mark_run_starts(ds.frame.to_numpy("sequence"))
    for sample, starts_sequence, elapsed_frames, elapsed_s in zip(
        ds.iter_frames(), is_start, *compute_frame_intervals(ds, frame_rate_hz), strict=True
    ):
        yield FrameTiming(starts_sequence, elapsed_frames / elapsed_s, elapsed_frames, sample.world_T_camera)


def compute_frame_intervals(ds: LAA3D, frame_rate_hz: float | None) -> tuple[FloatArray, FloatArray]:
    """Return the time since each frame's predecessor, in median steps of its sequence and in seconds."""
    starts = np.flatnonzero(mark_run_starts(ds.frame.to_numpy("sequence")))
    lengths = np.diff(starts, append=len(ds.frame))
    sequence = np.repeat(np.arange(len(starts)), lengths)
    numbers, seconds = (np.diff(ds.frame.to_numpy(field), prepend=0).astype(float) for field in ("number", "timestamp"))
    numbers[starts] = seconds[starts] = np.inf  # sorts last, and so stays out of the median
    # Timestamps count only if they strictly increase: integer seconds would count some intervals twice.
    has_timestamps = (np.bincount(sequence, ~(seconds > 0)) == 0)[sequence]
    steps = np.where(has_timestamps, seconds, numbers)
    median_indices = starts + np.maximum(lengths - 2, 0) // 2
    median_step = np.nan_to_num(steps[np.lexsort((steps, sequence))][median_indices], posinf=1)[sequence]
    steps[starts] = median_step[starts]
    sequence_indices = ds.sequence.row_indices.searchsorted(ds.frame.to_numpy("sequence"))
    rate_hz = ds.sequence.to_numpy("frame_rate_hz")[sequence_indices]
    rate_hz = np.where(rate_hz > 0, rate_hz, frame_rate_hz or DEFAULT_RATE_HZ * median_step)
    return steps / median_step, np.where(has_timestamps, steps, steps / rate_hz)
