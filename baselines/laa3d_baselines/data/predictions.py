"""Validate the predictions of a user's model, and convert them to `Boxes`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from laa3d_devkit import Boxes, LAA3DError
from laa3d_devkit.utils.arrays import find_first_true, tensor_to_numpy
from laa3d_devkit.utils.text import format_list, format_suggestion
from laa3d_devkit.utils.typing import FloatArray, IntArray

Prediction = Mapping[str, Any] | Boxes

_TRAILING_SHAPES = {"center": (3,), "size": (3,), "rotation": (4,), "score": (), "label": ()}


def prediction_to_boxes(
    prediction: Prediction | None, categories: Sequence[str], name: str = "The prediction"
) -> Boxes:
    """Validate the `prediction` for one frame, and return it as `Boxes` with the class names of `categories`.

    A prediction is a dict of `center` (M, 3), `size` (M, 3), `rotation` (M, 4), `score` (M,) and `label` (M,), as
    tensors of any precision on any device, or as arrays. It may also be `Boxes`, or None for no detections. Error
    messages start with `name`.
    """
    boxes, labels = parse_prediction(prediction, categories, name)
    return boxes.replace(category=np.array(categories, object)[labels])


def parse_prediction(prediction: Prediction | None, categories: Sequence[str], name: str) -> tuple[Boxes, IntArray]:
    """Return the validated boxes of `prediction`, and their indices into `categories`. Errors start with `name`."""
    try:
        return _parse_columns(prediction, categories)
    except LAA3DError as error:
        raise LAA3DError(f"{name}: {error}") from error


def _parse_columns(prediction: Prediction | None, categories: Sequence[str]) -> tuple[Boxes, IntArray]:
    if prediction is None or (isinstance(prediction, Mapping | Boxes | list) and not len(prediction)):
        return Boxes([], [], score=[]), np.arange(0)
    if isinstance(prediction, Boxes):
        boxes = prediction if prediction.score is not None else prediction.replace(score=1.0)
        labels = _look_up_labels(boxes, categories)
    elif isinstance(prediction, Mapping):
        columns = _read_columns(prediction)
        labels = columns.pop("label")
        boxes = Boxes(**columns)
    else:
        raise LAA3DError(f"A prediction is a dict of tensors, Boxes or None, not a {type(prediction).__name__}.")
    if (index := find_first_true(~np.isin(labels, np.arange(len(categories))))) is not None:
        raise LAA3DError(
            f"label[{index}] is {labels[index]:g}, but a label is an index from 0 to {len(categories) - 1} into "
            f"categories ({format_list(categories)})."
        )
    for name, values in (("score", np.asarray(boxes.score)), ("rotation", boxes.rotation.sum(axis=1))):
        if (index := find_first_true(~np.isfinite(values))) is not None:
            raise LAA3DError(f"{name}[{index}] is {getattr(boxes, name)[index].tolist()}, but must be finite.")
    return boxes, labels.astype(np.int64)


def _read_columns(prediction: Mapping[str, Any]) -> dict[str, FloatArray]:
    if missing := [name for name in _TRAILING_SHAPES if name not in prediction]:
        raise LAA3DError(f"The dict lacks {format_list(missing)}. Its keys are: {format_list(map(str, prediction))}.")
    columns: dict[str, FloatArray] = {}
    for name, trailing_shape in _TRAILING_SHAPES.items():
        try:
            values = np.asarray(tensor_to_numpy(prediction[name]), np.float64)
        except (TypeError, ValueError, RuntimeError) as error:
            raise LAA3DError(f"{name} must be a tensor or an array of numbers: {error}.") from error
        columns[name] = values if values.size else values.reshape(0, *trailing_shape)
        expected_shape = (columns["center"].size // 3, *trailing_shape)
        if columns[name].shape != expected_shape:
            expected = "(M, 3)" if name == "center" else expected_shape
            raise LAA3DError(f"{name} must have the shape {expected}, not {values.shape}.")
    return columns


def _look_up_labels(boxes: Boxes, categories: Sequence[str]) -> FloatArray:
    """Return the index in `categories` of each `boxes.category`, which is a class name or already an index."""
    if boxes.category is None:
        raise LAA3DError("The boxes have no category. Give one, as in Boxes(..., category=...).")
    label_by_name = {str(label): label for label in range(len(categories))}
    label_by_name |= {name.casefold(): label for label, name in enumerate(categories)}
    for name in map(str, boxes.category):
        if name.casefold() not in label_by_name:
            raise LAA3DError(f"categories does not include {name!r}. {format_suggestion(name, categories)}")
    return np.array([label_by_name[str(name).casefold()] for name in boxes.category], np.float64)
