"""Cache the last results file of each dataset until the file changes."""

from __future__ import annotations

import hashlib
import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from laa3d_devkit.dataset import BaseDataset
from laa3d_devkit.errors import LAA3DError
from laa3d_devkit.tables.results import Results
from laa3d_devkit.utils.files import get_file_signature, resolve_path

_CLOCK_TICK_NS = 2_000_000_000  # Coarsest timestamp resolution; a rewrite within it may keep the mtime.


@dataclass(frozen=True)
class _CacheEntry:
    results: Results
    state: object
    """The format, and each file's name, size and times."""
    digest: bytes | None
    """The content hash, while the files are too recent for their timestamps to reveal a change."""


_ENTRY_BY_DATASET: WeakKeyDictionary[BaseDataset, _CacheEntry] = WeakKeyDictionary()


def read_cached_results(dataset: BaseDataset, source: Any, format: str) -> Results:
    """Return `dataset.read_results(source, format)`, cached while the file or directory is unchanged."""
    if isinstance(source, Results) and source.selection is dataset.selection:
        return source
    if not isinstance(source, str | os.PathLike):
        return dataset.read_results(source, format)  # Changes to an in-memory table cannot be detected.
    entry, path, now_ns = _ENTRY_BY_DATASET.get(dataset), resolve_path(source), time.time_ns()
    try:
        files = sorted(child for child in path.rglob("*") if child.is_file()) if path.is_dir() else [path]
        signatures = [get_file_signature(file) for file in files]
        state = format, path, files, signatures
        if entry and entry.state == state and entry.digest is None:
            return entry.results
        is_recent = any(now_ns - max(s.mtime_ns, s.ctime_ns) < _CLOCK_TICK_NS for s in signatures)
        digest = _hash_files(files) if is_recent or (entry and entry.state == state) else None
    except (OSError, LAA3DError):
        return dataset.read_results(source, format)  # The reader reports the error.
    results = (
        entry.results
        if entry and (entry.state, entry.digest) == (state, digest)
        else dataset.read_results(source, format)
    )
    _ENTRY_BY_DATASET[dataset] = _CacheEntry(results, state, digest if is_recent else None)
    return results


def _hash_files(files: list[Path]) -> bytes:
    digest = hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                digest.update(block)
    return digest.digest()
