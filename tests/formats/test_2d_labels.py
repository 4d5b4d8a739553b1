"""Import, query and export datasets that have only 2D boxes, and read 2D results."""

import json

import numpy as np
import pytest
from typer.testing import CliRunner

from laa3d_devkit import LAA3D, Boxes, Boxes2D, Camera, DatasetWriter, LAA3DError, MissingFieldError, merge_datasets
from laa3d_devkit.cli.app import app
from laa3d_devkit.eval import evaluate_detection, evaluate_forecast, evaluate_pose, evaluate_tracking
from laa3d_devkit.formats import export_dataset, import_dataset
from laa3d_devkit.media import write_image

BOX2D = [[20, 10, 60, 30], [100, 50, 110, 80]]


def write_files(root, contents):
    for name, content in contents.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            write_image(root / name, np.zeros((100, 200, 3), np.uint8))
        else:
            (root / name).write_text(content)
    return root


def import_files(tmp_path, format, contents, source="", **options):
    import_dataset(format, write_files(tmp_path / "source", contents) / source, tmp_path / "imported", **options)
    return LAA3D(tmp_path / "imported")


def list_boxes(ds):
    return sorted((box.category, *np.round(box.box2d, 2)) for box in ds.annotation)


@pytest.fixture
def ds(tmp_path):
    write_files(tmp_path, {f"frames/{number:03d}.jpg": None for number in range(3)})
    with DatasetWriter(tmp_path / "ds", image_root=tmp_path) as writer:
        for number in range(3):
            boxes = Boxes2D(np.add(BOX2D, number), category=["bird", "drone"], track_id=[1, 2]) if number < 2 else []
            writer.add_frame("clip", number, boxes, image=f"frames/{number:03d}.jpg", image_size=(200, 100))
    return LAA3D(tmp_path / "ds")


def test_dataset_returns_2d_boxes_without_position(ds):
    assert ds.is_2d and ds.check().findings == ()
    assert ds.get_sample(0).boxes2d.box2d.tolist() == BOX2D
    assert ds.annotation[0].center is None and ds.annotation[0].size is None
    assert ds.to_pandas()["x"].isna().all() and ds.annotation.to_pandas()["range_m"].isna().all()
    sample = ds.select(category="drone").get_sample(0)
    assert (list(sample.boxes2d.category), list(sample.ignored2d.category)) == (["drone"], ["bird"])
    assert [box.category for box in ds.select(size_px=(35, None)).annotation] == ["bird", "bird"]


@pytest.mark.parametrize(
    "operation",
    [
        lambda ds, _: ds.get_sample(0).boxes,
        lambda ds, _: ds.annotation[0].box,
        lambda ds, _: ds.select(range_m=(0, 100)),
        lambda ds, _: ds.get_trajectory(ds.instance[0], frame_rate_hz=10),
        lambda ds, _: evaluate_detection(ds, {}),
        lambda ds, _: evaluate_tracking(ds, {}),
        lambda ds, _: evaluate_pose(ds, {}),
        lambda ds, _: evaluate_forecast(ds, np.zeros((0, 10, 3))),
        lambda ds, path: export_dataset("kitti", ds, path / "kitti"),
    ],
)
def test_3d_operation_raises_on_2d_dataset(ds, tmp_path, operation):
    with pytest.raises(MissingFieldError, match=r"only (a )?2D box"):
        operation(ds, tmp_path)


@pytest.mark.parametrize("format", ["table", "coco", "yolo", "mot"])
def test_export_round_trips_2d_boxes(ds, tmp_path, format):
    export_dataset(format, ds, tmp_path / "export")
    import_dataset(format, tmp_path / "export", tmp_path / "copy")
    copy = LAA3D(tmp_path / "copy")
    assert copy.is_2d and list_boxes(copy) == list_boxes(ds)
    assert len(copy.frame) == 3 and copy.check().findings == ()
    assert len(copy.instance) == (0 if format == "yolo" else 2)


def test_save_and_merge_keep_2d_boxes(ds, tmp_path):
    other = import_files(tmp_path, "yolo", {"classes.txt": "kite", "a.jpg": None, "a.txt": "0 .5 .5 .1 .2"})
    ds.select(number=0).save(tmp_path / "saved")
    merge_datasets([tmp_path / "saved", other.root], tmp_path / "merged")
    assert list_boxes(LAA3D(tmp_path / "merged")) == [
        ("bird", *BOX2D[0]),
        ("drone", *BOX2D[1]),
        ("kite", 90, 40, 110, 60),
    ]


def test_split_balances_2d_dataset(tmp_path):
    files = {f"{index}.jpg": None for index in range(10)} | {f"{index}.txt": "0 .5 .5 .1 .2" for index in range(10)}
    root = import_files(tmp_path, "yolo", files | {"classes.txt": "drone"}).root
    assert CliRunner().invoke(app, ["split", str(root)]).exit_code == 0
    ds = LAA3D(root)
    assert len(ds.splits) > 1 and sum(len(ds.select(split=name).annotation) for name in ds.splits) == 10


def test_writer_rejects_3d_boxes_in_2d_dataset(ds):
    with pytest.raises(LAA3DError, match="3D boxes throughout"), DatasetWriter(ds.root, append=True) as writer:
        writer.add_frame("other", 0, Boxes([0, 0, 9], [1, 1, 1], category="bird"))


def test_yolo_import_reads_roboflow_layout(tmp_path):
    ds = import_files(
        tmp_path,
        "yolo",
        {
            "data.yaml": "train: ../train/images\nval: ../valid/images\ntest: ../test/images\nnames: {0: no, 1: drone}",
            "train/images/a.jpg": None,
            "train/labels/a.txt": "\ufeff1 0.2 0.2 0.2 0.2\r\n0 0.1 0.1 0.5 0.3 0.3 0.9\r\n",
            "train/images/background.jpg": None,
            "valid/images/b.jpg": None,
        },
        hfov_deg=90,
    )
    assert list_boxes(ds) == [("drone", 20, 10, 60, 30), ("no", 20, 10, 100, 90)]
    assert [(frame.labelled, frame.splits) for frame in ds.frame] == [
        (True, ("train",)),
        (False, ("val",)),
        (True, ("train",)),
    ]
    assert ds.frame[0].fx == pytest.approx(100)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("0 40 20 10 10", "divided by the image's width"),
        ("3 .5 .5 .1 .1", "class is 3"),
        ("0 .5 .5 .1 .1 .9", "it has 6 values"),
        ("0 .5 .5 0 .1", "x1 < x2"),
        ("0 .5 .5 .1 .1\n0 .5 .5 .1 .1", "duplicate"),
    ],
)
def test_yolo_import_names_invalid_line(tmp_path, line, message):
    with pytest.raises(LAA3DError, match=rf"a\.txt, line \d.*{message}"):
        import_files(tmp_path, "yolo", {"classes.txt": "drone", "images/a.jpg": None, "labels/a.txt": line})


def test_coco_import_ignores_crowds_and_finds_split_directory(tmp_path):
    annotations = [{"image_id": 7, "category_id": 3, "bbox": [20, 10, 40, 20], "iscrowd": flag} for flag in (0, 1)]
    annotations[1]["bbox"] = [0, 0, 9, 9]
    content = {"images": [{"id": 7, "file_name": "a.jpg"}], "categories": [{"id": 3, "name": "drone"}]}
    files = {"annotations/instances_val2017.json": json.dumps(content | {"annotations": annotations})}
    sample = import_files(tmp_path, "coco", files | {"val2017/a.jpg": None}).get_sample(0)
    assert (sample.boxes2d.box2d.tolist(), sample.ignored2d.box2d.tolist()) == ([BOX2D[0]], [[0, 0, 9, 9]])
    assert sample.image.shape == (100, 200, 3) and sample.image_size == (200, 100)


def test_mot_import_counts_frames_and_pixels_from_zero(tmp_path):
    files = {
        "train/flight/seqinfo.ini": "[Sequence]\nframeRate=25\nseqLength=3\nimWidth=200\nimHeight=100\n",
        "train/flight/gt/gt.txt": "2,5,21,11,40,20,1,1,0.5\n2,6,1,1,9,9,0,8,1\n",
    }
    ds = import_files(tmp_path, "mot", files)
    (box,) = ds.annotation
    assert (box.frame, box.track_id, box.visibility, box.box2d.tolist()) == ("flight/1", "5", 0.5, BOX2D[0])
    assert (len(ds.frame), ds.splits, ds.sequence[0].frame_rate_hz) == (3, ["train"], 25)


PREDICTION = {"category_id": 2, "bbox": [20, 10, 40, 20], "score": 0.5}


@pytest.mark.parametrize(
    ("format", "name", "content"),
    [
        ("table", "results.csv", "sequence,frame,category,x1,y1,x2,y2,conf\nclip,1,DRONE,20,10,60,30,0.5"),
        ("coco", "results.json", json.dumps([PREDICTION | {"image_id": 1}])),
        ("mot", "drone/clip.txt", "2,4,21,11,40,20,0.5,-1,-1,-1"),
        ("yolo", "labels/001.txt", "1 .2 .2 .2 .2 .5"),
        ("yolo", "labels/clip_000001.txt", "1 .2 .2 .2 .2 .5 4"),
        ("yolo", "predictions.json", json.dumps([PREDICTION | {"image_id": 1}])),
        ("yolo", "predictions.json", json.dumps([PREDICTION | {"image_id": "clip_000001"}])),
    ],
)
def test_read_results2d_gives_same_box_in_each_format(ds, tmp_path, format, name, content):
    run_directory = write_files(tmp_path / "run", {name: content})
    source = run_directory / name if format in ("table", "coco") else run_directory
    boxes = ds.read_results2d(source, format).in_frame("clip/1")
    assert (list(boxes.category), list(boxes.score)) == (["drone"], [0.5])
    np.testing.assert_allclose(boxes.box2d, BOX2D[:1])
    with pytest.raises(MissingFieldError, match="2D alone"):
        ds.read_results(source, format)


@pytest.mark.parametrize(
    ("format", "name", "content", "message"),
    [
        ("yolo", "predictions.json", json.dumps([PREDICTION | {"image_id": 1, "category_id": 1}]), "from 0 or from 1"),
        ("yolo", "other.txt", "1 .2 .2 .2 .2 .5", "no frame has an image named 'other'"),
        ("mot", "clip.txt", "2,4,21,11,40,20,0.5", "name no class"),
        ("table", "results.csv", "frame,category,x1,y1,x2,y2\n1,drone,20,10,5,30", "line 2.*x1 <= x2"),
    ],
)
def test_read_results2d_rejects_ambiguous_input(ds, tmp_path, format, name, content, message):
    with pytest.raises(LAA3DError, match=message):
        ds.read_results2d(write_files(tmp_path / "run", {name: content}) / name, format)


def test_sample_projects_3d_boxes_without_labeled_2d_box(tmp_path):
    with DatasetWriter(tmp_path) as writer:
        writer.add_frame("a", 0, Boxes([0, 0, 11], [2, 2, 1], category="MAV"), Camera(100, 100, 100, 50, 200, 100))
    np.testing.assert_allclose(LAA3D(tmp_path).get_sample(0).boxes2d.box2d, [[90, 45, 110, 55]])
