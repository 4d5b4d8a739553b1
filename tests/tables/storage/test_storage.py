import json
import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from laa3d_devkit import LAA3D, Box, Boxes, Camera, DatasetWriter, LAA3DError, Transform
from laa3d_devkit.geometry import LEVEL
from laa3d_devkit.tables import writer
from laa3d_devkit.tables.storage import manifest
from tests.scenes import make_box_row, make_dataset

CAMERA = Camera(1000, 1001, 960, 640, 1920, 1280, (-0.1, 0.01, 0, 0), 0.4)
ONE = Boxes([0, 0, 50], [1, 1, 1], LEVEL, category="MAV", track_id=1)


def test_writer_stores_frames_added_in_any_order(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "_FRAMES_PER_PART", 2)
    pose = Transform(LEVEL, (1, 2, 3))
    two = [Box((1, 2, 30), (1, 2, 3), category="evtol"), Box((0, 0, 9), (1, 1, 1), LEVEL, category="MAV", track_id=1)]
    with DatasetWriter(tmp_path, image_root=tmp_path / "pictures") as w:
        w.add_frame("b", 10, ONE, split=["val", "train"])
        w.add_frame("a", 0, None)
        w.add_frame(
            "b", np.int64(2), two, CAMERA, image="b/2.png", timestamp=0.2, world_T_camera=pose, difficulty=[0, 3]
        )
        w.add_frame("b", 3, [])
        w.add_frame("b", 4, ONE, keyframe=False, box2d=(1, 2, 3, 4))
        w.add_sequence("b", weather="fog", tags={"site": 4})
        w.add_aircraft_type("quad", "MAV", size=(1, 2, 3), keypoints={"nose": (0.5, 0, 0)})
    ds = LAA3D(tmp_path)
    assert [frame.token for frame in ds.frame] == ["a/0", "b/2", "b/3", "b/4", "b/10"]
    frame, sample = ds.get("frame", "b/2"), ds.get_sample("b/2")
    assert (frame.camera, frame.world_T_camera, frame.timestamp) == (CAMERA, pose, 0.2)
    assert (sample.camera, sample.world_T_camera, sample.path) == (CAMERA, pose, str(tmp_path / "pictures/b/2.png"))
    assert [(a.category, a.track_id, a.difficulty, a.keyframe, a.rotation is None) for a in ds.annotation] == [
        ("eVTOL", None, 0, None, True),
        ("MAV", "1", 3, None, False),
        ("MAV", "1", None, False, False),
        ("MAV", "1", None, None, False),
    ]
    assert (ds.get_boxes("a/0"), len(ds.get_boxes("b/3")), ds.frame[-1].splits) == (None, 0, ("train", "val"))
    assert (ds.sequence["b"].tags, ds.aircraft_type["quad"].keypoints["nose"].tolist()) == ({"site": "4"}, [0.5, 0, 0])
    assert ds.categories == ["MAV", "eVTOL", "Helicopter"]


@pytest.mark.parametrize(
    ("add", "message"),
    [
        (lambda w: [w.add_frame("s", 1, []) for _ in range(2)], "has a frame s/1 already"),
        (lambda w: w.add_frame("s", -1, []), "Frame s/-1: number"),
        (lambda w: w.add_frame("s", 1.5, []), "number must be of the type integer"),
        (lambda w: w.add_frame(" ", 0, []), "sequence is missing"),
        (lambda w: w.add_frame("s", 0, ONE.replace(category=None)), "no class"),
        (lambda w: w.add_frame("s", 0, ONE.replace(category="bird")), "'bird' is not declared"),
        (lambda w: w.add_frame("s", 0, ONE, visibility=2), "Frame s/0, box 0: visibility is 2.0"),
        (lambda w: w.add_frame("s", 0, ONE, visibility=[1, 1]), "shape"),
        (lambda w: w.add_frame("s", 0, [], split="a|b"), "split"),
        (lambda w: w.add_sequence("s", wether="fog"), "Did you mean 'weather'"),
        (lambda w: w.add_sequence("s", frame_rate_hz=0), "frame_rate_hz is 0.0"),
    ],
)
def test_writer_writes_nothing_on_invalid_input(tmp_path, add, message):
    with pytest.raises(LAA3DError, match=message), DatasetWriter(tmp_path / "ds", categories=["MAV"]) as w:
        add(w)
    assert not (tmp_path / "ds").exists()


def test_empty_dataset_opens(tmp_path):
    DatasetWriter(tmp_path).close()
    ds = LAA3D(tmp_path)
    assert [len(getattr(ds, name).to_pandas()) for name in ds.table_names] == [3, 0, 0, 0, 0, 0, 0]
    assert ds.check().ok
    assert len(ds.to_arrow()) == 0
    assert list(ds.select(range_m=(1, 2)).iter_frames()) == []


def test_writer_requires_force_to_replace_dataset(tmp_path):
    make_dataset(tmp_path, [make_box_row()])
    with pytest.raises(LAA3DError, match="holds a dataset already"):
        make_dataset(tmp_path, [make_box_row(frame=1)])
    with pytest.raises(LAA3DError, match="has a frame s/0 already"):
        make_dataset(tmp_path, [make_box_row(9)], append=True)
    assert LAA3D(tmp_path).annotation[0].center[0] == 0


def test_writer_rejects_directory_with_laa3d_pickles(tmp_path):
    (tmp_path / "val_info.pkl").touch()
    with pytest.raises(LAA3DError, match="would hide"):
        DatasetWriter(tmp_path, append=True)


def test_append_preserves_images_tracks_and_open_readers(tmp_path):
    first = [make_box_row(track_id=1, image="a.jpg", split="train", weather="fog")]
    old = make_dataset(tmp_path / "ds", first, image_root=tmp_path / "one")
    pickled = pickle.dumps(old)
    more = [make_box_row(frame=1, track_id=1, image="a.jpg", split="val"), make_box_row(sequence="a", category="bird")]
    new = make_dataset(tmp_path / "ds", more, image_root=tmp_path / "two", append=True)
    assert [sample.path for sample in new.iter_frames("s")] == [f"{tmp_path}/one/a.jpg", f"{tmp_path}/two/a.jpg"]
    assert (new.instance["s#1"].annotation_count, new.sequence["s"].weather, new.splits) == (2, "fog", ["train", "val"])
    assert len(old.frame) == len(pickle.loads(pickled).frame) == 1
    assert manifest.prune_generations(tmp_path / "ds") == 1
    assert len(LAA3D(tmp_path / "ds").frame) == 3
    assert old.check(images=False).ok
    with pytest.raises(LAA3DError, match="pruned"):
        pickle.loads(pickled)


def test_concurrent_writers_preserve_all_data(tmp_path):
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda frame: make_dataset(tmp_path, [make_box_row(frame=frame)], append=True), range(6)))
    assert len(LAA3D(tmp_path).frame) == 6


KILLED = """
import os, sys
from laa3d_devkit import DatasetWriter
steps = 0
def die(event, arguments):
    global steps
    if event in ("open", "os.rename", "os.mkdir", "os.remove") and sys.argv[1] in str(arguments[0]):
        steps += 1
        if steps == int(sys.argv[2]):
            os._exit(9)
with DatasetWriter(sys.argv[1], force=True) as writer:
    writer.add_frame("new", 0, [])
    sys.addaudithook(die)
"""


def test_write_is_atomic_when_killed_at_any_step(tmp_path):
    make_dataset(tmp_path, [make_box_row(sequence="old")])
    seen = []
    for step in range(1, 100):
        code = subprocess.run([sys.executable, "-c", KILLED, tmp_path, str(step)]).returncode
        assert code in (0, 9)
        seen.append(LAA3D(tmp_path).frame[0].token)
        assert LAA3D(tmp_path).check().ok
        if code == 0:
            break
    assert seen == sorted(seen, reverse=True)
    assert seen.count("old/0") > 15
    assert seen[-1] == "new/0"
    assert not list(tmp_path.glob("tables/.partial*"))


def test_moved_dataset_resolves_images(tmp_path):
    make_dataset(tmp_path / "a", [make_box_row(image="img/0.jpg")])
    shutil.move(tmp_path / "a", tmp_path / "b")
    assert LAA3D(tmp_path / "b").get_sample(0).path == f"{tmp_path}/b/img/0.jpg"
    moved = pickle.loads(pickle.dumps(LAA3D(tmp_path / "b", image_root=tmp_path / "c")))
    assert moved.get_sample(0).path == f"{tmp_path}/c/img/0.jpg"


def test_open_reports_corrupt_file(tmp_path):
    make_dataset(tmp_path, [make_box_row()])
    table = next(tmp_path.glob("tables/*/annotation.arrow"))
    data = table.read_bytes()
    table.unlink()
    table.write_bytes(data[:-40])
    with pytest.raises(LAA3DError, match=r"annotation\.arrow cannot be read"):
        LAA3D(tmp_path)
    (tmp_path / "laa3d.json").write_text(json.dumps({"format_version": 3}))
    with pytest.raises(LAA3DError, match="format version 3"):
        LAA3D(tmp_path)
    (tmp_path / "laa3d.json").write_text("")
    with pytest.raises(LAA3DError, match=r"laa3d\.json is corrupt"):
        LAA3D(tmp_path)


def test_append_matches_split_case_insensitively(tmp_path):
    make_dataset(tmp_path, [make_box_row(split="val")])
    ds = make_dataset(tmp_path, [make_box_row(frame=1, split="Val")], append=True)
    assert ds.splits == ["val"]
    assert len(ds.select(split="val").frame) == 2


def test_add_frame_accepts_pandas_scalars_and_rejects_image_arrays(tmp_path):
    with DatasetWriter(tmp_path) as out:
        out.add_frame("s", 0, ONE, image=np.nan, split=np.nan)
        out.add_frame("s", 1, ONE, image=tmp_path / "a.jpg", split=np.int64(1))
        with pytest.raises(LAA3DError, match="s/2: image is the path of a file"):
            out.add_frame("s", 2, ONE, image=np.zeros((4, 4, 3)))
        with pytest.raises(LAA3DError, match=r"image_size must be \(width, height\)"):
            out.add_frame("s", 2, ONE, image_size=(4, 4, 3))
    assert [(each.image, list(each.splits)) for each in LAA3D(tmp_path).frame] == [(None, []), ("a.jpg", ["1"])]
