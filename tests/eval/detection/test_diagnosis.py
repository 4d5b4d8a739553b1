"""The error diagnosis and the match table."""

import numpy as np
import pytest

from laa3d_devkit.eval import (
    evaluate_detection,
)
from tests.scenes import make_box_row, make_dataset


def move_box(row, range_factor=1.0, lateral_offset_m=0.0):
    return row | {
        "x": row["x"] * range_factor + lateral_offset_m,
        "y": row["y"] * range_factor,
        "z": row["z"] * range_factor,
    }


ERROR_INJECTORS = {
    "depth": lambda rows: [move_box(row, range_factor=1.05) for row in rows],
    "lateral position": lambda rows: [move_box(row, lateral_offset_m=1.5) for row in rows],
    "rotation": lambda rows: [
        row | {k: v for k, v in make_box_row(angles=(40, 0, 0)).items() if k[0] == "q"} for row in rows
    ],
    "size": lambda rows: [row | {"length": 1.5} for row in rows],
    "misses": lambda rows: rows[::2],
    "background": lambda rows: rows + [move_box(row, lateral_offset_m=-15) | {"score": 2} for row in rows],
    "duplicates": lambda rows: (
        rows + [move_box(row, lateral_offset_m=0.1) | {"score": row["score"] - 0.01} for row in rows]
    ),
    "wrong class": lambda rows: rows[::2] + [row | {"category": "eVTOL"} for row in rows[1::2]],
}


@pytest.mark.parametrize("kind", ERROR_INJECTORS)
def test_diagnosis_ranks_injected_error_first(tmp_path, kind):
    rng = np.random.default_rng(0)
    gt_rows = [make_box_row(rng.uniform(-3, 3), 1, rng.uniform(30, 99), frame=n, size=(1, 1, 0.4)) for n in range(60)]
    results = [move_box(row, rng.normal(1, 0.002)) | {"score": rng.random()} for row in gt_rows]
    diagnosis = evaluate_detection(make_dataset(tmp_path, gt_rows), ERROR_INJECTORS[kind](results)).diagnosis()
    (first, points), (_, next_points) = list(diagnosis.points.items())[:2]
    assert first == kind and points > max(2.5 * next_points, 3) and diagnosis.ads + points > 98
    if kind == "depth":
        assert [row["bias_percent"] for row in diagnosis.depth] == pytest.approx([5] * 3, abs=0.2)
    if kind == "rotation":
        assert diagnosis.rotation[0]["mean_deg"] == pytest.approx(40)


def test_diagnosis_attributes_all_points_to_misses_without_results(tmp_path):
    assert evaluate_detection(make_dataset(tmp_path, [make_box_row()]), []).diagnosis().points["misses"] == 100


def test_match_table_reports_status_and_error_type(tmp_path):
    gt_rows = [make_box_row(), make_box_row(20, z=50), make_box_row(-20, visibility=0), make_box_row(z=99, frame=1)]
    results = [
        make_box_row(z=53, score=2),
        make_box_row(0.2, score=1),
        make_box_row(0, 20, score=1),
        make_box_row(z=103, frame=1, score=1),
    ]
    table = evaluate_detection(make_dataset(tmp_path, gt_rows), results).matches()
    actual = table[["annotation", "result", "status", "cause"]].astype(object).fillna("-").values.tolist()
    assert actual == [
        ["s/0@2", "-", "ignored", "-"],
        ["s/0@0", 0, "found", "-"],
        ["s/0@1", "-", "missed", "miss"],
        ["-", 2, "false", "background"],
        ["-", 1, "false", "duplicate"],
        ["s/1@0", "-", "missed", "depth"],
    ]
    assert table.loc[1, ["depth_error_m", "lateral_error_m", "thresholds_hit"]].tolist() == [3, 0, 4]
