import json
import shutil

import numpy as np
import pytest

from laa3d_baselines import Detector, export_onnx, train
from laa3d_devkit import Camera
from laa3d_devkit.errors import LAA3DError
from laa3d_devkit.geometry import angle_between_deg
from tests.baselines import toys, zooms

pytest.importorskip("onnxruntime")

# Export time grows with the number of layers.
SMALL = {"model.backbone": "test_resnet", "data.val_split": "none"}


@pytest.fixture(scope="module", params=["monolaa", "zoomlaa"])
def exported(request, toy, tmp_path_factory):
    """A run and its export."""
    directory = tmp_path_factory.mktemp("export")
    recipe = (
        toys.make_tiny_recipe(SMALL)
        if request.param == "monolaa"
        else zooms.make_tiny_recipe(SMALL | {"model.finder": "test_resnet"})
    )
    toys.perturb_checkpoint(train(recipe, toy, directory / "run").folder / "last.pt")
    export_onnx(directory / "run", directory / "onnx")
    return directory


@pytest.mark.parametrize("size", [(192, 128), (100, 300)])
def test_onnx_export_matches_pytorch_boxes(exported, size):
    camera = Camera(400, 410, 70, 60, *size)
    image = np.random.default_rng(0).integers(0, 255, (size[1], size[0], 3), np.uint8)
    expected, actual = (Detector.load(exported / name, "cpu", "fp32")(image, camera, 0) for name in ("run", "onnx"))
    assert len(actual) == len(expected) > 0
    expected, actual = (boxes[np.argsort(boxes.center[:, 0])] for boxes in (expected, actual))
    assert list(actual.category) == list(expected.category)
    assert np.array_equal(actual.aircraft_type, expected.aircraft_type)
    for field in ("center", "size", "score", *(() if expected.range_std_m is None else ["range_std_m"])):
        np.testing.assert_allclose(getattr(actual, field), getattr(expected, field), rtol=1e-3, atol=1e-3)
    assert angle_between_deg(actual.rotation, expected.rotation).max() < 0.1


def test_export_onnx_does_not_overwrite_without_force(exported):
    with pytest.raises(LAA3DError, match="exists already"):
        export_onnx(exported / "run", exported / "onnx")
    with pytest.raises(LAA3DError, match="is a run directory"):
        export_onnx(exported / "run", exported / "run")


def test_load_reports_corrupt_or_newer_export(exported, tmp_path):
    directory = shutil.copytree(exported / "onnx", tmp_path / "copy")
    graph = min(directory.glob("*.onnx"))
    graph.write_bytes(graph.read_bytes()[:999])
    with pytest.raises(LAA3DError, match=f"{graph.name} is missing or corrupt"):
        Detector.load(directory)
    metadata_path = directory / "detector.json"
    metadata_path.write_text(json.dumps(json.loads(metadata_path.read_text()) | {"format_version": 2}))
    with pytest.raises(LAA3DError, match="format version 2"):
        Detector.load(directory)
