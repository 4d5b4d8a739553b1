"""Rerun's notebook viewer, served by the kernel so that it works offline."""

from __future__ import annotations

import io
import os
from contextlib import redirect_stdout
from typing import Any

from laa3d_devkit.utils.imports import import_optional

# anywidget drops every message to a widget whose module took over 2 s to load, and Rerun's holds tens of megabytes.
# This small loader starts immediately, and requests Rerun's module when it is displayed.
_LOADER = """
export default {
  async render(context) {
    const { model, el } = context;
    el.textContent = "Loading Rerun...";
    const code = await new Promise((resolve) => {
      model.on("msg:custom", (message, buffers) => message?.type === "module" && resolve(buffers[0]));
      model.send({ type: "module" });
    });
    const module = await import(URL.createObjectURL(new Blob([code], { type: "text/javascript" })));
    el.textContent = "";
    return module.default.render(context);
  },
};
"""


def create_viewer_widget(recording: Any) -> Any:
    """Return a `rerun.notebook.Viewer` that displays `recording`."""
    os.environ.setdefault("RERUN_NOTEBOOK_ASSET", "inline")  # Otherwise the browser downloads it.
    with redirect_stdout(io.StringIO()):  # The import prints that setting.
        frontend = import_optional("rerun_notebook", "viewer").Viewer
    module, widgets = frontend._esm, import_optional("ipywidgets", "viewer")
    is_inline = isinstance(module, str) and not module.startswith("http")

    def handle_message(widget: Any, message: Any, _: Any) -> None:
        if message == {"type": "module"}:  # Rerun's `send` override would block until the viewer is ready.
            widgets.Widget.send(widget, message, [module.encode()])

    frontend._esm = _LOADER if is_inline else module
    try:
        # The labels' light colors have too little contrast in the light theme.
        options = {"width": "auto", "height": 600, "theme": "dark"}
        viewer = import_optional("rerun.notebook", "viewer").Viewer(recording=recording, **options)
    finally:
        frontend._esm = module
    viewer._viewer.on_msg(handle_message)
    return viewer
