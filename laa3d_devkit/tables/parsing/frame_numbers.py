"""Derive frame numbers from string frame ids such as `000123.jpg`."""

from __future__ import annotations

import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from laa3d_devkit.tables.arrow import dictionary_encode, remap_codes
from laa3d_devkit.utils.arrays import mark_run_starts
from laa3d_devkit.utils.text import argsort_natural
from laa3d_devkit.utils.typing import BoolArray, IntArray

_DIGITS = re.compile(r"([0-9]+)")
_EXTENSION = re.compile(r"\.[A-Za-z]\w{0,4}$")
_FRACTIONAL_SECONDS = re.compile(r"(\d\.|\d{6}\D|\d\d\D\d\d\D\d\d\D)\d+\D*$")
_INTEGER = re.compile(r"\+?([0-9]{1,19})(\.0*|,00?)?")
_EXPONENT = re.compile(r"([0-9])[.,]([0-9]{1,30})[eE]\+([01][0-9])")


def parse_integer(text: str) -> int:
    """Parse `text` such as `007`, `7.0` or `7.000e+00` as a non-negative integer. Return -1 on failure."""
    # Spreadsheets round a long id to a form like 1.69E+18, which has lost digits and must not parse.
    if "+" in text and (parts := _EXPONENT.fullmatch(text)) and (exponent := int(parts[3])) <= len(parts[2]):
        text = f"{parts[1]}{parts[2][:exponent]}.{parts[2][exponent:]}"
    match = _INTEGER.fullmatch(text)
    return int(match[1]) if match and int(match[1]) < 2**63 else -1


def derive_frame_numbers(sequences: IntArray, codes: IntArray, ids: Sequence[str]) -> IntArray:
    """Return the (N,) frame number of each row, whose frame is `ids[codes[row]]` in `sequences[row]`.

    The number is the last run of digits in the id's stem. If in a sequence that is missing, is not unique or wraps
    around like a clock's seconds, the frame's position in natural sort order is used. Rows may repeat a frame.
    """
    stems = [_EXTENSION.sub("", text) for text in ids]
    parts = [_DIGITS.split(stem) for stem in stems]  # alternating non-digit and digit runs
    last_digits = [parse_integer(stem_parts[-2]) if len(stem_parts) > 1 else -1 for stem_parts in parts]
    numbers = remap_codes(
        codes,
        [
            number if (number := parse_integer(text)) >= 0 else last_number
            for text, last_number in zip(ids, last_digits, strict=True)
        ],
    )
    order = np.lexsort((codes, numbers, sequences))
    sorted_sequences, sorted_codes = sequences[order], codes[order]

    def expand_to_sequences(sorted_mask: BoolArray) -> BoolArray:
        return np.isin(sequences, sorted_sequences[sorted_mask])

    use_position = expand_to_sequences(
        (~mark_run_starts(sorted_sequences, numbers[order]) & mark_run_starts(sorted_codes)) | (numbers[order] < 0)
    )
    has_multiple_numbers = max(map(len, parts), default=0) > 3
    if not (has_multiple_numbers or use_position.any()):
        return numbers
    rank, has_predecessor = _compute_natural_ranks(sequences, codes, stems), ~mark_run_starts(sorted_sequences)
    if (
        has_multiple_numbers
        and (is_out_of_order := expand_to_sequences(has_predecessor & (np.diff(rank[order], prepend=0) < 0))).any()
    ):
        # Ids whose non-digit parts differ, such as hashes, can only be ordered by their last number.
        pattern_codes = dictionary_encode(pa.array(["0".join(stem_parts[::2]) for stem_parts in parts]))[0][
            sorted_codes
        ]
        is_counter = np.array([len(stem_parts) > 1 and _is_counter(stem_parts) for stem_parts in parts])[sorted_codes]
        use_position |= (
            is_out_of_order
            & expand_to_sequences(~is_counter)
            & ~expand_to_sequences(has_predecessor & mark_run_starts(pattern_codes))
        )
    rows = np.flatnonzero(use_position)
    frames, frame_of_row = np.unique(sequences[rows] * len(ids) + rank[rows], return_inverse=True)
    numbers[rows] = frame_of_row - frames.searchsorted(sequences[rows] * len(ids))
    return numbers


def _compute_natural_ranks(sequences: IntArray, codes: IntArray, stems: Sequence[str]) -> IntArray:
    """Return each row's rank in natural sort order. Whether a dot is a decimal point is decided per sequence."""
    groups = sequences if any("." in stem for stem in stems) else np.zeros_like(sequences)
    frames, frame_of_row = np.unique(groups * len(stems) + codes, return_inverse=True)
    by_group = np.split(frames % len(stems), np.flatnonzero(mark_run_starts(frames // len(stems)))[1:])
    ranks = [np.argsort(argsort_natural([stems[code] for code in group_codes.tolist()])) for group_codes in by_group]
    return np.concatenate(ranks)[frame_of_row]


def _is_counter(parts: list[str]) -> bool:
    """Return whether an id ends in a zero-padded number, like `drone_90m_0012`, that is not part of a timestamp."""
    return len(parts[-2]) > 2 and parts[-2][0] == "0" and not _FRACTIONAL_SECONDS.search("".join(parts)[-40:])
