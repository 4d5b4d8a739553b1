"""The commands `track`, `fit-tracker` and `forecast`, which `cli` registers."""

from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import laa3d_devkit
from laa3d_baselines.cli.options import Imports
from laa3d_baselines.paths import check_output_path
from laa3d_devkit.cli.common import Force, Format, ImageSize, ProtocolName, Root, Split, Where
from laa3d_devkit.cli.conditions import open_selection
from laa3d_devkit.errors import LAA3DError, NotFoundError
from laa3d_devkit.utils.files import resolve_path
from laa3d_devkit.utils.text import format_count

if TYPE_CHECKING:
    from laa3d_devkit import LAA3D
    from laa3d_devkit.eval import Windows

Detections = Annotated[Path, typer.Argument(metavar="RESULTS", help="Detections: a box table, or in --format.")]
TableOut = Annotated[Path, typer.Option(metavar="FILE", help="A .parquet, .arrow, .csv or .json.")]
TrackerName = Annotated[
    str, typer.Option(metavar="NAME|FILE", help="ray, ab3dmot, a registered name, or a fitted file.")
]
Offline = Annotated[bool, typer.Option("--offline", help="For ray: smooth and fill complete tracks.")]
Rate = Annotated[float | None, typer.Option("--fps", metavar="HZ", help="If the dataset has no timestamps or rate.")]
Device = Annotated[str, typer.Option(metavar="NAME", help="Where the Kalman filter runs.")]


def track(
    root: Root,
    results: Detections,
    out: TableOut,
    tracker: TrackerName = "ray",
    split: Split = None,
    where: Where = None,
    format: Format = "table",
    offline: Offline = False,
    fuse: Annotated[bool, typer.Option("--fuse", help="Vote on each track's class, type and size.")] = False,
    frame_rate_hz: Rate = None,
    device: Device = "cpu",
    imports: Imports = None,
    force: Force = False,
) -> None:
    """Link detections into tracks."""
    from laa3d_baselines import tracking
    from laa3d_devkit import write_table

    check_output_path(out, results, force=force)
    ds = open_selection(root, split, where)
    table = tracking.track(
        ds, results, tracker, format=format, offline=offline, fuse=fuse, frame_rate_hz=frame_rate_hz, device=device
    )
    write_table(out, table, force=force)
    print(f"Wrote {format_count(len(table), 'box', 'boxes')} to {out}.")


def fit_tracker(
    root: Root,
    results: Detections,
    out: Annotated[Path, typer.Option(metavar="FILE", help="The settings, as TOML, for track --tracker.")],
    tracker: TrackerName = "ray",
    split: Split = None,
    where: Where = None,
    format: Format = "table",
    protocol: ProtocolName = "laa3d",
    offline: Offline = False,
    rounds: Annotated[int, typer.Option(min=1, help="The number of search passes over the settings.")] = 3,
    frame_rate_hz: Rate = None,
    image_size: ImageSize = None,
    device: Device = "cpu",
    imports: Imports = None,
    force: Force = False,
) -> None:
    """Fit a tracker's noise, gates and score thresholds, on a split other than the one that you report."""
    from laa3d_baselines import tracking

    check_output_path(out, results, force=force, is_table=False)
    ds = open_selection(root, split, where, image_size=image_size)
    settings = tracking.fit_tracker(
        ds,
        results,
        tracker,
        protocol=protocol,
        format=format,
        offline=offline,
        rounds=rounds,
        frame_rate_hz=frame_rate_hz,
        device=device,
    )
    settings.save(out, force=force)
    print(f"Wrote the settings of {settings.tracker} to {out}.")


def forecast(
    method: Annotated[str, typer.Argument(metavar="METHOD", help="kalman, lstm, or a trained LSTM's checkpoint.")],
    root: Root,
    out: TableOut,
    split: Split = None,
    where: Where = None,
    train_split: Annotated[str, typer.Option(metavar="NAME", help="What kalman and lstm are fitted on.")] = "train",
    run: Annotated[Path | None, typer.Option(metavar="DIR", help="For lstm: the run's directory; it resumes.")] = None,
    allow_overlap: Annotated[bool, typer.Option("--allow-overlap", help="Also forecast training frames.")] = False,
    force: Force = False,
) -> None:
    """Forecast every window of a split, for `laa3d eval forecast`."""
    from laa3d_baselines import forecasting
    from laa3d_devkit import write_table
    from laa3d_devkit.eval import forecast_windows

    check_output_path(out, None, force=force)
    if (method == "lstm") != (run is not None):
        raise LAA3DError("The method lstm, and no other, needs a directory to train into: --run DIR.")
    ds = laa3d_devkit.LAA3D(root)
    windows = forecast_windows(open_selection(root, None, where) if where else ds, split=split)
    if method in ("kalman", "lstm"):
        seen = forecast_windows(ds, split=train_split)
        if not allow_overlap:
            _require_disjoint(seen, windows)
        # No validation, so that the split that is forecast can never have chosen the weights.
        model = (
            forecasting.KalmanForecaster.fit(seen)
            if run is None
            else forecasting.LSTMForecaster.load(forecasting.train_lstm(seen, run, resume=True).folder)
        )
        predicted_m = model(windows)
    elif resolve_path(method).exists():
        predicted_m = forecasting.LSTMForecaster.load(method)(windows)
        if not allow_overlap and (training_windows := _find_training_windows(ds, method)) is not None:
            _require_disjoint(training_windows, windows)
    else:
        raise NotFoundError(f"There is no forecaster {method!r}. Give kalman, lstm, or the path of a checkpoint.")
    write_table(out, windows.to_table(predicted_m), force=force)
    print(f"Wrote the forecasts of {format_count(len(windows), 'window')} to {out}.")


def _find_training_windows(ds: "LAA3D", checkpoint: str) -> "Windows | None":
    """Return the windows of the split of `ds` that the LSTM in `checkpoint` was trained on, if there is one."""
    from laa3d_baselines.checkpoint import Checkpoint
    from laa3d_baselines.forecasting.training import fingerprint_windows
    from laa3d_devkit.eval import forecast_windows

    fingerprint = Checkpoint.load(checkpoint).data
    for split in (*ds.splits, "all"):
        with suppress(LAA3DError):  # a split without labelled tracks has no windows
            if fingerprint_windows(windows := forecast_windows(ds, split=split)) == fingerprint:
                return windows
    return None


def _require_disjoint(training_windows: "Windows", windows: "Windows") -> None:
    """Raise if the two sets of windows have annotations in common."""
    import numpy as np

    if shared_count := len(np.intersect1d(training_windows.path_rows, windows.path_rows, assume_unique=True)):
        raise LAA3DError(
            f"The forecaster is fitted on {format_count(shared_count, 'annotation')} of the frames to forecast, so its "
            "scores would be too high. Choose a held-out --split or another --train-split, or pass --allow-overlap."
        )
