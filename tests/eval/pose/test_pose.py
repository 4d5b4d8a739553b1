import json

import numpy as np
import pytest
import trimesh
from scipy.spatial.distance import cdist

from laa3d_devkit import LAA3D, DatasetWriter, LAA3DError
from laa3d_devkit.eval import evaluate_pose, load_protocol
from laa3d_devkit.formats import import_dataset
from laa3d_devkit.geometry import CORNER_SIGNS
from tests import naive_detection as naive
from tests.scenes import CAMERA, make_box_row, make_dataset, make_random_scene

SHAPES = {name: np.random.default_rng(seed).normal(size=(9, 3)) for seed, name in enumerate("ab")}


def compute_reference_metrics(all_truths, all_results, name, points_of):
    gt_rows, results = (naive.filter_rows(rows, name, load_protocol()) for rows in (all_truths, all_results))
    count, shares = sum(row["visibility"] != 0 for row in gt_rows), [[9, 9]]
    for r, t in naive.match_by_iou(gt_rows, results).items():
        points = points_of(gt_rows[t])
        true, guessed = (
            naive.get_rotation(row).apply(points) + naive.get_center(row) for row in (gt_rows[t], results[r])
        )
        errors = np.linalg.norm(true - guessed, axis=1).mean(), cdist(true, guessed).min(axis=1).mean()
        if gt_rows[t]["visibility"] != 0:
            shares.append(np.array(errors) / cdist(points, points).max())
    if not count:
        return None
    right = [np.sum(np.array(shares) < limit, axis=0) for limit in (0.5, 0.1)]
    return dict(zip(("add", "add_s", "add_10", "add_s_10"), 100 * np.concatenate(right) / count, strict=True))


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("model_points", [False, True])
def test_pose_matches_reference(tmp_path, seed, model_points):
    gt_rows, results = make_random_scene(seed, frames=8)
    metrics = evaluate_pose(make_dataset(tmp_path, gt_rows), results, points=SHAPES if model_points else "corners")
    points_of = (
        (lambda row: SHAPES[row["aircraft_type"]])
        if model_points
        else lambda row: CORNER_SIGNS * naive.get_size(row) / 2
    )
    for name, scores in metrics.classes.items():
        expected = compute_reference_metrics(gt_rows, results, name, points_of)
        assert (scores and {key: getattr(scores, key) for key in expected}) == (expected and pytest.approx(expected))


@pytest.mark.parametrize("points", ["corners", "keypoints", "mesh"])
def test_add_and_add_s_for_yaw_rotation(tmp_path, points):
    trimesh.creation.box((4, 2, 1)).export(tmp_path / "box.ply")  # the type is twice as large as this aircraft
    with DatasetWriter(tmp_path) as writer:
        corners = {str(index): sign * (2, 1, 0.5) for index, sign in enumerate(CORNER_SIGNS)}
        writer.add_aircraft_type("brick", "MAV", size=(4, 2, 1), keypoints=corners, mesh="box.ply")
        writer.add_table([CAMERA | make_box_row(size=(2, 1, 0.5), aircraft_type="brick")])
    metrics = evaluate_pose(LAA3D(tmp_path), [make_box_row(size=(3, 1, 1), angles=(180, 0, 0))], points=points)
    assert metrics.matches()[["add_m", "add_s_m", "diameter_m"]].iloc[0].tolist() == pytest.approx(
        [2.236, 0, 2.291], abs=5e-4
    )
    assert (metrics.add, metrics.add_s) == (0, 100)


def test_pose_counts_misses_and_excludes_unknown_rotations(tmp_path):
    unturned = make_box_row(-20) | dict.fromkeys(("qw", "qx", "qy", "qz"))
    metrics = evaluate_pose(
        make_dataset(tmp_path / "a", [make_box_row(), make_box_row(20), unturned]), [make_box_row()]
    )
    assert metrics.add == 50 and "1 ground-truth box without a rotation" in str(metrics)
    with pytest.raises(LAA3DError, match="needs ground-truth rotations"):
        evaluate_pose(make_dataset(tmp_path / "b", [unturned]), [make_box_row()])


@pytest.mark.parametrize(
    ("aircraft_type", "points", "message"),
    [(None, "mesh", "no aircraft type"), ("a", "keypoints", "has no keypoints"), ("a", "edges", "must be corners")],
)
def test_missing_model_points_raise(tmp_path, aircraft_type, points, message):
    with pytest.raises(LAA3DError, match=message):
        evaluate_pose(
            make_dataset(tmp_path, [make_box_row(aircraft_type=aircraft_type)]), [make_box_row()], points=points
        )


def test_pose_matches_independent_values_on_real_data(real_data, tmp_path):
    kitti = real_data / "kitti-tracking"
    import_dataset("kitti-tracking", kitti, tmp_path, image_size=(1242, 375))
    options = {"format": "kitti-tracking", "protocol": kitti / "protocol.toml"}
    scores = evaluate_pose(LAA3D(tmp_path), kitti / "results_pointrcnn", **options).to_dict()
    for name, figures in json.loads((kitti / "expected.json").read_text())["pose"]["classes"].items():
        assert {key: scores["classes"][name][key] for key in figures} == pytest.approx(figures, abs=0.0001)
