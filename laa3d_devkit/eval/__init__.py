"""Evaluate results against a dataset. docs/metrics.md defines every metric."""

from laa3d_devkit.eval.comparison import Comparison, compare
from laa3d_devkit.eval.detection.coco_ap import Detection2DMetrics, evaluate_detection2d
from laa3d_devkit.eval.detection.diagnosis import Diagnosis
from laa3d_devkit.eval.detection.evaluate import DetectionMetrics, evaluate_detection
from laa3d_devkit.eval.forecast.evaluate import ForecastMetrics, evaluate_forecast
from laa3d_devkit.eval.forecast.windows import (
    FORECAST_LENGTH,
    HISTORY_LENGTH,
    Windows,
    forecast_windows,
    is_hard_window,
)
from laa3d_devkit.eval.inputs.result_checks import check_results
from laa3d_devkit.eval.metrics.base import Metrics
from laa3d_devkit.eval.pose.evaluate import PoseMetrics, evaluate_pose
from laa3d_devkit.eval.preconditions import check_split, select_result_rows
from laa3d_devkit.eval.protocol import ClassLimits, Protocol, load_protocol, starter_protocol
from laa3d_devkit.eval.tracking.evaluate import TrackingMetrics, evaluate_tracking
from laa3d_devkit.eval.validation import validate_results

__all__ = [
    "FORECAST_LENGTH",
    "HISTORY_LENGTH",
    "ClassLimits",
    "Comparison",
    "Detection2DMetrics",
    "DetectionMetrics",
    "Diagnosis",
    "ForecastMetrics",
    "Metrics",
    "PoseMetrics",
    "Protocol",
    "TrackingMetrics",
    "Windows",
    "check_results",
    "check_split",
    "compare",
    "evaluate_detection",
    "evaluate_detection2d",
    "evaluate_forecast",
    "evaluate_pose",
    "evaluate_tracking",
    "forecast_windows",
    "is_hard_window",
    "load_protocol",
    "select_result_rows",
    "starter_protocol",
    "validate_results",
]
