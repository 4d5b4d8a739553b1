"""Read Ultralytics' predictions: the text files of `save_txt`, or the `predictions.json` of `save_json`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path, PurePosixPath

import numpy as np

from laa3d_devkit.errors import LAA3DError
from laa3d_devkit.formats.common.directories import find_child, list_files_by_stem, make_missing_input_error
from laa3d_devkit.formats.common.json_reader import Id, JsonRecord, Vector4, extract_numbers, read_json
from laa3d_devkit.formats.common.text_reader import read_lines
from laa3d_devkit.formats.export.context import get_sequence_directory_names
from laa3d_devkit.formats.yolo.reader import BOX_FIELDS, CLASS_FILES, parse_class_indices, parse_normalized_boxes
from laa3d_devkit.tables.arrow import make_dictionary_array, to_arrow
from laa3d_devkit.tables.query.selection import Selection
from laa3d_devkit.tables.results2d import Results2D, build_results2d
from laa3d_devkit.utils.arrays import find_first_true
from laa3d_devkit.utils.text import format_list
from laa3d_devkit.utils.typing import IntArray


class _Prediction(JsonRecord):
    image_id: Id
    category_id: int
    bbox: Vector4
    score: float
    file_name: str | None = None


def read_results2d(source: Path, selection: Selection) -> Results2D:
    """Read `source`: a `predictions.json`, a text file, a directory of text files, or a run's directory."""
    if source.is_dir():
        source = find_child(source, "predictions.json", "labels") or source
    return _read_json(source, selection) if source.suffix.lower() == ".json" else _read_text_files(source, selection)


def _read_text_files(source: Path, selection: Selection) -> Results2D:
    store, directory = selection.store, source if source.is_dir() else source.parent
    names = list(list_files_by_stem(source, ".txt").values()) if source.is_dir() else [source.name]
    names = [name for name in names if name not in CLASS_FILES]
    if not names and directory.name != "labels":  # a run without detections leaves `labels` empty
        raise make_missing_input_error(source, "text files or predictions.json. Predict with save_txt=True")
    stems = [PurePosixPath(name).stem for name in names]
    lines = read_lines(directory, names, separators="")
    lines.check_columns(BOX_FIELDS, ("confidence", "track_id"))
    frames = _find_frames_by_stem(selection, stems, lambda row: str(directory / names[row]))[lines.file]
    size_px = store.get_image_sizes(frames, "Reading YOLO's normalized boxes")
    token_count = lines.count.max(initial=0)
    score = lines.parse_numbers(["confidence"], 5)[:, 0] if token_count > 5 else None
    track_id = lines.get_tokens(6) if token_count > 6 else None
    if token_count == 6 and score is not None and score.max() > 1 and not (score % 1).any():
        track_id, score = to_arrow(score.astype(np.int64)), None  # tracked without save_conf
    return build_results2d(
        selection,
        str(source),
        lines.drop_tokens().format_location,
        frames,
        box2d=parse_normalized_boxes(lines) * np.tile(size_px, 2),
        category=make_dictionary_array(parse_class_indices(lines, store.categories), store.categories),
        score=score,
        track_id=None if track_id is None else track_id.cast("string"),
    )


def _read_json(path: Path, selection: Selection) -> Results2D:
    predictions, categories = read_json(path, list[_Prediction]), selection.store.categories

    def locate_row(row: int) -> str:
        return f"{path}, box {row} (counting from 0)"

    stems = [PurePosixPath(item.file_name).stem if item.file_name else item.image_id for item in predictions]
    class_ids = np.array([item.category_id for item in predictions], np.int64)
    classes = class_ids - _infer_first_class_id(path, class_ids, len(categories), predictions)
    if (row := find_first_true((classes < 0) | (classes >= len(categories)))) is not None:
        raise LAA3DError(f"{locate_row(row)}: category_id is {class_ids[row]}, but the classes are {categories}.")
    xywh = extract_numbers(predictions, "bbox", 4)
    return build_results2d(
        selection,
        str(path),
        locate_row,
        _find_frames_by_stem(selection, stems, locate_row),
        box2d=np.hstack([xywh[:, :2], xywh[:, :2] + xywh[:, 2:]]),
        category=make_dictionary_array(classes, categories),
        score=extract_numbers(predictions, "score"),
    )


def _infer_first_class_id(path: Path, class_ids: IntArray, class_count: int, predictions: Sequence[_Prediction]) -> int:
    """Return 0 or 1. Older Ultralytics releases count from 0, and those that write `file_name` count from 1."""
    if not len(class_ids) or class_ids.min() == 0:
        return 0
    if class_ids.max() >= class_count or predictions[0].file_name:
        return 1
    raise LAA3DError(
        f"{path}: the category_id values {np.unique(class_ids).tolist()} may count from 0 or from 1, depending on "
        "the Ultralytics release. Read the text files of save_txt=True and save_conf=True instead."
    )


def _find_frames_by_stem(selection: Selection, stems: Sequence[Id], locate_row: Callable[[int], str]) -> IntArray:
    """Return the frame row of each of `stems`: the stem of its image, or of that image in a YOLO export.

    Ultralytics' JSON gives a stem of digits as an integer. Frames in `selection` take precedence.
    """
    store = selection.store
    sequence_names = get_sequence_directory_names(store).to_pylist()
    sequences, numbers = (store.get_column("frame", field).tolist() for field in ("sequence", "number"))
    rows_by_stem: dict[Id, set[int]] = defaultdict(set)
    for row, image in enumerate(store.get_column("frame", "image")[:-1]):
        rows_by_stem[f"{sequence_names[sequences[row]]}_{numbers[row]:06d}"].add(row)
        if image is not None:
            rows_by_stem[image_stem := PurePosixPath(image).stem].add(row)
            if image_stem.isdecimal():
                rows_by_stem[int(image_stem)].add(row)
    row_by_stem = {}
    for stem in dict.fromkeys(stems):
        rows = sorted(rows_by_stem[stem])
        rows = [row for row in rows if selection.frame_mask[row]] or rows
        if len(rows) != 1:
            problem = (
                f"the frames {format_list(store.get_frame_tokens(np.array(rows)), 4)} all have the image {stem!r}. "
                "Name one split with --split (split=), or predict"
                if rows
                else f"no frame has an image named {stem!r}. Predict on the dataset's images, or"
            )
            raise LAA3DError(f"{locate_row(stems.index(stem))}: {problem} on those of `laa3d export yolo`.")
        row_by_stem[stem] = rows[0]
    return np.array([row_by_stem[stem] for stem in stems], np.int64)
