"""The aircraft types of a box table, kept in its metadata because its rows have only their names."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import pyarrow as pa

from laa3d_devkit.errors import LAA3DError
from laa3d_devkit.tables.arrow import Table
from laa3d_devkit.tables.storage.edits import AircraftTypeEdit
from laa3d_devkit.tables.storage.journal import build_aircraft_type_table, read_aircraft_types
from laa3d_devkit.tables.storage.label_tables import Labels
from laa3d_devkit.tables.storage.meshes import list_mesh_files
from laa3d_devkit.tables.storage.store import Store
from laa3d_devkit.utils.files import resolve_path

METADATA_KEY = "laa3d_aircraft_types"
"""The key in an Arrow schema's metadata, and in a pandas data frame's `attrs`."""

STORED_FRAMES_KEY = "laa3d_stored_frames"
"""Marks a table from `to_arrow`, in which an empty `exif_applied` means False."""

_MESH_SUFFIXES = (".obj", ".ply", ".stl", ".off", ".glb", ".gltf", ".dae", ".3mf")


class _TypeMetadata(msgspec.Struct):
    aircraft_types: list[AircraftTypeEdit]
    mesh_files: dict[str, str]


def encode_type_metadata(store: Store) -> dict[str, str]:
    """Return the metadata for a box table of `store`; empty if no type has a size, keypoints or a mesh."""
    if not any(store.has_column("aircraft_type", field) for field in ("size", "keypoints", "mesh")):
        return {}
    mesh_files = {name: str(path) for name, path in list_mesh_files(store).items()}
    return {
        METADATA_KEY: msgspec.json.encode(_TypeMetadata([*read_aircraft_types(store).values()], mesh_files)).decode()
    }


def restore_aircraft_types(labels: Labels, source: Any) -> Labels:
    """Return `labels`, which were read from the box table `source`, with the aircraft types in its metadata."""
    if (text := read_metadata(source, METADATA_KEY)) is None:
        return labels
    try:
        metadata = msgspec.json.decode(text, type=_TypeMetadata)
    except msgspec.DecodeError as error:
        raise LAA3DError(f"The table's metadata {METADATA_KEY} is invalid: {error}. Remove that key.") from error
    mesh_files = {name: Path(path) for name, path in metadata.mesh_files.items()}
    for name, path in mesh_files.items():
        if path.suffix.lower() not in _MESH_SUFFIXES or not path.is_file():
            raise LAA3DError(
                f"The table's aircraft type {name!r} has the mesh {path}, which is not a mesh file here. Restore it, "
                f"copy the dataset with ds.save(out), or remove the key {METADATA_KEY} from the table's metadata."
            )
    return replace(labels, aircraft_type=build_aircraft_type_table(metadata.aircraft_types), mesh_files=mesh_files)


def read_metadata(source: Table, key: str) -> str | bytes | None:
    """Return the value of `key` in the metadata of the box table `source`, or None."""
    if isinstance(source, pa.Table):
        metadata = source.schema.metadata
    elif isinstance(source, str | os.PathLike) and Path(source).suffix.lower() in (".parquet", ".pq"):
        import pyarrow.parquet as pq

        with resolve_path(source).open("rb") as file:
            metadata = pq.read_schema(file).metadata
    else:
        return dict(getattr(source, "attrs", {})).get(key)
    return dict(metadata or {}).get(key.encode())
