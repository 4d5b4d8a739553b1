"""Track an entire split, with its sequences advanced in parallel as one batch."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np

from laa3d_baselines.paths import open_dataset
from laa3d_baselines.tracking.engine import Detections, Engine, FrameIntervals, TrackBatch, get_accelerator
from laa3d_baselines.tracking.fingerprint import overlaps_fingerprint
from laa3d_baselines.tracking.offline import OfflineRay
from laa3d_baselines.tracking.score_scale import compute_sure_score, fill_sure_score
from laa3d_baselines.tracking.settings import ClassSettings, TrackerSettings, load_tracker
from laa3d_baselines.tracking.streaming import ENGINES, Tracker, compute_camera_motion, tracks_to_boxes
from laa3d_baselines.tracking.timing import compute_frame_intervals
from laa3d_baselines.tracking.user_trackers import (
    PerClassTracker,
    TrackerFactory,
    TrackerObject,
    is_tracker_object,
    make_copy_factory,
    make_settings_factory,
)
from laa3d_baselines.tracking.voting import track_with_fusion
from laa3d_devkit import LAA3D, Boxes, Results
from laa3d_devkit.errors import LAA3DError, log_warning
from laa3d_devkit.eval import select_result_rows
from laa3d_devkit.utils.arrays import concatenate_ranges, mark_run_starts
from laa3d_devkit.utils.parallel import BLOCK_ROWS, map_in_threads
from laa3d_devkit.utils.text import format_count, show_progress
from laa3d_devkit.utils.typing import IntArray, PathLike

if TYPE_CHECKING:
    import pyarrow as pa
    import torch

_MAX_BATCH_FRAMES = 100_000  # bounds the memory; smoothing keeps every step, and takes a quarter of them
_MIN_THREAD_FRAMES = 40_000
_MIN_PROGRESS_FRAMES = 3000


def track(
    ds: LAA3D | PathLike,
    results: Any,
    tracker: TrackerSettings | TrackerObject | PathLike = "ray",
    *,
    format: str = "table",
    split: str | None = None,
    offline: bool = False,
    fuse: bool = False,
    frame_rate_hz: float | None = None,
    device: str | torch.device = "cpu",
) -> pa.Table:
    """Track a dataset's detections and return the tracks as a box table. No label is read.

    Args:
        ds: A dataset, a selection or a dataset's root.
        results: The detections: a file or a table.
        tracker: `ab3dmot`, `ray`, a registered name, settings from `fit_tracker` or their file, or a tracker object,
            which is copied for each class of each sequence.
        format: The format of `results`.
        split: The split to track.
        offline: Whether `ray` smooths the tracks with later frames.
        fuse: Whether to track with `FusingTracker`, for detections whose class, type and range change between frames.
        frame_rate_hz: The frame rate of sequences that have neither timestamps nor a rate.
        device: Where the Kalman filter runs.
    """
    source: Any = tracker.settings if type(tracker) is Tracker else tracker
    ds = open_dataset(ds, split)
    if is_tracker_object(source):
        if fuse:
            raise LAA3DError("fuse=True has its own tracker. Omit the tracker object.")
        _check_offline_support(type(source).__name__, offline=offline)
        return TrackingInputs(ds, results, format, frame_rate_hz).run_user_tracker(make_copy_factory(source)).to_arrow()
    settings = load_tracker(source)
    inputs = TrackingInputs(ds, results, format, frame_rate_hz)
    if fuse:
        if offline or settings != load_tracker("ray"):
            raise LAA3DError("--fuse (fuse=True) is online and has its own settings. Omit --offline and --tracker.")
        return track_with_fusion(ds, inputs.predictions, frame_rate_hz, inputs.default_sure_score)
    if overlaps_fingerprint(ds, settings.fitted_on):
        log_warning(
            "The tracker was fitted on some of these frames, so their scores are optimistic. Report another split."
        )
    class_settings = [settings.of(name) for name in inputs.predictions.category_names]
    (tracks,) = inputs.run(settings.tracker, [class_settings], offline=offline, device=get_accelerator(device))
    if len(inputs.rows) and not len(tracks) and settings.tracker in ENGINES:
        _check_thresholds(inputs, class_settings)
        log_warning(
            f"No track was confirmed from {format_count(len(inputs.rows), 'detection')}: none reached the score "
            "thresholds and min_hits."
        )
    return tracks.to_arrow()


def _check_offline_support(tracker: str, *, offline: bool) -> None:
    if offline and tracker != "ray":
        raise LAA3DError(f"Only the tracker ray has an offline mode, got tracker={tracker!r} with offline=True.")


def _check_thresholds(inputs: TrackingInputs, settings: Sequence[ClassSettings]) -> None:
    """Raise if the score thresholds in each class's `settings` let no detection start a track."""
    predictions = inputs.predictions
    sure_scores = np.array([getattr(class_settings, "sure_score", None) for class_settings in settings], float)
    thresholds = np.fmax([class_settings.min_score for class_settings in settings], sure_scores)[
        predictions.category[inputs.rows]
    ]
    scores = np.asarray(predictions.boxes.score)[inputs.rows]
    if (scores < thresholds).all():
        raise LAA3DError(
            f"No detection can start a track: the highest score in {predictions.name} is {scores.max():.4g}, and the "
            f"tracker's min_score or sure_score is {thresholds[scores.argmax()]:.4g}. Remove those settings, or run "
            "fit-tracker on scores of this scale."
        )


class TrackingInputs:
    """The selected frames of a dataset with their detections, prepared for tracking with many settings."""

    def __init__(self, ds: LAA3D, results: Any, format: str, frame_rate_hz: float | None) -> None:
        if frame_rate_hz is not None and not 0 < frame_rate_hz < np.inf:
            raise LAA3DError(f"frame_rate_hz (--fps) must be a positive number, got {frame_rate_hz}.")
        self._ds, self.predictions, self._frames = ds, ds.read_results(results, format), ds.frame.row_indices
        self._frame_stop = int(self._frames.max(initial=-1)) + 1
        rows = select_result_rows(ds, self.predictions)
        self.rows = rows[np.argsort(self.predictions.frame_indices[rows], kind="stable")]
        self._row_starts = self.predictions.frame_indices[self.rows].searchsorted(
            np.append(self._frames, self._frame_stop)
        )
        scores = self.predictions.boxes.score  # of all frames, so that a selection with only clutter keeps the scale
        self.default_sure_score = (
            compute_sure_score(scores.min(), scores.max()) if scores is not None and len(scores) else 0.0
        )
        self._type_codes, self._type_names = self.predictions.encode_aircraft_types()
        self._starts = np.flatnonzero(mark_run_starts(self._get_frame_column("sequence")))
        self._lengths = np.diff(self._starts, append=len(self._frames))
        self._poses, self._times = (
            self._get_frame_column("world_T_camera"),
            (*compute_frame_intervals(ds, frame_rate_hz), self._get_frame_column("fx")),
        )

    def _get_frame_column(self, field: str) -> Any:
        return self._ds.frame.to_numpy(field)

    def run(
        self, tracker: str, trials: Sequence[Sequence[ClassSettings]], *, offline: bool, device: torch.device | None
    ) -> list[Results]:
        """Return the tracks of each of `trials`. A trial has settings for each class of the detections."""
        _check_offline_support(tracker, offline=offline)
        if tracker not in ENGINES:
            return [self._run_registered_tracker(tracker, trial_settings) for trial_settings in trials]
        longest_first = np.argsort(-self._lengths, kind="stable")
        sequences, trial = np.repeat(longest_first, len(trials)), np.tile(np.arange(len(trials)), len(longest_first))
        ends = np.cumsum(self._lengths[sequences])
        settings = [class_settings for trial_settings in trials for class_settings in trial_settings]
        max_frames = min(
            _MAX_BATCH_FRAMES // (4 if offline else 1), max(ends.max(initial=0) // 2 + 1, _MIN_THREAD_FRAMES)
        )

        def track_batch(slots: IntArray) -> list[tuple[IntArray, TrackBatch]]:
            engine = (OfflineRay if offline else ENGINES[tracker])(
                fill_sure_score(settings, self.default_sure_score), len(slots), device
            )
            return self._track_sequences(engine, sequences[slots], trial[slots] * len(self.predictions.category_names))

        batches = (
            np.split(np.arange(len(ends)), np.flatnonzero(np.diff((ends - 1) // max_frames)) + 1)
            if len(self.rows)
            else []
        )
        return self._build_results(
            [part for parts in map_in_threads(track_batch, batches) for part in parts], len(trials)
        )

    def _run_registered_tracker(self, tracker: str, class_settings: Sequence[ClassSettings]) -> Results:
        classes = dict(zip(self.predictions.category_names, map(msgspec.structs.asdict, class_settings), strict=True))
        return self.run_user_tracker(make_settings_factory(TrackerSettings(tracker=tracker, classes=classes)))

    def run_user_tracker(self, create_tracker: TrackerFactory) -> Results:
        """Return the tracks of the instances from `create_tracker`, which run frame by frame."""
        predictions, (elapsed_frames, elapsed_s, _) = self.predictions, self._times
        details = {"category": np.array(predictions.category_names, object)[predictions.category]}
        if self._type_codes is not None:
            details["aircraft_type"] = np.array([*self._type_names, None], object)[self._type_codes]
        detections, tracks_by_token = predictions.boxes.replace(**details), dict[str, Boxes]()
        for start, length in zip(self._starts.tolist(), self._lengths.tolist(), strict=True):
            tracker = PerClassTracker(create_tracker, float(elapsed_frames[start] / elapsed_s[start]))
            for index in range(start, start + length):
                sample = self._ds.get_sample(index)
                tracks_by_token[sample.token] = tracker.update(
                    detections[self.rows[self._row_starts[index] : self._row_starts[index + 1]]],
                    camera=sample.camera,
                    world_T_camera=sample.world_T_camera,
                    elapsed_frames=float(elapsed_frames[index]),
                    elapsed_s=float(elapsed_s[index]),
                )
        if not any(map(len, tracks_by_token.values())):
            return self._build_results([], 1)[0]
        return self._ds.read_results(tracks_by_token)

    def _track_sequences(
        self, engine: Engine, sequences: IntArray, class_offsets: IntArray
    ) -> list[tuple[IntArray, TrackBatch]]:
        """Track `sequences`, sorted by descending length. Return for each step the tracks and their frame rows."""
        starts, lengths = self._starts[sequences], self._lengths[sequences]
        slot_counts = (-lengths).searchsorted(-np.arange(lengths[0]))  # of each step
        slot = concatenate_ranges(np.zeros_like(slot_counts), slot_counts)
        step_offsets = np.append(0, np.cumsum(slot_counts))
        frame_indices = starts[slot] + np.repeat(np.arange(len(slot_counts)), slot_counts)
        cumulative_rows = np.cumsum(self._row_starts[frame_indices + 1] - self._row_starts[frame_indices] + 1)[
            step_offsets[1:] - 1
        ]
        blocks = list(
            pairwise([*np.flatnonzero(mark_run_starts(cumulative_rows // BLOCK_ROWS)).tolist(), len(slot_counts)])
        )
        reports = []
        # Frames follow one another, so only a long sequence takes long.
        for start, stop in (
            show_progress(blocks, "Tracking", unit="block") if len(slot_counts) > _MIN_PROGRESS_FRAMES else blocks
        ):
            block = slice(step_offsets[start], step_offsets[stop])
            reports += engine.advance(
                *self._get_inputs(frame_indices[block], slot[block], class_offsets), slot_counts[start:stop].tolist()
            )
        reports = engine.smooth_tracks() if isinstance(engine, OfflineRay) else reports
        return [(self._frames[starts[report.state["slot"]] + step], report) for step, report in enumerate(reports)]

    def _get_inputs(
        self, frame_indices: IntArray, slots: IntArray, class_offsets: IntArray
    ) -> tuple[Detections, FrameIntervals]:
        """Return the engine's inputs for the selected frames at `frame_indices`, which are in `slots`."""
        starts = self._row_starts[frame_indices]
        stops = self._row_starts[frame_indices + 1]
        predictions = self.predictions
        rows = self.rows[concatenate_ranges(starts, stops)]
        frame = np.repeat(np.arange(len(frame_indices)), stops - starts)
        boxes, slot = predictions.boxes, slots[frame]
        detections = Detections(
            frame,
            slot,
            class_offsets[slot] + predictions.category[rows],
            np.ones(len(rows)) if boxes.score is None else boxes.score[rows],
            boxes.center.take(rows, axis=0),
            np.concatenate([boxes.size.take(rows, axis=0), boxes.rotation.take(rows, axis=0)], axis=1),
            np.full(len(rows), np.nan) if boxes.range_std_m is None else boxes.range_std_m[rows],
            np.full(len(rows), -1) if self._type_codes is None else self._type_codes[rows],
        )
        elapsed_frames, elapsed_s, focal_px = (column[frame_indices] for column in self._times)
        # At a slot's first frame the motion is from another sequence, but there is no track for it to move.
        return detections, FrameIntervals(
            elapsed_frames,
            elapsed_s,
            focal_px,
            np.isnan(self._poses[frame_indices, 0]),
            *compute_camera_motion(self._poses[frame_indices - 1], self._poses[frame_indices]),
        )

    def _build_results(self, parts: list[tuple[IntArray, TrackBatch]], trial_count: int) -> list[Results]:
        if not parts:  # there are no detections
            empty = np.arange(0)
            return [
                Results.from_arrays(self._ds, empty, self.predictions.boxes[empty], empty, [], track_ids=empty)
            ] * trial_count
        step_frames, reports = zip(*parts, strict=True)
        frames, (state, center, shape) = np.concatenate(step_frames), TrackBatch.concatenate(reports)
        trial, category = np.divmod(state["class_index"], len(self.predictions.category_names))
        order = np.argsort(trial * self._frame_stop + frames, kind="stable")
        return [
            Results.from_arrays(
                self._ds,
                frames[rows],
                tracks_to_boxes(center.take(rows, axis=0), shape.take(rows, axis=0), score=state["score"][rows]),
                category[rows],
                self.predictions.category_names,
                track_ids=state["id"][rows],
                aircraft_type_indices=state["aircraft_type"][rows] if self._type_names else None,
                aircraft_type_names=self._type_names,
                name="The tracks",
            )
            for rows in np.split(order, trial[order].searchsorted(np.arange(1, trial_count)))
        ]
