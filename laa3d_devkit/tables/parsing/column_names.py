"""Alternative names of the box table's columns, and the check for misnamed columns whose absence changes a score."""

from __future__ import annotations

import difflib
import re
from collections.abc import Collection, Mapping

import numpy as np
import pyarrow as pa

from laa3d_devkit.errors import LAA3DError
from laa3d_devkit.tables.arrow import Arrow, dictionary_encode, to_numpy
from laa3d_devkit.tables.parsing import cell_values
from laa3d_devkit.tables.schema.flat_columns import COLUMN_TYPES
from laa3d_devkit.utils.typing import FloatArray

_SCORE_ALIASES = [
    prefix + noun + plural
    for prefix in ("", "pred", "det", "detection", "confidence", "conf")
    for noun in ("score", "confidence", "conf", "probability", "prob")
    for plural in ("", "s")
]
_COLUMN_BY_ALIAS = {
    **{name.replace("_", ""): name for name in COLUMN_TYPES},
    **{name.replace("camera_", "cam"): name for name in COLUMN_TYPES if name.startswith("camera_")},
    **dict.fromkeys(_SCORE_ALIASES, "score"),
    "labeled": "labelled",
    "splits": "split",
    "trackids": "track_id",
}
"""The keys have no underscores."""

_SIMILAR_NAME_PATTERNS = {
    "score": r"score|conf(idence)?s?(_|\d|$)|prob(a|s?_|s?$)|logit|objectness|certainty|likelihood",
    "visibility": r"visib|^vis$|^(is_?)?ignored?$",
    "labelled": r"label+ed$|annotated$",
    "camera_qw": r"^(cam|camera|ego|pose)_(\w+_)?q?_?w$",
}
"""For each optional column whose default changes a score, the pattern of names that are probably intended for it."""

_UNSUPPORTED_COEFFICIENTS = ("k4", "k5", "k6", "s1", "s2", "s3", "s4", "tau_x", "tau_y")
_SUPPORTED_LENS_MODELS = ("", "none", "pinhole", "opencv", "plumb_bob", "radtan", "radial_tangential")


def normalize_column_name(name: str) -> str:
    """Convert `name` to snake case: `Image Width` becomes `image_width`."""
    return re.sub(r"[\s_-]+", "_", name.strip("\ufeff \t\xa0#").casefold())


def resolve_box_column(name: str) -> str:
    """Return the box table column that `name` denotes, such as `score` for `Conf`, or else its canonical form."""
    normalized = normalize_column_name(name)
    return _COLUMN_BY_ALIAS.get(normalized.replace("_", ""), normalized)


def check_unused_columns(
    table_name: str, unused: Mapping[str, Arrow], used: Collection[str], present: Collection[str]
) -> None:
    """Raise if an `unused` column probably holds a lens coefficient, or a `used` column that is not `present`."""
    for source_name, column in unused.items():
        name = resolve_box_column(source_name)
        if name in COLUMN_TYPES or name == "truncation":  # `to_pandas` adds this fraction, which is not a score
            continue
        for expected, pattern in _SIMILAR_NAME_PATTERNS.items():
            if (
                expected in used
                and expected not in present
                and (
                    re.search(pattern, name)
                    or (expected != "camera_qw" and difflib.get_close_matches(name, [expected], cutoff=0.8))
                    or (expected == "score" and _has_probabilities(column))
                )
            ):
                raise LAA3DError(
                    f"{table_name} has no column {expected}, but the column {source_name!r} may be meant as that, and "
                    f"ignoring it would change the scores. Rename it to {expected}, add {expected}, or remove it."
                )
        if "k1" in used and _is_unsupported_lens(name, column):
            raise LAA3DError(
                f"{table_name}: the column {source_name!r} describes a lens that k1, k2, p1, p2 and k3 cannot "
                "represent, and a dataset stores only those. Undistort the images, for example with "
                "`laa3d ingest --camera`."
            )


def _is_unsupported_lens(name: str, column: Arrow) -> bool:
    if name == "distortion_model" and cell_values.is_string_column(column):
        return any(normalize_column_name(model) not in _SUPPORTED_LENS_MODELS for model in dictionary_encode(column)[1])
    return name in _UNSUPPORTED_COEFFICIENTS and bool(_parse_numbers(column).any())


def _has_probabilities(column: Arrow) -> bool:
    """Return whether the values of `column` vary, lie in [0, 1] and include fractions."""
    values = _parse_numbers(column)
    return bool(len(values) and 0 <= values.min() < values.max() <= 1 and (values % 1).any())


def _parse_numbers(column: Arrow) -> FloatArray:
    """Return the numbers in `column` without its empty cells; no values if it is not numeric."""
    import pyarrow.compute as pc

    try:
        if cell_values.is_string_column(column):
            column = pc.replace_substring(pc.utf8_trim_whitespace(column.cast(pa.string())), ",", ".")
        values: FloatArray = to_numpy(column.cast(pa.float64()))
    except pa.ArrowException:
        return np.empty(0)
    return values[~np.isnan(values)]
