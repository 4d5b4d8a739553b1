"""Build the layers of a dataset's frames from ground truth and predictions."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from numbers import Real
from typing import TYPE_CHECKING, Any, TypedDict

from laa3d_devkit.dataset import BaseDataset
from laa3d_devkit.errors import LAA3DError, MissingFieldError
from laa3d_devkit.geometry import Box, Boxes, Camera
from laa3d_devkit.render.frames.results_cache import read_cached_results
from laa3d_devkit.render.overlay.colors import GRAY, Color, category_color, get_track_color
from laa3d_devkit.render.overlay.layers import RESULT, TRUTH, Layer, Style
from laa3d_devkit.utils.text import format_suggestion
from laa3d_devkit.utils.typing import IntArray, PathLike

if TYPE_CHECKING:
    from laa3d_devkit.eval import Protocol
    from laa3d_devkit.eval.matching.frame_matches import MatchLookup
    from laa3d_devkit.tables.query.sample import Sample
    from laa3d_devkit.tables.results import Results
    from laa3d_devkit.tables.results2d import Results2D
    from laa3d_devkit.tables.schema.records import Annotation

COLOR_MODES = ("source", "match", "track", "category")
_OPTION_NAMES = ("out_path", "format", "min_score", "color_by", "protocol")

HIT = Style("hit", TRUTH.color)
MISS = Style("miss", (255, 165, 40))
FALSE_POSITIVE = Style("false positive", RESULT.color, dashed=True)
MATCHED_RESULT = Style("its result", (120, 230, 255), dashed=True)
UNSCORED = Style("not scored", GRAY)
UNSCORED_RESULT = Style("result not scored", GRAY, dashed=True)

_NO_BOXES = Boxes([], [])


class DrawOptions(TypedDict, total=False):
    """Keyword arguments that every function that renders a dataset accepts.

    Attributes:
        min_score: Omit predictions with a lower score.
        color_by: "source" (ground truth or prediction), "match", "track", "category", or a mapping from class name
            to RGB color.
        protocol: Evaluation protocol for matching. The default is "laa3d" if it covers the dataset's classes, and
            otherwise `starter_protocol(dataset)`.
    """

    min_score: float | None
    color_by: str | Mapping[str, Color]
    protocol: Protocol | PathLike | None


class LayerBuilder:
    """Builds the layers of the ascending `frame_indices` of `dataset`.

    `results` and `format` are as for `LAA3D.read_results`; a single frame also accepts `Boxes`. A results file is
    reread only when it changes. `min_score`, `color_by` and `protocol` are described in `DrawOptions`.
    """

    def __init__(
        self,
        dataset: BaseDataset,
        frame_indices: IntArray,
        results: Any = None,
        *,
        format: str = "table",
        min_score: float | None = None,
        color_by: str | Mapping[str, Color] = "source",
        protocol: Protocol | PathLike | None = None,
        **unknown_options: Any,
    ) -> None:
        if unknown_options:  # A TypeError would name this class, not the function that the user called.
            name = next(iter(unknown_options))
            raise LAA3DError(f"This drawing has no option {name}=. {format_suggestion(name, _OPTION_NAMES)}")
        if min_score is not None and (not isinstance(min_score, Real) or math.isnan(min_score)):
            raise LAA3DError(f"min_score (--min-score) must be a number, got {min_score!r}.")
        self.dataset, self.frame_indices, self._protocol = dataset, frame_indices, protocol
        self._min_score = -math.inf if min_score is None else min_score
        self._result_style = RESULT if min_score is None else replace(RESULT, name=f"{RESULT.name} ≥ {min_score:g}")
        custom_colors = color_by if isinstance(color_by, Mapping) else {}
        self._colors = {dataset.get("category", name).name: color for name, color in custom_colors.items()}
        self.color_mode = "category" if isinstance(color_by, Mapping) else color_by
        if self.color_mode not in COLOR_MODES:
            raise LAA3DError(
                f"color_by (--color-by) cannot be {color_by!r}. {format_suggestion(str(color_by), COLOR_MODES)}"
            )
        if isinstance(results, Boxes) and len(frame_indices) == 1:
            results = {dataset.selection.store.get_frame_tokens(frame_indices)[0]: results}
        self.results = None if results is None else read_cached_results(dataset, results, format)
        if self.predictions is None and self.color_mode == "match":
            raise LAA3DError("color_by='match' needs results. Pass results (--results).")
        if self.predictions is not None and self.color_mode == "track" and self.predictions.track_id is None:
            name = self.predictions.name
            raise MissingFieldError(f"{name} has no track_id to color by. Use color_by match or source.")

    @property
    def predictions(self) -> Results | Results2D | None:
        """The results that are drawn."""
        return self.results

    def get_drawing_camera(self, sample: Sample, camera: Camera | None, width: int, height: int) -> Camera | None:
        """Return the camera that projects the layers into the `width` x `height` image of `sample`: `camera`."""
        return camera

    def get_annotation_box(self, annotation: Annotation) -> Box:
        """Return the box of `annotation` as the layers have it."""
        return annotation.box

    @cached_property
    def matches(self) -> MatchLookup | None:
        """The evaluator's match status of each box; None without results."""
        from laa3d_devkit.eval import load_protocol, starter_protocol
        from laa3d_devkit.eval.matching.frame_matches import MatchLookup

        if self.results is None:
            return None
        protocol = load_protocol("laa3d" if self._protocol is None else self._protocol)
        if self._protocol is None and not set(self.dataset.categories) <= set(protocol.classes):
            protocol = starter_protocol(self.dataset)
        return MatchLookup(self.dataset.selection, self.results, self.frame_indices, protocol, self._min_score)

    def get_boxes(self, sample: Sample) -> tuple[Boxes, Boxes]:
        """Return the ground truth and the predictions of `sample`, in the order of `matches`."""
        return _NO_BOXES if sample.boxes is None else sample.boxes, self._get_results(sample)

    def _get_results(self, sample: Sample) -> Boxes:
        results = _NO_BOXES if self.results is None else self.results.get_boxes_by_frame_row(sample.row)
        return results if results.score is None else results[results.score >= self._min_score]

    def build_layers(self, sample: Sample) -> list[Layer]:
        """Return the layers of `sample`: solid ground truth and dashed predictions."""
        gt_boxes, results = self.get_boxes(sample)
        if self.color_mode == "match" and self.matches is not None:
            return _build_match_layers(gt_boxes, results, self.matches, sample.row)
        box_sets = []
        if sample.labelled:
            box_sets.append((gt_boxes, TRUTH))
        if self.predictions is not None:
            box_sets.append((results, self._result_style))
        if self.color_mode == "category":
            return [layer for boxes, style in box_sets for layer in self._build_category_layers(boxes, style)]
        if self.color_mode == "track":
            # Predicted and ground-truth track IDs are unrelated, so only one of the two sets is colored.
            return [
                _build_track_layer(boxes, style, style.dashed or self.predictions is None) for boxes, style in box_sets
            ]
        return [Layer(boxes, style) for boxes, style in box_sets]

    def _build_category_layers(self, boxes: Boxes, base_style: Style) -> list[Layer]:
        layers = []
        for name in sorted(set(() if boxes.category is None else boxes.category)):
            color = self._colors.get(name, category_color(self.dataset.categories, name))
            style = Style(f"{name} {base_style.name}" if base_style.dashed else name, color, base_style.dashed)
            layers.append(Layer(boxes[boxes.category == name], style))
        return layers


def _build_track_layer(boxes: Boxes, base_style: Style, colored: bool) -> Layer:
    style = replace(base_style, color=GRAY)
    if not colored:
        return Layer(boxes, style, labels=[""] * len(boxes))
    return Layer(boxes, style, colors=None if boxes.track_id is None else list(map(get_track_color, boxes.track_id)))


def _build_match_layers(gt_boxes: Boxes, results: Boxes, matches: MatchLookup, frame_index: int) -> list[Layer]:
    from laa3d_devkit.eval.matching import frame_matches as statuses

    frame_matches = matches.get_frame_matches(frame_index)
    is_matched = frame_matches.gt_status == statuses.TRUE_POSITIVE
    hits, matched_results = Layer(gt_boxes[is_matched], HIT), results[frame_matches.matched_results[is_matched]]
    scores = () if matched_results.score is None else matched_results.score
    # One label describes both boxes of a matched pair.
    errors = zip(frame_matches.depth_error_m[is_matched], scores, strict=True)
    labels = [f"{hits.label(row)} ({error_m:+.1f}) · {score:.2f}" for row, (error_m, score) in enumerate(errors)]
    unscored = [
        Layer(boxes[status == statuses.IGNORED], style)
        for boxes, status, style in (
            (gt_boxes, frame_matches.gt_status, UNSCORED),
            (results, frame_matches.result_status, UNSCORED_RESULT),
        )
        if (status == statuses.IGNORED).any()
    ]
    return [
        replace(hits, labels=labels),
        Layer(matched_results, MATCHED_RESULT, [""] * len(matched_results)),
        prefix_labels("missed", Layer(gt_boxes[frame_matches.gt_status == statuses.FALSE_NEGATIVE], MISS)),
        prefix_labels("false", Layer(results[frame_matches.result_status == statuses.FALSE_POSITIVE], FALSE_POSITIVE)),
        *unscored,
    ]


def prefix_labels(prefix: str, layer: Layer) -> Layer:
    """Prefix each label with the match status, so that it does not depend on color alone."""
    return replace(layer, labels=[f"{prefix} {layer.label(row)}" for row in range(len(layer.boxes))])
