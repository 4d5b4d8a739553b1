"""KITTI tracking: one label file and one calibration for each sequence."""

from __future__ import annotations

from itertools import compress
from pathlib import Path

import numpy as np
import pyarrow as pa

from laa3d_devkit.errors import LAA3DError
from laa3d_devkit.formats.common import ids
from laa3d_devkit.formats.common.camera_columns import make_size_columns, read_image_sizes
from laa3d_devkit.formats.common.directories import (
    find_child,
    list_files_by_stem,
    list_names,
    make_missing_input_error,
    require_single_path,
)
from laa3d_devkit.formats.common.image_size import ImageSize
from laa3d_devkit.formats.common.result_builder import require_frames
from laa3d_devkit.formats.common.text_reader import read_lines
from laa3d_devkit.formats.export import sidecar
from laa3d_devkit.formats.export.context import ExportContext
from laa3d_devkit.formats.export.serialization import (
    METER_PRECISION,
    concat_strings,
    format_decimals,
    format_lines,
    format_zero_padded,
    slice_bytes,
)
from laa3d_devkit.formats.kitti.calibration import (
    format_calibrations,
    get_sequence_offsets_m,
    make_offset_tags,
    read_calibrations,
)
from laa3d_devkit.formats.kitti.label_reader import KittiBoxes, read_boxes
from laa3d_devkit.formats.kitti.label_writer import LabelWriter
from laa3d_devkit.media.images import IMAGE_SUFFIXES
from laa3d_devkit.tables.arrow import make_dictionary_array, make_table, remap_codes, to_arrow
from laa3d_devkit.tables.query.selection import Selection
from laa3d_devkit.tables.results import Results
from laa3d_devkit.tables.storage.label_tables import Labels
from laa3d_devkit.utils.arrays import concatenate_ranges, find_first_true, mark_run_starts
from laa3d_devkit.utils.text import show_progress
from laa3d_devkit.utils.typing import AnyArray, IntArray

_INTRINSICS = ("fx", "fy", "cx", "cy")
_SEQMAP = "evaluate_tracking.seqmap"
_MAX_FRAMES = 10_000_000
_BASE_FRAME_LIMIT, _FRAME_LIMIT_PER_RECORD = 100_000, 100


def _find_label_directory(source: Path) -> Path | None:
    return find_child(source, "label_02") or find_child(find_child(source, "training"), "label_02")


def read_labels(source: Path, image_size: ImageSize | None = None) -> Labels:
    """Read a directory that contains `label_02` and `calib`, directly or under `training`."""
    candidate = source if source.name.casefold() == "label_02" else _find_label_directory(source)
    directory = require_single_path(
        [candidate] if candidate and list_files_by_stem(candidate, ".txt") else [], source, "label_02/*.txt"
    )
    subset_directory, files = directory.parent, list_files_by_stem(directory, ".txt")
    stems, boxes = list(files), read_boxes(directory, list(files.values()), tracking=True)
    camera, offsets_m = read_calibrations(subset_directory, stems)
    image_directory = find_child(subset_directory, "image_02") or subset_directory / "image_02"
    images = [list_files_by_stem(image_directory / stem, *IMAGE_SUFFIXES) for stem in stems]
    counts, splits = _read_frame_counts(subset_directory, boxes, stems, images)

    export_sidecar, stem_ids = sidecar.read_sidecar(subset_directory, subset_directory.parent), ids.parse_ids(stems)
    box_keys = ids.pack_keys(boxes.lines.file, boxes.frame)
    if export_sidecar is None:
        _reject_sparse_frames(directory, list(files.values()), counts, len(box_keys) + sum(map(len, images)))
        keys = ids.pack_keys(
            np.repeat(np.arange(len(stems)), counts), concatenate_ranges(np.zeros_like(counts), counts)
        )
    else:  # the format has no gaps, but the export may have had
        exported = ids.pack_keys(ids.find_rows(export_sidecar.ids >> 32, stem_ids), export_sidecar.ids & 0xFFFFFFFF)
        keys = np.union1d(exported[exported >= 0], box_keys)
    if not len(keys):
        raise make_missing_input_error(directory, "labels, only empty files")
    sequence, number = keys >> 32, keys & 0xFFFFFFFF
    paths = [
        f"{image_directory.name}/{stems[s]}/{images[s].get(f'{n:06d}', f'{n:06d}.png')}"
        for s, n in zip(sequence.tolist(), number.tolist(), strict=True)
    ]
    sample_images = (
        f"{s}/{next(iter(members.values()))}" if members else None for s, members in zip(stems, images, strict=True)
    )
    size = read_image_sizes(image_directory, sample_images, image_size)
    columns = {name: values[sequence] for name, values in (camera | make_size_columns(size)).items()}
    _apply_frame_intrinsics(columns, subset_directory, stems, keys)
    labels = Labels(
        frame=make_table(
            sequence=make_dictionary_array(sequence, stems),
            number=number,
            image=pa.array(paths, pa.string()),
            **columns,
        ),
        annotation=boxes.to_annotation_table(keys.searchsorted(box_keys), offsets_m),
        sequence=make_table(name=stems, tags=make_offset_tags(offsets_m)),
        splits={name: np.flatnonzero(np.isin(sequence, members)) for name, members in splits.items()},
        image_root=subset_directory,
        notes=boxes.notes,
        locate_row=lambda table, row: (
            boxes.lines.format_location(row) if table == "annotation" else str(directory / files[stems[sequence[row]]])
        ),
    )
    return (
        labels
        if export_sidecar is None
        else export_sidecar.restore_labels(labels, ids.pack_keys(stem_ids[sequence], number))
    )


def _reject_sparse_frames(directory: Path, file_names: list[str], frame_counts: IntArray, record_count: int) -> None:
    """Raise if the frames are out of proportion to `record_count`, the number of label lines and images."""
    if frame_counts.sum() > (limit := _BASE_FRAME_LIMIT + _FRAME_LIMIT_PER_RECORD * record_count):
        raise LAA3DError(
            f"{directory / file_names[frame_counts.argmax()]}: its frame numbers, images or seqmap imply "
            f"{frame_counts.max():,} frames, but {record_count:,} label lines and images allow {limit:,} in all. "
            "Number each sequence's frames from 0 without gaps, or add the images to image_02."
        )


def _apply_frame_intrinsics(
    columns: dict[str, AnyArray], subset_directory: Path, stems: list[str], keys: IntArray
) -> None:
    """Overwrite the intrinsics of the frames that `intrinsics/<sequence>.txt` lists."""
    files = list_files_by_stem(subset_directory / "intrinsics", ".txt")
    sequence_rows = [row for row, stem in enumerate(stems) if stem in files]
    lines = read_lines(subset_directory / "intrinsics", [files[stems[row]] for row in sequence_rows])
    lines.check_columns(["frame", *_INTRINSICS])
    rows = ids.find_rows(ids.pack_keys(remap_codes(lines.file, sequence_rows), lines.parse_integers("frame", 0)), keys)
    for name, values in zip(_INTRINSICS, lines.parse_numbers(_INTRINSICS, 1).T, strict=True):
        columns[name][rows[rows >= 0]] = values[rows >= 0]


def _read_frame_counts(
    subset_directory: Path, boxes: KittiBoxes, stems: list[str], images: list[dict[str, str]]
) -> tuple[IntArray, dict[str, IntArray]]:
    """Return each sequence's frame count, from seqmaps, labels and images, and the sequences of each split."""
    last_image = [ids.parse_ids(list(file_by_stem)).max(initial=-1) for file_by_stem in images]
    counts = np.maximum(boxes.last_frame, last_image) + 1
    splits = {}
    for directory in dict.fromkeys(
        [
            subset_directory.parent if subset_directory.name.casefold() == "training" else subset_directory,
            subset_directory,
        ]
    ):
        for name in (name for name in list_names(directory) if name.casefold().startswith(_SEQMAP)):
            lines = read_lines(directory, [name])
            lines.check_columns(["sequence", "empty", "first_frame", "frame_count"])
            rows = ids.find_string_rows(lines.get_tokens(0), pa.array(stems, pa.string()))
            lengths = lines.parse_integers("frame_count", 3)
            if (row := find_first_true(lengths > _MAX_FRAMES)) is not None:
                lines.raise_row_error(row, f"frame_count is {lengths[row]}, but must be at most {_MAX_FRAMES}")
            np.maximum.at(counts, rows[rows >= 0], lengths[rows >= 0])
            if (split := name[len(_SEQMAP) + 1 :]) and (rows >= 0).any():
                splits[split] = rows[rows >= 0]
    if (row := find_first_true(boxes.frame >= _MAX_FRAMES)) is not None:
        boxes.lines.raise_row_error(row, f"frame is {boxes.frame[row]}, but must count the sequence's images from 0")
    return counts, splits


def read_results(source: Path, selection: Selection) -> Results:
    """Read the result file of one sequence, or a directory of them."""
    directory = (
        source.parent if source.is_file() else _find_label_directory(source) or find_child(source, "data") or source
    )
    files = {source.stem: source.name} if source.is_file() else list_files_by_stem(directory, ".txt")
    if not files:
        raise make_missing_input_error(source, "result files such as 0001.txt")
    stems, boxes, store = list(files), read_boxes(directory, list(files.values()), tracking=True), selection.store

    names = pa.array(stems, pa.string())
    by_id = ids.find_rows(ids.parse_ids(names), ids.get_sequence_ids(store))
    sequences = np.where(by_id >= 0, by_id, ids.find_string_rows(names, store.get_arrow_column("sequence", "name")))[
        boxes.lines.file
    ]
    keys = ids.pack_keys(store.get_column("frame", "sequence"), ids.get_frame_slots(store))
    frames = ids.find_rows(ids.pack_keys(sequences, boxes.frame), keys)
    require_frames(
        frames,
        boxes.lines.format_location,
        lambda row: f"frame {boxes.frame[row]} in a sequence {stems[boxes.lines.file[row]]}",
    )
    return boxes.to_results(selection, frames)


def write_export(export: ExportContext) -> None:
    """Write `training/{label_02,calib,image_02}` and a seqmap for each split.

    A seqmap lists entire sequences. A split that has only part of an exported sequence therefore gets its own tree,
    with its seqmap, in `splits/<split>/`.
    """
    _write_sequences(export)
    sequences = export.get_frame_column("sequence")
    for split, frames in export.splits.items():
        if np.isin(sequences, sequences[frames]).sum() == len(frames):
            _write_seqmap(export.create_subset(frames), split)
        else:
            _write_sequences(subset := export.create_subset(frames, f"splits/{split}"))
            _write_seqmap(subset, split)
            export.notes.append(f"The split {split} has only part of a sequence, so its files are in splits/{split}/.")
    keys, tracks = ids.get_frame_keys(export.store)[export.frames], ids.get_track_numbers(export.store)
    sidecar.write_sidecar(export, keys, tracks=to_arrow(tracks), numbered="sequence")


def _count_frames(keys: IntArray) -> dict[int, int]:
    """Return for each sequence id in `keys` the highest frame number plus 1."""
    keys = np.sort(keys)[::-1]
    return {int(key >> 32): int(key & 0xFFFFFFFF) + 1 for key in keys[mark_run_starts(keys >> 32)][::-1]}


def _write_seqmap(export: ExportContext, split: str) -> None:
    counts = _count_frames(ids.get_frame_keys(export.store)[export.frames])
    export.write_text(f"{_SEQMAP}.{split}", (f"{name:04d} empty 000000 {count:06d}" for name, count in counts.items()))


def _write_sequences(export: ExportContext) -> None:
    store, sequences = export.store, export.get_frame_column("sequence")
    keys, tracks = ids.get_frame_keys(store)[export.frames], ids.get_track_numbers(store)
    names, slots = format_zero_padded(keys >> 32, 4), keys & 0xFFFFFFFF
    K, offsets_m = export.cameras.K, get_sequence_offsets_m(store)[sequences]
    intrinsics = np.stack([export.get_frame_column(name) for name in _INTRINSICS], axis=1)
    parts = export.split_by_sequence(np.arange(len(slots)))
    first_frames = np.array([frames[0] for frames in parts])
    files = concat_strings(names.take(first_frames), ".txt").to_pylist()
    export.write_files(
        "training/calib",
        files,
        slice_bytes(format_calibrations(K[first_frames], offsets_m[first_frames]), np.arange(len(files) + 1)),
    )

    has_zoom = np.bincount(sequences, mark_run_starts(*intrinsics.T) & ~mark_run_starts(sequences)) > 0
    with LabelWriter(export, "training/label_02", names, slots) as writer:
        for frames, edges in show_progress(export.make_sequence_blocks(np.arange(len(slots))), "Labels", unit="block"):
            (rows, box_edges), starts = export.get_box_indices(frames), frames[edges[:-1]]
            track_id = np.where(export.ignored[rows], -1, remap_codes(export.get_box_column("instance", rows), tracks))
            (labels, tilts), block_files = (
                writer.format_labels(rows, track_id),
                concat_strings(names.take(starts), ".txt").to_pylist(),
            )
            export.write_files("training/label_02", block_files, slice_bytes(labels, box_edges[edges]))
            writer.add_tilts(tilts)
            if (block_has_zoom := has_zoom[sequences[starts]]).any():
                lines = slice_bytes(
                    format_lines(slots[frames], format_decimals(intrinsics[frames], METER_PRECISION, " ")), edges
                )
                export.write_files(
                    "training/intrinsics", compress(block_files, block_has_zoom), compress(lines, block_has_zoom)
                )
    export.export_images(concat_strings("training/image_02/", names, "/", format_zero_padded(slots, 6), ".png"))

    export.warn_count(
        has_zoom.sum(), "The camera zooms in {}, but calib/ holds only the first frame's: see intrinsics/.", "sequence"
    )
    gaps = sum(_count_frames(keys).values()) - len(slots)
    export.warn_count(
        gaps, "The format counts frames from 0 without gaps, so {} not exported will look empty.", "frame"
    )
