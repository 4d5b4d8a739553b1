"""Write results as a nuScenes detection or tracking submission."""

from __future__ import annotations

from pathlib import Path

from laa3d_devkit.formats.common.ids import get_frame_ids
from laa3d_devkit.formats.export.result_context import RESULT_PRECISION, ResultExport
from laa3d_devkit.formats.export.serialization import (
    concat_strings,
    encode_json,
    format_json_arrays,
    format_json_objects,
    format_json_strings,
    format_zero_padded,
    slice_bytes,
)
from laa3d_devkit.formats.nuscenes.writer import get_camera_poses

_META = {"use_camera": True, **dict.fromkeys(("use_lidar", "use_radar", "use_map", "use_external"), False)}


def write_results(export: ResultExport, path: Path) -> None:
    """Write a submission with an entry for every selected frame to `path`. Tracks get the fields of both tasks."""
    results, frame_ids = export.results, get_frame_ids(export.results.store)
    world_T_body = get_camera_poses(results.store, results.frame_indices) @ results.boxes.pose
    names, scores = format_json_strings(export.get_category_names()), export.format_scores()
    tracking_fields = (
        {}
        if results.track_id is None
        else {
            "tracking_id": ['"', export.compute_track_numbers(), '"'],
            "tracking_name": names,
            "tracking_score": scores,
        }
    )
    records = format_json_objects(
        sample_token=['"', format_zero_padded(frame_ids[results.frame_indices], 32), '"'],
        translation=format_json_arrays(world_T_body.translation, RESULT_PRECISION),
        size=format_json_arrays(results.boxes.size[:, [1, 0, 2]], RESULT_PRECISION),
        rotation=format_json_arrays(world_T_body.rotation, RESULT_PRECISION),
        velocity="[0.0,0.0]",
        detection_name=names,
        detection_score=scores,
        attribute_name='""',
        **tracking_fields,
    )
    frame_records = slice_bytes(concat_strings(",", records), export.box_offsets)
    with path.open("wb") as file:
        file.write(b'{"meta":%s,"results":{' % encode_json(_META))
        for index, (frame_id, content) in enumerate(zip(frame_ids[export.frames].tolist(), frame_records, strict=True)):
            file.write(b'%s\n"%032d":[%s]' % (b","[:index], frame_id, content[1:]))
        file.write(b"\n}}\n")
