"""DETR and YOLO models that are small enough to train quickly."""

import numpy as np
import torch

from laa3d_baselines import load_recipe
from laa3d_baselines.data.catalog import Catalog, CatalogType
from laa3d_baselines.data.labeled_image import LabeledImage
from laa3d_baselines.models import build_model
from laa3d_devkit import Camera
from laa3d_devkit.geometry import angle_between_deg
from tests.baselines import toys

DETRS, YOLOS = ("monodetr", "monodgp"), ("yolo6d", "yolov5-6d", "yolox-6d")
METHODS = DETRS + YOLOS

TINY_SETTINGS = {name: value for name, value in toys.TINY_SETTINGS.items() if not name.endswith("_width")}
"""Settings that are valid for every model kind."""
_DETR = {"model.width": 32, "model.heads": 2, "model.queries": 8, "model.groups": 2, "model.decoder_layers": 2}
_SIZES = {"monodetr": _DETR, "monodgp": _DETR, "yolo6d": {"model.width": 64}}

CAMERA = Camera(300, 300, 48, 32, 96, 64)
CATALOG = Catalog(
    {"MAV": 100.0, "eVTOL": 150.0, "Helicopter": 300.0},
    (
        *(CatalogType(name, None, toys.SIZES_M[name]) for name in toys.CLASSES),
        CatalogType("MAV", "mini", (0.3, 0.4, 0.1)),
    ),
)


def make_tiny_recipe(method, changes=None):
    return load_recipe(f"{method}-cpu", TINY_SETTINGS | _SIZES.get(method, {"model.width": 16}) | (changes or {}))


def build_tiny_model(method, changes=None):
    torch.manual_seed(0)
    return build_model(make_tiny_recipe(method, changes), CATALOG, pretrained=False)


def make_labeled_image(boxes, camera=CAMERA, ignored_px=()):
    image = toys.render_cuboids(camera, boxes[(boxes.corners()[..., 2] > 0).all(1)])
    return LabeledImage(image, camera, boxes, boxes.box2d(camera), np.reshape(ignored_px, (-1, 4)) * 1.0)


def generate_varied_images():
    """Yield two images of different sizes, from a distorting wide lens and a long lens, with random rotations."""
    rng = np.random.default_rng(0)
    for camera in (
        Camera(200, 210, 150, 70, 320, 150, (-0.2, 0.05, 0.001, -0.002, 0)),
        Camera(5e3, 5e3, 90, 99, 200, 192),
    ):
        boxes = toys.sample_boxes(rng, camera).replace(rotation=rng.normal(size=(3, 4)))
        yield make_labeled_image(boxes, camera)


def assert_same_poses(actual, expected):
    assert sorted(actual.category) == sorted(expected.category)
    actual, expected = (boxes[np.argsort(boxes.category)] for boxes in (actual, expected))
    np.testing.assert_allclose(actual.center, expected.center, rtol=1e-4, atol=1e-3)
    np.testing.assert_allclose(actual.size, expected.size, rtol=1e-5)
    assert angle_between_deg(actual.rotation, expected.rotation).max() < 0.05
