"""The edit journal: an append-only file of JSON lines beside the tables of the generation that it changes.

Appending takes constant time. A line is committed by its newline, so a killed writer leaves a complete edit or
none. A new generation includes all edits in its tables, and starts without a journal.
From format version 2 on, a line's last member, `crc32`, is the checksum of the bytes before that member.
"""

from __future__ import annotations

import os
import zlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import msgspec
import numpy as np
import pyarrow as pa

from laa3d_devkit.errors import LAA3DError, NotFoundError
from laa3d_devkit.tables.arrow import Table, make_table, to_list
from laa3d_devkit.tables.schema.records import SCHEMA
from laa3d_devkit.tables.storage.edits import AircraftTypeEdit, AnnotationEdit, Edit, FrameLabels
from laa3d_devkit.tables.storage.label_tables import Labels, read_labels, replace_annotations
from laa3d_devkit.tables.storage.manifest import Manifest, get_journal_path
from laa3d_devkit.tables.storage.store import Store
from laa3d_devkit.utils.arrays import find_first_true
from laa3d_devkit.utils.atomic import sync_directory
from laa3d_devkit.utils.files import translate_read_errors, translate_write_errors
from laa3d_devkit.utils.typing import IntArray

EditRecordT = TypeVar("EditRecordT", AnnotationEdit, AircraftTypeEdit)


def _add_checksum(content: bytes) -> bytes:
    """Close the unterminated JSON object `content` with its checksum member."""
    return b'%s,"crc32":"%08x"}' % (content, zlib.crc32(content))


_CHECKSUM_LENGTH = len(_add_checksum(b""))


def _decode_line(line: bytes, format_version: int) -> Edit:
    line = line.removesuffix(b"\r")
    if format_version > 1 and _add_checksum(line[:-_CHECKSUM_LENGTH]) != line:
        raise msgspec.DecodeError("its content does not match its crc32 checksum")
    return msgspec.json.decode(line, type=Edit)


def read_edits(root: Path, manifest: Manifest, start: int = 0, stop: int | None = None) -> tuple[list[Edit], int]:
    """Return the complete edits between two byte offsets of a generation's journal, and the offset after the last."""
    path = get_journal_path(root, manifest.generation)
    with translate_read_errors(path):
        if stop is None and not path.exists():
            return [], start
        with path.open("rb") as file:
            file.seek(start)
            *lines, _unfinished = file.read(-1 if stop is None else stop - start).split(b"\n")
    edits = []
    for line in lines:
        try:
            edits.append(_decode_line(line, manifest.format_version))
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            number = path.read_bytes().count(b"\n", 0, start) + 1
            raise LAA3DError(
                f"{path}, line {number} is corrupt: {error}. Restore the file, or delete the line."
            ) from error
        start += len(line) + 1
    return edits, start


def append_edit(path: Path, edit: Edit, end_offset: int) -> int:
    """Write and fsync `edit` at `end_offset` of `path`, and return the new end offset. The caller holds the lock."""
    line = _add_checksum(msgspec.json.encode(edit)[:-1]) + b"\n"
    with translate_write_errors(path), path.open("ab") as file:
        file.truncate(end_offset)  # discard a killed writer's partial line
        file.write(line)
        file.flush()
        os.fsync(file.fileno())
        if not end_offset:
            sync_directory(path.parent)
    return end_offset + len(line)


def get_sequence_slice(store: Store, name: str) -> slice:
    """Return the frame rows of the sequence `name` in `store`."""
    if (row := store.find_sequence_index(name)) is None:
        raise NotFoundError(f"{store.root} has no sequence {name!r}. See list_sequences().")
    return store.get_child_slice("frame", "sequence", row)


def find_frame_indices(store: Store, name: str, numbers: Iterable[int]) -> IntArray:
    """Return the row indices in `store` of the frames `numbers` of the sequence `name`."""
    # No dtype: a request may exceed int64.
    frame_slice, requested = (
        get_sequence_slice(store, name),
        np.array(list(numbers)),
    )
    stored_numbers = store.get_column("frame", "number")[frame_slice]
    if (row := find_first_true(~np.isin(requested, stored_numbers))) is not None:
        raise NotFoundError(f"{store.root} has no frame {name}/{requested[row]}.")
    return frame_slice.start + stored_numbers.searchsorted(requested)


def apply_edits(store: Store, edits: Sequence[Edit], frame_indices: IntArray | None = None) -> Labels:
    """Return the labels of `store` after `edits`, optionally only ascending `frame_indices` that cover all edits."""
    changes: dict[str, dict[int, FrameLabels]] = {}
    for edit in edits:
        changes.setdefault(edit.sequence, {}).update(edit.frames)
    rows = np.concatenate(
        [
            np.arange(0),
            *(find_frame_indices(store, name, labels_by_number) for name, labels_by_number in changes.items()),
        ]
    )
    frame_labels = [labels for labels_by_number in changes.values() for labels in labels_by_number.values()]
    reviewed_by_sequence = {edit.sequence: edit.reviewed for edit in edits if edit.reviewed is not None}
    added = Labels(
        make_table(labelled=np.array([labels is not None for labels in frame_labels], bool)),
        _build_annotation_table(frame_labels),
        make_table(name=list(reviewed_by_sequence), reviewed=list(reviewed_by_sequence.values()))
        if reviewed_by_sequence
        else None,
        build_aircraft_type_table([aircraft_type for edit in edits for aircraft_type in edit.aircraft_types]),
    )
    return replace_annotations(
        read_labels(store, frame_indices), rows if frame_indices is None else frame_indices.searchsorted(rows), added
    )


def _build_annotation_table(frame_labels: Sequence[FrameLabels]) -> Table:
    labels = [label for labels_in_frame in frame_labels for label in labels_in_frame or ()]
    frames = np.repeat(np.arange(len(frame_labels)), [len(labels_in_frame or ()) for labels_in_frame in frame_labels])
    return make_table(frame=frames, **_records_to_columns("annotation", AnnotationEdit, labels))


def table_to_records(table: Table, record_class: type[EditRecordT]) -> list[EditRecordT]:
    """Convert the rows of `table`, a table of `Labels`, to instances of `record_class`."""
    names = [name for name in table.schema.names if name in record_class.__struct_fields__]
    rows = [dict(zip(names, row, strict=True)) for row in zip(*(to_list(table[name]) for name in names), strict=True)]
    return list(msgspec.convert(rows, list[record_class]))  # type: ignore[valid-type]


def read_aircraft_types(store: Store) -> dict[str, AircraftTypeEdit]:
    """Return the aircraft types of `store` by name."""
    return {
        aircraft_type.name: aircraft_type
        for aircraft_type in table_to_records(read_labels(store, np.arange(0)).aircraft_type, AircraftTypeEdit)
    }


def build_aircraft_type_table(aircraft_types: Sequence[AircraftTypeEdit]) -> Table | None:
    """Convert `aircraft_types` to a table for `Labels`; None if there are none."""
    return (
        make_table(**_records_to_columns("aircraft_type", AircraftTypeEdit, aircraft_types)) if aircraft_types else None
    )


def _records_to_columns(
    table: str, record_class: type[msgspec.Struct], records: Sequence[msgspec.Struct]
) -> Mapping[str, pa.Array]:
    types = {name: column.type for name, column in SCHEMA[table].items() if not column.refers_to}
    return {
        name: pa.array([getattr(record, name) for record in records], types.get(name, pa.string()))
        for name in record_class.__struct_fields__
    }
