"""COCO AP of 2D results, against worked values and pycocotools."""

import json

import numpy as np
import pytest
from typer.testing import CliRunner

from laa3d_devkit import LAA3D, Boxes, Boxes2D, Camera, DatasetWriter, LAA3DError
from laa3d_devkit.cli.app import app
from laa3d_devkit.eval import evaluate_detection2d
from laa3d_devkit.formats import import_dataset

PYCOCOTOOLS_SCRIPT = """
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
ground_truth = COCO(sys.argv[1])
evaluator = COCOeval(ground_truth, ground_truth.loadRes(sys.argv[2]), "bbox")
evaluator.evaluate(), evaluator.accumulate(), evaluator.summarize()
print(json.dumps(evaluator.stats.tolist()))
"""


@pytest.fixture
def ds(tmp_path):
    with DatasetWriter(tmp_path / "ds") as writer:
        boxes = Boxes2D([[90, 45, 110, 55], [0, 0, 10, 10]], category="UAV")
        writer.add_frame("a", 0, boxes, Camera(100, 100, 100, 50, 200, 100))
    return LAA3D(tmp_path / "ds")


def test_evaluate_detection2d_matches_worked_value(ds):
    # A false positive, then a box of IoU 0.72: precision 1/2 at 51 of 101 recall points and 5 of 10 thresholds.
    results = {"a/0": Boxes2D([[50, 50, 60, 60], [0, 0, 10, 7.2]], category="uav", score=[0.9, 0.8])}
    metrics = evaluate_detection2d(ds, results)
    assert (metrics.ap50, metrics.ap75, metrics.ap) == pytest.approx((50 * 51 / 101, 0, 25 * 51 / 101))
    assert metrics.mean["ap_large"] is None


def test_evaluate_detection2d_scores_empty_results_as_zero(ds):
    assert evaluate_detection2d(ds, {}).ap == 0


def test_evaluate_detection2d_projects_3d_results(ds):
    results = {"a/0": Boxes([[0, 0, 11], [0, 0, -11]], [2, 2, 1], [0.5, 0.5, -0.5, 0.5], category="MAV", score=0.9)}
    with pytest.raises(LAA3DError, match=r"no category 'MAV'.*--class-agnostic"):
        evaluate_detection2d(ds, results)
    assert evaluate_detection2d(ds, results, class_agnostic=True).ap == pytest.approx(100 * 51 / 101)


def test_evaluate_detection2d_rejects_normalized_boxes(ds):
    with pytest.raises(LAA3DError, match="normalized"):
        evaluate_detection2d(ds, {"a/0": Boxes2D([[0.1, 0.1, 0.2, 0.2]] * 4, category="UAV")})


def test_detection2d_command_equals_pycocotools(tmp_path, peer):
    rng, annotations, results = np.random.default_rng(0), [], []
    image_ids = rng.permutation(500)[:40].tolist()
    for image_id in image_ids:
        for _ in range(rng.integers(5)):
            xywh = np.r_[rng.uniform(0, 300, 2), np.exp(rng.uniform(2, 5.5, 2))]
            keys = {"image_id": image_id, "category_id": int(rng.choice([2, 5]))}
            details = {"id": len(annotations) + 1, "area": xywh[2] * xywh[3], "iscrowd": int(rng.random() < 0.15)}
            annotations.append(keys | details | {"bbox": xywh.tolist()})
            for _ in range(rng.choice([0, 1, 3, 120], p=[0.1, 0.5, 0.37, 0.03])):
                bbox = xywh + rng.normal(0, 0.1, 4) * np.tile(xywh[2:], 2)
                results.append(keys | {"bbox": bbox.tolist(), "score": round(rng.random(), 1)})
    images = [{"id": id, "file_name": f"{row}.jpg", "width": 640, "height": 640} for row, id in enumerate(image_ids)]
    categories = [{"id": 2, "name": "drone"}, {"id": 5, "name": "bird"}, {"id": 6, "name": "kite"}]
    paths = [tmp_path / "truth.json", tmp_path / "results.json"]
    paths[0].write_text(
        json.dumps({"info": {}, "images": images, "annotations": annotations, "categories": categories})
    )
    paths[1].write_text(json.dumps(results))
    import_dataset("coco", paths[0], tmp_path / "ds")

    output = CliRunner().invoke(
        app, ["eval", "detection2d", str(tmp_path / "ds"), str(paths[1]), "--format", "coco", "--json"]
    )
    expected = 100 * np.array(peer(PYCOCOTOOLS_SCRIPT, *paths))
    assert expected.min() > 0
    np.testing.assert_allclose(list(json.loads(output.stdout).values())[1:13], expected, atol=1e-9)
