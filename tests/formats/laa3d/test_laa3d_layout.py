import os
import pickle
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from laa3d_devkit import LAA3D, LAA3DError
from laa3d_devkit.eval import evaluate_detection
from laa3d_devkit.formats import export_dataset, import_dataset
from laa3d_devkit.formats.laa3d.nose_axis import to_source_rotation
from laa3d_devkit.geometry import CORNER_SIGNS, quaternion_to_matrix
from laa3d_devkit.media import write_image
from laa3d_devkit.tables.storage.label_tables import read_labels
from laa3d_devkit.tables.writer import rewrite_dataset
from tests.formats.conftest import assert_same

K = np.array([[100.0, 0, 32], [0, 100, 24], [0, 0, 1]])
NOSES = {"x": (1, 0, 0), "y": (0, 1, 0), "-x": (-1, 0, 0), "-y": (0, -1, 0)}


def make_records(seq_id="a", *, nose="x", tracks=6, frames=4, seed=0, **extra):
    """Aircraft that fly along the body axis `nose`."""
    rng = np.random.default_rng(seed)
    start, angles = rng.uniform((-5, -5, 40), (5, 5, 60), (tracks, 3)), rng.uniform(-1.5, 1.5, (tracks, 3))
    step = Rotation.from_euler("xyz", angles).apply(NOSES[nose])
    return [
        {
            "seq_id": seq_id,
            "frame_id": f"img_{10 + frame}.jpg",
            "image_info": {"intrinsic": K.copy(), "extrinsic": np.eye(4)},
            "annos": {
                "box": np.hstack([start + frame * step, np.tile([1.0, 2, 3], (tracks, 1)), angles]),
                "box2d": np.tile([1.0, 2, 30, 40], (tracks, 1)),
                "coarse_class": np.array(["MAV", "EVTOL"] * tracks)[:tracks],
                "fine_class": np.array(["small", "large"] * tracks, object)[:tracks],
                "ob_id": np.arange(tracks),
            },
            **extra,
        }
        for frame in range(frames)
    ]


def save(root, protocol=4, **splits):
    root.mkdir(exist_ok=True)
    for name, content in splits.items():
        (root / f"{name}_info.pkl").write_bytes(pickle.dumps(content, protocol))
    return root


def sort_corners(corners):
    return np.sort(corners, axis=1)


@pytest.mark.parametrize(("nose", "protocol"), [("x", 2), ("y", 3), ("-x", 4), ("-y", 5)])
def test_nose_axis_inference_preserves_box_corners(nose, protocol, tmp_path, caplog):
    source = make_records(nose=nose)
    ds = LAA3D(save(tmp_path / "src", protocol, val=source), image_size="64x48")
    assert ds.sequence[0].tags == {"nose_axis": nose} and f"source's {nose} axis" in caplog.text
    assert [frame.token for frame in ds.frame] == ["a/10", "a/11", "a/12", "a/13"]
    box, boxes = source[0]["annos"]["box"], ds.get_boxes("a/10")
    R = Rotation.from_euler("xyz", box[:, 6:]).as_matrix()
    corners = box[:, None, :3] + np.einsum("nij,nkj->nki", R, CORNER_SIGNS * box[:, None, 3:6] / 2)
    np.testing.assert_allclose(sort_corners(boxes.corners()), sort_corners(corners), atol=1e-9)
    np.testing.assert_allclose(boxes.rotation_matrix[:, :, 0], ds.get_boxes("a/11").center - boxes.center, atol=1e-9)
    assert boxes.category[:2].tolist() == ["MAV", "eVTOL"] and boxes.aircraft_type[1] == "large"
    stored = to_source_rotation(ds.selection.store, np.zeros(6, int), boxes.rotation)
    np.testing.assert_allclose(quaternion_to_matrix(stored), R, atol=1e-9)

    export_dataset("laa3d", ds, tmp_path / "out")
    again = pickle.loads((tmp_path / "out/val_info.pkl").read_bytes())[0]
    assert (again["seq_id"], again["frame_id"]) == ("a", "img_10.jpg")
    for key, values in source[0]["annos"].items():
        assert np.allclose(again["annos"][key], values) if key == "box" else (again["annos"][key] == values).all()
    import_dataset("laa3d", tmp_path / "out", tmp_path / "back")
    np.testing.assert_allclose(LAA3D(tmp_path / "back").get_boxes("a/10").corners(), boxes.corners(), atol=1e-9)


def test_nose_axis_falls_back_to_helicopters_or_option(tmp_path, caplog):
    root = save(tmp_path / "src", val=make_records(frames=1))
    assert LAA3D(root).sequence[0].tags["nose_axis"] == "x" and "cannot tell" in caplog.text
    assert LAA3D(root, nose_axis="-y").sequence[0].tags["nose_axis"] == "-y"
    (hovering,) = make_records(frames=1)
    hovering["annos"]["coarse_class"] = ["Helicopter"] * 6
    assert LAA3D(save(root, val=[hovering])).get_boxes("a/10").size[0].tolist() == [2, 1, 3]
    with pytest.raises(LAA3DError, match="x, y, -x, -y"):
        LAA3D(root, nose_axis="z")


def test_splits_merge_equal_frames_and_separate_different_frames(tmp_path):
    train, val = make_records("a") + make_records("b", seed=1), make_records("a", seed=2)
    ds = LAA3D(save(tmp_path / "src", train=train, train4=train[::4], val=val, val2=val[::2]))
    assert [each.name for each in ds.sequence] == ["b", "train/a", "val/a"]
    assert len(ds.frame) == 12
    assert ds.get("frame", "train/a/10").splits == ("train", "train4")
    assert ds.get("frame", "val/a/12").splits == ("val", "val2")
    np.testing.assert_allclose(ds.get_boxes("val/a/11").center, val[1]["annos"]["box"][:, :3])
    assert ds.frame[0].image_width is None and ds.frame[0].world_T_camera is None


def test_simulated_layout_and_results_apply_extrinsics(tmp_path):
    source, turn = (
        make_records("town_rain_1", nose="y", setting_id="s1", brightness=np.float32(0.5)),
        Rotation.from_rotvec([0, 0.05, 0]),
    )
    for number, record in enumerate(source):
        record["frame_id"], record["relative_im_path"] = str(number), f"s1\\rgb\\{number}.png"
        record["image_info"]["extrinsic"][:3] = np.column_stack([turn.as_matrix(), [1, 2, number]])
        record["annos"]["diff"] = np.full(6, 2)
    source[3]["annos"] = {key: np.array([]) for key in source[3]["annos"]}
    root = save(tmp_path / "src", test=source)
    write_image(root / "s1/rgb/1.png", np.zeros((48, 64, 3), np.uint8))
    ds = LAA3D(root)
    sequence = ds.get("sequence", "s1/town_rain_1")
    assert (sequence.source_id, sequence.domain, sequence.weather) == ("town_rain_1", "sim", "rain")
    assert sequence.tags == {"setting_id": "s1", "brightness": "0.5", "nose_axis": "y"}
    assert (ds.frame[0].image_width, ds.annotation[0].difficulty, ds.frame[3].annotations) == (64, 2, ())
    np.testing.assert_allclose(
        ds.get_sample(1).boxes.center, turn.apply(source[1]["annos"]["box"][:, :3]) + np.array([1, 2, 1])
    )

    results = [
        {key: record[key] for key in ("seq_id", "frame_id", "setting_id")}
        | {
            "pred_box9d": np.column_stack([box := record["annos"]["box"].reshape(-1, 9), np.zeros(len(box))]),
            "pred_name": record["annos"]["coarse_class"],
            "confidence": np.full(len(box), 0.5, np.float32),
        }
        for record in source
    ]
    (tmp_path / "result.pkl").write_bytes(pickle.dumps(results))
    assert evaluate_detection(ds, tmp_path / "result.pkl", format="laa3d").ads == pytest.approx(100, abs=1e-3)
    export_dataset("laa3d", ds, tmp_path / "out")
    again = pickle.loads((tmp_path / "out/test_info.pkl").read_bytes())[1]
    np.testing.assert_allclose(again["annos"]["box"], source[1]["annos"]["box"], atol=1e-9)
    assert (again["brightness"], again["relative_im_path"]) == (0.5, "s1/rgb/1.png")

    results[1]["frame_id"] = "99"
    (tmp_path / "result.pkl").write_bytes(pickle.dumps(results))
    with pytest.raises(LAA3DError, match=r"record 1: the dataset has no frame s1/town_rain_1/99"):
        ds.read_results(tmp_path / "result.pkl", "laa3d")


def test_results_reject_duplicate_frame(tmp_path):
    source = make_records()
    ds = LAA3D(save(tmp_path / "src", val=source))
    with pytest.raises(LAA3DError, match=r"record 4: record 1 is for the frame a/img_11\.jpg too"):
        ds.read_results(save(tmp_path / "padded", val=source + source[1:2]), "laa3d")


@pytest.mark.parametrize("protocol", [4, 5])
def test_arrays_of_objects_and_of_equal_bytes_are_read_as_written(protocol, tmp_path):
    source = make_records(tracks=2, frames=1) + make_records("b", tracks=1, frames=1)
    source[0]["annos"] |= {"ob_id": np.array(["1", "2"]), "box": source[0]["annos"]["box"].astype(object)}
    source[1]["annos"]["ob_id"] = np.array(["12"])
    ds = LAA3D(save(tmp_path / "src", protocol, val=source))
    assert [each.track_id for each in ds.annotation] == ["1", "2", "12"]


def test_import_into_layout_requires_same_source(flights, tmp_path):
    root = save(tmp_path / "src", val=make_records())
    export_dataset("table", flights, tmp_path / "more.csv")
    with pytest.raises(LAA3DError, match="own layout"):
        import_dataset("table", tmp_path / "more.csv", root, append=True)
    import_dataset("laa3d", root, root)
    import_dataset("table", tmp_path / "more.csv", root, append=True)
    assert len(LAA3D(root).frame) == 4 + 23


def test_split_added_to_export_uses_same_nose_axis(tmp_path):
    export_dataset(
        "laa3d", LAA3D(save(tmp_path / "src", val=make_records(nose="y")), image_size="64x48"), tmp_path / "out"
    )
    ds = LAA3D(save(tmp_path / "out", train=make_records("b", nose="y")))
    np.testing.assert_allclose(ds.get_boxes("b/10").corners(), ds.get_boxes("a/10").corners(), atol=1e-9)


class Calls:
    def __init__(self, *call):
        self.call = call

    def __reduce__(self):
        return self.call


def test_unpickler_rejects_globals_without_executing(tmp_path):
    with pytest.raises(LAA3DError, match=r"rejected without being executed: it references \w+.mkdir"):
        LAA3D(save(tmp_path / "src", val=[Calls(os.mkdir, (str(tmp_path / "ran"),))]))
    assert not (tmp_path / "ran").exists()


def test_no_object_array_is_built_from_bytes(tmp_path):
    rebuild = np.zeros(1).__reduce__()[:2]
    from_buffer = np.zeros(1).__reduce_ex__(5)[0]
    for array in (
        Calls(np.ndarray, ((6,), np.dtype(object), bytes(48))),
        Calls(*rebuild, (1, (6,), np.dtype(object), False, bytes(48))),
        Calls(from_buffer, (bytes(48), np.dtype(object), (6,), "C")),
    ):
        source = make_records()
        source[0]["annos"]["fine_class"] = array
        with pytest.raises(LAA3DError, match=r"val_info\.pkl"):
            LAA3D(save(tmp_path / "src", val=source))


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("seq_id", None, "no seq_id"),
        ("seq_id", "../..", "outside the dataset"),
        ("frame_id", "img_10.jpg", "those of record 0"),
        ("image_info.intrinsic", np.zeros((3, 3)), "intrinsic"),
        ("image_info.extrinsic", np.zeros((4, 4)), "rotation"),
        ("annos.box", np.ones((6, 7)), r"shape \(N, 9\)"),
        ("annos.box", np.zeros((6, 9)), "size"),
        ("annos.box", np.full((6, 9), np.nan), "finite"),
        ("annos.coarse_class", ["MAV"], "6 boxes, but 1 of annos.coarse_class"),
    ],
)
def test_import_reports_invalid_record(key, value, message, tmp_path):
    source = make_records()
    outer, _, inner = key.rpartition(".")
    (source[2][outer] if outer else source[2])[inner] = value
    with pytest.raises(LAA3DError, match=rf"val_info.pkl, record 2.*{message}"):
        LAA3D(save(tmp_path / "src", val=source))


def test_import_reports_truncated_pickle(tmp_path):
    path = save(tmp_path / "src", val=make_records()) / "val_info.pkl"
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(LAA3DError, match="not a complete pickle"):
        LAA3D(path.parent)


def test_cache_is_reused_until_source_changes(tmp_path):
    def get_generation():
        return LAA3D(root).selection.store.manifest.generation

    root = save(tmp_path / "src", val=make_records())
    seen, before = [get_generation()], (root / "val_info.pkl").stat()
    assert get_generation() == seen[0] and os.listdir(root) == ["val_info.pkl"]
    save(root, val=make_records(seed=1))
    os.utime(root / "val_info.pkl", ns=(before.st_atime_ns, before.st_mtime_ns))
    seen.append(get_generation())
    save(root, test=make_records("b"))
    seen.append(get_generation())
    write_image(root / "val/images/a/img_12.jpg", np.zeros((48, 64, 3), np.uint8))
    seen.append(get_generation())
    assert len(set(seen)) == 4 and LAA3D(root).get("frame", "a/10").image_width == 64
    next(LAA3D(root).root.glob(f"tables/{seen[-1]}/frame.arrow")).write_bytes(b"damaged")
    assert len(LAA3D(root).frame) == 8


def test_export_rejects_corrupt_cache_until_rebuilt(tmp_path):
    ds = LAA3D(source := save(tmp_path / "src", val=make_records()), image_size="64x48")
    (path,) = ds.selection.store.root.glob("tables/*/annotation.arrow")
    data = path.read_bytes()
    path.unlink()
    path.write_bytes(data.replace(np.float64(3).tobytes(), np.float64(3.5).tobytes()))
    with pytest.raises(LAA3DError, match=r"annotation\.arrow is corrupt.*In a cache, delete the file"):
        export_dataset("coco", LAA3D(source, image_size="64x48"), tmp_path / "out")
    path.unlink()
    export_dataset("coco", LAA3D(source, image_size="64x48"), tmp_path / "out")


def test_cache_is_built_once_by_concurrent_processes(tmp_path):
    command = [sys.executable, "-c", "import sys, laa3d_devkit; print(len(laa3d_devkit.LAA3D(sys.argv[1]).frame))"]
    root = save(tmp_path / "src", val=make_records(frames=200))
    jobs = [
        subprocess.Popen([*command, root], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) for _ in range(8)
    ]
    outputs = [job.communicate() for job in jobs]
    assert [out for out, _ in outputs] == ["200\n"] * 8
    assert sum("Converted" in error for _, error in outputs) == 1


def test_open_suggests_nearby_root(tmp_path, monkeypatch, flights):
    root = save(tmp_path / "src", val=make_records())
    write_image(root / "val/images/a/img_11.jpg", np.zeros((48, 64, 3), np.uint8))
    for wrong, right in [
        (tmp_path, root),
        (root / "val", root),
        (root / "val_info.pkl", root),
        (flights.root / "tables", flights.root),
    ]:
        with pytest.raises(LAA3DError, match=rf"Did you mean {right}\?"):
            LAA3D(wrong)
    monkeypatch.setenv("HOME", str(tmp_path))
    root.chmod(0o555)
    ds = LAA3D("~/src")
    assert pickle.loads(pickle.dumps(ds)).get_sample(1).image.shape == (48, 64, 3)
    checked = subprocess.run([sys.executable, "-m", "laa3d_devkit", "check", root], capture_output=True, text=True)
    assert "img_10.jpg" in checked.stdout + checked.stderr and "img_11.jpg" not in checked.stdout + checked.stderr
    root.chmod(0o755)


def test_export_preserves_source_pickles_with_separate_image_root(tmp_path):
    root = save(tmp_path / "src", val=make_records())
    before = (root / "val_info.pkl").read_bytes()
    ds = LAA3D(root, image_root=tmp_path / "images", image_size="64x48")
    with pytest.raises(LAA3DError, match="never replaced"):
        export_dataset("laa3d", ds.select(frame=10), root, force=True)
    assert (root / "val_info.pkl").read_bytes() == before


def test_export_renames_colliding_sequence_ids(tmp_path):
    import_dataset(
        "laa3d",
        save(tmp_path / "src", train=make_records(), val=make_records(seed=1)),
        tmp_path / "ds",
        image_size="64x48",
    )
    rewrite_dataset(tmp_path / "ds", lambda store: replace(read_labels(store), splits={"val": np.arange(8)}))
    ds = LAA3D(tmp_path / "ds")
    export_dataset("laa3d", ds, tmp_path / "out")
    assert {each["seq_id"] for each in pickle.loads((tmp_path / "out/val_info.pkl").read_bytes())} == {
        "train_a",
        "val_a",
    }
    assert_same(LAA3D(tmp_path / "out"), ds)
    assert evaluate_detection(ds, tmp_path / "out", format="laa3d").ads == pytest.approx(100)


def test_import_rejects_nose_axis_conflicting_with_sidecar(tmp_path):
    export_dataset(
        "laa3d", LAA3D(save(tmp_path / "src", val=make_records(nose="y")), image_size="64x48"), tmp_path / "out"
    )
    assert evaluate_detection(LAA3D(tmp_path / "out", nose_axis="y"), tmp_path / "src", format="laa3d").ads > 99.9
    with pytest.raises(LAA3DError, match="another nose than x"):
        LAA3D(tmp_path / "out", nose_axis="x")
