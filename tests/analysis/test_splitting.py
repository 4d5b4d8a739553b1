import itertools
import json

import numpy as np
import pytest
from typer.testing import CliRunner

from laa3d_devkit import LAA3D, Boxes, DatasetWriter
from laa3d_devkit.analysis import split_balance, split_dataset
from laa3d_devkit.analysis.partition import partition
from laa3d_devkit.cli.app import app
from laa3d_devkit.errors import LAA3DError
from tests.analysis.datasets import make_dataset, split_interleaved


@pytest.mark.parametrize("seed", range(3))
def test_partition_matches_exhaustive_search(seed):
    rng, shares = np.random.default_rng(seed), np.array([0.6, 0.25, 0.15])
    vectors = rng.exponential(size=(8, 4))

    def compute_costs(assignments):
        sums = np.eye(3)[assignments].swapaxes(-1, -2) @ vectors
        return ((sums - shares[:, None] * vectors.sum(axis=0)) ** 2 / shares[:, None]).sum(axis=(-1, -2))

    all_assignments = np.array(
        [assignment for assignment in itertools.product(range(3), repeat=8) if len(set(assignment)) == 3]
    )
    assert compute_costs(partition(vectors, shares, rng)) == pytest.approx(compute_costs(all_assignments).min())


def test_partition_leaves_no_group_empty():
    groups = partition(np.ones((3, 1)), np.array([0.98, 0.01, 0.01]), np.random.default_rng(0))
    assert sorted(groups) == [0, 1, 2]


@pytest.mark.parametrize(("sequences", "max_length", "max_gap"), [(185, 20, 0.04), (5000, 1, 0.015)])
def test_split_dataset_balances_entire_sequences(tmp_path, sequences, max_length, max_gap):
    before = make_dataset(tmp_path, sequences, max_length)
    new, ds = split_dataset(tmp_path), LAA3D(tmp_path)
    assert ds.to_arrow().drop_columns("split").equals(before.to_arrow())
    assert sorted(itertools.chain(*new.sequences.values())) == [sequence_record.name for sequence_record in ds.sequence]
    all_rows = ds.to_pandas().dropna(subset="category")
    for name, share in (("train", 0.6), ("val", 0.2), ("test", 0.2)):
        selection, split_rows = ds.select(split=name), all_rows[all_rows.split == name]
        assert [sequence_record.name for sequence_record in selection.sequence] == new.sequences[name]
        assert len(selection.frame) / len(ds.frame) == pytest.approx(share, abs=0.005)
        classes = split_rows.category.value_counts(normalize=True) - all_rows.category.value_counts(normalize=True)
        assert new.balance.gaps["category"][name] == pytest.approx(100 * classes.abs().max())
        for column in ("z", "length"):
            deciles = all_rows[column].quantile(np.arange(1, 10) / 10)
            assert (
                max(abs((split_rows[column] < cut).mean() - (all_rows[column] < cut).mean()) for cut in deciles)
                < max_gap
            )
    assert new.balance.worst_gap < 100 * max_gap
    assert not new.balance.warnings


def test_split_dataset_dry_run_is_seeded_and_stores_nothing(tmp_path):
    make_dataset(tmp_path, 200, 3, minimal=True)
    first, again, other = (split_dataset(tmp_path, seed=seed, dry_run=True) for seed in (1, 1, 2))
    assert first.sequences == again.sequences != other.sequences
    assert not LAA3D(tmp_path).splits
    assert "not balanced: background" in repr(first)


def test_split_balance_matches_worked_example(tmp_path):
    with DatasetWriter(tmp_path) as writer:
        frames = [("a", "MAV", 10, "train"), ("a", "MAV", 20, ["train", "val"]), ("b", "eVTOL", 30, "train")]
        for number, (sequence, category, z, split) in enumerate([*frames, ("c", "MAV", 40, None)]):
            writer.add_frame(sequence, number, Boxes((0, 0, z), (1, 1, 1), category=category), split=split)
    balance = split_balance(LAA3D(tmp_path))
    assert balance.gaps["category"] == pytest.approx({"train": 75 - 200 / 3, "val": 100 - 75})
    assert balance.gaps["range_m"] == pytest.approx({"train": 100 - 75, "val": 100 - 50})
    assert balance.warnings[0] == "The splits train and val share 1 sequence (a) and 1 frame."
    assert balance.warnings[-1] == "The split val has no eVTOL."


def test_split_command_requires_force_to_replace(tmp_path, caplog):
    make_dataset(tmp_path, 12, splits=split_interleaved)
    manifest = (tmp_path / "laa3d.json").read_bytes()

    def run(*options):
        return CliRunner().invoke(app, ["split", str(tmp_path), *options])

    assert "has splits already (train, val)" in str(run().exception)
    assert "train and val share" in caplog.text
    checked = run("--check", "--json")
    assert checked.exit_code == 1
    assert json.loads(checked.stdout)["overlaps"][0]["splits"] == ["train", "val"]
    assert "must have the form" in str(run("--shares", "60/40").exception)
    assert "twice" in str(run("--shares", "a=1,a=2,b=1").exception)
    assert (tmp_path / "laa3d.json").read_bytes() == manifest
    assert json.loads(run("--force", "--json", "--shares", "fit=3, hold=1").stdout)["stored"]
    assert LAA3D(tmp_path).splits == ["fit", "hold"]
    assert run("--check").exit_code == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "2 sequences, too few for 3 splits"),
        ({"shares": {"a": 1}}, "two splits or more"),
        ({"shares": {"a": 1, "b": float("nan")}}, "above 0"),
        ({"shares": {"a": 1, "A": 1}}, "letter case"),
        ({"shares": {"a": 1, "": 1}}, "cannot name a split"),
        ({"balance": ["wether"]}, "Did you mean 'weather'"),
        ({"seed": -1}, "seed"),
    ],
)
def test_split_dataset_rejects_invalid_options(tmp_path, options, message):
    make_dataset(tmp_path, 2)
    with pytest.raises(LAA3DError, match=message):
        split_dataset(tmp_path, **options)


def test_split_dataset_rejects_original_layout(tmp_path):
    from laa3d_devkit.formats import export_dataset

    ds = make_dataset(tmp_path / "ds", 6, splits=split_interleaved).select(yaw_deg=(-180, 180))
    export_dataset("laa3d", ds, tmp_path / "own", images="none")
    with pytest.raises(LAA3DError, match="laa3d import laa3d"):
        split_dataset(tmp_path / "own", force=True)
