"""Fit a tracker's noise, gates and score thresholds to a detector by coordinate search."""

from __future__ import annotations

import hashlib
import math
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np

from laa3d_baselines.paths import open_dataset
from laa3d_baselines.registry import TRACKERS, Plugin
from laa3d_baselines.tracking.batch import TrackingInputs
from laa3d_baselines.tracking.engine import get_accelerator
from laa3d_baselines.tracking.fingerprint import fingerprint_frames
from laa3d_baselines.tracking.settings import ClassSettings, TrackerSettings, load_tracker
from laa3d_baselines.tracking.streaming import DEFAULT_RATE_HZ, Tracker
from laa3d_baselines.tracking.user_trackers import TrackerObject, is_tracker_object, read_object_settings
from laa3d_devkit import LAA3D, Results
from laa3d_devkit.errors import LAA3DError
from laa3d_devkit.eval import Protocol, check_results, check_split, evaluate_tracking, load_protocol
from laa3d_devkit.utils.text import format_list, show_progress
from laa3d_devkit.utils.typing import FloatArray, PathLike

if TYPE_CHECKING:
    import torch

_SEARCH_FACTORS = (3.0, 2.0, 1.4)
"""A positive setting is multiplied by this factor to the powers -2 to 2. The last factor serves all later rounds."""
_MIN_HOTA_GAIN = 0.05  # points of HOTA; smaller gains are noise


def fit_tracker(
    ds: LAA3D | PathLike,
    results: Any,
    tracker: TrackerSettings | TrackerObject | PathLike = "ray",
    *,
    protocol: Protocol | PathLike = "laa3d",
    format: str = "table",
    split: str | None = None,
    offline: bool = False,
    rounds: int = 3,
    frame_rate_hz: float | None = None,
    device: str | torch.device = "cpu",
) -> TrackerSettings:
    """Return the settings that maximize each class's HOTA, by coordinate search from those of `tracker`.

    Fit on other labeled frames than those that will be reported, with detections of the same detector.

    Args:
        ds: A dataset, a selection or a dataset's root.
        results: The detections: a file or a table.
        tracker: The initial settings: a tracker's name, a `TrackerSettings` or its file, or a tracker object that
            stores each setting in an attribute of the same name.
        protocol: The protocol that HOTA is computed with.
        format: The format of `results`.
        split: The split to fit on.
        offline: Whether to fit the offline mode of `ray`.
        rounds: The number of passes over all settings.
        frame_rate_hz: The frame rate of sequences that have neither timestamps nor a rate.
        device: Where the Kalman filter runs.
    """
    if rounds < 1:
        raise LAA3DError(f"rounds must be 1 or more, not {rounds}.")
    ds = open_dataset(ds, split)
    check_split(ds)
    source: Any = tracker.settings if type(tracker) is Tracker else tracker
    initial = read_object_settings(source) if is_tracker_object(source) else load_tracker(source)
    loaded_protocol, accelerator_device = load_protocol(protocol), get_accelerator(device)
    plugin = TRACKERS.plugins.get(initial.tracker)
    inputs = TrackingInputs(ds, results, format, frame_rate_hz)
    if not len(inputs.rows):
        raise LAA3DError(f"{inputs.predictions.name} has no detections to fit a tracker to.")
    check_results(inputs.predictions, loaded_protocol.replace(max_boxes_per_frame=2**62))
    predictions, names = inputs.predictions, inputs.predictions.category_names
    scores = [
        np.asarray(predictions.boxes.score)[inputs.rows[predictions.category[inputs.rows] == class_index]]
        for class_index in range(len(names))
    ]
    hota_by_digest: dict[bytes, list[float]] = {}

    def score_tracks(tracks: Results) -> list[float]:
        # A setting that limits nothing here gives tracks that have been scored before.
        if (key := _hash_tracks(tracks)) not in hota_by_digest:
            scored = {
                name.casefold(): class_settings
                for name, class_settings in evaluate_tracking(ds, tracks, protocol=loaded_protocol).classes.items()
            }
            hota_by_digest[key] = [getattr(scored.get(name.casefold()), "hota", np.nan) for name in names]
        return hota_by_digest[key]

    def score_trials(trials: list[list[ClassSettings]]) -> FloatArray:
        """Return HOTA with the shape (trials, classes); NaN for a class that is not scored."""
        return np.array(
            [*map(score_tracks, inputs.run(initial.tracker, trials, offline=offline, device=accelerator_device))], float
        )

    best = [initial.of(name) for name in names]
    best_hota = score_trials([best])[0]
    if np.isnan(best_hota).all():
        raise LAA3DError(
            f"No class of {predictions.name} ({format_list(names)}) has ground truth in the selected frames."
        )
    unused_fields = set() if plugin else _list_unused_settings(ds, inputs)
    plan = [
        (round_index, field)
        for round_index in range(rounds)
        for field in best[0].__struct_fields__
        if field not in unused_fields
    ]
    for round_index, field in show_progress(plan, f"Fitting {initial.tracker}", unit="setting"):
        # Classes are independent, so one trial tries a value for each of them.
        options = [
            _list_plugin_candidates(plugin, class_settings, field, round_index, class_scores)
            if plugin
            else _list_candidates(class_settings, field, round_index, class_scores, inputs.default_sure_score)
            for class_settings, class_scores in zip(best, scores, strict=True)
        ]
        trials = [
            [
                msgspec.structs.replace(class_settings, **{field: values[index % len(values)]})
                for class_settings, values in zip(best, options, strict=True)
            ]
            for index in range(max(map(len, options)))
        ]
        trial_hota = np.nan_to_num(score_trials(trials))
        for class_index in np.flatnonzero(trial_hota.max(axis=0) > best_hota + _MIN_HOTA_GAIN):
            best[class_index], best_hota[class_index] = (
                trials[trial_hota[:, class_index].argmax()][class_index],
                trial_hota[:, class_index].max(),
            )
    fitted = {
        name: {field: value for field, value in msgspec.structs.asdict(class_settings).items() if value is not None}
        for name, class_settings, class_hota in zip(names, best, best_hota, strict=True)
        if class_hota >= 0
    }
    other_classes = {
        name: class_settings
        for name, class_settings in initial.classes.items()
        if name.casefold() not in map(str.casefold, fitted)
    }
    return msgspec.structs.replace(initial, fitted_on=fingerprint_frames(ds), classes=other_classes | fitted)


def _hash_tracks(tracks: Results) -> bytes:
    boxes, digest = tracks.boxes, hashlib.sha256()
    for column in (
        tracks.frame_indices,
        tracks.category,
        tracks.track_ranks,
        boxes.center,
        boxes.size,
        boxes.rotation,
        boxes.score,
    ):
        digest.update(np.ascontiguousarray(column).data)
    return digest.digest()


def _list_unused_settings(ds: LAA3D, inputs: TrackingInputs) -> set[str]:
    """Return the names of the settings that have no effect on these inputs."""
    range_std_m = inputs.predictions.boxes.range_std_m
    unused = (
        {"range_std_scale"} if range_std_m is None else {"range_error"} if not np.isnan(range_std_m).any() else set()
    )
    posed = not np.isnan(ds.frame.to_numpy("world_T_camera")[:, 0]).any()
    return unused | ({"panning_rad_s2"} if posed else set())


def _list_plugin_candidates(
    plugin: Plugin, settings: ClassSettings, field: str, round_index: int, scores: FloatArray
) -> list[Any]:
    """Return the values to try for `field` that its annotation and the constructor of `plugin` accept."""
    value = getattr(settings, field)
    field_type = next(each.type for each in msgspec.inspect.type_info(type(settings)).fields if each.name == field)  # type: ignore[attr-defined]
    candidates: list[Any] = []
    if isinstance(field_type, msgspec.inspect.LiteralType):
        candidates = list(field_type.values)
    elif isinstance(value, bool):
        candidates = [not value]
    elif isinstance(value, int | float):
        candidates = _list_candidates(settings, field, round_index, scores, default_sure_score=0)

    def is_accepted(candidate: Any) -> bool:
        try:
            plugin.create_instance(msgspec.structs.asdict(settings) | {field: candidate}, frame_rate_hz=DEFAULT_RATE_HZ)
        except (LAA3DError, ValueError, AssertionError):
            return False
        return True

    return list(filter(is_accepted, candidates)) or [value]


def _list_candidates(
    settings: ClassSettings, field: str, round_index: int, scores: FloatArray, default_sure_score: float
) -> list[Any]:
    """Return the values to try for the setting `field`."""
    value = getattr(settings, field)
    if field.endswith("score"):
        if not len(scores):
            return [value]
        quantiles = np.array([0.1, 0.25, 0.45, 0.65, 0.8, 0.9])
        if round_index:
            quantile = float(np.mean(scores < (default_sure_score if value is None else value)))
            quantiles = quantile + (1 - quantile) * np.array([-0.4, -0.2, -0.08, 0.08, 0.2, 0.4]) / round_index
        return [
            -math.inf if candidate <= 0 else float(f"{np.quantile(scores, candidate):.4g}") for candidate in quantiles
        ]
    if isinstance(value, str):
        return [{"hungarian": "greedy", "greedy": "hungarian"}[value]]
    if isinstance(value, int):
        minimum = 0 if field == "coast_frames" else 1
        return sorted(
            {max(candidate, minimum) for candidate in (value - 2, value - 1, value + 1, value + 2, 2 * value + 3)}
            - {value}
        )
    factor = _SEARCH_FACTORS[min(round_index, len(_SEARCH_FACTORS) - 1)]
    return [float(f"{value * factor**power:.3g}") for power in (-2, -1, 1, 2)]
