"""Sparse line rendering of a mesh: its contour edges and rotor rims."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from laa3d_devkit.utils.typing import FloatArray, IntArray

_MAX_LINES = 4000  # more lines hide the image and slow the page


@dataclass(frozen=True, eq=False)
class MeshOutline:
    """Triangles (F, 3, 3), edges (E, 2, 3), adjacent face normals (E, 2, 3) and always-visible rims (L, 2, 3)."""

    triangles: FloatArray
    edges: FloatArray
    normals: FloatArray
    rims: FloatArray

    @classmethod
    def from_mesh(cls, vertices: FloatArray, faces: IntArray, rims: Sequence[FloatArray]) -> MeshOutline:
        """Build the outline from `vertices` (V, 3), `faces` (F, 3) and the polylines `rims`, each (P, 3)."""
        import trimesh

        mesh = trimesh.Trimesh(vertices, faces, validate=True)
        lines = np.concatenate([np.empty((0, 2, 3)), *(np.stack([rim[:-1], rim[1:]], axis=1) for rim in rims)])
        edges, normals = mesh.vertices[mesh.face_adjacency_edges], mesh.face_normals[mesh.face_adjacency]
        return cls(np.asarray(mesh.triangles), np.asarray(edges), np.asarray(normals), lines)

    def compute_lines(self, camera_position: FloatArray) -> FloatArray:
        """Return (L, 2, 3) lines: the rims and the contour edges seen from `camera_position`."""
        facing = np.einsum("eij,ej->ei", self.normals, camera_position - self.edges[:, 0]) > 0
        contours = self.edges[facing[:, 0] != facing[:, 1]]
        return np.concatenate([contours[:: len(contours) // _MAX_LINES + 1], self.rims])
