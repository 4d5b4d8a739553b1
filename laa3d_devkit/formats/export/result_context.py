"""The predictions of a results export, and the columns that several format writers share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from laa3d_devkit.errors import LAA3DError
from laa3d_devkit.formats.common.ids import parse_ids
from laa3d_devkit.formats.export.serialization import Fragment, slice_bytes
from laa3d_devkit.geometry import Camera
from laa3d_devkit.tables.arrow import Arrow, dictionary_encode, remap_codes, take_rows, to_arrow
from laa3d_devkit.tables.results import Results
from laa3d_devkit.tables.storage.export_ids import get_export_ids
from laa3d_devkit.utils.arrays import find_first_true
from laa3d_devkit.utils.text import format_list
from laa3d_devkit.utils.typing import IntArray

RESULT_PRECISION = 9
"""Decimal places of positions, sizes and rotations. Scores are written exactly, to preserve their order."""


@dataclass(eq=False)
class ResultExport:
    """Results to write. Their boxes are sorted by frame, and all are in their selection."""

    results: Results
    snap_sizes: bool = False
    notes: list[str] = field(default_factory=list)

    @property
    def frames(self) -> IntArray:
        """The rows of the selected frames, including unlabeled ones and those without results."""
        return self.results.selection.get_row_indices("frame")

    @property
    def box_offsets(self) -> IntArray:
        """(frames + 1,) offsets of each frame into the boxes."""
        return np.append(self.results.frame_indices.searchsorted(self.frames), len(self.results))

    @cached_property
    def cameras(self) -> Camera:
        """The camera of each box."""
        return self.results.store.get_cameras(self.results.frame_indices, "This export")

    def format_scores(self, rows: IntArray | slice = slice(None)) -> Fragment:
        """Format the scores of the boxes `rows` exactly, as floats: nuscenes-devkit rejects an integer."""
        strings = to_arrow(np.asarray(self.results.boxes.score)[rows]).cast(pa.string())
        return pc.replace_substring_regex(strings, r"^(-?\d+)$", r"\1.0")

    def get_category_names(self, names: Sequence[str] | None = None) -> Arrow:
        """Return each box's class name, from `names` if given, which is parallel to `results.category_names`."""
        return take_rows(pa.array(names or self.results.category_names, pa.string()), self.results.category)

    def get_category_ids(self) -> IntArray:
        """Return each box's category id in the dataset's exports. Raise if the dataset lacks a class."""
        results, store = self.results, self.results.store
        id_by_name = dict(zip(store.categories, get_export_ids(store, "category").tolist(), strict=True))
        category_ids = remap_codes(results.category, [id_by_name.get(name, -1) for name in results.category_names])
        if (row := find_first_true(category_ids < 0)) is not None:
            raise LAA3DError(
                f"{results.locate_row(row)}: the class {results.category_names[results.category[row]]!r} has no id, "
                f"since the dataset's classes are {format_list(store.categories)}. Remove or rename those boxes."
            )
        return category_ids

    def compute_track_numbers(self) -> IntArray:
        """Return an integer track id for each box, unique across the classes of a sequence; -1 if it has none.

        The results' own ids are used if they meet that condition.
        """
        results = self.results
        if results.track_id is None:
            return np.full(len(results), -1)
        codes, ids = dictionary_encode(results.track_id)
        is_tracked, numbers = codes >= 0, remap_codes(codes, parse_ids(ids))
        sequences = results.store.get_column("frame", "sequence")[results.frame_indices]
        keys = np.column_stack([sequences, results.category, results.track_ranks])[is_tracked]
        tracks, first_rows, track_indices = np.unique(keys, axis=0, return_index=True, return_inverse=True)
        source_keys = np.column_stack([tracks[:, 0], numbers[is_tracked][first_rows]])
        if (source_keys < 0).any() or len(np.unique(source_keys, axis=0)) < len(tracks):
            numbers[is_tracked] = track_indices.ravel()
            self.notes.append("The tracks were renumbered: the format needs integer ids that no two classes share.")
        return numbers


def write_line_files(directory: Path, stems: Arrow, lines: Arrow, offsets: IntArray) -> None:
    """Write `lines[offsets[i]:offsets[i + 1]]` to `<stems[i]>.txt` in the new `directory`."""
    directory.mkdir()
    for stem, content in zip(stems.to_pylist(), slice_bytes(lines, offsets), strict=True):
        (directory / f"{stem}.txt").write_bytes(content)
