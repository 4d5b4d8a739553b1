"""Write a YOLO dataset."""

from __future__ import annotations

import json
from collections.abc import Mapping

import numpy as np

from laa3d_devkit.formats.export.context import ExportContext
from laa3d_devkit.formats.export.serialization import (
    concat_strings,
    format_decimals,
    format_lines,
    format_zero_padded,
    prefetch_blocks,
    select_fragments,
    slice_bytes,
)
from laa3d_devkit.tables.arrow import take_rows
from laa3d_devkit.utils.parallel import make_block_slices
from laa3d_devkit.utils.typing import IntArray

_PRECISION = 6


def write_export(export: ExportContext, stated_roles: Mapping[str, str]) -> None:
    """Write `images/<split>`, `labels/<split>` and `data.yaml`. `stated_roles` maps roles to split names."""
    roles = export.assign_split_roles(stated_roles)
    sequences = take_rows(export.sequence_directory_names, export.get_frame_column("sequence"))
    stems = concat_strings(sequences, "_", format_zero_padded(export.get_frame_column("number"), 6))
    sizes = export.image_sizes
    is_outside = np.zeros(len(export.boxes), bool)
    for split, frames in export.splits.items():

        def format_block(part: slice, frames: IntArray = frames) -> tuple[list[str], list[memoryview]]:
            rows, edges = export.get_box_indices(frames[part])
            size = sizes[export.box_frame_indices[rows]]
            # One value outside 0 to 1 would make the loader discard the whole image.
            low, high = np.clip(export.get_box2d(rows).reshape(-1, 2, 2) / size[:, None], 0, 1).swapaxes(0, 1)
            is_outside[rows] = ~(high - low >= 10.0**-_PRECISION).all(axis=1)
            lines = format_lines(
                export.get_box_column("category", rows),
                format_decimals(np.hstack([(low + high) / 2, high - low]), _PRECISION, " "),
            )
            return concat_strings(stems.take(frames[part]), ".txt").to_pylist(), slice_bytes(
                select_fragments(is_outside[rows], "", lines), edges
            )

        for files, contents in prefetch_blocks(format_block, make_block_slices(len(frames), 4096), split):
            export.write_files(f"labels/{split}", files, contents)
        # Ultralytics rewrites a JPEG without an end marker in place, which through a link is the original.
        export.export_images(
            take_rows(concat_strings(f"images/{split}/", stems, export.image_suffixes), frames), frames, guard_jpeg=True
        )

    # Ultralytics requires the keys train and val, and without `path` resolves them against this file's directory.
    paths = {"train": None, "val": None} | {role: f"images/{split}" for role, split in roles.items()}
    lines = [f"{role}: {json.dumps(path, ensure_ascii=False)}" for role, path in paths.items()]
    export.write_text("data.yaml", [*lines, f"names: {json.dumps(export.store.categories, ensure_ascii=False)}"])
    export.notes.append("YOLO holds classes and 2D boxes alone: no 3D boxes, cameras or identities.")
    export.notes += [
        f"data.yaml has no {role} split, which training needs. Name one with --{role}-split ({role}_split=)."
        for role, path in paths.items()
        if path is None
    ]
    export.warn_count(is_outside.sum(), "Left out {} outside the image.")
