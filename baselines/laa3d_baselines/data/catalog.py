"""The classes and aircraft types that a model predicts."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import msgspec
import numpy as np

from laa3d_devkit import LAA3D, LAA3DError

Vector = tuple[float, float, float]


class CatalogType(msgspec.Struct, frozen=True):
    """An aircraft type of the training labels. The name None represents the boxes of a class that have no type."""

    category: str
    name: str | None
    size_m: Vector
    """Median length, width and height of the type's training boxes."""
    keypoints_body_m: dict[str, Vector] = {}


class Catalog(msgspec.Struct, frozen=True):
    """Classes and aircraft types of the training labels. Checkpoints store it, so inference needs no labels."""

    ranges_m: dict[str, float]
    """Maximum range of each class."""
    aircraft_types: tuple[CatalogType, ...] = ()

    @classmethod
    def from_dataset(cls, frames: LAA3D, ranges_m: Mapping[str, float]) -> Catalog:
        """Build the catalog of the classes in `ranges_m`, with the aircraft types that have boxes in `frames`."""
        group_columns, size_columns = ["category", "aircraft_type"], ["length", "width", "height"]
        boxes = frames.annotation.to_arrow().select(group_columns + size_columns).to_pandas()
        keypoints = {record.name: record.keypoints or {} for record in frames.aircraft_type}
        catalog_types = []
        for (category, name), size_m in boxes.groupby(group_columns, dropna=False, observed=True).median().iterrows():
            if category in ranges_m:
                points = {point: position_m.tolist() for point, position_m in keypoints.get(name, {}).items()}
                catalog_types.append(
                    CatalogType(category, name if isinstance(name, str) else None, size_m.tolist(), points)
                )
        return cls.from_data(cls(dict(ranges_m), tuple(catalog_types)).to_data())

    @classmethod
    def from_data(cls, data: Mapping[str, Any]) -> Catalog:
        """Deserialize the `data` field of a checkpoint."""
        if "ranges_m" not in data:
            raise LAA3DError("The checkpoint is a forecaster's. Pass a detector checkpoint.")
        return msgspec.convert(data, cls)

    def to_data(self) -> dict[str, Any]:
        """Serialize to built-in types."""
        return msgspec.to_builtins(self)

    def get_comparison_keys(self, *, include_types: bool) -> list[tuple[str, float | str | None]]:
        """Return (class, range) pairs, followed by (class, type name) pairs if `include_types` is True."""
        classes = [(name.casefold(), range_m) for name, range_m in self.ranges_m.items()]
        return [
            *classes,
            *(
                (aircraft_type.category.casefold(), aircraft_type.name)
                for aircraft_type in self.aircraft_types
                if include_types
            ),
        ]

    def add_types(self, others: Iterable[Catalog]) -> Catalog:
        """Return a copy that also has the aircraft types of `others`."""
        types = {(aircraft_type.category, aircraft_type.name): aircraft_type for aircraft_type in self.aircraft_types}
        for other in others:
            for aircraft_type in other.aircraft_types:
                types.setdefault((aircraft_type.category, aircraft_type.name), aircraft_type)
        return Catalog(self.ranges_m, tuple(types.values()))

    def merge_checkpoint_types(self, checkpoint_catalog: Catalog) -> Catalog:
        """Adopt the types of `checkpoint_catalog`, so that the checkpoint's type weights stay valid.

        Return `self` if the classes or ranges differ, or if this catalog has a type that the checkpoint does not.
        """
        current_types, checkpoint_types = (
            {
                (aircraft_type.category.casefold(), aircraft_type.name): aircraft_type
                for aircraft_type in catalog.aircraft_types
            }
            for catalog in (self, checkpoint_catalog)
        )
        if (
            dict(self.get_comparison_keys(include_types=False))
            != dict(checkpoint_catalog.get_comparison_keys(include_types=False))
            or current_types.keys() - checkpoint_types.keys()
        ):
            return self
        name_by_casefolded = {name.casefold(): name for name in self.ranges_m}
        types = (
            msgspec.structs.replace(aircraft_type, category=name_by_casefolded[name])
            for (name, _), aircraft_type in (checkpoint_types | current_types).items()
        )
        return Catalog(self.ranges_m, tuple(types))

    @property
    def categories(self) -> tuple[str, ...]:
        """The classes, in the order of a network's outputs."""
        return tuple(self.ranges_m)


class TypeColumns:
    """The aircraft types of a catalog as arrays, in the order of a network's outputs."""

    def __init__(self, catalog: Catalog) -> None:
        self.catalog_types = catalog.aircraft_types
        self.category = np.array([aircraft_type.category for aircraft_type in self.catalog_types], object)
        self.name = np.array([aircraft_type.name for aircraft_type in self.catalog_types], object)
        self.size_m = np.array([aircraft_type.size_m for aircraft_type in self.catalog_types]).reshape(-1, 3)
