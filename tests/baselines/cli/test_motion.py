import msgspec
import pandas as pd
import pytest

from laa3d_baselines.forecasting import training
from laa3d_baselines.tracking import TrackerSettings
from laa3d_devkit.eval import evaluate_forecast, evaluate_tracking
from laa3d_devkit.media import write_video
from laa3d_devkit.tables.table_files import write_table
from tests.baselines.inference.test_prediction import command  # noqa: F401
from tests.scenes import make_box_row, make_dataset, to_results

ROWS = [
    make_box_row(n / 2, frame=n, sequence=name, split=name, track_id=1) for name in ("train", "test") for n in range(15)
]


def test_cli_fits_tracker_and_tracks(command, tmp_path):  # noqa: F811
    ds, actual, settings, out = (
        make_dataset(tmp_path, ROWS),
        tmp_path / "r.csv",
        tmp_path / "t.toml",
        tmp_path / "t.csv",
    )
    write_table(actual, to_results(ROWS))
    assert "Name the split" in command("fit-tracker", tmp_path, actual, "--out", settings)
    command(
        "fit-tracker", tmp_path, actual, "--tracker", "ab3dmot", "--split", "train", "--rounds", 1, "--out", settings
    )
    assert "15 boxes" in command("track", tmp_path, actual, "--tracker", settings, "--split", "test", "--out", out)
    assert evaluate_tracking(ds, out, split="test").hota == 100
    assert "--force" in command("track", tmp_path, actual, "--out", out)
    assert "is the source" in command("track", tmp_path, actual, "--out", actual, "--force")


def test_forecast(command, tmp_path, monkeypatch):  # noqa: F811
    ds, default = make_dataset(tmp_path, ROWS), training.LSTMRecipe()
    short = msgspec.structs.replace(default, train=msgspec.structs.replace(default.train, samples=2000, lr=1e-5))
    monkeypatch.setattr(training, "LSTMRecipe", lambda: short)
    for method, *more in (["kalman"], ["lstm", "--run", tmp_path / "run"], [tmp_path / "run"]):
        assert "3 windows" in command(
            "forecast", method, tmp_path, "--split", "test", "--out", tmp_path / "f.csv", "--force", *more
        )
        assert evaluate_forecast(ds, tmp_path / "f.csv", split="test").all.ade_m == pytest.approx(0, abs=0.01)
    assert "--run DIR" in command("forecast", "lstm", tmp_path, "--split", "test", "--out", tmp_path / "g.csv")


def test_predict_writes_tracks_and_annotated_video(command, run, toy, tmp_path):  # noqa: F811
    write_video(tmp_path / "clip.mp4", [toy.get_sample(0).image] * 4, 25)
    TrackerSettings(all={"sure_score": 0}).save(tmp_path / "t.toml")
    outputs = ("--out", tmp_path / "t.csv", "--video", tmp_path / "t.mp4", "--min-score", 0)
    command(
        "predict", run, tmp_path / "clip.mp4", "--hfov-deg", 40, "--track", "--tracker", tmp_path / "t.toml", *outputs
    )
    tracks = pd.read_csv(tmp_path / "t.csv")
    assert tracks["track_id"].value_counts().max() == 4 and not tracks.duplicated(["frame", "track_id"]).any()
    assert (tmp_path / "t.mp4").stat().st_size > 1000
    options = ("--track", "--tracker", tmp_path / "t.toml", "--min-score", 0, "--span-m", 2)
    command("predict", run, toy.root, *options, "--out", tmp_path / "u.csv")
    tracks = pd.read_csv(tmp_path / "u.csv")
    assert set(tracks["sequence"]) == {sequence.name for sequence in toy.sequence}
    assert tracks[["length", "width", "height"]].max(axis=1).max() == pytest.approx(2)
