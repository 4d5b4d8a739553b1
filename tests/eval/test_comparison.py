"""Comparison of several results."""

import csv

import numpy as np
import pytest

from laa3d_devkit.eval import (
    compare,
    evaluate_detection,
    evaluate_pose,
    starter_protocol,
)
from laa3d_devkit.render.report import write_report
from tests.scenes import make_box_row, make_dataset, to_results


def test_paired_bootstrap_detects_small_difference(tmp_path):
    gt_rows = [make_box_row(z=40, sequence=str(n), frame=frame) for n in range(30) for frame in range(10)]
    select_results = lambda extra: [row for row in gt_rows if row["frame"] < int(row["sequence"]) % 9 + extra]  # noqa: E731
    ds = make_dataset(tmp_path, gt_rows)
    comparison = compare(ds, {"a": select_results(0), "b": select_results(1), "again": select_results(0)}, "pose")
    better, same = (
        difference for difference in comparison.differences if difference.first == "a" and difference.figure == "add"
    )
    assert (better.difference, better.low, better.high) == pytest.approx((10, 10, 10))
    assert (same.difference, same.low, same.high) == (0, 0, 0)
    assert np.ptp(evaluate_pose(ds, select_results(0)).intervals().loc[0, ["low", "high"]].tolist()) > 15


MARKUP_NAME = "=<img src=x>|a_b&\\input{x}%"


def test_comparison_and_report_escape_names(tmp_path):
    gt_rows = [
        make_box_row(sequence=f"{MARKUP_NAME}{n}", category=MARKUP_NAME, weather=MARKUP_NAME, aircraft_type=MARKUP_NAME)
        for n in range(2)
    ]
    ds = make_dataset(tmp_path / "ds", gt_rows)
    protocol, results = starter_protocol(ds), to_results(gt_rows[:1])
    comparison = compare(ds, {MARKUP_NAME: results, "b": gt_rows}, protocol=protocol, resamples=10)
    escaped = r"=\textless{}img src=x\textgreater{}\textbar{}a\_b\&\textbackslash{}input\{x\}\%"
    assert f"\n{escaped} & " in comparison.to_latex() and r"\textbf{100.00}" in comparison.to_latex()
    assert r"| =\<img src=x\>\|a\_b\&\\input{x}% |" in comparison.to_markdown()
    page = write_report(evaluate_detection(ds, results, protocol=protocol), tmp_path / "out").read_text(
        encoding="utf-8"
    )
    assert "<img src=x" not in page + comparison._repr_html_() and "&lt;img src=x&gt;" in page
    with (tmp_path / "out/breakdowns.csv").open() as file:
        cells = [cell for row in csv.reader(file) for cell in row]
    assert f"'{MARKUP_NAME}" in cells and not any(cell.startswith("=") for cell in cells)
