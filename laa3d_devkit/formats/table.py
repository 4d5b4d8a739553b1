"""The box table format: a single file, or a directory with `labels.parquet` and the images."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from laa3d_devkit.errors import LAA3DError
from laa3d_devkit.formats.common.image_size import ImageSize
from laa3d_devkit.tables.arrow import Arrow, Table, dictionary_encode, replace_columns, take_rows, to_numpy
from laa3d_devkit.tables.query.selection import Selection
from laa3d_devkit.tables.results import Results, read_result_table
from laa3d_devkit.tables.results2d import Results2D, read_result_table2d
from laa3d_devkit.tables.storage import label_tables
from laa3d_devkit.tables.table_files import write_table
from laa3d_devkit.utils.files import resolve_path

if TYPE_CHECKING:
    from laa3d_devkit.formats.export.context import ExportContext

# Scoring a box table goes through this module, so what only import and export need is loaded by them.


_FILE_NAME = "labels.parquet"
_SIZE_COLUMNS = ("image_width", "image_height")


def _resolve_table_source(source: Any) -> Any:
    is_export = isinstance(source, str | os.PathLike) and os.path.isfile(resolve_path(source) / _FILE_NAME)
    return resolve_path(source) / _FILE_NAME if is_export else source


def read_results(source: Any, selection: Selection) -> Results:
    """Read the results in a box table or in an export directory."""
    return read_result_table(_resolve_table_source(source), selection)


def read_results2d(source: Any, selection: Selection) -> Results2D:
    """Read the 2D boxes of a box table, or project its 3D boxes."""
    return read_result_table2d(_resolve_table_source(source), selection)


def read_labels(source: Any, image_size: ImageSize | None = None) -> label_tables.Labels:
    """Read a box table. Missing image sizes come from one image per sequence, or from `image_size`."""
    from laa3d_devkit.formats.common.camera_columns import fill_missing_sizes
    from laa3d_devkit.tables.box_table import read_label_table

    labels = read_label_table(_resolve_table_source(source))
    frame, root = labels.frame, labels.image_root or Path.cwd()
    columns = [
        frame[name] if name in frame.schema.names else pa.nulls(len(frame), pa.int64()) for name in _SIZE_COLUMNS
    ]
    size = np.stack([*map(to_numpy, columns)], axis=1)
    if (size == -1).all(axis=1).any():
        images = frame["image"] if "image" in frame.schema.names else None
        width, height = fill_missing_sizes(size, root, images, dictionary_encode(frame["sequence"])[0], image_size).T
        frame = replace_columns(frame, image_width=width, image_height=height)
    return replace(labels, frame=frame, image_root=root)


def write_export(export: ExportContext) -> None:
    """Write `labels.parquet`, with the images under `images/`."""
    from laa3d_devkit.formats.export.context import make_image_paths

    export.export_images(images := make_image_paths(export))
    write_table(export.directory / _FILE_NAME, _build_box_table(export, images))


def write_file(export: ExportContext, *, force: bool) -> None:
    """Write a single file whose `image` column points to the dataset's images. `force` replaces an existing file."""
    from laa3d_devkit.formats.export.serialization import concat_strings

    if export.images == "copy":
        raise LAA3DError(f"{export.destination} is one file, which cannot hold images. Export to a directory instead.")
    if export.destination.is_relative_to(export.store.root / "tables") or export.destination.name == "laa3d.json":
        raise LAA3DError(f"{export.destination} would replace a part of a dataset. Choose another name.")
    relative_root = Path(os.path.relpath(export.store.image_root, export.destination.parent)).as_posix()
    images = concat_strings(
        "" if relative_root == "." else f"{relative_root}/",
        take_rows(export.store.get_arrow_column("frame", "image"), export.frames),
    )
    table = _build_box_table(export, images if export.images == "link" else None, uses_source_images=True)
    write_table(export.destination, table, force=force)


def _build_box_table(export: ExportContext, images: Arrow | None, *, uses_source_images: bool = False) -> Table:
    from laa3d_devkit.tables.box_table import labels_to_table
    from laa3d_devkit.tables.validation.orientations import preserve_stored_orientations

    store = export.store
    labels = label_tables.read_labels(store, export.frames, export.boxes)
    if uses_source_images and images is not None:
        labels = preserve_stored_orientations(labels)
    frame = replace_columns(labels.frame, image=images if store.has_column("frame", "image") else None)
    if any(store.has_column("aircraft_type", name) for name in ("size", "keypoints", "mesh")):
        export.notes.append("A box table names aircraft types, but not their nominal sizes, keypoints and meshes.")
    return labels_to_table(replace(labels, frame=frame))
