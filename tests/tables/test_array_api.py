"""The NumPy interfaces of `RecordTable` and `Results`."""

import numpy as np
import pytest

from laa3d_devkit import LAA3D, Boxes, DatasetWriter, LAA3DError, NotFoundError, Results, check_table_path, is_dataset


@pytest.fixture
def ds(tmp_path):
    with DatasetWriter(tmp_path / "dataset") as writer:
        for number, split in ((3, "train"), (5, "val"), (8, "val")):
            writer.add_frame("flight", number, [], split=split, timestamp=number / 10)
    return LAA3D(tmp_path / "dataset")


def make_results(ds, frame_indices):
    boxes = Boxes([[0, 0, 10], [0, 0, 20]], np.ones((2, 3)), [[1, 0, 0, 0]] * 2, score=[0.5, 0.25])
    return Results.from_arrays(
        ds, np.array(frame_indices), boxes, np.array([0, 1]), ["MAV", "eVTOL"], track_ids=np.array([7, 9])
    )


def test_to_numpy_returns_selected_rows(ds):
    frames = ds.select(split="val").frame
    assert frames.row_indices.tolist() == [1, 2]
    assert frames.to_numpy("timestamp").tolist() == [0.5, 0.8]
    with pytest.raises(NotFoundError, match="no stored field 'time'"):
        frames.to_numpy("time")


def test_results_select_keeps_boxes_of_selected_frames(ds):
    (row,) = make_results(ds, [0, 2]).select(ds.select(split="val")).to_arrow().to_pylist()
    assert [row[name] for name in ("frame", "category", "z", "score", "track_id")] == [8, "eVTOL", 20, 0.25, "9"]


def test_results_from_arrays_rejects_invalid_indices(ds):
    with pytest.raises(LAA3DError, match=r"frame_indices\[1\] must be >= 0 and < 3, got 3"):
        make_results(ds, [0, 3])
    with pytest.raises(LAA3DError, match="frame_indices must have the shape"):
        make_results(ds, [0])


def test_manifest_path_contains_generation(ds):
    assert is_dataset(str(ds.root))
    assert ds.generation in ds.manifest_path.read_text()


def test_check_table_path_rejects_unwritable_suffix(tmp_path):
    check_table_path(tmp_path / "results.csv")
    with pytest.raises(LAA3DError, match="Cannot write a table"):
        check_table_path(tmp_path / "results.xlsx")
