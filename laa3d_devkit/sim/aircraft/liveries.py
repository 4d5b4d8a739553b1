"""Random color schemes. Color is independent of the aircraft type, so that a detector must learn shape."""

from __future__ import annotations

import numpy as np

from laa3d_devkit.sim.aircraft.model import AircraftModel
from laa3d_devkit.sim.aircraft.shapes import PaintRegion
from laa3d_devkit.sim.sampling import Rng, choose_uniform
from laa3d_devkit.utils.typing import FloatArray

# Linear reflectances.
WHITE, SILVER, GRAY, BLACK = (0.8, 0.8, 0.78), (0.42, 0.43, 0.45), (0.13, 0.135, 0.14), (0.025, 0.025, 0.028)
_SATURATED_COLORS = (
    (0.5, 0.025, 0.025),
    (0.75, 0.2, 0.02),
    (0.75, 0.52, 0.03),
    (0.02, 0.1, 0.4),
    (0.015, 0.03, 0.12),
    (0.03, 0.22, 0.1),
    (0.07, 0.085, 0.04),
)
_ACCENT_REGIONS = (PaintRegion.BELLY, PaintRegion.STRIPE, PaintRegion.BAND, PaintRegion.TAIL, PaintRegion.TIP)


def sample_livery(rng: Rng, model: AircraftModel) -> FloatArray:
    """Sample a palette (P, 4) for the faces of `model`: red, green, blue and gloss."""
    is_drone = model.span_m < 2.6
    neutral_colors = (
        (WHITE, WHITE, SILVER, GRAY, GRAY, BLACK) if is_drone else (WHITE, WHITE, WHITE, SILVER, GRAY, BLACK)
    )
    base = choose_uniform(
        rng, _SATURATED_COLORS if rng.random() < (0.35 if model.category == "Helicopter" else 0.12) else neutral_colors
    )
    accent = choose_uniform(rng, (*_SATURATED_COLORS, BLACK, GRAY) if base in neutral_colors else (WHITE, WHITE, BLACK))
    palette = np.empty((len(PaintRegion), 4))
    palette[:] = (*base, rng.uniform(0.15, 0.5) if is_drone else rng.uniform(0.4, 0.9))
    for region in _ACCENT_REGIONS:
        if rng.random() < (0.25 if is_drone else 0.5):
            palette[region, :3] = accent
    if rng.random() < 0.4:
        palette[PaintRegion.ARM, :3] = BLACK
    palette[PaintRegion.CARGO] = (*choose_uniform(rng, ((0.4, 0.25, 0.12), WHITE, _SATURATED_COLORS[1])), 0.05)
    palette[PaintRegion.DARK] = (*BLACK, 0.3)
    palette[PaintRegion.METAL] = (*SILVER, 0.8)
    palette[PaintRegion.GLASS] = (0.012, 0.018, 0.024, 1.3)
    palette[PaintRegion.BLADE] = (*(WHITE if is_drone and base == WHITE and rng.random() < 0.6 else BLACK), 0)
    palette[:, :3] *= rng.uniform(0.8, 1.05)
    if model.palette is None:
        return palette
    return np.vstack([palette, np.column_stack([model.palette, np.full(len(model.palette), 0.4)])])
