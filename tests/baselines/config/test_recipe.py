import pytest

from laa3d_baselines import Recipe, load_recipe
from laa3d_baselines.config.recipe import list_recipe_names, parse_overrides
from laa3d_devkit import LAA3DError


@pytest.mark.parametrize("name", ["monolaa-resnet152", "monolaa-vit-l", "monolaa-convnext-l"])
def test_paper_recipes_match_paper_settings(name):
    recipe = load_recipe(name)
    assert recipe.data.input_size == (1024, 512)
    assert (recipe.train.sim_epochs, recipe.train.epochs, recipe.train.lr) == (30, 40, 0.001)
    assert (recipe.model.flu, recipe.model.depth, recipe.model.rotation) == (True, "csd", "sincos")
    assert recipe.augment.scale and recipe.augment.flip and recipe.augment.photometric


def test_center_cpu_recipes_differ_only_in_depth():
    monolaa = load_recipe("monolaa-cpu").to_flat()
    for name in ("centernet-cpu", "centernet-flu-cpu", "center-dorn-cpu"):
        changed = {key for key, value in load_recipe(name).to_flat().items() if value != monolaa[key]}
        assert changed <= {"model.flu", "model.depth", "model.depth_bins"}


@pytest.mark.parametrize("name", ["centernet", "center-dorn", "monodetr", "monodgp", "yolo6d", "yolov5-6d", "yolox-6d"])
def test_method_recipe_matches_paper_and_has_cpu_variant(name):
    full, cpu = load_recipe(name), load_recipe(f"{name}-cpu")
    assert (full.data.input_size, full.train.sim_epochs, full.train.epochs) == ((1024, 512), 30, 40)
    assert type(full.model) is type(cpu.model) and cpu.data == load_recipe("monolaa-cpu").data


@pytest.mark.parametrize("name", list_recipe_names())
def test_recipe_round_trips_through_flat_settings(name):
    assert Recipe().replace(load_recipe(name).to_flat()) == load_recipe(name)


def test_load_recipe_rejects_width_not_divisible_by_heads():
    with pytest.raises(LAA3DError, match=r"model\.heads \(3\)"):
        load_recipe("monodgp", {"model.heads": 3})


def test_parse_overrides_accepts_toml_strings_and_sizes():
    assignments = [
        "train.lr=3e-4",
        "model.flu = false",
        "model.depth=dorn",
        "data.input_size=512x256",
        "mosaic.size=[64,96]",
    ]
    recipe = load_recipe("monolaa-cpu", parse_overrides([*assignments, "data.val_split=2024"]))
    assert (recipe.train.lr, recipe.model.flu, recipe.model.depth) == (0.0003, False, "dorn")
    assert (recipe.data.input_size, recipe.mosaic.size, recipe.data.val_split) == ((512, 256), (64, 96), "2024")


def test_recipe_file_overrides_its_base(tmp_path):
    (tmp_path / "a.toml").write_text('base = "centernet-cpu"\n[train]\nseed = 7\n')
    (tmp_path / "b.toml").write_text('base = "a.toml"\n[model]\nflu = true\n')
    assert load_recipe(tmp_path / "b.toml") == load_recipe("centernet-flu-cpu", {"train.seed": 7})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("train.lrr=1", "Did you mean 'train.lr'"),
        ("flu=false", "Did you mean 'model.flu'"),
        ("train.lr=-1", "train.lr"),
        ("train.lr=nan", "train.lr"),
        ("model.depth=bins", "model.depth"),
        ("data.input_size=512", "data.input_size"),
        ("train.lr", "key=value"),
    ],
)
def test_load_recipe_reports_invalid_override(change, message):
    with pytest.raises(LAA3DError, match=message):
        load_recipe("monolaa-cpu", parse_overrides([change]))


@pytest.mark.parametrize(
    ("text", "message"),
    [('base = "r.toml"', "its own base"), ("[train", "r.toml"), ('base = "monolaa-cpuu"', "mean 'monolaa-cpu'")],
)
def test_load_recipe_reports_invalid_file(tmp_path, text, message):
    (tmp_path / "r.toml").write_text(text)
    with pytest.raises(LAA3DError, match=message):
        load_recipe(tmp_path / "r.toml")
