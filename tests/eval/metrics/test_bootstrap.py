"""Bootstrap confidence intervals."""

import numpy as np
import pytest

from laa3d_devkit import LAA3D
from laa3d_devkit.eval import (
    compare,
    evaluate_detection,
)
from laa3d_devkit.eval.detection import average_precision
from tests.eval.helpers import BOX_EVALUATORS, make_tracking_scene
from tests.scenes import make_box_row, make_dataset


@pytest.mark.parametrize("evaluate", BOX_EVALUATORS)
def test_resample_equals_evaluating_repeated_sequences(tmp_path, evaluate):
    gt_rows, results = make_tracking_scene(3)
    metrics, drawn = evaluate(make_dataset(tmp_path / "a", gt_rows), results), [2, 0, 3, 1]
    copies = [
        [r | {"sequence": f"{r['sequence']}-{n}"} for r in rows for n in range(drawn[int(r["sequence"])])]
        for rows in (gt_rows, results)
    ]
    expected = evaluate(make_dataset(tmp_path / "b", copies[0]), copies[1])
    resample = metrics.accumulator.build_resampler(metrics.accumulator.group_by_sequence(4, np.arange(4)))
    for name, values in metrics._append_class_mean(resample(np.array([drawn], float))).items():
        np.testing.assert_allclose(values[0], expected.metric_values[name], err_msg=name)


def test_ap_resampler_approximates_exact_ap():
    rng = np.random.default_rng(0)
    tp_scores, fp_scores, weights = rng.beta(5, 2, 30_000), rng.beta(2, 4, 50_000), rng.integers(0, 3, 20)
    sequence_indices = [rng.integers(20, size=len(scores)) for scores in (tp_scores, fp_scores)]
    copies = [
        np.repeat(scores, weights[indices])
        for scores, indices in zip((tp_scores, fp_scores), sequence_indices, strict=True)
    ]
    ap = average_precision.build_ap_resampler((tp_scores, sequence_indices[0]), (fp_scores, sequence_indices[1]), 20)(
        weights[:, None], np.array([45_000])
    )
    ranks = np.split(average_precision.rank_descending(np.concatenate(copies)), [len(copies[0])])
    (exact,) = average_precision.compute_interpolated_precision(*ranks, np.array([45_000]))
    assert ap[0] == pytest.approx(exact.mean(), abs=0.05)


def test_interval_has_binomial_width(tmp_path):
    gt_rows = [make_box_row(sequence=str(n), frame=frame) for n in range(200) for frame in range(3)]
    metrics = evaluate_detection(make_dataset(tmp_path, gt_rows), gt_rows[:300])
    value, low, high = metrics.intervals().set_index(["class", "figure"]).loc["MAV", "dr"]
    half = 196 * np.sqrt(0.25 / 200)  # 200 sequences, not 600 frames
    assert (value, low, high) == pytest.approx((50, 50 - half, 50 + half), abs=0.8)
    assert metrics.intervals(seed=1).equals(metrics.intervals(seed=1))


def test_interval_excludes_resamples_without_rare_class(tmp_path):
    rare = make_box_row(z=200, sequence="rare", category="Helicopter")
    gt_rows = [*(make_box_row(sequence=str(n)) for n in range(30)), rare]
    metrics = evaluate_detection(make_dataset(tmp_path, gt_rows), gt_rows[:-1])
    table = metrics.intervals().set_index(["class", "figure"])
    assert table.loc["mean", "ads"].tolist() == [50, 50, 50] and table.loc["Helicopter", "ads"][1:].isna().all()
    comparison = compare(LAA3D(tmp_path), {"part": gt_rows[:12], "whole": gt_rows})
    assert "Few sequences have Helicopter (1)" in str(comparison)
    assert "part: 31 frames scored, 12 of them with results." in str(comparison)
