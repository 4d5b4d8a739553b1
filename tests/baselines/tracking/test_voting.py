import numpy as np
import pytest

from laa3d_baselines.tracking import FusingTracker, track
from laa3d_devkit import LAA3D, Boxes, Camera, DatasetWriter, LAA3DError
from laa3d_devkit.geometry import rotations

CAMERA = Camera(1000, 1000, 640, 360, 1280, 720)
TYPES = {"quad": ("MAV", 0.5), "twin": ("Helicopter", 12.0)}
FLIPPING_TYPES = ["quad", "quad", "twin", "quad", "twin", "quad"]


def make_detection(type_name):
    """Return an aircraft that spans 0.025 rad, at the range that `type_name` implies."""
    category, span_m = TYPES[type_name]
    size_m = span_m * np.array([1, 0.8, 0.3])
    return Boxes([0, 0, 40 * span_m], size_m, rotations.LEVEL, category=category, aircraft_type=type_name, score=0.8)


def test_fusing_tracker_keeps_id_type_and_range_when_type_flips():
    tracker = FusingTracker()
    for type_name in FLIPPING_TYPES:
        (box,) = tracker.update(make_detection(type_name), CAMERA)
        assert (box.track_id, box.category, box.aircraft_type) == ("1", "MAV", "quad")
        assert (box.range_m, *box.size) == pytest.approx((20, 0.5, 0.4, 0.15))
    assert [len(tracker.update(Boxes([], []))) for _ in range(2)] == [1, 0]


def test_track_fuses_each_sequence_separately(tmp_path):
    detections = {}
    with DatasetWriter(tmp_path) as writer:
        for sequence, type_names in {"a": FLIPPING_TYPES, "b": ["twin"] * 3}.items():
            writer.add_sequence(sequence, frame_rate_hz=10)
            for number, type_name in enumerate(type_names):
                writer.add_frame(sequence, number, make_detection(type_names[0]).replace(score=None), CAMERA)
                detections[f"{sequence}/{number}"] = make_detection(type_name)
    tracks = track(LAA3D(tmp_path), detections, fuse=True)
    assert tracks["z"].to_pylist() == pytest.approx([20] * 6 + [480] * 3)
    assert tracks["track_id"].to_pylist() == ["1"] * 9
    with pytest.raises(LAA3DError, match="Omit --offline"):
        track(LAA3D(tmp_path), detections, fuse=True, offline=True)
