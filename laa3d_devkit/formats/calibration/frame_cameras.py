"""Add a calibration to imported frames that have no intrinsics."""

from __future__ import annotations

from dataclasses import replace
from functools import cache

import numpy as np

from laa3d_devkit.errors import LAA3DError
from laa3d_devkit.formats.calibration.loader import CalibrationSource
from laa3d_devkit.tables.arrow import replace_columns
from laa3d_devkit.tables.storage.label_tables import Labels, format_row_location

_INTRINSICS = ("fx", "fy", "cx", "cy")


def add_cameras(labels: Labels, calibration: CalibrationSource) -> Labels:
    """Return `labels` with the camera that `calibration` gives for each frame's number and image size."""
    frame, get_camera = labels.frame, cache(calibration)
    if "fx" in frame.schema.names and frame["fx"].null_count < len(frame):
        raise LAA3DError("The source has intrinsics already. Omit --hfov-deg, --dfov-deg and --camera.")
    cameras = []
    keys = zip(*(frame[name].to_pylist() for name in ("number", "image_width", "image_height")), strict=True)
    for row, (number, width, height) in enumerate(keys):
        if width is None or height is None:
            location = format_row_location(labels, "frame", row)
            raise LAA3DError(f"{location}: a camera needs the image size. Pass --image-size WxH (image_size=).")
        cameras.append(camera := get_camera(number, width, height, 1.0))
        if (camera.width, camera.height) != (width, height):
            raise LAA3DError(
                f"{format_row_location(labels, 'frame', row)}: the image is {width}x{height}, but the camera is for "
                f"{camera.width}x{camera.height}. Calibrate at the size of the images."
            )
    columns = {name: np.array([getattr(camera, name) for camera in cameras], float) for name in _INTRINSICS}
    columns["skew"] = np.array([camera.skew or np.nan for camera in cameras], float)
    columns["distortion"] = np.array(
        [np.full(5, np.nan) if camera.distortion is None else camera.distortion for camera in cameras]
    )
    return replace(labels, frame=replace_columns(frame, **columns))
