"""Assign scenes, cameras and aircraft to sequences by stratified sampling, so that all splits have the same mix."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from laa3d_devkit.errors import LAA3DError, NotFoundError
from laa3d_devkit.sim.aircraft import AircraftModel, MeshType, load_model, type_names
from laa3d_devkit.sim.motion.manoeuvres import MANEUVERS
from laa3d_devkit.sim.motion.recorded import read_recording
from laa3d_devkit.sim.motion.rigs import RIGS
from laa3d_devkit.sim.sampling import Rng, make_rng, sample_stratified
from laa3d_devkit.sim.scenery.weather import WEATHER_PRESETS
from laa3d_devkit.sim.settings import PRESETS, Settings, SplitSettings, is_image_background
from laa3d_devkit.utils.text import format_suggestion

T = TypeVar("T")

TypeSpec = str | MeshType

MAX_RANGE_M = 450
"""The maximum distance of an aircraft from the camera. Hills begin beyond it."""


@dataclass(frozen=True)
class SequencePlan:
    """The parameters of one sequence, before its motion is simulated."""

    name: str
    split: str
    frame_count: int
    seed: int
    background: str
    condition: str
    rig: str
    focal_px: float
    has_zoom: bool
    aircraft: tuple[TypeSpec, ...]
    swarm_size: int
    """The number of leading entries of `aircraft` that fly in formation."""

    def make_rng(self, purpose: str) -> Rng:
        return make_rng(self.seed, self.name, purpose)


def load_aircraft_models(settings: Settings) -> dict[TypeSpec, AircraftModel]:
    """Load the types of `settings`. By default, built-in types of classes that are not simulated are omitted."""
    classes = {class_settings.name: class_settings for class_settings in settings.classes}
    builtin_types = settings.types
    if builtin_types is None:
        builtin_types = tuple(name for category in classes for name in type_names(category))
    type_specs: list[TypeSpec] = [*builtin_types, *settings.mesh_types]
    models = {type_spec: load_model(type_spec) for type_spec in type_specs}
    if not models:
        raise LAA3DError(f"No aircraft type belongs to the classes {list(classes)}. Add some to mesh_types.")
    covered_categories = {model.category for model in models.values()}
    if settings.types is None and (empty_categories := [name for name in classes if name not in covered_categories]):
        raise LAA3DError(
            f"No aircraft type has the class {empty_categories[0]!r}. Add one to mesh_types, or use a built-in class. "
            + format_suggestion(
                empty_categories[0], [class_settings.name for class_settings in PRESETS["full"].classes]
            )
        )
    if len({model.name.casefold() for model in models.values()}) < len(models):
        mesh_type_names = [mesh_type.name for mesh_type in settings.mesh_types]
        raise LAA3DError(f"One of the mesh_types {mesh_type_names} has the name of a built-in type. Rename it.")
    for model in models.values():
        if model.category not in classes:
            raise LAA3DError(f"Type {model.name!r} is of the class {model.category!r}. Add that to classes.")
        near_m, far_m = classes[model.category].range_m
        if not 1.25 * max(near_m, 2 * model.span_m) <= far_m <= MAX_RANGE_M:
            raise LAA3DError(
                f"Type {model.name!r}, {model.span_m:.3g} m across, does not fit in {near_m:g} to {far_m:g} m. "
                f"Check its span_m, or widen the range_m of {model.category!r}. Its upper limit must be at least "
                f"1.25 times the lower limit and 2.5 times the span, and at most {MAX_RANGE_M} m."
            )
    return models


def _check_names(description: str, names: Iterable[str], valid_names: Iterable[str]) -> None:
    choices = list(valid_names)
    for name in names:
        if name not in choices:
            raise NotFoundError(f"There is no {description} {name!r}. {format_suggestion(name, choices)}")


def plan_sequences(settings: Settings, seed: int) -> list[SequencePlan]:
    """Plan every sequence of a dataset.

    Raises:
        LAA3DError: If `settings` names an unknown option or cannot be simulated.
    """
    models = load_aircraft_models(settings)
    builtin_backgrounds = (name for name in settings.backgrounds if not is_image_background(name))
    _check_names("background", builtin_backgrounds, PRESETS["full"].backgrounds)
    _check_names("condition", settings.conditions, WEATHER_PRESETS)
    _check_names("rig", settings.rigs, RIGS)
    _check_names("manoeuvre", settings.manoeuvres, MANEUVERS)
    _check_names("type to hold out called", settings.held_out_types, (model.name for model in models.values()))
    for path in settings.recordings:
        read_recording(path).check_duration(
            (max(split.frames for split in settings.splits) - 1) / settings.frame_rate_hz
        )
    return [plan for split in settings.splits for plan in _plan_split(settings, split, models, seed)]


def _sample_balanced(rng: Rng, options: Sequence[T], count: int) -> list[T]:
    return [options[index] for index in sample_stratified(rng, [1] * len(options), count)]


def _plan_split(
    settings: Settings, split: SplitSettings, models: dict[TypeSpec, AircraftModel], seed: int
) -> list[SequencePlan]:
    rng, count = make_rng(seed, split.name, "plan"), split.sequences
    quantiles = (rng.permutation(count) + rng.random(count)) / count
    min_focal_px, max_focal_px = settings.focal_px
    focal_px = min_focal_px * (max_focal_px / min_focal_px) ** (quantiles**2.3)
    zooms = sample_stratified(rng, [1 - settings.zoom_share, settings.zoom_share], count)
    rigs = _sample_balanced(rng, settings.rigs, count)
    aircraft_sets = _sample_aircraft(rng, settings, split, models)
    # A separate generator keeps the aircraft and focal lengths independent of the backgrounds.
    scene_rng = make_rng(seed, split.name, "scenes")
    background_indices = sample_stratified(scene_rng, [1] * len(settings.backgrounds), count)
    # Cycle through the conditions within each background, which balances the pairs.
    condition_indices = np.argsort(np.argsort(background_indices, kind="stable")) + scene_rng.integers(
        len(settings.conditions)
    )
    return [
        SequencePlan(
            f"{split.name}-{i:04d}",
            split.name,
            split.frames,
            seed,
            settings.backgrounds[background_indices[i]],
            settings.conditions[condition_indices[i] % len(settings.conditions)],
            rigs[i],
            float(focal_px[i]),
            bool(zooms[i]),
            *aircraft_sets[i],
        )
        for i in range(count)
    ]


def _sample_aircraft(
    rng: Rng, settings: Settings, split: SplitSettings, models: dict[TypeSpec, AircraftModel]
) -> list[tuple[tuple[TypeSpec, ...], int]]:
    """Return the aircraft types and the swarm size of each sequence."""
    excluded_names = settings.held_out_types if split.name == "train" else ()
    weighted_types = [
        type_spec
        for type_spec, model in models.items()
        if model.name not in excluded_names
        for _ in range(model.prevalence)
    ]
    types_by_class = {
        class_settings: [type_spec for type_spec in weighted_types if models[type_spec].category == class_settings.name]
        for class_settings in settings.classes
    }
    types_by_class = {class_settings: members for class_settings, members in types_by_class.items() if members}
    if not types_by_class:
        raise LAA3DError(f"held_out_types={list(excluded_names)} leaves no type to train on. Hold out fewer.")

    min_count, max_count = settings.aircraft
    possible_counts = np.arange(min_count, max_count + 1)
    weights = np.where(possible_counts, 1, 0.12) / (1 + (possible_counts - min_count) / 4) ** 2
    counts = possible_counts[sample_stratified(rng, weights.tolist(), split.sequences)]
    is_swarm = np.array(sample_stratified(rng, [1 - settings.swarm_share, settings.swarm_share], len(counts)), bool) & (
        max_count > 1
    )
    counts[is_swarm] = rng.integers(
        max(min_count, (max_count + 1) // 2, min(max_count, 2)), max_count + 1, is_swarm.sum()
    )
    # A swarm is three quarters of its sequence's aircraft. Swarms and replays count toward the first class.
    swarm_sizes = np.where(is_swarm, counts - counts // 4, 0)
    reserved = np.maximum(swarm_sizes, np.minimum(counts, bool(settings.recordings)))
    class_weights = np.array([class_settings.share for class_settings in types_by_class])
    target_counts = class_weights / class_weights.sum() * max(counts.sum(), 1)
    target_counts[0] = max(target_counts[0] - reserved.sum(), 1e-9)
    class_indices = sample_stratified(rng, target_counts.tolist(), int((counts - reserved).sum()))
    type_iterators = [
        iter(_sample_balanced(rng, members, class_indices.count(i)))
        for i, members in enumerate(types_by_class.values())
    ]
    other_types = (next(type_iterators[i]) for i in class_indices)
    leaders = iter(_sample_balanced(rng, next(iter(types_by_class.values())), int(np.count_nonzero(reserved))))
    aircraft_sets = []
    for total, reserved_count, swarm_size in zip(counts.tolist(), reserved.tolist(), swarm_sizes.tolist(), strict=True):
        leading = (next(leaders),) * reserved_count if reserved_count else ()
        aircraft_sets.append(((*leading, *(next(other_types) for _ in range(total - reserved_count))), swarm_size))
    return aircraft_sets
