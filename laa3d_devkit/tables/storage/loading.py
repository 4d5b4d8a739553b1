"""Open a dataset's current generation and replay its edit journal."""

from __future__ import annotations

import os
from functools import partial
from pathlib import Path

import msgspec

from laa3d_devkit.errors import LAA3DError
from laa3d_devkit.tables.storage.image_groups import override_groups
from laa3d_devkit.tables.storage.manifest import Manifest, get_journal_path, read_manifest
from laa3d_devkit.tables.storage.store import Store


def load_store(root: Path, image_root: Path | None = None, *, edits: bool = True) -> Store:
    """Open the current generation of the dataset in `root`.

    Args:
        root: The dataset's root directory.
        image_root: Overrides the stored image root.
        edits: Whether to apply the journal.
    """
    manifest = read_manifest(root)
    if image_root is not None:
        groups = override_groups(manifest.image_groups, image_root)
        manifest = msgspec.structs.replace(manifest, image_root=str(image_root), image_groups=groups)
    has_journal = os.path.exists(get_journal_path(root, manifest.generation))
    return load_store_at(root, manifest, None if edits and has_journal else 0)


def load_store_at(root: Path, manifest: Manifest, journal_bytes: int | None) -> Store:
    """Open the generation of `manifest` in `root` with the first `journal_bytes` of its journal, or all if None.

    Applying edits copies the tables into memory.
    """
    store = Store(root, manifest)
    if journal_bytes == 0:
        return store
    # Deferred: most datasets have no journal, and these imports would slow opening them.
    from laa3d_devkit.tables.storage import journal, journal_replay

    edits, end_offset = journal.read_edits(root, manifest, 0, journal_bytes)
    if edits:
        store.validate()
        try:
            edited_store = Store(root, manifest, journal_replay.replay_edits(store, edits))
        except (IndexError, ValueError) as error:
            directory = get_journal_path(root, manifest.generation).parent
            raise LAA3DError(f"{directory} is corrupt: {error}. Copy or import the dataset again.") from error
        edited_store.mapped_buffers, edited_store.base_store, edited_store.edits = store.mapped_buffers, store, edits
        store = edited_store
    store.journal_bytes = end_offset
    store.reopen = partial(load_store_at, root, manifest, end_offset)
    return store
