import json
from collections import Counter

import numpy as np
import pytest
from typer.testing import CliRunner

from laa3d_devkit import LAA3D, Boxes, DatasetWriter
from laa3d_devkit.analysis import bins, dataset_statistics
from laa3d_devkit.cli.app import app
from laa3d_devkit.errors import LAA3DError
from laa3d_devkit.render.overlay.colors import to_plot_color
from laa3d_devkit.render.plots.figure import sanitize_text
from laa3d_devkit.render.stats import plot_objects, plot_splits, write_statistics
from tests.analysis.datasets import make_dataset, split_interleaved

NAIVE = {
    "range_m": lambda ds, record: np.linalg.norm(record.center),
    "length": lambda ds, record: record.size[0],
    "size_px": lambda ds, record: record.box.size_px(ds.get("frame", record.frame).camera) or np.nan,
    "roll_deg": lambda ds, record: record.box.batch.yaw_pitch_roll_deg[0, 2],
}


@pytest.fixture(scope="module")
def ds(tmp_path_factory):
    return make_dataset(tmp_path_factory.mktemp("flights"), 30, 8, splits=split_interleaved)


@pytest.mark.parametrize("conditions", [{}, {"background": "sky"}, {"range_m": (30, 90)}])
def test_statistics_histograms_match_naive_loop(ds, conditions):
    selection = ds.select(**conditions)
    stats, records = dataset_statistics(selection), list(selection.annotation)
    classes = np.array([record.category for record in records])
    splits = np.array([ds.get("frame", record.frame).splits[0] for record in records])
    for name, naive in NAIVE.items():
        values = np.array([naive(ds, record) for record in records])
        for actual, row_groups in ((stats.distributions[name], classes), (stats.balance.distributions[name], splits)):
            for group, counts, unknown in zip(actual.groups, actual.counts, actual.unknown, strict=True):
                group_values = values[row_groups == group]
                assert counts.tolist() == np.histogram(group_values[~np.isnan(group_values)], actual.edges)[0].tolist()
                assert unknown == np.isnan(group_values).sum()
        expected = {"min": np.nanmin(values), "median": np.nanmedian(values), "max": np.nanmax(values)}
        assert stats.spreads[name] == pytest.approx(expected)


def test_statistics_counts_unlabeled_frames_as_missing(ds):
    stats = dataset_statistics(ds)
    backgrounds, crowding = stats.distributions["background"], stats.distributions["annotations_per_frame"]
    expected = Counter(ds.get("sequence", frame.sequence).background for frame in ds.frame)
    assert dict(zip(backgrounds.names, backgrounds.total, strict=True)) | {None: backgrounds.unknown[0]} == expected
    per_frame = [len(frame.annotations) for frame in ds.frame if frame.labelled]
    assert crowding.total.tolist() == np.bincount(per_frame, minlength=5).tolist()
    assert crowding.unknown[0] == stats.sizes["unlabelled_frames"] == len(ds.frame) - len(per_frame) > 0


@pytest.mark.parametrize("edges_of", [bins.compute_linear_edges, bins.compute_log_edges, bins.compute_integer_edges])
@pytest.mark.parametrize("values", [[1.0], [0.3, 0.3], [1e-9, 1e9], [7, 300], [0.1, 1000]])
def test_bin_edges_cover_values(edges_of, values):
    edges = edges_of(np.array(values, float))
    assert 2 <= len(edges) <= 44
    assert np.all(np.diff(edges) > 0)
    assert edges[0] <= min(values) * (1 + 1e-9)
    assert max(values) * (1 - 1e-9) <= edges[-1]


def test_statistics_handles_outlier_and_missing_camera(tmp_path):
    z = np.append(np.linspace(10, 100, 999), 1e7)
    with DatasetWriter(tmp_path, check_labels=False) as writer:
        boxes = Boxes(z[:, None] * (0, 0, 1), np.ones((1000, 3)), category="MAV")
        writer.add_frame("s", 0, boxes, box2d=(5, 5, 35, 25))
    stats = dataset_statistics(LAA3D(tmp_path))
    ranges = stats.distributions["range_m"]
    assert (ranges.edges[-1], ranges.open_ends, ranges.total[-1], ranges.total.sum()) == (200, True, 1, 1000)
    assert stats.spreads["size_px"]["median"] == 30
    assert "from 195" in repr(ranges)
    assert "Unknown throughout: aircraft type, yaw" in repr(stats)


def test_statistics_outputs_escape_names(tmp_path):
    classes = ["$\\bad{$", "_hidden", "<b>无人机</b>", "x" * 200, *(f"class {n}" for n in range(60))]
    splits = {"$\\frac$": np.arange(9), "empty": np.arange(0)} | {f"_{n}": np.arange(n, 40) for n in range(6)}
    stats = dataset_statistics(make_dataset(tmp_path, 400, 1, classes=classes, splits=lambda _: splits, minimal=True))
    figure = plot_objects(stats)
    assert {"$\\bad{$", "_hidden"} < {text.get_text() for text in figure.legends[0].get_texts()}
    assert len({patch.get_facecolor() for patch in figure.legends[0].get_patches()}) == 6
    assert figure.to_png(dpi=20)
    assert plot_splits(stats).to_png(dpi=20)
    assert "<b>无" not in stats._repr_html_()
    assert json.loads(stats.to_json())["balance"]["gaps"]["category"]["empty"] is None
    assert sanitize_text("a\n无") == "a \\u65e0"
    assert sanitize_text("abcdefghij", 7) == "abc…hij"


def test_plot_objects_uses_dataset_class_colors(ds):
    for selection in (ds, ds.select(category="Helicopter")):
        legend = plot_objects(dataset_statistics(selection)).legends[0]
        for text, patch in zip(legend.get_texts(), legend.get_patches(), strict=True):
            assert patch.get_facecolor()[:3] == pytest.approx(to_plot_color(ds.get_color(text.get_text())), abs=0.003)


def test_write_statistics_omits_plots_without_annotations(tmp_path):
    with DatasetWriter(tmp_path / "ds") as writer:
        writer.add_frame("s", 0, None, split="train")
    ds = LAA3D(tmp_path / "ds")
    stats = dataset_statistics(ds)
    assert [path.name for path in write_statistics(stats, tmp_path / "out")] == ["stats.json"]
    assert "1 frame, 0 annotations" in repr(stats)
    with pytest.raises(LAA3DError, match="no annotations"):
        plot_objects(stats)
    with pytest.raises(LAA3DError, match="no frames"):
        dataset_statistics(ds.select(labelled=True))


def test_stats_command_requires_force_to_overwrite(ds, tmp_path):
    (tmp_path / "splits.png").write_text("mine")
    command = ["stats", str(ds.root), "--out", str(tmp_path), "--json", "--split", "val"]
    assert "exists already" in str(CliRunner().invoke(app, command).exception)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
    printed = json.loads(CliRunner().invoke(app, [*command, "--force"]).stdout)
    assert printed == json.loads((tmp_path / "stats.json").read_text())
    assert printed["annotations"] == len(ds.select(split="val").annotation)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["objects.png", "scenes.png", "stats.json"]
