"""Crowds and invalid boxes are imported as ignored annotations."""

import shutil

import pytest

from laa3d_devkit import LAA3D
from laa3d_devkit.eval import evaluate_detection
from laa3d_devkit.formats import export_dataset, import_dataset
from tests.scenes import make_box_row, make_dataset, to_results


@pytest.mark.parametrize("format", ["coco", "omni3d"])
@pytest.mark.parametrize("has_sidecar", [True, False])
def test_detection_on_an_imported_crowd_is_no_false_positive(tmp_path, format, has_sidecar):
    rows = [make_box_row(-10, score=0.9, ignored=True), make_box_row(10, score=0.5, ignored=False)]
    labels = [{name: value for name, value in row.items() if name != "score"} for row in rows]
    export_dataset(format, make_dataset(tmp_path / "source", labels), tmp_path / "out")
    if not has_sidecar:
        shutil.rmtree(tmp_path / "out" / "laa3d_sidecar")
    import_dataset(format, tmp_path / "out", tmp_path / "ds")
    ds = LAA3D(tmp_path / "ds")
    sample = ds.get_sample(0)
    assert (sample.ignored.center[:, 0].tolist(), sample.boxes.center[:, 0].tolist()) == ([-10], [10])
    assert evaluate_detection(ds, to_results(rows)).ads == pytest.approx(100, abs=0.01)
