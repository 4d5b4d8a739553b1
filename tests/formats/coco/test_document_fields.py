import json
import shutil

import numpy as np
import pytest

from laa3d_devkit import LAA3D, Boxes, Camera, DatasetWriter, LAA3DError
from laa3d_devkit.formats import export_dataset, import_dataset
from tests.formats.coco.test_coco import save

DISTORTION = (-0.2, 0.1, 0.001, -0.002, 0.03)


def import_coco(source, root):
    import_dataset("coco", source, root)
    return LAA3D(root)


def set_image_fields(path, **fields):
    document = json.loads(path.read_text())
    document["images"][0].update(fields)
    path.write_text(json.dumps(document))


@pytest.fixture
def dataset(tmp_path):
    with DatasetWriter(tmp_path / "ds") as writer:
        for number, distortion in enumerate([DISTORTION, None]):
            boxes = Boxes([[1, 1, 9]], (1, 2, 3), [1, 0, 0, 0], category="MAV", track_id="7", aircraft_type="quad")
            camera = Camera(900, 910, 320, 240, 640, 480, distortion, skew=0.5)
            writer.add_frame("a", number, boxes, camera, split="val", visibility=0.25)
    return LAA3D(tmp_path / "ds")


@pytest.mark.parametrize("format", ["coco", "omni3d"])
def test_import_reads_the_written_fields_without_a_sidecar(dataset, format, tmp_path):
    export_dataset(format, dataset, tmp_path / "out")
    shutil.rmtree(tmp_path / "out/laa3d_sidecar")
    import_dataset(format, tmp_path / "out", tmp_path / "back")
    imported = LAA3D(tmp_path / "back")
    assert [frame.token for frame in imported.frame] == ["a/0", "a/1"]
    np.testing.assert_allclose(imported.frame[0].camera.K, [[900, 0.5, 320], [0, 910, 240], [0, 0, 1]])
    assert (imported.annotation[0].track_id, imported.annotation[0].aircraft_type) == ("7", "quad")
    if format == "coco":
        assert [frame.camera.distortion for frame in imported.frame] == [DISTORTION, None]
    else:
        assert imported.annotation[0].visibility == 0.25


@pytest.mark.parametrize(("edited", "expected"), [([0.3, 0, 0, 0], (0.3, 0, 0, 0, 0)), ([0] * 8, None)])
def test_edited_distortion_overrides_the_sidecar(dataset, edited, expected, tmp_path):
    export_dataset("coco", dataset, tmp_path / "out")
    set_image_fields(tmp_path / "out/annotations/val.json", distortion=edited)
    assert import_coco(tmp_path / "out", tmp_path / "back").frame[0].camera.distortion == expected


@pytest.mark.parametrize("distortion", [[0.1], [0.1, 0, 0, 0, 0, 0.2, 0, 0], [float("nan"), 0, 0, 0]])
def test_import_rejects_an_unsupported_lens_model(distortion, tmp_path):
    save(path := tmp_path / "val.json", "a", 0)
    set_image_fields(path, distortion=distortion)
    with pytest.raises(LAA3DError, match=r"val\.json, images\[0\]: distortion"):
        import_coco(path, tmp_path / "ds")


@pytest.mark.parametrize("category", [{"id": 1, "name": "bird"}, {"id": 2, "name": "MAV"}])
def test_import_rejects_conflicting_category_ids(category, tmp_path):
    save(tmp_path / "train.json", "a", 0)
    save(path := tmp_path / "val.json", "b", 0, category_id=category["id"])
    path.write_text(json.dumps(json.loads(path.read_text()) | {"categories": [category]}))
    with pytest.raises(LAA3DError, match=rf"val\.json: the category '{category['name']}' has the id"):
        import_coco(tmp_path, tmp_path / "ds")


def test_results_reject_bbox_cam3d_whose_convention_is_undecidable(dataset, tmp_path):
    result = {"image_id": 0, "category_id": 1, "score": 0.5, "bbox_cam3d": [1, 1, 9, 1, 3, 2, 0.3]}
    (tmp_path / "results.json").write_text(json.dumps([result]))
    with pytest.raises(LAA3DError, match=r"bbox_cam3d has two conventions.*Add bbox"):
        dataset.read_results(tmp_path / "results.json", "coco")


@pytest.mark.parametrize("stem", ["train_val", "LAA3D_train+val", "trainval"])
def test_import_keeps_a_combined_split_out_of_val(stem, tmp_path):
    save(tmp_path / f"{stem}.json", "a", 0)
    assert import_coco(tmp_path, tmp_path / "ds").splits == ["trainval"]


@pytest.mark.parametrize("key", ["confidence", "conf", "scores"])
def test_results_read_an_aliased_score(dataset, key, tmp_path):
    result = {"image_id": 0, "category_id": 1, "center": [1, 1, 9], "size": [1, 2, 3], "rotation": [1, 0, 0, 0]}
    (tmp_path / "results.json").write_text(json.dumps([result | {key: 0.25}]))
    assert dataset.read_results(tmp_path / "results.json", "coco").boxes.score.tolist() == [0.25]


def test_import_reads_track_id_minus_one_as_untracked(tmp_path):
    save(path := tmp_path / "val.json", "a", 0, track_id=-1)
    assert [each.track_id for each in import_coco(path, tmp_path / "ds").annotation] == [None] * 3
