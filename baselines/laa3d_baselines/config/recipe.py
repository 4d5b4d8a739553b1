"""Load recipes: the TOML training configurations. The key `base` names the recipe that a file inherits from."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, get_args

import msgspec

from laa3d_baselines.config.model_sections import (
    MonoDETRSettings,
    MonoDGPSettings,
    UserModelSettings,
    Yolo6DSettings,
    YoloV5Settings,
    YoloXSettings,
)
from laa3d_baselines.config.sections import (
    AugmentSettings,
    CenterSettings,
    DataSettings,
    MosaicSettings,
    Section,
    TrainSettings,
    ZoomSettings,
)
from laa3d_baselines.registry import IMPORT_HINT, MODELS, ClassT
from laa3d_devkit import LAA3DError, NotFoundError
from laa3d_devkit.utils.config import convert_settings, read_toml
from laa3d_devkit.utils.files import resolve_path
from laa3d_devkit.utils.text import format_suggestion
from laa3d_devkit.utils.typing import PathLike

_BUILTIN_RECIPE_DIRECTORY = Path(__file__).parents[1] / "recipes"

AnyModel = (
    CenterSettings | ZoomSettings | MonoDETRSettings | MonoDGPSettings | Yolo6DSettings | YoloV5Settings | YoloXSettings
)
MODEL_SETTINGS_BY_KIND: dict[str, type[AnyModel]] = {cls.__struct_config__.tag: cls for cls in get_args(AnyModel)}

FlatSettings = dict[str, Any]
"""Settings by dotted key, such as `train.lr`."""


class Recipe(Section, frozen=True, kw_only=True):
    """The complete training configuration of a detector."""

    model: AnyModel | UserModelSettings = CenterSettings()
    data: DataSettings = DataSettings()
    augment: AugmentSettings = AugmentSettings()
    mosaic: MosaicSettings = MosaicSettings()
    train: TrainSettings = TrainSettings()

    def to_flat(self) -> FlatSettings:
        """Return all settings by dotted key, as built-in types."""
        sections = msgspec.json.decode(msgspec.json.encode(self))
        if isinstance(self.model, UserModelSettings):
            sections["model"] = {"kind": self.model.name, **self.model.values}
        return flatten_settings(sections)

    def replace(self, changes: Mapping[str, Any]) -> Recipe:
        """Return a validated copy with `changes` applied, such as `{"model.flu": False}`.

        Changing `model.kind` resets the model section to the defaults of that kind.
        """
        flat = self.to_flat()
        if (model_kind := changes.get("model.kind", flat["model.kind"])) != flat["model.kind"]:
            flat = msgspec.structs.replace(self, model=_build_default_model(str(model_kind))).to_flat()
        for name in changes:
            if name.endswith(".base"):
                raise LAA3DError(f"base is inside [{name.partition('.')[0]}]. Move it above the first section.")
            if name not in flat:
                suffix_matches = [key for key in flat if key.endswith(f".{name}")]
                hint = format_suggestion(suffix_matches[0] if suffix_matches else name, list(flat))
                raise LAA3DError(f"There is no setting {name!r}. {hint}")
        # An explicit train.epochs overrides train.sim_epochs and train.samples.
        if "train.epochs" in changes:
            flat |= {"train.sim_epochs": changes["train.epochs"], "train.samples": 0}
        sections = nest_settings(flat | dict(changes))
        if model_kind in MODEL_SETTINGS_BY_KIND:
            return convert_settings(sections, Recipe, "A setting")
        values = {name: value for name, value in sections.pop("model").items() if name != "kind"}
        recipe = convert_settings(sections, Recipe, "A setting")
        return msgspec.structs.replace(recipe, model=_build_user_model(model_kind, values))


def register_model(name: str) -> Callable[[ClassT], ClassT]:
    """Return a class decorator that makes a user-defined `torch.nn.Module` available as the recipe and kind `name`.

    The constructor receives `categories`, and its parameters with defaults are the recipe's model settings.
    `forward(image, K, targets=None)` receives a batch of `collate_batch`. With `targets` it returns a dict of mean
    losses, and without them one prediction for each image: a dict of tensors, or `Boxes`.
    """
    return MODELS.make_decorator(name, [*MODEL_SETTINGS_BY_KIND, *list_recipe_names()])


def _build_default_model(kind: str) -> AnyModel | UserModelSettings:
    return MODEL_SETTINGS_BY_KIND[kind]() if kind in MODEL_SETTINGS_BY_KIND else _build_user_model(kind, {})


def _build_user_model(kind: str, values: Mapping[str, Any]) -> UserModelSettings:
    if (plugin := MODELS.find_plugin(kind)) is None:
        suggestion = format_suggestion(kind, [*MODEL_SETTINGS_BY_KIND, *MODELS.plugins])
        raise LAA3DError(f"There is no model.kind {kind!r}. {suggestion} {IMPORT_HINT}")
    if "kind" in plugin.settings_type.__struct_fields__:
        raise LAA3DError(f"The setting kind of the model {kind!r} conflicts with model.kind. Rename the parameter.")
    return UserModelSettings(name=kind, values=msgspec.to_builtins(plugin.convert_settings(values)))


def list_recipe_names() -> list[str]:
    """Return the sorted names of the built-in recipes."""
    return sorted(path.stem for path in _BUILTIN_RECIPE_DIRECTORY.glob("*.toml"))


def load_recipe(source: Recipe | PathLike, changes: Mapping[str, Any] | None = None) -> Recipe:
    """Load a recipe and apply overrides.

    Args:
        source: The name of a built-in recipe or a registered model, the path of a TOML file, or a `Recipe`.
        changes: Overrides by dotted key, such as `{"train.lr": 3e-4}`.
    """
    recipe = source if isinstance(source, Recipe) else _resolve_recipe(str(source), Path.cwd(), ())
    return recipe.replace(changes or {})


def parse_overrides(assignments: Iterable[str] | None) -> FlatSettings:
    """Parse `assignments` such as `train.lr=3e-4`. A value is TOML, an unquoted string, or a size such as `512x256`."""
    overrides: FlatSettings = {}
    defaults = Recipe().to_flat()
    for assignment in assignments or ():
        name, separator, text = (part.strip() for part in assignment.partition("="))
        if not separator:
            raise LAA3DError(f"--set takes key=value, such as train.lr=3e-4, not {assignment!r}.")
        toml = f"[{text.replace('x', ',')}]" if name.endswith("size") and "x" in text else text
        try:
            value = msgspec.toml.decode(f"value = {toml}")["value"]
            overrides[name] = text if isinstance(defaults.get(name), str) and not isinstance(value, str) else value
        except (msgspec.DecodeError, ValueError, RecursionError):
            overrides[name] = text
    return overrides


def _resolve_recipe(name: str, base_directory: Path, child_paths: tuple[Path, ...]) -> Recipe:
    if name in list_recipe_names():
        return _read_recipe(_BUILTIN_RECIPE_DIRECTORY / f"{name}.toml", child_paths)
    if name.lower().endswith(".toml"):
        return _read_recipe(resolve_path(base_directory / os.path.expanduser(name)), child_paths)
    if MODELS.find_plugin(name):
        return Recipe(model=_build_user_model(name, {}))
    suggestion = format_suggestion(name, [*list_recipe_names(), *MODELS.plugins])
    raise NotFoundError(f"{name!r} is neither a built-in recipe nor a .toml file. {suggestion} {IMPORT_HINT}")


def _read_recipe(path: Path, child_paths: tuple[Path, ...]) -> Recipe:
    if path in child_paths:
        raise LAA3DError(f"{path} is its own base. Change or remove the key base.")
    changes = flatten_settings(read_toml(path))
    try:
        base = changes.pop("base", None)
        recipe = Recipe() if base is None else _resolve_recipe(str(base), path.parent, (*child_paths, path))
        return recipe.replace(changes)
    except LAA3DError as error:
        raise LAA3DError(f"{path}: {error}") from error


def nest_settings(flat: FlatSettings) -> dict[str, FlatSettings]:
    """Group the dotted keys of `flat` by section, as in a TOML file."""
    sections: dict[str, FlatSettings] = {}
    for name, value in flat.items():
        section, _, field = name.partition(".")
        sections.setdefault(section, {})[field] = value
    return sections


def flatten_settings(sections: Mapping[str, Any]) -> FlatSettings:
    """Convert `sections` to dotted keys; the inverse of `nest_settings`."""
    flat: FlatSettings = {}
    for name, value in sections.items():
        flat |= {f"{name}.{key}": item for key, item in value.items()} if isinstance(value, dict) else {name: value}
    return flat
