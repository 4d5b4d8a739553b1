"""`Results`: predicted boxes or tracks, each linked to a frame of a dataset; and their box table."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, SupportsIndex

import numpy as np
import pyarrow as pa

from laa3d_devkit.errors import LAA3DError, Missing3DError, NotFoundError
from laa3d_devkit.geometry import Box, Boxes, Boxes2D
from laa3d_devkit.geometry.rotations import normalize
from laa3d_devkit.tables.arrow import (
    Arrow,
    Table,
    combine_chunks,
    dictionary_encode,
    get_valid_mask,
    make_dictionary_array,
    make_table,
    remap_codes,
    replace_columns,
    take_rows,
    to_arrow,
)
from laa3d_devkit.tables.class_indices import resolve_class_indices
from laa3d_devkit.tables.frame_lookup import find_frames
from laa3d_devkit.tables.parsing.cell_values import clear_untracked_ids, to_python_scalar
from laa3d_devkit.tables.parsing.parsed_table import ParsedTable, read_parsed_table
from laa3d_devkit.tables.query.derived_columns import compute_measure_columns
from laa3d_devkit.tables.query.selection import HasSelection, Selection
from laa3d_devkit.tables.schema.flat_columns import RANGE_STD_COLUMN, SCORE_COLUMN
from laa3d_devkit.tables.schema.records import SCHEMA
from laa3d_devkit.tables.storage.store import Store
from laa3d_devkit.tables.storage.tokens import get_token_column
from laa3d_devkit.utils.arrays import find_first_true
from laa3d_devkit.utils.parallel import make_block_slices, map_in_threads
from laa3d_devkit.utils.text import format_count
from laa3d_devkit.utils.typing import BoolArray, IntArray

if TYPE_CHECKING:
    import pandas as pd

    from laa3d_devkit.tables.query.sample import Sample
    from laa3d_devkit.tables.schema.records import Frame

_GEOMETRY_FIELDS = {
    name: replace(SCHEMA["annotation"][name], nullable=False) for name in ("center", "size", "rotation")
}
_BOX_COLUMNS = ("category", *(part for column in _GEOMETRY_FIELDS.values() for part in column.parts))

BOX2D_COLUMNS = SCHEMA["annotation"]["box2d"].parts
NO_SCORE_NOTE = "There is no column named score, so every box has the score 1."
RESULT_COLUMNS = (
    "sequence",
    "frame",
    "image",
    "token",
    *_BOX_COLUMNS,
    "score",
    "range_std_m",
    "track_id",
    "aircraft_type",
)


@dataclass(frozen=True, eq=False, repr=False)
class Results:
    """A model's predictions for one dataset, parsed and validated once. Every `results` parameter accepts it.

    `ds.read_results` and `from_arrays` create it. `in_frame` returns one frame's boxes, and `to_arrow` and `to_pandas`
    return all of them. `len(results)` is the number of boxes.
    """

    selection: Selection
    """The frames that `in_frame` looks up. There may also be boxes in the dataset's other frames; see `select`."""
    frame_indices: IntArray
    """(N,) each box's frame, as a row index in the unfiltered frame table."""
    boxes: Boxes
    """Geometry and scores, without class names or track ids."""
    category: IntArray
    """(N,) each box's index in `category_names`."""
    category_names: list[str]
    """In the dataset's letter case, for the classes that it has."""
    track_id: Arrow | None
    name: str
    locate_row: Callable[[int], str]
    """Maps a box index to its file and line."""
    notes: tuple[str, ...] = ()
    """Notes to show with the metrics, such as that the format stores only yaw."""
    aircraft_type: Arrow | None = None
    is_file: bool = False
    """Whether the boxes were read from a file. Only then is a wrong unit an error."""
    untracked: BoolArray | None = None
    """True where the source gave the track id -1, which is null in `track_id`."""

    @classmethod
    def from_arrays(
        cls,
        ds: HasSelection,
        frame_indices: IntArray,
        boxes: Boxes,
        category_indices: IntArray,
        category_names: Sequence[str],
        *,
        track_ids: IntArray | None = None,
        aircraft_type_indices: IntArray | None = None,
        aircraft_type_names: Sequence[str] = (),
        name: str = "The results",
    ) -> Results:
        """Wrap a model's output arrays. Only their lengths and index ranges are validated.

        Args:
            ds: The dataset that the boxes refer to.
            frame_indices: (N,) each box's frame, as a value of `ds.frame.row_indices`.
            boxes: N boxes in the camera coordinate system, with scores.
            category_indices: (N,) indices into `category_names`.
            category_names: Class names, in the dataset's letter case.
            track_ids: (N,) integer track ids; -1 for an untracked box.
            aircraft_type_indices: (N,) indices into `aircraft_type_names`; -1 for unknown.
            aircraft_type_names: Aircraft type names.
            name: What error messages call these results.
        """
        store = ds.selection.store
        for parameter, values, minimum, stop in (
            ("frame_indices", frame_indices, 0, store.row_counts["frame"]),
            ("category_indices", category_indices, 0, len(category_names)),
            ("aircraft_type_indices", aircraft_type_indices, -1, len(aircraft_type_names)),
            ("track_ids", track_ids, -np.inf, np.inf),
        ):
            if values is None:
                continue
            if values.shape != (len(boxes),):
                raise LAA3DError(f"{parameter} must have the shape ({len(boxes)},), got {values.shape}.")
            if (row := find_first_true((values < minimum) | (values >= stop))) is not None:
                raise LAA3DError(f"{parameter}[{row}] must be >= {minimum} and < {stop}, got {values[row]}.")
        return cls(
            selection=ds.selection,
            frame_indices=frame_indices,
            boxes=boxes if boxes.score is not None else boxes.replace(score=np.ones(len(boxes))),
            category=category_indices,
            category_names=list(category_names),
            track_id=None if track_ids is None else make_dictionary_array(*dictionary_encode(to_arrow(track_ids))),
            aircraft_type=None
            if aircraft_type_indices is None
            else make_dictionary_array(aircraft_type_indices, aircraft_type_names),
            name=name,
            locate_row=lambda row: f"{name}, box {row}",
            untracked=track_ids == -1 if track_ids is not None and (track_ids == -1).any() else None,
        )

    @property
    def store(self) -> Store:
        """The tables of the dataset."""
        return self.selection.store

    def select(self, ds: HasSelection) -> Results:
        """Return the boxes in the frames of `ds`, a selection of the dataset that these results were read for."""
        store = ds.selection.store
        if (store.root, store.manifest.generation) != (self.store.root, self.store.manifest.generation):
            raise LAA3DError(
                f"{self.name} refer to another dataset or generation. Call ds.read_results(results) first."
            )
        rows = np.flatnonzero(ds.selection.frame_mask[self.frame_indices])
        return replace(self.take_rows(rows), selection=ds.selection)

    def take_rows(self, rows: IntArray) -> Results:
        """Return the boxes with the indices `rows`, in that order."""
        locate_row = self.locate_row
        return replace(
            self,
            frame_indices=self.frame_indices[rows],
            boxes=self.boxes[rows],
            category=self.category[rows],
            track_id=None if self.track_id is None else take_rows(self.track_id, rows),
            aircraft_type=None if self.aircraft_type is None else take_rows(self.aircraft_type, rows),
            untracked=None if self.untracked is None else self.untracked[rows],
            locate_row=lambda row: locate_row(int(rows[row])),
        )

    def encode_aircraft_types(self) -> tuple[IntArray | None, list[str]]:
        """Return the (N,) index of each box's aircraft type (-1 for unknown) and the names; None without types."""
        return (None, []) if self.aircraft_type is None else dictionary_encode(self.aircraft_type)

    def __len__(self) -> int:
        return len(self.frame_indices)

    def __repr__(self) -> str:
        return f"Results({self.name!r}, {len(self):,} boxes)"

    @cached_property
    def _frame_order(self) -> tuple[IntArray, IntArray]:
        order = np.argsort(self.frame_indices, kind="stable")
        return order, self.frame_indices[order]

    @cached_property
    def track_ranks(self) -> IntArray:
        """(N,) the index of each box's track id among the sorted ids, or -1."""
        if self.track_id is None:
            return np.broadcast_to(-1, len(self))
        codes, ids = dictionary_encode(self.track_id)
        return remap_codes(codes, np.argsort(sorted(range(len(ids)), key=ids.__getitem__)))

    def in_frame(self, frame: str | Frame | Sample | int) -> Boxes:
        """Return the boxes of one frame, with their classes, scores and track ids.

        Args:
            frame: A token, a record, a sample, or an index into `ds.frame` of the `ds` that read these results.

        Raises:
            NotFoundError: `frame` is not in that selection.
        """
        if not isinstance(frame, SupportsIndex):
            return self.get_boxes_by_frame_row(self.selection.find_row("frame", frame))
        frame_rows = self.selection.get_row_indices("frame")
        if not -len(frame_rows) <= (index := operator.index(frame)) < len(frame_rows):
            raise NotFoundError(
                f"There is no frame {index}: the selection has {format_count(len(frame_rows), 'frame')}."
            )
        return self.get_boxes_by_frame_row(int(frame_rows[index]))

    def get_boxes_by_frame_row(self, frame_index: int) -> Boxes:
        """Return the boxes whose value in `frame_indices` is `frame_index`, a row of the unfiltered frame table."""
        order, frames = self._frame_order
        rows = order[slice(*frames.searchsorted((frame_index, frame_index + 1)))]
        track_ids = None if self.track_id is None else take_rows(self.track_id, rows).to_pylist()
        aircraft_types = None if self.aircraft_type is None else take_rows(self.aircraft_type, rows).to_pylist()
        return self.boxes[rows].replace(
            category=[self.category_names[code] for code in self.category[rows]],
            track_id=track_ids,
            aircraft_type=aircraft_types,
        )

    def to_arrow(self) -> Table:
        """Return the results as a box table, with the dataset's sequence names and frame numbers."""
        category = make_dictionary_array(self.category, self.category_names)
        track_id = self.track_id
        if track_id is not None and self.untracked is not None:
            codes, ids = dictionary_encode(track_id)
            track_id = make_dictionary_array(np.where(self.untracked, len(ids), codes), [*ids, "-1"])
        return make_table(
            **build_frame_columns(self.store, self.frame_indices),
            **build_box_columns(self.boxes, category, track_id),
            aircraft_type=self.aircraft_type,
        )

    def to_pandas(self) -> pd.DataFrame:
        """Return the table of `to_arrow` as a DataFrame, with `frame_token` and the measures of `LAA3D.to_pandas`."""
        table = replace_columns(
            self.to_arrow(),
            **compute_measure_columns(self.store, self.boxes, self.frame_indices),
            frame_token=get_token_column(self.store, "frame", self.frame_indices),
        )
        data_frame: pd.DataFrame = table.to_pandas()
        return data_frame.astype(dict.fromkeys(data_frame.select_dtypes("category"), object))


def read_result_table(source: Any, selection: Selection) -> Results:
    """Read results for `selection` from `source`: a box table file, an in-memory table, or a dict of boxes by token.

    As in labels, a row with empty box cells is a frame without objects.
    """
    return build_table_results(parse_result_table(source, selection), selection)


def parse_result_table(source: Any, selection: Selection) -> ParsedTable:
    """Parse the 2D or 3D results `source` for `selection`, and drop the rows with empty box cells."""
    column_names = (*RESULT_COLUMNS, *BOX2D_COLUMNS)
    parsed_table = read_parsed_table(flatten_results(source), column_names)
    if "category" in parsed_table and parsed_table["category"].null_count:
        has_geometry = ~np.isnan(parsed_table.stack_columns((*_BOX_COLUMNS[1:], *BOX2D_COLUMNS))).all(axis=1)
        parsed_table = parsed_table.take_rows(
            np.flatnonzero(get_valid_mask(parsed_table["category"]) | has_geometry), column_names
        )
    return resolve_class_indices(parsed_table, selection.store.categories)


def make_2d_results_error(name: object) -> Missing3DError:
    """Return the error for an operation that needs 3D boxes of the 2D results `name`."""
    return Missing3DError(
        f"{name}: the results are 2D alone, and this operation needs 3D boxes. Score them with `laa3d eval "
        "detection2d`, read them with read_results2d, or estimate 3D boxes with `laa3d-baselines lift`."
    )


def is_2d_table(parsed_table: ParsedTable) -> bool:
    """Return whether `parsed_table` has rows and the column x1, but no value in the column x."""
    return bool(parsed_table.row_count and "x1" in parsed_table and np.isnan(parsed_table.stack_columns(["x"])).all())


def build_table_results(parsed_table: ParsedTable, selection: Selection) -> Results:
    """Build the 3D results of `parsed_table`, as `parse_result_table` returns it, for `selection`."""
    if is_2d_table(parsed_table):
        raise make_2d_results_error(parsed_table.name)
    results = build_results(parsed_table, selection)
    if parsed_table.row_count and "score" not in parsed_table:
        return replace(results, notes=(NO_SCORE_NOTE,))
    return results


def flatten_results(source: Any) -> Any:
    """Convert `Results`, or a dict from frame tokens to boxes, to a box table. Return any other source as it is."""
    if isinstance(source, Results):
        return source.to_arrow()
    if isinstance(source, list | tuple) and not source:
        source = {}
    if not isinstance(source, Mapping):
        return source
    if any(isinstance(value, Boxes2D) for value in source.values()):
        raise make_2d_results_error("The dict")
    invalid = [token for token, value in source.items() if not _is_box_collection(value)]
    if not invalid:
        return boxes_to_table({token: stack_boxes(boxes) for token, boxes in source.items()})
    if any(isinstance(value, Boxes | Box) for value in source.values()):
        raise LAA3DError(
            f"The results of {invalid[0]} are a {type(source[invalid[0]]).__name__}. Give Boxes, or [] for no boxes."
        )
    return source


def _is_box_collection(value: Any) -> bool:
    return isinstance(value, Boxes | Box) or (
        isinstance(value, list | tuple) and all(isinstance(box, Box) for box in value)
    )


def stack_boxes(boxes: Boxes | Iterable[Box] | Box) -> Boxes:
    """Stack `boxes` into one batch, preserving names that only some of them have."""
    if isinstance(boxes, Boxes):
        return boxes
    box_list = [boxes] if isinstance(boxes, Box) else list(boxes)
    if not all(isinstance(box, Box) for box in box_list):
        raise LAA3DError(f"Boxes are a Boxes or a list of Box, not a list of {type(box_list[0]).__name__}.")
    names = {name: [getattr(box, name) for box in box_list] for name in ("category", "track_id", "aircraft_type")}
    return Boxes.concatenate(box_list).replace(
        **{name: values for name, values in names.items() if any(value is not None for value in values)}
    )


def build_results(parsed_table: ParsedTable, selection: Selection) -> Results:
    """Validate `parsed_table` and look up each row's frame. An ambiguous frame resolves to the one in `selection`."""
    store = selection.store
    if not parsed_table.row_count:
        empty = np.arange(0)
        return Results(
            selection,
            empty,
            Boxes([], [], score=[]),
            empty,
            [],
            pa.nulls(0),
            parsed_table.name,
            parsed_table.format_location,
        )
    parsed_table.require_columns(_BOX_COLUMNS)
    frames = find_frames(parsed_table, store, selection.frame_mask)
    codes, source_names = dictionary_encode(parsed_table["category"])
    geometry = {name: parsed_table.read_validated_field(name, column) for name, column in _GEOMETRY_FIELDS.items()}
    if (row := find_first_true(codes < 0)) is not None:
        parsed_table.raise_row_error(row, "category is empty")
    rotation = geometry["rotation"]
    # Normalize the quaternions in place.
    map_in_threads(
        lambda rows: np.copyto(rotation[rows], normalize(rotation[rows])), make_block_slices(parsed_table.row_count)
    )
    score = (
        parsed_table.read_validated_field("score", SCORE_COLUMN)
        if "score" in parsed_table
        else np.ones(parsed_table.row_count)
    )
    range_std_m = (
        parsed_table.read_validated_field("range_std_m", RANGE_STD_COLUMN) if "range_std_m" in parsed_table else None
    )

    # Class names are case-insensitive: the dataset's form has priority, then the first in the file.
    name_by_casefold = {name.casefold(): name for name in (*reversed(source_names), *store.categories)}
    names = sorted({name_by_casefold[name.casefold()] for name in source_names})
    code_by_name = {name.casefold(): code for code, name in enumerate(names)}
    source_ids = combine_chunks(parsed_table.columns.get("track_id"))
    track_id = None if source_ids is None else clear_untracked_ids(source_ids)
    return Results(
        selection=selection,
        frame_indices=frames,
        boxes=Boxes.unchecked(**geometry, score=score, range_std_m=range_std_m),
        category=np.array([code_by_name[name.casefold()] for name in source_names])[codes],
        category_names=names,
        track_id=track_id,
        name=parsed_table.name,
        locate_row=replace(parsed_table, columns={}).format_location,  # the locator must not keep the columns in memory
        aircraft_type=combine_chunks(parsed_table.columns.get("aircraft_type")),
        is_file=parsed_table.directory is not None,
        untracked=None if track_id is source_ids else get_valid_mask(source_ids) & ~get_valid_mask(track_id),
    )


def boxes_to_table(boxes_by_frame: Mapping[str, Boxes]) -> Table:
    """Convert `boxes_by_frame`, a dict from frame tokens to `Boxes` with `category` set, to an Arrow box table."""
    non_empty = {token: boxes for token, boxes in boxes_by_frame.items() if len(boxes)}
    for name in ("category", "score", "track_id"):
        missing_tokens = [token for token, boxes in non_empty.items() if getattr(boxes, name) is None]
        if missing_tokens and (name == "category" or len(missing_tokens) < len(non_empty)):
            raise LAA3DError(
                f"The boxes of {missing_tokens[0]} have no {name}. Give one, as in Boxes(..., {name}=...)."
            )
    boxes = Boxes.concatenate(non_empty.values())
    frames = np.repeat(np.arange(len(non_empty)), [len(frame_boxes) for frame_boxes in non_empty.values()])
    keys = [str(getattr(token, "token", token)).rpartition("/") for token in non_empty]
    category = _to_string_array(() if boxes.category is None else boxes.category)
    track_id = None if boxes.track_id is None else _to_string_array(boxes.track_id)
    numbers = pa.array([key[2] for key in keys], pa.string())
    return make_table(
        sequence=take_rows(pa.array([key[0] for key in keys], pa.string()), frames),
        frame=take_rows(numbers.cast(pa.int64()) if all(key[2].isdecimal() for key in keys) else numbers, frames),
        **build_box_columns(boxes, category, track_id),
        aircraft_type=None if boxes.aircraft_type is None else _to_string_array(boxes.aircraft_type),
    )


def _to_string_array(names: Iterable[object]) -> Arrow:
    return pa.array([None if (cell := to_python_scalar(name)) is None else str(cell) for name in names], pa.string())


def build_frame_columns(store: Store, frame_indices: IntArray) -> dict[str, Any]:
    """Build the `sequence` and `frame` columns of a box table for `frame_indices` of `store`."""
    sequence = make_dictionary_array(
        store.get_column("frame", "sequence")[frame_indices], store.get_arrow_column("sequence", "name")
    )
    return {"sequence": sequence, "frame": store.get_column("frame", "number")[frame_indices]}


def build_box_columns(boxes: Boxes, category: Arrow, track_id: Arrow | None) -> dict[str, Any]:
    """Build the box table columns of predicted `boxes`, `category` and `track_id`. A missing column is None."""
    parts = {
        part: getattr(boxes, name)[:, i]
        for name, column in _GEOMETRY_FIELDS.items()
        for i, part in enumerate(column.parts)
    }
    return {"category": category, **parts, "score": boxes.score, "range_std_m": boxes.range_std_m, "track_id": track_id}
