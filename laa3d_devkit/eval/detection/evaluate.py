"""Evaluate 3D detections."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from laa3d_devkit.dataset import BaseDataset
from laa3d_devkit.errors import LAA3DError
from laa3d_devkit.eval.detection.accumulator import DetectionAccumulator
from laa3d_devkit.eval.detection.diagnosis import Diagnosis, compute_diagnosis
from laa3d_devkit.eval.inputs.evaluation_inputs import load_evaluation_inputs
from laa3d_devkit.eval.metrics.base import Metrics
from laa3d_devkit.eval.metrics.values import GT_COUNT_COLUMN, MetricColumn
from laa3d_devkit.eval.protocol import Protocol
from laa3d_devkit.utils.typing import FloatArray, PathLike


def evaluate_detection(
    ds: BaseDataset,
    results: Any,
    *,
    protocol: Protocol | PathLike = "laa3d",
    format: str = "table",
    split: str | None = None,
) -> DetectionMetrics:
    """Evaluate 3D detections with ADS and its components.

    Args:
        ds: The dataset, or a selection of it, with the ground truth.
        results: The predictions: a file in `format`, a box table in memory, or a dict from frame tokens to `Boxes`.
        protocol: `laa3d`, `authors`, the path of a TOML file, or a `Protocol`.
        format: The format of a results file.
        split: The split to evaluate. Required if `ds` has several and none is selected.
    """
    return DetectionMetrics(DetectionAccumulator(load_evaluation_inputs(ds, results, format, protocol, split)))


@dataclass(frozen=True)
class ClassDetection:
    """The detection metrics of one class. The errors are None without true positives."""

    ads: float | None
    """None without AP, or if no ground-truth box has a rotation."""
    ap: float | None
    """None on a selection that results cannot meet, such as an aircraft type."""
    ap_by_threshold: dict[float, float] | None
    dr: float
    ate_m: float | None
    aoe_deg: float | None
    ase_m: float | None
    truths: int


class DetectionMetrics(Metrics[DetectionAccumulator]):
    """ADS and its components. A class without ground truth is None and is excluded from every mean."""

    TASK = "Detection"
    COLUMNS: ClassVar = {
        "truths": GT_COUNT_COLUMN,
        "aoe_deg": MetricColumn("AOE (deg)", -1),
        "ate_m": MetricColumn("ATE (m)", -1),
        "ase_m": MetricColumn("ASE (cm)", -1, scale=100),
        "dr": MetricColumn("DR"),
        "ap": MetricColumn("AP"),
        "ads": MetricColumn("ADS"),
    }
    HEADLINE = ("ads", "ap")
    COMPARED = ("aoe_deg", "ate_m", "ase_m", "dr", "ap")

    def __init__(self, accumulator: DetectionAccumulator) -> None:
        inputs, all_boxes = accumulator.inputs, accumulator.group_all()
        curves = accumulator.compute_precision_curves(all_boxes)
        super().__init__(accumulator, inputs.scope, accumulator.evaluate_groups(all_boxes, curves))
        self.precision: dict[str, dict[float, FloatArray]] = {
            name: dict(zip(limits.ap_thresholds_m, curves[:, 0, class_index], strict=False))
            for class_index, (name, limits) in enumerate(inputs.protocol.classes.items())
            if not np.isnan(curves[0, 0, class_index, 0])
        }
        """For each class and threshold, the precision at a recall of 0, 1, ... 100 percent."""
        self.classes: dict[str, ClassDetection | None] = {}
        for class_index, name in enumerate(accumulator.row_labels):
            aps = {
                float(threshold_m): float(curve.mean()) for threshold_m, curve in self.precision.get(name, {}).items()
            }
            row = self._get_row(class_index)
            self.classes[name] = ClassDetection(**row, ap_by_threshold=aps or None) if row["truths"] else None
        means = self._overall
        self.ads: float | None = means["ads"]
        self.map: float | None = means["ap"]
        self.mdr: float | None = means["dr"]
        self.mate_m: float | None = means["ate_m"]
        self.maoe_deg: float | None = means["aoe_deg"]
        self.mase_m: float | None = means["ase_m"]

    def _average_classes(self, name: str, column: MetricColumn, values: FloatArray, has_gt: Any) -> FloatArray:
        mean = super()._average_classes(name, column, values, has_gt)
        # Without one class's ADS, the mean of the others would be another score under the same name.
        return np.where((np.isnan(values) & has_gt).any(axis=1), np.nan, mean) if name == "ads" else mean

    def _get_summary(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("ads", "map", "mdr", "mate_m", "maoe_deg", "mase_m", "classes")}

    def notes(self) -> list[str]:
        """Return the notes below the table, including the reason for an undefined AP or ADS."""
        if self.map is None:
            return [*super().notes(), "No AP or ADS: a result cannot meet this selection's condition on annotations."]
        if self.ads is None:
            return [*super().notes(), "No ADS: the ground truth of a class has no rotation."]
        return super().notes()

    def diagnosis(self) -> Diagnosis:
        """Measure the ADS cost of each error type, by correcting only that type with an oracle and evaluating again."""
        if self.ads is None:
            raise LAA3DError(f"There is no ADS to diagnose. {self.notes()[-1]}")
        return compute_diagnosis(self.accumulator, self.ads, self.metric_values["ads"][:-1])
