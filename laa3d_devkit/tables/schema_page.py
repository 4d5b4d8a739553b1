"""Generate docs/schema.md from the declarations in `schema/records.py`."""

from __future__ import annotations

import inspect
from dataclasses import Field, fields
from typing import Any

from laa3d_devkit.tables.schema.records import RECORD_CLASSES

_INTRODUCTION = """# Schema

A dataset has seven tables. Each record also has a `token`, which is derived and not stored. A field that may be
unknown is `None` in a record and null in a column. A derived field follows the selection: `next` skips what is
not selected. [Conventions](conventions.md) defines the frames and units.
An annotation in the [journal of edits](labeling.md#the-journal) has the same fields as in its table.
"""


def format_schema_page() -> str:
    """Return the page as Markdown."""
    lines = [_INTRODUCTION]
    for table, record in RECORD_CLASSES.items():
        lines += [f"## {table}\n", f"{inspect.getdoc(record)}\n", "| field | type | unit | may be unknown | meaning |"]
        lines += [
            "|---|---|---|---|---|",
            *(_format_field_row(field) for field in fields(record) if field.metadata),
            "",
        ]
    return "\n".join(lines)


def _format_field_row(field: Field[Any]) -> str:
    column, description = field.metadata.get("column"), field.metadata["about"]
    if column is None:
        return f"| `{field.name}` | derived | | | {description} |"
    type_name = ", ".join(column.parts) or (f"{column.refers_to} token" if column.refers_to else column.logical_type)
    rule = f"; {column.rule}" if column.rule and not column.parts else ""
    return (
        f"| `{field.name}` | {type_name}{rule} | {column.unit} | {'yes' if column.nullable else ''} | {description} |"
    )


if __name__ == "__main__":
    print(format_schema_page(), end="")
