"""Histograms of one attribute for several groups, such as classes, splits or datasets."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from laa3d_devkit.analysis.attributes import Attribute, AttributeColumns
from laa3d_devkit.analysis.footage_labels import MediaLabels
from laa3d_devkit.utils.parallel import BLOCK_ROWS, make_block_slices
from laa3d_devkit.utils.text_table import TextTable
from laa3d_devkit.utils.typing import FloatArray, IntArray

Groups = Mapping[str, IntArray | slice]
"""The rows of each group. Groups may overlap."""


@dataclass(frozen=True, eq=False)
class BinnedAttribute:
    """The bin index of each row. Categorical bins are `names`; numeric bins lie between `edges`."""

    attribute: Attribute
    codes: IntArray
    """-1 where the value is unknown."""
    names: Sequence[str] = ()
    edges: FloatArray | None = None
    numbers: FloatArray | None = None
    open_ends: bool = False

    @classmethod
    def from_columns(cls, attribute: Attribute, *parts: AttributeColumns | MediaLabels) -> BinnedAttribute | None:
        """Concatenate the `attribute` values of `parts` and bin them jointly. Return None if no row has a value."""
        if attribute.compute_edges is None:
            codes, names = _merge_categories([part.get_categorical(attribute.name) for part in parts])
            return cls(attribute, codes, names) if names else None
        first, *remaining = (part.get_numeric(attribute.name) for part in parts)
        numbers = np.concatenate([first, *remaining]) if remaining else first
        is_valid = np.isfinite(numbers)
        if not is_valid.any():
            return None
        values = numbers if is_valid.all() else numbers[is_valid]
        edges = attribute.compute_edges(values)
        # For at most a few dozen edges, linear comparison is several times faster than binary search.
        codes = np.zeros(len(numbers), np.int8)
        for rows in make_block_slices(len(numbers), 4 * BLOCK_ROWS):
            for edge in edges[1:-1]:
                codes[rows] += (numbers[rows] >= edge).view(np.int8)
        codes[~is_valid] = -1
        return cls(attribute, codes, (), edges, numbers, bool(values.min() < edges[0] or values.max() > edges[-1]))

    @property
    def bin_count(self) -> int:
        """The number of bins."""
        return len(self.names) if self.edges is None else len(self.edges) - 1

    def count_by_group(self, group_indices: IntArray, group_count: int) -> IntArray:
        """Return (group_count, 1 + bin_count) row counts by `group_indices`. Column 0 counts missing values."""
        width = self.bin_count + 1
        return np.bincount(group_indices * np.int64(width) + self.codes + 1, minlength=group_count * width).reshape(
            group_count, width
        )

    def compute_distribution(self, groups: Groups) -> Distribution:
        """Return the histogram of each of `groups`."""
        counts = [np.bincount(self.codes[rows] + 1, minlength=self.bin_count + 1) for rows in groups.values()]
        return self.make_distribution(list(groups), np.array(counts, np.int64).reshape(len(groups), self.bin_count + 1))

    def make_distribution(self, groups: Sequence[str], counts: IntArray) -> Distribution:
        """Wrap `counts` from `count_by_group`, whose rows are named by `groups`."""
        return Distribution(self.attribute, groups, counts[:, 1:], counts[:, 0], self.names, self.edges, self.open_ends)

    def summarize_values(self, rows: IntArray | slice = slice(None)) -> dict[str, float]:
        """Return the min, median and max of the numeric values in `rows`; empty if there are none."""
        if self.numbers is None or not len(numbers := self.numbers[rows][self.codes[rows] >= 0]):
            return {}
        low, high = float(numbers.min()), float(numbers.max())
        return {"min": low, "median": float(np.median(numbers, overwrite_input=True)), "max": high}


def _merge_categories(parts: list[tuple[IntArray, list[str]]]) -> tuple[IntArray, list[str]]:
    """Concatenate categorical columns, merging names case-insensitively and sorting them by descending frequency."""
    name_by_key: dict[str, str] = {}
    totals: dict[str, int] = {}
    for codes, names in parts:
        for name, count in zip(names, np.bincount(codes + 1, minlength=len(names) + 1)[1:].tolist(), strict=True):
            name_by_key.setdefault(name.casefold(), name)
            totals[name.casefold()] = totals.get(name.casefold(), 0) + count
    used_keys = sorted((key for key in totals if totals[key]), key=lambda key: (-totals[key], key))
    code_by_key = {key: code for code, key in enumerate(used_keys)}
    recoded = [
        np.array([*(code_by_key.get(name.casefold(), -1) for name in names), -1], np.int32)[codes]
        for codes, names in parts
    ]
    return np.concatenate(recoded), [name_by_key[key] for key in used_keys]


@dataclass(frozen=True, eq=False, repr=False)
class Distribution:
    """Histograms of one attribute: the annotation or frame count per group and bin."""

    attribute: Attribute
    groups: Sequence[str]
    counts: IntArray
    """(groups, bins)."""
    unknown: IntArray
    """(groups,) count of rows without a value. They are excluded from `counts` and `percent`."""
    names: Sequence[str] = ()
    """The bins of a categorical attribute, by descending frequency."""
    edges: FloatArray | None = None
    """The bin edges of a numeric attribute. Bins include their lower edge, and the last also its upper edge."""
    open_ends: bool = False
    """Whether the first and last bins also count outliers beyond their edges."""

    @property
    def total(self) -> IntArray:
        """(bins,) counts summed over the groups."""
        return self.counts.sum(axis=0)

    @property
    def percent(self) -> FloatArray:
        """(groups, bins) percentages within each group; NaN for a group without values."""
        return _to_percent(self.counts)

    def gaps(self, reference: IntArray) -> FloatArray:
        """Return each group's largest difference from `reference`.

        Args:
            reference: (bins,) counts.

        Returns:
            (groups,) percentage points: the largest difference in one bin for a categorical attribute, and in the
            cumulative distribution for a numeric one.
        """
        differences = self.percent - _to_percent(reference)
        return np.abs(differences if self.edges is None else differences.cumsum(axis=1)).max(axis=1)

    def to_dict(self) -> dict[str, Any]:
        """Return the bins and counts as JSON-serializable values."""
        bins = {"names": list(self.names)} if self.edges is None else {"edges": self.edges.tolist()}
        return {
            "counted": f"{self.attribute.table}s",
            **bins,
            **({"open_ends": True} if self.open_ends else {}),
            "counts": dict(zip(self.groups, self.counts.tolist(), strict=True)),
            "unknown": dict(zip(self.groups, self.unknown.tolist(), strict=True)),
        }

    def _build_table(self) -> TextTable:
        labels = list(self.names)
        if self.edges is not None:
            labels = [f"{low:.4g} to {high:.4g}" for low, high in zip(self.edges, self.edges[1:], strict=False)]
            if self.open_ends:
                labels[0], labels[-1] = f"under {self.edges[1]:.4g}", f"from {self.edges[-2]:.4g}"
        rows = [[label, *counts] for label, counts in zip(labels, self.counts.T.tolist(), strict=True)]
        if self.unknown.any():
            rows.append(["(unknown)", *self.unknown.tolist()])
        return TextTable([self.attribute.label, *self.groups], rows, f"{self.attribute.table.capitalize()}s")

    def __repr__(self) -> str:
        return repr(self._build_table())

    def _repr_html_(self) -> str:
        return self._build_table()._repr_html_()


def _to_percent(counts: IntArray) -> FloatArray:
    totals = counts.sum(axis=-1, keepdims=True)
    return 100 * counts / np.where(totals, totals, np.nan)
