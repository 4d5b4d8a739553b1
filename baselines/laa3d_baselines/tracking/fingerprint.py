"""`TrackerSettings.fitted_on`: the frames that a tracker was fitted on, in terms that edits and appends preserve."""

from __future__ import annotations

import hashlib
import re

import numpy as np

from laa3d_devkit import LAA3D
from laa3d_devkit.utils.arrays import mark_run_starts

_FRAME_RANGE = re.compile(r"([0-9a-f]{12})/(\d{1,18})-(\d{1,18})/(\S+)")
_ROW_RANGE = re.compile(r"(\d{1,18}):(\d{1,18})")


def fingerprint_frames(ds: LAA3D) -> str:
    """Describe the frames of `ds` as ranges `<digest of the sequence name>/<first number>-<last number>/<fx>`.

    The `fx` of a range's first frame distinguishes sequences that have the same name in different datasets.
    """
    frame_rows = ds.frame.row_indices
    sequences, numbers, fx = map(ds.frame.to_numpy, ("sequence", "number", "fx"))
    starts = np.flatnonzero(mark_run_starts(sequences, frame_rows - np.arange(len(frame_rows))))
    names = dict(zip(ds.sequence.row_indices.tolist(), ds.sequence.to_numpy("name"), strict=True))
    return " ".join(
        f"{_hash_name(names[sequences[first]])}/{numbers[first]}-{numbers[last]}/{fx[first]:.1f}"
        for first, last in zip(starts, np.append(starts[1:], 0) - 1, strict=True)
    )


def overlaps_fingerprint(ds: LAA3D, fingerprint: str) -> bool:
    """Return whether any frame of `ds` is among those that `fingerprint` describes."""
    if not fingerprint:
        return False
    if fingerprint.startswith(ds.generation):  # format version 1: a generation, and ranges of its rows
        row_ranges = [(int(start), int(stop)) for start, stop in _ROW_RANGE.findall(fingerprint)]
        return bool(np.diff(ds.frame.row_indices.searchsorted(np.reshape(row_ranges, (-1, 2)))).any())
    sequence_rows = dict(zip(map(_hash_name, ds.sequence.to_numpy("name")), ds.sequence.row_indices, strict=True))
    sequences, numbers, fx = map(ds.frame.to_numpy, ("sequence", "number", "fx"))
    for name_digest, first, last, first_fx in _FRAME_RANGE.findall(fingerprint):
        if (sequence := sequence_rows.get(name_digest)) is None:
            continue
        sequence_start, sequence_stop = sequences.searchsorted([sequence, sequence + 1])
        start, stop = sequence_start + numbers[sequence_start:sequence_stop].searchsorted([int(first), int(last) + 1])
        if start < stop and (numbers[start] != int(first) or first_fx in ("nan", f"{fx[start]:.1f}")):
            return True
    return False


def _hash_name(name: str) -> str:
    return hashlib.sha256(name.encode()).hexdigest()[:12]
