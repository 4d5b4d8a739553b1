"""The domain gap between two sources, such as simulated and real, in image statistics and label distributions."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from laa3d_devkit.analysis.attributes import ATTRIBUTES, AttributeColumns
from laa3d_devkit.analysis.distribution import BinnedAttribute, Distribution
from laa3d_devkit.analysis.domains import (
    MEASURES,
    Domain,
    Source,
    get_source_name,
    list_media_files,
    open_source,
    sample_domain,
)
from laa3d_devkit.analysis.footage_labels import MediaLabels
from laa3d_devkit.analysis.image_statistics import FREQUENCIES, GRAY_EDGES, TILE_PX
from laa3d_devkit.dataset import BaseDataset
from laa3d_devkit.errors import LAA3DError
from laa3d_devkit.utils.text import format_list
from laa3d_devkit.utils.text_table import TabularResult, TextTable, nan_to_none
from laa3d_devkit.utils.typing import FloatArray

NO_LABELS_NOTE = (
    "No labels are compared: that takes a dataset, NAME_boxes.csv beside a video, or YOLO's files on each side."
)

_MIN_RELIABLE_IMAGES = 30


@dataclass(frozen=True, eq=False, repr=False)
class Gap(TabularResult):
    """Differences between two domains. A gap ranges from 0 (identical distributions) to 100 (disjoint)."""

    a: Domain
    b: Domain
    height_px: int | None
    distributions: dict[str, Distribution]
    """Histograms with one group per domain, for the attributes that both have."""
    typical: dict[str, list[float | str]]
    """Each domain's median or mode, for the same attributes."""

    @property
    def has_images(self) -> bool:
        """Whether both domains have images."""
        return bool(self.a.image_statistics and self.b.image_statistics)

    @property
    def image_gaps(self) -> dict[str, float | None]:
        """The Kolmogorov-Smirnov distance of each image statistic, in percentage points."""
        measures = MEASURES if self.has_images else ()
        return {
            name: nan_to_none(_compute_ks_distance(self.a.get_values(name), self.b.get_values(name)))
            for name in measures
        }

    @property
    def label_gaps(self) -> dict[str, float]:
        """For each attribute, in percentage points: see `Distribution.gaps`."""
        return {
            name: float(distribution.gaps(distribution.counts[1])[0])
            for name, distribution in self.distributions.items()
        }

    @property
    def notes(self) -> list[str]:
        """Notes on what was not compared and on confounding differences."""
        domains = (self.a, self.b)
        if not self.has_images:
            return [
                f"{domain.name} has no images on disk, so none are compared."
                for domain in domains
                if not domain.image_statistics
            ]
        notes = [
            f"{domain}{', too few to rely on' if len(domain.image_statistics) < _MIN_RELIABLE_IMAGES else ''}."
            for domain in domains
        ]
        if self.a.sizes.keys() != self.b.sizes.keys():
            notes.append(
                f"Shrinking to a height of {self.height_px} px takes more noise from the larger images."
                if self.height_px
                else "The sizes differ. No image was resampled, and noise and spectrum are per pixel."
            )
        if self.a.file_types.keys() != self.b.file_types.keys():
            notes.append("The kinds of file differ, and compression alone changes noise and detail.")
        return notes if self.distributions else [*notes, NO_LABELS_NOTE]

    def _build_tables(self) -> list[TextTable]:
        names, tables = [self.a.name, self.b.name], []
        if self.has_images:
            rows = [
                [name, _format_quartiles(self.a, name), _format_quartiles(self.b, name), gap]
                for name, gap in self.image_gaps.items()
            ]
            title = "Images: the median (and quartiles), in grey levels but for the slope"
            tables.append(TextTable(["measure", *names, "gap"], rows, title, self.notes))
        if self.distributions:
            rows = [
                [ATTRIBUTES[name].label, *(f"{v:.2f}" if isinstance(v, float) else v for v in self.typical[name]), gap]
                for name, gap in self.label_gaps.items()
            ]
            title = "Labels: the median, or the commonest"
            tables.append(TextTable(["attribute", *names, "gap"], rows, title, () if tables else self.notes))
        return tables

    def to_dict(self) -> dict[str, Any]:
        return {
            "a": self.a.to_dict(),
            "b": self.b.to_dict(),
            "height_px": self.height_px,
            "grey_edges": GRAY_EDGES.tolist(),
            "frequencies": FREQUENCIES.tolist(),
            "image_gaps": self.image_gaps,
            "label_gaps": self.label_gaps,
            "typical": self.typical,
            "distributions": {name: distribution.to_dict() for name, distribution in self.distributions.items()},
            "notes": self.notes,
        }


def domain_gap(
    a: Source, b: Source, *, images: int = 200, height_px: int | None = None, names: Sequence[str] | None = None
) -> Gap:
    """Compare the image statistics and label distributions of two domains.

    Args:
        a: A dataset, a selection, a directory of images or videos, or a video.
        b: The second domain, of any of the same types.
        images: Number of images to sample per domain.
        height_px: Downscale all images to this height first. By default they are measured at native resolution.
        names: Two display names for tables and plots.
    """
    if not isinstance(images, int) or images < 1:
        raise LAA3DError(f"images (--images) must be an integer >= 1, got {images!r}.")
    if height_px is not None and (not isinstance(height_px, int) or height_px < TILE_PX):
        raise LAA3DError(f"height_px (--height) must be an integer >= {TILE_PX}, got {height_px!r}.")
    sources = open_source(a), open_source(b)
    display_names = [get_source_name(source) for source in sources] if names is None else [str(name) for name in names]
    if len(display_names) != 2 or isinstance(names, str):
        raise LAA3DError(f"names (--names) must be two names, one per domain, got {names!r}.")
    if display_names[0] == display_names[1]:
        display_names = [f"A: {display_names[0]}", f"B: {display_names[1]}"]
    domains = [
        sample_domain(source, name, images, height_px) for source, name in zip(sources, display_names, strict=True)
    ]
    gap = Gap(domains[0], domains[1], height_px, *_compare_labels(sources, display_names))
    if not gap.has_images and not gap.distributions:
        raise LAA3DError(
            f"There is nothing to compare: "
            f"{format_list(domain.name for domain in domains if not domain.image_statistics)} "
            "has no images on disk, and the two share no labels. "
            "If its images have moved, open it with LAA3D(root, image_root=)."
        )
    return gap


def _compare_labels(
    sources: Sequence[BaseDataset | Path], names: list[str]
) -> tuple[dict[str, Distribution], dict[str, list[float | str]]]:
    columns = [
        AttributeColumns(source.selection)
        if not isinstance(source, Path)
        else MediaLabels.from_media_files(list_media_files(source))
        for source in sources
    ]
    distributions: dict[str, Distribution] = {}
    typical: dict[str, list[float | str]] = {}
    for name, attribute in ATTRIBUTES.items():
        if not all(labels.count(attribute.table) for labels in columns):
            continue
        first_count = columns[0].count(attribute.table)
        rows_by_domain = {names[0]: slice(first_count), names[1]: slice(first_count, None)}
        if (binned := BinnedAttribute.from_columns(attribute, *columns)) and (
            distribution := binned.compute_distribution(rows_by_domain)
        ).counts.any(axis=1).all():
            distributions[name] = distribution
            if distribution.edges is None:
                typical[name] = [distribution.names[index] for index in distribution.counts.argmax(axis=1)]
            else:
                typical[name] = [binned.summarize_values(rows)["median"] for rows in rows_by_domain.values()]
    return distributions, typical


def _compute_ks_distance(a: FloatArray, b: FloatArray) -> float:
    """Return the Kolmogorov-Smirnov distance between samples `a` and `b`, in percentage points."""
    a, b = np.sort(a[~np.isnan(a)]), np.sort(b[~np.isnan(b)])
    if not (len(a) and len(b)):
        return np.nan
    pooled = np.concatenate([a, b])
    return float(
        100 * np.abs(a.searchsorted(pooled, "right") / len(a) - b.searchsorted(pooled, "right") / len(b)).max()
    )


def _format_quartiles(domain: Domain, measure: str) -> str:
    low, median, high = domain.compute_quartiles(measure)
    digits = 0 if measure in ("brightness", "contrast") else 2
    return "-" if np.isnan(median) else f"{median:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"
