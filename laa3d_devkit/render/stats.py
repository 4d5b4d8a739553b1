"""Plot a dataset's statistics: objects, scenes and splits."""

from __future__ import annotations

from pathlib import Path

from laa3d_devkit.analysis import Balance, Distribution, NewSplits, Statistics
from laa3d_devkit.analysis.statistics import PER_SPLIT_ATTRIBUTES
from laa3d_devkit.errors import LAA3DError, MissingFieldError
from laa3d_devkit.render.plots.distribution_panels import plot_grouped_distributions, plot_stacked_distributions
from laa3d_devkit.render.plots.figure import Plot, save_plot, write_plot_files
from laa3d_devkit.render.plots.panel_grid import COLORS
from laa3d_devkit.utils.files import check_output_directory
from laa3d_devkit.utils.typing import PathLike

FILES = ("objects.png", "scenes.png", "splits.png", "stats.json")


def _select_distributions(stats: Statistics, table: str) -> list[Distribution]:
    return [distribution for distribution in stats.distributions.values() if distribution.attribute.table == table]


def plot_objects(stats: Statistics, out_path: PathLike | None = None) -> Plot:
    """Plot class, type, range, length, image size and orientation of `stats`; save to `out_path` unless None."""
    if not (distributions := _select_distributions(stats, "annotation")):
        raise MissingFieldError(f"{stats.name} has no annotations, so there are no objects to plot.")
    return save_plot(plot_stacked_distributions(stats.title, distributions, stats.categories), out_path)


def plot_scenes(stats: Statistics, out_path: PathLike | None = None) -> Plot:
    """Plot the frames of `stats` by aircraft count, scene tags and focal length; save to `out_path` unless None."""
    if not (distributions := _select_distributions(stats, "frame")):
        raise MissingFieldError(f"{stats.name} has no labels, cameras or scenes, so there are no scenes to plot.")
    return save_plot(plot_stacked_distributions(stats.title, distributions), out_path)


def plot_splits(splits: Statistics | Balance | NewSplits, out_path: PathLike | None = None) -> Plot:
    """Plot the distributions of `splits` side by side, with their largest gaps; save to `out_path` unless None."""
    balance = _get_balance(splits)
    if balance is None or not balance.distributions:
        raise LAA3DError("There are no splits with labels or scenes to plot. `laa3d split` makes splits.")
    shown_splits = list(balance.sizes.items())[: len(COLORS)]
    legend = [f"{name} ({size['frames'] / balance.frames:.0%})" for name, size in shown_splits]
    title = (
        "Splits"
        if len(shown_splits) == len(balance.sizes)
        else f"The first {len(shown_splits)} of {len(balance.sizes)} splits"
    )
    title += f" of {splits.name}" if isinstance(splits, Statistics) else ""
    gaps = {name: max(gap or 0.0 for gap in by_split.values()) for name, by_split in balance.gaps.items()}
    distributions = list(balance.distributions.values())
    return save_plot(
        plot_grouped_distributions(
            f"{title}, with their fractions of the frames; gaps in percentage points", distributions, legend, gaps
        ),
        out_path,
    )


def _get_balance(splits: Statistics | Balance | NewSplits) -> Balance | None:
    if isinstance(splits, Statistics):
        return splits.balance and splits.balance.only(PER_SPLIT_ATTRIBUTES)
    return splits if isinstance(splits, Balance) else splits.balance


def write_statistics(stats: Statistics, folder: PathLike, *, force: bool = False) -> list[Path]:
    """Write `stats` as JSON and plots to the directory `folder`, overwriting only with `force`. Return the paths."""
    output_directory, balance = check_output_directory(folder, FILES, force=force), _get_balance(stats)
    objects = plot_objects(stats) if _select_distributions(stats, "annotation") else None
    scenes = plot_scenes(stats) if _select_distributions(stats, "frame") else None
    splits = plot_splits(stats) if balance and balance.distributions and len(balance.sizes) > 1 else None
    return write_plot_files(output_directory, FILES, [objects, scenes, splits, stats.to_json()])
