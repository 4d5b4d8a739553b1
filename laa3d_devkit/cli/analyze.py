"""`laa3d stats`, `laa3d split` and `laa3d gap`."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import laa3d_devkit
from laa3d_devkit.cli.common import Force, ImageSize, Json, Root, Split, Where
from laa3d_devkit.cli.conditions import open_selection
from laa3d_devkit.errors import LAA3DError
from laa3d_devkit.utils.files import check_output_directory
from laa3d_devkit.utils.text import format_list

if TYPE_CHECKING:
    from laa3d_devkit.utils.text_table import TabularResult

OutputDirectory = Annotated[Path | None, typer.Option(metavar="DIR", help="Output directory for plots and JSON.")]
_SOURCE_HELP = "A dataset, a directory of images or videos, or a video."


def print_statistics(
    root: Root,
    out: OutputDirectory = None,
    split: Split = None,
    where: Where = None,
    image_size: ImageSize = None,
    json: Json = False,
    force: Force = False,
) -> None:
    """Count and plot classes, types, range, size, orientation, focal length and scenes, also by split."""
    from laa3d_devkit.analysis import dataset_statistics

    statistics, written_paths = dataset_statistics(open_selection(root, split, where, image_size=image_size)), []
    if out is not None:
        from laa3d_devkit.render.stats import write_statistics

        written_paths = write_statistics(statistics, out, force=force)
    _print_result(statistics, written_paths, json=json)


def split(
    root: Root,
    seed: Annotated[int, typer.Option(min=0, help="Random seed of the search.")] = 0,
    shares: Annotated[
        str, typer.Option(metavar="NAME=N,...", help="Relative frame count of each split.")
    ] = "train=60,val=20,test=20",
    balance: Annotated[
        str, typer.Option(metavar="NAME,...", help="Attributes to balance. Others include weather and time_of_day.")
    ] = "category,background,length,range_m",
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Report the new splits, but store nothing.")] = False,
    check: Annotated[
        bool, typer.Option("--check", help="Report the existing splits. Exits with 1 if two share a source.")
    ] = False,
    json: Json = False,
    force: Annotated[bool, typer.Option("--force", help="Replace all existing splits.")] = False,
) -> None:
    """Assign entire sequences to balanced (stratified) splits, and report the balance."""
    from laa3d_devkit.analysis import split_balance, split_dataset

    attributes = [name.strip() for name in balance.split(",") if name.strip()]
    if check:
        if force:
            raise LAA3DError("--check reports the existing splits and --force replaces them. Pass only one.")
        existing_balance = split_balance(laa3d_devkit.LAA3D(root), attributes)
        _print_result(existing_balance, [], json=json)
        raise typer.Exit(1 if existing_balance.overlaps else 0)
    new_splits = split_dataset(
        root, seed=seed, shares=_parse_shares(shares), balance=attributes, dry_run=dry_run, force=force
    )
    _print_result(new_splits, [], json=json)


def compare_domains(
    a: Annotated[Path, typer.Argument(metavar="A", help=_SOURCE_HELP)],
    b: Annotated[Path, typer.Argument(metavar="B", help=_SOURCE_HELP)],
    out: OutputDirectory = None,
    images: Annotated[int, typer.Option(min=1, help="Number of images to sample per domain.")] = 200,
    height: Annotated[int | None, typer.Option(metavar="PX", help="Downscale all images to this height first.")] = None,
    names: Annotated[tuple[str, str] | None, typer.Option(metavar="A B", help="Display names of the domains.")] = None,
    json: Json = False,
    force: Force = False,
) -> None:
    """Measure the domain gap between two sources: gray levels, noise, spectrum and label distributions."""
    from laa3d_devkit.analysis import domain_gap
    from laa3d_devkit.render.gap import FILES, write_gap

    if out is not None:
        check_output_directory(out, FILES, force=force)  # Fail before sampling images.
    result = domain_gap(a, b, images=images, height_px=height, names=names)
    _print_result(result, [] if out is None else write_gap(result, out, force=force), json=json)


def _parse_shares(text: str) -> dict[str, float]:
    try:
        pairs = [(name.strip(), float(share)) for name, share in (part.split("=") for part in text.split(","))]
    except ValueError as error:
        raise LAA3DError(f"--shares must have the form train=60,val=20,test=20, got {text!r}.") from error
    if len(dict(pairs)) < len(pairs):
        raise LAA3DError(f"--shares names a split twice in {text!r}. Name each once.")
    return dict(pairs)


def _print_result(result: TabularResult, written_paths: list[Path], *, json: bool) -> None:
    print(result.to_json() if json else result)
    if written_paths:
        print(
            f"\nWrote {format_list(path.name for path in written_paths)} in {written_paths[0].parent}.", file=sys.stderr
        )
