"""`Results2D`: predicted 2D boxes, each linked to a frame of a dataset."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from laa3d_devkit.errors import LAA3DError
from laa3d_devkit.geometry import Boxes2D
from laa3d_devkit.tables.arrow import (
    Arrow,
    Table,
    dictionary_encode,
    make_dictionary_array,
    make_table,
    remap_codes,
    take_rows,
)
from laa3d_devkit.tables.frame_lookup import find_frames
from laa3d_devkit.tables.parsing.cell_values import clear_untracked_ids
from laa3d_devkit.tables.parsing.parsed_table import ParsedTable
from laa3d_devkit.tables.query.sample import Sample
from laa3d_devkit.tables.query.selection import Selection
from laa3d_devkit.tables.results import (
    BOX2D_COLUMNS,
    NO_SCORE_NOTE,
    Results,
    build_frame_columns,
    build_table_results,
    is_2d_table,
    parse_result_table,
)
from laa3d_devkit.tables.schema.flat_columns import SCORE_COLUMN
from laa3d_devkit.tables.storage.store import Store
from laa3d_devkit.utils.arrays import find_first_true
from laa3d_devkit.utils.text import format_count
from laa3d_devkit.utils.typing import FloatArray, IntArray

if TYPE_CHECKING:
    from laa3d_devkit.tables.schema.records import Frame


@dataclass(frozen=True, eq=False, repr=False)
class Results2D:
    """A model's 2D predictions for one dataset, parsed and validated once. `ds.read_results2d` creates it."""

    selection: Selection
    frame_indices: IntArray
    """(N,) each box's frame, as a row index in the unfiltered frame table."""
    boxes: Boxes2D
    """Bounds and scores, without class names or track ids."""
    category: IntArray
    """(N,) each box's index in `category_names`."""
    category_names: list[str]
    """In the dataset's letter case, for the classes that it has."""
    track_id: Arrow | None
    name: str
    locate_row: Callable[[int], str]
    """Maps a box index to its file and line."""
    notes: tuple[str, ...] = ()
    """Notes to show with the metrics."""

    @property
    def store(self) -> Store:
        """The tables of the dataset."""
        return self.selection.store

    def __len__(self) -> int:
        return len(self.frame_indices)

    def __repr__(self) -> str:
        return f"Results2D({self.name!r}, {len(self):,} boxes)"

    @cached_property
    def _frame_order(self) -> tuple[IntArray, IntArray]:
        order = np.argsort(self.frame_indices, kind="stable")
        return order, self.frame_indices[order]

    def in_frame(self, frame: str | Frame | Sample) -> Boxes2D:
        """Return the boxes of `frame`, a token, a record or a sample, with their classes, scores and track ids."""
        return self.get_boxes_by_frame_row(self.selection.find_row("frame", frame))

    def get_boxes_by_frame_row(self, frame_index: int) -> Boxes2D:
        """Return the boxes whose value in `frame_indices` is `frame_index`, a row of the unfiltered frame table."""
        order, frames = self._frame_order
        rows = order[slice(*frames.searchsorted((frame_index, frame_index + 1)))]
        return Boxes2D.unchecked(
            **vars(self.boxes[rows]),
            category=np.array(self.category_names, object)[self.category[rows]],
            track_id=None if self.track_id is None else np.array(take_rows(self.track_id, rows).to_pylist(), object),
        )

    def take_rows(self, rows: IntArray) -> Results2D:
        """Return the boxes at the indices `rows`."""
        locate_row = self.locate_row
        return replace(
            self,
            frame_indices=self.frame_indices[rows],
            boxes=self.boxes[rows],
            category=self.category[rows],
            track_id=None if self.track_id is None else take_rows(self.track_id, rows),
            locate_row=lambda row: locate_row(int(rows[row])),
        )

    def to_arrow(self) -> Table:
        """Return the results as a box table, with the dataset's sequence names and frame numbers."""
        return make_table(
            **build_frame_columns(self.store, self.frame_indices),
            category=make_dictionary_array(self.category, self.category_names),
            **dict(zip(BOX2D_COLUMNS, self.boxes.box2d.T, strict=True)),
            score=self.boxes.score,
            track_id=self.track_id,
        )


def build_results2d(
    selection: Selection,
    name: str,
    locate_row: Callable[[int], str],
    frame_indices: IntArray,
    *,
    box2d: FloatArray,
    category: Arrow,
    score: FloatArray | None,
    track_id: Arrow | None = None,
) -> Results2D:
    """Validate the columns of N predictions. `locate_row` formats a row's location, and a `score` of None is 1."""
    codes, source_names = dictionary_encode(category)
    scores = np.ones(len(codes)) if score is None else score
    # A detector may clip a box to zero area at the image border. It is then a false positive, not invalid input.
    if (
        row := find_first_true(~(np.isfinite(box2d).all(axis=1) & (box2d[:, 2:] >= box2d[:, :2]).all(axis=1)))
    ) is not None:
        raise LAA3DError(
            f"{locate_row(row)}: x1, y1, x2, y2 is {box2d[row].tolist()}, but must be finite, "
            "with x1 <= x2 and y1 <= y2."
        )
    for is_invalid, message in (
        (codes < 0, "category is empty"),
        (~np.isfinite(scores), "score must be a finite number"),
    ):
        if (row := find_first_true(is_invalid)) is not None:
            raise LAA3DError(f"{locate_row(row)}: {message}.")
    name_by_casefold = {text.casefold(): text for text in (*reversed(source_names), *selection.store.categories)}
    names = sorted({name_by_casefold[text.casefold()] for text in source_names})
    track_id = None if track_id is None else clear_untracked_ids(track_id)
    return Results2D(
        selection=selection,
        frame_indices=frame_indices,
        boxes=Boxes2D.unchecked(box2d=box2d, score=scores),
        category=remap_codes(codes, [names.index(name_by_casefold[text.casefold()]) for text in source_names]),
        category_names=names,
        track_id=track_id if track_id is not None and track_id.null_count < len(track_id) else None,
        name=name,
        locate_row=locate_row,
        notes=(NO_SCORE_NOTE,) if score is None and len(codes) else (),
    )


def project_results(results: Results) -> Results2D:
    """Return the 2D boxes of the 3D `results`, without those that are outside the image."""
    box2d = results.boxes.box2d(results.store.get_cameras(results.frame_indices, "Projecting 3D results"))
    rows, locate_row = np.flatnonzero(~np.isnan(box2d[:, 0])), results.locate_row
    notes = [note for note in results.notes if note == NO_SCORE_NOTE]
    if outside_count := len(results) - len(rows):
        notes.append(f"{format_count(outside_count, 'result')} outside the image left out.")
    return Results2D(
        selection=results.selection,
        frame_indices=results.frame_indices[rows],
        boxes=Boxes2D.unchecked(box2d=box2d, score=results.boxes.score)[rows],
        category=results.category[rows],
        category_names=results.category_names,
        track_id=None if results.track_id is None else take_rows(results.track_id, rows),
        name=results.name,
        locate_row=lambda row: locate_row(int(rows[row])),
        notes=tuple(notes),
    )


def read_result_table2d(source: Any, selection: Selection) -> Results2D:
    """Read a box table, or a dict from frame tokens to boxes. 3D boxes are projected unless each has x1, y1, x2, y2."""
    if isinstance(source, Mapping) and any(isinstance(boxes, Boxes2D) for boxes in source.values()):
        source = _flatten_boxes2d(source, selection)
    parsed_table = parse_result_table(source, selection)
    box2d = parsed_table.stack_columns(BOX2D_COLUMNS)
    if not parsed_table.row_count or (np.isnan(box2d).any() and "x" in parsed_table and not is_2d_table(parsed_table)):
        return project_results(build_table_results(parsed_table, selection))
    parsed_table.require_columns(("category", *BOX2D_COLUMNS))
    return _build_table_results2d(parsed_table, selection, box2d)


def _build_table_results2d(parsed_table: ParsedTable, selection: Selection, box2d: FloatArray) -> Results2D:
    return build_results2d(
        selection,
        parsed_table.name,
        replace(parsed_table, columns={}).format_location,
        find_frames(parsed_table, selection.store, selection.frame_mask),
        box2d=box2d,
        category=parsed_table["category"],
        score=parsed_table.read_validated_field("score", SCORE_COLUMN) if "score" in parsed_table else None,
        track_id=parsed_table["track_id"] if "track_id" in parsed_table else None,
    )


def _flatten_boxes2d(boxes_by_frame: Mapping[Any, Any], selection: Selection) -> Table:
    """Convert a dict from frame tokens to `Boxes2D` to a box table."""
    batches = {token: boxes for token, boxes in boxes_by_frame.items() if len(boxes)}
    for token, boxes in batches.items():
        if not isinstance(boxes, Boxes2D) or boxes.category is None:
            raise LAA3DError(f"The results of {token} must be Boxes2D with a category, or [] for no boxes.")

    def concatenate_field(name: str) -> list[Any] | None:
        columns = [getattr(boxes, name) for boxes in batches.values()]
        if all(column is None for column in columns):
            return None
        pairs = zip(columns, batches.values(), strict=True)
        return [value for column, boxes in pairs for value in ([None] * len(boxes) if column is None else column)]

    unfiltered = Selection(selection.store)
    frame_rows = np.array([unfiltered.find_row("frame", token) for token in batches], np.int64)
    frames = frame_rows.repeat([len(boxes) for boxes in batches.values()])
    box2d = np.concatenate([np.empty((0, 4)), *(boxes.box2d for boxes in batches.values())])
    track_ids = concatenate_field("track_id")
    return make_table(
        **build_frame_columns(selection.store, frames),
        **dict(zip(BOX2D_COLUMNS, box2d.T, strict=True)),
        category=concatenate_field("category"),
        score=concatenate_field("score"),
        track_id=track_ids and pa.array([None if value is None else str(value) for value in track_ids], pa.string()),
    )
