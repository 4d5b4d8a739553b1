"""The tutorials run, the generated pages match the code, and links resolve."""

import re
import runpy
from importlib.util import find_spec
from pathlib import Path

import nbclient
import nbformat
import numpy as np
import pytest
from pyquaternion import Quaternion

from laa3d_devkit import Box, Transform
from laa3d_devkit.tables.schema_page import format_schema_page

PROJECT = Path(__file__).parents[1]


_EXTRAS = {"01_first_steps": "rerun", "06_training": "torch", "07_own_model": "torch"}


@pytest.mark.parametrize("path", sorted(PROJECT.glob("tutorials/*.ipynb")), ids=lambda path: path.stem)
def test_tutorial_runs_and_displays_images(path, tmp_path, monkeypatch):
    if path.stem in _EXTRAS and find_spec(_EXTRAS[path.stem]) is None:
        pytest.skip(f"needs {_EXTRAS[path.stem]}")
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = nbformat.read(path, as_version=4)
    assert not any(cell.get("outputs") for cell in notebook.cells), "Clear the outputs before committing."
    for cell in nbclient.execute(notebook, cwd=tmp_path, timeout=300).cells:
        if cell.cell_type == "code" and re.search(r"(render|plot|draw)_\w+\(", cell.source):
            output_data = cell.outputs[-1].data
            assert (
                any(mime_type.startswith("image/") for mime_type in output_data) or "<video" in output_data["text/html"]
            ), cell.source


def test_schema_page_is_current():
    page = (PROJECT / "docs/schema.md").read_text(encoding="utf-8")
    assert page == format_schema_page(), "Run: python -m laa3d_devkit.tables.schema_page > docs/schema.md"


def test_api_reference_is_current():
    pytest.importorskip("torch")
    page = runpy.run_path(str(PROJECT / "docs/api.py"))["format_page"]()
    assert (PROJECT / "docs/api.md").read_text(encoding="utf-8") == page, "Run: python docs/api.py > docs/api.md"


def test_docs_links_resolve():
    for page in (PROJECT / "README.md", *PROJECT.glob("docs/*.md")):
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
            target = page.parent / name if name else page
            assert target.exists(), f"{page.name}: {name}"
            titles = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M) if anchor else []
            anchors = [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
            assert not anchor or anchor in anchors, f"{page.name}: {name}#{anchor}"


def test_nuscenes_equivalents_match_its_formulas():
    """The right-hand sides are nuScenes' own formulas."""
    box = Box((1, 2, 30), (4, 2, 1), Quaternion(axis=(1, 2, 3), degrees=40))
    (width, length, height), rotation, shift = box.size[[1, 0, 2]], Quaternion(axis=(0, 1, 0), degrees=20), (1, 0, 5)
    signs = np.array([[1, 1, 1, 1, -1, -1, -1, -1], [1, -1, -1, 1, 1, -1, -1, 1], [1, 1, -1, -1, 1, 1, -1, -1]])
    corners = box.orientation.rotation_matrix @ (signs * [[length], [width], [height]]) + box.center[:, None]
    assert np.allclose(box.replace(size=2 * box.size).corners().T, corners)
    assert np.allclose(box.transform(Transform(translation=shift)).center, box.center + shift)
    rotated = box.transform(Transform(rotation.elements))
    assert np.allclose(rotated.center, rotation.rotation_matrix @ box.center)
    assert np.allclose(rotated.rotation_matrix, (rotation * box.orientation).rotation_matrix)
