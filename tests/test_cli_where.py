"""The `--where` option of the commands that take `--split`."""

import json

import pytest
import typer
from typer.testing import CliRunner

from laa3d_devkit import LAA3D, write_table
from laa3d_devkit.cli.app import app
from tests.scenes import make_box_row, make_dataset, to_results

ROWS = [
    make_box_row(z=z, sequence=weather, frame=z, weather=weather, split="val")
    for weather in ("rain", "fog", "clear")
    for z in (20, 60, 80)
]
WHERE = ["--where", "weather=rain,fog", "--where", "range_m=50..100"]


def run_command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


def iter_commands(command):
    yield command
    for child in getattr(command, "commands", {}).values():
        yield from iter_commands(child)


def test_commands_with_split_take_where():
    names_by_command = {c.name: {p.name for p in c.params} for c in iter_commands(typer.main.get_command(app))}
    assert "split" in names_by_command["detection"]
    assert [name for name, names in names_by_command.items() if "split" in names and "where" not in names] == []


def test_where_selects_frames_and_annotations(tmp_path):
    root, results = make_dataset(tmp_path / "ds", ROWS).root, tmp_path / "results.csv"
    write_table(results, to_results(ROWS[:3]))
    summary = json.loads(run_command("info", root, *WHERE, "--json"))
    assert (summary["frames"], summary["annotations"]) == (6, 4)
    metrics = json.loads(run_command("eval", "pose", root, results, "--where", "split=val", *WHERE, "--json"))
    assert (metrics["classes"]["MAV"]["truths"], metrics["add"]) == (4, pytest.approx(50))
    comparison = json.loads(run_command("compare", root, results, "--task", "pose", *WHERE, "--json"))
    assert comparison["scores"]["results"]["add"] == pytest.approx(50)
    run_command("export", "table", root, tmp_path / "labels.csv", *WHERE)
    run_command("import", "table", tmp_path / "labels.csv", tmp_path / "imported")
    assert len(LAA3D(tmp_path / "imported").annotation) == 4
