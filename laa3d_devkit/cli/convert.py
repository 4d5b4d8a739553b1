"""`laa3d import`, `laa3d export` and `laa3d export-results`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import typer

import laa3d_devkit
from laa3d_devkit.cli.common import Force, ImageRoot, ImageSize, ProtocolName, Root, Split, Where
from laa3d_devkit.cli.conditions import open_selection
from laa3d_devkit.errors import LAA3DError


def _make_flight_log_option(metavar: str, description: str) -> Any:
    return typer.Option(metavar=metavar, help=f"For flight-log: {description}.")


def _parse_size(text: str | None) -> list[float] | None:
    try:
        return None if text is None else [float(dimension) for dimension in text.casefold().split("x")]
    except ValueError as error:
        raise LAA3DError(f"--size-m must be length, width and height, as in 0.6x0.6x0.25, got {text!r}.") from error


def import_command(
    format: Annotated[
        str,
        typer.Argument(
            help="table, laa3d, kitti, kitti-tracking, coco, omni3d, nuscenes, bop, mav6d, yolo, mot or flight-log."
        ),
    ],
    src: Annotated[Path, typer.Argument(help="The file or directory to read.")],
    root: Annotated[Path, typer.Argument(help="The output dataset directory.")],
    image_size: Annotated[str | None, typer.Option(metavar="WxH", help="Size of missing images.")] = None,
    nose_axis: Annotated[str | None, typer.Option(help="For laa3d: the source's nose is x, y, -x or -y.")] = None,
    hfov_deg: Annotated[
        float | None, typer.Option(metavar="D", help="For 2D labels: the horizontal field of view.")
    ] = None,
    dfov_deg: Annotated[
        float | None, typer.Option(metavar="D", help="For 2D labels: the diagonal field of view.")
    ] = None,
    camera: Annotated[Path | None, typer.Option(metavar="FILE", help="For 2D labels: a calibration file.")] = None,
    append: Annotated[bool, typer.Option("--append", help="Add to the dataset in ROOT.")] = False,
    force: Force = False,
    check_labels: Annotated[
        bool, typer.Option(help="Reject duplicate boxes, implausible units and ambiguous names.")
    ] = True,
    clicks: Annotated[
        Path | None,
        _make_flight_log_option("FILE", "a table of frame, x, y; by default the centers marked in the page"),
    ] = None,
    axes: Annotated[
        str | None, _make_flight_log_option("enu|ned", "the convention, unless the log's layout implies it")
    ] = None,
    attitude_axes: Annotated[
        str | None, _make_flight_log_option("enu|ned", "the attitude's convention, if it differs")
    ] = None,
    angle_unit: Annotated[
        str | None, _make_flight_log_option("deg|rad", "the unit of a bare roll, pitch and yaw")
    ] = None,
    attitude_log: Annotated[
        Path | None, _make_flight_log_option("FILE", "the attitude, if it is in a second file")
    ] = None,
    sequence: Annotated[str | None, _make_flight_log_option("NAME", "the sequence, if ROOT has several")] = None,
    aircraft_type: Annotated[str | None, _make_flight_log_option("NAME", "the type, which sets class and size")] = None,
    category: Annotated[str | None, _make_flight_log_option("NAME", "the class, such as MAV")] = None,
    size_m: Annotated[str | None, _make_flight_log_option("LxWxH", "the size, such as 0.6x0.6x0.25")] = None,
    offset_s: Annotated[float | None, _make_flight_log_option("S", "log time minus video time, to within 2 s")] = None,
    max_gap_s: Annotated[float | None, _make_flight_log_option("S", "longer gaps in the log stay unlabeled")] = None,
    max_residual_px: Annotated[
        float | None, _make_flight_log_option("PX", "maximum median reprojection error (5)")
    ] = None,
    upside_down: Annotated[
        bool, typer.Option("--upside-down", help="For flight-log: the video is upside down.")
    ] = False,
    allow_partial: Annotated[
        bool, typer.Option("--allow-partial", help="For flight-log: append a log that covers other frames.")
    ] = False,
) -> None:
    """Import labels from another format, or generate them from a flight log. Images are not copied."""
    log_options: dict[str, Any] = {"clicks": clicks, "axes": axes, "attitude_axes": attitude_axes, "sequence": sequence}
    log_options |= {
        "aircraft_type": aircraft_type,
        "category": category,
        "size_m": _parse_size(size_m),
        "offset_s": offset_s,
    }
    log_options |= {"max_gap_s": max_gap_s, "max_residual_px": max_residual_px}
    log_options |= {"angle_unit": angle_unit, "attitude_log": attitude_log}
    log_options |= {"upside_down": upside_down or None, "allow_partial": allow_partial or None}
    passed_options = {name: value for name, value in log_options.items() if value is not None}
    if format.strip().casefold().replace("_", "-") == "flight-log":
        from laa3d_devkit.labeling import import_flight_log

        if image_size or nose_axis:
            raise LAA3DError("--image-size and --nose-axis are not for flight-log. Leave them out.")
        if (hfov_deg, dfov_deg, camera) != (None, None, None):
            raise LAA3DError("--hfov-deg, --dfov-deg and --camera are not for flight-log. Pass them to `laa3d ingest`.")
        print(import_flight_log(src, root, append=append, force=force, **passed_options))
        return
    if passed_options:
        raise LAA3DError(
            f"--{next(iter(passed_options)).replace('_', '-')} is for the format flight-log only. Leave it out."
        )
    from laa3d_devkit.formats import import_dataset

    import_dataset(
        format,
        src,
        root,
        image_size=image_size,
        append=append,
        force=force,
        nose_axis=nose_axis,
        check_labels=check_labels,
        hfov_deg=hfov_deg,
        dfov_deg=dfov_deg,
        camera=camera,
    )
    print(laa3d_devkit.LAA3D(root))


def export_command(
    format: Annotated[
        str, typer.Argument(help="table, laa3d, kitti, kitti-tracking, coco, omni3d, nuscenes, bop, yolo or mot.")
    ],
    root: Root,
    dst: Annotated[Path, typer.Argument(help="Output directory; for table, also a file such as labels.csv.")],
    split: Split = None,
    where: Where = None,
    images: Annotated[str, typer.Option(metavar="link|copy|none", help="How to export the images.")] = "link",
    lidar_placeholders: Annotated[
        bool,
        typer.Option("--lidar-placeholders", help="For kitti: write the velodyne files that some loaders require."),
    ] = False,
    train_split: Annotated[
        str | None, typer.Option(metavar="NAME", help="For kitti and yolo: the training split.")
    ] = None,
    val_split: Annotated[
        str | None, typer.Option(metavar="NAME", help="For kitti and yolo: the validation split.")
    ] = None,
    test_split: Annotated[str | None, typer.Option(metavar="NAME", help="For kitti and yolo: the test split.")] = None,
    image_size: ImageSize = None,
    image_root: ImageRoot = None,
    force: Force = False,
) -> None:
    """Write a dataset, or one split of it, in another format."""
    from laa3d_devkit.formats import export_dataset

    ds = open_selection(root, split, where, image_size=image_size, image_root=image_root)
    export_dataset(
        format,
        ds,
        dst,
        images=images,
        force=force,
        lidar_placeholders=lidar_placeholders,
        train_split=train_split,
        val_split=val_split,
        test_split=test_split,
    )
    print(f"Wrote {dst}")


def export_results_command(
    format: Annotated[
        str, typer.Argument(help="table, laa3d, kitti, kitti-tracking, coco, omni3d, nuscenes, bop, yolo or mot.")
    ],
    root: Root,
    results: Annotated[Path, typer.Argument(help="A box table, or results in --format.")],
    dst: Annotated[Path, typer.Argument(help="Output file; a directory for kitti, kitti-tracking, yolo and mot.")],
    split: Split = None,
    where: Where = None,
    results_format: Annotated[str, typer.Option("--format", metavar="NAME", help="The format of RESULTS.")] = "table",
    task: Annotated[
        str | None, typer.Option(metavar="NAME", help="detection omits track ids; tracking requires them.")
    ] = None,
    protocol: ProtocolName = "laa3d",
    snap_sizes: Annotated[
        bool, typer.Option("--snap-sizes", help="For bop: write each box as the object of the nearest size.")
    ] = False,
    image_size: ImageSize = None,
    force: Force = False,
) -> None:
    """Validate results and write them in another format, ready to submit. Needs no labels."""
    laa3d_devkit.export_results(
        format,
        open_selection(root, split, where, image_size=image_size),
        results,
        dst,
        results_format=results_format,
        task=task,
        protocol=protocol,
        snap_sizes=snap_sizes,
        force=force,
    )
    print(f"Wrote {dst}")
