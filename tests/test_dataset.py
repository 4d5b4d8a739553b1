import dataclasses
import pickle
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose

from laa3d_devkit import LAA3D, LAA3DError
from tests.scenes import make_box_row, make_dataset, make_empty_frame, make_random_scene


@pytest.fixture(scope="module")
def ds(tmp_path_factory):
    rain = {"sequence": "sim/rain#1", "weather": "rain", "split": "train", "frame_rate_hz": 10, "tags": '{"lux":"40"}'}
    rows = [make_box_row(n * n, z=40 + 5 * n, frame=n, track_id=7, aircraft_type="quad", **rain) for n in (0, 1, 2, 4)]
    rows += [make_box_row(-9, frame=1, track_id=7, category="eVTOL", **rain), make_empty_frame(3, **rain)]
    rows += [make_box_row(frame=n, track_id="a", split="val", weather="clear", image=f"{n}.jpg") for n in (5, 6)]
    return make_dataset(tmp_path_factory.mktemp("ds"), [*rows, make_empty_frame(7, labelled=False)])


def get_tokens(table):
    return [record.token for record in table]


def follow_links(ds, table, token, way="next"):
    return [token, *follow_links(ds, table, ds.get(table, token)[way], way)] if token else []


def test_tokens_resolve_to_records_and_match_token_column(ds):
    for selected in (ds, ds.select(weather="rain", range_m=(44, None))):
        for name in ds.table_names:
            table = getattr(selected, name)
            assert table.to_arrow()["token"].to_pylist() == get_tokens(table)
            for position, record in enumerate(table):
                assert selected.get(name, record.token) == table[position] == table[record.token] == record
                assert selected.getind(name, record) == position


def test_records_expose_fields(ds):
    frame = ds.frame[1]
    assert (frame.token, frame["next"], frame.prev, frame.splits) == ("s/6", "s/7", "s/5", ("val",))
    assert dict(frame)["annotations"] == ("s/6@0",)
    assert frame.timestamp is None
    assert get_tokens(ds.instance) == ["s#a", "sim/rain#1#MAV:7", "sim/rain#1#eVTOL:7"]
    with pytest.raises(dataclasses.FrozenInstanceError):
        frame.number = 3
    with pytest.raises(ValueError, match="read-only"):
        ds.get_boxes(frame).center[0] = 0


def test_links_stop_at_ends_and_skip_unselected_rows(ds):
    assert follow_links(ds, "frame", ds.sequence["s"].first_frame) == ["s/5", "s/6", "s/7"]
    track = [f"sim/rain#1/{n}@0" for n in (0, 1, 2, 4)]
    assert follow_links(ds, "annotation", ds.instance[1].first_annotation) == track
    assert follow_links(ds, "annotation", ds.instance[1].last_annotation, "prev") == track[::-1]
    some = ds.select(frame=[0, 3, 4])
    assert follow_links(some, "annotation", track[0]) == [track[0], track[3]]
    assert follow_links(some, "frame", "sim/rain#1/0") == [f"sim/rain#1/{n}" for n in (0, 3, 4)]


def test_get_frame_data_returns_path_boxes_and_intrinsics(ds):
    path, boxes, K = ds.get_frame_data("sim/rain#1/1")
    assert path is None
    assert K.tolist() == [[1000, 0, 960], [0, 1000, 640], [0, 0, 1]]
    assert (boxes.center.tolist(), boxes.category.tolist()) == ([[1, 0, 45], [-9, 0, 50]], ["MAV", "eVTOL"])
    assert (boxes[0].aircraft_type, boxes[1].aircraft_type, boxes[1].token) == ("quad", None, "sim/rain#1/1@1")
    assert ds.get_frame_data("s/5")[0] == str(ds.root / "5.jpg")
    assert ds.get_frame_data("s/7")[1] is None
    assert ds.get_box("sim/rain#1/1@1").category == "eVTOL"


def test_reverse_lookups_return_indices_and_tokens(ds):
    assert ds.field2token("annotation", "instance", ds.instance[0]) == ["s/5@0", "s/6@0"]
    assert ds.field2token("sequence", "weather", "rain") == ["sim/rain#1"]
    assert ds.field2token("frame", "number", 5) == ["s/5"]


def test_box_velocity_matches_finite_difference(ds):
    assert_allclose(ds.box_velocity("sim/rain#1/0@0"), [10, 0, 50])
    assert_allclose(ds.box_velocity("sim/rain#1/2@0"), [(16 - 1) / 0.3, 0, 50])
    assert_allclose(ds.select(frame=2).box_velocity("sim/rain#1/2@0"), [50, 0, 50])
    assert ds.box_velocity("sim/rain#1/1@1") is None
    with pytest.raises(LAA3DError, match="timestamps or a frame rate"):
        ds.box_velocity("s/5@0")
    assert_allclose(ds.box_velocity("s/5@0", frame_rate_hz=30), 0)


def test_trajectory_uses_world_coordinates_with_camera_poses(tmp_path):
    half = 0.5**0.5  # a quarter turn about z
    pose = {"camera_y": 0, "camera_z": 0, "camera_qw": half, "camera_qx": 0, "camera_qy": 0, "camera_qz": half}
    ds = make_dataset(
        tmp_path, [make_box_row(1, frame=n, track_id=1, timestamp=2 * n, camera_x=6 * n, **pose) for n in range(3)]
    )
    path = ds.get_trajectory("s#1")
    assert path.coordinates == "world"
    assert_allclose(path.positions_m, [[0, 1, 50], [6, 1, 50], [12, 1, 50]], atol=1e-12)
    assert_allclose(path.velocities_m_s, [[3, 0, 0]] * 3, atol=1e-12)


@pytest.mark.parametrize(
    ("conditions", "frames", "annotations"),
    [
        ({"weather": "RAIN"}, 5, 5),
        ({"split": ["train", "val"]}, 7, 7),
        ({"split": "all"}, 8, 7),
        ({"category": "evtol"}, 8, 1),
        ({"category": "evtol", "drop_empty": True}, 1, 1),
        ({"z": (45, 50), "weather": "rain"}, 5, 3),
        ({"aircraft_type": None}, 8, 3),
        ({"track_id": 7}, 8, 5),
        ({"instance": "s#a"}, 8, 2),
        ({"frame": (2, None)}, 6, 4),
        ({"frame": ["s/5", "s/7"]}, 2, 1),
        ({"frame": []}, 0, 0),
        ({"labelled": False}, 1, 0),
        ({"lux": (10, 50)}, 5, 5),
        ({"size_px": (50, None)}, 8, 1),
        ({"weather": "snow"}, 0, 0),
    ],
)
def test_select_filters_by_conditions(ds, conditions, frames, annotations):
    selected = pickle.loads(pickle.dumps(ds.select(**conditions)))
    assert (len(selected.frame), len(selected.annotation)) == (frames, annotations)
    assert sum(len(sample.boxes or ()) for sample in selected.iter_frames()) == annotations
    assert sum(len(frame.annotations) for frame in selected.frame) == selected.summary()["annotations"] == annotations


@pytest.mark.parametrize("seed", range(3))
def test_select_matches_pandas_query(tmp_path, seed):
    ds = make_dataset(tmp_path, make_random_scene(seed, frames=9)[0])
    table = ds.annotation.to_pandas()
    expected = table.query("sequence == '1' and 20 <= range_m <= 120 and aircraft_type == 'a' and visibility >= 0.5")
    selected = ds.select(sequence="1", range_m=(20, 120)).select(aircraft_type="a", visibility=(0.5, None))
    assert get_tokens(selected.annotation) == expected.token.tolist() != []


def test_ignored_annotations_keep_tokens_and_remain_accessible(ds):
    sample = ds.select(category="eVTOL").get_sample("sim/rain#1/1")
    assert (sample.boxes.token.tolist(), sample.ignored.token.tolist()) == (["sim/rain#1/1@1"], ["sim/rain#1/1@0"])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda ds: ds.select(wheather="rain"), "Did you mean 'weather'"),
        (lambda ds: ds.select(category="drone"), "Choose from: MAV, eVTOL, Helicopter"),
        (lambda ds: ds.select(range_m=[50, 100]), "tuple"),
        (lambda ds: ds.select(range_m=(100, 50)), "empty range"),
        (lambda ds: ds.select(background="sky"), "null in every row"),
        (lambda ds: ds.select(fx="long"), "takes a number"),
        (lambda ds: LAA3D(ds.root, "test"), "Choose from: train, val"),
        (lambda ds: ds.get("frames", "s/5"), "Did you mean 'frame'"),
        (lambda ds: ds.get("frame", "s/9"), "run from 5 to 7"),
        (lambda ds: ds.get("frame", None), "A token has the form"),
        (lambda ds: ds.get("annotation", "s/5@1"), "no annotation"),
        (lambda ds: ds.select(split="train").get_frame_data("s/5"), "not in this selection"),
        (lambda ds: ds.get_sample("s/5").image, r"5\.jpg does not exist"),
        (lambda ds: ds.frame[0]["nxt"], "Did you mean 'next'"),
    ],
)
def test_invalid_queries_raise_errors_with_hints(ds, call, message):
    with pytest.raises(LAA3DError, match=message):
        call(ds)


def test_list_methods_show_counts(ds):
    assert ds.list_sequences().rows[1][:4] == ("sim/rain#1", 5, 2, 5)
    assert ds.list_splits().rows == [["train", 1, 5, 5], ["val", 1, 2, 2]]
    assert ds.list_categories().rows[1] == ["eVTOL", 1, 2, 2, 2, *[pytest.approx(np.hypot(9, 50))] * 2]
    assert [(sequence.name, len(samples)) for sequence, samples in ds.iter_sequences()] == [("s", 3), ("sim/rain#1", 5)]


def test_pickle_excludes_table_data(tmp_path):
    ds = make_dataset(tmp_path, [make_box_row(frame=n) for n in range(2000)]).select(frame=(0, 1500), category="MAV")
    assert len(pickle.dumps(ds)) < 1000
    assert len(pickle.loads(pickle.dumps(ds.frame))) == 1501


def test_open_and_read_import_no_heavy_library(ds):
    code = "import sys, laa3d_devkit as d; ds = d.LAA3D(sys.argv[1], 'val')"
    code += "; ds.get_frame_data(ds.frame[0]); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code, ds.root], capture_output=True, text=True, check=True).stdout
    assert "laa3d_devkit" in loaded
    assert not {"torch", "scipy", "pandas", "matplotlib", "cv2"} & set(loaded.split())


def test_list_attributes_shows_value_counts(ds):
    lines = {name: values for name, _, values in ds.list_attributes().rows}
    assert lines == {"weather": "clear (1), rain (1)", "frame_rate_hz": "10.0 (1)", "lux": "40 (1)"}


def test_repr_html_shows_selection_counts(ds):
    page = ds.select(category="eVTOL", split="train")._repr_html_()
    assert all(words in page for words in (">train: 5<", ">eVTOL: 1<", "Selected: category eVTOL; split train"))


@pytest.mark.parametrize(("requested", "frames"), [("6.jpg", ["s/6"]), (["5.jpg", "6.JPG"], ["s/5", "s/6"]), ("x", [])])
def test_select_filters_by_image_path(ds, requested, frames):
    assert get_tokens(ds.select(image=requested).frame) == frames


def test_select_warns_once_about_missing_names(ds, caplog):
    assert get_tokens(ds.select(image=["5.JPG", "8.jpg", "9.jpg"]).frame) == ["s/5"]
    assert len(caplog.records) == 1
    assert "no image '8.jpg', '9.jpg'" in caplog.text


def test_select_accepts_token_column_with_nulls(ds):
    assert get_tokens(ds.select(annotation=[ds.annotation[1].token, np.nan]).annotation) == [ds.annotation[1].token]
    with pytest.raises(LAA3DError, match="annotation takes records or their tokens"):
        ds.select(annotation=[1])


def test_select_by_size_px_requires_cameras_only_for_selected_frames(tmp_path):
    no_camera = dict.fromkeys(("fx", "fy", "cx", "cy"))
    ds = make_dataset(
        tmp_path,
        [
            make_box_row(split="val"),
            make_box_row(z=5, split="val"),
            make_box_row(sequence="t", split="train", **no_camera),
        ],
    )
    assert [each.center[2] for each in ds.select(size_px=(0, 100), split="val").annotation] == [50]
    with pytest.raises(LAA3DError, match="t/0 has no intrinsics"):
        ds.select(size_px=(0, 100))
