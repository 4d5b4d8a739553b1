"""BOP object models. An `obj_id` identifies one rigid model: a class, an aircraft type and a size."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

from laa3d_devkit.formats.common.json_reader import Count, JsonRecord, extract_numbers, read_json
from laa3d_devkit.formats.export.context import ExportContext
from laa3d_devkit.formats.export.serialization import encode_json
from laa3d_devkit.geometry import CORNER_SIGNS, FACES
from laa3d_devkit.tables.arrow import Table, make_table
from laa3d_devkit.tables.schema.records import SCHEMA
from laa3d_devkit.tables.storage.export_ids import get_export_ids
from laa3d_devkit.tables.storage.object_ids import parse_object_type_names
from laa3d_devkit.tables.storage.store import Store
from laa3d_devkit.utils.text import show_progress
from laa3d_devkit.utils.typing import FloatArray, IntArray

MM_PER_M = 1000.0

_ORIGIN_KEYPOINT = "model_origin"


class _ModelInfo(JsonRecord):
    min_x: float
    min_y: float
    min_z: float
    size_x: float
    size_y: float
    size_z: float
    category: str | None = None


@dataclass(frozen=True, eq=False)
class ObjectModels:
    """One row for each object."""

    ids: IntArray
    category: list[str]
    size_m: FloatArray
    origin_m: FloatArray
    """The model origin relative to the box center, in the body frame."""

    @property
    def names(self) -> list[str]:
        """The aircraft type name of each object."""
        return [format_type_name(number) for number in self.ids.tolist()]

    def to_aircraft_type_table(self) -> Table:
        """Return the aircraft type table from which `get_dataset_models` recovers these objects."""
        origins = [[(_ORIGIN_KEYPOINT, origin)] for origin in self.origin_m.tolist()]
        keypoints = pa.array(origins, SCHEMA["aircraft_type"]["keypoints"].type)
        return make_table(name=self.names, category=self.category, size=self.size_m, keypoints=keypoints)


def format_type_name(obj_id: int) -> str:
    """Return the aircraft type name of `obj_id`."""
    return f"obj_{obj_id:06d}"


def read_models(path: Path) -> ObjectModels:
    """Read a `models_info.json` file."""
    infos = read_json(path, dict[Count, _ModelInfo])
    records = list(infos.values())
    min_corner_m, size = (
        np.stack([extract_numbers(records, f"{name}_{axis}") for axis in "xyz"], axis=1) / MM_PER_M
        for name in ("min", "size")
    )
    categories = [info.category or format_type_name(number) for number, info in infos.items()]
    return ObjectModels(np.array(list(infos), np.int64), categories, size, -(min_corner_m + size / 2))


def is_imported(store: Store) -> bool:
    """Return whether any aircraft type of `store` is a BOP object."""
    return bool((parse_object_type_names(store) >= 0).any())


def get_dataset_models(store: Store) -> tuple[ObjectModels, IntArray]:
    """Return the objects of `store` with their stored ids, and the object index of each annotation."""
    obj_ids, first_rows, model_rows = np.unique(get_export_ids(store, "object"), return_index=True, return_inverse=True)
    type_ids = parse_object_type_names(store)
    # Imported objects without an annotation, as in a test split without labels, can still occur in results.
    unused_types = np.flatnonzero((type_ids >= 0) & ~np.isin(type_ids, obj_ids))
    category, size_m = (
        np.concatenate(
            [store.get_column("annotation", name)[first_rows], store.get_column("aircraft_type", name)[unused_types]]
        )
        for name in ("category", "size")
    )
    types = np.append(store.get_column("annotation", "aircraft_type")[first_rows], unused_types)
    origins_m = [
        dict(pairs or ()).get(_ORIGIN_KEYPOINT, [0.0] * 3) for pairs in store.get_column("aircraft_type", "keypoints")
    ]
    names = store.get_column("category", "name")[category].tolist()
    return ObjectModels(
        np.append(obj_ids, type_ids[unused_types]), names, size_m, np.array(origins_m)[types]
    ), model_rows


def write_models(export: ExportContext, models: ObjectModels, used: IntArray) -> None:
    """Write `models/` and its copy `models_eval/`: `models_info.json`, and each object's box as a mesh."""
    size_mm, names = models.size_m * MM_PER_M, models.names
    low_mm = -models.origin_m * MM_PER_M - size_mm / 2
    infos = {
        int(models.ids[row]): {
            "diameter": float(np.linalg.norm(size_mm[row])),
            **{f"min_{axis}": value for axis, value in zip("xyz", low_mm[row].tolist(), strict=True)},
            **{f"size_{axis}": value for axis, value in zip("xyz", size_mm[row].tolist(), strict=True)},
            "category": models.category[row],
        }
        for row in used.tolist()
    }
    meshes = [
        _format_ply(low_mm[row] + size_mm[row] * (_VERTEX_SIGNS + 1) / 2)
        for row in show_progress(used, "Models", unit="model")
    ]
    files = ["models_info.json", *(f"{names[row]}.ply" for row in used)]
    for directory in ("models", "models_eval"):
        export.write_files(directory, files, [encode_json(infos), *meshes])
    export.warn_count(
        len(used), "Wrote {}, one for each aircraft type and size. Each mesh is the 3D box.", "BOP object"
    )


_VERTEX_SIGNS = CORNER_SIGNS[FACES].reshape(-1, 3)
"""(24, 3): four vertices for each face, so that each vertex has its face's normal."""
_VERTEX_NORMALS = np.repeat(CORNER_SIGNS[FACES].mean(axis=1), 4, axis=0)
_PLY_HEADER = (
    "ply\nformat ascii 1.0\nelement vertex 24\n"
    + "".join(f"property float {name}\n" for name in ("x", "y", "z", "nx", "ny", "nz"))
    + "element face 12\nproperty list uchar int vertex_indices\nend_header\n"
)
_PLY_VERTICES = "".join(f"%.3f %.3f %.3f {x:g} {y:g} {z:g}\n" for x, y, z in _VERTEX_NORMALS.tolist())
_PLY_FACES = "".join(f"3 {a} {b} {c}\n3 {a} {c} {d}\n" for a, b, c, d in np.arange(24).reshape(6, 4).tolist())


def _format_ply(vertices_mm: FloatArray) -> bytes:
    return (_PLY_HEADER + _PLY_VERTICES % tuple(vertices_mm.ravel().tolist()) + _PLY_FACES).encode()
