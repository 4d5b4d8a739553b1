"""The cameras of ingested shots, from a field of view, a calibration, a COLMAP model or an estimate."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from laa3d_devkit.errors import LAA3DError
from laa3d_devkit.formats.calibration.lens_models import FrameCalibration
from laa3d_devkit.formats.calibration.loader import load_calibration
from laa3d_devkit.geometry import Camera
from laa3d_devkit.labeling.ingestion.camera_estimation import estimate_camera
from laa3d_devkit.labeling.ingestion.colmap import ColmapModel, ShotCalibration, import_pycolmap
from laa3d_devkit.labeling.ingestion.shots import ExtractedFrame
from laa3d_devkit.media import encode_image, read_image
from laa3d_devkit.media.video_reader import VideoReader
from laa3d_devkit.utils.files import resolve_path
from laa3d_devkit.utils.parallel import map_in_threads
from laa3d_devkit.utils.typing import PathLike

Calibrate = Callable[[VideoReader, Sequence[ExtractedFrame]], ShotCalibration]
"""Returns the cameras of a shot, and undistorts its image files in place where the lens requires it."""

_JPEG_QUALITY = 98  # these images are encoded a second time


def create_calibrator(
    videos: list[VideoReader],
    hfov_deg: float | None,
    dfov_deg: float | None,
    camera: Camera | PathLike | None,
    metric_poses: bool,
    colmap_step: float | None,
    colmap_start: int | None,
) -> Calibrate:
    """Validate the camera options of `ingest` before any frame is decoded."""
    path = None if camera is None or isinstance(camera, Camera) else resolve_path(camera)
    if path is not None and path.is_dir() and hfov_deg is None and dfov_deg is None:
        if len(videos) > 1:
            raise LAA3DError("A COLMAP model describes one video. Ingest each with its own, and add with --append.")
        if colmap_step is not None and not 1 <= colmap_step < math.inf:
            raise LAA3DError(f"--colmap-step (colmap_step=) must be 1 or more, not {colmap_step}.")
        video = videos[0]
        model = ColmapModel.read(path, video.width, video.height, video.count_frames(), colmap_step, colmap_start)
        return lambda _, shot: _undistort_shot(shot, model.calibrate(shot, poses=metric_poses))
    if metric_poses or colmap_step is not None or colmap_start is not None:
        raise LAA3DError(
            "--metric-poses, --colmap-step and --colmap-start are for a COLMAP model. Name its directory with --camera."
        )
    if hfov_deg is None and dfov_deg is None and camera is None:
        import_pycolmap()
        return lambda video, shot: (
            estimate_camera(shot)
            if abs(video.pixel_aspect - 1) < 0.01
            else ShotCalibration([None] * len(shot), "its pixels are not square")
        )
    calibration_source = load_calibration(hfov_deg, dfov_deg, camera)

    def get_calibration(video: VideoReader, number: int, width: int, height: int) -> FrameCalibration:
        calibration = calibration_source.get_calibration(number, width, height, video.pixel_aspect)
        if (calibration.camera.width, calibration.camera.height) != (width, height):
            raise LAA3DError(
                f"{path or 'The camera'} is for images of {calibration.camera.width}x{calibration.camera.height}, but "
                f"frame {number} is {width}x{height}. Calibrate at the video's size."
            )
        return calibration

    def calibrate_shot(video: VideoReader, shot: Sequence[ExtractedFrame]) -> ShotCalibration:
        frames = [get_calibration(video, extracted.number, extracted.width, extracted.height) for extracted in shot]
        source = "given field of view" if camera is None else "given calibration"
        distortions = [frame.source_distortion for frame in frames]
        return _undistort_shot(shot, ShotCalibration([frame.camera for frame in frames], source, (), distortions))

    for video in videos:
        get_calibration(video, 0, video.width, video.height)
    return calibrate_shot


def _undistort_shot(shot: Sequence[ExtractedFrame], calibrated: ShotCalibration) -> ShotCalibration:
    def undistort_file(item: tuple[ExtractedFrame, FrameCalibration]) -> None:
        extracted, calibration = item
        image = calibration.undistort_image(read_image(extracted.path))
        extracted.path.write_bytes(encode_image(image, extracted.path.suffix, _JPEG_QUALITY))

    items = [
        (extracted, FrameCalibration(camera, distortion))
        for extracted, camera, distortion in zip(shot, calibrated.cameras, calibrated.source_distortions, strict=False)
        if camera is not None and distortion is not None
    ]
    map_in_threads(undistort_file, items)
    return replace(calibrated, source=f"{calibrated.source}, undistorted") if items else calibrated
