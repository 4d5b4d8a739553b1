"""Write one BOP scene for each sequence in each split."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from laa3d_devkit.formats.bop.models import MM_PER_M, get_dataset_models, write_models
from laa3d_devkit.formats.common import ids
from laa3d_devkit.formats.export import sidecar
from laa3d_devkit.formats.export.context import ExportContext
from laa3d_devkit.formats.export.serialization import (
    METER_PRECISION,
    PIXEL_PRECISION,
    ROTATION_PRECISION,
    Fragment,
    concat_strings,
    encode_json,
    format_decimals,
    format_json_arrays,
    format_json_objects,
    format_zero_padded,
    select_fragments,
    slice_bytes,
    write_json_list_file,
)
from laa3d_devkit.geometry import Transform, quaternion_to_matrix
from laa3d_devkit.tables.arrow import take_rows
from laa3d_devkit.utils.text import format_list, show_progress
from laa3d_devkit.utils.typing import IntArray

_MILLIMETER_PRECISION = 3
_FILES = ("scene_camera.json", "scene_gt.json", "scene_gt_info.json")


def _format_scene_objects(images: IntArray, values: Fragment, scene_edges: IntArray) -> list[bytes]:
    return [b"{%s\n}\n" % text[1:] for text in slice_bytes(concat_strings(',\n"', images, '":', values), scene_edges)]


def _format_lists(records: Fragment, edges: IntArray) -> Fragment:
    return ["[", pc.binary_join(pa.ListArray.from_arrays(edges.astype(np.int32), concat_strings(records)), ","), "]"]


def _format_pose(pose: Transform, name: str) -> dict[str, Fragment]:
    R = quaternion_to_matrix(pose.rotation).reshape(-1, 9)
    return {
        f"cam_R_{name}": format_json_arrays(R, ROTATION_PRECISION),
        f"cam_t_{name}": format_json_arrays(pose.translation * MM_PER_M, _MILLIMETER_PRECISION),
    }


def write_export(export: ExportContext) -> None:
    """Write `<split>/<scene>/`, `models/` and a list of targets for each split."""
    (models, model_rows), keys = get_dataset_models(export.store), ids.get_frame_keys(export.store)[export.frames]
    scene_ids, image_ids, model, K = keys >> 32, keys & 0xFFFFFFFF, model_rows[export.boxes], export.cameras.K
    world_T_camera, box2d = export.get_frame_column("world_T_camera"), export.get_box2d()
    write_models(export, models, np.unique(model))

    def format_scene_files(frames: IntArray, scene_edges: IntArray) -> Iterator[tuple[bytes, ...]]:
        rows, edges = export.get_box_indices(frames)
        camera = {"cam_K": format_json_arrays(K[frames].reshape(-1, 9), METER_PRECISION), "depth_scale": "1.0"}
        posed_camera = format_json_objects(
            **camera, **_format_pose(Transform.from_vector(world_T_camera[frames]).inverse(), "w2c")
        )
        pose = export.get_boxes(rows).pose @ Transform(translation=models.origin_m[model[rows]])
        bbox = format_json_arrays(np.hstack([box2d[rows, :2], box2d[rows, 2:] - box2d[rows, :2]]), PIXEL_PRECISION)
        gt_infos = format_json_objects(
            bbox_obj=bbox,
            bbox_visib=bbox,
            **dict.fromkeys(("px_count_all", "px_count_valid", "px_count_visib"), "-1"),
            visib_fract=format_decimals(
                np.nan_to_num(export.get_box_column("visibility", rows), nan=1) * ~np.isnan(box2d[rows, 0]), 4
            ),
        )
        cameras = select_fragments(np.isnan(world_T_camera[frames, 0]), format_json_objects(**camera), posed_camera)
        ground_truth = format_json_objects(obj_id=models.ids[model[rows]], **_format_pose(pose, "m2c"))
        values = cameras, _format_lists(ground_truth, edges), _format_lists(gt_infos, edges)
        return zip(*(_format_scene_objects(image_ids[frames], value, scene_edges) for value in values), strict=True)

    def write_targets(split: str, rows: IntArray) -> None:
        pairs, counts = np.unique(export.box_frame_indices[rows] * len(models.ids) + model[rows], return_counts=True)
        frame, row = np.divmod(pairs, max(len(models.ids), 1))
        targets = {"scene_id": scene_ids[frame], "im_id": image_ids[frame], "obj_id": models.ids[row]}
        write_json_list_file(
            export.directory / f"{split}_targets_bop19.json",
            len(pairs),
            lambda part: format_json_objects(
                **{name: column[part] for name, column in targets.items()}, inst_count=counts[part]
            ),
        )

    for split, split_frames in export.splits.items():
        for frames, edges in show_progress(export.make_sequence_blocks(split_frames), split, unit="block"):
            for scene_id, files in zip(scene_ids[frames[edges[:-1]]], format_scene_files(frames, edges), strict=True):
                export.write_files(f"{split}/{scene_id:06d}", _FILES, files)
        paths = concat_strings(
            f"{split}/",
            format_zero_padded(scene_ids[split_frames], 6),
            "/rgb/",
            format_zero_padded(image_ids[split_frames], 6),
            take_rows(export.image_suffixes, split_frames),
        )
        export.export_images(paths, split_frames)
        write_targets(split, export.get_box_indices(split_frames)[0])
    _write_dataset_camera(export)
    _report_toolkit_settings(export, models.ids[np.unique(model)])
    export.report_unknown_rotations()
    export.report_distortion()
    sidecar.write_sidecar(export, keys, numbered="sequence")


def _write_dataset_camera(export: ExportContext) -> None:
    """Write the first frame's camera as `camera.json`, which the toolkit's rendering scripts read."""
    camera = export.cameras.take(np.arange(1))
    intrinsics = {name: float(np.ravel(getattr(camera, name))[0]) for name in ("fx", "fy", "cx", "cy")}
    size_px = {name: int(np.ravel(getattr(camera, name))[0]) for name in ("width", "height")}
    export.write_files("", ["camera.json"], [encode_json(intrinsics | size_px | {"depth_scale": 1.0})])


def _report_toolkit_settings(export: ExportContext, obj_ids: IntArray) -> None:
    """Add the entries that the toolkit needs for a dataset that it does not know."""
    suffixes = format_list(export.image_suffixes.unique().to_pylist())
    export.notes.append(
        "For the BOP toolkit, add this directory's name to bop_toolkit_lib/dataset_params.py: in get_model_params "
        f"with the object ids {format_list(obj_ids)} and no symmetric objects; in get_split_params with its scene_ids, "
        f"im_size (see camera.json) and rgb_ext {suffixes}. Pass --targets_filename <split>_targets_bop19.json. "
        "VSD needs depth images, which are not written: use MSSD, MSPD, ADD or ADI."
    )
