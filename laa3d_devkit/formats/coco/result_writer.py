"""Write results as the JSON lists of COCO and Omni3D."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

import numpy as np

from laa3d_devkit.formats.coco.omni3d import BODY_R_OBJECT, CORNER_ORDER
from laa3d_devkit.formats.common.ids import get_frame_ids
from laa3d_devkit.formats.export.result_context import RESULT_PRECISION, ResultExport
from laa3d_devkit.formats.export.serialization import (
    PIXEL_PRECISION,
    Fragment,
    format_decimals,
    format_json_arrays,
    format_json_objects,
    format_json_strings,
    write_json_list_file,
)
from laa3d_devkit.geometry import Boxes
from laa3d_devkit.utils.typing import FloatArray, IntArray


def write_coco_results(export: ResultExport, path: Path) -> None:
    """Write COCO results with `center`, `size` and `rotation` to `path`."""
    _write_records(export, path, lambda boxes: {"center": boxes.center, "size": boxes.size, "rotation": boxes.rotation})


def write_omni3d_results(export: ResultExport, path: Path) -> None:
    """Write results with the 3D fields of Cube R-CNN's `omni_instances_results.json` to `path`."""

    def compute_fields(boxes: Boxes) -> dict[str, FloatArray]:
        return {
            "depth": boxes.center[:, 2],
            "bbox3D": boxes.corners()[:, CORNER_ORDER],
            "center_cam": boxes.center,
            "dimensions": boxes.size[:, [1, 2, 0]],
            "pose": boxes.rotation_matrix @ BODY_R_OBJECT,
        }

    _write_records(export, path, compute_fields)


def _write_records(export: ResultExport, path: Path, compute_fields: Callable[[Boxes], dict[str, FloatArray]]) -> None:
    results, category_ids = export.results, export.get_category_ids()
    image_ids = get_frame_ids(results.store)[results.frame_indices]
    box2d = np.nan_to_num(results.boxes.box2d(export.cameras))
    box2d[:, 2:] -= box2d[:, :2]
    table = results.to_arrow()
    track_ids = None if results.track_id is None else format_json_strings(table["track_id"].combine_chunks())

    def format_records(rows: IntArray) -> Fragment:
        return format_json_objects(
            image_id=image_ids[rows],
            category_id=category_ids[rows],
            bbox=format_json_arrays(box2d[rows], PIXEL_PRECISION),
            score=export.format_scores(rows),
            track_id=None if track_ids is None else track_ids.take(rows),
            **{
                name: (format_decimals if values.ndim == 1 else format_json_arrays)(values, RESULT_PRECISION)
                for name, values in compute_fields(results.boxes[rows]).items()
            },
        )

    write_json_list_file(path, len(results), format_records)
