"""Geometry for the labeling page, which receives lines in pixels and meters and only draws them."""

from __future__ import annotations

from typing import Any

import numpy as np

from laa3d_devkit.errors import MissingFieldError
from laa3d_devkit.geometry import CORNER_SIGNS, EDGES, LEVEL, Camera, Transform, yaw_pitch_roll_deg_to_quaternion
from laa3d_devkit.geometry.rotations import rotate, xyz_rad_to_quaternion
from laa3d_devkit.geometry.vectors import norm
from laa3d_devkit.labeling.actions import ActionContext
from laa3d_devkit.labeling.editing.sequence_buffer import SequenceBuffer, index_by_key, labels_to_boxes
from laa3d_devkit.labeling.editing.type_catalog import AircraftTypeCatalog, UnitShape
from laa3d_devkit.labeling.editing.view_axes import compute_top_view_axes
from laa3d_devkit.render.overlay.wireframe import (
    clip_edges,
    compute_box_edges,
    compute_frustum_planes,
    compute_heading_markers,
    split_edges,
)
from laa3d_devkit.tables.storage.edits import AnnotationEdit
from laa3d_devkit.utils.typing import FloatArray, IntArray

Json = dict[str, Any]

_EDGE_AXIS = np.append(np.abs(np.diff(CORNER_SIGNS[EDGES], axis=1))[:, 0].argmax(axis=1), 0)  # plus the heading marker
_SEGMENT_LENGTH_PX = 12
_TRAIL_RADIUS_FRAMES = 100
_MAX_PRELABELS = 30
_MAX_FACES = 6000
_LIGHT_DIRECTION = np.array([-0.35, -0.75, -0.56])


def build_frame_drawing(context: ActionContext, frame_index: int, key: str | None) -> Json:
    """Return the image and top-view lines of `frame_index` in `context`, with the details of the track `key`."""
    buffer, labels = context.buffer, context.buffer.get_labels(frame_index)
    drawing: Json = {
        "frame": buffer.numbers[frame_index],
        "labelled": labels is not None,
        "boxes": [],
        "fit": context.fit,
    }
    try:
        camera = buffer.get_camera(frame_index)
    except MissingFieldError:
        return drawing | {"camera": None}
    axes, label_by_key = compute_top_view_axes(buffer, frame_index), index_by_key(labels)
    entries: list[tuple[AnnotationEdit, Json]] = [
        (label, {"key": name, "kind": "label"}) for name, label in label_by_key.items()
    ]
    if (
        key is not None
        and key not in label_by_key
        and (ghost := buffer.find_nearest_label(frame_index, key)) is not None
    ):
        entries.append((ghost, {"key": key, "kind": "ghost"}))
    prelabels = sorted(context.prelabels.list_in_frame(buffer, frame_index).items(), key=lambda item: -item[1][1])[
        :_MAX_PRELABELS
    ]
    covered_indices = context.prelabels.list_covered(buffer, frame_index) if prelabels else set()
    for index, (label, score) in prelabels:
        if all(label.center != accepted.center for accepted in label_by_key.values()):
            entries.append(
                (label, {"kind": "prelabel", "index": index, "score": score, "covered": index in covered_indices})
            )
    for (label, entry), lines in zip(
        entries, _build_box_lines([label for label, _ in entries], camera, axes), strict=True
    ):
        entry |= lines | {name: getattr(label, name) for name in ("category", "track_id", "aircraft_type", "keyframe")}
        if key is not None and entry.get("key") == key:
            entry |= _build_details(label, context.catalog.get_shape(label.aircraft_type), camera, axes)
            entry["trail"] = _build_trail(buffer, frame_index, key, axes)
    size = [int(camera.width), int(camera.height)]
    fov_edges = camera.rays([[0, camera.cy], [camera.width, camera.cy]]) @ axes[:2].T
    return drawing | {"boxes": [entry for _, entry in entries], "camera": {"sides": fov_edges.tolist(), "size": size}}


def _to_rounded_list(values: FloatArray, decimals: int = 2) -> Any:
    return np.round(values, decimals).tolist()


def _project_lines(lines_cam: FloatArray, camera: Camera) -> tuple[FloatArray, IntArray]:
    """Return the visible segments (S, 4) of `lines_cam` (L, 2, 3), and the line index of each."""
    keep_mask, plane = clip_edges(lines_cam, compute_frustum_planes(camera))
    segments_px, segment_edges = split_edges(plane, np.zeros(len(plane), bool), camera, _SEGMENT_LENGTH_PX)
    return segments_px.reshape(-1, 4), np.flatnonzero(keep_mask)[segment_edges]


def _build_box_lines(labels: list[AnnotationEdit], camera: Camera, axes: FloatArray) -> list[Json]:
    """Return each label's edges as rows of x1, y1, x2, y2, body axis index and hidden flag."""
    if not labels:
        return []
    boxes = labels_to_boxes(labels)
    corners = boxes.corners()
    edges_cam, box_indices, hidden, is_heading_marker = compute_box_edges(
        corners, compute_heading_markers(corners), boxes.has_rotation
    )
    axis = _EDGE_AXIS[np.where(is_heading_marker, -1, np.arange(len(box_indices)) % len(EDGES))]
    segments_px, edge = _project_lines(edges_cam, camera)
    image_lines = np.column_stack([segments_px, axis[edge], hidden[edge]])
    top_lines = np.column_stack([(edges_cam @ axes[:2].T).reshape(-1, 4), axis, 0 * axis])
    return [
        {
            "edges": _to_rounded_list(image_lines[box_indices[edge] == row]),
            "bounds": None if np.isnan(bounds[0]) else _to_rounded_list(bounds),
            "top": {
                "edges": _to_rounded_list(top_lines[box_indices == row], 3),
                "center": (axes[:2] @ boxes.center[row]).tolist(),
            },
        }
        for row, bounds in enumerate(boxes.box2d(camera))
    ]


def _build_details(label: AnnotationEdit, shape: UnitShape, camera: Camera, axes: FloatArray) -> Json:
    box = labels_to_boxes([label])[0]
    pose = Transform(label.rotation or LEVEL, label.center)
    size = np.array(label.size)
    details: Json = {"center": label.center, "size": label.size, "range_m": box.range_m, "keypoints": {}}
    if not box.has_rotation:
        return details | {"angles_deg": None}
    pixels = camera.project(pose.apply(np.array(list(shape.keypoints.values())) * size))
    in_front = {
        name: _to_rounded_list(px) for name, px in zip(shape.keypoints, pixels, strict=True) if not np.isnan(px[0])
    }
    details |= {"angles_deg": box.yaw_pitch_roll_deg.tolist(), "keypoints": in_front}
    if shape.outline is not None:
        viewpoints = pose.inverse().apply([(0, 0, 0), box.center + 1e6 * axes[2]]) / size
        image_lines, top_lines = (pose.apply(shape.outline.compute_lines(viewpoint) * size) for viewpoint in viewpoints)
        details |= {
            "model": _to_rounded_list(_project_lines(image_lines, camera)[0]),
            "model_top": _to_rounded_list((top_lines @ axes[:2].T).reshape(-1, 4), 3),
        }
    return details


def _build_trail(buffer: SequenceBuffer, frame_index: int, key: str, axes: FloatArray) -> Any:
    """Return the top-view position and keyframe flag of the track `key` in the surrounding frames."""
    frame_indices = (
        range(frame_index - _TRAIL_RADIUS_FRAMES, frame_index + _TRAIL_RADIUS_FRAMES + 1)
        if not key.startswith("@")
        else ()
    )
    label_by_index = {
        other_index: label for other_index in frame_indices if (label := buffer.get_label(other_index, key)) is not None
    }
    if not label_by_index:
        return []
    centers = buffer.transform_to_frame(
        labels_to_boxes(list(label_by_index.values())), list(label_by_index), frame_index
    ).center
    return _to_rounded_list(
        np.column_stack([centers @ axes[:2].T, [label.keyframe is True for label in label_by_index.values()]]), 3
    )


def build_guide_drawing(catalog: AircraftTypeCatalog, name: str | None, yaw_deg: float, tilt_deg: float) -> Json:
    """Return an orthographic view of the type `name` in `catalog` at `yaw_deg` and `tilt_deg`, in the unit circle."""
    shape, size = catalog.get_shape(name), (name and catalog.get_type(name).size) or (1.0, 1.0, 1.0)
    yaw_rotation = yaw_pitch_roll_deg_to_quaternion((yaw_deg, 0, 0))
    tilt_rotation = xyz_rad_to_quaternion(np.radians([tilt_deg, 0, 0]))
    parts = [CORNER_SIGNS / 2] if shape.outline is None else [shape.outline.triangles, shape.outline.rims]
    radius_m = max(norm(part * size).max(initial=0) for part in parts)

    def transform_points(points: FloatArray) -> FloatArray:
        return rotate(tilt_rotation, rotate(yaw_rotation, points * size)) / radius_m

    lines = CORNER_SIGNS[EDGES] / 2 if shape.outline is None else shape.outline.rims
    return {
        "keypoints": {key: _to_rounded_list(transform_points(point), 3) for key, point in shape.keypoints.items()},
        "faces": []
        if shape.outline is None
        else _to_rounded_list(_shade_faces(transform_points(shape.outline.triangles)), 3),
        "lines": _to_rounded_list(transform_points(lines)[..., :2].reshape(-1, 4), 3),
    }


def _shade_faces(faces: FloatArray) -> FloatArray:
    """Return the largest `faces` (F, 3, 3), back to front, as rows of the corners' x and y and the brightness."""
    normals = np.cross(faces[:, 1] - faces[:, 0], faces[:, 2] - faces[:, 0])
    face_indices = np.argsort(-np.abs(normals[:, 2]))[:_MAX_FACES]
    face_indices = face_indices[np.argsort(-faces[face_indices, :, 2].mean(axis=1))]
    facing = -np.sign(normals[:, 2]) / np.maximum(norm(normals), 1e-30)  # mesh files may have inconsistent winding
    return np.column_stack([faces[..., :2].reshape(-1, 6), normals @ _LIGHT_DIRECTION * facing])[face_indices]
