"""Matplotlib figures without a GUI backend, text sanitizing and file output."""

from __future__ import annotations

import io
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, findfont, get_font

from laa3d_devkit.errors import LAA3DError
from laa3d_devkit.utils.atomic import write_directory_atomically, write_file_atomically
from laa3d_devkit.utils.files import resolve_path
from laa3d_devkit.utils.typing import PathLike


class Plot(Figure):
    """A figure that displays in a notebook without pyplot."""

    def _repr_png_(self) -> bytes:
        return self.to_png(dpi=100)

    def to_png(self, dpi: int = 120) -> bytes:
        """Encode the figure as PNG at `dpi`."""
        data = io.BytesIO()
        self.savefig(data, format="png", dpi=dpi)
        return data.getvalue()

    def save(self, path: PathLike) -> Path:
        """Write the figure to `path` in the format of its suffix. A PDF has vector graphics and TrueType fonts."""
        save_plot(self, path)
        return resolve_path(path)


def save_plot(figure: Plot, out_path: PathLike | None) -> Plot:
    """Write `figure` atomically to `out_path` unless it is None, and return `figure`."""
    if out_path is not None:
        target = resolve_path(out_path)
        if target.suffix.lower()[1:] not in figure.canvas.get_supported_filetypes():
            raise LAA3DError(f"Cannot write a plot whose name ends in {target.suffix!r}. Use .png, .pdf or .svg.")
        # Publishers reject Matplotlib's default Type 3 fonts; 42 is TrueType.
        with write_file_atomically(target) as temporary_path, rc_context({"pdf.fonttype": 42, "ps.fonttype": 42}):
            figure.savefig(temporary_path, dpi=120)
    return figure


def sanitize_text(name: str, max_length: int = 24) -> str:
    """Return `name` on one line, with missing glyphs escaped, truncated in the middle to `max_length`."""
    charmap = _get_charmap(findfont(FontProperties()))
    text = "".join(c if ord(c) in charmap else ascii(c)[1:-1] for c in " ".join(name.split()))
    return text if len(text) <= max_length else f"{text[: max_length // 2]}…{text[len(text) - (max_length - 1) // 2 :]}"


@cache
def _get_charmap(font: str) -> Mapping[int, int]:
    return get_font(font).get_charmap()


def write_plot_files(directory: Path, names: Sequence[str], contents: Sequence[Plot | str | None]) -> list[Path]:
    """Write `contents` as the files `names` in `directory`. For a None, any stale file of that name is deleted."""
    content_by_name = {name: content for name, content in zip(names, contents, strict=True) if content is not None}
    with write_directory_atomically(directory, names) as staging_directory:
        for name, content in content_by_name.items():
            (staging_directory / name).write_bytes(
                content.to_png() if isinstance(content, Plot) else f"{content}\n".encode()
            )
    return [directory / name for name in content_by_name]
