import pandas as pd
import typer

from laa3d_baselines.cli import app
from tests.baselines.inference.test_prediction import command  # noqa: F401
from tests.scenes import make_box_row, make_dataset


def test_every_command_with_split_accepts_where():
    for name, subcommand in typer.main.get_command(app).commands.items():
        options = {option for parameter in subcommand.params for option in parameter.opts}
        assert ("--split" in options) == ("--where" in options), name


def test_forecast_where_restricts_windows_but_not_training(command, tmp_path):  # noqa: F811
    rows = [
        make_box_row(frame / 2, frame=frame, sequence=sequence, split=split, track_id=1)
        for sequence, split in (("a", "train"), ("b", "test"), ("c", "test"))
        for frame in range(15)
    ]
    make_dataset(tmp_path, rows)
    command("forecast", "kalman", tmp_path, "--split", "test", "--where", "sequence=c", "--out", tmp_path / "f.csv")
    assert set(pd.read_csv(tmp_path / "f.csv")["sequence"]) == {"c"}
