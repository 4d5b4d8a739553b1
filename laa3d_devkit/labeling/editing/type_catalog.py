"""The aircraft types available for labeling: those of the dataset and of the simulator's library."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np

from laa3d_devkit.errors import LAA3DError, NotFoundError, log_warning
from laa3d_devkit.geometry import CORNER_SIGNS
from laa3d_devkit.labeling.editing.mesh_outline import MeshOutline
from laa3d_devkit.media import load_mesh
from laa3d_devkit.sim.aircraft.library import load_airframes, load_model
from laa3d_devkit.sim.aircraft.shapes import compute_basis
from laa3d_devkit.sim.math_utils import azimuth_to_direction
from laa3d_devkit.tables.storage.edits import AircraftTypeEdit
from laa3d_devkit.utils.text import format_suggestion
from laa3d_devkit.utils.typing import FloatArray

_CORNERS = {
    f"{'front' if x > 0 else 'rear'} {'top' if z > 0 else 'bottom'} {'left' if y > 0 else 'right'}": np.array([x, y, z])
    for x, y, z in CORNER_SIGNS / 2
}


@dataclass(frozen=True, eq=False)
class UnitShape:
    """An aircraft type normalized to a unit cube, to be scaled by a label's size."""

    keypoints: Mapping[str, FloatArray]
    outline: MeshOutline | None = None


class AircraftTypeCatalog:
    """Aircraft types by name. A dataset type overrides a library type of the same name."""

    def __init__(self, root: Path, dataset_types: Mapping[str, AircraftTypeEdit]) -> None:
        self._root, self._dataset_types = root, dataset_types

    def get_category_by_name(self) -> dict[str, str | None]:
        """Return the class of each type that has a class and a size."""
        dataset_types = {
            name: type_label.category if type_label.size else None for name, type_label in self._dataset_types.items()
        }
        category_by_name = {name: airframe.category for name, airframe in load_airframes().items()} | dataset_types
        return {name: category for name, category in category_by_name.items() if category}

    def get_type(self, name: str) -> AircraftTypeEdit:
        """Return the record of the type `name`."""
        if name in self._dataset_types:
            return self._dataset_types[name]
        if name not in load_airframes():
            raise NotFoundError(
                f"There is no aircraft type {name!r}. {format_suggestion(name, list(self.get_category_by_name()))}"
            )
        return load_model(name).to_type_label(f"meshes/library-{name}.ply")

    def import_type(self, name: str | None) -> tuple[AircraftTypeEdit, ...]:
        """Return the type records that the dataset needs for a label of type `name`, and write the mesh."""
        if name is None or name in self._dataset_types:
            return ()
        if name not in load_airframes():  # a pre-label may name any type
            return (AircraftTypeEdit(name),)
        type_label = self.get_type(name)
        if not (path := self._root / str(type_label.mesh)).exists():
            load_model(name).write_mesh(path)
        return (type_label,)

    def get_shape(self, name: str | None) -> UnitShape:
        """Return the shape of the type `name`. Box corners supplement fewer than 4 keypoints."""
        type_label = (
            self.get_type(name)
            if name is not None and (name in self._dataset_types or name in load_airframes())
            else None
        )
        if type_label is None or type_label.size is None:
            return UnitShape(_CORNERS)
        keypoints = {key: np.divide(point, type_label.size) for key, point in type_label.keypoints or ()}
        if type_label.name in load_airframes() and np.allclose(type_label.size, load_model(type_label.name).size_m):
            outline: MeshOutline | None = _build_library_outline(type_label.name)
        else:
            outline = None if type_label.mesh is None else _read_outline(self._root / type_label.mesh, type_label.size)
        return UnitShape(keypoints if len(keypoints) >= 4 else keypoints | _CORNERS, outline)


@lru_cache(maxsize=64)
def _build_library_outline(name: str) -> MeshOutline:
    """Build the outline of `name`. Rotors are drawn as swept circles, because the blade angles are unknown."""
    model, circle = load_model(name), azimuth_to_direction(np.linspace(0, 2 * np.pi, 33))
    rims = [rotor.hub + rotor.radius_m * circle @ compute_basis(rotor.axis) for rotor in model.rotors]
    return MeshOutline.from_mesh(
        model.mesh.vertices / model.size_m, model.mesh.faces, [rim / model.size_m for rim in rims]
    )


@lru_cache(maxsize=64)
def _read_outline(path: Path, size_m: tuple[float, ...]) -> MeshOutline | None:
    try:
        return load_mesh(
            path,
            lambda mesh: MeshOutline.from_mesh(np.asarray(mesh.vertices) / size_m, np.asarray(mesh.faces), []),
            process=True,
        )
    except LAA3DError as error:
        log_warning(f"{error} Only its box and keypoints are drawn.")
        return None
