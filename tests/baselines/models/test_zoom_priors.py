"""Decoding with a known span or type, and the fusion of types along tracks, on hand-written estimates."""

import numpy as np
import pytest
from scipy.special import softmax

from laa3d_baselines import Detector, predict
from laa3d_baselines.data.catalog import Catalog, CatalogType
from laa3d_baselines.inference.fusion import EstimateTracker
from laa3d_baselines.models import build_model
from laa3d_baselines.models.prior import AircraftPrior
from laa3d_baselines.models.zoom.coding import encode_rotation
from laa3d_baselines.models.zoom.estimate import Estimate
from laa3d_devkit import Camera, LAA3DError, Transform
from laa3d_devkit.geometry import rotations
from tests.baselines import zooms

CAMERA = Camera(1000, 1000, 640, 360, 1280, 720)
CATALOG = Catalog(
    {"MAV": 100.0, "Helicopter": 300.0},
    (
        CatalogType("MAV", "small", (0.4, 0.3, 0.1)),
        CatalogType("MAV", "large", (0.8, 0.6, 0.2)),
        CatalogType("Helicopter", "twin", (12.0, 10.0, 3.0)),
    ),
)
SMALL, LARGE, TWIN = (0.9, 0.05, 0.05), (0.05, 0.9, 0.05), (0.05, 0.05, 0.9)
SPREAD = 0.02


@pytest.fixture(scope="module")
def model():
    return build_model(zooms.make_tiny_recipe(), CATALOG, pretrained=False)


def make_estimate(type_probability, span_rad=0.02, x=0.0):
    return Estimate(
        np.array([5.0]),
        np.log([type_probability]),
        np.array([[x, 0, 1]]) / np.hypot(x, 1),
        np.log(np.broadcast_to(span_rad, (1, 3))),
        np.zeros((1, 3, 3)),
        np.log([SPREAD]),
        encode_rotation(np.array([rotations.LEVEL])),
    )


def test_decode_with_span_gives_range_and_class_of_unseen_airframe(model):
    estimate = make_estimate(TWIN)
    assert model.decode_estimate(estimate)[0].range_m == pytest.approx(12 / 0.02)
    box = model.decode_estimate(estimate, AircraftPrior(span_m=0.18))[0]
    assert (box.category, box.aircraft_type) == ("MAV", None)
    assert box.range_m == pytest.approx(0.18 / 0.02)
    assert box.size == pytest.approx([0.18, 0.135, 0.045])
    assert box.range_std_m == pytest.approx(9 * SPREAD * np.sqrt(2))


def test_decode_with_span_marginalizes_apparent_size(model):
    # The span is the geometric mean of both MAV types' spans, so it favors neither.
    span_m = np.sqrt(0.4 * 0.8)
    box = model.decode_estimate(make_estimate((0.6, 0.2, 0.2), (0.02, 0.025, 0.1)), AircraftPrior(span_m))[0]
    assert box.range_m == pytest.approx(span_m / (0.02**0.75 * 0.025**0.25))
    assert box.range_std_m / box.range_m == pytest.approx(np.sqrt(2 * SPREAD**2 + 0.75 * 0.25 * np.log(1.25) ** 2))


def test_decode_with_span_names_type_of_that_span(model):
    assert model.decode_estimate(make_estimate((0.6, 0.3, 0.1)), AircraftPrior(0.8))[0].aircraft_type == "large"


def test_decode_with_type_uses_that_type(model):
    box = model.decode_estimate(make_estimate(TWIN, (0.02, 0.025, 0.1)), AircraftPrior(aircraft_type="LARGE"))[0]
    assert (box.category, box.aircraft_type) == ("MAV", "large")
    assert (box.range_m, box.range_std_m) == pytest.approx((32, 32 * SPREAD * np.sqrt(2)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"aircraft_type": "tello"}, "choose from: large, small, twin"),
        ({"aircraft_type": "small", "span_m": 1}, "either --span-m"),
        *(({"span_m": span_m}, "longest side in meters") for span_m in (0, -1, np.nan, 180, "1")),
    ],
)
def test_detector_rejects_invalid_prior(model, options, message):
    with pytest.raises(LAA3DError, match=message):
        Detector(model, (96, 64), "fp32")(np.zeros((64, 96, 3), np.uint8), CAMERA.resize(96, 64), **options)


def test_single_stage_model_rescales_to_span_and_rejects_type(run, toy):
    detector, sample = Detector.load(run), toy.get_sample(0)
    plain, scaled = (detector(sample.image, sample.camera, 0, span_m=span_m) for span_m in (None, 0.5))
    assert len(plain) and scaled.size.max(axis=1) == pytest.approx(0.5)
    np.testing.assert_allclose(scaled.box2d(sample.camera), plain.box2d(sample.camera), atol=1e-6)
    with pytest.raises(LAA3DError, match="requires a ZoomLAA checkpoint"):
        predict(detector, toy, aircraft_type="small")


def track_estimates(model, estimates, frame_rate_hz=10):
    tracker = EstimateTracker(model, frame_rate_hz)
    return [tracker.update(estimate, CAMERA) for estimate in estimates]


def test_tracker_keeps_id_class_and_range_when_type_flips(model):
    span_rad = np.linspace(0.02, 0.025, 12)
    probabilities = [SMALL, SMALL, TWIN, SMALL, LARGE, SMALL] * 2
    estimates = map(make_estimate, probabilities, span_rad, np.linspace(0, 0.05, 12))
    boxes = [box for (box,) in track_estimates(model, estimates)]
    assert {(box.track_id, box.category, box.aircraft_type) for box in boxes} == {("1", "MAV", "small")}
    assert [box.range_m for box in boxes] == pytest.approx(0.4 / span_rad)


def test_tracker_corrects_wrong_first_type_without_new_id(model):
    boxes = [box for (box,) in track_estimates(model, map(make_estimate, [TWIN, SMALL, SMALL, SMALL]))]
    assert {box.track_id for box in boxes} == {"1"}
    assert (boxes[0].range_m, boxes[-1].range_m) == pytest.approx((600, 20))


def test_tracker_weights_large_views_more(model):
    span_rad = np.geomspace(0.008, 0.06, 30)
    estimates = map(make_estimate, [LARGE] * 20 + [SMALL] * 10, span_rad)
    (box,) = track_estimates(model, estimates)[-1]
    assert (box.track_id, box.aircraft_type) == ("1", "small")


@pytest.mark.parametrize("frame_rate_hz", [5, 30])
def test_tracker_discounts_correlated_frames(model, frame_rate_hz):
    probability = (0.6, 0.4, 1e-30)
    (box,) = track_estimates(model, [make_estimate(probability)] * (frame_rate_hz + 1), frame_rate_hz)[-1]
    # One second is two samples with a correlation of 0.4, at any frame rate.
    fused_probability = softmax(2 / 1.4 * np.log([0.6, 0.4, 1e-4]))
    range_m = np.array([20, 40, 600])
    variance_m2 = fused_probability @ ((range_m - 20) ** 2 + 2 * (SPREAD * range_m) ** 2)
    assert box.range_std_m == pytest.approx(np.sqrt(variance_m2))


def test_tracker_separates_aircraft_and_coasts_through_miss(model):
    pair = [make_estimate(SMALL, x=-0.1), make_estimate(TWIN, 0.06, x=0.1)]
    empty = Estimate.make_empty(3)
    estimates = [empty, *(Estimate.concatenate(pair[::step]) for step in (1, -1, 1)), empty, pair[1]]
    tracks = track_estimates(model, estimates)
    assert [len(boxes) for boxes in tracks] == [0, 0, 2, 2, 2, 1]
    assert sorted(tracks[4].range_m) == pytest.approx([20, 200])
    assert tracks[5][0].track_id == tracks[2][tracks[2].category == "Helicopter"][0].track_id


def test_tracker_compensates_camera_rotation(model):
    tracker, track_ids = EstimateTracker(model, 10), []
    for angle_rad in (0, 0, 0, 0.4, -0.3):
        pose = Transform([np.cos(angle_rad / 2), 0, np.sin(angle_rad / 2), 0], [5, 0, 0])
        (box,) = tracker.update(make_estimate(SMALL, x=-np.tan(angle_rad)), CAMERA, world_T_camera=pose)
        track_ids.append(box.track_id)
    assert track_ids == ["1"] * 5
