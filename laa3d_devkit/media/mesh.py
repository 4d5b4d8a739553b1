"""Load mesh files with trimesh."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, TypeVar

from laa3d_devkit.errors import LAA3DError

T = TypeVar("T")


def load_mesh(
    path: Path, extract: Callable[[Any], T], *, force: Literal["mesh", "scene"] = "mesh", process: bool = False
) -> T:
    """Load a mesh file and return `extract` of the trimesh object.

    Args:
        path: A file in any format that trimesh reads.
        extract: Reads the required data. trimesh evaluates lazily, so a corrupt file can also fail here.
        force: Whether `extract` receives a `trimesh.Trimesh` or a `trimesh.Scene`.
        process: Whether to merge duplicate vertices and remove non-finite ones.

    Raises:
        LAA3DError: If loading or `extract` fails.
    """
    import trimesh

    try:
        return extract(trimesh.load(path, force=force, process=process))
    except Exception as error:  # trimesh's parsers share no exception type
        raise LAA3DError(f"{path} cannot be read as a mesh: {error}. Copy or export it again.") from error
