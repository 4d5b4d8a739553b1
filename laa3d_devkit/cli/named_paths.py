"""Parse the `NAME=PATH` arguments that give several methods' results."""

import glob
import os
from pathlib import Path

from laa3d_devkit.errors import LAA3DError, NotFoundError


def parse_named_paths(arguments: list[str]) -> dict[str, list[str]]:
    """Map each method name to its paths: those of all `arguments` with that `NAME=`, with glob patterns expanded.

    An argument without `NAME=` is named by its stem, or by its path if stems repeat.
    """
    pairs = [("", text) if os.path.exists(text) or "=" not in text else text.partition("=")[::2] for text in arguments]
    names = [name or Path(path).stem for name, path in pairs]
    paths_by_name: dict[str, list[str]] = {}
    for (stated_name, pattern), name in zip(pairs, names, strict=True):
        name = name if stated_name or names.count(name) == 1 else pattern
        is_literal = os.path.exists(pattern) or glob.escape(pattern) == pattern
        if not (matches := [pattern] if is_literal else sorted(glob.glob(os.path.expanduser(pattern)))):
            raise NotFoundError(f"No file matches {pattern!r}.")
        paths = paths_by_name.setdefault(name, [])
        paths += matches
        if len(set(map(os.path.realpath, paths))) < len(paths):
            raise LAA3DError(f"The same file is given twice for {name!r}: {', '.join(paths)}. Give each run once.")
    return paths_by_name
