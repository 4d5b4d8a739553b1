"""Time `laa3d stats`, `split` and `gap`, and compare split balance with a random split.

Usage: python benchmarks/analysis.py [A B], where A and B are optional sources for `laa3d gap`.
"""

from __future__ import annotations

import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
from support import harness, scale_set

from laa3d_devkit import LAA3D
from laa3d_devkit.analysis import Balance, split_dataset
from laa3d_devkit.analysis.attributes import AttributeColumns
from laa3d_devkit.analysis.balance import DEFAULT_BALANCE_ATTRIBUTES, bin_attributes, compute_balance
from laa3d_devkit.analysis.partition import sample_partition
from laa3d_devkit.analysis.splitting import DEFAULT_SHARES
from laa3d_devkit.tables.arrow import make_dictionary_array, make_table
from laa3d_devkit.tables.storage.label_tables import Labels
from laa3d_devkit.tables.writer import write_dataset

SEED_COUNT, RANDOM_SEED_COUNT = 3, 21


def write_imbalanced_dataset(root: Path, sequence_count: int, max_frames: int) -> Path:
    """Write sequences of 1 to `max_frames` frames with one aircraft each, on eight unevenly frequent backgrounds."""
    rng = np.random.default_rng(0)
    sequence_indices = np.repeat(np.arange(sequence_count), rng.integers(1, max_frames + 1, sequence_count))
    rows, names = np.arange(len(sequence_indices)), [f"flight-{index:05d}" for index in range(sequence_count)]
    category = rng.choice(3, sequence_count, p=[0.57, 0.37, 0.06])
    z = (np.array([100, 150, 300])[category] * rng.uniform(0.1, 0.9, sequence_count))[sequence_indices] * rng.uniform(
        0.9, 1.1, len(rows)
    )
    length = (np.array([0.6, 6, 13])[category] * rng.uniform(0.5, 1.5, sequence_count))[sequence_indices]
    background = rng.choice(8, sequence_count, p=[0.27, 0.23, 0.17, 0.15, 0.07, 0.05, 0.04, 0.02])
    labels = Labels(
        make_table(sequence=make_dictionary_array(sequence_indices, names), number=rows),
        make_table(
            frame=rows,
            category=make_dictionary_array(category[sequence_indices], scale_set.CLASSES),
            center=z[:, None] * (0, 0, 1),
            size=length[:, None] * (1, 1, 0.3),
        ),
        make_table(name=names, background=make_dictionary_array(background, [f"scene-{index}" for index in range(8)])),
    )
    write_dataset(root, labels)
    return root


def compute_random_balances(root: Path) -> list[Balance]:
    """Return the balance of random 60/20/20 splits of the sequences, one per seed."""
    columns = AttributeColumns(LAA3D(root).selection)
    binned, sequences = bin_attributes(columns, DEFAULT_BALANCE_ATTRIBUTES), columns.get_sequence_indices("frame")
    balances = []
    for seed in range(RANDOM_SEED_COUNT):
        fractions = np.array([*DEFAULT_SHARES.values()]) / 100
        groups = sample_partition(int(sequences.max()) + 1, fractions, np.random.default_rng(seed))[sequences]
        balances.append(
            compute_balance(columns, binned, {n: np.flatnonzero(groups == g) for g, n in enumerate(DEFAULT_SHARES)})
        )
    return balances


def format_median_errors(balances: list[Balance]) -> str:
    """Format the median over seeds of the worst split's size error and of its gap in each attribute."""
    worst = [
        [
            max(
                abs(100 * balance.sizes[name]["frames"] / balance.frames - percentage)
                for name, percentage in DEFAULT_SHARES.items()
            ),
            *(max(gap or 0 for gap in balance.gaps[name].values()) for name in DEFAULT_BALANCE_ATTRIBUTES),
        ]
        for balance in balances
    ]
    return " | ".join(f"{value:.2f}" for value in np.median(worst, axis=0))


def main(work_directory: Path) -> None:
    root_by_size = {
        count: write_imbalanced_dataset(work_directory / str(count), count, max_frames)
        for count, max_frames in ((40, 160), (185, 160), (50_000, 1))
    }
    print(
        f"| sequences | split | size | {' | '.join(DEFAULT_BALANCE_ATTRIBUTES)} "
        f"|\n{'|---' * (3 + len(DEFAULT_BALANCE_ATTRIBUTES))}|"
    )
    for count, root in root_by_size.items():
        balances = [split_dataset(root, seed=seed, dry_run=True).balance for seed in range(SEED_COUNT)]
        print(f"| {count:,} | random | {format_median_errors(compute_random_balances(root))} |")
        print(f"| {count:,} | `laa3d split` | {format_median_errors(balances)} |", flush=True)
    copy = shutil.copytree(scale_set.ensure_dataset(), work_directory / "scale")
    jobs = {
        "`stats` on the scale set": (["stats", copy, "--out", work_directory, "--force"], 3),
        "`split` of the scale set, stored": (["split", copy, "--force"], 1),
        "`split` of 50,000 one-frame sequences, stored": (["split", root_by_size[50_000]], 1),
    }
    if sys.argv[1:]:
        jobs["`gap`, 200 images a side"] = (["gap", *sys.argv[1:], "--out", work_directory], 1)
    print("\n| job | laa3d-devkit |\n|---|---|")
    for job, (arguments, repeats) in jobs.items():
        print(f"| {job} | {harness.run_laa3d(*arguments, repeats=repeats)} |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(Path(temporary_directory))
