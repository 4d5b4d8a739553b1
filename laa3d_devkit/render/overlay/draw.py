"""Draw boxes, labels, insets and a legend on an image, independently of any dataset."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from laa3d_devkit.errors import LAA3DError
from laa3d_devkit.geometry import Box, Boxes, Camera
from laa3d_devkit.media import as_image
from laa3d_devkit.render.overlay.canvas import Canvas
from laa3d_devkit.render.overlay.insets import draw_insets, render_inset
from laa3d_devkit.render.overlay.labels import draw_labels
from laa3d_devkit.render.overlay.layers import RESULT, TRUTH, Layer, Scene
from laa3d_devkit.render.overlay.layout import (
    Memory,
    compute_layout,
    format_omissions,
    get_previous_layout,
    record_layout,
)
from laa3d_devkit.render.overlay.legend import render_legend
from laa3d_devkit.render.overlay.picture import Picture
from laa3d_devkit.render.overlay.wireframe import Wireframe

DEFAULT_MAX_INSETS = 6


def draw_boxes(
    image: ArrayLike,
    camera: Camera,
    boxes: Boxes | Box | None,
    results: Boxes | Box | None = None,
    *,
    labels: bool = True,
    insets: int = DEFAULT_MAX_INSETS,
    legend: bool | None = None,
    memory: Memory | None = None,
) -> Picture:
    """Draw ground-truth and predicted boxes on a copy of an image.

    Args:
        image: (H, W, 3) uint8 RGB image.
        camera: The camera of `image`.
        boxes: Ground truth in the camera frame, drawn in solid green.
        results: Predictions in the camera frame, drawn in dashed pink.
        labels: Show each box's class, track ID, range and score.
        insets: Maximum number of magnified insets for small boxes.
        legend: Show the legend. By default it is shown only with `results`.
        memory: One `Memory` for all frames of a video, which keeps the layout stable.
    """
    box_sets = ((boxes, TRUTH), (results, RESULT))
    layers = [
        Layer(box_set.batch if isinstance(box_set, Box) else box_set, style)
        for box_set, style in box_sets
        if box_set is not None
    ]
    legend = results is not None if legend is None else legend
    return draw_layers(image, camera, layers, labels=labels, insets=insets, legend=legend, memory=memory)


def draw_layers(
    image: ArrayLike,
    camera: Camera | None,
    layers: Sequence[Layer],
    *,
    labels: bool = True,
    insets: int = DEFAULT_MAX_INSETS,
    legend: bool = True,
    title: str = "",
    notes: Sequence[str] = (),
    memory: Memory | None = None,
) -> Picture:
    """Draw layers of boxes on a copy of an image.

    Args:
        image: (H, W, 3) uint8 RGB image.
        camera: The camera of `image`. With None, a warning is drawn instead of the boxes.
        layers: Layers in drawing order. Earlier layers have priority for labels and insets.
        labels: Show each box's label.
        insets: Maximum number of magnified insets for small boxes.
        legend: Show the legend.
        title: The first entry of the legend.
        notes: Warnings, which are shown even without the legend.
        memory: One `Memory` for all frames of a video, which keeps the layout stable.
    """
    canvas = Canvas(as_image(image).copy())
    max_insets = DEFAULT_MAX_INSETS if insets is True else insets
    if not isinstance(max_insets, int | np.integer) or max_insets < 0:
        raise LAA3DError(f"insets must be an integer >= 0, got {insets!r}.")
    if camera is None:
        camera, drawn_layers = Camera(1, 1, 0, 0, canvas.width, canvas.height), []
        notes = [*notes, "No camera: the intrinsics are unknown, so boxes cannot be drawn."]
    else:
        drawn_layers = list(layers)
        _check_camera(camera, canvas)

    scene = Scene(drawn_layers, camera)
    panels = [render_legend(canvas, title if legend else "", layers if legend else [], notes)]
    previous_layout = None if memory is None else get_previous_layout(memory, scene)
    layout = compute_layout(
        canvas, scene, panels, labels=labels, max_insets=max_insets, previous_layout=previous_layout
    )
    if memory is not None:
        record_layout(memory, scene, layout)
    # The omission note needs space too: recompute the layout around the longest possible note, if it is small enough.
    # Videos skip the note because it would flicker.
    longest_note = format_omissions(len(scene), len(scene)) if legend and layout.omissions and memory is None else []
    if (reserved_panel := render_legend(canvas, "", [], longest_note, max_covered_fraction=0.05)) is not None:
        layout = compute_layout(canvas, scene, [*panels, reserved_panel], labels=labels, max_insets=max_insets)
        panels.append(render_legend(canvas, "", [], layout.omissions))

    wireframe = Wireframe(scene)
    contents = [render_inset(canvas, wireframe, inset) for inset in layout.insets]
    wireframe.draw(canvas)
    draw_insets(canvas, layout.insets, contents)
    draw_labels(canvas, layout.labels)
    for panel, rect in zip(panels, layout.panel_rects, strict=True):
        if panel is not None and rect is not None:
            left, top, right, _ = rect
            canvas.paste(panel, right - panel.shape[1] if left > canvas.width - right else left, top)
    return Picture(canvas.image, title, (*notes, *layout.omissions))


def _check_camera(camera: Camera, canvas: Canvas) -> None:
    if not isinstance(camera, Camera):
        raise LAA3DError(
            f"camera must be a Camera, got {type(camera).__name__}. Use Camera.from_matrix(K, width, height)."
        )
    if any(np.ndim(value) > (name == "distortion") for name, value in vars(camera).items()):
        raise LAA3DError("camera must be a single camera, got a batch. Select one with camera.take(row).")
    if (camera.width, camera.height) != (canvas.width, canvas.height):
        raise LAA3DError(
            f"The image is {canvas.width}x{canvas.height}, but the camera is for {camera.width}x{camera.height}. "
            f"If the image was scaled, use camera.resize({canvas.width}, {canvas.height}); if cropped, camera.crop."
        )
