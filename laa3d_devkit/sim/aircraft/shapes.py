"""Triangle meshes and the closed primitives from which airframes are assembled."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import IntEnum

import numpy as np
from numpy.typing import ArrayLike

from laa3d_devkit.geometry.vectors import norm, stack_components
from laa3d_devkit.sim.math_utils import compute_smoothstep
from laa3d_devkit.utils.typing import FloatArray, IntArray


class PaintRegion(IntEnum):
    """The regions of an airframe that a livery colors."""

    TOP = 0
    BELLY = 1
    STRIPE = 2
    BAND = 3
    TAIL = 4
    WING = 5
    TIP = 6
    ARM = 7
    CARGO = 8
    DARK = 9
    METAL = 10
    GLASS = 11
    BLADE = 12


@dataclass(frozen=True, eq=False)
class Mesh:
    """Triangles with counterclockwise winding as seen from outside."""

    vertices: FloatArray
    """(V, 3), in meters."""
    faces: IntArray
    """(F, 3) vertex indices."""
    paint: IntArray
    """(F,) palette indices."""

    @classmethod
    def concatenate(cls, meshes: Iterable[Mesh]) -> Mesh:
        parts = list(meshes)
        vertex_offsets = np.cumsum([0, *(len(part.vertices) for part in parts[:-1])])
        return cls(
            np.concatenate([part.vertices for part in parts]),
            np.concatenate([part.faces + offset for part, offset in zip(parts, vertex_offsets, strict=True)]),
            np.concatenate([part.paint for part in parts]),
        )

    def translate(self, offset_m: ArrayLike) -> Mesh:
        return replace(self, vertices=self.vertices + np.asarray(offset_m))

    def with_mirror(self) -> Mesh:
        """Return this mesh joined with its reflection in the plane y = 0."""
        return Mesh.concatenate([self, Mesh(self.vertices * [1, -1, 1], self.faces[:, ::-1], self.paint)])

    def compute_normals(self) -> FloatArray:
        """Return the (V, 3) area-weighted unit vertex normals."""
        a, b, c = self.vertices[self.faces.T]
        sums = np.zeros_like(self.vertices)
        np.add.at(sums, self.faces, np.cross(b - a, c - a)[:, None])
        return sums / np.maximum(norm(sums), 1e-30)[:, None]


def build_loft(rings: FloatArray, paint: ArrayLike, capped: bool = True) -> Mesh:
    """Build the surface through `rings` (R, S, 3). `paint` is a scalar or one value per patch (R - 1, S)."""
    side_count = rings.shape[1]
    patches = np.broadcast_to(paint, (len(rings) - 1, side_count))
    if capped:
        centers = np.repeat(rings[[0, -1]].mean(axis=1, keepdims=True), side_count, axis=1)
        rings = np.concatenate([centers[:1], rings, centers[1:]])
        patches = np.concatenate([patches[:1], patches, patches[-1:]])
    indices = np.arange(len(rings) * side_count).reshape(-1, side_count)
    next_indices = np.roll(indices, -1, axis=1)
    corners = [indices[:-1], next_indices[:-1], next_indices[1:], indices[:-1], next_indices[1:], indices[1:]]
    vertices, faces = rings.reshape(-1, 3), np.stack(corners, axis=-1).reshape(-1, 3)
    a, b, c = vertices[faces.T]
    areas = np.cross(b - a, c - a)
    is_nondegenerate = norm(areas) > 0
    is_inverted = np.sum(a * areas) < 0  # the signed volume
    return Mesh(
        vertices,
        faces[is_nondegenerate, ::-1] if is_inverted else faces[is_nondegenerate],
        np.repeat(patches, 2)[is_nondegenerate],
    )


def _compute_superellipse(side_count: int, squareness: float = 2.0) -> tuple[FloatArray, FloatArray]:
    """Return the x and y of a unit superellipse: a circle at `squareness` 2, approaching a square above it."""
    angle = np.arange(side_count) * 2 * np.pi / side_count
    cos, sin = np.cos(angle).round(12), np.sin(angle).round(12)
    radius = (np.abs(cos) ** squareness + np.abs(sin) ** squareness) ** (-1 / squareness)
    return cos * radius, sin * radius


def compute_basis(axis: ArrayLike) -> FloatArray:
    """Return an orthonormal basis (3, 3) whose last row is along `axis`."""
    direction = np.asarray(axis) / np.linalg.norm(np.asarray(axis))
    perpendicular = np.cross([0, 1, 0] if abs(direction[1]) < 0.9 else [1, 0, 0], direction)
    perpendicular /= np.linalg.norm(perpendicular)
    return np.array([perpendicular, np.cross(direction, perpendicular), direction])


def build_tube(start: ArrayLike, end: ArrayLike, radius_m: float, paint: PaintRegion, taper: float = 1.0) -> Mesh:
    """Build a tube whose radius is `radius_m` at `start` and `taper` times that at `end`."""
    ends = np.array([start, end], dtype=np.float64)
    ring = stack_components(*_compute_superellipse(7)) @ compute_basis(ends[1] - ends[0])[:2] * radius_m
    return build_loft(ends[:, None] + np.array([ring, ring * taper]), paint)


def build_superellipsoid(center: ArrayLike, size: ArrayLike, paint: PaintRegion, squareness: float = 2.0) -> Mesh:
    """Build an ellipsoid, or for `squareness` > 2 a box with rounded edges."""
    x, ring_radius = (half[1:8, None] for half in _compute_superellipse(16, squareness))
    y, z = _compute_superellipse(16 if squareness > 3 else 10, squareness)
    return build_loft(stack_components(x, ring_radius * y, ring_radius * z) * np.asarray(size) / 2, paint).translate(
        center
    )


def build_duct(
    center: ArrayLike, axis: ArrayLike, radius_m: float, depth_m: float, wall_m: float, paint: PaintRegion
) -> Mesh:
    """Build a ring of inner radius `radius_m` around `axis`."""
    radial, axial = (np.append(values, values[0])[:, None] for values in _compute_superellipse(4))
    x, y = _compute_superellipse(20)
    ring_radius_m = radius_m + wall_m * (1 + radial) / 2
    rings = stack_components(ring_radius_m * x, ring_radius_m * y, axial * depth_m / 2) @ compute_basis(axis)
    return build_loft(rings, paint, capped=False).translate(center)


def build_wing(
    root: ArrayLike, tip: ArrayLike, chord_m: float, taper: float, paint: PaintRegion = PaintRegion.WING
) -> Mesh:
    """Build a wing or a fin with a rounded tip between the mid-chord points `root` and `tip`."""
    start, span = np.asarray(root, dtype=np.float64), np.subtract(tip, root)
    span_fraction = np.array([0, 0.4, 0.82, 0.96, 1])
    chords = chord_m * (1 + (taper - 1) * span_fraction) * [1, 1, 1, 0.92, 0.55]
    normal = np.cross([1, 0, 0], span)
    x, thickness = _compute_superellipse(10)
    section = np.outer(x / 2, [1, 0, 0]) + np.outer(thickness * (0.06 + 0.025 * x), normal / norm(normal))
    rings = start + span_fraction[:, None, None] * span + chords[:, None, None] * section
    return build_loft(rings, np.array([paint, paint, PaintRegion.TIP, PaintRegion.TIP])[:, None])


def build_fuselage(
    size: tuple[float, float, float], length_m: float, boom: float, squareness: float, window_count: int
) -> tuple[Mesh, FloatArray]:
    """Build a cabin of `size` around the origin, extended backward by a tail boom to a total of `length_m`.

    `boom` is the boom's diameter as a fraction of the cabin's width, and `window_count` is per side.

    Returns:
        The mesh and the center of the boom's end.
    """
    cabin_m, width_m, height_m = size
    nose_m = min(0.42 * cabin_m, 1.25 * height_m)
    waist_m, joint_m = 0.68 * cabin_m, min(1.12 * cabin_m, 0.93 * length_m)
    aft_m = np.concatenate(
        [
            nose_m * np.array([0.005, 0.04, 0.12, 0.24, 0.4, 0.58, 0.76, 0.92]),
            nose_m + (waist_m - nose_m) * np.array([0, 0.28, 0.35, 0.63, 0.7, 0.98]),
            np.linspace(waist_m, joint_m, 7)[1:],
            np.linspace(joint_m, length_m, 5)[1:],
        ]
    )
    nose_fraction = 1 - np.minimum(aft_m / nose_m, 1)
    blunt, sloped = np.sqrt(1 - nose_fraction**2), (1 - nose_fraction**1.7) ** 0.8
    boom_weight = compute_smoothstep(aft_m, waist_m, joint_m)
    boom_m = boom * width_m / 2 * np.interp(aft_m, [joint_m, length_m], [1, 0.5])
    boom_z = 0.22 * height_m
    half_width = width_m / 2 * blunt * (1 - boom_weight) + boom_m * boom_weight
    top = height_m * (0.7 * sloped - 0.2) * (1 - boom_weight) + (boom_z + 1.2 * boom_m) * boom_weight
    bottom = -height_m * (0.3 * blunt + 0.2) * (1 - boom_weight) + (boom_z - 1.2 * boom_m) * boom_weight
    y, z = _compute_superellipse(24, squareness)
    rings = stack_components(
        cabin_m / 2 - aft_m[:, None],
        half_width[:, None] * y,
        ((top + bottom)[:, None] + (top - bottom)[:, None] * z) / 2,
    )

    patch_elevation = np.sin((np.arange(24) + 0.5) * np.pi / 12)  # of each patch, from the keel at -1 to the roof at 1
    paint = np.tile(
        np.select(
            [patch_elevation > 0, patch_elevation > -0.5], [PaintRegion.TOP, PaintRegion.STRIPE], PaintRegion.BELLY
        ),
        (23, 1),
    )
    paint[14:16], paint[20:] = PaintRegion.BAND, PaintRegion.TAIL
    if window_count:
        paint[3:6, (patch_elevation > 0.2) | ((patch_elevation > 0) & (window_count < 3))] = PaintRegion.GLASS
        for row in (6, 8, 10, 12)[: window_count + 1]:
            paint[row, (patch_elevation > 0) & (patch_elevation < 0.7)] = PaintRegion.GLASS
    return build_loft(rings, paint), rings[-1].mean(axis=0)
