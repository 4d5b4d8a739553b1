"""A rendered image that displays in a notebook, and saving it without overwriting dataset images."""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import numpy as np

from laa3d_devkit.errors import LAA3DError
from laa3d_devkit.media import Image, encode_image, write_image
from laa3d_devkit.tables.storage.store import Store
from laa3d_devkit.utils.atomic import write_file_atomically
from laa3d_devkit.utils.files import resolve_path
from laa3d_devkit.utils.typing import PathLike

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from laa3d_devkit.tables.storage.store import Store


_LINK_TARGET_CACHE: WeakKeyDictionary[Store, dict[str, list[int]]] = WeakKeyDictionary()


def save_and_show(picture: Picture, store: Store, out_path: PathLike | None, ax: Axes | None) -> Picture:
    """Attach `store` to `picture`, save it to `out_path` and show it on `ax`, skipping either if it is None."""
    picture = replace(picture, store=store)
    if out_path is not None:
        picture.save(out_path)
    if ax is not None:
        picture.show_on(ax)
    return picture


def check_not_source_image(store: Store, path: Path) -> None:
    """Raise if `path` resolves to the image path of any frame in `store`, even one that is unselected or missing."""
    if not store.has_column("frame", "image") or not store.row_counts["frame"]:
        return
    import pyarrow.compute as pc

    target, images = resolve_path(path), store.get_arrow_column("frame", "image")
    names, file_ids = {path.name, target.name}, {_get_file_id(str(path.absolute())), _get_file_id(str(target))}
    # Stat only images with the same file name, since a dataset may have millions.
    candidate_rows = [row for name in names for row in pc.indices_nonzero(pc.ends_with(images, name)).to_pylist()]
    if os.path.exists(target) and os.path.islink(store.get_image_path(0) or ""):
        candidate_rows += _index_link_targets(store).get(target.name, [])
    for row in candidate_rows:
        if _get_file_id(store.get_image_path(row) or "") in file_ids:
            token = store.get_frame_tokens(np.array([row]))[0]
            raise LAA3DError(
                f"{path} is the dataset's image of the frame {token}. Save the picture under another name."
            )


def _get_file_id(path: str) -> tuple[object, ...]:
    """Return a key that is equal for all paths to one file; for a missing file, its directory's key and its name."""
    try:
        stat = os.stat(path)
    except OSError:
        directory, name = os.path.split(path)
        return (*_get_file_id(directory), name) if name else (path,)
    return stat.st_dev, stat.st_ino or os.path.realpath(path)  # Some network file systems have no inode numbers.


def _index_link_targets(store: Store) -> dict[str, list[int]]:
    """Return the frame rows whose image is a symlink to a differently named file, keyed by the target name."""
    if store not in _LINK_TARGET_CACHE:
        rows_by_name: dict[str, list[int]] = {}
        for row in range(store.row_counts["frame"]):
            with suppress(OSError):
                link = store.get_image_path(row) or ""
                if (name := os.path.basename(os.readlink(link))) != os.path.basename(link):
                    rows_by_name.setdefault(name, []).append(row)
        _LINK_TARGET_CACHE[store] = rows_by_name
    return _LINK_TARGET_CACHE[store]


def _write_pdf(path: Path, image: Image) -> None:
    """Write `image` losslessly to `path`, as a PDF page of exactly its size at 72 pixels per inch."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(image.shape[1] / 72, image.shape[0] / 72))
    axes = figure.add_axes((0, 0, 1, 1))
    axes.imshow(image, interpolation="none", origin="upper", aspect="auto")
    axes.set_axis_off()
    with write_file_atomically(path) as temporary_path:
        figure.savefig(temporary_path, format="pdf", pad_inches=0)


@dataclass(frozen=True, eq=False, repr=False)
class Picture:
    """A rendered image. It displays inline as the last expression of a notebook cell."""

    array: Image
    """(height, width, 3), RGB."""
    title: str = ""
    notes: tuple[str, ...] = ()
    """Warnings, such as a missing image or omitted labels."""
    store: Store | None = None
    """The dataset whose images `save` must not overwrite."""

    def save(self, path: PathLike) -> Path:
        """Write the image to `path` in the format of its suffix, overwriting any file except a dataset image."""
        target = Path(path).expanduser()
        if self.store is not None:
            check_not_source_image(self.store, target)
        if target.suffix.lower() == ".pdf":
            _write_pdf(target, self.array)
        else:
            write_image(target, self.array, sharp_color=True)
        return target

    def show_on(self, ax: Axes) -> None:
        """Show the image on the Matplotlib axes `ax`, whose data coordinates become pixel coordinates."""
        height, width = self.array.shape[:2]
        ax.imshow(self.array, extent=(0, width, height, 0), origin="upper")
        ax.set_axis_off()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.typing.NDArray[Any]:
        return np.array(self.array, dtype) if copy else np.asarray(self.array, dtype)

    def __repr__(self) -> str:
        height, width = self.array.shape[:2]
        return f"Picture({', '.join(filter(None, (self.title, f'{width}x{height}', ' '.join(self.notes))))})"

    def _repr_jpeg_(self) -> bytes:
        # PNG would add about a megabyte per image to the notebook.
        return encode_image(self.array, ".jpg", sharp_color=True)
