import signal
import subprocess
import sys
import urllib.request

import cv2
import msgspec
import numpy as np
import PIL.Image
import pytest
from scipy.spatial.transform import Rotation, Slerp

from laa3d_devkit import LAA3D, Box, Camera, DatasetWriter, LAA3DError, Transform
from laa3d_devkit.geometry import angle_between_deg, yaw_pitch_roll_deg_to_quaternion
from laa3d_devkit.labeling import Session
from laa3d_devkit.labeling.actions import Accept, Adjust, Describe, Fill, MarkEmpty, Place, Redo, Remove, Review, Undo
from laa3d_devkit.labeling.server import make_app
from laa3d_devkit.sim.aircraft import load_model
from tests.scenes import make_box_row, make_dataset

CAMERA = Camera(1200, 1200, 640, 360, 1280, 720, (-0.2, 0.05, 0, 0))
TIMES_S = [0, 0.1, 0.2, 0.6, 0.7, 0.8, 1.0, 1.1]
KEY, TYPE = "Helicopter:1", "light-twin"


def world_R_camera(frame):
    return Rotation.from_euler("xz", [-80, 5 * np.sin(frame)], degrees=True)


def project_keypoints(points_body, position, rotation):
    return cv2.projectPoints(points_body, rotation.as_rotvec(), position, CAMERA.K, np.array(CAMERA.distortion))[0][
        :, 0
    ]


def get_ground_truth(frame):
    """A straight flight with a steady turn, seen by a camera that swings."""
    turn = Slerp([0, 1.1], Rotation.from_euler("z", [[20], [70]], degrees=True))(TIMES_S[frame])
    return world_R_camera(frame).inv().apply([10 * TIMES_S[frame] - 20, 90, 30]), world_R_camera(frame).inv() * turn


def make_place_action(frame, key=KEY):
    keypoints = load_model(TYPE).keypoints
    pixels = project_keypoints(np.array(list(keypoints.values())), *get_ground_truth(frame)).tolist()
    return Place(frame, key, dict(zip(keypoints, map(tuple, pixels), strict=True)), TYPE)


@pytest.fixture
def root(tmp_path):
    with DatasetWriter(tmp_path / "ds") as writer:
        for frame, time_s in enumerate(TIMES_S):
            pose = Transform(np.roll(world_R_camera(frame).as_quat(), 1))
            writer.add_frame("s", frame, None, CAMERA, timestamp=time_s, world_T_camera=pose, image=f"{frame}.jpg")
        writer.add_frame("blind", 0, None)
    return tmp_path / "ds"


def get_keyframe_pattern(root):
    """K for a keyframe, i for an interpolated box, 0 for an empty frame and . for an unlabelled one."""
    ds = LAA3D(root, image_root=root).select(sequence="s")
    marks = [f.annotations and ("K" if ds.annotation[f.annotations[0]].keyframe else "i") for f in ds.frame]
    return "".join(mark or ".0"[frame.labelled] for mark, frame in zip(marks, ds.frame, strict=True))


def test_interpolation_uses_timestamps_and_world_frame(root):
    with Session(root) as session:
        fit = session.apply("s", make_place_action(0))["fit"]
        session.apply("s", make_place_action(6))
    assert fit.rms_px < 1e-4 and 0.2 < fit.range_std_m < 3 and get_keyframe_pattern(root) == "KiiiiiK."
    ds = LAA3D(root)
    for frame, annotation in enumerate(ds.annotation):
        position, rotation = get_ground_truth(frame)
        np.testing.assert_allclose(annotation.center, position, atol=1e-3)
        assert angle_between_deg(annotation.rotation, np.roll(rotation.as_quat(), 1)) < 0.01
    assert (root / ds.aircraft_type[TYPE].mesh).is_file() and ds.selection.store.journal_bytes == 0


def test_undo_reverts_keyframe_and_gap_edits(root):
    session, seen_so_far = Session(root), [LAA3D(root).to_arrow()]
    steps = [
        (make_place_action(1), ".K......"),
        (make_place_action(6), ".KiiiiK."),
        (Adjust(3, KEY, shift_px=(5, 0)), ".KiKiiK."),
        (Remove(4, KEY), ".KiK..K."),
        (Adjust(3, KEY, range_factor=1.1), ".KiK..K."),
        (MarkEmpty(4, onwards=True), ".KiK00K."),
        (Fill(5, KEY), ".KiKiiK."),
        (Remove(3, KEY), ".KiiiiK."),
        (Adjust(2, KEY, size_factor=(1, 2, 1)), ".KiiiiK."),
        (Adjust(7, KEY), ".KiiiiKK"),
        (Remove(1, KEY), "......KK"),
        (Remove(0, KEY, whole_track=True), "........"),
    ]
    for action, expected in steps:
        session.apply("s", action)
        assert get_keyframe_pattern(root) == expected
        seen_so_far.append(LAA3D(root).to_arrow())
    for action, tables in ((Undo(), seen_so_far[-2::-1]), (Redo(), seen_so_far[1:])):
        for table in tables:
            session.apply("s", action)
            assert LAA3D(root).to_arrow().equals(table)
        with pytest.raises(LAA3DError, match="nothing to"):
            session.apply("s", action)


def test_interpolation_skips_frames_marked_empty(root):
    session = Session(root)
    for action in (make_place_action(0), MarkEmpty(2), make_place_action(4), make_place_action(7)):
        session.apply("s", action)
    assert get_keyframe_pattern(root) == "K.0.KiiK"


def test_edit_clears_review_and_external_edit_clears_undo(root):
    session = Session(root)
    assert session.apply("s", Review())["reviewed"] and not session.apply("s", make_place_action(0))["reviewed"]
    assert session.apply("s", Undo())["reviewed"] and dict(session.overview()["sequences"]) == {
        "blind": False,
        "s": True,
    }
    Session(root).apply("s", MarkEmpty(0))
    with pytest.raises(LAA3DError, match="nothing to redo"):
        session.apply("s", Redo())


def test_describe_merges_tracks_and_rejects_overlap(root):
    session = Session(root)
    for action in (
        make_place_action(0),
        make_place_action(5, "Helicopter:2"),
        make_place_action(5, "Helicopter:3"),
        Describe(5, "Helicopter:2", "1"),
    ):
        session.apply("s", action)
    with pytest.raises(LAA3DError, match="Frame 5 has a track 1 already"):
        session.apply("s", Describe(5, "Helicopter:3", "1"))
    assert session.apply("s", Describe(0, KEY, aircraft_type="racer"))["key"] == "MAV:1"
    ds = LAA3D(root)
    assert [(item.token, item.annotation_count) for item in ds.instance] == [("s#1", 2), ("s#3", 1)]
    shrunk = load_model("racer").span_m / load_model(TYPE).span_m
    np.testing.assert_allclose(ds.annotation[0].center, get_ground_truth(0)[0] * shrunk, rtol=1e-4)
    with pytest.raises(LAA3DError, match="blind/0 has no intrinsics"):
        session.apply("blind", make_place_action(0))


def test_prelabels_are_not_saved_until_accepted(root):
    offers = [make_box_row(frame, frame=frame, score=score) for frame, score in ((0, 0.9), (2, 0.8), (2, 0.1))]
    session = Session(root, offers, min_score=0.5)
    assert [item["index"] for item in session.draw("s", 2)["boxes"]] == [1] and get_keyframe_pattern(root) == "........"
    key = session.apply("s", Accept(0, 0))["key"]
    session.apply("s", Accept(2, 1, key))
    assert get_keyframe_pattern(root) == "KiK....." and [item["kind"] for item in session.draw("s", 2)["boxes"]] == [
        "label"
    ]


def test_accept_ignores_tracker_id_collision(root):
    far = {"category": "Helicopter", "track_id": "1"}
    session = Session(root, [make_box_row(150, z=200, frame=frame, **far) for frame in range(1, 7)])
    for frame in (0, 5):
        session.apply("s", make_place_action(frame))
    by_hand = [item.center.tolist() for item in LAA3D(root).annotation]
    assert session.apply("s", Accept(1, 0))["key"] == "Helicopter:2"
    assert session.apply("s", Accept(3, 2, whole_track=True))["key"] == "Helicopter:2"
    tracks = {id: [item.center.tolist() for item in LAA3D(root).annotation if item.track_id == id] for id in "12"}
    assert tracks == {"1": by_hand, "2": [[150, 0, 200]] * 6}


def test_accept_separates_overlapping_aircraft(root):
    offers = [
        make_box_row(x, z=z, frame=frame, track_id=id)
        for x, z, id in ((0, 50, "1"), (0, 60, "2"))
        for frame in range(4)
    ]
    session = Session(root, offers)
    keys = [
        session.apply("s", item)["key"] for item in (Accept(0, 0), Accept(3, 7, None, True), Accept(1, 1, None, True))
    ]
    assert keys == ["MAV:1", "MAV:2", "MAV:1"]
    assert sorted((item.track_id, item.center[2]) for item in LAA3D(root).annotation) == 4 * [("1", 50)] + 4 * [
        ("2", 60)
    ]


def test_accept_matches_track_despite_range_error(root):
    with Session(root) as session:
        session.apply("s", make_place_action(0))
    (first,) = LAA3D(root).annotation
    x, y, z = 1.3 * first.center
    offers = [
        make_box_row(x, y=y, z=z, frame=frame, category="Helicopter", track_id="7", size=first.size)
        for frame in range(3)
    ]
    assert Session(root, offers).apply("s", Accept(1, 1, whole_track=True))["key"] == KEY
    assert [(item.track_id, item.aircraft_type) for item in LAA3D(root).annotation] == [("1", TYPE)] * 3
    assert LAA3D(root).annotation[0].center.tolist() == first.center.tolist()


def test_edit_preserves_fields_of_untracked_boxes(tmp_path):
    bare = {name: value for name, value in make_box_row(5, visibility=0.4).items() if name[0] != "q"}
    session = Session(make_dataset(tmp_path, [make_box_row(), bare]).root)
    assert session.draw("s", 0, "@1")["boxes"][1]["angles_deg"] is None
    session.apply("s", Adjust(0, "@1", shift_m=(1, 0, 0)))
    moved = LAA3D(tmp_path).annotation[1]
    assert (moved.center.tolist(), moved.rotation, moved.visibility, moved.track_id) == ([6, 0, 50], None, 0.4, None)


def test_draw_projects_box_with_distortion_and_hidden_edges(tmp_path):
    turned = Box((9, -4, 30), (4, 3, 2), yaw_pitch_roll_deg_to_quaternion((50, 20, 10)), category="MAV", track_id="a")
    with DatasetWriter(tmp_path) as writer:
        writer.add_frame("s", 0, [turned], CAMERA)
    (drawn,) = Session(tmp_path).draw("s", 0, "MAV:a")["boxes"]
    edges, corners = np.array(drawn["edges"]), project_keypoints(turned.corners(), np.zeros(3), Rotation.identity())
    assert drawn["keypoints"]["front top left"] == pytest.approx(corners[0], abs=0.01)
    farthest = corners[np.linalg.norm(turned.corners(), axis=1).argmax()]
    meeting = edges[np.abs(edges[:, :4].reshape(-1, 2, 2) - farthest).max(axis=2).min(axis=1) < 0.01]
    assert sorted(meeting[:, 4:].tolist()) == [[0, 1], [1, 1], [2, 1]]


def test_server_rejects_foreign_requests(root):
    pytest.importorskip("flask")
    session = Session(root)
    client, selected = make_app(session, "secret").test_client(), {"Origin": "http://localhost"}
    edit = {"sequence": "s", "revision": session.sequence("s")["revision"], "frame": 0}
    edit["action"] = {"type": "MarkEmpty", "frame": 0}
    refused = [
        client.get("/"),
        client.get("/guess/api/overview"),
        client.get("/secret/", headers={"Host": "example.test"}),
        client.post("/secret/api/edit", json=edit),
        client.post("/secret/api/edit", json=edit, headers={"Origin": "http://localhost:9"}),
    ]
    assert [item.status_code for item in refused] == [403] * 5 and get_keyframe_pattern(root) == "........"
    assert client.post("/secret/api/edit", data="{", headers=selected).status_code == 400
    assert [client.post("/secret/api/edit", json=edit, headers=selected).status_code for _ in range(2)] == [200, 409]


def test_server_serves_only_dataset_images_unmodified(root):
    pytest.importorskip("flask")
    client, exif = make_app(Session(root), "secret").test_client(), PIL.Image.Exif()
    exif[0x0112] = 6
    PIL.Image.new("RGB", (8, 4)).save(root / "0.jpg")
    PIL.Image.new("RGB", (8, 4)).save(root / "1.jpg", exif=exif)
    (root / "2.jpg").write_text("private words")
    plain, turned, text, *absent = (client.get(f"/secret/api/image?sequence=s&frame={n}") for n in (0, 1, 2, 3, 2**70))
    assert plain.data == (root / "0.jpg").read_bytes()
    assert cv2.imdecode(np.frombuffer(turned.data, np.uint8), cv2.IMREAD_COLOR).shape == (4, 8, 3)
    assert text.status_code == 400 and b"private" not in text.data
    others = [client.get(f"/secret/{name}") for name in ("laa3d.json", "..%2Fserver.py", "0.jpg")]
    assert [item.status_code for item in (*absent, *others)] == [404] * 5


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.parametrize("ending", ["SIGKILL", "SIGINT"])
def test_label_command_persists_acknowledged_edit_on_exit(root, ending):
    pytest.importorskip("waitress")
    command = [sys.executable, "-m", "laa3d_devkit", "label", root, "--no-browser"]
    interruptible = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}  # also in a background job
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **interruptible) as server:
        try:
            address = server.stdout.readline().strip()
            edit = {
                "sequence": "s",
                "revision": Session(root).sequence("s")["revision"],
                "frame": 2,
                "action": make_place_action(2),
            }
            origin = {"Origin": address.rsplit("/", 2)[0]}
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            direct.open(urllib.request.Request(f"{address}api/edit", msgspec.json.encode(edit), origin)).close()
        finally:
            server.send_signal(getattr(signal, ending))
    assert get_keyframe_pattern(root) == "..K....." and (LAA3D(root).selection.store.journal_bytes > 0) == (
        ending == "SIGKILL"
    )
