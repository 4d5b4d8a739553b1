"""The sidecar: data that a format cannot represent, written with an export and restored on import.

The format's files remain authoritative for the boxes, so edits to them take effect.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from laa3d_devkit.errors import LAA3DError
from laa3d_devkit.formats.common.box_matching import match_sidecar_boxes
from laa3d_devkit.formats.common.ids import find_rows, find_string_rows
from laa3d_devkit.formats.common.result_builder import normalize_category_names
from laa3d_devkit.formats.export.context import ExportContext, get_split_indices
from laa3d_devkit.formats.export.serialization import concat_strings
from laa3d_devkit.geometry import LEVEL, angle_between_deg
from laa3d_devkit.geometry.vectors import norm
from laa3d_devkit.tables.arrow import (
    Arrow,
    Table,
    combine_chunks,
    get_valid_mask,
    make_table,
    replace_columns,
    take_rows,
    to_arrow,
    to_numpy,
)
from laa3d_devkit.tables.storage.export_ids import choose_ids
from laa3d_devkit.tables.storage.label_tables import Labels, build_split_table, read_labels
from laa3d_devkit.utils.files import read_text, translate_read_errors
from laa3d_devkit.utils.parallel import make_block_slices
from laa3d_devkit.utils.text import format_count
from laa3d_devkit.utils.typing import BoolArray, FloatArray, IntArray

DIRECTORY_NAME = "laa3d_sidecar"

_SPLITS_EDITED_NOTE = "The splits were changed after the export, so they are those of its files and not of the sidecar."
_LEVEL_TOLERANCE_DEG = 0.01
_INTRINSICS = ("fx", "fy", "cx", "cy", "skew")
_OPTIONAL_COLUMNS = ("visibility", "difficulty", "keyframe")
_REQUIRED_COLUMN_BY_TABLE = {
    "frame": "export_id",
    "annotation": "center",
    "sequence": "name",
    "aircraft_type": "name",
    "split": "frame",
}


class _Metadata(msgspec.Struct):
    categories: list[str]
    notes: list[str]
    numbered: str
    """The table, "frame" or "sequence", whose rows the format identifies only by id."""
    split_roles: dict[str, str] = {}
    """The split file that each of the lists `train`, `val` and `test` repeats. Absent in version-1 sidecars."""


def write_sidecar(
    export: ExportContext,
    ids: IntArray,
    *,
    tracks: Arrow | None = None,
    numbered: str = "",
    split_roles: Mapping[str, str] | None = None,
) -> None:
    """Write the sidecar of `export`.

    Args:
        export: The export being written.
        ids: The format's id of each exported frame.
        tracks: The track id written for each instance of the dataset.
        numbered: The table, "frame" or "sequence", whose rows the format identifies only by id.
        split_roles: The split assigned to each of `train`, `val` and `test`.
    """
    store, directory = export.store, export.directory / DIRECTORY_NAME
    labels = read_labels(store, export.frames, np.arange(0))
    directory.mkdir(exist_ok=True)
    metadata = _Metadata(store.categories, list(labels.notes), numbered, dict(split_roles or {}))
    (directory / "about.json").write_bytes(msgspec.json.format(msgspec.json.encode(metadata)))

    def build_annotation_table(rows: IntArray) -> Table:
        annotations = export.boxes[rows]
        instances = store.get_column("annotation", "instance")[annotations]
        return make_table(
            frame=export.box_frame_indices[rows],
            center=_make_match_keys(store.get_box2d(annotations))[0]
            if store.is_2d
            else store.get_column("annotation", "center")[annotations],
            has_rotation=~np.isnan(store.get_column("annotation", "rotation")[annotations, 0]),
            track_id=take_rows(store.get_arrow_column("instance", "track_id"), instances),
            written_track_id=None if tracks is None else take_rows(tracks.cast(pa.string()), instances),
            aircraft_type=export.get_names("aircraft_type", rows),
            **{
                n: take_rows(store.get_arrow_column("annotation", n), annotations)
                for n in ("box2d", *_OPTIONAL_COLUMNS)
                if store.has_column("annotation", n)
            },
        )

    keep_rows = np.flatnonzero(~export.ignored)
    _write_table(
        directory / "annotation.arrow",
        (build_annotation_table(keep_rows[rows]) for rows in make_block_slices(len(keep_rows), 1 << 17)),
    )
    _write_table(directory / "frame.arrow", [replace_columns(labels.frame, image=None, export_id=ids)])
    _write_table(directory / "sequence.arrow", [labels.sequence])
    _write_table(directory / "aircraft_type.arrow", [replace_columns(labels.aircraft_type, mesh=None)])
    _write_table(directory / "split.arrow", [build_split_table(labels.splits)])


def _make_match_keys(box2d: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the (N, 3) points by which the 2D boxes `box2d` are matched, and the (N,) maximum distances."""
    extent_px = box2d[:, 2:] - box2d[:, :2]
    return np.column_stack([box2d[:, :2] + extent_px / 2, extent_px.sum(axis=1)]), np.hypot(*extent_px.T)


def _write_table(path: Path, parts: Iterable[Table]) -> None:
    iterator = iter(parts)
    first = next(iterator)
    with pa.ipc.new_file(str(path), first.schema, options=pa.ipc.IpcWriteOptions(compression="lz4")) as writer:
        writer.write_table(first)
        for part in iterator:
            writer.write_table(part)


def read_sidecar(*roots: Path) -> Sidecar | None:
    """Read the first sidecar in `roots`. Return None if there is none."""
    directory = next((root / DIRECTORY_NAME for root in roots if (root / DIRECTORY_NAME).is_dir()), None)
    if directory is None:
        return None
    try:
        about, tables = msgspec.json.decode(read_text(directory / "about.json"), type=_Metadata), {}
        for name, key in _REQUIRED_COLUMN_BY_TABLE.items():
            with translate_read_errors(path := directory / f"{name}.arrow"), pa.OSFile(str(path)) as file:
                tables[name] = _get_columns(table := pa.ipc.open_file(file).read_all())
            table.field(key)
    except (msgspec.DecodeError, pa.ArrowException, KeyError) as error:
        raise LAA3DError(f"{directory} is corrupt: {error}. Export again, or delete it before importing.") from error
    return Sidecar(about, **tables)


def _get_columns(table: Table) -> dict[str, Arrow]:
    return {name: combine_chunks(table[name]) for name in table.schema.names}


def _merge_columns(in_sidecar: BoolArray, sidecar_column: Arrow | None, file_column: Arrow | None) -> Arrow:
    """Take `sidecar_column` where `in_sidecar` is set and `file_column` elsewhere. None means an all-null column."""
    reference_column = file_column if sidecar_column is None else sidecar_column
    if in_sidecar.all() or reference_column is None:
        return sidecar_column
    dtype = reference_column.type
    dtype = pa.string() if pa.types.is_dictionary(dtype) else dtype
    columns = [
        pa.nulls(len(in_sidecar), dtype) if column is None else combine_chunks(column).cast(dtype)
        for column in (sidecar_column, file_column)
    ]
    return take_rows(pa.concat_arrays(columns), np.arange(len(in_sidecar)) + len(in_sidecar) * ~in_sidecar)


@dataclass(frozen=True, eq=False)
class Sidecar:
    """The columns of a sidecar's tables."""

    about: _Metadata
    frame: dict[str, Arrow]
    annotation: dict[str, Arrow]
    sequence: dict[str, Arrow]
    aircraft_type: dict[str, Arrow]
    split: dict[str, Arrow]

    @property
    def ids(self) -> IntArray:
        """The format's id of each exported frame."""
        return to_numpy(self.frame["export_id"])

    @property
    def has_sizes(self) -> bool:
        """Whether every image size is stored, so that no image header has to be read."""
        return "image_width" in self.frame and not self.frame["image_width"].null_count

    def find_frame_rows(self, frame: Table) -> IntArray:
        """Return the sidecar row of each `sequence` and `number` in `frame`, or -1. Unlike ids, these are stable."""
        keys = (
            concat_strings(columns["sequence"].cast(pa.string()), "/", columns["number"].cast(pa.string()))
            for columns in (_get_columns(frame), self.frame)
        )
        return find_string_rows(*keys)

    def restore_labels(
        self,
        labels: Labels,
        ids: IntArray,
        rows: IntArray | None = None,
        map_split_name: Callable[[str], str] | None = None,
    ) -> Labels:
        """Return `labels` with the sidecar's data restored.

        Args:
            labels: The labels read from the format's files.
            ids: The format's id of each frame.
            rows: The sidecar row of each frame. By default it is looked up by id.
            map_split_name: Maps a written split name to the imported one. Formats that list each split's frames pass
                it,
                so that edits to the lists take effect.
        """
        rows = find_rows(ids, self.ids) if rows is None else rows
        in_sidecar, frame = rows >= 0, _get_columns(labels.frame)
        for name in sorted({*frame, *self.frame} - {"image", "export_id", *_INTRINSICS}):
            sidecar_column = take_rows(self.frame[name], rows) if name in self.frame else None
            unknown_size = name.startswith("image_") and sidecar_column is None
            frame[name] = frame[name] if unknown_size else _merge_columns(in_sidecar, sidecar_column, frame.get(name))
        sequence = dict(self.sequence)
        # A subset has other row indices than its dataset, so its results need the export ids as source ids.
        if self.about.numbered == "frame" and ids.min(initial=0) >= 0:
            frame["source_id"] = _make_source_ids(ids, np.argsort(np.argsort(rows)), frame.get("source_id"))
        elif self.about.numbered == "sequence":
            sequence_ids = self.ids[find_string_rows(sequence["name"], self.frame["sequence"])] >> 32
            sequence["source_id"] = _make_source_ids(
                sequence_ids, np.arange(len(sequence_ids)), sequence.get("source_id"), sequence["name"]
            )
        is_present = to_numpy(pc.is_in(sequence["name"], frame["sequence"].cast(pa.string())))

        annotation, unmatched_count = self._restore_annotations(
            _get_columns(labels.annotation), rows, frame["sequence"]
        )
        splits, are_splits_edited = self._restore_splits(labels.splits, rows, map_split_name)
        notes = list(self.about.notes)
        if unmatched_count:
            box_count = format_count(unmatched_count, "box", "boxes")
            notes.append(f"The sidecar has no data for {box_count}, added or moved since the export.")
        if are_splits_edited:
            notes.append(_SPLITS_EDITED_NOTE)
        return replace(
            labels,
            frame=make_table(**frame),
            annotation=make_table(**annotation),
            sequence=make_table(**sequence).filter(to_arrow(is_present)),
            aircraft_type=make_table(**self.aircraft_type),
            categories=list(dict.fromkeys([*self.about.categories, *annotation["category"].dictionary.to_pylist()])),
            splits=splits,
            notes=notes,
        )

    def _restore_splits(
        self, file_splits: Mapping[str, IntArray], rows: IntArray, map_split_name: Callable[[str], str] | None
    ) -> tuple[dict[str, IntArray], bool]:
        """Return the splits, and whether they are `file_splits` because those were edited."""
        in_sidecar, new_row, sidecar_splits = rows >= 0, find_rows(np.arange(len(self.ids)), rows), {}
        for name in self.split["name"].dictionary.to_pylist():
            indices = new_row[to_numpy(self.split["frame"].filter(pc.equal(self.split["name"], name)))]
            sidecar_splits[name] = indices[indices >= 0]
        if map_split_name is not None:
            frames = np.flatnonzero(in_sidecar)
            files = get_split_indices(sidecar_splits, frames)
            files |= {role: files.get(name, frames[:0]) for role, name in self.about.split_roles.items()}
            written = [(map_split_name(name), frames[indices]) for name, indices in files.items()]
            for name, indices in file_splits.items():
                expected = np.concatenate(
                    [frames[:0], *(written_rows for imported_name, written_rows in written if imported_name == name)]
                )
                if len(np.setxor1d(indices[in_sidecar[indices]], expected)):
                    return {
                        name: indices for name, indices in file_splits.items() if name != map_split_name("unsplit")
                    }, True
        splits = {
            name: indices[~in_sidecar[indices]]
            for name, indices in file_splits.items()
            if not in_sidecar[indices].all()
        }
        for name, indices in sidecar_splits.items():
            if len(indices):
                splits[name] = np.append(splits.get(name, indices[:0]), indices)
        return splits, False

    def _restore_annotations(
        self, file_columns: dict[str, Any], frame_rows: IntArray, sequences: Arrow
    ) -> tuple[dict[str, Any], int]:
        sidecar_columns, frames = self.annotation, to_numpy(file_columns["frame"])
        center, max_distance_m = to_numpy(file_columns["center"]), norm(to_numpy(file_columns["size"]))
        if len(center) and np.isnan(center).all():
            center, max_distance_m = _make_match_keys(to_numpy(file_columns["box2d"]))
        rows = match_sidecar_boxes(
            frame_rows[frames],
            center,
            max_distance_m,
            to_numpy(sidecar_columns["frame"]),
            to_numpy(sidecar_columns["center"]),
        )
        in_sidecar = rows >= 0
        restored = {name: take_rows(column, rows) for name, column in sidecar_columns.items() if name != "center"}
        fields = file_columns | {
            n: _merge_columns(in_sidecar, restored.get(n), file_columns.get(n))
            for n in ("aircraft_type", *_OPTIONAL_COLUMNS)
        }
        fields["category"] = normalize_category_names(file_columns["category"], self.about.categories)
        rotation, is_placeholder = to_numpy(file_columns["rotation"]), in_sidecar & ~to_numpy(restored["has_rotation"])
        is_placeholder[is_placeholder] = angle_between_deg(rotation[is_placeholder], LEVEL) < _LEVEL_TOLERANCE_DEG
        fields["rotation"] = np.where(is_placeholder[:, None], np.nan, rotation)
        if "box2d" in file_columns:  # an export projects the boxes that have no labelled one
            projected = in_sidecar & ~get_valid_mask(restored["box2d"]) if "box2d" in restored else in_sidecar
            fields["box2d"] = np.where(projected[:, None], np.nan, to_numpy(file_columns["box2d"]))
        else:
            fields["box2d"] = restored.get("box2d")
        if "written_track_id" in sidecar_columns and "track_id" in file_columns:
            # Match by the written id instead of by box, so that an edited id takes effect.
            written = (
                take_rows(self.frame["sequence"], to_numpy(sidecar_columns["frame"])),
                sidecar_columns["written_track_id"],
            )
            imported = (take_rows(sequences, frames), file_columns["track_id"])
            keys = [
                pc.binary_join_element_wise(*(a.cast(pa.string()) for a in pair), "#") for pair in (imported, written)
            ]
            source = find_string_rows(*keys)
            fields["track_id"] = _merge_columns(
                source >= 0, take_rows(sidecar_columns["track_id"], source), file_columns["track_id"]
            )
        elif "track_id" not in file_columns:
            fields["track_id"] = restored["track_id"]
        return fields, int((~in_sidecar).sum())


def _make_source_ids(ids: IntArray, positions: IntArray, source_ids: Arrow | None, *names: Arrow) -> Arrow | None:
    """Return source ids from which an export of the restored rows reproduces `ids`."""
    is_reproduced = np.array_equal(choose_ids(positions, source_ids, *names), ids)
    return source_ids if is_reproduced else to_arrow(ids).cast(pa.string())
