"""Annotation ids for the formats that require them."""

from __future__ import annotations

import numpy as np

from laa3d_devkit.tables.storage.export_ids import get_export_ids
from laa3d_devkit.tables.storage.store import Store
from laa3d_devkit.utils.typing import IntArray

_IDS_PER_FRAME = 10**6  # with nine-digit frame ids, every id is exact in a float64


def get_annotation_ids(store: Store, annotations: IntArray) -> IntArray:
    """Return a positive id for each row in `annotations`, from its frame's id and its index in that frame.

    Changes to other frames leave it unchanged. It is never 0, which pycocotools interprets as "no match".
    """
    frames = store.get_column("annotation", "frame")[annotations]
    index_in_frame = annotations - store.get_child_offsets("annotation", "frame")[frames]
    return np.asarray(get_export_ids(store, "frame")[frames].astype(np.int64) * _IDS_PER_FRAME + index_in_frame + 1)
