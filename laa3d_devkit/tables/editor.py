"""`DatasetEditor`: incremental label edits, each durable on disk when `save` returns."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import msgspec
import numpy as np

from laa3d_devkit.errors import LAA3DError
from laa3d_devkit.tables.arrow import to_list
from laa3d_devkit.tables.storage import journal
from laa3d_devkit.tables.storage.builder import build_tables
from laa3d_devkit.tables.storage.edits import AnnotationEdit, Edit, FrameLabels
from laa3d_devkit.tables.storage.label_tables import Labels, format_row_location, read_labels
from laa3d_devkit.tables.storage.loading import load_store
from laa3d_devkit.tables.storage.manifest import (
    FORMAT_VERSION,
    get_journal_path,
    lock_dataset,
    read_manifest,
    require_native_dataset,
)
from laa3d_devkit.tables.storage.store import Store
from laa3d_devkit.tables.validation.names import choose_canonical_names, describe_name_variant, find_name_variant
from laa3d_devkit.tables.validation.plausibility import find_label_issues
from laa3d_devkit.tables.writer import rewrite_dataset, rewrite_locked_dataset
from laa3d_devkit.utils.files import resolve_path
from laa3d_devkit.utils.parallel import disable_gc
from laa3d_devkit.utils.typing import IntArray, PathLike


class ConflictError(LAA3DError):
    """Another writer has changed the sequence since it was read."""


@dataclass(frozen=True, eq=False)
class Snapshot:
    """The labels of one sequence at one moment."""

    name: str
    revision: str
    """Changes with every edit of this sequence, and whenever the dataset is rewritten."""
    reviewed: bool
    frames: Mapping[int, FrameLabels]
    """By ascending frame number."""


class DatasetEditor:
    """Reads and edits one sequence at a time, at a cost independent of the others. Not thread-safe.

    with DatasetEditor("data/mine") as editor:
        snapshot = editor.read("flight-1")
        label = AnnotationEdit("MAV", (2, -1, 60), (0.6, 0.6, 0.25))
        editor.save(Edit("flight-1", {7: (label,)}), snapshot.revision)
    """

    def __init__(self, root: PathLike, *, image_root: PathLike | None = None) -> None:
        self.root = require_native_dataset(root)
        self._image_root = None if image_root is None else resolve_path(image_root)
        self._load_generation()

    def _load_generation(self) -> None:
        self.store = load_store(self.root, self._image_root, edits=False)
        """The tables without the journal: frames and cameras are current, but labels may be stale."""
        self._journal_path, self._journal_offset = get_journal_path(self.root, self.store.manifest.generation), 0
        self._edits: dict[str, list[Edit]] = {}
        self._cached_snapshot: Snapshot | None = None
        self.aircraft_types = journal.read_aircraft_types(self.store)

    def refresh(self) -> None:
        """Load the edits and generations that other processes have written."""
        if read_manifest(self.root).generation != self.store.manifest.generation:
            self._load_generation()
        edits, self._journal_offset = journal.read_edits(self.root, self.store.manifest, self._journal_offset)
        for edit in edits:
            self._record_edit(edit)

    def _record_edit(self, edit: Edit) -> None:
        self._edits.setdefault(edit.sequence, []).append(edit)
        self.aircraft_types |= {aircraft_type.name: aircraft_type for aircraft_type in edit.aircraft_types}
        if self._cached_snapshot is not None and self._cached_snapshot.name == edit.sequence:
            self._cached_snapshot = self._apply_edits(self._cached_snapshot, [edit])

    def _get_revision(self, name: str) -> str:
        return f"{self.store.manifest.generation}+{len(self._edits.get(name, ()))}"

    def _apply_edits(self, snapshot: Snapshot, edits: list[Edit]) -> Snapshot:
        frames, reviewed = dict(snapshot.frames), snapshot.reviewed
        for edit in edits:
            frames |= edit.frames
            reviewed = reviewed if edit.reviewed is None else edit.reviewed
        return replace(snapshot, revision=self._get_revision(snapshot.name), reviewed=reviewed, frames=frames)

    def get_review_status(self) -> dict[str, bool]:
        """Return whether each sequence is marked as reviewed, by name."""
        self.refresh()
        names, flags = (self.store.get_arrow_column("sequence", field).to_pylist() for field in ("name", "reviewed"))
        edits = (
            edit for sequence_edits in self._edits.values() for edit in sequence_edits if edit.reviewed is not None
        )
        return dict(zip(names, map(bool, flags), strict=True)) | {edit.sequence: bool(edit.reviewed) for edit in edits}

    def read(self, name: str) -> Snapshot:
        """Return the current labels of the sequence `name`."""
        self.refresh()
        if self._cached_snapshot is None or self._cached_snapshot.name != name:
            self._cached_snapshot = self._apply_edits(self._read_stored_snapshot(name), self._edits.get(name, []))
        return self._cached_snapshot

    @disable_gc()
    def _read_stored_snapshot(self, name: str) -> Snapshot:
        self.store.require_3d("Editing labels")
        rows = np.r_[journal.get_sequence_slice(self.store, name)]
        table: Any = read_labels(self.store, rows).annotation
        labels_by_frame: list[list[AnnotationEdit]] = [[] for _ in rows]
        for frame, label in zip(to_list(table["frame"]), journal.table_to_records(table, AnnotationEdit), strict=True):
            labels_by_frame[frame].append(label)
        numbers, is_labeled = (self.store.get_python_values("frame", field, rows) for field in ("number", "labelled"))
        frames = {
            number: tuple(frame_labels) if flag else None
            for number, flag, frame_labels in zip(numbers, is_labeled, labels_by_frame, strict=True)
        }
        (reviewed,) = self.store.get_python_values(
            "sequence", "reviewed", np.array([self.store.find_sequence_index(name)])
        )
        return Snapshot(name, "", bool(reviewed), frames)

    def build_sequence_store(self, name: str) -> Store:
        """Build an in-memory store with only the current state of the sequence `name`."""
        self.refresh()
        rows = np.r_[journal.get_sequence_slice(self.store, name)]
        # Without checksums, or checking it would read all other sequences. Its image paths are resolved already.
        image_root = str(self.store.image_root)
        manifest = msgspec.structs.replace(self.store.manifest, checksums={}, image_root=image_root, image_groups=())
        return Store(
            self.root, manifest, build_tables(journal.apply_edits(self.store, self._edits.get(name, []), rows))
        )

    def require_revision(self, name: str, revision: str) -> None:
        """Raise `ConflictError` unless the sequence `name` is still at `revision`."""
        self.refresh()
        if revision != self._get_revision(name):
            raise ConflictError(f"{name} was changed elsewhere, so this edit is not saved. Reload it and edit again.")

    def save(self, edit: Edit, revision: str) -> Snapshot:
        """Validate and persist `edit`, and return the new snapshot. Raise `ConflictError` if `revision` is stale."""
        try:  # round-trip through JSON, so that the journal never contains a line that readers reject
            edit = msgspec.json.decode(msgspec.json.encode(edit, enc_hook=lambda array: array.tolist()), type=Edit)
        except (msgspec.ValidationError, AttributeError, TypeError) as error:
            raise LAA3DError(f"The edit is not saved: {error}. Give finite numbers, and text for names.") from error
        with lock_dataset(self.root):
            self.require_revision(edit.sequence, revision)
            rows = np.sort(journal.find_frame_indices(self.store, edit.sequence, edit.frames))
            edit = self._unify_names(edit)
            build_tables(labels := journal.apply_edits(self.store, [edit], rows))
            self._require_plausible(edit, labels, rows)
            if self.store.manifest.format_version < FORMAT_VERSION:  # store the export ids before an edit shifts them
                rewrite_locked_dataset(self.root)
                self.refresh()
            self._journal_offset = journal.append_edit(self._journal_path, edit, self._journal_offset)
            self._record_edit(edit)
        return self.read(edit.sequence)

    def _unify_names(self, edit: Edit) -> Edit:
        """Return `edit` with the dataset's canonical class and aircraft type names, and with stripped track ids."""
        labels = [label for frame_labels in edit.frames.values() for label in frame_labels or ()]
        categories = choose_canonical_names((label.category for label in labels), self.store.categories)
        type_names = [
            *(aircraft_type.name for aircraft_type in edit.aircraft_types),
            *(label.aircraft_type for label in labels),
        ]
        types = choose_canonical_names(filter(None, type_names), self.aircraft_types)

        def canonicalize_label(label: AnnotationEdit) -> AnnotationEdit:
            names = {"category": categories[label.category], "aircraft_type": types.get(label.aircraft_type or "")}
            return msgspec.structs.replace(label, **names, track_id=(label.track_id or "").strip() or None)

        return msgspec.structs.replace(
            edit,
            frames={
                number: frame_labels and tuple(map(canonicalize_label, frame_labels))
                for number, frame_labels in edit.frames.items()
            },
            aircraft_types=tuple(
                msgspec.structs.replace(aircraft_type, name=types.get(aircraft_type.name, aircraft_type.name))
                for aircraft_type in edit.aircraft_types
            ),
        )

    def _require_plausible(self, edit: Edit, labels: Labels, rows: IntArray) -> None:
        """Raise `LAA3DError` if `edit` adds an issue. `labels` are the frames at `rows` after the edit."""
        frames = self.read(edit.sequence).frames
        unchanged_ids = (
            label.track_id
            for frame_number, frame_labels in frames.items()
            if frame_number not in edit.frames
            for label in frame_labels or ()
        )
        new_ids = {label.track_id for frame_labels in edit.frames.values() for label in frame_labels or ()} - {None}
        new_ids -= {label.track_id for number in edit.frames for label in frames[number] or ()}
        if (
            new_ids
            and (pair := find_name_variant(sorted(filter(None, new_ids)), filter(None, unchanged_ids))) is not None
        ):
            raise LAA3DError(f"The edit is not saved: {describe_name_variant('track id', *pair)}.")
        if issues := [*find_label_issues(labels)]:
            unchanged = Edit(edit.sequence, {number: frames[number] for number in edit.frames})
            previous_issues = find_label_issues(journal.apply_edits(self.store, [unchanged], rows))
            if sum(len(issue.rows) for issue in issues) > sum(len(issue.rows) for issue in previous_issues):
                issue = next((candidate for candidate in issues if candidate.table == "annotation"), issues[-1])
                location = format_row_location(labels, issue.table, int(issue.rows[0]))
                raise LAA3DError(f"The edit is not saved. {location}: {issue.message}")

    def compact_journal(self) -> None:
        """Merge the journal into a new generation, so that opening takes constant time again."""
        self.refresh()
        if self._journal_offset:
            try:
                rewrite_dataset(self.root)
            except LAA3DError as error:
                raise LAA3DError(f"{error} The edits stay in the journal, until `laa3d prune` compacts it.") from error

    def __enter__(self) -> DatasetEditor:
        return self

    def __exit__(self, *_: object) -> None:
        self.compact_journal()
