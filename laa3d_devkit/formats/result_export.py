"""Write results in an external format atomically, and verify them by reading them back."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from laa3d_devkit.errors import LAA3DError
from laa3d_devkit.formats import registry
from laa3d_devkit.formats.bop import results as bop
from laa3d_devkit.formats.coco.result_writer import write_coco_results, write_omni3d_results
from laa3d_devkit.formats.export.result_context import ResultExport
from laa3d_devkit.formats.export.staging import stage_export
from laa3d_devkit.formats.kitti.result_writer import write_object_results, write_tracking_results
from laa3d_devkit.formats.laa3d import convert as laa3d
from laa3d_devkit.formats.laa3d.cache import list_source_pickles
from laa3d_devkit.formats.nuscenes import result_writer as nuscenes
from laa3d_devkit.geometry import angle_between_deg
from laa3d_devkit.tables.results import Results
from laa3d_devkit.tables.storage.manifest import MANIFEST_NAME
from laa3d_devkit.tables.storage.store import Store
from laa3d_devkit.tables.table_files import check_table_path, write_table
from laa3d_devkit.utils.arrays import find_first_true
from laa3d_devkit.utils.atomic import write_file_atomically
from laa3d_devkit.utils.files import check_not_exists

_CENTER_TOLERANCE_M, _ANGLE_TOLERANCE_DEG = 1e-4, 1e-2


@dataclass(frozen=True)
class ResultWriter:
    """A function that writes results, and the properties of its format."""

    write: Callable[[ResultExport, Path], None]
    is_directory: bool = False
    has_tracks: bool = True


_WRITER_BY_FORMAT = {
    "table": ResultWriter(lambda export, path: write_table(path, export.results)),
    "laa3d": ResultWriter(laa3d.write_results),
    "kitti": ResultWriter(write_object_results, is_directory=True, has_tracks=False),
    "kitti-tracking": ResultWriter(write_tracking_results, is_directory=True),
    "coco": ResultWriter(write_coco_results),
    "omni3d": ResultWriter(write_omni3d_results),
    "nuscenes": ResultWriter(nuscenes.write_results),
    "bop": ResultWriter(bop.write_results, has_tracks=False),
}


def get_result_writer(format: str) -> tuple[str, ResultWriter | None]:
    """Return the canonical name of the results format `format`, and its writer of 3D results if it has one."""
    spec = registry.get_format(format, "results")
    name = next(name for name, other in registry.FORMATS.items() if other is spec)
    return name, _WRITER_BY_FORMAT.get(name)


def write_results(format: str, results: Results, destination: Path, *, snap_sizes: bool, force: bool) -> list[str]:
    """Write `results`, which are all in their selection, to `destination` in `format`, and return the warnings."""
    writer, store = _WRITER_BY_FORMAT[format], results.store
    if snap_sizes and format != "bop":
        raise LAA3DError("--snap-sizes (snap_sizes=) is for the format bop only. Leave it out.")
    export = ResultExport(_sort_by_frame(results), snap_sizes)
    if not writer.has_tracks and results.track_id is not None:
        export.results = replace(export.results, track_id=None, untracked=None)
        export.notes.append(f"The format {format} has no track ids, so they were omitted.")
    with stage_results(format, store, destination, is_directory=writer.is_directory, force=force) as path:
        writer.write(export, path)
        _verify_round_trip(export.results, registry.read_results(format, path, results.selection), format)
    return export.notes


def stage_results(
    format: str, store: Store, destination: Path, *, is_directory: bool, force: bool
) -> AbstractContextManager[Path]:
    """Return a context whose path becomes `destination` on success. It never replaces a part of the dataset."""
    protected_paths = [store.root / MANIFEST_NAME, *list_source_pickles(store)]
    if destination in protected_paths or destination.is_relative_to(store.root / "tables"):
        raise LAA3DError(f"{destination} would replace a part of the dataset. Choose another name.")
    if is_directory:
        return stage_export(destination, store, protected_paths, force=force)
    if destination.is_dir():
        raise LAA3DError(f"{destination} is a directory, but {format} results are one file. Give the file's name.")
    if format == "table":
        check_table_path(destination)
    check_not_exists(destination, force=force)
    return write_file_atomically(destination)


def _sort_by_frame(results: Results) -> Results:
    return results.take_rows(np.argsort(results.frame_indices, kind="stable"))


def _verify_round_trip(expected: Results, actual: Results, format: str) -> None:
    """Raise unless `actual` has the frames, poses and scores of `expected`, which is sorted by frame."""
    if len(actual) != len(expected):
        raise LAA3DError(
            f"{expected.name}: {len(actual):,} of {len(expected):,} boxes are read back from the format {format}. "
            "Export them as a table."
        )
    actual = _sort_by_frame(actual)
    is_equal = (
        (actual.frame_indices == expected.frame_indices)
        & (actual.boxes.score == expected.boxes.score)
        & (np.abs(actual.boxes.center - expected.boxes.center).max(axis=1) < _CENTER_TOLERANCE_M)
        & (angle_between_deg(actual.boxes.rotation, expected.boxes.rotation) < _ANGLE_TOLERANCE_DEG)
    )
    if (row := find_first_true(~is_equal)) is not None:
        raise LAA3DError(
            f"{expected.locate_row(row)}: the format {format} changes this box's frame, pose or score. "
            "Export the results as a table."
        )
