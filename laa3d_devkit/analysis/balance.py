"""Distribution differences and data leakage between a dataset's splits."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations
from typing import Any

import numpy as np

from laa3d_devkit.analysis.attributes import AttributeColumns, get_attributes
from laa3d_devkit.analysis.distribution import BinnedAttribute, Distribution
from laa3d_devkit.analysis.source_groups import group_sequences_by_source
from laa3d_devkit.dataset import BaseDataset
from laa3d_devkit.errors import LAA3DError
from laa3d_devkit.utils.text import format_count, format_list
from laa3d_devkit.utils.text_table import TabularResult, TextTable, nan_to_none
from laa3d_devkit.utils.typing import IntArray

DEFAULT_BALANCE_ATTRIBUTES = ("category", "background", "length", "range_m")
_MAX_OVERLAP_WARNINGS = 6


@dataclass(frozen=True)
class Overlap:
    """Two splits that contain frames of the same sequences, or of sequences with the same source."""

    splits: tuple[str, str]
    sequences: list[str]
    frames: int
    """Number of frames in both splits."""
    related_sequences: list[str] = field(default_factory=list)
    """Sequences in one of the splits that share a video or an image file with a sequence in the other."""

    def __str__(self) -> str:
        parts = []
        if self.sequences:
            frames = f" and {format_count(self.frames, 'frame')}" if self.frames else ""
            parts.append(f"{format_count(len(self.sequences), 'sequence')} ({format_list(self.sequences, 3)}){frames}")
        if self.related_sequences:
            parts.append(f"a source video or image file (in the sequences {format_list(self.related_sequences, 4)})")
        return f"The splits {self.splits[0]} and {self.splits[1]} share {', and '.join(parts)}."


@dataclass(frozen=True, eq=False, repr=False)
class Balance(TabularResult):
    """The size of each split, and the difference of its attribute distributions from the entire dataset's."""

    sizes: dict[str, dict[str, int]]
    """The sequences, frames and annotations of each split."""
    frames: int
    """Frame count of the entire dataset, including frames in no split."""
    distributions: dict[str, Distribution]
    """By attribute, with a group for each split."""
    gaps: dict[str, dict[str, float | None]]
    """By attribute and split, in percentage points: see `Distribution.gaps`."""
    overlaps: list[Overlap]

    def only(self, names: Iterable[str]) -> Balance:
        """Return the balance restricted to the attributes `names`; unavailable attributes are skipped."""
        selected = {name: self.distributions[name] for name in names if name in self.distributions}
        return replace(self, distributions=selected, gaps={name: self.gaps[name] for name in selected})

    @property
    def worst_gap(self) -> float:
        """The largest of `gaps`."""
        return max((gap or 0.0 for gaps in self.gaps.values() for gap in gaps.values()), default=0.0)

    @property
    def warnings(self) -> list[str]:
        """Warnings about data leakage between splits and about classes missing from a split."""
        messages = [str(overlap) for overlap in self.overlaps[:_MAX_OVERLAP_WARNINGS]]
        if len(self.overlaps) > _MAX_OVERLAP_WARNINGS:
            messages.append(f"So do {format_count(len(self.overlaps) - _MAX_OVERLAP_WARNINGS, 'more pair')}.")
        if messages:
            messages.append(
                "Frames of one source look alike, so training on one such split inflates the other's score."
            )
        if (classes := self.distributions.get("category")) is not None:
            for split, counts in zip(classes.groups, classes.counts, strict=True):
                if not counts.all():
                    missing_classes = [name for name, count in zip(classes.names, counts, strict=True) if not count]
                    messages.append(f"The split {split} has no {format_list(missing_classes, 5)}.")
        return messages

    def _build_tables(self) -> list[TextTable]:
        rows = [
            [name, *size.values(), 100 * size["frames"] / (self.frames or 1), *(g[name] for g in self.gaps.values())]
            for name, size in self.sizes.items()
        ]
        titles = [distribution.attribute.title for distribution in self.distributions.values()]
        header = ["split", "sequences", "frames", "annotations", "% of frames", *titles]
        notes = ["Under each attribute: the largest gap to the full dataset's distribution, in percentage points."]
        return [TextTable(header, rows, notes=[*notes[: len(titles)], *self.warnings])]

    def to_dict(self) -> dict[str, Any]:
        return {
            "splits": self.sizes,
            "gaps": self.gaps,
            "overlaps": [vars(overlap) | {"splits": list(overlap.splits)} for overlap in self.overlaps],
            "warnings": self.warnings,
            "distributions": {name: distribution.to_dict() for name, distribution in self.distributions.items()},
        }


def compute_balance(
    columns: AttributeColumns, binned: Iterable[BinnedAttribute], splits: Mapping[str, IntArray]
) -> Balance:
    """Compare the distributions of `binned` between splits.

    Args:
        columns: Attribute values of the selection. Frames outside it are ignored.
        binned: The attributes to compare.
        splits: Ascending frame indices of the store, by split name.
    """
    selection, store = columns.selection, columns.selection.store
    frames_by_split = {name: frames[selection.frame_mask[frames]] for name, frames in splits.items()}
    frames_by_split = {
        name: frames for name, frames in frames_by_split.items() if len(frames) or selection.is_unfiltered("frame")
    }
    rows: dict[str, dict[str, IntArray]] = {"frame": {}, "annotation": {}}
    for name, frames in frames_by_split.items():
        in_split = np.zeros(store.row_counts["frame"], bool)
        in_split[frames] = True
        for table in rows:
            rows[table][name] = np.flatnonzero(in_split[columns.get_frame_indices(table)])
    sequences = {
        name: np.unique(store.get_column("frame", "sequence")[frames]) for name, frames in frames_by_split.items()
    }
    sizes = {
        name: {"sequences": len(sequences[name])} | {f"{table}s": len(rows[table][name]) for table in rows}
        for name in frames_by_split
    }
    distributions, gaps = {}, {}
    for item in binned:
        distribution = distributions[item.attribute.name] = item.compute_distribution(rows[item.attribute.table])
        total_counts = item.compute_distribution({"": slice(None)}).total
        gaps[item.attribute.name] = dict(
            zip(frames_by_split, map(nan_to_none, distribution.gaps(total_counts)), strict=True)
        )
    overlaps, groups = [], group_sequences_by_source(store) if len(frames_by_split) > 1 else np.arange(0)
    for a, b in combinations(frames_by_split, 2):
        if len(shared_groups := np.intersect1d(groups[sequences[a]], groups[sequences[b]])):
            shared = np.intersect1d(sequences[a], sequences[b], assume_unique=True)
            unshared = np.setxor1d(sequences[a], sequences[b], assume_unique=True)
            related = unshared[np.isin(groups[unshared], shared_groups)]
            shared_frame_count = len(np.intersect1d(frames_by_split[a], frames_by_split[b], assume_unique=True))
            shared_names, related_names = (
                store.get_python_values("sequence", "name", item) for item in (shared, related)
            )
            overlaps.append(Overlap((a, b), shared_names, shared_frame_count, related_names))
    return Balance(sizes, selection.count_rows("frame"), distributions, gaps, overlaps)


def bin_attributes(columns: AttributeColumns, names: str | Iterable[str]) -> list[BinnedAttribute]:
    """Bin the attributes `names` of `columns`, omitting those without any value."""
    return [
        binned for attribute in get_attributes(names) if (binned := BinnedAttribute.from_columns(attribute, columns))
    ]


def split_balance(ds: BaseDataset, attributes: Sequence[str] = DEFAULT_BALANCE_ATTRIBUTES) -> Balance:
    """Compare the existing splits of `ds` in size and in the distributions of `attributes`."""
    if not ds.splits:
        raise LAA3DError(f"{ds.root} has no splits. `laa3d split` makes them.")
    columns = AttributeColumns(ds.selection)
    return compute_balance(columns, bin_attributes(columns, attributes), ds.selection.store.splits)
