"""Procedural meshes of birds and balloons, which the simulator flies as labelled negatives."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import trimesh
from numpy.random import Generator

from laa3d_devkit.sim.aircraft import MeshType
from laa3d_devkit.sim.aircraft.shapes import Mesh, PaintRegion, build_superellipsoid, build_tube, build_wing

BIRD_COUNT, BALLOON_COUNT = 48, 14


def write_negative_meshes(output_directory: Path, rng: Generator) -> list[MeshType]:
    """Write random meshes to `output_directory`, and return them as types of the classes Bird and Balloon."""
    output_directory.mkdir(parents=True, exist_ok=True)
    mesh_types = []
    for index in range(BIRD_COUNT + BALLOON_COUNT):
        is_bird = index < BIRD_COUNT
        mesh, face_colors = build_bird(rng) if is_bird else build_balloon(rng)
        path = output_directory / f"{index}.ply"
        colors = face_colors.clip(0, 255).astype(np.uint8).repeat(3, axis=0)
        faces = np.arange(len(colors)).reshape(-1, 3)
        trimesh.Trimesh(mesh.vertices[mesh.faces].reshape(-1, 3), faces, vertex_colors=colors, process=False).export(
            path
        )
        category, span_m = ("Bird", rng.uniform(0.4, 2.2)) if is_bird else ("Balloon", rng.uniform(1, 8))
        speed_mps = 10.0 if is_bird else 2.0
        mesh_types.append(MeshType(f"{category.lower()}-{index}", category, str(path), span_m, speed_mps=speed_mps))
    return mesh_types


def build_bird(rng: Generator) -> tuple[Mesh, np.ndarray]:
    """Return a bird with random proportions and wing pose, and the RGB color of each face."""
    inner_rad = rng.uniform(-0.7, 1.2)
    outer_rad = inner_rad + rng.uniform(-1.0, 0.3)
    chord, girth, neck = rng.uniform(0.11, 0.27), rng.uniform(0.07, 0.16), rng.uniform(0.14, 0.34)
    wrist = np.array([rng.uniform(0, 0.1), 0.23 * np.cos(inner_rad), 0.23 * np.sin(inner_rad)])
    tip = wrist + np.array([rng.uniform(-0.2, 0), 0.28 * np.cos(outer_rad), 0.28 * np.sin(outer_rad)])
    parts = [
        build_superellipsoid([0, 0, 0], [rng.uniform(0.3, 0.45), girth, girth], PaintRegion.TOP),
        build_tube([0.1, 0, 0], [neck, 0, 0.02], 0.3 * girth, PaintRegion.TOP, 0.6),
        build_superellipsoid([neck, 0, 0.02], [0.09, 0.55 * girth, 0.55 * girth], PaintRegion.BELLY),
        build_tube([neck, 0, 0.02], [neck + rng.uniform(0.06, 0.14), 0, 0], 0.012, PaintRegion.TAIL, 0.2),
        build_superellipsoid([-0.22, 0, 0], [rng.uniform(0.12, 0.3), rng.uniform(0.06, 0.2), 0.02], PaintRegion.TIP),
        build_wing([0.02, 0, 0.02], wrist * 1.1, chord, 1).with_mirror(),
        build_wing(wrist * 0.9, tip, chord, rng.uniform(0.2, 0.9), PaintRegion.TIP).with_mirror(),
    ]
    if rng.random() < 0.4:  # splayed primary feathers
        for sweep in np.linspace(-0.5, 0.4, 5) * chord:
            parts.append(
                build_wing((wrist + tip) / 2, tip * 1.1 + [sweep, 0, 0], 0.035, 0.6, PaintRegion.TIP).with_mirror()
            )
    if rng.random() < 0.4:  # legs
        parts.append(
            build_tube(
                [-0.08, 0.02, -0.03], [rng.uniform(-0.4, -0.1), 0.03, -0.12], 0.006, PaintRegion.TAIL
            ).with_mirror()
        )
    mesh = Mesh.concatenate(parts)
    tints = np.array([1, rng.uniform(0.75, 1), rng.uniform(0.6, 1)]) if rng.random() < 0.5 else np.ones(3)
    palette = np.where(
        rng.random((len(PaintRegion), 1)) < 0.6, rng.uniform(25, 250), rng.uniform(20, 250, (len(PaintRegion), 1))
    )
    return mesh, palette[mesh.paint] * tints * rng.uniform(0.85, 1.1, (len(mesh.faces), 1))


def build_balloon(rng: Generator) -> tuple[Mesh, np.ndarray]:
    """Return a striped hot-air balloon or a cluster of toy balloons, and the RGB color of each face."""
    sphere = trimesh.creation.uv_sphere(count=(10, 8))
    heights = sphere.vertices[:, 2:]
    vertices = np.hstack([sphere.vertices[:, :2] * (1 + 0.55 * np.minimum(heights, 0)), heights * rng.uniform(1, 1.3)])
    centers = vertices[sphere.faces].mean(axis=1)
    palette = rng.uniform(20, 255, (len(PaintRegion), 3))
    if rng.random() < 0.6:
        gores = np.floor(np.arctan2(centers[:, 1], centers[:, 0]) * 8 / np.pi) * rng.integers(2)
        bands = np.floor(centers[:, 2] * rng.integers(0, 5))
        envelope = Mesh(vertices, sphere.faces, ((gores + bands) % rng.integers(2, 6)).astype(np.int64))
        parts = [
            envelope,
            build_superellipsoid([0, 0, vertices[:, 2].min() - 0.2], [0.2, 0.2, 0.17], PaintRegion.DARK, 6),
        ]
    else:
        parts = []
        for paint in range(rng.integers(1, 4)):
            center = rng.normal(0, 0.9, 3)
            parts.append(Mesh(vertices + center, sphere.faces, np.full(len(sphere.faces), paint)))
            parts.append(build_tube(center, [0, 0, -3], 0.012, PaintRegion.DARK))
    palette[PaintRegion.DARK] = 45
    mesh = Mesh.concatenate(parts)
    return mesh, palette[mesh.paint]
