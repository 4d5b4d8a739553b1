import numpy as np
import pandas as pd
import pytest
import torch

from laa3d_baselines import Detector, lift
from laa3d_baselines.checkpoint import Checkpoint
from laa3d_baselines.data.catalog import Catalog, CatalogType
from laa3d_baselines.models import build_model
from laa3d_devkit import LAA3D, Boxes2D, Camera, DatasetWriter, LAA3DError, MissingFieldError
from laa3d_devkit.media import write_image
from tests.baselines import zooms
from tests.baselines.inference.test_prediction import command  # noqa: F401

CAMERA = Camera(1000, 1000, 96, 64, 192, 128)
CATALOG = Catalog(
    {"MAV": 100.0, "Helicopter": 300.0},
    (CatalogType("MAV", "quad", (0.4, 0.3, 0.1)), CatalogType("Helicopter", "twin", (12.0, 10.0, 3.0))),
)
# The first two boxes are identical, and each longer side is 20 px, or 0.02 rad.
BOXES_PX = np.array([[86, 59, 106, 69], [86, 59, 106, 69], [100, 40, 110, 60]], float)
LABELS = Boxes2D(BOXES_PX, category=["MAV", "UAV", "Helicopter"], track_id=["7", "8", "9"])


def make_model():
    """Build a model that rejects every crop, favors the helicopter, and corrects neither center nor span."""
    model = build_model(zooms.make_tiny_recipe(), CATALOG, pretrained=False)
    with torch.no_grad():
        model.inspector.regress.bias[0] = -30
        model.inspector.by_class.bias[5] = 10
    return model


def write_dataset(root, camera=CAMERA, labels=LABELS):
    write_image(root / "image.png", np.zeros((128, 192, 3), np.uint8))
    with DatasetWriter(root) as writer:
        writer.add_sequence("s")
        writer.add_frame("s", 0, labels, camera, image="image.png")
        writer.add_frame("s", 1, None, camera, image="image.png")
    return LAA3D(root)


def get_centers(table):
    return np.column_stack([table[axis] for axis in "xyz"])


@pytest.fixture(scope="module")
def detector():
    return Detector(make_model(), (96, 64), "fp32")


@pytest.fixture(scope="module")
def ds(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("lift"))


def test_lift_gives_each_label_one_box_of_its_class(detector, ds):
    table = lift(detector, ds).to_pydict()
    assert table["category"] == ["MAV", "Helicopter", "Helicopter"]
    assert table["category_2d"] == list(LABELS.category)
    assert (table["track_id"], table["score"]) == (["7", "8", "9"], [1, 1, 1])
    assert np.linalg.norm(get_centers(table), axis=1) == pytest.approx([20, 600, 600], rel=1e-3)
    np.testing.assert_allclose(CAMERA.project(get_centers(table)), [[96, 64], [96, 64], [105, 50]], atol=1e-6)


@pytest.mark.parametrize(
    ("options", "range_m", "categories"),
    [({"span_m": 0.18}, 9, ["MAV", "MAV", "Helicopter"]), ({"aircraft_type": "quad"}, 20, ["MAV"] * 3)],
)
def test_lift_uses_known_span_or_type(detector, ds, options, range_m, categories):
    table = lift(detector, ds, **options).to_pydict()
    assert np.linalg.norm(get_centers(table), axis=1) == pytest.approx(range_m, rel=1e-3)
    assert table["category"] == categories


def test_lift_keeps_estimate_within_its_box(ds):
    model = make_model()
    with torch.no_grad():
        model.inspector.regress.bias[2:4] = 10  # the vertical offset and the log span
    table = lift(Detector(model, (96, 64), "fp32"), ds, span_m=1).to_pydict()
    np.testing.assert_allclose(CAMERA.project(get_centers(table)), [[96, 69], [96, 69], [105, 60]], atol=0.05)
    assert np.linalg.norm(get_centers(table), axis=1) == pytest.approx(1 / (4 * 0.02), rel=1e-3)


def test_cli_lifts_results_and_keeps_scores(command, ds, tmp_path):  # noqa: F811
    recipe = zooms.make_tiny_recipe()
    Checkpoint(recipe.to_flat(), CATALOG.to_data(), make_model().state_dict(), 0, None).save(tmp_path / "model.pt")
    results = pd.DataFrame(np.tile(BOXES_PX, (23, 1)), columns=["x1", "y1", "x2", "y2"])
    results = results.assign(sequence="s", frame=1, category="drone", score=np.arange(69) / 100, track_id=range(69))
    results.to_csv(tmp_path / "2d.csv", index=False)
    command("lift", tmp_path / "model.pt", ds.root, tmp_path / "2d.csv", "--span-m", 0.5, "--out", tmp_path / "3d.csv")
    lifted, columns = pd.read_csv(tmp_path / "3d.csv"), ["sequence", "frame", "score", "track_id"]
    pd.testing.assert_frame_equal(lifted[columns], results[columns])
    assert np.linalg.norm(get_centers(lifted), axis=1) == pytest.approx(25, rel=1e-3)


def test_lift_accepts_3d_labels(detector, toy):
    assert len(lift(detector, toy, split="val")) == len(toy.select(split="val").annotation)


def test_lift_rejects_missing_inputs(detector, ds, run, tmp_path):
    with pytest.raises(LAA3DError, match="requires a ZoomLAA checkpoint"):
        lift(run, ds)
    with pytest.raises(LAA3DError, match="has no labels"):
        lift(detector, ds.select(frame=1))
    with pytest.raises(MissingFieldError, match="no intrinsics"):
        lift(detector, write_dataset(tmp_path, camera=None))
