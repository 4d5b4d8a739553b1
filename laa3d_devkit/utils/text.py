"""Format messages, sort names and show progress bars."""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Iterable, Sequence
from typing import TypeVar

T = TypeVar("T")

_DECIMAL = re.compile(r"(?<![0-9A-Za-z.])([0-9]+)\.([0-9]+)(?=[^0-9]*$|\.[A-Za-z]\w*$)")


def format_count(count: int, noun: str, plural: str | None = None) -> str:
    """Format `count` with `noun` or its `plural` (default: `noun` + "s"), such as "1 frame" or "12,000 frames"."""
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def format_list(names: Iterable[object], max_count: int = 12) -> str:
    """Join `names` with commas, truncating the list after `max_count` names."""
    strings = [str(name) for name in names]
    suffix = f" and {len(strings) - max_count:,} more" if len(strings) > max_count else ""
    return ", ".join(strings[:max_count]) + suffix if strings else "none"


def format_json(value: object) -> str:
    """Serialize `value` as strict, indented JSON, in ASCII so that any terminal encoding can print it."""
    return json.dumps(value, indent=2, allow_nan=False)


def format_suggestion(invalid_name: str, valid_names: Sequence[str]) -> str:
    """Return a hint for an error message: the closest match to `invalid_name`, or else the list of `valid_names`."""
    import difflib

    name_by_casefolded = {name.casefold(): name for name in valid_names[:20_000]}
    close_matches = difflib.get_close_matches(invalid_name.casefold(), name_by_casefolded, n=1, cutoff=0.75)
    return (
        f"Did you mean {name_by_casefolded[close_matches[0]]!r}?"
        if close_matches
        else f"Choose from: {format_list(valid_names, 40)}."
    )


def argsort_natural(names: Sequence[str]) -> list[int]:
    """Return the indices that sort `names` naturally: `a2` before `a10`, and `0.15.jpg` before `0.2.jpg`."""
    keys, decimals = names, [match.groups() for name in names if "." in name and (match := _DECIMAL.search(name))]
    # A fraction that ends in 0 has a fixed width or is a counter, and either way sorts as an integer.
    if not any(fraction[1:].endswith("0") for _, fraction in decimals) and any(
        integer_part != decimals[0][0] or len(integer_part) > 8 or fraction[0] == "0"
        for integer_part, fraction in decimals
    ):
        keys = [_DECIMAL.sub(lambda match: f"{match[1]}.{match[2]:0<24}", key) for key in keys]
    keys = [re.sub(r"\d+", lambda digits: digits[0].zfill(24), key) for key in keys]
    return sorted(range(len(names)), key=lambda index: (keys[index], names[index]))


def is_notebook() -> bool:
    """Return whether the code runs in a Jupyter kernel."""
    return "IPython" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel")


def show_progress(items: Iterable[T] | None, label: str, total: int | None = None, unit: str = "it") -> Iterable[T]:
    """Wrap `items` in a tqdm progress bar with `label`, `total` and `unit`, which appears after one second."""
    from tqdm import tqdm

    file = sys.stdout if is_notebook() else None  # a notebook displays stderr on a red background
    bar: Iterable[T] = tqdm(items, label, total, file=file, unit=unit, delay=1.0, leave=False, mininterval=0.5)
    return bar
