"""Build the layers of one frame from the results of several methods."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from laa3d_devkit.dataset import BaseDataset
from laa3d_devkit.errors import LAA3DError
from laa3d_devkit.geometry import Box, Boxes
from laa3d_devkit.render.frames.layer_builder import LayerBuilder
from laa3d_devkit.render.overlay.colors import PALETTE
from laa3d_devkit.render.overlay.layers import RESULT, Layer
from laa3d_devkit.tables.query.sample import Sample
from laa3d_devkit.tables.results import Results

_METHOD_COLORS = (RESULT.color, PALETTE[4], PALETTE[9], PALETTE[1])  # pink, yellow, blue and orange


def is_method_mapping(results: Any) -> bool:
    """Return whether `results` maps method names to results, and not frame tokens to boxes or names to columns."""
    if not isinstance(results, Mapping):
        return False
    items = [(name, value) for name, value in results.items() if not (isinstance(value, list) and not value)]
    return bool(items) and all(isinstance(name, str) and _is_method_result(name, value) for name, value in items)


def _is_method_result(name: str, value: Any) -> bool:
    if isinstance(value, Boxes | Box):
        return "/" not in name  # every frame token has one
    is_row_list = isinstance(value, list) and isinstance(value[0], Mapping)
    return is_row_list or isinstance(value, str | os.PathLike | Results | Mapping) or hasattr(value, "columns")


def build_method_layers(
    dataset: BaseDataset, sample: Sample, results_by_method: Mapping[str, Any], **options: Any
) -> list[Layer]:
    """Return the ground truth of `sample` and a layer per method. `options` are those of `LayerBuilder`."""
    if len(results_by_method) > len(_METHOD_COLORS):
        raise LAA3DError(f"A frame shows at most {len(_METHOD_COLORS)} methods, got {len(results_by_method)}.")
    if options.get("color_by", "source") != "source":
        raise LAA3DError("Named methods are colored by method. Omit color_by (--color-by), or draw one result.")
    method_layers = []
    for (name, results), color in zip(results_by_method.items(), _METHOD_COLORS, strict=False):
        results = results.batch if isinstance(results, Box) else results
        *gt_layers, layer = LayerBuilder(dataset, np.array([sample.row]), results, **options).build_layers(sample)
        style = replace(layer.style, name=name + layer.style.name.removeprefix(RESULT.name), color=color)
        # The name in each label makes the methods distinguishable without color.
        labels = [f"{name}: {layer.label(row)}" for row in range(len(layer.boxes))]
        method_layers.append(Layer(layer.boxes, style, labels))
    return [*gt_layers, *method_layers]
