"""MOTChallenge: 2D tracks, with one tree for each class, as TrackEval scores class 1 alone."""

from __future__ import annotations

import os
from collections.abc import Iterator

import numpy as np

from laa3d_devkit.errors import MissingFieldError
from laa3d_devkit.formats.common import ids
from laa3d_devkit.formats.export.context import ExportContext, make_safe_file_names
from laa3d_devkit.formats.export.serialization import (
    PIXEL_PRECISION,
    concat_strings,
    format_decimals,
    format_lines,
    format_zero_padded,
    slice_bytes,
)
from laa3d_devkit.tables.arrow import remap_codes, take_rows
from laa3d_devkit.utils.text import show_progress
from laa3d_devkit.utils.typing import IntArray

BENCHMARK = "LAA3D"
_SCORED_CLASS, _DISTRACTOR_CLASS = 1, 8  # TrackEval discards a result that matches a distractor


def write_export(export: ExportContext) -> None:
    """Write `<class>/LAA3D-<split>/<sequence>/` and `<class>/seqmaps/`. Frames, ids and pixels count from 1."""
    store, sizes, sequences = export.store, export.image_sizes, export.get_frame_column("sequence")
    track = remap_codes(export.get_box_column("instance"), ids.get_track_numbers(store)) + 1
    if len(track) and not track.any():
        raise MissingFieldError(f"MOTChallenge needs identities, but {store.root} has none. Import it with track ids.")
    is_scored = ~export.ignored & (track > 0)
    export.warn_count((track == 0).sum(), "Marked {} without an identity as ignored.")
    track = np.where(
        track > 0,
        track,
        track.max(initial=0) + 1 + np.arange(len(track)) - export.box_offsets[export.box_frame_indices],
    )
    number, names = ids.get_frame_slots(store)[export.frames] + 1, take_rows(export.sequence_directory_names, sequences)
    box2d, classes = export.get_box2d(), make_safe_file_names(["images", *store.categories])[1:]
    image_files = concat_strings(format_zero_padded(number, 6), export.image_suffixes)

    def format_ground_truth(frames: IntArray, edges: IntArray) -> Iterator[tuple[memoryview, ...]]:
        """Return the gt.txt content of each class, for each sequence of a block."""
        rows, box_edges = export.get_box_indices(frames)
        bounds = format_decimals(np.hstack([box2d[rows, :2] + 1, box2d[rows, 2:] - box2d[rows, :2]]), PIXEL_PRECISION)
        visibility = format_decimals(np.nan_to_num(export.get_box_column("visibility", rows), nan=1), 3)
        class_id = np.where(is_scored[rows], _SCORED_CLASS, _DISTRACTOR_CLASS)
        lines = format_lines(
            number[export.box_frame_indices[rows]],
            track[rows],
            bounds,
            is_scored[rows] * 1,
            class_id,
            visibility,
            separator=",",
        )
        category = np.where(np.isnan(box2d[rows, 0]), -1, export.get_box_column("category", rows))
        by_class = (np.flatnonzero(category == category_index) for category_index in range(len(classes)))
        return zip(
            *(
                slice_bytes(take_rows(lines, class_rows), class_rows.searchsorted(box_edges[edges]))
                for class_rows in by_class
            ),
            strict=True,
        )

    def write_sequence(split: str, first: int, length: int, contents: tuple[memoryview, ...]) -> None:
        rate_hz, name = store.get_column("sequence", "frame_rate_hz")[sequences[first]], names[first].as_py()
        info = ["[Sequence]", f"name={name}", "imDir=img1"]
        if rate_hz > 0:
            info.append(f"frameRate={rate_hz:g}")
        info += [f"seqLength={length}", f"imWidth={sizes[first, 0]}"]
        info += [f"imHeight={sizes[first, 1]}", f"imExt={export.image_suffixes[first]}"]
        has_images = (export.directory / "images" / split / name).is_dir()
        for tree, text in zip(classes, contents, strict=True):
            directory = f"{tree}/{BENCHMARK}-{split}/{name}"
            export.write_text(f"{directory}/seqinfo.ini", info)
            export.write_files(f"{directory}/gt", ["gt.txt"], [text])
            if has_images:
                os.symlink(
                    f"../../../images/{split}/{name}", export.directory / directory / "img1", target_is_directory=True
                )

    gap_count = 0
    for split, split_frames in export.splits.items():
        # With links, the class trees share one image directory. With copies, each has its own.
        if export.images == "link":
            export.export_images(
                take_rows(concat_strings(f"images/{split}/", names, "/", image_files), split_frames), split_frames
            )
        elif export.images == "copy":
            for tree in classes:
                paths = concat_strings(f"{tree}/{BENCHMARK}-{split}/", names, "/img1/", image_files)
                export.export_images(take_rows(paths, split_frames), split_frames)
        seqmap = ["name"]
        for frames, edges in show_progress(export.make_sequence_blocks(split_frames), split, unit="block"):
            firsts, lengths = frames[edges[:-1]], np.maximum.reduceat(number[frames], edges[:-1])
            for first, length, contents in zip(
                firsts.tolist(), lengths.tolist(), format_ground_truth(frames, edges), strict=False
            ):
                write_sequence(split, first, length, contents)
            seqmap += take_rows(names, firsts).to_pylist()
            gap_count += lengths.sum() - len(frames)
        for tree in classes:
            export.write_text(f"{tree}/seqmaps/{BENCHMARK}-{split}.txt", seqmap)
    export.notes.append("MOTChallenge holds 2D tracks alone: no 3D boxes or cameras.")
    export.warn_count(np.isnan(box2d[:, 0]).sum(), "Left out {} outside the image.")
    export.warn_count(
        gap_count, "The format counts frames from 1 without gaps, so {} not exported will look empty.", "frame"
    )
