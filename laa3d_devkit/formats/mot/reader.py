"""Read MOTChallenge's ground truth and results. Frames and pixels count from 1 in the files, but from 0 here."""

from __future__ import annotations

import configparser
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from laa3d_devkit.errors import LAA3DError
from laa3d_devkit.formats.common import ids
from laa3d_devkit.formats.common.camera_columns import make_size_columns, read_image_sizes
from laa3d_devkit.formats.common.directories import (
    find_child,
    list_files_by_stem,
    list_subdirectories,
    make_missing_input_error,
)
from laa3d_devkit.formats.common.image_size import ImageSize, parse_image_size
from laa3d_devkit.formats.common.result_builder import require_frames
from laa3d_devkit.formats.common.text_reader import TokenizedLines, read_lines
from laa3d_devkit.formats.export.context import get_sequence_directory_names, make_safe_file_names
from laa3d_devkit.formats.mot.writer import BENCHMARK
from laa3d_devkit.media.listing import list_image_files
from laa3d_devkit.tables.arrow import make_dictionary_array, make_table, to_arrow
from laa3d_devkit.tables.query.selection import Selection
from laa3d_devkit.tables.results2d import Results2D, build_results2d
from laa3d_devkit.tables.storage.label_tables import Labels, concatenate_labels
from laa3d_devkit.utils.arrays import find_first_true
from laa3d_devkit.utils.files import read_text
from laa3d_devkit.utils.typing import BoolArray, FloatArray, IntArray

DEFAULT_CATEGORY = "object"

_REQUIRED_FIELDS = ("frame", "id", "left", "top", "width", "height")
_OPTIONAL_FIELDS = ("confidence", "class", "visibility", "z")
_MAX_DEPTH = 4
_MAX_FRAME_COUNT = 10**7


def read_labels(source: Path, image_size: ImageSize | None = None) -> Labels:
    """Read `source`: a `gt.txt`, a sequence's directory, or a directory tree of sequences."""
    files = [source] if source.is_file() else list(_find_ground_truth_files(source, _MAX_DEPTH))
    if not files:
        raise make_missing_input_error(source, "gt/gt.txt")
    files_by_sequence: dict[tuple[str, str], list[Path]] = defaultdict(list)
    for path in files:
        directory = _get_sequence_directory(path)
        name = directory.name if path.name.casefold() == "gt.txt" else path.stem
        files_by_sequence[_parse_split_name(directory.parent.name), name].append(path)
    names = [name for _, name in files_by_sequence]
    has_unique_names = len(set(names)) == len(names)
    parts = [
        _read_sequence(name if has_unique_names or not split else f"{split}/{name}", split, paths, image_size)
        for (split, name), paths in files_by_sequence.items()
    ]
    return concatenate_labels(parts, source if source.is_dir() else source.parent)


def _find_ground_truth_files(directory: Path, depth: int) -> Iterator[Path]:
    if path := find_child(find_child(directory, "gt") or directory, "gt.txt"):
        yield path
    elif depth:
        for child in list_subdirectories(directory):
            yield from _find_ground_truth_files(child, depth - 1)


def _get_sequence_directory(path: Path) -> Path:
    return path.parent.parent if path.parent.name.casefold() == "gt" else path.parent


def _parse_split_name(directory_name: str) -> str:
    """Return the split of a directory such as `train`, `MOT17-train` or `LAA3D-night`; "" if it names none."""
    if directory_name.startswith(f"{BENCHMARK}-"):
        name = directory_name.removeprefix(f"{BENCHMARK}-")
        return "" if name in ("all", "unsplit") else name
    name = directory_name.rpartition("-")[2].casefold()
    return name if name in ("train", "val", "test") else ""


def _read_boxes(directory: Path, names: Sequence[str]) -> tuple[TokenizedLines, IntArray, IntArray, FloatArray]:
    """Return the lines of the files `names`, and each one's frame number from 0, track id and x1, y1, x2, y2."""
    lines = read_lines(directory, names, separators=",;")
    lines.check_columns(_REQUIRED_FIELDS, _OPTIONAL_FIELDS)
    xywh = lines.parse_numbers(_REQUIRED_FIELDS[2:], 2)
    box2d = np.hstack([xywh[:, :2], xywh[:, :2] + xywh[:, 2:]]) - 1
    return lines, lines.parse_integers("frame", 0, 1) - 1, lines.parse_integers("id", 1, -1), box2d


def _parse_optional_column(lines: TokenizedLines, name: str, default: float) -> FloatArray:
    """Parse the field `name` of `lines`. In a line of ten values, the last three are a world position instead."""
    column, values = len(_REQUIRED_FIELDS) + _OPTIONAL_FIELDS.index(name), np.full(len(lines), default, float)
    is_present = (lines.count > column) & ((lines.count < 10) | (name == "confidence"))
    values[is_present] = lines[is_present].parse_numbers([name], column)[:, 0]
    return values


def _read_class_names(path: Path, lines: TokenizedLines, is_ignored: BoolArray) -> list[str]:
    """Return the class of each line of the `gt.txt` at `path`."""
    split_directory = _get_sequence_directory(path).parent
    if split_directory.name.startswith(f"{BENCHMARK}-"):  # an export has one tree for each class
        return [split_directory.parent.name] * len(lines)
    class_ids = _parse_optional_column(lines, "class", 1).astype(np.int64)
    if (labels_path := find_child(path.parent, "labels.txt")) is None:
        return [DEFAULT_CATEGORY if number <= 1 else f"class {number}" for number in np.where(is_ignored, 1, class_ids)]
    names = [name.strip() for name in read_text(labels_path).splitlines()]
    if (row := find_first_true((class_ids < 1) | (class_ids > len(names)))) is not None:
        lines.raise_row_error(row, f"class is {class_ids[row]}, but {labels_path} has the classes 1 to {len(names)}")
    return [names[number - 1] for number in class_ids]


def _read_sequence_info(directory: Path) -> tuple[str, int, float, ImageSize | None]:
    """Return the image directory's name, frame count, frame rate and image size of `seqinfo.ini`, or defaults."""
    parser = configparser.ConfigParser(interpolation=None)
    try:
        if path := find_child(directory, "seqinfo.ini"):
            parser.read_string(read_text(path))
        info = dict(parser["Sequence"]) if path else {}
        size = parse_image_size((int(info["imwidth"]), int(info["imheight"]))) if "imwidth" in info else None
        return info.get("imdir", "img1"), int(info.get("seqlength", 0)), float(info.get("framerate", "nan")), size
    except (configparser.Error, KeyError, ValueError) as error:
        raise LAA3DError(f"{directory / 'seqinfo.ini'} is invalid: {error!r}. Correct or remove it.") from error


def _read_sequence(name: str, split: str, paths: Sequence[Path], image_size: ImageSize | None) -> Labels:
    """Read the sequence `name` from its `gt.txt` files `paths`, of which an export has one for each class."""
    directory = _get_sequence_directory(paths[0])
    if len(paths) > 1 and not directory.parent.name.startswith(f"{BENCHMARK}-"):
        raise LAA3DError(f"{paths[0]} and {paths[1]} are both of a sequence {name!r}. Rename or import one of them.")
    root = Path(os.path.commonpath([path.parent for path in paths]))
    lines, numbers, track_ids, box2d = _read_boxes(root, [str(path.relative_to(root)) for path in paths])
    image_directory_name, stated_count, frame_rate_hz, stated_size = _read_sequence_info(directory)
    images = list_image_files(directory / image_directory_name) if (directory / image_directory_name).is_dir() else []
    first_stem = images[0].stem if images else ""
    is_numbered = all(image.stem.isdecimal() for image in images) and first_stem.strip("0") != ""
    image_by_number = {int(image.stem) - 1 if is_numbered else index: image for index, image in enumerate(images)}
    frame_count = stated_count or int(max(image_by_number, default=numbers.max(initial=0))) + 1
    if not 0 < frame_count <= _MAX_FRAME_COUNT:
        raise LAA3DError(f"{directory} has {frame_count:,} frames, but the limit is {_MAX_FRAME_COUNT:,}.")
    if (row := find_first_true(numbers >= frame_count)) is not None:
        lines.raise_row_error(row, f"frame is {numbers[row] + 1}, but the sequence has {frame_count} frames")
    # Where there are images, a frame that has neither an image nor a box was not exported.
    frame_numbers = np.union1d(list(image_by_number), numbers) if images else np.arange(frame_count)
    size_px = read_image_sizes(directory, [str(images[0]) if images else None], stated_size or image_size)
    is_ignored = _parse_optional_column(lines, "confidence", 1) == 0
    visibility = _parse_optional_column(lines, "visibility", np.nan)
    categories = [
        category
        for index, path in enumerate(paths)
        for category in _read_class_names(path, lines[lines.file == index], is_ignored[lines.file == index])
    ]
    image_paths = [image_by_number.get(number) for number in frame_numbers.tolist()]
    lines = lines.drop_tokens()
    return Labels(
        frame=make_table(
            sequence=[name] * len(frame_numbers),
            number=frame_numbers,
            image=[path and f"{image_directory_name}/{path.name}" for path in image_paths] if images else None,
            **make_size_columns(size_px.repeat(len(frame_numbers), axis=0)),
        ),
        annotation=make_table(
            frame=frame_numbers.searchsorted(numbers),
            category=to_arrow(categories).cast("string"),
            track_id=to_arrow(track_ids).cast("string"),
            box2d=box2d,
            visibility=np.where(visibility >= 0, visibility, np.nan),
            ignored=is_ignored if is_ignored.any() else None,
        ),
        sequence=make_table(name=[name], frame_rate_hz=np.array([frame_rate_hz])),
        splits={split: np.arange(len(frame_numbers))} if split else {},
        image_root=directory,
        locate_row=lambda table, row: str(directory) if table == "frame" else lines.format_location(row),
    )


def read_results2d(source: Path, selection: Selection) -> Results2D:
    """Read `<sequence>.txt`, a directory of such files, or a directory with one such subdirectory for each class."""
    store, directory = selection.store, source if source.is_dir() else source.parent
    names = [source.name] if source.is_file() else _list_result_files(source, _MAX_DEPTH)
    if not names:
        raise make_missing_input_error(source, "<sequence>.txt files")
    lines, slots, track_ids, box2d = _read_boxes(directory, names)
    row_by_name = {name: row for row, name in enumerate(get_sequence_directory_names(store).to_pylist())}
    row_by_name |= {name: row for row, name in enumerate(store.get_column("sequence", "name")[:-1])}
    only_sequence = 0 if store.row_counts["sequence"] == 1 and len(names) == 1 else -1
    sequences = np.array([row_by_name.get(Path(name).stem, only_sequence) for name in names])
    if (index := find_first_true(sequences < 0)) is not None:
        raise LAA3DError(f"{directory / names[index]}: the dataset has no sequence {Path(names[index]).stem!r}.")
    keys = ids.pack_keys(ids.get_sequence_ids(store)[sequences[lines.file]], slots)
    frames = require_frames(
        ids.find_rows(keys, ids.get_frame_keys(store)),
        lines.format_location,
        lambda row: f"frame {slots[row] + 1} (counting from 1) in this sequence",
    )
    classes = np.array([_find_result_class(directory / name, selection) for name in names])
    score = _parse_optional_column(lines, "confidence", -1)
    return build_results2d(
        selection,
        str(source),
        lines.drop_tokens().format_location,
        frames,
        box2d=box2d,
        category=make_dictionary_array(classes[lines.file], store.categories),
        score=None if (score == -1).all() else score,
        track_id=to_arrow(track_ids).cast("string"),
    )


def _list_result_files(directory: Path, depth: int) -> list[str]:
    """List the text files of `directory`, or else those of its subdirectories, relative to it."""
    names = list(list_files_by_stem(directory, ".txt").values())
    children = list_subdirectories(directory) if depth and not names else []
    return names + [f"{child.name}/{name}" for child in children for name in _list_result_files(child, depth - 1)]


def _find_result_class(path: Path, selection: Selection) -> int:
    """Return the index of the class that a directory above `path` names, or else of the only annotated class."""
    store = selection.store
    directory_names = [name.casefold() for name in make_safe_file_names(["images", *store.categories])[1:]]
    for parent in list(path.parents)[:_MAX_DEPTH]:
        if parent.name.casefold() in directory_names:
            return directory_names.index(parent.name.casefold())
    classes = np.unique(store.get_column("annotation", "category")[selection.annotation_mask])
    if len(classes) != 1 and len(store.categories) != 1:
        raise LAA3DError(
            f"{path}: MOT results name no class, and the dataset has {store.categories}. "
            f"Put each class's files into a directory of its name, as in {store.categories[0]}/{path.name}."
        )
    return int(classes[0]) if len(classes) else 0
