"""The paper's benchmark on any dataset: train recipes and evaluate detection, tracking and pose."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from laa3d_baselines.experiment_run import ExperimentRun, create_runs
from laa3d_baselines.paths import open_dataset
from laa3d_baselines.training.distributed import init_distributed
from laa3d_baselines.training.splits import check_held_out, has_split, resolve_protocol
from laa3d_devkit import LAA3D
from laa3d_devkit.errors import LAA3DError, MissingFieldError
from laa3d_devkit.eval import (
    DetectionMetrics,
    Metrics,
    PoseMetrics,
    Protocol,
    TrackingMetrics,
    evaluate_detection,
    evaluate_pose,
    evaluate_tracking,
)
from laa3d_devkit.utils.text import format_suggestion
from laa3d_devkit.utils.text_table import TextTable
from laa3d_devkit.utils.typing import PathLike

METHODS = ("centernet", "center-dorn", "monodetr", "monodgp", "monolaa", "yolo6d", "yolox-6d", "yolov5-6d")
"""The methods in the paper's tables."""

_EVALUATORS: dict[str, Callable[..., Metrics[Any]]] = {
    "detection": evaluate_detection,
    "tracking": evaluate_tracking,
    "pose": evaluate_pose,
}
TASKS = tuple(_EVALUATORS)

# The overall metrics by column header, and the per-class metrics.
_COLUMNS: dict[type, tuple[dict[str, str], tuple[str, ...]]] = {
    DetectionMetrics: ({"ADS": "ads", "mAP": "ap", "mDR": "dr", "ATE (m)": "ate_m", "AOE (deg)": "aoe_deg"}, ("ap",)),
    TrackingMetrics: ({}, TrackingMetrics.COMPARED),
    PoseMetrics: ({}, PoseMetrics.COMPARED),
}
_DIMENSIONS_NOTE = "No method reads these frames' dimensions: PnP takes those that the predicted type had in training."


def list_paper_recipes(*, cpu: bool = False) -> list[str]:
    """Return the recipe name of each of `METHODS`: the published size, or the small variant if `cpu`."""
    return [f"{name}-cpu" if cpu else {"monolaa": "monolaa-resnet152"}.get(name, name) for name in METHODS]


def benchmark(
    dataset: LAA3D | PathLike,
    recipes: Sequence[PathLike],
    out: PathLike,
    *,
    split: str = "test",
    evaluation_subset: LAA3D | None = None,
    tasks: Sequence[str] = TASKS,
    changes: Mapping[str, Any] | None = None,
    force: bool = False,
) -> dict[str, TextTable]:
    """Train each recipe and return a score table per task. Repeating the call resumes.

    Under torchrun all processes train; only the main process evaluates and returns tables.

    Args:
        dataset: The dataset, or its directory.
        recipes: Recipe names or files.
        out: The parent directory of the runs.
        split: The split to evaluate on.
        evaluation_subset: A selection of `dataset` that restricts the evaluation on `split`, but not the training.
        tasks: Names from `TASKS`.
        changes: Setting overrides for all recipes.
        force: Retrain instead of resuming.
    """
    for task in tasks:
        if task not in TASKS:
            raise LAA3DError(f"There is no task {task!r}. {format_suggestion(task, TASKS)}")
    if not (runs := create_runs(recipes, out, changes)):
        raise LAA3DError("Name at least one recipe.")
    ds = open_dataset(dataset)
    protocol = resolve_protocol(ds, runs[0].recipe.data.protocol)
    if any(resolve_protocol(ds, run.recipe.data.protocol) != protocol for run in runs):
        raise LAA3DError("The recipes have different protocols, so their scores do not compare. Set data.protocol.")
    evaluated = ds if evaluation_subset is None else evaluation_subset
    evaluate_detection(evaluated, {}, protocol=protocol, split=split)  # validate the inputs before training
    for run in runs:
        check_held_out(ds, run.recipe.data, split, "choose another --split (split=)")
    skip_reasons = {task: _get_skip_reason(task, ds, split, protocol, runs) for task in tasks}
    for run in runs:
        run.train(ds, force=force)
    if not init_distributed().is_main_process:
        return {}
    return {
        task: TextTable([], [], f"No table of {task}. {skip_reason}")
        if skip_reason
        else build_score_table({run.name: evaluate_run(task, run, ds, split, protocol, evaluated) for run in runs}, ds)
        for task, skip_reason in skip_reasons.items()
    }


def evaluate_run(
    task: str, run: ExperimentRun, ds: LAA3D, split: str, protocol: Protocol, subset: LAA3D | None = None
) -> Metrics[Any]:
    """Evaluate the trained `run` in `task` on `split` of `ds`, or of its selection `subset`, under `protocol`."""
    results = run.predict_tracks(ds, split, protocol) if task == "tracking" else run.predict_detections(ds, split)
    ds = ds if subset is None else subset
    # The run wrote this file in metres: a weak model's far or near boxes get a low score, not a unit error.
    return _EVALUATORS[task](ds, replace(ds.read_results(results), is_file=False), protocol=protocol, split=split)


def build_score_table(rows: Mapping[str, Metrics[Any]], ds: LAA3D, label: str = "recipe") -> TextTable:
    """Tabulate `rows`, the metrics of several runs in one task on `ds`. `label` heads the first column."""
    first = next(iter(rows.values()))
    assert isinstance(first, DetectionMetrics | TrackingMetrics | PoseMetrics)
    overall, by_class = _COLUMNS[type(first)]
    cells = {header: (name, first._overall_index) for header, name in overall.items()} | {
        f"{class_name} {first.COLUMNS[name].header}": (name, index)
        for index, class_name in enumerate(first.classes)
        for name in by_class
    }
    table_rows = [
        [
            row,
            *(
                metrics.COLUMNS[name].to_display_value(metrics.metric_values[name][index])
                for name, index in cells.values()
            ),
        ]
        for row, metrics in rows.items()
    ]
    task = "Tracking with AB3DMOT" if isinstance(first, TrackingMetrics) else first.TASK
    notes = get_provenance_notes(ds)
    if isinstance(first, PoseMetrics):
        notes.insert(0, _DIMENSIONS_NOTE)
    return TextTable([label, *cells], table_rows, first.scope.format_title(task), notes)


def get_provenance_notes(ds: LAA3D) -> list[str]:
    """Return the notes that must accompany scores on `ds`."""
    from_simulator = any("simulator" in note for note in ds.summary()["notes"])
    return ["These are scores on simulated data, and not on LAA3D."] if from_simulator else []


def _get_skip_reason(task: str, ds: LAA3D, split: str, protocol: Protocol, runs: Sequence[ExperimentRun]) -> str | None:
    """Return why `task` cannot be evaluated on `ds`, or None."""
    val_splits = {run.recipe.data.val_split for run in runs} if task == "tracking" else set()
    if missing := [name for name in val_splits if not has_split(ds, name)]:
        return f"The dataset has no split {min(missing)!r} to fit the tracker on (data.val_split)."
    try:
        for split_name in sorted({split, *val_splits}):
            _EVALUATORS[task](ds, {}, protocol=protocol, split=split_name)
    except MissingFieldError as error:
        return str(error)
    return None
