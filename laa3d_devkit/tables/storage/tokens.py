"""Convert between row indices and tokens. Tokens are derived, never stored."""

from __future__ import annotations

import bisect

import numpy as np

from laa3d_devkit.errors import NotFoundError
from laa3d_devkit.tables.arrow import Arrow, dictionary_encode, take_rows, to_arrow
from laa3d_devkit.tables.storage.store import Store
from laa3d_devkit.utils.text import format_suggestion
from laa3d_devkit.utils.typing import IntArray

_TOKEN_FORMATS = {
    "frame": "<sequence>/<number>",
    "instance": "<sequence>#<track id>",
    "annotation": "<sequence>/<number>@<index>",
    "split": "<split>:<sequence>/<number>",
}


def get_tokens(store: Store, table: str, rows: IntArray) -> list[str]:
    """Return the token of each of `rows` of `table` in `store`."""
    if table == "frame":
        return store.get_frame_tokens(rows)
    if table == "annotation":
        frames = store.get_column("annotation", "frame")
        indices = (rows - frames.searchsorted(frames[rows])).tolist()
        return [f"{frame}@{index}" for frame, index in zip(store.get_frame_tokens(frames[rows]), indices, strict=True)]
    if table == "instance":
        sequences = get_tokens(store, "sequence", store.get_column("instance", "sequence")[rows])
        return [f"{sequence}#{key}" for sequence, key in zip(sequences, get_instance_keys(store, rows), strict=True)]
    names = store.get_python_values(table, "name", rows)
    if table == "split":
        frame_tokens = store.get_frame_tokens(store.get_column("split", "frame")[rows])
        return [f"{name}:{frame}" for name, frame in zip(names, frame_tokens, strict=True)]
    return names


def get_token_column(store: Store, table: str, rows: IntArray) -> Arrow:
    """Return the tokens of `rows` of `table` in `store` as an Arrow array. An index of -1 gives null."""
    import pyarrow as pa
    import pyarrow.compute as pc

    def append_numbers(prefix: Arrow, separator: str, numbers: IntArray) -> Arrow:
        return pc.binary_join_element_wise(prefix, to_arrow(numbers).cast(pa.string()), separator)

    if table == "frame":
        sequences = take_rows(store.get_arrow_column("sequence", "name"), store.get_column("frame", "sequence")[rows])
        return append_numbers(sequences, "/", store.get_column("frame", "number")[rows])
    if table == "annotation":
        frames = store.get_column("annotation", "frame")[rows]
        frame_tokens = get_token_column(store, "frame", np.arange(store.row_counts["frame"]))
        return append_numbers(
            take_rows(frame_tokens, frames), "@", rows - store.get_child_offsets("annotation", "frame")[frames]
        )
    return take_rows(pa.array(get_tokens(store, table, np.arange(store.row_counts[table])), pa.string()), rows)


def get_instance_keys(store: Store, rows: IntArray) -> list[str]:
    """Return the track id of the instances `rows` in `store`, prefixed with the class if two classes share the id."""
    sequences, ids = store.get_column("instance", "sequence"), store.get_column("instance", "track_id")
    is_shared = np.zeros(len(rows), bool)
    for neighbors in (np.maximum(rows - 1, 0), np.minimum(rows + 1, len(sequences) - 1)):
        is_shared |= (neighbors != rows) & (sequences[neighbors] == sequences[rows]) & (ids[neighbors] == ids[rows])
    classes = store.get_column("category", "name")[store.get_column("instance", "category")[rows]]
    return [
        f"{name}:{key}" if needs_prefix else key
        for needs_prefix, name, key in zip(is_shared, classes, ids[rows], strict=True)
    ]


def find_row(store: Store, table: str, token: str) -> int:
    """Return the row index of `token` in `table` of `store`, or raise `NotFoundError`."""
    row = _lookup_row(store, table, token) if isinstance(token, str) else None
    if row is None:
        raise NotFoundError(f"The dataset has no {table} {token!r}. {_format_token_hint(store, table, str(token))}")
    return row


def _lookup_row(store: Store, table: str, token: str) -> int | None:
    if table == "frame":
        name, _, digits = token.rpartition("/")
        sequence = store.find_sequence_index(name)
        if sequence is None or not (digits.isdecimal() and len(digits) < 20):
            return None
        rows, numbers = store.get_child_slice("frame", "sequence", sequence), store.get_memoryview("frame", "number")
        row = bisect.bisect_left(numbers, int(digits), rows.start, rows.stop)
        return row if row < rows.stop and numbers[row] == int(digits) else None
    if table == "annotation":
        frame_token, _, index = token.rpartition("@")
        frame = _lookup_row(store, "frame", frame_token)
        if frame is None or not (index.isdecimal() and len(index) < 20):
            return None
        rows = store.get_child_slice("annotation", "frame", frame)
        return int(rows.start + int(index)) if int(index) < rows.stop - rows.start else None
    if table == "sequence":
        return store.find_sequence_index(token)
    if table == "instance":
        for separator_index in (
            position for position, character in enumerate(token) if character == "#"
        ):  # a sequence name may contain "#" too
            if (sequence := store.find_sequence_index(token[:separator_index])) is not None:
                rows = store.get_child_slice("instance", "sequence", sequence)
                keys = get_instance_keys(store, np.arange(rows.start, rows.stop))
                if token[separator_index + 1 :] in keys:
                    return int(rows.start + keys.index(token[separator_index + 1 :]))
        return None
    if table == "split":
        start = 0
        for name, frames in store.splits.items():
            frame = _lookup_row(store, "frame", token[len(name) + 1 :]) if token.startswith(f"{name}:") else None
            if frame is not None and frame in frames:
                return start + int(frames.searchsorted(frame))
            start += len(frames)
        return None
    names = store.get_column(table, "name")[:-1].tolist()
    casefolded = [name.casefold() for name in names]
    if token in names:
        return int(names.index(token))
    return casefolded.index(token.casefold()) if token.casefold() in casefolded else None


def _format_token_hint(store: Store, table: str, token: str) -> str:
    if table not in _TOKEN_FORMATS:
        return format_suggestion(token, dictionary_encode(store.get_arrow_column(table, "name"))[1])
    sequence = store.find_sequence_index(token.rpartition("/")[0])
    if table == "frame" and sequence is not None:
        numbers = store.get_column("frame", "number")[store.get_child_slice("frame", "sequence", sequence)]
        if len(numbers):
            return f"The frames of that sequence run from {numbers[0]} to {numbers[-1]}."
    example = f", such as {get_tokens(store, table, np.array([0]))[0]!r}" if store.row_counts[table] else ""
    return f"A token has the form {_TOKEN_FORMATS[table]}{example}."
