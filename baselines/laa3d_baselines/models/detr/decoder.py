"""Decode the last layer's predictions into boxes. One-to-one matching makes NMS unnecessary."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from laa3d_baselines.models.common.pose_coding import decode_poses
from laa3d_baselines.models.common.postprocessing import MAX_BOXES_PER_IMAGE, is_in_image, select_top_k
from laa3d_baselines.models.detr.heads import QueryPredictions, decode_angles
from laa3d_devkit import Boxes, Camera
from laa3d_devkit.geometry import yaw_pitch_roll_deg_to_quaternion


def decode_predictions(
    predictions: QueryPredictions, categories: Sequence[str], cameras: Sequence[Camera], min_score: float
) -> list[Boxes]:
    """Return the boxes of each image. The score is the class probability, discounted by the depth uncertainty."""
    probability, category = predictions["logits"].sigmoid().max(-1)
    outputs = {name: predictions[name] for name in ("center_px", "log_depth", "log_size")} | {
        "score": probability * (-predictions["log_scale"].exp()).exp() * is_in_image(predictions["box_px"], cameras),
        "category": category,
        "angles_deg": decode_angles(predictions["angle_logits"], predictions["angle_residuals_rad"]).rad2deg(),
    }
    class_names, detections = np.array(categories, object), []
    for rows, camera in zip(select_top_k(outputs, MAX_BOXES_PER_IMAGE, min_score), cameras, strict=True):
        ray_R_body = yaw_pitch_roll_deg_to_quaternion(rows["angles_deg"])
        boxes = decode_poses(rows["center_px"], rows["log_depth"], rows["log_size"], ray_R_body, camera)
        detections.append(boxes.replace(category=class_names[rows["category"].astype(int)], score=rows["score"]))
    return detections
