"""Render a sequence as a video or a directory of images, one frame at a time."""

from __future__ import annotations

import base64
import html
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import numpy as np

from laa3d_devkit.dataset import BaseDataset
from laa3d_devkit.errors import LAA3DError, log_warning
from laa3d_devkit.media import Image, write_image, write_video
from laa3d_devkit.media.video_writer import VIDEO_SUFFIXES
from laa3d_devkit.render.frames.frame import Background, draw_frame, load_builder_background, resize_background
from laa3d_devkit.render.frames.layer_builder import DrawOptions, LayerBuilder
from laa3d_devkit.render.frames.layer_builder2d import create_layer_builder, read_drawable_results
from laa3d_devkit.render.overlay.draw import DEFAULT_MAX_INSETS
from laa3d_devkit.render.overlay.layout import Memory
from laa3d_devkit.render.overlay.picture import check_not_source_image
from laa3d_devkit.tables.query.sample import Sample
from laa3d_devkit.utils.atomic import write_directory_atomically
from laa3d_devkit.utils.files import check_not_exists
from laa3d_devkit.utils.parallel import prefetch_map
from laa3d_devkit.utils.text import format_count, show_progress
from laa3d_devkit.utils.typing import IntArray, PathLike

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from laa3d_devkit.tables.results import Results
    from laa3d_devkit.tables.results2d import Results2D
    from laa3d_devkit.tables.schema.records import Sequence

_DEFAULT_FRAME_RATE_HZ = 10.0
_GIF_WIDTH_PX = 640  # A GIF needs about 0.5 bytes per pixel per frame.
_PREFETCH_COUNT = 3


_MAX_INLINE_BYTES = 50_000_000  # Larger notebook outputs make the browser unresponsive.


@dataclass(frozen=True, eq=False, repr=False)
class Video:
    """A rendered sequence. It plays inline as the last expression of a notebook cell."""

    title: str
    frame_count: int
    content: bytes | Path
    """The bytes of an .mp4, or the file or directory that was written."""

    def __repr__(self) -> str:
        description = f"{len(self.content) / 1e6:.1f} MB" if isinstance(self.content, bytes) else self.content
        return f"Video({self.title}, {format_count(self.frame_count, 'frame')}, {description})"

    def _repr_html_(self) -> str | None:
        content, title = self.content, html.escape(self.title)
        if isinstance(content, Path) and not content.is_file():
            return None
        if (len(content) if isinstance(content, bytes) else content.stat().st_size) > _MAX_INLINE_BYTES:
            hint = "Open the file of out_path=, or draw fewer frames or a smaller width_px=."
            return f"<p>{html.escape(repr(self))} is too large to play here. {hint}</p>"
        data = base64.b64encode(content if isinstance(content, bytes) else content.read_bytes()).decode()
        if isinstance(content, Path) and content.suffix.lower() == ".gif":
            return f'<img alt="{title}" src="data:image/gif;base64,{data}">'
        attributes = 'controls autoplay loop muted playsinline style="max-width:100%"'
        return f'<video title="{title}" {attributes} src="data:video/mp4;base64,{data}"></video>'


def render_sequence(
    dataset: BaseDataset,
    sequence: str | Sequence | None = None,
    results: Any = None,
    *,
    format: str = "table",
    out_path: PathLike | None = None,
    frame_rate_hz: float | None = None,
    force: bool = False,
    width_px: int | None = None,
    labels: bool = True,
    insets: int = DEFAULT_MAX_INSETS,
    legend: bool = True,
    **draw_options: Unpack[DrawOptions],
) -> Video:
    """Render a sequence as a video that plays in a notebook.

    Args:
        dataset: A dataset or a selection.
        sequence: A name or record. The default is the first sequence with predictions, or else the first.
        results: Predictions, as for `render_frame`.
        format: The format of `results`.
        out_path: An H.264 `.mp4`, a `.gif`, or a directory for `<frame number>.jpg` files.
        frame_rate_hz: Playback rate. The default plays the sequence in real time.
        force: Overwrite existing output.
        width_px: Output width. The default is the image's width, or 640 for a GIF.
        labels: Show each box's class, track ID, range and score.
        insets: Maximum number of magnified insets for small boxes.
        legend: Show the legend.
        **draw_options: `min_score`, `color_by` and `protocol`; see `DrawOptions`.
    """
    record, frame_indices, results = resolve_sequence(dataset, sequence, results, format)
    builder = create_layer_builder(dataset, frame_indices, results, **draw_options)
    target = Path(out_path or "kept-in-memory.mp4").expanduser()
    is_video = target.suffix.lower() in VIDEO_SUFFIXES
    if not (is_video or target.is_dir()) and (target.suffix or target.exists()):
        raise LAA3DError(f"A sequence cannot be written to {target}. Use an .mp4, a .gif or a directory.")
    if width_px is None and target.suffix.lower() == ".gif":
        width_px = _GIF_WIDTH_PX
    images = _iter_rendered_frames(builder, width_px, {"labels": labels, "insets": insets, "legend": legend})
    rate_hz = (
        compute_playback_rate_hz(dataset, record, frame_indices)
        if frame_rate_hz is None and is_video
        else frame_rate_hz or 0
    )
    if out_path is None:
        with TemporaryDirectory() as directory:
            write_video(Path(directory, target), images, rate_hz)
            return Video(record.name, len(frame_indices), Path(directory, target).read_bytes())

    frame_numbers = dataset.selection.store.get_column("frame", "number")[frame_indices]
    paths = [target] if is_video else [target / f"{number:06d}.jpg" for number in frame_numbers]
    for path in paths:
        check_not_source_image(dataset.selection.store, path)
    check_not_exists(*paths, force=force)
    if is_video:
        write_video(target, images, rate_hz)
    else:
        with write_directory_atomically(target) as staging_directory:
            for image, path in zip(images, paths, strict=True):
                write_image(staging_directory / path.name, image, sharp_color=True)
    return Video(record.name, len(frame_indices), target.absolute())


def resolve_sequence(
    dataset: BaseDataset, sequence: str | Sequence | None, results: Any = None, format: str = "table"
) -> tuple[Sequence, IntArray, Results | Results2D | None]:
    """Return the record of `sequence` in `dataset`, its selected frame indices, and `results` read in `format`.

    The default is the first sequence with predictions, or else the first.
    """
    selection = dataset.selection
    loaded_results = read_drawable_results(dataset, results, format)
    if sequence is None:
        rows = selection.get_row_indices("frame")
        if loaded_results is not None and selection.frame_mask[loaded_results.frame_indices].any():
            rows = loaded_results.frame_indices[selection.frame_mask[loaded_results.frame_indices]]
        if not len(rows):
            raise LAA3DError(f"There are no frames to draw in {dataset!r}. Widen the selection.")
        sequence = Sample(selection, int(rows.min())).sequence
    record = dataset.get("sequence", sequence)
    if not record.frame_count:
        raise LAA3DError(f"The sequence {record.name} has no frames to draw. Choose another.")
    return record, np.array([sample.row for sample in dataset.iter_frames(record)]), loaded_results


def iter_backgrounds(
    builder: LayerBuilder, width_px: int | None, progress_label: str
) -> Iterator[tuple[Sample, Background]]:
    """Yield each frame of `builder` at `width_px`, prefetched in a thread, with the progress bar `progress_label`."""

    def read(row: int) -> tuple[Sample, Background]:
        sample = Sample(builder.dataset.selection, row)
        return sample, resize_background(load_builder_background(builder, sample), width_px)

    return prefetch_map(
        read, show_progress(builder.frame_indices.tolist(), progress_label, unit="frame"), 1, _PREFETCH_COUNT
    )


def _iter_rendered_frames(builder: LayerBuilder, width_px: int | None, options: dict[str, Any]) -> Iterator[Image]:
    warning_counts, memory = Counter[str](), Memory()
    for sample, background in iter_backgrounds(builder, width_px, "Drawing"):
        picture = draw_frame(builder.build_layers(sample), sample, background, memory=memory, **options)
        warning_counts.update(note.partition(":")[0] for note in picture.notes if ":" in note)
        yield picture.array
    for warning, count in warning_counts.items():
        log_warning(f"{warning}: {count:,} of {format_count(len(builder.frame_indices), 'frame')}.")


def compute_playback_rate_hz(dataset: BaseDataset, sequence: Sequence, frame_indices: IntArray) -> float:
    """Return the rate that plays the `frame_indices` of `sequence` in `dataset` in real time, allowing for skips."""
    steps, steps_s = (
        np.diff(dataset.selection.store.get_column("frame", name)[frame_indices]) for name in ("number", "timestamp")
    )
    if sequence.frame_rate_hz is not None:
        return sequence.frame_rate_hz / (float(np.median(steps)) if len(steps) else 1)
    if (steps_s > 0).any():
        return 1 / float(np.median(steps_s[steps_s > 0]))
    log_warning(
        f"{sequence.name} has no frame rate, so it plays at the default of {_DEFAULT_FRAME_RATE_HZ:g} Hz. "
        "Set frame_rate_hz (--fps)."
    )
    return _DEFAULT_FRAME_RATE_HZ
