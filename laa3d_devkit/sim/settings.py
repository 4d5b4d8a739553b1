"""Simulator settings and presets."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from msgspec import Meta

from laa3d_devkit.errors import LAA3DError, NotFoundError
from laa3d_devkit.sim.aircraft import MeshType
from laa3d_devkit.utils.config import convert_settings, read_toml
from laa3d_devkit.utils.files import resolve_path
from laa3d_devkit.utils.text import format_suggestion
from laa3d_devkit.utils.typing import PathLike

PositiveFloat = Annotated[float, Meta(gt=0, le=1e6)]
UnitFraction = Annotated[float, Meta(ge=0, le=1)]
Count = Annotated[int, Meta(ge=1, le=1_000_000)]
ImageLength = Annotated[int, Meta(ge=32, le=8192)]
AircraftCount = Annotated[int, Meta(ge=0, le=200)]
Names = Annotated[tuple[str, ...], Meta(min_length=1)]

_MAX_FRAME_COUNT = 100_000_000


class SplitSettings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A split called `name`, with `sequences` sequences of `frames` frames each."""

    name: Annotated[str, Meta(pattern=r"^[A-Za-z0-9_-]{1,64}\Z")]
    sequences: Count
    frames: Count


class ClassSettings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A class called `name`, its relative frequency `share`, and its (min, max) camera distance `range_m`."""

    name: str
    share: PositiveFloat
    range_m: tuple[PositiveFloat, PositiveFloat]


class Settings(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The settings that, with the seed, determine every label and pixel.

    Entries of `manoeuvres`, `rigs`, `backgrounds` and `conditions` are equally likely. Repeat a name to weight it.
    """

    splits: Annotated[tuple[SplitSettings, ...], Meta(min_length=1)]
    classes: tuple[ClassSettings, ...] = (
        ClassSettings("MAV", 0.57, (4, 100)),
        ClassSettings("eVTOL", 0.33, (15, 150)),
        ClassSettings("Helicopter", 0.10, (30, 300)),
    )
    """Swarms and replayed recordings use the first class."""
    types: tuple[str, ...] | None = None
    """The built-in types to use; None for all."""
    mesh_types: tuple[MeshType, ...] = ()
    """Types from mesh files, in addition to `types`."""
    held_out_types: tuple[str, ...] = ()
    """Types that are excluded from the split named train."""
    aircraft: tuple[AircraftCount, AircraftCount] = (0, 12)
    """The minimum and maximum number of aircraft per sequence. Small numbers are more likely."""
    manoeuvres: Names = ("hover", "cruise", "cruise", "turn", "turn", "roam", "survey", "take-off", "landing")
    swarm_share: UnitFraction = 0.06
    """The fraction of sequences with a swarm."""
    crossing_share: UnitFraction = 0.12
    """The fraction of aircraft that cross the line of sight to another."""
    recordings: tuple[str, ...] = ()
    """TUM trajectory files. If there are any, the first aircraft of each sequence replays a segment of one."""
    rigs: Names = ("fixed",) * 4 + ("pan",) * 4 + ("handheld",) * 3 + ("flying",)
    focal_px: tuple[PositiveFloat, PositiveFloat] = (640, 8000)
    """The focal length range. Short ones are more likely: 70% are in the lower 45% of the logarithmic range."""
    zoom_share: UnitFraction = 0.35
    """The fraction of sequences in which the focal length changes."""
    image_size: tuple[ImageLength, ImageLength] = (1280, 720)
    frame_rate_hz: Annotated[float, Meta(ge=2, le=240)] = 10.0
    backgrounds: Names = ("urban", "suburban", "mountain", "sky", "river", "forest", "farmland", "desert")
    """Built-in names, or paths of photos and 2:1 panoramas."""
    conditions: Names = ("sunrise", "clear", "cloudy", "overcast", "rain", "fog", "sunset", "night")
    look: Literal["clean", "camera"] = "camera"
    variant_share: UnitFraction = 0.0
    """The fraction of aircraft whose proportions differ from their type's. The longest side stays the type's."""
    compression_share: UnitFraction = 0.0
    """The fraction of sequences that pass through H.264 compression."""

    def __post_init__(self) -> None:
        intervals: dict[str, tuple[float, float]] = {"aircraft": self.aircraft, "focal_px": self.focal_px}
        for name, (low, high) in intervals.items():
            if low > high:
                raise LAA3DError(f"{name} is ({low:g}, {high:g}). Give the lower limit first.")
        for name, entries in (("splits", self.splits), ("classes", self.classes), ("mesh_types", self.mesh_types)):
            if len({entry.name.casefold() for entry in entries}) < len(entries):
                entry_names = [entry.name for entry in entries]
                raise LAA3DError(f"Two of the {name} {entry_names} have the same name. Rename one.")
        if (frame_count := sum(split.sequences * split.frames for split in self.splits)) > _MAX_FRAME_COUNT:
            raise LAA3DError(f"splits has {frame_count:,} frames, and the limit is {_MAX_FRAME_COUNT:,}. Use fewer.")

    def replace(self, /, **changes: Any) -> Settings:
        """Return a validated copy with `changes` applied. Lists may replace tuples, and dicts nested settings."""
        for name in changes:
            if name not in self.__struct_fields__:
                raise LAA3DError(f"There is no setting {name!r}. {format_suggestion(name, self.__struct_fields__)}")
        try:
            serializable = msgspec.to_builtins(msgspec.structs.asdict(self) | changes, enc_hook=_to_builtin)
        except TypeError as error:
            raise LAA3DError(f"A setting of the simulator is wrong: {error}.") from error
        return convert_settings(serializable, Settings, "A setting of the simulator")


def _to_builtin(value: object) -> object:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    raise TypeError(f"{value!r} is not a number, a string or a list")


def _make_splits(train: tuple[int, int], evaluation: tuple[int, int]) -> tuple[SplitSettings, ...]:
    return SplitSettings("train", *train), SplitSettings("val", *evaluation), SplitSettings("test", *evaluation)


PRESETS = {
    "mini": Settings(splits=_make_splits((9, 20), (3, 20)), aircraft=(3, 12)),
    "small": Settings(splits=_make_splits((1800, 5), (100, 30))),
    "full": Settings(splits=_make_splits((3600, 100), (1200, 100))),
}


def load_settings(preset: PathLike | Settings) -> Settings:
    """Load simulator settings.

    Args:
        preset: A preset name, a `Settings`, or a TOML file whose key `preset` names the preset that it overrides.
    """
    if isinstance(preset, Settings):
        return preset
    if isinstance(preset, str) and preset in PRESETS:
        return PRESETS[preset]
    if Path(preset).suffix.lower() != ".toml":
        raise NotFoundError(
            f"{str(preset)!r} is no preset and no .toml file. {format_suggestion(str(preset), list(PRESETS))}"
        )
    path = resolve_path(preset)
    changes = read_toml(path)
    try:
        base_preset = str(changes.pop("preset", "mini"))
        if base_preset not in PRESETS:
            raise LAA3DError(f"There is no preset {base_preset!r}. {format_suggestion(base_preset, list(PRESETS))}")
        return resolve_paths(PRESETS[base_preset].replace(**changes), path.parent)
    except LAA3DError as error:
        raise LAA3DError(f"{path}: {error}") from error


def is_image_background(background: str) -> bool:
    """Return whether `background` is a file path instead of a built-in name."""
    return bool(Path(background).suffix)


def resolve_paths(settings: Settings, base_directory: Path) -> Settings:
    """Return `settings` with absolute file paths. Relative ones are resolved against `base_directory`."""

    def make_absolute(path: str) -> str:
        return str(resolve_path(base_directory / os.path.expanduser(path)))

    return settings.replace(
        mesh_types=[
            msgspec.structs.replace(mesh_type, path=make_absolute(mesh_type.path)) for mesh_type in settings.mesh_types
        ],
        recordings=[make_absolute(path) for path in settings.recordings],
        backgrounds=[make_absolute(name) if is_image_background(name) else name for name in settings.backgrounds],
    )
