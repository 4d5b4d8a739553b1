"""The `laa3d-baselines` command. Each subcommand imports its dependencies lazily."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

import laa3d_devkit
from laa3d_baselines.cli import motion
from laa3d_baselines.cli.options import Imports
from laa3d_baselines.config.recipe import list_recipe_names, load_recipe, parse_overrides
from laa3d_devkit.cli.common import Force, Format, ImageRoot, Root, Split, Where, run_app
from laa3d_devkit.cli.conditions import open_selection
from laa3d_devkit.errors import LAA3DError
from laa3d_devkit.utils.text import format_count

_OPTIONAL_MODULES = ("accelerate", "tensorboard", "timm", "torch", "torchvision")

app = typer.Typer(
    help="Train and run the baselines of LAA3D.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Changes = Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change a setting; repeatable.")]
CheckpointPath = Annotated[Path, typer.Argument(metavar="CHECKPOINT", help="A file, or a run directory for its best.")]
OutputDirectory = Annotated[Path, typer.Argument(metavar="OUT", help="A directory for the data and the runs.")]
Preset = Annotated[str, typer.Option(metavar="NAME|FILE", help="What to simulate.")]
LabelScore = Annotated[float, typer.Option(metavar="S", help="The minimum score of a pseudo-label.")]
RecipeName = Annotated[str, typer.Option(metavar="NAME|FILE", help="What to train.")]
RunsDirectory = Annotated[Path, typer.Option(metavar="DIR", help="A directory for the runs.")]
EvaluationSplit = Annotated[str, typer.Option(metavar="NAME", help="The split to score on.")]
Tuning = Annotated[
    list[str] | None,
    typer.Option("--tune", metavar="KEY=VALUE", help="As --set, for the runs that start from the source's."),
]
SpanM = Annotated[float | None, typer.Option(metavar="M", help="The aircraft's longest side in meters, if known.")]
AircraftType = Annotated[str | None, typer.Option(metavar="T", help="The aircraft's type, if known; for ZoomLAA.")]
Retrain = Annotated[bool, typer.Option("--force", help="Retrain from scratch instead of resuming.")]


@app.command()
def demo(
    out: OutputDirectory,
    recipe: RecipeName = "monolaa-cpu",
    preset: Preset = "small",
    changes: Changes = None,
    imports: Imports = None,
    force: Retrain = False,
) -> None:
    """Simulate a dataset, train MonoLAA on it, predict and score. The same command resumes."""
    from laa3d_baselines.experiments import Experiment

    print(Experiment(out, preset, parse_overrides(changes), force=force).run_demo(recipe))


@app.command()
def train(
    recipe: Annotated[
        str,
        typer.Argument(metavar="RECIPE", help=f"A TOML file, a registered model, or {', '.join(list_recipe_names())}."),
    ],
    root: Root,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The run's directory.")],
    resume: Annotated[bool, typer.Option("--resume", help="Resume the run in --out, if there is one.")] = False,
    init: Annotated[Path | None, typer.Option(metavar="CHECKPOINT", help="Start from its weights.")] = None,
    max_steps: Annotated[int | None, typer.Option(metavar="N", min=1, help="Stop after this step.")] = None,
    also: Annotated[
        list[Path] | None, typer.Option(metavar="ROOT", help="Mix another dataset into the batches; repeatable.")
    ] = None,
    changes: Changes = None,
    image_root: ImageRoot = None,
    imports: Imports = None,
    force: Force = False,
) -> None:
    """Train a recipe on a dataset. For several GPUs: torchrun --nproc-per-node N -m laa3d_baselines train ..."""
    settings, ds = load_recipe(recipe, parse_overrides(changes)), laa3d_devkit.LAA3D(root, image_root=image_root)
    from laa3d_baselines.training import detection

    _print_and_end_training(
        detection.train(settings, ds, out, resume=resume, init=init, max_steps=max_steps, force=force, also=also or ())
    )


@app.command()
def predict(
    checkpoint: CheckpointPath,
    source: Annotated[Path, typer.Argument(metavar="SOURCE", help="A dataset, directory of images, video or image.")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="The box table: .parquet, .arrow, .csv or .json.")],
    split: Split = None,
    where: Where = None,
    hfov_deg: Annotated[float | None, typer.Option(metavar="D", help="The horizontal field of view.")] = None,
    dfov_deg: Annotated[float | None, typer.Option(metavar="D", help="The diagonal field of view.")] = None,
    camera: Annotated[Path | None, typer.Option(metavar="FILE", help="A calibration: a table, or OpenCV's.")] = None,
    video: Annotated[Path | None, typer.Option(metavar="FILE", help="Also draw the boxes into this .mp4.")] = None,
    min_score: Annotated[float | None, typer.Option(metavar="S", help="Drop boxes with a lower score.")] = None,
    track: Annotated[bool, typer.Option("--track", help="Output tracks instead of detections.")] = False,
    tracker: Annotated[str | None, typer.Option(metavar="NAME|FILE", help="For --track; by default ray.")] = None,
    fps: Annotated[float | None, typer.Option(metavar="HZ", help="Of a directory of images; by default 10.")] = None,
    span_m: SpanM = None,
    aircraft_type: AircraftType = None,
    device: Annotated[str | None, typer.Option(metavar="NAME", help="By default cuda if there is any.")] = None,
    image_root: ImageRoot = None,
    imports: Imports = None,
    force: Force = False,
) -> None:
    """Detect aircraft in a dataset, or in videos or images with a known camera."""
    from laa3d_baselines.inference import prediction
    from laa3d_baselines.inference.detector import Detector

    table = prediction.predict(
        Detector.load(checkpoint, device),
        open_selection(source, None, where, image_root=image_root) if where or image_root else source,
        out,
        split=split,
        hfov_deg=hfov_deg,
        dfov_deg=dfov_deg,
        camera=camera,
        video=video,
        min_score=min_score,
        frame_rate_hz=fps,
        span_m=span_m,
        aircraft_type=aircraft_type,
        tracker=tracker or ("ray" if track else None),
        force=force,
    )
    print(f"Wrote {format_count(len(table), 'box', 'boxes')} to {out}{'' if video is None else f', and {video}'}.")


@app.command()
def lift(
    checkpoint: CheckpointPath,
    root: Root,
    out: motion.TableOut,
    results: Annotated[
        Path | None, typer.Argument(metavar="[RESULTS]", help="2D results; by default the dataset's labels.")
    ] = None,
    format: Format = "table",
    split: Split = None,
    where: Where = None,
    span_m: SpanM = None,
    aircraft_type: AircraftType = None,
    device: Annotated[str | None, typer.Option(metavar="NAME", help="By default cuda if there is any.")] = None,
    image_root: ImageRoot = None,
    imports: Imports = None,
    force: Force = False,
) -> None:
    """Estimate one 3D box for each 2D box, with ZoomLAA."""
    from laa3d_baselines.inference import lifting
    from laa3d_baselines.inference.detector import Detector

    ds, detector = open_selection(root, split, where, image_root=image_root), Detector.load(checkpoint, device)
    table = lifting.lift(
        detector, ds, results, out, format=format, span_m=span_m, aircraft_type=aircraft_type, force=force
    )
    print(f"Wrote {format_count(len(table), 'box', 'boxes')} to {out}.")


@app.command()
def export(
    checkpoint: CheckpointPath,
    out: Annotated[Path, typer.Argument(metavar="OUT", help="A directory for the graphs.")],
    imports: Imports = None,
    force: Force = False,
) -> None:
    """Write a detector's networks as ONNX. predict accepts the directory as a checkpoint."""
    from laa3d_baselines.inference.onnx_export import export_onnx

    print(f"Wrote {', '.join(path.name for path in export_onnx(checkpoint, out, force=force))} to {out}.")


@app.command()
def ablation(
    out: OutputDirectory,
    recipes: Annotated[list[str] | None, typer.Argument(metavar="[RECIPE]...", help="By default, all four.")] = None,
    preset: Preset = "small",
    changes: Changes = None,
    imports: Imports = None,
    force: Retrain = False,
) -> None:
    """Train CenterNet, + FLU, + CSD and Center-DORN on simulated data, and compare them. The same command resumes."""
    from laa3d_baselines.experiments import ABLATION, Experiment

    print(Experiment(out, preset, parse_overrides(changes), force=force).run_ablation(recipes or ABLATION))


@app.command()
def benchmark(
    root: Root,
    out: RunsDirectory,
    recipes: Annotated[
        list[str] | None, typer.Argument(metavar="[RECIPE]...", help="By default, the paper's eight methods.")
    ] = None,
    cpu: Annotated[bool, typer.Option("--cpu", help="Take the -cpu recipes of those eight.")] = False,
    split: EvaluationSplit = "test",
    where: Where = None,
    tasks: Annotated[
        list[str] | None, typer.Option("--task", metavar="NAME", help="detection, tracking or pose; by default all.")
    ] = None,
    changes: Changes = None,
    image_root: ImageRoot = None,
    imports: Imports = None,
    force: Retrain = False,
) -> None:
    """Train recipes on a dataset, and print the tables of detection, tracking and pose. The same command resumes."""
    if cpu and recipes:
        raise LAA3DError("Choose one: --cpu stands for the paper's eight methods, and RECIPE names your own choice.")
    settings, ds = parse_overrides(changes), laa3d_devkit.LAA3D(root, image_root=image_root)
    from laa3d_baselines.benchmark import TASKS, benchmark, list_paper_recipes

    tables = benchmark(
        ds,
        recipes or list_paper_recipes(cpu=cpu),
        out,
        split=split,
        evaluation_subset=open_selection(root, None, where) if where else None,
        tasks=tasks or TASKS,
        changes=settings,
        force=force,
    )
    _print_and_end_training("\n\n\n".join(map(str, tables.values())))


@app.command()
def adapt(
    source: Annotated[Path, typer.Argument(metavar="SOURCE", help="The labelled dataset to learn from.")],
    target: Annotated[Path, typer.Argument(metavar="TARGET", help="The dataset to adapt to, and to score on.")],
    out: RunsDirectory,
    recipe: RecipeName = "monolaa-cpu",
    methods: Annotated[
        list[str] | None,
        typer.Option(
            "--method",
            metavar="NAME",
            help="target-only, direct, background, pseudo-label or fine-tune; by default all.",
        ),
    ] = None,
    min_score: LabelScore = 0.3,
    split: EvaluationSplit = "test",
    where: Where = None,
    changes: Changes = None,
    tuning: Tuning = None,
    imports: Imports = None,
    force: Retrain = False,
) -> None:
    """Run the paper's domain adaptation methods from SOURCE to TARGET, and compare them. The same command resumes."""
    settings, tuned = load_recipe(recipe, parse_overrides(changes)), parse_overrides(tuning)
    from laa3d_baselines.adaptation import METHODS, adapt

    _print_and_end_training(
        adapt(
            source,
            target,
            out,
            recipe=settings,
            methods=methods or METHODS,
            tuning=tuned,
            min_score=min_score,
            split=split,
            evaluation_subset=open_selection(target, None, where) if where else None,
            force=force,
        )
    )


@app.command()
def sim_to_sim(
    out: OutputDirectory,
    recipe: RecipeName = "monolaa-cpu",
    preset: Preset = "small",
    min_score: LabelScore = 0.3,
    changes: Changes = None,
    tuning: Tuning = None,
    imports: Imports = None,
    force: Retrain = False,
) -> None:
    """Simulate a clean source and a small, camera-like target, and run adapt on them. The same command resumes."""
    from laa3d_baselines.experiments import Experiment

    experiment = Experiment(out, preset, parse_overrides(changes), force=force)
    print(experiment.run_sim_to_sim(recipe, min_score, parse_overrides(tuning)))


def _print_and_end_training(report: object) -> None:
    """Print `report` on the main process only, and end distributed training."""
    from laa3d_baselines.training.distributed import init_distributed

    accelerator = init_distributed()
    accelerator.print(report)
    accelerator.end_training()


app.command()(motion.track)
app.command()(motion.fit_tracker)
app.command()(motion.forecast)


def main() -> None:
    """Run a command. Bad input ends in one message and the exit code 1."""
    # Threads that spin while they wait would take the cores from the loader's workers.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    try:
        run_app(app, "laa3d-baselines")
    except ModuleNotFoundError as error:
        if error.name not in _OPTIONAL_MODULES:
            raise
        sys.exit(f'error: {error.name} is not installed. In the devkit\'s directory, run: pip install ".[baselines]"')
