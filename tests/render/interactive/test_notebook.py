"""Rendering and widgets in a notebook."""

import logging

import numpy as np
import pytest

from laa3d_devkit import LAA3D, Boxes, DatasetWriter, LAA3DError
from laa3d_devkit.eval import compare
from laa3d_devkit.geometry import LEVEL
from laa3d_devkit.render.overlay import text as overlay_text
from tests.render.scenes import SMALL_CAMERA, is_green, is_pink, make_box_pair, write_flight


@pytest.fixture(scope="module")
def ds(tmp_path_factory):
    return write_flight(tmp_path_factory.mktemp("flight"), 3)


def test_render_frame_accepts_index_and_boxes(ds):
    picture = ds.render_frame(1, make_box_pair(1))
    assert is_pink(picture.array).any()
    assert np.array_equal(picture.array, ds.render_frame("flight/1", {"flight/1": make_box_pair(1)}).array)


def test_render_frame_suggests_misspelled_option(ds):
    with pytest.raises(LAA3DError, match=r"no option colour_by=\. Did you mean 'color_by'"):
        ds.render_frame(0, colour_by="track")


def test_contact_sheets_apply_width(ds):
    for picture in (ds.render_annotation("flight/0@0", width_px=600), ds.render_sheet(width_px=600)):
        assert picture.array.shape[1] == pytest.approx(600, abs=3)


def test_close_up_grays_out_neighbors(tmp_path):
    boxes = Boxes([(-0.7, 0, 10), (0.7, 0, 10)], (0.1, 1, 1), LEVEL, category="MAV")
    with DatasetWriter(tmp_path) as writer:
        writer.add_frame("s", 0, boxes, SMALL_CAMERA)
    ds = LAA3D(tmp_path)
    with_neighbor_result, with_subject_result = (ds.render_sheet("s/0@0", boxes[[row]]).array[40:] for row in (1, 0))
    assert is_pink(with_subject_result).any()
    assert not is_pink(with_neighbor_result).any()
    columns = np.flatnonzero(is_green(with_neighbor_result).any(axis=0)) / with_neighbor_result.shape[1]
    assert 0.25 < columns.min() < columns.max() < 0.75


@pytest.mark.filterwarnings("error")
def test_missing_glyphs_log_one_warning(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(overlay_text, "_find_fallback_fonts", list)
    name = "$飛行^$"
    with DatasetWriter(tmp_path) as writer:
        for number in range(3):
            writer.add_frame(
                name, number, make_box_pair().replace(category=[name, "_b"], track_id=[1, 2]), SMALL_CAMERA
            )
    ds = LAA3D(tmp_path)
    with caplog.at_level(logging.WARNING):
        ds.render_sheet()
    assert caplog.text.count("No font") == 1
    for plot in (ds.render_views(0, ds.get_boxes(ds.frame[0])), ds.render_trajectories(color_by="category")):
        assert plot.to_png(dpi=20)
    assert "_b" in [text.get_text().strip() for text in plot.legends[0].get_texts()]


def test_comparison_html_groups_columns_and_bolds_best(ds):
    page = compare(ds, {"exact": {"flight/0": make_box_pair()}, "off": {"flight/0": make_box_pair(0.3)}})._repr_html_()
    assert '<th colspan="5" style="text-align:center">MAV</th>' in page
    exact, off = (page.split(f">{name}</td>")[1].split("</tr>")[0] for name in ("exact", "off"))
    assert exact.count("bold") > off.count("bold")


def test_viewer_widget_sends_module_on_request(ds, monkeypatch):
    monkeypatch.setenv("RERUN_NOTEBOOK_ASSET", "http://127.0.0.1/widget.js")  # Avoids inlining the module.
    frontend, sent, module = pytest.importorskip("rerun_notebook").Viewer, [], "export default {}"
    monkeypatch.setattr(frontend, "_esm", module)
    monkeypatch.setattr("laa3d_devkit.render.interactive.rerun_viewer.is_notebook", lambda: True)
    monkeypatch.setattr("ipywidgets.Widget.send", lambda _, message, buffers: sent.append(buffers))
    widget = ds.view(frame_rate_hz=10)._viewer
    assert module not in widget._esm
    assert frontend._esm == module
    assert not sent
    widget._handle_custom_msg({"type": "module"}, [])
    assert sent == [[module.encode()]]
