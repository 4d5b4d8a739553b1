"""Results that would get a wrong score: misnamed columns, repeated frames, wrong units, and boxes in no track."""

import json

import numpy as np
import pytest

from laa3d_devkit import LAA3D, Boxes, DatasetWriter, LAA3DError
from laa3d_devkit.eval import (
    evaluate_detection,
    evaluate_forecast,
    evaluate_pose,
    evaluate_tracking,
    forecast_windows,
    validate_results,
)
from laa3d_devkit.formats import export_dataset, import_dataset
from laa3d_devkit.geometry import LEVEL
from laa3d_devkit.tables.table_files import write_table
from tests.eval.forecast.test_forecast import UPRIGHT
from tests.scenes import CAMERA, make_box_row, make_dataset

TRUTHS = [make_box_row(n / 4 + 8 * track, frame=n, track_id=track) for n in range(16) for track in (0, 1)]
EVALUATORS = [evaluate_detection, evaluate_tracking, evaluate_pose, validate_results]
CENTER, SIZE = ("x", "y", "z"), ("length", "width", "height")


@pytest.fixture(scope="module")
def ds(tmp_path_factory):
    return make_dataset(tmp_path_factory.mktemp("dataset"), TRUTHS)


def write_csv(directory, table):
    write_table(directory / "results.csv", table, force=True)
    return directory / "results.csv"


def scale_columns(rows, names, factor):
    return [row | {name: row[name] * factor for name in names} for row in rows]


def make_ranked_results(column):
    """Return exact boxes with high scores and as many false positives with low ones: AP is 50 without the scores."""
    return [row | {column: 0.9} for row in TRUTHS] + [row | {"y": 20, column: 0.1} for row in TRUTHS]


@pytest.mark.parametrize("column", ["confidence", "Conf", "scores", "pred_score", "Confidence Score", "prob"])
def test_score_alias_is_read_as_score(ds, tmp_path, column):
    results = make_ranked_results(column)
    assert evaluate_detection(ds, results).map == 100
    assert evaluate_detection(ds, write_csv(tmp_path, results)).map == 100


@pytest.mark.parametrize("column", ["score", "conf"])
def test_two_score_columns_raise(ds, column):
    with pytest.raises(LAA3DError, match=f"'{column}', 'confidence'"):
        evaluate_detection(ds, [make_box_row(**{column: 0.5}, confidence=0.2)])


@pytest.mark.parametrize("column", ["cls_score", "socre", "objectness", "p"])
def test_possible_score_column_raises_unless_score_is_present(ds, tmp_path, column):
    results = make_ranked_results(column)
    with pytest.raises(LAA3DError, match=f"no column score, but the column '{column}'"):
        evaluate_detection(ds, write_csv(tmp_path, results))
    assert evaluate_detection(ds, [row | {"score": 1} for row in results]).map == 50


def test_unrelated_columns_are_accepted(ds):
    results = [row | {"config": "a", "time_ms": 12.5 + row["x"], "visibility": row["x"] / 20} for row in TRUTHS]
    assert evaluate_detection(ds, results).ads == 100


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        ("visible", 0, "no column visibility"),
        ("ignore", 1, "no column visibility"),
        ("is_labeled", False, "no column labelled"),
        ("pose_qw", 1, "no column camera_qw"),
        ("k4", 0.1, "'k4' describes a lens"),
        ("distortion_model", "equidistant", "describes a lens"),
    ],
)
def test_misnamed_label_column_raises(tmp_path, column, value, message):
    with pytest.raises(LAA3DError, match=message):
        make_dataset(tmp_path, [make_box_row(**{column: value})])


def test_label_aliases_are_read(tmp_path):
    rows = [
        make_box_row(trackId=4, k4=0, distortion_model="plumb_bob"),
        {"sequence": "s", "frame": 1, "labeled": False},
    ]
    labels = make_dataset(tmp_path, rows)
    assert [frame.labelled for frame in labels.frame] == [True, False]
    assert labels.annotation[0].track_id == "4"


@pytest.mark.parametrize("evaluate", EVALUATORS)
@pytest.mark.parametrize("factor", [1, 1 + 2e-7])
def test_padded_frames_raise(ds, evaluate, factor):
    padded = TRUTHS + scale_columns(TRUTHS[:6], CENTER, factor)
    with pytest.raises(LAA3DError, match=r"row 32 .*repeats row 0 .*3 frames \(s/0, s/1, s/2\).*DistributedSampler"):
        evaluate(ds, padded)


def test_padded_frames_raise_when_over_box_limit(ds):
    with pytest.raises(LAA3DError, match="DistributedSampler"):
        evaluate_detection(ds, [make_box_row(n / 100) for n in range(300)] * 2)


@pytest.mark.parametrize(
    "duplicates",
    [scale_columns(TRUTHS[:2], CENTER, 1.0001), [row | {"score": 0.5} for row in TRUTHS[:2]], TRUTHS[:1]],
    ids=["shifted", "other score", "part of a frame"],
)
def test_other_duplicates_are_false_positives(ds, duplicates):
    matches = evaluate_detection(ds, [{"score": 1} | row for row in TRUTHS + duplicates]).matches()
    assert (matches["status"] == "false").sum() == len(duplicates)


def test_collapsed_network_is_scored(ds):
    assert evaluate_detection(ds, [make_box_row(y=20)] * 50).ads == 0


def test_padded_forecasts_raise(ds):
    windows = forecast_windows(ds)
    rows = windows.to_table(windows.future_m).to_pylist()
    with pytest.raises(LAA3DError, match=r"2 frames \(s/2, s/3\).*DistributedSampler"):
        evaluate_forecast(ds, rows + rows[:20])
    with pytest.raises(LAA3DError, match="DistributedSampler"):
        evaluate_forecast(ds, np.concatenate([windows.future_m, windows.future_m[:1]]))


@pytest.mark.parametrize("evaluate", EVALUATORS)
@pytest.mark.parametrize(
    ("names", "factor", "count", "message"),
    [
        (CENTER + SIZE, 1000, 32, "in millimeters"),
        (CENTER + SIZE, 1000, 1, "line 2: .*in millimeters"),
        (CENTER, 1000, 16, "50% .*in millimeters"),
        (CENTER, 100, 16, "centimeters"),
        (SIZE, 1000, 32, "median length"),
        (CENTER, 0.001, 32, "in meters where the format takes millimeters"),
    ],
)
def test_file_in_wrong_unit_raises(ds, tmp_path, evaluate, names, factor, count, message):
    with pytest.raises(LAA3DError, match=message):
        evaluate(ds, write_csv(tmp_path, scale_columns(TRUTHS[:count], names, factor) + TRUTHS[count:]))


def test_bop_results_in_meters_raise(ds, tmp_path):
    lines = [f"0,{n},1,1,1 0 0 0 1 0 0 0 1,{n / 4} 0 50,-1" for n in range(16)]
    (tmp_path / "bop.csv").write_text("\n".join(["scene_id,im_id,obj_id,score,R,t,time", *lines]))
    with pytest.raises(LAA3DError, match=r"line 2: .*range of 0\.05.*BOP"):
        evaluate_pose(ds, tmp_path / "bop.csv", format="bop")


@pytest.mark.parametrize("evaluate", EVALUATORS)
def test_file_in_lidar_frame_raises(ds, tmp_path, evaluate):
    results = [row | {"x": row["z"], "y": -row["x"], "z": 10} for row in TRUTHS]
    with pytest.raises(LAA3DError, match="nearly all results are outside the image"):
        evaluate(ds, write_csv(tmp_path, results))


@pytest.mark.parametrize("format", ["coco", "omni3d"])
def test_json_results_read_score_alias(ds, tmp_path, format):
    export_dataset(format, ds, tmp_path / "export", images="none")
    documents = [json.loads(path.read_text()) for path in (tmp_path / "export").rglob("*.json")]
    annotations = next(document["annotations"] for document in documents if "annotations" in document)
    (tmp_path / "results.json").write_text(json.dumps(annotations))
    assert ds.read_results(tmp_path / "results.json", format).boxes.score.tolist() == [1] * 32
    (tmp_path / "results.json").write_text(json.dumps([record | {"confidence": 0.25} for record in annotations]))
    assert ds.read_results(tmp_path / "results.json", format).boxes.score.tolist() == [0.25] * 32


def test_file_with_few_far_outliers_is_scored(ds, tmp_path):
    assert (
        evaluate_detection(
            ds, write_csv(tmp_path, [*TRUTHS, make_box_row(z=90_000), make_box_row(z=3000), make_box_row(z=2000)])
        ).ads
        == 100
    )


def test_exact_results_are_accepted_when_truth_ranges_vary_widely(tmp_path):
    gt_rows = [make_box_row(z=z, frame=n) for n, z in enumerate([0.4, 0.5, 0.6, 20, 21, 22, 23, 9000, 9500])]
    assert evaluate_detection(make_dataset(tmp_path / "dataset", gt_rows), write_csv(tmp_path, gt_rows)).ads == 100


def test_far_boxes_in_memory_score_zero(ds):
    ranges_m = np.linspace(1000, 3000, 20)
    boxes = Boxes(np.outer(ranges_m, [0, 0, 1]), (1, 1, 1), LEVEL, category="MAV", score=1 / ranges_m)
    assert evaluate_detection(ds, {"s/0": boxes}).ads == 0


@pytest.mark.parametrize(("factor", "message"), [(1000, "in millimeters"), (0.001, "kilometers")])
def test_forecast_unit_is_checked_in_files_only(ds, tmp_path, factor, message):
    windows = forecast_windows(ds)
    predicted_m = windows.future_m
    predicted_m[::2] *= factor
    for evaluate in (evaluate_forecast, lambda *arguments: validate_results(*arguments, "forecast")):
        with pytest.raises(LAA3DError, match=message):
            evaluate(ds, write_csv(tmp_path, windows.to_table(predicted_m)))
    assert evaluate_forecast(ds, predicted_m).all.ade_m > 20


@pytest.mark.parametrize("track_id", [-1, -1.0, "-1", "-1,0"])
def test_results_with_only_untracked_ids_raise(ds, tmp_path, track_id):
    path = write_csv(tmp_path, [row | {"track_id": track_id} for row in TRUTHS])
    assert evaluate_detection(ds, path).ads == 100
    for evaluate in (evaluate_tracking, lambda *arguments: validate_results(*arguments, "tracking")):
        with pytest.raises(LAA3DError, match="no track_id other than -1"):
            evaluate(ds, path)


def test_untracked_results_are_left_out_and_counted(ds):
    results = [row | {"track_id": row["track_id"] - 1} for row in TRUTHS] + [make_box_row(y=20, track_id=-1)]
    metrics = evaluate_tracking(ds, results)
    assert (metrics.mota, metrics.classes["MAV"].idfp) == (50, 0)
    assert "17 results in no track" in str(metrics)


def test_untracked_labels_have_no_instance(tmp_path):
    assert not make_dataset(tmp_path / "table", [make_box_row(track_id=-1), make_box_row(5, track_id=-1)]).instance
    with DatasetWriter(tmp_path / "frames") as writer:
        writer.add_frame("s", 0, Boxes([[0, 0, 9], [3, 0, 9]], (1, 1, 1), LEVEL, category="MAV", track_id=[-1, 2]))
    assert [instance.token for instance in LAA3D(tmp_path / "frames").instance] == ["s#2"]


def make_posed_flight(frame_count, unposed_frame):
    pose = {"camera_x": 100, **UPRIGHT}
    return [
        make_box_row(n / 4, frame=n, track_id=1, **({} if n == unposed_frame else pose)) for n in range(frame_count)
    ]


def test_missing_pose_keeps_other_windows_in_world_frame(tmp_path):
    windows = forecast_windows(make_dataset(tmp_path / "complete", make_posed_flight(30, None)))
    metrics = evaluate_forecast(
        make_dataset(tmp_path / "partial", make_posed_flight(30, 25)), windows.to_table(windows.future_m)
    )
    assert (metrics.all.ade_m, metrics.all.windows) == (0, 13)
    assert "5 windows with a frame that has no camera pose" in str(metrics)


def test_missing_pose_in_every_window_raises(tmp_path):
    with pytest.raises(LAA3DError, match="frame s/6 has no camera pose"):
        forecast_windows(make_dataset(tmp_path, make_posed_flight(14, 6)))


def test_forecasts_in_camera_frame_raise(tmp_path):
    posed = make_dataset(tmp_path, make_posed_flight(14, None))
    with pytest.raises(LAA3DError, match="in camera frames"):
        evaluate_forecast(posed, forecast_windows(posed).future_m - [100, 0, 0])


def test_score_names_nose_axis_of_laa3d_layout(ds, tmp_path):
    export_dataset("laa3d", ds, tmp_path / "export", images="none")
    (tmp_path / "layout").mkdir()
    for path in (tmp_path / "export").glob("*.pkl"):
        path.rename(tmp_path / "layout" / path.name)
    image_size = CAMERA["image_width"], CAMERA["image_height"]
    import_dataset("laa3d", tmp_path / "layout", tmp_path / "dataset", image_size=image_size, nose_axis="-y")
    metrics = evaluate_detection(LAA3D(tmp_path / "dataset"), {})
    assert "nose axis -y" in str(metrics)
    assert json.loads(metrics.to_json())["nose_axes"] == ["-y"]
    assert "nose axis" not in str(evaluate_detection(ds, {}))
