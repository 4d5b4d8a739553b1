import numpy as np
import pytest

from laa3d_devkit import LAA3D, Boxes, Camera, DatasetWriter, Transform
from laa3d_devkit.geometry import angle_between_deg, yaw_pitch_roll_deg_to_quaternion
from laa3d_devkit.media import write_image

SEQUENCES = ("../../up", "0007", 'harbour/Zürich "1"', "plain")
SIZES = {"MAV": (0.5, 0.4, 0.2), "eVTOL": (5.0, 7.0, 2.0), "Helicopter": (12.0, 3.0, 3.456)}


@pytest.fixture(scope="session")
def flights(tmp_path_factory):
    """Awkward on purpose: odd names, gaps, zoom, tilt, overlapping splits, empty and unlabelled frames."""
    root, rng = tmp_path_factory.mktemp("flights"), np.random.default_rng(0)
    with DatasetWriter(root) as writer:
        writer.add_aircraft_type("quad", "MAV", size=SIZES["MAV"], keypoints={"nose": (0.25, 0, 0), "top": (0, 0, 0.1)})
        for index, name in enumerate(SEQUENCES):
            writer.add_sequence(name, frame_rate_hz=25 if index else None, weather="rain", tags={"site": name})
            for step in range(6):
                center = rng.uniform((-8, -4, 40), (8, 4, 90), (3, 3))
                center[2, 0] += 300 * (step == 5)  # outside the image
                angles = rng.uniform((-180, -60, -60), (180, 60, 60), (3, 3))
                boxes = Boxes(
                    center,
                    list(SIZES.values()),
                    yaw_pitch_roll_deg_to_quaternion(angles),
                    category=list(SIZES),
                    track_id=["a b", "7", "7"] if index % 2 else ["3", "1", "20"],
                    aircraft_type=["quad", None, None],
                )
                image = f"images/{index}/{step}.jpg"
                write_image(root / image, np.full((48, 64, 3), 10 * step + index, np.uint8))
                writer.add_frame(
                    name,
                    3 * step + index,
                    {2: [], 3: None}.get(step, boxes) if index == 2 else boxes,
                    Camera(100 + 5 * step, 101 + 5 * step, 31, 25, 64, 48),
                    image=image,
                    split=[["train"], ["train" if step < 3 else "val"], ["val", "val2"], ["test"]][index],
                    timestamp=step / 10 if index == 1 else None,
                    world_T_camera=Transform(rng.normal(size=4), rng.normal(0, 50, 3)) if index == 2 else None,
                    visibility=[0.3, 1.0, np.nan],
                )
    return LAA3D(root)


def assert_same(found, expected, *, identities=True):
    """The labelled frames of two datasets agree: names and splits exactly, boxes to 1 mm and 0.01 degrees."""
    frames = [frame for frame in expected.frame if frame.labelled]
    assert [frame.token for frame in found.frame] == [frame.token for frame in frames]
    for actual, expected_record in zip(found.frame, frames, strict=True):
        assert (actual.splits, actual.timestamp, actual.world_T_camera) == (
            expected_record.splits,
            expected_record.timestamp,
            expected_record.world_T_camera,
        )
        np.testing.assert_allclose(actual.camera.K, expected_record.camera.K, atol=1e-5)
        assert (actual.image_width, actual.image_height) == (expected_record.image_width, expected_record.image_height)
        a, b = (
            sorted((ds.get("annotation", t) for t in f.annotations), key=lambda r: r.center[2])
            for ds, f in ((found, actual), (expected, expected_record))
        )
        for name in ("category", "aircraft_type", "visibility", *["track_id"] * identities):
            assert [each[name] for each in a] == [each[name] for each in b]
        for x, y in zip(a, b, strict=True):
            np.testing.assert_allclose([x.center, x.size], [y.center, y.size], atol=1e-3, rtol=0)
            assert (x.rotation is None) == (y.rotation is None)
            assert x.rotation is None or angle_between_deg(x.rotation, y.rotation) < 0.01
