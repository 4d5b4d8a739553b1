"""`format_1/` was written in format version 1, with every field and a journal. Never write it again.

Every release must pass these tests. A later one may add fields, but what these files hold must keep its meaning.
"""

import json
import pickle
import shutil
from pathlib import Path

import pytest

from laa3d_devkit import LAA3D, DatasetWriter
from laa3d_devkit.tables.editor import DatasetEditor

KEPT = Path(__file__).with_name("format_1")
RECORDS = json.loads((KEPT / "records.json").read_text(encoding="utf-8"))


@pytest.fixture
def root(tmp_path):
    return shutil.copytree(KEPT / "dataset", tmp_path / "dataset")


def assert_dataset_complete(ds):
    for table, expected in RECORDS.items():
        found = getattr(ds, table).to_arrow().select(list(expected[0])).to_pylist()
        assert json.loads(json.dumps(found)) == expected, table
    assert ds.get_sample("Zürich/0").image[0, 0].tolist() == [10, 20, 30]
    assert ds.summary()["notes"] == ["Written by laa3d-devkit in format version 1."]
    assert ds.check().ok


def test_version_1_dataset_opens_with_journal(root):
    ds = LAA3D(root)
    assert_dataset_complete(ds)
    assert_dataset_complete(pickle.loads(pickle.dumps(ds)))
    assert ds.get_boxes("Zürich/1").center.tolist() == [[1.5, -2, 51]]
    assert ds.get_boxes("0001/1") is None


def test_version_1_dataset_supports_compaction_and_append(root):
    DatasetEditor(root).compact_journal()
    assert_dataset_complete(LAA3D(root))
    with DatasetWriter(root, append=True) as writer:
        writer.add_frame("new", 0, [])
    assert len(LAA3D(root).frame) == len(RECORDS["frame"]) + 1
