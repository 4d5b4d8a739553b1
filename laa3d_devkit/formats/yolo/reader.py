"""Read a YOLO dataset: `data.yaml`, images, and one label file per image."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from laa3d_devkit.errors import LAA3DError
from laa3d_devkit.formats.common.camera_columns import make_size_columns, read_image_sizes
from laa3d_devkit.formats.common.directories import (
    find_child,
    list_files_by_stem,
    list_subdirectories,
    require_single_path,
)
from laa3d_devkit.formats.common.image_size import ImageSize
from laa3d_devkit.formats.common.text_reader import TokenizedLines, read_lines
from laa3d_devkit.media.listing import list_image_files
from laa3d_devkit.tables.arrow import make_dictionary_array, make_table
from laa3d_devkit.tables.storage.label_tables import Labels
from laa3d_devkit.utils.arrays import find_first_true
from laa3d_devkit.utils.files import read_text
from laa3d_devkit.utils.text import format_count
from laa3d_devkit.utils.typing import FloatArray, IntArray

BOX_FIELDS = ("class", "x_center", "y_center", "width", "height")

_SPLIT_BY_KEY = {"train": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}
CLASS_FILES = ("classes.txt", "obj.names")
_MAX_NORMALIZED_VALUE = 1.5  # a box may extend past the image; values in pixels are larger


def read_labels(source: Path, image_size: ImageSize | None = None) -> Labels:
    """Read `source`: a `data.yaml`, or a directory with one or with `classes.txt`. `image_size` is not needed."""
    config_path, config = _read_config(source)
    names = _parse_class_names(config_path, config.get("names"))
    images_by_split = _list_split_images(config_path, config)
    images = list(dict.fromkeys(path for paths in images_by_split.values() for path in paths))
    if not images:
        raise LAA3DError(f"{config_path} lists no images. YOLO's boxes are relative to the size of their image.")
    root = Path(os.path.commonpath([config_path.parent, *{path.parent for path in images}]))
    label_paths = [_find_label_file(path) for path in images]
    frame_indices = np.flatnonzero([path is not None for path in label_paths])
    if not len(frame_indices):
        raise LAA3DError(
            f"{source} has no label files. Expected labels/NAME.txt for images/NAME.jpg, or both together."
        )
    label_files = [path for path in label_paths if path is not None]
    lines = read_lines(root, [os.path.relpath(path, root) for path in label_files], separators="")
    frames = frame_indices[lines.file]
    relative_paths = [path.relative_to(root).as_posix() for path in images]
    size_px = read_image_sizes(root, relative_paths)
    classes = parse_class_indices(lines, names)
    box2d = _parse_label_boxes(lines, has_keypoints="kpt_shape" in config) * np.tile(size_px[frames], 2)

    row_by_path = {path: row for row, path in enumerate(images)}
    splits = {name: np.array([row_by_path[path] for path in paths], int) for name, paths in images_by_split.items()}
    # An image without a label file is background, unless its whole split has none, as in a held-out test set.
    is_labeled = np.zeros(len(images), bool)
    for rows in splits.values():
        is_labeled[rows] |= np.isin(rows, frame_indices).any()
    stems = [path.stem for path in images]
    return Labels(
        frame=make_table(
            sequence=stems if len(set(map(str.casefold, stems))) == len(stems) else relative_paths,
            number=np.zeros(len(images), np.int64),
            source_id=stems,
            image=relative_paths,
            labelled=is_labeled,
            **make_size_columns(size_px),
        ),
        annotation=make_table(frame=frames, category=make_dictionary_array(classes, names), box2d=box2d),
        categories=names,
        splits={name: rows for name, rows in splits.items() if name and len(rows)},
        image_root=root,
        notes=_make_notes(label_files, int(is_labeled.sum()) - len(label_files)),
        locate_row=lambda table, row: str(images[row]) if table == "frame" else lines.format_location(row),
    )


def parse_class_indices(lines: TokenizedLines, names: Sequence[str]) -> IntArray:
    """Parse the first token of each of `lines` as an index into `names`."""
    classes = lines.parse_integers("class", 0)
    if (row := find_first_true(classes >= len(names))) is not None:
        lines.raise_row_error(row, f"class is {classes[row]}, but must be one of {dict(enumerate(names))}")
    return classes


def parse_normalized_boxes(lines: TokenizedLines) -> FloatArray:
    """Parse x_center, y_center, width and height of `lines` into (N, 4) x1, y1, x2, y2 as fractions of the image."""
    values = _require_normalized(lines, lines.parse_numbers(BOX_FIELDS[1:], 1))
    return np.hstack([values[:, :2] - values[:, 2:] / 2, values[:, :2] + values[:, 2:] / 2])


def _require_normalized(lines: TokenizedLines, values: FloatArray) -> FloatArray:
    if (row := find_first_true((np.abs(values) > _MAX_NORMALIZED_VALUE).any(axis=1))) is not None:
        lines.raise_row_error(
            row, f"the box is {values[row, :4].tolist()}, but must be divided by the image's width and height"
        )
    return values


def _parse_label_boxes(lines: TokenizedLines, *, has_keypoints: bool) -> FloatArray:
    """Return (N, 4) normalized x1, y1, x2, y2. A polygon, as in segmentation and OBB labels, gives its bounds."""
    is_polygon = (lines.count >= 7) & (lines.count % 2 == 1) & (not has_keypoints)
    if not has_keypoints:
        lines[~is_polygon].check_columns(BOX_FIELDS)
    box2d = np.empty((len(lines), 4))
    box2d[~is_polygon] = parse_normalized_boxes(lines[~is_polygon])
    for token_count in np.unique(lines.count[is_polygon]).tolist():
        polygons = lines[lines.count == token_count]
        values = polygons.parse_numbers([f"{'xy'[index % 2]}{index // 2 + 1}" for index in range(token_count - 1)], 1)
        points = _require_normalized(polygons, values).reshape(len(polygons), -1, 2)
        box2d[lines.count == token_count] = np.hstack([points.min(axis=1), points.max(axis=1)])
    return box2d


def _read_config(source: Path) -> tuple[Path, dict[str, Any]]:
    """Return the file that names the classes, and its content in the layout of `data.yaml`."""
    path = source
    if source.is_dir():
        candidates = [source / name for name in list_files_by_stem(source, ".yaml", ".yml").values()]
        class_files = (find_child(directory, *CLASS_FILES) for directory in (source, find_child(source, "labels")))
        path = find_child(source, "data.yaml") or require_single_path(
            candidates or list(filter(None, class_files))[:1], source, "data.yaml or classes.txt"
        )
    if path.name.casefold() in CLASS_FILES:
        directory = source if source.is_dir() else source.parent
        return directory / path.name, {"names": list(filter(None, map(str.strip, read_text(path).splitlines())))}
    try:
        config = yaml.load(read_text(path), yaml.BaseLoader)  # every scalar stays a string, such as the class `no`
    except (yaml.YAMLError, RecursionError) as error:
        raise LAA3DError(f"{path} is not valid YAML: {error}") from error
    return path, config if isinstance(config, dict) else {}


def _parse_class_names(path: Path, names: Any) -> list[str]:
    if isinstance(names, dict):
        names = [names.get(str(index)) for index in range(len(names))]
    if not (isinstance(names, list) and names and all(isinstance(name, str) and name.strip() for name in names)):
        raise LAA3DError(f"{path}: names must list the classes from index 0, as in `names: [drone, bird]`.")
    if len({name.strip().casefold() for name in names}) < len(names):
        raise LAA3DError(f"{path}: names is {names}, but each class must have a distinct name.")
    return [name.strip() for name in names]


def _list_split_images(config_path: Path, config: dict[str, Any]) -> dict[str, list[Path]]:
    """Return the images of each split. The key is "" if `config` names no split."""
    images: dict[str, list[Path]] = {}
    for key, split in _SPLIT_BY_KEY.items():
        entries = config.get(key) or []
        for entry in entries if isinstance(entries, list) else [entries]:
            if entry in ("null", "~"):
                continue
            path = _resolve_entry(config_path.parent, str(config.get("path", "")), str(entry))
            if path is None and split != "test":  # Roboflow lists a test split even if it exports none
                raise LAA3DError(
                    f"{config_path}: {key} is {entry!r}, which does not exist. Make it relative to the file."
                )
            images.setdefault(split, []).extend([] if path is None else _list_images(path))
    return images or {"": _list_images(find_child(config_path.parent, "images") or config_path.parent)}


def _resolve_entry(directory: Path, base: str, entry: str) -> Path | None:
    """Resolve `entry` of the `data.yaml` in `directory`, whose `path` is `base` and may be another machine's."""
    entry = entry.replace("\\", "/")
    candidates = [directory / base / entry, directory / entry, directory.parent / base / entry]
    candidates.insert(0, directory / entry.removeprefix("../") if not base else candidates[0])  # Roboflow's `../`
    return next((Path(os.path.normpath(path)) for path in candidates if os.path.exists(path)), None)


def _list_images(path: Path) -> list[Path]:
    """List the images under the directory `path`, or those that the text file `path` names."""
    if not path.is_dir():
        entries = filter(None, map(str.strip, read_text(path).replace("\\", "/").splitlines()))
        return [Path(os.path.normpath(path.parent / entry)) for entry in entries]
    return [*list_image_files(path), *(image for child in list_subdirectories(path) for image in _list_images(child))]


def _find_label_file(image: Path) -> Path | None:
    """Return the label file of `image`: with the last `images` of its path replaced by `labels`, or beside it."""
    sibling = image.with_suffix(".txt")
    head, separator, tail = sibling.as_posix().rpartition("/images/")
    candidates = [Path(f"{head}/labels/{tail}"), sibling] if separator else [sibling]
    return next((path for path in candidates if path.is_file()), None)


def _make_notes(label_files: Sequence[Path], background_count: int) -> list[str]:
    directories = {path.parent for path in label_files if "labels" in path.parent.parts[-2:]}
    existing = {
        directory / name for directory in directories for name in list_files_by_stem(directory, ".txt").values()
    }
    orphans = sorted(path for path in existing - set(label_files) if path.name not in CLASS_FILES)
    notes = (
        [f"Read {format_count(background_count, 'image')} without a label file as empty."] if background_count else []
    )
    if orphans:
        notes.append(f"Skipped {format_count(len(orphans), 'label file')} without an image, such as {orphans[0].name}.")
    return notes
