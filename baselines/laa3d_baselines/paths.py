"""Validate output paths and open input datasets."""

from __future__ import annotations

from laa3d_devkit import LAA3D, LAA3DError, check_table_path
from laa3d_devkit.utils.files import check_not_exists, resolve_path
from laa3d_devkit.utils.typing import PathLike


def check_output_path(
    output_path: PathLike | None, source_path: PathLike | None, *, force: bool, is_table: bool = True
) -> None:
    """Validate an output path before a long computation.

    Raises:
        LAA3DError: If `output_path` equals `source_path`, exists while `force` is False, or has no table file extension
            while `is_table` is True.
    """
    if output_path is None:
        return
    if source_path is not None and resolve_path(source_path) == resolve_path(output_path):
        raise LAA3DError(f"{output_path} is the source, and would be overwritten. Choose another name.")
    if is_table:
        check_table_path(output_path)
    check_not_exists(resolve_path(output_path), force=force)


def open_dataset(dataset: LAA3D | PathLike, split: str | None = None) -> LAA3D:
    """Open `dataset` if it is a path, and select `split` unless it is None."""
    ds = dataset if isinstance(dataset, LAA3D) else LAA3D(dataset)
    return ds if split is None else ds.select(split=split)
