"""Load built-in aircraft types and types from mesh files."""

from __future__ import annotations

from dataclasses import replace
from functools import cache, lru_cache
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np

from laa3d_devkit.errors import LAA3DError, NotFoundError
from laa3d_devkit.media import load_mesh
from laa3d_devkit.sim.aircraft.airframes import Airframe, Helicopter, Multirotor, Winged
from laa3d_devkit.sim.aircraft.model import AircraftModel, AircraftParts
from laa3d_devkit.sim.aircraft.shapes import Mesh, PaintRegion
from laa3d_devkit.utils.files import get_file_signature, resolve_path
from laa3d_devkit.utils.text import format_list, format_suggestion
from laa3d_devkit.utils.typing import FloatArray

_AXES = {sign + name: side * np.eye(3)[i] for i, name in enumerate("xyz") for sign, side in (("+", 1), ("-", -1))}
_MESH_SUFFIXES = (".glb", ".gltf", ".obj", ".ply", ".stl")


class MeshType(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """An aircraft type called `name` of class `category`, from the glTF, OBJ, PLY or STL file `path`.

    Its rotors do not spin.
    """

    name: str
    category: str
    path: str
    span_m: float | None = None
    """The largest of length, width and height. If None, the file's units are meters."""
    nose: str = "+x"
    up: str | None = None
    """The file's up axis, written like `nose`. The default is +y for glTF and +z for other formats."""
    speed_mps: float = 10.0
    prevalence: Annotated[int, msgspec.Meta(ge=1, le=1000)] = 1
    """The sampling weight relative to the other types of its class."""


@cache
def load_airframes() -> dict[str, Airframe]:
    """Load the built-in types from types.toml, by name."""
    text = files("laa3d_devkit.sim.aircraft").joinpath("types.toml").read_bytes()
    return dict(msgspec.toml.decode(text, type=dict[str, Multirotor | Winged | Helicopter]))


def type_names(category: str | None = None) -> tuple[str, ...]:
    """Return the names of the built-in aircraft types, only those of `category` if it is not None."""
    return tuple(name for name, airframe in load_airframes().items() if category in (None, airframe.category))


def load_model(type_spec: str | MeshType) -> AircraftModel:
    """Load the model of `type_spec`: a built-in type's name or a `MeshType`."""
    if isinstance(type_spec, str):
        return _build_builtin_model(type_spec)
    path = resolve_path(type_spec.path)
    return _import_model(type_spec, path, get_file_signature(path))


@cache
def _build_builtin_model(name: str) -> AircraftModel:
    if name not in load_airframes():
        raise NotFoundError(f"There is no aircraft type {name!r}. {format_suggestion(name, type_names())}")
    airframe = load_airframes()[name]
    model = AircraftModel.from_parts(airframe.build_parts(), name, airframe.category, airframe.speed_mps)
    return replace(model, is_winged=isinstance(airframe, Winged), prevalence=airframe.prevalence)


@lru_cache(maxsize=64)
def _import_model(mesh_type: MeshType, path: Path, _file_signature: tuple[int, int]) -> AircraftModel:
    up = mesh_type.up or ("+y" if path.suffix.lower() in (".glb", ".gltf") else "+z")
    if mesh_type.nose not in _AXES or up not in _AXES or mesh_type.nose[1] == up[1]:
        raise LAA3DError(
            f"Type {mesh_type.name!r}: nose and up must be two different axes from {format_list(_AXES)}, "
            f"got {mesh_type.nose!r} and {up!r}."
        )
    if not (0 < mesh_type.speed_mps < np.inf and (mesh_type.span_m is None or 0 < mesh_type.span_m < np.inf)):
        raise LAA3DError(
            f"Type {mesh_type.name!r}: span_m and speed_mps must be positive numbers, "
            f"got {mesh_type.span_m} and {mesh_type.speed_mps}."
        )
    corners, colors = _read_triangles(path)
    body_R_file = np.array([_AXES[mesh_type.nose], np.cross(_AXES[up], _AXES[mesh_type.nose]), _AXES[up]])
    # Winding order and hard edges are unreliable in files, so faces are double-sided and share no vertices.
    vertices = np.concatenate([corners, corners[:, ::-1]]).reshape(-1, 3) @ body_R_file.T
    if mesh_type.span_m is not None:
        vertices *= mesh_type.span_m / np.ptp(vertices, axis=0).max()
    palette, paint = None, np.full(len(corners), int(PaintRegion.TOP))
    if colors is not None:
        palette, paint = np.unique(colors, axis=0, return_inverse=True)
        paint = paint.ravel() + len(PaintRegion)
    mesh = Mesh(vertices, np.arange(len(vertices)).reshape(-1, 3), np.tile(paint, 2))
    model = AircraftModel.from_parts(AircraftParts([mesh]), mesh_type.name, mesh_type.category, mesh_type.speed_mps)
    return replace(model, palette=palette, prevalence=mesh_type.prevalence)


def _read_triangles(path: Path) -> tuple[FloatArray, FloatArray | None]:
    """Return the face corners (F, 3, 3), and the linear face colors (F, 3) unless all are equal."""
    if path.suffix.lower() not in _MESH_SUFFIXES:
        raise LAA3DError(f"{path} is not a mesh that can be read. Convert it to one of {format_list(_MESH_SUFFIXES)}.")
    corners, colors = load_mesh(path, _extract_triangles, force="scene", process=True)
    points = corners.reshape(-1, 3)
    if not len(points) or not np.isfinite(points).all() or np.linalg.matrix_rank(points - points[0]) < 3:
        raise LAA3DError(f"{path} holds no solid made of triangles. Export the aircraft's faces with it.")
    linear_colors = (np.concatenate(colors) / 255) ** 2.2
    return corners, linear_colors if np.ptp(linear_colors, axis=0).any() else None


def _extract_triangles(scene: Any) -> tuple[FloatArray, list[FloatArray]]:
    """Return the face corners (F, 3, 3) of a `trimesh.Scene`, and the 8-bit face colors of each of its meshes."""
    meshes = [geometry for geometry in scene.dump() if hasattr(geometry, "faces")]
    corners = np.concatenate([mesh.triangles for mesh in meshes]) if meshes else np.empty((0, 3, 3))
    face_colors = []
    for mesh in meshes:
        visual = mesh.visual.to_color() if hasattr(mesh.visual, "to_color") else mesh.visual
        vertex_colors = np.broadcast_to(visual.vertex_colors, (len(mesh.vertices), 4))
        face_colors.append(vertex_colors[mesh.faces, :3].mean(axis=1).round())
    return corners, face_colors
