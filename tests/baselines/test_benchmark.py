"""The commands `benchmark`, `adapt` and `sim-to-sim`, end to end on a few frames."""

import shutil

import cv2
import numpy as np
import pyarrow.parquet as pq
import pytest

from laa3d_baselines import Detector, predict
from laa3d_baselines.adaptation import METHODS, adapt
from laa3d_baselines.adaptation.datasets import inpaint_boxes, write_pseudo_labels, write_replaced_backgrounds
from laa3d_baselines.adaptation.silhouettes import Silhouettes
from laa3d_baselines.benchmark import benchmark, list_paper_recipes
from laa3d_baselines.checkpoint import Checkpoint
from laa3d_baselines.config.recipe import list_recipe_names
from laa3d_baselines.data.frames import InputFrame
from laa3d_baselines.data.labeled_image import LabeledImage
from laa3d_baselines.experiment_run import ExperimentRun
from laa3d_baselines.tracking import track
from laa3d_devkit import LAA3D, Boxes, DatasetWriter, LAA3DError
from laa3d_devkit.eval import evaluate_detection, evaluate_pose, evaluate_tracking
from laa3d_devkit.geometry import LEVEL
from tests.baselines import methods, toys
from tests.baselines.inference.test_prediction import command  # noqa: F401

UNSUPERVISED = ["direct", "background", "pseudo-label"]
LOW_SCORE = 0.005  # under the heat of a network that has barely been trained


def get_mtimes(directory):
    return {
        path: path.stat().st_mtime_ns for path in directory.rglob("*") if path.suffix in (".pt", ".parquet", ".jpg")
    }


def target_frames(categories=toys.CLASSES):
    return list(toys.generate_frames(["train", "train", "val", "test"], categories, seed=1, sizes=[(160, 128)]))


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return toys.write_dataset(tmp_path_factory.mktemp("target"), target_frames())


def test_paper_methods_have_recipes():
    assert set(list_paper_recipes() + list_paper_recipes(cpu=True)) <= set(list_recipe_names())


def test_benchmark_matches_evaluators_and_reuses_runs(tmp_path, command):  # noqa: F811
    (frame,) = toys.generate_frames([None])
    frame["boxes"] = frame["boxes"].replace(track_id=["a", "b", "c"])
    ds = toys.write_dataset(tmp_path / "data", [frame | {"split": name} for name in ["train", *["val", "test"] * 3]])
    changes = methods.TINY_SETTINGS | {
        "train.samples": 60,
        "train.batch_size": 1,
        "train.lr": 0.005,
        "augment.scale": False,
    }
    changes |= {"augment.flip": False, "model.neck_width": 16, "model.head_width": 64}
    tables, run = benchmark(ds, ["monolaa-cpu"], tmp_path, changes=changes), tmp_path / "monolaa-cpu"
    cells = {task: dict(zip(table.header, *table.rows, strict=True)) for task, table in tables.items()}
    test = ds.select(split="test")
    actual = predict(Detector.load(run, precision=changes["train.precision"]), test)
    detection, pose = evaluate_detection(test, actual), evaluate_pose(test, actual)
    tracking = evaluate_tracking(test, track(test, actual, run / "data-val-ab3dmot.toml"))
    assert 0 < detection.ads == cells["detection"]["ADS"] and cells["detection"]["mDR"] == detection.mdr
    assert any(cells["tracking"][f"{name} HOTA"] for name in toys.CLASSES)
    for name in toys.CLASSES:
        assert cells["detection"][f"{name} AP"] == detection.classes[name].ap
        assert cells["tracking"][f"{name} HOTA"] == tracking.classes[name].hota
        assert cells["pose"][f"{name} ADD-S"] == pose.classes[name].add_s
    made = get_mtimes(tmp_path)
    report = command("benchmark", ds.root, "monolaa-cpu", "--out", tmp_path, *toys.to_set_options(changes))
    assert all(str(table) in report for table in tables.values()) and get_mtimes(tmp_path) == made


def test_benchmark_skips_tracking_without_track_ids(target, tmp_path):
    tables = benchmark(target, ["centernet-cpu"], tmp_path, changes=toys.TINY_SETTINGS)
    assert "needs identities" in str(tables["tracking"]) and len(tables["pose"].rows) == 1
    assert "simulated" not in str(tables["detection"]) and "the predicted type" in str(tables["pose"])


def test_detection_cache_requires_same_frames(run, toy, tmp_path):
    retained = ExperimentRun(shutil.copytree(run, tmp_path / "run"), toys.make_tiny_recipe())
    first, same, other = (
        retained.predict_detections(toy.select(frame=token), "val").stat().st_mtime_ns
        for token in ("s/6", "s/6", "s/7")
    )
    assert first == same < other


def test_detections_use_recipe_precision(run, toy, tmp_path):
    directory, scores = shutil.copytree(run, tmp_path / "run"), {}
    eager = Checkpoint.load(directory)
    eager.weights["network.by_class.heat.bias"] += 5
    eager.save(directory / "best.pt")
    for precision in ("fp32", "bf16"):
        path = ExperimentRun(directory, toys.make_tiny_recipe({"train.precision": precision})).predict_detections(
            toy, "val"
        )
        scores[precision] = pq.read_table(path)["score"]
        assert scores[precision] == predict(Detector.load(directory, precision=precision), toy, split="val")["score"]
    assert scores["fp32"] != scores["bf16"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("benchmark T monolaa-cpu monodetr-gpu", "Did you mean 'monodetr-cpu'"),
        ("benchmark T monolaa-cpu monolaa-cpu", "same name"),
        ("benchmark T monolaa-cpu --cpu", "Choose one"),
        ("benchmark T --cpu --split tset", "tset"),
        ("benchmark T --cpu --task poses", "Did you mean 'pose'"),
        ("benchmark T --cpu --set model.flu=false", "no setting 'model.flu'"),
        ("adapt T T --method finetune", "Did you mean 'fine-tune'"),
        ("adapt T T --min-score 0", "--min-score"),
        ("adapt T T --tune train.lrr=1", "Did you mean 'train.lr'"),
    ],
)
def test_bad_input_is_rejected_before_training(target, tmp_path, command, arguments, message):  # noqa: F811
    error = command(*(target.root if word == "T" else word for word in arguments.split()), "--out", tmp_path / "out")
    assert error.startswith("error: ") and message in error and not (tmp_path / "out").exists()


def test_unsupervised_methods_ignore_target_labels(toy, target, tmp_path):
    bare = toys.write_dataset(tmp_path / "bare", [frame | {"boxes": None} for frame in target_frames()])
    shutil.copytree(target.root / "images", bare.root / "images", dirs_exist_ok=True)
    options = {"recipe": toys.make_tiny_recipe(), "min_score": LOW_SCORE}
    scored = adapt(toy, target, tmp_path / "a", **options)
    unscored = adapt(toy, bare, tmp_path / "b", methods=UNSUPERVISED, **options)
    assert [row[0] for row in scored.rows] == list(METHODS) and "No scores" in str(unscored)
    for name in UNSUPERVISED:
        toys.assert_same_weights(tmp_path / "a" / name / "last.pt", tmp_path / "b" / name / "last.pt")
    weights = [toys.load_weights(tmp_path / "a" / name / "last.pt")["network.embed.weight"] for name in METHODS]
    apart = [float((item - weights[1]).abs().max()) for item in weights]
    assert all(0 < item < 1e-3 for item in apart[2:])  # one step of Adam from the source's weights

    made = get_mtimes(tmp_path)
    assert str(adapt(toy, target, tmp_path / "a", **options)) == str(scored) and get_mtimes(tmp_path) == made
    with pytest.raises(LAA3DError, match=r"The target: .*--method"):
        adapt(toy, bare, tmp_path / "b", **options)
    options |= {"methods": ["pseudo-label"], "min_score": 1}
    with pytest.raises(LAA3DError, match="was made with another"):
        adapt(toy, bare, tmp_path / "b", **options)
    with pytest.raises(LAA3DError, match="Lower --min-score"):
        adapt(toy, bare, tmp_path / "b", force=True, **options)


def test_adapt_supports_different_classes(target, tmp_path):
    source = toys.write_dataset(tmp_path / "source", toys.generate_frames(["train"] * 2, ["MAV", "kite"]))
    options = {"recipe": toys.make_tiny_recipe(), "min_score": LOW_SCORE}
    assert len(adapt(source, target, tmp_path / "a", methods=["pseudo-label", "fine-tune"], **options).rows) == 2
    gliders = [frame | {"boxes": frame["boxes"].replace(category="glider")} for frame in target_frames()]
    with pytest.raises(LAA3DError, match="none of the source's classes"):
        adapt(source, toys.write_dataset(tmp_path / "gliders", gliders), tmp_path / "b", **options)


@pytest.fixture
def oracle(run, target):
    """A detector that finds the target's aircraft, with the scores 0.9, 0.3 and 0.1."""
    detector = Detector.load(run)

    def stream(frames, min_score):
        for frame in frames:
            boxes = target.get_boxes(frame.token).replace(score=[0.9, 0.3, 0.1])
            yield frame, boxes[boxes.score >= min_score]

    detector.stream = stream
    return detector


def test_pseudo_labels_ignore_low_confidence_detections(oracle, target, tmp_path):
    write_pseudo_labels(tmp_path, oracle, [InputFrame.from_sample(target.get_sample(1))], 0.5)
    (sample,), ground_truth = LAA3D(tmp_path).iter_frames(), target.get_sample(1)
    view = LabeledImage.from_sample(sample, sample.camera, toys.CLASSES)
    assert np.array_equal(view.image, ground_truth.image) and np.array_equal(
        view.boxes.center, ground_truth.boxes.center[:1]
    )
    np.testing.assert_allclose(view.ignored_px, ground_truth.boxes.box2d(ground_truth.camera)[1:2])


def test_background_replacement_composites_source_aircraft(oracle, toy, target, tmp_path):
    blue = np.where(target.get_sample(0).image.any(-1, keepdims=True), 255, [0, 0, 120]).astype(np.uint8)
    frames = [InputFrame("s/0", target.get_sample(0).camera, blue)]
    write_replaced_backgrounds(tmp_path, toy.select(split="train"), oracle, frames, 0.1)
    made = LAA3D(tmp_path)
    assert len(made.frame) == 6
    for sample in made.iter_frames():
        source = toy.get_sample(sample.token)
        assert sample.camera == source.camera and np.array_equal(sample.boxes.center, source.boxes.center)
        expected = np.where(source.image.any(-1, keepdims=True), source.image, [0, 0, 120])
        assert np.mean(np.abs(sample.image - expected).max(-1) > 90) < 0.02  # JPEG blurs the outlines
        clear = cv2.dilate(source.image.max(-1), np.ones((9, 9), np.uint8)) == 0
        assert np.abs(sample.image - expected)[clear].max() < 60  # the target's white aircraft are gone


def test_inpaint_boxes_preserves_other_pixels():
    image, boxes = np.full((64, 96, 3), 90, np.uint8), Boxes((0, 0, 30), (0.01, 1, 1), LEVEL)
    image[27:37, 43:53] = image[:4, :4] = 255
    painted = inpaint_boxes(image, boxes, methods.CAMERA)
    assert abs(painted[4:].astype(int) - 90).max() < 9 and np.array_equal(painted[:20], image[:20])


def test_silhouette_uses_mesh_or_cuboid(tmp_path):
    (tmp_path / "sail.obj").write_text("v 0 1 1\nv 0 1 -1\nv 0 -1 -1\nf 1 2 3\n")  # the lower left, from behind
    boxes = Boxes([(-2, 0, 30), (2, 0, 30)], (0.001, 1, 1), LEVEL, category="MAV", aircraft_type=["sail", None])
    with DatasetWriter(tmp_path) as writer:
        writer.add_aircraft_type("sail", "MAV", size=(0.002, 2, 2), mesh="sail.obj")
        writer.add_frame("s", 0, boxes, methods.CAMERA)
    covered = Silhouettes(LAA3D(tmp_path)).compute_coverage(boxes, methods.CAMERA)
    np.testing.assert_allclose(covered[27:37, 23:33], np.tri(10, k=-1) + np.eye(10) / 2, atol=0.06)
    assert covered[27:37, 63:73].min() == 1 and covered.sum() == pytest.approx(150, abs=1)


def test_sim_to_sim_reports_domains(tmp_path, command):  # noqa: F811
    splits = ", ".join(f'{{name = "{name}", sequences = 2, frames = 1}}' for name in ("train", "val", "test"))
    scenes = 'image_size = [192, 128]\nfocal_px = [200, 300]\naircraft = [2, 3]\nbackgrounds = ["sky", "desert"]'
    (tmp_path / "few.toml").write_text(f"splits = [{splits}]\n{scenes}\n")
    options = ["--preset", tmp_path / "few.toml", "--min-score", LOW_SCORE, *toys.to_set_options(toys.TINY_SETTINGS)]
    assert "Did you mean 'train.lr'" in command("sim-to-sim", tmp_path, *options, "--tune", "train.lrr=1")
    report = command("sim-to-sim", tmp_path, *options, "--tune", "train.samples=4")
    assert "samples = 4\n" in (tmp_path / "adaptation/fine-tune/recipe.toml").read_text()
    assert all(f"\n{name} " in report for name in METHODS) and "not on LAA3D" in report
    assert "Simulation to simulation: from the clean look (sky) to the camera look (desert)." in report
    (tmp_path / "few.toml").write_text(f"splits = [{splits}]\n{scenes}\nzoom_share = 0\n")
    assert "simulated with other settings" in command("sim-to-sim", tmp_path, *options)
