from collections import Counter
from itertools import combinations

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from laa3d_devkit import Boxes, LAA3DError
from laa3d_devkit.geometry import iou_2d
from laa3d_devkit.sim import PRESETS
from laa3d_devkit.sim.aircraft import load_model
from laa3d_devkit.sim.motion.flight import compute_drag_per_s, simulate_flight
from laa3d_devkit.sim.motion.manoeuvres import MANEUVERS
from laa3d_devkit.sim.motion.recorded import read_recording
from laa3d_devkit.sim.sequence_plan import plan_sequences
from laa3d_devkit.sim.staged_sequence import StagedSequence
from tests.sim.helpers import stage_sequences

RANGES_M = {"MAV": 100, "eVTOL": 150, "Helicopter": 300}


def simulate_attitudes(name, path):
    return simulate_flight(load_model(name), "test", path, None, 0 * path, 0 * path, 0.1).world_T_body.matrix[:, :3, :3]


def test_simulate_flight_matches_coordinated_turn_bank_angle():
    speed, radius = 20, 80
    angle = np.arange(100) * 0.1 * speed / radius
    nose, left, _ = simulate_attitudes(
        "mapping-wing", np.c_[radius * np.cos(angle), radius * np.sin(angle), 50 + 0 * angle]
    )[50].T
    assert np.arcsin(-left[2]) == pytest.approx(np.arctan(speed**2 / radius / 9.81), abs=0.005)
    assert np.arctan2(nose[1], nose[0]) == pytest.approx(angle[50] + np.pi / 2, abs=0.005)


def test_simulate_flight_pitches_down_when_accelerating():
    t = np.arange(40) * 0.1
    nose = simulate_attitudes("racer", np.c_[2 * t**2 + t, 0 * t, 50 + 0 * t])[20, :, 0]
    drag = compute_drag_per_s(load_model("racer")) * 9
    assert np.arcsin(-nose[2]) == pytest.approx(np.arctan((4 + drag) / 9.81))


@pytest.mark.parametrize("manoeuvre", MANEUVERS)
def test_long_flights_satisfy_placement_constraints(manoeuvre):
    for sequence in stage_sequences(6, 300, manoeuvres=[manoeuvre], aircraft=(3, 6), crossing_share=0):
        assert len(sequence.flights) >= 3
        for flight in sequence.flights:
            poses = flight.world_T_body
            ranges = np.linalg.norm(poses.translation - sequence.world_T_camera.translation, axis=1)
            assert ranges.max() <= RANGES_M[flight.model.category]
            assert poses[:, None].apply(flight.model.mesh.vertices[::7])[..., 2].min() > -0.02
            assert np.linalg.norm(np.diff(poses.translation, 2, axis=0), axis=1).max() / 0.01 < 15
            attitudes = Rotation.from_matrix(poses.matrix[:, :3, :3])
            assert np.degrees((attitudes[:-1].inv() * attitudes[1:]).magnitude()).max() < 30
        for a, b in combinations(sequence.flights, 2):
            gap = np.linalg.norm(a.world_T_body.translation - b.world_T_body.translation, axis=1)
            assert gap.min() > (a.model.span_m + b.model.span_m) / 2


def test_landing_ends_level_on_ground():
    flights = [
        sequence.flights[0]
        for sequence in stage_sequences(6, 300, manoeuvres=["landing"], aircraft=(1, 1), rigs=["fixed"])
    ]
    landed = [
        flight for flight in flights if flight.world_T_body.translation[-1, 2] < flight.model.size_m[2] / 2 + 0.01
    ]
    assert len(landed) >= 3
    for flight in landed:
        first, *_, before, last = flight.world_T_body.matrix
        assert first[2, 3] > last[2, 3] + 1
        np.testing.assert_allclose(last, before, atol=0.01)
        assert last[2, 2] > 0.9999


def test_swarm_keeps_one_type_in_formation_and_in_view():
    for sequence in stage_sequences(4, 300, swarm_share=1, aircraft=(8, 12), rigs=["pan"]):
        swarm = sequence.flights[: sequence.plan.swarm_size]
        assert len(swarm) >= 6
        assert len({flight.model.name for flight in swarm}) == 1
        offsets = swarm[1].world_T_body.translation - swarm[0].world_T_body.translation
        assert offsets.std(axis=0).max() < np.linalg.norm(offsets, axis=1).mean()
        assert np.sum(sequence.compute_annotations()["track"] < len(swarm)) > 3 * 300


def test_crossing_aircraft_overlap_in_the_image():
    def has_overlap(sequence: StagedSequence):
        boxes = sequence.compute_annotations()
        pairs = [boxes["box2d"][boxes["frame"] == frame] for frame in range(30)]
        return any(len(pair) == 2 and iou_2d(pair[:1], pair[1:]).max() > 0 for pair in pairs)

    options = {"aircraft": (2, 2), "swarm_share": 0, "types": ["lifting-hexa"]}
    assert sum(map(has_overlap, stage_sequences(20, 30, crossing_share=1, **options))) >= 15
    assert sum(map(has_overlap, stage_sequences(20, 30, crossing_share=0, **options))) <= 7


@pytest.mark.parametrize(
    ("rig", "turns", "moves"),
    [("fixed", False, False), ("pan", True, False), ("handheld", True, False), ("flying", True, True)],
)
def test_rig_moves_by_type_and_keeps_target_in_view(rig, turns, moves):
    for sequence in stage_sequences(5, 100, rigs=[rig], aircraft=(1, 1), zoom_share=1):
        assert (np.ptp(sequence.world_T_camera.rotation, axis=0).max() > 0) == turns
        assert (np.ptp(sequence.world_T_camera.translation, axis=0).max() > 1) == moves
        assert 640 <= sequence.cameras.fx.min() < sequence.cameras.fx.max() <= 8000
        assert len(sequence.compute_annotations()["frame"]) >= (100 if turns else 1)


def write_log(path, mounting):
    """A level circle of 3 m at 1.5 m/s, logged by a sensor that is mounted askew."""
    t = np.arange(0, 8 * np.pi, 0.02)
    sensor = Rotation.from_euler("z", t[:, None] / 2) * mounting
    np.savetxt(path, np.c_[1e9 + t, 3 * np.cos(t / 2), 3 * np.sin(t / 2), 0 * t, sensor.as_quat()], header="t x y z")
    return str(path)


def test_replay_preserves_scale_and_speed_upright(tmp_path):
    log = write_log(tmp_path / "log.txt", Rotation.from_euler("y", -110, degrees=True))
    (sequence,) = stage_sequences(1, 130, recordings=[log], aircraft=(1, 1))
    poses = sequence.flights[0].world_T_body
    np.testing.assert_allclose(np.linalg.norm(np.diff(poses.translation, axis=0), axis=1), 0.15, atol=1e-3)
    np.testing.assert_allclose(np.ptp(poses.translation, axis=0), [6, 6, 0], atol=0.01)
    assert poses.matrix[:, 2, 2].min() > np.cos(np.radians(5))


def test_replay_is_upright_with_sideways_sensor(real_data):
    log = str(real_data / "flight-6dof/euroc_mav/V1_01_easy.txt")
    for sequence in stage_sequences(3, 300, recordings=[log], aircraft=(1, 3)):
        assert sequence.flights[0].maneuver == "replay"
        assert sequence.flights[0].world_T_body.matrix[:, 2, 2].min() > np.cos(np.radians(20))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "less than a second"),
        ("0 0 0 0 0 0 0 1\n1 0 0\n", "line 2"),
        ("# t\n0 0 0 0 0 0 0 1\n0 0 0 0 0 0 0 1\n", "line 3.*later"),
        ("0 0 0 0 0 0 0 0\n", "line 1.*quaternion"),
        ("".join(f"{t} 0 0 0 0 0 0 1\n" for t in (0, 1, 2, 1e300)), "line 4.*over a day"),
        ("0 0 0 0 0 0 0 1\n1 3000 0 0 0 0 0 1\n", "meters and seconds"),
    ],
)
def test_read_recording_rejects_invalid_file(tmp_path, text, message):
    (tmp_path / "log.txt").write_text(text)
    with pytest.raises(LAA3DError, match=message):
        read_recording(str(tmp_path / "log.txt"))


def test_plan_rejects_recording_shorter_than_sequence(tmp_path):
    with pytest.raises(LAA3DError, match=r"lasts 25\.1 s"):
        stage_sequences(1, 300, recordings=[write_log(tmp_path / "log.txt", Rotation.identity())])


@pytest.mark.parametrize(("preset", "frames"), [("mini", 300), ("small", 15_000), ("full", 600_000)])
def test_presets_are_split_60_20_20(preset, frames):
    counts = [split.sequences * split.frames for split in PRESETS[preset].splits]
    assert counts == [frames * 3 // 5, frames // 5, frames // 5]


@pytest.mark.parametrize("split", ["val", "test"])
def test_small_preset_is_balanced_and_difficult(split):
    settings = PRESETS["small"]
    sequence_plans = [sequence_plan for sequence_plan in plan_sequences(settings, 0) if sequence_plan.split == split]
    assert set(Counter(sequence_plan.background for sequence_plan in sequence_plans).values()) == {12, 13}
    assert set(Counter(sequence_plan.condition for sequence_plan in sequence_plans).values()) == {12, 13}
    assert len({(sequence_plan.background, sequence_plan.condition) for sequence_plan in sequence_plans}) == 64
    sizes_px, ranges_m, classes = [], [], []
    for sequence in (StagedSequence.from_plan(sequence_plan, settings) for sequence_plan in sequence_plans):
        rows = sequence.compute_annotations()
        boxes = Boxes(rows["center"], rows["size"], rows["rotation"])
        sizes_px += boxes.size_px(sequence.cameras.take(rows["frame"])).tolist()
        ranges_m += boxes.range_m.tolist()
        classes += [sequence.flights[track].model.category for track in rows["track"]]
    assert np.mean(np.less(sizes_px, 32)) >= 0.25
    assert np.median(sizes_px) < 80
    assert np.median(ranges_m) < 100
    fractions = [classes.count(name) / len(classes) for name in RANGES_M]
    np.testing.assert_allclose(fractions, [0.57, 0.33, 0.10], atol=0.025)


def test_plan_excludes_held_out_types_only_from_train():
    sequence_plans = plan_sequences(PRESETS["small"].replace(held_out_types=["racer", "taxi-16"]), 0)
    assert {
        sequence_plan.split for sequence_plan in sequence_plans if {"racer", "taxi-16"} & set(sequence_plan.aircraft)
    } == {"val", "test"}
