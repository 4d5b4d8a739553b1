"""Groups of sequences that have one source, and so must not be divided between splits."""

from __future__ import annotations

import numpy as np

from laa3d_devkit.dataset import BaseDataset
from laa3d_devkit.media.listing import VIDEO_SUFFIXES
from laa3d_devkit.tables.arrow import dictionary_encode, to_numpy
from laa3d_devkit.tables.storage.store import Store
from laa3d_devkit.utils.typing import IntArray


def find_leaking_sequences(validation: BaseDataset, training: BaseDataset) -> list[str]:
    """Return the names of the sequences of `validation` that share a source video or an image file with `training`.

    Both are selections of one dataset. A sequence that is itself in both was put there explicitly, and is not listed.
    """
    store = validation.selection.store
    groups = group_sequences_by_source(store)
    validation_rows, training_rows = (np.unique(ds.frame.to_numpy("sequence")) for ds in (validation, training))
    leaking_rows = np.setdiff1d(validation_rows[np.isin(groups[validation_rows], groups[training_rows])], training_rows)
    return list(store.get_python_values("sequence", "name", leaking_rows))


def group_sequences_by_source(store: Store) -> IntArray:
    """Return a group index for each sequence, numbered in the order of the sequences.

    Sequences are linked by an equal `source_video`, an equal `source_id` that names a video file (all that `ingest`
    stored in format version 1), or an image path that both use.
    """
    sequences = np.arange(store.row_counts["sequence"])
    video_keys, source_ids = (
        dictionary_encode(store.get_arrow_column("sequence", field)) for field in ("source_video", "source_id")
    )
    names_video = np.array([*(name.lower().endswith(VIDEO_SUFFIXES) for name in source_ids[1]), False])
    image_keys = to_numpy(store.get_arrow_column("frame", "image").dictionary_encode().indices)
    links = [
        _select_shared_keys(sequences, video_keys[0]),
        _select_shared_keys(sequences, np.where(names_video[source_ids[0]], source_ids[0], -1)),
        _select_shared_keys(store.get_column("frame", "sequence"), image_keys),
    ]
    groups, previous = sequences.copy(), None
    while previous is None or not np.array_equal(groups, previous):
        previous = groups.copy()
        for members, keys in links:
            lowest = np.full(keys.max(initial=0) + 1, len(groups))
            np.minimum.at(lowest, keys, groups[members])
            np.minimum.at(groups, groups[members], lowest[keys])
            groups = groups[groups]
    return np.unique(groups, return_inverse=True)[1]


def _select_shared_keys(sequences: IntArray, keys: IntArray) -> tuple[IntArray, IntArray]:
    """Return the (sequence, key) pairs whose key is known, which is from 0, and occurs more than once."""
    is_shared = (keys >= 0) & (np.bincount(keys + 1)[keys + 1] > 1)
    return sequences[is_shared], keys[is_shared]
