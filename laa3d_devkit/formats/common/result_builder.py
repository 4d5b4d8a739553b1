"""Build validated `Results` from the boxes that a format reader parsed."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from laa3d_devkit.errors import LAA3DError
from laa3d_devkit.formats.common.json_reader import read_json
from laa3d_devkit.geometry import Boxes, rotations
from laa3d_devkit.tables.arrow import Arrow, dictionary_encode, make_dictionary_array, make_table
from laa3d_devkit.tables.parsing.column_names import check_unused_columns, resolve_box_column
from laa3d_devkit.tables.parsing.parsed_table import parse_table
from laa3d_devkit.tables.parsing.readers import RowLocator, to_arrow_table
from laa3d_devkit.tables.query.selection import Selection
from laa3d_devkit.tables.results import RESULT_COLUMNS, Results, build_box_columns, build_frame_columns, build_results
from laa3d_devkit.tables.storage.store import Store
from laa3d_devkit.utils.arrays import find_first_true
from laa3d_devkit.utils.typing import BoolArray, FloatArray, IntArray

YAW_ONLY_NOTE = "These results hold yaw alone. Their pitch and roll count as 0, which adds to the orientation error."

_NON_SCORE_FIELDS = ("truncation", "occlusion", "alpha")  # numeric fields that could be mistaken for scores
_MAX_SAMPLED_BOXES = 2000  # boxes
_LEVEL_COSINE = np.cos(np.radians(0.05))


def add_yaw_warning(results: Results) -> Results:
    """Add a note if all `results` are level, in the camera or world frame, although the ground truth is not."""
    if not len(results) or results.store.is_2d or any(note.startswith(YAW_ONLY_NOTE) for note in results.notes):
        return results
    store, sample = results.store, slice(None, None, len(results) // _MAX_SAMPLED_BOXES + 1)
    gt_rows = store.get_child_indices("annotation", "frame", np.unique(results.frame_indices[sample]))
    are_results_level = _are_boxes_level(store, results.frame_indices[sample], results.boxes.rotation[sample])
    is_gt_level = _are_boxes_level(
        store, *(store.get_column("annotation", name)[gt_rows] for name in ("frame", "rotation"))
    )
    return (
        replace(results, notes=(*results.notes, YAW_ONLY_NOTE)) if (are_results_level & ~is_gt_level).any() else results
    )


def _are_boxes_level(store: Store, frames: IntArray, rotation: FloatArray) -> BoolArray:
    """Return (2,): whether no box is tilted in the camera frame, and whether none is in the world frame."""
    up = rotations.rotate(rotation, np.array([0.0, 0, 1]))
    in_world = rotations.rotate(store.get_column("frame", "world_T_camera")[frames, 3:], up)[:, 2]
    upright = np.stack([-up[:, 1], np.where(np.isnan(in_world), -up[:, 1], in_world)])
    return np.asarray(~(upright < _LEVEL_COSINE).any(axis=1))


def name_to_token(name: str) -> str:
    """Return the class `name` as a single token, for whitespace-separated formats."""
    return re.sub(r"[\s;#]+", "_", name)


def normalize_category_names(categories: Arrow, valid_names: Sequence[str]) -> Arrow:
    """Map `categories` to `valid_names` where they differ only in whitespace or letter case."""
    name_by_key = {name_to_token(name).casefold(): name for name in valid_names} | {name: name for name in valid_names}
    codes, names = dictionary_encode(categories)
    return make_dictionary_array(
        codes, [name_by_key.get(name) or name_by_key.get(name_to_token(name).casefold(), name) for name in names]
    )


def require_frames(
    frames: IntArray, locate_row: Callable[[int], str], describe_frame: Callable[[int], str]
) -> IntArray:
    """Return `frames`, or raise if one is -1. `describe_frame` formats a row's frame id for the message."""
    if (row := find_first_true(frames < 0)) is not None:
        raise LAA3DError(
            f"{locate_row(row)}: the dataset has no {describe_frame(row)}. "
            "Name frames as this dataset's export or its source does. "
            "If the source's splits share their ids, name one with --split (split=)."
        )
    return frames


def read_aliased_scores(path: Path) -> Arrow | None:
    """Read the scores of a JSON list of results that names them `confidence` or the like; None if it has none."""
    content = read_json(path, list[dict[str, Any]] | dict[str, Any])
    if not isinstance(content, list):
        return None
    scalars = [{key: value for key, value in record.items() if isinstance(value, float | int)} for record in content]
    table = to_arrow_table(scalars)
    columns = dict(zip(table.schema.names, table.columns, strict=True))
    names = [name for name in columns if resolve_box_column(name) == "score"]
    if not names:
        check_unused_columns(str(path), {n: c for n, c in columns.items() if n not in _NON_SCORE_FIELDS}, ["score"], [])
        return None
    return parse_table(table.select(names), ["score"], str(path))["score"]


def make_results(
    selection: Selection,
    source: Path,
    locate_row: RowLocator,
    frames: IntArray,
    notes: Sequence[str] = (),
    *,
    category: Arrow,
    score: Arrow | FloatArray | None = None,
    track_id: Arrow | None = None,
    **shapes: FloatArray,
) -> Results:
    """Build results from each box's frame row and columns. `shapes` are `center`, `size` and `rotation`."""
    boxes = build_box_columns(
        Boxes.unchecked(**shapes), normalize_category_names(category, selection.store.categories), track_id
    )
    table = make_table(**build_frame_columns(selection.store, frames), **boxes | {"score": score})
    results = build_results(parse_table(table, RESULT_COLUMNS, str(source), locate_row), selection)
    return replace(results, notes=tuple(notes), is_file=True)
