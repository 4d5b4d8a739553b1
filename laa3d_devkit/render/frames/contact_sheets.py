"""Render composite images: an annotation beside its close-up, and contact sheets."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from laa3d_devkit.dataset import BaseDataset
from laa3d_devkit.errors import LAA3DError, MissingFieldError
from laa3d_devkit.geometry import Box
from laa3d_devkit.media import Image
from laa3d_devkit.render.frames.close_ups import compute_crop_window, crop_and_resize, highlight_subject
from laa3d_devkit.render.frames.frame import (
    Background,
    draw_frame,
    load_builder_background,
    resize_background,
    validate_integer,
)
from laa3d_devkit.render.frames.layer_builder import DrawOptions, LayerBuilder
from laa3d_devkit.render.frames.layer_builder2d import create_layer_builder
from laa3d_devkit.render.overlay.canvas import DARK, WHITE, Canvas, ColoredText, make_solid_image
from laa3d_devkit.render.overlay.colors import GRAY
from laa3d_devkit.render.overlay.layers import Layer, Style, TrackKey, format_legend_entry
from laa3d_devkit.render.overlay.picture import Picture, save_and_show
from laa3d_devkit.tables.query.sample import Sample
from laa3d_devkit.tables.schema.records import Annotation, Frame, Instance
from laa3d_devkit.utils.text import format_count
from laa3d_devkit.utils.typing import IntArray, PathLike

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from typing_extensions import Unpack


_WIDTH_PX, _GUTTER_PX = 1280, 6
_WIDTH_LIMITS_PX = (400, 16_384)
_CLOSE_UP_ASPECT = 4 / 3
_MAX_TILES = 400


class SheetOptions(DrawOptions, total=False):
    """The keyword arguments of `render_sheet` that `render_instance` forwards."""

    columns: int | None
    title: str
    width_px: int
    out_path: PathLike | None
    ax: Axes | None
    format: str


@dataclass(frozen=True)
class _Tile:
    picture: Picture
    caption: str
    styles: list[Style]


def render_annotation(
    dataset: BaseDataset,
    token: str | Annotation,
    results: Any = None,
    *,
    out_path: PathLike | None = None,
    ax: Axes | None = None,
    width_px: int = _WIDTH_PX,
    format: str = "table",
    **draw_options: Unpack[DrawOptions],
) -> Picture:
    """Render an annotation's frame beside a close-up, with its size and orientation.

    Args:
        dataset: A dataset or a selection.
        token: The annotation, as a token or record.
        results: Predictions, as for `render_frame`.
        out_path: Also save the image to this path.
        ax: Also show the image on these Matplotlib axes.
        width_px: Output width.
        format: The format of `results`.
        **draw_options: `min_score`, `color_by` and `protocol`; see `DrawOptions`.
    """
    content_width_px = validate_integer("width_px", width_px, *_WIDTH_LIMITS_PX) - 3 * _GUTTER_PX
    record = dataset.get("annotation", token)
    sample = dataset.get_sample(record.frame)
    builder = create_layer_builder(dataset, np.array([sample.row]), results, format=format, **draw_options)
    box, background = builder.get_annotation_box(record), load_builder_background(builder, sample)
    image, camera, _ = background
    height_px = round(content_width_px / (image.shape[1] / image.shape[0] + _CLOSE_UP_ASPECT))
    close_up_tile = _render_close_up_tile(builder, sample, background, box, round(height_px * _CLOSE_UP_ASPECT))
    frame_tile = _render_frame_tile(
        builder, sample, background, content_width_px - close_up_tile.picture.array.shape[1]
    )
    if camera is not None:
        scale = frame_tile.picture.array.shape[1] / camera.width
        x1, y1, x2, y2 = (round(edge * scale) for edge in compute_crop_window(box.batch, camera, _CLOSE_UP_ASPECT))
        Canvas(frame_tile.picture.array).draw_border((x1, y1, x2, y2), WHITE)
    caption_parts = filter(None, (record.aircraft_type, *_format_geometry(record)))
    tiles = [frame_tile, _Tile(close_up_tile.picture, " · ".join(caption_parts), close_up_tile.styles)]
    return save_and_show(
        _compose_sheet(f"{record.token} · {_format_box_name(record)}", tiles, 2), dataset.selection.store, out_path, ax
    )


def render_instance(
    dataset: BaseDataset, token: str | Instance, results: Any = None, *, most: int = 8, **options: Unpack[SheetOptions]
) -> Picture:
    """Render close-ups of one aircraft, evenly spaced along its track.

    Args:
        dataset: A dataset or a selection.
        token: The instance, as a token or record.
        results: Predictions, as for `render_frame`.
        most: Maximum number of close-ups.
        **options: Keyword arguments of `render_sheet`.
    """
    record = dataset.get("instance", token)
    annotations = dataset.select(instance=record.token).annotation
    sampled_annotations = [annotations[index] for index in _sample_indices(len(annotations), most).tolist()]
    options.setdefault(
        "title", f"{record.token} · {record.category} · {len(sampled_annotations)} of {len(annotations):,} annotations"
    )
    return render_sheet(dataset, sampled_annotations, results, most=most, **options)


def render_sheet(
    dataset: BaseDataset,
    tokens: Iterable[str | Frame | Annotation] | None = None,
    results: Any = None,
    *,
    most: int = 12,
    columns: int | None = None,
    title: str = "",
    width_px: int = _WIDTH_PX,
    out_path: PathLike | None = None,
    ax: Axes | None = None,
    format: str = "table",
    **draw_options: Unpack[DrawOptions],
) -> Picture:
    """Render a contact sheet of entire frames and of annotation close-ups.

    Args:
        dataset: A dataset or a selection.
        tokens: Frames or annotations. The default is evenly spaced frames of `dataset`.
        results: Predictions, as for `render_frame`.
        most: Maximum number of tiles; further `tokens` are omitted.
        columns: Number of columns. The default is 3, or 4 with annotations.
        title: The heading. The default gives the tile count.
        width_px: Output width.
        out_path: Also save the image to this path.
        ax: Also show the image on these Matplotlib axes.
        format: The format of `results`.
        **draw_options: `min_score`, `color_by` and `protocol`; see `DrawOptions`.
    """
    token_list = [tokens] if isinstance(tokens, str | Frame | Annotation) else None if tokens is None else list(tokens)
    total = len(dataset.frame if token_list is None else token_list)
    indices = _sample_indices(total, most).tolist()
    selected_tokens = [dataset.frame[index] for index in indices] if token_list is None else token_list[: len(indices)]
    if not selected_tokens:
        raise LAA3DError("The contact sheet is empty. Pass at least one token, or widen the selection.")
    records = [dataset.get(_get_table_name(token), token) for token in selected_tokens]
    samples = [dataset.get_sample(item.frame if isinstance(item, Annotation) else item) for item in records]
    builder = create_layer_builder(
        dataset, np.unique([sample.row for sample in samples]), results, format=format, **draw_options
    )
    default_column_count = 4 if any(isinstance(item, Annotation) for item in records) else 3
    column_count = (
        min(default_column_count, len(records)) if columns is None else validate_integer("columns", columns, 1, 16)
    )
    tile_px = (validate_integer("width_px", width_px, *_WIDTH_LIMITS_PX) - _GUTTER_PX) // max(
        column_count, 2
    ) - _GUTTER_PX
    tiles = []
    for record, sample in zip(records, samples, strict=True):
        background = load_builder_background(builder, sample)
        is_frame = isinstance(record, Frame)
        tiles.append(
            _render_frame_tile(builder, sample, background, tile_px)
            if is_frame
            else _render_close_up_tile(builder, sample, background, builder.get_annotation_box(record), tile_px)
        )
    sheet = _compose_sheet(
        title or f"{len(tiles)} of {format_count(total, _get_table_name(selected_tokens[0]))}", tiles, column_count
    )
    return save_and_show(sheet, dataset.selection.store, out_path, ax)


def _get_table_name(token: object) -> str:
    return "annotation" if "@" in str(getattr(token, "token", token)).rpartition("/")[2] else "frame"


def _sample_indices(count: int, max_count: int) -> IntArray:
    """Return up to `max_count` evenly spaced indices from 0 to `count` - 1."""
    return (
        np.linspace(0, count - 1, min(count, validate_integer("most", max_count, 1, _MAX_TILES)))
        .round()
        .astype(np.int64)
    )


def _format_box_name(annotation: Annotation) -> str:
    name = TrackKey(False, annotation.category, annotation.track_id).name
    return name if annotation.center is None else f"{name} at {annotation.box.range_m:.1f} m"


def _format_geometry(annotation: Annotation) -> list[str]:
    if annotation.center is None:
        return ["2D box"]
    box = annotation.box
    size = " \N{MULTIPLICATION SIGN} ".join(f"{side_m:.2f}" for side_m in box.size)
    angles = "yaw {:.0f}°, pitch {:.0f}°, roll {:.0f}°".format(*box.yaw_pitch_roll_deg.round() + 0.0)
    return [f"{size} m", angles if box.has_rotation else "rotation unknown"]


def _render_tile(layers: list[Layer], sample: Sample, background: Background, caption: str, *, labels: bool) -> _Tile:
    picture = draw_frame(layers, sample, background, labels=labels, insets=0, legend=False)
    visible_layers = [layer for layer in layers if background[1] and layer.boxes.size_px(background[1]).any()]
    return _Tile(picture, caption, [layer.style for layer in visible_layers])


def _render_frame_tile(builder: LayerBuilder, sample: Sample, background: Background, width_px: int) -> _Tile:
    return _render_tile(
        builder.build_layers(sample), sample, resize_background(background, width_px), sample.token, labels=False
    )


def _render_close_up_tile(
    builder: LayerBuilder, sample: Sample, background: Background, box: Box, width_px: int
) -> _Tile:
    image, camera, notes = background
    if camera is None:
        raise MissingFieldError(f"A close-up needs a camera, but {sample.token} has none. Import it with intrinsics.")
    if box.box2d(camera) is None:
        notes = [*notes, "Out of view: the box is not in the image."]
    window = compute_crop_window(box.batch, camera, _CLOSE_UP_ASPECT)
    image, crop_camera = crop_and_resize(image, camera, window, width_px, round(width_px / _CLOSE_UP_ASPECT))
    layers = highlight_subject(builder.build_layers(sample), box, camera)
    return _render_tile(
        layers, sample, (image, crop_camera, notes), f"{box.token} · {box.size_px(camera):.0f} px", labels=True
    )


def _compose_sheet(title: str, tiles: Sequence[_Tile], columns: int) -> Picture:
    """Arrange `tiles` and their captions in a grid under a title and legend."""
    cells = [
        np.vstack([tile.picture.array, _render_text_line([(tile.caption, GRAY)], tile.picture.array.shape[1])])
        for tile in tiles
    ]
    rows = [cells[start : start + columns] for start in range(0, len(cells), columns)]
    width_px = max(sum(cell.shape[1] + _GUTTER_PX for cell in row) for row in rows) + _GUTTER_PX
    styles = dict.fromkeys(style for tile in tiles for style in tile.styles)
    header = _render_text_line(
        [(title, WHITE), *((format_legend_entry(style), style.color) for style in styles)], width_px - _GUTTER_PX
    )
    heights_px = [max(map(len, row)) + _GUTTER_PX for row in [[header], *rows]]
    sheet, top = make_solid_image(width_px, _GUTTER_PX + sum(heights_px), DARK), _GUTTER_PX
    for row, height_px in zip([[header], *rows], heights_px, strict=True):
        left = _GUTTER_PX
        for cell in row:
            sheet[top : top + cell.shape[0], left : left + cell.shape[1]] = cell
            left += cell.shape[1] + _GUTTER_PX
        top += height_px
    return Picture(sheet, title, tuple(dict.fromkeys(note for tile in tiles for note in tile.picture.notes)))


def _render_text_line(colored_text: ColoredText, width_px: int) -> Image:
    """Render one line. A single long text is truncated at its start, since tokens differ at their ends."""
    canvas = Canvas(make_solid_image(width_px, 24, DARK), scale=1.1)
    text, color = colored_text[0]
    while len(colored_text) == 1 and text and canvas.render_text_panel(colored_text).shape[1] > width_px:
        text = text[1 + len(text) // 16 :]
        colored_text = [(f"…{text}", color)]
    canvas.paste(canvas.render_text_panel(colored_text), 0, 2, opacity=1)
    return canvas.image
