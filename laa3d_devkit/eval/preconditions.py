"""The input checks of evaluation, for programs that process results before they are scored, such as trackers."""

from __future__ import annotations

from laa3d_devkit.dataset import BaseDataset
from laa3d_devkit.eval.inputs.result_checks import check_repeated_frames, select_scored_rows
from laa3d_devkit.eval.inputs.scope import require_split
from laa3d_devkit.tables.results import Results
from laa3d_devkit.utils.typing import IntArray


def check_split(ds: BaseDataset) -> None:
    """Raise if `ds` has several splits and none is selected."""
    require_split(ds.selection)


def select_result_rows(ds: BaseDataset, results: Results) -> IntArray:
    """Return the indices of the `results` in the frames of `ds`. Raise if there is none, or if a frame is repeated."""
    rows = select_scored_rows(results.name, results.frame_indices, ds.selection, ds.selection.frame_mask)[0]
    check_repeated_frames(results, rows)
    return rows
