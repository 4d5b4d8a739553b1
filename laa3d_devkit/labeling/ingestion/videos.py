"""Convert videos to a dataset of unlabeled frames, with one sequence per shot."""

from __future__ import annotations

import os
import re
import shutil
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from laa3d_devkit.errors import LAA3DError, NotFoundError, log_warning
from laa3d_devkit.facade import LAA3D
from laa3d_devkit.geometry import Camera
from laa3d_devkit.labeling.ingestion.camera_sources import create_calibrator
from laa3d_devkit.labeling.ingestion.colmap import ShotCalibration
from laa3d_devkit.labeling.ingestion.shots import CUT_THRESHOLD, ExtractedFrame, extract_shots
from laa3d_devkit.media.listing import list_video_files
from laa3d_devkit.media.video_reader import VideoReader
from laa3d_devkit.tables.storage.loading import load_store
from laa3d_devkit.tables.storage.manifest import is_dataset
from laa3d_devkit.tables.writer import DatasetWriter
from laa3d_devkit.utils.atomic import create_temporary_directory
from laa3d_devkit.utils.files import resolve_path, translate_write_errors
from laa3d_devkit.utils.text import format_count, show_progress
from laa3d_devkit.utils.typing import PathLike

_SHOT_NUMBER = re.compile(r"-\d\d+\Z")


def ingest(
    videos: PathLike | Iterable[PathLike],
    root: PathLike,
    *,
    hfov_deg: float | None = None,
    dfov_deg: float | None = None,
    camera: Camera | PathLike | None = None,
    metric_poses: bool = False,
    colmap_step: float | None = None,
    colmap_start: int | None = None,
    every: int = 1,
    cut_threshold: float | None = CUT_THRESHOLD,
    append: bool = False,
    force: bool = False,
) -> LAA3D:
    """Extract the frames of videos into a dataset. Frames keep their numbers and timestamps.

    Without `camera` or a field of view, each shot's camera is estimated, or left unknown if that fails.

    Args:
        videos: Video files, or directories of videos.
        root: The dataset directory.
        hfov_deg: Horizontal field of view.
        dfov_deg: Diagonal field of view.
        camera: A camera, a calibration file, or the directory of a COLMAP model.
        metric_poses: Keep the COLMAP poses, which must be in meters with z up.
        colmap_step: Video frames per COLMAP image: image n shows frame (n - `colmap_start`) * `colmap_step`.
        colmap_start: Number of the COLMAP image that shows frame 0.
        every: Frame stride.
        cut_threshold: Shot detection threshold. None disables shot detection.
        append: Add to an existing dataset.
        force: Replace an existing dataset.
    """
    if not (isinstance(every, int) and every >= 1):
        raise LAA3DError(f"every (--every) must be an integer >= 1, got {every!r}.")
    if not (cut_threshold is None or cut_threshold > 0):
        raise LAA3DError(f"cut_threshold (--cut-threshold) must be > 0 or None, got {cut_threshold}.")
    dataset_directory = resolve_path(root)
    if dataset_directory.is_file():
        raise LAA3DError(f"{root} is a file. Pass the dataset directory last, after the videos.")
    writer = DatasetWriter(dataset_directory, append=append, force=force)
    readers = _open_videos(videos, LAA3D(dataset_directory) if append and is_dataset(dataset_directory) else None)
    calibrate = create_calibrator(readers, hfov_deg, dfov_deg, camera, metric_poses, colmap_step, colmap_start)
    # A dataset that is being replaced keeps its images, for the readers that have it open.
    image_directory = dataset_directory / "images" / f"ingest-{os.urandom(4).hex()}"
    with (
        translate_write_errors(dataset_directory),
        create_temporary_directory(image_directory.parent) as temporary_directory,
    ):
        for video in readers:
            stem = video.path.stem.strip()
            shots = extract_shots(video, temporary_directory / stem, every, cut_threshold)
            for shot_number, shot in enumerate(show_progress(shots, "Finding cameras", len(shots), "shot"), 1):
                suffix = "" if len(shots) == 1 else f"-{shot_number:0{max(2, len(str(len(shots))))}d}"
                calibration = calibrate(video, shot)
                _add_shot(
                    writer,
                    image_directory.relative_to(dataset_directory) / stem,
                    stem + suffix,
                    video,
                    shot,
                    calibration,
                )
        temporary_directory.rename(image_directory)
    try:
        writer.close()
    except LAA3DError:
        if not _is_referenced(dataset_directory, image_directory):
            shutil.rmtree(image_directory, ignore_errors=True)
        raise
    return LAA3D(dataset_directory)


def _is_referenced(root: Path, image_directory: Path) -> bool:
    """Return whether the dataset references `image_directory`, as it does if only the writer's final sync failed."""
    paths = load_store(root, edits=False).get_column("frame", "image") if is_dataset(root) else ()
    return any(image_directory.name in path for path in paths if path)


def _open_videos(videos: PathLike | Iterable[PathLike], existing: LAA3D | None) -> list[VideoReader]:
    sources = [Path(source).expanduser() for source in ([videos] if isinstance(videos, str | os.PathLike) else videos)]
    paths = [path for source in sources for path in (list_video_files(source) if source.is_dir() else [source])]
    if not paths:
        raise NotFoundError("There is no video to ingest. Pass video files or directories of videos before ROOT.")
    names = [] if existing is None else existing.selection.store.get_arrow_column("sequence", "name").to_pylist()
    stems = [path.stem.strip() for path in paths]
    names_by_stem = defaultdict[str, list[str]](list)  # by the stem of a video that could give a shot the same name
    for name in names + stems:
        for stem in {name, _SHOT_NUMBER.sub("", name)}:
            names_by_stem[stem.casefold()].append(name)
    for path, stem in zip(paths, stems, strict=True):
        (conflicts := names_by_stem[stem.casefold()]).remove(stem)
        if conflicts:
            raise LAA3DError(
                f"{path} would share its name with the sequence {conflicts[0]!r}. Rename it, or leave it out."
            )
    return [VideoReader.open(path) for path in paths]


def _add_shot(
    writer: DatasetWriter,
    image_directory: Path,
    name: str,
    video: VideoReader,
    shot: list[ExtractedFrame],
    calibration: ShotCalibration,
) -> None:
    if missing_count := sum(camera is None for camera in calibration.cameras):
        log_warning(
            f"{name} has no camera in {format_count(missing_count, 'frame')} of {len(shot):,} ({calibration.source}). "
            "They cannot be "
            "labelled in 3D. Ingest it with --hfov-deg, --dfov-deg or --camera."
        )
    tags = {"camera": calibration.source if missing_count < len(shot) else f"unknown: {calibration.source}"}
    writer.add_sequence(
        name, source_id=video.path.name, source_video=video.fingerprint, frame_rate_hz=video.frame_rate_hz, tags=tags
    )
    for frame, camera, pose in zip(
        shot, calibration.cameras, calibration.world_T_camera or [None] * len(shot), strict=True
    ):
        writer.add_frame(
            name,
            frame.number,
            None,
            camera,
            image=image_directory / frame.path.name,
            image_size=(frame.width, frame.height),
            timestamp=frame.time_s,
            world_T_camera=pose,
        )
