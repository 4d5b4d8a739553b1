"""Comparison of computed metrics and of several seeds, and the LaTeX and pandas tables of metrics."""

import json
import statistics

import numpy as np
import pytest
from typer.testing import CliRunner

from laa3d_devkit import LAA3DError, write_table
from laa3d_devkit.cli.app import app
from laa3d_devkit.eval import compare, evaluate_detection, evaluate_forecast, evaluate_pose, forecast_windows
from laa3d_devkit.eval.comparison import EVALUATOR_BY_TASK
from tests.scenes import make_box_row, make_dataset, make_random_tracks, to_results

ROWS = [make_box_row(sequence=str(n), frame=frame, track_id=1) for n in range(2) for frame in range(10)]


def make_results(frame_count):
    """Exact results for the first `frame_count` frames of each sequence, whose ADD is 10 * `frame_count`."""
    return to_results([row for row in ROWS if row["frame"] < frame_count])


@pytest.fixture(scope="module")
def ds(tmp_path_factory):
    return make_dataset(tmp_path_factory.mktemp("ds"), ROWS)


def test_compare_gives_mean_and_standard_deviation_of_seeds(ds):
    runs = [make_results(5), evaluate_pose(ds, make_results(6)), ds.read_results(make_results(10)).to_pandas()]
    comparison = compare(ds, {"base": make_results(4), "ours": runs}, columns=["mean/add"], resamples=400)
    base, ours = comparison.to_pandas().to_dict("records")
    assert (base["mean"], base["runs"], ours["runs"]) == (40, 1, 3) and np.isnan(base["std"])
    assert (ours["mean"], ours["std"]) == pytest.approx((70, statistics.stdev([50, 60, 100])))
    assert r"ours & \textbf{70.00 $\pm$ 26.46} \\" in comparison.to_latex()
    difference = comparison.differences[0]  # the sequences are equal, so only the seeds widen the interval
    assert difference.difference == pytest.approx(30) and 10 <= difference.low < 20 and 40 < difference.high <= 60


@pytest.mark.parametrize("task", ["detection", "tracking", "pose"])
def test_compare_gives_same_table_from_saved_metrics(task, tmp_path):
    gt_rows, results = make_random_tracks(1)
    ds = make_dataset(tmp_path / "ds", gt_rows)
    metrics = EVALUATOR_BY_TASK[task](ds, results)
    columns, path = list(metrics.COLUMNS), metrics.save(tmp_path / "out")
    expected = compare(ds, {"a": results}, task, columns=columns).tables[0].rows
    for source in (metrics, metrics.to_dict(), path, path.parent):
        assert compare(None, {"a": source}, columns=columns).tables[0].rows == expected


def test_compare_distinguishes_forecast_arrays_from_seeds(tmp_path):
    ds = make_dataset(tmp_path, [make_box_row(x=frame, frame=frame, track_id=1) for frame in range(15)])
    future_m = forecast_windows(ds).future_m
    near, far = (future_m + np.array([offset_m, 0, 0]) for offset_m in (1, 3))
    methods = {
        "list": near.tolist(),
        "arrays": list(near),
        "seeds": [near, far],
        "saved": evaluate_forecast(ds, far).to_dict(),
    }
    rows = compare(ds, methods, columns=["all/ade_m"]).tables[0].rows
    assert [row[1] for row in rows] == ["1.00", "1.00", "2.00 ± 1.41", "3.00"]


def test_compare_selects_columns_and_marks_direction(ds):
    methods = {"exact": make_results(10), "far": [row | {"z": 51.5} for row in make_results(10)]}
    table = compare(ds, methods, columns=["mav/ate_m", "AP", "MAV/truths"], resamples=2).tables[0]
    assert list(zip(table.column_groups, table.header, strict=True))[1:] == [
        ("MAV", "ATE (m) ↓"),
        ("MAV", "AP ↑"),
        ("MAV", "truths"),
        ("mean", "AP ↑"),
    ]
    assert table.rows[1] == ["far", "1.50", "75.00", "20", "75.00"] and table.bold_cells == {(0, 1), (0, 2), (0, 4)}
    for columns, message in ((["hota"], "no metric 'hota'"), (["Car/ap"], "names no row"), ([], "is empty")):
        with pytest.raises(LAA3DError, match=message):
            compare(ds, {"a": make_results(1)}, columns=columns)


def test_to_latex_keeps_only_citations_on_request(ds):
    comparison = compare(ds, {r"A_1~\cite{a_b,c:2} \input{x}": make_results(1)})
    assert r"\cite{" not in comparison.to_latex().split(r"\toprule")[1]
    assert r"A\_1~\cite{a_b,c:2} \textbackslash{}input\{x\} & " in comparison.to_latex(keep_citations=True)


def test_compare_rejects_incomparable_metrics(ds):
    results = make_results(10)
    metrics = evaluate_detection(ds, results)
    for other, message in (
        (evaluate_pose(ds, results), "task 'pose', not 'detection'"),
        (evaluate_detection(ds, results, protocol="authors"), "differ in their protocol"),
        (evaluate_detection(ds.select(sequence="0"), results).to_dict(), "frame count: 20 and 10"),
        (metrics.to_dict() | {"classes": {"MAV": {"ap": 1}}}, "incomplete"),
        (results, "need a dataset"),
    ):
        with pytest.raises(LAA3DError, match=message):
            compare(None, {"a": metrics, "b": other}, resamples=2)
    with pytest.raises(LAA3DError, match="selection '', not 'range_m 0 to 60'"):
        compare(ds.select(range_m=(0, 60)), {"a": metrics})
    with pytest.raises(LAA3DError, match="protocol 'laa3d', not 'authors'"):
        compare(ds, {"a": metrics}, protocol="authors")
    first, second = (evaluate_detection(ds.select(sequence=name), results) for name in "01")
    with pytest.raises(LAA3DError, match="Two runs of 'a' differ in their sequences"):
        compare(None, {"a": [first, second]})


def test_metrics_convert_to_pandas_and_latex(ds):
    metrics = evaluate_detection(ds, [row | {"z": 51.5, "length": 2.3} for row in make_results(10)])
    table = metrics.to_pandas()
    assert table.loc["MAV", ["truths", "ate_m", "ap"]].tolist() == pytest.approx([20, 1.5, 75])
    assert table.loc["mean", "ase_m"] == metrics.mase_m and np.isnan(table.loc["eVTOL", "ap"])
    latex = metrics.to_latex(["ap", "ate_m"])
    assert r"class & AP $\uparrow$ & ATE (m) $\downarrow$ \\" in latex and r"MAV & 75.00 & 1.50 \\" in latex


def test_compare_command_groups_seeds_and_reads_saved_metrics(ds, tmp_path):
    def run_compare(*arguments):
        return CliRunner().invoke(app, ["compare", str(ds.root), *arguments], catch_exceptions=False).stdout

    for count in (4, 6):
        write_table(tmp_path / f"seed{count}.json", make_results(count))
    evaluate_pose(ds, make_results(9)).save(tmp_path / "saved")
    arguments = [
        f"a={tmp_path}/seed4.json",
        f"a={tmp_path}/seed6.json",
        rf"b\cite{{b}}={tmp_path}/seed*.json",
        f"{tmp_path}/saved",
    ]
    rows = json.loads(run_compare(*arguments, "--columns", "mean/add", "--json"))["statistics"]
    assert [(row["method"], row["mean"], row["runs"]) for row in rows] == [
        ("a", 50, 2),
        (r"b\cite{b}", 50, 2),
        ("saved", 90, 1),
    ]
    assert "\nb\\cite{b} & 50.00" in run_compare(*arguments, "--style", "latex", "--keep-citations")
    for argument, message in ((f"a={tmp_path}/seed4.json", "given twice"), (f"c={tmp_path}/x*", "No file matches")):
        with pytest.raises(LAA3DError, match=message):
            run_compare(*arguments, argument)
