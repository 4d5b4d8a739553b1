"""Read all splits of a directory in the original LAA3D layout, deduplicating shared frames."""

from __future__ import annotations

import os
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
from tqdm import tqdm

from laa3d_devkit.errors import LAA3DError
from laa3d_devkit.formats.common.camera_columns import RowLocator, find_first_image, make_size_columns, read_image_sizes
from laa3d_devkit.formats.common.ids import find_rows, parse_ids
from laa3d_devkit.formats.common.image_size import ImageSize
from laa3d_devkit.formats.common.sequence_tags import make_tag_column
from laa3d_devkit.formats.export import sidecar
from laa3d_devkit.formats.laa3d.discovery import find_info_files, make_no_dataset_error
from laa3d_devkit.formats.laa3d.nose_axis import AXIS_TAG, NOSE_AXES, from_source_axes, parse_quarter_turns
from laa3d_devkit.formats.laa3d.nose_inference import SplitAxis, assign_axis_tags, describe_split_axes, infer_split_axis
from laa3d_devkit.formats.laa3d.split_file import assign_split_prefixes, read_split
from laa3d_devkit.tables.arrow import (
    Table,
    dictionary_encode,
    make_dictionary_array,
    make_table,
    remap_codes,
    replace_columns,
    take_rows,
    to_numpy,
)
from laa3d_devkit.tables.parsing.frame_numbers import derive_frame_numbers
from laa3d_devkit.tables.schema.records import SCHEMA
from laa3d_devkit.tables.storage.label_tables import Labels
from laa3d_devkit.utils.arrays import concatenate_ranges, find_first_true, mark_run_starts
from laa3d_devkit.utils.parallel import disable_gc
from laa3d_devkit.utils.typing import BoolArray, IntArray

_WEATHER = re.compile(r"(?<![a-z])(clear|sunny|cloudy|overcast|rain|fog|snow|dust)", re.IGNORECASE)
_COPIED_COLUMNS = ("image", "fx", "fy", "cx", "cy", "skew", "labelled")


def read_layout(
    root: Path, image_size: ImageSize | None, nose_axis: str | None, image_root: Path | None = None
) -> tuple[Labels, list[str]]:
    """Return the labels under `root`, and the image paths (or empty directories) probed for image sizes."""
    quarter_turn_count = None if nose_axis is None else parse_quarter_turns(nose_axis)
    if not (paths := find_info_files(root)):
        raise make_no_dataset_error(root)
    frame, annotation, split = _read_splits(paths)
    files, images, records = list(paths.values()), image_root or root, to_numpy(frame["record"])

    def locate_row(row: int) -> str:
        return f"{files[split[row]]}, record {records[row]}"

    sequence, names = _assign_sequences(frame, split, list(paths))
    group_size, probed_paths = _probe_image_sizes(images, frame, sequence * len(paths) + split)
    keep_rows, number, new_rows = _deduplicate_frames(frame, sequence, group_size[:, 0] > 0, locate_row)
    export_sidecar = sidecar.read_sidecar(root)
    axes = _read_sidecar_axes(export_sidecar, frame, split, list(paths), root) if export_sidecar is not None else {}
    for index, name in enumerate(paths):
        if quarter_turn_count is not None:
            axes[name] = SplitAxis(NOSE_AXES[quarter_turn_count], "as nose_axis says")
        elif name not in axes and len(split_records := np.flatnonzero(split == index)):
            axes[name] = infer_split_axis(frame, annotation, split_records)
    nonempty_indices, nonempty_split = np.unique(split, return_inverse=True)
    axes = {name: axes[name] for index, name in enumerate(paths) if index in nonempty_indices}
    axis_tags = assign_axis_tags(axes, sequence, nonempty_split)
    counts = to_numpy(frame["boxes"])
    stops = np.cumsum(counts)[keep_rows]
    annotation = take_rows(annotation, concatenate_ranges(stops - counts[keep_rows], stops))
    frame_indices = np.repeat(np.arange(len(keep_rows)), counts[keep_rows])
    frame, sequence = take_rows(frame, keep_rows), sequence[keep_rows]
    size = np.full((len(names), 2), -1)
    np.maximum.at(size, sequence, group_size[keep_rows])
    size = np.where(
        group_size[keep_rows] > 0, group_size[keep_rows], np.where(size > 0, size, image_size or -1)[sequence]
    )
    pose = to_numpy(frame["world_T_camera"])
    has_pose = np.isin(sequence, sequence[np.abs(pose - [0, 0, 0, 1, 0, 0, 0]).max(axis=1) > 1e-9])

    sequences = _build_sequence_table(take_rows(frame, np.flatnonzero(mark_run_starts(sequence))), names, axis_tags)
    labels = Labels(
        frame=make_table(
            sequence=make_dictionary_array(sequence, names),
            number=number,
            source_id=frame["frame_id"],
            **{name: frame[name] for name in _COPIED_COLUMNS},
            **make_size_columns(size),
            world_T_camera=np.where(has_pose[:, None], pose, np.nan) if has_pose.any() else None,
        ),
        annotation=replace_columns(annotation, frame=frame_indices),
        sequence=sequences,
        splits={name: new_rows[split == index] for index, name in enumerate(paths)},
        image_root=images,
        notes=describe_split_axes(axes),
        locate_row=lambda table, row: locate_row(keep_rows[frame_indices[row] if table == "annotation" else row]),
    )
    if export_sidecar is not None:
        labels = _restore_sidecar(export_sidecar, labels, parse_ids(frame["export_id"]))
        if nose_axis is not None and set(_get_tagged_quarter_turns(labels.sequence).values()) != {quarter_turn_count}:
            raise LAA3DError(
                f"{root} is an export, and its sidecar has another nose than {nose_axis}. "
                f"Leave the nose axis out, or delete {root / sidecar.DIRECTORY_NAME}."
            )
    return _to_devkit_axes(labels), probed_paths


def _read_sidecar_axes(
    export_sidecar: sidecar.Sidecar, frame: Table, split: IntArray, split_names: list[str], root: Path
) -> dict[str, SplitAxis]:
    """Return the nose axis of each split that has an exported record, which records added to it inherit."""
    sidecar_rows = find_rows(parse_ids(frame["export_id"]), export_sidecar.ids)
    if not len(exported := np.flatnonzero(sidecar_rows >= 0)):
        raise LAA3DError(
            f"No record in {root} has an export_id of its sidecar, which holds names, times and the nose axis. "
            f"Keep export_id when rewriting the pickles, or delete {root / sidecar.DIRECTORY_NAME}."
        )
    quarter_turns_by_sequence = _get_tagged_quarter_turns(make_table(**export_sidecar.sequence))
    first_records = exported[mark_run_starts(split[exported])]
    sequences = take_rows(export_sidecar.frame["sequence"], sidecar_rows[first_records]).to_pylist()
    return {
        split_names[index]: SplitAxis(NOSE_AXES[quarter_turns_by_sequence[name]], "")
        for index, name in zip(split[first_records], sequences, strict=True)
    }


def _restore_sidecar(export_sidecar: sidecar.Sidecar, labels: Labels, export_ids: IntArray) -> Labels:
    """Apply the sidecar to the exported frames, and keep the metadata of sequences added since the export."""
    restored = export_sidecar.restore_labels(labels, export_ids, map_split_name=str)
    assert labels.sequence is not None
    assert restored.sequence is not None
    added_names = set(restored.frame["sequence"].cast(pa.string()).unique().to_pylist())
    added_names -= set(restored.sequence["name"].to_pylist())
    if not added_names:
        return restored
    rows = [*restored.sequence.to_pylist(), *(row for row in labels.sequence.to_pylist() if row["name"] in added_names)]
    columns = {name: column.type for name, column in SCHEMA["sequence"].items()}
    return replace(
        restored, sequence=pa.Table.from_pylist(rows, pa.schema(columns)), notes=[*restored.notes, *labels.notes]
    )


def _read_splits(paths: dict[str, Path]) -> tuple[Table, Table, IntArray]:
    """Return the frame table, the box table and each record's split index. One pickle is loaded at a time."""
    sizes, splits = [path.stat().st_size for path in paths.values()], []
    label = f"Reading {next(iter(paths.values())).parent}"
    with disable_gc(), tqdm(desc=label, total=sum(sizes), unit="B", unit_scale=True, disable=sum(sizes) < 2e7) as bar:
        for (name, path), size in zip(paths.items(), sizes, strict=True):
            splits.append(read_split(path, name))
            bar.update(size)
    frame, annotation = (
        pa.concat_tables(getattr(split_file, name) for split_file in splits) for name in ("frame", "annotation")
    )
    if not len(frame):
        raise LAA3DError(f"{' and '.join(map(str, paths.values()))} hold no frames. Copy or download them again.")
    return frame, annotation, np.repeat(np.arange(len(splits)), [len(split_file.frame) for split_file in splits])


def _assign_sequences(frame: Table, split: IntArray, split_names: list[str]) -> tuple[IntArray, list[str]]:
    """Return each record's sequence index, and the sorted sequence names."""
    (codes, base_names), (id_codes, frame_ids) = dictionary_encode(frame["name"]), dictionary_encode(frame["frame_id"])
    prefix_splits = assign_split_prefixes(codes, codes * len(frame_ids) + id_codes, to_numpy(frame["content"]), split)[
        codes, split
    ]
    pairs, sequence = np.unique((prefix_splits + 1) * len(base_names) + codes, return_inverse=True)
    prefixes = ["", *(f"{name}/" for name in split_names)]
    names = [prefixes[pair // len(base_names)] + base_names[pair % len(base_names)] for pair in pairs.tolist()]
    index_by_name = {name: row for row, name in enumerate(sorted(set(names)))}
    return remap_codes(sequence, [index_by_name[name] for name in names]), list(index_by_name)


def _deduplicate_frames(
    frame: Table, sequence: IntArray, has_images: BoolArray, locate_row: RowLocator
) -> tuple[IntArray, IntArray, IntArray]:
    """Return one record per frame in order, its frame number, and each record's index into them.

    Among duplicates, a record with `has_images` set is preferred.
    """
    id_codes, frame_ids = dictionary_encode(frame["frame_id"])
    order = np.lexsort((~has_images, id_codes, sequence))
    starts, content = mark_run_starts(sequence[order], id_codes[order]), to_numpy(frame["content"])[order]
    if (duplicate_index := find_first_true(~starts & mark_run_starts(content))) is not None:
        raise LAA3DError(
            f"{locate_row(order[duplicate_index])}: seq_id and frame_id are those of record "
            f"{frame['record'][order[duplicate_index - 1]]}, but the boxes or the camera differ. "
            "Give each frame a unique frame_id."
        )
    keep_rows, new_rows = order[starts], np.empty(len(order), np.int64)
    number = derive_frame_numbers(sequence[keep_rows], id_codes[keep_rows], frame_ids)
    by_number = np.lexsort((number, sequence[keep_rows]))
    new_rows[order] = np.argsort(by_number)[np.cumsum(starts) - 1]
    return keep_rows[by_number], number[by_number], new_rows


def _probe_image_sizes(root: Path, frame: Table, group: IntArray) -> tuple[IntArray, list[str]]:
    """Return each record's image size, reading one header per `group`, and the probed paths."""
    order, images = np.argsort(group, kind="stable"), frame["image"].combine_chunks()
    starts, sample_images, probed_paths = mark_run_starts(group[order]), [], []
    for rows in np.split(order, np.flatnonzero(starts)[1:]):
        directory = os.path.dirname(images[rows[0]].as_py())
        directory_exists = os.path.isdir(root / directory)
        sample_images.append(
            find_first_image(root, (images[row].as_py() for row in rows)) if directory_exists else None
        )
        probed_paths.append(sample_images[-1] or directory)
    size = np.empty((len(order), 2), np.int64)
    size[order] = read_image_sizes(root, sample_images)[np.cumsum(starts) - 1]
    return size, probed_paths


def _build_sequence_table(first_frames: Table, names: list[str], axis_tags: list[dict[str, str | None]]) -> Table:
    firsts = first_frames.select(["seq_id", "setting_id", "brightness"]).to_pylist()
    weather = [first["setting_id"] and _WEATHER.search(first["seq_id"]) for first in firsts]
    return make_table(
        name=names,
        source_id=first_frames["seq_id"],
        domain=["sim" if first["setting_id"] else "real" for first in firsts],
        weather=pa.array([match[1].lower() if match else None for match in weather], pa.string()),
        tags=make_tag_column(
            # An export writes a placeholder brightness for sequences without a setting_id.
            {"setting_id": first["setting_id"], "brightness": first["setting_id"] and first["brightness"], **tags}
            for first, tags in zip(firsts, axis_tags, strict=True)
        ),
    )


def _get_tagged_quarter_turns(sequence: Table) -> dict[str, int]:
    """Map sequence names to the quarter turns of their nose axis tag; 0 without a tag."""
    rows = sequence.select([name for name in ("name", "tags") if name in sequence.schema.names])
    return {
        row["name"]: parse_quarter_turns(dict(row.get("tags") or ()).get(AXIS_TAG, "x")) for row in rows.to_pylist()
    }


def _to_devkit_axes(labels: Labels) -> Labels:
    """Convert the boxes of `labels` to the devkit's body axes, according to their sequence's tag."""
    annotation = labels.annotation
    assert annotation is not None
    tagged, (codes, names) = _get_tagged_quarter_turns(labels.sequence), dictionary_encode(labels.frame["sequence"])
    quarter_turn_counts = remap_codes(codes, [tagged.get(name, 0) for name in names])[to_numpy(annotation["frame"])]
    size, rotation = from_source_axes(
        to_numpy(annotation["size"]), to_numpy(annotation["rotation"]), quarter_turn_counts
    )
    return replace(labels, annotation=replace_columns(annotation, size=size, rotation=rotation))
