import numpy as np

from laa3d_devkit.geometry import LEVEL, Transform
from laa3d_devkit.sim import PRESETS
from laa3d_devkit.sim.aircraft.shapes import PaintRegion
from laa3d_devkit.sim.sampling import make_rng
from laa3d_devkit.sim.scenery.polygons import sort_front_to_back
from laa3d_devkit.sim.scenery.weather import Weather
from laa3d_devkit.sim.scenery.world import World
from laa3d_devkit.sim.sequence_plan import plan_sequences
from laa3d_devkit.sim.staged_sequence import StagedSequence

TINY_SETTINGS = {"image_size": (320, 180), "focal_px": (200, 900)}
BLACK_PALETTE = np.zeros((len(PaintRegion), 4))
LOOKING_EAST = (Transform(translation=[0, 0, 10]) @ Transform(LEVEL).inverse()).matrix


def make_splits(sequences, frames, name="train"):
    return [{"name": name, "sequences": sequences, "frames": frames}]


def stage_sequences(sequences, frames, seed=0, **changes) -> list[StagedSequence]:
    settings = PRESETS["small"].replace(splits=make_splits(sequences, frames), **changes)
    return [StagedSequence.from_plan(sequence_plan, settings) for sequence_plan in plan_sequences(settings, seed)]


def make_world(*batches, condition="clear"):
    weather = Weather.sample_preset(make_rng(0, "test"), condition)
    return World(weather, sort_front_to_back(batches), weather.horizon)


def get_mask_bounds(mask):
    rows, columns = np.nonzero(mask)
    return np.array([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])
