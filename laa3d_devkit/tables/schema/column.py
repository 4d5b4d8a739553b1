"""Declaration of a stored field. Storage, validation and the schema page are derived from these declarations."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from laa3d_devkit.utils.typing import AnyArray, BoolArray

ColumnType = Literal["text", "integer", "number", "flag", "vector", "reference", "tags", "points"]
Rule = Literal["", "positive", "not negative", "from 0 to 1", "a rotation"]

DEFAULT_CATEGORIES = ("MAV", "eVTOL", "Helicopter")

_ARROW_TYPES = {
    "text": pa.string(),
    "integer": pa.int64(),
    "number": pa.float64(),
    "flag": pa.bool_(),
    "reference": pa.int64(),
    "tags": pa.map_(pa.string(), pa.string()),
    "points": pa.map_(pa.string(), pa.list_(pa.float64())),
}


@dataclass(frozen=True)
class Column:
    """The type, unit and constraints of one stored field."""

    logical_type: ColumnType
    description: str
    unit: str = ""
    nullable: bool = True
    rule: Rule = ""
    """A constraint besides being finite. For "a rotation", the last four parts are a quaternion."""
    parts: tuple[str, ...] = ()
    """A vector's components, which are columns of their own in flat tables."""
    refers_to: str = ""
    """For a reference: the table that it indexes."""

    @property
    def type(self) -> Any:
        """The Arrow type."""
        return (
            pa.list_(pa.float64(), len(self.parts))
            if self.logical_type == "vector"
            else _ARROW_TYPES[self.logical_type]
        )

    @property
    def is_numeric(self) -> bool:
        """Whether the field converts to a numeric or boolean NumPy array."""
        return self.logical_type not in ("text", "tags", "points")

    @property
    def constraint_description(self) -> str:
        """The constraint, formatted for error messages."""
        if self.rule == "a rotation":
            return "finite, with a quaternion that is not zero"
        return f"finite and {self.rule}" if self.rule else "finite"

    def find_invalid_rows(self, values: AnyArray, is_present: BoolArray) -> BoolArray:
        """Return an (N,) mask of the rows of `values` that violate the constraints. `is_present` is False for nulls."""
        is_valid = np.isfinite(values)
        if self.rule == "positive":
            is_valid &= values > 0
        elif self.rule == "not negative":
            is_valid &= values >= 0
        elif self.rule == "from 0 to 1":
            is_valid &= (values >= 0) & (values <= 1)
        if is_valid.ndim > 1:
            is_valid = np.ones(len(is_valid), bool) if is_valid.all() else np.asarray(is_valid.all(axis=1))
        if self.rule == "a rotation":
            squared_norm = np.einsum("ij,ij->i", values[:, -4:], values[:, -4:])
            is_valid &= (squared_norm > 1e-12) & (squared_norm < 1e300)
        return np.asarray(~is_valid & is_present if self.nullable else ~(is_valid & is_present))
