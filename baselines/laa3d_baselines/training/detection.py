"""Train a detector: build a `Job` from a recipe and a dataset, and run it."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import gather_object
from msgspec.structs import replace

from laa3d_baselines.checkpoint import Checkpoint
from laa3d_baselines.config.recipe import Recipe, load_recipe
from laa3d_baselines.data.catalog import Catalog
from laa3d_baselines.data.frames import InputFrame
from laa3d_baselines.data.labels2d import ANY_CLASS, map_class_names
from laa3d_baselines.inference.detector import Detector
from laa3d_baselines.models import DetectionModel, build_model
from laa3d_baselines.paths import open_dataset
from laa3d_baselines.training import splits
from laa3d_baselines.training.distributed import init_distributed, synchronize_errors
from laa3d_baselines.training.fingerprint import compute_fingerprint
from laa3d_baselines.training.job import Job
from laa3d_baselines.training.run_directory import RunDirectory
from laa3d_baselines.training.trainer import Trainer, TrainingResult
from laa3d_devkit import LAA3D, LAA3DError, MissingFieldError
from laa3d_devkit.errors import log_warning
from laa3d_devkit.eval import Protocol, evaluate_detection
from laa3d_devkit.formats import require_same_nose_axes
from laa3d_devkit.utils.text import format_list
from laa3d_devkit.utils.typing import PathLike

_NON_AIRCRAFT_CLASSES = ("bird", "balloon", "kite", "insect")


def train(
    recipe: Recipe | PathLike,
    dataset: LAA3D | PathLike,
    out: PathLike,
    *,
    resume: bool = False,
    init: PathLike | None = None,
    max_steps: int | None = None,
    force: bool = False,
    also: Sequence[LAA3D | PathLike] = (),
) -> TrainingResult:
    """Train a detector. Under torchrun (DDP), every process calls this function.

    Args:
        recipe: The name of a built-in recipe or a registered model, the path of a TOML file, or a `Recipe`.
        dataset: A dataset, a selection of one, or its directory.
        out: Run directory for the recipe, the checkpoints and the TensorBoard log.
        resume: Continue the run in `out`, if there is one.
        init: Checkpoint to fine-tune.
        max_steps: Stop after this step, without changing the learning-rate schedule.
        force: Replace an existing run in `out`.
        also: Additional datasets, which supply the fraction `data.also_share` of the training frames.
    """
    if max_steps is not None and max_steps < 1:
        raise LAA3DError(f"max_steps must be 1 or more, not {max_steps}.")
    if isinstance(also, LAA3D | str | os.PathLike):
        raise LAA3DError(f"also must be a list of datasets, as in also=[other], not a {type(also).__name__}.")
    accelerator, run_directory = init_distributed(), RunDirectory(out)
    with synchronize_errors(accelerator):
        settings = load_recipe(recipe)
        resume_checkpoint = run_directory.load_resume_checkpoint(resume=resume, force=force)
        if resume_checkpoint is not None:  # a setting that is newer than the checkpoint had its default value
            resume_checkpoint = dataclasses.replace(
                resume_checkpoint, recipe=Recipe().replace(resume_checkpoint.recipe).to_flat()
            )
        init_checkpoint = None if resume_checkpoint or init is None else Checkpoint.load(init)
        ds = open_dataset(dataset)
        source_checkpoint = resume_checkpoint or init_checkpoint
        checkpoint_catalog = Catalog.from_data(source_checkpoint.data) if source_checkpoint else None
        job = build_detection_job(
            settings,
            ds,
            pretrained=settings.model.pretrained and not source_checkpoint,
            checkpoint_catalog=checkpoint_catalog,
            also=[open_dataset(source) for source in also],
        )
        if init_checkpoint is not None:
            assert isinstance(job.model, DetectionModel) and checkpoint_catalog is not None
            init_checkpoint.initialize_model(job.model, job.recipe, job.model.get_incompatible_keys(checkpoint_catalog))
    return Trainer(job, run_directory, accelerator, resume_checkpoint).run(max_steps)


def build_detection_job(
    recipe: Recipe,
    ds: LAA3D,
    *,
    pretrained: bool,
    checkpoint_catalog: Catalog | None = None,
    also: Sequence[LAA3D] = (),
) -> Job:
    """Build the model, examples and validation of `recipe`. `checkpoint_catalog` is set to resume or fine-tune."""
    if ds.is_2d:
        raise MissingFieldError(
            f"{ds.root} has only 2D boxes, which give no range, size or rotation to learn. Train on a 3D dataset, "
            "and add this one with --also (also=)."
        )
    protocol = splits.resolve_protocol(ds, recipe.data.protocol)
    ranges_m = splits.get_class_ranges_m(ds, protocol)
    ranges_m = {name: range_m for name, range_m in ranges_m.items() if name not in recipe.data.background_classes}
    frames = splits.select_training_frames(ds, recipe.data)
    val_frames = splits.select_validation_frames(ds, recipe.data)
    if val_frames is not None:
        require_same_nose_axes(frames, val_frames)
        evaluate_detection(val_frames, {}, protocol=protocol)  # fail early if nothing can be evaluated
    additional_frames = [splits.select_training_frames(dataset, recipe.data) for dataset in also]
    for dataset in additional_frames:
        _check_additional_classes(dataset, list(ranges_m), recipe.data.background_classes)
    catalog = Catalog.from_dataset(frames, ranges_m).add_types(
        Catalog.from_dataset(dataset, ranges_m) for dataset in additional_frames if not dataset.is_2d
    )
    data_digests = compute_fingerprint(frames)
    if additional_frames:
        data_digests["also_sha256"] = [compute_fingerprint(dataset)["labels_sha256"] for dataset in additional_frames]
    _check_class_coverage(catalog)
    if checkpoint_catalog is not None:
        catalog = catalog.merge_checkpoint_types(checkpoint_catalog)
    torch.manual_seed(recipe.train.seed)
    model = build_model(recipe, catalog, pretrained=pretrained)
    train_settings = replace(recipe.train, precision=model.resolve_precision(recipe.train.precision))
    if not model.supports_2d_labels and (roots := [str(dataset.root) for dataset in also if dataset.is_2d]):
        raise LAA3DError(
            f"{roots[0]} has only 2D boxes, which {type(model).__name__} cannot train on. Use a ZoomLAA or center "
            "recipe, or omit this dataset from --also (also=)."
        )
    return Job(
        model=model,
        examples=model.build_examples(frames, recipe, additional_frames),
        sample_count=len(frames.frame),
        samples_per_example=recipe.mosaic.frames or 1,
        epochs=recipe.train.sim_epochs if splits.is_simulated(frames) else recipe.train.epochs,
        validate=None if val_frames is None else partial(_validate_detector, model, recipe, val_frames, protocol),
        settings=train_settings if recipe.model.pretrained else replace(train_settings, freeze_depthwise=False),
        recipe=recipe.to_flat(),
        data=catalog.to_data() | data_digests | model.get_checkpoint_metadata(),
    )


def _check_additional_classes(dataset: LAA3D, categories: Sequence[str], background_classes: Sequence[str]) -> None:
    """Raise if `dataset` has boxes of a class that the run would neither learn nor treat as a negative."""
    labeled_classes = set(dataset.annotation.to_arrow()["category"].to_pylist())
    if dataset.is_2d:
        _check_2d_classes(dataset, sorted(labeled_classes), categories, background_classes)
    elif unknown_classes := sorted(labeled_classes - {*categories, *background_classes}):
        raise LAA3DError(
            f"The additional dataset {dataset.root} has the classes {format_list(unknown_classes)}, "
            f"but the model learns "
            f"{format_list(categories)}. Rename them, deselect them, or list them in data.background_classes."
        )


def _check_2d_classes(
    dataset: LAA3D, names: Sequence[str], categories: Sequence[str], background_classes: Sequence[str]
) -> None:
    """Raise unless at most one of the class `names` of `dataset` is unmatched, and so stands for any aircraft."""
    mapped_names = map_class_names(names, categories, background_classes)
    unmatched = [name for name, mapped_name in zip(names, mapped_names, strict=True) if mapped_name == ANY_CLASS]
    if len(unmatched) > 1 or any(name.casefold().removesuffix("s") in _NON_AIRCRAFT_CLASSES for name in unmatched):
        raise LAA3DError(
            f"The additional dataset {dataset.root} has the classes {format_list(unmatched)}, but the model learns "
            f"{format_list(categories)}. One other class may stand for any aircraft. List those that are not "
            "aircraft in data.background_classes, or rename them."
        )
    if unmatched:
        log_warning(f"{dataset.root}: the class {unmatched[0]!r} is trained as an aircraft of any class.")


def _check_class_coverage(catalog: Catalog) -> None:
    present_classes = {aircraft_type.category for aircraft_type in catalog.aircraft_types}
    if not present_classes:
        raise LAA3DError(f"No training box is of the classes {format_list(catalog.categories)}. Check data.protocol.")
    if missing_classes := [name for name in catalog.categories if name not in present_classes]:
        log_warning(f"No training box is of the class {format_list(missing_classes)}, so the model will not learn it.")


def _validate_detector(
    model: DetectionModel[Any], recipe: Recipe, frames: LAA3D, protocol: Protocol, accelerator: Accelerator
) -> dict[str, float]:
    """Detect on a disjoint shard of `frames` in each process, and compute the metrics in the main process."""
    detector = Detector(model, recipe.data.input_size, recipe.train.precision)
    frame_indices = range(accelerator.process_index, len(frames.frame), accelerator.num_processes)
    with synchronize_errors(accelerator):
        detections = [
            (frame.token, boxes)
            for frame, boxes in detector.stream(InputFrame.from_sample(frames.get_sample(i)) for i in frame_indices)
        ]
    detections = gather_object(detections)
    scores: dict[str, float | None] = {}
    with synchronize_errors(accelerator):
        if accelerator.is_main_process:
            metrics = evaluate_detection(frames, dict(detections), protocol=protocol)
            # Without rotation labels ADS is None, so mAP is first and selects the best checkpoint.
            scores = {"ADS": metrics.ads, "mAP": metrics.map, "mDR": metrics.mdr, "mATE_m": metrics.mate_m}
            scores |= {"mAOE_deg": metrics.maoe_deg, "mASE_m": metrics.mase_m, "frames": len(detections)}
    return {name: score for name, score in scores.items() if score is not None}
