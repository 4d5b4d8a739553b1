"""Access to `Results`, the `to_pandas` tables, and the errors for nuScenes' names."""

import copy
import pickle

import numpy as np
import pytest

from laa3d_devkit import LAA3D, Boxes, DatasetWriter, NotFoundError, Results
from laa3d_devkit.eval import evaluate_detection, evaluate_tracking
from laa3d_devkit.utils.nuscenes_names import DATASET_EQUIVALENTS, FIELD_EQUIVALENTS
from tests.scenes import make_box_row, make_dataset, make_empty_frame, to_results

ROWS = [
    make_box_row(z=41, sequence="a", split="train", track_id="1"),
    make_box_row(z=51, sequence="b", split="val", track_id="1"),
    make_box_row(30, 0, 40, sequence="b", split="val", track_id="2", angles=(30, 20, -10)),
    make_empty_frame(1, "b", split="val"),
    make_box_row(48, 0, 50, sequence="b", frame=2, split="val", track_id="1"),
]


@pytest.fixture(scope="module")
def ds(tmp_path_factory):
    return make_dataset(tmp_path_factory.mktemp("ds"), ROWS)


def test_in_frame_accepts_token_record_sample_and_index_in_selection(ds):
    val = ds.select(split="val")
    all_results = ds.read_results(to_results(ROWS))
    for results in (val.read_results(to_results(ROWS)), val.read_results(all_results), all_results.select(val)):
        for frame in (0, np.int64(0), -3, "b/0", val.frame[0], val.get_sample(0)):
            assert results.in_frame(frame).center[:, 2].tolist() == [51, 40]
        assert len(results.in_frame(1)) == 0
        for frame, message in ((3, "has 3 frames"), ("a/0", "not in this selection"), ("b/9", "b/9")):
            with pytest.raises(NotFoundError, match=message):
                results.in_frame(frame)
    assert all_results.in_frame(0).center[:, 2].tolist() == [41]


def test_results_tables_preserve_untracked_boxes(ds):
    val, boxes = ds.select(split="val"), ds.get_boxes("b/0")
    from_rows = val.read_results([*to_results(ROWS[1:2]), *to_results(ROWS[2:3], track_id=-1)])
    from_arrays = Results.from_arrays(
        val, np.array([1, 1]), boxes, np.array([0, 0]), ["MAV"], track_ids=np.array([1, -1])
    )
    for results in (from_rows, from_arrays):
        assert results.to_pandas()[["track_id", "frame_token"]].values.tolist() == [["1", "b/0"], ["-1", "b/0"]]
        assert results.to_pandas()["range_m"].tolist() == [51, 50]
        for source in (results, results.to_arrow(), results.to_pandas()):
            assert evaluate_tracking(val, source).mota == pytest.approx(100 / 3)
    assert val.read_results([]).to_pandas().empty


def test_to_pandas_has_worked_measures_and_tokens(ds):
    val = ds.select(split="val")
    table, sample = val.to_pandas(), val.get_sample(0)
    assert table["frame_token"].tolist() == ["b/0", "b/0", "b/1", "b/2"]
    assert table["annotation_token"].fillna("").tolist() == ["b/0@0", "b/0@1", "", "b/2@0"]
    assert table["instance_token"].fillna("").tolist() == ["b#1", "b#2", "", "b#1"]
    assert table.loc[2, ["range_m", "size_px", "yaw_deg"]].isna().all() and table.loc[2, "focal_px"] == 1000
    for rows in (table, val.annotation.to_pandas(), sample.boxes.to_pandas(sample.camera)):
        assert rows.loc[0, ["range_m", "size_px", "truncation"]].tolist() == pytest.approx([51, 1000 * 2 / 50, 0])
        assert rows.loc[1, ["range_m", "yaw_deg", "pitch_deg", "roll_deg"]].tolist() == pytest.approx([50, 30, 20, -10])
    assert Boxes([], []).to_pandas().empty and ds.select(range_m=(0, 1), drop_empty=True).to_pandas().empty
    assert ds.select(range_m=(60, 80)).to_pandas()["annotation_token"].dropna().tolist() == ["b/2@0"]


def test_to_pandas_is_valid_as_labels_and_results(ds, tmp_path):
    table = ds.to_pandas()
    assert 0 < table["truncation"].max() < 1
    with DatasetWriter(tmp_path) as writer:
        writer.add_table(table)
    assert (
        LAA3D(tmp_path)
        .to_pandas()
        .drop(columns=["qw", "qx", "qy", "qz"])
        .round(9)
        .equals(table.drop(columns=["qw", "qx", "qy", "qz"]).round(9))
    )
    assert evaluate_detection(ds, table, split="val").ads == pytest.approx(100)


def test_to_pandas_has_no_pixel_measures_without_camera(tmp_path):
    with DatasetWriter(tmp_path) as writer:
        writer.add_table([make_box_row()])
    row = LAA3D(tmp_path).to_pandas().loc[0]
    assert row["range_m"] == 50 and np.isnan(row["size_px"])


def test_nuscenes_names_raise_attribute_error_with_equivalent(ds):
    boxes = ds.get_boxes("b/0")
    for instance, name, expected in (
        (ds, "scene", "Use sequence"),
        (boxes[0], "wlh", "Use size"),
        (boxes, "wlh", "Use size"),
        (ds.frame[0], "anns", "Use annotations"),
        (ds.sequence[0], "anns", "no attribute 'anns'$"),
    ):
        with pytest.raises(AttributeError, match=expected):
            getattr(instance, name)
        assert repr(pickle.loads(pickle.dumps(instance))) == repr(copy.deepcopy(instance)) == repr(instance)
    with pytest.raises(NotFoundError, match="Use first_frame"):
        ds.sequence[0]["first_sample_token"]
    with pytest.raises(NotFoundError, match="Use frame"):
        ds.get("sample", "b/0")


def test_nuscenes_equivalents_exist(ds):
    records = ds.sequence[0], ds.frame[0], ds.annotation[0], ds.instance[0]
    assert all(any(hasattr(record, name) for record in records) for name in FIELD_EQUIVALENTS.values())
    for nuscenes_name, expression in DATASET_EQUIVALENTS.items():
        assert not hasattr(ds, nuscenes_name) and hasattr(ds, expression.split("(")[0].split("[")[0])
