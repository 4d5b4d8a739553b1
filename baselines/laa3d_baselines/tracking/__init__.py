"""Multi-object trackers: `ab3dmot` and `ray`, on one engine that processes many sequences as a batch."""

from laa3d_baselines.tracking.batch import track
from laa3d_baselines.tracking.fitting import fit_tracker
from laa3d_baselines.tracking.settings import (
    AB3DMOTSettings,
    RaySettings,
    TrackerSettings,
    load_tracker,
    register_tracker,
)
from laa3d_baselines.tracking.streaming import Tracker
from laa3d_baselines.tracking.voting import FusingTracker

__all__ = [
    "AB3DMOTSettings",
    "FusingTracker",
    "RaySettings",
    "Tracker",
    "TrackerSettings",
    "fit_tracker",
    "load_tracker",
    "register_tracker",
    "track",
]
