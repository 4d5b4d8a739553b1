"""A ZoomLAA recipe that trains quickly."""

from tests.baselines import toys

TINY_SETTINGS = {
    "model.finder": "test_convnext",
    "model.crop_size": [64, 64],
    "model.crops": 6,
    "model.decoy_share": 0.2,
}


def make_tiny_recipe(changes=None):
    return toys.make_tiny_recipe(TINY_SETTINGS | (changes or {}), "zoomlaa-cpu")
