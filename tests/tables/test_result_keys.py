"""Results that identify frames by token and classes by index, and the sequence protocol of a dataset."""

import pandas as pd
import pytest

from laa3d_devkit import LAA3D, Boxes, Camera, DatasetWriter, LAA3DError
from laa3d_devkit.eval import evaluate_detection

GEOMETRY = {"x": 0, "y": 0, "z": 30, "length": 1, "width": 1, "height": 1, "qw": 1, "qx": 0, "qy": 0, "qz": 0}


def write_dataset(root, categories):
    with DatasetWriter(root) as writer:
        writer.add_sequence("site/a")
        for number, category in enumerate(categories, 5):
            boxes = Boxes([0, 0, 30], [1, 1, 1], [1, 0, 0, 0], category=category)
            writer.add_frame("site/a", number, boxes=boxes, camera=Camera.from_fov(640, 480, hfov_deg=60))
    return LAA3D(root)


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("keys"), ["MAV", "eVTOL"])


@pytest.mark.parametrize("index_type", [int, float, str])
@pytest.mark.parametrize("as_csv", [False, True])
def test_evaluate_detection_accepts_tokens_and_class_indices(dataset, tmp_path, index_type, as_csv):
    indices = [index_type(dataset.categories.index(name)) for name in ("eVTOL", "MAV")]
    table = pd.DataFrame({"token": ["site/a/6", "site/a/5"], "category": indices, **GEOMETRY})
    table.to_csv(tmp_path / "results.csv", index=False)
    assert evaluate_detection(dataset, tmp_path / "results.csv" if as_csv else table).ads == pytest.approx(100)
    assert evaluate_detection(dataset, table.assign(category=indices[::-1])).map == 0


def test_read_results_treats_integers_as_names_if_dataset_has_numeric_class(tmp_path):
    dataset = write_dataset(tmp_path, ["1", "2"])
    assert dataset.read_results([{"token": "site/a/5", "category": 1, **GEOMETRY}]).category_names == ["1"]


@pytest.mark.parametrize(
    ("token", "category", "message"),
    [
        ("site/a/5", 3, "category is 3, but a class index counts from 0: 0 for MAV"),
        ("site/a/5", -1, "category is -1"),
        ("site/a/9", 0, "no frame 'site/a/9'"),
        ("", 0, "token is empty"),
    ],
)
def test_read_results_rejects_unknown_token_or_class_index(dataset, token, category, message):
    with pytest.raises(LAA3DError, match=message):
        dataset.read_results([{"token": token, "category": category, **GEOMETRY}])


def test_dataset_is_sequence_of_selected_samples(dataset):
    selected = dataset.select(frame=["site/a/6"])
    assert (len(dataset), len(selected)) == (2, 1)
    assert [sample.token for sample in dataset] == ["site/a/5", "site/a/6"]
    assert selected[0].token == dataset[-1].token == dataset["site/a/6"].token == "site/a/6"
    with pytest.raises(IndexError):
        selected[1]
    with pytest.raises(LAA3DError, match="not a slice"):
        dataset[:1]
