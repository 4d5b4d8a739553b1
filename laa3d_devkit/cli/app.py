"""The Typer application of `laa3d`, with every command registered."""

from typing import Annotated

import typer

from laa3d_devkit import __version__
from laa3d_devkit.cli import analyze, convert, datasets, evaluate, labeling, render, simulate

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


@app.callback(invoke_without_command=True)
def handle_global_options(
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Inspect, validate, render, convert and evaluate LAA3D: 3D aircraft detection from one zoom camera."""
    if version:
        print(f"laa3d-devkit {__version__}")
        raise typer.Exit


app.command("demo")(datasets.create_demo)
app.command("info")(datasets.print_summary)
app.command()(datasets.check)
app.command("import")(convert.import_command)
app.command("export")(convert.export_command)
app.command("export-results")(convert.export_results_command)
app.command("protocol")(evaluate.write_starter_protocol)
app.add_typer(evaluate.app, name="eval")
app.command()(evaluate.compare)
app.command()(render.render)
app.command()(render.view)
app.command("stats")(analyze.print_statistics)
app.command()(analyze.split)
app.command("gap")(analyze.compare_domains)
app.command()(simulate.simulate)
app.command()(labeling.ingest)
app.command()(labeling.label)
app.command("subset")(datasets.save_subset)
app.command("merge")(datasets.save_merge)
app.command("relocate")(datasets.relocate_dataset)
app.command()(datasets.prune)
