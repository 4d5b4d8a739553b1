"""Omni3D, as Cube R-CNN reads it. Its object axes are x forward, y down and z left."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from laa3d_devkit.errors import LAA3DError
from laa3d_devkit.formats.coco import document
from laa3d_devkit.formats.common.box_columns import corners_to_box2d, matrices_to_quaternions
from laa3d_devkit.formats.common.camera_columns import RowLocator
from laa3d_devkit.formats.common.image_size import ImageSize
from laa3d_devkit.formats.common.json_reader import JsonRecord, Matrix3, Vector3, Vector4, extract_numbers
from laa3d_devkit.formats.export import sidecar
from laa3d_devkit.formats.export.annotation_ids import get_annotation_ids
from laa3d_devkit.formats.export.context import ExportContext, make_image_paths
from laa3d_devkit.formats.export.serialization import (
    METER_PRECISION,
    PIXEL_PRECISION,
    ROTATION_PRECISION,
    Fragment,
    encode_json,
    format_decimals,
    format_json_arrays,
    format_json_objects,
    format_json_strings,
    select_fragments,
)
from laa3d_devkit.tables.query.selection import Selection
from laa3d_devkit.tables.results import Results
from laa3d_devkit.tables.storage.export_ids import get_export_ids
from laa3d_devkit.tables.storage.label_tables import Labels
from laa3d_devkit.utils.arrays import find_first_true
from laa3d_devkit.utils.typing import FloatArray, IntArray

_NAME, _DATASET_ID = "LAA3D", 100
BODY_R_OBJECT = np.array([[1.0, 0, 0], [0, 0, 1], [0, -1, 0]])
CORNER_ORDER = [5, 1, 2, 6, 4, 0, 3, 7]
"""Indices of Omni3D's v0 to v7 in `Boxes.corners()`."""
_MIN_VISIBILITY, _MAX_TRUNCATION = 0.25, 0.75  # the training filters in Cube R-CNN's configs/Base.yaml
_MIN_HEIGHT_FRACTION = 0.05  # of the image height; Cube R-CNN ignores boxes up to this size


class _Image(document.CocoImage, kw_only=True):
    file_path: str
    K: Matrix3


class _Annotation(document.CocoAnnotation):
    valid3D: bool = True
    center_cam: Vector3 | None = None
    dimensions: Vector3 | None = None
    R_cam: Matrix3 | None = None
    pose: Matrix3 | None = None
    """What Cube R-CNN's results call `R_cam`."""
    bbox2D_tight: Vector4 | None = None

    @property
    def is_ignored(self) -> bool:
        return not self.valid3D

    @property
    def has_box(self) -> bool:
        """Whether the 3D fields are values rather than Omni3D's placeholders of -1."""
        return bool(self.center_cam and self.R_cam and self.dimensions and min(self.dimensions) > 0)


class _Document(JsonRecord):
    images: list[_Image]
    annotations: list[_Annotation]
    categories: list[document.CocoCategory]


def _extract_box_columns(
    annotations: Sequence[_Annotation], K: FloatArray, size_px: IntArray, locate_row: RowLocator
) -> dict[str, FloatArray]:
    fields = {name: extract_numbers(annotations, name, 3) for name in ("center_cam", "dimensions")}
    R_cam = extract_numbers(annotations, "R_cam", 3, 3)
    fields["R_cam (or pose)"] = R_cam = np.where(np.isnan(R_cam), extract_numbers(annotations, "pose", 3, 3), R_cam)
    for name, values in fields.items():
        if (row := find_first_true(np.isnan(values).any(axis=tuple(range(1, values.ndim))))) is not None:
            raise LAA3DError(f"{locate_row(row)}: it has no {name}. A 3D box needs center_cam, dimensions and R_cam.")
    return {
        "center": fields["center_cam"],
        "size": fields["dimensions"][:, [2, 0, 1]],
        "rotation": matrices_to_quaternions(R_cam @ BODY_R_OBJECT.T, locate_row, "R_cam"),
        "box2d": corners_to_box2d(extract_numbers(annotations, "bbox2D_tight", 4)),
    }


_DIALECT = document.Dialect(
    "Omni3D",
    _Document,
    _Annotation,
    "file_path",
    lambda content: [annotation for annotation in content.annotations if annotation.valid3D or annotation.has_box],
    lambda images, _: extract_numbers(images, "K", 3, 3),
    _extract_box_columns,
    f"{_NAME}_",
)


def read_labels(source: Path, image_size: ImageSize | None = None) -> Labels:
    """Read a JSON file, or a directory of them."""
    return document.read_labels(source, _DIALECT, image_size)


def read_results(source: Path, selection: Selection) -> Results:
    """Read a JSON list of results, such as Cube R-CNN's `omni_instances_results.json`."""
    return document.read_results(source, _DIALECT, selection)


def write_export(export: ExportContext) -> None:
    """Write `Omni3D/LAA3D_<split>.json`, `Omni3D/stats.json` and `LAA3D/`: Cube R-CNN's `datasets` directory."""
    store, cameras, paths = export.store, export.cameras, make_image_paths(export, _NAME)
    image_ids, category_ids = get_export_ids(store, "frame")[export.frames], get_export_ids(store, "category")
    annotation_ids = get_annotation_ids(store, export.boxes)
    is_small, occluded_or_truncated = np.zeros((2, len(export.boxes)), bool)

    def format_images(frames: IntArray) -> Fragment:
        camera = cameras.take(frames)
        return format_json_objects(
            id=image_ids[frames],
            dataset_id=str(_DATASET_ID),
            width=camera.width,
            height=camera.height,
            file_path=format_json_strings(paths.take(frames)),
            K=format_json_arrays(camera.K, METER_PRECISION),
            src_90_rotate="0",
            src_flagged="false",
            **document.format_frame_fields(export, frames),
        )

    def format_annotations(rows: IntArray) -> Fragment:
        boxes, camera = export.get_boxes(rows), export.get_box_cameras(rows)
        corners, clipped_box2d = boxes.corners()[:, CORNER_ORDER], boxes.box2d(camera)
        pixels = camera.project(corners.swapaxes(0, 1))
        unclipped_box2d = np.hstack([pixels.min(axis=0), pixels.max(axis=0)])
        is_small[rows] = ~(clipped_box2d[:, 3] - clipped_box2d[:, 1] > _MIN_HEIGHT_FRACTION * camera.height)
        visibility, truncation = export.get_box_column("visibility", rows), boxes.truncation(camera)
        occluded_or_truncated[rows] = (visibility <= _MIN_VISIBILITY) | (truncation >= _MAX_TRUNCATION)
        return format_json_objects(
            id=annotation_ids[rows],
            image_id=image_ids[export.box_frame_indices[rows]],
            dataset_id=str(_DATASET_ID),
            category_id=category_ids[export.get_box_column("category", rows)],
            category_name=format_json_strings(export.get_names("category", rows)),
            valid3D=select_fragments(export.ignored[rows], "false", "true"),
            bbox2D_tight=format_json_arrays(export.get_box_column("box2d", rows), PIXEL_PRECISION),
            bbox2D_proj=format_json_arrays(
                np.where(np.isnan(unclipped_box2d), clipped_box2d, unclipped_box2d), PIXEL_PRECISION
            ),
            bbox2D_trunc=format_json_arrays(clipped_box2d, PIXEL_PRECISION),
            bbox3D_cam=format_json_arrays(corners, METER_PRECISION),
            center_cam=format_json_arrays(boxes.center, METER_PRECISION),
            dimensions=format_json_arrays(boxes.size[:, [1, 2, 0]], METER_PRECISION),
            R_cam=format_json_arrays(boxes.rotation_matrix @ BODY_R_OBJECT, ROTATION_PRECISION),
            behind_camera=select_fragments(corners[:, :, 2].max(axis=1) <= 0, "true", "false"),
            visibility=format_decimals(visibility, 4),
            truncation=format_decimals(truncation, 4),
            **dict.fromkeys(("segmentation_pts", "lidar_pts", "depth_error"), "-1"),  # a 0 would have it ignored
            **document.format_identity_fields(export, rows),
        )

    categories = document.get_categories(store)
    for split, frames in export.splits.items():
        info = {
            "id": _DATASET_ID,
            "source": _NAME,
            "name": f"{_NAME} {split}",
            "split": split,
            "version": "1",
            "url": "",
        }
        document.write_document(
            export.directory / _DIALECT.directory / f"{_DIALECT.prefix}{split}.json",
            {"info": info, "categories": categories},
            images=(frames, format_images),
            annotations=(export.get_box_indices(frames)[0], format_annotations),
        )
    _write_stats(export, categories)
    export.export_images(paths)
    _report_cube_rcnn_settings(export)
    export.warn_count(
        (is_small & ~export.ignored).sum(),
        "Cube R-CNN silently ignores {} of at most 5% of the image's height. "
        "Set DATASETS.MIN_HEIGHT_THRES: 0.0, and min_height_thres in do_test of tools/train_net.py to 0.",
    )
    export.warn_count(
        (occluded_or_truncated & ~export.ignored).sum(),
        "Cube R-CNN ignores {} as occluded or truncated. To train on all that are partly visible, set "
        "DATASETS.VISIBILITY_THRES: 0.0 and DATASETS.TRUNCATION_THRES: 1.0.",
    )
    export.report_unknown_rotations()
    export.report_distortion()
    sidecar.write_sidecar(export, image_ids, numbered="frame")


def _write_stats(export: ExportContext, categories: list[dict[str, Any]]) -> None:
    """Write `stats.json`, from which Cube R-CNN takes the category ids in place of those of the split files."""
    stats = {
        "n_datasets": 1,
        "n_ims": len(export.frames),
        "n_anns": len(export.boxes),
        "category_names": [category["name"] for category in categories],
        "categories": categories,
    }
    export.write_files(_DIALECT.directory, ["stats.json"], [encode_json(stats)])


def _report_cube_rcnn_settings(export: ExportContext) -> None:
    """Add the steps to train and evaluate Cube R-CNN on this export."""
    names, dataset_names = export.store.categories, [f"{_DIALECT.prefix}{split}" for split in export.splits]
    export.notes.append(
        "For Cube R-CNN, use this export as its datasets directory, including Omni3D/stats.json. Choose "
        f"DATASETS.TRAIN and DATASETS.TEST from {dataset_names}. Set DATASETS.CATEGORY_NAMES: {list(names)} and "
        f"MODEL.ROI_HEADS.NUM_CLASSES: {len(names)}. To evaluate, add this first line to get_omni3d_categories in "
        f"cubercnn/data/builtin.py: `if dataset.startswith({_DIALECT.prefix!r}): return set({list(names)})`."
    )
