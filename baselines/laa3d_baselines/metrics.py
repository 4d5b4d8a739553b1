"""The detection metrics as a torchmetrics `Metric`, for a user's own training loop."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed
from torchmetrics import Metric

from laa3d_baselines.data.predictions import Prediction, parse_prediction
from laa3d_baselines.data.torch_dataset import resolve_categories
from laa3d_devkit import LAA3D, Boxes, LAA3DError, Results
from laa3d_devkit.errors import NoGroundTruthError
from laa3d_devkit.eval import DetectionMetrics, Protocol, evaluate_detection, load_protocol
from laa3d_devkit.utils.arrays import tensor_to_numpy
from laa3d_devkit.utils.typing import FloatArray, IntArray, PathLike

__all__ = ["AircraftDetectionScore"]

_MEAN_METRICS = ("ads", "map", "mdr", "mate_m", "maoe_deg", "mase_m")
_CLASS_METRICS = ("ads", "ap", "dr", "ate_m", "aoe_deg", "ase_m")

# The columns of the state. Each received frame is a header row, whose label is `_HEADER_LABEL`, and a row for each box.
_FRAME, _LABEL, _SCORE, _CENTER, _SIZE, _ROTATION = 0, 1, 2, slice(3, 6), slice(6, 9), slice(9, 13)
_COLUMN_COUNT, _HEADER_LABEL = 13, -1


class AircraftDetectionScore(Metric):
    """ADS and its components, equal to `evaluate_detection` on the frames that `update` has received.

    A frame that is received several times, on one process or on several, counts once, with its last prediction.

    Args:
        ds: The dataset, or a selection of it, with the ground truth.
        protocol: `laa3d`, `authors`, the path of a TOML file, or a `Protocol`.
        split: The split to evaluate. Required if `ds` has several and none is selected.
        categories: The class names in label order; `ds.categories` by default.
        **metric_options: Options of `torchmetrics.Metric`, such as `sync_on_compute`.
    """

    is_differentiable = False
    full_state_update = False

    rows: list[Tensor] | Tensor
    """A list, except while it is synchronized between processes."""

    def __init__(
        self,
        ds: LAA3D,
        *,
        protocol: Protocol | PathLike = "laa3d",
        split: str | None = None,
        categories: Sequence[str] | None = None,
        **metric_options: Any,
    ) -> None:
        super().__init__(**{"dist_sync_fn": _gather_tensors} | metric_options)
        self.categories, self.protocol = resolve_categories(ds, categories), load_protocol(protocol)
        self.ds = ds if split is None else ds.select(split=split)
        empty_metrics = evaluate_detection(self.ds, {}, protocol=self.protocol)  # fails before training starts
        self._class_names = [name for name, values in empty_metrics.classes.items() if values is not None]
        self._labeled_rows = self.ds.select(labelled=True).frame.row_indices
        self.add_state("rows", [], dist_reduce_fx="cat")

    def update(self, tokens: Sequence[str], predictions: Sequence[Prediction | None]) -> None:
        """Add the `predictions` for the frames `tokens`, one for each. See `prediction_to_boxes` for their form.

        Pass every frame, including those without detections: a frame that is never passed is not scored.
        """
        for name, values in (("tokens", tokens), ("predictions", predictions)):
            if isinstance(values, str | Mapping | Boxes | Tensor) or not hasattr(values, "__len__"):
                raise LAA3DError(f"{name} must be a list with one item for each frame, not a {type(values).__name__}.")
        if len(tokens) != len(predictions):
            raise LAA3DError(f"tokens has {len(tokens)} items, but predictions has {len(predictions)}.")
        frame_rows = [self._encode_frame(*pair) for pair in zip(tokens, predictions, strict=True)]
        self.rows = [*self.rows, torch.from_numpy(np.concatenate([np.empty((0, _COLUMN_COUNT)), *frame_rows]))]

    def _encode_frame(self, token: str, prediction: Prediction | None) -> FloatArray:
        frame_row = self.ds.selection.find_row("frame", token)
        boxes, labels = parse_prediction(prediction, self.categories, f"The prediction for {token}")
        if len(boxes) > self.protocol.max_boxes_per_frame:
            raise LAA3DError(
                f"The prediction for {token} has {len(boxes):,} boxes. The protocol allows "
                f"{self.protocol.max_boxes_per_frame}: keep those with the highest scores."
            )
        rows = np.zeros((1 + len(boxes), _COLUMN_COUNT))
        rows[:, _FRAME], rows[0, _LABEL] = frame_row, _HEADER_LABEL
        rows[1:, _LABEL], rows[1:, _SCORE] = labels, boxes.score
        rows[1:, _CENTER], rows[1:, _SIZE], rows[1:, _ROTATION] = boxes.center, boxes.size, boxes.rotation
        return rows

    def compute(self) -> dict[str, Tensor]:
        """Return a flat dict of scalar tensors, whose keys do not depend on the received frames.

        The keys are `ads`, `map`, `mdr`, `mate_m`, `maoe_deg` and `mase_m`; for each class with ground truth,
        `MAV/ads`, `MAV/ap` and so on; and `coverage`, the fraction of the labeled frames that was received. An
        undefined value is NaN, such as every score if the received frames have no ground truth.
        """
        frame_rows, results = self._decode_state()
        try:
            metrics = self._evaluate_frames(frame_rows, results)
        except NoGroundTruthError:
            metrics = None
        values = {name: getattr(metrics, name, None) for name in _MEAN_METRICS}
        for class_name in self._class_names:
            class_metrics = None if metrics is None else metrics.classes[class_name]
            values |= {f"{class_name}/{name}": getattr(class_metrics, name, None) for name in _CLASS_METRICS}
        values["coverage"] = len(frame_rows) / len(self._labeled_rows)
        return {
            name: torch.tensor(math.nan if value is None else value, dtype=torch.float32, device=self.device)
            for name, value in values.items()
        }

    def compute_metrics(self) -> DetectionMetrics:
        """Return the full `DetectionMetrics`, with tables and breakdowns. Call it on every process."""
        with self.sync_context(dist_sync_fn=self.dist_sync_fn, should_sync=self.sync_on_compute):
            return self._evaluate_frames(*self._decode_state())

    def _decode_state(self) -> tuple[IntArray, Results]:
        """Return the row indices of the received labeled frames, and the last prediction for each."""
        parts = self.rows if isinstance(self.rows, list) else [self.rows]
        rows = np.concatenate([np.empty(0), *(tensor_to_numpy(part).ravel() for part in parts)])
        rows = rows.reshape(-1, _COLUMN_COUNT)
        rows = rows[np.isin(rows[:, _FRAME].astype(np.int64), self._labeled_rows)]
        is_header = rows[:, _LABEL] == _HEADER_LABEL
        frame_rows, reversed_indices = np.unique(rows[is_header, _FRAME][::-1].astype(np.int64), return_index=True)
        later_header_counts = np.count_nonzero(is_header) - np.cumsum(is_header)
        rows = rows[np.isin(later_header_counts, reversed_indices) & ~is_header]
        # A model may have classes that neither the dataset nor the protocol has. They affect no score.
        known_names = {name.casefold() for name in (*self.ds.categories, *self.protocol.classes)}
        known_labels = [label for label, name in enumerate(self.categories) if name.casefold() in known_names]
        rows = rows[np.isin(rows[:, _LABEL], known_labels)]
        return frame_rows, Results.from_arrays(
            self.ds,
            rows[:, _FRAME].astype(np.int64),
            Boxes(rows[:, _CENTER], rows[:, _SIZE], rows[:, _ROTATION], score=rows[:, _SCORE]),
            np.searchsorted(known_labels, rows[:, _LABEL]),
            [self.categories[label] for label in known_labels],
            name="The predictions",
        )

    def _evaluate_frames(self, frame_rows: IntArray, results: Results) -> DetectionMetrics:
        if not len(frame_rows):
            raise NoGroundTruthError("There is no ground truth to score: update has received no labeled frame.")
        is_complete = len(frame_rows) == len(self._labeled_rows)
        frames = self.ds if is_complete else self.ds.select(frame=self.ds.selection.store.get_frame_tokens(frame_rows))
        return evaluate_detection(frames, results, protocol=self.protocol)


def _gather_tensors(tensor: Tensor, group: Any = None) -> list[Tensor]:
    """Gather `tensor` from all processes of `group`.

    torchmetrics' own function needs one dtype on all processes, but substitutes float32 on one that received no batch.
    """
    tensors = [tensor] * distributed.get_world_size(group)
    distributed.all_gather_object(tensors, tensor.cpu(), group)
    return tensors
