"""Carrying aircraft types and their mesh files from one dataset into another."""

from __future__ import annotations

import zlib
from dataclasses import replace
from pathlib import Path

import pyarrow as pa

from laa3d_devkit.tables.arrow import replace_columns
from laa3d_devkit.tables.storage.label_tables import Labels
from laa3d_devkit.tables.storage.store import Store
from laa3d_devkit.utils.atomic import write_file_atomically
from laa3d_devkit.utils.files import resolve_path, translate_read_errors


def list_mesh_files(store: Store) -> dict[str, Path]:
    """Return the absolute path of the mesh of each aircraft type that has one, by the type's name."""
    names, meshes = (store.get_column("aircraft_type", field) for field in ("name", "mesh"))
    return {name: store.root / mesh for name, mesh in zip(names, meshes, strict=True) if mesh is not None}


def read_mesh_bytes(path: Path) -> bytes:
    """Return the content of the mesh file `path`."""
    with translate_read_errors(path):
        return path.read_bytes()


def copy_meshes(labels: Labels, root: Path) -> Labels:
    """Copy `labels.mesh_files` into `root`, overwriting nothing, and return `labels` with the copies' paths."""
    if labels.aircraft_type is None or not labels.mesh_files:
        return labels
    names, meshes = (labels.aircraft_type[field].to_pylist() for field in ("name", "mesh"))
    for row, name in enumerate(names):
        if meshes[row] is None or (source := labels.mesh_files.get(name)) is None:
            continue
        content, target = read_mesh_bytes(source), resolve_path(root / meshes[row])
        if not target.is_relative_to(root) or (target.exists() and read_mesh_bytes(target) != content):
            target = root / "meshes" / f"{zlib.crc32(content):08x}" / source.name
        if not target.exists():
            with write_file_atomically(target) as temporary_path:
                temporary_path.write_bytes(content)
        meshes[row] = target.relative_to(root).as_posix()
    aircraft_type = replace_columns(labels.aircraft_type, mesh=pa.array(meshes, pa.string()))
    return replace(labels, aircraft_type=aircraft_type, mesh_files={})
