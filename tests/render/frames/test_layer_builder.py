"""Coloring by match, track and class; close-ups and contact sheets; layout stability in videos."""

import numpy as np
import pytest

from laa3d_devkit import LAA3D, Boxes, DatasetWriter, LAA3DError
from laa3d_devkit.eval import evaluate_detection
from laa3d_devkit.media import write_image
from laa3d_devkit.render import Layer, Memory, draw_layers
from laa3d_devkit.render.frames.layer_builder import LayerBuilder
from laa3d_devkit.render.overlay.canvas import Canvas
from laa3d_devkit.render.overlay.layers import Scene
from laa3d_devkit.render.overlay.layout import compute_layout, get_previous_layout, record_layout
from laa3d_devkit.sim import simulate
from laa3d_devkit.sim.results import simulated_results
from tests.render.scenes import (
    CAMERA,
    SMALL_CAMERA,
    WIREFRAME_ONLY,
    get_pixel_centers,
    is_green,
    is_pink,
    make_image,
    sample_boxes,
    write_flight,
    write_results,
)

LEFT, RIGHT = np.s_[:, :160], np.s_[:, 160:]


@pytest.fixture(scope="module")
def simulated(tmp_path_factory):
    clips = [{"name": "val", "sequences": 3, "frames": 6}]
    return simulate(tmp_path_factory.mktemp("sim"), splits=clips, images=False, workers=1).select(split="val")


def is_orange(array):
    red, green, blue = array.astype(int).transpose(2, 0, 1)
    return (red - green > 45) & (green - blue > 60)


@pytest.mark.parametrize("conditions", [{}, {"category": "MAV"}, {"range_m": (0, 60)}])
@pytest.mark.parametrize("min_score", [0, 0.7])
def test_match_layers_agree_with_match_table(simulated, conditions, min_score):
    ds = simulated.select(**conditions)
    results = simulated_results(simulated, clutter=0.5, range_error=0.1).to_pandas().sample(frac=1, random_state=0)
    confident_results = results[results.score >= min_score]
    table = evaluate_detection(ds, confident_results).matches()
    builder = LayerBuilder(ds, ds.selection.get_row_indices("frame"), results, color_by="match", min_score=min_score)
    layers = [layer for sample in ds.iter_frames() for layer in builder.build_layers(sample)]

    def get_layer_values(style, field):
        return [value for item in layers if item.style.name == style for value in getattr(item.boxes, field).tolist()]

    matched, missed, false = (table[table.status == status] for status in ("found", "missed", "false"))
    assert len(matched)
    assert len(missed)
    assert len(false) + min_score
    pairs = dict(zip(get_layer_values("hit", "token"), get_layer_values("its result", "score"), strict=True))
    assert pairs == dict(zip(matched.annotation, matched.score, strict=True))
    assert sorted(get_layer_values("miss", "token")) == sorted(missed.annotation)
    assert sorted(get_layer_values("false positive", "score")) == sorted(false.score)
    assert sum(len(layer.boxes) for layer in layers) == len(ds.annotation) + len(confident_results)


def test_match_coloring_distinguishes_statuses(tmp_path):
    ds = write_flight(tmp_path / "set", 2)
    results = write_results(tmp_path / "r.csv", (-2, 0.9))
    array = ds.render_frame("flight/0", results, color_by="match", **WIREFRAME_ONLY).array
    assert is_green(array)[LEFT].any()
    assert is_orange(array)[RIGHT].any()
    assert not (is_orange(array)[LEFT].any() or is_green(array)[RIGHT].any() or is_pink(array).any())
    array = ds.render_frame("flight/0", write_results(results, (3, 0.9)), color_by="match", **WIREFRAME_ONLY).array
    assert is_pink(array)[RIGHT].any()
    assert is_orange(array)[LEFT].any()
    assert not is_green(array).any()


@pytest.mark.parametrize("truths", [None, [], Boxes([0, 0, 10], [1, 1, 1], category="kite")])
def test_match_layers_handle_missing_labels_and_custom_classes(tmp_path, truths):
    with DatasetWriter(tmp_path, categories=["kite"]) as writer:
        writer.add_frame("flight", 0, truths, SMALL_CAMERA, split="a")
        writer.add_frame("flight", 1, [], SMALL_CAMERA, split="b")
    ds, results = LAA3D(tmp_path), {"flight/0": Boxes([0, 0, 9], [1, 1, 1], [1, 0, 0, 0], category="kite", score=0.5)}
    layers = LayerBuilder(ds, np.array([0]), results, color_by="match").build_layers(ds.get_sample(0))
    expected = "result not scored" if truths is None else "hit" if len(truths) else "false positive"
    first = next(layer for layer in layers if len(layer.boxes))
    assert first.style.name == expected
    assert expected != "hit" or first.label(0) == "kite · 10.0 m (-1.0) · 0.50"


def test_track_colors_are_stable_and_distinct(simulated):
    builder, colors = LayerBuilder(simulated, simulated.selection.get_row_indices("frame"), color_by="track"), {}
    for sample in simulated.iter_frames(simulated.sequence[0]):
        (layer,) = builder.build_layers(sample)
        for row, track_id in enumerate(layer.boxes.track_id):
            assert colors.setdefault(track_id, layer.color(row)) == layer.color(row)
    assert len(set(colors.values())) == len(colors) > 1


def test_category_coloring_uses_overrides_and_defaults(tmp_path):
    ds = write_flight(tmp_path, 1)
    array = ds.render_frame("flight/0", color_by={"mav": (255, 125, 230)}, **WIREFRAME_ONLY).array
    assert is_pink(array)[LEFT].any()
    assert not is_pink(array)[RIGHT].any()
    assert np.abs(array[RIGHT].astype(int) - ds.get_color("Helicopter")).max(axis=2).min() < 25


def test_render_rejects_invalid_options(tmp_path):
    ds, results = write_flight(tmp_path / "set", 1), write_results(tmp_path / "r.csv", (2, 0.6))
    for call, message in (
        (lambda: ds.render_frame("flight/0", color_by="macth"), "Did you mean 'match'"),
        (lambda: ds.render_frame("flight/0", color_by="match"), "needs results"),
        (lambda: ds.render_frame("flight/0", results, color_by="track"), "no track_id"),
        (lambda: ds.render_frame("flight/0", width_px=0), "width_px must be"),
        (lambda: ds.render_sheet([]), "sheet is empty"),
        (lambda: ds.render_sheet(most=0), "most must be"),
        (lambda: ds.render_sheet([float("nan")]), "no frame nan"),
        (lambda: ds.select(number=5).render_sequence(), "no frames to draw"),
    ):
        with pytest.raises(LAA3DError, match=message):
            call()


@pytest.fixture
def dotted(tmp_path):
    """A far aircraft, painted as a red dot, that crosses the image from one corner to another."""
    with DatasetWriter(tmp_path / "set") as writer:
        for number, (u, v) in enumerate([(12, 12), (100, 60), (200, 120), (308, 168)]):
            image = make_image(SMALL_CAMERA, (0, 0, 60 * number))
            image[v - 1 : v + 1, u - 1 : u + 1] = (255, 0, 0)
            write_image(tmp_path / "set" / f"{number}.png", image)
            box = Boxes(SMALL_CAMERA.back_project((u, v), 50), [0.01, 1, 1], category="MAV", track_id="a@b")
            writer.add_frame("x@y", number, box, SMALL_CAMERA, image=f"{number}.png")
    return LAA3D(tmp_path / "set")


def is_red(array):
    return (array[..., 0] > 200) & (array[..., 1] < 40)


def test_render_annotation_magnifies_aircraft(dotted):
    near = dotted.render_annotation("x@y/1@0").array[40:-40, 740:]
    dot_px, box_px = get_pixel_centers(is_red(near)), get_pixel_centers(is_green(near) & (near[..., 1] > 240))
    middle_row = box_px[np.abs(box_px[:, 1] - dot_px[:, 1].mean()) < 2, 0]
    assert dot_px[:, 0].mean() == pytest.approx((middle_row.min() + middle_row.max()) / 2, abs=1.5)
    assert np.ptp(middle_row) == pytest.approx(8 * 408 / 36, abs=5)  # 8 px, in a window 36 px high


def test_render_instance_spans_track(dotted, tmp_path):
    picture = dotted.render_instance(dotted.instance[0], most=2, out_path=tmp_path / "out.png")
    left, right = np.array_split(picture.array, 2, axis=1)
    assert [np.median(half[..., 2]) for half in (left, right)] == [0, 180]
    assert is_red(left).sum() > 100 < is_red(right).sum()
    assert (tmp_path / "out.png").exists()
    with pytest.raises(LAA3DError, match="dataset's image"):
        dotted.render_instance(dotted.instance[0], out_path=dotted.get_sample(0).path)


def test_render_sheet_uses_row_major_order(dotted):
    sheet = dotted.render_sheet(["x@y/3", dotted.frame[1], dotted.get_sample(2), "x@y/0"], columns=2).array
    quarters = [part for half in np.array_split(sheet, 2) for part in np.array_split(half, 2, axis=1)]
    assert [np.median(part[..., 2]) for part in quarters] == [180, 60, 120, 0]
    assert dotted.render_sheet(most=3).title == "3 of 4 frames"


def count_layout_jumps(seed, steady, tracked):
    """Count the large inset and label moves while eight aircraft drift across the image."""
    rng, boxes, memory, previous_rects, count = np.random.default_rng(seed), sample_boxes(8, seed), Memory(), {}, 0
    velocity = rng.normal(0, 0.15, (8, 3))
    for step in range(40):
        order = rng.permutation(8)
        moved = boxes.replace(center=boxes.center + step * velocity, track_id=np.arange(8) if tracked else None)[order]
        scene = Scene([Layer(moved)], CAMERA)
        hints = get_previous_layout(memory, scene) if steady else None
        record_layout(
            memory,
            scene,
            plan := compute_layout(Canvas(make_image()), scene, [], labels=True, max_insets=6, previous_layout=hints),
        )
        box_ids = [order[np.argmin(np.abs(moved.center - center).sum(axis=1))] for center in scene.boxes.center]
        current_rects = {("inset", box_ids[item.box_indices[0]]): item.rect for item in plan.insets}
        current_rects |= {("label", box_ids[item.box_index]): item.rect for item in plan.labels}
        count += sum(
            np.abs(np.subtract(current_rects[key], previous_rects[key])).max() > 20
            for key in current_rects.keys() & previous_rects.keys()
        )
        previous_rects = current_rects
    return count


@pytest.mark.parametrize("tracked", [True, False])
def test_memory_stabilizes_layout(tracked):
    before, after = (sum(count_layout_jumps(seed, steady, tracked) for seed in range(2)) for steady in (False, True))
    assert after < before / 3


def test_memory_moves_inset_that_would_cover_aircraft():
    memory, tiny = Memory(), Boxes([0, 0, 100], [1, 1, 1], track_id="a")
    first = draw_layers(make_image(), CAMERA, [Layer(tiny)], legend=False, labels=False, memory=memory).array
    inset_px = get_pixel_centers(is_green(first))[0]
    both = Boxes.concatenate([tiny, Boxes(CAMERA.back_project(inset_px, 10), [1, 1, 1], track_id="b")])
    hints = get_previous_layout(memory, scene := Scene([Layer(both)], CAMERA))
    (inset,) = compute_layout(Canvas(make_image()), scene, [], labels=False, max_insets=6, previous_layout=hints).insets
    assert hints.insets
    assert not np.all((inset.rect[:2] <= inset_px) & (inset_px <= inset.rect[2:]))
