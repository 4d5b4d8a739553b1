"""Validate results and export them in a format for submission."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from laa3d_devkit.dataset import BaseDataset
from laa3d_devkit.errors import LAA3DError, log_warning
from laa3d_devkit.eval.protocol import Protocol
from laa3d_devkit.eval.validation import validate_results
from laa3d_devkit.formats.result_export import get_result_writer, write_results
from laa3d_devkit.formats.result_export2d import write_results2d
from laa3d_devkit.tables.results2d import Results2D
from laa3d_devkit.utils.files import resolve_path
from laa3d_devkit.utils.text import format_count
from laa3d_devkit.utils.typing import PathLike


def export_results(
    format: str,
    ds: BaseDataset,
    results: Any,
    dst: PathLike,
    *,
    results_format: str = "table",
    task: str | None = None,
    protocol: Protocol | PathLike = "laa3d",
    snap_sizes: bool = False,
    force: bool = False,
) -> list[str]:
    """Validate the results in the frames of `ds`, and write them atomically with the ids of `export_dataset`.

    No labels are needed. The output is read back and compared with `results` before it becomes `dst`.

    Args:
        format: "table", "laa3d", "kitti", "kitti-tracking", "coco", "omni3d", "nuscenes" or "bop"; or "yolo" or
            "mot", which take 2D boxes and project 3D ones. 2D results can also be written as "table" or "coco".
        ds: The split or selection that the results are for.
        results: Anything that `LAA3D.read_results` accepts.
        dst: The output file; a directory for "kitti", "kitti-tracking", "yolo" and "mot".
        results_format: The format of `results`.
        task: "detection" omits track ids, and "tracking" requires them. By default they are written if present.
        protocol: The protocol to validate with: `laa3d`, `authors`, the path of a TOML file, or a `Protocol`.
        snap_sizes: For "bop", which stores an object id in place of a size: use the object of the nearest size.
        force: Whether to replace an existing `dst`.

    Returns:
        Warnings about the data that was omitted or changed.
    """
    format, writer = get_result_writer(format)
    if task not in (None, "detection", "tracking"):
        raise LAA3DError(f"task (--task) must be detection or tracking, got {task!r}.")
    if writer is None or ds.is_2d or isinstance(results, Results2D) or get_result_writer(results_format)[1] is None:
        return _export_results2d(format, ds, ds.read_results2d(results, results_format), dst, task, force)
    if task == "tracking" and not writer.has_tracks:
        raise LAA3DError(f"The format {format} has no track ids. Choose one that has, such as kitti-tracking.")
    all_results = ds.read_results(results, results_format)
    has_tracks = all_results.track_id is not None and all_results.track_id.null_count < len(all_results)
    if task == "detection" or (task is None and not has_tracks):
        all_results = replace(all_results, track_id=None, untracked=None)
    is_tracking = task == "tracking" or (task is None and has_tracks and writer.has_tracks)
    validate_results(ds, all_results, "tracking" if is_tracking else "detection", protocol=protocol)
    selected = all_results.select(ds)
    notes = [*selected.notes, *write_results(format, selected, resolve_path(dst), snap_sizes=snap_sizes, force=force)]
    if omitted_count := len(all_results) - len(selected):
        notes.append(f"Omitted {format_count(omitted_count, 'box', 'boxes')} in frames outside the selection.")
    for note in notes:
        log_warning(note)
    return notes


def _export_results2d(
    format: str, ds: BaseDataset, results: Results2D, dst: PathLike, task: str | None, force: bool
) -> list[str]:
    if task == "tracking" and results.track_id is None:
        raise LAA3DError(f"{results.name} has no track ids, which task='tracking' (--task) requires.")
    rows = ds.selection.frame_mask[results.frame_indices].nonzero()[0]
    if len(results) and not len(rows):
        raise LAA3DError(f"None of the boxes in {results.name} is in the selection ({ds.selection}). Check --split.")
    selected = results.take_rows(rows)
    selected = replace(selected, track_id=None) if task == "detection" else selected
    write_results2d(format, selected, resolve_path(dst), force=force)
    notes = list(results.notes)
    if omitted_count := len(results) - len(rows):
        notes.append(f"Omitted {format_count(omitted_count, 'box', 'boxes')} in frames outside the selection.")
    for note in notes:
        log_warning(note)
    return notes
