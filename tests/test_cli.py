import json
import subprocess
import sys

import pytest

from laa3d_devkit.media import image_size
from laa3d_devkit.tables.table_files import write_table
from tests.scenes import make_box_row, make_dataset


def run_cli(*arguments, code=0):
    process = subprocess.run(
        [sys.executable, "-m", "laa3d_devkit", *map(str, arguments)], capture_output=True, text=True
    )
    assert process.returncode == code and "Traceback" not in process.stderr, process.stderr
    return process


@pytest.fixture
def root(tmp_path):
    make_dataset(
        tmp_path / "ds",
        [make_box_row(split="val", image="a.jpg"), make_box_row(frame=1, split="train", category="drone")],
    )
    write_table(tmp_path / "r.csv", [make_box_row(z=51.5, note="x"), make_box_row(frame=1, note="x")])
    return tmp_path / "ds"


def test_help_loads_no_numpy():
    code = "import sys, laa3d_devkit.cli.app; print('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "False\n"
    assert "eval" in run_cli("--help").stdout


def test_info_counts_records(root):
    summary = json.loads(run_cli("info", root, "--json").stdout)
    assert (summary["sequences"], summary["frames"], summary["annotations"]) == (1, 2, 2)
    assert "1 sequence, 1 frame" in run_cli("info", root, "--split", "val").stdout


def test_check_fails_on_errors_only(root):
    assert "s/0" in run_cli("check", root, code=1).stdout
    assert json.loads(run_cli("check", root, "--no-images", "--json").stdout) == {"ok": True, "findings": []}


def test_eval_prints_clean_json_and_requires_force(root, tmp_path):
    command = ("eval", "detection", root, tmp_path / "r.csv", "--split", "val", "--json", "--out", tmp_path / "out")
    process = run_cli(*command)
    scores = json.loads(process.stdout)
    assert scores["classes"]["MAV"]["ap_by_threshold"] == {"1.0": 0, "2.0": 100, "4.0": 100, "8.0": 100}
    assert (scores["ads"], scores["protocol"]["name"], scores["split"]) == ((4 * 75 + 262.5 + 100) / 8, "laa3d", "val")
    assert "not used: note" in process.stderr
    assert "1 result for frames outside" in process.stderr
    saved = json.loads((tmp_path / "out/metrics_summary.json").read_text())
    assert saved.pop("diagnosis")["points"]["depth"] > 0
    assert saved == scores
    assert image_size(tmp_path / "out/precision_recall.png")[0] > 500
    assert "--force" in run_cli(*command, code=1).stderr


def test_eval_analyses_compare_and_validate_run(tmp_path):
    gt_rows = [make_box_row(sequence=name, track_id=1) for name in "ab"]
    make_dataset(tmp_path, gt_rows)
    for name, rows in (("half", gt_rows[:1]), ("whole", gt_rows)):
        write_table(tmp_path / f"{name}.csv", rows)
    analysis_options = ("--by", "sequence", "--intervals", "--diagnose", "--json")
    scores = json.loads(run_cli("eval", "detection", tmp_path, tmp_path / "half.csv", *analysis_options).stdout)
    assert [row["ate_m"] for row in scores["breakdowns"]["sequence"] if row["class"] == "MAV"] == [0, None]
    assert next(iter(scores["diagnosis"]["points"])) == "misses"
    assert scores["intervals"][-1]["high"] == 100
    pair = (tmp_path / "half.csv", f"ours={tmp_path / 'whole.csv'}", "--task", "tracking", "--style", "markdown")
    assert "| ours minus half | MOTA ↑ | +50.00 |" in run_cli("compare", tmp_path, *pair).stdout
    assert "1 box in 1 of 2 frames" in run_cli("eval", "pose", tmp_path, tmp_path / "half.csv", "--validate").stdout


def test_eval_report_includes_requested_breakdown(root, tmp_path):
    command = ("eval", "detection", root, tmp_path / "r.csv", "--split", "val", "--by", "range_m=0,123")
    assert "given twice" in run_cli(*command, "--by", "range_m=123,200", code=1).stderr
    run_cli(*command, "--out", tmp_path / "out")
    assert all("0 to 123" in (tmp_path / "out" / name).read_text() for name in ("breakdowns.csv", "report.html"))


def test_protocol_command_enables_custom_classes(root, tmp_path):
    write_table(tmp_path / "own.csv", [make_box_row(frame=1, category="Drone")])
    command = ("eval", "detection", root, tmp_path / "own.csv", "--split", "train")
    assert "laa3d protocol" in run_cli(*command, code=1).stderr
    (tmp_path / "p.toml").write_text(run_cli("protocol", root).stdout)
    assert json.loads(run_cli(*command, "--protocol", tmp_path / "p.toml", "--json").stdout)["ads"] == 100


def test_cli_reports_invalid_input_in_one_line(root, tmp_path):
    for command in (("info", tmp_path / "nowhere"), ("eval", "detection", root, "no.csv", "--split", "val", "--json")):
        process = run_cli(*command, code=1)
        assert process.stdout == ""
        assert process.stderr.startswith("error: ")
        assert process.stderr.count("\n") == 1


def test_eval_matches_reference_on_kitti(real_data, tmp_path):
    kitti = real_data / "kitti-tracking"
    run_cli("import", "kitti-tracking", kitti, tmp_path, "--image-size", "1242x375")
    options = ("--format", "kitti-tracking", "--protocol", kitti / "protocol.toml", "--json")
    scores = json.loads(run_cli("eval", "detection", tmp_path, kitti / "results_pointrcnn", *options).stdout)
    expected = json.loads((kitti / "expected.json").read_text())["detection"]
    assert (scores["ads"], scores["map"]) == pytest.approx((expected["ads"], expected["map"]), abs=0.001)
    for name, expected_metrics in expected["classes"].items():
        assert {key: scores["classes"][name][key] for key in expected_metrics} == pytest.approx(
            expected_metrics, abs=0.001
        )


def test_demo_writes_report_and_images(tmp_path):
    printed = run_cli("demo", tmp_path).stdout
    assert "not scores on LAA3D" in printed
    assert printed.endswith(f"{tmp_path / 'scores/report.html'}\n")
    assert 40 < json.loads((tmp_path / "scores/metrics_summary.json").read_text())["ads"] < 90
    assert {image_size(path) for path in (tmp_path / "pictures").iterdir()} == {(1280, 720)}
    assert "--force" in run_cli("demo", tmp_path, code=1).stderr
