"""PyTorch baselines for LAA3D: recipes, a shared trainer and monocular 3D detectors."""

from typing import TYPE_CHECKING

from laa3d_devkit.utils.imports import make_lazy_importers

__all__ = [
    "Detector",
    "Recipe",
    "export_onnx",
    "lift",
    "load_recipe",
    "predict",
    "register_model",
    "register_tracker",
    "train",
]

if TYPE_CHECKING:
    from laa3d_baselines.config.recipe import Recipe, load_recipe, register_model
    from laa3d_baselines.inference.detector import Detector
    from laa3d_baselines.inference.lifting import lift
    from laa3d_baselines.inference.onnx_export import export_onnx
    from laa3d_baselines.inference.prediction import predict
    from laa3d_baselines.tracking.settings import register_tracker
    from laa3d_baselines.training.detection import train
else:
    _MODULE_BY_NAME = {
        "Detector": "inference.detector",
        "Recipe": "config.recipe",
        "export_onnx": "inference.onnx_export",
        "lift": "inference.lifting",
        "load_recipe": "config.recipe",
        "predict": "inference.prediction",
        "register_model": "config.recipe",
        "register_tracker": "tracking.settings",
        "train": "training.detection",
    }
    __getattr__, __dir__ = make_lazy_importers(__name__, _MODULE_BY_NAME)
