"""Run a detector on a dataset, images or a video, and write a box table and an annotated video."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import pyarrow as pa

from laa3d_baselines.data.frames import InputFrame
from laa3d_baselines.data.image_ops import crop_with_padding, fit_camera
from laa3d_baselines.data.sources import FrameSource, is_media_path, open_dataset_source, open_media_source
from laa3d_baselines.inference.detector import CONFIDENT_MIN_SCORE, SCORING_MIN_SCORE, Detector
from laa3d_baselines.inference.fusion import EstimateTracker
from laa3d_baselines.models.prior import AircraftPrior
from laa3d_baselines.models.zoom.model import ZoomModel
from laa3d_baselines.paths import check_output_path, open_dataset
from laa3d_baselines.tracking import Tracker, TrackerSettings, load_tracker
from laa3d_baselines.tracking.timing import FrameTiming, iter_frame_timings
from laa3d_devkit import LAA3D, Boxes, Camera, LAA3DError, boxes_to_table, write_table
from laa3d_devkit.formats import load_calibration
from laa3d_devkit.media import Image, write_video
from laa3d_devkit.render import draw_boxes
from laa3d_devkit.utils.text import show_progress
from laa3d_devkit.utils.typing import PathLike


def predict(
    detector: Detector | PathLike,
    source: LAA3D | PathLike,
    out: PathLike | None = None,
    *,
    split: str | None = None,
    hfov_deg: float | None = None,
    dfov_deg: float | None = None,
    camera: Camera | PathLike | None = None,
    video: PathLike | None = None,
    min_score: float | None = None,
    tracker: TrackerSettings | PathLike | None = None,
    frame_rate_hz: float | None = None,
    span_m: float | None = None,
    aircraft_type: str | None = None,
    force: bool = False,
) -> pa.Table:
    """Detect aircraft in a dataset, a directory of images, a video or one image.

    A source other than a dataset requires one of `hfov_deg`, `dfov_deg` and `camera`.

    Args:
        detector: A `Detector`, or a path that `Detector.load` accepts.
        source: The dataset, image directory, video or image.
        out: Path of the box table to write, if any.
        split: Dataset split to process.
        hfov_deg: Horizontal field of view.
        dfov_deg: Diagonal field of view.
        camera: A `Camera` or a calibration file.
        video: Path of an annotated .mp4 to write, if any.
        min_score: Score threshold. The default is 0.02 for the table and 0.3 for the video.
        tracker: Tracker name (such as "ray"), file or settings. The outputs then contain tracks instead of detections.
            With "ray" and ZoomLAA, each track's class, type and size are fused over its frames.
        frame_rate_hz: Frame rate of an image directory.
        span_m: The aircraft's longest side, if known. The range then does not depend on the predicted type.
        aircraft_type: The aircraft's type, if known, instead of `span_m`. Only for ZoomLAA.
        force: Overwrite existing output files.

    Returns:
        The box table.
    """
    if min_score is not None and not 0 <= min_score <= 1:
        raise LAA3DError(f"--min-score (min_score=) must be from 0 to 1, not {min_score}.")
    for path, is_table in ((out, True), (video, False)):
        check_output_path(path, None if isinstance(source, LAA3D) else source, force=force, is_table=is_table)
    prior = AircraftPrior(span_m, aircraft_type)
    frame_source, ds = _open_source(source, split, hfov_deg, dfov_deg, camera)
    if frame_rate_hz is not None:
        if not (frame_source.files and frame_rate_hz > 0):
            raise LAA3DError(
                f"--fps (frame_rate_hz=) must be positive and applies only to an image directory, got {frame_rate_hz}."
            )
        frame_source = replace(frame_source, frame_rate_hz=frame_rate_hz)
    tracker_settings = None if tracker is None else load_tracker(tracker)
    if min_score is None and tracker_settings == load_tracker("ab3dmot"):
        min_score = CONFIDENT_MIN_SCORE  # with default parameters, every low-score box would start a track
    detector = detector if isinstance(detector, Detector) else Detector.load(detector)
    detector.model.check_prior(prior)
    boxes_by_token: dict[str, Boxes] = {}
    threshold = SCORING_MIN_SCORE if min_score is None else min_score
    if tracker_settings is None:
        stream = detector.stream(frame_source.frames, threshold, prior)
    else:
        timings = _iter_media_timings(frame_source) if ds is None else iter_frame_timings(ds)
        stream = _stream_tracks(detector, frame_source.frames, timings, tracker_settings, threshold, prior)

    def iter_detections() -> Iterator[tuple[InputFrame, Boxes]]:
        for frame, boxes in show_progress(stream, "Detecting", frame_source.frame_count, "frame"):
            boxes_by_token[frame.token] = boxes
            yield frame, boxes

    if video is None:
        deque(iter_detections(), maxlen=0)
    else:
        annotated_images = _draw_detections(
            iter_detections(), 0 if tracker_settings else CONFIDENT_MIN_SCORE if min_score is None else min_score
        )
        write_video(video, annotated_images, frame_source.frame_rate_hz)
    table = boxes_to_table(boxes_by_token)
    if frame_source.files:
        image_names = [frame_source.files[frame_number].name for frame_number in table["frame"].to_pylist()]
        table = table.append_column("image", pa.array(image_names, pa.string()))
    if out is not None:
        write_table(out, table, force=force)
    return table


def _stream_tracks(
    detector: Detector,
    frames: Iterable[InputFrame],
    timings: Iterable[FrameTiming],
    settings: TrackerSettings,
    min_score: float,
    prior: AircraftPrior,
) -> Iterator[tuple[InputFrame, Boxes]]:
    """Yield each of `frames` with its tracks. Each sequence has its own tracker."""
    is_default, model = settings == load_tracker("ray"), detector.model
    stream: Iterator[tuple[InputFrame, Any]]
    make_tracker: Callable[..., Tracker | EstimateTracker]
    detections: Any  # Boxes for a Tracker, an Estimate for an EstimateTracker
    if is_default and isinstance(model, ZoomModel):
        stream = detector.map_frames(frames, model.estimate_aircraft)
        make_tracker = partial(EstimateTracker, model, prior=prior, min_score=min_score)
    else:
        if is_default:  # these detectors' scores are probabilities, so the threshold can be absolute
            settings = TrackerSettings(all={"sure_score": CONFIDENT_MIN_SCORE})
        stream, make_tracker = detector.stream(frames, min_score, prior), partial(Tracker, settings)
    for (frame, detections), timing in zip(stream, timings, strict=False):
        if timing.starts_sequence:
            tracker = make_tracker(frame_rate_hz=timing.frame_rate_hz)
        tracks = tracker.update(
            detections, frame.camera, world_T_camera=timing.world_T_camera, elapsed_frames=timing.elapsed_frames
        )
        yield frame, tracks


def _iter_media_timings(source: FrameSource) -> Iterator[FrameTiming]:
    """Yield timings without end. Each is valid only after its frame has been read."""
    return (FrameTiming(number == 0, source.frame_rate_hz, source.get_elapsed_frames(number)) for number in count())


def _open_source(
    source: LAA3D | PathLike,
    split: str | None,
    hfov_deg: float | None,
    dfov_deg: float | None,
    camera: Camera | PathLike | None,
) -> tuple[FrameSource, LAA3D | None]:
    if not isinstance(source, LAA3D) and is_media_path(path := Path(source).expanduser().absolute()):
        if split is not None:
            raise LAA3DError(f"{source} is not a dataset, so it has no splits. Omit --split (split=).")
        return open_media_source(
            path.resolve() if path.is_dir() else path, load_calibration(hfov_deg, dfov_deg, camera)
        ), None
    ds = open_dataset(source, split)
    if any(argument is not None for argument in (hfov_deg, dfov_deg, camera)):
        raise LAA3DError(f"{ds.root} is a dataset, whose frames have their own cameras. Omit the camera options.")
    return open_dataset_source(ds), ds


def _draw_detections(detections: Iterable[tuple[InputFrame, Boxes]], min_score: float) -> Iterator[Image]:
    """Yield annotated images, all resized and padded to the size of the first."""
    size = None
    for frame, boxes in detections:
        size = size or (frame.camera.width, frame.camera.height)
        camera = fit_camera(frame.camera, size)
        visible_boxes = boxes if boxes.score is None else boxes[boxes.score >= min_score]
        yield crop_with_padding(
            draw_boxes(frame.load_image(camera), camera, None, visible_boxes, legend=False).array, 0, 0, *size
        )
