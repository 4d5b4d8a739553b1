"""Write 2D results as a box table, a COCO list, Ultralytics' text files or MOTChallenge files."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path

import msgspec
import numpy as np

from laa3d_devkit.errors import LAA3DError
from laa3d_devkit.formats import registry
from laa3d_devkit.formats.common import ids
from laa3d_devkit.formats.export.context import get_sequence_directory_names, make_safe_file_names
from laa3d_devkit.formats.result_export import stage_results
from laa3d_devkit.tables.arrow import dictionary_encode, remap_codes
from laa3d_devkit.tables.results2d import Results2D
from laa3d_devkit.tables.storage.export_ids import get_export_ids
from laa3d_devkit.tables.table_files import write_table
from laa3d_devkit.utils.arrays import find_first_true
from laa3d_devkit.utils.text import format_list
from laa3d_devkit.utils.typing import FloatArray, IntArray


def write_results2d(format: str, results: Results2D, destination: Path, *, force: bool) -> None:
    """Write `results`, which are all in their selection, to `destination` in `format`, and read them back."""
    if format not in _WRITER_BY_FORMAT:
        raise LAA3DError(f"The format {format} needs 3D results. For 2D ones, use: {', '.join(_WRITER_BY_FORMAT)}.")
    is_directory = format in ("yolo", "mot")
    with stage_results(format, results.store, destination, is_directory=is_directory, force=force) as path:
        _WRITER_BY_FORMAT[format](results, path)
        actual = registry.read_results2d(format, path, results.selection)
        if not np.array_equal(np.sort(actual.frame_indices), np.sort(results.frame_indices)):
            raise LAA3DError(f"{results.name}: the format {format} changes some boxes' frames. Export them as a table.")


def _get_class_indices(results: Results2D) -> IntArray:
    """Return each box's index in the dataset's classes. Raise if the dataset does not have a class."""
    categories = list(results.store.categories)
    index_by_code = [categories.index(name) if name in categories else -1 for name in results.category_names]
    class_indices = remap_codes(results.category, index_by_code)
    if (row := find_first_true(class_indices < 0)) is not None:
        raise LAA3DError(
            f"{results.locate_row(row)}: the class {results.category_names[results.category[row]]!r} is not among the "
            f"dataset's ({format_list(categories)}). Remove or rename those boxes."
        )
    return class_indices


def _get_xywh(results: Results2D) -> FloatArray:
    box2d = results.boxes.box2d
    return np.hstack([box2d[:, :2], box2d[:, 2:] - box2d[:, :2]])


def _get_track_numbers(results: Results2D) -> IntArray:
    """Return a positive integer for each box's track id, or -1 if it has none."""
    if results.track_id is None:
        return np.full(len(results), -1)
    codes = dictionary_encode(results.track_id)[0]
    return np.where(codes < 0, -1, codes + 1)


def _write_text_files(directory: Path, all_names: Iterable[str], named_lines: Iterable[tuple[str, str]]) -> None:
    """Write the lines of each file name, and an empty file for each other name in `all_names`."""
    lines_by_name = defaultdict[str, list[str]](list, {name: [] for name in all_names})
    for name, line in named_lines:
        lines_by_name[name].append(f"{line}\n")
    for name, lines in lines_by_name.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text("".join(lines), encoding="utf-8")


def _write_coco(results: Results2D, path: Path) -> None:
    columns = {
        "image_id": ids.get_frame_ids(results.store)[results.frame_indices].tolist(),
        "category_id": get_export_ids(results.store, "category")[_get_class_indices(results)].tolist(),
        "bbox": _get_xywh(results).tolist(),
        "score": np.asarray(results.boxes.score).tolist(),
    }
    if results.track_id is not None:
        columns["track_id"] = results.track_id.to_pylist()
    records = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
    path.write_bytes(msgspec.json.encode(records))


def _write_yolo(results: Results2D, directory: Path) -> None:
    store, xywh = results.store, _get_xywh(results)
    sequence_names = get_sequence_directory_names(store).to_pylist()
    sequences, numbers = (store.get_column("frame", field)[results.frame_indices] for field in ("sequence", "number"))
    xywh[:, :2] += xywh[:, 2:] / 2
    normalized = xywh / np.tile(store.get_image_sizes(results.frame_indices, "YOLO's normalized boxes"), 2)
    names = (f"labels/{sequence_names[row]}_{number:06d}.txt" for row, number in zip(sequences, numbers, strict=True))
    rows = zip(_get_class_indices(results), normalized.tolist(), np.asarray(results.boxes.score).tolist(), strict=True)
    lines = [" ".join(map(str, (class_index, *box, score))) for class_index, box, score in rows]
    if results.track_id is not None:
        lines = [f"{line} {track}" for line, track in zip(lines, _get_track_numbers(results), strict=True)]
    (directory / "labels").mkdir()
    _write_text_files(directory, (), zip(names, lines, strict=True))


def _write_mot(results: Results2D, directory: Path) -> None:
    store, xywh = results.store, _get_xywh(results)
    sequence_names = get_sequence_directory_names(store).to_pylist()
    class_names = make_safe_file_names(["images", *store.categories])[1:]
    sequences = store.get_column("frame", "sequence")[results.frame_indices]
    frame_numbers = (ids.get_frame_keys(store)[results.frame_indices] & 0xFFFFFFFF) + 1
    xywh[:, :2] += 1  # MOTChallenge counts pixels from 1
    names = (
        f"{class_names[class_index]}/{sequence_names[row]}.txt"
        for class_index, row in zip(_get_class_indices(results), sequences, strict=True)
    )
    scores = np.asarray(results.boxes.score).tolist()
    rows = zip(frame_numbers, _get_track_numbers(results), xywh.tolist(), scores, strict=True)
    lines = (",".join(map(str, (number, track, *box, score, -1, -1, -1))) for number, track, box, score in rows)
    # TrackEval requires a file for every sequence.
    selected_names = [sequence_names[row] for row in results.selection.get_row_indices("sequence")]
    all_names = (f"{class_name}/{name}.txt" for class_name in class_names for name in selected_names)
    _write_text_files(directory, all_names, zip(names, lines, strict=True))


_WRITER_BY_FORMAT: dict[str, Callable[[Results2D, Path], None]] = {
    "table": lambda results, path: write_table(path, results.to_arrow()),
    "coco": _write_coco,
    "yolo": _write_yolo,
    "mot": _write_mot,
}
