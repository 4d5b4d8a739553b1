"""End-to-end experiments on simulated data. Each step caches its output, so calls resume."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from laa3d_baselines.adaptation import adapt
from laa3d_baselines.benchmark import benchmark, evaluate_run, get_provenance_notes
from laa3d_baselines.config.recipe import load_recipe
from laa3d_baselines.experiment_run import ExperimentRun, create_runs, has_different_text, write_text
from laa3d_baselines.training.splits import resolve_protocol
from laa3d_devkit import LAA3D, is_dataset, sim
from laa3d_devkit.errors import LAA3DError
from laa3d_devkit.eval import Metrics
from laa3d_devkit.sim import load_settings
from laa3d_devkit.utils.files import resolve_path
from laa3d_devkit.utils.text import format_list
from laa3d_devkit.utils.text_table import TextTable
from laa3d_devkit.utils.typing import PathLike

ABLATION = ("monolaa-cpu", "centernet-cpu", "centernet-flu-cpu", "center-dorn-cpu")

_LONG_LENS_FRAMES = 5  # of a sequence: more would add time, and few new aircraft
_TARGET_SEQUENCE_FRACTION = 0.1  # of the source's training sequences


class Experiment:
    """A directory with simulated datasets and one run per recipe."""

    def __init__(self, out: PathLike, preset: PathLike, changes: Mapping[str, Any], *, force: bool) -> None:
        self.directory, self._changes, self._force = resolve_path(out), changes, force
        self._settings, self._name = load_settings(preset), Path(preset).stem

    def run_demo(self, recipe: str) -> str:
        """Train `recipe`, and return its test scores with a suggested next command."""
        (run,) = create_runs([recipe], self.directory, self._changes)
        ds = self._load_or_simulate(self._name, self._settings)
        run.train(ds, force=self._force)
        return (
            f"{_evaluate_detection(run, ds, ds)}\n{''.join(get_provenance_notes(ds))}\n\nTry the checkpoint on "
            f"your own video:\n"
            f"  laa3d-baselines predict {run.folder} VIDEO --hfov-deg D --out boxes.csv --video boxes.mp4"
        )

    def run_ablation(self, recipes: Sequence[str]) -> TextTable:
        """Return the detection table of `recipes`, with a column for focal lengths beyond the training range."""
        runs = create_runs(recipes, self.directory, self._changes)
        longest_px, test = self._settings.focal_px[1], self._settings.splits[-1]
        long_lenses = self._settings.replace(
            focal_px=(1.25 * longest_px, 2 * longest_px),
            splits=[sim.SplitSettings("test", test.sequences, min(test.frames, _LONG_LENS_FRAMES))],
        )
        ds = self._load_or_simulate(self._name, self._settings)
        long_lens_ds = self._load_or_simulate(f"{self._name}-long-lenses", long_lenses, seed=1)
        (table,) = benchmark(
            ds, recipes, self.directory, tasks=["detection"], changes=self._changes, force=self._force
        ).values()
        column = ["ADS, long lenses", *(_evaluate_detection(run, ds, long_lens_ds).to_dict()["ads"] for run in runs)]
        lines = zip([table.header, *table.rows], column, strict=True)
        header, *rows = ([*line[:2], cell, *line[2:]] for line, cell in lines)
        lenses = "Long lenses have focal lengths of {:,.0f} to {:,.0f} px.".format(*long_lenses.focal_px)
        return TextTable(list(map(str, header)), rows, table.title, [lenses, *table.notes])

    def run_sim_to_sim(self, recipe: str, min_score: float, tuning: Mapping[str, Any]) -> TextTable:
        """Adapt `recipe` from clean renders to a small, camera-like target. `min_score` and `tuning` go to `adapt`."""
        settings, backgrounds = load_recipe(recipe, self._changes), list(dict.fromkeys(self._settings.backgrounds))
        settings.replace(tuning)  # validate the overrides before simulating
        if len(backgrounds) < 2:
            raise LAA3DError("The source and the target need different backgrounds. List two or more in the preset.")
        source_backgrounds = backgrounds[: len(backgrounds) // 2]
        target_backgrounds = backgrounds[len(backgrounds) // 2 :]
        train, *held_out = self._settings.splits
        target_train = sim.SplitSettings(
            train.name, max(round(_TARGET_SEQUENCE_FRACTION * train.sequences), 1), train.frames
        )
        clean = self._settings.replace(look="clean", backgrounds=source_backgrounds, splits=[train, *held_out[:1]])
        camera = self._settings.replace(look="camera", backgrounds=target_backgrounds, splits=[target_train, *held_out])
        source = self._load_or_simulate(f"{self._name}-clean", clean)
        target = self._load_or_simulate(f"{self._name}-camera", camera, 1)
        out = self.directory / "adaptation"
        table = adapt(source, target, out, recipe=settings, tuning=tuning, min_score=min_score, force=self._force)
        domains = (
            f"Simulation to simulation: from the clean look ({format_list(source_backgrounds)}) "
            f"to the camera look ({format_list(target_backgrounds)})."
        )
        return replace(table, notes=[domains, *table.notes])

    def _load_or_simulate(self, name: str, settings: sim.Settings, seed: int = 0) -> LAA3D:
        root = self.directory / name
        record = self.directory / f"{name}.json"
        text = msgspec.json.encode(settings).decode()
        if is_dataset(root) and has_different_text(record, text):
            raise LAA3DError(f"{root} was simulated with other settings. Delete it, or choose another directory.")
        ds = LAA3D(root) if is_dataset(root) else sim.simulate(root, settings, seed)
        write_text(record, text)
        return ds


def _evaluate_detection(run: ExperimentRun, trained_on: LAA3D, ds: LAA3D) -> Metrics[Any]:
    return evaluate_run("detection", run, ds, "test", resolve_protocol(trained_on, run.recipe.data.protocol))
