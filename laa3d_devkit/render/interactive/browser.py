"""A notebook widget that steps through a dataset's frames."""

from __future__ import annotations

import html
from typing import TYPE_CHECKING, Any

from laa3d_devkit.dataset import BaseDataset
from laa3d_devkit.errors import LAA3DError
from laa3d_devkit.media import encode_image
from laa3d_devkit.render.frames.frame import draw_frame, load_builder_background, resize_background
from laa3d_devkit.render.frames.layer_builder import DrawOptions
from laa3d_devkit.render.frames.layer_builder2d import create_layer_builder
from laa3d_devkit.render.frames.sequence import resolve_sequence
from laa3d_devkit.render.overlay.draw import DEFAULT_MAX_INSETS
from laa3d_devkit.render.overlay.layout import Memory
from laa3d_devkit.tables.query.sample import Sample
from laa3d_devkit.tables.storage import tokens
from laa3d_devkit.utils.imports import require_extra

with require_extra("viewer"):
    import ipywidgets  # type: ignore[import-untyped]

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from laa3d_devkit.tables.schema.records import Sequence


def browse(
    dataset: BaseDataset,
    sequence: str | Sequence | None = None,
    results: Any = None,
    *,
    format: str = "table",
    width_px: int | None = None,
    labels: bool = True,
    insets: int = DEFAULT_MAX_INSETS,
    legend: bool = True,
    **draw_options: Unpack[DrawOptions],
) -> Browser:
    """Return a widget with a sequence menu and a frame slider.

    Args:
        dataset: A dataset or a selection.
        sequence: The initial sequence. The default is the first with predictions, or else the first.
        results: Predictions, as for `render_frame`.
        format: The format of `results`.
        width_px: Output width. The default is the image's width.
        labels: Show each box's class, track ID, range and score.
        insets: Maximum number of magnified insets for small boxes.
        legend: Show the legend.
        **draw_options: `min_score`, `color_by` and `protocol`; see `DrawOptions`.
    """
    record, _, loaded_results = resolve_sequence(dataset, sequence, results, format)
    return Browser(
        dataset,
        record.name,
        loaded_results,
        width_px,
        {"labels": labels, "insets": insets, "legend": legend},
        draw_options,
    )


class Browser:
    """Renders frames on demand. Set `menu.value` or `slider.value` to navigate from code."""

    def __init__(
        self,
        dataset: BaseDataset,
        sequence: str,
        results: Any,
        width_px: int | None,
        overlay_options: dict[str, Any],
        draw_options: DrawOptions,
    ) -> None:
        self._dataset, self._results, self._draw_options = dataset, results, draw_options
        self._width_px, self._overlay_options = width_px, overlay_options
        names = tokens.get_tokens(dataset.selection.store, "sequence", dataset.selection.get_row_indices("sequence"))
        self.menu = ipywidgets.Dropdown(options=names, value=sequence)
        self.slider = ipywidgets.IntSlider(readout=False, layout={"flex": "1"})
        self.status = ipywidgets.HTML()
        self.image = ipywidgets.Image(format="jpeg", layout={"max_width": "100%", "align_self": "flex-start"})
        self._play = ipywidgets.Play(interval=100)
        ipywidgets.link((self._play, "value"), (self.slider, "value"))
        controls = ipywidgets.HBox([self.menu, self._play, self.slider, self.status])
        self.widget = ipywidgets.VBox([controls, self.image])
        self._open_sequence()  # Invalid options raise here, in the notebook cell.
        self.menu.observe(lambda _: self._run_callback(self._open_sequence), "value")
        self.slider.observe(lambda _: self._run_callback(self._show_frame), "value")

    def _open_sequence(self) -> None:
        frame_indices = resolve_sequence(self._dataset, self.menu.value)[1]
        self._builder = create_layer_builder(self._dataset, frame_indices, self._results, **self._draw_options)
        self._memory = Memory()
        self.slider.value = 0
        self.slider.max = self._play.max = len(frame_indices) - 1
        self._show_frame()

    def _show_frame(self) -> None:
        sample = Sample(self._dataset.selection, self._builder.frame_indices.item(self.slider.value))
        background = resize_background(load_builder_background(self._builder, sample), self._width_px)
        picture = draw_frame(
            self._builder.build_layers(sample), sample, background, memory=self._memory, **self._overlay_options
        )
        self.image.value = encode_image(picture.array, ".jpg", 88, sharp_color=True)
        self.status.value = f"frame {sample.number} ({self.slider.value + 1} of {len(self._builder.frame_indices)})"

    def _run_callback(self, callback: Any) -> None:
        """Run `callback` and show any error in the status line, since ipywidgets would only log it."""
        try:
            callback()
        except LAA3DError as error:
            self.image.value, self.status.value = b"", html.escape(str(error))

    def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
        return {**self.widget._repr_mimebundle_(**options), "text/plain": repr(self)}

    def __repr__(self) -> str:
        return f"Browser({self.menu.value}): a slider, in a running notebook"
