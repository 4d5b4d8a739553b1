"""Detection models. `base` defines their interface, and `build_model` creates one from a recipe."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from laa3d_baselines.config.model_sections import (
    DetrSettings,
    UserModelSettings,
    Yolo6DSettings,
    YoloV5Settings,
    YoloXSettings,
)
from laa3d_baselines.config.recipe import MODEL_SETTINGS_BY_KIND, Recipe
from laa3d_baselines.config.sections import CenterSettings, ZoomSettings
from laa3d_baselines.data.catalog import Catalog
from laa3d_baselines.models.base import DetectionModel
from laa3d_baselines.models.center.model import CenterModel
from laa3d_baselines.models.detr.model import DetrModel
from laa3d_baselines.models.user_model import UserModel, require_registered_model
from laa3d_baselines.models.yolo.model import Yolo6D, YoloV5, YoloX
from laa3d_baselines.models.zoom.model import ZoomModel
from laa3d_devkit import LAA3DError

__all__ = ["DetectionModel", "build_model", "restore_model"]


def restore_model(
    recipe: Mapping[str, Any], data: Mapping[str, Any], weights: Mapping[str, Tensor] | None
) -> DetectionModel[Any]:
    """Rebuild a model from the `recipe`, `data` and `weights` of a checkpoint. None leaves the weights random."""
    catalog = Catalog.from_data(data)
    if (kind := recipe["model.kind"]) not in MODEL_SETTINGS_BY_KIND:
        require_registered_model(kind, data)
    model = build_model(Recipe().replace(recipe), catalog, pretrained=False)
    if weights is not None:
        try:
            model.load_state_dict(weights)
        except RuntimeError as error:
            source = f"the version of the model {kind!r}" if isinstance(model, UserModel) else "the timm version"
            raise LAA3DError(
                f"The checkpoint's weights do not match its recipe. Use {source} that trained it."
            ) from error
    return model


def build_model(recipe: Recipe, catalog: Catalog, *, pretrained: bool) -> DetectionModel[Any]:
    """Build the model of `recipe` for the classes and types of `catalog`. `pretrained` loads ImageNet weights."""
    match recipe.model:
        case UserModelSettings():
            return UserModel(recipe.model, catalog, pretrained=pretrained)
        case CenterSettings():
            return CenterModel(recipe.model, catalog, pretrained=pretrained)
        case ZoomSettings():
            return ZoomModel(recipe.model, catalog, pretrained=pretrained)
        case DetrSettings():
            return DetrModel(recipe.model, catalog, recipe.data.input_size, pretrained=pretrained)
        case Yolo6DSettings():
            return Yolo6D(recipe.model, catalog, pretrained=pretrained)
        case YoloV5Settings():
            return YoloV5(recipe.model, catalog, pretrained=pretrained)
        case YoloXSettings():
            return YoloX(recipe.model, catalog, pretrained=pretrained)
