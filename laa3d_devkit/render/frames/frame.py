"""Render one frame of a dataset with its ground truth and predictions."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from laa3d_devkit.dataset import BaseDataset
from laa3d_devkit.errors import LAA3DError, MissingFieldError, NotFoundError
from laa3d_devkit.geometry import Camera
from laa3d_devkit.media import Image
from laa3d_devkit.render.frames.layer_builder import DrawOptions, LayerBuilder
from laa3d_devkit.render.frames.layer_builder2d import create_layer_builder
from laa3d_devkit.render.frames.method_layers import build_method_layers, is_method_mapping
from laa3d_devkit.render.overlay.canvas import make_solid_image, resize_image
from laa3d_devkit.render.overlay.colors import Color
from laa3d_devkit.render.overlay.draw import DEFAULT_MAX_INSETS, draw_layers
from laa3d_devkit.render.overlay.layers import Layer
from laa3d_devkit.render.overlay.picture import Picture, save_and_show
from laa3d_devkit.tables.query.sample import Sample
from laa3d_devkit.utils.typing import PathLike

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from typing_extensions import Unpack

    from laa3d_devkit.tables.schema.records import Frame

_PLACEHOLDER_COLOR: Color = (72, 78, 88)

Background = tuple[Image, Camera | None, list[str]]


def render_frame(
    dataset: BaseDataset,
    token: str | Frame | Sample | int,
    results: Any = None,
    *,
    out_path: PathLike | None = None,
    ax: Axes | None = None,
    width_px: int | None = None,
    labels: bool = True,
    insets: int = DEFAULT_MAX_INSETS,
    legend: bool = True,
    format: str = "table",
    **draw_options: Unpack[DrawOptions],
) -> Picture:
    """Render a frame with its ground truth and predictions.

    Args:
        dataset: A dataset or a selection.
        token: The frame, as a token, record, sample or index.
        results: Predictions: what `LAA3D.read_results` or `read_results2d` accepts, or `Boxes` or `Boxes2D`. A dict of
            these by method name shows up to four methods, each in its own color.
        out_path: Also save the image to this path.
        ax: Also show the image on these Matplotlib axes.
        width_px: Output width. The default is the image's width.
        labels: Show each box's class, track ID, range and score.
        insets: Maximum number of magnified insets for small boxes.
        legend: Show the legend.
        format: The format of `results`.
        **draw_options: `min_score`, `color_by` and `protocol`; see `DrawOptions`.
    """
    sample = dataset.get_sample(token)
    if is_method_mapping(results):
        layers = build_method_layers(dataset, sample, results, format=format, **draw_options)
        background = load_background(dataset, sample)
    else:
        builder = create_layer_builder(dataset, np.array([sample.row]), results, format=format, **draw_options)
        layers, background = builder.build_layers(sample), load_builder_background(builder, sample)
    background = resize_background(background, width_px)
    picture = draw_frame(layers, sample, background, labels=labels, insets=insets, legend=legend)
    return save_and_show(picture, dataset.selection.store, out_path, ax)


def draw_frame(layers: list[Layer], sample: Sample, background: Background, **options: Any) -> Picture:
    """Draw the `layers` of `sample` on `background`. `options` are passed to `draw_layers`."""
    image, camera, notes = background
    if not sample.labelled:
        notes = [*notes, "Not labelled: aircraft in this frame have no truth."]
    return draw_layers(image, camera, layers, title=sample.token, notes=notes, **options)


def resize_background(background: Background, width_px: int | None) -> Background:
    """Resize the image and camera of `background` to `width_px`. Boxes are drawn afterwards, so they stay sharp."""
    image, camera, notes = background
    if width_px is None or validate_integer("width_px", width_px, 16, 16_384) == image.shape[1]:
        return background
    height_px = max(round(image.shape[0] * width_px / image.shape[1]), 1)
    return resize_image(image, width_px, height_px), camera and camera.resize(width_px, height_px), notes


def validate_integer(name: str, value: object, minimum: int, maximum: int) -> int:
    """Return the option `name`'s `value` as an int, or raise unless it is an integer in [`minimum`, `maximum`]."""
    if not isinstance(value, int | np.integer) or not minimum <= value <= maximum:
        raise LAA3DError(f"{name} must be an integer from {minimum} to {maximum:,}, got {value!r}.")
    return int(value)


def load_builder_background(builder: LayerBuilder, sample: Sample) -> Background:
    """Return `load_background` of `sample`, with the camera that projects the layers of `builder`."""
    image, camera, notes = load_background(builder.dataset, sample)
    return image, builder.get_drawing_camera(sample, camera, image.shape[1], image.shape[0]), notes


def load_background(dataset: BaseDataset, sample: Sample) -> Background:
    """Return the image of `sample` in `dataset`, its camera and warnings. A missing image becomes a placeholder."""
    store = dataset.selection.store
    width, height = (store.get_column("frame", field).item(sample.row) for field in ("image_width", "image_height"))
    try:
        image = None if sample.path is None else sample.read_image()  # `sample.image` would cache it.
    except NotFoundError:
        image = None
    if image is None:
        if width < 0:
            raise MissingFieldError(
                f"The frame {sample.token} has neither an image nor an image size, so there is nothing to draw on. "
                "Import the dataset with its images or with --image-size WxH (image_size=)."
            )
        reason = "this frame has none" if sample.path is None else f"{dataset.get('frame', sample).image} is missing"
        return make_solid_image(width, height, _PLACEHOLDER_COLOR), sample.camera, [f"No image: {reason}."]
    if width < 0:
        frame = replace(dataset.get("frame", sample), image_width=image.shape[1], image_height=image.shape[0])
        return image, frame.camera, []
    if image.shape[:2] != (height, width):
        cause = "rotated by 90 degrees" if image.shape[:2] == (width, height) else "resized or cropped"
        raise LAA3DError(
            f"{sample.path} is {image.shape[1]}x{image.shape[0]}, but the dataset gives the frame {sample.token} "
            f"{width}x{height}, so boxes would miss their aircraft. Either the image was {cause} (restore it, or "
            "point image_root= at the originals), or the dataset has the wrong size (import it again)."
        )
    return image, sample.camera, []
