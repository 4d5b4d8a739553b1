import json
import os
import random
import subprocess

import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment

from laa3d_devkit import LAA3DError
from laa3d_devkit.eval import evaluate_tracking, load_protocol
from laa3d_devkit.eval.tracking import accumulator
from laa3d_devkit.utils import assignment
from tests import naive_tracking
from tests.naive_detection import get_center
from tests.scenes import make_box_row, make_dataset, make_empty_frame, make_random_tracks, to_results

PROTOCOL = load_protocol()

TRACKEVAL = """
import json, sys
import numpy as np
from trackeval.metrics import CLEAR, HOTA, Identity

def prepared(frames):
    ids = [sorted({i for frame in frames for i in frame[side]}) for side in (0, 1)]
    gt, tracker = ([np.array([ids[side].index(i) for i in frame[side]], int) for frame in frames] for side in (0, 1))
    return {
        "gt_ids": gt, "tracker_ids": tracker, "num_gt_ids": len(ids[0]), "num_tracker_ids": len(ids[1]),
        "num_gt_dets": sum(map(len, gt)), "num_tracker_dets": sum(map(len, tracker)), "num_timesteps": len(frames),
        "similarity_scores": [np.reshape(frame[2], (len(frame[0]), len(frame[1]))) for frame in frames],
    }

scores = []
for sequences in json.load(sys.stdin):
    scores.append({})
    for metric in (HOTA(), CLEAR({"PRINT_CONFIG": False}), Identity({"PRINT_CONFIG": False})):
        pooled = metric.combine_sequences({i: metric.eval_sequence(prepared(s)) for i, s in enumerate(sequences)})
        scores[-1].update({key: np.asarray(value).tolist() for key, value in pooled.items()})
print(json.dumps(scores))
"""


def assert_equals_naive(metrics, gt_rows, results, **options):
    for name, scores in metrics.classes.items():
        sequences = naive_tracking.build_sequences(gt_rows, results, name, PROTOCOL, **options)
        expected = naive_tracking.compute_metrics(sequences, PROTOCOL.classes[name].track_gate_m)
        assert (scores and {key: getattr(scores, key) for key in expected}) == (expected and pytest.approx(expected))


@pytest.mark.parametrize("seed", range(24))
def test_tracking_matches_reference(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(assignment, "_DIRECT_SOLVE_SIZE", [64, 2][seed % 2])
    monkeypatch.setattr(accumulator, "_PAIRS_PER_BLOCK", [10**5, 40, 1][seed % 3])
    gt_rows, results = make_random_tracks(seed)
    assert_equals_naive(evaluate_tracking(make_dataset(tmp_path, gt_rows), results), gt_rows, results)


@pytest.mark.parametrize("seed", range(6))
def test_tracking_matches_reference_on_selection(tmp_path, seed):
    gt_rows, results = make_random_tracks(seed)
    metrics = evaluate_tracking(make_dataset(tmp_path, gt_rows).select(range_m=(54, 90)), results)
    assert_equals_naive(metrics, gt_rows, results, is_selected=lambda row: 54 <= np.linalg.norm(get_center(row)) <= 90)


@pytest.mark.skipif("LAA3D_PEER_PYTHON" not in os.environ, reason="set LAA3D_PEER_PYTHON to compare with TrackEval")
def test_equals_trackeval(tmp_path):
    actual, inputs = [], []
    for seed in range(100, 140):
        gt_rows, results = make_random_tracks(seed, max_count=[6, 12][seed % 2])
        for name, scores in evaluate_tracking(make_dataset(tmp_path / str(seed), gt_rows), results).classes.items():
            if scores:
                actual.append((scores, PROTOCOL.classes[name].track_gate_m))
                inputs.append(naive_tracking.build_sequences(gt_rows, results, name, PROTOCOL))
    command, text = [os.environ["LAA3D_PEER_PYTHON"], "-c", TRACKEVAL], json.dumps(inputs, default=np.ndarray.tolist)
    done = subprocess.run(command, input=text, capture_output=True, text=True, check=True)
    assert len(actual) > 60
    for (scores, gate_m), expected in zip(actual, json.loads(done.stdout.splitlines()[-1]), strict=True):
        for key in ("HOTA", "DetA", "AssA", "MOTA", "MODA", "IDF1"):
            assert getattr(scores, key.lower()) == pytest.approx(100 * np.mean(expected[key]), abs=1e-9)
        assert [scores.idsw, scores.idtp, scores.idfp, scores.idfn] == [
            expected[k] for k in ("IDSW", "IDTP", "IDFP", "IDFN")
        ]
        assert scores.motp_m == pytest.approx(2 * gate_m * (1 - expected["MOTP"]))
        assert list(scores.hota_by_alpha.values()) == pytest.approx([100 * value for value in expected["HOTA"]])


@pytest.mark.parametrize("seed", range(30))
def test_assign_optimal_maximizes_total_weight(monkeypatch, seed):
    monkeypatch.setattr(assignment, "_MAX_DENSE_CELLS", [10**6, 50][seed // 15])
    rng = np.random.default_rng(seed)
    dense = rng.integers(1, [3, 1000][seed % 2], (150, 120)) * (rng.random((150, 120)) < [0.005, 0.02, 0.3][seed % 3])
    rows, columns = np.nonzero(dense)
    chosen = assignment.assign_optimal(rows + 7, columns, dense[rows, columns].astype(float))
    assert len(set(rows[chosen])) == len(set(columns[chosen])) == len(chosen)
    assert dense[rows, columns][chosen].sum() == dense[linear_sum_assignment(-dense)].sum()


def test_ties_are_independent_of_row_order(tmp_path):
    gt_rows, results = make_random_tracks(1)
    results += [row | {"track_id": row["track_id"] + 5000} for row in results[::2]]  # the same box under two ids
    before = evaluate_tracking(make_dataset(tmp_path / "a", gt_rows), results).to_dict()
    random.Random(0).shuffle(gt_rows)
    random.Random(0).shuffle(results)
    assert evaluate_tracking(make_dataset(tmp_path / "b", gt_rows), results).to_dict() == before


def make_track(frames, track_id=1, **more):
    return [make_box_row(frame=frame, track_id=track_id, **more) for frame in frames]


def test_lost_track_has_no_matching_priority(tmp_path):
    results = [
        *make_track([0], "X"),
        *make_track([1], "X", x=20),
        *make_track([2], "X", x=3),
        *make_track([2], "Y", x=1),
    ]
    metrics = evaluate_tracking(make_dataset(tmp_path, make_track(range(3))), results)
    assert metrics.matches()["status"].value_counts()[["found", "false", "missed"]].tolist() == [2, 2, 1]
    assert (metrics.classes["MAV"].idsw, metrics.mota) == (1, pytest.approx(-100 / 3))
    assert metrics.switches()[["frame", "instance", "switched_from", "track_id"]].values.tolist() == [
        ["s/2", "s#1", "X", "Y"]
    ]


def test_counts_are_pooled_over_sequences(tmp_path):
    metrics = evaluate_tracking(
        make_dataset(tmp_path, make_track(range(9)) + make_track([0], sequence="b")), make_track(range(9))
    )
    assert (metrics.mota, metrics.idf1, metrics.hota) == pytest.approx((90, 94.74, 94.87), abs=0.005)


def test_identity_switch_is_counted(tmp_path):
    metrics = evaluate_tracking(
        make_dataset(tmp_path, make_track(range(4))), make_track([0, 1]) + make_track([2, 3], 2)
    )
    assert (metrics.classes["MAV"].idsw, metrics.mota, metrics.idf1, metrics.hota) == pytest.approx(
        (1, 75, 50, 70.71), abs=0.005
    )


def test_fragmentation_requires_unmatched_ground_truth(tmp_path):
    assert (
        evaluate_tracking(make_dataset(tmp_path / "a", make_track(range(3))), make_track([0, 2])).classes["MAV"].frag
        == 1
    )
    assert (
        evaluate_tracking(make_dataset(tmp_path / "b", [*make_track([0, 2]), make_empty_frame(1)]), make_track([0, 2]))
        .classes["MAV"]
        .frag
        == 0
    )


def test_gate_is_inclusive_and_ids_are_scoped(tmp_path):
    gt_rows = [*make_track([0], z=12.1), *make_track([0], category="eVTOL"), *make_track([0], sequence="b")]
    metrics = evaluate_tracking(make_dataset(tmp_path, gt_rows), [*make_track([0], z=16.1), *gt_rows[1:]])
    assert (metrics.mota, metrics.idf1, metrics.classes["MAV"].motp_m) == pytest.approx((100, 100, 2))
    assert metrics.classes["Helicopter"] is None and "paper" in str(metrics)


def test_tracking_scores_0_without_results(tmp_path):
    metrics = evaluate_tracking(make_dataset(tmp_path, make_track(range(3))), [])
    assert (metrics.hota, metrics.mota, metrics.idf1, metrics.classes["MAV"].motp_m) == (0, 0, 0, None)
    assert metrics.switches().empty


def test_annotation_only_condition_gives_only_recall(tmp_path):
    gt_rows = make_track(range(2), aircraft_type="a") + make_track(range(2), 2, x=20, aircraft_type="b")
    scores = evaluate_tracking(
        make_dataset(tmp_path, gt_rows).select(aircraft_type="a"), to_results(gt_rows[1:])
    ).classes["MAV"]
    assert (scores.recall, scores.hota, scores.assa, scores.mota, scores.idfp, scores.idtp) == (
        50,
        None,
        None,
        None,
        None,
        1,
    )


@pytest.mark.parametrize(
    ("gt_rows", "results", "message"),
    [
        (make_track([0]), [make_box_row()], "has no track_id"),
        (make_track([0, 1]), [*make_track([0]), make_box_row(frame=1)], "row 1 .*track_id is empty"),
        (make_track([0]), make_track([0]) + make_track([0], z=500), "the track 1 is in the frame s/0 twice"),
        ([make_box_row()], make_track([0]), "needs identities"),
        (make_track([0]) + make_track([0], z=60), make_track([0]), "s/0@0 and s/0@1 have the same track id"),
    ],
)
def test_invalid_identities_raise(tmp_path, gt_rows, results, message):
    with pytest.raises(LAA3DError, match=message):
        evaluate_tracking(make_dataset(tmp_path, gt_rows), results)
