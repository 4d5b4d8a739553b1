"""COCO's average precision and recall of 2D boxes, computed by hotcoco."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from laa3d_devkit.dataset import BaseDataset
from laa3d_devkit.errors import LAA3DError
from laa3d_devkit.eval.inputs.result_checks import select_scored_rows
from laa3d_devkit.eval.inputs.scope import Scope, get_scored_frame_mask
from laa3d_devkit.eval.metrics.base import SUMMARY_FILE_NAME
from laa3d_devkit.tables.arrow import remap_codes
from laa3d_devkit.tables.results2d import Results2D
from laa3d_devkit.tables.storage.export_ids import get_export_ids
from laa3d_devkit.utils.atomic import write_file_atomically
from laa3d_devkit.utils.files import resolve_path
from laa3d_devkit.utils.text import format_json, format_suggestion
from laa3d_devkit.utils.text_table import TextTable
from laa3d_devkit.utils.typing import FloatArray, IntArray, PathLike

_ALL = slice(None)
_METRICS: dict[str, tuple[str, str, slice, int, int]] = {
    "ap": ("AP", "precision", _ALL, 0, 2),
    "ap50": ("AP50", "precision", slice(0, 1), 0, 2),
    "ap75": ("AP75", "precision", slice(5, 6), 0, 2),
    "ap_small": ("APs", "precision", _ALL, 1, 2),
    "ap_medium": ("APm", "precision", _ALL, 2, 2),
    "ap_large": ("APl", "precision", _ALL, 3, 2),
    "ar1": ("AR1", "recall", _ALL, 0, 0),
    "ar10": ("AR10", "recall", _ALL, 0, 1),
    "ar100": ("AR100", "recall", _ALL, 0, 2),
    "ar_small": ("ARs", "recall", _ALL, 1, 2),
    "ar_medium": ("ARm", "recall", _ALL, 2, 2),
    "ar_large": ("ARl", "recall", _ALL, 3, 2),
}
"""In the order of `COCOeval.stats`: the header, the array, and the indices of IoU, area range and box limit."""

_ANY_CLASS = "any"
_MIN_NORMALIZED_COUNT = 4  # fewer boxes within the first pixel are no evidence of normalized coordinates


@dataclass(frozen=True, eq=False, repr=False)
class Detection2DMetrics:
    """COCO's twelve box metrics in percent. One that has no ground truth is None."""

    mean: dict[str, float | None]
    """The class means: `ap`, `ap50`, `ap75`, `ar1`, `ar10`, `ar100`, and by area such as `ap_small` and `ar_large`."""
    classes: dict[str, dict[str, float | None]]
    """The same metrics for each class."""
    scope: Scope

    @property
    def ap(self) -> float | None:
        """The mean AP over the IoU thresholds from 0.5 to 0.95."""
        return self.mean["ap"]

    @property
    def ap50(self) -> float | None:
        """The mean AP at an IoU of 0.5."""
        return self.mean["ap50"]

    @property
    def ap75(self) -> float | None:
        """The mean AP at an IoU of 0.75."""
        return self.mean["ap75"]

    def table(self) -> TextTable:
        """Return the metrics as a printable table."""
        rows = [[name, *values.values()] for name, values in (*self.classes.items(), ("mean", self.mean))]
        header = ["class", *(metric[0] for metric in _METRICS.values())]
        return TextTable(header, rows, self.scope.format_title("2D detection (COCO)"), self.scope.format_notes())

    def to_dict(self) -> dict[str, Any]:
        """Return all metrics and the scope as built-in types."""
        return {"task": "detection2d", **self.mean, "classes": self.classes, **self.scope.to_dict()}

    def save(self, output_directory: PathLike) -> Path:
        """Write `metrics_summary.json` into `output_directory`, and return its path."""
        path = resolve_path(output_directory) / SUMMARY_FILE_NAME
        with write_file_atomically(path) as temporary_path:
            temporary_path.write_text(f"{format_json(self.to_dict())}\n", encoding="utf-8")
        return path

    def __repr__(self) -> str:
        return repr(self.table())

    def _repr_html_(self) -> str:
        return self.table()._repr_html_()


def evaluate_detection2d(
    ds: BaseDataset, results: Any, *, format: str = "table", class_agnostic: bool = False
) -> Detection2DMetrics:
    """Compute COCO's AP and AR. A 3D box without a labeled 2D box is projected, and an ignored one is a crowd region.

    Args:
        ds: The dataset or selection to score on, with 2D or 3D labels.
        results: Anything that `LAA3D.read_results2d` accepts.
        format: The format of `results`, such as "table", "coco", "yolo" or "mot".
        class_agnostic: Treat all classes of the labels and the results as one.
    """
    import hotcoco

    selection, store = ds.selection, ds.selection.store
    frame_mask, notes = get_scored_frame_mask(selection)
    predictions = ds.read_results2d(results, format)
    rows, row_notes = select_scored_rows(predictions.name, predictions.frame_indices, selection, frame_mask)
    gt_frames = store.get_column("annotation", "frame")
    gt_rows = np.flatnonzero(frame_mask[gt_frames])
    gt_box2d = store.get_box2d(gt_rows)
    gt_rows, gt_box2d = gt_rows[is_inside := ~np.isnan(gt_box2d[:, 0])], gt_box2d[is_inside]
    box2d = predictions.boxes.box2d[rows]
    if len(rows) >= _MIN_NORMALIZED_COUNT and box2d.max() <= 1.5 < gt_box2d.max(initial=0):
        raise LAA3DError(f"{predictions.name}: x1, y1, x2 and y2 seem to be normalized by the image size. Give pixels.")
    if class_agnostic:
        names, gt_classes, classes = [_ANY_CLASS], np.zeros_like(gt_rows), np.zeros_like(rows)
    else:
        names, gt_classes = store.categories, store.get_column("annotation", "category")[gt_rows]
        classes = _find_class_indices(predictions)[rows]

    image_ids = get_export_ids(store, "frame")  # COCO breaks ties of the score by image id
    ground_truth = hotcoco.COCO.from_arrays(
        [{"id": image_id} for image_id in image_ids[frame_mask].tolist()],
        [{"id": index + 1, "name": name} for index, name in enumerate(names)],
        image_ids[gt_frames[gt_rows]],
        gt_classes + 1,
        _corners_to_xywh(gt_box2d),
        iscrowd=~selection.annotation_mask[gt_rows],
    )
    scores = np.asarray(predictions.boxes.score)[rows]
    columns = [image_ids[predictions.frame_indices[rows]], _corners_to_xywh(box2d), scores, classes + 1]
    evaluator = hotcoco.COCOeval(ground_truth, ground_truth.load_res(np.column_stack(columns)), "bbox")
    evaluator.evaluate()
    evaluator.accumulate()
    arrays = evaluator.eval or {}
    notes = [*notes, *row_notes, *predictions.notes]
    return Detection2DMetrics(
        _compute_means(arrays, _ALL),
        {name: _compute_means(arrays, slice(index, index + 1)) for index, name in enumerate(names)},
        Scope.from_selection(selection, frame_mask, predictions.name, predictions.frame_indices[rows], notes),
    )


def _find_class_indices(results: Results2D) -> IntArray:
    """Return the index in the dataset's classes of each of `results`."""
    categories = results.store.categories
    for code in np.unique(results.category).tolist():
        if (name := results.category_names[code]) not in categories:
            raise LAA3DError(
                f"{results.locate_row(int(np.argmax(results.category == code)))}: the dataset has no category "
                f"{name!r}. {format_suggestion(name, categories)} To score all classes as one, pass "
                "--class-agnostic (class_agnostic=True)."
            )
    index_by_name = {name: index for index, name in enumerate(categories)}
    return remap_codes(results.category, [index_by_name.get(name, -1) for name in results.category_names])


def _corners_to_xywh(box2d: FloatArray) -> FloatArray:
    return np.hstack([box2d[:, :2], box2d[:, 2:] - box2d[:, :2]])


def _compute_means(arrays: dict[str, Any], classes: slice) -> dict[str, float | None]:
    """Average `COCOeval.eval`'s `arrays` over `classes`. They hold -1 where a class has no ground truth."""
    means = {}
    for name, (_, array_name, thresholds, area_index, limit_index) in _METRICS.items():
        values = np.asarray(arrays[array_name])[thresholds, ..., classes, area_index, limit_index]
        means[name] = 100 * float(values[values >= 0].mean()) if (values >= 0).any() else None
    return means
