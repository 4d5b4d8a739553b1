"""Simulate datasets with exact ground truth. Simulated data and scores on it are not LAA3D's.

The pipeline: `settings` -> `sequence_plan` -> `staged_sequence` (`aircraft`, `motion`) -> `renderer` (`scenery`,
`raster`) -> `labels` and `output_directory`. `simulation` runs it.
"""

from laa3d_devkit.sim.aircraft import MeshType, type_names
from laa3d_devkit.sim.results import simulated_results
from laa3d_devkit.sim.settings import PRESETS, ClassSettings, Settings, SplitSettings, load_settings
from laa3d_devkit.sim.simulation import simulate

__all__ = [
    "PRESETS",
    "ClassSettings",
    "MeshType",
    "Settings",
    "SplitSettings",
    "load_settings",
    "simulate",
    "simulated_results",
    "type_names",
]
