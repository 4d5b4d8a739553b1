"""Sequence tags, which store the source metadata that results and exports need."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import pyarrow as pa

from laa3d_devkit.tables.arrow import Arrow
from laa3d_devkit.tables.schema.records import SCHEMA
from laa3d_devkit.tables.storage.store import Store


def make_tag_column(tags: Iterable[Mapping[str, str | None]]) -> Arrow:
    """Build the sequence table's `tags` column, omitting None values."""
    items = [[pair for pair in sequence_tags.items() if pair[1] is not None] or None for sequence_tags in tags]
    return pa.array(items, SCHEMA["sequence"]["tags"].type)


def get_tag_values(store: Store, name: str) -> list[str | None]:
    """Return the tag `name` of each sequence, or None."""
    return [dict(pairs or ()).get(name) for pairs in store.get_column("sequence", "tags")[:-1]]
