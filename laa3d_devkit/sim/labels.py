"""Convert staged sequences to the tables of a dataset."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

from laa3d_devkit.sim.aircraft import AircraftModel
from laa3d_devkit.sim.output_directory import SimulationDirectory
from laa3d_devkit.sim.scenery.weather import WEATHER_PRESETS
from laa3d_devkit.sim.sequence_plan import SequencePlan
from laa3d_devkit.sim.settings import Settings, is_image_background
from laa3d_devkit.sim.staged_sequence import StagedSequence
from laa3d_devkit.tables.arrow import Table, make_dictionary_array, make_table
from laa3d_devkit.tables.schema.records import SCHEMA
from laa3d_devkit.tables.storage.journal import build_aircraft_type_table
from laa3d_devkit.tables.storage.label_tables import Labels
from laa3d_devkit.utils.typing import AnyArray, FloatArray


@dataclass(frozen=True, eq=False)
class SequenceLabels:
    """The labels of one sequence, as a worker returns them."""

    plan: SequencePlan
    frames: dict[str, AnyArray]
    annotations: dict[str, AnyArray]
    types: list[str]
    maneuvers: list[str]
    """One entry per track, like `types`."""

    @classmethod
    def from_sequence(cls, sequence: StagedSequence, visibility: FloatArray | None) -> SequenceLabels:
        """Collect the labels of `sequence`. `visibility` is (frames, tracks), or None if no images were rendered."""
        annotations = sequence.compute_annotations()
        if visibility is not None:
            annotations["visibility"] = visibility[annotations["frame"], annotations["track"]].round(3)
        frames = {
            "timestamp": sequence.times_s,
            "fx": sequence.cameras.fx,
            "world_T_camera": sequence.world_T_camera.vector,
        }
        flights = sequence.flights
        return cls(
            sequence.plan,
            frames,
            annotations,
            [flight.model.name for flight in flights],
            [flight.maneuver for flight in flights],
        )


def _concatenate_columns(parts: Sequence[dict[str, AnyArray]]) -> dict[str, AnyArray]:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def build_labels(
    sequence_labels: Sequence[SequenceLabels],
    settings: Settings,
    models: Sequence[AircraftModel],
    output_directory: SimulationDirectory,
    images: bool,
) -> Labels:
    """Build the tables of the dataset. `images` is whether image files were written."""
    plans, (width, height) = [sequence.plan for sequence in sequence_labels], settings.image_size
    lengths = np.array([plan.frame_count for plan in plans])
    first_frame_indices, sequence_indices = np.cumsum(lengths) - lengths, np.repeat(np.arange(len(plans)), lengths)
    frames = _concatenate_columns([sequence.frames for sequence in sequence_labels])
    constant_columns = {"cx": width / 2, "cy": height / 2, "image_width": width, "image_height": height}
    frame_table = make_table(
        sequence=make_dictionary_array(sequence_indices, [plan.name for plan in plans]),
        number=np.arange(len(sequence_indices)) - first_frame_indices[sequence_indices],
        image=[
            output_directory.get_image_path(plan.name, number) for plan in plans for number in range(plan.frame_count)
        ]
        if images
        else None,
        fy=frames["fx"],
        **frames,
        **{name: np.full(len(sequence_indices), value) for name, value in constant_columns.items()},
    )

    categories, names = [class_settings.name for class_settings in settings.classes], [model.name for model in models]
    boxes = _concatenate_columns([sequence.annotations for sequence in sequence_labels])
    boxes["frame"] += np.repeat(
        first_frame_indices, [len(sequence.annotations["frame"]) for sequence in sequence_labels]
    )
    type_indices = np.concatenate(
        [np.array([*map(names.index, labels.types)], int)[labels.annotations["track"]] for labels in sequence_labels]
    )
    annotation_table = make_table(
        category=make_dictionary_array(
            np.array([categories.index(model.category) for model in models])[type_indices], categories
        ),
        aircraft_type=make_dictionary_array(type_indices, names),
        track_id=make_dictionary_array(boxes.pop("track"), [str(track) for track in range(settings.aircraft[1])]),
        **boxes,
    )
    split_of_frame = np.array([plan.split for plan in plans])[sequence_indices]
    return Labels(
        frame_table,
        annotation_table,
        _build_sequence_table(sequence_labels, settings),
        build_aircraft_type_table(
            [
                model.to_type_label(output_directory.get_mesh_path(number, model.name))
                for number, model in enumerate(models)
            ]
        ),
        categories,
        {split.name: np.flatnonzero(split_of_frame == split.name) for split in settings.splits},
        notes=[
            f"Made by the devkit's simulator, seed {plans[0].seed}. It is not LAA3D, and its scores are not LAA3D's."
        ],
    )


def _build_sequence_table(sequence_labels: Sequence[SequenceLabels], settings: Settings) -> Table:
    plans = [sequence.plan for sequence in sequence_labels]
    conditions = [None if is_image_background(plan.background) else WEATHER_PRESETS[plan.condition] for plan in plans]
    tags = [
        {"rig": labels.plan.rig, "look": settings.look, "manoeuvres": ",".join(labels.maneuvers)}
        for labels in sequence_labels
    ]
    return make_table(
        name=[plan.name for plan in plans],
        frame_rate_hz=np.full(len(plans), settings.frame_rate_hz),
        domain=["sim"] * len(plans),
        background=[Path(plan.background).name for plan in plans],
        weather=[condition and condition.weather for condition in conditions],
        time_of_day=[condition and condition.time_of_day for condition in conditions],
        tags=pa.array([list(sequence_tags.items()) for sequence_tags in tags], SCHEMA["sequence"]["tags"].type),
    )


def write_meshes(models: Sequence[AircraftModel], output_directory: SimulationDirectory) -> None:
    """Write the mesh files that the aircraft type table refers to."""
    for type_index, model in enumerate(models):
        model.write_mesh(output_directory.root / output_directory.get_mesh_path(type_index, model.name))
