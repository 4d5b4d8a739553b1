"""Dataset statistics: the distribution of each attribute, by class and by split."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from laa3d_devkit.analysis.attributes import ATTRIBUTES, AttributeColumns
from laa3d_devkit.analysis.balance import Balance, bin_attributes, compute_balance
from laa3d_devkit.analysis.distribution import Distribution
from laa3d_devkit.dataset import BaseDataset
from laa3d_devkit.errors import LAA3DError
from laa3d_devkit.utils.text import format_count, format_list
from laa3d_devkit.utils.text_table import TabularResult, TextTable

PER_SPLIT_ATTRIBUTES = ("category", "range_m", "length", "background", "weather", "time_of_day")
"""The attributes that tables and plots show for each split."""


@dataclass(frozen=True, eq=False, repr=False)
class Statistics(TabularResult):
    """Counts and distributions of a dataset. Attributes without any value are omitted."""

    name: str
    sizes: dict[str, int]
    """Sequences, frames, unlabelled frames and annotations."""
    distributions: dict[str, Distribution]
    """By attribute. Annotations have a group for each class, and frames the one group "all"."""
    spreads: dict[str, dict[str, float]]
    """The min, median and max of each numeric attribute."""
    balance: Balance | None
    """The same attributes by split, if there are splits."""
    categories: list[str]
    """All class names in dataset order, which determines their colors."""

    @property
    def title(self) -> str:
        """The name with the counts."""
        counts = (format_count(self.sizes[f"{table}s"], table) for table in ("sequence", "frame", "annotation"))
        return f"{self.name}: {', '.join(counts)}"

    def _build_tables(self) -> list[TextTable]:
        numeric_rows, categorical_rows = [], []
        for name, distribution in self.distributions.items():
            count_cells = [
                f"{distribution.attribute.table}s",
                int(distribution.total.sum()),
                int(distribution.unknown.sum()),
            ]
            if name in self.spreads:
                numeric_rows.append([distribution.attribute.label, *count_cells, *self.spreads[name].values()])
            else:
                percentages = (
                    f"{value_name} {fraction:.0%}"
                    for value_name, fraction in zip(
                        distribution.names, distribution.total / distribution.total.sum(), strict=True
                    )
                )
                categorical_rows.append([distribution.attribute.label, *count_cells, format_list(percentages, 4)])
        missing_titles = [attribute.title for name, attribute in ATTRIBUTES.items() if name not in self.distributions]
        notes = [f"Unknown throughout: {format_list(missing_titles, len(missing_titles))}."] if missing_titles else []
        header = ["attribute", "of", "known", "unknown"]
        tables = [
            TextTable([*header, "min", "median", "max"], numeric_rows, self.title),
            TextTable([*header, "shares"], categorical_rows, notes=notes),
        ]
        return tables + (self.balance.only(PER_SPLIT_ATTRIBUTES)._build_tables() if self.balance else [])

    def to_dict(self) -> dict[str, Any]:
        attributes = {
            name: distribution.to_dict() | self.spreads.get(name, {})
            for name, distribution in self.distributions.items()
        }
        return {
            "name": self.name,
            **self.sizes,
            "distributions": attributes,
            "balance": self.balance.to_dict() if self.balance else None,
        }


def format_dataset_name(ds: BaseDataset) -> str:
    """Return the directory name of `ds`, followed by its selection conditions."""
    return f"{ds.root.name} ({ds.selection})" if ds.selection.steps else ds.root.name


def dataset_statistics(ds: BaseDataset) -> Statistics:
    """Compute the statistics of the dataset or selection `ds` without reading any image."""
    selection, columns = ds.selection, AttributeColumns(ds.selection)
    if not selection.count_rows("frame"):
        raise LAA3DError(f"{format_dataset_name(ds)} has no frames to count. Choose another split or selection.")
    binned_attributes = bin_attributes(columns, ATTRIBUTES)
    distributions = {}
    for binned in binned_attributes:
        if binned.attribute.table == "annotation":
            classes = binned_attributes[0]  # The category, which is never missing.
            distribution = binned.make_distribution(
                classes.names, binned.count_by_group(classes.codes, classes.bin_count)
            )
        else:
            distribution = binned.compute_distribution({"all": slice(None)})
        distributions[binned.attribute.name] = distribution
    spreads = {
        binned.attribute.name: binned.summarize_values() for binned in binned_attributes if binned.edges is not None
    }
    balance = compute_balance(columns, binned_attributes, selection.store.splits)
    sizes = {f"{table}s": selection.count_rows(table) for table in ("sequence", "frame", "annotation")}
    sizes["unlabelled_frames"] = int(
        np.sum(~selection.store.get_column("frame", "labelled")[selection.get_row_indices("frame")])
    )
    return Statistics(
        format_dataset_name(ds), sizes, distributions, spreads, balance if balance.sizes else None, ds.categories
    )
