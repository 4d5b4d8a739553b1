"""Plan the sequences, simulate them in parallel, and write the dataset."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np

from laa3d_devkit.errors import LAA3DError, log_warning
from laa3d_devkit.facade import LAA3D
from laa3d_devkit.media import Image, write_image
from laa3d_devkit.sim.labels import SequenceLabels, build_labels, write_meshes
from laa3d_devkit.sim.output_directory import SimulationDirectory
from laa3d_devkit.sim.sequence_plan import SequencePlan, load_aircraft_models, plan_sequences
from laa3d_devkit.sim.settings import Settings, is_image_background, load_settings, resolve_paths
from laa3d_devkit.sim.staged_sequence import StagedSequence
from laa3d_devkit.tables.storage.manifest import is_dataset
from laa3d_devkit.tables.writer import check_not_laa3d_layout, write_dataset
from laa3d_devkit.utils.files import resolve_path
from laa3d_devkit.utils.text import show_progress
from laa3d_devkit.utils.typing import FloatArray, PathLike

_MAX_THREADED_FRAMES = 600  # up to this count, process startup costs more than GIL contention


def simulate(
    root: PathLike,
    preset: PathLike | Settings = "mini",
    seed: int = 0,
    *,
    images: bool = True,
    force: bool = False,
    workers: int | None = None,
    **changes: Any,
) -> LAA3D:
    """Write a simulated dataset and open it. Repeating the call resumes an interrupted run.

    Args:
        root: The output directory.
        preset: "mini", "small", "full", a TOML file or a `Settings`.
        seed: The random seed. With the settings, it determines the data.
        images: Whether to render images. If False, the boxes are the same but have no visibility.
        force: Whether to replace an existing dataset or an unfinished run with other settings.
        workers: The number of parallel workers; by default one per core. It does not affect the data.
        **changes: Fields of `Settings` to override, such as `look="clean"`.
    """
    from joblib import Parallel, delayed

    if not isinstance(seed, Integral) or not 0 <= seed < 2**63:
        raise LAA3DError(f"seed must be an integer from 0 to 2**63 - 1, got {seed!r}.")
    if workers is not None and (not isinstance(workers, Integral) or workers < 1):
        raise LAA3DError(f"workers must be an integer >= 1, got {workers!r}.")
    settings = resolve_paths(load_settings(preset).replace(**changes), Path.cwd())
    output_directory = SimulationDirectory.from_settings(resolve_path(root), settings, int(seed), bool(images))
    if not force:
        _check_no_other_data(output_directory)
    plans, models = plan_sequences(settings, int(seed)), list(load_aircraft_models(settings).values())
    if images:
        _prepare_renderer(settings, plans[0])

    with output_directory.acquire_lock():
        write_meshes(models, output_directory)  # first, as a failure here would abandon running workers
        use_threads = sum(plan.frame_count for plan in plans) <= _MAX_THREADED_FRAMES
        pool = Parallel(workers or -1, prefer="threads" if use_threads else None, return_as="generator")
        results = pool(
            delayed(_simulate_sequence)(plan, settings, output_directory if images else None, os.getpid())
            for plan in plans
        )
        sequence_labels: list[SequenceLabels] = list(show_progress(results, "Simulating", len(plans), "sequence"))
        planned_count = sum(len(plan.aircraft) for plan in plans)
        placed_count = sum(len(sequence.types) for sequence in sequence_labels)
        if placed_count < 0.9 * planned_count:
            log_warning(
                f"Only {placed_count:,} of {planned_count:,} aircraft could be placed. Reduce aircraft or focal_px."
            )
        write_dataset(
            output_directory.root,
            build_labels(sequence_labels, settings, models, output_directory, images),
            force=force,
            check_labels=False,
        )
    return LAA3D(output_directory.root)


def _check_no_other_data(output_directory: SimulationDirectory) -> None:
    check_not_laa3d_layout(output_directory.root)
    if is_dataset(output_directory.root):
        raise LAA3DError(
            f"{output_directory.root} holds a dataset already. Choose a different output directory, "
            "or replace the dataset with --force (force=True)."
        )
    if other_runs := output_directory.list_other_runs():
        raise LAA3DError(
            f"{other_runs[0]} holds an unfinished run with other settings, input files or devkit version. Resume it "
            "with what its settings.json says, or discard it with --force (force=True)."
        )


def _prepare_renderer(settings: Settings, plan: SequencePlan) -> None:
    """Validate background images before anything is written, and JIT-compile once instead of in every worker."""
    from tqdm import tqdm

    from laa3d_devkit.sim.renderer import SequenceRenderer
    from laa3d_devkit.sim.scenery.sky import read_background_image

    for path in filter(is_image_background, set(settings.backgrounds)):
        read_background_image(Path(path))
    warm_up_settings = Settings(splits=settings.splits, image_size=(64, 36), focal_px=(50, 50))
    trial_plan = replace(
        plan, frame_count=1, seed=0, background="sky", rig="pan", aircraft=("taxi-16",) * 2, swarm_size=0
    )
    with tqdm(desc="Preparing the renderer (about 10 s on first use)", bar_format="{desc}", leave=False, disable=None):
        next(SequenceRenderer(StagedSequence.from_plan(trial_plan, warm_up_settings), "clean").iter_frames())


def _simulate_sequence(
    plan: SequencePlan, settings: Settings, output_directory: SimulationDirectory | None, caller_pid: int
) -> SequenceLabels:
    """Return one sequence's labels, and render its images into `output_directory` unless they already exist."""
    sequence = StagedSequence.from_plan(plan, settings)
    visibility = output_directory.load_progress(plan.name, plan.frame_count) if output_directory else None
    if output_directory and visibility is None:
        import cv2

        from laa3d_devkit.sim.renderer import SequenceRenderer

        if os.getpid() != caller_pid:
            cv2.setNumThreads(1)  # other workers occupy the other cores
        renderer = SequenceRenderer(sequence, settings.look)
        visibility = np.empty((plan.frame_count, len(sequence.flights)))
        images = _record_visibility(renderer.iter_frames(), visibility)
        compression_rng = plan.make_rng("compression")
        if compression_rng.random() < settings.compression_share:
            from laa3d_devkit.sim.raster.compression import CRF_RANGE, compress_frames

            images = compress_frames(images, settings.image_size, int(compression_rng.integers(*CRF_RANGE)))
        for frame_number, image in enumerate(images):
            write_image(
                output_directory.root / output_directory.get_image_path(plan.name, frame_number),
                image,
                renderer.jpeg_quality,
            )
        output_directory.save_progress(plan.name, visibility)
    return SequenceLabels.from_sequence(sequence, visibility)


def _record_visibility(frames: Iterable[tuple[Image, FloatArray]], visibility: FloatArray) -> Iterator[Image]:
    """Yield the images of `frames`, and store their aircraft's visibility in the rows of `visibility`."""
    for frame_index, (image, frame_visibility) in enumerate(frames):
        visibility[frame_index] = frame_visibility
        yield image
