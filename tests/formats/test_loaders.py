"""Our exports in the formats' own loaders, or read by their published rules."""

import json
import pickle
import shutil
import subprocess
import sys

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from laa3d_devkit import LAA3D, LAA3DError
from laa3d_devkit.formats import export_dataset, import_dataset


def test_pycocotools_scores_ground_truth_as_perfect(flights, peer, tmp_path):
    export_dataset("coco", flights, tmp_path / "all")
    export_dataset("coco", flights.select(sequence="../../up", number=0, category="MAV"), tmp_path / "one")
    code = """
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
scores = []
for path in sys.argv[1:]:
    truth = COCO(path)
    found = [{**{k: a[k] for k in ("image_id", "category_id", "bbox")}, "score": 1} for a in truth.anns.values()]
    run = COCOeval(truth, truth.loadRes(found), "bbox")
    run.evaluate(), run.accumulate(), run.summarize()
    scores.append(run.stats[0])
print(json.dumps(scores))
"""
    assert peer(code, *tmp_path.glob("*/annotations/*.json")) == pytest.approx([1] * 5)


def test_nuscenes_devkit_corners_match(flights, peer, tmp_path):
    export_dataset("nuscenes", flights, tmp_path)
    code = """
from nuscenes.nuscenes import NuScenes
from nuscenes.utils.geometry_utils import BoxVisibility
nusc, found = NuScenes("v1.0-laa3d", sys.argv[1], verbose=False), []
for scene in nusc.scene:
    token = scene["first_sample_token"]
    while token:
        sample = nusc.get("sample", token)
        path, boxes, K = nusc.get_sample_data(sample["data"]["CAM_FRONT"], BoxVisibility.NONE)
        open(path).close(), [nusc.box_velocity(each) for each in sample["anns"]]
        found.append([[box.corners().T.tolist() for box in boxes], K.tolist()])
        token = sample["next"]
print(json.dumps(found))
"""
    samples = [sample for sample in flights.iter_frames() if sample.labelled]
    for sample, (corners, K) in zip(samples, peer(code, tmp_path), strict=True):
        np.testing.assert_allclose(np.reshape(corners, (-1, 8, 3)), sample.boxes.corners(), atol=1e-3, rtol=0)
        np.testing.assert_allclose(K, sample.camera.K)


def test_trackeval_reads_the_tracks(flights, peer, tmp_path):
    export_dataset("mot", flights, tmp_path / "gt")
    for path in (tmp_path / "gt/MAV/LAA3D-train").iterdir():
        (directory := tmp_path / "trackers/LAA3D-train/truth/data").mkdir(parents=True, exist_ok=True)
        shutil.copy(path / "gt/gt.txt", directory / f"{path.name}.txt")
    code = """
import trackeval
config = dict(GT_FOLDER=sys.argv[1] + "/gt/MAV", TRACKERS_FOLDER=sys.argv[1] + "/trackers", BENCHMARK="LAA3D")
reader = trackeval.datasets.MotChallenge2DBox(config)
data = [reader.get_preprocessed_seq_data(reader.get_raw_seq_data("truth", s), "pedestrian") for s in reader.seq_list]
clear = [trackeval.metrics.CLEAR().eval_sequence(each) for each in data]
print(json.dumps([sum(int(c["CLR_TP"]) for c in clear), [c["MOTA"] for c in clear], data[0]["gt_dets"][0].tolist()]))
"""
    hits, mota, first = peer(code, tmp_path)
    assert (hits, mota) == (len(flights.select(split="train", category="MAV").annotation), [1, 1])
    x1, y1, x2, y2 = (sample := flights.get_sample(0)).boxes[0].box2d(sample.camera)
    np.testing.assert_allclose(first, [[x1 + 1, y1 + 1, x2 - x1, y2 - y1]], atol=1e-3)
    assert (tmp_path / "gt/MAV/LAA3D-train/0007/img1/000002.jpg").is_file()


def test_exported_pickles_load_in_peer_numpy(flights, peer, tmp_path):
    export_dataset("laa3d", flights, tmp_path, images="none")
    code = "import pickle; print(json.dumps(pickle.load(open(sys.argv[1], 'rb'))[0]['annos']['box'].tolist()))"
    path = tmp_path / "train_info.pkl"
    assert peer(code, path) == pickle.loads(path.read_bytes())[0]["annos"]["box"].tolist()
    assert b"numpy._core" not in path.read_bytes()


def test_coco_keypoints(flights, tmp_path):
    export_dataset("coco", flights, tmp_path)
    document, sample = json.loads((tmp_path / "annotations/train.json").read_text()), flights.get_sample(0)
    assert document["categories"][0]["keypoints"] == ["nose", "top"]
    quad, other = document["annotations"][:2]
    nose = sample.camera.K @ sample.boxes[0].corners()[:4].mean(axis=0)
    assert quad["keypoints"][:3] == pytest.approx([*nose[:2] / nose[2], 2], abs=1e-3)
    assert (quad["num_keypoints"], other["keypoints"], quad["track_id"]) == (2, [], "3")


def test_omni3d_vertices_and_results(flights, tmp_path):
    notes = export_dataset("omni3d", flights, tmp_path / "out")
    box = json.loads((tmp_path / "out/Omni3D/LAA3D_train.json").read_text())["annotations"][2]
    signs = np.array(
        [[1 if sign == "+" else -1 for sign in v] for v in ["---", "+--", "++-", "-+-", "--+", "+-+", "+++", "-++"]]
    )
    width, height, length = box["dimensions"]
    vertices = signs * [length, height, width] / 2 @ np.transpose(box["R_cam"]) + box["center_cam"]
    np.testing.assert_allclose(box["bbox3D_cam"], vertices, atol=1e-5)
    nose, left, up = (truth := flights.annotation[2].box).rotation_matrix.T
    np.testing.assert_allclose(np.transpose(box["R_cam"]), [nose, -up, left], atol=1e-8)
    assert (length, box["lidar_pts"], box["visibility"], box["behind_camera"]) == (12, -1, -1, False)
    assert any("Cube R-CNN silently ignores" in note for note in notes)

    result = {key: box[key] for key in ("image_id", "category_id", "center_cam", "dimensions")}
    (tmp_path / "r.json").write_text(json.dumps([result | {"pose": box["R_cam"], "score": 0.25}]))
    (read,) = flights.read_results(tmp_path / "r.json", "omni3d").in_frame(0)
    np.testing.assert_allclose(read.corners(), truth.corners(), atol=1e-5)
    assert (read.category, read.score) == ("Helicopter", 0.25)


def test_nuscenes_and_bop_result_files(flights, tmp_path):
    test = flights.select(split="test")
    truth, row = test.annotation[1].box, test.get_sample(0).row
    export_dataset("nuscenes", test, tmp_path / "n")
    box = json.loads((tmp_path / "n/v1.0-laa3d/sample_annotation.json").read_text())[1]
    box |= {"detection_name": "evtol", "detection_score": 0.25, "velocity": [float("nan")] * 2}
    (tmp_path / "nuscenes").write_text(json.dumps({"meta": {}, "results": {box["sample_token"]: [box]}}))
    export_dataset("bop", test, tmp_path / "b")
    pose = json.loads((tmp_path / "b/test/000011/scene_gt.json").read_text())["3"][1]
    R, t = (" ".join(map(str, pose[key])) for key in ("cam_R_m2c", "cam_t_m2c"))
    (tmp_path / "bop").write_text(f"scene_id,im_id,obj_id,score,R,t,time\r\n11,3,{pose['obj_id']},0.25,{R},{t},-1\r\n")
    assert pose["cam_t_m2c"] == pytest.approx(truth.center * 1000, abs=1e-3)
    for format in ("nuscenes", "bop"):
        (read,) = flights.read_results(tmp_path / format, format).in_frame(row)
        np.testing.assert_allclose(read.corners(), truth.corners(), atol=1e-5)
        assert (read.category, read.score) == ("eVTOL", 0.25)


@pytest.mark.parametrize(
    ("format", "text", "message"),
    [
        ("coco", '[{"image_id": 0, "category_id": 1, "bbox": [1, 1, 2, 2], "score": 1}]', "2D alone"),
        ("coco", '[{"image_id": 99, "category_id": 1}]', "no image 99"),
        ("coco", '[{"image_id": 0, "center": [1, 2]}]', r"\$\[0\].center"),
        ("coco", '[{"image_id": 0', "not valid JSON"),
        ("omni3d", '[{"image_id": 0, "category_id": 1}]', "no center_cam"),
        ("nuscenes", "{}", "results"),
        ("bop", "8,0,77,1,1 0 0 0 1 0 0 0 1,0 0 900,-1", "line 1: obj_id is 77"),
        ("bop", "8,0,1,1,2 0 0 0 1 0 0 0 1,0 0 900,-1", "line 1: the matrix R"),
    ],
)
def test_read_results_reports_invalid_input(flights, format, text, message, tmp_path):
    (tmp_path / "found").write_text(text)
    with pytest.raises(LAA3DError, match=f"found.*{message}"):
        flights.read_results(tmp_path / "found", format)


@pytest.mark.parametrize(
    ("format", "text"),
    [
        ("coco", "[]"),
        ("omni3d", "[]"),
        ("nuscenes", '{"results": {}}'),
        ("bop", ""),
        ("kitti", ""),
        ("kitti-tracking", ""),
    ],
)
def test_read_results_accepts_empty_input(flights, format, text, tmp_path):
    (tmp_path / "0000.txt").write_text(text)
    assert len(flights.read_results(tmp_path / "0000.txt", format)) == 0


def test_yolo_export_normalizes_boxes_and_protects_source_images(flights, tmp_path):
    shutil.copytree(flights.root, tmp_path / "ds")
    unfinished = tmp_path / "ds/images/3/0.jpg"
    unfinished.write_bytes(unfinished.read_bytes()[:-2])
    export_dataset("yolo", LAA3D(tmp_path / "ds"), tmp_path / "out")
    assert [(tmp_path / f"out/images/test/plain_00000{n}.jpg").is_symlink() for n in (3, 6)] == [False, True]
    rows, sample = np.loadtxt(tmp_path / "out/labels/test/plain_000003.txt"), flights.get_sample("plain/3")
    x1, y1, x2, y2 = (sample.boxes.box2d(sample.camera) / [64, 48, 64, 48]).T
    np.testing.assert_allclose(rows.T, [[0, 1, 2], (x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1], atol=1e-6)
    assert len(np.loadtxt(tmp_path / "out/labels/test/plain_000018.txt")) == 2
    assert "path:" not in (tmp_path / "out/data.yaml").read_text()


def test_mav6d(tmp_path):
    turn, names = Rotation.from_euler("z", 30, degrees=True), ["1650000000100000000", "1650000000200000000"]
    (labels := tmp_path / "src/phantom4/labels/01/0101").mkdir(parents=True)
    (images := tmp_path / "src/phantom4/JPEGImages/01/0101").mkdir(parents=True)
    (labels / f"{names[0]}.txt").write_text(" ".join(map(str, [*range(9), 0.5, 0.2, 1.5, *turn.as_quat()])))
    (images / f"{names[1]}.jpg").touch()
    import_dataset("mav6d", tmp_path / "src", tmp_path / "ds")
    ds = LAA3D(tmp_path / "ds")
    assert [(f.token, f.labelled) for f in ds.frame] == [("phantom4/01/0101/0", True), ("phantom4/01/0101/1", False)]
    R = [[0.6685859, -0.74342, 0.01787715], [0.01558769, -0.01002444, -0.99982825], [0.74347153, 0.66874974, 0.004886]]
    vicon = turn.apply([-0.01, 0.01, -0.055]) + np.array([0.5, 0.2, 1.5])
    np.testing.assert_allclose(ds.annotation[0].center, R @ vicon + [-0.38141428, 1.60483689, 3.03557416], atol=1e-5)
    np.testing.assert_allclose(ds.annotation[0].box.rotation_matrix, R @ turn.as_matrix(), atol=1e-5)
    assert (
        ds.frame[0].timestamp == pytest.approx(1650000000.1, abs=1e-6) and ds.frame[0].camera.distortion[0] == -0.2306
    )


@pytest.mark.parametrize(
    "text",
    [
        "8,0,1,0.5,1 0 0 0 1 0 0 0 1,1.5 0 900,-1\n",
        "\ufeffRun 3\r\n\r\nScene_ID;IM_ID;obj_id;score;R;t;time\r\n8;0;1;0,5;1 0 0  0 1 0  0 0 1;1,5 0 900;-1\r\n",
        't,R,note,score,obj_id,im_id,scene_id\n"1.5 0 900","1 0 0 0 1 0 0 0 1",,0.5,1,0,8\n',
    ],
)
def test_bop_results_accept_csv_variants(flights, text, tmp_path):
    (tmp_path / "found.csv").write_bytes(text.encode())
    (box,) = flights.read_results(tmp_path / "found.csv", "bop").in_frame(0)
    assert (box.center.tolist(), box.score, box.category) == ([0.0015, 0, 0.9], 0.5, "MAV")


def test_cli_exports_and_imports(flights, tmp_path):
    def run_cli(*arguments):
        return subprocess.run([sys.executable, "-m", "laa3d_devkit", *arguments], capture_output=True, text=True)

    done = run_cli("export", "kitti", flights.root, tmp_path / "out", "--split", "test", "--images", "none")
    assert done.returncode == 0 and "Pitch and roll" in done.stderr
    assert "6 frames, 18 annotations" in run_cli("import", "kitti", tmp_path / "out", tmp_path / "ds").stdout
    again = run_cli("import", "kitti", tmp_path / "out", tmp_path / "ds")
    assert again.returncode == 1 and "--append" in again.stderr and "Traceback" not in again.stderr
