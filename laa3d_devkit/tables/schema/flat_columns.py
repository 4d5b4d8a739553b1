"""The box table's columns, derived from the schema: one flat column per component of each field."""

from __future__ import annotations

from laa3d_devkit.tables.schema.column import Column
from laa3d_devkit.tables.schema.records import SCHEMA

_RENAMED_COLUMNS = {
    ("sequence", "name"): "sequence",
    ("sequence", "source_id"): "sequence_source_id",
    ("frame", "number"): "frame",
}

FLAT_COLUMNS: dict[str, dict[str, tuple[str, ...]]] = {
    table: {
        name: column.parts or (_RENAMED_COLUMNS.get((table, name), name),)
        for name, column in SCHEMA[table].items()
        if column.refers_to in ("", "category", "aircraft_type")
    }
    for table in ("sequence", "frame", "annotation")
}
"""For each table and field, its columns in the box table."""

COLUMN_TYPES: dict[str, str] = {
    flat: "text" if SCHEMA[table][name].refers_to else SCHEMA[table][name].logical_type
    for table, fields in FLAT_COLUMNS.items()
    for name, flats in fields.items()
    for flat in flats
} | {
    "frame": "id",
    "track_id": "text",
    "split": "text",
    "score": "number",
    "range_std_m": "number",
    "step": "integer",
    "token": "text",
}
"""The logical type of each box table column. An "id" is an integer or a string."""

SCORE_COLUMN = Column("number", "Confidence; higher is more confident", nullable=False)
RANGE_STD_COLUMN = Column("number", "Standard deviation of the range", unit="m", rule="not negative")

SPLIT_SEPARATOR = "|"
"""Joins the names of a frame's splits in one cell."""
