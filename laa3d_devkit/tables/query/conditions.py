"""The filter conditions of `select`: the available attributes, and their evaluation to row masks."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import astuple, dataclass
from numbers import Real
from typing import Any, Literal
from weakref import WeakKeyDictionary

import numpy as np
import pyarrow as pa

from laa3d_devkit.errors import LAA3DError, MissingFieldError, NotFoundError, log_warning
from laa3d_devkit.geometry import Boxes, Camera
from laa3d_devkit.tables.arrow import (
    Arrow,
    Table,
    dictionary_encode,
    get_valid_mask,
    make_dictionary_array,
    replace_columns,
    to_numpy,
)
from laa3d_devkit.tables.parsing.cell_values import parse_track_id, to_python_scalar
from laa3d_devkit.tables.schema.flat_columns import FLAT_COLUMNS
from laa3d_devkit.tables.schema.records import SCHEMA
from laa3d_devkit.tables.storage import tokens
from laa3d_devkit.tables.storage.store import Store
from laa3d_devkit.utils.parallel import make_block_slices, map_in_threads
from laa3d_devkit.utils.text import format_list, format_suggestion
from laa3d_devkit.utils.typing import AnyArray, BoolArray, FloatArray, IntArray

ALL_SPLITS = "all"

BoxMeasureFunction = Callable[[Boxes, Callable[[], Camera]], FloatArray]


def _make_component_getter(attribute: str, index: int) -> BoxMeasureFunction:
    return lambda boxes, _: np.asarray(getattr(boxes, attribute)[:, index])


BOX_MEASURES: dict[str, BoxMeasureFunction] = {
    "range_m": lambda boxes, _: boxes.range_m,
    "size_px": lambda boxes, cameras: boxes.size_px(cameras()),
    "truncation": lambda boxes, cameras: boxes.truncation(cameras()),
    **{name: _make_component_getter("center", i) for i, name in enumerate(("x", "y", "z"))},
    **{name: _make_component_getter("size", i) for i, name in enumerate(("length", "width", "height"))},
    **{
        name: _make_component_getter("yaw_pitch_roll_deg", i)
        for i, name in enumerate(("yaw_deg", "pitch_deg", "roll_deg"))
    },
}
"""Attributes computed from a box's geometry, which therefore apply to both predictions and annotations."""

_STORED_ATTRIBUTES = {
    flat: (table, name, part)
    for table, fields in FLAT_COLUMNS.items()
    for name, flats in fields.items()
    for part, flat in enumerate(flats)
    if name != "tags"
} | {"number": ("frame", "number", 0), "focal_px": ("frame", "fx", 0), "track_id": ("instance", "track_id", 0)}
_TOKEN_ATTRIBUTES = ("frame", "instance", "annotation")
PROJECTED_MEASURES = ("size_px", "truncation")
_MEASURE_CACHE: WeakKeyDictionary[Store, dict[str, FloatArray]] = WeakKeyDictionary()


def get_attribute_type(name: str) -> Literal["number", "flag", "text", "tag"]:
    """Return the type of the `select` attribute `name`. A name outside the schema can only be a tag."""
    if name in BOX_MEASURES:
        return "number"
    if name not in _STORED_ATTRIBUTES:
        return "text" if name in ("split", *_TOKEN_ATTRIBUTES) else "tag"
    table, field, _ = _STORED_ATTRIBUTES[name]
    logical_type = SCHEMA[table][field].logical_type
    return "flag" if logical_type == "flag" else "text" if logical_type in ("text", "reference") else "number"


def compute_box_measure(store: Store, name: str, boxes: Boxes, frame_indices: IntArray) -> FloatArray:
    """Compute the entry `name` of `BOX_MEASURES` for `boxes`, which are in the frames `frame_indices` of `store`."""

    def compute_block(rows: slice) -> FloatArray:
        return BOX_MEASURES[name](boxes[rows], lambda: store.get_cameras(frame_indices[rows], name))

    return np.concatenate(map_in_threads(compute_block, make_block_slices(len(boxes))))


def compute_annotation_measure(store: Store, name: str) -> FloatArray:
    """Compute the measure `name` for all annotations of `store`. Projected ones are NaN without a camera."""
    if store.is_2d and name == "size_px":
        return store.get_labeled_boxes2d(np.arange(store.row_counts["annotation"])).size_px
    store.require_3d(name)
    frame_indices = store.get_column("annotation", "frame")
    if name not in PROJECTED_MEASURES:
        return compute_box_measure(store, name, store.get_box_geometry(slice(None)), frame_indices)
    cache = _MEASURE_CACHE.setdefault(store, {})
    if name not in cache:
        has_camera, numbers = store.has_camera(), np.full(len(frame_indices), np.nan)
        rows = slice(None) if has_camera.all() else np.flatnonzero(has_camera[frame_indices])
        numbers[rows] = compute_box_measure(store, name, store.get_box_geometry(rows), frame_indices[rows])
        numbers.flags.writeable = False
        cache[name] = numbers
    return cache[name]


@dataclass(frozen=True)
class FilterCondition:
    """Requires the attribute `name` to equal one of `values`, or to lie within the inclusive `bounds`."""

    name: str
    values: tuple[Any, ...] = ()
    bounds: tuple[float, float] | None = None

    @classmethod
    def parse(cls, name: str, argument: Any) -> FilterCondition:
        """Parse `select(name=argument)`: a value, a list, or a tuple (low, high) with None for an open end."""
        if (
            isinstance(argument, tuple)
            and len(argument) == 2
            and all(bound is None or isinstance(bound, Real) for bound in argument)
        ):
            low, high = (
                default if bound is None else float(bound)
                for bound, default in zip(argument, (-np.inf, np.inf), strict=True)
            )
            if not low <= high:
                raise LAA3DError(f"{name}={argument} is an empty range. Write it as (low, high).")
            return cls(name, bounds=(low, high))
        is_collection = isinstance(argument, Iterable) and not isinstance(argument, str)
        if is_collection and name in BOX_MEASURES:
            raise LAA3DError(f"Give {name} as a tuple (low, high), with None for an open end, not as {argument!r}.")
        values = (getattr(item, "token", item) for item in (argument if is_collection else [argument]))
        return cls(name, tuple(map(parse_track_id if name == "track_id" else to_python_scalar, values)))

    def __str__(self) -> str:
        if self.bounds is not None:
            return f"{self.name} {self.bounds[0]:g} to {self.bounds[1]:g}"
        return f"{self.name} {format_list(self.values, 4)}"

    def match_numbers(self, numbers: AnyArray, is_present: BoolArray) -> BoolArray:
        """Return a mask of the `numbers` that satisfy the condition.

        The value None matches where `is_present` is False.
        """
        if self.bounds is not None:
            return is_present & (numbers >= self.bounds[0]) & (numbers <= self.bounds[1])
        requested = [value for value in self.values if value is not None]
        if not all(isinstance(value, Real) for value in requested):
            raise LAA3DError(
                f"{self.name} takes a number, a list or a tuple (low, high), not {format_list(map(repr, requested))}."
            )
        return np.where(is_present, np.isin(numbers, requested), None in self.values)

    def match_names(self, codes: IntArray, names: list[str], *, strict: bool = False) -> BoolArray:
        """Return a mask of the `names[codes]` that satisfy the condition, ignoring case unless there is an exact match.

        A value that is not in `names` is an error if `strict`, and otherwise a warning.
        """
        if self.bounds is not None:
            raise LAA3DError(f"{self.name} is text, so it has no range. Give a list of values in square brackets.")
        code_by_name = {name: code for code, name in enumerate(names)}
        is_match = np.zeros(len(names) + 1, bool)
        is_match[-1] = None in self.values
        requested = dict.fromkeys(str(value) for value in self.values if value is not None)
        is_match[[code_by_name[text] for text in requested if text in code_by_name]] = True
        if inexact := {text.casefold(): text for text in requested if text not in code_by_name}:
            casefolded = [name.casefold() for name in names]
            is_match[:-1] |= np.array([name in inexact for name in casefolded], bool)
            available = set(casefolded)
            if missing := [text for key, text in inexact.items() if key not in available]:
                message = (
                    f"The dataset has no {self.name} {format_list(map(repr, missing), 3)}. "
                    f"{format_suggestion(missing[0], names)}"
                )
                if strict:
                    raise NotFoundError(message)
                log_warning(message)
        return is_match[codes]

    def evaluate(self, store: Store) -> tuple[str, BoolArray]:
        """Return the table of `store` that the condition filters, "frame" or "annotation", and its row mask."""
        table, mask = self._evaluate_on_source_table(store)
        if table == "sequence":
            return "frame", mask[store.get_column("frame", "sequence")]
        if table == "instance":
            return "annotation", np.append(mask, None in self.values)[store.get_column("annotation", "instance")]
        return table, mask

    def _evaluate_on_source_table(self, store: Store) -> tuple[str, BoolArray]:
        name = self.name
        if name == "split":
            return "frame", self._match_splits(store)
        if name in _TOKEN_ATTRIBUTES:
            requested = [value for value in self.values if value is not None]
            if self.bounds is None and all(isinstance(value, str) for value in requested):
                mask = np.zeros(store.row_counts[name], bool)
                mask[[tokens.find_row(store, name, token) for token in requested]] = True
                return name, mask
            if name not in _STORED_ATTRIBUTES:
                raise LAA3DError(f"{name} takes records or their tokens, and not {self}.")
        if name in BOX_MEASURES:
            numbers = compute_annotation_measure(store, name)
            return "annotation", self.match_numbers(numbers, ~np.isnan(numbers))
        if name not in _STORED_ATTRIBUTES:
            return "sequence", self._match_tag(store)
        table, field, part = _STORED_ATTRIBUTES[name]
        column = SCHEMA[table][field]
        is_missing = not (store.has_column(table, field) and store.row_counts[table])
        if is_missing and store.row_counts["annotation" if table == "instance" else table] and None not in self.values:
            raise MissingFieldError(f"Cannot select by {name}: the field is null in every row.")
        if column.refers_to:
            names = store.get_column(column.refers_to, "name")[:-1].tolist()
            return table, self.match_names(store.get_column(table, field), names, strict=name == "category")
        if column.logical_type == "text":
            strings = store.get_arrow_column(table, field)
            exact_mask = self._match_exact_strings(strings) if table == "frame" else None
            return table, self.match_names(
                *dictionary_encode(strings), strict=name == "sequence"
            ) if exact_mask is None else exact_mask
        values = store.get_column(table, field)
        return table, self.match_numbers(
            values[:, part] if column.parts else values, get_valid_mask(store.get_arrow_column(table, field))
        )

    def _match_exact_strings(self, strings: Arrow) -> BoolArray | None:
        """Return the mask if every value occurs verbatim, else None. This avoids converting all strings to Python."""
        import pyarrow.compute as pc

        if not self.values or not all(isinstance(value, str) for value in self.values):
            return None
        requested = list(set(self.values))
        indices = to_numpy(pc.index_in(strings, make_dictionary_array(np.arange(0), requested).dictionary))
        return indices >= 0 if np.bincount(indices + 1, minlength=len(requested) + 1)[1:].all() else None

    def _match_splits(self, store: Store) -> BoolArray:
        names = list(store.splits)
        requests_all = [str(value).casefold() for value in self.values] == [ALL_SPLITS]
        if requests_all and ALL_SPLITS not in map(str.casefold, names):
            return np.ones(store.row_counts["frame"], bool)
        if not names:
            raise NotFoundError(f"The dataset has no splits, so it has no {self}. Leave the split out.")
        mask = np.zeros(store.row_counts["frame"], bool)
        for code in np.flatnonzero(self.match_names(np.arange(len(names)), names, strict=True)):
            mask[store.splits[names[code]]] = True
        return mask

    def _match_tag(self, store: Store) -> BoolArray:
        tags = [dict(pairs or ()) for pairs in store.get_column("sequence", "tags")[:-1]]
        keys = sorted({key for sequence_tags in tags for key in sequence_tags})
        if self.name not in keys:
            attributes = list(dict.fromkeys(["split", *BOX_MEASURES, *_STORED_ATTRIBUTES, *_TOKEN_ATTRIBUTES, *keys]))
            raise NotFoundError(f"Cannot select by {self.name!r}. {format_suggestion(self.name, attributes)}")
        tag_values = [sequence_tags.get(self.name) for sequence_tags in tags]
        names = sorted({text for text in tag_values if text is not None})
        code_by_name = {text: code for code, text in enumerate(names)}
        codes = np.array([code_by_name.get(text, -1) for text in tag_values])
        if self.bounds is None:
            return self.match_names(codes, names)
        try:
            return self.match_numbers(np.append(np.array(names, float), np.nan)[codes], codes >= 0)
        except ValueError as error:
            raise LAA3DError(f"The tag {self.name} is not always a number, so it has no range.") from error

    def match_results(
        self, store: Store, boxes: Boxes, frame_indices: IntArray, category: IntArray
    ) -> BoolArray | None:
        """Return a mask of the predicted `boxes` that satisfy the condition, or None if it does not apply to
        predictions.

        `frame_indices` and `category` hold each box's row index in the frame and category tables of `store`.
        """
        if self.name == "category":
            return self.match_names(category, store.categories)
        if self.name in BOX_MEASURES:
            numbers = compute_box_measure(store, self.name, boxes, frame_indices)
            return self.match_numbers(numbers, ~np.isnan(numbers))
        return None


class SavedConditions(FilterCondition):
    """Applies `sequence.saved_conditions`, so that a saved selection is evaluated like the original selection."""

    def match_results(
        self, store: Store, boxes: Boxes, frame_indices: IntArray, category: IntArray
    ) -> BoolArray | None:
        """Return which results meet the saved conditions of their sequence, or None if a result cannot."""
        codes, encoded_conditions = dictionary_encode(store.get_arrow_column("sequence", "saved_conditions"))
        codes, is_match = codes[store.get_column("frame", "sequence")[frame_indices]], np.ones(len(frame_indices), bool)
        for code, text in enumerate(encoded_conditions):
            rows = np.flatnonzero(codes == code)
            for condition in _decode_conditions(text):
                if (mask := condition.match_results(store, boxes[rows], frame_indices[rows], category[rows])) is None:
                    return None
                is_match[rows] &= mask
        return is_match


def _decode_conditions(text: str) -> list[FilterCondition]:
    try:
        return [
            FilterCondition(name, tuple(values), bounds and tuple(bounds)) for name, values, bounds in json.loads(text)
        ]
    except (ValueError, TypeError) as error:
        raise LAA3DError(
            f"A sequence's saved_conditions is invalid: {text!r}. Import it without that field."
        ) from error


def extend_saved_conditions(sequence: Table, conditions: Sequence[FilterCondition]) -> Table:
    """Return the sequence table `sequence` with `conditions` on annotations added to each row's `saved_conditions`."""
    added = [condition for condition in conditions if not isinstance(condition, SavedConditions)]
    if not added:
        return sequence
    has_field = "saved_conditions" in sequence.schema.names
    encoded_conditions = sequence["saved_conditions"].to_pylist() if has_field else [None] * len(sequence)
    extended = {
        text: json.dumps(
            [astuple(condition_to_save) for condition_to_save in (*_decode_conditions(text or "[]"), *added)],
            default=str,
        )
        for text in set(encoded_conditions)
    }
    return replace_columns(
        sequence, saved_conditions=pa.array([extended[text] for text in encoded_conditions], pa.string())
    )
