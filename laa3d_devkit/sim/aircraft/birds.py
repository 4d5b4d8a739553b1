"""Bird models: unlabeled distractors of the same size as drones."""

from __future__ import annotations

import math
from functools import cache

import numpy as np

from laa3d_devkit.geometry.vectors import stack_components
from laa3d_devkit.sim.aircraft.model import AircraftModel
from laa3d_devkit.sim.aircraft.shapes import Mesh, PaintRegion, build_superellipsoid, build_wing

SPANS_M = (0.35, 0.6, 1.0, 1.4)
FLAP_STEP_COUNT = 12


@cache
def build_bird(span_m: float, step: int = 0) -> AircraftModel:
    """Build a bird at `step` of the `FLAP_STEP_COUNT` steps of a wingbeat. Step 0 is the gliding pose."""
    phase = 2 * math.pi * step / FLAP_STEP_COUNT
    inner_angle_rad, outer_angle_rad = 0.2 + 0.7 * math.sin(phase), 0.15 + 0.9 * math.sin(phase - 0.4)
    wrist = np.array([0.05, 0.23 * math.cos(inner_angle_rad), 0.23 * math.sin(inner_angle_rad)])
    tip = wrist + stack_components(-0.11, 0.28 * math.cos(outer_angle_rad), 0.28 * math.sin(outer_angle_rad))
    mesh = Mesh.concatenate(
        [
            build_superellipsoid([0, 0, 0], [0.38, 0.1, 0.1], PaintRegion.TOP),
            build_superellipsoid([0.19, 0, 0.02], [0.11, 0.055, 0.055], PaintRegion.TOP),
            build_superellipsoid([-0.22, 0, 0], [0.2, 0.1, 0.02], PaintRegion.TOP),
            build_wing([0.02, 0, 0.02], wrist * 1.1, 0.16, 1).with_mirror(),
            build_wing(wrist * 0.9, tip, 0.16, 0.35).with_mirror(),
        ]
    )
    scaled = Mesh(mesh.vertices * span_m, mesh.faces, mesh.paint)
    return AircraftModel("bird", "bird", scaled, (), np.full_like(mesh.vertices, np.nan), speed_mps=11, is_winged=True)
