"""Log-likelihoods of the aircraft types given a known span, type or class."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from laa3d_baselines.models.prior import AircraftPrior
from laa3d_baselines.models.zoom.coding import TypeTable
from laa3d_devkit import NotFoundError
from laa3d_devkit.utils.typing import FloatArray

TYPE_LOG_SPAN_STD = 0.1
"""The standard deviation of the log span within one type."""

_CLASS_LOG_SPAN_STD = 0.25  # of an unseen airframe, from the nearest type of its class
_UNSEEN_AIRFRAME_LIKELIHOOD = 0.1  # relative to a type with exactly the given span


def compute_type_log_prior(types: TypeTable, prior: AircraftPrior) -> FloatArray:
    """Return the unnormalized log probabilities (T,) of `types` under `prior`.

    A span selects the class, but only favors the types within it: an unseen airframe may resemble any of them.
    """
    if prior.aircraft_type is not None:
        # A class without types is one type, which has the name of the class.
        names = [str(name or category) for name, category in zip(types.name, types.category, strict=True)]
        is_selected = np.array([name.casefold() == str(prior.aircraft_type).casefold() for name in names])
        if not is_selected.any():
            raise NotFoundError(
                f"The model has no aircraft type {prior.aircraft_type!r}. Pass --span-m (span_m=) for another "
                f"airframe, or choose from: {', '.join(sorted(names))}."
            )
        return np.where(is_selected, 0.0, -np.inf)
    if prior.span_m is None:
        return np.zeros(len(types))
    distance = np.abs(np.log(types.size_m.max(axis=1) / prior.span_m))
    class_distance = np.where(types.category[:, None] == types.category, distance, np.inf).min(axis=1)
    type_likelihood = _UNSEEN_AIRFRAME_LIKELIHOOD + np.exp(-0.5 * (distance / TYPE_LOG_SPAN_STD) ** 2)
    return np.asarray(np.log(type_likelihood) - 0.5 * (class_distance / _CLASS_LOG_SPAN_STD) ** 2)


def compute_class_log_prior(types: TypeTable, categories: Iterable[object]) -> FloatArray:
    """Return (N, T): -inf for the types outside each of `categories`, and 0 throughout for an unknown class."""
    type_categories = np.array([name.casefold() for name in types.category], object)
    is_allowed = np.array([str(name).casefold() for name in categories], object)[:, None] == type_categories
    return np.where(is_allowed | ~is_allowed.any(axis=1, keepdims=True), 0.0, -np.inf)
