import csv
import json
import random

import numpy as np
import pytest

from laa3d_devkit import LAA3D, LAA3DError
from laa3d_devkit.eval import evaluate_detection, load_protocol, starter_protocol
from laa3d_devkit.eval.detection.accumulator import compute_ads
from laa3d_devkit.eval.matching import matcher
from laa3d_devkit.utils import assignment, parallel
from tests import naive_detection
from tests.scenes import make_box_row, make_dataset, make_empty_frame, make_random_scene, to_results

THREE = [
    make_box_row(),
    make_box_row(10, z=120, category="eVTOL"),
    make_box_row(z=200, frame=1, category="Helicopter", size=(9, 9, 9)),
]


def assert_equals_naive(metrics, gt_rows, results, protocol, **options):
    for name, scores in metrics.classes.items():
        expected = naive_detection.score_class(gt_rows, results, name, protocol, **options)
        assert (scores and {key: getattr(scores, key) for key in expected}) == (expected and pytest.approx(expected))


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("name", ["laa3d", "authors"])
def test_detection_matches_reference(tmp_path, seed, name):
    gt_rows, results = make_random_scene(seed, sequences=3)
    protocol = load_protocol(name)
    metrics = evaluate_detection(make_dataset(tmp_path, gt_rows), results, protocol=name)
    assert_equals_naive(metrics, gt_rows, results, protocol)


@pytest.mark.parametrize("seed", range(10))
def test_detection_matches_reference_on_selection(tmp_path, seed):
    gt_rows, results = make_random_scene(seed, sequences=3)
    metrics = evaluate_detection(make_dataset(tmp_path, gt_rows).select(range_m=(30, 110)), results)
    meets = lambda row: 30 <= np.linalg.norm(naive_detection.get_center(row)) <= 110  # noqa: E731
    assert_equals_naive(metrics, gt_rows, results, load_protocol(), is_selected=meets)


@pytest.mark.parametrize("seed", range(4))
def test_detection_is_independent_of_row_order_and_block_size(tmp_path, monkeypatch, seed):
    gt_rows, results = make_random_scene(seed, frames=12)
    results += [row | {"length": 2 * row["length"]} for row in results[::3]]  # ties in score and position
    before = evaluate_detection(make_dataset(tmp_path / "a", gt_rows), results).to_dict()
    random.Random(seed).shuffle(gt_rows)
    random.Random(seed).shuffle(results)
    monkeypatch.setattr(matcher, "_PAIRS_PER_BLOCK", 7)
    monkeypatch.setattr(parallel.make_block_slices, "__defaults__", (5,))
    assert evaluate_detection(make_dataset(tmp_path / "b", gt_rows), results).to_dict() == before


@pytest.mark.parametrize("seed", range(20))
def test_assign_greedy_matches_sequential_reference(seed):
    gt_row, result = np.random.default_rng(seed).integers(3, 15, (2, 60))
    expected = []
    for index in range(60):
        if gt_row[index] not in gt_row[expected] and result[index] not in result[expected]:
            expected.append(index)
    assert sorted(assignment.assign_greedy(gt_row, result)) == expected


def test_ads_matches_published_table(real_data):
    with (real_data / "paper_ads.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == 45
    for row in rows:
        scores = []
        for name, limits in load_protocol().classes.items():
            ap, dr, ate, aoe, ase = (float(row[f"{name}_{key}"]) for key in ("ap", "dr", "ate_m", "aoe_deg", "ase_cm"))
            scores.append(
                compute_ads(ap, dr, (ate, aoe, ase / 100), (limits.max_ate_m, limits.max_aoe_deg, limits.max_ase_m))
            )
        assert np.mean(scores) == pytest.approx(float(row["ads"]), abs=0.02)


@pytest.mark.parametrize(
    ("class_figures", "expected_ads"),
    [
        pytest.param(
            [(20.18, 3.85, 4.04, 78.75, 35.2), (5.28, 6.98, 3.88, 83.59, 36.7), (8.3, 7.93, 15.4, 52.17, 24.65)],
            46.53,
            id="table 12, ViT-L, CenterNet",
        ),
        pytest.param(
            [(21.94, 2.55, 1.93, 97.9, 52.03), (8, 7.17, 1.05, 93.26, 27.59), (19.92, 25.94, 6.14, 99.27, 12.4)],
            48.58,
            id="table 12, ViT-L, MonoDGP",
        ),
        pytest.param(
            [(18.02, 1.79, 2.62, 79.51, 59.13), (6.19, 2.5, 4.37, 94.21, 75.05), (5.39, 7.75, 22.51, 93.29, 70.11)],
            71.18,
            id="table 13, ResNet152, MonoLAA",
        ),
        pytest.param(
            [(16.7, 1.36, 1.22, 96.41, 71.74), (5.9, 2.99, 3.44, 94.11, 62.31), (7.4, 4.34, 9.27, 65.44, 44.44)],
            68.97,
            id="table 16, ConvNeXt-L, MonoLAA",
        ),
        pytest.param(
            [(30.73, 4.84, 6.6, 77.26, 18.83), (14.86, 8.14, 10.67, 93.97, 23.45), (13.02, 27.6, 66.43, 88.12, 15.67)],
            34.43,
            id="table 18, ViT-L, MonoDGP",
        ),
        pytest.param(
            [(22.02, 2.52, 1.83, 92.08, 49.43), (7.8, 5.16, 4.98, 91.41, 47.53), (10.26, 6.37, 17.36, 56.52, 34.34)],
            55.23,
            id="table 20, Supervised, MonoLAA",
        ),
        pytest.param(
            [
                (40.87, 10.91, 42.9, 60.62, 12.37),
                (40.69, 20.84, 144.29, 42.75, 2.05),
                (40.04, 54.84, 257.47, 2.17, 0.06),
            ],
            8.64,
            id="table 20, UDA, Direct Test",
        ),
    ],
)
def test_ads_matches_published_row(class_figures, expected_ads):
    """Each row holds the paper's AOE (deg), ATE (m), ASE (cm), DR and AP of MAV, eVTOL and Helicopter."""
    scores = [
        compute_ads(ap, dr, (ate_m, aoe_deg, ase_cm / 100), (limits.max_ate_m, limits.max_aoe_deg, limits.max_ase_m))
        for (aoe_deg, ate_m, ase_cm, dr, ap), limits in zip(
            class_figures, load_protocol().classes.values(), strict=True
        )
    ]
    assert np.mean(scores) == pytest.approx(expected_ads, abs=0.02)


def test_detection_scores_0_without_results(tmp_path):
    (tmp_path / "none.csv").write_text("sequence,frame,category,x,y,z\n")
    for nothing in ([], {}, tmp_path / "none.csv"):
        metrics = evaluate_detection(make_dataset(tmp_path / "d", THREE, force=True), nothing)
        assert (metrics.ads, metrics.map, metrics.mate_m) == (0, 0, None)


def test_ground_truth_scores_100_in_every_input_type(tmp_path):
    ds = make_dataset(tmp_path, THREE)
    by_token = {sample.token: sample.boxes for sample in ds.iter_frames()}
    for results in (to_results(THREE), ds.to_arrow(), ds.to_pandas(), by_token, ds.read_results(by_token)):
        assert evaluate_detection(ds, results).ads == 100


def test_means_exclude_class_without_ground_truth(tmp_path):
    metrics = evaluate_detection(make_dataset(tmp_path, [*THREE[:2], make_empty_frame(1)]), THREE)
    assert (metrics.classes["Helicopter"], metrics.ads, metrics.map) == (None, 100, 100)
    assert json.loads(metrics.to_json())["classes"]["Helicopter"] is None


@pytest.mark.parametrize("step", [1, -1])
def test_ap_is_50_for_tied_true_and_false_positive(tmp_path, step):
    assert (
        evaluate_detection(make_dataset(tmp_path, [make_box_row()]), [make_box_row(), make_box_row(30)][::step]).map
        == 50
    )


def test_recall_is_compared_in_integers(tmp_path):
    gt_rows = [make_box_row(frame=frame) for frame in range(100)]
    for hits in (7, 35, 57, 70):
        metrics = evaluate_detection(make_dataset(tmp_path, gt_rows, force=True), gt_rows[:hits])
        assert metrics.map == pytest.approx(100 * (hits + 1) / 101)


def test_depth_counts_in_ap_but_not_in_recall(tmp_path):
    scores = evaluate_detection(make_dataset(tmp_path, [make_box_row()]), [make_box_row(z=80)]).classes["MAV"]
    assert (scores.ap, scores.dr, scores.ate_m) == (0, 100, 30)


def test_distance_threshold_is_inclusive(tmp_path):
    ds = make_dataset(tmp_path, [make_box_row(0.1, z=15.1), make_box_row(60, z=80, frame=1)])
    scores = evaluate_detection(ds, [make_box_row(0.1, z=16.1), make_box_row(60, z=80, frame=1)]).classes[
        "MAV"
    ]  # 1.0000000000000018
    assert (scores.truths, scores.ap_by_threshold[1]) == (2, 100)


def test_distance_order_prefers_nearer_low_score_box(tmp_path):
    ds, results = make_dataset(tmp_path, [make_box_row()]), [make_box_row(0.5, score=9), make_box_row(0.1, score=-3)]
    assert [evaluate_detection(ds, results, protocol=name).map for name in ("laa3d", "authors")] == [100, 50]


@pytest.mark.parametrize(("gt_row", "result", "error"), [(179, -179, 2), (-90, 90, 0), (10, 110, 80)])
def test_angles_fold_modulo_180(tmp_path, gt_row, result, error):
    metrics = evaluate_detection(
        make_dataset(tmp_path, [make_box_row(angles=(gt_row, 0, 0))]), [make_box_row(angles=(result, 0, 0))]
    )
    assert metrics.maoe_deg == pytest.approx(error / 3, abs=1e-9)


def test_errors_are_clipped_per_class(tmp_path):
    metrics = evaluate_detection(make_dataset(tmp_path, THREE[:2]), [make_box_row(size=(3.5, 3.5, 3.5)), THREE[1]])
    assert metrics.ads == pytest.approx((87.5 + 100) / 2)


def test_ads_is_none_without_rotations(tmp_path):
    unturned = make_box_row() | dict.fromkeys(("qw", "qx", "qy", "qz"))
    metrics = evaluate_detection(make_dataset(tmp_path / "a", [unturned, THREE[1]]), THREE[:2])
    assert (metrics.ads, metrics.classes["MAV"].aoe_deg, metrics.classes["eVTOL"].ads) == (None, None, 100)
    assert metrics.map == 100 and "no rotation" in str(metrics)
    mixed = evaluate_detection(
        make_dataset(tmp_path / "b", [unturned, make_box_row(9)]), [make_box_row(), make_box_row(9, angles=(30, 0, 0))]
    )
    assert mixed.maoe_deg == pytest.approx(10)


@pytest.fixture
def three_splits(tmp_path):
    return make_dataset(tmp_path, [make_box_row(sequence=name, split=name) for name in ("train", "val", "test")])


def test_evaluation_requires_split(three_splits):
    with pytest.raises(LAA3DError, match="train, val, test; or all"):
        evaluate_detection(three_splits, [make_box_row(sequence="val")])
    assert evaluate_detection(three_splits, [make_box_row(sequence="val")], split="val").ads == 100
    assert evaluate_detection(LAA3D(three_splits.root, "all"), [make_box_row(sequence="val")]).mdr == pytest.approx(
        100 / 3
    )


def test_results_for_other_split_are_counted_or_rejected(three_splits, caplog):
    metrics = evaluate_detection(
        three_splits, [make_box_row(sequence="val"), make_box_row(9, sequence="test")], split="val"
    )
    assert metrics.ads == 100 and "1 result for frames outside" in caplog.text
    with pytest.raises(LAA3DError, match="They are for frames of: test"):
        evaluate_detection(three_splits, [make_box_row(sequence="test")], split="val")


def test_ignored_ground_truth_causes_no_errors(tmp_path):
    gt_rows = [
        make_box_row(z=20),
        make_box_row(9, z=70),
        make_box_row(-9, z=80, visibility=0),
        make_box_row(z=49.9, frame=1),
        make_box_row(z=50.1, frame=2),
    ]
    results = [
        *to_results(gt_rows[:3]),
        make_box_row(z=50.2, frame=1),
        make_box_row(z=49.8, frame=2),
        make_box_row(9, z=10),
    ]
    metrics = evaluate_detection(make_dataset(tmp_path, gt_rows).select(range_m=(50, 100)), results)
    assert (metrics.map, metrics.classes["MAV"].truths) == (100, 2)


def test_ap_is_none_for_annotation_only_condition(tmp_path):
    ds = make_dataset(tmp_path, [make_box_row(aircraft_type="quad"), make_box_row(9, aircraft_type="hexa")])
    metrics = evaluate_detection(ds.select(aircraft_type="quad"), [make_box_row(z=51)])
    assert (metrics.ads, metrics.map, metrics.mdr, metrics.mate_m) == (None, None, 100, 1)


def test_unlabeled_frame_is_skipped(tmp_path):
    ds = make_dataset(tmp_path, [make_box_row(), make_empty_frame(1, labelled=False), make_empty_frame(2)])
    metrics = evaluate_detection(ds, [make_box_row(), make_box_row(frame=1)])
    assert metrics.ads == 100 and "1 unlabeled frame skipped" in str(metrics)
    assert evaluate_detection(ds, [make_box_row(), make_box_row(frame=2)]).map == 50


def test_filter_reports_by_class_and_reason(tmp_path):
    gt_rows = [
        make_box_row(),
        make_box_row(z=101),
        make_box_row(90, z=30),
        make_box_row(z=-5),
        make_box_row(9, size=(0.2, 0.2, 0.2)),
        make_box_row(category="bird"),
    ]
    scope = evaluate_detection(make_dataset(tmp_path, gt_rows), [make_box_row()], protocol="authors").scope
    reasons = {"beyond the range": 1, "outside the image": 2, "too small": 1}
    assert scope.dropped_truths == {"MAV": reasons, "bird": {"not in the protocol": 1}}


def test_custom_classes_require_custom_protocol(tmp_path):
    gt_rows = [make_box_row(z=180, category="drone")]
    ds = make_dataset(tmp_path, gt_rows)
    with pytest.raises(LAA3DError, match="laa3d protocol"):
        evaluate_detection(ds, gt_rows)
    (tmp_path / "own.toml").write_text(starter_protocol(ds).to_toml())
    metrics = evaluate_detection(ds, gt_rows, protocol=tmp_path / "own.toml")
    assert (metrics.ads, metrics.scope.protocol.classes["drone"].max_range_m) == (100, 200)
    assert "protocol own.toml" in str(metrics)


@pytest.mark.parametrize(
    ("results", "message"),
    [
        ([make_box_row(z=-50)], "behind the camera"),
        ([make_box_row(), make_box_row(frame=7)], r"row 1 .*no frame 7"),
        ([make_box_row(sequence="t")], "no sequence 't'"),
        ([make_box_row(category="MAVs")], "Did you mean 'MAV'"),
        ([make_box_row(), make_box_row(x=np.nan)], r"row 1 .*x is empty or NaN"),
        ([make_box_row(score=np.inf)], "score must be finite"),
        ([make_box_row(size=(1, 0, 1))], "width = 0"),
        ([make_box_row() | dict.fromkeys(("qw", "qx", "qy", "qz"), 0)], "not zero"),
        ([{key: value for key, value in make_box_row().items() if key != "qw"}], "needs the columns qw"),
        ([make_box_row(z=500)] * 501, "501 boxes for the frame s/0"),
    ],
)
def test_invalid_results_raise(tmp_path, results, message):
    with pytest.raises(LAA3DError, match=message):
        evaluate_detection(make_dataset(tmp_path, [make_box_row()]), results)


def test_evaluation_requires_camera(tmp_path):
    with pytest.raises(LAA3DError, match="s/0 has no image size"):
        evaluate_detection(
            make_dataset(tmp_path, [make_box_row(image_width=None, image_height=None)]), [make_box_row()]
        )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("min_size = 3", "unknown field `min_size`"),
        ('angles = "euler"', "angles"),
        ("[classes.A]\nmax_range_m = 1", "missing required field"),
        (load_protocol().to_toml().replace("max_ate_m = 4.0", "max_ate_m = 0"), "max_ate_m must be positive"),
        ("= 3", "line 1"),
    ],
)
def test_protocol_error_names_file_and_field(tmp_path, text, message):
    (tmp_path / "p.toml").write_text(text)
    with pytest.raises(LAA3DError, match=f"p.toml: .*{message}"):
        load_protocol(tmp_path / "p.toml")


def test_modified_protocol_loses_builtin_name():
    assert load_protocol(load_protocol().replace(min_size_px=5)).name == "laa3d, changed"
    assert load_protocol(load_protocol("authors")).name == "authors"
    assert load_protocol().classes["eVTOL"].ap_thresholds_m == (1.5, 3, 6, 12)


def test_html_table_escapes_names(tmp_path):
    gt_rows = [make_box_row(category="<b>x</b>")]
    ds = make_dataset(tmp_path, gt_rows)
    html = evaluate_detection(ds, gt_rows, protocol=starter_protocol(ds))._repr_html_()
    assert "&lt;b&gt;x" in html and "<b>x" not in html
