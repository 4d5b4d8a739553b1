"""Aircraft: parametric airframes, the library of types built from them, liveries, and imported meshes."""

from laa3d_devkit.sim.aircraft.library import MeshType, load_model, type_names
from laa3d_devkit.sim.aircraft.model import AircraftModel

__all__ = ["AircraftModel", "MeshType", "load_model", "type_names"]
