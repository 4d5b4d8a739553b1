"""Evaluate multi-object tracking with CLEAR MOT, Identity and HOTA."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from laa3d_devkit.dataset import BaseDataset
from laa3d_devkit.eval.inputs.evaluation_inputs import EvaluationInputs, load_evaluation_inputs
from laa3d_devkit.eval.metrics.base import Metrics
from laa3d_devkit.eval.metrics.values import GT_COUNT_COLUMN, MetricColumn
from laa3d_devkit.eval.protocol import Protocol
from laa3d_devkit.eval.tracking.accumulator import TrackingAccumulator
from laa3d_devkit.eval.tracking.association import HOTA_ALPHAS
from laa3d_devkit.utils.typing import PathLike

if TYPE_CHECKING:
    import pandas as pd


def evaluate_tracking(
    ds: BaseDataset,
    results: Any,
    *,
    protocol: Protocol | PathLike = "laa3d",
    format: str = "table",
    split: str | None = None,
) -> TrackingMetrics:
    """Evaluate `results` with a `track_id` on `ds`. See `evaluate_detection` for `protocol`, `format` and `split`."""
    return TrackingMetrics(load_evaluation_inputs(ds, results, format, protocol, split, tracks_only=True))


@dataclass(frozen=True)
class ClassTracking:
    """The tracking metrics of one class. Those with false positives are None if results cannot meet the selection."""

    hota: float | None
    deta: float | None
    assa: float | None
    mota: float | None
    moda: float | None
    motp_m: float | None
    recall: float
    idsw: int
    frag: int
    idf1: float | None
    idtp: int
    idfp: int | None
    idfn: int
    truths: int
    hota_by_alpha: dict[float, float] | None
    """HOTA at each similarity threshold."""


class TrackingMetrics(Metrics[TrackingAccumulator]):
    """Tracking metrics, from counts pooled over all sequences. A class without ground truth is None."""

    TASK = "Tracking"
    COLUMNS: ClassVar = {
        "truths": GT_COUNT_COLUMN,
        "hota": MetricColumn("HOTA"),
        "deta": MetricColumn("DetA"),
        "assa": MetricColumn("AssA"),
        "mota": MetricColumn("MOTA"),
        "moda": MetricColumn("MODA"),
        "motp_m": MetricColumn("MOTP (m)", -1),
        "recall": MetricColumn("recall"),
        "idsw": MetricColumn("IDSW", -1, is_count=True),
        "frag": MetricColumn("Frag", -1, is_count=True),
        "idf1": MetricColumn("IDF1"),
        "idtp": MetricColumn("IDTP", is_count=True),
        "idfp": MetricColumn("IDFP", -1, is_count=True),
        "idfn": MetricColumn("IDFN", -1, is_count=True),
    }
    HEADLINE = ("hota", "mota", "idf1")
    COMPARED = ("hota", "mota", "motp_m", "moda")

    def __init__(self, inputs: EvaluationInputs) -> None:
        accumulator = TrackingAccumulator(inputs)
        metric_values = accumulator.evaluate_groups(accumulator.group_all())
        super().__init__(accumulator, inputs.scope, metric_values)
        self.classes: dict[str, ClassTracking | None] = {}
        for class_index, name in enumerate(accumulator.row_labels):
            row, curve = self._get_row(class_index), metric_values["hota_by_alpha"][0, class_index]
            by_alpha = None if np.isnan(curve[0]) else dict(zip(HOTA_ALPHAS.tolist(), curve.tolist(), strict=True))
            self.classes[name] = ClassTracking(**row, hota_by_alpha=by_alpha) if row["truths"] else None
        self.hota: float | None = self._overall["hota"]
        self.mota: float | None = self._overall["mota"]
        self.idf1: float | None = self._overall["idf1"]

    def _get_summary(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in (*self.HEADLINE, "classes")}

    def notes(self) -> list[str]:
        """Return the notes below the table."""
        if self.hota is None:
            return [*super().notes(), "No metric that counts false positives: a result cannot meet this selection."]
        return [
            *super().notes(),
            "HOTA is pooled as in TrackEval. The paper's values cannot be, and are lower: do not compare them.",
        ]

    def switches(self) -> pd.DataFrame:
        """Return one row per identity switch: its frame, its instance, and the track ids before and after."""
        table = self.matches()
        columns = ["frame", "category", "instance", "annotation", "switched_from", "track_id", "range_m"]
        return table.loc[table["switched_from"].notna(), columns].reset_index(drop=True)
