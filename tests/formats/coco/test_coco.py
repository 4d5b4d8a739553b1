import json

import pytest

from laa3d_devkit import LAA3D, LAA3DError
from laa3d_devkit.eval import evaluate_detection
from laa3d_devkit.formats import export_dataset, import_dataset
from tests.formats.conftest import assert_same
from tests.scenes import make_box_row, make_dataset

CAMERA = {"width": 640, "height": 360, "K": [[900, 0, 320], [0, 900, 180], [0, 0, 1]]}
SHAPE = {"category_id": 1, "size": [1, 1, 1], "rotation": [1, 0, 0, 0]}


def save(path, prefix, range_m, **fields):
    """Three images, numbered from 1, with a box each."""
    images = [{"id": i, "file_name": f"{prefix}{i}.jpg", **CAMERA} for i in (1, 2, 3)]
    boxes = [{"image_id": i, "center": [0, 0, range_m + 20 * i], **SHAPE, **fields} for i in (1, 2, 3)]
    path.write_text(json.dumps({"images": images, "annotations": boxes, "categories": [{"id": 1, "name": "MAV"}]}))


def test_results_resolve_frames_with_per_split_ids(tmp_path):
    save(tmp_path / "train.json", "a", 0)
    save(tmp_path / "val.json", "b", 10)
    import_dataset("coco", tmp_path, tmp_path / "ds")
    for split in ("train", "val"):
        ds = LAA3D(tmp_path / "ds", split=split)
        export_dataset("coco", ds, tmp_path / split)
        for results in (tmp_path / f"{split}.json", tmp_path / split):
            assert evaluate_detection(ds, results, format="coco").ads >= 99.9
    with pytest.raises(LAA3DError, match="--split"):
        LAA3D(tmp_path / "ds").read_results(tmp_path / "val.json", "coco")


def test_import_rejects_duplicate_file_name(tmp_path):
    save(tmp_path / "train.json", "", 0)
    save(tmp_path / "val.json", "", 10)
    with pytest.raises(LAA3DError, match=r"val\.json, images\[0\]: file_name is that of .*train\.json"):
        import_dataset("coco", tmp_path, tmp_path / "ds")


def test_import_separates_numbered_splits_and_counts_crowds(tmp_path, caplog):
    for name in ("instances_val2017", "LAA3D_val2"):
        save(tmp_path / f"{name}.json", "a", 0)
    save(tmp_path / "train4.json", "b", 0, iscrowd=1, center=None)
    import_dataset("coco", tmp_path, tmp_path / "ds")
    ds = LAA3D(tmp_path / "ds")
    assert (sorted(ds.splits), len(ds.frame), len(ds.annotation)) == (["train4", "val", "val2"], 6, 3)
    assert "Left out 3 regions without a 3D box that train4.json" in caplog.text


@pytest.mark.parametrize("format", ["coco", "omni3d"])
def test_import_restores_frames_after_subsampling_and_renumbering(flights, format, tmp_path):
    export_dataset(format, flights.select(split="train"), tmp_path / "out")
    (path,) = (tmp_path / "out").glob("*/*train.json")
    document = json.loads(path.read_text())
    images = document["images"][1::2]
    new_id = {image["id"]: number for number, image in enumerate(images)}
    document["images"] = [image | {"id": new_id[image["id"]]} for image in images]
    for name in {"annotations", "annotations_outside_image"} & set(document):
        document[name] = [
            each | {"image_id": new_id[each["image_id"]]} for each in document[name] if each["image_id"] in new_id
        ]
    path.write_text(json.dumps(document))
    import_dataset(format, tmp_path / "out", tmp_path / "back")
    back = LAA3D(tmp_path / "back")
    assert_same(back, flights.select(frame=[f"{image['sequence']}/{image['frame']}" for image in images]))
    assert evaluate_detection(back, path, format=format).ads >= 99.9


def test_category_ids_are_unchanged_by_append(tmp_path):
    save(path := tmp_path / "val.json", "a", 0, category_id=5)
    document = json.loads(path.read_text()) | {"categories": [{"id": 5, "name": "MAV"}]}
    path.write_text(json.dumps(document))
    import_dataset("coco", path, tmp_path / "ds")
    export_dataset(
        "coco", make_dataset(tmp_path / "ds", [make_box_row(category="bird")], append=True), tmp_path / "out"
    )
    categories = json.loads((tmp_path / "out/annotations/val.json").read_text())["categories"]
    assert {each["name"]: each["id"] for each in categories} == {"MAV": 5, "bird": 6}
