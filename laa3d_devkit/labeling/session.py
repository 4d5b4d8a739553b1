"""`Session`: the programmatic interface behind the labeling page."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from laa3d_devkit.errors import LAA3DError, NotFoundError
from laa3d_devkit.formats import registry
from laa3d_devkit.labeling import page_geometry
from laa3d_devkit.labeling.actions import Action, ActionContext, FrameAction, MarkCenter, Redo, Review, Undo
from laa3d_devkit.labeling.center_marks import read_marks, write_mark
from laa3d_devkit.labeling.editing.prelabels import Prelabels
from laa3d_devkit.labeling.editing.sequence_buffer import SequenceBuffer, index_by_key
from laa3d_devkit.labeling.editing.type_catalog import AircraftTypeCatalog
from laa3d_devkit.labeling.page_geometry import Json
from laa3d_devkit.tables.checks import Finding, check_dataset
from laa3d_devkit.tables.editor import DatasetEditor, Snapshot
from laa3d_devkit.tables.query.sample import Sample
from laa3d_devkit.tables.query.selection import Selection
from laa3d_devkit.tables.storage.edits import AnnotationEdit, Edit
from laa3d_devkit.tables.storage.journal import find_frame_indices
from laa3d_devkit.tables.storage.loading import load_store
from laa3d_devkit.utils.parallel import disable_gc
from laa3d_devkit.utils.typing import PathLike

_MAX_UNDO_STEPS = 200
_MAX_LOCATIONS = 500


@dataclass
class _History:
    """Undo and redo stacks of (edit, frame number), valid for one revision."""

    revision: str
    undo: deque[tuple[Edit | MarkCenter, int | None]] = field(default_factory=lambda: deque(maxlen=_MAX_UNDO_STEPS))
    redo: deque[tuple[Edit | MarkCenter, int | None]] = field(default_factory=deque)


class Session:
    """Edits of one dataset, each saved before `apply` returns. Any thread may call it.

    with Session("mine") as session:
        session.apply("clip", Place(12, "MAV:1", clicks, aircraft_type="racer"))
    """

    def __init__(
        self,
        root: PathLike,
        results: Any = None,
        *,
        format: str = "table",
        min_score: float | None = None,
        image_root: PathLike | None = None,
    ) -> None:
        """Open the dataset `root`, with images under `image_root` if given.

        `results`, read in `format`, are offered as pre-labels if they score at least `min_score`.
        """
        self._editor, self._lock = DatasetEditor(root, image_root=image_root), threading.RLock()
        self._editor.store.require_3d("The labeling page")
        self._histories: dict[str, _History] = {}
        loaded_results = (
            None if results is None else registry.read_results(format, results, Selection(self._editor.store))
        )
        self._prelabels = Prelabels(loaded_results, min_score)

    def __enter__(self) -> Session:
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._editor.compact_journal()

    def _get_catalog(self) -> AircraftTypeCatalog:
        return AircraftTypeCatalog(self._editor.root, self._editor.aircraft_types)

    def _create_context(self, name: str, revision: str | None, preview_frame: int | None = None) -> ActionContext:
        snapshot = self._editor.read(name)
        self._editor.require_revision(name, revision or snapshot.revision)
        return ActionContext(
            SequenceBuffer(self._editor.store, snapshot, preview_frame), self._get_catalog(), self._prelabels
        )

    def _get_history(self, snapshot: Snapshot) -> _History:
        history = self._histories.get(snapshot.name)
        if history is None or history.revision != snapshot.revision:  # undo would overwrite another editor's changes
            history = self._histories[snapshot.name] = _History(snapshot.revision)
        return history

    def overview(self) -> Json:
        """Return the sequences with their reviewed flags, and the aircraft types with their classes."""
        with self._lock:
            sequences, types = self._editor.get_review_status(), self._get_catalog().get_category_by_name()
            return {"name": self._editor.root.name, "sequences": list(sequences.items()), "types": list(types.items())}

    def sequence(self, name: str) -> Json:
        """Return the revision and tracks of the sequence `name`, and each frame's keys with their keyframe flags."""
        with self._lock:
            snapshot = self._editor.read(name)
            prelabel_frames = sorted(set(self._prelabels.list_in_sequence(name)[1].tolist()))
            return self._build_summary(snapshot, snapshot.frames) | {"prelabels": prelabel_frames}

    @disable_gc()
    def _build_summary(self, snapshot: Snapshot, numbers: Iterable[int]) -> Json:
        frames, last, history = [], dict[str, AnnotationEdit](), self._get_history(snapshot)
        for number in numbers:
            last |= (labels := index_by_key(snapshot.frames[number]))
            keyframe_flags = [(key, label.keyframe is not False) for key, label in labels.items()]
            frames.append((number, None if snapshot.frames[number] is None else keyframe_flags))
        tracks = [
            (key, {"category": label.category, "track_id": label.track_id, "aircraft_type": label.aircraft_type})
            for key, label in last.items()
        ]
        state = {"revision": snapshot.revision, "reviewed": snapshot.reviewed, "frames": frames, "tracks": tracks}
        state["marks"] = list(read_marks(self._editor.root, snapshot.name).items())
        return state | {"can_undo": bool(history.undo), "can_redo": bool(history.redo)}

    def draw(
        self, name: str, frame: int, key: str | None = None, preview: Action | None = None, revision: str | None = None
    ) -> Json:
        """Return the lines of `frame` in the sequence `name`, with the details of the track `key`.

        The action `preview` is applied without saving. A stale `revision` raises `ConflictError`.
        """
        with self._lock:
            context = self._create_context(name, revision, frame)
            if isinstance(preview, FrameAction):
                preview.run(context, context.buffer.get_frame_index(preview.frame))
            return page_geometry.build_frame_drawing(context, context.buffer.get_frame_index(frame), key)

    def guide(self, aircraft_type: str | None, yaw_deg: float, tilt_deg: float) -> Json:
        """Return a drawing of `aircraft_type` with its keypoints, viewed at `yaw_deg` and `tilt_deg`."""
        with self._lock:
            return page_geometry.build_guide_drawing(self._get_catalog(), aircraft_type, yaw_deg, tilt_deg)

    def apply(self, name: str, action: Action, revision: str | None = None) -> Json:
        """Apply `action` to the sequence `name` and save it. A stale `revision` raises `ConflictError`.

        Returns:
            The sequence summary of the changed frames, with the action's `frame`, `key` and `fit`, and whether
            anything `changed`. An action that changes nothing is no edit: it keeps the history and the reviewed flag.
        """
        with self._lock:
            context = self._create_context(name, revision)
            before, history = context.buffer.snapshot, self._get_history(context.buffer.snapshot)
            steps = history.undo if isinstance(action, Undo) else history.redo if isinstance(action, Redo) else None
            if steps is not None and not steps:
                raise LAA3DError(f"There is nothing to {type(action).__name__.lower()} in {name}.")
            edit, frame = steps[-1] if steps else self._build_edit(context, action)
            details = {"frame": frame, "key": context.key, "fit": context.fit, "changed": edit != Edit(name)}
            if not details["changed"]:
                return self._build_summary(before, ()) | details
            inverse: Edit | MarkCenter
            if isinstance(edit, MarkCenter):
                inverse = MarkCenter(edit.frame, write_mark(self._editor.root, name, edit.frame, edit.pixel))
                after, numbers = before, []
            else:
                after, numbers = self._editor.save(edit, before.revision), list(edit.frames)
                reviewed = None if edit.reviewed is None else before.reviewed
                inverse = Edit(name, {number: before.frames[number] for number in numbers}, reviewed)
            (history.redo if isinstance(action, Undo) else history.undo).append((inverse, frame))
            if steps:
                steps.pop()
            else:
                history.redo.clear()
            history.revision = after.revision
            return self._build_summary(after, numbers) | details

    def _build_edit(self, context: ActionContext, action: Action) -> tuple[Edit | MarkCenter, int | None]:
        buffer, name = context.buffer, context.buffer.snapshot.name
        if isinstance(action, MarkCenter):
            camera = buffer.get_camera(buffer.get_frame_index(action.frame))
            if action.pixel and not (0 <= action.pixel[0] <= camera.width and 0 <= action.pixel[1] <= camera.height):
                x_px, y_px = action.pixel
                raise LAA3DError(f"The mark ({x_px:.0f}, {y_px:.0f}) is outside the image. Click on the aircraft.")
            return action, action.frame
        if not isinstance(action, FrameAction):
            return Edit(name, reviewed=isinstance(action, Review) and action.reviewed), None
        action.run(context, buffer.get_frame_index(action.frame))
        changes = {
            number: labels for number, labels in buffer.changes.items() if labels != buffer.snapshot.frames[number]
        }
        if not changes:
            return Edit(name), action.frame
        used = {label.aircraft_type for labels in changes.values() for label in labels or ()}
        types = tuple(type_label for type_name in used for type_label in context.catalog.import_type(type_name))
        return Edit(name, changes, False if buffer.snapshot.reviewed else None, types), action.frame

    def findings(self, name: str | None = None, *, images: bool = True) -> list[Json]:
        """Return the `laa3d check` findings of the sequence `name` (None: all); `images` also checks the images."""
        with self._lock:
            root, image_root = self._editor.root, self._editor.store.image_root
            store = None if name is None else self._editor.build_sequence_store(name)
        report = check_dataset(Selection(store or load_store(root, image_root)), images=images)
        return [
            {
                "severity": finding.severity,
                "rule": finding.rule,
                "message": finding.message,
                "count": len(finding.tokens),
            }
            | {"places": _list_locations(finding)}
            for finding in report.findings
        ]

    def image_path(self, name: str, frame: int) -> str:
        """Return the image path of the frame numbered `frame` of the sequence `name`."""
        return str(self.get_sample(name, frame).path)

    def get_sample(self, name: str, frame: int) -> Sample:
        """Return the frame numbered `frame` of the sequence `name`. It must have an image."""
        store = self._editor.store
        if (sample := Sample(Selection(store), int(find_frame_indices(store, name, [frame])[0]))).path is None:
            raise NotFoundError(f"{name}/{frame} has no image.")
        return sample


def _list_locations(finding: Finding) -> list[tuple[str, int, int | None]]:
    """Return the (sequence, frame number, box index) of each token of `finding`."""
    if finding.table not in ("frame", "annotation"):
        return []
    locations = []
    for token in finding.tokens[:_MAX_LOCATIONS]:
        name, slash, rest = token.rpartition("/")
        number, _, index = rest.partition("@")
        if slash:
            locations.append((name, int(number), int(index) if index else None))
    return locations
