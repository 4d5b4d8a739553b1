"""Run a user-defined tracker, with one instance for each class of a sequence."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable
from typing import Any, Protocol, TypeGuard

import msgspec
import numpy as np

from laa3d_baselines.registry import TRACKERS
from laa3d_baselines.tracking.settings import TrackerSettings, register_tracker
from laa3d_devkit import Boxes, LAA3DError

TrackerFactory = Callable[[str, float], Any]
"""Creates a tracker instance for a class name and a frame rate in Hz."""

_UNTRACKED_IDS = ("None", "-1")


class TrackerObject(Protocol):
    """An instance of a tracker class, as `register_tracker` describes it."""

    @property
    def update(self) -> Callable[..., Boxes]: ...


def is_tracker_object(tracker: object) -> TypeGuard[TrackerObject]:
    """Return whether `tracker` is an instance with an `update` method, as opposed to a name, a path or settings."""
    return not isinstance(tracker, type | dict) and callable(getattr(tracker, "update", None))


def make_settings_factory(settings: TrackerSettings) -> TrackerFactory:
    """Return a factory that constructs the registered tracker of `settings`."""
    plugin = TRACKERS.plugins[settings.tracker]
    return lambda category, frame_rate_hz: plugin.create_instance(
        msgspec.structs.asdict(settings.of(category)), frame_rate_hz=frame_rate_hz
    )


def make_copy_factory(tracker: Any) -> TrackerFactory:
    """Return a factory of deep copies of `tracker`, each reset if it has a `reset` method."""

    def copy_tracker(_category: str, _frame_rate_hz: float) -> Any:
        instance = copy.deepcopy(tracker)
        if hasattr(instance, "reset"):
            instance.reset()
        return instance

    return copy_tracker


def read_object_settings(tracker: Any) -> TrackerSettings:
    """Read the settings of `tracker` from its attributes. An unregistered class is registered under its class name."""
    user_class = type(tracker)
    name = next((name for name, plugin in TRACKERS.plugins.items() if plugin.user_class is user_class), None)
    if name is None:
        register_tracker(name := user_class.__name__)(user_class)
    fields = TRACKERS.plugins[name].settings_type.__struct_fields__
    for parameter in inspect.signature(user_class).parameters.values():
        if parameter.name in fields and not hasattr(tracker, parameter.name):
            raise LAA3DError(
                f"The {user_class.__name__} object has no attribute {parameter.name}, so the setting cannot be read. "
                f"Store it as self.{parameter.name}, or pass the tracker's name {name!r}."
            )
        is_stored = parameter.name in (*fields, "frame_rate_hz")
        if not is_stored and getattr(tracker, parameter.name, parameter.default) is not parameter.default:
            raise LAA3DError(
                f"The argument {parameter.name} of {user_class.__name__} cannot be stored in tracker settings. "
                "Make its value the parameter's default."
            )
    values = {field: value for field in fields if (value := getattr(tracker, field)) is not None}
    return TrackerSettings(tracker=name, all=values)


class PerClassTracker:
    """Tracks one sequence with one user-defined instance for each class, and numbers their tracks from 1."""

    def __init__(self, create_tracker: TrackerFactory, frame_rate_hz: float) -> None:
        self._create_tracker, self._frame_rate_hz = create_tracker, frame_rate_hz
        self._trackers: dict[str, tuple[str, Any, list[str]]] = {}
        """By case-folded class name: the class name, the instance and the parameter names of its `update`."""
        self._track_numbers: dict[tuple[str, str], int] = {}

    def update(self, boxes: Boxes, **frame_arguments: Any) -> Boxes:
        """Return the tracks for the detections `boxes`. An instance receives the `frame_arguments` that it declares."""
        if boxes.score is None:
            boxes = boxes.replace(score=np.ones(len(boxes)))
        boxes = boxes[np.lexsort((*boxes.center.T, -np.asarray(boxes.score)))]  # independent of the input order
        categories = [] if boxes.category is None else [str(name) for name in boxes.category]
        for category in categories:
            if category.casefold() not in self._trackers:
                tracker = self._create_tracker(category, self._frame_rate_hz)
                parameter_names = list(inspect.signature(tracker.update).parameters)
                self._trackers[category.casefold()] = category, tracker, parameter_names
        keys, parts = np.array([category.casefold() for category in categories], object), []
        for key, (category, tracker, parameter_names) in self._trackers.items():
            arguments = {name: value for name, value in frame_arguments.items() if name in parameter_names}
            tracks = tracker.update(boxes[keys == key], **arguments)
            if not isinstance(tracks, Boxes) or (len(tracks) and tracks.track_id is None):
                raise LAA3DError(
                    f"{type(tracker).__name__}.update must return Boxes with a track_id, or empty Boxes, got "
                    f"{'Boxes without one' if isinstance(tracks, Boxes) else type(tracks).__name__}. "
                    "Return boxes.replace(track_id=...)."
                )
            if len(tracks):
                parts.append(self._number_tracks(tracks, category, type(tracker).__name__))
        return Boxes.concatenate(parts or [Boxes([], [], category=[], score=[], track_id=[])])

    def _number_tracks(self, tracks: Boxes, category: str, tracker_name: str) -> Boxes:
        """Drop the untracked boxes of `tracks`, and replace their ids by numbers that are unique across classes."""
        all_ids = [str(track_id) for track_id in np.asarray(tracks.track_id)]
        track_ids = [track_id for track_id in all_ids if track_id not in _UNTRACKED_IDS]
        if len(set(track_ids)) < len(track_ids):
            raise LAA3DError(f"{tracker_name}.update returned the same track_id twice in one frame: {track_ids}.")
        tracks, numbers = tracks[~np.isin(all_ids, _UNTRACKED_IDS)], self._track_numbers
        return tracks.replace(
            category=category,
            score=1.0 if tracks.score is None else tracks.score,
            track_id=[str(numbers.setdefault((category, track_id), len(numbers) + 1)) for track_id in track_ids],
        )
