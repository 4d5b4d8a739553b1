"""KITTI object: one label file and one calibration for each image."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pyarrow as pa

from laa3d_devkit.formats.common import ids
from laa3d_devkit.formats.common.camera_columns import make_size_columns, read_image_sizes
from laa3d_devkit.formats.common.directories import (
    find_child,
    list_files_by_stem,
    make_missing_input_error,
    require_single_path,
)
from laa3d_devkit.formats.common.image_size import ImageSize
from laa3d_devkit.formats.common.result_builder import require_frames
from laa3d_devkit.formats.common.text_reader import read_lines
from laa3d_devkit.formats.export import sidecar
from laa3d_devkit.formats.export.context import STANDARD_SPLITS, ExportContext, make_safe_file_names
from laa3d_devkit.formats.export.serialization import concat_strings, format_zero_padded, prefetch_blocks, slice_bytes
from laa3d_devkit.formats.kitti.calibration import (
    format_calibrations,
    get_sequence_offsets_m,
    make_offset_tags,
    read_calibrations,
)
from laa3d_devkit.formats.kitti.label_reader import read_boxes
from laa3d_devkit.formats.kitti.label_writer import LabelWriter
from laa3d_devkit.media.images import IMAGE_SUFFIXES
from laa3d_devkit.tables.arrow import Arrow, make_table
from laa3d_devkit.tables.query.selection import Selection
from laa3d_devkit.tables.results import Results
from laa3d_devkit.tables.storage.label_tables import Labels
from laa3d_devkit.utils.parallel import make_block_slices
from laa3d_devkit.utils.typing import IntArray

_FRAMES_PER_BLOCK = 4096
_PLACEHOLDER_POINT_CLOUD = np.array([10, 0, 0, 0], "<f4").tobytes()  # x, y, z and reflectance


def read_labels(source: Path, image_size: ImageSize | None = None) -> Labels:
    """Read `training`, `testing` or their parent directory. Each image becomes a sequence of one frame."""
    candidates = [source, find_child(source, "training"), find_child(source, "testing"), source.parent]
    subset_directory = require_single_path(
        [candidate for candidate in candidates if candidate and find_child(candidate, "calib")][:1],
        source,
        "training/calib",
    )
    directory, image_directory = (
        find_child(subset_directory, name) or subset_directory / name for name in ("label_2", "image_2")
    )
    files, images = list_files_by_stem(directory, ".txt"), list_files_by_stem(image_directory, *IMAGE_SUFFIXES)
    stems = sorted({*files, *list_files_by_stem(find_child(subset_directory, "calib"), ".txt")})
    if not stems:
        raise make_missing_input_error(subset_directory, "calib/*.txt")
    boxes = read_boxes(directory, list(files.values()), tracking=False)
    is_labeled = np.array([s in files for s in stems])
    frame_of_file = ids.find_string_rows(pa.array(files, pa.string()), names := pa.array(stems, pa.string()))
    camera, offsets_m = read_calibrations(subset_directory, stems)
    export_sidecar = sidecar.read_sidecar(subset_directory, subset_directory.parent)
    sample_images = (None if export_sidecar and export_sidecar.has_sizes else images.get(stem) for stem in stems)
    labels = Labels(
        frame=make_table(
            sequence=names,
            number=np.zeros(len(stems), np.int64),
            source_id=names,
            image=[f"{image_directory.name}/{images.get(stem) or f'{stem}.png'}" for stem in stems],
            labelled=is_labeled,
            **camera,
            **make_size_columns(read_image_sizes(image_directory, sample_images, image_size)),
        ),
        annotation=boxes.to_annotation_table(frame_of_file[boxes.lines.file], offsets_m[frame_of_file]),
        sequence=make_table(name=names, tags=make_offset_tags(offsets_m)),
        splits=_read_splits(subset_directory, names, has_sidecar=export_sidecar is not None),
        image_root=subset_directory,
        notes=boxes.notes,
        locate_row=lambda table, row: (
            boxes.lines.format_location(row) if table == "annotation" else f"{subset_directory}, frame {stems[row]}"
        ),
    )
    return (
        labels
        if export_sidecar is None
        else export_sidecar.restore_labels(labels, ids.parse_ids(names), map_split_name=str)
    )


def _read_splits(subset_directory: Path, stems: Arrow, *, has_sidecar: bool) -> dict[str, IntArray]:
    directory = (
        find_child(subset_directory, "ImageSets")
        or find_child(subset_directory.parent, "ImageSets")
        or subset_directory
    )
    files = list_files_by_stem(directory, ".txt") if directory != subset_directory else {}
    # KITTI restarts its ids for the test images, so test.txt applies only to `testing`, unless that repeats `training`.
    is_testing = subset_directory.name.casefold() == "testing"
    shares_ids = has_sidecar or (subset_directory.parent / "testing").resolve() == subset_directory
    splits = {}
    for name, file in files.items():
        if name.casefold() != "trainval" and (
            name.casefold() == "test" if is_testing else shares_ids or name.casefold() != "test"
        ):
            lines = read_lines(directory, [file])
            lines.check_columns(["frame"])
            by_number = ids.find_rows(ids.parse_ids(lines.get_tokens(0)), ids.parse_ids(stems))
            rows = np.where(by_number >= 0, by_number, ids.find_string_rows(lines.get_tokens(0), stems))
            splits[name] = rows[rows >= 0]
    return {name: rows for name, rows in splits.items() if len(rows)}


def read_results(source: Path, selection: Selection) -> Results:
    """Read a directory with one result file per image, or a single such file."""
    label_directory = find_child(source, "label_2", "data") or find_child(find_child(source, "training"), "label_2")
    directory = source.parent if source.is_file() else label_directory or source
    files = {source.stem: source.name} if source.is_file() else list_files_by_stem(directory, ".txt")
    if not files:
        raise make_missing_input_error(source, "result files such as 000123.txt")
    stems, names = list(files), list(files.values())
    frames = ids.find_frames_by_id(selection, pa.array(stems, pa.string()))
    require_frames(frames, lambda row: str(directory / names[row]), lambda row: f"frame {stems[row]}")
    boxes = read_boxes(directory, names, tracking=False)
    return boxes.to_results(selection, frames[boxes.lines.file])


def write_export(export: ExportContext, stated_roles: Mapping[str, str], lidar_placeholders: bool = False) -> None:
    """Write `ImageSets` and `training`, which has all frames. `testing` links to it, or repeats the test frames."""
    roles = export.assign_split_roles(stated_roles)
    export_ids = ids.get_frame_ids(export.store)[export.frames]
    stems = format_zero_padded(export_ids, 6)
    _write_frames(export, "training", lidar_placeholders)
    image_sets = export.splits | {
        role: export.splits.get(roles.get(role, ""), np.arange(0)) for role in STANDARD_SPLITS
    }
    image_sets.setdefault("trainval", np.union1d(image_sets["train"], image_sets["val"]))
    for name, frames in zip(make_safe_file_names(list(image_sets)), image_sets.values(), strict=True):
        export.write_files("ImageSets", [f"{name}.txt"], slice_bytes(concat_strings(stems.take(frames), "\n")))
    if len(image_sets["test"]) and export.images == "link":
        os.symlink("training", export.directory / "testing", target_is_directory=True)
    elif len(image_sets["test"]):
        _write_frames(export.create_subset(image_sets["test"]), "testing", lidar_placeholders)
    sidecar.write_sidecar(export, export_ids, numbered="frame", split_roles=roles)


def _write_frames(export: ExportContext, directory: str, lidar_placeholders: bool) -> None:
    stems, cameras = format_zero_padded(ids.get_frame_ids(export.store)[export.frames], 6), export.cameras
    offsets_m = get_sequence_offsets_m(export.store)[export.get_frame_column("sequence")]
    with LabelWriter(export, f"{directory}/label_2", stems) as writer:

        def format_block(frames: slice) -> tuple[list[str], list[memoryview], list[memoryview], Arrow]:
            rows, edges = export.get_box_indices(np.arange(frames.start, frames.stop))
            # mmdetection3d and OpenPCDet take the first lines for the objects, so DontCare must come last.
            rows = rows[np.lexsort((export.ignored[rows], export.box_frame_indices[rows]))]
            labels, tilts = writer.format_labels(rows)
            calibrations = format_calibrations(cameras.take(frames).K, offsets_m[frames])
            files = concat_strings(stems[frames], ".txt").to_pylist()
            return files, slice_bytes(labels, edges), slice_bytes(calibrations, np.arange(len(edges))), tilts

        for files, labels, calibrations, tilts in prefetch_blocks(
            format_block, make_block_slices(len(stems), _FRAMES_PER_BLOCK), "Labels"
        ):
            export.write_files(f"{directory}/label_2", files, labels)
            export.write_files(f"{directory}/calib", files, calibrations)
            writer.add_tilts(tilts)

    if lidar_placeholders:
        export.write_files(
            f"{directory}/velodyne", concat_strings(stems, ".bin").to_pylist(), [_PLACEHOLDER_POINT_CLOUD] * len(stems)
        )
    export.export_images(concat_strings(f"{directory}/image_2/", stems, ".png"))
