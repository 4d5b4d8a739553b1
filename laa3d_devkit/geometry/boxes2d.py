"""Axis-aligned image boxes without a 3D position."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from laa3d_devkit.errors import LAA3DError
from laa3d_devkit.geometry.vectors import as_vectors, copy_read_only
from laa3d_devkit.utils.arrays import find_first_true, tensor_to_numpy
from laa3d_devkit.utils.text import format_count
from laa3d_devkit.utils.text_table import TextTable
from laa3d_devkit.utils.typing import AnyArray, FloatArray

_OPTIONAL_FIELDS = {"category": object, "score": float, "track_id": object, "aircraft_type": object, "token": object}


@dataclass(frozen=True, init=False, eq=False, repr=False)
class Boxes2D:
    """A batch of N 2D boxes."""

    box2d: FloatArray
    """(N, 4): x1, y1, x2, y2 in pixels. NaN for the projection of a 3D box that is outside the image."""
    category: AnyArray | None = None
    score: FloatArray | None = None
    track_id: AnyArray | None = None
    aircraft_type: AnyArray | None = None
    token: AnyArray | None = None

    def __init__(
        self,
        box2d: ArrayLike,
        *,
        category: ArrayLike | None = None,
        score: ArrayLike | None = None,
        track_id: ArrayLike | None = None,
        aircraft_type: ArrayLike | None = None,
        token: ArrayLike | None = None,
    ) -> None:
        """Create a batch. Every argument but `box2d` may be one value for all boxes.

        Args:
            box2d: (N, 4) x1, y1, x2, y2 in pixels, with x1 < x2 and y1 < y2.
            category: (N,) class names.
            score: (N,) confidence scores.
            track_id: (N,) track ids.
            aircraft_type: (N,) aircraft type names.
            token: (N,) annotation tokens.
        """
        bounds = vars(self)["box2d"] = copy_read_only(as_vectors(box2d, 4, "2D boxes").reshape(-1, 4))
        is_valid = np.isfinite(bounds).all(axis=1) & (bounds[:, 2:] > bounds[:, :2]).all(axis=1)
        if (row := find_first_true(~is_valid)) is not None:
            raise LAA3DError(f"box2d[{row}] is {bounds[row].tolist()}, but must be finite, with x1 < x2 and y1 < y2.")
        optional_values = (category, score, track_id, aircraft_type, token)
        for (name, dtype), values in zip(_OPTIONAL_FIELDS.items(), optional_values, strict=True):
            if values is not None:
                column = np.asarray(tensor_to_numpy(values), dtype=dtype)
                if column.shape not in ((), (len(bounds),)):
                    raise LAA3DError(f"{name} has the shape {column.shape}, but these boxes need ({len(bounds)},).")
                vars(self)[name] = copy_read_only(np.broadcast_to(column, len(bounds)))

    @classmethod
    def unchecked(cls, **columns: AnyArray | None) -> Boxes2D:
        """Wrap valid `columns` without validating or copying them."""
        boxes = object.__new__(cls)
        vars(boxes).update({name: column for name, column in columns.items() if column is not None})
        return boxes

    @property
    def size_px(self) -> FloatArray:
        """(N,) the longer side of each box."""
        return np.asarray((self.box2d[:, 2:] - self.box2d[:, :2]).max(axis=1))

    def __len__(self) -> int:
        return len(self.box2d)

    def __getitem__(self, rows: Any) -> Boxes2D:
        """Return the boxes at `rows`: a mask, indices or a slice. An integer gives a batch of one."""
        indexer = [rows] if isinstance(rows, int | np.integer) else rows
        return self.unchecked(**{name: column[indexer] for name, column in vars(self).items()})

    def _build_table(self) -> TextTable:
        names = [name for name in _OPTIONAL_FIELDS if name in vars(self)]
        rows = [
            [*self.box2d[row].tolist(), *(vars(self)[name][row] for name in names)] for row in range(len(self))[:20]
        ]
        return TextTable(["x1", "y1", "x2", "y2", *names], rows, format_count(len(self), "2D box", "2D boxes"))

    def __repr__(self) -> str:
        return repr(self._build_table())

    def _repr_html_(self) -> str:
        return self._build_table()._repr_html_()
