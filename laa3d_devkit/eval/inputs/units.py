"""Detect results whose lengths are not in meters."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from laa3d_devkit.errors import LAA3DError
from laa3d_devkit.eval.protocol import Protocol
from laa3d_devkit.geometry.vectors import norm
from laa3d_devkit.tables.results import Results
from laa3d_devkit.tables.storage.store import Store
from laa3d_devkit.utils.typing import BoolArray, FloatArray, IntArray

_CENTIMETER_FACTOR, _MILLIMETER_FACTOR = 30, 300
"""A value this many times above or below the expected one suggests a unit that is off by 100, or by 1,000."""
_MIN_FRACTION_BY_FACTOR = {_MILLIMETER_FACTOR: 0.05, _CENTIMETER_FACTOR: 1 / 3}
"""The fraction of such values at which a file is rejected. Fewer are a detector's outliers, and are scored."""
_MAX_SAMPLE_SIZE = 20_000


@dataclass(frozen=True)
class ExpectedScale:
    """The expected values of one class. Each field holds the minimum, the median and the maximum."""

    range_m: tuple[float, ...]
    length_m: tuple[float, ...]


def measure_scales(store: Store, annotations: IntArray) -> dict[str, ExpectedScale]:
    """Measure the scale of each class on a sample of the annotation rows. The keys are casefolded."""
    sample = annotations[:: len(annotations) // _MAX_SAMPLE_SIZE + 1]
    codes, center, size = (store.get_column("annotation", name)[sample] for name in ("category", "center", "size"))
    return {
        store.categories[code].casefold(): ExpectedScale(
            *(tuple(np.percentile(values[codes == code], [0, 50, 100])) for values in (norm(center), size[:, 0]))
        )
        for code in np.unique(codes).tolist()
    }


def estimate_scales(protocol: Protocol) -> dict[str, ExpectedScale]:
    """Estimate the scale of each class from its `max_range_m`, for a split without labels."""
    return {
        name.casefold(): ExpectedScale(
            range_m=tuple(limits.max_range_m * np.array([1 / 250, 1 / 5, 1])),
            length_m=tuple(limits.max_range_m * np.array([1 / 2500, 1 / 60, 1 / 10])),
        )
        for name, limits in protocol.classes.items()
    }


def check_box_units(results: Results, rows: IntArray, scales: Mapping[str, ExpectedScale]) -> list[str]:
    """Raise if the ranges or lengths of a file's `rows` are in another unit.

    Results in memory may be an untrained network's, so they are scored; the finding is returned as a note.
    """
    if not len(rows):
        return []
    if len(rows) > _MAX_SAMPLE_SIZE:  # random, since a stride could skip every row of an interleaved shard
        rows = np.sort(np.random.default_rng(0).choice(rows, _MAX_SAMPLE_SIZE, replace=False))
    unknown = ExpectedScale((np.nan,) * 3, (np.nan,) * 3)
    by_class = [scales.get(name.casefold(), unknown) for name in results.category_names]
    quantities = {
        "range": (norm(results.boxes.center[rows]), np.array([s.range_m for s in by_class])[results.category[rows]]),
        "length": (results.boxes.size[rows, 0], np.array([s.length_m for s in by_class])[results.category[rows]]),
    }
    # No detector gets both range and length wrong by such a factor, so one such box is enough.
    certain = [
        np.logical_and(*(_find_outliers(*pair, _MILLIMETER_FACTOR, large) for pair in quantities.values()))
        for large in (True, False)
    ]
    for quantity, (values, expected_m) in quantities.items():
        if (error := describe_unit_error(quantity, values, expected_m, certain)) is not None:
            if results.is_file:
                raise LAA3DError(f"{results.locate_row(int(rows[error[0]]))}: {error[1]}")
            return [error[1]]
    return []


def describe_unit_error(
    quantity: str, values: FloatArray, expected_m: FloatArray, certain: Iterable[BoolArray] = ()
) -> tuple[int, str] | None:
    """Return the index of the first value that is in another unit and an error message, or None.

    Args:
        quantity: What `values` measure, for the message.
        values: (N,), as the file gives them.
        expected_m: (N, 3), the minimum, median and maximum expected for each value; NaN where unknown.
        certain: Masks (N,) of values that are in another unit however few they are.
    """
    count = np.count_nonzero(expected_m[:, 1] > 0)
    masks = [
        mask
        for factor, min_fraction in _MIN_FRACTION_BY_FACTOR.items()
        for large in (True, False)
        if np.count_nonzero(mask := _find_outliers(values, expected_m, factor, large)) >= min_fraction * count
    ]
    outliers = max([*masks, *certain], key=np.count_nonzero, default=None)
    if outliers is None or not outliers.any():
        return None
    ratio = np.median(values[outliers] / expected_m[outliers, 1])
    if ratio < 1:
        cause = "They seem to be in meters where the format takes millimeters, as BOP does, or in kilometers"
    else:
        cause = f"They seem to be in {'' if ratio > _MILLIMETER_FACTOR else 'centimeters or '}millimeters"
    return int(outliers.argmax()), (
        f"{100 * np.count_nonzero(outliers) / count:.3g}% of the results have a median {quantity} "
        f"of {np.median(values[outliers]):,.6g} m, where about {np.median(expected_m[outliers, 1]):.3g} m is expected. "
        f"{cause}. Give BOP results in millimeters, and all others in meters."
    )


def _find_outliers(values: FloatArray, expected_m: FloatArray, factor: float, large: bool) -> BoolArray:
    """Find the values that are `factor` times above (`large`) or below the median, and twice beyond the extremes."""
    minimum, median, maximum = expected_m.T
    if large:
        return values > np.maximum(factor * median, 2 * maximum)
    return values < np.minimum(median / factor, minimum / 2)
