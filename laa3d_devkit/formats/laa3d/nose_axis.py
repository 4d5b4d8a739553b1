"""The nose (forward) axis of a source, and conversion between its body axes and the devkit's. Both have z up."""

from __future__ import annotations

import re

import numpy as np

from laa3d_devkit.errors import LAA3DError
from laa3d_devkit.formats.common.sequence_tags import get_tag_values
from laa3d_devkit.geometry import rotations
from laa3d_devkit.tables.arrow import Table
from laa3d_devkit.tables.query.selection import HasSelection, Selection
from laa3d_devkit.tables.schema.flat_columns import SPLIT_SEPARATOR
from laa3d_devkit.tables.storage.store import Store
from laa3d_devkit.utils.text import format_count
from laa3d_devkit.utils.typing import BoolArray, FloatArray, IntArray

NOSE_AXES = ("x", "y", "-x", "-y")
"""In the order of quarter turns about z."""

AXIS_TAG = "nose_axis"
CONFLICT_TAG = "nose_axis_conflicts"
"""The sequence tag that lists the splits whose own records give another axis than the sequence's."""

_MIN_DISPLACEMENT_M = 0.5
_AXIS_HINT = "Set one axis for all splits: `laa3d import laa3d SRC ROOT --nose-axis AXIS` (nose_axis=)."
_MIN_ASPECT_RATIO = 1.1
_SQRT_HALF = np.sqrt(0.5)
_SOURCE_R_BODY = np.array([[1, 0, 0, 0], [_SQRT_HALF, 0, 0, _SQRT_HALF], [0, 0, 0, 1], [_SQRT_HALF, 0, 0, -_SQRT_HALF]])


def parse_quarter_turns(nose_axis: str) -> int:
    """Return the number of 90-degree rotations about z from the source's x axis to `nose_axis`."""
    axis = str(nose_axis).strip().lower().removeprefix("+")
    if axis not in NOSE_AXES:
        raise LAA3DError(f"The nose axis {nose_axis!r} must be one of {', '.join(NOSE_AXES)}.")
    return NOSE_AXES.index(axis)


def get_frame_quarter_turns(store: Store, frames: IntArray) -> IntArray:
    """Return the source's quarter turns for each row in `frames`; 0 for sequences without a `nose_axis` tag."""
    quarter_turn_counts = np.array(
        [parse_quarter_turns(axis or "x") for axis in get_tag_values(store, AXIS_TAG)], np.int64
    )
    return np.asarray(quarter_turn_counts[store.get_column("frame", "sequence")[frames]])


def get_nose_axes(selection: Selection) -> list[str]:
    """Return the distinct source nose axes of the selected sequences; empty if none came from LAA3D's own layout.

    Raises:
        LAA3DError: A selected split shares a sequence with another split, whose different axis was applied to it.
    """
    store, axes = selection.store, set()
    if not store.has_column("sequence", "tags"):
        return []
    selected_splits = set(re.split(r"[+&]", (selection.split or "").casefold())) - {""}
    axis_tags, conflict_tags = get_tag_values(store, AXIS_TAG), get_tag_values(store, CONFLICT_TAG)
    for row in selection.get_row_indices("sequence").tolist():
        axes.add(axis_tags[row])
        if conflicts := selected_splits.intersection((conflict_tags[row] or "").casefold().split(SPLIT_SEPARATOR)):
            raise LAA3DError(
                f"The split {min(conflicts)} shares the sequence {store.get_column('sequence', 'name')[row]!r} with a "
                f"split whose nose axis is {axis_tags[row]}, but its own records give another axis. {_AXIS_HINT}"
            )
    return [axis for axis in NOSE_AXES if axis in axes]


def require_same_nose_axes(training: HasSelection, validation: HasSelection) -> None:
    """Raise LAA3DError if a model trained on `training` would be scored in other body axes on `validation`."""
    training_axes, validation_axes = get_nose_axes(training.selection), get_nose_axes(validation.selection)
    if training_axes and not set(validation_axes) <= set(training_axes):
        raise LAA3DError(
            f"The source's nose axis is {', '.join(training_axes)} in the training data, but "
            f"{', '.join(validation_axes)} in the validation data. {_AXIS_HINT}"
        )


def require_imported_nose_axis(store: Store, nose_axis: str) -> None:
    """Raise LAA3DError unless every sequence from LAA3D's own layout was imported with `nose_axis`."""
    axis = NOSE_AXES[parse_quarter_turns(nose_axis)]
    if other_axes := {tag for tag in get_tag_values(store, AXIS_TAG) if tag} - {axis}:
        raise LAA3DError(
            f"{store.root} was imported with the nose axis {', '.join(sorted(other_axes))}, so nose_axis={axis!r} "
            f"cannot apply. {_AXIS_HINT}"
        )


def require_stored_nose_axes(sequence: Table | None, store: Store) -> None:
    """Raise LAA3DError if appending the `sequence` table would change the nose axis of a sequence in `store`."""
    if sequence is None or "tags" not in sequence.schema.names:
        return
    stored_axes = dict(zip(store.get_column("sequence", "name")[:-1], get_tag_values(store, AXIS_TAG), strict=True))
    for name, tags in zip(sequence["name"].to_pylist(), sequence["tags"].to_pylist(), strict=True):
        axis, stored_axis = dict(tags or ()).get(AXIS_TAG, "x"), stored_axes.get(name) or "x"
        if tags and name in stored_axes and axis != stored_axis:
            raise LAA3DError(
                f"The sequence {name!r} has the nose axis {stored_axis} in {store.root}, but {axis} in the appended "
                f"data. Append it in the format laa3d with --nose-axis {stored_axis} (nose_axis=), or rename it."
            )


def from_source_axes(
    size: FloatArray, rotation: FloatArray, quarter_turn_counts: IntArray | int
) -> tuple[FloatArray, FloatArray]:
    """Convert `size` (N, 3) and `rotation` (N, 4) from the source's body axes to the devkit's."""
    return _swap_size_axes(size, quarter_turn_counts), _rotate_about_z(rotation, quarter_turn_counts)


def to_source_axes(
    size: FloatArray, rotation: FloatArray, quarter_turn_counts: IntArray | int
) -> tuple[FloatArray, FloatArray]:
    """Convert `size` (N, 3) and `rotation` (N, 4) from the devkit's body axes to the source's."""
    return _swap_size_axes(size, quarter_turn_counts), _rotate_about_z(rotation, -quarter_turn_counts)


def to_source_rotation(store: Store, frames: IntArray, rotation: FloatArray) -> FloatArray:
    """Convert `rotation` (N, 4) of boxes in the frame rows `frames` to the source's body axes."""
    return _rotate_about_z(rotation, -get_frame_quarter_turns(store, frames))


def compute_mean_heading(
    track: IntArray, center_world_m: FloatArray, world_R_body: FloatArray
) -> tuple[FloatArray, int]:
    """Return the mean flight direction (2,) in body x and y, and the moving track count. Rows are in track order."""
    steps = np.flatnonzero((track[1:] == track[:-1]) & (track[1:] >= 0))
    moves_m = center_world_m[steps + 1] - center_world_m[steps]
    moves_body_m = rotations.rotate(rotations.invert(world_R_body[steps]), moves_m)[:, :2]
    totals = np.stack([np.bincount(track[steps], part) for part in moves_body_m.T], axis=1)
    length_m = np.hypot(*totals.T)
    is_moving = length_m > _MIN_DISPLACEMENT_M
    return (totals[is_moving] / length_m[is_moving, None]).sum(axis=0) / max(is_moving.sum(), 1), int(is_moving.sum())


def infer_nose_axis(
    heading: FloatArray, track_count: int, size: FloatArray, is_helicopter: BoolArray
) -> tuple[str, str]:
    """Infer the nose axis from `heading`, or else from the helicopters' longest side. Also return the evidence."""
    cosines = np.concatenate([heading, -heading])
    best = int(cosines.argmax())
    # Tracks in random directions have a mean of 0 with a deviation of 0.71 / sqrt(tracks).
    if cosines[best] > max(1.6 / np.sqrt(max(track_count, 1)), 2 * abs(cosines[(best + 1) % 4]), 0.15):
        return NOSE_AXES[best], f"{format_count(track_count, 'track')} fly along it (mean cosine {cosines[best]:.2f})"
    ratio = float(np.median(size[is_helicopter, 1] / size[is_helicopter, 0])) if is_helicopter.any() else 1.0
    if ratio > _MIN_ASPECT_RATIO or ratio < 1 / _MIN_ASPECT_RATIO:
        axis = int(ratio > 1)
        return NOSE_AXES[axis + 2 * (heading[axis] < -0.5)], "helicopters are longest along it; its sign is uncertain"
    return "x", "the data cannot tell, so x is kept"


def _swap_size_axes(size: FloatArray, quarter_turn_counts: IntArray | int) -> FloatArray:
    odd = np.reshape(quarter_turn_counts, (-1, 1)) % 2 == 1
    return np.where(odd, size[:, [1, 0, 2]], size) if odd.any() else size


def _rotate_about_z(rotation: FloatArray, quarter_turn_counts: IntArray | int) -> FloatArray:
    return (
        rotations.multiply(rotation, _SOURCE_R_BODY[quarter_turn_counts % 4])
        if np.any(quarter_turn_counts)
        else rotation
    )
