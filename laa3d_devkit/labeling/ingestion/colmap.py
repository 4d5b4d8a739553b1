"""Cameras from a COLMAP model. COLMAP, like the devkit, puts the first pixel's center at 0.5."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from laa3d_devkit.errors import LAA3DError, NotFoundError, log_warning
from laa3d_devkit.formats.calibration.lens_models import Distortion, FrameCalibration, convert_lens
from laa3d_devkit.geometry import Camera, Transform, interpolate_poses
from laa3d_devkit.labeling.ingestion.shots import ExtractedFrame
from laa3d_devkit.utils.imports import import_optional
from laa3d_devkit.utils.text import format_count
from laa3d_devkit.utils.typing import FloatArray, IntArray

_FIELDS = ("fx", "fy", "cx", "cy", "k1", "k2", "p1", "p2", "k3")
_MODELS = ("SIMPLE_PINHOLE", "PINHOLE", "SIMPLE_RADIAL", "RADIAL", "OPENCV", "FULL_OPENCV")
_ASPECT_RATIO_TOLERANCE = 0.02  # resizing rounds the width and height
_MIN_COVERAGE = 0.9  # of the video; consecutive image numbers that end earlier may count sampled frames


@dataclass(frozen=True)
class ShotCalibration:
    """The camera and pose of each frame of a shot, where available."""

    cameras: Sequence[Camera | None]
    source: str
    """The origin of the calibration, or the reason why it is missing."""
    world_T_camera: Sequence[Transform | None] = ()
    source_distortions: Sequence[Distortion | None] = ()
    """For each frame, the distortion that must be removed from its image before its camera applies."""


def import_pycolmap() -> Any:
    """Import pycolmap with logging disabled."""
    pycolmap = import_optional("pycolmap", "labeling")
    pycolmap.logging.minloglevel = int(pycolmap.logging.FATAL)
    return pycolmap


@dataclass(frozen=True)
class _ColmapDistortion:
    """The distortion of any COLMAP camera model. Equal parameters compare equal, so that conversions are cached."""

    parameters: tuple[object, ...]
    camera: Any = field(compare=False)

    def __call__(self, points: FloatArray) -> FloatArray:
        pixels, K = self.camera.img_from_cam(np.c_[points, np.ones(len(points))]), self.camera.calibration_matrix()
        return np.asarray((pixels - K[:2, 2]) / K.diagonal()[:2])


def _get_parameters(camera: Any) -> dict[str, float]:
    return dict(zip(re.split(r",\s*", camera.params_info), camera.params.tolist(), strict=True))


def _get_distortion(camera: Any) -> Distortion | None:
    """Return the distortion of a COLMAP camera, or None if `_FIELDS` holds all of it."""
    parameters = _get_parameters(camera)
    if camera.model.name in _MODELS and not any(parameters.get(name) for name in ("k4", "k5", "k6")):
        return None
    return _ColmapDistortion((camera.model.name, *parameters.values()), camera)


def get_intrinsics(camera: Any, width: int, height: int, source: object) -> FloatArray:
    """Return the `_FIELDS` of a COLMAP `camera`, scaled to `width` x `height`. Errors name `source`."""
    parameters = _get_parameters(camera)
    if "cx" not in parameters:
        raise LAA3DError(f"{source} has the camera model {camera.model.name}. Use a perspective or fisheye model.")
    sx, sy = width / camera.width, height / camera.height
    if abs(sx / sy - 1) > _ASPECT_RATIO_TOLERANCE:
        raise LAA3DError(
            f"{source} is for images of {camera.width}x{camera.height}, but the video is {width}x{height}. "
            "Make the model from frames that are not cropped or padded."
        )
    parameters = {"fx": parameters.get("f", 0), "fy": parameters.get("f", 0), "k1": parameters.get("k", 0)} | parameters
    return np.array([parameters.get(name, 0) for name in _FIELDS]) * [sx, sy, sx, sy, 1, 1, 1, 1, 1]


def intrinsics_to_camera(values: FloatArray, frame: ExtractedFrame) -> Camera:
    """Return the camera with the intrinsics `values` and the size of `frame`."""
    fx, fy, cx, cy, *lens = values.tolist()
    return Camera(fx, fy, cx, cy, frame.width, frame.height, lens)


@dataclass(frozen=True, eq=False)
class ColmapModel:
    """The registered frames of one video, by ascending frame number."""

    directory: Path
    numbers: IntArray
    intrinsics: FloatArray
    world_T_camera: Transform
    distortions: Sequence[Distortion | None]

    @classmethod
    def read(
        cls, directory: Path, width: int, height: int, frame_count: int, step: float | None, start: int | None
    ) -> ColmapModel:
        """Read the text or binary model in `directory` for a video of `width` x `height` with `frame_count` frames.

        The image numbered n shows frame (n - `start`) * `step`.
        """
        candidates = [directory / subdirectory for subdirectory in (".", "0", "sparse", "sparse/0")]
        if (
            model_directory := next(
                (
                    model_directory
                    for model_directory in candidates
                    if any(model_directory.glob("cameras.[bt][ix][nt]"))
                ),
                None,
            )
        ) is None:
            raise NotFoundError(
                f"{directory} holds no COLMAP model. Pass the directory that contains cameras.bin or cameras.txt."
            )
        try:
            model = import_pycolmap().Reconstruction(str(model_directory))
        except (ValueError, RuntimeError, IndexError, MemoryError) as error:
            raise LAA3DError(
                f"{model_directory} cannot be read as a COLMAP model: {error}. Export it again."
            ) from error
        images: dict[int, Any] = {}
        for image in (image for image in model.images.values() if image.has_pose):
            digits = re.findall(r"\d{1,15}", Path(image.name).stem)
            if not digits or images.setdefault(int(digits[-1]), image) is not image:
                raise LAA3DError(
                    f"{model_directory}: the image {image.name} needs a frame number of its own, as in 000012.jpg."
                )
        if not images:
            raise LAA3DError(
                f"{model_directory} has no registered image. Reconstruct it again, or give another camera."
            )
        ordered = [images[number] for number in sorted(images)]
        rows = [get_intrinsics(model.cameras[image.camera_id], width, height, model_directory) for image in ordered]
        camera_T_world = Transform.from_matrix([image.cam_from_world().matrix() for image in ordered])
        distortions = [_get_distortion(model.cameras[image.camera_id]) for image in ordered]
        numbers = _map_frame_numbers(model_directory, np.array(sorted(images)), frame_count, step, start)
        return cls(model_directory, numbers, np.array(rows), camera_T_world.inverse(), distortions)

    def calibrate(self, shot: Sequence[ExtractedFrame], *, poses: bool) -> ShotCalibration:
        """Interpolate the cameras of `shot`, and its poses if `poses`. Only a fixed lens is extrapolated."""
        numbers = np.array([frame.number for frame in shot])
        in_shot = (self.numbers >= numbers[0]) & (self.numbers <= numbers[-1])
        if not in_shot.any():
            return ShotCalibration([None] * len(shot), "the COLMAP model has none of its frames")
        registered_numbers, rows = self.numbers[in_shot], self.intrinsics[in_shot]
        within = (numbers >= registered_numbers[0]) & (numbers <= registered_numbers[-1])
        is_fixed_lens = len(registered_numbers) > 1 and not np.ptp(rows, axis=0).any()
        values = np.stack([np.interp(numbers, registered_numbers, column) for column in rows.T], axis=1)
        # Lens models other than OpenCV's are not interpolated: a frame takes that of the nearest registered frame.
        nearest = np.flatnonzero(in_shot)[
            np.searchsorted((registered_numbers[:-1] + registered_numbers[1:]) / 2, numbers)
        ]
        calibrations = [
            _convert_camera(row, frame, self.distortions[index]) if has_camera else None
            for has_camera, row, frame, index in zip(within | is_fixed_lens, values, shot, nearest, strict=True)
        ]
        cameras = [None if calibration is None else calibration.camera for calibration in calibrations]
        distortions = [None if calibration is None else calibration.source_distortion for calibration in calibrations]
        source = f"COLMAP model with {len(registered_numbers):,} of its frames"
        registered_poses = self.world_T_camera[in_shot]
        if not poses:
            return ShotCalibration(cameras, source, (), distortions)
        if missing_count := int(np.sum(~within)):
            log_warning(
                f"{self.directory} gives poses from frame {registered_numbers[0]} to {registered_numbers[-1]} "
                f"of the shot of frames {numbers[0]} to "
                f"{numbers[-1]}. Without a pose: {format_count(missing_count, 'frame')}."
            )
        if len(registered_numbers) == 1:
            frame_poses = registered_poses[np.zeros(len(shot), np.int64)]
        else:
            frame_poses = interpolate_poses(
                registered_numbers, registered_poses, numbers.clip(registered_numbers[0], registered_numbers[-1])
            )
        return ShotCalibration(
            cameras, source, [frame_poses[row] if ok else None for row, ok in enumerate(within)], distortions
        )


def _convert_camera(values: FloatArray, frame: ExtractedFrame, distortion: Distortion | None) -> FrameCalibration:
    if distortion is None:
        return FrameCalibration(intrinsics_to_camera(values, frame))
    return convert_lens(intrinsics_to_camera(np.r_[values[:4], np.zeros(5)], frame), distortion)


def _map_frame_numbers(
    directory: Path, image_numbers: IntArray, frame_count: int, step: float | None, start: int | None
) -> IntArray:
    """Return each image's frame. Raise if `step` or `start` is None and the image numbers do not determine it."""
    first, last = image_numbers[[0, -1]].tolist()
    is_consecutive = len(image_numbers) > 1 and np.median(np.diff(image_numbers)) < 2
    summary = (
        f"{directory} has images numbered {first} to {last}, and the video has {format_count(frame_count, 'frame')}."
    )
    if step is None and is_consecutive and last + 1 < _MIN_COVERAGE * frame_count:
        raise LAA3DError(
            f"{summary} If the numbers count sampled frames, give the frames from one image to the next with "
            "--colmap-step (colmap_step=). If they are frame numbers, give --colmap-step 1; "
            f"{format_count(frame_count - (last - first + 1), 'frame')} will then have no pose."
        )
    candidates = {
        candidate: np.round((image_numbers - candidate) * (step or 1)).astype(np.int64)
        for candidate in ((0, 1) if start is None else (start,))
        if candidate <= first and (last - candidate) * (step or 1) < frame_count - 0.5
    }
    if not candidates:
        raise LAA3DError(
            f"{summary} Some images would lie outside it. Check --colmap-step, and give the number of the image that "
            "shows frame 0 with --colmap-start (colmap_start=)."
        )
    if len(candidates) > 1 and (is_consecutive or first == 1):
        raise LAA3DError(
            f"{summary} Give the number of the image that shows frame 0 with --colmap-start (colmap_start=): "
            "1 for FFmpeg's numbering, or 0."
        )
    return next(iter(candidates.values()))
