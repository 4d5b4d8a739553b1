"""The settings with which MonoDETR's `KITTI_Dataset` loads the boxes of a KITTI export."""

from __future__ import annotations

import math

import numpy as np

from laa3d_devkit.formats.common.result_builder import name_to_token
from laa3d_devkit.formats.export.context import ExportContext

_STRIDE_PX = 32
_DEFAULT_MAX_OBJECTS, _DEFAULT_THRESHOLD_M = 50, 65


def describe_settings(export: ExportContext) -> str:
    """Return a notice that lists the values to set in MonoDETR's configuration and loader."""
    cameras, names = export.cameras, [name_to_token(name) for name in export.store.categories]
    # The loader scales each image to the width of `resolution` and crops the height.
    width_px = math.ceil(np.max(cameras.width) / _STRIDE_PX) * _STRIDE_PX
    height_px = math.ceil(np.max(cameras.height * width_px / cameras.width) / _STRIDE_PX) * _STRIDE_PX
    class_ids = {name: index for index, name in enumerate(names)}
    max_objects = max(_DEFAULT_MAX_OBJECTS, int(np.diff(export.box_offsets).max()))
    threshold_m = math.ceil(export.get_box_column("center")[:, 2].max(initial=_DEFAULT_THRESHOLD_M - 1)) + 1
    return (
        f"For MonoDETR to load every box whose center is in the image, set in its configuration writelist: {names}, "
        f"clip_2d: True and num_classes: {len(names)}; and in kitti_dataset.py resolution = "
        f"np.array([{width_px}, {height_px}]), class_name = {names}, cls2id = {class_ids}, cls_mean_size = "
        f"np.zeros(({len(names)}, 3)), max_objs = {max_objects} and threshold = {threshold_m}. There, also remove the "
        "conditions on level_str, pos[-1] < 2 and trucation."
    )
