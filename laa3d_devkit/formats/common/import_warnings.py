"""Warnings logged after an import."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable, Iterator

from laa3d_devkit.errors import log_warning
from laa3d_devkit.tables.schema.column import DEFAULT_CATEGORIES
from laa3d_devkit.tables.storage.builder import resolve_category_names
from laa3d_devkit.tables.storage.label_tables import Labels
from laa3d_devkit.utils.text import format_count


def _find_similar_names(names: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Yield pairs of class names that differ only in punctuation, whitespace or Unicode normalization."""
    name_by_key: dict[str, str] = {}
    for name in (*DEFAULT_CATEGORIES, *names):
        first = name_by_key.setdefault(re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name).casefold()), name)
        if first.casefold() != name.casefold():
            yield first, name


def log_import_warnings(labels: Labels) -> None:
    """Log the notes of `labels`, similar class names and missing image sizes."""
    frame = labels.frame
    missing_size_count = frame["image_width"].null_count if "image_width" in frame.schema.names else len(frame)
    for note in labels.notes:
        log_warning(note)
    for name, similar_name in _find_similar_names(resolve_category_names(labels)):
        log_warning(
            f"The class {similar_name!a} is not the class {name!a}. If they are one class, give them identical names."
        )
    if missing_size_count:
        log_warning(
            f"The image size of {format_count(missing_size_count, 'frame')} is unknown, as the images are "
            "absent. Queries work; to score or export, give --image-size WxH (image_size=)."
        )
