"""The geometry of an aircraft type: mesh, rotors, size and keypoints."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from laa3d_devkit.geometry.vectors import stack_components
from laa3d_devkit.sim.aircraft.shapes import Mesh, PaintRegion, compute_basis
from laa3d_devkit.tables.storage.edits import AircraftTypeEdit
from laa3d_devkit.utils.atomic import write_file_atomically
from laa3d_devkit.utils.typing import BoolArray, FloatArray, IntArray

# A twisted, slightly coned blade of radius 1 and chord 1: spanwise, chordwise and pitch coordinates.
_BLADE_SPANWISE = np.repeat([0.03, 0.25, 0.85, 1.0], 2)
_BLADE_CHORDWISE = np.array([-0.25, 0.25, -0.5, 0.5, -0.45, 0.45, -0.3, 0.25])
_BLADE_PITCH = np.repeat([0.6, 0.4, 0.22, 0.2], 2)
_BLADE_FACES = np.array([[i, i + 1, i + 2] for i in range(6)])
_CONING = 0.035


@dataclass(frozen=True, eq=False)
class Rotor:
    """Blades around a hub, in body coordinates."""

    hub: FloatArray
    radius_m: float
    blade_count: int
    chord: float = 0.15
    """The blade width as a fraction of the radius."""
    axis: tuple[float, float, float] = (0, 0, 1)
    pivot: FloatArray | None = None
    """The pivot of a tilting rotor's nacelle; None for a fixed rotor."""


@dataclass
class AircraftParts:
    """The meshes and rotors of an aircraft during assembly."""

    meshes: list[Mesh] = field(default_factory=list)
    rotors: list[Rotor] = field(default_factory=list)
    nacelles: list[tuple[Mesh, FloatArray]] = field(default_factory=list)
    """Meshes that tilt with a rotor, each with its pivot."""

    def add_meshes(self, *meshes: Mesh) -> None:
        self.meshes += meshes


def _rotate_about_pivots(points: FloatArray, pivots: ArrayLike, angle_rad: ArrayLike) -> FloatArray:
    """Rotate `points` about the body's y axis through `pivots`, from up toward forward."""
    x, y, z = np.moveaxis(points - np.asarray(pivots), -1, 0)
    cos, sin = np.cos(angle_rad), np.sin(angle_rad)
    return np.asarray(stack_components(x * cos + z * sin, y, z * cos - x * sin) + np.asarray(pivots))


@dataclass(frozen=True, eq=False)
class AircraftModel:
    """One aircraft type. The origin is the center of the bounding box of the mesh and the rotors' swept volume."""

    name: str
    category: str
    mesh: Mesh
    rotors: tuple[Rotor, ...]
    pivots: FloatArray
    """(V, 3): the pivot of each nacelle vertex; NaN for other vertices."""
    speed_mps: float
    """A typical fast speed at low altitude."""
    is_winged: bool = False
    prevalence: int = 1
    palette: FloatArray | None = None
    """The colors (P, 3) of an imported mesh; None if it uses a random livery."""

    @classmethod
    def from_parts(cls, parts: AircraftParts, name: str, category: str, speed_mps: float) -> AircraftModel:
        """Merge `parts` into a model that is centered on its bounding box."""
        meshes_and_pivots = [*((mesh, np.full(3, np.nan)) for mesh in parts.meshes), *parts.nacelles]
        mesh = Mesh.concatenate(mesh for mesh, _ in meshes_and_pivots)
        pivots = np.concatenate([np.tile(pivot, (len(mesh.vertices), 1)) for mesh, pivot in meshes_and_pivots])
        model = cls(name, category, mesh, tuple(parts.rotors), pivots, speed_mps)
        center = (model.hull.min(axis=0) + model.hull.max(axis=0)) / 2
        rotors = tuple(
            replace(rotor, hub=rotor.hub - center, pivot=None if rotor.pivot is None else rotor.pivot - center)
            for rotor in parts.rotors
        )
        return replace(model, mesh=mesh.translate(-center), rotors=rotors, pivots=pivots - center)

    @cached_property
    def hull(self) -> FloatArray:
        """(H, 3): the vertices of the convex hull of the mesh and the rotors' swept volume."""
        from scipy.spatial import ConvexHull

        points, rotor_bases = [], [compute_basis(rotor.axis) for rotor in self.rotors]
        for tilt_rad in np.radians(range(0, 91, 10) if self._tilting_mask.any() else [0]):
            points.append(self.compute_body_geometry(tilt_rad)[0])
            for rotor, rotor_basis in zip(self.rotors, rotor_bases, strict=True):
                # A prism that circumscribes the tip circle and contains the pitched and coned blades.
                angles_rad = np.arange(24)[:, None] * np.pi / 12
                circumradius = np.hypot(1, 0.3 * rotor.chord) / np.cos(np.pi / 24)
                up = _CONING + np.array([-0.1, 0.1]) * rotor.chord
                disc = stack_components(
                    circumradius * np.cos(angles_rad), circumradius * np.sin(angles_rad), up
                ).reshape(-1, 3)
                disc = rotor.hub + rotor.radius_m * disc @ rotor_basis
                points.append(disc if rotor.pivot is None else _rotate_about_pivots(disc, rotor.pivot, tilt_rad))
        cloud = np.concatenate(points)
        return np.asarray(cloud[np.sort(ConvexHull(cloud).vertices)])

    @cached_property
    def size_m(self) -> FloatArray:
        """Length, width and height."""
        return np.asarray(np.ptp(self.hull, axis=0))

    @cached_property
    def span_m(self) -> float:
        """The largest of length, width and height."""
        return float(self.size_m.max())

    @cached_property
    def keypoints(self) -> dict[str, FloatArray]:
        """Named points in body coordinates. A tilting rotor's hub moves, so its nacelle's pivot is used instead."""
        fixed = self.mesh.vertices[~self._tilting_mask]
        centerline = fixed[np.abs(fixed[:, 1]) <= np.abs(fixed[:, 1]).min() + 0.04 * self.size_m[1]]
        points = {"nose": centerline[centerline[:, 0].argmax()], "tail": centerline[centerline[:, 0].argmin()]}
        points |= {"left": fixed[fixed[:, 1].argmax()], "right": fixed[fixed[:, 1].argmin()]}
        for rotor_index, rotor in enumerate(self.rotors, 1):
            points |= (
                {f"hub_{rotor_index}": rotor.hub} if rotor.pivot is None else {f"pivot_{rotor_index}": rotor.pivot}
            )
        return points

    @cached_property
    def _tilting_mask(self) -> BoolArray:
        return ~np.isnan(self.pivots[:, 0])

    @cached_property
    def _normals(self) -> FloatArray:
        return self.mesh.compute_normals()

    def compute_body_geometry(self, tilt_rad: float = 0.0) -> tuple[FloatArray, FloatArray]:
        """Return the vertices and normals (V, 3), with the nacelles tilted forward by `tilt_rad`."""
        vertices, normals, moving = self.mesh.vertices, self._normals, self._tilting_mask
        if tilt_rad and moving.any():
            vertices, normals = vertices.copy(), normals.copy()
            vertices[moving] = _rotate_about_pivots(vertices[moving], self.pivots[moving], tilt_rad)
            normals[moving] = _rotate_about_pivots(normals[moving], 0, tilt_rad)
        return vertices, normals

    @cached_property
    def _blade_columns(self) -> tuple[FloatArray, ...]:
        """Per blade: shape, axes, hub, pivot, whether it tilts, initial angle, and radians per meter of tip travel."""
        rows = []
        for rotor_index, rotor in enumerate(self.rotors):
            spin_sign = 1 if (rotor_index + rotor_index // 2) % 2 else -1  # adjacent rotors counter-rotate
            chordwise = _BLADE_CHORDWISE * rotor.chord
            shape = stack_components(
                _BLADE_SPANWISE, spin_sign * chordwise, chordwise * _BLADE_PITCH + _CONING * _BLADE_SPANWISE
            )
            is_tilting = rotor.pivot is not None
            mounting = (compute_basis(rotor.axis), rotor.hub, rotor.pivot if is_tilting else rotor.hub, is_tilting)
            for blade in range(rotor.blade_count):
                initial_angle_rad = 2.4 * rotor_index + 2 * np.pi * blade / rotor.blade_count
                rows.append((shape * rotor.radius_m, *mounting, initial_angle_rad, spin_sign / rotor.radius_m))
        return tuple(np.array(column, dtype=np.float64) for column in zip(*rows, strict=True))

    @cached_property
    def tip_speed_mps(self) -> float:
        """The blade tip speed: from 60 m/s on the smallest drones to 210 m/s on helicopters."""
        radius_m = max((rotor.radius_m for rotor in self.rotors), default=0)
        return float(np.interp(radius_m, [0.04, 0.6, 4], [60, 120, 210]))

    def compute_blade_geometry(
        self, times_s: Sequence[float] | FloatArray, tilt_rad: float = 0.0
    ) -> tuple[FloatArray, IntArray]:
        """Return the vertices and faces of every blade, repeated for each of `times_s`."""
        if not self.rotors:
            return np.empty((0, 3)), np.empty((0, 3), np.int64)
        shape, axes, hub, pivot, is_tilting, initial_angle_rad, rad_per_m = self._blade_columns
        angle = (initial_angle_rad + np.asarray(times_s)[:, None] * self.tip_speed_mps * rad_per_m)[..., None]
        (spanwise, chordwise, up), cos, sin = shape.transpose(2, 0, 1), np.cos(angle), np.sin(angle)
        points = (
            stack_components(spanwise * cos - chordwise * sin, spanwise * sin + chordwise * cos, up) @ axes
            + hub[:, None]
        )
        if tilt_rad and is_tilting.any():
            points = _rotate_about_pivots(points, pivot[:, None], is_tilting[:, None] * tilt_rad)
        vertex_offsets = np.arange(angle.size)[:, None, None] * len(_BLADE_SPANWISE)
        return points.reshape(-1, 3), (vertex_offsets + _BLADE_FACES).reshape(-1, 3)

    def build_full_mesh(self, time_s: float = 0.0, tilt_rad: float = 0.0) -> Mesh:
        """Return the mesh of the body and the blades at `time_s`."""
        vertices, faces = self.compute_blade_geometry([time_s], tilt_rad)
        blades = Mesh(vertices, faces, np.full(len(faces), PaintRegion.BLADE))
        return Mesh.concatenate([replace(self.mesh, vertices=self.compute_body_geometry(tilt_rad)[0]), blades])

    def to_type_label(self, mesh_path: str) -> AircraftTypeEdit:
        """Return the row of the dataset's aircraft type table."""
        keypoints = [(name, tuple(point.tolist())) for name, point in self.keypoints.items()]
        return AircraftTypeEdit(self.name, self.category, tuple(self.size_m.tolist()), keypoints, mesh_path)

    def write_mesh(self, path: Path) -> None:
        """Write the mesh at time 0 to `path`, whose suffix selects the format."""
        import trimesh

        mesh = self.build_full_mesh()
        with write_file_atomically(path) as temporary_path:
            trimesh.Trimesh(mesh.vertices, mesh.faces, process=False).export(temporary_path)
