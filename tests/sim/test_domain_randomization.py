import numpy as np
import pytest

from laa3d_devkit.sim import simulate
from laa3d_devkit.sim.aircraft import load_model
from laa3d_devkit.sim.aircraft.variants import build_variant
from tests.sim.helpers import TINY_SETTINGS, make_splits, stage_sequences


@pytest.mark.parametrize("type_name", ["racer", "tilt-rotor-6", "light-twin"])
def test_variant_keeps_the_span_and_is_centered(type_name):
    model = load_model(type_name)
    variant = build_variant(model, 3)
    assert variant.span_m == pytest.approx(model.span_m)
    assert not np.allclose(variant.size_m, model.size_m, rtol=0.01)
    assert variant.hull.min(axis=0) == pytest.approx(-variant.hull.max(axis=0))


@pytest.mark.parametrize("variant_share", [0, 1])
def test_variant_share_selects_the_varied_aircraft(variant_share):
    models = [
        flight.model for sequence in stage_sequences(4, 1, variant_share=variant_share) for flight in sequence.flights
    ]
    assert {model is not load_model(model.name) for model in models} == {bool(variant_share)}


def test_compression_changes_pixels_slightly_and_no_label(tmp_path):
    settings = TINY_SETTINGS | {"splits": make_splits(1, 3), "image_size": (321, 181)}
    original, compressed = (
        simulate(tmp_path / str(fraction), compression_share=fraction, **settings) for fraction in (0, 1)
    )
    assert compressed.annotation.to_arrow().equals(original.annotation.to_arrow())
    for before, after in zip(original.iter_frames(), compressed.iter_frames(), strict=True):
        assert 0 < np.abs(after.image.astype(float) - before.image).mean() < 12
