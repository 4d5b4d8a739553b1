"""The COCO format with extra fields (3D box, camera, track id, keypoints), and the mmdetection3d variant."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from laa3d_devkit.errors import LAA3DError
from laa3d_devkit.formats.coco import document
from laa3d_devkit.formats.common.box_columns import normalize_quaternions, xywh_to_box2d
from laa3d_devkit.formats.common.camera_columns import RowLocator, make_camera_batch
from laa3d_devkit.formats.common.image_size import ImageSize
from laa3d_devkit.formats.common.json_reader import JsonRecord, Vector3, Vector4, extract_numbers
from laa3d_devkit.formats.export import sidecar
from laa3d_devkit.formats.export.annotation_ids import get_annotation_ids
from laa3d_devkit.formats.export.context import ExportContext, make_image_paths
from laa3d_devkit.formats.export.serialization import (
    METER_PRECISION,
    PIXEL_PRECISION,
    ROTATION_PRECISION,
    Fragment,
    concat_strings,
    format_decimals,
    format_json_arrays,
    format_json_objects,
    format_json_strings,
)
from laa3d_devkit.geometry import Boxes, iou_2d, rotations, yaw_pitch_roll_deg_to_quaternion
from laa3d_devkit.tables.arrow import Arrow, take_rows, to_arrow, to_numpy
from laa3d_devkit.tables.query.selection import Selection
from laa3d_devkit.tables.results import Results
from laa3d_devkit.tables.results2d import Results2D, build_results2d, project_results
from laa3d_devkit.tables.storage.export_ids import get_export_ids
from laa3d_devkit.tables.storage.label_tables import Labels
from laa3d_devkit.utils.arrays import find_first_true
from laa3d_devkit.utils.parallel import make_block_slices
from laa3d_devkit.utils.typing import BoolArray, FloatArray, IntArray

# mmdetection3d's two bbox_cam3d conventions: the indices of length, width and height, and the sign of the yaw.
_CAM3D_CONVENTIONS = (([3, 5, 4], 1), ([4, 3, 5], -1))
_MAX_CAM3D_SAMPLES = 2000
_UNCLIPPED_SIZE_PX = 10**5  # replaces an unknown image size


class _Image(document.CocoImage, kw_only=True):
    file_name: str
    K: list[list[float]] | None = None
    cam_intrinsic: list[list[float]] | None = None


class _Annotation(document.CocoAnnotation):
    bbox: Vector4 | None = None
    iscrowd: int | bool = 0
    center: Vector3 | None = None
    size: Vector3 | None = None
    rotation: Vector4 | None = None
    bbox_cam3d: tuple[float, float, float, float, float, float, float] | None = None
    center2d: list[float] | None = None

    @property
    def is_ignored(self) -> bool:
        return bool(self.iscrowd)


class _Document(JsonRecord):
    images: list[_Image]
    annotations: list[_Annotation]
    categories: list[document.CocoCategory]
    annotations_outside_image: list[_Annotation] = []  # noqa: RUF012


def _extract_intrinsics(images: Sequence[_Image], locate_row: RowLocator) -> FloatArray:
    K = np.full((len(images), 3, 3), np.nan)
    for row, image in enumerate(images):
        if matrix := image.K or image.cam_intrinsic:
            if len(matrix) < 3 or min(map(len, matrix)) < 3:
                raise LAA3DError(f"{locate_row(row)}: the intrinsic matrix is {matrix}, but must be 3x3 or 4x4.")
            K[row] = [line[:3] for line in matrix[:3]]
    return K


def _extract_box_columns(
    annotations: Sequence[_Annotation], K: FloatArray, size_px: IntArray, locate_row: RowLocator
) -> dict[str, FloatArray]:
    center, size = extract_numbers(annotations, "center", 3), extract_numbers(annotations, "size", 3)
    rotation = normalize_quaternions(extract_numbers(annotations, "rotation", 4), locate_row, "rotation")
    box2d = xywh_to_box2d(extract_numbers(annotations, "bbox", 4))
    rows = np.flatnonzero(np.isnan(center[:, 0]))
    cam3d_annotations = [annotations[row] for row in rows.tolist()]
    cam3d = extract_numbers(cam3d_annotations, "bbox_cam3d", 7)
    if len(rows) == len(annotations) and np.isnan(cam3d[:, 0]).all():
        return {"center": center, "size": size, "rotation": rotation, "box2d": box2d}
    if (row := find_first_true(np.isnan(cam3d[:, 0]))) is not None:
        raise LAA3DError(
            f"{locate_row(int(rows[row]))}: it is 2D alone, unlike the other boxes, and a 2D box does not "
            "tell an object's range, size or rotation. "
            "Give it center, size and rotation, as `laa3d export coco` does, or mmdetection3d's bbox_cam3d."
        )
    if len(rows):
        center[rows] = _compute_cam3d_centers(cam3d_annotations, cam3d, K[rows])
        size[rows], rotation[rows] = _compute_cam3d_shapes(
            cam3d, center[rows], box2d[rows], K[rows], size_px[rows], locate_row(int(rows[0]))
        )
    return {"center": center, "size": size, "rotation": rotation, "box2d": box2d}


def _compute_cam3d_centers(annotations: Sequence[_Annotation], cam3d: FloatArray, K: FloatArray) -> FloatArray:
    """Prefer `center2d` (u, v, depth), which includes KITTI's full camera offset; `bbox_cam3d` has only its x."""
    u, v, z = np.array(
        [annotation.center2d if len(annotation.center2d or ()) == 3 else [np.nan] * 3 for annotation in annotations]
    ).T
    center = np.stack([(u - K[:, 0, 2]) / K[:, 0, 0] * z, (v - K[:, 1, 2]) / K[:, 1, 1] * z, z], axis=1)
    return np.where(np.abs(center - cam3d[:, :3]).max(axis=1, keepdims=True) < 0.1, center, cam3d[:, :3])


def _compute_cam3d_shapes(
    cam3d: FloatArray, center: FloatArray, box2d: FloatArray, K: FloatArray, size_px: IntArray, location: str
) -> tuple[FloatArray, FloatArray]:
    """Return sizes and rotations in the convention whose projections best match `box2d`. `location` prefixes errors."""
    candidates = [
        (cam3d[:, order], yaw_pitch_roll_deg_to_quaternion((sign * np.degrees(cam3d[:, 6:]) + 90) * [1, 0, 0]))
        for order, sign in _CAM3D_CONVENTIONS
    ]
    usable = np.flatnonzero(np.isfinite(np.hstack([cam3d, box2d])).all(axis=1) & (K[:, 0, 0] > 0))
    if not len(usable):
        raise LAA3DError(
            f"{location}: bbox_cam3d has two conventions for its sizes and yaw, which only bbox and the camera "
            "distinguish. Add bbox and cam_intrinsic, or give center, size and rotation."
        )
    rows = usable[:: len(usable) // _MAX_CAM3D_SAMPLES + 1]
    size_px = np.where(size_px > 0, size_px, _UNCLIPPED_SIZE_PX)
    camera = make_camera_batch(K[rows], size_px[rows])

    def compute_total_iou(candidate: tuple[FloatArray, FloatArray]) -> float:
        boxes = Boxes.unchecked(center=center[rows], size=candidate[0][rows], rotation=candidate[1][rows])
        return float(iou_2d(boxes.box2d(camera), box2d[rows]).sum())

    return max(candidates, key=compute_total_iou)


def _select_objects(content: _Document) -> list[_Annotation]:
    """Return the annotations. A crowd region without a 3D box is kept only among other 2D boxes."""
    annotations = [*content.annotations, *content.annotations_outside_image]
    if not _has_3d(annotations) and not all(annotation.iscrowd for annotation in annotations):
        return annotations
    return [annotation for annotation in annotations if not annotation.iscrowd or _has_3d([annotation])]


def _has_3d(annotations: Sequence[_Annotation]) -> bool:
    return any(annotation.center or annotation.bbox_cam3d for annotation in annotations)


_DIALECT = document.Dialect(
    "annotations", _Document, _Annotation, "file_name", _select_objects, _extract_intrinsics, _extract_box_columns
)


def read_labels(source: Path, image_size: ImageSize | None = None) -> Labels:
    """Read a JSON file with 2D or 3D boxes, or a directory of them."""
    return document.read_labels(source, _DIALECT, image_size)


def read_results(source: Path, selection: Selection) -> Results:
    """Read a JSON list of results with 3D fields."""
    return document.read_results(source, _DIALECT, selection)


def read_results2d(source: Path, selection: Selection) -> Results2D:
    """Read the `bbox` of a JSON list of results. If one has none, the 3D boxes are projected."""
    records = document.read_result_records(source, _DIALECT, selection)
    xywh = extract_numbers(records.annotations, "bbox", 4)
    if np.isnan(xywh).any() and _has_3d(records.annotations):
        return project_results(read_results(source, selection))
    return build_results2d(
        selection,
        str(records.path),
        records.format_location,
        records.frames,
        box2d=np.hstack([xywh[:, :2], xywh[:, :2] + xywh[:, 2:]]),
        category=records.category,
        score=None if records.score is None else to_numpy(to_arrow(records.score)),
        track_id=records.track_id,
    )


class _KeypointFormatter:
    """The keypoint names of each class and the keypoint positions of each aircraft type."""

    def __init__(self, export: ExportContext) -> None:
        self._export, store = export, export.store
        self._points = [dict(pairs or ()) for pairs in store.get_column("aircraft_type", "keypoints")]
        classes = store.get_column("aircraft_type", "category")
        self.names = [
            list(dict.fromkeys(name for row in np.flatnonzero(classes == category_index) for name in self._points[row]))
            for category_index in range(store.row_counts["category"])
        ]

    def format_fields(self, rows: IntArray) -> Arrow:
        """Format `keypoints` and `num_keypoints` of the boxes `rows`. Visibility is 2 inside the image, else 0."""
        export, classes = self._export, self._export.get_box_column("category", rows)
        nominal = np.vstack([export.store.get_column("aircraft_type", "size"), np.full(3, np.nan)])
        strings, order = [], np.argsort(classes, kind="stable")
        for category in np.unique(classes):
            class_rows, names = rows[classes == category], self.names[category]
            boxes = export.get_boxes(class_rows)
            types = export.get_box_column("aircraft_type", class_rows)
            camera = export.get_box_cameras(class_rows)
            scale = np.nan_to_num(boxes.size / nominal[types], nan=1)
            visible_count = np.zeros(len(class_rows), int)
            fragments = []
            for name in names:
                body = np.array([points.get(name, [np.nan] * 3) for points in self._points])[types] * scale
                point = rotations.rotate(boxes.rotation, body) + boxes.center
                is_visible = camera.sees(point)
                fragments += [
                    ",",
                    format_decimals(np.where(is_visible[:, None], camera.project(point), 0), PIXEL_PRECISION),
                    ",",
                    2 * is_visible,
                ]
                visible_count += is_visible
            strings.append(concat_strings("[", fragments[1:], '],"num_keypoints":', visible_count))
        return take_rows(pa.concat_arrays(strings), np.argsort(order))


def write_export(export: ExportContext) -> None:
    """Write `annotations/<split>.json`, with file names relative to the export directory."""
    store = export.store
    cameras = None if store.is_2d and not store.has_camera()[export.frames].all() else export.cameras
    image_ids, category_ids = get_export_ids(store, "frame")[export.frames], get_export_ids(store, "category")
    annotation_ids = get_annotation_ids(store, export.boxes)
    paths, keypoints = make_image_paths(export), _KeypointFormatter(export)
    box2d = np.concatenate(
        [export.get_box2d(rows).astype(np.float32) for rows in make_block_slices(len(export.boxes), 1 << 16)]
    )
    is_inside: BoolArray = ~np.isnan(box2d[:, 0])

    def format_images(frames: IntArray) -> Fragment:
        camera = None if cameras is None else cameras.take(frames)
        return format_json_objects(
            id=image_ids[frames],
            file_name=format_json_strings(paths.take(frames)),
            width=export.image_sizes[frames, 0],
            height=export.image_sizes[frames, 1],
            **document.format_frame_fields(export, frames),
            K=None if camera is None else format_json_arrays(camera.K, METER_PRECISION),
            distortion=None
            if camera is None or camera.distortion is None
            else format_json_arrays(np.broadcast_to(camera.distortion, (len(frames), 5)), ROTATION_PRECISION),
        )

    def format_annotations(rows: IntArray) -> Fragment:
        boxes, bounds = None if store.is_2d else export.get_boxes(rows), np.nan_to_num(box2d[rows].astype(np.float64))
        bounds[:, 2:] = np.where(
            is_inside[rows, None], np.maximum(bounds[:, 2:] - bounds[:, :2], 10.0**-PIXEL_PRECISION), 0
        )
        return format_json_objects(
            id=annotation_ids[rows],
            image_id=image_ids[export.box_frame_indices[rows]],
            category_id=category_ids[export.get_box_column("category", rows)],
            bbox=format_json_arrays(bounds, PIXEL_PRECISION),
            area=format_decimals(bounds[:, 2] * bounds[:, 3], PIXEL_PRECISION),
            iscrowd=export.ignored[rows].astype(np.int64),
            center=None if boxes is None else format_json_arrays(boxes.center, METER_PRECISION),
            size=None if boxes is None else format_json_arrays(boxes.size, METER_PRECISION),
            rotation=None if boxes is None else format_json_arrays(boxes.rotation, ROTATION_PRECISION),
            **document.format_identity_fields(export, rows),
            keypoints=keypoints.format_fields(rows) if any(keypoints.names) and not store.is_2d else None,
        )

    categories: list[dict[str, Any]] = [
        category | ({"keypoints": points, "skeleton": []} if points else {})
        for category, points in zip(document.get_categories(store), keypoints.names, strict=True)
    ]
    for split, frames in export.splits.items():
        rows = export.get_box_indices(frames)[0]
        document.write_document(
            export.directory / _DIALECT.directory / f"{split}.json",
            {"info": {"description": f"{store.root.name}, {split}"}, "licenses": [], "categories": categories},
            images=(frames, format_images),
            annotations=(rows[is_inside[rows]], format_annotations),
            annotations_outside_image=(rows[~is_inside[rows]], format_annotations),
        )
    export.export_images(paths)
    export.warn_count(
        (~is_inside).sum(), "COCO's loaders will not see {} outside the image, under annotations_outside_image."
    )
    if not store.is_2d:
        export.report_unknown_rotations()
    sidecar.write_sidecar(export, image_ids, numbered="frame")
