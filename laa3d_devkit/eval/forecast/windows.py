"""Trajectory forecasting windows: 3 observed positions of one aircraft, and the 10 that follow."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from laa3d_devkit.dataset import BaseDataset
from laa3d_devkit.errors import LAA3DError, MissingFieldError
from laa3d_devkit.eval.inputs.filtering import TOLERANCE
from laa3d_devkit.eval.inputs.scope import get_scored_frame_mask
from laa3d_devkit.geometry.rotations import rotate
from laa3d_devkit.geometry.vectors import as_vectors, norm
from laa3d_devkit.tables.arrow import (
    Table,
    dictionary_encode,
    make_dictionary_array,
    make_table,
    remap_codes,
    take_rows,
    to_arrow,
)
from laa3d_devkit.tables.query.selection import Selection
from laa3d_devkit.tables.storage import tokens
from laa3d_devkit.tables.storage.store import Store
from laa3d_devkit.utils.arrays import mark_run_starts
from laa3d_devkit.utils.text import format_count
from laa3d_devkit.utils.typing import BoolArray, FloatArray, IntArray

HISTORY_LENGTH, FORECAST_LENGTH = 3, 10
HARD_THRESHOLD_M = 1.0


def is_hard_window(first_m: FloatArray, last_m: FloatArray, final_m: FloatArray) -> BoolArray:
    """Return whether constant-velocity extrapolation misses the final position by more than 1 m.

    Args:
        first_m: (..., 3) first observed position.
        last_m: (..., 3) last observed position.
        final_m: (..., 3) ground-truth position at the last forecast step.
    """
    return (
        norm(last_m + (last_m - first_m) * FORECAST_LENGTH / (HISTORY_LENGTH - 1) - final_m)
        > HARD_THRESHOLD_M + TOLERANCE
    )


@dataclass(frozen=True, eq=False, repr=False)
class Windows:
    """All runs of 13 annotations of one instance at its sequence's modal frame step, by instance and then time."""

    store: Store
    path_m: FloatArray
    """The positions of all tracks, one track after another."""
    path_rows: IntArray
    """The annotation row of each of them."""
    last: IntArray
    """For each window, the index in `path_m` of its last observed position."""
    in_world: BoolArray
    """(N,): True where positions are in the world frame, False where each is in its own frame's camera frame."""
    notes: tuple[str, ...]

    def __len__(self) -> int:
        return len(self.last)

    def __repr__(self) -> str:
        return f"Windows({len(self):,}, of which {np.count_nonzero(self.hard):,} hard)"

    @property
    def history_m(self) -> FloatArray:
        """(N, 3, 3): the observed positions, the oldest first."""
        return self.path_m[self.last[:, None] + np.arange(1 - HISTORY_LENGTH, 1)]

    @property
    def future_m(self) -> FloatArray:
        """(N, 10, 3): the positions to predict, for training."""
        return self.path_m[self.last[:, None] + np.arange(1, FORECAST_LENGTH + 1)]

    @property
    def step_s(self) -> FloatArray:
        """(N,): the time from one observed position to the next, or NaN without timestamps and a frame rate."""
        store = self.store
        first_frames = self.store.get_column("annotation", "frame")[self.path_rows[self.last + 1 - HISTORY_LENGTH]]
        elapsed_s, elapsed_frames = (
            store.get_column("frame", name)[self.frames] - store.get_column("frame", name)[first_frames]
            for name in ("timestamp", "number")
        )
        rate_hz = store.get_column("sequence", "frame_rate_hz")[store.get_column("frame", "sequence")[self.frames]]
        return np.where(elapsed_s > 0, elapsed_s, elapsed_frames / rate_hz) / (HISTORY_LENGTH - 1)

    @cached_property
    def annotations(self) -> IntArray:
        """The row of each window's last observed annotation."""
        return self.path_rows[self.last]

    @cached_property
    def hard(self) -> BoolArray:
        """(N,): whether constant-velocity extrapolation misses the final position by more than 1 m."""
        first, last, final = (
            self.path_m.take(self.last + offset, axis=0) for offset in (1 - HISTORY_LENGTH, 0, FORECAST_LENGTH)
        )
        return is_hard_window(first, last, final)

    @cached_property
    def frames(self) -> IntArray:
        """The row of each window's last observed frame."""
        return self.store.get_column("annotation", "frame")[self.annotations]

    @cached_property
    def instances(self) -> IntArray:
        """The row of each window's instance."""
        return self.store.get_column("annotation", "instance")[self.annotations]

    @cached_property
    def keys(self) -> Table:
        """The `sequence`, `frame` and `track_id` by which a forecast names each window."""
        store = self.store
        codes, ids = dictionary_encode(
            to_arrow(tokens.get_instance_keys(store, np.arange(store.row_counts["instance"])))
        )
        return make_table(
            sequence=make_dictionary_array(
                store.get_column("frame", "sequence")[self.frames], store.get_arrow_column("sequence", "name")
            ),
            frame=store.get_column("frame", "number")[self.frames],
            track_id=make_dictionary_array(remap_codes(self.instances, codes), ids),
        )

    def checked(self, predicted_m: ArrayLike) -> FloatArray:
        """Return `predicted_m` as an array. Raise unless it is finite and (N, 10, 3), with one row per window."""
        positions_m = as_vectors(predicted_m, 3, "Forecasts")
        if positions_m.shape != (len(self), FORECAST_LENGTH, 3) or not np.isfinite(positions_m).all():
            message = (
                f"Forecasts must be finite and of shape {(len(self), FORECAST_LENGTH, 3)}, got {positions_m.shape}."
            )
            if positions_m.shape[1:] == (FORECAST_LENGTH, 3) and len(positions_m) > len(self):
                message += " DistributedSampler repeats samples to pad its shards: keep each window once, in order."
            raise LAA3DError(message)
        return positions_m

    def to_table(self, predicted_m: ArrayLike) -> Table:
        """Convert `predicted_m` (N, 10, 3) to a forecast table, to save or evaluate."""
        x, y, z = self.checked(predicted_m).reshape(-1, 3).T
        keys = take_rows(self.keys, np.repeat(np.arange(len(self)), FORECAST_LENGTH))
        step = np.tile(np.arange(1, FORECAST_LENGTH + 1), len(self))
        return make_table(**dict(zip(keys.schema.names, keys.columns, strict=True)), step=step, x=x, y=y, z=z)


def forecast_windows(ds: BaseDataset, *, split: str | None = None) -> Windows:
    """Return the windows that `evaluate_forecast` uses for `split` of `ds`, in the same coordinate system."""
    return find_windows((ds if split is None else ds.select(split=split)).selection)


def find_windows(selection: Selection) -> Windows:
    """Find the windows whose 13 frames are labeled and in `selection`, as is their last observed annotation."""
    store, frame_mask = selection.store, get_scored_frame_mask(selection)[0]
    rows = np.flatnonzero(frame_mask[store.get_column("annotation", "frame")])
    instances = store.get_column("annotation", "instance")[rows]
    untracked_count = int(np.count_nonzero(instances < 0))
    if untracked_count and untracked_count == len(rows):
        raise MissingFieldError(
            "Forecasting needs identities, and the annotations have none. Import them with track_id."
        )
    order = np.argsort(instances, kind="stable")[untracked_count:]
    rows, instances = rows[order], instances[order]
    frames = store.get_column("annotation", "frame")[rows]
    sequences, starts = store.get_column("frame", "sequence")[frames], mark_run_starts(instances)

    gaps = np.diff(store.get_column("frame", "number")[frames], prepend=0)
    if (gaps[~starts] == 0).any():
        token = tokens.get_tokens(store, "annotation", rows[~starts & (gaps == 0)][:1])[0]
        raise LAA3DError(f"The track id of {token} is in its frame twice. `laa3d check` lists all such.")
    breaks = np.cumsum(starts | (gaps != _compute_modal_frame_steps(store)[sequences]))
    span = HISTORY_LENGTH + FORECAST_LENGTH - 1
    last = np.flatnonzero(breaks[span:] == breaks[:-span]) + HISTORY_LENGTH - 1
    short_track_count = int(np.count_nonzero(starts)) - int(np.count_nonzero(mark_run_starts(instances[last])))
    last = last[selection.annotation_mask[rows[last]]]

    path_m = store.get_column("annotation", "center").take(rows, axis=0)
    poses = store.get_column("frame", "world_T_camera")
    has_pose = ~np.isnan(poses[:, 0])
    in_world = has_pose[frames]
    unposed_count = len(last)
    last = _drop_unposed_windows(store, has_pose, frames, last)
    unposed_count -= len(last)
    if in_world.any():
        pose = poses[frames[in_world]]
        path_m[in_world] = rotate(pose[:, 3:], path_m[in_world]) + pose[:, :3]
    excluded_counts = {
        f"{format_count(short_track_count, 'track')} too short for a window": short_track_count,
        f"{format_count(untracked_count, 'annotation')} without an identity": untracked_count,
        f"{format_count(unposed_count, 'window')} with a frame that has no camera pose": unposed_count,
    }
    notes = tuple(f"{description} left out." for description, count in excluded_counts.items() if count)
    return Windows(store, path_m, rows, last, in_world[last], notes)


def _drop_unposed_windows(store: Store, has_pose: BoolArray, frames: IntArray, last: IntArray) -> IntArray:
    """Remove the windows that include a frame without a pose, in sequences where other frames have one.

    Args:
        store: The dataset's tables.
        has_pose: For each frame row, whether it has a camera pose.
        frames: The frame row of each position of all tracks.
        last: For each window, the index in `frames` of its last observed position.
    """
    sequences = store.get_column("frame", "sequence")
    lacks_pose = ((np.bincount(sequences, has_pose) > 0)[sequences] & ~has_pose)[frames]
    if not lacks_pose.any():
        return last
    running_count = np.cumsum(np.append(0, lacks_pose))
    is_complete = running_count[last + FORECAST_LENGTH + 1] == running_count[last + 1 - HISTORY_LENGTH]
    window_sequences = sequences[frames[last]]
    if len(emptied := np.setdiff1d(window_sequences, window_sequences[is_complete])):
        token = store.get_frame_tokens(frames[lacks_pose & (sequences[frames] == emptied[0])][:1])[0]
        raise LAA3DError(
            f"The frame {token} has no camera pose, while others of its sequence have, and no window of that sequence "
            "has poses throughout. Give a pose to all of its frames or to none, or select the other sequences."
        )
    return last[is_complete]


def _compute_modal_frame_steps(store: Store) -> IntArray:
    """Return each sequence's most frequent difference between labeled frame numbers; the smallest in a tie."""
    is_labeled = store.get_column("frame", "labelled")
    sequences, numbers = (store.get_column("frame", name)[is_labeled] for name in ("sequence", "number"))
    follows = ~mark_run_starts(sequences)
    sequences, gaps = sequences[follows], np.diff(numbers, prepend=0)[follows]
    starts = np.flatnonzero(mark_run_starts(sequences, gaps))  # runs first: a steady sequence is one row to sort
    lengths = np.diff(starts, append=len(gaps))
    distinct_gaps, gap_indices = np.unique(
        np.column_stack([sequences[starts], gaps[starts]]), axis=0, return_inverse=True
    )
    order = np.lexsort((-distinct_gaps[:, 1], np.bincount(gap_indices.ravel(), lengths)))
    steps = np.ones(store.row_counts["sequence"], np.int64)
    steps[distinct_gaps[order, 0]] = distinct_gaps[order, 1]  # the last write wins
    return steps
