"""`LAA3D`: the dataset queries plus rendering and saving."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from laa3d_devkit import render
from laa3d_devkit.dataset import BaseDataset
from laa3d_devkit.errors import LAA3DError
from laa3d_devkit.tables.query.sample import Sample
from laa3d_devkit.tables.schema.records import (
    Annotation,
    Frame,
    Instance,
    Sequence,
)
from laa3d_devkit.utils.files import resolve_path
from laa3d_devkit.utils.typing import PathLike

if TYPE_CHECKING:
    from laa3d_devkit.render import Picture, Video
    from laa3d_devkit.render.interactive.browser import Browser
    from laa3d_devkit.render.plots.figure import Plot


class LAA3D(BaseDataset):
    """A dataset or a selection of one: tables of records, and the boxes, cameras and images of its frames.

    It is immutable, opens in constant time, and pickles as a path and its filter conditions. Every parameter that
    takes a token also accepts the record.
    """

    def render_frame(self, token: str | Frame | Sample | int, results: Any = None, **options: Any) -> Picture:
        """Render the frame `token` with its ground truth and `results`, as a `Picture` with `array` and `save`.

        The `options` of every `render_*` method include `out_path`, `format`, `min_score`, `protocol` and `color_by`
        ("source", "match", "track" or "category"). See the function of the same name in `laa3d_devkit.render`.
        """
        return render.render_frame(self, token, results, **options)

    def render_annotation(self, token: str | Annotation, results: Any = None, **options: Any) -> Picture:
        """Render the annotation `token` as its frame and a close-up. See `render_frame` for `results` and `options`."""
        return render.render_annotation(self, token, results, **options)

    def render_instance(self, token: str | Instance, results: Any = None, **options: Any) -> Picture:
        """Render close-ups along the track of the instance `token`. See `render_frame` for `results` and `options`."""
        return render.render_instance(self, token, results, **options)

    def render_sheet(self, tokens: Iterable[Any] | None = None, results: Any = None, **options: Any) -> Picture:
        """Render a contact sheet of the frames or annotations `tokens`; by default, of evenly spaced frames.

        See `render_frame` for `results` and `options`.
        """
        return render.render_sheet(self, tokens, results, **options)

    def render_sequence(self, sequence: str | Sequence | None = None, results: Any = None, **options: Any) -> Video:
        """Render `sequence` with `results` as a video. In `options`, `out_path` is an .mp4, a .gif or a directory."""
        return render.render_sequence(self, sequence, results, **options)

    def render_views(self, token: str | Frame | Sample | int, results: Any = None, **options: Any) -> Plot:
        """Plot top and side views of the frame `token` with the depth errors of `results`.

        See `render_frame` for `options`.
        """
        return render.render_views(self, token, results, **options)

    def render_trajectories(self, sequence: str | Sequence | None = None, results: Any = None, **options: Any) -> Plot:
        """Plot the 3D trajectories of `sequence` and `results`. `options` include `instance` and `forecasts`."""
        return render.render_trajectories(self, sequence, results, **options)

    def browse(self, sequence: str | Sequence | None = None, results: Any = None, **options: Any) -> Browser:
        """Show a notebook slider over the frames of `sequence`. Requires the extra `viewer`.

        See `render_frame` for `results` and `options`.
        """
        return render.browse(self, sequence, results, **options)

    def view(self, sequence: str | Sequence | None = None, results: Any = None, **options: Any) -> Any:
        """Show `sequence` and `results` in Rerun, or record to `out_path` in `options`. Requires the extra `viewer`."""
        return render.view(self, sequence, results, **options)

    def get_color(self, category: str) -> tuple[int, int, int]:
        """Return the RGB color of `category` under `color_by="category"`."""
        return render.category_color(self.categories, self.get("category", category).name)

    def save(self, out: PathLike, *, images: str = "link", force: bool = False) -> LAA3D:
        """Write this dataset or selection as a new dataset, and return it. Ignored annotations stay ignored.

        Args:
            out: The new dataset's root directory.
            images: "link" refers to the source images; "copy" makes `out` self-contained.
            force: Whether to replace a dataset in `out`.
        """
        return merge_datasets([self], out, images=images, force=force)


def merge_datasets(
    datasets: Iterable[BaseDataset | PathLike],
    out: PathLike,
    *,
    prefix: bool = False,
    images: str = "link",
    force: bool = False,
) -> LAA3D:
    """Merge datasets into a new dataset, and return it.

    Args:
        datasets: Datasets, selections or root directories.
        out: The new dataset's root directory.
        prefix: Whether to prefix each sequence name with its dataset's name. Otherwise a duplicate name is an error.
        images: "link" refers to the source images; "copy" makes `out` self-contained.
        force: Whether to replace a dataset in `out`.
    """
    from laa3d_devkit.formats.laa3d.cache import list_source_pickles
    from laa3d_devkit.tables.saving import save_selections

    if isinstance(datasets, str | BaseDataset) or hasattr(datasets, "__fspath__"):
        raise LAA3DError("merge_datasets takes a list of datasets, as in merge_datasets([first, second], out).")
    selections = [(ds if isinstance(ds, BaseDataset) else LAA3D(ds)).selection for ds in datasets]
    roots = [
        next((path.parent for path in list_source_pickles(selection.store)), selection.store.root)
        for selection in selections
    ]
    save_selections(selections, roots, resolve_path(out), images=images, prefix=prefix, force=force)
    return LAA3D(out)
