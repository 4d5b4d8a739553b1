"""A model's predictions as pre-labels, which become labels only when accepted."""

from __future__ import annotations

from collections import defaultdict
from contextlib import suppress
from functools import cached_property

import numpy as np

from laa3d_devkit.errors import NotFoundError
from laa3d_devkit.geometry.vectors import norm
from laa3d_devkit.labeling.editing.sequence_buffer import (
    SequenceBuffer,
    index_by_key,
    labels_to_boxes,
    replace_geometry,
)
from laa3d_devkit.tables.arrow import dictionary_encode, take_rows
from laa3d_devkit.tables.results import Results
from laa3d_devkit.tables.storage.edits import AnnotationEdit
from laa3d_devkit.tables.storage.journal import get_sequence_slice
from laa3d_devkit.utils.typing import FloatArray, IntArray

_VOTING_FRAMES = 5
_MAX_MATCH_FRAMES = 30
_GATE_SPANS_PER_FRAME, _MAX_GATE_SPANS = 1.5, 5.0


class Prelabels:
    """Pre-labels, indexed by result row. Sequences are looked up by name, because the dataset may be rewritten."""

    def __init__(self, results: Results | None, min_score: float | None) -> None:
        self._results, self._rows = results, np.arange(0)
        self._frames = self._rows
        if results is not None:
            order = np.argsort(results.frame_indices, kind="stable")
            self._rows = order if min_score is None else order[np.asarray(results.boxes.score)[order] >= min_score]
            self._frames = results.frame_indices[self._rows]

    def list_in_sequence(self, name: str) -> tuple[IntArray, IntArray]:
        """Return the pre-label indices of the sequence `name`, and their frame numbers in ascending order."""
        with suppress(NotFoundError):
            if self._results is not None:
                frame_rows = get_sequence_slice(self._results.store, name)
                span = slice(*self._frames.searchsorted((frame_rows.start, frame_rows.stop)))
                return self._rows[span], self._results.store.get_column("frame", "number")[self._frames[span]]
        return np.arange(0), np.arange(0)

    def _build_labels(self, indices: IntArray) -> list[AnnotationEdit]:
        if (results := self._results) is None:
            return []
        ids, types = (
            [None] * len(indices) if column is None else take_rows(column, indices).to_pylist()
            for column in (results.track_id, results.aircraft_type)
        )
        names = [results.category_names[code] for code in results.category[indices]]
        templates = [
            AnnotationEdit(name, (0, 0, 0), (1, 1, 1), track_id=track_id, aircraft_type=aircraft_type)
            for name, track_id, aircraft_type in zip(names, ids, types, strict=True)
        ]
        return replace_geometry(templates, results.boxes[indices], keyframe=True)

    def list_in_frame(self, buffer: SequenceBuffer, frame_index: int) -> dict[int, tuple[AnnotationEdit, float]]:
        """Return (label, score) by pre-label index for `frame_index` of `buffer`."""
        indices, numbers = self.list_in_sequence(buffer.snapshot.name)
        indices = indices[numbers == buffer.numbers[frame_index]]
        scores = [] if self._results is None else np.asarray(self._results.boxes.score)[indices].tolist()
        return dict(zip(indices.tolist(), zip(self._build_labels(indices), scores, strict=True), strict=True))

    def get_label(self, buffer: SequenceBuffer, frame_index: int, index: int) -> AnnotationEdit:
        """Return the pre-label `index` in `frame_index` of `buffer`."""
        if (entry := self.list_in_frame(buffer, frame_index).get(index)) is None:
            raise NotFoundError(f"Frame {buffer.numbers[frame_index]} has no pre-label {index}.")
        return entry[0]

    @cached_property
    def _track_codes(self) -> IntArray:
        """An integer code for each pre-label's (class, track ID)."""
        assert self._results is not None and self._results.track_id is not None
        return dictionary_encode(self._results.track_id)[0] * len(self._results.category_names) + self._results.category

    def _find_track_rows(self, buffer: SequenceBuffer, index: int) -> tuple[list[int], IntArray]:
        indices, numbers = self.list_in_sequence(buffer.snapshot.name)
        in_track = self._track_codes[indices] == self._track_codes[index]
        return list(map(buffer.get_frame_index, numbers[in_track].tolist())), indices[in_track]

    def list_track_labels(self, buffer: SequenceBuffer, index: int) -> list[tuple[int, AnnotationEdit]]:
        """Return (frame index in `buffer`, label) for the track of the pre-label `index`."""
        frame_indices, indices = self._find_track_rows(buffer, index)
        return list(zip(frame_indices, self._build_labels(indices), strict=True))

    def match_labeled_track(self, buffer: SequenceBuffer, frame_index: int, index: int) -> AnnotationEdit | None:
        """Return a label of the track in `buffer` that matches the pre-label `index`, or None.

        The match is a majority vote over the frames nearest to `frame_index` that contain both tracks.
        """
        category, (frame_indices, indices) = (
            self.get_label(buffer, frame_index, index).category,
            self._find_track_rows(buffer, index),
        )
        votes_by_track = defaultdict[tuple[str, bool], list[tuple[int, int, AnnotationEdit]]](list)
        order = np.argsort(np.abs(np.subtract(frame_indices, frame_index)), kind="stable")
        for other_index, prelabel_index in zip(
            np.take(frame_indices, order).tolist(), indices[order].tolist(), strict=True
        ):
            for existing in buffer.get_labels(other_index) or ():
                if existing.category == category and existing.track_id is not None:
                    boxes = votes_by_track[existing.track_id, existing.keyframe is not False]
                    if len(boxes) < _VOTING_FRAMES:
                        boxes.append((other_index, prelabel_index, existing))
        for track_id in dict.fromkeys(track_id for track_id, _ in votes_by_track):
            # An interpolated box may be inaccurate.
            nearest = votes_by_track[track_id, True] or votes_by_track[track_id, False]
            if 2 * sum(
                self._match_prelabel(buffer, other_index, existing) == prelabel_index
                for other_index, prelabel_index, existing in nearest
            ) > len(nearest):
                return nearest[0][2]
        return None

    def match_untracked(
        self, buffer: SequenceBuffer, frame_index: int, index: int, preferred_key: str | None
    ) -> AnnotationEdit | None:
        """Return a label of the track in `buffer` that the pre-label `index`, which has no track ID, shows; or None.

        A track matches if the pre-label is the nearest one to its nearest box, within a gate that grows with the
        frames between them, and if no other labeled track is nearer to the pre-label.
        """
        prelabel, candidates = self.get_label(buffer, frame_index, index), dict[str, tuple[int, AnnotationEdit]]()
        window = range(max(frame_index - _MAX_MATCH_FRAMES, 0), frame_index + _MAX_MATCH_FRAMES + 1)
        for other_index in sorted(window[: len(buffer.numbers) - window.start], key=lambda i: abs(i - frame_index)):
            for key, label in index_by_key(buffer.get_labels(other_index)).items():
                if label.track_id is not None and label.category == prelabel.category and key not in candidates:
                    box = buffer.transform_to_frame(labels_to_boxes([label]), [other_index], frame_index)
                    moved = replace_geometry([label], box, keyframe=label.keyframe is not False)[0]
                    candidates[key] = abs(other_index - frame_index), moved
        if not candidates:
            return None
        keys = sorted(candidates, key=lambda key: key != preferred_key)
        costs = _compute_match_costs(prelabel, [candidates[key][1] for key in keys])[1]
        frame_distance, label = candidates[keys[int(np.argmin(costs))]]
        gate_spans = min(1 + _GATE_SPANS_PER_FRAME * frame_distance, _MAX_GATE_SPANS)
        return label if self._match_prelabel(buffer, frame_index, label, gate_spans) == index else None

    def list_covered(self, buffer: SequenceBuffer, frame_index: int) -> set[int | None]:
        """Return the pre-labels in `frame_index` that show an aircraft which has a keyframe there."""
        keyframes = [label for label in buffer.get_labels(frame_index) or () if label.keyframe is not False]
        return {self._match_prelabel(buffer, frame_index, label) for label in keyframes}

    def _match_prelabel(
        self, buffer: SequenceBuffer, frame_index: int, label: AnnotationEdit, gate_spans: float = 1
    ) -> int | None:
        """Return the pre-label nearest to `label` in the image, if it is within `gate_spans` of their apparent size."""
        candidates = {index: candidate for index, (candidate, _) in self.list_in_frame(buffer, frame_index).items()}
        candidates = {
            index: candidate for index, candidate in candidates.items() if candidate.category == label.category
        }
        if not candidates:
            return None
        distances_spans, costs = _compute_match_costs(label, list(candidates.values()))
        best = int(np.argmin(costs))
        return list(candidates)[best] if distances_spans[best] < gate_spans else None


def _compute_match_costs(label: AnnotationEdit, others: list[AnnotationEdit]) -> tuple[FloatArray, FloatArray]:
    """Return the image distance from `label` to each of `others` in apparent sizes, and a cost that adds the range."""
    boxes = labels_to_boxes([label, *others])
    rays, span_rad = boxes.center / boxes.range_m[:, None], boxes.size.max(axis=1) / boxes.range_m
    distances_spans = norm(rays[1:] - rays[0]) / np.minimum(span_rad[1:], span_rad[0])
    return distances_spans, distances_spans + 0.1 * np.abs(np.log(boxes.range_m[1:] / boxes.range_m[0]))
