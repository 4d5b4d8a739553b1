"""Orthographic views, trajectories, the browser widget and Rerun recordings, on a flight with known values."""

import io
import sys

import numpy as np
import PIL.Image
import pytest
import typer
from matplotlib.figure import Figure
from typer.testing import CliRunner

from laa3d_devkit import LAA3D, Boxes, DatasetWriter, LAA3DError, Transform
from laa3d_devkit.cli.render import render, view
from laa3d_devkit.eval import forecast_windows
from laa3d_devkit.geometry import LEVEL
from tests.render.scenes import SMALL_CAMERA

FRAMES = 14
# The camera stands at (100, 0, 2) and looks along the world's y.
POSE = Transform.from_matrix([[1, 0, 0, 100], [0, 0, 1, 0], [0, -1, 0, 2]])


def make_gt_boxes(number):
    center = [[0.5 * number, -3, 40], [-10, 0, 80]]
    return Boxes(center, [3, 2, 1], LEVEL, category=["MAV", "eVTOL"], track_id=["$a$", "b"])


def write_dataset(root, pose):
    with DatasetWriter(root) as writer:
        writer.add_sequence("<b>", frame_rate_hz=10)
        for number in range(FRAMES):
            writer.add_frame("<b>", number, make_gt_boxes(number), SMALL_CAMERA, world_T_camera=pose)
    return LAA3D(root)


@pytest.fixture(scope="module")
def ds(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("flight"), POSE)


@pytest.fixture(scope="module")
def results(ds):
    """Predict the MAV 5% too far, and miss the eVTOL."""
    predictions = {
        f"<b>/{n}": make_gt_boxes(n)[:1].replace(center=1.05 * make_gt_boxes(n).center[:1], score=0.9)
        for n in range(FRAMES)
    }
    return ds.read_results(predictions)


def get_scatter_points(panel):
    return np.concatenate([item.get_offsets() for item in panel.collections if type(item).__name__ == "PathCollection"])


def test_render_views_plots_positions_and_depth_errors(ds, results):
    axes = top, side, error = Figure().subplots(3)
    ds.render_views("<b>/8", results, ax=axes)
    assert np.allclose(get_scatter_points(top), [[40, 4], [42, 4.2], [80, -10]])
    assert np.allclose(get_scatter_points(side), [[40, -3], [42, -3.15], [80, 0]])
    assert top.yaxis_inverted()
    assert side.yaxis_inverted()
    assert [bar.get_width() for bar in error.patches] == pytest.approx([0.05 * np.sqrt(16 + 9 + 1600), 0])
    assert [text.get_text() for text in error.texts] == ["+2.0 m, +5.0%", "missed"]


def test_render_views_rejects_invalid_views(ds):
    for options, message in (
        ({"views": "sdie"}, "no view 'sdie'"),
        ({"views": "error"}, "needs results"),
        ({"views": ["top", "side"], "ax": Figure().subplots()}, "one per view"),
    ):
        with pytest.raises(LAA3DError, match=message):
            ds.render_views("<b>/0", **options)


@pytest.mark.parametrize(("pose", "shift_m"), [(POSE, 100), (None, 0)])
def test_render_trajectories_uses_world_frame_with_poses(tmp_path, pose, shift_m):
    ax = Figure().subplots()
    write_dataset(tmp_path, pose).render_trajectories(ax=ax)
    assert np.allclose(ax.lines[0].get_xydata()[:-1], [[shift_m + 0.5 * number, 40] for number in range(FRAMES)])


@pytest.mark.parametrize("as_table", [False, True])
def test_render_trajectories_filters_by_instance(ds, results, as_table):
    windows = forecast_windows(ds)
    forecast_m = windows.future_m + np.array([0, 1, 0])
    forecasts = windows.to_table(forecast_m).to_pandas().query("frame == 2") if as_table else forecast_m
    ax = Figure().add_subplot(projection="3d")
    ds.render_trajectories(None, results, instance="<b>#$a$", forecasts=forecasts, ax=ax)
    (forecast,) = [np.transpose(line.get_data_3d()) for line in ax.lines if line.get_markerfacecolor() == "white"]
    assert np.allclose(forecast, [[101, 40, 5], *([101 + 0.5 * step, 41, 5] for step in range(1, 11))])
    assert ax.get_ylim()[1] < 60  # the eVTOL is left out
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["truth", "result", "forecast"]


def run_command(function, *arguments):
    app = typer.Typer()
    app.command()(function)
    return CliRunner().invoke(app, [str(item) for item in arguments], catch_exceptions=False).output


@pytest.mark.parametrize(
    "subject",
    [
        ["--annotation", "<b>/0@1"],
        ["--instance", "<b>#b"],
        ["--sheet", 2],
        ["--frame", "<b>/0", "--plot"],
        ["--sequence", "<b>", "--plot"],
        ["--instance", "<b>#b", "--plot"],
    ],
    ids=lambda words: words[0] + "--plot" * (len(words) > 2),
)
def test_render_command_supports_all_subjects(ds, tmp_path, subject):
    run_command(render, ds.root, *subject, "--out", tmp_path / "out.png")
    assert PIL.Image.open(tmp_path / "out.png").width > 1000
    with pytest.raises(LAA3DError, match="--force"):
        run_command(render, ds.root, *subject, "--out", tmp_path / "out.png")
    with pytest.raises(LAA3DError, match="--fps has no effect"):
        run_command(render, ds.root, *subject, "--out", tmp_path / "new.png", "--fps", 5)


def test_browser_shows_selected_frame(ds):
    pytest.importorskip("ipywidgets")
    browser = ds.browse(legend=False, labels=False, insets=0)
    browser.slider.value = 9
    shown = np.asarray(PIL.Image.open(io.BytesIO(browser.image.value)), int)
    pictures = [ds.render_frame(frame, legend=False, labels=False, insets=0).array for frame in ds.frame]
    assert np.argmin([np.abs(shown - picture).mean() for picture in pictures]) == 9
    assert (browser.slider.max, browser.status.value) == (FRAMES - 1, "frame 9 (10 of 14)")


def read_component(path, entity, component):
    from rerun.chunk import RrdReader

    batches = [chunk.to_record_batch() for chunk in RrdReader(path).stream() if chunk.entity_path == entity]
    rows = [row for batch in batches if component in batch.schema.names for row in batch.to_pylist()]
    return {row["frame"]: row[component] for row in rows}


def test_view_records_world_coordinates(ds, results, tmp_path):
    pytest.importorskip("rerun")
    path = ds.view(results=results, out_path=tmp_path / "out.rrd")
    assert len(read_component(path, "/world/camera/image", "EncodedImage:blob")) == FRAMES
    assert np.allclose(read_component(path, "/world/camera", "Transform3D:translation")[8], [[100, 0, 2]])
    assert np.allclose(read_component(path, "/world/truths/boxes", "Boxes3D:centers")[8], [[104, 40, 5], [90, 80, 2]])
    assert np.allclose(read_component(path, "/world/results/boxes", "Boxes3D:centers")[8], [[104.2, 42, 5.15]])
    xyzw = read_component(path, "/world/truths/boxes", "Boxes3D:quaternions")[8][0]
    assert np.allclose(np.abs(xyzw), [0, 0, 0.5**0.5, 0.5**0.5])
    assert xyzw[2] * xyzw[3] > 0  # the nose along y
    trail = read_component(path, "/world/trails", "LineStrips3D:strips")[2][0]
    assert np.allclose(trail, [[100, 40, 5], [100.5, 40, 5], [101, 40, 5]])
    for arguments, message in (([path], "--force"), ([tmp_path / "out.mp4"], r"Use \.rrd")):
        with pytest.raises(LAA3DError, match=message):
            run_command(view, ds.root, "--out", *arguments)
    assert "rerun" in run_command(view, ds.root, "--out", path, "--force")
    assert [item.name for item in tmp_path.iterdir()] == ["out.rrd"]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems always have a display")
def test_view_removes_recording_on_write_error(ds, tmp_path):
    pytest.importorskip("rerun")
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        with pytest.raises(LAA3DError, match="cannot be written"):
            ds.view(out_path=tmp_path / "out.rrd")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(tmp_path.iterdir())


def test_view_suggests_recording_without_display(ds, monkeypatch):
    pytest.importorskip("rerun")
    for name in ("DISPLAY", "WAYLAND_DISPLAY"):
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(LAA3DError, match=r"no display.*--out"):
        ds.view()


@pytest.mark.parametrize(
    ("method", "module", "library"),
    [("view", "interactive.rerun_viewer", "rerun"), ("browse", "interactive.browser", "ipywidgets")],
)
def test_missing_viewer_extra_reports_install_command(ds, monkeypatch, method, module, library):
    monkeypatch.delitem(sys.modules, f"laa3d_devkit.render.{module}", raising=False)
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(LAA3DError, match=r'pip install "\.\[viewer\]"'):
        getattr(ds, method)()


def test_html_representations_escape_names(ds):
    part = ds.select(sequence="<b>", number=(0, 1))
    shown = [part, part.frame, part.frame[0], part.list_sequences(), part.get_boxes("<b>/0"), part.render_sequence()]
    for html in (item._repr_html_() for item in shown):
        assert "&lt;b&gt;" in html
        assert "<b>" not in html.replace("<p><b>", "")
