"""`laa3d render` and `laa3d view`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from laa3d_devkit.cli.common import Force, ImageRoot, ImageSize, Root, Split, Where
from laa3d_devkit.cli.conditions import open_selection
from laa3d_devkit.cli.named_paths import parse_named_paths
from laa3d_devkit.errors import LAA3DError, log_warning
from laa3d_devkit.utils.files import check_not_exists
from laa3d_devkit.utils.text import format_count

Results = Annotated[Path | None, typer.Option(metavar="FILE", help="Predicted boxes or tracks to draw.")]
Format = Annotated[str, typer.Option(metavar="NAME", help="The format of --results.")]
Forecasts = Annotated[Path | None, typer.Option(metavar="FILE", help="Forecasts to draw along the trajectories.")]
MinScore = Annotated[float | None, typer.Option(metavar="S", help="Omit predictions with a lower score.")]
ColorBy = Annotated[str | None, typer.Option(metavar="WHAT", help="source, match, track or category.")]
Protocol = Annotated[str | None, typer.Option(metavar="NAME|FILE", help="Evaluation protocol for matching.")]
Width = Annotated[int | None, typer.Option(metavar="PX", help="Scale the images to this width.")]
Fps = Annotated[float | None, typer.Option(metavar="HZ", help="Frame rate (default: the sequence's).")]

# (subject type, --plot) -> the LAA3D method and the method-specific options that it accepts.
_METHOD_BY_SUBJECT = {
    ("frame", False): ("render_frame", {"labels", "insets", "width_px"}),
    ("sequence", False): ("render_sequence", {"labels", "insets", "width_px", "frame_rate_hz"}),
    ("annotation", False): ("render_annotation", {"width_px"}),
    ("instance", False): ("render_instance", {"width_px"}),
    ("sheet", False): ("render_sheet", {"width_px"}),
    ("frame", True): ("render_views", set[str]()),
    ("sequence", True): ("render_trajectories", {"forecasts"}),
    ("instance", True): ("render_trajectories", {"forecasts"}),
}
_FLAG_BY_PARAMETER = {"labels": "no-labels", "width_px": "width", "frame_rate_hz": "fps"}


def render(
    root: Root,
    out: Annotated[
        Path, typer.Option(metavar="FILE", help="A .jpg, .png or .pdf; a sequence's .mp4, .gif or directory.")
    ],
    frame: Annotated[str | None, typer.Option(metavar="TOKEN", help="One frame, as SEQUENCE/NUMBER.")] = None,
    sequence: Annotated[str | None, typer.Option(metavar="NAME", help="Every frame of a sequence.")] = None,
    annotation: Annotated[str | None, typer.Option(metavar="TOKEN", help="One box, close up.")] = None,
    instance: Annotated[str | None, typer.Option(metavar="TOKEN", help="One aircraft along its track.")] = None,
    sheet: Annotated[int | None, typer.Option(metavar="N", help="A contact sheet of N frames.")] = None,
    plot: Annotated[bool, typer.Option("--plot", help="Plot bird's-eye and side views, or trajectories.")] = False,
    split: Split = None,
    where: Where = None,
    result_arguments: Annotated[
        list[str] | None,
        typer.Option("--results", metavar="[NAME=]FILE", help="Predicted boxes or tracks. Repeatable with --frame."),
    ] = None,
    format: Format = "table",
    forecasts: Forecasts = None,
    min_score: MinScore = None,
    color_by: ColorBy = None,
    protocol: Protocol = None,
    labels: Annotated[bool, typer.Option(help="Write class, track id, range and score beside each box.")] = True,
    insets: Annotated[int | None, typer.Option(min=0, metavar="N", help="Maximum number of insets.")] = None,
    width: Width = None,
    fps: Fps = None,
    image_root: ImageRoot = None,
    image_size: ImageSize = None,
    force: Force = False,
) -> None:
    """Render ground truth and predictions as 3D boxes: a frame, a video, close-ups or plots."""
    subjects = _drop_none(frame=frame, sequence=sequence, annotation=annotation, instance=instance, sheet=sheet)
    if len(subjects) != 1:
        raise LAA3DError("Pass exactly one of --frame TOKEN, --sequence, --annotation, --instance or --sheet.")
    ((subject_type, subject),) = subjects.items()
    if (subject_type, plot) not in _METHOD_BY_SUBJECT:
        raise LAA3DError(f"--{subject_type} has no plot. Leave --plot out, or give --frame, --sequence or --instance.")
    method, allowed = _METHOD_BY_SUBJECT[subject_type, plot]
    results = _parse_results(result_arguments or [], allow_methods=method == "render_frame")
    options = _drop_none(labels=None if labels else False, insets=insets, width_px=width, frame_rate_hz=fps)
    options |= _drop_none(forecasts=forecasts)
    if unsupported := [name for name in options if name not in allowed]:
        mode = f"--{subject_type} {'with' if plot else 'without'} --plot"
        raise LAA3DError(
            f"--{_FLAG_BY_PARAMETER.get(unsupported[0], unsupported[0])} has no effect on {mode}. Leave it out."
        )
    options |= _drop_none(format=format, min_score=min_score, color_by=color_by, protocol=protocol, out_path=out)
    from laa3d_devkit.render.overlay.picture import check_not_source_image

    ds = open_selection(root, split, where, image_root=image_root, image_size=image_size)
    if method == "render_sequence":
        video = ds.render_sequence(subject, results, force=force, **options)
        print(f"Wrote {format_count(video.frame_count, 'frame')} to {out}.")
        return
    check_not_source_image(ds.selection.store, out.expanduser())  # Check first: --force does not override it.
    check_not_exists(out.expanduser(), force=force)
    if subject_type == "sheet" or (subject_type == "instance" and plot):
        subject, options["most" if subject_type == "sheet" else subject_type] = None, subject
    for note in getattr(getattr(ds, method)(subject, results, **options), "notes", ()):
        log_warning(note)
    print(f"Wrote {out}.")


def _parse_results(arguments: list[str], *, allow_methods: bool) -> str | dict[str, str] | None:
    """Return the path of a single `--results FILE`, or the paths by method name."""
    paths_by_name = parse_named_paths(arguments)
    paths = [path for method_paths in paths_by_name.values() for path in method_paths]
    if len(paths) <= 1 and (paths == arguments or not allow_methods):
        return paths[0] if paths else None
    if not allow_methods:
        raise LAA3DError("Several --results can be drawn only with --frame and without --plot. Give one.")
    if len(paths) > len(paths_by_name):
        raise LAA3DError(f"--results {' '.join(arguments)} gives a method several files. Give each its own NAME=FILE.")
    return dict(zip(paths_by_name, paths, strict=True))


def view(
    root: Root,
    sequence: Annotated[str | None, typer.Option(metavar="NAME", help="By default, the first with results.")] = None,
    split: Split = None,
    where: Where = None,
    results: Results = None,
    format: Format = "table",
    forecasts: Forecasts = None,
    min_score: MinScore = None,
    color_by: ColorBy = None,
    protocol: Protocol = None,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Save an .rrd recording, and open no window.")
    ] = None,
    width: Width = None,
    fps: Fps = None,
    image_root: ImageRoot = None,
    image_size: ImageSize = None,
    force: Force = False,
) -> None:
    """Show a sequence in Rerun: its image, camera, boxes and trails on a timeline."""
    ds = open_selection(root, split, where, image_root=image_root, image_size=image_size)
    options = _drop_none(forecasts=forecasts, min_score=min_score, color_by=color_by, protocol=protocol, out_path=out)
    ds.view(sequence, results, format=format, width_px=width, frame_rate_hz=fps, force=force, **options)
    if out is not None:
        print(f"Wrote {out}. Open it with `rerun {out}`.")


def _drop_none(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}
