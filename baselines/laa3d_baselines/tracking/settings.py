"""The trackers' settings, for all classes or per class. `fit-tracker` writes them as TOML."""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from laa3d_baselines.config.sections import NonNegativeInt, PositiveFloat, PositiveInt, Section
from laa3d_baselines.registry import IMPORT_HINT, TRACKERS, ClassT
from laa3d_devkit.errors import LAA3DError, NotFoundError
from laa3d_devkit.utils.atomic import write_file_atomically
from laa3d_devkit.utils.config import convert_settings, read_toml
from laa3d_devkit.utils.files import check_not_exists, resolve_path
from laa3d_devkit.utils.typing import PathLike

Score = Annotated[float, Meta(le=1e300)]


class AB3DMOTSettings(Section, frozen=True, kw_only=True):
    """Settings of `ab3dmot`, whose unit of time is one frame. The defaults are the original's distance-based preset."""

    min_score: Score = -math.inf
    """Detections that score less are not used."""
    gate_m: PositiveFloat = 6.0
    """The maximum distance of a match, applied after the assignment."""
    solver: Literal["hungarian", "greedy"] = "hungarian"
    min_hits: PositiveInt = 3
    max_age: PositiveInt = 2
    """A track ends at this many misses in a row."""
    measurement_variance: PositiveFloat = 1.0
    position_variance: PositiveFloat = 1.0
    velocity_variance: PositiveFloat = 0.01
    """With the one above: the process noise of a frame."""


class RaySettings(Section, frozen=True, kw_only=True):
    """Settings of `ray`. Noise parameters are standard deviations."""

    min_score: Score = -math.inf
    """Detections that score less are not used."""
    sure_score: Score | None = None
    """Detections that score less start no track, and only extend tracks that are unmatched after the first pass.

    None is 0.3 for probabilities, and 0.3 times the highest score for scores of another scale.
    """
    range_error: PositiveFloat = 0.04
    """Along the viewing ray, as a fraction of the range."""
    range_std_scale: PositiveFloat = 1.0
    """Results with `range_std_m` use that, times this, in place of `range_error`."""
    pixel_error_px: PositiveFloat = 3.0
    """Across the viewing ray."""
    least_error_m: PositiveFloat = 0.03
    """In every direction, at any range."""
    speed_m_s: PositiveFloat = 10.0
    """Of a new track."""
    acceleration_m_s2: PositiveFloat = 2.0
    """By how much the velocity changes in one second."""
    panning_rad_s2: PositiveFloat = 0.05
    """The same for the camera's angular velocity, where its pose is unknown."""
    gate: PositiveFloat = 20.0
    """The largest squared Mahalanobis distance of a match."""
    min_hits: PositiveInt = 2
    coast_frames: NonNegativeInt = 1
    """For so many misses, a track's predicted box is still reported."""
    max_gap_s: PositiveFloat = 2.0
    """The longest gap after which a track can be re-identified."""


ClassSettings = AB3DMOTSettings | RaySettings
SETTINGS_TYPES: dict[str, type[ClassSettings]] = {"ab3dmot": AB3DMOTSettings, "ray": RaySettings}


def register_tracker(name: str) -> Callable[[ClassT], ClassT]:
    """Return a class decorator that makes a user-defined tracker available as `name`, like `ray`.

    The constructor's parameters with defaults are the settings. `update(boxes)` receives one class's detections in one
    frame, and returns `Boxes` with `track_id`. It may also declare `camera`, `world_T_camera`, `elapsed_frames` and
    `elapsed_s`, and the constructor `frame_rate_hz`. Each class of each sequence has its own instance.
    """
    return TRACKERS.make_decorator(name, SETTINGS_TYPES)


def _format_tracker_names() -> str:
    return ", ".join([*SETTINGS_TYPES, *TRACKERS.plugins])


class TrackerSettings(Section, frozen=True, kw_only=True):
    """A tracker with changes to its defaults: `all` for every class, and `classes` for one."""

    tracker: str = "ray"
    """`ab3dmot`, `ray`, or a name from `register_tracker`."""
    fitted_on: str = ""
    """Identifies the frames that `fit_tracker` used, so that tracking the same ones can be reported."""
    all: dict[str, Any] = {}  # noqa: RUF012  msgspec copies it
    classes: dict[str, dict[str, Any]] = {}  # noqa: RUF012

    def __post_init__(self) -> None:
        if self.tracker not in SETTINGS_TYPES and not TRACKERS.find_plugin(self.tracker):
            raise NotFoundError(
                f"There is no tracker {self.tracker!r}. Choose from: {_format_tracker_names()}. {IMPORT_HINT}"
            )
        if len({name.casefold() for name in self.classes}) < len(self.classes):
            raise LAA3DError("Two of the classes have the same name in another letter case. Merge them.")
        for name in ("", *self.classes):
            self.of(name)

    def of(self, category: str) -> ClassSettings:
        """Return the settings of the class `category`."""
        class_changes = {name.casefold(): changes for name, changes in self.classes.items()}.get(
            category.casefold(), {}
        )
        description = f"A setting of {self.tracker}" + (f" for {category}" if class_changes else "")
        settings_type: Any = SETTINGS_TYPES.get(self.tracker) or TRACKERS.plugins[self.tracker].settings_type
        return convert_settings(self.all | class_changes, settings_type, description)

    def save(self, path: PathLike, *, force: bool = False) -> None:
        """Write the settings to `path` as TOML. `force` replaces an existing file."""
        check_not_exists(resolve_path(path), force=force)
        with write_file_atomically(resolve_path(path)) as temporary_path:
            temporary_path.write_bytes(msgspec.toml.encode(self))


def load_tracker(source: TrackerSettings | PathLike = "ray") -> TrackerSettings:
    """Load tracker settings from `source`: a tracker's name for its defaults, or a TOML file."""
    if isinstance(source, TrackerSettings):
        return source
    if (name := str(source).casefold()) in SETTINGS_TYPES:
        return msgspec.convert({"tracker": name}, TrackerSettings)
    if not isinstance(source, str | os.PathLike):
        raise LAA3DError(f"tracker must be a name, a file, TrackerSettings or an instance with update, got {source!r}.")
    if isinstance(source, str) and "." not in source and TRACKERS.find_plugin(source):
        return TrackerSettings(tracker=source)
    if not resolve_path(source).exists():
        raise NotFoundError(
            f"There is no tracker {str(source)!r}. Give {_format_tracker_names()}, or a file from fit-tracker. "
            f"{IMPORT_HINT}"
        )
    settings = read_toml(resolve_path(source))
    try:
        if misplaced_keys := [
            name
            for name in settings
            if any(name in settings_type.__struct_fields__ for settings_type in SETTINGS_TYPES.values())
        ]:
            raise LAA3DError(f"{misplaced_keys[0]} stands outside a section. Put it under [all] or [classes.NAME].")
        return convert_settings(settings, TrackerSettings, "A setting")
    except LAA3DError as error:
        raise LAA3DError(f"{source}: {error}") from error
