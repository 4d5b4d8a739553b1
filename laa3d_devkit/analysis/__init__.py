"""Dataset statistics, balanced splits and domain gaps. docs/statistics.md defines every metric."""

from laa3d_devkit.analysis.balance import Balance, split_balance
from laa3d_devkit.analysis.distribution import Distribution
from laa3d_devkit.analysis.gap import Gap, domain_gap
from laa3d_devkit.analysis.source_groups import find_leaking_sequences
from laa3d_devkit.analysis.splitting import NewSplits, split_dataset
from laa3d_devkit.analysis.statistics import Statistics, dataset_statistics

__all__ = [
    "Balance",
    "Distribution",
    "Gap",
    "NewSplits",
    "Statistics",
    "dataset_statistics",
    "domain_gap",
    "find_leaking_sequences",
    "split_balance",
    "split_dataset",
]
