"""`RecordTable`: one table of a selection, read as a list of records or as Arrow or pandas columns."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, cast, overload

import numpy as np

from laa3d_devkit.errors import NotFoundError
from laa3d_devkit.geometry import Transform
from laa3d_devkit.tables.arrow import Arrow, Table, make_table, take_rows
from laa3d_devkit.tables.query.links import RecordLinks
from laa3d_devkit.tables.query.selection import Selection
from laa3d_devkit.tables.schema.records import RECORD_CLASSES, SCHEMA, Record
from laa3d_devkit.tables.storage import tokens
from laa3d_devkit.tables.storage.store import take_read_only
from laa3d_devkit.utils.parallel import make_block_slices
from laa3d_devkit.utils.text import format_count, format_suggestion
from laa3d_devkit.utils.text_table import TextTable
from laa3d_devkit.utils.typing import AnyArray, IntArray

if TYPE_CHECKING:
    import pandas as pd

RecordT = TypeVar("RecordT", bound=Record)
Fields = dict[str, list[Any]]


class RecordTable(Sequence[RecordT]):
    """One table of a dataset, as a sequence of lazily built records.

    For bulk access, use `to_numpy`, `to_arrow` or `to_pandas`.
    """

    def __init__(self, name: str, selection: Selection, links: RecordLinks) -> None:
        self.name, self._selection, self._store, self._links = name, selection, selection.store, links

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore_record_table, (self.name, self._selection)

    def __len__(self) -> int:
        return self._selection.count_rows(self.name)

    @overload
    def __getitem__(self, index: int | str) -> RecordT: ...
    @overload
    def __getitem__(self, index: slice) -> list[RecordT]: ...
    def __getitem__(self, index: int | str | slice) -> RecordT | list[RecordT]:
        """Return a record by its index or its token, or a list of records."""
        if isinstance(index, str):
            return self.build_records(np.array([self._selection.find_row(self.name, index)]))[0]
        try:
            positions = range(len(self))[index]
        except IndexError:
            raise IndexError(
                f"There is no {self.name} {index}: the table has {format_count(len(self), 'row')}."
            ) from None
        rows = np.array(positions, np.int64, ndmin=1)
        records = self.build_records(
            rows if self._selection.is_unfiltered(self.name) else self._selection.get_row_indices(self.name)[rows]
        )
        return records if isinstance(index, slice) else records[0]

    def __iter__(self) -> Iterator[RecordT]:
        for block in make_block_slices(len(self), 512):
            yield from self[block]

    def build_records(self, rows: IntArray) -> list[RecordT]:
        """Build the records at `rows`, which are indices in the unfiltered table."""
        fields = {"token": tokens.get_tokens(self._store, self.name, rows)}
        fields |= {name: self._read_stored_field(name, rows) for name in SCHEMA[self.name]}
        if self.name == "sequence":
            fields |= self._derive_sequence_fields(rows)
        elif self.name == "instance":
            fields |= self._derive_instance_fields(rows)
        elif self.name == "frame":
            fields |= self._derive_frame_fields(rows)
        elif self.name == "annotation":
            fields |= self._derive_annotation_fields(rows)
        records = [object.__new__(RECORD_CLASSES[self.name]) for _ in range(len(rows))]
        for record, values in zip(records, zip(*fields.values(), strict=True), strict=True):
            vars(record).update(zip(fields, values, strict=True))  # several times faster than a frozen __init__
        return cast(list[RecordT], records)

    def _get_tokens(self, table: str, rows: Any) -> list[str | None]:
        rows = np.asarray(rows, np.int64)
        valid_tokens = iter(tokens.get_tokens(self._store, table, rows[rows >= 0]))
        return [next(valid_tokens) if row >= 0 else None for row in rows.tolist()]

    def _read_stored_field(self, name: str, rows: IntArray) -> list[Any]:
        column = SCHEMA[self.name][name]
        if column.refers_to:
            return self._get_tokens(column.refers_to, self._store.get_column(self.name, name)[rows])
        if column.logical_type == "vector" and self._store.has_column(self.name, name):
            vectors = [
                None if row[0] != row[0] else row
                for row in take_read_only(self._store.get_column(self.name, name), rows)
            ]
            is_pose = name == "world_T_camera"
            return [Transform.from_vector(row) if is_pose and row is not None else row for row in vectors]
        items = self._store.get_python_values(self.name, name, rows)
        if column.logical_type == "points":
            return [pairs and {key: np.array(point) for key, point in pairs} for pairs in items]
        return [dict(pairs or ()) for pairs in items] if column.logical_type == "tags" else items

    def _build_endpoint_fields(self, table: str, chains: list[IntArray]) -> Fields:
        first, last = ([chain[end] if len(chain) else -1 for chain in chains] for end in (0, -1))
        ends = {f"first_{table}": self._get_tokens(table, first), f"last_{table}": self._get_tokens(table, last)}
        return {f"{table}_count": [len(chain) for chain in chains], **ends}

    def _build_neighbor_fields(self, pairs: list[tuple[int, int]]) -> Fields:
        neighbor_tokens = self._get_tokens(self.name, np.ravel(pairs))
        return {"prev": neighbor_tokens[::2], "next": neighbor_tokens[1::2]}

    def _derive_sequence_fields(self, rows: IntArray) -> Fields:
        return self._build_endpoint_fields(
            "frame", [self._links.get_sequence_frames(row).rows for row in rows.tolist()]
        )

    def _derive_instance_fields(self, rows: IntArray) -> Fields:
        return self._build_endpoint_fields("annotation", [self._links.get_track_rows(row) for row in rows.tolist()])

    def _derive_frame_fields(self, rows: IntArray) -> Fields:
        store, annotation_mask = self._store, self._selection.annotation_mask
        sequences = store.get_column("frame", "sequence")[rows].tolist()
        starts, stops = store.get_column("annotation", "frame").searchsorted((rows, rows + 1)).tolist()
        membership_by_split = {
            name: (np.diff(frames.searchsorted((rows, rows + 1)), axis=0)[0] > 0).tolist()
            for name, frames in store.splits.items()
        }
        return {
            "splits": [
                tuple(name for name, is_member in membership_by_split.items() if is_member[i]) for i in range(len(rows))
            ],
            "annotations": [
                tuple(
                    f"{token}@{index}"
                    for index, is_selected in enumerate(annotation_mask[start:stop].tolist())
                    if is_selected
                )
                for token, start, stop in zip(store.get_frame_tokens(rows), starts, stops, strict=True)
            ],
            **self._build_neighbor_fields(
                [
                    self._links.get_sequence_frames(sequence).get_neighbors(sequence, row)
                    for sequence, row in zip(sequences, rows.tolist(), strict=True)
                ]
            ),
        }

    def _derive_annotation_fields(self, rows: IntArray) -> Fields:
        store = self._store
        sequences = store.get_column("frame", "sequence")[store.get_column("annotation", "frame")[rows]]
        instances = store.get_column("annotation", "instance")[rows]
        pairs = [
            self._links.get_sequence_tracks(sequence).get_neighbors(instance, row) if instance >= 0 else (-1, -1)
            for sequence, instance, row in zip(sequences.tolist(), instances.tolist(), rows.tolist(), strict=True)
        ]
        return {
            "sequence": store.get_python_values("sequence", "name", sequences),
            "track_id": store.get_column("instance", "track_id")[instances].tolist(),
            **self._build_neighbor_fields(pairs),
        }

    def _build_flat_columns(self, rows: IntArray) -> dict[str, Arrow]:
        from laa3d_devkit.tables.box_table import build_split_column, flatten_field

        store, table = self._store, self.name
        flat_columns = {"token": tokens.get_token_column(store, table, rows)}
        if table == "annotation":
            sequences = store.get_column("frame", "sequence")[store.get_column(table, "frame")[rows]]
            flat_columns["sequence"] = take_rows(store.get_arrow_column("sequence", "name"), sequences)
        for name, column in SCHEMA[table].items():
            if column.refers_to:
                flat_columns[name] = tokens.get_token_column(
                    store, column.refers_to, store.get_column(table, name)[rows]
                )
            elif column.logical_type == "vector":
                flat_columns |= flatten_field(
                    take_rows(store.get_arrow_column(table, name), rows), column.parts, np.arange(len(rows))
                )
            else:
                flat_columns[name] = take_rows(store.get_arrow_column(table, name), rows).cast(column.type)
        if table == "annotation":
            flat_columns["track_id"] = take_rows(
                store.get_arrow_column("instance", "track_id"), store.get_column(table, "instance")[rows]
            )
            flat_columns["range_m"] = (
                np.full(len(rows), np.nan) if store.is_2d else store.get_box_geometry(rows).range_m
            )
        elif table == "frame":
            flat_columns["split"] = take_rows(build_split_column(store.splits, store.row_counts["frame"]), rows).cast(
                "string"
            )
        return flat_columns

    @property
    def row_indices(self) -> IntArray:
        """(N,) ascending, read-only: the index of each selected record in the unfiltered table."""
        return self._selection.get_row_indices(self.name)

    def to_numpy(self, field: str) -> AnyArray:
        """Return the stored `field` of the selected records, with the shape (N,) or (N, k).

        A missing value is NaN, -1, False or None, by data type. A reference is a row index in the unfiltered table
        that it refers to; see `row_indices`.
        """
        if field not in SCHEMA[self.name]:
            suggestion = format_suggestion(field, list(SCHEMA[self.name]))
            raise NotFoundError(f"The {self.name} table has no stored field {field!r}. {suggestion}")
        return self._store.get_column(self.name, field)[self.row_indices]

    def to_arrow(self) -> Table:
        """Return one row per record. References are tokens, and vectors are split into the box table's columns."""
        return make_table(**self._build_flat_columns(self._selection.get_row_indices(self.name)))

    def to_pandas(self) -> pd.DataFrame:
        """Return the table of `to_arrow` as a DataFrame. Annotations also get their angles and pixel measures."""
        from laa3d_devkit.tables.query.derived_columns import compute_annotation_columns

        data_frame: pd.DataFrame = self.to_arrow().to_pandas(maps_as_pydicts="strict")
        return data_frame.assign(**compute_annotation_columns(self._selection) if self.name == "annotation" else {})

    def find_tokens(self, field: str, value: Any) -> list[str]:
        """Return the tokens of the records whose column `field` equals `value`."""
        import pyarrow as pa
        import pyarrow.compute as pc

        table = self.to_arrow()
        if field not in table.schema.names:
            raise NotFoundError(
                f"The {self.name} table has no column {field!r}. {format_suggestion(field, table.schema.names)}"
            )
        column, requested = table[field], getattr(value, "token", value)
        try:
            equal = (
                pc.is_null(column) if requested is None else pc.equal(column, pa.scalar(requested).cast(column.type))
            )
        except pa.ArrowException as error:
            raise NotFoundError(f"{field} has the type {column.type}, got {requested!r}.") from error
        return list(table["token"].filter(equal).to_pylist())

    def _build_preview(self) -> TextTable:
        head = make_table(**self._build_flat_columns(self._selection.get_row_indices(self.name)[:10]))
        non_null_columns = [
            name for name in head.schema.names if head[name].null_count < len(head) and name != "keypoints"
        ]
        rows = [list(record.values()) for record in head.select(non_null_columns).to_pylist()]
        footer = [f"and {len(self) - len(rows):,} more"] if len(self) > len(rows) else []
        return TextTable(non_null_columns or ["token"], rows, f"{self.name}: {format_count(len(self), 'row')}", footer)

    def __repr__(self) -> str:
        return repr(self._build_preview())

    def _repr_html_(self) -> str:
        return self._build_preview()._repr_html_()


def _restore_record_table(name: str, selection: Selection) -> RecordTable[Any]:
    return RecordTable(name, selection, RecordLinks(selection))
