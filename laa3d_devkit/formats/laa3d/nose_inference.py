"""Nose axis inference for LAA3D's own layout. Each split is inferred from its own records only."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from laa3d_devkit.formats.laa3d import nose_axis
from laa3d_devkit.geometry import rotations
from laa3d_devkit.tables.arrow import Table, dictionary_encode, get_buffer_view, remap_codes, take_rows, to_numpy
from laa3d_devkit.tables.parsing.frame_numbers import derive_frame_numbers
from laa3d_devkit.tables.schema.flat_columns import SPLIT_SEPARATOR
from laa3d_devkit.utils.arrays import concatenate_ranges, mark_run_starts
from laa3d_devkit.utils.typing import IntArray

_MAX_SAMPLED_BOXES = 400_000


class SplitAxis(NamedTuple):
    """The nose axis of one split."""

    axis: str
    evidence: str
    """Why `axis` was chosen; empty if it was read from a sidecar."""


def infer_split_axis(frame: Table, annotation: Table, records: IntArray) -> SplitAxis:
    """Infer the nose axis from the rows `records` of `frame`, independently of their order and of all other rows."""
    box_counts, columns = to_numpy(frame["boxes"]), take_rows(frame.select(["name", "frame_id"]), records)
    (name_codes, names), (id_codes, frame_ids) = (
        dictionary_encode(columns["name"]),
        dictionary_encode(columns["frame_id"]),
    )
    sequence = remap_codes(name_codes, np.argsort(np.argsort(names)))
    order = np.lexsort((derive_frame_numbers(sequence, id_codes, frame_ids), sequence))
    stride = box_counts[records].sum() // _MAX_SAMPLED_BOXES + 1
    order = order[mark_run_starts(sequence[order], id_codes[order]) & (sequence[order] % stride == 0)]
    records, box_stops = records[order], np.cumsum(box_counts)[records[order]]
    boxes = take_rows(annotation, concatenate_ranges(box_stops - box_counts[records], box_stops))
    box_record, box_sequence = (np.repeat(values, box_counts[records]) for values in (records, sequence[order]))

    (track, track_ids), (category, categories) = (
        dictionary_encode(boxes["track_id"]),
        dictionary_encode(boxes["category"]),
    )
    keys = (box_sequence * (len(track_ids) + 1) + track + 1) * len(categories) + category
    by_track = np.argsort(keys, kind="stable")
    world_T_camera = to_numpy(frame["world_T_camera"])[box_record[by_track]]
    world_R_camera, camera_world_m = world_T_camera[:, 3:], world_T_camera[:, :3]
    heading = nose_axis.compute_mean_heading(
        np.where(track[by_track] < 0, -1, np.cumsum(mark_run_starts(keys[by_track]))),
        rotations.rotate(world_R_camera, get_buffer_view(boxes["center"])[by_track]) + camera_world_m,
        rotations.multiply(world_R_camera, get_buffer_view(boxes["rotation"])[by_track]),
    )
    size_m = get_buffer_view(boxes["size"])
    is_helicopter = to_numpy(pc.equal(pc.utf8_lower(boxes["category"].cast(pa.string())), "helicopter"))
    return SplitAxis(*nose_axis.infer_nose_axis(*heading, size_m, is_helicopter & (size_m > 0).all(axis=1)))


def assign_axis_tags(axes: Mapping[str, SplitAxis], sequence: IntArray, split: IntArray) -> list[dict[str, str | None]]:
    """Return each sequence's nose tags, given each record's `sequence` index and its `split` index into `axes`.

    A sequence has one axis. If its splits disagree, evaluation splits take precedence over training splits, and
    larger splits over smaller ones. The overridden splits are tagged, so that `get_nose_axes` rejects them.
    """
    names, record_counts = list(axes), np.bincount(split, minlength=len(axes))
    precedence = sorted(range(len(names)), key=lambda index: ("train" in names[index].lower(), -record_counts[index]))
    membership = np.zeros((sequence.max() + 1, len(names)), bool)
    membership[sequence, split] = True
    tags: list[dict[str, str | None]] = []
    for is_member in membership:
        first, *others = (names[index] for index in precedence if is_member[index])
        overridden = SPLIT_SEPARATOR.join(name for name in others if axes[name].axis != axes[first].axis)
        tags.append({nose_axis.AXIS_TAG: axes[first].axis, nose_axis.CONFLICT_TAG: overridden or None})
    return tags


def describe_split_axes(axes: Mapping[str, SplitAxis]) -> list[str]:
    """Return the import notes: one for each distinct result, and one more if the splits disagree."""
    splits_by_result: dict[SplitAxis, list[str]] = {}
    for name, result in axes.items():
        splits_by_result.setdefault(result, []).append(name)
    notes = [
        f"In {', '.join(names)}, the nose is the source's {axis} axis: {evidence}. --nose-axis overrides this."
        for (axis, evidence), names in splits_by_result.items()
        if evidence
    ]
    if notes and len({result.axis for result in axes.values()}) > 1:
        notes.append("The splits have different nose axes. To train on one and score on another, pass --nose-axis.")
    return notes
