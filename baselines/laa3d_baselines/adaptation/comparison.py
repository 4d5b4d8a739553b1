"""Train on a source dataset, adapt to a target dataset with several methods, and evaluate each on the target."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from laa3d_baselines.adaptation.methods import METHODS, SUPERVISED, Adaptation
from laa3d_baselines.benchmark import build_score_table
from laa3d_baselines.config.recipe import Recipe, load_recipe
from laa3d_baselines.experiment_run import ExperimentRun
from laa3d_baselines.inference.detector import CONFIDENT_MIN_SCORE
from laa3d_baselines.paths import open_dataset
from laa3d_baselines.training.distributed import init_distributed
from laa3d_baselines.training.splits import check_held_out, has_split, resolve_protocol
from laa3d_devkit import LAA3D
from laa3d_devkit.errors import LAA3DError
from laa3d_devkit.eval import DetectionMetrics, Protocol, evaluate_detection
from laa3d_devkit.utils.files import resolve_path
from laa3d_devkit.utils.text import format_list, format_suggestion
from laa3d_devkit.utils.text_table import TextTable
from laa3d_devkit.utils.typing import PathLike

_TUNING_SAMPLES_RATIO, _TUNING_LR_RATIO = 0.25, 0.3


def adapt(
    source: LAA3D | PathLike,
    target: LAA3D | PathLike,
    out: PathLike,
    *,
    recipe: Recipe | PathLike = "monolaa-cpu",
    methods: Sequence[str] = METHODS,
    tuning: Mapping[str, Any] | None = None,
    min_score: float = CONFIDENT_MIN_SCORE,
    split: str = "test",
    evaluation_subset: LAA3D | None = None,
    force: bool = False,
) -> TextTable:
    """Train one run per method and return their scores on the target. Repeating the call resumes.

    Args:
        source: The labeled source dataset.
        target: The target dataset. Without labels in `split`, the runs are trained but not evaluated.
        out: The parent directory of the runs.
        recipe: The detector's recipe.
        methods: Names from `METHODS`.
        tuning: Setting overrides for the runs initialized from the source model.
        min_score: Minimum score of a pseudo-label.
        split: The target split to evaluate on.
        evaluation_subset: A selection of `target` that restricts the evaluation on `split`, but not the training.
        force: Retrain instead of resuming.
    """
    for name in methods or [""]:
        if name not in METHODS:
            raise LAA3DError(f"There is no method {name!r}. {format_suggestion(name, METHODS)}")
    if not 0 < min_score <= 1:
        raise LAA3DError(f"--min-score (min_score=) must be above 0 and at most 1, not {min_score}.")
    settings = load_recipe(recipe)
    source, target = open_dataset(source), open_dataset(target)
    adaptation = Adaptation(
        source, target, resolve_path(out), settings, _make_tuning_recipe(settings, tuning or {}), min_score, force
    )
    adaptation.check_target(methods)
    protocol = _resolve_protocol(adaptation, methods, split)
    evaluated = target if evaluation_subset is None else evaluation_subset
    if protocol is not None:
        evaluate_detection(evaluated, {}, protocol=protocol, split=split)  # validate the inputs before training
    runs = {name: adaptation.train_method(name) for name in METHODS if name in methods}
    if protocol is None or not init_distributed().is_main_process:
        run_rows = [[name, str(run.folder)] for name, run in runs.items()]
        return TextTable(["method", "run"], run_rows, notes=[f"No scores: the target has no labelled split {split!r}."])
    return build_score_table(
        {name: _evaluate_run(run, target, evaluated, split, protocol) for name, run in runs.items()}, target, "method"
    )


def _make_tuning_recipe(recipe: Recipe, changes: Mapping[str, Any]) -> Recipe:
    """Reduce the sample count and learning rate. Epochs are unchanged, as a small target's epochs are short."""
    samples = recipe.train.samples and max(round(_TUNING_SAMPLES_RATIO * recipe.train.samples), 1)
    return recipe.replace({"train.samples": samples, "train.lr": _TUNING_LR_RATIO * recipe.train.lr}).replace(changes)


def _resolve_protocol(adaptation: Adaptation, methods: Sequence[str], split: str) -> Protocol | None:
    """Return the evaluation protocol, or None if `split` of the target has no labels."""
    source, target = adaptation.source, adaptation.target
    if not has_split(target, split) or not len(target.select(split=split, labelled=True).annotation):
        return None
    if set(methods) & set(SUPERVISED):
        check_held_out(target, adaptation.recipe.data, split, "choose another --split (split=)")
    protocol = resolve_protocol(target, adaptation.recipe.data.protocol)
    if set(methods) - set(SUPERVISED) and not any(_is_scored(source.categories, protocol)):
        raise LAA3DError(
            f"The target has none of the source's classes ({format_list(source.categories)}). "
            f"Choose each --method from: "
            f"{format_list(SUPERVISED)}."
        )
    return protocol


def _is_scored(categories: Sequence[str], protocol: Protocol) -> list[bool]:
    class_names = {name.casefold() for name in protocol.classes}
    return [name.casefold() in class_names for name in categories]


def _evaluate_run(
    run: ExperimentRun, target: LAA3D, evaluated: LAA3D, split: str, protocol: Protocol
) -> DetectionMetrics:
    """Evaluate `run` on the selection `evaluated` of `target`, dropping detections of source-only classes."""
    table = pq.read_table(run.predict_detections(target, split))
    table = table.filter(pa.array(_is_scored(table["category"].to_pylist(), protocol), pa.bool_()))
    return evaluate_detection(evaluated, table, protocol=protocol, split=split)
