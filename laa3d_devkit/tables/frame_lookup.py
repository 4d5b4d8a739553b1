"""Look up the frame of each result row, which identifies it by number, source ids, image path or token."""

from __future__ import annotations

import os
import unicodedata
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import pyarrow as pa

from laa3d_devkit.errors import LAA3DError, NotFoundError
from laa3d_devkit.tables.arrow import dictionary_encode, get_valid_mask, remap_codes, take_rows, to_numpy
from laa3d_devkit.tables.parsing.frame_numbers import parse_integer
from laa3d_devkit.tables.parsing.parsed_table import ParsedTable
from laa3d_devkit.tables.storage import tokens
from laa3d_devkit.tables.storage.store import Store
from laa3d_devkit.utils.arrays import find_first_true
from laa3d_devkit.utils.text import format_suggestion
from laa3d_devkit.utils.typing import BoolArray, IntArray

_NOT_FOUND, _AMBIGUOUS = -1, -2


def find_frames(parsed_table: ParsedTable, store: Store, frame_mask: BoolArray) -> IntArray:
    """Return the frame index in `store` of each row of `parsed_table`. Among several matches, `frame_mask` decides."""
    if "sequence" in parsed_table and "frame" in parsed_table:
        return _find_frames_by_ids(parsed_table, store, frame_mask)
    if "image" in parsed_table:
        return _find_frames_by_image(parsed_table, store, frame_mask)
    if "frame" in parsed_table and store.row_counts["sequence"] == 1:
        return _find_frames_in_sequences(parsed_table, store, np.zeros(parsed_table.row_count, np.int64), required=True)
    if "token" in parsed_table:
        return _find_frames_by_token(parsed_table, store)
    raise LAA3DError(
        f"{parsed_table.name} does not say which frame a row is for. Add sequence and frame, or image, or token."
    )


def _find_frames_by_token(parsed_table: ParsedTable, store: Store) -> IntArray:
    codes, names = dictionary_encode(parsed_table["token"])
    if (row := find_first_true(codes < 0)) is not None:
        parsed_table.raise_row_error(row, "token is empty")
    frames = np.full(len(names), _NOT_FOUND)
    for code in np.flatnonzero(np.bincount(codes)).tolist():
        try:
            frames[code] = tokens.find_row(store, "frame", names[code])
        except NotFoundError as error:
            parsed_table.raise_row_error(int(np.argmax(codes == code)), str(error))
    return np.asarray(frames[codes])


def find_frames_by_number(store: Store, sequences: IntArray, numbers: IntArray) -> IntArray:
    """Return the frame index in `store` for each pair of `sequences` (row indices) and frame `numbers`, or -1."""
    stored_numbers, offsets = store.get_column("frame", "number"), store.get_child_offsets("frame", "sequence")
    if not len(stored_numbers):
        return np.full(len(numbers), _NOT_FOUND)
    low, high = offsets[sequences], offsets[sequences + 1] - 1
    # Most sequences are numbered without gaps. The remaining rows use a vectorized binary search.
    rows = np.clip(low + numbers - stored_numbers.take(low, mode="clip"), low, high)
    pending = np.flatnonzero((stored_numbers[rows] != numbers) | (high < low))
    low, high, targets = low[pending], high[pending], numbers[pending]
    while np.any(low < high):
        midpoint = (low + high) // 2
        is_in_upper_half = (stored_numbers[midpoint] < targets) & (low < high)
        low, high = (
            np.where(is_in_upper_half, midpoint + 1, low),
            np.where(is_in_upper_half, high, np.minimum(midpoint, high)),
        )
    rows[pending] = np.where((low == high) & (stored_numbers[high] == targets), high, _NOT_FOUND)
    return np.asarray(rows)


def _find_frames_by_ids(parsed_table: ParsedTable, store: Store, frame_mask: BoolArray) -> IntArray:
    codes, names = dictionary_encode(parsed_table["sequence"])
    if (row := find_first_true(codes < 0)) is not None:
        parsed_table.raise_row_error(row, "sequence is empty")
    index_by_name = {name: row for row, name in enumerate(store.get_column("sequence", "name")[:-1])}
    rows = [index_by_name.get(name) for name in names]
    candidates = [[] if row is None else [row] for row in rows]
    if None in rows:
        aliases = _build_sequence_aliases(store)
        candidates = [
            matches or aliases.get(unicodedata.normalize("NFC", name), [])
            for name, matches in zip(names, candidates, strict=True)
        ]
    if [] in candidates:
        name, sequence_names = names[candidates.index([])], list(index_by_name)
        padded = [candidate for candidate in sequence_names if parse_integer(candidate) == parse_integer(name) >= 0]
        hint = (
            f"It may be {padded[0]!r} without its zeros: keep the column as text"
            if padded
            else format_suggestion(name, sequence_names)
        )
        parsed_table.raise_row_error(
            int(np.argmax(codes == candidates.index([]))), f"the dataset has no sequence {name!r}. {hint}"
        )

    sequences = remap_codes(codes, [matches[0] for matches in candidates])
    frames = _find_frames_in_sequences(parsed_table, store, sequences)
    for choice in range(1, max(map(len, candidates))):
        other = _find_frames_in_sequences(
            parsed_table, store, remap_codes(codes, [matches[min(choice, len(matches) - 1)] for matches in candidates])
        )
        rank, other_rank = (np.where(candidate < 0, 0, 1 + frame_mask[candidate]) for candidate in (frames, other))
        if (row := find_first_true((rank == 2) & (other_rank == 2) & (frames != other))) is not None:
            ambiguous_tokens = " and ".join(store.get_frame_tokens(np.array([frames[row], other[row]])))
            parsed_table.raise_row_error(
                row, f"its ids fit both {ambiguous_tokens}. Score one split, or use the sequence's full name"
            )
        frames = np.where(other_rank > rank, other, frames)
    if (frames < 0).any():
        _find_frames_in_sequences(parsed_table, store, sequences, required=frames < 0)
    return frames


def _build_sequence_aliases(store: Store) -> dict[str, list[int]]:
    """Index the sequences by source id, and by name without the split prefix that an import added.

    Keys are in Unicode NFC, because macOS stores file names decomposed.
    """
    aliases: dict[str, list[int]] = {}
    names, source_ids = store.get_column("sequence", "name")[:-1], store.get_column("sequence", "source_id")[:-1]
    for row, (name, source_id) in enumerate(zip(names, source_ids, strict=True)):
        prefix, _, rest = name.partition("/")
        for alias in filter(None, {name, source_id, rest if prefix in store.splits else None}):
            aliases.setdefault(unicodedata.normalize("NFC", alias), []).append(row)
    return aliases


def _find_frames_in_sequences(
    parsed_table: ParsedTable, store: Store, sequences: IntArray, required: bool | BoolArray = False
) -> IntArray:
    column = parsed_table["frame"]
    if column.type == pa.int64():
        numbers, is_string_id = to_numpy(column), np.zeros(parsed_table.row_count, bool)
    else:
        codes, ids = dictionary_encode(column)
        parsed_numbers = [parse_integer(text) for text in ids]
        numbers = remap_codes(codes, parsed_numbers)
        is_string_id = (
            remap_codes(codes, [str(number) != text for number, text in zip(parsed_numbers, ids, strict=True)]) > 0
        )

    def lookup_source_ids(rows: IntArray) -> IntArray:
        return _find_frames_by_source_id(
            store, sequences[rows], *dictionary_encode(take_rows(column, rows).cast(pa.string()))
        )

    frames = find_frames_by_number(store, sequences, numbers)
    matches_number = frames >= 0
    # `7` is a frame number first, and `000007` or `7.jpg` a source id first.
    if store.has_column("frame", "source_id") and len(
        rows := np.flatnonzero((is_string_id | ~matches_number) & get_valid_mask(column))
    ):
        matches = lookup_source_ids(rows)
        # If one integer in a sequence matches a source id but not that frame's number, all are read as source ids.
        source_id_sequences = sequences[rows[(matches >= 0) & (matches != frames[rows]) & (numbers[rows] >= 0)]]
        frames[rows] = np.where(matches >= 0, matches, frames[rows])
        if len(source_id_sequences):
            rows = np.flatnonzero(np.isin(sequences, source_id_sequences) & matches_number & ~is_string_id)
            frames[rows] = lookup_source_ids(rows) if len(rows) else _NOT_FOUND
    if (row := find_first_true((frames < 0) & required)) is not None:
        name = store.get_column("sequence", "name")[sequences[row]]
        if matches_number[row]:
            parsed_table.raise_row_error(
                row, f"this frame of {name!r} is given by number, and others by source id. Use only one form"
            )
        stored_numbers = store.get_column("frame", "number")[store.get_child_slice("frame", "sequence", sequences[row])]
        hint = (
            f"Its frames run from {stored_numbers[0]} to {stored_numbers[-1]}"
            if len(stored_numbers)
            else "It has no frames"
        )
        parsed_table.raise_row_error(row, f"the sequence {name!r} has no frame {column[row].as_py()!r}. {hint}")
    return frames


def _find_frames_by_source_id(store: Store, sequences: IntArray, codes: IntArray, ids: Sequence[str]) -> IntArray:
    candidates = store.get_child_indices("frame", "sequence", np.unique(sequences))
    stored_codes, stored_ids = dictionary_encode(store.get_arrow_column("frame", "source_id"))
    code_by_id = {text: code for code, text in enumerate(ids)}
    candidate_codes = remap_codes(stored_codes[candidates], [code_by_id.get(text, -1) for text in stored_ids])
    candidates, candidate_codes = candidates[candidate_codes >= 0], candidate_codes[candidate_codes >= 0]
    keys, target_keys = (
        store.get_column("frame", "sequence")[candidates] * len(ids) + candidate_codes,
        sequences * len(ids) + codes,
    )
    order = np.argsort(keys)
    starts, stops = (keys[order].searchsorted(target_keys, search_side) for search_side in ("left", "right"))
    return np.where(stops - starts == 1, np.append(candidates[order], _NOT_FOUND)[starts], _NOT_FOUND)


def _find_frames_by_image(parsed_table: ParsedTable, store: Store, frame_mask: BoolArray) -> IntArray:
    codes, names = dictionary_encode(parsed_table["image"])
    paths = [name.replace("\\", "/") for name in names]
    images = store.get_python_values("frame", "image", np.arange(store.row_counts["frame"]))
    base_directory = parsed_table.directory or os.getcwd()

    def to_stored_path(path: str) -> str:
        return os.path.normpath(os.path.join(base_directory, path)).removeprefix(os.path.join(store.image_root, ""))

    matches = np.full(len(paths), _NOT_FOUND)
    key_functions: list[tuple[Callable[[str], str], Callable[[str], str]]] = [
        (str, str),
        (to_stored_path, str),
        (str, os.path.basename),
    ]
    for get_result_key, get_frame_key in key_functions:
        if len(pending := np.flatnonzero(matches == _NOT_FOUND).tolist()):
            index_by_name = _build_key_index((image and get_frame_key(image) for image in images), frame_mask.tolist())
            matches[pending] = [index_by_name.get(get_result_key(paths[code]), _NOT_FOUND) for code in pending]
    frames = remap_codes(codes, matches)
    if (row := find_first_true(frames < 0)) is not None:
        problem = "several frames have" if frames[row] == _AMBIGUOUS else "no frame has"
        example = next(filter(None, images), None)
        hint = f"Write it as the dataset does, such as {example!r}" if example else "Name it by sequence and frame"
        parsed_table.raise_row_error(row, f"{problem} the image {parsed_table['image'][row].as_py()!r}. {hint}")
    return frames


def _build_key_index(keys: Iterable[str | None], frame_mask: list[bool]) -> dict[str | None, int]:
    others: dict[str | None, int] = {}
    preferred: dict[str | None, int] = {}
    for row, key in enumerate(keys):
        if frame_mask[row]:
            preferred[key] = _AMBIGUOUS if key in preferred else row
        else:
            others[key] = row
    return others | preferred
