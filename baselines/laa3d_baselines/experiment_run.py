"""One recipe's run directory and its derived files. Each step caches its output, so calls resume."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from laa3d_baselines.config.recipe import Recipe, load_recipe
from laa3d_baselines.inference.detector import Detector
from laa3d_baselines.inference.prediction import predict
from laa3d_baselines.tracking import fit_tracker, load_tracker, track
from laa3d_baselines.training.detection import train
from laa3d_baselines.training.distributed import init_distributed
from laa3d_baselines.training.fingerprint import hash_chunks
from laa3d_baselines.training.run_directory import RunDirectory
from laa3d_devkit import LAA3D, write_table
from laa3d_devkit.errors import LAA3DError, log_warning
from laa3d_devkit.eval import Protocol
from laa3d_devkit.utils.atomic import write_file_atomically
from laa3d_devkit.utils.files import read_text, resolve_path, translate_write_errors
from laa3d_devkit.utils.typing import PathLike

_TRACKER = "ab3dmot"


@dataclass(frozen=True)
class ExperimentRun:
    """A recipe and its run directory."""

    folder: Path
    recipe: Recipe

    @property
    def name(self) -> str:
        """The run's name in tables."""
        return self.folder.name

    def train(self, ds: LAA3D, *, init: PathLike | None = None, force: bool = False) -> None:
        """Train on `ds` to completion, starting from the weights `init` if given. Resumes unless `force`."""
        result = train(self.recipe, ds, self.folder, resume=not force, init=init, force=force)
        if init_distributed().is_main_process:
            log_warning(str(result))

    def predict_detections(self, ds: LAA3D, split: str) -> Path:
        """Return the path of the cached detections for `split` of `ds`."""
        sources = RunDirectory(self.folder).last_path, ds.manifest_path
        path = self.folder / f"{ds.root.name}-{split}.parquet"
        # Another dataset of the same name, another selection of this one or another precision must not get these boxes.
        record, tokens = path.with_suffix(".frames"), ds.select(split=split).frame.to_arrow()["token"].to_pylist()
        precision = self.recipe.train.precision
        frames = hash_chunks(f"{item}\n".encode() for item in [ds.root, precision, *tokens])
        if has_different_text(record, frames):
            with translate_write_errors(path):
                path.unlink(missing_ok=True)
        write_text(record, frames)

        def detect() -> None:
            predict(Detector.load(self.folder, precision=precision), ds, path, split=split, force=True)

        return _build_if_stale(path, sources, detect)

    def predict_tracks(self, ds: LAA3D, split: str, protocol: Protocol) -> Path:
        """Return the path of the cached AB3DMOT tracks for `split` of `ds`, fitted on validation under `protocol`."""
        val_split = self.recipe.data.val_split
        val_detections, test_detections = self.predict_detections(ds, val_split), self.predict_detections(ds, split)
        settings, tracks = (item.with_name(f"{item.stem}-{_TRACKER}") for item in (val_detections, test_detections))
        settings, tracks = Path(f"{settings}.toml"), Path(f"{tracks}.parquet")

        def fit() -> None:
            if len(ds.read_results(val_detections)):
                fit_tracker(ds, val_detections, _TRACKER, protocol=protocol, split=val_split).save(settings, force=True)
            else:
                log_warning(f"{self.name} found nothing in the split {val_split}, so its tracker keeps the defaults.")
                load_tracker(_TRACKER).save(settings, force=True)

        sources = test_detections, _build_if_stale(settings, [val_detections], fit)
        return _build_if_stale(
            tracks, sources, lambda: write_table(tracks, track(ds, test_detections, settings, split=split), force=True)
        )


def create_runs(
    recipes: Iterable[PathLike], out: PathLike, changes: Mapping[str, Any] | None = None
) -> list[ExperimentRun]:
    """Create a run under `out` for each of `recipes`, validating them and `changes` before any training."""
    runs = [
        ExperimentRun(resolve_path(out) / Path(item).name.removesuffix(".toml"), load_recipe(item, changes))
        for item in recipes
    ]
    if len({run.folder for run in runs}) < len(runs):
        raise LAA3DError("Two of the recipes have the same name, and would share a directory. Rename one.")
    return runs


def has_different_text(record: Path, text: str) -> bool:
    """Return whether the file `record` exists with contents other than `text`."""
    return record.exists() and read_text(record) != text


def write_text(path: Path, text: str) -> None:
    """Write `text` to `path` atomically."""
    with write_file_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def _build_if_stale(path: Path, sources: Iterable[Path], build: Callable[[], object]) -> Path:
    """Call `build` if `path` is missing or older than any of `sources`, and return `path`."""
    if not path.exists() or any(path.stat().st_mtime_ns < source.stat().st_mtime_ns for source in sources):
        build()
    return path
