import numpy as np
import pandas as pd
import pytest

from laa3d_devkit import LAA3D
from laa3d_devkit.eval import evaluate_detection
from laa3d_devkit.geometry import angle_between_deg
from laa3d_devkit.labeling import Session, ingest, serving
from laa3d_devkit.media import write_image, write_video
from laa3d_devkit.sim import simulate
from tests.labeling.browser import Tab
from tests.scenes import make_box_row, make_dataset, make_empty_frame

pytest.importorskip("flask")


def test_page_sparse_keyframes_score_above_90(browser, tmp_path):
    ground_truth = simulate(
        tmp_path / "truth",
        seed=12,
        splits=[{"name": "val", "sequences": 1, "frames": 41}],
        classes=[{"name": "eVTOL", "share": 1, "range_m": (50, 75)}],
        types=["tilt-rotor-6"],
        aircraft=(1, 1),
        manoeuvres=["turn"],
        swarm_share=0,
        rigs=["pan"],
        focal_px=(640, 640),
        zoom_share=0,
        image_size=(640, 360),
        backgrounds=["farmland"],
        conditions=["clear"],
    )
    widths_px = [item.box2d[2] - item.box2d[0] for item in ground_truth.annotation]
    assert min(widths_px) >= 100 and max(widths_px) <= 150 and len(widths_px) == 41
    assert angle_between_deg(*ground_truth.get_trajectory(ground_truth.instance[0]).boxes.rotation[[0, -1]]) > 45
    video, camera = tmp_path / f"{ground_truth.sequence[0].name}.mp4", ground_truth.frame[0].camera
    write_video(video, (sample.image for sample in ground_truth.iter_frames()), 10)
    root = ingest(video, tmp_path / "mine", hfov_deg=float(camera.hfov_deg)).root

    rng, keypoints = np.random.default_rng(0), ground_truth.aircraft_type["tilt-rotor-6"].keypoints
    with Session(root) as session, serving(session) as address:
        tab = Tab(browser, address)
        tab.page.select_option("#new-type", "tilt-rotor-6")
        tab.click("#new")
        for annotation in list(ground_truth.annotation)[::5]:
            pixels = camera.project(annotation.box.pose.apply(list(keypoints.values())))
            tab.click_keypoints(dict(zip(keypoints, rng.normal(pixels, 1), strict=True)))
            assert tab.text("#fit-range").startswith("Range ") and tab.text("#saved") == "All edits saved"
            tab.press("Shift+ArrowRight")
        labels = LAA3D(root)  # from the journal, while the server runs

    assert [item.keyframe for item in labels.annotation] == [frame % 5 == 0 for frame in range(41)]
    results = labels.to_arrow().select([*make_box_row()])
    ads = evaluate_detection(ground_truth, results).ads
    print(f"ADS {ads:.1f}")
    assert ads > 90 and LAA3D(root).to_arrow().equals(labels.to_arrow())


NAME = "<img src=x onerror=alert(1)> & ü"


@pytest.fixture
def served(tmp_path):
    write_image(tmp_path / "sky.png", np.full((320, 480, 3), 150, np.uint8))
    more = {
        "sequence": NAME,
        "image": str(tmp_path / "sky.png"),
        "image_width": 480,
        "image_height": 320,
        "cx": 240,
        "cy": 160,
    }
    rows = [make_box_row(frame=0, z=20, track_id="<b>7", **more), make_box_row(500, frame=4, track_id="lost", **more)]
    root = make_dataset(
        tmp_path / "ds", rows + [make_empty_frame(frame, **more, labelled=False) for frame in (1, 2, 3)]
    ).root
    offers = [make_box_row(frame, frame=frame, sequence=NAME, track_id="9", score=0.9) for frame in (1, 2)]
    with Session(root, offers) as session, serving(session) as address:
        yield root, address


def test_page_input_adjusts_pose_and_size(browser, served):
    root, tab = served[0], Tab(browser, served[1])

    def read_saved():
        return LAA3D(root).annotation[0].box

    assert tab.text("#tracks [aria-pressed=true]") == "◆ <b>7 · MAV" and tab.text("#sequence") == NAME
    tab.press("Shift+L", "i", "u", "u")
    np.testing.assert_allclose(read_saved().yaw_pitch_roll_deg, [10, 1, -2], atol=1e-6)
    tab.press(*["Control+z"] * 4)
    start, end = tab.to_screen((240, 160)), tab.to_screen((290, 140))
    tab.drag(start, np.subtract(end, start))
    np.testing.assert_allclose(read_saved().center / read_saved().center[2], [0.05, -0.02, 1], atol=1e-4)
    tab.press("Control+z")
    tab.drag(start, (100, 0), "Shift")  # the near side is the tail, so the nose goes left
    np.testing.assert_allclose(read_saved().yaw_pitch_roll_deg, [-30, 0, 0], atol=1e-6)
    area = tab.page.locator("#top").bounding_box()
    tab.drag((area["x"] + 50, area["y"] + 100), (0, -40))
    assert read_saved().center[2] > 20.5 and read_saved().center[0] == pytest.approx(0)
    tab.type("[name=range]", 30)
    tab.type("[name=width]", 3)
    tab.type("[name='true span']", 6)
    np.testing.assert_allclose([read_saved().center, read_saved().size], [[0, 0, 60], [4, 6, 4]], atol=1e-6)
    tab.type("#track-id", "two")
    assert read_saved().track_id == "two"

    tab.page.mouse.move(*tab.to_screen((100, 100)))
    before = [tab.to_screen(pixel) for pixel in ((100, 100), (101, 100))]
    tab.page.mouse.wheel(0, -500)
    tab.page.wait_for_selector("#stage[data-view*='\"isFitted\":false']")
    assert tab.to_screen((100, 100)) == pytest.approx(before[0], abs=2) and tab.to_screen((101, 100)) > before[1]


def test_page_supports_findings_prelabels_review_and_log_clicks(browser, served):
    root, tab = served[0], Tab(browser, served[1])
    tab.click("#findings button:has-text('unseen')")
    assert tab.page.input_value("#frame") == "4" and "lost" in tab.text("#tracks [aria-pressed=true]")
    held = []
    tab.page.route("**/api/edit?", lambda route: held.append(route), times=1)
    with tab.page.expect_request("**/api/edit?"):
        tab.page.keyboard.press("Delete")
    tab.page.keyboard.press("x")  # while the box is still there, as on a slow disk
    held[0].continue_()
    tab.page.wait_for_selector("#findings :text('No problems found.')")
    tab.type("#frame", 1)
    assert LAA3D(root).get_boxes(f"{NAME}/1") is None
    tab.click("#prelabels :text('Track')")
    tab.click("#reviewed")
    ds = LAA3D(root)
    assert [len(frame.annotations) if frame.labelled else None for frame in ds.frame] == [1, 1, 1, None, 0]
    assert ds.sequence[0].reviewed and ds.annotation[2].center.tolist() == [2, 0, 50]

    tab.press("m")
    tab.click_pixel((100.5, 50.25))
    with tab.page.expect_download() as download:
        tab.page.click("#download")
    np.testing.assert_allclose(pd.read_csv(download.value.path())[["frame", "x", "y"]], [[1, 100.5, 50.25]], atol=0.02)


def test_page_rejects_stale_tab_and_reloads(browser, served):
    root, first, second = served[0], Tab(browser, served[1]), Tab(browser, served[1])
    first.type("[name=z]", 25)
    second.type("[name=z]", 40)
    assert "changed elsewhere" in second.text("#toast") and second.text("#saved") == "Last edit not saved"
    assert second.page.input_value("[name=z]") == "25.00" and LAA3D(root).annotation[0].center[2] == 25
    second.type("[name=z]", 40)
    assert LAA3D(root).annotation[0].center[2] == 40
