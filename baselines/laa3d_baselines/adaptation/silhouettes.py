"""Aircraft foreground masks of labeled images."""

from __future__ import annotations

from itertools import combinations
from pathlib import Path

import cv2
import numpy as np

from laa3d_devkit import LAA3D, Box, Boxes, Camera
from laa3d_devkit.geometry import CORNER_SIGNS, FACES
from laa3d_devkit.media import load_mesh
from laa3d_devkit.utils.typing import AnyArray, FloatArray

_SUPERSAMPLED_SIZE_PX = 512  # supersampling gives thin arms fractional pixel coverage
_SUBPIXEL_BITS = 4
_UNIT_CUBOID = CORNER_SIGNS[[triangle for face in FACES for triangle in combinations(face, 3)]] / 2


class Silhouettes:
    """Rasterizes a dataset's meshes, or the cuboid of an aircraft without a mesh."""

    def __init__(self, ds: LAA3D) -> None:
        self._meshes = {
            aircraft_type.name: (_load_triangles(ds.root / aircraft_type.mesh), aircraft_type.size)
            for aircraft_type in ds.aircraft_type
            if aircraft_type.mesh
        }

    def compute_coverage(self, boxes: Boxes, camera: Camera) -> AnyArray:
        """Return the (height, width) float32 fraction of each pixel of `camera` covered by the aircraft of `boxes`."""
        covered = np.zeros((camera.height, camera.width), np.float32)
        for box, box2d in zip(boxes, boxes.box2d(camera), strict=True):
            if not np.isnan(box2d[0]):
                left, top, right, bottom = map(int, [*np.floor(box2d[:2]), *np.ceil(box2d[2:])])
                if (part := covered[top:bottom, left:right]).size:
                    np.maximum(part, self._rasterize_box(box, camera.crop(left, top, *part.shape[::-1])), out=part)
        return covered

    def _rasterize_box(self, box: Box, window: Camera) -> AnyArray:
        triangles_m, nominal_m = self._meshes.get(box.aircraft_type or "", (_UNIT_CUBOID * box.size, None))
        if nominal_m is not None:
            triangles_m = triangles_m * box.size / nominal_m
        zoom = max(_SUPERSAMPLED_SIZE_PX // max(window.width, window.height), 1)
        enlarged = window.resize(zoom * window.width, zoom * window.height)
        # From the corners, which are level if the rotation is missing.
        camera_R_body = (box.corners().T @ CORNER_SIGNS) / (4 * box.size)
        triangles_px = enlarged.project(triangles_m @ camera_R_body.T + box.center) - 0.5
        canvas = np.zeros((enlarged.height, enlarged.width), np.uint8)
        drawable = triangles_px[(np.abs(triangles_px) < 2**15).all(axis=(1, 2))]
        for triangle in np.rint(drawable * 2**_SUBPIXEL_BITS).astype(np.int32):
            cv2.fillConvexPoly(canvas, triangle, (255,), shift=_SUBPIXEL_BITS)
        return cv2.resize(canvas, (window.width, window.height), interpolation=cv2.INTER_AREA) / np.float32(255)


def _load_triangles(path: Path) -> FloatArray:
    """Return (T, 3, 3) triangles in the body frame."""
    return load_mesh(path, lambda mesh: np.asarray(mesh.triangles))
