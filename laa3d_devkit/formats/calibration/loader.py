"""Load the camera calibration of videos and images that are not in a dataset."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from laa3d_devkit.errors import LAA3DError
from laa3d_devkit.formats.calibration import opencv
from laa3d_devkit.formats.calibration.lens_models import (
    COEFFICIENT_NAMES,
    FrameCalibration,
    apply_coefficients,
    classify_model,
)
from laa3d_devkit.geometry import Camera
from laa3d_devkit.tables.arrow import make_table
from laa3d_devkit.tables.parsing.column_names import normalize_column_name
from laa3d_devkit.tables.parsing.parsed_table import TableSpec, parse_table
from laa3d_devkit.tables.parsing.readers import read_table_file
from laa3d_devkit.utils.files import resolve_path
from laa3d_devkit.utils.text import format_list
from laa3d_devkit.utils.typing import PathLike

_PINHOLE, _SIZE = ("fx", "fy", "cx", "cy"), ("image_width", "image_height")
_MAX_HFOV_DEG = 160  # no lens that a pinhole describes is wider
_MAX_PRINCIPAL_POINT_OFFSET = 0.1  # of the image; a calibration at 1440x1080 is 0.125 off in 1920x1080
_COLUMN_TYPES = dict.fromkeys(("frame", *_SIZE), "integer") | dict.fromkeys(
    (*_PINHOLE, *COEFFICIENT_NAMES, "skew"), "number"
)
_COLUMN_TYPES |= {"distortion_model": "text"}
_COLUMN_ALIASES = {"width": "image_width", "height": "image_height", "taux": "tau_x", "tauy": "tau_y"}
_COLUMN_ALIASES |= dict.fromkeys(("model", "camera_model"), "distortion_model")
_TABLE_SPEC = TableSpec(
    _COLUMN_TYPES,
    lambda name: _COLUMN_ALIASES.get(normalize_column_name(name), normalize_column_name(name)),
    ",".join(_PINHOLE),
    "calibration table",
)
_LENS_COLUMN = re.compile(r"[kpd]_?\d+|xi|omega|(dist(?!ance)|radial|tangential).*")


@dataclass(frozen=True)
class CalibrationSource:
    """Maps a frame's number, width, height and pixel aspect ratio to its camera."""

    get_calibration: Callable[[int, int, int, float], FrameCalibration]

    def __call__(self, number: int, width: int, height: int, pixel_aspect: float) -> Camera:
        """Return the camera of the unmodified image. Raise if the lens requires undistortion."""
        calibration = self.get_calibration(number, width, height, pixel_aspect)
        if calibration.source_distortion is not None:
            raise LAA3DError("This lens requires undistorted images. Use get_calibration(...).undistort_image.")
        return calibration.camera


def load_calibration(
    hfov_deg: float | None, dfov_deg: float | None, camera: Camera | PathLike | None
) -> CalibrationSource:
    """Load the calibration from exactly one of the three arguments.

    Args:
        hfov_deg: Horizontal field of view in degrees.
        dfov_deg: Diagonal field of view in degrees.
        camera: A `Camera`, or the path of a calibration file. `FILE#NAME` selects one of several cameras.
    """
    if sum(option is not None for option in (hfov_deg, dfov_deg, camera)) != 1:
        raise LAA3DError(
            "A range needs the camera. Give one of --hfov-deg, --dfov-deg (spec sheets quote the diagonal) and "
            "--camera FILE (hfov_deg=, dfov_deg=, camera=)."
        )
    if camera is None:
        return CalibrationSource(
            lambda _, width, height, pixel_aspect: FrameCalibration(
                Camera.from_fov(round(width * pixel_aspect), height, hfov_deg=hfov_deg, dfov_deg=dfov_deg).resize(
                    width, height
                )
            )
        )
    if isinstance(camera, Camera):
        return CalibrationSource(lambda *_: FrameCalibration(camera))
    if not isinstance(camera, str | os.PathLike):
        raise LAA3DError("camera= is a file or a Camera. Make one of K with Camera.from_matrix(K, width, height).")
    path, camera_name = resolve_path(camera), None
    if "#" in path.name and not path.exists():
        file_name, _, camera_name = path.name.rpartition("#")
        path = path.parent / file_name
    if opencv.is_document(path):
        return _make_calibration_source([opencv.read_camera(path, camera_name)], path)
    if camera_name is not None:
        raise LAA3DError(f"{path} is a table of one camera. Remove #{camera_name} from --camera (camera=).")
    return _make_calibration_source(_read_table_rows(path), path)


def _read_table_rows(path: Path) -> list[dict[str, Any]]:
    table, locate_row = read_table_file(
        path,
        lambda name: _TABLE_SPEC.resolve_name(name) in _COLUMN_TYPES,
        _TABLE_SPEC.example_header,
        _TABLE_SPEC.table_description,
    )
    unused_columns = [name for name in table.schema.names if _TABLE_SPEC.resolve_name(name) not in _COLUMN_TYPES]
    if lens_columns := [name for name in unused_columns if _LENS_COLUMN.fullmatch(normalize_column_name(name))]:
        raise LAA3DError(
            f"{path} has the unknown distortion columns {format_list(lens_columns)}. "
            f"Rename them to OpenCV's {format_list(COEFFICIENT_NAMES, 14)}, or remove them."
        )
    parsed_table = parse_table(table, _COLUMN_TYPES, str(path), locate_row, spec=_TABLE_SPEC)
    if not parsed_table.row_count or not all(name in parsed_table for name in _PINHOLE):
        raise LAA3DError(f"{path} is no calibration. It needs a row with fx, fy, cx and cy, in pixels.")
    rows = make_table(**parsed_table.columns).to_pylist()
    for index, row in enumerate(rows):
        if not np.isfinite(np.array([row[name] for name in _PINHOLE], float)).all() or min(row["fx"], row["fy"]) <= 0:
            parsed_table.raise_row_error(index, "fx and fy must be positive numbers, and cx and cy numbers")
        if (name := row.get("distortion_model")) is not None:
            row["distortion_model"] = classify_model(name)
            if row["distortion_model"] not in ("opencv", "fisheye") and not normalize_column_name(name).endswith(
                "pinhole"
            ):
                parsed_table.raise_row_error(
                    index, f"distortion_model is {name!r}. Use radtan, rational_polynomial or equidistant"
                )
    return [{name: value for name, value in row.items() if value is not None} for row in rows]


def _make_calibration_source(rows: list[dict[str, Any]], path: Path) -> CalibrationSource:
    row_by_frame = {row.get("frame"): row for row in rows}
    if len(row_by_frame) < len(rows):
        raise LAA3DError(f"{path} has two rows for one frame. Keep one row, or number them in the column frame.")

    def get_calibration(number: int, width: int, height: int, _: float) -> FrameCalibration:
        if (row := row_by_frame.get(number, row_by_frame.get(None))) is None:
            raise LAA3DError(f"{path} has no row for frame {number}. Give one for every frame, counting from 0.")
        size = int(row.get("image_width", width)), int(row.get("image_height", height))
        coefficients = {name: row[name] for name in COEFFICIENT_NAMES if name in row}
        try:
            pinhole = Camera(row["fx"], row["fy"], row["cx"], row["cy"], *size, None, row.get("skew", 0))
            calibration = apply_coefficients(pinhole, row.get("distortion_model"), coefficients)
        except LAA3DError as error:
            raise LAA3DError(f"{path}, frame {number}: {error}") from error
        if size == (width, height) and (hfov_deg := 2 * np.degrees(np.arctan2(width / 2, row["fx"]))) > _MAX_HFOV_DEG:
            raise LAA3DError(
                f"{path}: fx is {row['fx']:g}, a field of view of {hfov_deg:.0f} degrees. Give it in pixels, "
                "not in millimetres or image widths, and without a thousands mark."
            )
        if (
            _SIZE[0] not in row
            and max(abs(row["cx"] / width - 0.5), abs(row["cy"] / height - 0.5)) > _MAX_PRINCIPAL_POINT_OFFSET
        ):
            raise LAA3DError(
                f"{path}: cx, cy is {row['cx']:g}, {row['cy']:g}, far from the center of an image of {width}x{height}. "
                "Calibrate at that size or, if this is right, state it as image_width and image_height."
            )
        return calibration

    return CalibrationSource(get_calibration)
