"""Render images, videos and plots without a display. Each name imports its dependencies on first use."""

from typing import TYPE_CHECKING

from laa3d_devkit.utils.imports import make_lazy_importers

__all__ = [
    "RESULT",
    "TRUTH",
    "DrawOptions",
    "Layer",
    "Memory",
    "Picture",
    "Style",
    "Video",
    "browse",
    "category_color",
    "draw_boxes",
    "draw_layers",
    "render_annotation",
    "render_frame",
    "render_instance",
    "render_sequence",
    "render_sheet",
    "render_trajectories",
    "render_views",
    "view",
]

if TYPE_CHECKING:
    from laa3d_devkit.render.frames.contact_sheets import render_annotation, render_instance, render_sheet
    from laa3d_devkit.render.frames.frame import render_frame
    from laa3d_devkit.render.frames.layer_builder import DrawOptions
    from laa3d_devkit.render.frames.sequence import Video, render_sequence
    from laa3d_devkit.render.interactive.browser import browse
    from laa3d_devkit.render.interactive.rerun_viewer import view
    from laa3d_devkit.render.overlay.colors import category_color
    from laa3d_devkit.render.overlay.draw import draw_boxes, draw_layers
    from laa3d_devkit.render.overlay.layers import RESULT, TRUTH, Layer, Style
    from laa3d_devkit.render.overlay.layout import Memory
    from laa3d_devkit.render.overlay.picture import Picture
    from laa3d_devkit.render.plots.orthographic import render_views
    from laa3d_devkit.render.plots.trajectories import render_trajectories
else:
    _HOMES = {
        "DrawOptions": "frames.layer_builder",
        "Layer": "overlay.layers",
        "Memory": "overlay.layout",
        "Picture": "overlay.picture",
        "RESULT": "overlay.layers",
        "Style": "overlay.layers",
        "TRUTH": "overlay.layers",
        "Video": "frames.sequence",
        "browse": "interactive.browser",
        "category_color": "overlay.colors",
        "draw_boxes": "overlay.draw",
        "draw_layers": "overlay.draw",
        "render_annotation": "frames.contact_sheets",
        "render_frame": "frames.frame",
        "render_instance": "frames.contact_sheets",
        "render_sequence": "frames.sequence",
        "render_sheet": "frames.contact_sheets",
        "render_trajectories": "plots.trajectories",
        "render_views": "plots.orthographic",
        "view": "interactive.rerun_viewer",
    }
    __getattr__, __dir__ = make_lazy_importers(__name__, _HOMES)
