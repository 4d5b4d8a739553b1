"""Breakdowns of the metrics by attribute."""

import numpy as np
import pytest

from laa3d_devkit import LAA3DError
from laa3d_devkit.eval import (
    evaluate_detection,
)
from tests.eval.helpers import BOX_EVALUATORS, make_tracking_scene
from tests.scenes import make_box_row, make_dataset


@pytest.mark.parametrize("evaluate", BOX_EVALUATORS)
@pytest.mark.parametrize(
    ("by", "edges", "conditions"),
    [
        ("range_m", [0, 55.5, 400], {"0 to 55.5": (0, 55.5), "55.5 to 400": (55.5, 400)}),
        ("size_px", [0, 40.5, np.inf], {"0 to 40.5": (0, 40.5), "over 40.5": (40.5, None)}),
        ("focal_px", None, {"0 to 1000": (0, 1000), "1000 to 2000": (1001, 2000)}),
        ("aircraft_type", None, {"a": "a", "b": "b"}),
        ("weather", None, {"rain": "rain", "fog": "fog"}),
        ("sequence", None, {"1": "1", "2": "2"}),
    ],
)
def test_breakdown_equals_evaluating_each_selection(tmp_path, evaluate, by, edges, conditions):
    gt_rows, results = make_tracking_scene()
    ds = make_dataset(tmp_path, gt_rows)
    table = evaluate(ds, results).breakdown(by, edges).set_index([by, "class"]).astype(float)
    for group, condition in conditions.items():
        expected = evaluate(ds.select(**{by: condition}), results)
        has_gt = expected.metric_values["truths"] > 0
        assert table.loc[group].index.tolist() == np.array(expected.row_labels)[has_gt].tolist()
        for name, values in expected.metric_values.items():
            np.testing.assert_allclose(table.loc[group, name], values[has_gt], err_msg=name)


def test_breakdown_bin_includes_only_upper_edge(tmp_path):
    gt_rows = [make_box_row(z=25), make_box_row(z=50, frame=1), make_box_row(z=50.5, frame=2)]
    metrics = evaluate_detection(make_dataset(tmp_path, gt_rows), gt_rows)
    assert metrics.breakdown("range_m").query("`class` == 'MAV'")["range_m"].tolist() == [
        "0 to 25",
        "25 to 50",
        "50 to 75",
    ]
    for by, message in (("range", "Did you mean 'range_m'"), ("weather", "is null"), ("yaw_deg", "edges")):
        with pytest.raises(LAA3DError, match=message):
            metrics.breakdown(by)
