"""Commands that run out of disk space or memory."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import typer

from laa3d_devkit import LAA3DError, demo
from laa3d_devkit.analysis import dataset_statistics
from laa3d_devkit.cli.common import run_app
from laa3d_devkit.eval import evaluate_detection
from laa3d_devkit.labeling import ingest
from laa3d_devkit.media import write_video
from laa3d_devkit.render.report import write_report
from laa3d_devkit.render.stats import write_statistics
from laa3d_devkit.tables.storage import manifest
from laa3d_devkit.utils.files import translate_read_errors
from tests.fault_injection import raise_disk_full, read_directory_files
from tests.scenes import make_box_row, make_dataset


@pytest.fixture
def ds(tmp_path):
    return make_dataset(tmp_path / "ds", [make_box_row(split="val")])


@pytest.mark.parametrize(
    ("write", "last"),
    [
        (
            lambda ds, out: write_report(evaluate_detection(ds, [make_box_row()]), out, force=True),
            "metrics_summary.json",
        ),
        (lambda ds, out: write_statistics(dataset_statistics(ds), out, force=True), "stats.json"),
    ],
)
def test_report_is_unchanged_when_disk_is_full(ds, tmp_path, monkeypatch, write, last):
    (out := tmp_path / "out").mkdir()
    for name in ("report.html", "hota.png", "objects.png", "splits.png", last):
        (out / name).write_text("old")
    before, original_open = read_directory_files(out), Path.open
    with monkeypatch.context() as patch, pytest.raises(LAA3DError, match="out cannot be written"):
        patch.setattr(
            Path, "open", lambda path, *a, **k: raise_disk_full() if path.name == last else original_open(path, *a, **k)
        )
        write(ds, out)
    assert read_directory_files(out) == before


def test_interrupted_demo_leaves_no_stale_outputs(ds, tmp_path, monkeypatch):
    out = tmp_path / "demo"
    for name in ("simulated_results.parquet", "pictures/val-0.jpg", "pictures/mine.jpg", "scores/report.html"):
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        (out / name).touch()
    monkeypatch.setattr(demo, "simulate", lambda *_, **__: ds)
    monkeypatch.setattr(demo, "simulated_results", raise_disk_full)
    with pytest.raises(OSError):
        demo.run_demo(out, force=True)
    assert list(read_directory_files(out)) == ["pictures/mine.jpg"]


@pytest.mark.parametrize(("step", "expected_frame_count"), [("sync_file", 0), ("sync_directory", 2)])
def test_failed_ingest_keeps_only_committed_frames(tmp_path, monkeypatch, step, expected_frame_count):
    write_video(tmp_path / "a.mp4", np.zeros((2, 32, 32, 3), np.uint8), 10)
    monkeypatch.setattr(manifest, step, raise_disk_full)
    with pytest.raises(LAA3DError, match="cannot be written"):
        ingest(tmp_path / "a.mp4", tmp_path / "ds", hfov_deg=30, cut_threshold=None)
    assert len(list(tmp_path.rglob("*.jpg"))) == expected_frame_count
    assert manifest.is_dataset(tmp_path / "ds") == bool(expected_frame_count)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs the device that is always full")
def test_cli_reports_full_stdout_without_traceback():
    with open("/dev/full", "w") as full:
        command = [sys.executable, "-m", "laa3d_devkit", "--version"]
        process = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert process.returncode != 0
    assert "No space left on device" in process.stderr
    assert "Traceback" not in process.stderr


def test_cli_reports_memory_error_without_traceback(monkeypatch):
    app = typer.Typer()
    app.command("grow")(lambda: bytes(2**62))
    monkeypatch.setattr(sys, "argv", ["laa3d"])
    with pytest.raises(SystemExit, match="not enough memory"):
        run_app(app, "laa3d")
    with pytest.raises(LAA3DError, match=r"a\.json does not fit into memory"), translate_read_errors("a.json"):
        bytes(2**62)
