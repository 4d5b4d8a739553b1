"""Prior knowledge of the aircraft in the images: its span or its type."""

from __future__ import annotations

import math
from dataclasses import dataclass
from numbers import Real

from laa3d_devkit import LAA3DError

_MAX_SPAN_M = 120.0  # above any aircraft's, so a larger value is in another unit


@dataclass(frozen=True)
class AircraftPrior:
    """At most one of `span_m` and `aircraft_type`. It applies to every detection."""

    span_m: float | None = None
    """The longest side of the aircraft's 3D box."""
    aircraft_type: str | None = None
    """The name of one of the model's types."""

    def __post_init__(self) -> None:
        if self.span_m is None:
            return
        if self.aircraft_type is not None:
            raise LAA3DError("Pass either --span-m (span_m=) or --aircraft-type (aircraft_type=): a type has a span.")
        if not (isinstance(self.span_m, Real) and math.isfinite(self.span_m) and 0 < self.span_m <= _MAX_SPAN_M):
            raise LAA3DError(
                f"--span-m (span_m=) must be the aircraft's longest side in meters, above 0 and at most "
                f"{_MAX_SPAN_M:g}, got {self.span_m!r}."
            )


NO_PRIOR = AircraftPrior()
