"""Decide at import whether a frame's labels refer to its image as displayed (EXIF applied) or as stored."""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pyarrow as pa

from laa3d_devkit.errors import LAA3DError
from laa3d_devkit.media.images import ImageHeader, may_have_exif, read_image_header
from laa3d_devkit.media.video_reader import select_evenly_spaced
from laa3d_devkit.tables.arrow import (
    combine_chunks,
    dictionary_encode,
    get_valid_mask,
    replace_columns,
    take_rows,
    to_list,
    to_numpy,
)
from laa3d_devkit.tables.storage.label_tables import Labels
from laa3d_devkit.utils.arrays import mark_run_starts
from laa3d_devkit.utils.typing import AnyArray, IntArray

_PROBE_COUNT = 16
_SIZE_COLUMNS = ("image_width", "image_height")


def resolve_exif_orientations(labels: Labels) -> Labels:
    """Set `frame.exif_applied` where it is unknown and the image has an EXIF orientation other than 1.

    The orientation is applied unless the frame's size is the stored size and differs from the displayed one. Readers
    fill a missing size from one image of the sequence, so a size is transposed if the principal point shows that.
    """
    headers = _read_oriented_headers(labels)
    if not headers:
        return labels
    frame = labels.frame

    def stack_columns(*names: str) -> AnyArray:
        columns = [to_numpy(frame[name]) if name in frame.schema.names else np.full(len(frame), -1) for name in names]
        return np.stack(columns, axis=1)

    size, principal_point = stack_columns(*_SIZE_COLUMNS), stack_columns("cx", "cy")
    sequences = dictionary_encode(frame["sequence"])[0]
    is_transposed = np.isin(sequences, sequences[list(headers)]) & (size > 0).all(axis=1)
    is_transposed &= np.abs(principal_point - size[:, ::-1] / 2).sum(axis=1) < np.abs(size[:, 0] - size[:, 1]) / 4
    if is_transposed.any():
        size[is_transposed] = size[is_transposed, ::-1]
        labels = replace(labels, frame=replace_columns(frame, **dict(zip(_SIZE_COLUMNS, size.T, strict=True))))
    flags = {
        row: tuple(size[row]) == header.displayed_size or tuple(size[row]) != header.stored_size
        for row, header in headers.items()
    }
    return _set_flags(labels, flags)


def preserve_stored_orientations(labels: Labels) -> Labels:
    """Set an unknown `frame.exif_applied` of a stored dataset's `labels` to False where an import would decide it."""
    return _set_flags(labels, dict.fromkeys(_read_oriented_headers(labels), False))


def _set_flags(labels: Labels, flag_by_row: dict[int, bool]) -> Labels:
    if not flag_by_row:
        return labels
    frame = labels.frame
    previous = to_list(frame["exif_applied"]) if "exif_applied" in frame.schema.names else [None] * len(frame)
    flags = [flag_by_row.get(row, flag) for row, flag in enumerate(previous)]
    return replace(labels, frame=replace_columns(frame, exif_applied=pa.array(flags, pa.bool_())))


def _read_oriented_headers(labels: Labels) -> dict[int, ImageHeader]:
    """Return by frame row the headers with an orientation other than 1, where `exif_applied` is unknown."""
    frame, headers = labels.frame, dict[int, ImageHeader]()
    if "image" not in frame.schema.names:
        return headers
    is_undecided = get_valid_mask(frame["image"])
    if "exif_applied" in frame.schema.names:
        is_undecided = is_undecided & ~get_valid_mask(frame["exif_applied"])

    def list_paths(rows: IntArray) -> list[str]:
        return [os.path.join(labels.image_root or "", name) for name in to_list(take_rows(images, rows))]

    images, sequences = combine_chunks(frame["image"]), dictionary_encode(frame["sequence"])[0]
    order = np.flatnonzero(is_undecided)[np.argsort(sequences[is_undecided], kind="stable")]
    for rows in np.split(order, np.flatnonzero(mark_run_starts(sequences[order]))[1:]):
        probe_paths = list_paths(rows[select_evenly_spaced(len(rows), _PROBE_COUNT)])
        if not any(map(os.path.isdir, set(map(os.path.dirname, probe_paths)))):
            continue  # labels without their images
        for row, path in zip(rows.tolist(), list_paths(rows), strict=True):
            with suppress(LAA3DError):  # `check` reports unreadable images
                if may_have_exif(path) and (header := read_image_header(path)).orientation != 1:
                    headers[row] = header
    return headers
