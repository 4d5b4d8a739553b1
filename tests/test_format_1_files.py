"""Exports, settings files and score summaries that release 0.1.0 wrote. Never write these fixtures again.

A later release may add keys, but must neither lose nor rename one.
"""

import json
import shutil

import msgspec
import numpy as np
import pytest

from laa3d_devkit import LAA3D
from laa3d_devkit.eval import (
    evaluate_detection,
    evaluate_forecast,
    evaluate_pose,
    evaluate_tracking,
    forecast_windows,
    load_protocol,
)
from laa3d_devkit.formats import import_dataset
from laa3d_devkit.sim.settings import load_settings
from tests.format_1.fixtures import FIXTURE_DIRECTORY, assert_contains, read_json, unpack_fixture
from tests.formats.conftest import assert_same

EXPORTED_FRAME_NUMBERS = [2, 4, 6]
each_format = pytest.mark.parametrize(
    "format", ["laa3d", "kitti", "kitti-tracking", "coco", "omni3d", "nuscenes", "bop"]
)


@pytest.fixture
def ds(tmp_path):
    return LAA3D(unpack_fixture("flights", tmp_path))


@each_format
def test_import_restores_an_export_from_its_sidecar(format, ds, tmp_path):
    import_dataset(format, unpack_fixture("exports", tmp_path) / format, tmp_path / "imported")
    imported = LAA3D(tmp_path / "imported")
    assert_same(imported, ds.select(split="val", frame=EXPORTED_FRAME_NUMBERS))
    (sequence,) = imported.sequence
    assert (sequence.frame_rate_hz, sequence.weather, sequence.tags) == (10, "rain", {"site": "meadow"})


@each_format
def test_exported_ids_resolve_to_their_frames_without_the_sidecar(format, ds, tmp_path):
    export_directory = unpack_fixture("exports", tmp_path) / format
    shutil.rmtree(export_directory / "laa3d_sidecar")
    results = ds.read_results(export_directory, format).to_arrow().to_pandas().sort_values(["frame", "z"])
    assert set(results["sequence"]) == {"meadow"}
    assert results["frame"].tolist() == np.repeat(EXPORTED_FRAME_NUMBERS, 2).tolist()
    assert results["z"].tolist() == pytest.approx([23, 69, 23, 68, 23, 67], abs=0.01)


@pytest.mark.parametrize(("name", "load"), [("protocol", load_protocol), ("simulator", load_settings)])
def test_settings_file_keeps_every_value(name, load):
    path = FIXTURE_DIRECTORY / f"settings/{name}.toml"
    assert_contains(json.loads(msgspec.json.encode(load(path))), msgspec.toml.decode(path.read_bytes()))


def evaluate_offset_forecast(ds, _results, split):
    windows = forecast_windows(ds, split=split)
    return evaluate_forecast(ds, windows.to_table(windows.future_m + 0.5), split=split)


EVALUATORS = {
    "detection": evaluate_detection,
    "tracking": evaluate_tracking,
    "pose": evaluate_pose,
    "forecast": evaluate_offset_forecast,
}


@pytest.mark.parametrize("task", EVALUATORS)
def test_metrics_summary_keeps_every_key_and_score(task, ds, tmp_path):
    metrics = EVALUATORS[task](ds, ds.root / "results.csv", split="val")
    summary = json.loads(metrics.save(tmp_path / "scores").read_text(encoding="utf-8"))
    expected = read_json(f"summaries/{task}.json")
    assert summary.keys() >= expected.keys()
    free_text_keys = ("results", "notes")
    assert_contains(summary, {key: value for key, value in expected.items() if key not in free_text_keys})
