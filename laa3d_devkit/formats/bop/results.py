"""The BOP format: rigid object poses in millimeters, in three JSON files per scene, and the results CSV."""

from __future__ import annotations

import re
from pathlib import Path

import numpy as np

from laa3d_devkit.errors import LAA3DError
from laa3d_devkit.formats.bop import models
from laa3d_devkit.formats.bop.reader import (
    extract_pose_columns,
    find_scenes,
    make_box_columns,
    read_ground_truth,
    read_labels,
)
from laa3d_devkit.formats.bop.writer import write_export
from laa3d_devkit.formats.common import ids
from laa3d_devkit.formats.common.result_builder import make_results, require_frames
from laa3d_devkit.formats.common.text_reader import read_columns, read_lines
from laa3d_devkit.formats.export.result_context import RESULT_PRECISION, ResultExport
from laa3d_devkit.formats.export.serialization import format_decimals, format_lines, slice_bytes
from laa3d_devkit.tables.arrow import remap_codes
from laa3d_devkit.tables.parsing.frame_numbers import parse_integer
from laa3d_devkit.tables.query.selection import Selection
from laa3d_devkit.tables.results import Results
from laa3d_devkit.utils.arrays import find_first_true
from laa3d_devkit.utils.files import read_text
from laa3d_devkit.utils.text import format_count
from laa3d_devkit.utils.typing import IntArray

__all__ = ["read_labels", "read_results", "write_export"]

_HEADER_SEARCH_LENGTH = 10_000  # characters
_SIZE_TOLERANCE_M = 1e-3  # objects are distinguished by their size in millimeters
_POSE = (*(f"R{row}{column}" for row in "123" for column in "123"), "tx", "ty", "tz")


def read_results(source: Path, selection: Selection) -> Results:
    """Read a results CSV, or the ground truth of a scene directory as results. `obj_id` determines the size."""
    if source.is_dir():
        scenes = find_scenes(source)
        ground_truth = [read_ground_truth(scene) for scene in scenes]
        scene_indices = np.repeat(np.arange(len(scenes)), [len(scene_gt[0]) for scene_gt in ground_truth])
        scene_ids, images = (
            remap_codes(scene_indices, [parse_integer(s.name) for s in scenes]),
            np.concatenate([t[1] for t in ground_truth]),
        )
        columns, score = extract_pose_columns([pose for scene_gt in ground_truth for pose in scene_gt[0]]), None

        def locate_record(row: int) -> str:
            return f"scene {scenes[scene_indices[row]].name}, image {images[row]}"
    else:
        if re.search("scene.id", read_text(source)[:_HEADER_SEARCH_LENGTH], re.IGNORECASE):
            lines = read_columns(source, ("scene_id", "im_id", "obj_id", "score", "r", "t"))
        else:  # the header is optional
            lines = read_lines(source.parent, [source.name], separators=",;")
        lines.check_columns(["scene_id", "im_id", "obj_id", "score", *_POSE], ["time"])
        scene_ids, images, obj_ids = (
            lines.parse_integers(name, i) for i, name in enumerate(("scene_id", "im_id", "obj_id"))
        )
        values, lines = lines.parse_numbers(["score", *_POSE], 3), lines.drop_tokens()
        columns, score = (obj_ids, values[:, 1:10], values[:, 10:]), values[:, 0]

        def locate_record(row: int) -> str:
            return lines.locate(int(lines.number[row]))

    def locate_row(row: int) -> str:
        return f"{source}, {locate_record(row)}"

    frames = _find_frames(selection, ids.pack_keys(scene_ids, images))
    require_frames(frames, locate_row, lambda row: f"image {images[row]} in a scene {scene_ids[row]}")
    boxes = make_box_columns(models.get_dataset_models(selection.store)[0], *columns, locate_row)
    return make_results(selection, source, locate_record, frames, score=score, **boxes)


def _find_frames(selection: Selection, keys: IntArray) -> IntArray:
    """Return the frame row of each key. Scene ids may repeat across splits, so selected frames take precedence."""
    if (source_keys := _get_source_keys(selection)) is not None:
        frames = remap_codes(ids.find_rows(keys, source_keys), selection.get_row_indices("frame"))
        if (frames >= 0).all():
            return frames
    return ids.find_rows(keys, ids.get_frame_keys(selection.store))


def _get_source_keys(selection: Selection) -> IntArray | None:
    """Return the BOP source's packed scene and image id of each selected frame; None unless they are unique."""
    store, selected = selection.store, selection.get_row_indices("frame")
    scene_ids = ids.parse_ids(store.get_arrow_column("sequence", "source_id"))[
        store.get_column("frame", "sequence")[selected]
    ]
    source_keys = ids.pack_keys(scene_ids, store.get_column("frame", "number")[selected])
    return source_keys if models.is_imported(store) and len(np.unique(source_keys)) == len(selected) else None


def write_results(export: ResultExport, path: Path) -> None:
    """Write a results CSV to `path`. The time is -1, which means unknown."""
    results, object_models = export.results, models.get_dataset_models(export.results.store)[0]
    keys = _get_source_keys(results.selection)
    if keys is None or (keys < 0).any():
        keys = ids.get_frame_keys(results.store)[export.frames]
    keys, model_rows = np.repeat(keys, np.diff(export.box_offsets)), _find_objects(export, object_models)
    translation_m = results.boxes.pose.apply(object_models.origin_m[model_rows])
    lines = format_lines(
        keys >> 32,
        keys & 0xFFFFFFFF,
        object_models.ids[model_rows],
        export.format_scores(),
        format_decimals(results.boxes.rotation_matrix, RESULT_PRECISION, " "),
        format_decimals(translation_m * models.MM_PER_M, RESULT_PRECISION - 3, " "),
        "-1",
        separator=",",
    )
    path.write_bytes(b"scene_id,im_id,obj_id,score,R,t,time\n" + slice_bytes(lines)[0])


def _find_objects(export: ResultExport, object_models: models.ObjectModels) -> IntArray:
    """Return for each box the row of the object of its class with the nearest size."""
    from scipy.spatial import KDTree

    results, model_rows = export.results, np.full(len(export.results), -1)
    for code, name in enumerate(results.category_names):
        candidates, mask = np.flatnonzero([other == name for other in object_models.category]), results.category == code
        if len(candidates):
            model_rows[mask] = candidates[KDTree(object_models.size_m[candidates]).query(results.boxes.size[mask])[1]]
    if (row := find_first_true(model_rows < 0)) is not None:
        raise LAA3DError(
            f"{results.locate_row(row)}: the dataset has no BOP object of the class "
            f"{results.category_names[results.category[row]]!r}. Remove those boxes, or choose another format."
        )
    sizes_m = object_models.size_m[model_rows]
    is_resized = np.abs(sizes_m - results.boxes.size).max(axis=1) > _SIZE_TOLERANCE_M
    if (row := find_first_true(is_resized)) is not None:
        if not export.snap_sizes:
            raise LAA3DError(
                f"{results.locate_row(row)}: the size is {results.boxes.size[row].round(3).tolist()}, but BOP stores "
                f"only an object id, and the nearest object's size is {sizes_m[row].round(3).tolist()}. Pass "
                "--snap-sizes (snap_sizes=True) to use that, which changes the size error, or choose another format."
            )
        count = format_count(int(is_resized.sum()), "box", "boxes")
        export.notes.append(f"Gave {count} the size of the nearest object, so the size error is not the method's.")
    return model_rows
