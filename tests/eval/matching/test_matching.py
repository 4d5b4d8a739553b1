"""Optimized matching code against reference implementations."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest

from laa3d_devkit.eval import evaluate_detection, evaluate_tracking, load_protocol
from laa3d_devkit.eval.detection import error_types
from laa3d_devkit.eval.detection.accumulator import DetectionAccumulator
from laa3d_devkit.eval.inputs.evaluation_inputs import build_unchecked_inputs, load_evaluation_inputs
from laa3d_devkit.eval.matching import matcher
from laa3d_devkit.eval.matching.prefilter import prefilter_pairs
from laa3d_devkit.geometry import iou_2d
from tests.scenes import make_box_row, make_dataset, make_random_scene


@pytest.mark.parametrize("seed", range(12))
def test_prefilter_keeps_all_valid_pairs_in_order(seed):
    rng = np.random.default_rng(seed)
    scale, offset = [(1.0, 0), (1e-300, 0), (1e150, 0), (1, 2.0**52)][seed % 4]
    lower_bounds, values = (rng.integers(-9, 9, (3, count)) * scale + offset for count in (256 - seed, 50))
    lower_bounds[0, :5], values[1] = -np.inf, values[1, 0] if seed % 3 else values[1]
    starts, stops = np.sort(rng.choice([0, 1, 63, 64, 65, 128, 200, 256 - seed], (2, 50)), axis=0)
    tried = [(j, i) for j in range(50) for i in range(starts[j], stops[j])]
    passed = list(zip(*prefilter_pairs(lower_bounds, values, starts, stops)[::-1], strict=True))
    assert passed == sorted(set(passed))
    assert {(j, i) for j, i in tried if all(lower_bounds[:, i] <= values[:, j])} <= set(passed) <= set(tried)


def test_prefilter_discards_invalid_pairs():
    lower_bounds, values = np.random.default_rng(0).random((2, 4, 200))
    expected_count = np.all(lower_bounds[:, :, None] <= values[:, None], axis=0).sum()
    assert len(prefilter_pairs(lower_bounds, values, np.zeros(200, int), np.full(200, 200))[0]) < 1.2 * expected_count


@pytest.mark.parametrize("seed", range(4))
def test_prefilter_does_not_change_metrics(tmp_path, monkeypatch, seed):
    """On a grid, many distances are equal to each other and to a limit."""
    rng = np.random.default_rng(seed)
    ground_truth, results = (
        [
            make_box_row(*rng.integers(-6, 6, 3) * 2 + [0, 0, 60], frame=frame, track_id=index)
            | {"category": ["MAV", "MAV", "eVTOL"][index % 3]}
            for frame, index in product(range(3), range(120))
        ]
        for _ in range(2)
    )
    results = [row | {"score": float(rng.integers(3))} for row in results]
    ds, protocol = make_dataset(tmp_path, ground_truth), ["laa3d", "authors"][seed % 2]

    def evaluate_all(dense_threshold):
        monkeypatch.setattr(matcher, "_DENSE_FRAME_THRESHOLD", dense_threshold)
        scores = [evaluate(ds, results, protocol=protocol) for evaluate in (evaluate_detection, evaluate_tracking)]
        return scores[0].diagnosis(), [(metrics.to_dict(), metrics.matches().to_csv()) for metrics in scores]

    assert evaluate_all(0) == evaluate_all(1000)


@pytest.mark.parametrize("edit", ["center", "size", "rotation", "category", "removal"])
@pytest.mark.parametrize("seed", range(6))
def test_modified_inputs_equal_freshly_filtered_inputs(tmp_path, seed, edit):
    ground_truth, results = make_random_scene(seed, frames=12)
    results += [row | {"length": 1.1 * row["length"]} for row in results[::3]]  # an edit can swap these ties
    inputs = load_evaluation_inputs(
        make_dataset(tmp_path, ground_truth), results, "table", ["laa3d", "authors"][seed % 2], None
    )
    raw_results, rng = inputs.raw_results, np.random.default_rng(seed)
    edited = rng.random(len(raw_results)) < [0.05, 0.3, 1][seed // 2]
    if edit == "removal":
        copy = inputs.select_results(~edited)
    elif edit == "category":
        copy = inputs.with_results(
            replace(raw_results, category=np.where(edited, raw_results.category[0], raw_results.category))
        )
    else:
        old = getattr(raw_results.boxes, edit)
        boxes = raw_results.boxes.replace(
            **{edit: np.where(edited[:, None], old * rng.uniform(0.7, 1.3, old.shape), old)}
        )
        boxes = type(boxes).unchecked(**vars(raw_results.boxes) | {edit: getattr(boxes, edit)})
        copy = inputs.with_results(replace(raw_results, boxes=boxes))
    fresh = build_unchecked_inputs(
        inputs.selection, inputs.protocol, inputs.ground_truth.rows, copy.raw_results, copy.rows
    )

    def get_arrays(accumulator):
        box_set, matches = accumulator.inputs.results, accumulator.matches
        return [
            box_set.rows,
            box_set.box2d,
            matches.by_distance,
            matches.by_iou,
            accumulator.errors,
            accumulator.compute_precision_curves(accumulator.group_all()),
        ]

    np.testing.assert_equal(get_arrays(DetectionAccumulator(copy)), get_arrays(DetectionAccumulator(fresh)))


@pytest.mark.parametrize("seed", range(12))
def test_error_types_match_reference(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(matcher, "_DENSE_FRAME_THRESHOLD", [0, 1000][seed % 2])
    labels, rows = make_random_scene(seed, frames=8, max_count=10)
    accumulator = evaluate_detection(make_dataset(tmp_path, labels), rows).accumulator
    inputs, ground_truth = accumulator.inputs, accumulator.inputs.ground_truth
    unlimited = {name: type(limits).for_range(1e9) for name, limits in load_protocol().classes.items()}
    results = build_unchecked_inputs(
        inputs.selection, load_protocol().replace(classes=unlimited), ground_truth.rows, inputs.raw_results, inputs.rows
    ).results

    candidates, result_types = [], np.full(len(results), error_types.BACKGROUND)
    for result, gt_index in np.argwhere(results.frames[:, None] == ground_truth.frames):
        iou = iou_2d(ground_truth.box2d[gt_index], results.box2d[result])
        distance_m = np.linalg.norm(ground_truth.center[gt_index] - results.center[result])
        same, overlaps = ground_truth.classes[gt_index] == results.classes[result], iou >= 0.1
        rounds = [
            same and overlaps and results.rows[result] in inputs.results.rows,
            same and overlaps,
            same and distance_m <= inputs.get_class_limits("max_ate_m")[ground_truth.classes[gt_index]],
            overlaps,
        ]
        if any(rounds):
            candidates.append((rounds.index(True), -results.score[result], result, -iou, distance_m, gt_index))
        if overlaps and result_types[result] != error_types.DUPLICATE:
            result_types[result] = error_types.DUPLICATE if same else error_types.WRONG_CLASS
    gt_types, assigned_rows = np.full(len(ground_truth), error_types.MISS), np.full(len(ground_truth), -1)
    for cause, _, result, _, _, gt_index in sorted(candidates):
        if assigned_rows[gt_index] < 0 and results.rows[result] not in assigned_rows:
            gt_types[gt_index], result_types[result], assigned_rows[gt_index] = cause, cause, results.rows[result]
    actual = accumulator.error_types
    np.testing.assert_equal(
        [actual.ground_truth, actual.results[results.rows], actual.assigned_rows],
        [gt_types, result_types, assigned_rows],
    )
