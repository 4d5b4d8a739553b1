"""Reject results that are evidently not what the user intended, before they produce wrong metrics."""

from __future__ import annotations

import numpy as np

from laa3d_devkit.errors import LAA3DError, log_warning
from laa3d_devkit.eval.inputs.filtering import OUTSIDE_IMAGE
from laa3d_devkit.eval.inputs.integer_keys import factorize, find_duplicate_pair
from laa3d_devkit.eval.inputs.scope import DroppedCounts
from laa3d_devkit.eval.protocol import Protocol
from laa3d_devkit.tables.query.selection import Selection
from laa3d_devkit.tables.results import Results
from laa3d_devkit.tables.storage.store import Store
from laa3d_devkit.utils.arrays import find_first_true, mark_run_starts, order_by
from laa3d_devkit.utils.text import format_count, format_list, format_suggestion
from laa3d_devkit.utils.typing import BoolArray, IntArray

_MIN_INVALID_FRACTION = 0.9
_MIN_OUTSIDE_COUNT = 4  # fewer boxes outside the image are no evidence of another coordinate frame
_MAX_COPY_COUNT = 8  # more copies of one box are the output of a collapsed network, which is scored
_COPY_TOLERANCE = 2e-6  # relative: the same frame in another batch differs by float32 rounding

PADDING_HINT = "DistributedSampler repeats frames to pad its shards, and merged files may overlap. Keep each frame once"


def check_results(results: Results, protocol: Protocol) -> None:
    """Raise `LAA3DError` if `results` has an unknown class, or more boxes in a frame than `protocol` allows."""
    valid_names = list(dict.fromkeys([*results.store.categories, *protocol.classes]))
    for code, name in enumerate(results.category_names):
        if name.casefold() not in {valid_name.casefold() for valid_name in valid_names}:
            location = results.locate_row(int(np.argmax(results.category == code)))
            raise LAA3DError(
                f"{location}: neither dataset nor protocol has the category {name!r}. "
                f"{format_suggestion(name, valid_names)}"
            )
    counts = np.bincount(results.frame_indices)
    if (frame := find_first_true(counts > protocol.max_boxes_per_frame)) is not None:
        check_repeated_frames(results, np.arange(len(results)))
        raise LAA3DError(
            f"{results.name} has {counts[frame]:,} boxes for the frame "
            f"{results.store.get_frame_tokens(np.array([frame]))[0]}. "
            f"The protocol allows {protocol.max_boxes_per_frame}: keep those with the highest scores."
        )


def select_scored_rows(
    results_name: str, result_frames: IntArray, selection: Selection, frame_mask: BoolArray
) -> tuple[IntArray, list[str]]:
    """Return the indices of `result_frames` that are in `frame_mask`, and notes on the others.

    Raises:
        LAA3DError: If no result is in `selection`. The message names `results_name`.
    """
    is_selected, rows = selection.frame_mask[result_frames], np.flatnonzero(frame_mask[result_frames])
    outside_count = len(result_frames) - int(np.count_nonzero(is_selected))
    if outside_count and outside_count == len(result_frames):
        splits = [
            split
            for split, split_frames in selection.store.splits.items()
            if np.isin(result_frames, split_frames).any()
        ]
        hint = f"They are for frames of: {format_list(splits)}. Name that split." if splits else "Check the selection."
        raise LAA3DError(f"None of the results in {results_name} is for a frame that is scored ({selection}). {hint}")
    counts = {
        f"outside the selection ({selection})": outside_count,
        "that are unlabeled": len(result_frames) - outside_count - len(rows),
    }
    notes = [
        f"{format_count(count, 'result')} for frames {reason} left out." for reason, count in counts.items() if count
    ]
    if outside_count:
        log_warning(notes[0])
    return rows, notes


def check_camera_frame(results: Results, rows: IntArray, dropped: DroppedCounts, dropped_gt: DroppedCounts) -> None:
    """Raise if nearly all `rows` are behind the camera, or outside the image while the ground truth is not.

    `dropped` and `dropped_gt` count what the protocol's filter removed from `results` and from the ground truth.
    """
    min_count = _MIN_INVALID_FRACTION * len(rows)
    if not len(rows) or sum(sum(reasons.values()) for reasons in dropped.values()) < min_count:
        return
    outside_count, outside_gt_count = (
        sum(reasons.get(OUTSIDE_IMAGE, 0) for reasons in counts.values()) for counts in (dropped, dropped_gt)
    )
    if np.count_nonzero(results.boxes.center[rows, 2] <= 0) >= min_count:
        problem = "behind the camera (z <= 0)"
    elif results.is_file and outside_count >= max(min_count, _MIN_OUTSIDE_COUNT, 2 * outside_gt_count):
        problem = OUTSIDE_IMAGE
    else:
        return
    raise LAA3DError(
        f"{results.name}: nearly all results are {problem}. They must be in the camera's frame, "
        "with x right, y down and z forward; these may be in a world, lidar or OpenGL frame."
    )


def check_repeated_frames(results: Results, rows: IntArray, *, is_sorted: bool = False) -> None:
    """Raise if every box of some frame is among `rows` several times, with the same score and track id.

    `is_sorted` states that `rows` are ordered by frame, class, score and center already.
    """
    boxes = results.boxes
    score = np.ones(len(results)) if boxes.score is None else boxes.score
    if not is_sorted:
        keys = [results.frame_indices, results.category, score, *boxes.center.T, results.track_ranks]
        rows = rows[order_by([key[rows] for key in keys])]
    x = boxes.center[:, 0][rows]
    copies = np.flatnonzero(np.abs(np.diff(x)) <= _COPY_TOLERANCE * np.maximum(np.abs(x[1:]), 1)) + 1
    if not len(copies):
        return
    for column in (results.frame_indices, results.category, results.track_ranks):
        copies = copies[column[rows[copies]] == column[rows[copies - 1]]]
    for values in (score[:, None], boxes.center, boxes.size, boxes.rotation):
        current, previous = values[rows[copies]], values[rows[copies - 1]]
        copies = copies[np.abs(current - previous).max(axis=1) <= _COPY_TOLERANCE * np.abs(current).max(axis=1)]
    if not len(copies):
        return
    originals = np.delete(np.arange(len(rows)), copies)
    copy_counts, frames = np.diff(originals, append=len(rows)), results.frame_indices[rows[originals]]
    starts = np.flatnonzero(mark_run_starts(frames))
    min_copy_count, max_copy_count = np.minimum.reduceat(copy_counts, starts), np.maximum.reduceat(copy_counts, starts)
    if len(
        starts := starts[
            (min_copy_count == max_copy_count) & (min_copy_count > 1) & (max_copy_count <= _MAX_COPY_COUNT)
        ]
    ):
        first, second = sorted(rows[originals[starts[0]] :][:2].tolist())
        raise LAA3DError(
            f"{results.locate_row(second)}: "
            f"this box repeats {results.locate_row(first).removeprefix(f'{results.name}, ')}. "
            f"All boxes of {describe_frames(results.store, frames[starts])} are there twice or more. {PADDING_HINT}."
        )


def describe_frames(store: Store, frames: IntArray) -> str:
    """Return the number of frame rows and the tokens of the first 10, such as "2 frames (a/0, a/1)"."""
    tokens = ", ".join(store.get_frame_tokens(frames[:10]))
    return f"{format_count(len(frames), 'frame')} ({tokens}{', ...' if len(frames) > 10 else ''})"


def select_tracked_rows(results: Results, rows: IntArray, notes: list[str]) -> tuple[IntArray, list[str]]:
    """Return the `rows` whose track id is not -1, and `notes` with the number of the others."""
    if results.untracked is None or not (count := int(np.count_nonzero(results.untracked[rows]))):
        return rows, notes
    return rows[~results.untracked[rows]], [
        *notes,
        f"{format_count(count, 'result')} in no track (track_id -1) left out.",
    ]


def compute_track_indices(results: Results) -> IntArray:
    """Return a unique track index for each row of `results`. Raise if an id is missing, or repeated in a frame."""
    if not len(results):
        return np.arange(0)
    if results.track_id is None or (results.untracked is not None and results.untracked.all()):
        cause = "no track_id" if results.track_id is None else "no track_id other than -1, which means no track"
        raise LAA3DError(f"{results.name} has {cause}, so it holds detections and not tracks. Give each track an id.")
    ids = results.track_ranks
    if results.untracked is not None:
        ids = np.where(results.untracked, ids.max() + np.cumsum(results.untracked), ids)
    if (row := find_first_true(ids < 0)) is not None:
        raise LAA3DError(
            f"{results.locate_row(row)}: track_id is empty. Give the id, or -1 for a box that is in no track."
        )
    sequences = results.store.get_column("frame", "sequence")[results.frame_indices]
    tracks = factorize((sequences * len(results.category_names) + results.category) * (ids.max() + 1) + ids)
    if (duplicate_rows := find_duplicate_pair(results.frame_indices, tracks)) is not None:
        frame = results.store.get_frame_tokens(results.frame_indices[duplicate_rows[:1]])[0]
        raise LAA3DError(
            f"{results.locate_row(int(duplicate_rows[1]))}: the track {results.track_id[duplicate_rows[0]]} "
            f"is in the frame {frame} twice. An id may name only one box of a frame and class."
        )
    return tracks
