"""Estimate a shot's intrinsics from its background by structure from motion.

If the motion does not constrain the focal length, COLMAP still returns one: near its prior, or fitted to noise.
Two halves of the frames are therefore reconstructed separately, from different priors, and must agree. The second
half has one camera per frame, which detects zooming.
"""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from laa3d_devkit.labeling.ingestion.colmap import (
    ShotCalibration,
    get_intrinsics,
    import_pycolmap,
    intrinsics_to_camera,
)
from laa3d_devkit.labeling.ingestion.shots import ExtractedFrame
from laa3d_devkit.media.video_reader import select_evenly_spaced
from laa3d_devkit.utils.typing import FloatArray

_SAMPLE_FRAME_COUNT = 20
_MIN_FRAMES = 12
_MIN_REGISTERED_FRACTION = 0.8  # of the sampled frames
_MAX_FOCAL_DIFFERENCE = 0.03
_MAX_FOCAL_SPREAD = 0.06  # per-frame focal lengths are noisier than a shared one


def estimate_camera(shot: Sequence[ExtractedFrame]) -> ShotCalibration:
    """Return one camera for all frames of `shot`, or None with the reason. Poses have no scale and are discarded."""

    def make_failure(reason: str) -> ShotCalibration:
        return ShotCalibration([None] * len(shot), reason)

    if len(shot) < _MIN_FRAMES or len({(frame.width, frame.height) for frame in shot}) > 1:
        return make_failure(f"an estimate needs {_MIN_FRAMES} frames of one size")
    sample = [shot[index] for index in select_evenly_spaced(len(shot), _SAMPLE_FRAME_COUNT)]
    shared = _reconstruct_intrinsics(sample[0::2], "SINGLE", 1.3)
    per_frame = None if shared is None else _reconstruct_intrinsics(sample[1::2], "PER_IMAGE", 0.9)
    if shared is None or per_frame is None:
        return make_failure("the background has too little texture, or the camera does not move sideways")
    focal_px, low_px, high_px = shared[0, 0], *np.percentile(per_frame[:, 0], [10, 90])
    if (
        high_px - low_px > _MAX_FOCAL_SPREAD * focal_px
        or abs(np.median(per_frame[:, 0]) - focal_px) > _MAX_FOCAL_DIFFERENCE * focal_px
    ):
        return make_failure(
            f"its focal length comes out at {min(low_px, focal_px):,.0f} to {max(high_px, focal_px):,.0f} px: "
            "the lens zooms, or the camera's motion does not fix it"
        )
    return ShotCalibration([intrinsics_to_camera(shared[0], shot[0])] * len(shot), "estimated from the background")


def _reconstruct_intrinsics(frames: Sequence[ExtractedFrame], mode: str, focal_prior: float) -> FloatArray | None:
    """Return the intrinsics of each registered frame. `focal_prior` is in image widths."""
    pycolmap, first = import_pycolmap(), frames[0]
    pycolmap.set_random_seed(0)
    with tempfile.TemporaryDirectory() as temporary_directory:
        database, image_directory = Path(temporary_directory) / "features.db", first.path.parent
        pycolmap.extract_features(
            database,
            image_directory,
            [frame.path.name for frame in frames],
            getattr(pycolmap.CameraMode, mode),
            pycolmap.ImageReaderOptions(camera_model="SIMPLE_RADIAL", default_focal_length_factor=focal_prior),
            pycolmap.FeatureExtractionOptions(max_image_size=1600, sift={"max_num_features": 2000}),
        )
        pycolmap.match_exhaustive(database)
        options = pycolmap.IncrementalPipelineOptions(
            multiple_models=False, extract_colors=False, random_seed=0, init_num_trials=10
        )
        reconstructions: list[Any] = list(
            pycolmap.incremental_mapping(database, image_directory, temporary_directory, options).values()
        )
    if not reconstructions or reconstructions[0].num_reg_images() < _MIN_REGISTERED_FRACTION * len(frames):
        return None
    cameras = [image.camera for image in reconstructions[0].images.values() if image.has_pose]
    return np.array([get_intrinsics(camera, first.width, first.height, image_directory) for camera in cameras])
