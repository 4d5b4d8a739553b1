"""`BaseDataset`: the queries on a dataset or a selection of one."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, SupportsIndex, TypeVar

import numpy as np

from laa3d_devkit.errors import LAA3DError, MissingFieldError, NotFoundError
from laa3d_devkit.formats import registry
from laa3d_devkit.geometry import Box, Boxes, Boxes2D
from laa3d_devkit.tables.arrow import Table
from laa3d_devkit.tables.query import summaries, trajectory
from laa3d_devkit.tables.query.links import RecordLinks
from laa3d_devkit.tables.query.record_table import RecordTable
from laa3d_devkit.tables.query.sample import Sample, get_frame_boxes
from laa3d_devkit.tables.query.selection import Selection
from laa3d_devkit.tables.schema.records import (
    RECORD_CLASSES,
    AircraftType,
    Annotation,
    Category,
    Frame,
    Instance,
    Sequence,
    Split,
)
from laa3d_devkit.tables.storage.manifest import MANIFEST_NAME
from laa3d_devkit.utils.nuscenes_names import DATASET_EQUIVALENTS, format_equivalent, make_attribute_error
from laa3d_devkit.utils.text import format_count, format_suggestion
from laa3d_devkit.utils.text_table import TextTable
from laa3d_devkit.utils.typing import FloatArray, PathLike

if TYPE_CHECKING:
    from pathlib import Path

    import pandas as pd

    from laa3d_devkit.tables.checks import CheckReport
    from laa3d_devkit.tables.results import Results
    from laa3d_devkit.tables.results2d import Results2D


DatasetT = TypeVar("DatasetT", bound="BaseDataset")


class BaseDataset:
    """The queries of `LAA3D`, for modules that must not depend on rendering."""

    table_names = tuple(RECORD_CLASSES)

    category: RecordTable[Category]
    aircraft_type: RecordTable[AircraftType]
    sequence: RecordTable[Sequence]
    frame: RecordTable[Frame]
    instance: RecordTable[Instance]
    annotation: RecordTable[Annotation]
    split: RecordTable[Split]

    def __init__(
        self,
        root: PathLike,
        split: str | list[str] | None = None,
        *,
        image_root: PathLike | None = None,
        image_size: tuple[int, int] | str | None = None,
        nose_axis: str | None = None,
    ) -> None:
        """Open a dataset.

        A directory in the original LAA3D layout (`*_info.pkl`) is converted once, into a cache.

        Args:
            root: The dataset's root directory.
            split: The split or splits to select; all frames by default.
            image_root: The images' base directory, if they have moved.
            image_size: (width, height) in pixels if the images are missing. Original layout only.
            nose_axis: Overrides the forward body axis inferred from the data. Original layout only.
        """
        selection = Selection(registry.open_store(root, image_root, image_size=image_size, nose_axis=nose_axis))
        self.__setstate__(selection if split is None else selection.filter_by({"split": split}))

    @classmethod
    def _from_selection(cls: type[DatasetT], selection: Selection) -> DatasetT:
        ds = object.__new__(cls)
        ds.__setstate__(selection)
        return ds

    def __getstate__(self) -> Selection:
        return self.selection

    def __setstate__(self, selection: Selection) -> None:
        self.selection = selection
        """The underlying store and row masks, used by the devkit's other modules."""
        self._store, self._links = selection.store, RecordLinks(selection)
        vars(self).update({name: RecordTable(name, selection, self._links) for name in RECORD_CLASSES})

    @property
    def root(self) -> Path:
        """The directory that contains the tables."""
        return self._store.root

    @property
    def manifest_path(self) -> Path:
        """The path of `laa3d.json`, which is replaced whenever the dataset is rewritten."""
        return self.root / MANIFEST_NAME

    @property
    def generation(self) -> str:
        """The unique id of the table generation that was opened. Rewriting the dataset creates a new generation."""
        return self._store.manifest.generation

    @property
    def image_root(self) -> Path:
        """The base directory of relative image paths."""
        return self._store.image_root

    @property
    def categories(self) -> list[str]:
        """The names of the classes."""
        return list(self._store.categories)

    @property
    def splits(self) -> list[str]:
        """The names of the dataset's splits."""
        return list(self._store.splits)

    @property
    def is_2d(self) -> bool:
        """Whether the annotations have only 2D boxes, without a center or a size."""
        return self._store.is_2d

    def select(self: DatasetT, *, drop_empty: bool = False, **conditions: Any) -> DatasetT:
        """Return the subset that satisfies all `conditions`: each a value, a list, or an inclusive range (low, high).

        A condition on sequences or frames drops frames. A condition on annotations marks the other annotations as
        *ignored*: they are hidden from queries, and cause neither false negatives nor false positives in evaluation.
        `drop_empty` also drops the frames that have no annotation left.
        """
        return self._from_selection(self.selection.filter_by(conditions, drop_empty=drop_empty))

    def _get_table(self, name: str) -> RecordTable[Any]:
        if name not in RECORD_CLASSES:
            hint = format_equivalent(str(name), DATASET_EQUIVALENTS) or format_suggestion(str(name), self.table_names)
            raise NotFoundError(f"There is no table {name!r}. {hint}")
        table: RecordTable[Any] = getattr(self, name)
        return table

    def get(self, table: str, token: Any) -> Any:
        """Return the record of `table` with this `token`."""
        return self._get_table(table).build_records(np.array([self.selection.find_row(table, token)]))[0]

    def getind(self, table: str, token: Any) -> int:
        """Return the index of `token` in `table`, such that `ds.frame[ds.getind("frame", token)]` is that record."""
        return int(
            self.selection.get_row_indices(self._get_table(table).name).searchsorted(
                self.selection.find_row(table, token)
            )
        )

    def field2token(self, table: str, field: str, value: Any) -> list[str]:
        """Return the tokens of the records of `table` whose `field` equals `value`."""
        return self._get_table(table).find_tokens(field, value)

    def get_frame_data(self, token: str | Frame) -> tuple[str | None, Boxes | None, FloatArray | None]:
        """Return the image path, boxes (camera coordinates) and (3, 3) intrinsics of the frame `token`; None if
        unknown.
        """
        row = self.selection.find_row("frame", token)
        name = token if isinstance(token, str) else token.token
        return (
            self._store.get_image_path(row),
            get_frame_boxes(self.selection, row, name),
            self._store.get_intrinsic_matrix(row),
        )

    def get_sample(self, frame: str | Frame | Sample | int) -> Sample:
        """Return the image, camera and boxes of `frame`, which is a token or an index into `ds.frame`."""
        if isinstance(frame, SupportsIndex):
            frame_rows = self.selection.get_row_indices("frame")
            if not -len(frame_rows) <= (index := operator.index(frame)) < len(frame_rows):
                raise IndexError(f"There is no frame {index}: the selection has {format_count(len(self), 'frame')}.")
            return Sample(self.selection, int(frame_rows[index]))
        return Sample(self.selection, self.selection.find_row("frame", frame))

    def __len__(self) -> int:
        """Return the number of frames."""
        return self.selection.count_rows("frame")

    def __getitem__(self, frame: str | Frame | int) -> Sample:
        """Return `get_sample(frame)`."""
        if isinstance(frame, slice):
            raise LAA3DError("ds[i] takes one index or token, not a slice. For a subset, use ds.select(frame=tokens).")
        return self.get_sample(frame)

    def __contains__(self, frame: object) -> bool:
        """Return whether `frame`, a token, a record or a sample, is one of the selected frames."""
        try:
            self.selection.find_row("frame", frame)
        except NotFoundError:
            return False
        return True

    def __iter__(self) -> Iterator[Sample]:
        return self.iter_frames()

    def get_boxes(self, token: str | Frame) -> Boxes | None:
        """Return the boxes of the frame `token` in camera coordinates, or None if it is unlabeled."""
        return self.get_frame_data(token)[1]

    def get_box(self, token: str | Annotation) -> Box:
        """Return the box of the annotation `token` in camera coordinates."""
        box: Box = self.get("annotation", token).box
        return box

    def get_trajectory(self, token: str | Instance, *, frame_rate_hz: float | None = None) -> trajectory.Trajectory:
        """Return the boxes and times of the instance `token`, in world coordinates if the camera poses are known.

        `frame_rate_hz` is used if the sequence has neither timestamps nor a frame rate.
        """
        instance = self.selection.find_row("instance", token)
        return trajectory.build_trajectory(self._store, instance, self._links.get_track_rows(instance), frame_rate_hz)

    def box_velocity(self, token: str | Annotation, *, frame_rate_hz: float | None = None) -> FloatArray | None:
        """Return the (3,) velocity in m/s of the annotation `token`, or None for a track of one frame.

        The coordinate system and `frame_rate_hz` are as in `get_trajectory`. The finite difference uses the neighbors
        in the unfiltered dataset, so a selection does not change it.
        """
        row = self.selection.find_row("annotation", token)
        instance = self._store.get_column("annotation", "instance").item(row)
        if instance < 0:
            raise MissingFieldError(f"A velocity needs identities, but {self.get('annotation', token).token} has none.")
        track = self._links.unfiltered.get_track_rows(instance)
        position = int(track.searchsorted(row))
        local_trajectory = trajectory.build_trajectory(
            self._store, instance, track[max(position - 1, 0) : position + 2], frame_rate_hz
        )
        velocity_m_s: FloatArray = local_trajectory.velocities_m_s[min(position, 1)]
        return None if np.isnan(velocity_m_s[0]) else velocity_m_s

    def iter_frames(self, sequence: str | Sequence | None = None) -> Iterator[Sample]:
        """Iterate in order over the frames of `sequence`, or of all sequences. Images are read lazily."""
        if sequence is None:
            rows = self.selection.get_row_indices("frame")
        else:
            rows = self._links.get_sequence_frames(self.selection.find_row("sequence", sequence)).rows
        return (Sample(self.selection, int(row)) for row in rows)

    def iter_sequences(self) -> Iterator[tuple[Sequence, list[Sample]]]:
        """Iterate over (sequence record, its frames in order)."""
        return ((sequence, list(self.iter_frames(sequence))) for sequence in self.sequence)

    def read_results(self, results: Any, format: str = "table") -> Results:
        """Parse and validate `results`, which are in `format`, once for repeated rendering or evaluation."""
        return registry.read_results(format, results, self.selection)

    def read_results2d(self, results: Any, format: str = "table") -> Results2D:
        """Parse and validate the 2D `results`, which are in `format`. 3D results are projected into their images."""
        return registry.read_results2d(format, results, self.selection)

    def to_arrow(self) -> Table:
        """Return the labels as a box table: one row per box, or one with empty box cells for a frame without boxes."""
        from laa3d_devkit.tables.box_table import labels_to_table
        from laa3d_devkit.tables.storage.type_metadata import STORED_FRAMES_KEY, encode_type_metadata

        table = labels_to_table(self.selection.to_labels())
        decoded_columns = (
            column.cast("string") if hasattr(column.type, "index_type") else column for column in table.columns
        )
        metadata = encode_type_metadata(self._store)
        if "image" in table.schema.names:
            metadata[STORED_FRAMES_KEY] = "true"
        return table.from_arrays(list(decoded_columns), table.schema.names, metadata=metadata or None)

    def to_pandas(self) -> pd.DataFrame:
        """Return the table of `to_arrow` as a DataFrame, with the computed attributes that `select` filters on.

        These are `range_m`, `yaw_deg`, `pitch_deg`, `roll_deg`, `size_px`, `truncation` and `focal_px`, and the tokens
        `annotation_token`, `instance_token` and `frame_token`. Readers of the box table do not use them.
        """
        from laa3d_devkit.tables.query.derived_columns import extend_label_table

        table = self.to_arrow()
        data_frame: pd.DataFrame = extend_label_table(table, self.selection).to_pandas()
        data_frame.attrs.update({key.decode(): text.decode() for key, text in (table.schema.metadata or {}).items()})
        return data_frame

    def check(self, *, images: bool = True) -> CheckReport:
        """Check references, values and tracks; also the image files if `images`."""
        from laa3d_devkit.tables.checks import check_dataset

        return check_dataset(self.selection, images=images)

    def summary(self) -> dict[str, Any]:
        """Return the counts of sequences, frames and annotations, also by class and by split."""
        return summaries.compute_summary(self.selection)

    def list_sequences(self, most: int | None = 50) -> TextTable:
        """List the first `most` sequences (all if None) with their counts and attributes, as a printable table."""
        return summaries.list_sequences(self.selection, most)

    def list_categories(self) -> TextTable:
        """List the classes with their counts, mean sizes and ranges."""
        return summaries.list_classes(self.selection, "category")

    def list_aircraft_types(self) -> TextTable:
        """List the aircraft types with their counts, mean sizes and ranges."""
        return summaries.list_classes(self.selection, "aircraft_type")

    def list_splits(self) -> TextTable:
        """List the splits with their counts."""
        return summaries.list_splits(self.selection)

    def list_attributes(self) -> TextTable:
        """List the sequence attributes that `select` accepts, such as weather and tags, with their value counts."""
        return summaries.list_attributes(self.selection)

    def list_frame(self, token: str | Frame) -> Boxes | Boxes2D:
        """Return the boxes of the frame `token`, which print as a table."""
        boxes = self.get_sample(token).boxes2d if self.is_2d else self.get_boxes(token)
        if boxes is None:
            raise LAA3DError(f"The frame {self.get('frame', token).token} is not labelled.")
        return boxes

    if not TYPE_CHECKING:  # type checkers must still reject unknown attributes

        def __getattr__(self, name: str) -> Any:
            raise make_attribute_error(self, name, DATASET_EQUIVALENTS)

    def __repr__(self) -> str:
        counts = ", ".join(
            format_count(self.selection.count_rows(name), name) for name in ("sequence", "frame", "annotation")
        )
        return f"LAA3D({str(self.root)!r}{f' [{self.selection}]' if self.selection.steps else ''}: {counts})"

    def _repr_html_(self) -> str:
        return summaries.build_overview(self.selection)._repr_html_()
