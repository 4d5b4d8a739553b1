"""Pruning the temporary directories of killed writers."""

import os
import subprocess
import sys

import pytest

from laa3d_devkit.tables.storage.manifest import prune_generations
from laa3d_devkit.utils.atomic import create_temporary_directory
from tests.scenes import make_box_row, make_dataset

KILLED_WRITER = """
import os, pathlib, sys
from laa3d_devkit.utils.atomic import create_temporary_directory
with create_temporary_directory(pathlib.Path(sys.argv[1])) as directory:
    (directory / "0.jpg").touch()
    os._exit(0)
"""


@pytest.mark.skipif(os.name != "posix", reason="directory locks")
def test_prune_deletes_temporary_directories_of_killed_writers_only(tmp_path):
    make_dataset(tmp_path, [make_box_row()])
    image_directory = tmp_path / "images"
    subprocess.run([sys.executable, "-c", KILLED_WRITER, image_directory], check=True)
    (image_directory / "flight").mkdir()
    with create_temporary_directory(image_directory) as active_directory:
        assert len(os.listdir(image_directory)) == 3
        prune_generations(tmp_path)
        assert sorted(os.listdir(image_directory)) == [active_directory.parent.name, "flight"]
