"""Plot the domain gap in image statistics and label distributions."""

from __future__ import annotations

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes

from laa3d_devkit.analysis import Gap
from laa3d_devkit.analysis.domains import THUMBNAIL_COUNT, Domain
from laa3d_devkit.analysis.gap import NO_LABELS_NOTE
from laa3d_devkit.analysis.image_statistics import FREQUENCIES, GRAY_EDGES
from laa3d_devkit.errors import MissingFieldError
from laa3d_devkit.render.plots.distribution_panels import plot_grouped_distributions
from laa3d_devkit.render.plots.figure import Plot, sanitize_text, save_plot, write_plot_files
from laa3d_devkit.render.plots.panel_grid import COLORS, PanelGrid, compute_log_ticks, draw_step_histogram
from laa3d_devkit.utils.files import check_output_directory
from laa3d_devkit.utils.typing import PathLike

FILES = ("gap-images.png", "gap-labels.png", "gap.json")

_THUMBNAIL_HEIGHT, _CAPTION_HEIGHT, _SPACING = 1.1, 0.32, 0.08  # inches
_MIN_NOISE = 0.01  # Lower values are clamped for the logarithmic axis.


def plot_image_gap(gap: Gap, out_path: PathLike | None = None) -> Plot:
    """Plot the gray histograms, noise, spectra and thumbnails of `gap`; save to `out_path` unless None."""
    if not gap.has_images:
        raise MissingFieldError(f"{' '.join(gap.notes)} plot_label_gap shows the labels.")
    colored_domains = list(zip((gap.a, gap.b), COLORS, strict=False))
    scale = f"shrunk to a height of {gap.height_px} px" if gap.height_px else "in their own pixels"
    legend = {domain.name: color for domain, color in colored_domains}
    grid = PanelGrid(
        f"Images, {scale}", [0.0] * 3, legend, footer_height=2 * (_THUMBNAIL_HEIGHT + _CAPTION_HEIGHT) + 2 * _SPACING
    )
    gray = grid.add_panel(0, "Grey histogram", "grey level", "% of pixels")
    noise = grid.add_panel(1, "Noise in flat areas", "standard deviation (grey levels)", "% of images")
    spectrum = grid.add_panel(2, "Radial spectrum: median and quartiles", "cycles per pixel", "amplitude (grey levels)")
    for index, (domain, color) in enumerate(colored_domains):
        draw_step_histogram(gray, GRAY_EDGES, domain.get_values("grey_percent").mean(axis=0), color)
        low, median, high = np.log10(domain.compute_quartiles("spectrum"))
        spectrum.fill_between(np.log10(FREQUENCIES), low, high, color=color, alpha=0.15, linewidth=0)
        spectrum.plot(np.log10(FREQUENCIES), median, color=color)
        _plot_thumbnails(grid, domain, grid.height - (2 - index) * (_THUMBNAIL_HEIGHT + _CAPTION_HEIGHT) - 2 * _SPACING)
    _plot_noise(noise, gap)
    gray.set(xlim=(0, 256), ylim=(0, None), xticks=[0, 64, 128, 192, 255])
    spectrum.set_xlim(*np.log10(FREQUENCIES[[0, -1]]))
    spectrum.set_xticks(*compute_log_ticks(*spectrum.get_xlim()))
    center, half_range = np.mean(spectrum.get_ylim()), max(np.ptp(spectrum.get_ylim()) / 2, 0.5)
    spectrum.set_ylim(center - half_range, center + half_range)
    spectrum.set_yticks(*compute_log_ticks(*spectrum.get_ylim()))
    for panel in (gray, noise, spectrum):
        panel.grid(axis="y", color="0.92")
    return save_plot(grid.figure, out_path)


def _plot_noise(panel: Axes, gap: Gap) -> None:
    noises = [domain.get_values("noise") for domain in (gap.a, gap.b)]
    logs = [np.log10(np.maximum(noise[~np.isnan(noise)], _MIN_NOISE)) for noise in noises]
    all_logs = np.concatenate([*logs, [-1, 0]])
    edges = np.arange(np.floor(8 * all_logs.min()), np.floor(8 * all_logs.max()) + 2) / 8
    for values, color in zip(logs, COLORS, strict=False):
        draw_step_histogram(panel, edges, 100 * np.histogram(values, edges)[0] / max(len(values), 1), color)
    panel.set_xticks(*compute_log_ticks(edges[0], edges[-1]))
    panel.set(xlim=(edges[0], edges[-1]), ylim=(0, None))


def _plot_thumbnails(grid: PanelGrid, domain: Domain, top: float) -> None:
    grid.add_text(0.15, top + 0.6 * _CAPTION_HEIGHT, sanitize_text(str(domain), 140), fontsize=9)
    width = (grid.width - 0.3 + _SPACING) / THUMBNAIL_COUNT
    for index, thumbnail in enumerate(domain.thumbnails):
        panel = grid.add_axes(0.15 + index * width, top + _CAPTION_HEIGHT, width - _SPACING, _THUMBNAIL_HEIGHT)
        panel.imshow(thumbnail)
        panel.set_anchor("NW")
        panel.set_axis_off()


def plot_label_gap(gap: Gap, out_path: PathLike | None = None) -> Plot:
    """Plot the label distributions of both domains of `gap` side by side; save to `out_path` unless None."""
    if not gap.distributions:
        raise MissingFieldError(f"{NO_LABELS_NOTE} plot_image_gap shows the images.")
    title, names = "Labels; gaps in percentage points", [gap.a.name, gap.b.name]
    return save_plot(
        plot_grouped_distributions(title, list(gap.distributions.values()), names, gap.label_gaps), out_path
    )


def write_gap(gap: Gap, folder: PathLike, *, force: bool = False) -> list[Path]:
    """Write `gap` as JSON and plots to the directory `folder`, overwriting only with `force`. Return the paths."""
    output_directory = check_output_directory(folder, FILES, force=force)
    images = plot_image_gap(gap) if gap.has_images else None
    return write_plot_files(
        output_directory, FILES, [images, plot_label_gap(gap) if gap.distributions else None, gap.to_json()]
    )
