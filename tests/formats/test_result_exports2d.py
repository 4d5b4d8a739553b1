import pytest

from laa3d_devkit import LAA3DError, export_results
from laa3d_devkit.eval import evaluate_detection2d
from laa3d_devkit.sim import simulate, simulated_results


@pytest.fixture(scope="module")
def ds(tmp_path_factory):
    splits = [{"name": name, "sequences": 3, "frames": 4} for name in ("train", "val")]
    return simulate(tmp_path_factory.mktemp("ds"), splits=splits, images=False).select(split="val")


@pytest.mark.parametrize(("format", "name"), [("table", "a.csv"), ("coco", "a.json"), ("yolo", "a"), ("mot", "a")])
def test_export_results_keeps_2d_scores(ds, tmp_path, format, name):
    results = ds.read_results2d(simulated_results(ds))
    expected = evaluate_detection2d(ds, results).to_dict()
    export_results(format, ds, results, tmp_path / name)
    actual = evaluate_detection2d(ds, tmp_path / name, format=format).to_dict()
    assert 5 < expected["ap"] < 100
    assert actual["classes"] == expected["classes"]
    with pytest.raises(LAA3DError, match="--force"):
        export_results(format, ds, results, tmp_path / name)


def test_export_results_projects_3d_results_for_mot(ds, tmp_path):
    results = simulated_results(ds)
    export_results("mot", ds, results, tmp_path / "mot")
    assert evaluate_detection2d(ds, tmp_path / "mot", format="mot").ap == evaluate_detection2d(ds, results).ap


def test_export_results_rejects_2d_results_in_a_3d_format(ds, tmp_path):
    with pytest.raises(LAA3DError, match="kitti needs 3D results"):
        export_results("kitti", ds, ds.read_results2d(simulated_results(ds)), tmp_path / "kitti")
