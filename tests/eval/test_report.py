"""The HTML report."""

import base64
import re

import pytest

from laa3d_devkit import LAA3DError
from laa3d_devkit.eval import (
    evaluate_forecast,
    forecast_windows,
)
from laa3d_devkit.render.report import write_report
from tests.eval.helpers import BOX_EVALUATORS, make_tracking_scene
from tests.scenes import make_box_row, make_dataset


@pytest.mark.parametrize(
    ("evaluate", "plot"),
    list(zip([*BOX_EVALUATORS, None], ["precision_recall", "hota", "pose_accuracy", "forecast_error"], strict=True)),
)
def test_report_is_self_contained(tmp_path, evaluate, plot):
    gt_rows, results = make_tracking_scene()
    gt_rows += [make_box_row(0.1 * n * n, frame=n, sequence="long", track_id=1, image="broken.jpg") for n in range(15)]
    ds = make_dataset(tmp_path, gt_rows)
    (tmp_path / "broken.jpg").write_text("")
    metrics = evaluate(ds, results) if evaluate else evaluate_forecast(ds, forecast_windows(ds).future_m + 1)
    page = write_report(metrics, tmp_path / "out").read_text(encoding="utf-8")
    sources = re.findall(r'(?:src|href)="([^"]*)"', page)
    assert len(sources) >= 4 and all(
        base64.b64decode(re.fullmatch(r"data:image/\w+;base64,(.+)", s)[1]) for s in sources
    )
    assert f"{metrics.metric_values[metrics.HEADLINE[0]][metrics._overall_index]:.2f}" in page and "By weather" in page
    assert (tmp_path / f"out/{plot}.png").exists()
    with pytest.raises(LAA3DError, match="--force"):
        write_report(metrics, tmp_path / "out")
