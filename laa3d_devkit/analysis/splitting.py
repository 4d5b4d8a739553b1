"""Assign entire sequences to splits with balanced sizes and attribute distributions."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from laa3d_devkit.analysis.attributes import ATTRIBUTES, AttributeColumns
from laa3d_devkit.analysis.balance import DEFAULT_BALANCE_ATTRIBUTES, Balance, bin_attributes, compute_balance
from laa3d_devkit.analysis.distribution import BinnedAttribute
from laa3d_devkit.analysis.partition import partition
from laa3d_devkit.analysis.source_groups import group_sequences_by_source
from laa3d_devkit.dataset import BaseDataset
from laa3d_devkit.errors import LAA3DError, log_warning
from laa3d_devkit.tables.schema.flat_columns import SPLIT_SEPARATOR
from laa3d_devkit.tables.storage.label_tables import Labels, read_labels
from laa3d_devkit.tables.storage.manifest import is_dataset
from laa3d_devkit.tables.storage.store import Store
from laa3d_devkit.tables.writer import rewrite_dataset
from laa3d_devkit.utils.files import resolve_path
from laa3d_devkit.utils.text import format_count, format_list
from laa3d_devkit.utils.text_table import TabularResult, TextTable
from laa3d_devkit.utils.typing import FloatArray, IntArray, PathLike

DEFAULT_SHARES = {"train": 60.0, "val": 20.0, "test": 20.0}

_QUANTILE_COUNT = 48
_MAX_CATEGORIES = 200  # Rarer values are merged, which bounds memory use.
# Relative to 1 for categorical attributes. Split size has priority, and numeric attributes are hardest to balance.
_SIZE_WEIGHT = 3.0
_NUMERIC_WEIGHT = 5.0


@dataclass(frozen=True, eq=False, repr=False)
class NewSplits(TabularResult):
    """The splits that `split_dataset` chose."""

    sequences: dict[str, list[str]]
    """The names of each split's sequences."""
    balance: Balance
    seed: int
    stored: bool
    notes: list[str]

    def _build_tables(self) -> list[TextTable]:
        (listing,) = self.balance._build_tables()
        title = (
            f"{'Stored these' if self.stored else 'A dry run, which stored none of these'} splits (seed {self.seed})"
        )
        return [replace(listing, title=title, notes=[*listing.notes, *self.notes])]

    def to_dict(self) -> dict[str, Any]:
        summary = {"seed": self.seed, "stored": self.stored, "notes": self.notes}
        return summary | self.balance.to_dict() | {"sequences": self.sequences}


def split_dataset(
    root: PathLike,
    *,
    seed: int = 0,
    shares: Mapping[str, float] = DEFAULT_SHARES,
    balance: Sequence[str] = DEFAULT_BALANCE_ATTRIBUTES,
    dry_run: bool = False,
    force: bool = False,
) -> NewSplits:
    """Assign the sequences of a dataset to balanced (stratified) splits.

    Sequences that share a source video or an image file are assigned to the same split.

    Args:
        root: Dataset directory.
        seed: Random seed of the search.
        shares: Relative frame count by split name, in any unit.
        balance: Attributes whose distributions should match across the splits.
        dry_run: Compute the splits without storing them.
        force: Replace all existing splits.
    """
    fractions, ds = _normalize_shares(shares), BaseDataset(root)
    if not isinstance(seed, int | np.integer) or seed < 0:
        raise LAA3DError(f"seed (--seed) must be an integer >= 0, got {seed!r}.")
    store, columns = ds.selection.store, AttributeColumns(ds.selection)
    binned = bin_attributes(columns, balance)
    for warning in compute_balance(columns, [], store.splits).warnings:
        log_warning(warning)
    if not dry_run:
        _check_can_store(resolve_path(root), ds, force=force)
    sequence_indices = np.unique(columns.get_sequence_indices("frame"))
    if len(sequence_indices) < len(shares):
        raise LAA3DError(
            f"{root} has {format_count(len(sequence_indices), 'sequence')}, too few for {len(shares)} splits. "
            "Add sequences, or ask for fewer splits with --shares (shares=)."
        )
    _, sources = np.unique(group_sequences_by_source(store)[sequence_indices], return_inverse=True)
    if (source_count := int(sources.max()) + 1) < len(shares):
        raise LAA3DError(
            f"The {len(sequence_indices):,} sequences of {root} have {format_count(source_count, 'source')}, "
            f"too few for {len(shares)} splits: sequences that share a video or an image file stay in one split. "
            "Add videos, or ask for fewer splits with --shares (shares=)."
        )
    vectors = np.hstack(
        [_compute_size_features(columns), *(_compute_distribution_features(columns, attribute) for attribute in binned)]
    )[sequence_indices]
    groups = np.full(store.row_counts["sequence"], -1)
    source_vectors = np.zeros((source_count, vectors.shape[1]))
    np.add.at(source_vectors, sources, vectors)
    groups[sequence_indices] = partition(source_vectors, fractions, np.random.default_rng(seed))[sources]
    frame_groups = groups[columns.get_sequence_indices("frame")]
    splits = {name: np.flatnonzero(frame_groups == group) for group, name in enumerate(shares)}
    if not dry_run:
        _store_splits(store, splits)
    names = store.get_column("sequence", "name")[:-1]
    sequences = {name: names[groups == group].tolist() for group, name in enumerate(shares)}
    final_balance = compute_balance(columns, binned, splits)
    requested_names = [balance] if isinstance(balance, str) else balance
    missing_titles = [ATTRIBUTES[name].title for name in requested_names if name not in final_balance.gaps]
    notes = [f"Unknown throughout, and so not balanced: {format_list(missing_titles)}."] if missing_titles else []
    return NewSplits(sequences, final_balance, int(seed), not dry_run, notes)


def _normalize_shares(shares: Mapping[str, float]) -> FloatArray:
    if len(shares) < 2:
        raise LAA3DError(f"shares (--shares) must name two splits or more, such as train=80,val=20, got {shares!r}.")
    for name, share in shares.items():
        if not isinstance(name, str) or not name or name != name.strip() or SPLIT_SEPARATOR in name:
            raise LAA3DError(f"{name!r} cannot name a split. Use text without {SPLIT_SEPARATOR!r} or outer spaces.")
        if not isinstance(share, Real) or not 0 < share < math.inf:
            raise LAA3DError(f"The share of {name} must be a number above 0, got {share!r}.")
    if len({name.casefold() for name in shares}) < len(shares):
        raise LAA3DError(f"The splits {format_list(shares)} must differ in more than letter case. Rename one.")
    values = np.array(list(shares.values()), float)
    fractions = values / values.max() / (values / values.max()).sum()
    if fractions.min() < 1e-6:
        raise LAA3DError(f"The share of {list(shares)[fractions.argmin()]} is under a millionth. Raise it.")
    return fractions


def _check_can_store(root: Path, ds: BaseDataset, *, force: bool) -> None:
    if not is_dataset(root):
        raise LAA3DError(
            f"{root} is in the original LAA3D layout, which is read-only. Run `laa3d import laa3d` and split the copy."
        )
    if ds.splits and not force:
        raise LAA3DError(
            f"{root} has splits already ({format_list(ds.splits)}). Replace them all with --force (force=True), "
            "or see what it would do with --dry-run (dry_run=True)."
        )


def _store_splits(store: Store, splits: dict[str, IntArray]) -> None:
    """Store `splits`, preserving concurrent box edits. Fail if the frames or splits changed during the search."""

    def with_splits(current_store: Store) -> Labels:
        fields = (("sequence", "name"), ("frame", "sequence"), ("split", "name"), ("split", "frame"))
        if not all(current_store.get_arrow_column(*field).equals(store.get_arrow_column(*field)) for field in fields):
            raise LAA3DError(f"{store.root} was changed while it was being split. Split it again.")
        return replace(read_labels(current_store), splits=splits)

    rewrite_dataset(store.root, with_splits)


def _compute_size_features(columns: AttributeColumns) -> FloatArray:
    """Return (sequences, 3) weighted fractions of all frames, labeled frames and annotations."""
    store, frame_sequences = columns.selection.store, columns.get_sequence_indices("frame")
    sequence_indices = (
        frame_sequences,
        frame_sequences[store.get_column("frame", "labelled")],
        columns.get_sequence_indices("annotation"),
    )
    fractions = [
        np.bincount(indices, minlength=store.row_counts["sequence"]) / max(len(indices), 1)
        for indices in sequence_indices
    ]
    return _SIZE_WEIGHT * np.stack(fractions, axis=1) * (1, 1, 0.5)


def _compute_distribution_features(columns: AttributeColumns, binned: BinnedAttribute) -> FloatArray:
    """Return (sequences, bins) deviations from the overall distribution. A balanced split's rows sum to 0."""
    if binned.numbers is not None:  # Use quantile bins: histogram bins are too coarse in dense ranges.
        is_valid = binned.codes >= 0
        edges = np.sort(binned.numbers[is_valid])[np.linspace(0, is_valid.sum() - 1, _QUANTILE_COUNT + 1).astype(int)]
        codes = np.where(is_valid, edges[1:-1].searchsorted(binned.numbers, "right"), -1)
        binned = replace(binned, codes=codes, edges=edges)
    elif binned.bin_count > _MAX_CATEGORIES:
        binned = replace(
            binned, codes=np.minimum(binned.codes, _MAX_CATEGORIES - 1), names=binned.names[:_MAX_CATEGORIES]
        )
    counts = binned.count_by_group(
        columns.get_sequence_indices(binned.attribute.table), columns.selection.store.row_counts["sequence"]
    )[:, 1:]
    residuals = counts / counts.sum()
    overall_fractions = residuals.sum(axis=0)
    residuals -= residuals.sum(axis=1, keepdims=True) * overall_fractions
    if binned.edges is None:
        return residuals / np.sqrt(overall_fractions)  # Chi-squared weighting, so that rare classes are balanced too.
    # Use cumulative sums, so that values in adjacent bins compensate for each other.
    return (_NUMERIC_WEIGHT * residuals.cumsum(axis=1) * np.sqrt(overall_fractions))[:, overall_fractions > 0]
