"""Record a new location for a dataset's images."""

from __future__ import annotations

import os
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow.compute as pc

from laa3d_devkit.errors import LAA3DError, NotFoundError
from laa3d_devkit.tables.arrow import dictionary_encode, make_string_array, replace_columns, take_rows
from laa3d_devkit.tables.storage.image_paths import rebase_image_paths, split_paths
from laa3d_devkit.tables.storage.label_tables import Labels, read_labels
from laa3d_devkit.tables.storage.store import Store
from laa3d_devkit.tables.writer import rewrite_dataset
from laa3d_devkit.utils.files import resolve_path
from laa3d_devkit.utils.typing import PathLike


def relocate_images(root: PathLike, image_root: PathLike, *, old_image_root: PathLike | None = None) -> None:
    """Record that a directory of the dataset's images is now `image_root`. No image file is changed.

    Args:
        root: The dataset's root.
        image_root: The directory's new path.
        old_image_root: Its former path. By default it is the directory whose images are found in `image_root`.
    """
    old_directory = None if old_image_root is None else resolve_path(old_image_root)
    rewrite_dataset(root, lambda store: _relocate_labels(store, resolve_path(image_root), old_directory))


def _relocate_labels(store: Store, new_root: Path, old_root: Path | None) -> Labels:
    if not store.has_column("frame", "image"):
        raise LAA3DError(f"{store.root} has no image paths, so there is nothing to relocate.")
    directory_column, file_names = split_paths(store.get_arrow_column("frame", "image"))
    codes, names = dictionary_encode(directory_column)
    directories = [store.image_root / name for name in names]
    first_rows = np.unique(codes, return_index=True)[1][-len(names) :]
    samples = [directory / file_names[row].as_py() for directory, row in zip(directories, first_rows, strict=True)]
    movable = samples
    if not all(sample.is_relative_to(store.root) for sample in samples):
        movable = [sample for sample in samples if not (sample.is_relative_to(store.root) and sample.is_file())]
    old_root = _find_old_root(store, movable, new_root, old_root)
    moved = {sample.parent for sample in movable if sample.is_relative_to(old_root)}
    targets = [
        new_root / old_directory.relative_to(old_root) if old_directory in moved else old_directory
        for old_directory in directories
    ]
    prefixes = make_string_array([f"{target.as_posix().rstrip('/')}/" for target in targets])
    images = pc.binary_join_element_wise(take_rows(prefixes, codes), file_names, "")
    for row, path in enumerate(images.to_pylist()):
        if (
            path is not None
            and not os.path.isfile(path)
            and os.path.isfile(old_path := store.get_image_path(row) or "")
        ):
            raise NotFoundError(f"{path} is missing, but {old_path} exists. Finish copying the images first.")
    labels = read_labels(store)
    (frame,), image_root = rebase_image_paths([replace_columns(labels.frame, image=images)], [new_root])
    return replace(labels, frame=frame, image_root=image_root)


def _find_old_root(store: Store, samples: list[Path], new_root: Path, old_root: Path | None) -> Path:
    """Return the directory that `new_root` replaces, from `samples`: one image of each directory."""
    match_counts, recovered_counts = Counter[Path](), Counter[Path]()
    for sample in samples:
        for ancestor in sample.parents:
            if old_root in (None, ancestor) and (new_root / sample.relative_to(ancestor)).is_file():
                match_counts[ancestor] += 1
                recovered_counts[ancestor] += not sample.is_file()
    if not match_counts:
        raise NotFoundError(
            f"{new_root} holds none of the images of {old_root or store.root}, such as {samples[0]}. "
            "Give --image-root (image_root=) the new path of a directory above them."
        )
    ranks = {ancestor: (recovered_counts[ancestor], count) for ancestor, count in match_counts.items()}
    best_rank = max(ranks.values())
    candidates = sorted(ancestor for ancestor, rank in ranks.items() if rank == best_rank)
    if store.image_root in candidates:
        return store.image_root
    if len(candidates) > 1:
        raise LAA3DError(
            f"The file names in {new_root} match both {candidates[0]} and {candidates[1]}. "
            "Name the directory that it replaces with --old-image-root (old_image_root=)."
        )
    return candidates[0]
