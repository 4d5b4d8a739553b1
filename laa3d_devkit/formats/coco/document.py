"""The document structure shared by COCO and Omni3D: one JSON file per split with images, annotations and categories."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Annotated, Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from laa3d_devkit.errors import LAA3DError
from laa3d_devkit.formats.common import ids
from laa3d_devkit.formats.common.camera_columns import (
    RowLocator,
    fill_missing_sizes,
    find_first_image,
    make_intrinsic_columns,
    make_size_columns,
)
from laa3d_devkit.formats.common.directories import find_child, list_files_by_stem, require_single_path
from laa3d_devkit.formats.common.image_size import ImageSize
from laa3d_devkit.formats.common.json_reader import Count, Id, JsonRecord, extract_numbers, extract_strings, read_json
from laa3d_devkit.formats.common.result_builder import YAW_ONLY_NOTE, make_results, read_aliased_scores, require_frames
from laa3d_devkit.formats.export import sidecar
from laa3d_devkit.formats.export.context import ExportContext
from laa3d_devkit.formats.export.serialization import (
    ROTATION_PRECISION,
    Fragment,
    encode_json,
    format_json_strings,
    write_json_list,
)
from laa3d_devkit.geometry.vectors import stack_components
from laa3d_devkit.tables.arrow import Arrow, Table, get_valid_mask, make_table, replace_columns, take_rows, to_numpy
from laa3d_devkit.tables.parsing.cell_values import clear_untracked_ids
from laa3d_devkit.tables.query.selection import Selection
from laa3d_devkit.tables.results import Results, build_frame_columns, make_2d_results_error
from laa3d_devkit.tables.storage.export_ids import CATEGORY_IDS_NOTE, get_export_ids
from laa3d_devkit.tables.storage.image_paths import to_posix_paths
from laa3d_devkit.tables.storage.label_tables import Labels, format_row_location
from laa3d_devkit.tables.storage.store import Store
from laa3d_devkit.utils.arrays import find_first_true
from laa3d_devkit.utils.text import format_count
from laa3d_devkit.utils.typing import FloatArray, IntArray

_CAMERA_FIELDS = ("number", "fx", "fy", "cx", "cy", "distortion")
_SPLIT_PATTERN = re.compile(r"(?<![a-z])(?:train[_+-]?val|train|val|test)(?:\d{1,3}(?!\d))?(?![a-z])", re.IGNORECASE)
"""Finds `val2` in `LAA3D_val2`, but `val` in `instances_val2017`."""


class CocoCategory(JsonRecord):
    id: int
    name: str


class CocoImage(JsonRecord):
    id: Id
    width: Count | None = None
    height: Count | None = None
    sequence: str | None = None
    frame: Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)] | None = None
    distortion: list[float] | None = None


class CocoAnnotation(JsonRecord):
    image_id: Id
    category_id: int | None = None
    category_name: str | None = None
    score: float | None = None
    track_id: Id | None = None
    aircraft_type: str | None = None
    visibility: float | None = None


@dataclass(frozen=True)
class Dialect:
    """The differences between COCO and Omni3D."""

    directory: str
    """The subdirectory of an export that contains the JSON files."""
    document: Any
    """The type of a file, with `images`, `annotations` and `categories`."""
    annotation: Any
    path_field: str
    select_objects: Callable[[Any], list[Any]]
    """Returns a file's annotations without the ignored ones that have no 3D box."""
    extract_intrinsics: Callable[[Sequence[Any], RowLocator], FloatArray]
    """K (N, 3, 3) of images."""
    extract_box_columns: Callable[[Sequence[Any], FloatArray, IntArray, RowLocator], dict[str, FloatArray]]
    """The center, size, rotation and box2d of annotations, given each one's K and image size."""
    prefix: str = ""
    """Precedes the split name in the name of an exported file."""


def get_categories(store: Store) -> list[dict[str, Any]]:
    """Return the `categories` list of an exported file."""
    return [
        {"id": number, "name": name, "supercategory": "aircraft"}
        for number, name in zip(get_export_ids(store, "category").tolist(), store.categories, strict=True)
    ]


def _merge_category_ids(files: Sequence[Path], declared: Sequence[dict[str, int]]) -> dict[str, int]:
    """Return each class's id. The files must agree, because a result names its class by the id alone."""
    merged: dict[str, int] = {}
    for path, category_ids in zip(files, declared, strict=True):
        name_by_id = {number: name for name, number in merged.items()}
        for name, number in category_ids.items():
            if merged.setdefault(name, number) != number or name_by_id.setdefault(number, name) != name:
                raise LAA3DError(
                    f"{path}: the category {name!r} has the id {number}, but earlier categories have the ids "
                    f"{name_by_id}. Give each class one id of its own in all files, or import the files separately."
                )
    return merged


def _list_files(source: Path, dialect: Dialect) -> list[Path]:
    if source.is_file():
        return [source]
    directory = find_child(source, dialect.directory) or source
    files = [directory / name for name in list_files_by_stem(directory, ".json").values() if name != "stats.json"]
    require_single_path(files[:1], source, "JSON files")
    return files


def _get_category_names(annotations: Sequence[Any], name_by_id: dict[int, str], locate_row: RowLocator) -> Arrow:
    names = [item.category_name or name_by_id.get(item.category_id) for item in annotations]
    if None in names:
        row = names.index(None)
        raise LAA3DError(
            f"{locate_row(row)}: category_id is {annotations[row].category_id}, but must be one of {name_by_id}."
        )
    return pc.utf8_trim_whitespace(pa.array(names, pa.string()))


def _make_box_locator(image_ids: Arrow) -> RowLocator:
    return lambda row: f"box {row} (counting from 0), of the image {image_ids[row]}"


def _read_distortion(images: Sequence[CocoImage], locate_row: RowLocator) -> FloatArray:
    """Return (N, 5) coefficients in OpenCV's order; NaN for an image without `distortion`."""
    coefficients = np.full((len(images), 5), np.nan)
    for row, image in enumerate(images):
        if values := image.distortion:
            if len(values) < 4 or any(values[5:]) or not math.isfinite(sum(values)):
                raise LAA3DError(
                    f"{locate_row(row)}: distortion is {values}, but must be OpenCV's k1, k2, p1, p2 and "
                    "optionally k3. "
                    "For another lens model, undistort the images first."
                )
            coefficients[row] = [*values, 0][:5]
    return coefficients


def _override_distortion(labels: Labels, file_distortion: FloatArray) -> Labels:
    """Replace the sidecar's distortion in the frames whose JSON records state different coefficients."""
    has_column = "distortion" in labels.frame.schema.names
    restored = to_numpy(labels.frame["distortion"]) if has_column else np.full_like(file_distortion, np.nan)
    is_edited = (np.abs(file_distortion - np.nan_to_num(restored)) > 10.0**-ROTATION_PRECISION).any(
        axis=1, keepdims=True
    )
    return replace(
        labels, frame=replace_columns(labels.frame, distortion=np.where(is_edited, file_distortion, restored))
    )


def _read_file(path: Path, dialect: Dialect) -> tuple[Labels, dict[str, int]]:
    document = read_json(path, dialect.document)
    images, annotations = document.images, dialect.select_objects(document)
    locate_box = _make_box_locator(annotation_image_ids := extract_strings(annotations, "image_id"))

    def locate_annotation(row: int) -> str:
        return f"{path}, {locate_box(row)}"

    def locate_image(row: int) -> str:
        return f"{path}, images[{row}]"

    image_ids, paths = extract_strings(images, "id"), to_posix_paths(extract_strings(images, dialect.path_field))
    if (row := find_first_true(ids.find_string_rows(image_ids, image_ids) != np.arange(len(images)))) is not None:
        raise LAA3DError(f"{locate_image(row)}: the id {image_ids[row]} is duplicated. Give each image a unique id.")
    paths = _add_split_directory(path, paths, dialect)
    frames = ids.find_string_rows(annotation_image_ids, image_ids)
    if (row := find_first_true(frames < 0)) is not None:
        raise LAA3DError(
            f"{locate_annotation(row)}: image_id names none of the file's images. Add the image, or remove the box."
        )
    K = dialect.extract_intrinsics(images, locate_image)
    size = np.nan_to_num(
        np.stack([extract_numbers(images, "width"), extract_numbers(images, "height")], axis=1), nan=-1
    ).astype(np.int64)
    shapes = dialect.extract_box_columns(annotations, K[frames], size[frames], locate_annotation)
    visibility = extract_numbers(annotations, "visibility")
    is_ignored = np.array([item.is_ignored for item in annotations], bool)
    frame = make_table(
        sequence=extract_strings(images, "sequence"),
        number=np.array([item.frame or 0 for item in images], np.int64),
        source_id=image_ids,
        image=paths,
        **make_intrinsic_columns(K, locate_image, "the intrinsic matrix"),
        distortion=_read_distortion(images, locate_image),
        **make_size_columns(size),
    )
    annotation = make_table(
        frame=frames,
        category=_get_category_names(
            annotations, {item.id: item.name for item in document.categories}, locate_annotation
        ),
        track_id=clear_untracked_ids(extract_strings(annotations, "track_id")),
        aircraft_type=extract_strings(annotations, "aircraft_type"),
        visibility=np.where((visibility >= 0) & (visibility <= 1), visibility, np.nan),  # Omni3D writes -1 for unknown
        ignored=is_ignored if is_ignored.any() else None,
        **shapes,
    )
    categories = {item.name.strip(): item.id for item in sorted(document.categories, key=lambda item: item.id)}
    skipped_count = (
        len(document.annotations) + len(getattr(document, "annotations_outside_image", ())) - len(annotations)
    )
    note = f"Left out {format_count(skipped_count, 'region')} without a 3D box that {path.name} marks as ignored."
    return Labels(
        frame,
        annotation,
        notes=[note] if skipped_count else [],
        locate_row=lambda table, row: (locate_image if table == "frame" else locate_annotation)(row),
    ), categories


def _compute_image_signatures(frame: Table, annotation: Table, frame_indices: IntArray) -> FloatArray:
    """Return one row per image that is equal for duplicates, regardless of the order of their boxes."""
    boxes = np.hstack([to_numpy(annotation[name]) for name in ("center", "size")])
    if np.isnan(boxes).all():
        boxes = to_numpy(annotation["box2d"])
    sums = [np.bincount(frame_indices, values, len(frame)) for values in boxes.T]
    return np.nan_to_num(np.column_stack([*sums, *(to_numpy(frame[name]) for name in _CAMERA_FIELDS)]))


def _find_image_root(directory: Path, images: Arrow, dialect: Dialect) -> Path:
    """Return the directory near the JSON files against which the `images` paths resolve."""
    examples = images[:: len(images) // 20 + 1].to_pylist()
    roots = [directory, directory.parent, directory / "images", directory.parent / "images"]
    default_root = directory.parent if directory.name.casefold() == dialect.directory.casefold() else directory
    return next((item for item in roots if find_first_image(item, examples)), default_root)


def _add_split_directory(path: Path, images: Arrow, dialect: Dialect) -> Arrow:
    """Prefix `images` with `val2017/` for `annotations/instances_val2017.json`, if they are only found there."""
    examples = images[:: len(images) // 20 + 1].to_pylist()
    if None in examples or find_first_image(_find_image_root(path.parent, images, dialect), examples):
        return images
    prefixed = pc.binary_join_element_wise(path.stem.rpartition("_")[2], images, "/")
    root = _find_image_root(path.parent, prefixed, dialect)
    return prefixed if find_first_image(root, prefixed[:: len(images) // 20 + 1].to_pylist()) else images


def _get_sequence_names(frame: Table) -> Arrow:
    """Return each image's sequence. One without is its own sequence, named by its stem if the stems are distinct."""
    if not frame["sequence"].null_count:
        return frame["sequence"]
    stems = pa.array([PurePosixPath(path).stem for path in frame["image"].to_pylist()])
    return pc.coalesce(frame["sequence"], stems if len(stems.unique()) == len(stems) else frame["image"])


def _parse_split_name(stem: str) -> str:
    return re.sub("[_+-]", "", "".join(_SPLIT_PATTERN.findall(stem)[-1:]).lower())


def _build_splits(files: Sequence[Path], frames_by_file: Sequence[IntArray]) -> dict[str, IntArray]:
    splits: dict[str, IntArray] = {}
    for path, frames in zip(files, frames_by_file, strict=True):
        if split_name := _parse_split_name(path.stem):
            splits[split_name] = np.append(splits.get(split_name, np.arange(0)), frames)
        elif len(files) > 1:
            splits[path.stem] = frames
    return splits


def read_labels(source: Path, dialect: Dialect, image_size: ImageSize | None) -> Labels:
    """Read one file, or each file of a directory as a split."""
    files = _list_files(source, dialect)
    parts, declared = zip(*(_read_file(path, dialect) for path in files), strict=True)
    frame, annotation = (
        pa.concat_tables([getattr(part, name) for part in parts], promote_options="default")
        for name in ("frame", "annotation")
    )
    if not len(frame):
        raise LAA3DError(f"{source} lists no images. Check the path and the format.")
    starts = {name: np.cumsum([0, *(len(getattr(part, name)) for part in parts)]) for name in ("frame", "annotation")}
    frame_indices = to_numpy(annotation["frame"]) + np.repeat(starts["frame"][:-1], np.diff(starts["annotation"]))
    keep_rows, new_rows = np.unique(ids.find_string_rows(frame["image"], frame["image"]), return_inverse=True)
    # An image in several splits is imported once.
    boxes = np.flatnonzero(keep_rows[new_rows[frame_indices]] == frame_indices)

    def locate_source_row(table: str, row: int) -> str:
        part = int(starts[table].searchsorted(row, "right")) - 1
        return format_row_location(parts[part], table, row - starts[table][part])

    def locate_row(table: str, row: int) -> str:
        return locate_source_row(table, int((keep_rows if table == "frame" else boxes)[row]))

    signatures = _compute_image_signatures(frame, annotation, frame_indices)
    if (
        row := find_first_true(~np.isclose(signatures, signatures[keep_rows[new_rows]], rtol=0, atol=1e-3).all(axis=1))
    ) is not None:
        raise LAA3DError(
            f"{locate_source_row('frame', row)}: {dialect.path_field} is that of "
            f"{locate_row('frame', new_rows[row])}, but the boxes "
            f"or the camera differ. Give each image a unique one, such as val/{frame['image'][row]}."
        )
    frame, directory = take_rows(frame, keep_rows), files[0].parent
    root = _find_image_root(directory, frame["image"], dialect)
    size = np.stack([to_numpy(frame["image_width"]), to_numpy(frame["image_height"])], axis=1)
    size = fill_missing_sizes(size, root, frame["image"], np.arange(len(size)), image_size)
    category_id = _merge_category_ids(files, declared)
    notes = [note for part in parts for note in part.notes]
    if list(category_id.values()) != list(range(1, len(category_id) + 1)):
        notes.append(CATEGORY_IDS_NOTE + json.dumps(category_id))
    labels = Labels(
        frame=replace_columns(frame, sequence=_get_sequence_names(frame), **make_size_columns(size)),
        annotation=replace_columns(take_rows(annotation, boxes), frame=new_rows[frame_indices[boxes]]),
        categories=list(dict.fromkeys([*category_id, *annotation["category"].unique().to_pylist()])),
        splits=_build_splits(files, np.split(new_rows, starts["frame"][1:-1])),
        image_root=root,
        notes=notes,
        locate_row=locate_row,
    )
    if (export_sidecar := sidecar.read_sidecar(directory.parent, directory)) is None:
        return labels
    rows = export_sidecar.find_frame_rows(labels.frame) if get_valid_mask(frame["sequence"]).any() else None
    image_ids = ids.parse_ids(frame["source_id"])
    restored = export_sidecar.restore_labels(
        labels, image_ids, rows, lambda name: _parse_split_name(name) or dialect.prefix + name
    )
    return _override_distortion(restored, to_numpy(frame["distortion"]))


@dataclass(frozen=True)
class ResultRecords:
    """The records of a results file, with the columns that 2D and 3D results share."""

    path: Path
    annotations: Sequence[Any]
    locate_box: RowLocator
    frames: IntArray
    category: Arrow
    score: Arrow | FloatArray | None
    track_id: Arrow | None

    def format_location(self, row: int) -> str:
        """Return the file and the location of the record `row` in it."""
        return f"{self.path}, {self.locate_box(row)}"


def read_result_records(source: Path, dialect: Dialect, selection: Selection) -> ResultRecords:
    """Read a JSON list of results, or the annotations of a complete document as results."""
    path, store = require_single_path(_list_files(source, dialect), source, "a JSON file"), selection.store
    content = read_json(path, list[dialect.annotation] | dialect.document)  # type: ignore[name-defined]
    name_by_id = dict(zip(get_export_ids(store, "category").tolist(), store.categories, strict=True))
    if not isinstance(content, list):
        name_by_id = {item.id: item.name for item in content.categories} or name_by_id
        content = [item for item in dialect.select_objects(content) if not item.is_ignored]
    locate_box = _make_box_locator(image_ids := extract_strings(content, "image_id"))

    def locate_row(row: int) -> str:
        return f"{path}, {locate_box(row)}"

    frames = require_frames(
        ids.find_frames_by_id(selection, image_ids), locate_row, lambda row: f"image {image_ids[row]}"
    )
    score, track_id = extract_numbers(content, "score"), extract_strings(content, "track_id")
    return ResultRecords(
        path,
        content,
        locate_box,
        frames,
        _get_category_names(content, name_by_id, locate_row),
        read_aliased_scores(path) if np.isnan(score).all() else score,
        track_id if get_valid_mask(track_id).any() else None,
    )


def read_results(source: Path, dialect: Dialect, selection: Selection) -> Results:
    """Read the 3D boxes of `read_result_records`."""
    records, store = read_result_records(source, dialect, selection), selection.store
    content, frames = records.annotations, records.frames
    fx, fy, cx, cy, *size = (
        store.get_column("frame", n)[frames] for n in ("fx", "fy", "cx", "cy", "image_width", "image_height")
    )
    K = stack_components(fx, 0, cx, 0, fy, cy, 0, 0, 1).reshape(-1, 3, 3)
    shapes = dialect.extract_box_columns(content, K, np.stack(size, axis=1), records.format_location)
    if len(content) and np.isnan(shapes["center"]).all():
        raise make_2d_results_error(records.path)
    return make_results(
        selection,
        records.path,
        records.locate_box,
        frames,
        [YAW_ONLY_NOTE] if any(getattr(item, "bbox_cam3d", None) and item.rotation is None for item in content) else [],
        category=records.category,
        score=records.score,
        track_id=records.track_id,
        **{name: shapes[name] for name in ("center", "size", "rotation")},
    )


def format_frame_fields(export: ExportContext, frames: IntArray) -> dict[str, Fragment]:
    """Return the fields that identify `frames` in the dataset."""
    columns = build_frame_columns(export.store, export.frames[frames])
    return columns | {"sequence": format_json_strings(columns["sequence"])}


def format_identity_fields(export: ExportContext, rows: IntArray) -> dict[str, Fragment]:
    """Return the track id and aircraft type of the boxes `rows`, if the dataset has them."""
    tables = {"track_id": "instance", "aircraft_type": "aircraft_type"}
    return {
        name: format_json_strings(export.get_names(table, rows))
        for name, table in tables.items()
        if export.store.has_column("annotation", table)
    }


def write_document(
    path: Path, header: dict[str, Any], **lists: tuple[IntArray, Callable[[IntArray], Fragment]]
) -> None:
    """Write a JSON object with the entries of `header`, then `lists`, each given as rows and their formatter."""
    path.parent.mkdir(exist_ok=True)
    with path.open("wb") as file:
        file.write(encode_json(header)[:-1])
        for name, (rows, records) in lists.items():
            file.write(f',\n"{name}":'.encode())
            write_json_list(file, rows, records, f"{path.stem} {name}")
        file.write(b"}\n")
