"""Handwritten recipe and tracker files."""

import pytest

from laa3d_baselines.config.recipe import load_recipe
from laa3d_baselines.tracking import load_tracker
from laa3d_devkit import LAA3DError


def test_load_recipe_accepts_integer_with_exponent(tmp_path):
    (tmp_path / "a.TOML").write_text("[train]\nsamples = 2e4")
    assert load_recipe(tmp_path / "a.TOML").train.samples == 20_000


@pytest.mark.parametrize(
    ("load", "text", "message"),
    [
        (load_recipe, "[model]\nflu = False", "line 2.*'flu = False'"),
        (load_recipe, '[model]\ndepth = "DORN"', "Did you mean 'dorn'"),
        (load_recipe, "[model]\nstride = 2", "Choose from: 4, 8"),
        (load_recipe, '[train]\nbase = "monolaa-cpu"', "above the first section"),
        (load_recipe, 'base = "~nobody-here/b.toml"', "does not exist"),
        (load_recipe, "", "is empty"),
        (load_tracker, "min_hits = 2", r"under \[all\]"),
        (load_tracker, "[classes.MAV]\nmin_hit = 2", "for MAV.*Did you mean 'min_hits'"),
        (load_tracker, "[classes.MAV]\ngate = 2\n[classes.mav]\ngate = 3", "same name"),
    ],
)
def test_settings_loader_reports_typos(tmp_path, load, text, message):
    (tmp_path / "a.toml").write_text(text)
    with pytest.raises(LAA3DError, match=f"a.toml.*{message}"):
        load(tmp_path / "a.toml")
