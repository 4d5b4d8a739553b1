from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import pytest
from msgspec import Meta

from laa3d_baselines import register_tracker, registry
from laa3d_baselines.tracking import Tracker, TrackerSettings, fit_tracker, load_tracker, track
from laa3d_devkit import Boxes, LAA3DError
from laa3d_devkit.eval import evaluate_tracking
from laa3d_devkit.tables.table_files import write_table
from tests.baselines.inference.test_prediction import command  # noqa: F401
from tests.scenes import make_box_row, make_dataset, to_results

# In each sequence, two aircraft of different classes move 0.5 m per frame, 5 m apart.
ROWS = [
    make_box_row(frame / 2 + offset_m, frame=frame, sequence=name, split=name, track_id=offset_m, category=category)
    for name in ("train", "test")
    for frame in range(8)
    for offset_m, category in ((0, "MAV"), (5, "eVTOL"))
]
TRACKER_MODULE = """
from laa3d_baselines import register_tracker
from tests.baselines.plugins.test_user_trackers import Nearest

register_tracker("nearest")(Nearest)
"""


class Nearest:
    def __init__(self, gate_m: float = 0.2, decay: Annotated[float, Meta(le=1)] = 0.5, mode: Literal["a", "b"] = "a"):
        self.gate_m, self.decay, self.mode = gate_m, decay, mode
        self.centers, self.track_count = {}, 0

    def update(self, boxes):
        previous, self.centers = self.centers, {}
        for center in boxes.center:
            matches = [key for key, other in previous.items() if np.linalg.norm(center - other) < self.gate_m]
            self.track_count += not matches
            self.centers[matches[0] if matches else self.track_count] = center
        return boxes.replace(track_id=list(self.centers))


@pytest.fixture
def ds(tmp_path):
    return make_dataset(tmp_path / "data", ROWS)


@pytest.fixture
def detections(tmp_path):
    write_table(tmp_path / "detections.csv", to_results(ROWS))
    return tmp_path / "detections.csv"


def test_track_copies_tracker_object_for_each_sequence_and_class(ds, detections):
    tracker = Nearest(gate_m=10)  # one shared instance would confuse the two aircraft
    tracks = track(ds, detections, tracker)
    assert evaluate_tracking(ds, tracks, split="all").hota == 100
    assert set(tracks["track_id"].to_pylist()) == {"1", "2"} and tracker.track_count == 0
    assert len(set(track(ds, detections, Nearest(), split="test")["track_id"].to_pylist())) == 16


def test_track_accepts_builtin_tracker_object(ds, detections):
    assert track(ds, detections, Tracker("ab3dmot")).equals(track(ds, detections, "ab3dmot"))


def test_fit_tracker_widens_gate_of_object_within_constraints(ds, detections):
    settings = fit_tracker(ds, detections, Nearest(gate_m=0.1, decay=0.7), split="train", rounds=1)
    assert settings.classes["MAV"] == {"gate_m": 0.9, "decay": 0.7, "mode": "a"}
    assert evaluate_tracking(ds, track(ds, detections, settings, split="test"), split="test").hota == 100


def test_streaming_tracker_matches_track_with_class_settings(ds, detections):
    register_tracker("nearest")(Nearest)
    settings, test_set = TrackerSettings(tracker="nearest", classes={"mav": {"gate_m": 1}}), ds.select(split="test")
    tracker = Tracker(settings)
    frames = [tracker.update(test_set.get_sample(index).boxes) for index in range(8)]
    assert frames[-1].track_id.tolist() == ["1", "9"] and not len(tracker.update(Boxes([], [])))
    track_ids = [track_id for boxes in frames for track_id in boxes.track_id]
    assert track_ids == track(test_set, detections, settings)["track_id"].to_pylist()


def test_update_receives_declared_arguments_and_drops_untracked_boxes():
    calls = []

    @register_tracker("recorder")
    class Recorder:
        def __init__(self, frame_rate_hz):
            calls.append(frame_rate_hz)

        def update(self, boxes, elapsed_s):
            calls.append(elapsed_s)
            return boxes.replace(track_id=[-1, "x"])

    boxes = Boxes([[0, 0, 9], [0, 0, 7]], [1, 1, 1], [1, 0, 0, 0], category="MAV", score=[0.2, 0.9])
    assert Tracker("recorder", frame_rate_hz=4).update(boxes, elapsed_frames=2).score.tolist() == [0.2]
    assert calls == [4, 0.5]


@pytest.mark.parametrize(
    ("update", "message"),
    [
        (lambda boxes: None, "Faulty.update must return Boxes.*got NoneType"),
        (lambda boxes: boxes.replace(track_id=None), "Boxes without one"),
        (lambda boxes: Boxes.concatenate([boxes, boxes]).replace(track_id=3), "same track_id twice"),
    ],
)
def test_track_rejects_invalid_tracker_output(ds, detections, update, message):
    with pytest.raises(LAA3DError, match=message):
        track(ds, detections, type("Faulty", (), {"update": staticmethod(update)})())


def test_track_rejects_class_offline_mode_and_unknown_setting(ds, detections):
    with pytest.raises(LAA3DError, match="instance with update"):
        track(ds, detections, Nearest)
    with pytest.raises(LAA3DError, match="Only the tracker ray has an offline mode"):
        track(ds, detections, Nearest(), offline=True)
    register_tracker("nearest")(Nearest)
    with pytest.raises(LAA3DError, match="unknown field `gate`"):
        TrackerSettings(tracker="nearest", all={"gate": 1})


def test_cli_fits_and_runs_imported_tracker(command, ds, detections):  # noqa: F811
    Path("user_tracker.py").write_text(TRACKER_MODULE)
    fit_arguments = ("fit-tracker", ds.root, detections, "--tracker", "nearest", "--rounds", 1, "--out", "fit.toml")
    assert "--import MODULE" in command(*fit_arguments, "--split", "train")
    assert "settings of nearest" in command(*fit_arguments, "--where", "split=train", "--import", "user_tracker")
    track_arguments = ("track", ds.root, detections, "--tracker", "fit.toml", "--out", "tracks.csv")
    assert "16 boxes" in command(*track_arguments, "--where", "sequence=test", "--import", "./user_tracker.py")
    assert evaluate_tracking(ds, "tracks.csv", split="test").hota == 100
    registry.TRACKERS.plugins.clear()
    with pytest.raises(LAA3DError, match=r"fit.toml: There is no tracker 'nearest'.*--import"):
        load_tracker("fit.toml")


def test_entry_point_registers_tracker_despite_broken_neighbor(monkeypatch, tmp_path, caplog):
    Path("user_tracker.py").write_text(TRACKER_MODULE)
    (metadata_directory := tmp_path / "example-1.dist-info").mkdir()
    (metadata_directory / "METADATA").write_text("Name: example\nVersion: 1\n")
    entry_points = "[laa3d_baselines.plugins]\nbroken = user_missing\nnearest = user_tracker\n"
    (metadata_directory / "entry_points.txt").write_text(entry_points)
    monkeypatch.syspath_prepend(tmp_path)
    assert load_tracker("nearest").of("MAV").gate_m == 0.2
    assert "user_missing" in caplog.text


@pytest.mark.parametrize(
    ("name", "user_class", "message"),
    [
        ("Ray", Nearest, "is built in"),
        ("a/b", Nearest, "must consist of"),
        (Nearest, Nearest, "@register_tracker"),
        ("x", str, "method update"),
        ("x", type("Required", (Nearest,), {"__init__": lambda self, gate_m: None}), "gate_m of Required has no"),
        ("nearest", type("Other", (Nearest,), {"__module__": "other"}), "already registered"),
    ],
)
def test_register_tracker_rejects_invalid_arguments(name, user_class, message):
    register_tracker("nearest")(register_tracker("nearest")(Nearest))
    with pytest.raises(LAA3DError, match=message):
        register_tracker(name)(user_class)


@pytest.mark.parametrize(
    ("source", "message"),
    [("user_absent", "no such module"), ("a/b", "no such module"), ("a.py", "no such file"), ("json", "Rename")],
)
def test_import_user_module_names_invalid_source(source, message):
    Path("json.py").touch()
    with pytest.raises(LAA3DError, match=message):
        registry.import_user_module(source)


def test_import_user_module_finds_package_and_reports_missing_dependency():
    Path("user_package").mkdir()
    Path("user_package/trackers.py").write_text(TRACKER_MODULE + "import user_dependency\n")
    with pytest.raises(ModuleNotFoundError, match="user_dependency"):
        registry.import_user_module("user_package.trackers")
    assert "nearest" in registry.TRACKERS.plugins
