import json

import numpy as np
import pytest

from laa3d_devkit import LAA3D
from laa3d_devkit.eval import evaluate_detection
from laa3d_devkit.formats import export_dataset, import_dataset
from laa3d_devkit.geometry import iou_2d


def import_and_open(format, source, directory, **options):
    import_dataset(format, source, directory / "ds", **options)
    return LAA3D(directory / "ds")


def compute_projection_iou(ds):
    """The IoU of each labelled 2D box with the projection of its 3D box."""
    return np.array(
        [
            iou_2d(annotation.box2d, annotation.box.box2d(ds.get("frame", annotation.frame).camera))
            for annotation in ds.annotation
            if annotation.box2d is not None
        ]
    )


def test_kitti_tracking_scores_as_expected(real_data, tmp_path):
    source = real_data / "kitti-tracking"
    ds = import_and_open("kitti-tracking", source, tmp_path, image_size="1242x375")
    metrics = evaluate_detection(
        ds, source / "results_pointrcnn", format="kitti-tracking", protocol=source / "protocol.toml"
    )
    assert metrics.ads == pytest.approx(
        json.loads((source / "expected.json").read_text())["detection"]["ads"], abs=1e-3
    )


def test_kitti_object_and_its_export(real_data, tmp_path):
    ds = import_and_open("kitti", real_data / "kitti-object", tmp_path)
    assert [frame.image_width for frame in ds.frame] == [1224, 1242, 1242]
    assert len(ds.annotation) == 6 and compute_projection_iou(ds).min() > 0.8
    export_dataset("kitti", ds, tmp_path / "out")
    actual, expected = (
        np.loadtxt(root / "training/label_2/000002.txt", usecols=range(3, 15))
        for root in (tmp_path / "out", real_data / "kitti-object")
    )
    np.testing.assert_allclose(actual, expected, atol=0.02)


@pytest.mark.parametrize(("name", "boxes", "min_iou"), [("kitti", 4, 0.99), ("nuscenes", 11, 0.9)])
def test_import_reads_both_mmdetection3d_conventions(real_data, name, boxes, min_iou, tmp_path):
    source = real_data / "coco-format/mmdet3d" / name
    ds = import_and_open("coco", source, tmp_path)
    assert len(ds.annotation) == boxes and compute_projection_iou(ds).min() > min_iou
    assert all(
        annotation.size[0] > annotation.size[1]
        for annotation in ds.annotation
        if annotation.category.lower() in ("car", "truck")
    )

    annotations = json.loads(next(source.glob("*.json")).read_text())["annotations"]
    results = [
        {key: annotation[key] for key in ("image_id", "category_id", "bbox", "bbox_cam3d")}
        for annotation in annotations
    ]
    (tmp_path / "results.json").write_text(json.dumps(results))
    read = ds.read_results(tmp_path / "results.json", "coco")
    assert read.to_arrow()["category"].to_pylist() == [annotation["category_name"] for annotation in annotations]
    assert "yaw alone" in read.notes[0]


def test_import_reads_2d_only_coco(real_data, tmp_path):
    path = real_data / "coco-format/coco/panoptic_coco_detection_format.json"
    ds, annotations = import_and_open("coco", path, tmp_path), json.loads(path.read_text())["annotations"]
    x1, y1, x2, y2 = ds.annotation.to_numpy("box2d").T
    expected = sorted(annotation["bbox"] for annotation in annotations if not annotation["iscrowd"])
    assert ds.is_2d and sorted(np.c_[x1, y1, x2 - x1, y2 - y1].tolist()) == expected


def test_bop_and_megapose(real_data, tmp_path):
    ds = import_and_open("bop", real_data / "bop-lmo", tmp_path)
    assert (len(ds.frame), len(ds.annotation), ds.splits) == (200, 1517, ["test"])
    assert np.median(compute_projection_iou(ds.select(number=(0, 50)))) > 0.5
    limits = "max_range_m = 3\nap_thresholds_m = [0.01, 0.02, 0.05, 0.1]\nmax_ate_m = 0.1\nmax_aoe_deg = 45\n"
    limits += "max_ase_m = 0.05\ntrack_gate_m = 0.1\n"
    (tmp_path / "protocol.toml").write_text("".join(f"[classes.{name}]\n{limits}" for name in ds.categories))
    results = ds.read_results(next((real_data / "bop-lmo/results").iterdir()), "bop")
    assert len(results) == 1645
    np.testing.assert_allclose(results.boxes.center[0], [0.34072, 0.08988, 1.29548], atol=1e-4)
    assert evaluate_detection(ds, results, protocol=tmp_path / "protocol.toml").ads == pytest.approx(61.4892, abs=1e-3)


@pytest.mark.parametrize(("name", "version", "box_count"), [("lyft", "v1.01-train", 6), ("t4", "annotation", 0)])
def test_nuscenes_boxes_equal_the_devkits(real_data, peer, name, version, box_count, tmp_path):
    ds = import_and_open("nuscenes", root := real_data / "nuscenes-format" / name, tmp_path)
    expected = peer(
        """
import nuscenes.nuscenes as module
module.MapMask = lambda *_, **__: None  # the samples lack their maps
nusc = module.NuScenes(sys.argv[2], sys.argv[1], verbose=False)
images = [each for each in nusc.sample_data if each["sensor_modality"] == "camera" and each["is_key_frame"]]
boxes = {each["filename"]: nusc.get_sample_data(each["token"])[1] for each in images}
print(json.dumps({name: [box.corners().T.tolist() for box in held] for name, held in boxes.items()}))
""",
        root,
        version,
    )
    assert sorted(expected) == sorted(frame.image for frame in ds.frame)
    for frame in ds.frame:
        np.testing.assert_allclose(
            ds.get_boxes(frame).corners(), np.reshape(expected[frame.image], (-1, 8, 3)), atol=1e-6
        )
    assert all(annotation.source_video == annotation.name.rpartition("/")[0] for annotation in ds.sequence)
    assert len(ds.annotation) == box_count  # in t4, the boxes are outside every camera's view
