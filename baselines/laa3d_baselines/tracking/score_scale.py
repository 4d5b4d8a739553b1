"""The default `sure_score` of `ray`, derived from the range of a detector's scores."""

from __future__ import annotations

from collections.abc import Sequence

import msgspec
from scipy.special import expit, logit

from laa3d_baselines.tracking.settings import ClassSettings

_SURE_SCORE_RATIO = 0.3
_MIN_UNSCALED_MAXIMUM = 0.5  # a maximum from here to 1 indicates probabilities
_MIN_ONLINE_MAXIMUM = 0.25


def compute_sure_score(min_score: float, max_score: float, *, is_online: bool = False) -> float:
    """Return 0.3 for probabilities, and 0.3 times `max_score` for scores of another scale.

    Args:
        min_score: The lowest score. If it is negative, the scores are logits, and so is the threshold.
        max_score: The highest score.
        is_online: Whether the scores are only those seen so far. A `max_score` under 0.25 is then taken as clutter
            among probabilities, and not as the detector's scale.
    """
    is_logit = min_score < 0
    maximum = float(expit(max_score)) if is_logit else max_score
    is_probability = _MIN_UNSCALED_MAXIMUM <= maximum <= 1 or (is_online and maximum < _MIN_ONLINE_MAXIMUM)
    threshold = _SURE_SCORE_RATIO * (1 if is_probability else maximum)
    return float(logit(threshold)) if is_logit else threshold


def fill_sure_score(settings: Sequence[ClassSettings], sure_score: float) -> list[ClassSettings]:
    """Return `settings` with `sure_score` in each class whose own is None."""
    return [
        msgspec.structs.replace(item, sure_score=sure_score) if getattr(item, "sure_score", 0) is None else item
        for item in settings
    ]
