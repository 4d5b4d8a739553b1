"""The equivalents of nuscenes-devkit's attribute names, for the message of an `AttributeError`."""

from __future__ import annotations

from collections.abc import Mapping

DATASET_EQUIVALENTS = {
    **dict.fromkeys(("scene", "log"), "sequence"),
    **dict.fromkeys(("sample", "sample_data"), "frame"),
    "sample_annotation": "annotation",
    "calibrated_sensor": "frame[i].camera",
    "ego_pose": "frame[i].world_T_camera",
    "visibility": "annotation[i].visibility",
    "attribute": "list_attributes()",
    "dataroot": "image_root",
    "table_root": "root",
    "get_sample_data": "get_frame_data(token)",
    "get_sample_data_path": "get_sample(token).path",
    "list_scenes": "list_sequences()",
    "list_sample": "list_frame(token)",
    **dict.fromkeys(("render_sample", "render_sample_data", "explorer"), "render_frame(token)"),
    **dict.fromkeys(("render_scene", "render_scene_channel"), "render_sequence(name)"),
    "colormap": "get_color(category)",
}
BOX_EQUIVALENTS = {
    "wlh": "size[..., [1, 0, 2]], since size is length, width, height",
    **dict.fromkeys(("name", "label"), "category"),
    "velocity": "ds.box_velocity(token)",
    "translate": "transform(Transform(translation=x))",
    "rotate": "transform(Transform(q.elements))",
    "copy": "replace(), or the same object, which is immutable",
    "bottom_corners": "corners()[..., [2, 3, 7, 6], :]",
    **dict.fromkeys(("render", "render_cv2"), "laa3d_devkit.render.draw_boxes(image, camera, boxes)"),
}
FIELD_EQUIVALENTS = {
    "scene_token": "sequence",
    "sample_token": "frame",
    "instance_token": "instance",
    **dict.fromkeys(("category_name", "category_token"), "category"),
    "visibility_token": "visibility",
    "anns": "annotations",
    "translation": "center",
    "filename": "image",
    "is_key_frame": "labelled",
    "ego_pose_token": "world_T_camera",
    **dict.fromkeys(("calibrated_sensor_token", "camera_intrinsic"), "camera"),
    "nbr_samples": "frame_count",
    "nbr_annotations": "annotation_count",
    "first_sample_token": "first_frame",
    "last_sample_token": "last_frame",
    "first_annotation_token": "first_annotation",
    "last_annotation_token": "last_annotation",
}


def format_equivalent(name: str, equivalents: Mapping[str, str]) -> str:
    """Return a sentence with the entry of `equivalents` for the nuScenes name `name`; empty if there is none."""
    return f"That is nuScenes' name. Use {equivalents[name]}." if name in equivalents else ""


def make_attribute_error(instance: object, name: str, equivalents: Mapping[str, str]) -> AttributeError:
    """Return the error for the missing attribute `name` of `instance`, with its entry of `equivalents` if any."""
    message = f"{type(instance).__name__!r} object has no attribute {name!r}"
    hint = format_equivalent(name, equivalents)
    return AttributeError(f"{message}. {hint}" if hint else message)
