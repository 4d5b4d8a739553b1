"""`laa3d ingest` and `laa3d label`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from laa3d_devkit.cli.common import Force, ImageRoot


def ingest(
    videos: Annotated[list[Path], typer.Argument(metavar="VIDEO...", help="Video files or directories.")],
    root: Annotated[Path, typer.Argument(metavar="ROOT", help="The output dataset directory.")],
    hfov_deg: Annotated[float | None, typer.Option(metavar="D", help="The horizontal field of view.")] = None,
    dfov_deg: Annotated[float | None, typer.Option(metavar="D", help="The diagonal field of view.")] = None,
    camera: Annotated[Path | None, typer.Option(help="A calibration file, or a COLMAP model directory.")] = None,
    metric_poses: Annotated[
        bool, typer.Option("--metric-poses", help="Keep the COLMAP model's poses: they are in meters, with z up.")
    ] = False,
    colmap_step: Annotated[
        float | None, typer.Option(metavar="N", help="Video frames from one COLMAP image number to the next.")
    ] = None,
    colmap_start: Annotated[
        int | None, typer.Option(metavar="N", help="The number of the COLMAP image that shows frame 0.")
    ] = None,
    every: Annotated[int, typer.Option(metavar="N", min=1, help="Keep every Nth frame.")] = 1,
    cuts: Annotated[bool, typer.Option(help="Cut at shot changes.")] = True,
    cut_threshold: Annotated[float | None, typer.Option(help="Minimum change at a shot cut (default 5).")] = None,
    append: Annotated[bool, typer.Option("--append", help="Add to the dataset in ROOT.")] = False,
    force: Force = False,
) -> None:
    """Create an unlabeled dataset from videos, one sequence per shot. Intrinsics are estimated unless specified."""
    from laa3d_devkit import labeling
    from laa3d_devkit.labeling.ingestion.shots import CUT_THRESHOLD

    ds = labeling.ingest(
        videos,
        root,
        hfov_deg=hfov_deg,
        dfov_deg=dfov_deg,
        camera=camera,
        metric_poses=metric_poses,
        colmap_step=colmap_step,
        colmap_start=colmap_start,
        every=every,
        cut_threshold=None if not cuts else CUT_THRESHOLD if cut_threshold is None else cut_threshold,
        append=append,
        force=force,
    )
    print(f"{ds}\n\n{ds.list_sequences()}")


def label(
    root: Annotated[Path, typer.Argument(metavar="ROOT", help="The dataset, such as one from `laa3d ingest`.")],
    results: Annotated[Path | None, typer.Option(metavar="FILE", help="Predictions to use as pre-labels.")] = None,
    format: Annotated[str, typer.Option(help="The format of the results.")] = "table",
    min_score: Annotated[float | None, typer.Option(help="Omit predictions with a lower score.")] = None,
    image_root: ImageRoot = None,
    port: Annotated[int, typer.Option(min=0, max=65535, help="On 127.0.0.1; 0 selects a free port.")] = 0,
    browser: Annotated[bool, typer.Option(help="Open the page.")] = True,
) -> None:
    """Label aircraft in 3D in the browser, by clicking their keypoints. Every edit is saved at once."""
    from laa3d_devkit import labeling

    labeling.label(root, results, format=format, min_score=min_score, image_root=image_root, port=port, browser=browser)
