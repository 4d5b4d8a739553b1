import json
import pickle
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

from laa3d_devkit import LAA3D, LAA3DError
from laa3d_devkit.cli.app import app
from laa3d_devkit.tables.editor import DatasetEditor
from laa3d_devkit.tables.relocation import relocate_images
from laa3d_devkit.tables.storage.edits import Edit
from tests.scenes import make_box_row, make_dataset


def append_images(root, image_root, *sequences):
    for sequence in sequences:
        (image_root / "img").mkdir(parents=True, exist_ok=True)
        (image_root / "img/0.jpg").write_text(sequence)
        make_dataset(root, [make_box_row(sequence=sequence, image="img/0.jpg")], image_root=image_root, append=True)


def list_directories(ds, base):
    paths = [Path(sample.path) for sample in ds.iter_frames()]
    assert paths == [ds.image_root / frame.image for frame in ds.frame]
    assert [path.read_text() for path in paths] == [frame.sequence for frame in ds.frame]
    return [path.parents[1].relative_to(base).as_posix() for path in paths]


@pytest.fixture
def root(tmp_path):
    for sequence, directory in (("a", "project/ds"), ("b", "project/vidéo"), ("c", "nas")):
        append_images(tmp_path / "project/ds", tmp_path / directory, sequence)
    return tmp_path / "project/ds"


@pytest.mark.parametrize("transfer", [shutil.move, shutil.copytree])
@pytest.mark.parametrize(
    ("source", "target", "new_root", "expected"),
    [
        ("project/ds", "x/y/moved", "x/y/moved", ["x/y/moved", "project/vidéo", "nas"]),
        ("project", "x/moved", "x/moved/ds", ["x/moved/ds", "x/moved/vidéo", "nas"]),
    ],
)
def test_dataset_finds_images_after_move_or_copy(tmp_path, root, transfer, source, target, new_root, expected):
    editor = DatasetEditor(root)
    editor.save(Edit("b", reviewed=True), editor.read("b").revision)
    transfer(tmp_path / source, tmp_path / target)
    assert list_directories(pickle.loads(pickle.dumps(LAA3D(tmp_path / new_root))), tmp_path) == expected
    assert DatasetEditor(tmp_path / new_root).build_sequence_store("a").get_image_path(0) == str(
        tmp_path / new_root / "img/0.jpg"
    )
    append_images(tmp_path / new_root, tmp_path / "more", "d")
    assert list_directories(LAA3D(tmp_path / new_root), tmp_path) == [*expected, "more"]


def test_dataset_ignores_other_images_at_relative_path(tmp_path, root):
    shutil.move(root, tmp_path / "other/ds")
    (tmp_path / "other/vidéo/img").mkdir(parents=True)
    (tmp_path / "other/vidéo/img/0.jpg").write_text("another flight")
    assert list_directories(LAA3D(tmp_path / "other/ds"), tmp_path) == ["other/ds", "project/vidéo", "nas"]


def test_relocate_changes_only_moved_directory(tmp_path, root):
    shutil.move(tmp_path / "nas", tmp_path / "disk/images")
    result = CliRunner().invoke(app, ["relocate", str(root), "--image-root", str(tmp_path / "disk/images")])
    assert result.exit_code == 0, result.exception
    assert list_directories(LAA3D(root), tmp_path) == ["project/ds", "project/vidéo", "disk/images"]


def test_relocate_rejects_wrong_or_ambiguous_directory(tmp_path, root):
    with pytest.raises(LAA3DError, match="holds none of the images"):
        relocate_images(root, tmp_path / "empty")
    shutil.copytree(tmp_path / "nas", tmp_path / "copy")
    with pytest.raises(LAA3DError, match="--old-image-root"):
        relocate_images(root, tmp_path / "copy")
    relocate_images(root, tmp_path / "copy", old_image_root=tmp_path / "nas")
    assert list_directories(LAA3D(root), tmp_path) == ["project/ds", "project/vidéo", "copy"]


def test_relocate_repairs_absolute_image_root_of_version_1(tmp_path):
    root = shutil.copytree(Path(__file__).parents[1] / "format_1" / "dataset", tmp_path / "ds")
    manifest = json.loads((root / "laa3d.json").read_text()) | {"image_root": str(tmp_path / "gone")}
    (root / "laa3d.json").write_text(json.dumps(manifest))
    assert not LAA3D(root).check().ok
    relocate_images(root, root)
    assert LAA3D(root).check().ok
    assert LAA3D(root).image_root == root
