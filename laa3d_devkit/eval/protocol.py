"""Evaluation protocols: the limits and options that the metrics depend on. They are saved with every result."""

from __future__ import annotations

import math
import os
from typing import Any, Literal

import msgspec
import numpy as np

from laa3d_devkit.dataset import BaseDataset
from laa3d_devkit.errors import LAA3DError, NotFoundError
from laa3d_devkit.utils.config import convert_settings, read_toml
from laa3d_devkit.utils.files import resolve_path
from laa3d_devkit.utils.typing import PathLike


class ClassLimits(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The limits of one class."""

    max_range_m: float
    """Ground truth and results farther from the camera are excluded."""
    ap_thresholds_m: tuple[float, ...]
    """AP is the mean over these center distance thresholds."""
    max_ate_m: float
    max_aoe_deg: float
    max_ase_m: float
    """Like `max_ate_m` and `max_aoe_deg`: the error at which its term in ADS reaches 0."""
    track_gate_m: float
    """Maximum center distance at which a track matches a ground-truth box."""

    def __post_init__(self) -> None:
        for name, value in msgspec.structs.asdict(self).items():
            if not np.size(value) or not np.all(np.isfinite(value) & (np.asarray(value) > 0)):
                raise LAA3DError(f"{name} must be positive and finite, not {value}.")
        if len(set(self.ap_thresholds_m)) < len(self.ap_thresholds_m):
            raise LAA3DError(f"ap_thresholds_m names a distance twice: {list(self.ap_thresholds_m)}.")

    @classmethod
    def for_range(cls, max_range_m: float) -> ClassLimits:
        """Create limits in the proportions to `max_range_m` that all three LAA3D classes use."""
        one, two, four, eight = (max_range_m * percent / 100 for percent in (1, 2, 4, 8))
        return cls(float(max_range_m), (one, two, four, eight), four, 45.0, 0.5, four)


def _build_laa3d_class_limits() -> dict[str, ClassLimits]:
    ranges_m = {"MAV": 100, "eVTOL": 150, "Helicopter": 300}
    return {name: ClassLimits.for_range(range_m) for name, range_m in ranges_m.items()}


class Protocol(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Evaluation settings. The defaults are the protocol `laa3d`, which follows the paper's text."""

    name: str = "custom"
    min_size_px: float = 0.0
    """Boxes are excluded if the longer side of their 2D box is below this."""
    match_order: Literal["score", "distance"] = "score"
    """Greedy matching order for AP: by descending score, or by ascending center distance."""
    angles: Literal["pilot", "stored"] = "pilot"
    """For AOE: yaw, pitch and roll, or the extrinsic xyz angles of the authors' files."""
    max_boxes_per_frame: int = 500
    classes: dict[str, ClassLimits] = msgspec.field(default_factory=_build_laa3d_class_limits)

    def __post_init__(self) -> None:
        if not 0 <= self.min_size_px < math.inf or self.max_boxes_per_frame < 1:
            raise LAA3DError(
                f"min_size_px must be >= 0 and max_boxes_per_frame >= 1, "
                f"got {self.min_size_px} and {self.max_boxes_per_frame}."
            )
        if self.match_order not in ("score", "distance") or self.angles not in ("pilot", "stored"):
            raise LAA3DError(
                'match_order must be "score" or "distance", and angles "pilot" or "stored"; '
                f"got {self.match_order!r} and {self.angles!r}."
            )
        if not self.classes or len({name.casefold() for name in self.classes}) < len(self.classes):
            raise LAA3DError("A protocol needs at least one [classes.NAME], and each name only once in any case.")

    def replace(self, **fields: Any) -> Protocol:
        """Return a copy with `fields` replaced."""
        return Protocol(**msgspec.structs.asdict(self) | fields)

    def to_toml(self) -> str:
        """Serialize to the text of a protocol file."""
        return msgspec.toml.encode(self).decode()


_BUILTIN_PROTOCOLS: dict[str, dict[str, Any]] = {
    "laa3d": {},
    "authors": {"min_size_px": 32.0, "match_order": "distance", "angles": "stored"},
}


def load_protocol(source: Protocol | PathLike = "laa3d") -> Protocol:
    """Load the protocol `source`: `laa3d`, `authors`, the path of a TOML file, or a `Protocol`.

    A modified protocol with a built-in name gets the suffix ", changed".
    """
    if isinstance(source, str) and source.casefold() in _BUILTIN_PROTOCOLS:
        return Protocol(name=source.casefold(), **_BUILTIN_PROTOCOLS[source.casefold()])
    if not isinstance(source, Protocol | str | os.PathLike):
        raise LAA3DError(f"A protocol is laa3d, authors, a TOML file or a Protocol, not a {type(source).__name__}.")
    protocol = source if isinstance(source, Protocol) else _read_protocol(source)
    if protocol.name.casefold() in _BUILTIN_PROTOCOLS and protocol != load_protocol(protocol.name):
        return protocol.replace(name=f"{protocol.name}, changed")
    return protocol


def _read_protocol(source: PathLike) -> Protocol:
    path = resolve_path(source)
    if not os.path.exists(path):
        raise NotFoundError(f"There is no protocol {str(source)!r}. Give laa3d, authors or the path of a TOML file.")
    settings = read_toml(path)
    try:
        classes = settings.get("classes")
        if isinstance(classes, dict):
            for name, limits in classes.items():
                convert_settings(limits, ClassLimits, f"A limit of {name}")  # so that an error names the class
        protocol = convert_settings(settings, Protocol, "A setting")
    except LAA3DError as error:
        raise LAA3DError(f"{source}: {error} `laa3d protocol ROOT` prints a valid file to start from.") from error
    return protocol.replace(name=path.name) if protocol.name == "custom" else protocol


def starter_protocol(ds: BaseDataset) -> Protocol:
    """Create a protocol for the classes of `ds`. LAA3D's classes keep their limits; others use their maximum range."""
    store, rows = ds.selection.store, ds.selection.get_row_indices("annotation")
    farthest_m = np.zeros(store.row_counts["category"])
    np.maximum.at(farthest_m, store.get_column("annotation", "category")[rows], store.get_box_geometry(rows).range_m)
    laa3d_limits = {name.casefold(): limits for name, limits in _build_laa3d_class_limits().items()}
    classes = {
        name: laa3d_limits.get(name.casefold()) or ClassLimits.for_range(_round_up(range_m or 100))
        for name, range_m in zip(store.categories, farthest_m.tolist(), strict=True)
    }
    return Protocol(classes=classes)


def _round_up(value: float) -> float:
    decade = 10.0 ** math.floor(math.log10(value))
    return next(decade * step for step in (1, 1.5, 2, 3, 5, 7.5, 10) if decade * step >= value)
