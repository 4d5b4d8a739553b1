"""Variants of an aircraft type with other proportions, so that a model does not depend on one exact shape."""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache

import numpy as np

from laa3d_devkit.sim.aircraft.model import AircraftModel
from laa3d_devkit.sim.sampling import make_rng
from laa3d_devkit.utils.typing import FloatArray

VARIANT_COUNT = 24
"""The number of variants of each type."""

_LOG_SCALE_STD = (0.08, 0.08, 0.2)  # of length, width and height
_ROTOR_SCALE_RANGE = (0.8, 1.05)


@lru_cache(maxsize=1024)
def build_variant(model: AircraftModel, variant_index: int) -> AircraftModel:
    """Return `model` with its axes and rotors rescaled independently. Its longest side keeps its length."""
    rng = make_rng(variant_index, model.name, "variant")
    axis_scales = np.exp(rng.normal(size=3).clip(-2, 2) * _LOG_SCALE_STD)
    rotor_scale = axis_scales[:2].min() * rng.uniform(*_ROTOR_SCALE_RANGE)
    stretched = _transform_model(model, np.zeros(3), axis_scales, rotor_scale)
    center_m = (stretched.hull.min(axis=0) + stretched.hull.max(axis=0)) / 2
    span_scale = model.span_m / stretched.span_m
    return _transform_model(stretched, center_m, np.full(3, span_scale), span_scale)


def _transform_model(
    model: AircraftModel, origin_m: FloatArray, axis_scales: FloatArray, rotor_scale: float
) -> AircraftModel:
    def transform_points(points_m: FloatArray) -> FloatArray:
        return (points_m - origin_m) * axis_scales

    rotors = tuple(
        replace(
            rotor,
            hub=transform_points(rotor.hub),
            radius_m=rotor.radius_m * rotor_scale,
            pivot=None if rotor.pivot is None else transform_points(rotor.pivot),
        )
        for rotor in model.rotors
    )
    mesh = replace(model.mesh, vertices=transform_points(model.mesh.vertices))
    return replace(model, mesh=mesh, rotors=rotors, pivots=transform_points(model.pivots))
