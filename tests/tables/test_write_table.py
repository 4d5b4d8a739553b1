"""`write_table` takes every form of results that can be scored."""

import numpy as np
import pytest

from laa3d_devkit import LAA3DError
from laa3d_devkit.eval import evaluate_detection, evaluate_tracking
from laa3d_devkit.tables.table_files import write_table
from tests.scenes import make_box_row, make_dataset, make_empty_frame

TRUTHS = [make_box_row(n, frame=n, sequence="007", track_id=1, aircraft_type="quad") for n in range(3)]


@pytest.fixture(scope="module")
def ds(tmp_path_factory):
    return make_dataset(tmp_path_factory.mktemp("dataset"), [*TRUTHS, make_empty_frame(3, "007")])


@pytest.mark.parametrize("suffix", [".csv", ".parquet", ".arrow", ".json", ".jsonl"])
def test_write_table_round_trips_every_results_form(ds, tmp_path, suffix):
    boxes_by_token = {sample.token: sample.boxes for sample in ds.iter_frames()}
    write_table(tmp_path / "source.csv", TRUTHS)
    for results in (
        boxes_by_token,
        {token: list(boxes) for token, boxes in boxes_by_token.items()},
        ds.read_results(TRUTHS),
        [row | {"embedding": np.ones(4), "extra": {"a": 1}, "mask": np.eye(2)} for row in TRUTHS],
        tmp_path / "source.csv",
    ):
        write_table(tmp_path / f"results{suffix}", results, force=True)
        assert evaluate_tracking(ds, tmp_path / f"results{suffix}").hota == 100
        assert ds.read_results(tmp_path / f"results{suffix}").aircraft_type.to_pylist() == ["quad"] * 3
    for results in ({}, [], {"007/0": []}, ds.read_results({})):
        write_table(tmp_path / f"empty{suffix}", results, force=True)
        assert evaluate_detection(ds, tmp_path / f"empty{suffix}").ads == 0


def test_write_table_rejects_values_without_table_form(ds, tmp_path):
    with pytest.raises(LAA3DError, match="007/1 are a NoneType"):
        write_table(tmp_path / "results.csv", {"007/0": ds.get_boxes("007/0"), "007/1": None})
    with pytest.raises(LAA3DError, match="to_table"):
        write_table(tmp_path / "results.csv", np.zeros((2, 10, 3)))
    assert not list(tmp_path.iterdir())
