"""Parse the `--where` option, and open the selection that it describes."""

from __future__ import annotations

import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import laa3d_devkit
from laa3d_devkit.errors import LAA3DError

if TYPE_CHECKING:
    from laa3d_devkit.tables.query.conditions import FilterCondition

_RANGE = re.compile(r"[-+\d.eE ]*\.\.[-+\d.eE ]*")
_BOOLEAN_BY_TEXT = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def open_selection(root: Path, split: str | None, where: list[str] | None, **options: Any) -> laa3d_devkit.LAA3D:
    """Open `split` of the dataset in `root` and apply the `where` conditions. `options` are passed to `LAA3D`."""
    conditions = [parse_condition(text) for text in where or ()]
    ds = laa3d_devkit.LAA3D(root, split, **options)
    return ds._from_selection(ds.selection.apply_steps(conditions)) if conditions else ds


def parse_condition(text: str) -> FilterCondition:
    """Parse `KEY=VALUE`, where VALUE is one value, values separated by commas, or a range `LOW..HIGH`.

    Either end of a range may be omitted. A value in double quotes may contain commas.
    """
    import csv

    from laa3d_devkit.tables.query.conditions import BOX_MEASURES, FilterCondition, get_attribute_type

    key, _, value = (part.strip() for part in text.partition("="))
    if not (key and value) or key[-1] in "<>!" or value[0] == "=":
        raise LAA3DError(f"--where {text!r} is not KEY=VALUE. Write split=val, range_m=50..100 or weather=rain,fog.")
    attribute_type = get_attribute_type(key)
    cells = [cell.strip() for cell in next(csv.reader([value], skipinitialspace=True))]
    try:
        if attribute_type != "text" and ".." in value and (attribute_type != "tag" or _RANGE.fullmatch(value)):
            low, high = (float(bound) if bound.strip() else None for bound in value.split(".."))
            return FilterCondition.parse(key, (low, high))
        if attribute_type == "flag":
            return FilterCondition.parse(key, [_BOOLEAN_BY_TEXT[cell.casefold()] for cell in cells])
        if attribute_type == "number" and key not in BOX_MEASURES and not (key == "frame" and "/" in value):
            return FilterCondition.parse(key, [int(cell) if cell.isdecimal() else float(cell) for cell in cells])
    except (ValueError, KeyError) as error:
        expected = "true or false" if attribute_type == "flag" else "numbers, or a range such as 50..100"
        raise LAA3DError(f"--where {text!r}: {key} takes {expected}.") from error
    if key in BOX_MEASURES:
        raise LAA3DError(f"--where {text!r}: {key} takes a range, such as {key}=50..100, {key}=50.. or {key}=..100.")
    return FilterCondition.parse(key, cells)
