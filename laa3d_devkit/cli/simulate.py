"""`laa3d simulate`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import typer

from laa3d_devkit.cli.common import Force
from laa3d_devkit.utils.text import format_count


def simulate(
    root: Annotated[Path, typer.Argument(metavar="ROOT", help="The output dataset directory.")],
    preset: Annotated[
        str, typer.Option(metavar="NAME|FILE", help="mini, small, full, or a TOML file of settings.")
    ] = "mini",
    seed: Annotated[int, typer.Option(metavar="N", help="The same seed gives the same data.")] = 0,
    no_images: Annotated[bool, typer.Option("--no-images", help="Write only the labels.")] = False,
    look: Annotated[str | None, typer.Option(metavar="clean|camera", help="camera adds camera artifacts.")] = None,
    background: Annotated[
        list[str] | None, typer.Option(metavar="NAME|FILE", help="A background, photo or panorama; repeat for several.")
    ] = None,
    workers: Annotated[int | None, typer.Option(metavar="N", help="Worker count (default: one per core).")] = None,
    force: Force = False,
) -> None:
    """Simulate a labeled dataset. The same command resumes an interrupted run."""
    from laa3d_devkit import sim

    options: dict[str, Any] = {"look": look, "backgrounds": background}
    overrides = {name: value for name, value in options.items() if value}
    dataset = sim.simulate(root, preset, seed, images=not no_images, force=force, workers=workers, **overrides)
    counts = (format_count(len(getattr(dataset, table)), table) for table in ("sequence", "frame", "annotation"))
    print(f"Simulated {', '.join(counts)} in {root}.")
