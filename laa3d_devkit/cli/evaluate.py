"""`laa3d eval`, `laa3d compare` and `laa3d protocol`."""

import sys
from collections.abc import Callable
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import laa3d_devkit
from laa3d_devkit.cli.common import (
    Force,
    Format,
    ImageRoot,
    ImageSize,
    Json,
    ProtocolName,
    Root,
    Split,
    Where,
    print_json,
)
from laa3d_devkit.cli.conditions import open_selection
from laa3d_devkit.cli.named_paths import parse_named_paths
from laa3d_devkit.errors import LAA3DError
from laa3d_devkit.utils.atomic import write_file_atomically
from laa3d_devkit.utils.files import check_not_exists, check_output_directory, resolve_path

if TYPE_CHECKING:
    from laa3d_devkit.eval import Metrics

app = typer.Typer(no_args_is_help=True, help="Evaluate predictions against the ground truth.")

Points = Annotated[str | None, typer.Option(metavar="KIND", help="For pose: corners (default), keypoints or mesh.")]

_HELP_BY_TASK = {
    "detection": "ADS: AP, detection recall, and errors of translation, orientation and size.",
    "tracking": "HOTA, CLEAR and Identity, for results with a track_id.",
    "pose": "ADD and ADD-S.",
    "forecast": "ADE and FDE of 10 predicted positions after 3 observed ones.",
}
_RESAMPLE_COUNT = 1000
_DEFAULT_OPTIONS = {"format": "table", "protocol": "laa3d"}
"""`compare` omits these, so that saved metrics may have another task or protocol."""


class OutputFormat(str, Enum):
    text = "text"
    markdown = "markdown"
    latex = "latex"


def _build_task_options(task: str, format: str, protocol: str, points: str | None) -> dict[str, Any]:
    if points is not None and task != "pose":
        raise LAA3DError(f"--points is for pose only, but the task is {task}. Omit it.")
    if task != "forecast":
        return {"format": format, "protocol": protocol} | ({"points": points} if points else {})
    if (format, protocol) != ("table", "laa3d"):
        raise LAA3DError(f"forecast takes no --format or --protocol, got {format!r} and {protocol!r}. Omit both.")
    return {}


def _make_eval_command(task: str) -> Callable[..., None]:
    def evaluate_task(
        root: Root,
        results: Annotated[Path, typer.Argument(metavar="RESULTS", help="A box table, or results in --format.")],
        split: Split = None,
        where: Where = None,
        format: Format = "table",
        protocol: ProtocolName = "laa3d",
        points: Points = None,
        by: Annotated[
            list[str] | None,
            typer.Option(metavar="NAME", help="Add a breakdown: range_m, focal_px, size_px, aircraft_type, weather..."),
        ] = None,
        intervals: Annotated[bool, typer.Option("--intervals", help="Add 95% bootstrap confidence intervals.")] = False,
        diagnose: Annotated[bool, typer.Option("--diagnose", help="For detection: ADS lost per error type.")] = False,
        validate: Annotated[bool, typer.Option("--validate", help="Only check RESULTS; needs no labels.")] = False,
        out: Annotated[Path | None, typer.Option(metavar="DIR", help="Write the JSON, plots and a report.")] = None,
        image_size: ImageSize = None,
        image_root: ImageRoot = None,
        json: Json = False,
        force: Force = False,
    ) -> None:
        from laa3d_devkit.eval.comparison import EVALUATOR_BY_TASK
        from laa3d_devkit.eval.validation import validate_results

        options, edges = _build_task_options(task, format, protocol, points), _parse_breakdowns(by or [])
        if diagnose and task != "detection":
            raise LAA3DError(f"--diagnose is for detection only, but the task is {task}. Omit it.")
        if validate and (by or intervals or diagnose or out or points):
            raise LAA3DError(
                "--validate scores nothing, so it takes no --by, --intervals, --diagnose, --points or --out."
            )
        if out is not None:
            from laa3d_devkit.render import report

            check_output_directory(out, report.FILES, force=force)
        ds = open_selection(root, split, where, image_size=image_size, image_root=image_root)
        if validate:
            validation = validate_results(ds, results, task, **options)
            return print_json(validation.to_dict()) if json else print(validation)
        metrics = EVALUATOR_BY_TASK[task](ds, results, **options)
        _print_metrics(metrics, edges, intervals=intervals, diagnose=diagnose, json=json)
        if out is not None:
            print(f"Report: {report.write_report(metrics, out, by=edges, force=force)}", file=sys.stderr)
        return None

    return evaluate_task


def _parse_breakdowns(by: list[str]) -> dict[str, list[float] | None]:
    """Parse `--by NAME[=EDGES]` values into bin edges by name; None selects the default bins."""
    edges_by_name: dict[str, list[float] | None] = {}
    for name, _, edges in (text.partition("=") for text in dict.fromkeys(by)):
        if name in edges_by_name:
            raise LAA3DError(f"--by {name} is given twice. Give all its edges at once, as in --by {name}=0,50,100.")
        try:
            edges_by_name[name] = [float(edge) for edge in edges.split(",")] if edges else None
        except ValueError as error:
            raise LAA3DError(f"--by {name} needs comma-separated bin edges, such as 0,10,50, got {edges!r}.") from error
    return edges_by_name


def _print_metrics(metrics: "Metrics[Any]", by: dict[str, list[float] | None], **flags: bool) -> None:
    from laa3d_devkit.eval import DetectionMetrics
    from laa3d_devkit.eval.metrics import bootstrap, breakdown
    from laa3d_devkit.eval.metrics.base import dataframe_to_records

    summary, sections = metrics.to_dict(), [repr(metrics)]
    if flags["intervals"]:
        interval_table = metrics.intervals(_RESAMPLE_COUNT)
        summary["intervals"] = dataframe_to_records(interval_table)
        sections.append(repr(bootstrap.format_intervals(metrics, interval_table, _RESAMPLE_COUNT)))
    if flags["diagnose"] and isinstance(metrics, DetectionMetrics):
        diagnosis = metrics.diagnosis()
        summary["diagnosis"] = diagnosis.to_dict()
        sections.append(repr(diagnosis))
    for name, edges in by.items():
        table = metrics.breakdown(name, edges)
        summary.setdefault("breakdowns", {})[name] = dataframe_to_records(table)
        sections.append(repr(breakdown.format_breakdown(metrics, table)))
    if flags["json"]:
        print_json(summary)
    else:
        print("\n\n".join(sections))


for _task, _help_text in _HELP_BY_TASK.items():
    app.command(_task, help=_help_text)(_make_eval_command(_task))


@app.command("detection2d")
def score_detection2d(
    root: Root,
    results: Annotated[Path, typer.Argument(metavar="RESULTS", help="A box table, or results in --format.")],
    split: Split = None,
    where: Where = None,
    format: Format = "table",
    class_agnostic: Annotated[bool, typer.Option("--class-agnostic", help="Score all classes as one.")] = False,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Write metrics_summary.json.")] = None,
    image_size: ImageSize = None,
    image_root: ImageRoot = None,
    json: Json = False,
    force: Force = False,
) -> None:
    """COCO's AP and AR, of 2D results or of 3D results projected into the image."""
    from laa3d_devkit.eval import evaluate_detection2d
    from laa3d_devkit.eval.metrics.base import SUMMARY_FILE_NAME

    if out is not None:
        check_output_directory(out, [SUMMARY_FILE_NAME], force=force)
    ds = open_selection(root, split, where, image_size=image_size, image_root=image_root)
    metrics = evaluate_detection2d(ds, results, format=format, class_agnostic=class_agnostic)
    if out is not None:
        metrics.save(out)
    if json:
        print_json(metrics.to_dict())
    else:
        print(metrics)


def compare(
    root: Root,
    results: Annotated[
        list[str],
        typer.Argument(
            metavar="RESULTS...",
            help="Each PATH or NAME=PATH: results, or metrics saved by eval. Repeat NAME, or use *, for several seeds.",
        ),
    ],
    task: Annotated[
        str | None, typer.Option(metavar="NAME", help="detection (default), tracking, pose or forecast.")
    ] = None,
    split: Split = None,
    where: Where = None,
    format: Format = "table",
    protocol: ProtocolName = "laa3d",
    points: Points = None,
    columns: Annotated[
        str | None, typer.Option(metavar="NAME,...", help="Metrics or single cells, such as ap,MAV/ate_m,mean/ads.")
    ] = None,
    style: Annotated[OutputFormat, typer.Option(help="Output format of the tables.")] = OutputFormat.text,
    keep_citations: Annotated[
        bool, typer.Option("--keep-citations", help=r"For latex: do not escape \cite{key} in names.")
    ] = False,
    resamples: Annotated[int, typer.Option(help="Number of bootstrap resamples of the sequences.")] = _RESAMPLE_COUNT,
    seed: int = 0,
    image_size: ImageSize = None,
    json: Json = False,
) -> None:
    """Compare several methods in the paper's table, with a paired 95% bootstrap interval for each difference."""
    from laa3d_devkit import eval

    if keep_citations and style != OutputFormat.latex:
        raise LAA3DError(f"--keep-citations is for --style latex only, but the style is {style.value}.")
    options = _build_task_options(task or "detection", format, protocol, points)
    table = eval.compare(
        open_selection(root, split, where, image_size=image_size),
        parse_named_paths(results),
        task,
        columns=None if columns is None else [name for name in columns.split(",") if name.strip()],
        resamples=resamples,
        seed=seed,
        **{name: value for name, value in options.items() if value != _DEFAULT_OPTIONS.get(name)},
    )
    if json:
        print_json(table.to_dict())
    elif style == OutputFormat.latex:
        print(table.to_latex(keep_citations=keep_citations))
    else:
        print(table.to_markdown() if style == OutputFormat.markdown else table)


def write_starter_protocol(
    root: Root,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Output file (default: standard output).")] = None,
    force: Force = False,
) -> None:
    """Print a starter protocol for the dataset's classes, to edit and pass to eval --protocol."""
    from laa3d_devkit.eval import starter_protocol

    text = starter_protocol(laa3d_devkit.LAA3D(root)).to_toml()
    if out is None:
        print(text, end="")
        return
    check_not_exists(resolve_path(out), force=force)
    with write_file_atomically(resolve_path(out)) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")
