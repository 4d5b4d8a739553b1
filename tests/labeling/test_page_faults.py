"""Ordinary sequences of actions in Chromium that must not store wrong labels."""

import json

import numpy as np
import pandas as pd
import pytest

from laa3d_devkit import LAA3D, Camera, DatasetWriter
from laa3d_devkit.geometry import Box, yaw_pitch_roll_deg_to_quaternion
from laa3d_devkit.labeling import Session, import_flight_log, serving
from laa3d_devkit.labeling.actions import MarkEmpty, Review
from laa3d_devkit.media import write_image
from laa3d_devkit.sim.aircraft import load_model
from tests.labeling.browser import Tab
from tests.scenes import make_box_row

pytest.importorskip("flask")

CAMERA = Camera(1000, 1000, 320, 180, 640, 360)
TYPE = "light-twin"


def make_root(directory, boxes_by_frame=None, frame_count=6, **per_box):
    write_image(directory / "sky.png", np.full((360, 640, 3), 150, np.uint8))
    with DatasetWriter(directory) as writer:
        for frame in range(frame_count):
            boxes = (boxes_by_frame or {}).get(frame)
            writer.add_frame("s", frame, boxes, CAMERA, image="sky.png", **(per_box if boxes else {}))
    return directory


def make_box(x_m, track_id, category="MAV", aircraft_type=None, y_m=0):
    rotation = yaw_pitch_roll_deg_to_quaternion((0, 0, 0))
    return Box((x_m, y_m, 50), (2, 2, 2), rotation, category=category, track_id=track_id, aircraft_type=aircraft_type)


def project_keypoints(x_m):
    box = Box((x_m, 0, 60), (1, 1, 1), yaw_pitch_roll_deg_to_quaternion((60, 10, 20)))
    keypoints = load_model(TYPE).keypoints
    return dict(zip(keypoints, CAMERA.project(box.pose.apply(list(keypoints.values()))), strict=True))


def list_tracks(root):
    table = LAA3D(root).to_pandas().dropna(subset="x")
    return {
        track_id: list(zip(rows.frame, rows.x.round(1), strict=True)) for track_id, rows in table.groupby("track_id")
    }


def start_track(tab):
    tab.page.select_option("#new-type", TYPE)
    tab.click("#new")


def test_enter_joins_untracked_prelabels_only_to_their_aircraft(browser, tmp_path):
    best_x_m = [-12, 12, -12, 0]
    prelabels = [
        make_box_row(x_m + 0.1 * frame, frame=frame, score=0.9 if x_m == best_x_m[frame] else 0.5)
        for frame in range(4)
        for x_m in (-12, 0, 12)
    ]
    with Session(make_root(tmp_path), prelabels) as session, serving(session) as address:
        tab = Tab(browser, address)
        for _ in range(4):
            tab.press("Enter")
            tab.press("ArrowRight")
    assert list_tracks(tmp_path) == {"1": [(0, -12), (1, -11.9), (2, -11.8)], "2": [(1, 12.1)], "3": [(3, 0.3)]}


def test_undo_takes_back_the_last_click(browser, tmp_path):
    pixels = project_keypoints(0)
    with Session(make_root(tmp_path)) as session, serving(session) as address:
        tab = Tab(browser, address)
        start_track(tab)
        tab.click_keypoints(dict(list(pixels.items())[:4]))
        expected = LAA3D(tmp_path).annotation[0].center
        tab.click_pixel((20, 20))
        assert not np.allclose(LAA3D(tmp_path).annotation[0].center, expected, atol=1)
        tab.press("Control+z")
        tab.press("p")
        np.testing.assert_allclose(LAA3D(tmp_path).annotation[0].center, expected)

        tab.press("ArrowRight")
        tab.click_pixel((20, 20))
        tab.press("Control+z")
        assert tab.page.locator("#keypoints .done").count() == 0
        assert len(LAA3D(tmp_path).annotation) == 1
        tab.press("Control+Shift+z")
        assert tab.page.locator("#keypoints .done").count() == 1


def test_moving_a_box_drops_its_2d_box_and_scaling_keeps_it(browser, tmp_path):
    make_root(tmp_path, {0: [make_box(0, "1")]}, box2d=[[305, 165, 335, 195]])
    with Session(tmp_path) as session, serving(session) as address:
        tab = Tab(browser, address)
        tab.type("[name='true span']", 3)
        assert LAA3D(tmp_path).annotation[0].box2d.tolist() == [305, 165, 335, 195]
        tab.type("[name=x]", 9)
        assert LAA3D(tmp_path).annotation[0].box2d is None


def test_check_reports_a_2d_box_beside_its_3d_box(tmp_path):
    make_root(tmp_path, {0: [make_box(0, "1"), make_box(9, "2")]}, box2d=[[305, 165, 335, 195]] * 2)
    assert [(item.rule, list(item.tokens)) for item in LAA3D(tmp_path).check().findings] == [
        ("box2d-mismatch", ["s/0@1"])
    ]


def test_new_in_two_tabs_creates_two_aircraft(browser, tmp_path):
    with Session(make_root(tmp_path)) as session, serving(session) as address:
        tabs = [Tab(browser, address) for _ in range(2)]
        for tab in tabs:
            start_track(tab)
        for tab, x_m in zip(tabs, (-8, 8), strict=True):
            tab.click_keypoints(project_keypoints(x_m))
    tracks = list_tracks(tmp_path)
    assert [tracks[track_id][0][1] for track_id in ("1", "2")] == pytest.approx([-8, 8], abs=0.3)


@pytest.mark.parametrize("other", [{"aircraft_type": "racer"}, {"category": "eVTOL"}])
def test_renaming_rejects_the_id_of_another_type_or_class(browser, tmp_path, other):
    make_root(tmp_path, {0: [make_box(0, "1")], 3: [make_box(5, "2", **other)]})
    with Session(tmp_path) as session, serving(session) as address:
        tab = Tab(browser, address)
        tab.type("#track-id", "2")
        assert "Choose another id" in tab.text("#toast")
        tab.type("#track-id", "7")
        tab.press("Control+z")
        assert [title.split()[1] for title in tab.page.locator("#tracks button").all_text_contents()] == ["1", "2"]
    assert list(list_tracks(tmp_path)) == ["1", "2"]


def test_accepting_a_track_fills_missed_frames_and_keeps_empty_ones(browser, tmp_path):
    prelabels = [make_box_row(frame, frame=frame, track_id="4", score=0.9) for frame in (0, 3, 4, 5)]
    with Session(make_root(tmp_path), prelabels) as session, serving(session) as address:
        session.apply("s", MarkEmpty(4))
        Tab(browser, address).press("Shift+Enter")
    assert list_tracks(tmp_path) == {"4": [(0, 0), (1, 1), (2, 2), (3, 3), (5, 5)]}
    assert len(LAA3D(tmp_path).get_boxes("s/4")) == 0


def test_enter_accepts_beside_a_selected_label_and_no_change_is_no_edit(browser, tmp_path):
    prelabels = [make_box_row(0.1, score=0.9), make_box_row(10, score=0.5)]
    with Session(make_root(tmp_path, {0: [make_box(0, "1")]}), prelabels) as session, serving(session) as address:
        tab = Tab(browser, address)
        tab.press("Enter")
        assert list_tracks(tmp_path) == {"1": [(0, 0)], "2": [(0, 10)]}
        tab.click("#reviewed")
        tab.press("Enter")
        assert tab.page.is_checked("#reviewed")
        assert session.apply("s", Review())["reviewed"]


def test_marks_are_saved_undone_and_reloaded(browser, tmp_path):
    with Session(make_root(tmp_path)) as session, serving(session) as address:
        tab = Tab(browser, address)
        tab.press("m")
        tab.click_pixel((100, 50))
        tab.click_pixel((100, -30))
        assert "outside the image" in tab.text("#toast")
        tab.click_pixel((200, 60))
        tab.press("Control+z")
    with Session(tmp_path) as session, serving(session) as address:
        assert Tab(browser, address).text("#download") == "Download 1"
        assert session.sequence("s")["marks"] == [(0, pytest.approx((100, 50), abs=0.02))]


def test_marks_from_the_page_fit_the_real_rtk_log(browser, real_data, tmp_path):
    directory = real_data / "eth-drone-tracking"
    lens = json.loads((directory / "calibration/sony5100/sony5100.json").read_text())
    camera = Camera.from_matrix(lens["K-matrix"], *lens["resolution"], lens["distCoeff"])
    detections = np.loadtxt(directory / "dataset3/detections/cam4.txt", skiprows=1)
    detections = pd.DataFrame(detections[detections[:, 1] > 0], columns=["frame", "x", "y"]).astype({"frame": int})
    marks = detections.sample(20, random_state=0)
    write_image(tmp_path / "sky.jpg", np.full((camera.height, camera.width, 3), 150, np.uint8))
    with DatasetWriter(tmp_path) as writer:
        for frame in marks.frame:
            writer.add_frame("s", frame, None, camera, image="sky.jpg", timestamp=frame / lens["fps"])
    with Session(tmp_path) as session, serving(session) as address:
        tab = Tab(browser, address)
        tab.press("m")
        for frame, x_px, y_px in marks.itertuples(index=False):
            tab.type("#frame", frame)
            tab.click_pixel((x_px, y_px))
    log = pd.DataFrame(np.loadtxt(directory / "dataset3/trajectory/rtk.txt"), columns=["x", "y", "z"])
    import_flight_log(log.assign(time=log.index / 5), tmp_path, axes="enu", aircraft_type="racer")
    centers = [annotation.center for annotation in LAA3D(tmp_path).annotation]
    errors_px = np.linalg.norm(camera.project(centers) - marks.sort_values("frame")[["x", "y"]].to_numpy(), axis=1)
    assert np.median(errors_px) < 2


def test_layout_is_readable_at_900_px_with_12_aircraft(browser, tmp_path):
    boxes = [make_box(5 * (index % 6) - 13, str(index), y_m=8 * (index // 6) - 4) for index in range(12)]
    with Session(make_root(tmp_path, {0: boxes})) as session, serving(session) as address:
        tab = Tab(browser, address)
        tab.page.set_viewport_size({"width": 900, "height": 700})
        assert tab.page.locator("#tracks button").first.bounding_box()["height"] > 24
        right_panel_x = tab.page.locator("#right").bounding_box()["x"]
        for selector in ("#timeline", "#empty", "#remove", "#keyframe"):
            area = tab.page.locator(selector).bounding_box()
            assert area["x"] + area["width"] <= right_panel_x


def test_page_recovers_from_an_outage_and_invalid_input(browser, tmp_path):
    with Session(make_root(tmp_path, {0: [make_box(0, "1")]})) as session, serving(session) as address:
        tab = Tab(browser, address)
        tab.type("[name=range]", 1e9)
        assert "range cannot change from 50.00" in tab.text("#toast")
        tab.type("#frame", 0)
        assert tab.page.evaluate("document.activeElement.id") != "frame"
        tab.page.route("**/api/draw?", lambda route: route.abort(), times=1)
        tab.press("ArrowRight")
        assert "does not answer" in tab.text("#toast")
        tab.press("ArrowRight")
        assert tab.page.is_hidden("#toast")


def test_opening_a_finding_keeps_the_list_of_all_sequences(browser, tmp_path):
    with DatasetWriter(make_root(tmp_path, {0: [make_box(0, "1")], 1: [make_box(0, "1")]}), append=True) as writer:
        for sequence in ("t", "u"):
            writer.add_frame(sequence, 0, [make_box(500, "1")], CAMERA, image="sky.png")
    with Session(tmp_path) as session, serving(session) as address:
        tab = Tab(browser, address)
        tab.click("#check-all")
        for sequence in ("t", "u"):
            tab.click("#findings button:has-text('unseen')")
            assert tab.page.input_value("#sequence") == sequence
