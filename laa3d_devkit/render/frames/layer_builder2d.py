"""Build the layers of frames whose labels or results are 2D boxes.

The overlay draws, crops and resizes through a camera, so each 2D box is passed to it as a flat rectangle at z = 1.
"""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from laa3d_devkit.dataset import BaseDataset
from laa3d_devkit.errors import LAA3DError, Missing3DError
from laa3d_devkit.geometry import Box, Boxes, Boxes2D, Camera, iou_2d
from laa3d_devkit.render.frames.layer_builder import (
    FALSE_POSITIVE,
    HIT,
    MATCHED_RESULT,
    MISS,
    UNSCORED,
    UNSCORED_RESULT,
    LayerBuilder,
    prefix_labels,
)
from laa3d_devkit.render.frames.results_cache import read_cached_results
from laa3d_devkit.render.overlay.layers import Layer, Style
from laa3d_devkit.tables.results import Results
from laa3d_devkit.tables.results2d import Results2D
from laa3d_devkit.utils.typing import BoolArray, IntArray

if TYPE_CHECKING:
    from laa3d_devkit.tables.query.sample import Sample
    from laa3d_devkit.tables.schema.records import Annotation

MATCH_IOU = 0.5

_NOMINAL_FOCAL_PX = 1000.0
_FLAT_DEPTH = 1e-9
_NO_BOXES = Boxes2D([], category=[], score=[])


def read_drawable_results(dataset: BaseDataset, results: Any, format: str) -> Results | Results2D | None:
    """Read `results`, in `format`, as 3D results of `dataset` if they have 3D boxes, and otherwise as 2D results."""
    if results is None:
        return None
    try:
        return read_cached_results(dataset, results, format)
    except Missing3DError:
        return dataset.read_results2d(results, format)


def create_layer_builder(
    dataset: BaseDataset, frame_indices: IntArray, results: Any = None, *, format: str = "table", **options: Any
) -> LayerBuilder:
    """Return a `LayerBuilder2D` if `dataset` or `results` has only 2D boxes, and otherwise a `LayerBuilder`."""
    if isinstance(results, Boxes | Boxes2D) and len(frame_indices) == 1:
        results = {dataset.selection.store.get_frame_tokens(frame_indices)[0]: results}
    results = read_drawable_results(dataset, results, format)
    if dataset.is_2d or isinstance(results, Results2D):
        return LayerBuilder2D(dataset, frame_indices, results, **options)
    return LayerBuilder(dataset, frame_indices, results, **options)


class LayerBuilder2D(LayerBuilder):
    """Draws the labels as rectangles. 3D results stay wireframes unless they are matched or the lens is not ideal."""

    def __init__(
        self, dataset: BaseDataset, frame_indices: IntArray, results: Results | Results2D | None, **options: Any
    ) -> None:
        store = dataset.selection.store
        if options.get("protocol") is not None:
            raise LAA3DError(
                f"2D boxes match at an IoU of {MATCH_IOU}, without a protocol. Omit protocol (--protocol)."
            )
        has_ideal_lens = not any(
            np.nan_to_num(store.get_column("frame", name)).any() for name in ("distortion", "skew")
        )
        self._is_wireframe = isinstance(results, Results) and has_ideal_lens and options.get("color_by") != "match"
        self._results2d = None if results is None else dataset.read_results2d(results)
        super().__init__(dataset, frame_indices, results if self._is_wireframe else None, **options)

    @property
    def predictions(self) -> Results | Results2D | None:
        """The results that are drawn."""
        return self.results if self._is_wireframe else self._results2d

    def get_drawing_camera(self, sample: Sample, camera: Camera | None, width: int, height: int) -> Camera:
        """Return an ideal camera for the `width` x `height` image of `sample`, whose own is `camera`."""
        return replace(self._get_pinhole(sample), width=width, height=height)

    def _get_pinhole(self, sample: Sample) -> Camera:
        if self._is_wireframe and sample.camera is not None:
            return sample.camera
        return Camera(_NOMINAL_FOCAL_PX, _NOMINAL_FOCAL_PX, 0, 0, 1, 1)

    def _flatten_boxes(self, sample: Sample, boxes: Boxes2D) -> Boxes:
        """Return `boxes` of `sample` as rectangles at z = 1. An infinite `range_std_m` hides the range."""
        camera, boxes = self._get_pinhole(sample), boxes[~np.isnan(boxes.box2d[:, 0])]
        corners = (boxes.box2d.reshape(-1, 2, 2) - (camera.cx, camera.cy)) / (camera.fx, camera.fy)
        return Boxes(
            np.column_stack([corners.mean(axis=1), np.ones(len(boxes))]),
            np.column_stack([np.zeros(len(boxes)), corners[:, 1] - corners[:, 0]]).clip(_FLAT_DEPTH),
            range_std_m=np.inf,
            **{name: column for name, column in vars(boxes).items() if name != "box2d"},
        )

    def get_annotation_box(self, annotation: Annotation) -> Box:
        """Return the flat rectangle of `annotation`."""
        selection = self.dataset.selection
        boxes = selection.store.get_labeled_boxes2d(
            np.array([selection.find_row("annotation", annotation)]), [annotation.token]
        )
        if np.isnan(boxes.box2d).any():
            raise LAA3DError(f"{annotation.token} is outside the image, so it has no 2D box to draw.")
        return self._flatten_boxes(self.dataset.get_sample(annotation.frame), boxes)[0]

    def _get_boxes2d(self, sample: Sample) -> tuple[Boxes2D, Boxes2D]:
        results = _NO_BOXES if self._results2d is None else self._results2d.get_boxes_by_frame_row(sample.row)
        return sample.boxes2d or _NO_BOXES, results[np.asarray(results.score) >= self._min_score]

    def get_boxes(self, sample: Sample) -> tuple[Boxes, Boxes]:
        """Return the ground truth and the predictions of `sample`."""
        gt_boxes, results = (self._flatten_boxes(sample, boxes) for boxes in self._get_boxes2d(sample))
        return gt_boxes, self._get_results(sample) if self._is_wireframe else results

    def build_layers(self, sample: Sample) -> list[Layer]:
        """Return the layers of `sample`: solid ground truth and dashed predictions."""
        if self.color_mode != "match":
            return super().build_layers(sample)
        (gt_boxes, results), ignored = self._get_boxes2d(sample), sample.ignored2d or _NO_BOXES
        is_hit, is_matched = _match_boxes(gt_boxes, results)
        is_unscored = ~is_matched & (_find_crowd_members(results, ignored) | (not sample.labelled))

        def make_layer(boxes: Boxes2D, style: Style) -> Layer:
            return Layer(self._flatten_boxes(sample, boxes), style)

        unscored = [make_layer(ignored, UNSCORED), make_layer(results[is_unscored], UNSCORED_RESULT)]
        return [
            make_layer(gt_boxes[is_hit], HIT),
            make_layer(results[is_matched], MATCHED_RESULT),
            prefix_labels("missed", make_layer(gt_boxes[~is_hit], MISS)),
            prefix_labels("false", make_layer(results[~is_matched & ~is_unscored], FALSE_POSITIVE)),
            *(layer for layer in unscored if len(layer.boxes)),
        ]


def _compare_classes(results: Boxes2D, gt_boxes: Boxes2D) -> BoolArray:
    return np.asarray(results.category)[:, None] == np.asarray(gt_boxes.category)


def _match_boxes(gt_boxes: Boxes2D, results: Boxes2D) -> tuple[BoolArray, BoolArray]:
    """Match by descending score within each class, as COCO does. Return the masks of the matched boxes of both."""
    is_hit, is_matched = np.zeros(len(gt_boxes), bool), np.zeros(len(results), bool)
    iou = np.nan_to_num(iou_2d(results.box2d[:, None], gt_boxes.box2d)) * _compare_classes(results, gt_boxes)
    for row in np.argsort(-np.asarray(results.score), kind="stable"):
        if (available_iou := iou[row] * ~is_hit).max(initial=0) >= MATCH_IOU:
            is_hit[available_iou.argmax()] = is_matched[row] = True
    return is_hit, is_matched


def _find_crowd_members(results: Boxes2D, ignored: Boxes2D) -> BoolArray:
    """Return a mask of the `results` with at least `MATCH_IOU` of their area in an `ignored` box of their class."""
    low, high = results.box2d[:, None, :2], results.box2d[:, None, 2:]
    overlap = (np.minimum(high, ignored.box2d[:, 2:]) - np.maximum(low, ignored.box2d[:, :2])).clip(0).prod(axis=2)
    is_inside = (overlap > 0) & (overlap >= MATCH_IOU * (high - low).prod(axis=2))
    return np.asarray((is_inside & _compare_classes(results, ignored)).any(axis=1))
