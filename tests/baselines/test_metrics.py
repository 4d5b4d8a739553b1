import copy
import json
import math
import subprocess
import sys

import numpy as np
import pytest
import torch
from torchmetrics import MetricCollection

from laa3d_baselines.data import prediction_to_boxes
from laa3d_baselines.metrics import AircraftDetectionScore
from laa3d_devkit import LAA3DError
from laa3d_devkit.eval import evaluate_detection
from tests.baselines import toys

DISTRIBUTED_SCRIPT = """
import json, sys
import torch
from torch.utils.data import DataLoader, DistributedSampler
from laa3d_baselines.data import DetectionDataset, collate_batch
from laa3d_baselines.metrics import AircraftDetectionScore
from laa3d_devkit import LAA3D

torch.distributed.init_process_group("gloo")
rank, ds, predictions = torch.distributed.get_rank(), LAA3D(sys.argv[1], split="val"), torch.load("predictions.pt")
dataset, metric, received = DetectionDataset(ds), AircraftDetectionScore(ds), []
for batch in DataLoader(dataset, 2, sampler=DistributedSampler(dataset), collate_fn=collate_batch):
    metric.update(batch["token"], [predictions[token] for token in batch["token"]])
    received += batch["token"]
padded, full_ads = metric.compute(), metric.compute_metrics().ads
metric.reset()
if rank == 1:
    metric.update(list(predictions), list(predictions.values()))
with open(f"{rank}.json", "w") as file:
    output = {"received": received, "padded": padded, "full_ads": full_ads, "one_rank": metric.compute()}
    json.dump(output, file, default=float)
torch.distributed.destroy_process_group()
"""


@pytest.fixture(scope="module")
def val(toy):
    return toy.select(split="val")


@pytest.fixture
def predictions(val):
    """The ground truth with noise, and no boxes for the second frame."""
    rng, predictions = np.random.default_rng(0), {}
    for index, sample in enumerate(val):
        boxes = sample.boxes[: 0 if index == 1 else None]
        columns = {name: getattr(boxes, name) for name in ("center", "size", "rotation")}
        columns = {name: values * rng.normal(1, 0.03, values.shape) for name, values in columns.items()}
        columns["score"] = rng.random(len(boxes))
        columns["label"] = np.array([val.categories.index(name) for name in boxes.category], int)
        predictions[sample.token] = {name: torch.tensor(values) for name, values in columns.items()}
    return predictions


def evaluate_as_table(ds, predictions):
    """Score `predictions` through the box table, without the metric's conversion."""
    names = ("x", "y", "z", "length", "width", "height", "qw", "qx", "qy", "qz", "score")
    records = [
        {"token": token, "category": label, **dict(zip(names, [*center, *size, *rotation, score], strict=True))}
        for token, prediction in predictions.items()
        for center, size, rotation, score, label in zip(*(v.tolist() for v in prediction.values()), strict=True)
    ]
    return evaluate_detection(ds, records)


def compute_scores(ds, predictions, **options):
    metric = AircraftDetectionScore(ds, **options)
    metric.update(list(predictions), list(predictions.values()))
    return {name: value.item() for name, value in metric.compute().items()}


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16])
def test_compute_equals_evaluate_detection(val, predictions, dtype):
    for prediction in predictions.values():
        prediction |= {name: values.to(dtype).requires_grad_() for name, values in prediction.items()}
    scores, expected = compute_scores(val, predictions), evaluate_as_table(val, predictions)
    assert 0 < expected.ads < 100
    for name in ("ads", "map", "mdr", "mate_m", "maoe_deg", "mase_m"):
        assert scores[name] == pytest.approx(getattr(expected, name))
    assert scores["MAV/ap"] == pytest.approx(expected.classes["MAV"].ap)
    assert scores["coverage"] == 1


def test_update_accepts_boxes_and_none(val, predictions):
    boxes = {
        token: prediction_to_boxes(prediction, val.categories) or None for token, prediction in predictions.items()
    }
    assert compute_scores(val, boxes) == pytest.approx(compute_scores(val, predictions), nan_ok=True)


def test_update_maps_labels_through_categories(val, predictions):
    relabeled = {token: prediction | {"label": 3 - prediction["label"]} for token, prediction in predictions.items()}
    scores = compute_scores(val, relabeled, categories=["bird", *reversed(val.categories)])
    assert scores == pytest.approx(compute_scores(val, predictions), nan_ok=True)


def test_update_keeps_last_prediction_of_repeated_frame(val, predictions):
    metric, tokens = AircraftDetectionScore(val), list(predictions)
    metric.update(tokens, [predictions[tokens[0]]] * len(tokens))
    metric.update(tokens * 2, [*predictions.values()] * 2)
    assert metric.compute()["ads"].item() == pytest.approx(evaluate_as_table(val, predictions).ads)


def test_forward_scores_batch_and_accumulates(val, predictions):
    metrics, tokens = copy.deepcopy(MetricCollection(AircraftDetectionScore(val), prefix="val/")).half(), [*predictions]
    for batch_tokens in (tokens[:2], tokens[2:]):
        batch = {token: predictions[token] for token in batch_tokens}
        scores = metrics(batch_tokens, list(batch.values()))
        assert scores["val/ads"].item() == pytest.approx(evaluate_as_table(val.select(frame=batch_tokens), batch).ads)
        assert scores["val/coverage"].item() == pytest.approx(len(batch) / 5)
    assert metrics.compute()["val/ads"].item() == pytest.approx(evaluate_as_table(val, predictions).ads)


def test_compute_returns_nan_if_received_frames_have_no_ground_truth(tmp_path):
    frames = list(toys.generate_frames(["val"] * 3))
    frames[0]["boxes"], frames[1]["boxes"] = frames[0]["boxes"][:0], None
    ds = toys.write_dataset(tmp_path, frames)
    complete_scores = compute_scores(ds, {"s/0": None, "s/1": None, "s/2": None})
    assert (complete_scores["ads"], complete_scores["coverage"]) == (0, 1)
    for tokens, coverage in ((["s/0"], 0.5), (["s/1"], 0), ([], 0)):
        scores = compute_scores(ds, dict.fromkeys(tokens))
        assert scores.keys() == complete_scores.keys()
        assert scores.pop("coverage") == coverage
        assert all(map(math.isnan, scores.values()))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"center": torch.ones(3, 2)}, r"center must have the shape \(M, 3\), not \(3, 2\)"),
        ({"rotation": torch.ones(3, 3, 3)}, r"rotation must have the shape \(3, 4\)"),
        ({"score": torch.ones(3, 1)}, r"score must have the shape \(3,\)"),
        ({"score": torch.tensor([1, math.nan, 1])}, r"score\[1\] is nan"),
        ({"rotation": torch.full((3, 4), math.nan)}, r"rotation\[0\] is \[nan"),
        ({"size": -torch.ones(3, 3)}, "size positive"),
        ({"label": torch.tensor([0, 1, 3])}, r"label\[2\] is 3, but a label is an index from 0 to 2"),
        ({"label": torch.tensor([-1, 1, 2])}, r"label\[0\] is -1"),
        ({"label": torch.tensor([0.5, 1, 2])}, r"label\[0\] is 0.5"),
        ({"label": ["MAV"] * 3}, "label must be a tensor or an array of numbers"),
        ({"score": None}, "lacks score"),
    ],
)
def test_update_rejects_invalid_prediction(val, predictions, changes, message):
    prediction = {name: values for name, values in (predictions["s/6"] | changes).items() if values is not None}
    with pytest.raises(LAA3DError, match=f"The prediction for s/6: .*{message}"):
        compute_scores(val, {"s/6": prediction})


def test_update_rejects_invalid_batch(val, predictions):
    metric, prediction = AircraftDetectionScore(val), predictions["s/6"]
    for arguments, message in (
        ((["s/6", "s/7"], [prediction]), "tokens has 2 items, but predictions has 1"),
        (("s/6", [prediction]), "tokens must be a list"),
        ((["s/6"], prediction), "predictions must be a list"),
        ((["s/0"], [prediction]), "not in this selection"),
        ((["s/6"], [val["s/6"].boxes.replace(category="MAW")]), "does not include 'MAW'"),
        ((["s/6"], [val["s/6"].boxes[[0] * 501]]), "has 501 boxes"),
    ):
        with pytest.raises(LAA3DError, match=message):
            metric.update(*arguments)


def test_compute_is_equal_on_one_process_and_two_with_padding_sampler(val, predictions, tmp_path):
    torch.save(predictions, tmp_path / "predictions.pt")
    (tmp_path / "validate.py").write_text(DISTRIBUTED_SCRIPT)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    subprocess.run([*launcher, "--nproc-per-node=2", "validate.py", val.root], cwd=tmp_path, check=True, timeout=300)
    outputs = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1)]
    assert sum(len(output["received"]) for output in outputs) == len(val) + 1
    expected = pytest.approx(compute_scores(val, predictions), rel=0, abs=0, nan_ok=True)
    for output in outputs:
        assert output["padded"] == expected
        assert output["one_rank"] == expected
        assert output["full_ads"] == evaluate_as_table(val, predictions).ads
