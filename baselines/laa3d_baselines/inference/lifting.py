"""Lift 2D boxes to 3D with ZoomLAA's refinement network."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from laa3d_baselines.data.frames import InputFrame
from laa3d_baselines.inference.detector import Detector
from laa3d_baselines.models.prior import AircraftPrior
from laa3d_baselines.models.zoom.model import ZoomModel
from laa3d_baselines.models.zoom.type_priors import compute_class_log_prior
from laa3d_baselines.paths import check_output_path, open_dataset
from laa3d_devkit import LAA3D, Boxes, Boxes2D, LAA3DError, boxes_to_table, write_table
from laa3d_devkit.utils.parallel import prefetch_map
from laa3d_devkit.utils.text import show_progress
from laa3d_devkit.utils.typing import PathLike

_MAX_BATCH_SIZE = 64  # bounds the memory for a frame with many boxes


def lift(
    detector: Detector | PathLike,
    ds: LAA3D | PathLike,
    results: Any = None,
    out: PathLike | None = None,
    *,
    format: str = "table",
    split: str | None = None,
    span_m: float | None = None,
    aircraft_type: str | None = None,
    force: bool = False,
) -> pa.Table:
    """Estimate exactly one 3D box for each 2D box.

    A box keeps its track id and score; a label has the score 1. A class that the model knows is kept too, unless
    `aircraft_type` is of another class. The column `category_2d` has the class of the 2D box.

    Args:
        detector: A ZoomLAA `Detector`, or a path that `Detector.load` accepts.
        ds: A dataset with images and cameras, a selection of one, or its root.
        results: 2D results, as a file or a table. The default is the labels of `ds`.
        out: Path of the box table to write, if any.
        format: The format of `results`.
        split: Dataset split to process.
        span_m: The aircraft's longest side, if known. The range then does not depend on the predicted type.
        aircraft_type: The aircraft's type, if known, instead of `span_m`.
        force: Overwrite an existing `out`.

    Returns:
        The box table, ordered by frame and then as the 2D boxes are.
    """
    prior, ds = AircraftPrior(span_m, aircraft_type), open_dataset(ds, split)
    check_output_path(out, results if isinstance(results, str | os.PathLike) else None, force=force)
    detector = detector if isinstance(detector, Detector) else Detector.load(detector)
    if not isinstance(model := detector.model, ZoomModel):
        raise LAA3DError("lift requires a ZoomLAA checkpoint, such as pretrained: other models cannot refine a 2D box.")
    model.check_prior(prior)
    inputs = list(_iter_frames_with_boxes(ds, results, format))
    loaded_inputs = prefetch_map(lambda item: (item[0].preload_image(), item[1]), inputs, 1, 2)
    with detector.enter_inference_mode():
        boxes_by_token = {
            frame.token: Boxes.concatenate(
                _lift_boxes(model, frame, boxes2d[start : start + _MAX_BATCH_SIZE], prior)
                for start in range(0, len(boxes2d), _MAX_BATCH_SIZE)
            )
            for frame, boxes2d in show_progress(loaded_inputs, "Lifting", len(inputs), "frame")
        }
    categories_2d = [str(name) for _, boxes2d in inputs for name in _get_categories(boxes2d)]
    table = boxes_to_table(boxes_by_token).append_column("category_2d", pa.array(categories_2d, pa.string()))
    if out is not None:
        write_table(out, table, force=force)
    return table


def _iter_frames_with_boxes(ds: LAA3D, results: Any, format: str) -> Iterator[tuple[InputFrame, Boxes2D]]:
    """Yield the frames of `ds` that have 2D boxes, in `results` or else in their labels."""
    results2d = None if results is None else ds.read_results2d(results, format)
    is_labeled = False
    for sample in ds.iter_frames():
        boxes2d = sample.boxes2d if results2d is None else results2d.get_boxes_by_frame_row(sample.row)
        if boxes2d is None:
            continue
        is_labeled = True
        boxes2d = boxes2d[np.isfinite(boxes2d.box2d).all(axis=1)]  # a 3D box outside the image has no 2D box
        if len(boxes2d):
            yield InputFrame.from_sample(sample), boxes2d
    if results is None and not is_labeled:
        raise LAA3DError(f"{ds.root} has no labels in the selected frames. Pass RESULTS (results=) with 2D boxes.")


def _get_categories(boxes2d: Boxes2D) -> list[object]:
    return [""] * len(boxes2d) if boxes2d.category is None else list(boxes2d.category)


def _lift_boxes(model: ZoomModel, frame: InputFrame, boxes2d: Boxes2D, prior: AircraftPrior) -> Boxes:
    estimate = model.estimate_regions([frame], [boxes2d.box2d])
    if prior.aircraft_type is None:
        estimate = estimate.add_type_log_prior(compute_class_log_prior(model.types, _get_categories(boxes2d)))
    return model.decode_estimate(estimate, prior).replace(
        score=1.0 if boxes2d.score is None else boxes2d.score, track_id=boxes2d.track_id
    )
